"""torch's unbounded `random_` into int64s, with which programs and fastnoise itself take seeds.

It gives the generator's own words, and takes no key.
"""

from typing import Any

import torch
from torch import Tensor

from .._backends.job import TRAITS
from .._engine.fill import fill
from .._keys import default, recomputed, tape, torch_cpu, torch_gpu
from .._keys.source import of_torch, taken
from .._keys.tables import signed
from .._keys.threads import current_batch
from .._operations.as_torch import resized
from .._operations.integers import INTEGERS
from .._torch import devices, dispatcher
from .._trace import record
from . import fallback, notices

_CHUNK = 2**20  # Words that are made at once where torch's kernel will not do.


def draw(operator: Any, original: Any, given: dict[str, Any]) -> Any:
    """`original` makes torch's own call. NotImplemented makes this an ordinary draw of integers."""
    tensor, generator = given["self"], given.get("generator")
    if generator is not None and generator.device.type != tensor.device.type:
        return original()  # It raises.
    if generator is None and current_batch() is not None:
        return NotImplemented
    if (own := default.own_generator(tensor.device)) is not None:
        low = given.get("from", 0)
        return _on_gpu(operator, tensor, low, generator or own)
    if generator is None:
        torch_cpu.notify_observers()
    if record.tracers and tensor is not torch_cpu.buffer.tensor:
        fallback.trace(operator, given, of_torch(generator).peek(tensor.device), tensor)
    if tensor.is_cpu:
        return original()
    if generator is not None:
        notices.not_reproduced(
            "with match_cpu=True, an unbounded random_ from a GPU's torch.Generator depends on the"
            " device; give it bounds"
        )
        return original()
    fallback.refuse_capture(operator, resized(tensor, tensor.shape))
    values = torch.empty_like(tensor, device="cpu")
    dispatcher.call(dispatcher.on_device(operator, "cpu"), operator, given | {"self": values})
    return devices.upload(tensor, values)


def _on_gpu(operator: Any, tensor: Tensor, low: int, generator: torch.Generator) -> Any:
    """Element j gets word j, and the offset gains 4."""
    if low not in (0, -(2**63)):
        return NotImplemented
    if not resized(tensor, tensor.shape).numel():
        return tensor

    def take() -> Tensor:
        words = tensor.new_empty(tensor.shape)
        if tensor.is_cuda and tensor.numel() <= _threads(tensor.device):
            torch_gpu.fill_with_words(words, generator)
        else:
            _from_streams(words.view(-1), generator)
        return words

    # In a capture, a checkpoint's recomputation gets these words as it gets keys.
    words = tape.unless_restored(take)
    if devices.capturing(tensor.device):
        words = recomputed.repeated(words, -words.numel())
    if not low:
        words = words & (2**63 - 1)
    if record.tracers:
        key = torch.nn.functional.pad(words.view(-1)[:1], (0, 2))
        fallback.trace(operator, {"self": tensor, "from": low}, key, words)
    return tensor.copy_(words)


def _threads(device: torch.device) -> int:
    """The most that torch's kernel starts. With more elements, each thread writes several."""
    card = torch.cuda.get_device_properties(device)
    return int(card.multi_processor_count * (card.max_threads_per_multi_processor // 256) * 256)


def _from_streams(words: Tensor, generator: torch.Generator) -> None:
    """The counter of word j is that of position `offset` in fastnoise's stream j.

    The word's halves are that stream's integers below 2^32, once their kind's constant is undone.
    """
    seed, offset = torch_gpu.take_state(generator, words.device)
    salt = signed(TRAITS[INTEGERS.code].salt)
    for start in range(0, len(words), _CHUNK):
        part = words[start : start + _CHUNK]
        streams = torch.arange(start, start + len(part), device=words.device) ^ salt
        keys = torch.stack(torch.broadcast_tensors(seed, streams, offset), 1)
        halves = fill(part.new_empty(len(part), 2), INTEGERS, (0, 2**32), taken(keys), new=True)
        torch.bitwise_or(halves[:, 0] << 32, halves[:, 1], out=part)
