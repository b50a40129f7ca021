"""Tells a draw that backward makes again, which must be patched, from a new one, which is not.

Whoever draws again first puts torch's generator back as it was. So a block remembers the states
that it drew from, and knows them when it sees them again.
"""

import contextvars
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from .._keys import default
from .._keys.torch_generator import fingerprint
from .._torch import checkpoints

_RECENT = 2**16
# The backward pass in which `unpatched` is running a function that had no block in forward.
_unpatched = contextvars.ContextVar("unpatched", default=-1)
_in_block_hook = contextvars.ContextVar("in_block_hook", default=False)


class Drawn:
    """What a block has drawn, or what one checkpoint or autograd.Function has."""

    def __init__(self) -> None:
        self.states: OrderedDict[int, None] = OrderedDict()  # Their fingerprints, oldest first.
        # Whether it drew from the block's generator, which leaves no sign in torch's state.
        self.from_block = False
        self.any = False

    def add(self, state: int | None) -> None:
        self.any = True
        if state is None:
            self.from_block = True
        else:
            self.states[state] = None
            self.states.move_to_end(state)


def remember(block: Drawn, owners: Iterable[Any], generator: torch.Generator | None) -> None:
    """Call it before a draw. None stands for the block's generator."""
    state = None if generator is None else fingerprint(generator)
    block.add(state)
    # A block may last for ever, whereas an owner goes with its graph.
    if len(block.states) > _RECENT:
        block.states.popitem(last=False)
    for owner in owners:
        checkpoints.notes(owner).setdefault(Drawn, Drawn()).add(state)


def unpatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that first ran outside any block, so that none of its draws is a redraw."""
    token = _unpatched.set(checkpoints.backward_pass())
    try:
        return function(*args, **kwargs)
    finally:
        _unpatched.reset(token)


def in_block_hook(hook: Callable[..., Any], /, *args: Any) -> Any:
    """Calls a tensor's hook that was registered inside a block."""
    token = _in_block_hook.set(True)
    try:
        return hook(*args)
    finally:
        _in_block_hook.reset(token)


def is_redraw(block: Drawn, passed: torch.Generator | None) -> bool:
    """Whether a draw in a backward pass repeats one of the block's. It raises if that fails."""
    generator, notes = passed or torch.default_generator, _notes()
    own, state = notes.get(Drawn), fingerprint(generator)
    is_checkpoint = checkpoints.recomputation() is not None
    if _unpatched.get() == checkpoints.backward_pass() or (own is None and is_checkpoint):
        return False  # A checkpoint whose first run drew nothing under a block.
    if state in block.states or (own and state in own.states) or id(generator) in notes:
        return True
    if passed is None:
        check_default(block)
        if is_checkpoint:  # It gets its forward pass's keys, whatever the generator's state.
            return True
        # Under install, an unpatched draw has the same noise, from whichever generator torch uses.
        is_installed = default.rule is not default.Rule.NO_INSTALL
        if not is_installed and own and own.states and checkpoints.runs_forward_again():
            _refuse(
                "torch's CPU generator, from which it takes its keys, has not been put back",
                "save and restore that generator",
            )
        return False
    # Noise that is named by a seed, as a Brownian path's is, may have been cached in forward.
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return own is not None and state == fingerprint(seeded)


def check_default(block: Drawn) -> None:
    """In a backward pass, before a draw that is given no generator.

    A block's generator leaves no sign in torch's state, so its redraws look like new noise.
    """
    notes = _notes()
    own, is_blocks_code = notes.get(Drawn), bool(notes) or _in_block_hook.get()
    may_redraw = block.from_block and not checkpoints.recomputation()
    if (own and own.from_block) or (
        may_redraw and (is_blocks_code or checkpoints.runs_forward_again())
    ):
        _refuse(
            "the block's generator has moved on",
            "use fastnoise.patch() with no generator, or give new noise a generator of its own",
        )


def check_own() -> None:
    """In a backward pass, before one of fastnoise's functions draws from the block's generator."""
    if not _notes() and not checkpoints.recomputation() and checkpoints.runs_forward_again():
        raise RuntimeError(
            "this backward pass draws again what forward drew with the default key, but inside"
            " fastnoise.patch(generator), so the gradients would be wrong; call backward outside"
            " that block"
        )


def _notes() -> dict[Any, Any]:
    found = checkpoints.recomputation()
    return checkpoints.notes(found.owner if found else checkpoints.current_node())


def _refuse(cause: str, way_out: str) -> NoReturn:
    raise RuntimeError(
        "this backward pass may be drawing again what forward drew under fastnoise.patch, but"
        f" {cause}, so the gradients could be wrong; {way_out}"
    )
