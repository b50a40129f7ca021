"""Has torch's CPU generator been seeded or put back since some moment?

Its state cannot say, if nothing drew from it in between.
"""

import dis
import functools
import math
from types import CodeType

import torch

from .checkpoints import callers
from .names import needs

_CALLBACKS = [f"torch.{name}:_lazy_seed_tracker.manual_seed_all_cb" for name in ("cuda", "xpu")]
Stack = dict[tuple[int, int], int]  # How far each frame had got.


@needs("patch with a generator", *_CALLBACKS)
def seeding() -> tuple[object, ...]:
    """Something that changes with each torch.manual_seed, even if the seed is the same.

    torch queues a new callback for each kind of GPU that is not in use, and at most one kind is.
    """
    cuda, xpu = torch.cuda._lazy_seed_tracker, torch.xpu._lazy_seed_tracker
    return torch.initial_seed(), cuda.manual_seed_all_cb, xpu.manual_seed_all_cb


def stack() -> Stack:
    return {(id(frame), id(frame.f_code)): frame.f_lasti for frame in callers()}


def restored_since(before: Stack) -> bool:
    """Whether a running function has gone past a set_rng_state that follows its get_rng_state."""
    for frame in callers():
        start = before.get((id(frame), id(code := frame.f_code)))
        places = _restores(code) if "set_rng_state" in code.co_names else ()
        if any((start or 0) < place < frame.f_lasti < end for place, end in places):
            return True
        if start is not None:
            break
    return False


@functools.lru_cache(64)
def _restores(code: CodeType) -> list[tuple[int, float]]:
    """Where each is, and the first place after it that a jump can reach without passing it."""
    places, targets, saved = [], [math.inf], False
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            targets.append(instruction.argval)
        elif instruction.opcode in dis.hasname:
            saved |= instruction.argval == "get_rng_state"
            if saved and instruction.argval == "set_rng_state":
                place = instruction.offset
                places.append((place, min(target for target in targets if target > place)))
    return places
