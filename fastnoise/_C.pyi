from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")

def set_tables(files: bytes, /) -> None:
    """Takes `_backends.cpu.tables()`."""

def operations() -> list[tuple[Any, ...]]:
    """What csrc/ops says of each operation, as the fields of `job.Traits`."""

def cpu_paths() -> list[str]:
    """The instruction sets that this CPU can run, fastest first."""

def cpu_fill(
    path: int, threads: int, job: tuple[Any, ...], seed: int, stream: int, offset: int, keys: int, /
) -> None:
    """Runs a job on `cpu_paths()[path]`."""

def cuda_kernel(
    loaded: bytes, current_stream: Callable[[int], int], device: int, check: Callable[..., None], /
) -> Callable[[Any, int, int, int, int], None]:
    """A Kernel. `loaded` is a CudaKernel (csrc/cuda/launch.h), and `check` takes errors."""

def cuda_launch(loaded: bytes, stream: int, blocks: int, threads: int, params: bytes, /) -> int:
    """Launches the main entry of a CudaKernel with these parameters, and returns a CUresult."""

def plan(
    op: int, by_row: bool, small: int, most_in_view: int, windows: tuple[Any, ...], /
) -> tuple[tuple[int, Any], ...] | int:
    """Jobs, each after the index of a window that it fills, or else a Reason (csrc/plan/planner.h).

    A window is (constants, tensor, start, row, whole_strides, *operands), and a tensor is
    (address, dtype, device, sizes, strides).
    """

def is_backed(
    address: int, sizes: Any, strides: Any, itemsize: int, storage_offset: int, nbytes: int, /
) -> bool:
    """Whether a storage of `nbytes` holds all of a tensor's elements."""

def shares_memory(sizes: Any, strides: Any, /) -> bool:
    """Whether two of a tensor's elements have one address."""

def normal_constants(op: int, dtype: int, sigma: float, second: float, /) -> tuple[float, float]:
    """The scale and the shift, or infinity for one that is too large. See csrc/plan/traits.h."""

def configure(objects: dict[str, Any], /) -> tuple[bool, bool, bool]:
    """Hands `shortcut` the objects that it works with. Until then it declines every draw.

    Returns whether it can work, and whether it uses torch's exports and its generator's layout.
    """

def shortcut(
    target: Any,
    operation: Any,
    arguments: tuple[Any, ...],
    keys: Any,
    new: bool,
    formula: Any,
    kept: list[Any] | None,
    /,
) -> Any:
    """As `_engine.fill.fill`, or None if it declines."""

def fill_kernel(
    operation: Any, defaults: tuple[Any, ...], reverse: bool, general: Callable[..., _T], /
) -> Callable[..., _T]:
    """A kernel for one of torch's in-place operators, which runs no Python for a plain draw.

    The arguments after the tensor, perhaps reversed, are the operation's. `general` does the rest.
    """

def randperm_kernel(operation: Any, general: Callable[..., _T], /) -> Callable[..., _T]:
    """The same for a small randperm with `out=`. The operation makes the keys that it sorts."""

def default_key(device: int, for_torch: bool, /) -> tuple[int, int, int] | None:
    """Takes the default key of a CUDA device, or of the CPU for -1, if nothing is unusual."""

def twister_key(visible: bool, /) -> tuple[int, int, int] | None:
    """Takes a key from torch's default CPU generator, if it may be read from that one's memory."""

def gpu_key(seed: int, offset: int, /) -> tuple[int, int, int]:
    """The key that a GPU's generator gives in this state."""

def take_gpu_state(handle: Any, /) -> tuple[int, int]:
    """Reads a generator's seed and offset and adds 4 to that. No other thread can come between."""

def is_eager_memory(tensor: Any, /) -> bool:
    """Whether it is quickly seen that this call is eager, and the tensor plain and not empty."""

def take(words: list[bytearray], count: int, /) -> tuple[tuple[int, int, int], ...] | int:
    """Moves these Generators' words and returns their keys, in one step that nothing interrupts.

    If one would pass the stream's end, none moves, and the result is that one's offset.
    """

def argsort(address: int, count: int, threads: int, /) -> None:
    """Replaces fewer than 2^32 int64 keys by their stable argsort. It is made for uniform keys."""

def first_refused(
    input: int, rows: int, n: int, size: int, output: int, count: int, threads: int, /
) -> int:
    """This and the next two are the steps in csrc/cpu/categories.h."""

winners = choose = first_refused

def to_simplex(logs: int, count: int, n: int, out: int, itemsize: int, /) -> None:
    """Finishes a Dirichlet draw of `count` float32 or float64 values (csrc/cpu/simplex.h)."""

def small_rows(input: Any, samples: Any, replacement: Any, /) -> tuple[int, int, int, int] | None:
    """Those steps' first arguments, if a multinomial draw is small, eager and right as it is."""

def as_doubles(tensor: Any, most: int, /) -> bytes | None:
    """A plain CPU tensor's first elements as float64s, sooner than NumPy could give them.

    None unless it is contiguous, and of float32, float64 or int64.
    """

def exactly(function: Callable[..., _T], args: tuple[Any, ...], /) -> _T:
    """Calls `function(*args)` while this thread rounds to nearest and keeps subnormals."""

def replay(
    path: int,
    threads: int,
    address: int,
    count: int,
    seed: int,
    block: int,
    grid: int,
    scale: float,
    shift: float,
    wide: bool,
    /,
) -> None:
    """Fills memory as one launch of torch's CUDA normal kernel does (csrc/replay/replay.h)."""

def advise_huge_pages(address: int, nbytes: int, /) -> None: ...
