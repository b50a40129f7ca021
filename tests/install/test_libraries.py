"""Unedited libraries draw the same numbers everywhere, and resume exactly."""

import hashlib
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import get_worker_info

import fastnoise
from fastnoise._backends import cpu

from . import programs
from .calls import assert_same

pytestmark = pytest.mark.filterwarnings("error:under fastnoise:RuntimeWarning")
CPU, aten = torch.device("cpu"), torch.ops.aten
LIBRARIES = {
    programs.trainer: ("transformers", "accelerate"),
    programs.diffusion: ("diffusers",),
    programs.vision: ("torchvision",),
    programs.fit: ("lightning",),
    programs.ppo: (),
}


@pytest.fixture(params=LIBRARIES, ids=lambda program: program.__name__)
def program(request):
    for name in LIBRARIES[request.param]:
        pytest.importorskip(name)
    if request.param is programs.vision and sys.platform != "linux":
        pytest.skip("its workers are forked")
    return request.param


class Log(TorchDispatchMode):
    """Writes a line for each draw, in a file for each DataLoader worker."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            func is aten.normal.Tensor_Tensor
        ):  # Its mean is a matrix product, which may round apart.
            state = torch.get_rng_state()
            self.write(func, func(torch.zeros_like(args[0]), torch.ones_like(args[1])))
            torch.default_generator.set_state(state)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            self.write(func, result[1] if func is aten.native_dropout.default else result)
        return result

    def write(self, func, values):
        digest = hashlib.sha256(values.detach().cpu().numpy().tobytes()).hexdigest()
        with (self.folder / f"{getattr(get_worker_info(), 'id', 'main')}.log").open("a") as file:
            print(func, digest, file=file)


def draws(program, folder, device=CPU, memory_format=torch.contiguous_format):
    folder.mkdir()
    with Log(folder):
        program(device, folder, 2, memory_format, False)
    found = {path.stem: path.read_text().splitlines() for path in folder.glob("*.log")}
    assert len(found) == (3 if program is programs.vision else 1)
    assert all(len(lines) > 8 for lines in found.values())
    return found


def test_every_draw_is_the_same_on_any_path_threads_and_memory_format(
    installed, program, threads, tmp_path
):
    threads(1)
    want = draws(program, tmp_path / "first")
    threads(2)
    with fastnoise.use_backend(f"cpu-{cpu.PATHS[-1]}"):
        assert draws(program, tmp_path / "second", CPU, torch.channels_last) == want


@pytest.mark.gpu
def test_every_draw_is_the_same_on_a_gpu(matching, program, tmp_path):
    want = draws(program, tmp_path / "cpu")
    assert draws(program, tmp_path / "gpu", torch.device("cuda:0")) == want


def test_a_resumed_run_equals_an_unbroken_one(installed, program, tmp_path):
    def run(name, steps, resume=False):
        (tmp_path / name).mkdir(exist_ok=True)
        return program(CPU, tmp_path / name, steps, torch.contiguous_format, resume)

    want, half = run("whole", 4), run("parts", 2)
    assert_same(run("parts", 4, resume=True), want)
    with pytest.raises(AssertionError):
        assert_same(half, want)
