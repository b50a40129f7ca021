"""The key of a call that passes a torch.Generator. docs/stream.md defines it, and it is frozen.

The count of calls lives in the generator itself, so that whatever seeds, saves or restores it
does the same to the count.
"""

import contextlib
from collections.abc import Callable

import torch

from .._backends.job import Key, Words
from .._errors import RefusedValueError
from .._torch import twister
from .._torch.checkpoints import backward_pass
from .._torch.devices import capturing
from .._torch.tracing import eager, unwatched
from . import default, tape, torch_gpu
from .generator import lock
from .torch_cpu import next_words

_MOST_CALLS = 2**30  # Catching up with this many takes seconds.
# A GPU's generator only counts its calls. Its keys come from a *shadow*: a CPU generator that has
# had the same seed and as many calls. The latest are kept, so that the next call need not catch up.
_SHADOWS = 256
_shadows: dict[tuple[int, int], torch.Generator] = {}  # By (seed, calls), oldest first.


def gives_gpu_keys(generator: torch.Generator, patched: bool) -> bool:
    """Whether its keys are those of torch_gpu.py, rather than those of a CPU generator."""
    is_default_rule = default.rule is default.Rule.OWN_GENERATOR
    return is_default_rule and not patched and generator.device.type != "cpu"


def take(generator: torch.Generator, device: torch.device, patched: bool) -> Key:
    """The key of a draw on `device`, under `patch` or else under `install`."""
    is_gpu_key = gives_gpu_keys(generator, patched)
    if capturing(device):
        if not is_gpu_key:
            raise RuntimeError(
                "under patch or install(match_cpu=True) a torch.Generator is read on the host, so"
                " each replay of this graph would repeat the noise; pass no generator, or call"
                " fastnoise's own function with generator=fastnoise.Generator(seed)"
            )
        return tape.taped("a captured key", lambda: torch_gpu.take(generator, device))

    def action() -> Key:
        return torch_gpu.take(generator, device) if is_gpu_key else _take_as_on_cpu(generator)

    with lock:
        # Under install, torch's own checkpoint draws again from the generator, as torch would.
        if not (patched or tape.running or backward_pass() != -1) and eager():
            return action()
        with unwatched():
            return _noted(generator, action)


def _noted(generator: torch.Generator, action: Callable[[], Key]) -> Key:
    """Takes a key so that a checkpoint's recomputation gets the same one."""
    before = generator.get_state()
    first, key = tape.noted(generator, "a key", lambda: (before, action()))
    if first is not before and torch.equal(first, before):
        action()  # A recomputation rewound the generator, and its later draws need it moved.
    return key


def as_at_first(generator: torch.Generator) -> torch.Generator:
    """The generator to hand to torch's own kernel, so that fastnoise.checkpoint repeats the draw.

    In a recomputation, that is a copy with the state that the generator had in the forward pass.
    """
    if not tape.running:
        return generator
    with unwatched():
        first = tape.taped("a state", generator.get_state)
        is_there = torch.equal(first, generator.get_state())
        return generator if is_there else torch.Generator(generator.device).set_state(first)


def peek(generator: torch.Generator) -> Words:
    """Under `install`: the key that will probably come next."""
    if gives_gpu_keys(generator, patched=False):
        return torch_gpu.peek(generator)
    if generator.device.type != "cpu":
        return 0, 0, 0  # Finding out would take as long as the draw.
    return _key(next_words(generator.clone_state(), 2), generator.initial_seed())


def fingerprint(generator: torch.Generator) -> int:
    """A number that tells the generator's states apart."""
    with contextlib.nullcontext() if eager() else unwatched():
        return hash(twister.head_of(generator.get_state()))


def _take_as_on_cpu(generator: torch.Generator) -> Words:
    seed = generator.initial_seed()
    if generator.device.type == "cpu":
        return _key(next_words(generator, 2), seed)
    calls = generator.get_offset() // 4
    shadow = _shadow(seed, calls)
    key = _key(next_words(shadow, 2), seed)
    generator.set_offset(4 * (calls + 1))
    _shadows[seed, calls + 1] = shadow
    if len(_shadows) > _SHADOWS:
        del _shadows[next(iter(_shadows))]
    return key


def _key(words: torch.Tensor, seed: int) -> Words:
    """The CPU generator ignores the high half of its seed, so that is added here."""
    first, second = words.tolist()
    return first % 2**64 ^ seed >> 32 << 32, second % 2**64, 0


def _shadow(seed: int, calls: int) -> torch.Generator:
    """The CPU generator that has had this seed and this many calls."""
    if calls > _MOST_CALLS:
        raise RefusedValueError(
            f"the generator's offset is {4 * calls}, and patch and install(match_cpu=True) follow"
            " one only as far as 2**32; seed it again, or use a CPU generator"
        )
    if (shadow := _shadows.pop((seed, calls), None)) is not None:
        return shadow
    done = max((n for s, n in _shadows if s == seed and n < calls), default=0)
    shadow = _shadows.pop((seed, done)) if done else torch.Generator("cpu").manual_seed(seed)
    for start in range(done, calls, 2**16):
        next_words(shadow, 2 * min(2**16, calls - start))
    return shadow
