"""`make gpu-check`: everything that needs a real GPU, with one report. It needs no network."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
LIMIT = 280  # Seconds for a step. Some machines end a command after five minutes.
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
LAUNCH_KERNELS = [sys.executable, "-m", "tools.launch_kernels"]


class Step(NamedTuple):
    command: list[str]
    settings: tuple[tuple[str, str], ...] = ()  # Environment variables.


def steps(folder: Path) -> dict[str, Step]:
    """In order. "kernels" comes early because it leaves every kernel compiled for the others."""
    workers = ["-n", str(min(os.cpu_count() or 1, 12)), "--dist=worksteal", "-p", "no:benchmark"]
    tests = [*PYTEST, "--show-capture=no", *workers * bool(importlib.util.find_spec("xdist"))]

    def sanitizer(tool: str) -> Step:
        options = ["--tool", tool, "--error-exitcode=1", "--kernel-name", "kns=fastnoise_"]
        options += ["--report-api-errors=no"] * (tool == "memcheck")
        # Without torch's cache each tensor is an allocation, whose bounds the sanitizer knows.
        no_cache = "PYTORCH_NO_CUDA_MEMORY_CACHING", "1"
        return Step(["compute-sanitizer", *options, *LAUNCH_KERNELS], (no_cache,))

    def benchmarks(name: str, chosen: str) -> Step:
        output = "--benchmark-quiet", f"--benchmark-json={folder / name}.json"
        return Step([*PYTEST, "benchmarks", "-m", "gpu", f"-k=({chosen})", *output])

    runs = [str(folder / f"{name}.json") for name in ("fills", "draws", "programs", "compiled")]
    return {
        "info": Step([sys.executable, "-m", "fastnoise", "info"]),
        "kernels": Step(LAUNCH_KERNELS),
        "verify": Step([sys.executable, "-m", "fastnoise", "verify"]),
        "kernel-tests": Step([*tests, "-m", "kernels"]),
        "other-tests": Step([*tests, "-m", "gpu and not kernels"]),
        **{tool: sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")},
        "bench-fills": benchmarks("fills", "-fill-"),
        "bench-draws": benchmarks("draws", "not -fill- and not install"),
        "bench-programs": benchmarks("programs", "install and not compiled"),
        "bench-compiled": benchmarks("compiled", "install and compiled"),
        "results": Step([sys.executable, "-m", "benchmarks.report", "--print", *runs]),
    }


def run(step: Step, log: Path, limit: float) -> str:
    """The verdict. Whatever the step has started is ended with it, so that it frees the GPU."""
    with log.open("w") as output:
        if not shutil.which(step.command[0]):
            return f"skipped ({step.command[0]} is not installed)"
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=os.environ | dict(step.settings),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return "FAILED" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        return "FAILED (out of time)"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main(arguments: list[str] | None = None) -> int | str:
    names = list(steps(ROOT))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="step", help=f"any of {', '.join(names)}")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check", metavar="FOLDER")
    parser.add_argument("--limit", type=float, default=LIMIT, metavar="SECONDS", help="of a step")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.steps if name not in names]:
        parser.error(f"there is no step {unknown[0]!r}; choose from {', '.join(names)}")
    import torch

    if not torch.cuda.device_count():
        return "gpu-check needs a GPU that torch can use"
    # `timeout` and CI runners end a command with SIGTERM, which would leave the step running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was ended"))
    folder, failed = options.report.resolve(), []
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "report.md").open("w") as report:
        for name in options.steps or names:
            start, log = time.monotonic(), folder / "step.log"
            verdict = run(steps(folder)[name], log, options.limit)
            failed += [name] * verdict.startswith("FAILED")
            heading = f"{name}: {verdict}, {time.monotonic() - start:.0f} s"
            print(heading, flush=True)
            output = log.read_text("utf-8", errors="replace")
            print(f"## {heading}\n\n```\n{output}```\n", file=report, flush=True)
            log.unlink()
    print(f"The report is {report.name}")
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
