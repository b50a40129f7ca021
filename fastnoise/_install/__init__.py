"""install: fastnoise as the kernel of torch's random operators. See docs/install.md."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import threading
from typing import Any

import torch

from .. import __version__
from .._keys import default
from .._keys.threads import per_thread
from .._torch import compilers, dispatcher, graphs
from .._torch.dispatcher import EVERY_DEVICE, IMPLICIT, TRANSFORMS, WRAPPERS
from .._torch.wrappers import replace
from .._trace import files, record, writer
from . import compiled, cuda_graphs, fused, kernels, notices, seeding, selective, sharded, stored
from .settings import Settings, settings, until_uninstall
from .table import Kind, row_of
from .trace import start as start_trace

_lock = threading.Lock()
_undo: contextlib.ExitStack | None = None


def install(
    strict: bool = False,
    *,
    match_cpu: bool = False,
    keep_cpu_generators: bool | None = None,
    attention: str = "fastnoise",
    trace: str | os.PathLike[str] | None = None,
) -> None:
    """Makes torch's own random operators draw from fastnoise, in the whole process.

    Each draw takes its key from the generator that torch would use, so a seed gives the same random
    numbers on every GPU, and the same on every CPU. With `match_cpu`, a GPU's draws take their keys
    from the CPU's generator, so that a run on a GPU also equals a run on the CPU, as in release 1.

    With `keep_cpu_generators`, a draw that is given a CPU `torch.Generator` keeps torch's values.
    That is the default, unless `match_cpu` is set. The few draws that still depend on the device
    warn, or with `strict` raise. With `attention="torch"`, a GPU keeps torch's fused attention,
    whose dropout is one of those. `trace` names a folder, which gets a record of every draw for
    `python -m fastnoise diff`. It must not hold an earlier trace, so for a job that restarts by
    itself, put `{attempt}` in its name. A second call can only add options.

    >>> fastnoise.install()
    >>> _ = torch.manual_seed(0)
    >>> noise = torch.randn(3)
    >>> fastnoise.uninstall()
    >>> _ = torch.manual_seed(0)
    >>> torch.equal(noise, fastnoise.randn(3))
    True
    """
    global _undo
    folder = None if trace is None else files.absolute(trace)
    (asked := Settings(strict, match_cpu, keep_cpu_generators, attention, folder)).check()
    with _lock:
        if folder and settings.trace not in (None, folder):
            raise ValueError(f"trace is {folder}, but this run is traced into {settings.trace}")
        with contextlib.ExitStack() as undo:
            if _undo is None:
                _start(undo)
            if match_cpu and not settings.match_cpu:
                undo.callback(default.set_rule, default.rule)
                default.set_rule(default.Rule.MATCH_CPU)
                graphs.keep_apart(undo, " match_cpu")
                seeding.watch(undo)
                cuda_graphs.watch(undo)
            if strict and not settings.strict:  # A graph from before may hold what it refuses.
                graphs.keep_apart(undo, " strict")
            if attention == "torch" != settings.attention:
                graphs.keep_apart(undo, " attention=torch")
            writer.options.update(dataclasses.replace(settings, **asked.chosen()).for_a_trace())
            if folder and not settings.trace:
                start_trace(undo, folder)
            _undo = _undo or contextlib.ExitStack()
            _undo.push(undo.pop_all())
        vars(settings).update(asked.chosen())


def _start(undo: contextlib.ExitStack) -> None:
    undo.callback(settings.reset)
    undo.callback(notices.reset)
    undo.callback(default.set_rule, default.Rule.NO_INSTALL)
    default.set_rule(default.Rule.OWN_GENERATOR)
    undo.callback(setattr, compilers, "graphs_have_keys", compilers.graphs_have_keys)
    # Inside per_sample, a graph of Inductor's would keep the ids of the block that recorded it.
    compilers.graphs_have_keys = lambda: bool(torch.version.cuda) and per_thread.batch is None
    _register(undo)
    graphs.keep_apart(undo, f" fastnoise.install {__version__}")
    graphs.notice_aot_exports(undo)
    sharded.cover_factories(undo)
    stored.watch_low_rank(undo)
    _pass_on(undo)


def uninstall() -> None:
    """Gives torch its own random operators back. It does nothing unless `install` is in force."""
    global _undo
    if per_thread.samples is not None:
        raise RuntimeError("fastnoise.per_sample needs install; call uninstall after the block")
    with _lock:
        if _undo is not None:
            undo, _undo = _undo, None
            until_uninstall.close()
            undo.close()


class _Inherited:
    """Unpickling it installs fastnoise, as it was installed where it was pickled."""

    def __reduce__(self) -> Any:
        place = record.writer and (record.writer.folder, record.writer.place())
        return (_inherit, (settings.chosen(), place)) if _undo else (tuple, ())


def _inherit(options: dict[str, Any], place: tuple[str, str] | None) -> _Inherited:
    if place:
        record.start_in_child(*place)
    install(**options)
    return _Inherited()


def _pass_on(undo: contextlib.ExitStack) -> None:
    """Installs in spawned processes too, each of which unpickles a copy of this dictionary."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    config[__name__] = _Inherited()
    undo.callback(config.pop, __name__, None)


def _register(undo: contextlib.ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(dispatcher.unregister, library)
    for name, operator in dispatcher.random_operators().items():
        _take_over(undo, library, operator, name)


def _take_over(undo: contextlib.ExitStack, library: Any, operator: Any, name: str) -> None:
    def intercept(key: str, make: Any, with_keys: bool = True) -> None:
        dispatcher.intercept(library, operator, key, functools.partial(make, operator), with_keys)

    row = row_of(name)
    kind = row.kind
    if dispatcher.has_kernel(operator, IMPLICIT):  # torch takes it apart before any device.
        if row.composite:
            intercept(IMPLICIT, row.composite)
        if kind is Kind.OURS:
            intercept(TRANSFORMS, row.composite)
    elif row.is_fused_attention:
        for owner, attribute in dispatcher.ways_from_python(operator):
            replace(undo, owner, attribute, functools.partial(fused.call, row.warning, operator))
    elif kind is Kind.WARNS:
        intercept(EVERY_DEVICE, functools.partial(fused.kernel, row.warning))
    elif kind is not Kind.NO_DRAW:
        if row.native:
            intercept(EVERY_DEVICE, kernels.native, with_keys=False)
        elif kind is not Kind.COMPOSITE:
            intercept(EVERY_DEVICE, kernels.drawing)
        intercept(WRAPPERS, sharded.kernel)
        in_order = functools.partial(compiled.in_order, operator)
        in_step = functools.partial(selective.keep_generator_in_step, operator)
        graphs.rewrite(library, operator, in_order, in_step)
    # A device with a kernel of its own for a composite operator would bypass ours, so that warns.
    if kind is Kind.COMPOSITE:
        for key in dispatcher.device_keys():
            if dispatcher.has_kernel(operator, key):
                intercept(key, functools.partial(fused.kernel, row.warning))
