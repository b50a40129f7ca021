"""Every kernel, for every GPU target, assembles, passes the audit and gives the known answers."""

import collections

import numpy as np
import pytest
import torch

import fastnoise
from fastnoise import _C
from fastnoise._backends import cpu
from fastnoise._backends.cuda import nvrtc
from fastnoise._backends.cuda import sampler as cuda_sampler
from fastnoise._backends.job import CODES, DTYPES, TRAITS, VARIANTS, Variant
from fastnoise._cli import answers
from fastnoise._stream import exponential32, exponential64, table32, table64
from simulated_gpu.ptx import audit_amdgcn, audit_ptx
from tests import simulated_cuda, targets


def triton_code(variant, arch):
    pytest.importorskip("triton")
    from tests import simulated_triton

    return simulated_triton.program(variant, arch).asm


WHOLE = ["cuda-sm90", "triton-sm90"]
ARCHS = 50, 61, 75, 80, 90, 120
# `make matrix-check` takes the rest of their kernels.
IN_PART = [
    *(name for name in targets.GPU_MODELS if name not in WHOLE),
    "triton-gfx90a",
    "triton-gfx942",
]


def covering(turn):
    """A variant of every other operation, in the dtype that has had fewest. Each turn differs."""
    chosen, uses = [], collections.Counter()
    for op in sorted(range(turn % 2, len(TRAITS), 2), key=lambda op: TRAITS[op].dtypes.bit_count()):
        own = [variant for variant in VARIANTS if variant.op == op]
        first = (3 * turn + op) % len(own)
        strided = (turn // 2 + op // 2) % 2
        own = own[first:] + own[:first]
        chosen.append(min(own, key=lambda each: (uses[each.dtype], each.strided != strided)))
        uses[chosen[-1].dtype] += 1
    return chosen


def matrix():
    for turn, target in enumerate([*IN_PART, *WHOLE]):
        usual = VARIANTS if target in WHOLE else covering(turn)
        for variant in VARIANTS:
            dtype = str(DTYPES[variant.dtype]).removeprefix("torch.")
            layout = "strided" if variant.strided else "dense"
            name = f"{target}-{TRAITS[variant.op].name}-{dtype}-{layout}"
            marks = [] if variant in usual else [pytest.mark.matrix]
            yield pytest.param(target, variant, id=name, marks=marks)


def answers_from(variant):
    for case, answer in answers.known_answers():
        op = CODES[case.draw]
        real = case.dtype.to_real() if case.dtype.is_complex else case.dtype
        if variant == (op, TRAITS[op].dtype_code(real), False):
            yield case, answer


def test_the_subsets_cover_every_operation_and_dtype_and_the_variants_every_answer():
    for turn in range(len(IN_PART) - 1):
        ops, dtypes, layouts = map(set, zip(*covering(turn), *covering(turn + 1), strict=True))
        assert (len(ops), len(dtypes), len(layouts)) == (len(TRAITS), len(DTYPES), 2)
    shared_out = [each for variant in VARIANTS for each in answers_from(variant)]
    assert len(shared_out) == len(list(answers.known_answers()))


@pytest.mark.parametrize(("target", "variant"), list(matrix()))
def test_every_variant(target, variant, monkeypatch):
    backend, name = target.split("-")
    arch = int(name[2:]) if name.startswith("sm") else name
    if backend == "cuda":
        ptx, binary = simulated_cuda.program(variant, arch)
        problems = audit_ptx(ptx.decode())
    elif isinstance(arch, int):
        code = triton_code(variant, arch)
        problems, binary = audit_ptx(code["ptx"]), code["cubin"]
    else:
        code = triton_code(variant, arch)
        problems, binary = audit_amdgcn(code["amdgcn"]), code["hsaco"]
    assert (problems, binary[:4]) == ([], b"\x7fELF")
    if isinstance(arch, int):  # Nothing here runs AMD's code.
        own = list(answers_from(variant))
        monkeypatch.setattr(answers, "known_answers", lambda _: own)
        with targets.use(target) as device:
            # The guard runs it against the CPU, on all its branches.
            assert fastnoise._backends.choose(device, variant)[0] == backend
            assert answers.wrong_answers(device) == []


@pytest.mark.parametrize("turn", range(len(ARCHS)))
def test_the_samplers_kernels(turn):
    """Each GPU model takes one of the dtypes."""
    arch, dtype = ARCHS[turn], DTYPES[turn % 4]
    program = simulated_cuda.compiler(arch).build(cuda_sampler.source(dtype), nvrtc.headers(), arch)
    assert (audit_ptx(program.ptx.decode()), program.cubin[:4]) == ([], b"\x7fELF")


@pytest.mark.parametrize(("carry", "dtype"), [("narrow_needs_v", 7), ("wide_needs_h", 4)])
def test_a_carry_that_cuda_skips_is_caught(monkeypatch, carry, dtype):
    headers = nvrtc.headers()
    headers["device.cuh"] = headers["device.cuh"].replace(f"O::{carry}", f"false && O::{carry}")
    monkeypatch.setattr(nvrtc, "headers", lambda: headers)
    with targets.serving_cpu({"cuda": targets.cuda_loader(90)}), fastnoise.use_backend("cuda"):
        with pytest.raises(RuntimeError, match="differ from the CPU"):
            fastnoise._backends.choose(targets.CPU, Variant(CODES["integers"], dtype, True))


@pytest.mark.parametrize("constant", ["0xD2511F53", "0xCD9E8D57", "0x9E3779B9", "0xBB67AE85"])
def test_one_wrong_bit_in_cudas_philox_is_caught(monkeypatch, constant):
    headers = nvrtc.headers()
    headers["philox.h"] = headers["philox.h"].replace(constant, hex(int(constant, 16) ^ 16))
    monkeypatch.setattr(nvrtc, "headers", lambda: headers)
    with targets.serving_cpu({"cuda": targets.cuda_loader(90)}), fastnoise.use_backend("cuda"):
        with pytest.raises(RuntimeError, match="differ from the CPU"):
            fastnoise.normal_(torch.empty(2, 2).t())


def test_one_wrong_bit_in_the_cpus_table_is_caught():
    cpu.load()  # Its own check comes first, so that this tests the digest.
    wrong = table32()
    wrong.view(np.uint32)[315, 3] ^= 1
    _C.set_tables(wrong.tobytes() + cpu.tables()[wrong.nbytes :])
    try:
        assert answers.digest(targets.CPU) != answers.expected_digest()
    finally:
        _C.set_tables(cpu.tables())


@pytest.mark.parametrize(
    ("name", "dtype", "table"),
    [
        ("normal", 2, table32),
        ("normal", 3, table64),
        ("exponential", 2, exponential32),
        ("exponential", 3, exponential64),
    ],
)
def test_the_gpus_tables_are_the_files(name, dtype, table):
    """Some low bits of the highest coefficients almost never show in a result, so compare them."""
    variant, want = Variant(CODES[name], dtype, True), table()
    ptx = simulated_cuda.program(variant, 90).ptx.decode()
    held = bytes(map(int, ptx.split("tableE[")[1].split("{")[1].split("}")[0].split(",")))
    rows = np.frombuffer(held.ljust(len(want) * (16 if dtype == 2 else 80), b"\0"), want.dtype)
    assert rows.reshape(len(want), -1)[:, : want.shape[1]].tobytes() == want.tobytes()
    pytest.importorskip("triton")
    from fastnoise._backends import triton

    rows = triton.table(targets.CPU, variant).numpy()
    assert rows.reshape(len(want), -1)[:, : want.shape[1]].tobytes() == want.tobytes()
