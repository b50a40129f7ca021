"""Default keys in a CUDA graph under `install(match_cpu=True)`, where they come from the CPU.

A replay gets the keys that the same step would take eagerly.

A captured draw reads its key from a table on the GPU, which is refilled from torch's CPU generator
before each replay. During the capture it takes a key as usual, but only to learn that key's place
in the generator's sequence. So a checkpoint that rewinds the generator gets the same row again,
where a count of the draws would give it a new one.
"""

import itertools
import threading
import weakref

import torch
from torch import Tensor

from .._backends.capture import capture_id, lasting, outside_capture
from .._torch.checkpoints import backward_pass
from .._torch.devices import assert_later, capturing
from .._torch.seeds import last_seeding
from .._torch.tracing import unwatched
from . import torch_cpu
from .torch_cpu import next_words, notify_observers, observers, twister_state

Words = tuple[int, int]  # A key's seed and stream.
_ROWS = 512  # In each table. A capture adds tables as it needs them.
_LOOKS_AHEAD = 2**14  # The most words that the host may draw between two captured draws.
_SEEDED = (
    "torch's CPU generator was seeded during the capture of a CUDA graph, or set to a state from"
    " outside it, and a replay cannot do the same; set it before graph.replay() instead"
)
_NOT_REFILLED = (
    "fastnoise: under match_cpu=True, a graph that is not launched by CUDAGraph.replay() would"
    " repeat its noise"
)

_open: dict[int, "Capture"] = {}  # By CUDA's number for the capture.
# The live capture that drew each key. Backward may be captured apart from its forward pass, and a
# checkpoint that it recomputes must then read the keys of the forward graph's latest replay.
_owners: "weakref.WeakValueDictionary[Words, Capture]" = weakref.WeakValueDictionary()
_stand_ins = itertools.count()


def current(device: torch.device, is_installed: bool) -> "Capture":
    """The capture that is under way on `device`. It raises if that can have no default keys."""
    capture = _open.get(capture_id(device)[0]) if _open else None
    if capture is not None and capture.device != device:
        raise RuntimeError(
            f"this graph was begun on {capture.device}, so it has no keys for a draw on {device};"
            " capture a graph on each device"
        )
    if capture is None and is_installed:
        raise RuntimeError(
            "under fastnoise.install(match_cpu=True), each replay of this graph would repeat the"
            " noise, because it was not begun by torch.cuda.CUDAGraph on an NVIDIA GPU while"
            " install was in force; draw outside the graph, or leave out match_cpu"
        )
    if capture is None:
        raise RuntimeError(
            "a draw with no generator takes its key on the host, so each replay of this graph would"
            " repeat the noise; pass generator=fastnoise.Generator(seed), or call"
            " fastnoise.install() before the capture"
        )
    return capture


def _peek() -> Words:
    return torch_cpu.peek()[:2]


class Capture:
    """The keys of one graph. Make it just after the capture has begun on the current stream."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.number, self._thread = capture_id(self.device)[0], threading.get_ident()
        self._state, self._seeding = torch.default_generator.get_state(), last_seeding()
        # `_owners` finds a capture by a key, but two captures that began at one state would draw
        # the same keys. So a later capture gives the generator a stand-in state, until `end`.
        self._stands_in = bool(_owners)
        if self._stands_in:
            key = _peek()[0], next(_stand_ins), 0
            torch.default_generator.set_state(twister_state(key, self._state))
        self._ahead = torch.default_generator.clone_state()
        self._words: list[int] = []  # The start of the sequence,
        self._places: dict[Words, int] = {}  # and where each pair of neighbours begins in it.
        self._rows: dict[Words, Tensor] = {}  # Each key's row in one of the tables.
        self._tables: list[Tensor] = []
        # Other captures whose rows this graph reads. Their tables must live as long as it does.
        self._borrowed: set[Capture] = set()
        self._is_disturbed = False  # Whether another thread has drawn since the capture began.
        self._moves: int | None = None  # The words that a replay takes. None until the end.
        self._last_stream: torch.cuda.Stream | None = None
        _open[self.number] = self
        observers.add(self._observe)

    def has_draws(self) -> bool:
        return bool(self._rows or self._borrowed)

    def is_needed(self) -> bool:
        """Once it has ended: whether each replay needs keys, or has to move the generator."""
        return self.has_draws() or bool(self._moves)

    def row_for(self, key: tuple[int, int, int]) -> Tensor:
        """Where a captured draw, which has just taken `key`, will find its key at each replay."""
        words = key[:2]
        if last_seeding() != self._seeding:
            raise RuntimeError(_SEEDED)
        if (owner := _owners.get(words)) is not None:
            self._borrowed |= {owner} - {self}
            return owner._rows[words]
        if self._place(words) is None:
            raise RuntimeError(_SEEDED)
        # Row 0 is a flag that `refill` sets. The graph asserts that it is set, and then clears it.
        row = len(self._rows) + 1
        if row == 1 or row % _ROWS == 0:
            with outside_capture(self.device):
                self._tables.append(lasting((_ROWS, 3), torch.int64, self.device).zero_())
        if row == 1:
            with unwatched():
                assert_later(self._tables[0][0, 0], _NOT_REFILLED)
                self._tables[0][0].zero_()
        self._rows[words], _owners[words] = self._tables[-1][row % _ROWS], self
        return self._rows[words]

    def end(self) -> None:
        """The capture itself draws nothing, so this puts the generator back."""
        observers.discard(self._observe)
        if _open.pop(self.number, None) is None:
            return
        if not (self._rows or self._stands_in):
            self._moves = 0
            return
        moves = self._place(_peek()) if last_seeding() == self._seeding else None
        if moves is None and self.has_draws():
            raise RuntimeError(_SEEDED)
        # Another thread's keys would be taken again, unless they came from the stand-in.
        if moves is not None and (self._stands_in or not self._is_disturbed):
            torch.default_generator.set_state(self._state)
        self._moves = moves or 0
        places = [self._places[words] for words in self._rows]
        self._needed = max([self._moves, *(place + 2 for place in places)])
        # Two words follow all the others: a 0 for each key's offset, and a 1 for the first row.
        indices = [self._needed + 1] * 3
        indices += [index for place in places for index in (place, place + 1, self._needed)]
        self._indices = torch.tensor(indices, dtype=torch.int64, device="cpu")
        self._words, self._places = [], {}

    def refill(self) -> None:
        """Call it before each replay, on the stream that will run that."""
        if self._moves is None:
            raise RuntimeError("this graph's capture failed or has not ended, so it has no keys")
        if not (self._rows or self._moves):
            return
        if capturing(self.device):
            raise RuntimeError(
                "a graph that draws cannot be replayed inside another capture, whose replays would"
                " repeat its noise; capture the code itself"
            )
        with unwatched():
            words = torch.zeros(self._needed + 2, dtype=torch.int64, device="cpu")
            words[-1] = 1
            # New pinned memory each time, since the host may be several replays ahead of the GPU.
            keys = torch.empty(len(self._indices), dtype=torch.int64, device="cpu", pin_memory=True)
            notify_observers()
            torch_cpu.fill_with_words(words[: self._moves])
            if self._needed > self._moves:  # The step draws further, and then rewinds.
                ahead = torch.default_generator.clone_state()
                words[self._moves : -2] = next_words(ahead, self._needed - self._moves)
            torch.index_select(words, 0, self._indices, out=keys)
            self._follow_stream()
            for table, part in zip(self._tables, keys.view(-1, 3).split(_ROWS), strict=False):
                table[: len(part)].copy_(part, non_blocking=True)

    def _follow_stream(self) -> None:
        """A replay on another stream may still be reading the tables."""
        stream = torch.cuda.current_stream(self.device)
        # In torch 2.11, a stream is neither equal nor unequal to None.
        if self._last_stream is None or stream != self._last_stream:
            if self._last_stream is not None:
                stream.wait_stream(self._last_stream)
            for table in self._tables:
                table.record_stream(stream)
            self._last_stream = stream

    def _place(self, words: Words) -> int | None:
        """Where they begin in the sequence, counted in words."""
        limit = len(self._words) + _LOOKS_AHEAD
        while words not in self._places and len(self._words) < limit:
            start = max(len(self._words) - 1, 0)
            self._words += (word % 2**64 for word in next_words(self._ahead, 256).tolist())
            pairs = itertools.pairwise(self._words[start:])
            self._places.update(zip(pairs, itertools.count(start), strict=False))
        return self._places.get(words)

    def _observe(self) -> None:
        self._is_disturbed |= threading.get_ident() != self._thread and backward_pass() == -1
