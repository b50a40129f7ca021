"""Python imports this as it starts, under `python -m fastnoise run` and in every child process.

It installs fastnoise as soon as torch has been imported. So a program may still set torch's
environment variables first, and a process that has no use for torch does not load it.
"""

from __future__ import annotations  # A child process may run an older Python.

import atexit
import contextlib
import importlib
import importlib.util
import json
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

VARIABLE = "FASTNOISE_RUN"  # The arguments of `install`, and any seed, as JSON.
# Tells a process the folder of the trace, its name there, and its parent's rank, as JSON.
TRACE = "FASTNOISE_TRACE"
FOLDER = os.path.dirname(os.path.abspath(__file__))
UNCOVERED = "fastnoise-uncovered.jsonl"  # In a trace's folder, for processes that have no trace.


def after_import(names: Sequence[str], action: Callable[[], None]) -> Callable[[], None]:
    """Calls `action` once, when the first of these imports to begin has ended.

    Returns a function that calls it off.
    """
    begun = False

    def cancel() -> None:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
            nonlocal begun
            if name not in names or begun:
                return None
            begun = True  # Another finder like this one may ask this one in turn.
            try:
                others = [f for f in sys.meta_path if hasattr(f, "find_spec")]
                found = (f.find_spec(name, path, target) for f in others)
                spec: Any = next(filter(None, found), None)
            finally:
                begun = False
            if spec is None or spec.loader is None:
                return spec
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                nonlocal begun
                vars(spec.loader).pop("exec_module", None)
                begun = True
                try:
                    execute(module)
                finally:
                    begun = False
                cancel()
                action()

            spec.loader.exec_module = exec_module
            return spec

    sys.meta_path.insert(0, finder := Finder())
    return cancel


def options() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(VARIABLE, "{}")))


def skips_this_file(arguments: Sequence[str]) -> bool:
    """Whether these arguments of Python's begin with -E, -I or -S among their options."""
    words = iter(arguments)
    for word in words:
        if word[:1] != "-" or word in ("-", "--"):
            break
        for place, letter in enumerate("" if word[1] == "-" else word[1:], 2):
            if letter in "EIScm":
                return letter in "EIS"
            if letter in "WX":  # Its value is the rest of the word, or else the next word.
                if place == len(word):
                    next(words, None)
                break
    return False


def _tell_trace(message: str) -> None:
    """`diff` reports the message as something that it cannot vouch for."""
    if folder := json.loads(os.environ.get(TRACE, "[null]"))[0] or options().get("trace"):
        with contextlib.suppress(OSError), open(os.path.join(folder, UNCOVERED), "a") as file:
            file.write(json.dumps({"uncovered": message}) + "\n")


def _watch_until_torch() -> None:
    """A trace begins when torch is imported, and some processes never get that far."""

    def before_fork() -> None:
        if "torch" not in sys.modules:
            _tell_trace(
                "a process was forked before torch was imported, so its use of NumPy's and Python's"
                " generators may be missing"
            )

    def at_exit() -> None:
        # The first word of Python's generator is 2**31 from its seeding until it is used.
        is_used = "random" in sys.modules and sys.modules["random"].getstate()[1][0] != 2**31
        if "torch" not in sys.modules and (is_used or "numpy.random" in sys.modules):
            _tell_trace("a process that never imported torch used NumPy's or Python's generators")

    atexit.register(at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before_fork)


def _install() -> None:
    chosen = options()
    if (seed := chosen.pop("seed", None)) is not None:
        importlib.import_module("torch").manual_seed(seed)
    if importlib.util.find_spec("fastnoise"):
        importlib.import_module("fastnoise").install(**chosen)
    else:  # The program has started the Python of another environment.
        message = f"{sys.executable} has no fastnoise, so this process keeps torch's own noise"
        if chosen.get("strict"):
            raise RuntimeError(f"under fastnoise run --strict, {message}; install fastnoise there")
        _tell_trace(message)
        warnings.warn(f"{message}, which depends on the device", RuntimeWarning, stacklevel=3)


def _seed_others(seed: int) -> None:
    """Each is seeded before the program can use it, so a seed of the program's own still wins."""
    importlib.import_module("random").seed(seed)
    after_import(["numpy.random"], lambda: sys.modules["numpy.random"].seed(seed))


if __name__ == "sitecustomize":
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != FOLDER]
    # The first finalizer registers an exit handler, which will remove fastnoise's kernels. Handlers
    # run in reverse order, so the program's own then still have them.
    weakref.finalize(weakref, int)
    after_import(["torch", "fastnoise"], _install)
    if "seed" in options():
        _seed_others(options()["seed"])
    if "trace" in options():
        _watch_until_torch()
    # Python loads only the first sitecustomize on its path.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this
