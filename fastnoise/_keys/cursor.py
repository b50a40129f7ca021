"""A Generator's position in GPU memory, where each replay of a CUDA graph moves it on."""

import torch
from torch import Tensor

from .._backends.capture import capture_id, outside_capture
from .._errors import RefusedValueError
from .._torch.devices import capturing
from .tables import key_table

_LAST_OFFSET = 2**62  # Replays are not checked against the stream's end, so they start far from it.
# Each Cursor's tensor is kept for good, since a graph can outlive its Generator and still write it.
_alive: list[Tensor] = []


class Cursor:
    def __init__(self, device: torch.device, key: tuple[int, int, int]) -> None:
        self.device = device
        self._last_capture = (0, 0)
        with outside_capture(device), torch.inference_mode(False):
            self._state = _table(key).to(device)
        _alive.append(self._state)

    def check_capture(self, device: torch.device) -> None:
        if device != self.device:
            raise RuntimeError(
                f"this Generator was captured on {self.device}, so it cannot be captured on"
                f" {device}; give each device a generator.child(...)"
            )
        number, stream = capture_id(device)
        if number == self._last_capture[0] and stream != self._last_capture[1]:
            raise RuntimeError(
                "one capture drew from this Generator on two streams, which would race at replay;"
                " give each stream a generator.child(...)"
            )
        self._last_capture = number, stream

    def take(self, count: int) -> Tensor:
        """Records the work that copies the key and then moves the position."""
        key = self._state.clone()
        self._state[:, 2].add_(count)
        return key

    def read(self) -> int:
        self._wait()
        return int(self._state[0, 2])

    def write(self, key: tuple[int, int, int]) -> None:
        table = _table(key)
        self._wait()
        self._state.copy_(table)

    def _wait(self) -> None:
        if capturing(self.device):
            raise RuntimeError(
                "during capture a captured Generator can only draw on its GPU; read or set its"
                " state before or after the capture"
            )
        torch.cuda.synchronize(self.device)  # A replay may be running on any stream.


def check_offset(offset: int) -> None:
    if offset > _LAST_OFFSET:
        raise RefusedValueError(
            f"a captured Generator's offset must be at most 2**62; got {offset}"
        )


def _table(key: tuple[int, int, int]) -> Tensor:
    check_offset(key[2])
    return key_table([key])
