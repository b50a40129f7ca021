"""NVRTC is found where each of torch's CUDA builds has it."""

import ctypes
import shutil
import sys
from pathlib import Path

import pytest
import torch

from fastnoise._backends.cuda import cache, nvrtc
from fastnoise._backends.job import VARIANTS
from simulated_gpu.ptx import audit_ptx


@pytest.fixture
def find(monkeypatch, tmp_path):
    """Looks beside a torch in `tmp_path`."""

    def find(cuda):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "__file__", str(tmp_path / "torch/__init__.py"))
            patch.setattr(torch.version, "cuda", cuda)
            return nvrtc.installed.__wrapped__()

    return find


@pytest.mark.parametrize(
    ("system", "cuda", "folder", "builtins", "library"),
    [
        ("linux", "12.8", "nvidia/cuda_nvrtc/lib", "libnvrtc-builtins.so.12.8", "libnvrtc.so.12"),
        ("linux", "13.0", "nvidia/cu13/lib", "libnvrtc-builtins.so.13.0", "libnvrtc.so.13"),
        ("win32", "12.8", "torch/lib", "nvrtc-builtins64_128.dll", "nvrtc64_120_0.dll"),
        ("win32", "13.2", "torch/lib", "nvrtc-builtins64_132.dll", "nvrtc64_130_0.dll"),
    ],
)
def test_layouts(monkeypatch, tmp_path, find, system, cuda, folder, builtins, library):
    folder, opened = tmp_path / folder, []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(ctypes, "CDLL", opened.append)
        patch.setattr(nvrtc, "Nvrtc", opened.append)
        find(cuda)
        folder.mkdir(parents=True)
        for name in (builtins, library, "nvrtc64_120_0.alt.dll", "libnvrtc.alt.so.13"):
            (folder / name).touch()
        find(cuda)
    assert opened == [library, str(folder / builtins), str(folder / library)]


@pytest.mark.skipif(sys.platform != "win32", reason="it loads NVIDIA's DLLs")
def test_nvrtc_for_windows_compiles_the_kernels(monkeypatch, tmp_path, find):
    """torch's CUDA wheels for Windows are not on PyPI, so NVIDIA's files are put where they go."""
    nvidia = pytest.importorskip("nvidia.cu13")
    shutil.copytree(Path(nvidia.__path__[0], "bin/x86_64"), tmp_path / "torch/lib")
    monkeypatch.setattr(cache, "FOLDER", tmp_path / "cache")
    compiler = find("13.0")
    for variant in VARIANTS[:2]:
        program = compiler.compile(variant, 90)
        assert program.cubin.startswith(b"\x7fELF")
        assert not audit_ptx(program.ptx.decode())
        assert compiler.compile(variant, 90) == program
    assert len(list(cache.FOLDER.iterdir())) == 2
