"""`make gpu-check`: everything that needs a real GPU, with one report. It needs no network."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "--show-capture=no",
    "--disable-warnings",
]
# Every variant of both back ends, on small and large tensors.
SANITIZED = "(known_answers or any_shape or long_runs or each_row or broadcast) and not gpu-cpu"


def steps(folder):
    """Each is a title, a command (None if it cannot run here) and a limit in seconds."""
    workers = min(os.cpu_count(), 12)
    parallel = ["-n", str(workers), "--dist=worksteal", "-p", "no:benchmark"] * bool(
        importlib.util.find_spec("xdist")
    )
    yield "info", [sys.executable, "-m", "fastnoise", "info"], 30
    yield "tests", [*PYTEST, "-m", "gpu", *parallel], 400
    yield "verify", [sys.executable, "-m", "fastnoise", "verify"], 60
    tool = shutil.which("compute-sanitizer")
    memcheck = [tool, "--error-exitcode=1", "--report-api-errors=no", *PYTEST, "-m", "gpu"]
    yield (
        "compute-sanitizer",
        tool and [*memcheck, "tests/backends/test_backends.py", "-k", SANITIZED],
        90,
    )
    run = folder / "bench.json"
    options = ["-m", "gpu", "--benchmark-quiet", f"--benchmark-json={run}"]
    yield "benchmarks", [*PYTEST, "benchmarks", *options], 300
    yield "results", [sys.executable, "-m", "benchmarks.report", "--print", str(run)], 15


def main(folder):
    if not torch.cuda.is_available():
        return "gpu-check needs a GPU that torch can use"
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    with (folder / "report.md").open("w") as report:
        for title, command, limit in steps(folder):
            start, verdict, output = time.monotonic(), "not installed", b""
            if command:
                # Without torch's cache, the sanitizer sees the bounds of each tensor.
                extra = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if "sanitizer" in title else {}
                options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                try:
                    done = subprocess.run(command, env=os.environ | extra, timeout=limit, **options)
                    verdict, output = "FAILED" if done.returncode else "passed", done.stdout
                except subprocess.TimeoutExpired as error:
                    verdict, output = "FAILED (out of time)", error.stdout or b""
            failed += [title] * verdict.startswith("FAILED")
            heading = f"{title}: {verdict}, {time.monotonic() - start:.0f} s"
            print(heading, flush=True)
            print(f"## {heading}\n\n```\n{output.decode()}```\n", file=report, flush=True)
    print(f"The report is {report.name}")
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
