"""NVRTC is found, and compiles the kernels."""

import sys

import pytest
import torch

from fastnoise._backends.cuda import cache, nvrtc
from fastnoise._backends.job import VARIANTS
from simulated_gpu.ptx import audit_ptx


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_nvrtc_is_of_torchs_cuda_version():
    assert nvrtc.installed().version[0] == int(torch.version.cuda.split(".")[0])


@pytest.mark.skipif(sys.platform != "win32", reason="it loads NVIDIA's DLLs")
def test_nvrtc_for_windows_compiles_the_kernels(monkeypatch, tmp_path):
    """torch's CUDA wheels for Windows are not on PyPI, so this takes NVIDIA's wheel of NVRTC."""
    pytest.importorskip("nvidia.cu13")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cache, "FOLDER", tmp_path / "cache")
    compiler = nvrtc.installed.__wrapped__()
    for variant in VARIANTS[:2]:
        program = compiler.compile(variant, 90)
        assert program.cubin.startswith(b"\x7fELF")
        assert not audit_ptx(program.ptx.decode())
        assert compiler.compile(variant, 90) == program
    assert len(list(cache.FOLDER.iterdir())) == 2
