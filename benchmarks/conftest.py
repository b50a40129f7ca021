import json
import platform
from importlib import metadata
from pathlib import Path

import cpuinfo
import pytest
import torch

WIDTHS = [("avx512f", "AVX-512"), ("avx2", "AVX2")]


def pytest_addoption(parser):
    parser.addoption("--timings", type=Path, help="add a line of JSON to this file for each timing")


def machine():
    cpu = cpuinfo.get_cpu_info()
    wanted = ("numpy", "triton", "jax", "mkl")
    installed = {d.name: d.version for d in metadata.distributions() if d.name in wanted}
    versions = [("Python", platform.python_version()), ("torch", torch.__version__)]
    return {
        "cpu": cpu["brand_raw"],
        "cores": cpu["count"],
        "width": next((name for flag, name in WIDTHS if flag in cpu.get("flags", ())), cpu["arch"]),
        "versions": ", ".join(map(" ".join, versions + sorted(installed.items()))),
    }


@pytest.fixture(scope="session")
def record(pytestconfig):
    """Writes a timing at once, so that a run that is cut short keeps what it has measured."""
    if not (path := pytestconfig.getoption("timings")):
        yield lambda **_: None
        return
    described = machine()
    with path.open("a", encoding="utf-8") as file:
        yield lambda **timing: print(json.dumps(timing | described), file=file, flush=True)
