"""From a torch.Generator to the key of one call. docs/patch.md defines this, and it is frozen.

The count of calls lives in the generator itself, so that whatever seeds, saves or restores it
does the same to the count.
"""

import contextlib
from collections.abc import Iterator

import torch

from .._keys import tape
from .._keys.generator import Generator, lock
from .._torch.tracing import unwatched

_MOST_CALLS = 2**30  # Catching up with this many takes seconds.
_SHADOWS = 256
_shadows: dict[tuple[int, int], torch.Generator] = {}  # By (seed, calls), oldest first.


@contextlib.contextmanager
def next_call(generator: torch.Generator) -> Iterator[Generator]:
    """The stream of the generator's next call. If the body raises, the generator has not moved."""
    with lock, unwatched():
        before = generator.get_state()
        first, key = tape.noted(generator, "a key", lambda: (before, _take(generator)))
        if first is not before and torch.equal(first, before):
            _take(generator)  # Rewound for a recomputation, whose later draws must find it moved.
    try:
        yield Generator(key[0], stream=key[1])
    except BaseException:
        with unwatched():
            generator.set_state(before)
        raise


def _take(generator: torch.Generator) -> tuple[int, int]:
    seed = generator.initial_seed()
    if generator.device.type == "cpu":
        words = _words(generator, 1).tolist()
    else:
        calls = generator.get_offset() // 4
        shadow = _shadow(seed, calls)
        words = _words(shadow, 1).tolist()
        generator.set_offset(4 * (calls + 1))
        _shadows[seed, calls + 1] = shadow
        if len(_shadows) > _SHADOWS:
            del _shadows[next(iter(_shadows))]
    # The CPU generator ignores the high half of its seed.
    return words[0] % 2**64 ^ seed >> 32 << 32, words[1] % 2**64


def _words(generator: torch.Generator, calls: int) -> torch.Tensor:
    words = torch.empty(2 * calls, dtype=torch.int64, device="cpu")
    return words.random_(-(2**63), None, generator=generator)


def _shadow(seed: int, calls: int) -> torch.Generator:
    """The CPU generator that has had this seed and this many calls."""
    if calls > _MOST_CALLS:
        raise ValueError(
            f"the generator's offset is {4 * calls}, and patch follows one only as far as 2**32;"
            " seed it again, or use a CPU generator"
        )
    if (shadow := _shadows.pop((seed, calls), None)) is not None:
        return shadow
    done = max((n for s, n in _shadows if s == seed and n < calls), default=0)
    shadow = _shadows.pop((seed, done)) if done else torch.Generator("cpu").manual_seed(seed)
    for start in range(done, calls, 2**16):
        _words(shadow, min(2**16, calls - start))
    return shadow
