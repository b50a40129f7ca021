"""Inside perturbed, a module equals a copy that add_normal_ has changed."""

import copy
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fastnoise
from fastnoise import perturbed
from fastnoise._perturbed import noise
from fastnoise._torch import stand_ins
from tests import targets
from tests.install.calls import assert_same

KEY = {"alpha": -0.5, "seed": 2**64 - 3, "offset": 5}


@pytest.fixture(params=sorted({False, stand_ins.CAN_REFUSE_READS}))
def refuses_reads(request, monkeypatch):
    """False acts as a torch that was built without CUDA."""
    monkeypatch.setattr(stand_ins, "CAN_REFUSE_READS", request.param)
    return request.param


def changed(module, sigma=0.1, **key):
    module = copy.deepcopy(module)
    with torch.no_grad():
        fastnoise.add_normal_(
            [p for p in module.parameters() if p.requires_grad], sigma, **KEY | key
        )
    return module


def everything(module):
    weights = [(n, type(p), id(p), p._version, dict(vars(p))) for n, p in module.named_parameters()]
    modules = [(type(m), {k: repr(v) for k, v in vars(m).items()}) for m in module.modules()]
    return weights, modules, {name: each.tolist() for name, each in module.state_dict().items()}


class Awkward(nn.Module):
    """It reads its weights in each way that real models do."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.attention, self.lstm = nn.MultiheadAttention(4, 2, batch_first=True), nn.LSTM(4, 4)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.gains = nn.ParameterList([torch.ones(4), torch.ones(())])

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens).to(self.head.weight.dtype))
        x = self.lstm(self.attention(x, x, x)[0])[0] * self.gains[1].data
        x = self.normed(x) + torch.stack([self.gains[0], self.gains[0].detach()]).sum(0)
        return (
            self.head(x) + x @ self.embed.weight.T + functional.linear(x, weight=self.head.weight)
        )


def tokens(device="cpu"):
    return fastnoise.randint(9, (2, 5), seed=1, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_it_computes_with_add_normals_weights_and_changes_nothing(device, dtype, mode):
    model = Awkward().to(device, dtype)
    want, before = changed(model), everything(model)
    with mode(), perturbed(model, 0.1, **KEY):
        assert_same(model(tokens(device)), want(tokens(device)))
        assert_same(model.head.bias * 1, want.head.bias * 1)
        assert {name: each.tolist() for name, each in model.state_dict().items()} == before[2]
    with pytest.raises(ZeroDivisionError), perturbed(model, seed=1):
        _ = 1 / 0
    assert everything(model) == before


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), fastnoise.checkpoint])
def test_gradients_are_those_at_the_noisy_weights(device, wrap):
    model = Awkward().to(device)
    (want := changed(model))(tokens(device)).square().sum().backward()
    with perturbed(model, 0.1, **KEY):
        wrap(model, tokens(device)).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, want)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_is_recomputed_after_the_block_raises(reentrant):
    with perturbed(layer := nn.Linear(2, 2), seed=1):
        y = checkpoint(layer, torch.ones(2, requires_grad=True), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="backward inside the block"):
        y.sum().backward()


def test_the_state_dict_of_a_part_has_the_real_weights():
    model = nn.Sequential(layer := nn.Linear(2, 2))
    real = layer.bias.tolist()
    with perturbed(model, seed=1):
        assert layer.state_dict()["bias"].tolist() == real


def test_a_state_dict_that_fails_leaves_the_weights_noisy():
    layer = nn.Linear(2, 2)
    want = changed(layer).bias.tolist()
    layer.register_state_dict_post_hook(lambda *_: 1 / 0)
    with perturbed(layer, 0.1, **KEY):
        with pytest.raises(ZeroDivisionError):
            layer.state_dict()
        assert layer.bias.detach().tolist() == want


def test_an_expanded_buffer_does_not_reach_the_weight_that_follows_it():
    layer, memory = nn.Linear(2, 2), torch.ones(3)
    layer.mask, layer.bias = nn.Buffer(memory[:1].expand(9)), nn.Parameter(memory[1:])
    want = changed(layer).bias.tolist()
    with perturbed(layer, 0.1, **KEY):
        assert layer.bias.tolist() == want


@torch.no_grad()
def test_vmap_and_jvp_over_the_inputs_need_no_gradients():
    def run(layer):
        return torch.vmap(layer)(x), torch.func.jvp(layer, (x,), (x,))

    layer, x = nn.Linear(2, 2), torch.eye(2)
    want = run(changed(layer))
    with perturbed(layer, 0.1, **KEY):
        torch.testing.assert_close(run(layer), want)


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class SavesLater(Saves):
    @staticmethod
    def forward(x, weight):
        return x * weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.weight, None


class KeepsByAnotherName(Keeps):
    def multiply(ctx, x, weight):
        ctx.weight = weight
        return x * weight

    forward = staticmethod(multiply)


def checkpointed(wrap, function=torch.mul, **options):
    return lambda x, weight: wrap(lambda x: function(x, weight), x, **options)


@pytest.mark.parametrize(
    "multiply",
    [
        Saves.apply,
        SavesLater.apply,
        Keeps.apply,
        KeepsByAnotherName.apply,
        checkpointed(checkpoint, use_reentrant=False),
        checkpointed(checkpoint, use_reentrant=True),
        checkpointed(checkpoint, checkpointed(checkpoint, use_reentrant=True), use_reentrant=True),
        checkpointed(fastnoise.checkpoint),
        checkpointed(fastnoise.checkpoint, torch.compile(lambda x, w: x * w, backend="aot_eager")),
    ],
)
def test_a_backward_pass_that_reads_a_weight_again_needs_its_forward_passs_block(device, multiply):
    def refused(y):
        with pytest.raises(RuntimeError, match="call backward|modified by an inplace operation"):
            y.backward()
        assert x.grad is None

    layer, x = nn.PReLU().to(device), torch.ones(1, device=device, requires_grad=True)
    want = changed(layer).weight.detach()
    before = [multiply(x, layer.weight) for _ in range(2)]
    with perturbed(layer, 0.1, **KEY):
        refused(before[0])
        inside = [multiply(x, layer.weight) for _ in range(3)] + [x * layer.weight]
        inside[0].backward()
    assert_same(x.grad, want)
    x.grad = None
    refused(inside[1])
    with perturbed(layer, seed=1):
        refused(inside[2])
    assert_same(torch.autograd.grad(inside[3], x)[0], want)
    before[1].backward()
    assert_same(x.grad, layer.weight.detach())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_may_enter_a_block_of_its_own(device, reentrant):
    def noisy(x):
        with perturbed(layer, 0.1, **KEY):
            return layer(x)

    layer, x = nn.PReLU().to(device), torch.full((1,), -1.0, device=device, requires_grad=True)
    checkpoint(noisy, x, use_reentrant=reentrant).backward()
    assert_same([x.grad, layer.weight.grad], [changed(layer).weight.detach(), x.detach()])


def test_a_hook_may_enter_a_block_or_follow_another_threads_forward_pass():
    def in_a_block(grad):
        with perturbed(layer, 0.1, **KEY):
            return grad * layer.weight

    def forward(hook):
        (y := layer(x)).register_hook(hook)
        return y

    layer, x = nn.PReLU(), torch.ones(1, requires_grad=True)
    want = changed(layer).weight.detach()
    assert_same(torch.autograd.grad(forward(in_a_block), x)[0], want)
    with perturbed(layer, 0.1, **KEY), ThreadPoolExecutor(1) as pool:
        y = pool.submit(forward, lambda grad: grad * layer.weight).result()
        assert_same(torch.autograd.grad(y, x)[0], want)


def test_a_checkpoint_needs_only_the_block_whose_weights_it_read():
    mine, other, x = nn.PReLU(), nn.PReLU(), torch.full((1,), -1.0, requires_grad=True)
    want = changed(mine).weight.detach()
    with perturbed(mine, 0.1, **KEY):
        with perturbed(other, seed=1):
            y = fastnoise.checkpoint(mine, x)
        with perturbed(other, seed=2):
            y.backward()
    assert_same(x.grad, want)


def test_only_the_weights_in_use_are_held(monkeypatch):
    def added(*args):
        held.append(sum(each() is not None for each in made))
        made.append(weakref.ref((result := original(*args)).untyped_storage()))
        return result

    held, made, original = [], [], noise.added
    monkeypatch.setattr(noise, "added", added)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
    with torch.no_grad(), perturbed(model, seed=1):
        assert (model[0].weight.shape, model[0].weight.dtype) == ((4, 4), torch.float32)
        model(torch.ones(4))
    assert held == [0, 1] * 5


def test_another_librarys_kernel_gets_the_address_of_noisy_values():
    import ctypes

    with perturbed(layer := nn.Linear(1, 1), 0.1, **KEY):
        got = ctypes.c_float.from_address(layer.bias.data_ptr()).value
    assert got == changed(layer).bias.item()


def replace_data(weight):
    (x := torch.zeros_like(weight)).data = weight
    return x * 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "read",
    [
        torch.tensor,
        lambda w: torch.tensor(w.detach()),
        lambda w: torch.as_tensor(w, dtype=torch.float64),
        lambda w: torch.asarray(w, copy=True),
        replace_data,
        torch.func.grad(lambda w: w.square().sum()),
        torch.vmap(torch.sin),
    ],
)
def test_code_that_passes_the_class_by_gets_no_weight_and_a_clone_serves_it(
    device, read, refuses_reads
):
    layer = nn.Linear(3, 2).to(device)
    want, before = read(changed(layer).weight), everything(layer)
    with perturbed(layer, 0.1, **KEY):
        if refuses_reads:
            with pytest.raises(RuntimeError, match="cannot reach code that ignores"):
                read(layer.weight)
        else:
            assert read(layer.weight).isnan().all()
        assert_same(read(layer.weight.clone()).detach(), want.detach())
    assert everything(layer) == before


def test_the_nans_that_stand_in_take_the_memory_of_one_weight_and_cannot_be_written(monkeypatch):
    monkeypatch.setattr(stand_ins, "CAN_REFUSE_READS", False)
    model = nn.Sequential(*(nn.Linear(size, size + 1) for size in range(1, 5)))
    with perturbed(model, seed=1), torch._C.DisableTorchFunctionSubclass():
        (memory,) = {each.untyped_storage() for each in model.parameters()}
        assert memory.nbytes() == 4 * 5 * 4
        with pytest.raises(RuntimeError, match="data pointer"):
            model[0].bias.detach().add_(1)
    memory = weakref.ref(memory)
    assert memory() is None


def test_nothing_can_write_or_save_a_weight(refuses_reads):
    layer = nn.Linear(2, 2)
    layer(torch.ones(2)).sum().backward()
    before, w = everything(layer), layer.weight
    with torch.no_grad(), perturbed(layer, seed=1):
        for write in (
            w.zero_,
            w.data.zero_,
            w.detach().zero_,
            layer.reset_parameters,
            layer.half,
            lambda: w.__setitem__(0, 1),
            lambda: w.__iadd__(1),
            lambda: torch.neg(torch.ones(2, 2), out=w),
            lambda: fastnoise.add_normal_(w, seed=1),
            lambda: torch.save(layer, io.BytesIO()),
            lambda: copy.deepcopy(layer),
            *(torch.optim.AdamW([w], **{way: True}).step for way in ("foreach", "fused")),
        ):
            with pytest.raises(RuntimeError, match="inside fastnoise.perturbed"):
                write()
    assert everything(layer) == before


@pytest.mark.parametrize(
    ("mode", "view"),
    [
        (torch.no_grad, lambda w: w[0]),
        (torch.no_grad, lambda w: w.T),
        (torch.no_grad, lambda w: w.float()),
        (torch.inference_mode, lambda w: w.view(-1)),
        (torch.enable_grad, lambda w: w.data[:, 1]),
        (torch.enable_grad, lambda w: w.detach().chunk(2)[1]),
    ],
)
def test_a_write_through_a_view_raises_when_the_block_ends(device, mode, view):
    before = everything(layer := nn.Linear(2, 2).to(device))
    with mode(), perturbed(layer, seed=1):
        view(layer.weight).clone().zero_()
    with pytest.raises(RuntimeError, match="was lost"), mode(), perturbed(layer, seed=1):
        view(layer.weight).zero_()
    assert everything(layer) == before


def with_alias(kind):
    layer = nn.Linear(2, 2)
    layer.row = kind(layer.weight.detach()[1])
    return layer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("error", "words", "make", "options"),
    [
        (ValueError, "no parameter that requires grad", nn.ReLU, {}),
        (TypeError, "torch.nn.Module", list, {}),
        (RuntimeError, "share their memory", lambda: with_alias(nn.Parameter), {}),
        (RuntimeError, "share their memory", lambda: with_alias(nn.Buffer), {}),
        (RuntimeError, "share their memory", lambda: with_alias(torch.as_tensor), {}),
        (RuntimeError, "no values", lambda: nn.Linear(2, 2, device="meta"), {}),
        (RuntimeError, "no values", lambda: nn.LazyLinear(2), {}),
        (TypeError, "seed", nn.PReLU, {"seed": None}),
        (ValueError, "sigma", nn.PReLU, {"sigma": -1}),
        (ValueError, "alpha", nn.PReLU, {"alpha": torch.tensor(torch.nan)}),
        (ValueError, "beyond the range", nn.PReLU, {"sigma": 1e300}),
        (ValueError, "no dimensions", nn.PReLU, {"sigma": torch.ones(2)}),
        (ValueError, "no gradient", nn.PReLU, {"sigma": torch.ones((), requires_grad=True)}),
        (ValueError, "past 2", nn.PReLU, {"offset": 2**63}),
    ],
)
def test_what_cannot_be_reached_or_drawn_raises(error, words, make, options):
    with pytest.raises(error, match=words), perturbed(make(), **{"seed": 1} | options):
        pass


def test_a_second_block_on_the_same_weights_raises():
    with perturbed(layer := nn.Linear(2, 2), 0.1, **KEY):
        with pytest.raises(RuntimeError, match="perturbed already"), perturbed(layer, seed=2):
            pass
        got = layer.bias + 0
    assert_same(got, changed(layer).bias + 0)


@pytest.mark.gpu
def test_numbers_on_the_gpu_are_not_read_and_may_change_between_replays():
    model, x = nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    seed, alpha = torch.tensor(3, device="cuda"), torch.tensor(1.0, device="cuda")

    def forward():
        with torch.no_grad(), perturbed(model, 0.125, alpha=alpha, seed=seed):
            return model(x)

    forward()
    with targets.no_host_sync():
        forward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = forward()
    seed.fill_(9), alpha.fill_(-2), graph.replay()
    assert_same(got, changed(model, 0.125, alpha=-2, seed=9, offset=0)(x).detach())


def language_model(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "GPT-2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=16, **sizes))
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["lm_head"])
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("name", ["GPT-2", "Llama with PEFT"])
@torch.no_grad()
def test_unedited_models_eager_and_compiled_once(device, name):
    def logits(model):
        return model(tokens(device), use_cache=False).logits

    torch.compiler.reset()
    model = language_model(name).to(device, torch.bfloat16)
    compiled, real = torch.compile(model, backend="aot_eager", fullgraph=True), logits(model)
    for turn in range(3):
        key = KEY | {"seed": turn, "alpha": (-1) ** turn, "offset": turn}
        want = logits(changed(model, 0.01 * (1 + turn), **key))
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            with perturbed(model, 0.01 * (1 + turn), **key):
                assert_same([logits(model), logits(compiled)], [want, want])
            assert_same(logits(compiled), real)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_with_gradients(device, mode):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    compiled, x = torch.compile(model, fullgraph=True, mode=mode), torch.ones(3, 4, device=device)
    for seed in range(3):
        model.zero_grad()
        (want := changed(model, seed=seed))(x).sum().backward()
        with perturbed(model, 0.1, **KEY | {"seed": seed}):
            compiled(x).sum().backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, want)))
