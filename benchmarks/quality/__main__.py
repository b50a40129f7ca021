"""Measures the statistical quality of fastnoise. Exits with 1 if any check fails."""

import argparse
import math
import shutil
import sys

import torch

from . import bounded, dieharder, draws, independence, samples, shape, transform, variates

PARTS = {
    "transform": transform.run,
    "shape": shape.run,
    "independence": independence.run,
    "samples": samples.run,
    "bounded": bounded.run,
    "draws": draws.run,
    "variates": variates.run,
    "dieharder": dieharder.run,
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run"
    )
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies every sample size but dieharder's"
    )
    arguments = parser.parse_args(argv)
    if not 0 < arguments.scale < math.inf:
        parser.error(f"--scale must be a positive number; got {arguments.scale}")
    if "dieharder" in arguments.only and not shutil.which("dieharder"):
        parser.error("dieharder is not installed; install it, or name the other parts with --only")

    verdicts = []
    for part in arguments.only:
        print(f"## {part}\n\n| Check | Measured | Criterion | Verdict |\n|---|---|---|---|")
        for *cells, passed in PARTS[part](arguments.scale):
            print("|", " | ".join(cells), "|", "ok" if passed else "FAILED", "|", flush=True)
            verdicts.append(passed)
        print()
    print(f"{sum(verdicts)} of {len(verdicts)} checks passed.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    torch.set_num_threads(1)  # The chunks are too small to share.
    sys.exit(main())
