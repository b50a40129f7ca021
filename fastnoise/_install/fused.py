"""The draws that stay a GPU's own, such as dropout inside torch's fused attention.

They move the GPU's generator by an amount that depends on the card. So they run on a seed that is
made from one key, and the draws after them are the same on every card.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._keys import default, torch_gpu
from .._keys.threads import per_thread
from .._operations.as_torch import draws
from .._torch import devices, dispatcher, modes, subgraphs, tracing
from .._torch.dispatcher import Kernel
from .._torch.tensors import in_memory
from . import notices
from .settings import settings

# Two threads that swapped one generator's state at once would restore each other's.
_lock = threading.RLock()
_swapped: set[torch.device] = set()


def is_left_to_the_compiler() -> bool:
    """Whether a draw is in a subgraph that cannot hold our operators, and may do without them.

    The compiler's own noise could not follow per_sample or match_cpu, so with those it raises.
    """
    return subgraphs.refuses_effects() and per_thread.batch is None and not settings.match_cpu


@contextlib.contextmanager
def seeded_from_a_key(tensor: Any) -> Iterator[None]:
    """During a capture torch refuses a new seed, so there the offset moves as it does in torch."""
    default.check_blocks()
    is_real = isinstance(tensor, Tensor) and in_memory(tensor) and not tracing.traced()
    generator = default.own_generator(device := tensor.device) if is_real else None
    if generator is None or devices.capturing(device):
        yield
        return
    with _lock, devices.current(device):
        if device in _swapped:  # One such call has made another.
            yield
            return
        seed = torch_gpu.take_on_host(generator)[0]
        own_seed, offset = generator.initial_seed(), generator.get_offset()
        _swapped.add(device)
        try:
            generator.manual_seed(seed)
            yield
        finally:
            generator.manual_seed(own_seed).set_offset(offset)
            _swapped.remove(device)


def kernel(warning: str, operator: Any, original_kernel: Kernel) -> Kernel:
    def kernel(dispatch_keys: Any, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(original_kernel, dispatch_keys)
        return call(warning, operator, original, *args, **kwargs)

    return kernel


def call(warning: str, operator: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    rate = _place_of_rate(operator)
    has_no_dropout = rate is not None and not (
        any(args[rate : rate + 1]) or kwargs.get("dropout_p")
    )
    if has_no_dropout or not draws(*modes.describe(operator, args, kwargs), args):
        return original(*args, **kwargs)
    notices.not_reproduced(warning)
    with seeded_from_a_key(args[0] if args else None):
        return original(*args, **kwargs)


@functools.cache
def _place_of_rate(operator: Any) -> int | None:
    names = dispatcher.parameters(operator)
    return next((names.index(each) for each in ("dropout_p", "dropout") if each in names), None)
