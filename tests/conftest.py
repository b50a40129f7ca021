import sys

import pytest
import torch

import simulated_gpu
from tests import targets

pytest_plugins = ["tests.quick"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if (hardware := item.get_closest_marker("hardware")) and simulated_gpu.MODE:
        pytest.skip(f"the simulated GPU {hardware.args[0]}")


@pytest.fixture(autouse=True)
def _keep_validation_off():
    """The first compilation turns it off, as later ones need. Importing Pyro turns it on."""
    yield
    if "pyro" in sys.modules:
        torch.distributions.Distribution.set_default_validate_args(False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


@pytest.fixture(params=targets.MAIN)
def backend(request):
    """The device to put tensors on, once for each real or simulated back end."""
    with targets.use(request.param) as device:
        yield device


@pytest.fixture(params=targets.WAYS)
def each_way(request):
    """Once with the shortcut, once as on an untested torch, and once with no shortcut."""
    with targets.way(request.param):
        yield


@pytest.fixture
def threads():
    """Sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
