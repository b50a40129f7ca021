"""Attention and recurrent layers have the CPU's masks on a GPU, and so do the draws after them."""

import contextlib
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pack_padded_sequence
from torch.profiler import ProfilerActivity
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastnoise
from fastnoise._install import recurrent
from fastnoise._operations import attention
from tests.release import installed_layers  # noqa: F401  It adds its programs.
from tests.release.programs import PROGRAMS

from .calls import after_keys, assert_same, seed, seeded

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
attend = functools.partial(functional.scaled_dot_product_attention, dropout_p=0.3)
close = functools.partial(torch.testing.assert_close, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.fixture
def _never_small(monkeypatch):
    monkeypatch.setattr(attention, "SMALL", 0)


def heads(device, dtype=torch.float32):
    return fastnoise.randn(2, 2, 8, 16, seed=1).to(device, dtype).requires_grad_()


def step(function, device, dtype=torch.float32):
    x = heads(device, dtype)
    out = function(x)
    return out.detach(), torch.autograd.grad(out.square().sum(), x)[0], torch.rand(3, device=device)


@pytest.mark.usefixtures("_never_small")
def test_the_released_masks(device, monkeypatch):
    monkeypatch.setattr(fastnoise, "install", functools.partial(fastnoise.install, match_cpu=True))
    program = PROGRAMS["installed_attention"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "SMALL", 2**30)
        want = seeded(list, program())
    with torch.device(device):
        assert_same(seeded(list, program()), want)


def selective(function):
    def policy(context, operator, *args, **kwargs):
        return checkpoint.CheckpointPolicy(0 if "attention" in str(operator) else 3)

    context = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    return lambda x: checkpoint.checkpoint(function, x, use_reentrant=False, context_fn=context)


def checkpointed(function):
    return lambda x: checkpoint.checkpoint(function, x, use_reentrant=False)


def counted_in_forward(function):
    def run(x):
        with FlopCounterMode(display=False):
            return checkpointed(function)(x)

    return run


WAYS = {
    "eager": lambda function: function,
    "checkpointed": checkpointed,
    "selective": selective,
    "watched": counted_in_forward,
    "inductor": functools.partial(torch.compile, fullgraph=True),
    "compiled checkpoint": lambda function: torch.compile(
        checkpointed(function), backend="aot_eager", fullgraph=True, dynamic=True
    ),
}


@pytest.mark.usefixtures("_never_small")
@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_running_it(installed, device, way):
    def block(x, attend=attend):
        return attend(x, x, attend(x, x, x, is_causal=True)) * torch.rand_like(x)

    def math(*args, **kwargs):
        return torch.ops.aten._scaled_dot_product_attention_math(*args, dropout_p=0.3, **kwargs)[0]

    want = seeded(step, functools.partial(block, attend=math), "cpu")
    close(seeded(step, WAYS[way](block), device), want)
    assert torch.equal(want[1], after_keys(4))


@pytest.mark.usefixtures("_never_small")
def test_transforms_and_second_derivatives(installed, device):
    def results(device):
        x = heads(device)
        each = torch.func.grad(lambda x: attend(x, x, x).square().sum())
        mapped = [torch.vmap(each, randomness=how)(x[:, None]) for how in ("same", "different")]
        (first,) = torch.autograd.grad(attend(x, x, x).square().sum(), x, create_graph=True)
        return mapped, torch.autograd.grad(first.sum(), x), torch.rand(3, device=device)

    got = seeded(results, device)
    fastnoise.uninstall()
    fastnoise.install(attention="torch")
    close(got, seeded(results, "cpu"))


@pytest.mark.usefixtures("_never_small")
def test_bad_calls_are_torchs_to_refuse_and_take_no_key(installed, device):
    x = heads(device)
    seed()
    for arguments in ((x, x.half(), x), (x, x[..., :8], x), (x, x, x, x.long()[..., :8])):
        with pytest.raises(RuntimeError):
            attend(*arguments)
    assert device.type == "cpu" or not torch.cuda.default_generators[0].get_offset()
    assert torch.equal(torch.get_rng_state(), after_keys(0))


@pytest.mark.usefixtures("_never_small")
@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_a_mask_may_come_from_inference_mode_or_be_edited_later(installed, device, kind):
    def gradient(mask, edit=lambda: None):
        seed()
        out = attend(x := heads(device), x[:, :, :7], x[:, :, :7], mask)
        edit()
        return torch.autograd.grad(out.square().sum(), x)

    mask = torch.ones(8, 7, device=device).tril().to(kind)
    with torch.inference_mode():
        inferred = mask.clone()
    want = gradient(mask)
    assert_same([gradient(inferred), gradient(mask, mask.zero_)], [want, want])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("way", ["chosen", "narrow heads"])
def test_a_call_that_torch_would_not_fuse_acts_as_its_formula_does(installed, dtype, way):
    def gradient(edit):
        seed()
        x = heads("cuda", dtype)
        query = x[..., : 16 if way == "chosen" else 5] * 1
        mask = None if way == "chosen" else torch.ones(8, 8, dtype=torch.bool, device="cuda")
        with sdpa_kernel(SDPBackend.MATH) if way == "chosen" else contextlib.nullcontext():
            out = attend(query, query, query * 1, mask)
        assert out.is_contiguous()
        return torch.autograd.grad(edit(query, edit(out, 1)).sum(), x)

    assert_same(gradient(torch.Tensor.add_), gradient(torch.add))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(4, 2, 16), (3, 4, 2, 16)])
def test_the_result_is_laid_out_as_torchs(shape, dtype):
    x = torch.ones(shape, dtype=dtype, device="cuda").transpose(-2, -3)
    want = attend(x, x, x).stride()
    fastnoise.install()
    assert attend(x, x, x).stride() == want


@pytest.mark.parametrize("dim", [0, 2])
def test_a_compiled_size_may_depend_on_the_data(installed, device, dim):
    def chosen(x):
        x = x[keep] if dim == 0 else x[:, :, keep.repeat(4)]
        return attend(x, x, x)

    if (device.type, dim) == ("cuda", 2) and torch.__version__ < "2.16":
        pytest.skip("torch itself cannot choose a kernel for such a length")
    compiled = torch.compile(chosen, backend="aot_eager", fullgraph=True)
    for kept in ([True, True], [False, True], [False, False]):
        keep = torch.tensor(kept, device=device)
        close(*(seeded(step, each, device)[0][:2] for each in (compiled, chosen)))


@pytest.mark.usefixtures("_never_small")
def test_the_profiler_can_record_the_shapes(installed, device):
    def steps():
        return [step(lambda x: functional.dropout(attend(x, x, x)), device) for _ in range(3)]

    want = seeded(steps)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True):
        assert_same(seeded(steps), want)


@pytest.mark.gpu
def test_a_recurrent_layer_does_not_make_other_warnings_repeat(installed):
    layers, x = nn.GRU(2, 2, 2, dropout=0.5).cuda(), torch.ones(1, 1, 2, device="cuda")
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            layers(x)
            warnings.warn("once", stacklevel=1)
    assert [str(each.message) for each in shown] == ["once"]


def test_a_broadcast_query_does_not_hold_all_the_scores(installed, monkeypatch):
    monkeypatch.setattr(attention, "SMALL", 8 * 8 * 8)
    query, keys, kept = heads("cpu")[:1, :1], heads("cpu").repeat(2, 2, 1, 1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape), lambda _: None):
        attend(query, keys, keys, torch.zeros(8, 8).expand(4, 4, 8, 8))
    assert kept.count((4, 4, 8, 8)) == 1  # The mask.


@pytest.mark.usefixtures("_never_small")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_flop_counter_sees_what_it_sees_without_install(device, dtype):
    def count():
        with FlopCounterMode(display=False) as counter:
            out = attend(x := heads(device, dtype), x[:, :, :4], x[:, :, :4])
            forward = counter.get_total_flops()
            out.sum().backward()
        return forward, counter.get_total_flops()

    want = count()
    fastnoise.install(strict=True)
    assert count() == want


def test_an_exported_program_keeps_torchs_operator(installed, device):
    class Model(nn.Module):
        def forward(self, x):
            return attend(x, x, x)

    exported = torch.export.export(Model(), (heads(device),))
    assert "fastnoise" not in exported.graph_module.code
    close(seeded(step, exported.module(), device), seeded(step, Model(), "cpu"))


@pytest.mark.gpu
def test_without_dropout_it_is_torchs_kernel(installed):
    x = heads("cuda", torch.float16)
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        with sdpa_kernel(backend):
            out, state = seeded(attend, x, x, x, dropout_p=0.0)
        assert "ScaledDotProduct" in out.grad_fn.name()
        assert torch.equal(state, after_keys(0))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["eager", "checkpointed", "inductor"])
@pytest.mark.parametrize("match_cpu", [False, True])
def test_torchs_attention_warns_and_takes_the_key(way, match_cpu):
    fastnoise.install(match_cpu=match_cpu)
    block = WAYS[way](lambda x: attend(x, x, x))
    ours = seeded(step, block, "cuda", torch.float16)
    fastnoise.install(attention="torch")
    with pytest.warns(RuntimeWarning, match='attention="torch"'):
        (out, _, later), state = seeded(step, block, "cuda", torch.float16)
    assert not torch.equal(out, ours[0][0])
    assert_same((later, state), (ours[0][2], ours[1]))
    fastnoise.install(strict=True)
    with pytest.raises(RuntimeError, match="depends on the device"):
        attend(*[heads("cuda", torch.float16)] * 3)
    with sdpa_kernel(SDPBackend.MATH):
        close(*(seeded(attend, *[heads(device)] * 3) for device in ("cuda", "cpu")))


@pytest.mark.gpu
def test_a_fused_kernel_that_is_reached_in_another_way_says_so(installed):
    x = heads("cuda", torch.float16)
    with pytest.raises(RuntimeError, match="depends on the device"):
        attend(x[:, :, :4], x, x, causal_lower_right(4, 8))


def test_the_option_is_checked():
    with pytest.raises(ValueError, match="attention must be"):
        fastnoise.install(attention="flash")


@pytest.fixture
def _no_tf32(monkeypatch):
    """By default cuDNN rounds the operands of a recurrent layer to 11 bits, unlike the CPU."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")


@pytest.mark.usefixtures("_no_tf32")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, functools.partial(nn.LSTM, proj_size=3)])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "bidirectional": True, "bias": False}]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(installed, device, kind, packed, options, monkeypatch):
    def run(device):
        net, x = (
            kind(4, 5, 3, dropout=0.3, device=device, **options),
            torch.randn(3, 3, 4, device=device),
        )
        x = pack_padded_sequence(x, [3, 2, 2], net.batch_first) if packed else x
        out, finals = net(x, net(x)[1])
        return out.data, finals, torch.autograd.grad(out[0].sum(), [*net.parameters()])

    want, layers, by_layer = seeded(run, "cpu"), [], recurrent.by_layer
    monkeypatch.setattr(recurrent, "by_layer", lambda *a: layers.append(a) or by_layer(*a))
    close(seeded(run, device), want)
    assert len(layers) == 2 * (device.type == "cuda")


@pytest.mark.gpu
@pytest.mark.usefixtures("_no_tf32")
@pytest.mark.parametrize(
    ("kind", "name"), [(nn.LSTM, "lstm"), (nn.GRU, "gru"), (nn.RNN, "rnn_tanh")]
)
def test_a_layer_with_no_biases_does_not_read_the_next_ones_weights(
    installed, kind, name, monkeypatch
):
    layer = getattr(torch, name)

    def like_cudnn(x, hidden, weights, has_biases, *rest):
        """Weights that start a buffer with room for the biases are used where they lie."""
        first, end = weights[0], sum(each.numel() for each in weights)
        buffer = first.new_empty(0).set_(first.untyped_storage())
        if first.storage_offset() or len(buffer) < end + 2 * len(first):
            return layer(x, hidden, weights, has_biases, *rest)
        return layer(x, hidden, [*weights, *buffer[end:].split(len(first))[:2]], True, *rest)

    net, x = kind(4, 5, 2, bias=False, dropout=0.3), torch.randn(3, 2, 4)
    want = seeded(net, x)
    flat = nn.utils.parameters_to_vector(net.cuda().parameters())
    nn.utils.vector_to_parameters(flat.detach(), net.parameters())  # As cuDNN lays them out.
    monkeypatch.setattr(torch, name, spy := mock.Mock(side_effect=like_cudnn))
    close(seeded(net, x.cuda()), want)
    assert spy.call_count == 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:dropout option adds")
def test_a_single_layer_reaches_the_device_with_no_dropout(installed, monkeypatch):
    net, rates, by_layer = nn.LSTM(4, 4, dropout=0.5).cuda(), [], recurrent.by_layer
    monkeypatch.setattr(
        recurrent,
        "by_layer",
        lambda op, given: by_layer(lambda *a: rates.append(a[5]) or op(*a), given),
    )
    _, state = seeded(net, torch.ones(2, 2, 4, device="cuda"))
    assert (rates, torch.equal(state, after_keys(0))) == ([0], True)


def language_model(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "BERT":
        model = transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=32, **sizes))
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    assert model.config._attn_implementation == "sdpa"

    def loss(tokens):
        seen = torch.ones_like(tokens)
        seen[0, -3:] = name != "BERT"
        return model(tokens, attention_mask=seen, labels=tokens).loss

    return model, loss


def torchs_model(name):
    embed = nn.Embedding(50, 16)
    if name == "LSTM":
        net = nn.LSTM(16, 16, 2, dropout=0.3)
        return nn.ModuleList([embed, net]), lambda tokens: net(embed(tokens))[0].square().mean()
    net = nn.Transformer(16, 2, 1, 1, 16, batch_first=True)
    return nn.ModuleList(
        [embed, net]
    ), lambda tokens: net(*[embed(tokens)] * 2)[..., 0].square().mean()


@pytest.mark.gpu
@pytest.mark.usefixtures("_no_tf32")
@pytest.mark.parametrize(
    ("name", "autocast"),
    [
        *((name, False) for name in ("BERT", "GPT-2", "Transformer", "LSTM")),
        pytest.param("GPT-2", True, marks=pytest.mark.kernels),
    ],
)
def test_unedited_models_train_as_on_the_cpu(matching, name, autocast):
    def train(device):
        model, loss = (language_model if name in ("BERT", "GPT-2") else torchs_model)(name)
        optimiser, losses = torch.optim.SGD(model.to(device).train().parameters(), 0.1), []
        for _ in range(2 if autocast else 3):
            with torch.autocast(device, torch.bfloat16, autocast):
                losses.append(loss(torch.randint(50, (2, 12), device=device)))
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
        return torch.stack(losses).detach(), torch.rand(3, device=device)

    ((got, later), state), ((want, cpu_later), cpu_state) = (
        seeded(train, d) for d in ("cuda", "cpu")
    )
    assert_same((later, state), (cpu_later, cpu_state))
    close(got, want, rtol=1e-3 if autocast else 1e-5, atol=0)
