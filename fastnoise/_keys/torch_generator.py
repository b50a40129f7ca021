"""From a torch.Generator to the key of one call. docs/stream.md defines this, and it is frozen.

The count of calls lives in the generator itself, so that whatever seeds, saves or restores it
does the same to the count.
"""

import contextlib

import torch

from .._backends import cpu
from .._backends.job import CODES, DTYPE_CODES, Job
from .._errors import RefusedValueError
from .._torch.checkpoints import backward_pass
from .._torch.tracing import eager, unwatched
from . import tape
from .default import HIDDEN_KEYS, TorchKeys
from .generator import lock

_MOST_CALLS = 2**30  # Catching up with this many takes seconds.
_SHADOWS = 256
# As int64s, a CPU generator's state has three words before the Mersenne Twister's own.
_TWISTER = slice(3, 3 + 624)
_shadows: dict[tuple[int, int], torch.Generator] = {}  # By (seed, calls), oldest first.


class GeneratorKeys(TorchKeys):
    """The keys of a torch.Generator that a call passes, under `patch` or under `install`."""

    generator: torch.Generator

    def __init__(self, generator: torch.Generator, patched: bool) -> None:
        self.generator, self._patched, self.is_shared = generator, patched, not patched

    def take(self) -> tuple[int, int, int]:
        generator = self.generator
        # Under install, torch's own checkpoint draws again from the generator, as torch would.
        if not (self._patched or tape.running or backward_pass() != -1) and eager():
            with lock:
                return _take(generator)
        with lock, unwatched():
            before = generator.get_state()
            first, key = tape.noted(generator, "a key", lambda: (before, _take(generator)))
            if first is not before and torch.equal(first, before):
                _take(generator)  # A recomputation rewound it, and its later draws need it moved.
            return key


def peek(keys: TorchKeys) -> tuple[int, int, int]:
    """The key that will probably come next. It does not guess that of a GPU's generator."""
    source = keys.generator or torch.default_generator
    if source.device.type != "cpu":
        return 0, 0, 0
    words = next_words(source.clone_state(), 2)
    return _key(words, source.initial_seed() if keys.generator else 0)


def fingerprint(generator: torch.Generator) -> int:
    """A number that tells the generator's states apart."""
    with contextlib.nullcontext() if eager() else unwatched():
        # A state begins with its seed, its position and words that change at every refill.
        return hash(generator.get_state().numpy().tobytes()[:64])


def _take(generator: torch.Generator) -> tuple[int, int, int]:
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


def _key(words: torch.Tensor, seed: int) -> tuple[int, int, int]:
    """The CPU generator ignores the high half of its seed, so that is added here."""
    first, second = words.tolist()
    return first % 2**64 ^ seed >> 32 << 32, second % 2**64, 0


def twister_state(key: tuple[int, int, int], like: torch.Tensor) -> torch.Tensor:
    """A copy of a CPU generator's state, in which the key has set all of the Mersenne Twister."""
    state = like.clone()
    words = state.view(torch.int64)[_TWISTER]
    integers = CODES["integers"], DTYPE_CODES[torch.int64], (0, 2**32 - 1)
    cpu.load()(Job(*integers, (words.data_ptr(), 0, len(words))), *key, 0)
    return state


def next_words(generator: torch.Generator, count: int) -> torch.Tensor:
    words = torch.empty(count, dtype=torch.int64, device="cpu")
    HIDDEN_KEYS.random(words, -(2**63), None, generator=generator)
    return words


def _shadow(seed: int, calls: int) -> torch.Generator:
    """The CPU generator that has had this seed and this many calls."""
    if calls > _MOST_CALLS:
        raise RefusedValueError(
            f"the generator's offset is {4 * calls}, and patch follows one only as far as 2**32;"
            " seed it again, or use a CPU generator"
        )
    if (shadow := _shadows.pop((seed, calls), None)) is not None:
        return shadow
    done = max((n for s, n in _shadows if s == seed and n < calls), default=0)
    shadow = _shadows.pop((seed, done)) if done else torch.Generator("cpu").manual_seed(seed)
    for start in range(done, calls, 2**16):
        next_words(shadow, 2 * min(2**16, calls - start))
    return shadow
