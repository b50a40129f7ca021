"""Keys from a GPU's torch.Generator, which is a seed and an offset.

A key is the two words that torch's `random_` kernel would write into two int64s. An eager draw
works them out on the host. A captured draw has that kernel write them, so torch itself supplies the
seed and the offset at each replay of the graph.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._backends.capture import outside_capture, waiting_allowed
from .._backends.job import Key, Words
from .._torch import devices, dispatcher
from .._torch.tracing import unwatched
from .tables import signed


class Handle(NamedTuple):
    """A generator as csrc/python/torch_keys.h uses it."""

    initial_seed: Callable[[], int]
    get_offset: Callable[[], int]
    set_offset: Callable[[int], object]
    made_up_seed: int | None

    @classmethod
    def of(cls, generator: torch.Generator, made_up_seed: int | None = None) -> "Handle":
        return cls(generator.initial_seed, generator.get_offset, generator.set_offset, made_up_seed)


# The seed that torch made up for each GPU's default generator, or None if the program chose it.
_made_up_seeds: dict[torch.device, int | None] = {}


def take(generator: torch.Generator, device: torch.device) -> Key:
    """The key of a draw on `device`. The generator's offset gains 4."""
    with devices.current(device):
        if not devices.capturing(device):
            return take_on_host(generator)
        with unwatched():
            table = torch.zeros(3, dtype=torch.int64, device=device)
            fill_with_words(table[:2], generator)
        return table


def take_on_host(generator: torch.Generator) -> Words:
    """The device must be current, and not being captured."""
    return _C.gpu_key(*_C.take_gpu_state(Handle.of(generator)))


def take_state(generator: torch.Generator, device: torch.device) -> tuple[Tensor, Tensor]:
    """The seed and the offset, as tensors on the device. The offset then gains 4."""
    with devices.current(device):
        if not devices.capturing(device):
            state = map(signed, _C.take_gpu_state(Handle.of(generator)))
            seed, offset = (torch.full((), each, device=device) for each in state)
            return seed, offset
        if not hasattr(generator, "philox_state"):
            raise RuntimeError(
                f"with torch {torch.__version__}, fastnoise cannot capture an unbounded random_ of"
                " this size in a CUDA graph; give it bounds, or upgrade to torch 2.14"
            )
        seed, offset, within_graph = generator.philox_state(4)
        return seed, offset + int(within_graph)


def peek(generator: torch.Generator) -> Words:
    """What an eager `take` would return now."""
    with devices.current(generator.device):
        return _C.gpu_key(generator.initial_seed(), generator.get_offset())


def fill_with_words(words: Tensor, generator: torch.Generator) -> None:
    """Calls torch's kernel, which gives word j to element j if it has a thread for each."""
    _check_kernel(words.device)
    _run_kernel(words, generator)


def _run_kernel(words: Tensor, generator: torch.Generator) -> None:
    kernel = dispatcher.on_device(dispatcher.RANDOM_FROM, words.device.type)
    kernel(words, -(2**63), None, generator=generator)


@functools.cache
def _check_kernel(device: torch.device) -> None:
    seed, offset = 0xDEADBEEFCAFEBABE, 2**34 + 4  # Both halves of each matter.
    with waiting_allowed(device), outside_capture(device), devices.current(device), unwatched():
        generator = torch.Generator(device).manual_seed(seed).set_offset(offset)
        _run_kernel(words := torch.empty(2, dtype=torch.int64, device=device), generator)
        found = (*(word % 2**64 for word in words.tolist()), generator.get_offset() - offset - 4)
    if found != _C.gpu_key(seed, offset):
        raise RuntimeError(
            f"on {device}, the random_ kernel of torch {torch.__version__} does not give the words"
            " that fastnoise takes its keys from, so this draw would differ from other GPUs';"
            " upgrade fastnoise, or call fastnoise.install(match_cpu=True)"
        )


def made_up_seed(device: torch.device, generator: torch.Generator) -> int | None:
    """The seed that the default generator has until the program seeds it, if it is known.

    It is noted when CUDA starts. If that was before fastnoise's import, the seed that is there
    may be the program's. torch's have 53 bits, and are almost never below 2^32.
    """
    if device not in _made_up_seeds:
        seed = generator.initial_seed()
        _made_up_seeds[device] = seed if 2**32 <= seed < 2**53 else None
    return _made_up_seeds[device]


devices.at_start(made_up_seed)
