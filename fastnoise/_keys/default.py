"""The key of a draw that is given none: which of torch's default generators it comes from."""

import enum
from collections.abc import Callable

import torch

from .. import _C
from .._backends.job import Key, Words
from .._torch import devices
from . import captured, recomputed, tape, torch_cpu, torch_gpu
from .threads import block_checks


class Rule(enum.IntEnum):
    """Where a draw on a GPU takes its key. csrc/python/torch_keys.h has the same list."""

    NO_INSTALL = 0  # From the CPU's generator, with the GPU's seed mixed in if that is another.
    OWN_GENERATOR = 1
    MATCH_CPU = 2  # From the CPU's generator.


rule = Rule.NO_INSTALL
# The GPUs whose keys can be taken with no Python, by CUDA's index. Clearing it sends each one's
# next draw through `take`.
ready: dict[int, torch_gpu.Handle] = {}
# Under MATCH_CPU, `take` calls these before a GPU's draw, and each may raise.
checks: list[Callable[[], None]] = []


def set_rule(new: Rule) -> None:
    global rule
    rule = new
    ready.clear()


def own_generator(device: torch.device) -> torch.Generator | None:
    """The device's default generator, if its draws take their keys from that."""
    return devices.default_generator(device) if rule is Rule.OWN_GENERATOR else None


def take(device: torch.device, count: int, for_torch: bool) -> Key:
    """The key of a draw of `count` positions. `for_torch` marks one of torch's operators."""
    check_blocks()
    index = {"cpu": -1, "cuda": device.index}.get(kind := device.type)
    if index is not None and (words := _C.default_key(index, for_torch)):
        return words  # The C++ declines during a capture, and mostly inside a checkpoint.
    if kind == "cpu":
        return _from_cpu(count, for_torch)
    generator = devices.default_generator(device)
    if generator is not None and rule is Rule.OWN_GENERATOR:
        _make_ready(device, generator)
        # If this is a checkpoint's recomputation, both wrappers give it the forward pass's key.
        key = tape.unless_restored(lambda: torch_gpu.take(generator, device))
        return key if isinstance(key, tuple) else recomputed.repeated(key, count)
    for check in checks:
        check()
    if devices.capturing(device):
        capture = captured.current(device, is_installed=rule is not Rule.NO_INSTALL)
        return capture.row_for(_from_cpu(count, for_torch))
    seed, stream, offset = _from_cpu(count, for_torch)
    if generator is not None:
        _make_ready(device, generator)
        stream ^= _seed_apart(device, generator) if rule is Rule.NO_INSTALL else 0
    return seed, stream, offset


def check_blocks() -> None:
    """Raises inside `per_sample`, and in its backward pass."""
    for check in block_checks:
        check()


def check_capture(device: torch.device) -> None:
    """Raises if the capture that is under way has no default keys."""
    if own_generator(device) is None:
        captured.current(device, is_installed=rule is not Rule.NO_INSTALL)


def is_noted(device: torch.device) -> bool:
    """Whether recomputed.py keeps the keys that torch's operators take on this device."""
    return rule is Rule.MATCH_CPU or devices.capturing(device)


def peek(device: torch.device) -> Words:
    """Under `install`: the key that an eager draw will probably take next."""
    generator = own_generator(device)
    return torch_cpu.peek() if generator is None else torch_gpu.peek(generator)


def _from_cpu(count: int, for_torch: bool) -> Words:
    key = torch_cpu.take(visible=not for_torch)
    # By default torch's operators on the CPU share its generator just as they do in plain torch.
    return key if for_torch and rule is Rule.OWN_GENERATOR else recomputed.repeated(key, count)


def _seed_apart(device: torch.device, generator: torch.Generator) -> int:
    """A word to mix into the stream, so that ranks whose GPUs have other seeds get other noise."""
    seed = generator.initial_seed()
    if seed in (torch.initial_seed(), torch_gpu.made_up_seed(device, generator)):
        return 0
    return _C.gpu_key(seed, 0)[0]


def _make_ready(device: torch.device, generator: torch.Generator) -> None:
    if device.type == "cuda":
        made_up = torch_gpu.made_up_seed(device, generator)
        ready[device.index] = torch_gpu.Handle.of(generator, made_up)
