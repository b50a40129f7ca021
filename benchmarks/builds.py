"""Times another build of the extension against this checkout's, in turns, in one process.

    python -m benchmarks.builds OTHER/_C.abi3.so [--paths avx512 avx2] [--only PATTERN]

Each figure is the other build's time over ours: the median of the turns, in one thread's CPU time.
"""

import argparse
import importlib.util
import itertools
import re
import statistics
import sys
import time

import torch

import fastnoise
from benchmarks import cases
from benchmarks.row import OURS, Row, plain
from fastnoise import _C
from fastnoise._backends import cpu
from fastnoise._checks import REAL
from fastnoise._engine import shortcut

LAYOUTS = {
    "dense": lambda **o: torch.ones(2**16, **o),
    "transposed": lambda **o: torch.ones(256, 256, **o).t(),
    "every other": lambda **o: torch.ones(2**16, 2, **o)[:, 0],
    "short rows": lambda **o: torch.ones(2**13, 7, **o)[:, :6],
}
WHOLE = torch.int8, torch.int16, torch.int32, torch.int64


def kernels():
    """Every draw, dtype and layout, at a size that stays in the cache."""
    g = fastnoise.Generator(0)

    def draw(function, *arguments):
        return lambda _: lambda x: function(x, *arguments, generator=g)

    def with_sigmas(x):
        sigma = torch.ones_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        mean = sigma.clone()
        return lambda x: fastnoise.normal_(x, sigma, mean=mean, generator=g)

    def with_probabilities(dtype):
        return lambda x: draw(fastnoise.bernoulli_, torch.full_like(x, 0.3, dtype=dtype))(x)

    draws = {
        **{
            name: (REAL, draw(getattr(fastnoise, name)))
            for name in ("normal_", "add_normal_", "uniform_", "trunc_normal_", "exponential_")
        },
        "normal_ with tensors": (REAL, with_sigmas),
        "dropout": (REAL, draw(fastnoise.dropout)),
        "bernoulli_": (WHOLE, draw(fastnoise.bernoulli_)),
        "bernoulli_ with float32s": (WHOLE, with_probabilities(torch.float32)),
        "bernoulli_ with float64s": (WHOLE, with_probabilities(torch.float64)),
        "randint_like": (WHOLE, draw(fastnoise.randint_like, 100)),
    }
    for (case, (dtypes, prepare)), (layout, make) in itertools.product(
        draws.items(), LAYOUTS.items()
    ):
        yield from (Row(f"kernel {case}", layout, dtype, make, {OURS: prepare}) for dtype in dtypes)
    replay = fastnoise.replay.Generator(0, gpu="T4")
    for dtype, power in itertools.product((torch.float32, torch.float64), (6, 14, 18)):
        again = plain(fastnoise=lambda x, n=2**power: replay.randn(n, dtype=x.dtype))
        yield Row("kernel replay", f"2^{power}", dtype, LAYOUTS["dense"], again)


def switches(file):
    """For each of the two builds, a function that makes the package call it."""
    spec = importlib.util.spec_from_file_location("_C", file)
    other = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(other)
    uses = [
        (vars(module), name, value.__name__)
        for module in [m for name, m in sys.modules.items() if name.startswith("fastnoise")]
        for name, value in vars(module).items()
        if type(value) is type(len) and value.__self__ is _C
    ]

    def switch(functions):
        return lambda: [where.update({name: functions[own]}) for where, name, own in uses]

    ours, theirs = switch(dict(vars(_C))), switch(vars(other))
    theirs()
    _C.set_tables(cpu.tables())
    shortcut.configure()
    return ours, theirs


def ratio(builds, function, x, seconds):
    """Also our time for one call."""

    def timed(build, calls):
        build()
        function(x)
        start = time.thread_time()
        for _ in range(calls):
            function(x)
        return (time.thread_time() - start) / calls

    once = min(timed(build, 1) for build in builds)
    calls = max(1, int(0.001 / once))
    turns = max(5, int(seconds / (2 * (calls + 1) * once)))
    times = [[timed(build, calls) for build in builds] for _ in range(turns)]
    return statistics.median(b / a for a, b in times), statistics.median(a for a, _ in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other")
    parser.add_argument("--paths", nargs="+", default=cpu.PATHS[:2])
    parser.add_argument("--only", default="", help="a regular expression for a row's name")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each figure")
    args = parser.parse_args()
    torch.set_num_threads(1)
    builds = switches(args.other)
    print(f"{'':68}", *(f"{path:>21}" for path in args.paths))
    for row in itertools.chain(kernels(), cases.rows("cpu", 1)):
        name = f"{row.case}, {row.size}, {str(row.dtype).removeprefix('torch.')}"
        if OURS not in row.contenders or not re.search(args.only, name):
            continue
        x, figures = row.make(dtype=row.dtype, device="cpu"), []
        for path in args.paths:
            with fastnoise.use_backend(f"cpu-{path}"):
                slower, ours = ratio(builds, row.contenders[OURS](x), x, args.seconds)
            figures.append(f"{slower:5.2f} of {ours * 1e6:9.1f} us")
        print(f"{name:68}", *figures, flush=True)


if __name__ == "__main__":
    main()
