"""The stand-in driver, called through its shared library as a launcher would call it."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_void_p
from pathlib import Path

import numpy as np
import pytest

from simulated_gpu import shim
from simulated_gpu.driver import DriverError, Result, StandInDriver
from simulated_gpu.ptx import AccessError

from .ptx.compilers import compile_cuda
from .ptx.harness import handwritten

SOURCE = """extern "C" __global__ void __launch_bounds__(256) add(int* out, int amount) {
    out[blockIdx.x * blockDim.x + threadIdx.x] += amount; }"""
OCCUPANCY = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
NO_OPTIONS = (None, None, 0) * 2
HEADER = Path("/usr/local/cuda/include/cuda.h")


class Client:
    def __init__(self, devices=(((8, 6), 28), ((9, 0), 132))):
        self.driver = StandInDriver(devices)
        self.library = ctypes.CDLL(self.driver.path)
        self.out = np.zeros(64, np.int32)

    def call(self, name, *args) -> Result:
        function = getattr(self.library, name)
        function.argtypes = shim.SIGNATURES[name]
        return Result(function(*args))

    def get(self, name, *args):
        """The value that an entry point returns through its first argument."""
        out = shim.SIGNATURES[name][0]._type_()
        assert self.call(name, byref(out), *args) == Result.SUCCESS, self.driver.errors
        return out.value

    def load(self, device: int) -> int:
        self.driver.set_device(device)
        return self.kernel(compile_cuda(SOURCE, "compute_80")[0].encode())

    def kernel(self, image: bytes, name=b"add") -> int:
        library = self.get("cuLibraryLoadData", image, *NO_OPTIONS)
        return self.get("cuLibraryGetKernel", library, name)

    def try_image(self, image: bytes, name=b"add") -> Result:
        """The first failure on the way from an image to a function in the current context."""
        out = c_void_p()
        return (
            self.call("cuLibraryLoadData", byref(out), image, *NO_OPTIONS)
            or self.call("cuLibraryGetKernel", byref(out), out.value, name)
            or self.call("cuKernelGetFunction", byref(c_void_p()), out)
        )

    def launch(self, function, grid=(2, 1, 1), block=(32, 1, 1), shared=0, stream=0, skip=0):
        values = c_void_p(self.out.ctypes.data + skip), c_int(5)
        params = (c_void_p * 2)(*map(ctypes.addressof, values))
        result = self.call("cuLaunchKernel", function, *grid, *block, shared, stream, params, None)
        values[1].value = 999  # The driver must have taken a copy.
        return result


@pytest.fixture
def client():
    client = Client()
    client.driver.devices[1].memory.map(client.out.ctypes.data, client.out.nbytes)
    return client


def test_a_launch_from_start_to_finish(client):
    ptx, cubin = compile_cuda(SOURCE, "sm_90")
    client.driver.register(cubin, ptx)
    assert client.call("cuInit", 0) == Result.SUCCESS
    device = client.get("cuDeviceGet", 1)
    assert [client.get("cuDeviceGetAttribute", a, device) for a in (75, 76, 16)] == [9, 0, 132]
    context = client.get("cuDevicePrimaryCtxRetain", device)
    assert client.get("cuCtxGetCurrent") is None
    assert client.call("cuCtxPushCurrent_v2", context) == Result.SUCCESS
    function = client.kernel(cubin)
    assert client.get("cuCtxGetDevice") == device
    stream = client.driver.create_stream(1)
    assert client.launch(function, stream=stream) == Result.SUCCESS
    assert client.get("cuCtxPopCurrent_v2") == context
    assert client.driver.context_stack == []
    assert client.driver.launches == [(1, stream, "add", (2, 1, 1), (32, 1, 1), context)]
    assert (client.out == 5).all()


def test_init_comes_first_and_drivers_are_independent(client):
    other, out = Client(), byref(c_int())
    assert other.call("cuInit", 1) == Result.INVALID_VALUE
    assert other.call("cuInit", 0) == Result.SUCCESS
    assert other.call("cuDeviceGet", out, 2) == Result.INVALID_DEVICE
    assert other.call("cuDeviceGet", None, 0) == Result.INVALID_VALUE
    assert other.call("cuDeviceGetAttribute", out, -1, 0) == Result.INVALID_VALUE
    assert client.call("cuDeviceGet", out, 0) == Result.NOT_INITIALIZED
    assert Client([]).call("cuInit", 0) == Result.NO_DEVICE


def test_contexts_are_per_thread(client):
    function = client.load(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(client.get, "cuCtxGetCurrent").result() is None
        assert pool.submit(client.launch, function).result() == Result.INVALID_CONTEXT
        popped = pool.submit(client.call, "cuCtxPopCurrent_v2", None)
        assert popped.result() == Result.INVALID_CONTEXT
    unretained = client.driver.devices[0].context
    assert client.call("cuCtxPushCurrent_v2", unretained) == Result.INVALID_CONTEXT
    assert client.launch(function) == Result.SUCCESS


def test_handles_and_memory_belong_to_one_device(client):
    foreign = client.get("cuKernelGetFunction", client.load(1))
    assert client.try_image(handwritten("").encode(), b"x") == Result.NOT_FOUND
    function = client.load(0)
    assert client.call(OCCUPANCY, byref(c_int()), foreign, 32, 0) == Result.INVALID_HANDLE
    assert client.launch(function % 2**32) == Result.INVALID_HANDLE
    with pytest.raises(DriverError, match="NOT_FOUND"):
        client.driver.check()
    assert client.launch(function) == Result.ILLEGAL_ADDRESS
    with pytest.raises(AccessError, match="out of bounds"):
        client.driver.check()
    assert not client.out.any()
    assert client.launch(function, stream=client.driver.create_stream(1)) == Result.SUCCESS


@pytest.mark.parametrize(
    "options",
    [
        {"grid": (0, 1, 1)},
        {"grid": (2**31, 1, 1)},
        {"grid": (1, 1, 65536)},
        {"block": (1, 1, 65)},
        {"block": (257, 1, 1)},
        {"shared": 48 * 1024 + 1},
    ],
)
def test_launch_limits(client, options):
    assert client.launch(client.load(1), **options) == Result.INVALID_VALUE
    assert client.driver.launches == []


def test_bad_parameters(client):
    function = client.load(1)
    assert client.call("cuLaunchKernel", function, *[1] * 6, 0, 0, None, None) == 1
    assert client.launch(function, skip=2) == Result.MISALIGNED_ADDRESS


@pytest.mark.parametrize(
    ("arch", "device", "expected"),
    [
        ("sm_80", 0, Result.SUCCESS),
        ("sm_89", 0, Result.NO_BINARY_FOR_GPU),
        ("sm_80", 1, Result.NO_BINARY_FOR_GPU),
        ("compute_75", 1, Result.SUCCESS),
        ("compute_90", 0, Result.INVALID_PTX),
        ("compute_90a", 1, Result.SUCCESS),
    ],
)
def test_an_image_must_suit_the_device(client, arch, device, expected):
    ptx, cubin = compile_cuda(SOURCE, arch)
    client.driver.register(cubin, ptx)
    client.driver.set_device(device)
    assert client.try_image(cubin or ptx.encode()) == expected


def test_bad_images():
    client = Client([((6, 1), 6)])
    client.driver.set_device(0)

    def load(body="", params=""):
        ptx = handwritten(body).replace("sm_90", "sm_61").replace("pointer)", f"pointer{params})")
        return client.try_image(ptx.encode(), b"k")

    assert load(params=", .param .b8 rest[4088]") == Result.SUCCESS
    assert load(params=", .param .b8 rest[4089]") == Result.INVALID_PTX
    assert load(".shared .b8 tile[49153];") == Result.INVALID_PTX
    assert load("frobnicate;") == Result.INVALID_PTX
    for image in (b"garbage", compile_cuda(SOURCE, "sm_90")[1]):
        assert client.try_image(image) == Result.INVALID_IMAGE


@pytest.mark.parametrize(
    ("threads", "shared", "blocks"), [(256, 0, 8), (32, 0, 32), (256, 41000, 5), (256, 50000, 0)]
)
def test_occupancy(client, threads, shared, blocks):
    function = client.get("cuKernelGetFunction", client.load(1))
    assert client.get(OCCUPANCY, function, threads, shared) == blocks


def test_more_shared_memory_must_be_asked_for_on_each_device(client):
    kernel, size = client.load(1), 100 * 1024
    assert client.call("cuKernelSetAttribute", 8, size, kernel, 0) == Result.INVALID_VALUE
    assert client.launch(kernel, shared=size) == Result.INVALID_VALUE
    assert client.call("cuKernelSetAttribute", 8, size, kernel, 1) == Result.SUCCESS
    assert client.launch(kernel, shared=size) == Result.SUCCESS


def test_an_injected_failure_happens_once(client):
    function = client.load(1)
    client.driver.fail_next("cuLaunchKernel", Result.OUT_OF_MEMORY)
    assert [client.launch(function), client.launch(function)] == [2, 0]
    assert (client.out == 5).all()
    client.driver.check()


def test_an_unexpected_exception_is_kept(client):
    function = client.load(1)
    client.driver.devices[1].memory = None
    assert client.launch(function) == Result.UNKNOWN
    with pytest.raises(AttributeError):
        client.driver.check()


def test_error_names_need_no_init(client):
    name = c_void_p()
    assert client.call("cuGetErrorName", 201, byref(name)) == Result.SUCCESS
    assert c_char_p(name.value).value == b"CUDA_ERROR_INVALID_CONTEXT"
    assert client.call("cuGetErrorName", 12345, byref(name)) == Result.INVALID_VALUE
    assert name.value is None


@pytest.mark.skipif(not HEADER.exists(), reason="the CUDA toolkit is not installed")
def test_codes_and_signatures_match_the_real_header():
    subprocess.run([*shim.COMPILER, "-fsyntax-only", "-include", HEADER, shim.SOURCE], check=True)
    codes = dict(re.findall(r"(CUDA_\w+) += (\d+)", HEADER.read_text()))
    assert [int(codes[code.full_name]) for code in Result] == list(Result)
