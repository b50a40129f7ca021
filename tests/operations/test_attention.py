"""Each way of computing attention gives the formula's result, with dropout's mask."""

import contextlib
import math
import warnings
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import fastnoise
import simulated_gpu
from fastnoise import Generator, _backends
from fastnoise import scaled_dot_product_attention as attend
from fastnoise._operations import attention
from fastnoise._operations.attention import chunks, flash
from tests import targets

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def _in_many_chunks(monkeypatch):
    monkeypatch.setattr(attention, "SMALL", 0)
    monkeypatch.setattr(chunks, "_LEAST_ROWS", 4)
    for name in ("CPU_SCORES", "GPU_SCORES"):
        monkeypatch.setattr(chunks, name, 120)


def formula(q, k, v, mask=None, p=0.3, causal=False, scale=None, enable_gqa=False, **key):
    q, k, v = (each.cpu().double() for each in (q, k, v))
    if enable_gqa:
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        mask = mask.cpu()
        scores = scores + (mask.double().log() if mask.dtype == torch.bool else mask)
    if causal:
        scores = scores + torch.full(scores.shape[-2:], -math.inf).triu(1)
    kept = fastnoise.bernoulli_(torch.empty(scores.shape), 1 - p, **key)
    return torch.ops.aten._safe_softmax(scores, -1) * kept @ v / (1 - p or 1)


def values(*shapes, dtype=torch.float64, device="cpu"):
    return [
        fastnoise.randn(shape, seed=i).to(device, dtype).requires_grad_()
        for i, shape in enumerate(shapes)
    ]


def with_gradients(function, tensors, *args, **kwargs):
    out = function(*tensors, *args, **kwargs)
    grad = fastnoise.randn(out.shape, seed=9).bfloat16().to(out)
    wanted = [each for each in tensors if each is not None and each.requires_grad]
    return [each.cpu().double() for each in (out, *torch.autograd.grad(out, wanted, grad))]


def assert_as_formula(tensors, *args, key=lambda: {"seed": 3}, **options):
    got = with_gradients(attend, tensors, *args, **options, **key())
    want = with_gradients(formula, tensors, *args, **options, **key())
    slack = torch.finfo(tensors[0].dtype).eps * (3 if tensors[0].itemsize == 2 else 50)
    for a, b in zip(got, want, strict=True):
        size = max(float(b.detach().nan_to_num().abs().max()), 1)
        torch.testing.assert_close(a, b, rtol=slack, atol=slack * size, equal_nan=True)


def masks(dtype, device, *shape):
    """Each has a row that sees nothing."""
    noise = fastnoise.randn(shape, seed=5, device=device)
    noise[..., 0, :] = -math.inf
    return noise > -0.5, noise.to(dtype), noise.to(dtype).requires_grad_()


SHAPES = [
    [(2, 3, 9, 4), (2, 3, 11, 4), (2, 3, 11, 5)],
    [(5, 2, 3, 4), (5, 2, 5, 4), (5, 2, 5, 4)],  # Several of the batch fit in a chunk.
    [(2, 3, 13, 4), (1, 3, 6, 4), (2, 1, 6, 5)],
    [(9, 4), (11, 4), (11, 5)],
    [(3, 9, 4), (2, 1, 11, 4), (11, 5)],
    [(2, 2, 3, 9, 4), (2, 1, 3, 11, 4), (11, 5)],
    [(9, 4), (11, 4), (3, 11, 5)],  # Three values share each probability.
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("way", ["chunks", "plain"])
def test_shapes_and_masks(device, shapes, way, monkeypatch):
    monkeypatch.setattr(attention, "SMALL", 0 if way == "chunks" else 2**30)
    tensors, (length, key_length) = values(*shapes, device=device), (s[-2] for s in shapes[:2])
    assert_as_formula([*tensors, None], 0.3, False, scale=-0.7)
    assert_as_formula([*tensors, None], 0.3, True, key=lambda: {"seed": 1, "offset": 2**34 - 301})
    for mask in masks(torch.float64, device, length, key_length):
        assert_as_formula([*tensors, mask], 0.3, mask.requires_grad)
    for shape in ((key_length,), (length, 1), (*shapes[0][-3:-2], 1, key_length)):
        assert_as_formula([*tensors, *values(shape, device=device)], 0.3)


def assert_extreme_scores_as_formula(shape, dtype, device, causal, mask=None):
    def fresh():
        return values(shape, shape, shape, dtype=dtype, device=device)

    # Each score is a huge number or its negative, so a row's weight is shared among its greatest.
    q, k, v = fresh()
    q.data[..., 1:], k.data[..., 0] = 0, k.data[..., 0].sign()
    for scale in [1.1e3] if dtype == torch.float16 else [1.3e10, 1.7e30]:  # Gradients must fit.
        assert_as_formula([q, k, v, mask], 0.3, causal, scale=scale)

    # The first row's scores are all -inf. As in torch, only one column of a gradient is NaN.
    q, k, v = fresh()
    infinite, positive = (k, q) if causal else (q, k)
    infinite.data[..., 0, 0] = -math.inf
    positive.data[..., 0] = 1
    assert_as_formula([q, k, v, mask], 0.3, causal)
    out = attend(q, k, v, mask, 0.3, causal, seed=3)
    assert (bool(out.isfinite().all()), bool(out[..., 0, :].any())) == (True, False)

    # A NaN is not taken for such a row.
    q, k, v = fresh()
    q.data[..., 0, 0] = math.nan
    out, *gradients = with_gradients(attend, [q, k, v, mask], 0.3, causal, seed=3)
    assert all(each[..., 0, :].isnan().all() for each in (out, *gradients[:2]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("way", ["chunks", "plain"])
def test_huge_and_infinite_scores(device, way, causal, monkeypatch):
    monkeypatch.setattr(attention, "SMALL", 0 if way == "chunks" else 2**30)
    assert_extreme_scores_as_formula((1, 2, 12, 4), torch.float32, device, causal)


def test_with_no_keys_it_gives_zeros(device):
    q, k, v = values((2, 3, 4), (2, 0, 4), (2, 0, 5), device=device)
    assert torch.equal(attend(q, k, v, None, 0.3), q.new_zeros(2, 3, 5))


@pytest.mark.parametrize("heads", [(2, 2), (1, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("batch", [(), (2,), (2, 2)], ids=str)
def test_grouped_heads(device, batch, heads):
    tensors = values((*batch, 6, 7, 4), *((*batch, each, 5, 4) for each in heads), device=device)
    assert_as_formula([*tensors, None], 0.3, True, enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_dtypes_and_autocast(device, dtype):
    tensors = values(*SHAPES[0], dtype=dtype, device=device)
    for p in (0.3, 1.0):
        assert_as_formula([*tensors, masks(torch.float32, device, 9, 11)[2]], p)
    want = with_gradients(attend, [each.bfloat16() for each in tensors], None, 0.3, seed=1)
    with torch.autocast(device.type, torch.bfloat16):
        assert attend(*tensors, None, 0.3).dtype == torch.bfloat16
        got = with_gradients(attend, tensors, None, 0.3, seed=1)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-7)


def test_keys(device):
    tensors = [*values(*SHAPES[0], device=device), None]
    assert_as_formula(tensors, 0.3, key=lambda: torch.manual_seed(1) and {})
    assert_as_formula(
        tensors, 0.3, key=lambda: {"generator": [Generator(1, offset=3), Generator(2)]}
    )
    seeds = torch.tensor([4, 5], device=device)
    listed = attend(*tensors, 0.3, generator=[Generator(4), Generator(5)])
    assert torch.equal(attend(*tensors, 0.3, seed=seeds), listed)
    attend(*tensors, 0.3, generator=(g := Generator(1))).sum().backward()
    assert g.offset == 2 * 3 * 9 * 11
    assert torch.equal(
        attend(*tensors, generator=g), functional.scaled_dot_product_attention(*tensors)
    )
    assert (
        attend(tensors[0][:0], *(each[:1] for each in tensors[1:3]), None, 0.3, generator=g).shape[
            0
        ]
        == 0
    )
    assert attend(*(each.to("meta") for each in tensors[:3]), None, 0.3, generator=g).is_meta
    assert g.offset == 2 * 3 * 9 * 11


def test_bad_arguments_move_no_generator():
    (q, k, v), g = values(*SHAPES[0]), Generator(1)
    for error, words, arguments, options in [
        (ValueError, "dropout_p", (q, k, v, None, 1.5), {}),
        (TypeError, "must be tensors", (q, k, 1.0, None, 0.3), {}),
        (TypeError, "must all be", (q, k, v.float(), None, 0.3), {}),
        (TypeError, "attn_mask must be", (q, k, v, torch.ones(9, 11).long(), 0.3), {}),
        (ValueError, "attn_mask has shape", (q, k, v, torch.ones(4, 1, 1, 9, 11), 0.3), {}),
        (ValueError, "must have shapes", (q, v, v, None, 0.3), {}),
        (ValueError, "must have shapes", (q, k[:, :2], v, None, 0.3), {}),
        (ValueError, "must divide", (q, k[:, :2], v, None, 0.3), {"enable_gqa": True}),
        (ValueError, "is on cpu", (q, k.to("meta"), v, None, 0.3), {}),
        (ValueError, "3 generators", (q, k, v, None, 0.3), {"generator": [g] * 3}),
    ]:
        with pytest.raises(error, match=words):
            attend(*arguments, **{"generator": g} | options)
    assert g.offset == 0


def test_every_kind_of_derivative(device):
    tensors = values((1, 2, 5, 2), (1, 1, 3, 2), (1, 1, 3, 2), (5, 3), device=device)

    def function(q, k, v, mask):
        return attend(q, k, v, mask, 0.3, enable_gqa=True, seed=1)

    checks = {"fast_mode": True, "check_batched_grad": device.type == "cpu"}
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, **checks)
    assert torch.autograd.gradgradcheck(lambda x: attend(x, x, x, None, 0.3, seed=1), tensors[0])
    want = torch.autograd.grad(function(*tensors).sum(), tensors[0])[0]
    torch.testing.assert_close(torch.func.grad(lambda *x: function(*x).sum())(*tensors), want)
    with forward_ad.dual_level():  # A tangent that arrives only with the gradient.
        out = function(*tensors)
        grad = forward_ad.make_dual(torch.zeros_like(out), torch.ones_like(out))
        got = torch.autograd.grad(out, tensors[0], grad)[0]
        torch.testing.assert_close(forward_ad.unpack_dual(got).tangent, want)


def test_vmap_gives_each_member_the_next_draw():
    tensors = values(*SHAPES[0])
    mapped = torch.vmap(lambda *x: attend(*x, None, 0.3, seed=1), randomness="different")
    torch.testing.assert_close(mapped(*tensors), attend(*tensors, None, 0.3, seed=1))


def test_it_keeps_no_scores_and_its_output_may_be_changed():
    tensors, saved = values(*SHAPES[0]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = attend(*tensors, None, 0.3)
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in tensors]
    out.mul_(2).sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_and_checkpointed(device, dynamic):
    tensors = values(*SHAPES[0], (9, 11), dtype=torch.float32, device=device)

    def function(q, k, v, mask, g):
        return attend(q, k, v, mask, 0.3, generator=g) + attend(q, k, v, None, 0.2, True, seed=2)

    want = with_gradients(function, tensors, Generator(1))
    torch.compiler.reset()
    checkpointed = lambda *args: fastnoise.checkpoint(function, *args)  # noqa: E731
    compiled = torch.compile(checkpointed, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for each in (checkpointed, compiled):
        torch.testing.assert_close(
            with_gradients(each, tensors, g := Generator(1)), want, rtol=1e-5, atol=1e-5
        )
        assert g.offset == 2 * 3 * 9 * 11


def test_exported():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v, None, 0.3, seed=1)

    tensors = values(*SHAPES[0])
    exported = torch.export.export(Model(), tuple(tensors)).module()
    torch.testing.assert_close(with_gradients(exported, tensors), with_gradients(Model(), tensors))


def on_gpu(test):
    reason = "the fast simulation has no flash kernels"
    unless_fast = pytest.mark.skipif(simulated_gpu.MODE == "fast", reason=reason)
    return pytest.mark.gpu(pytest.mark.kernels(unless_fast(test)))


@contextlib.contextmanager
def only_flash(variants):
    """Once those have been checked, the chunks may not run."""
    for each in variants:
        assert _backends.attention_for(
            torch.device("cuda:0"), flash.AttentionVariant(*each), flash.check
        )
    with mock.patch.multiple(chunks, forward=None, backward=None):
        yield


@pytest.fixture
def _in_one_chunk(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_SCORES", 2**20)
    monkeypatch.setattr(chunks, "GPU_SCORES", 2**20)


@on_gpu
@pytest.mark.usefixtures("_in_one_chunk")
def test_flash_causal_with_grouped_heads_and_any_strides():
    q, kv = values((2, 130, 2, 64), (2, 68, 2, 1, 64), dtype=torch.bfloat16, device="cuda")
    tensors = [q.transpose(1, 2), *kv.permute(2, 0, 3, 1, 4), None]
    with only_flash([(torch.bfloat16, 64, 64, True, None, True)]):
        assert_as_formula(tensors, 0.3, True, enable_gqa=True, scale=0.2)
        by_column = [each[:1, :1, :8, :60].mT.contiguous().mT for each in tensors[:3]]
        assert_as_formula([*by_column, None], 0.3, True)
        assert not attend(*by_column, None, 1.0, True).any()
        with targets.no_host_sync():
            out = attend(*tensors, 0.3, True, enable_gqa=True)
        assert out.transpose(1, 2).is_contiguous()


@on_gpu
@pytest.mark.usefixtures("_in_one_chunk")
@pytest.mark.parametrize("additive", [False, True])
def test_flash_with_a_mask_and_a_key_for_each_row(additive):
    width = 20 if additive else 128
    shapes = (2, 1, 33, width), (2, 1, 37, width), (2, 1, 37, width // 2 + 8)
    tensors = values(*shapes, dtype=torch.float16, device="cuda")
    mask = masks(torch.float16, "cuda", 2, 1, 33, 37)[additive]
    if additive:  # As transformers masks a padded query.
        mask[..., 1, :] = torch.finfo(mask.dtype).min
        tensors[0].data[..., 1, :] = 0
    rows = lambda: {"generator": [Generator(1, offset=2), Generator(2)]}  # noqa: E731
    widths = (24, 24) if additive else (128, 72)
    with only_flash([(torch.float16, *widths, False, mask.dtype, False)]):
        assert_as_formula([*tensors, mask], 0.3, key=rows)
        assert_as_formula([*tensors, mask[:, :, 2:3].expand(mask.shape)], 0.3)
    with fastnoise.use_backend("cpu"):  # The chunks leave what the kernels need for backward.
        out = attend(*tensors, mask, 0.3, seed=3)
    got = with_gradients(lambda *_: out, tensors)
    torch.testing.assert_close(
        got, with_gradients(formula, tensors, mask, seed=3), atol=0.01, rtol=0.01
    )


@on_gpu
@pytest.mark.usefixtures("_in_one_chunk")
@pytest.mark.parametrize("additive", [False, True])
def test_flash_with_huge_and_infinite_scores(additive):
    if additive:
        mask = torch.zeros(13, dtype=torch.float16, device="cuda")
        with only_flash([(torch.float16, 24, 24, False, mask.dtype, False)]):
            assert_extreme_scores_as_formula((1, 1, 13, 24), torch.float16, "cuda", False, mask)
    else:
        with only_flash([(torch.bfloat16, 64, 64, True, None, True)]):
            assert_extreme_scores_as_formula((1, 1, 68, 64), torch.bfloat16, "cuda", True)


@on_gpu
@pytest.mark.usefixtures("_in_one_chunk")
def test_flash_in_a_graph_under_install():
    tensors = values(*[(1, 1, 8, 64)] * 3, dtype=torch.bfloat16, device="cuda")

    def step():
        out = functional.scaled_dot_product_attention(*tensors, None, 0.3, True)
        return [out.detach(), *torch.autograd.grad(out, tensors, tensors[0])]

    fastnoise.install(strict=True)
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
        torch.manual_seed(0)
        got = [graph.replay() or [each.clone() for each in captured] for _ in range(2)]
        torch.manual_seed(0)
        torch.testing.assert_close(got, [step(), step()], rtol=0, atol=0)
        if simulated_gpu.MODE:
            with simulated_gpu.counting() as counts:
                step()
            assert (counts.launches, counts.waits) == (3, 0)
    finally:
        fastnoise.uninstall()


@on_gpu
@pytest.mark.usefixtures("_in_one_chunk")
def test_kernels_that_disagree_are_left_after_one_warning(monkeypatch):
    idle = mock.Mock()  # It writes nothing.
    monkeypatch.setattr(_backends, "_load_attention", lambda *_: idle)
    tensors = values(*[(1, 1, 8, 48)] * 3, dtype=torch.float16, device="cuda")
    with mock.patch.dict(_backends.failures), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", RuntimeWarning)
        for causal in (False, True):
            assert_as_formula([*tensors, None], 0.3, causal)
    assert ["output differs" in str(w.message) for w in said if w.category is RuntimeWarning] == [
        True
    ]
    assert idle.forward.call_count == 1


@on_gpu
@pytest.mark.usefixtures("_in_one_chunk")
@pytest.mark.parametrize("capability", [(7, 0), (7, 5)], ids=["V100", "T4"])
def test_an_older_gpu_says_once_that_it_takes_the_chunks(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    tensors = values(*[(1, 1, 8, 40)] * 3, dtype=torch.float16, device="cuda")
    with mock.patch.dict(_backends.failures), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", RuntimeWarning)
        for causal in (False, True):
            assert_as_formula([*tensors, None], 0.3, causal)
    (message,) = (str(w.message) for w in said if w.category is RuntimeWarning)
    assert "this GPU has {}.{}. The slower chunks".format(*capability) in message
