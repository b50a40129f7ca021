"""Python imports this as it starts, under `python -m fastnoise run` and in every child process.

It installs fastnoise as soon as torch has been imported. So a program may still set torch's
environment variables first, and a process that has no use for torch does not load it.
"""

from __future__ import annotations  # A child process may run an older Python.

import importlib
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

VARIABLE = "FASTNOISE_RUN"  # The arguments of `install`, and any seed, as JSON.
FOLDER = os.path.dirname(os.path.abspath(__file__))


def after_import(names: Sequence[str], action: Callable[[], None]) -> Callable[[], None]:
    """Calls `action` once, when the first of these imports to begin has ended.

    Returns a function that calls it off.
    """
    begun = False

    def cancel() -> None:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
            if name not in names or begun:
                return None
            others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
            if spec is None or spec.loader is None:
                return spec
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                nonlocal begun
                del spec.loader.exec_module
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


def _install() -> None:
    chosen = options()
    if (seed := chosen.pop("seed", None)) is not None:
        importlib.import_module("torch").manual_seed(seed)
    if importlib.util.find_spec("fastnoise"):
        importlib.import_module("fastnoise").install(**chosen)
    else:  # The program has started the Python of another environment.
        message = f"{sys.executable} has no fastnoise, so this process keeps torch's own noise"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _seed_others(seed: int) -> None:
    """Each is seeded before the program can use it, so a seed of the program's own still wins."""
    importlib.import_module("random").seed(seed)
    after_import(["numpy.random"], lambda: sys.modules["numpy.random"].seed(seed))


if __name__ == "sitecustomize":
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != FOLDER]
    after_import(["torch", "fastnoise"], _install)
    if "seed" in options():
        _seed_others(options()["seed"])
    # Python loads only the first sitecustomize on its path.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this
