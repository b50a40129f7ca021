"""The TorchFunctionMode of one block."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from .. import replay
from .._keys import torch_cpu
from .._keys.generator import Generator
from .._keys.rewinds import Watch
from .._keys.threads import open_blocks, per_thread
from .._torch import checkpoints, modes
from .._torch.seeds import last_seeding
from .._torch.tracing import end_graph, outside_graph
from . import calls, carry, redraws

Default = Generator | replay.Generator | None
on_host = outside_graph("fastnoise.patch works outside the graph; call fastnoise's own draws")
_NOTICED = carry.BACKWARDS | {Tensor.register_hook, Tensor.random_}


class Mode(TorchFunctionMode):
    """Patches torch's draws while its block is open.

    In a backward pass that began inside or after the block, it is only *watching*: it patches a
    draw only if that repeats one of the block's. See redraws.py.
    """

    def __init__(self, generator: Default, drawn: redraws.Drawn, watcher: "Mode | None") -> None:
        self.generator, self.drawn = generator, drawn
        # A mode that only watches. carry.py puts it into backward passes, also after the block.
        self.watcher = watcher or self
        self.backward_pass: int | None = None  # The one that was running when the block began.
        # The ids of the checkpoints that enclose the whole block. Recomputing one enters the block
        # again, so its draws need no other care.
        self.outside: set[int] = set()
        # `last_seeding()` from when the block began, or None if seeding torch inside it is allowed.
        self.seeding: object = None
        self.watch: Watch | None = None  # For a block with a generator.
        self.default: Generator | None = None  # For fastnoise's own draws that are given no key.
        self.forked = self.closed = False
        self.results: carry.Results | None = None

    @classmethod
    def within(cls, outer: "Mode | None", generator: Default) -> "Mode":
        watcher = outer.watcher if outer else cls(None, redraws.Drawn(), None)
        mode = cls(generator, watcher.drawn, watcher)
        mode.backward_pass = checkpoints.backward_pass()
        if generator is None and outer and outer.generator and not outer.watching():
            mode.generator, mode.outside = outer.generator, outer.outside
            mode.seeding, mode.watch = outer.seeding, outer.watch
        else:
            mode.outside = {id(each.owner) for each in checkpoints.unfinished()}
            if generator is not None:
                mode.seeding, mode.watch = last_seeding(), Watch()
        own = generator if isinstance(generator, Generator) else None
        mode.default = per_thread.generator if generator is None else own
        return mode

    def open(self) -> None:
        self.thread, self.before = vars(per_thread), per_thread.generator
        per_thread.generator = self.default
        per_thread.blocks.append(self)
        open_blocks.append(self)
        modes.push(self)

    def close(self) -> None:
        """On another thread the mode cannot be taken off the stack, so it only stops working."""
        self.closed, blocks = True, self.thread["blocks"]
        if later := blocks[blocks.index(self) + 1 :]:
            later[0].before = self.before
        else:
            self.thread["generator"] = self.before
        self.watch = None
        blocks.remove(self)
        open_blocks.remove(self)
        modes.remove(self)
        self._carry_to_results()

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` under this block, or under one like it if that is not in force."""
        if self.watcher is self:
            return carry.under(self, function)(*args, **kwargs)
        if innermost() is self and not self.watching():
            return function(*args, **kwargs)
        again = Mode.within(self.watcher, self.generator)
        again.default = per_thread.generator
        again.seeding = None  # The forward pass has been checked, and a recomputation may reseed.
        again.open()
        try:
            return function(*args, **kwargs)
        finally:
            again.close()

    def watching(self) -> bool:
        return checkpoints.backward_pass() not in (-1, self.backward_pass)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        covered = calls.handler(func, kwargs) is not None
        if is_dynamo_compiling():
            if covered:
                return _covered(self, func, args, kwargs)
            if func is torch.ops.higher_order.tag_activation_checkpoint:
                # Its body would be traced with this mode off, and get torch's noise.
                end_graph("fastnoise.patch runs a checkpoint eagerly")
            return func(*args, **kwargs)
        if self.closed:
            return func(*args, **kwargs)
        outside = modes.outside_function()
        if outside and self.results is not None:
            self._carry_to_results()
        if covered:
            result = _covered(self, func, args, kwargs)
        elif func in _NOTICED and (self.drawn.any or self.forked):
            result = self._noticed(func, types, args, kwargs)
        elif self.drawn.any and (hooks := checkpoints.saved_hooks(True)):
            with carry.to_unpack_hook(self.watcher, *hooks):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if not outside and self.drawn.any and not torch.is_inference_mode_enabled():
            if self.results is None:
                self.results = carry.Results()
            self.results.add(result)
        return result

    def _noticed(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes a call that is not patched, but that may lead to a redraw."""
        if func is Tensor.random_:
            # One of fastnoise's own draws is taking a default key.
            is_key = args[0] is torch_cpu.buffer.tensor
            if is_key and self.watching():
                redraws.check_default(self.drawn)
            elif is_key and self.forked:
                self._check_seeding()
        elif func is Tensor.register_hook:
            hook = functools.partial(redraws.in_block_hook, args[1])
            args = args[0], carry.under(self.watcher, hook)
        elif not any(isinstance(m, Mode) and m.drawn is self.drawn for m in _modes()):
            return carry.through_backward(self.watcher, func, types, args, kwargs)
        return func(*args, **kwargs)

    def _carry_to_results(self) -> None:
        if (results := self.results) is not None:
            self.results = None
            results.to_nodes(self.watcher)

    def before_draw(self, generator: torch.Generator | None) -> None:
        """Prepares for a later redraw. A `generator` of None stands for the block's."""
        inside = [each for each in checkpoints.unfinished() if id(each.owner) not in self.outside]
        if generator is None and any(each.is_checkpoint for each in inside):
            raise RuntimeError(
                "activation checkpointing would recompute this draw without the generator of"
                " fastnoise.patch, so the gradients would be wrong; use fastnoise.checkpoint, or"
                " give patch no generator"
            )
        redraws.remember(self.drawn, (each.owner for each in inside), generator)
        for each in inside:
            carry.to_owner(self.watcher, each.owner)

    def before_own_draw(self) -> None:
        """Before one of fastnoise's own functions draws from the block's generator."""
        if self.watching():
            redraws.check_own()
        else:
            self._check_seeding()
            self.before_draw(None)

    def _check_seeding(self) -> None:
        if not self.seeding:
            return
        reseeded = last_seeding() != self.seeding
        if self.generator and (reseeded or (self.watch and not self.watch.allows_draw())):
            raise RuntimeError(
                "torch was seeded or rewound inside fastnoise.patch(generator), but the noise comes"
                " from that generator and would ignore the seed; use fastnoise.patch() with no"
                " generator, or seed torch before the block"
            )
        if not (self.generator or reseeded or get_worker_info()):
            raise RuntimeError(
                "a process that was forked inside fastnoise.patch(generator) would repeat its"
                " siblings' noise; seed torch there, or enter fastnoise.patch(generator.child(...))"
            )


@on_host
def _covered(mode: Mode, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    passed, default = kwargs.get("generator"), mode.generator
    if mode.closed:
        return func(*args, **kwargs)
    if mode.watching():
        if not redraws.is_redraw(mode.drawn, passed):
            return func(*args, **kwargs)
        default = None
    elif passed is None:
        mode._check_seeding()
    if not isinstance(passed, Generator | replay.Generator):
        mode.before_draw(passed or (None if default else torch.default_generator))
    # In a redraw, the generator of whichever block backward was called in has no say.
    own = per_thread.generator
    try:
        per_thread.generator = None if mode.watching() else own
        return calls.call(func, args, kwargs, default)
    except calls.UnsupportedError:
        if isinstance(passed or default, replay.Generator):
            raise  # On the GPU the call would have moved all later noise.
    finally:
        per_thread.generator = own
    return func(*args, **kwargs)  # Under strict, that raises if it draws.


def _modes() -> list[Any]:
    return [mode for mode in modes.function_modes() if not getattr(mode, "closed", False)]


def innermost() -> Mode | None:
    return next((mode for mode in reversed(_modes()) if isinstance(mode, Mode)), None)


def _forget_generators() -> None:
    """In a forked child, such as a DataLoader worker, they would repeat its siblings' noise."""
    per_thread.generator = None
    for mode in per_thread.blocks:
        if mode.generator is not None:
            mode.generator, mode.forked, mode.seeding = None, True, last_seeding()
        mode.default = mode.before = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_generators)
