"""install: fastnoise as the kernel of torch's random operators. See docs/install.md."""

import contextlib
import functools
import multiprocessing
import threading
from typing import Any

import torch

from .._torch import dispatcher, graphs
from .._torch.dispatcher import EVERY_DEVICE, IMPLICIT, TRANSFORMS, WRAPPERS
from . import compiled, cuda_graphs, kernels, notices, seeding, selective, sharded
from .settings import Settings, settings
from .table import Kind, row_of
from .wrappers import replace

_lock = threading.Lock()
_undo: contextlib.ExitStack | None = None


def install(strict: bool = False, *, attention: str = "fastnoise") -> None:
    """Makes torch's own random operators draw from fastnoise, in the whole process.

    `torch.manual_seed` then gives the same random numbers on every device. The few draws that
    still depend on the device warn, or with `strict` raise. With `attention="torch"`, a GPU keeps
    torch's fused attention, whose dropout is one of those. A second call can only add options.

    >>> fastnoise.install()
    >>> _ = torch.manual_seed(0)
    >>> noise = torch.randn(3)
    >>> fastnoise.uninstall()
    >>> _ = torch.manual_seed(0)
    >>> torch.equal(noise, fastnoise.randn(3))
    True
    """
    global _undo
    (asked := Settings(strict, attention)).check()
    with _lock:
        if _undo is None:
            with contextlib.ExitStack() as undo:
                undo.callback(settings.reset)
                undo.callback(notices.reset)
                _register(undo)
                graphs.keep_apart(undo, compiled.TAG)
                seeding.watch(undo)
                cuda_graphs.watch(undo)
                sharded.cover_factories(undo)
                _pass_on(undo)
                _undo = undo.pop_all()
        if attention == "torch" != settings.attention:
            graphs.keep_apart(_undo, " attention=torch")
        vars(settings).update(asked.chosen())


def uninstall() -> None:
    """Gives torch its own random operators back. It does nothing unless `install` is in force."""
    global _undo
    with _lock:
        if _undo is not None:
            undo, _undo = _undo, None
            undo.close()


class _Inherited:
    """Unpickling it installs fastnoise, as it was installed where it was pickled."""

    def __reduce__(self) -> Any:
        return (_inherit, (settings.chosen(),)) if _undo else (tuple, ())


def _inherit(options: dict[str, Any]) -> _Inherited:
    install(**options)
    return _Inherited()


def _pass_on(undo: contextlib.ExitStack) -> None:
    """A spawned process gets a pickled copy of this dictionary, and so draws as a forked one."""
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
        if row.whole:
            intercept(IMPLICIT, row.whole)
        if kind is Kind.OURS:
            intercept(TRANSFORMS, row.whole)
    elif row.is_fused_attention:
        for owner, attribute in dispatcher.ways_from_python(operator):
            replace(undo, owner, attribute, functools.partial(kernels.warned, operator))
    elif kind is Kind.WARNS:
        intercept(EVERY_DEVICE, kernels.warning)
    elif kind is not Kind.NO_DRAW:
        if row.native:
            intercept(EVERY_DEVICE, kernels.native, with_keys=False)
        elif kind is not Kind.COMPOSITE:
            intercept(EVERY_DEVICE, kernels.drawing)
        intercept(WRAPPERS, sharded.kernel)
        in_order = functools.partial(compiled.in_order, operator)
        graphs.rewrite(library, operator, in_order, selective.keep_keys_in_step)
    if kind is Kind.COMPOSITE:  # Unless some maker's device has a kernel for the whole of it.
        for key in dispatcher.device_keys():
            if dispatcher.has_kernel(operator, key):
                intercept(key, kernels.warning)
