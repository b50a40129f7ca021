"""Every kernel, for every GPU target, assembles, passes the audit and gives the known answers."""

import numpy as np
import pytest
import torch

import fastnoise
from fastnoise import _C
from fastnoise._backends import cpu
from fastnoise._backends.cuda import nvrtc
from fastnoise._backends.job import VARIANTS, Variant
from fastnoise._cli import answers
from fastnoise._stream import table32, table64
from tests import simulated_cuda, targets
from tests.sim import audit_amdgcn, audit_ptx


def triton_code(variant, arch):
    pytest.importorskip("triton")
    from tests import simulated_triton

    return simulated_triton.backend.compile(variant, simulated_triton.target(arch)).asm


@pytest.mark.parametrize(
    "target", ["cuda-sm90", "triton-sm90", *targets.OTHER_GPUS, "triton-gfx90a", "triton-gfx942"]
)
def test_every_variant(target):
    backend, name = target.split("-")
    arch = int(name[2:]) if name.startswith("sm") else name
    for variant in VARIANTS:
        if backend == "cuda":
            ptx, binary = simulated_cuda.program(variant, arch)
            problems = audit_ptx(ptx.decode())
        elif isinstance(arch, int):
            code = triton_code(variant, arch)
            problems, binary = audit_ptx(code["ptx"]), code["cubin"]
        else:
            code = triton_code(variant, arch)
            problems, binary = audit_amdgcn(code["amdgcn"]), code["hsaco"]
        assert (problems, binary[:4]) == ([], b"\x7fELF"), variant
    if isinstance(arch, int):  # Nothing here runs AMD's code.
        with targets.use(target) as device:
            assert answers.wrong_answers(device) == []  # The dense kernels.
            for variant in VARIANTS:  # The guard runs each against the CPU, on all its branches.
                assert fastnoise._backends.choose(device, variant)[0] == backend


@pytest.mark.parametrize("constant", ["0xD2511F53", "0xCD9E8D57", "0x9E3779B9", "0xBB67AE85"])
def test_one_wrong_bit_in_cudas_philox_is_caught(monkeypatch, constant):
    headers = nvrtc.headers()
    headers["philox.h"] = headers["philox.h"].replace(constant, hex(int(constant, 16) ^ 16))
    monkeypatch.setattr(nvrtc, "headers", lambda: headers)
    with targets.serving_cpu({"cuda": targets.cuda_loader(90)}), fastnoise.use_backend("cuda"):
        with pytest.raises(RuntimeError, match="differ from the CPU"):
            fastnoise.normal_(torch.empty(2, 2).t())


def test_one_wrong_bit_in_the_cpus_table_is_caught():
    wrong = table32()
    wrong.view(np.uint32)[315, 3] ^= 1
    _C.set_tables(wrong.tobytes() + cpu.tables()[wrong.nbytes :])
    try:
        assert answers.digest(targets.CPU) != answers.expected_digest()
    finally:
        _C.set_tables(cpu.tables())


@pytest.mark.parametrize(("dtype", "table"), [(2, table32), (3, table64)])
def test_the_gpus_tables_are_the_files(dtype, table):
    """Some low bits of the highest coefficients almost never show in a result, so compare them."""
    variant, want = Variant(0, dtype, True), table()
    ptx = simulated_cuda.program(variant, 90).ptx.decode()
    held = bytes(map(int, ptx.split("tableE[")[1].split("{")[1].split("}")[0].split(",")))
    rows = np.frombuffer(held.ljust(len(want) * (16 if dtype == 2 else 80), b"\0"), want.dtype)
    assert rows.reshape(len(want), -1)[:, : want.shape[1]].tobytes() == want.tobytes()
    pytest.importorskip("triton")
    from fastnoise._backends import triton

    rows = triton.table(targets.CPU, triton.real_type(variant)).numpy()
    assert rows.reshape(len(want), -1)[:, : want.shape[1]].tobytes() == want.tobytes()
