import platform
from importlib import metadata

import torch


def pytest_benchmark_update_machine_info(machine_info):
    wanted = ("numpy", "triton", "jax", "mkl")
    installed = {d.name: d.version for d in metadata.distributions() if d.name in wanted}
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    machine_info["versions"] = versions | dict(sorted(installed.items()))
