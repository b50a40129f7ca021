"""Each rule of the audit catches a real kernel that breaks it, and spares one that does not."""

import re

import pytest

from simulated_gpu.ptx import audit_amdgcn, audit_ptx

from .compilers import compile_triton
from .harness import cuda, handwritten

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

NEAREST = "not rounded to nearest even"


def reasons(violations: list[str]) -> set[str]:
    return {violation.partition(":")[0] for violation in violations}


@pytest.mark.parametrize(
    ("expression", "option", "expected"),
    [
        ("fmaf(x[0], x[1], __fmul_rn(x[2], x[3])) + x[4] / x[5] + (int)x[6]", "-fmad=false", None),
        ("__log2f(x[0])", "-fmad=false", "approximate"),
        ("x[0] / x[1]", "-prec-div=false", "approximate"),
        ("fmaf(x[0], x[1], x[2])", "-ftz=true", "flushes to zero"),
        ("atomicAdd(x + 1, x[0])", "-fmad=false", "flushes to zero"),
        ("x[0] * x[1]", "-fmad=true", "may be contracted"),
        ("x[0] + x[1]", "-fmad=true", "may be contracted"),
        ("((double*)x)[0] - 0.1 / x[3]", "-fmad=true", "may be contracted"),
        ("__fmaf_rz(x[0], x[1], x[2])", "-fmad=false", NEAREST),
        ("__fadd_ru(x[0], x[1])", "-fmad=false", NEAREST),
        ("__int2float_rd(t)", "-fmad=false", NEAREST),
    ],
)
def test_cuda(expression, option, expected):
    ptx = cuda("float* x", f"x[i * 3 + 1] = {expression};", "compute_90", option)
    assert reasons(audit_ptx(ptx)) == {expected} - {None}


def test_guards_labels_and_scopes_hide_nothing_and_comments_are_ignored():
    body = """
        // mul.f32 %r1, %r1, %r1;
        here: @!%p0 mul.f32 %r2, %r2, %r2; {add.f32x2 %rd1, %rd1, %rd1;} sub.bf16 %h0, %h0, %h0;"""
    assert audit_ptx(handwritten(body)) == [
        "may be contracted: mul.f32 %r2, %r2, %r2",
        "may be contracted: add.f32x2 %rd1, %rd1, %rd1",
        "may be contracted: sub.bf16 %h0, %h0, %h0",
    ]


@triton.jit
def sample(out, x, n, m, CASE: tl.constexpr):
    i = tl.arange(0, 512)
    a = tl.load(x + i)
    if CASE == "exact":
        a = tl.fma(a, a, tl.load(x + i // n + i % m)) * a + a
    elif CASE == "narrow":
        a = tl.fma(a, a, tl.load(x + i + n))
    elif CASE == "narrow product":
        a *= tl.load(x + i + n)
    elif CASE == "divide in float64":
        a = (a.to(tl.float64) / m.to(tl.float64)).to(tl.int32).to(tl.float32)
    elif CASE == "exp":
        a = tl.exp2(a)
    elif CASE == "divide":
        a = 1 / a
    elif CASE == "truncate":
        a = a.to(tl.float16, fp_downcast_rounding="rtz")
    else:
        a = tl.inline_asm_elementwise(CASE, "=v,v", [a], tl.float32, True, 1)
    tl.store(out + i, a)


def compiled(case: str, arch):
    options = {"enable_fp_fusion": False}
    return compile_triton(sample, "*fp16 *fp32 i32 i64", arch, {"CASE": case}, **options).asm


@pytest.mark.parametrize("arch", [90, "gfx90a", "gfx942"])
@pytest.mark.parametrize(
    ("case", "expected"),
    [("exact", None), ("exp", "approximate"), ("truncate", NEAREST)],
)
def test_triton(arch, case, expected):
    code = compiled(case, arch)
    found = reasons(audit_ptx(code["ptx"]) if arch == 90 else audit_amdgcn(code["amdgcn"]))
    assert expected in found if expected else not found


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
@pytest.mark.parametrize("case", ["narrow", "narrow product"])
def test_amd_folds_an_fma_or_a_product_into_the_conversion_after_it(arch, case):
    assert reasons(audit_amdgcn(compiled(case, arch)["amdgcn"])) == {"fused with a conversion"}


def test_tritons_float32_division_is_approximate_on_nvidia():
    assert "approximate" in reasons(audit_ptx(compiled("divide", 90)["ptx"]))


@pytest.mark.parametrize(("case", "kind"), [("divide in float64", "f64"), ("divide", "f32")])
def test_amds_reciprocal_passes_only_within_a_whole_division(case, kind):
    code = compiled(case, "gfx942")["amdgcn"]
    assert (f"v_rcp_{kind}" in code, f"v_div_fixup_{kind}" in code) == (True, True)
    assert audit_amdgcn(code) == []
    broken = code.replace(f"v_div_scale_{kind}", f"v_fma_{kind}")
    assert reasons(audit_amdgcn(broken)) == {"approximate"}


@pytest.mark.parametrize(
    ("assembly", "expected"),
    [
        ("v_mad_f32 $0, $1, $1, $1", "unfused or legacy"),
        ("v_mac_f32 $0, $1, $1", "unfused or legacy"),
        ("v_mul_legacy_f32 $0, $1, $1", "unfused or legacy"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0", "changes the float mode"),
    ],
)
def test_amd_instructions_that_only_assembly_reaches(assembly, expected):
    assert reasons(audit_amdgcn(compiled(assembly, "gfx90a")["amdgcn"])) == {expected}


@pytest.mark.parametrize(
    ("setting", "value", "expected"),
    [
        ("denorm_mode_32", 0, "flushes to zero"),
        ("denorm_mode_16_64", 1, "flushes to zero"),
        ("round_mode_32", 3, NEAREST),
    ],
)
def test_amd_float_modes(setting, value, expected):
    # Edited in, because Triton 3.8's allow_flush_denorm leaves the kernel's modes as they were.
    code = re.sub(rf"({setting}) \d", rf"\1 {value}", compiled("exact", "gfx942")["amdgcn"])
    assert reasons(audit_amdgcn(code)) == {expected}
