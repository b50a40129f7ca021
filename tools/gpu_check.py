"""`make gpu-check`: what needs a real GPU, the most valuable first, in 25 minutes with no network.

A command lasts at most 8 minutes. The next one goes on from the report that it left.
"""

import argparse
import contextlib
import importlib.util
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# Seconds. They leave room to start a machine and build, in half an hour and in ten minutes.
BUDGET, COMMAND = 25 * 60, 8 * 60
FASTNOISE = [sys.executable, "-m", "fastnoise"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
LAUNCH_KERNELS = [sys.executable, "-m", "tools.launch_kernels"]
HEADING = re.compile(r"^## ([\w-]+): ((?:passed|skipped|FAILED).*), (\d+) s$", re.MULTILINE)


class Step(NamedTuple):
    limit: int  # Seconds.
    command: list[str]
    settings: tuple[tuple[str, str], ...] = ()  # Environment variables.


def steps(folder: Path) -> dict[str, Step]:
    """In order. "kernels" comes early because it leaves every kernel compiled for the others."""
    workers = ["-n", str(min(os.cpu_count() or 1, 12)), "--dist=worksteal", "-p", "no:benchmark"]
    tests = [*PYTEST, "--show-capture=no", *workers * bool(importlib.util.find_spec("xdist"))]
    keys = "tests/keys/test_torch_gpu.py", "tests/benchmarks/test_gpu_steps.py", "-k=not each_way"

    def sanitizer(tool: str) -> Step:
        options = ["--tool", tool, "--error-exitcode=1", "--kernel-name", "kns=fastnoise_"]
        options += ["--report-api-errors=no"] * (tool == "memcheck")
        # Without torch's cache each tensor is an allocation, whose bounds the sanitizer knows.
        no_cache = "PYTORCH_NO_CUDA_MEMORY_CACHING", "1"
        return Step(150, ["compute-sanitizer", *options, *LAUNCH_KERNELS], (no_cache,))

    def benchmarks(limit: int, chosen: str) -> Step:
        output = "--benchmark-quiet", f"--timings={folder / 'timings.jsonl'}"
        return Step(limit, [*PYTEST, "benchmarks", "-m", "gpu", f"-k=({chosen})", *output])

    return {
        "info": Step(60, [*FASTNOISE, "info"]),
        "keys": Step(120, [*PYTEST, *keys]),
        "kernels": Step(240, LAUNCH_KERNELS),
        "verify": Step(120, [*FASTNOISE, "verify"]),
        "bench-fills": benchmarks(120, "-fill-"),
        "bench-attention": benchmarks(150, "attention"),
        "bench-steps": benchmarks(120, "step and not compiled"),
        "bench": Step(90, [*FASTNOISE, "bench"]),
        "kernel-tests": Step(240, [*tests, "-m", "kernels"]),
        "racecheck": sanitizer("racecheck"),
        "memcheck": sanitizer("memcheck"),
        "other-tests": Step(300, [*tests, "-m", "gpu and not kernels"]),
        "bench-draws": benchmarks(150, "not (-fill- or attention or installed)"),
        "bench-compiled": benchmarks(240, "step and compiled"),
        "bench-libraries": benchmarks(120, "installed and not step"),
        "synccheck": sanitizer("synccheck"),
    }


def run(step: Step, log: Path, limit: float) -> str:
    """The verdict. Whatever the step has started is ended with it, so that it frees the GPU."""
    with log.open("w") as output:
        if not shutil.which(step.command[0]):
            return f"skipped ({step.command[0]} is not installed)"
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | dict(step.settings),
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


def recorded(report: Path) -> tuple[dict[str, str], int]:
    """Each step's latest verdict, and the seconds that all the commands so far have taken."""
    found = HEADING.findall(report.read_text("utf-8"))
    return {name: verdict for name, verdict, _ in found}, sum(int(each) for *_, each in found)


def check(all_steps: dict[str, Step], named: list[str], report: Path, is_limited: bool) -> str:
    """Runs the named steps, or else those that the report lacks. Returns what is wrong, if any."""
    report.touch()
    verdicts, spent = recorded(report)
    waiting = named.copy() or [name for name in all_steps if name not in verdicts]
    began, log = time.monotonic(), report.with_name("step.log")
    if not waiting:
        print("Every step is in the report already. To start again, delete its folder.")
    while waiting:
        name, start = waiting[0], time.monotonic()
        limit = all_steps[name].limit if is_limited else math.inf
        if is_limited and (spent + limit > BUDGET or start - began + limit > COMMAND):
            break
        verdict = run(all_steps[name], log, limit)
        heading = f"{waiting.pop(0)}: {verdict}, {time.monotonic() - start:.0f} s"
        print(heading, flush=True)
        with report.open("a", encoding="utf-8") as file:
            file.write(f"## {heading}\n\n```\n{log.read_text('utf-8', 'replace')}```\n\n")
        log.unlink()
        verdicts, spent = recorded(report)
    print(f"The report is {report}. Its steps have taken {spent} s.")
    failed = [name for name in named or verdicts if verdicts.get(name, "").startswith("FAILED")]
    problems = [f"failed: {', '.join(failed)}"] * bool(failed)
    if waiting:
        is_spent = spent + all_steps[waiting[0]].limit > BUDGET
        way_on = "the budget is spent; --no-limits goes on" if is_spent else "run it again"
        problems.append(f"not run yet: {', '.join(waiting)} ({way_on})")
    return "\n".join(problems)


def main(arguments: list[str] | None = None) -> int | str:
    names = list(steps(ROOT))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="step", help=f"any of {', '.join(names)}")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check", metavar="FOLDER")
    parser.add_argument("--no-limits", action="store_true", help="take as long as the steps need")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.steps if name not in names]:
        parser.error(f"there is no step {unknown[0]!r}; choose from {', '.join(names)}")
    import torch

    if not torch.cuda.device_count():
        return "gpu-check needs a GPU that torch can use"
    # `timeout` and CI runners end a command with SIGTERM, which would leave the step running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was ended"))
    (folder := options.report.resolve()).mkdir(parents=True, exist_ok=True)
    return check(steps(folder), options.steps, folder / "report.md", not options.no_limits) or 0


if __name__ == "__main__":
    sys.exit(main())
