"""per_sample: noise that follows each sample, whatever batch it is in. See docs/samples.md.

block.py makes the keys, backward.py deals with backward passes, and layers.py and guards.py wrap
what torch needs wrapped. None of that is in place until the first block.
"""

import contextlib
import threading
from collections.abc import Sequence
from typing import SupportsIndex

from torch import Tensor

from ... import _checks
from ..._keys import default, threads
from ..._keys.threads import Batch, block_checks
from ..._torch import graphs, stack
from ..._torch.tracing import outside_graph
from ..settings import until_uninstall
from . import backward, guards, layers
from .block import INTERLEAVED, Block
from .keys import Keys

_lock = threading.Lock()
_on_host = outside_graph("enter fastnoise.per_sample outside the compiled function")


class per_sample:
    """Inside it, each sample's noise depends only on `seed`, `step`, its id and the draw's number.

    So it is the same for any batch size, padding, number of ranks and device. It needs `install`,
    and covers this thread's draws that have no generator or seed of their own.

    `ids` has an integer for each sample, such as its index in the data, as a sequence or an int64
    tensor. A draw must have that many entries along `batch_dim`, or with `flattened` a multiple of
    that, in which each sample has a run of rows. A draw with no dimensions is shared by all
    samples.

    >>> fastnoise.install()
    >>> with fastnoise.per_sample([7, 8], seed=0, step=0):
    ...     both = torch.randn(2, 3)
    >>> with fastnoise.per_sample([8], seed=0, step=0):
    ...     alone = torch.randn(1, 5)
    >>> fastnoise.uninstall()
    >>> torch.equal(both[1], alone[0, :3])
    True
    """

    __module__ = "fastnoise"

    @_on_host
    def __init__(
        self,
        ids: Sequence[int] | Tensor,
        *,
        seed: SupportsIndex,
        step: SupportsIndex,
        batch_dim: int = 0,
        flattened: bool = False,
    ) -> None:
        if not isinstance(flattened, bool):
            raise TypeError(f"flattened must be True or False; got {flattened!r}")
        self._batch = Batch(_checks.integer("batch_dim", batch_dim, -64, 63), flattened)
        self._keys = Keys(ids, seed, step)
        self._block: Block | None = None

    @_on_host
    def __enter__(self) -> None:
        if default.rule is default.Rule.NO_INSTALL:
            raise RuntimeError(
                "fastnoise.per_sample needs fastnoise.install(), or torch's own draws would ignore"
                " it; call that first, or start the program with `python -m fastnoise run`"
            )
        if self._block is not None:
            raise RuntimeError(
                "this per_sample block has been entered before, and would repeat its noise; call"
                " fastnoise.per_sample for each step"
            )
        outer = threads.per_thread.samples
        if outer is not None and outer.opened_by and outer.opened_by not in stack.frames():
            raise RuntimeError(INTERLEAVED)  # A generator has yielded inside that block.
        _start()
        self._block = block = Block(self._keys, self._batch, stack.callers_frame())
        backward.note_start(block)
        block.open()

    @_on_host
    def __exit__(self, *exception: object) -> None:
        assert self._block is not None
        backward.note_end(self._block)
        self._block.close()


def _start() -> None:
    with _lock:
        if block_checks:
            return
        with contextlib.ExitStack() as undo:
            backward.watch(undo)
            guards.watch(undo)
            layers.watch(undo)
            graphs.recompile_for(undo, threads, "per_thread", "batch")
            block_checks.append(backward.check_default_key)
            undo.callback(block_checks.clear)
            until_uninstall.push(undo.pop_all())
