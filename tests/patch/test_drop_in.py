"""patch changes the values of torch's draws, and nothing else."""

import contextlib
import math
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import fastnoise
from fastnoise import Generator, patch, replay

from .test_patch import assert_unpatched, z

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def outcome(call):
    try:
        x = call()
    except (RuntimeError, TypeError, ValueError) as error:
        return RuntimeError if isinstance(error, RuntimeError) else type(error)
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_leaf


def test_torchs_own_sample_inputs(device):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    names = {"randn", "randn_like", "rand_like", "normal", "uniform"}
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int64
    g, compared = Generator(0), 0
    for op in (op for op in op_db if op.name in names):
        in_place = op.name == "uniform" or op.variant_test_name == "in_place"
        function = op.inplace_variant if in_place else getattr(torch, op.name)
        samples = (
            [each.sample_input for each in op.error_inputs(device)] if op.error_inputs_func else []
        )
        for dtype in op.supported_dtypes(device.type) & {*dtypes}:
            for grad in {False, dtype.is_floating_point}:
                samples += op.sample_inputs(device, dtype, grad)
        for sample in samples:

            def call(s=sample, function=function):
                return function(s.input, *s.args, **s.kwargs)

            assert outcome(patch(g)(call)) == outcome(call), (op.name, sample)
            compared += 1
    assert compared > 150
    assert g.offset > 0


def jagged():
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.randn_like(jagged()).values(),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]).normal_()[1],
        lambda: torch.view_as_real(torch.randn(3, dtype=torch.complex32)),
        lambda: torch.ones(3).normal_(0, math.inf),
    ],
)
def test_what_fastnoise_cannot_do_goes_to_torch(call):
    g = Generator(0)
    torch.manual_seed(0)
    want = call()
    torch.manual_seed(0)
    assert torch.equal(patch(g)(call)(), want)
    for block in (patch(g, strict=True), patch(replay.Generator(0, "T4"))):
        with block, pytest.raises(RuntimeError, match="fastnoise"):
            call()
    assert g.offset == 0


@pytest.mark.parametrize("shape", [(0,), (3,), (2, 3)])
def test_a_mean_broadcasts_to_out(shape):
    def call():
        return torch.normal(torch.zeros(1), 1.0, out=torch.empty(shape))

    assert patch()(call)().shape == call().shape


def test_the_end_of_the_stream_does_not():
    with patch(Generator(0, offset=2**63 - 1)), pytest.raises(RuntimeError, match="stream ends"):
        torch.randn(2)


def test_any_dtype_on_the_meta_device():
    def weight():
        return nn.Linear(2, 3, device="meta", dtype=torch.float8_e5m2).weight

    assert outcome(patch(strict=True)(weight)) == outcome(weight)


def test_tangents_are_torchs():
    with forward_ad.dual_level(), patch(Generator(7)):
        drawn = torch.normal(0.0, forward_ad.make_dual(torch.ones(3), torch.ones(3)))
        assert [x.tolist() for x in forward_ad.unpack_dual(drawn)] == [z(3).tolist(), [0, 0, 0]]


def test_functions_are_known_by_identity():
    @torch.overrides.wrap_torch_function(lambda tensor, **_: (tensor,))
    def uniform_(tensor, a, b, generator):
        return tensor.clamp(a, b)

    with patch():
        assert uniform_(tensor=torch.ones(1), a=2, b=3, generator=None).item() == 2


@pytest.mark.parametrize("strict", [False, True])
def test_blocks_may_end_in_any_order(strict):
    older, newer = patch(Generator(1), strict=strict), patch(Generator(7), strict=strict)
    older.__enter__(), newer.__enter__()
    older.__exit__()
    assert torch.equal(torch.cat([torch.randn(2), fastnoise.randn(2)]), z(4))
    with pytest.raises(RuntimeError) if strict else contextlib.nullcontext():
        torch.randint(2, (2,))
    newer.__exit__()
    assert_unpatched()


def test_a_block_may_end_on_another_thread():
    def draws():
        torch.manual_seed(0)
        return torch.randn(2).tolist(), fastnoise.randn(2).tolist()

    with ThreadPoolExecutor(1) as pool:
        pool.submit((block := patch(Generator(7))).__enter__).result()
        block.__exit__()
        assert pool.submit(draws).result() == draws()


@pytest.mark.parametrize("draw", [torch.randn, fastnoise.randn])
def test_seeding_torch_inside_a_block_with_a_generator_raises(draw):
    torch.manual_seed(7)
    with patch(g := Generator(7)):
        assert torch.equal(draw(2), z(2))
        torch.manual_seed(7)  # This leaves torch's state as it was.
        with pytest.raises(RuntimeError, match="would ignore the seed"):
            draw(2)
    assert g.offset == 2


def test_so_does_rewinding_it_past_a_draw():
    with patch(Generator(7)):
        with torch.random.fork_rng():
            pass
        with torch.random.fork_rng():
            torch.randn(2)
        with pytest.raises(RuntimeError, match="seeded or rewound"):
            torch.randn(2)


def report(draw, results):
    try:
        draw()
    except RuntimeError as error:
        results.put(str(error))
    else:
        results.put("")


def said_in_a_fork(draw):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    (process := context.Process(target=report, args=(draw, results))).start()
    said = results.get(timeout=60)
    process.join()
    return said


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_process_does_not_repeat_its_siblings():
    g, card = Generator(0), replay.Generator(0, "T4")

    def by_hand():
        g.offset += 4

    for draw in (lambda: fastnoise.randn(2, generator=g), by_hand, lambda: card.randn(2)):
        assert "a forked process" in said_in_a_fork(draw)
    assert not said_in_a_fork(lambda: fastnoise.randn(2, generator=g.child(1)))
    with patch(g):
        for draw in (torch.randn, fastnoise.randn):
            assert "child" in said_in_a_fork(lambda draw=draw: draw(2))
        assert not said_in_a_fork(lambda: (torch.manual_seed(1), torch.randn(2)))
