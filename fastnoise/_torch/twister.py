"""The layout of a CPU generator's state, which torch does not document."""

import functools

import torch
from torch import Tensor

from .tracing import unwatched

# As int64s: the seed, two words for the position, and then the Mersenne Twister's own words.
_WORDS = slice(3, 3 + 624)


def words_of(state: Tensor) -> Tensor:
    """A view of the Mersenne Twister's 624 words, each in an int64."""
    _check_layout()
    return state.view(torch.int64)[_WORDS]


def head_of(state: Tensor) -> bytes:
    """Enough of any generator's state to tell it from others, at a fraction of the cost.

    For the CPU's, that is the seed, the position, and a few words that change at every refill.
    """
    _check_layout()
    return state.numpy().tobytes()[:64]


@functools.cache
def _check_layout() -> None:
    """Compares a new generator with the Mersenne Twister's published way of seeding."""
    expected = [seed := 5489]
    for i in range(1, 624):
        expected.append((1812433253 * (expected[-1] ^ expected[-1] >> 30) + i) % 2**32)
    with unwatched():
        state = torch.Generator("cpu").manual_seed(seed).get_state()
        found = state[: 8 * _WORDS.stop].view(torch.int64).tolist()
    if found[0] != seed or found[_WORDS] != expected:
        raise RuntimeError(
            f"fastnoise does not know the layout of a CPU generator's state in torch"
            f" {torch.__version__}; upgrade fastnoise, or install an earlier torch"
        )
