"""The interpreter refuses code whose result would depend on a GPU's timing."""

import pytest

from simulated_gpu.ptx import RaceError

from .harness import handwritten, launch

# Each of 128 threads owns 16 bytes of `tile`, at %r1. %r2 is a place of another warp's.
START = """
    .shared .align 1024 .b8 tile[2048];
    .reg .b32 %a<4>, %d<4>;
    mov.u32 %r3, tile;
    mad.lo.u32 %r1, %r0, 16, %r3;
    xor.b32 %r2, %r0, 32;
    mad.lo.u32 %r2, %r2, 16, %r3;
    shr.u32 %r3, %r3, 4;
    cvt.u64.u32 %rd1, %r3;
    or.b64 %rd1, %rd1, 0x4000004000000000;
    st.shared.v4.b32 [%r1], {0, 0, 0, 0};
    bar.sync 0;
"""
STEPS = {
    "product": "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"
    " {%d0, %d1, %d2, %d3}, {%a0, %a1, %a2, %a3}, %rd1, 1, 1, 1, 0;",
    "commit": "wgmma.commit_group.sync.aligned;",
    "wait0": "wgmma.wait_group.sync.aligned 0;",
    "wait1": "wgmma.wait_group.sync.aligned 1;",
    "copy": "cp.async.cg.shared.global [%r1], [%rd0], 16, 0;",
    "commit_copy": "cp.async.commit_group;",
    "wait_copy0": "cp.async.wait_group 0;",
    "wait_copy1": "cp.async.wait_group 1;",
    "barrier": "bar.sync 0;",
    "store": "st.shared.b32 [%r1], 0;",
    "load": "ld.shared.b32 %r4, [%r1];",
    "load_other": "ld.shared.b32 %r4, [%r2];",
    "load_first": "ld.shared.b32 %r4, [tile];",
    "set_operand": "mov.b32 %a2, 0;",
    "use_operand": "mov.b32 %r4, %a2;",
    "set_result": "mov.b32 %d1, 0;",
    "use_result": "mov.b32 %r4, %d1;",
}


def run(steps):
    launch(handwritten(START + "\n".join(STEPS[name] for name in steps)), 2, 128, bytes(8))


# The steps are sound, and race without the one in brackets.
@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("product commit [wait0] barrier store", "being read by a matrix product"),
        ("product commit [wait0] barrier copy", "being read by a matrix product"),
        ("product [commit] wait0 barrier store", "being read by a matrix product"),
        ("product commit [commit] wait1 barrier store", "being read by a matrix product"),
        ("product commit product commit wait1 [wait0] barrier store", "being read by a matrix"),
        ("product commit barrier wait0 [barrier] store", "read by another warp"),
        ("product use_operand commit [wait0] set_operand", "%a2 is in use"),
        ("product product commit [wait0] use_result", "%d1 is in use"),
        ("product commit [wait0] set_result", "%d1 is in use"),
        ("copy commit_copy [wait_copy0] load", "being written by a copy"),
        ("copy commit_copy [wait_copy0] barrier product", "being written by a copy"),
        ("copy [commit_copy] wait_copy0 store", "being written by a copy"),
        ("copy commit_copy [commit_copy] wait_copy1 load", "being written by a copy"),
        ("copy commit_copy barrier wait_copy0 [barrier] load_other", "written by another warp"),
        ("load store barrier load_other [barrier] copy", "read by another warp"),
        ("load_other load [barrier] store", "read by another warp"),
        ("load_first [barrier] store", "read by another warp"),
    ],
)
def test_a_missing_wait_or_barrier(steps, message):
    run(name.strip("[]") for name in steps.split())
    with pytest.raises(RaceError, match=message):
        run(name for name in steps.split() if not name.startswith("["))
