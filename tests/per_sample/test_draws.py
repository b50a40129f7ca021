"""Each sample's noise is the stream page's, whatever the batch round it."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastnoise
from fastnoise import per_sample
from fastnoise._engine import eager, shortcut
from fastnoise._operations import attention
from tests import targets
from tests.install.calls import OPERATORS, arguments, assert_same, call

IDS = [7, -1, 2**40, 0, 8, 9, 10, 3]


def block(ids=IDS, **options):
    return per_sample(ids, **{"seed": 5, "step": 3} | options)


def defined(id, number, shape, draw=fastnoise.normal_, seed=5, step=3):
    """One sample's values, by the words of docs/stream.md, a row at a time."""
    a, b = fastnoise.randint(-(2**63), 2**63, (2,), seed=seed, offset=2 * step).tolist()
    out = torch.empty(shape or (1,))
    for index in itertools.product(*map(range, out.shape[:-1])):
        i = [*reversed(index), 0, 0, 0, 0, 0]
        key = (a + number + i[2] * 2**28 + i[3] * 2**42 + i[4] * 2**54) % 2**64
        g = fastnoise.Generator(key, stream=(b + id) % 2**64, offset=i[0] * 2**24 + i[1] * 2**44)
        draw(out[index], generator=g)
    return out.view(shape)


@pytest.mark.parametrize("dims", range(7))
def test_the_definition(backend, dims):
    shape = (2, 3, 2, 2, 3, 5)[6 - dims :]
    with block(IDS[:3]):
        shared, got = torch.randn((), device=backend), torch.randn(3, *shape, device=backend)
    assert_same(shared, defined(0, 0, ()))
    assert_same(got, torch.stack([defined(id, 1, shape) for id in IDS[:3]]))


@pytest.mark.parametrize("shape", [(3,), (3, 5), (3, 4, 5), (3, 2, 2, 4, 70)])
def test_the_shortcut_makes_both_passes_as_python_does(shape, device, monkeypatch):
    x = torch.ones(shape, device=device, requires_grad=True)

    def passes():
        y = functional.dropout(x) + fastnoise.Normal(x, 2.0).rsample()
        return y, *torch.autograd.grad(y, x, y)

    with targets.no_shortcut(), block(IDS[:3]):
        want = passes() + passes()
    with block(IDS[:3]):
        got = passes()  # The first use of a kernel is Python's.
        if shortcut.WAY.dlpack:
            monkeypatch.delattr(eager, "_Planned")
        got += passes()
    for each, wanted in zip(got, want, strict=True):
        assert_same(each, wanted)


def test_known_answers():
    with per_sample([0, 12345], seed=12345, step=1):
        first, second = torch.randint(2**32, (2, 2, 2)), torch.randint(2**32, (2, 2, 1, 1, 1))
    assert first[1].tolist() == [[2588474059, 3029367489], [2723108417, 1004322466]]
    assert second[1].flatten().tolist() == [766171122, 1469532896]


@pytest.mark.parametrize("dims", range(1, 6))
def test_another_dimension_or_a_run_of_rows_is_the_same_sample(device, dims, each_way):
    shape = (3, 2, 2, 4, 5)[5 - dims :]

    def drawn(size, draw, **options):
        with block(IDS[:2], **options):
            return draw(torch.ones(size, device=device))

    def rsample(x):
        return fastnoise.Normal(x.requires_grad_(), x * 2).rsample().detach()

    def complex_normal(x):
        return torch.randn_like(x, dtype=torch.complex64)

    for draw in (
        complex_normal,
        torch.randn_like,
        functional.dropout,
        rsample,
        lambda x: torch.poisson(x * 9),
    ):
        want = drawn((2, *shape), draw)
        assert_same(drawn((2, *shape), draw, flattened=True), want)
        assert_same(drawn((2 * shape[0], *shape[1:]), draw, flattened=True), want.flatten(0, 1))
        for dim in (1, -1):
            size = want.movedim(0, dim).shape
            assert_same(drawn(size, draw, batch_dim=dim), want.movedim(0, dim))


@pytest.mark.parametrize("name", [name for name in OPERATORS if "randperm" not in name])
def test_each_of_torchs_operators(device, name):
    def part(value, rows):
        if isinstance(value, torch.Tensor) and value.dim():
            return value[rows].clone()
        return [len(IDS[rows]), 12] if value == [8, 12] else value

    def drawn(rows, device):
        given = {key: part(value, rows) for key, value in arguments(name, device).items()}
        with block(IDS[rows]):
            return call(name, given)

    state = torch.get_rng_state()
    want = drawn(slice(None), "cpu")
    assert_same(drawn(slice(3, 5), device), [each[3:5] for each in want])
    assert torch.equal(torch.get_rng_state(), state)


OWN = {
    "trunc_normal_": fastnoise.trunc_normal_,
    "add_normal_": lambda x: fastnoise.add_normal_(x, x.clone()),
    "dropout": lambda x: fastnoise.dropout(x, inplace=True),
    "beta": lambda x: fastnoise.beta(x, 2.0),
    "complex": lambda x: fastnoise.randn_like(x, dtype=torch.complex64),
    "rounding": lambda x: fastnoise.copy_stochastic_(x.bfloat16(), x * 1.003),
    "patched": lambda x: fastnoise.patch()(torch.rand_like)(x),
    "dropout2d": lambda x: functional.dropout2d(x[..., None]),
}


@pytest.mark.parametrize("name", OWN)
def test_padding_and_other_samples_change_nothing(device, name):
    x = torch.linspace(1, 2, 8 * 4 * 70).view(8, 4, 70)
    with block():
        want = OWN[name](x.clone())
    with block(torch.tensor(IDS, device=device)[[5, 1]]):
        got = OWN[name](x[[5, 1], :3, :9].to(device))
    assert_same(got, want[[5, 1], :3, :9])


@pytest.mark.kernels
@pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, False), (3, True)])
def test_multinomial_ignores_the_batch_dim_and_a_padded_vocabulary(device, count, replacement):
    weights = fastnoise.rand(8, 50, seed=1)
    with block():
        want = torch.multinomial(weights, count, replacement)
    with block(IDS[2:6], batch_dim=1):
        padded = functional.pad(weights[2:6], (0, 14)).to(device)
        assert_same(fastnoise.multinomial(padded, count, replacement), want[2:6])


def test_ids_seeds_and_steps_of_each_kind(device):
    def drawn(ids, **options):
        with block(ids, **options):
            return torch.randn(2, 3, device=device)

    want, tensors = drawn([-1, 4]), torch.tensor([-1, 4, 5, 3], device=device)
    for ids in ((2**64 - 1, 4), np.array([-1, 4], np.int32), range(-1, 5, 5), tensors[:2]):
        assert_same(drawn(ids), want)
    assert_same(drawn([-1, 4], seed=tensors[2], step=tensors[3:]), want)
    assert_same(drawn([-1, 2**64 - 1]), want[[0, 0]])


def test_draws_with_a_key_of_their_own_are_left_alone(device):
    def keyed():
        generator = torch.Generator(device).manual_seed(1)
        return fastnoise.randn(3, seed=1), torch.randn(3, device=device, generator=generator)

    with block():
        got, after = keyed(), torch.randn(8)
    assert_same(got, keyed())
    assert_same(after[0], defined(7, 0, ()))


def attend(x, length, **options):
    x = x[..., :length, :].clone().requires_grad_()
    out = functional.scaled_dot_product_attention(x, x, x, None, 0.4, True, **options)
    return out.detach(), torch.autograd.grad(out[..., :5, :].float().square().sum(), x)[0]


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
@pytest.mark.parametrize("small", [0, 2**23])
def test_attention_knows_its_batch(device, heads, small, monkeypatch):
    x = fastnoise.randn(3, *heads, 9, 4, seed=1)
    with block(IDS[:3]):
        want = attend(x, 9)
    monkeypatch.setattr(attention, "SMALL", small)
    with block(IDS[1:3], batch_dim=1):
        got = attend(x[1:].to(device), 7)
    torch.testing.assert_close(got, [w[1:, ..., :7, :] for w in want], check_device=False)


@pytest.mark.gpu
@pytest.mark.kernels
def test_so_does_the_flash_kernel(monkeypatch):
    x = fastnoise.randn(3, 2, 9, 16, seed=1).half()
    with block(IDS[:3]):
        want = attend(x, 9)
    fastnoise.dropout(x.cuda(), seed=0)
    with block(IDS[1:3]):
        attend(x[1:].cuda(), 7)  # The first use is checked against the chunks.
    monkeypatch.setattr(attention.operator, "chunks", None)
    with block(IDS[1:3]):
        got = attend(x[1:].cuda(), 7)
    want = [each[1:, :, :7] for each in want]
    torch.testing.assert_close(got, want, check_device=False, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_knows_its_batch(device, need_weights):
    layer, x = nn.MultiheadAttention(8, 2, dropout=0.5), fastnoise.randn(5, 8, 8, seed=1)
    with block(batch_dim=1):
        want = layer(x, x, x, need_weights=False)[0]
    with block(IDS[2:4], batch_dim=1):
        got = layer.to(device)(*[x[:, 2:4].to(device)] * 3, need_weights=need_weights)[0]
    torch.testing.assert_close(got.cpu(), want[:, 2:4])
    with block(IDS[:4]), pytest.raises(RuntimeError, match="each of the 4 ids"):
        layer(*[x[:, 2:4].to(device)] * 3, need_weights=need_weights)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_know_their_batch_also_when_it_is_packed(device, kind):
    layer, x = kind(4, 4, 3, dropout=0.5, batch_first=True), fastnoise.randn(3, 6, 4, seed=1)
    lengths, close = [2, 6, 4], {"check_device": False, "rtol": 1e-3, "atol": 1e-3}
    with block(IDS[:3]):
        want = layer(x)[0]
    layer, x = layer.to(device), x.to(device)
    with block(IDS[1:3]):
        torch.testing.assert_close(layer(x[1:, :5])[0], want[1:, :5], **close)
    with block(IDS[:3]):
        packed = layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[0]
    for row, length in enumerate(lengths):
        got = pad_packed_sequence(packed, True)[0]
        torch.testing.assert_close(got[row, :length], want[row, :length], **close)


def test_each_thread_has_its_own_block(device):
    barrier = threading.Barrier(3, timeout=60)

    def serve(id):
        with block([id]):
            return [(barrier.wait(), torch.randn(1, 4, device=device))[1][0] for _ in range(3)]

    with ThreadPoolExecutor(2) as pool:
        results, outside = pool.map(serve, (1, 2)), []
        for _ in range(3):
            torch.manual_seed(0)
            outside.append((torch.randn(5), barrier.wait())[0])
        assert_same(list(results), [[defined(id, n, (4,)) for n in range(3)] for id in (1, 2)])
    assert_same(outside, [outside[0]] * 3)


def test_a_draw_that_padding_would_fill_takes_a_number(device):
    with block():
        torch.randn(0, device=device), functional.dropout(torch.ones(8, 0, 3, device=device))
        assert_same(torch.randn(8)[0], defined(7, 1, ()))


def test_derivatives_in_batches():
    x = torch.ones(2, 3, 4)
    with block(IDS[:2]):
        want = fastnoise.dropout(x)
    with block(IDS[:2]):
        assert_same(torch.func.jacrev(fastnoise.dropout)(x).sum((0, 1, 2)), want)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_still_compiles_what_a_block_has_wrapped():
    def seeds():
        torch.manual_seed(0)

    with block():
        pass
    for each in (nn.LSTM(2, 2), nn.TransformerEncoderLayer(4, 2), seeds):
        assert torch.jit.script(each) is not None


def test_blocks_nest():
    with block([1]):
        first = torch.randn(1)
        with block([2, 3], step=9):
            inner = torch.randn(2)
        second = torch.randn(1)
    assert_same([first[0], second[0]], [defined(1, 0, ()), defined(1, 1, ())])
    assert_same(inner[1], defined(3, 0, (), step=9))


@pytest.mark.gpu
def test_a_draw_launches_one_more_kernel_and_never_waits():
    simulated_gpu = pytest.importorskip("simulated_gpu")
    if not simulated_gpu.MODE:
        pytest.skip("only the simulated GPU counts its launches")

    def launches():
        with targets.no_host_sync(), simulated_gpu.counting() as counts:
            functional.dropout(x), torch.randn_like(x), torch.multinomial(x[:, 0], 1)
        assert counts.waits == 0
        return counts.launches

    x = torch.ones(8, 3, 4, device="cuda")
    functional.dropout(x), torch.randn_like(x), torch.multinomial(x[:, 0], 1)
    with block():
        torch.randn_like(x)  # The first use of a kernel waits for its check.
    with block():
        launches()
        inside = launches()
    assert inside == launches() + 3


@pytest.mark.parametrize(
    ("error", "words", "ids", "options"),
    [
        (TypeError, "must be an integer", [1.0], {}),
        (TypeError, "must be an integer", [True], {}),
        (TypeError, "must be an integer", "ab", {}),
        (TypeError, "must be an integer", {1, 2}, {}),
        (TypeError, "int64", torch.ones(2), {}),
        (ValueError, "each id", [2**64], {}),
        (ValueError, "one integer for each sample", [], {}),
        (ValueError, "one integer for each sample", 3, {}),
        (ValueError, "one integer for each sample", torch.ones(2, 1, dtype=torch.int64), {}),
        (TypeError, "seed", [1], {"seed": None}),
        (TypeError, "own seed in ids", [1, 2], {"seed": [1, 2]}),
        (TypeError, "own seed in ids", [1, 2], {"seed": torch.arange(2)}),
        (TypeError, "step must be an integer", [1, 2], {"step": torch.arange(2)}),
        (ValueError, "step", [1], {"step": -1}),
        (TypeError, "batch_dim", [1], {"batch_dim": None}),
        (TypeError, "flattened", [1], {"flattened": 1}),
    ],
)
def test_bad_arguments(error, words, ids, options):
    with pytest.raises(error, match=words):
        block(ids, **options)


def test_it_needs_install_and_serves_once():
    with (used := block()), pytest.raises(RuntimeError, match="after the block"):
        fastnoise.uninstall()
    with pytest.raises(RuntimeError, match="entered before"), used:
        pass
    fastnoise.uninstall()
    with pytest.raises(RuntimeError, match=r"needs fastnoise\.install"), block():
        pass


def test_a_draw_that_fits_no_rule_writes_nothing_and_takes_no_number(device):
    x = torch.ones(16, 3, device=device)
    long = torch.empty(8, 2, 2**24 + 1, device=device, dtype=torch.bool)
    with block():
        for words, draw in [
            (r"shape \(16, 3\).*flattened=True", x.normal_),
            (r"shape \(16, 3\)", lambda: functional.dropout(x, inplace=True)),
            ("the most is 16777216", long.bernoulli_),
            ("the most is 1", lambda: x.new_empty(8, 2, *[1] * 6).normal_()),
            ("not a list", lambda: fastnoise.normal_([x[:8], x[8:]])),
            ("a row of weights", lambda: torch.multinomial(x[:8, 0], 1)),
            ("None in a list", lambda: fastnoise.normal_(x[:2], generator=[None, None])),
            ("batch dimension", lambda: attend(x[:8], 8)),
            ("vmap", lambda: torch.vmap(fastnoise.rand_like, randomness="different")(x)),
        ]:
            with pytest.raises(RuntimeError, match=words):
                draw()
        assert_same(torch.randn(8)[0], defined(7, 0, ()))
    assert x.eq(1).all()


def rewind(device):
    with torch.random.fork_rng():
        torch.randn(8, device=device)


def swap(device):
    generator = (
        torch.cuda.default_generators[0] if device.type == "cuda" else torch.default_generator
    )
    generator.set_state(torch.Generator(device).manual_seed(99).get_state())


@pytest.mark.parametrize("change", [lambda _: torch.manual_seed(0), rewind, swap])
def test_a_draw_after_torch_was_seeded_raises(device, change):
    torch.manual_seed(0), torch.ones(1, device=device)
    with block():
        with torch.random.fork_rng():  # With no draw inside, this changes nothing.
            pass
        torch.randn(8, device=device)
        change(device)
        with pytest.raises(RuntimeError, match="seeded, rewound or swapped"):
            torch.randn(8, device=device)


@pytest.mark.gpu
def test_dataparallel_and_torchs_fused_attention_raise():
    x = torch.ones(8, 2, 8, 16, device="cuda")
    if torch.cuda.device_count() > 1:
        with block(), pytest.raises(RuntimeError, match="DataParallel"):
            nn.DataParallel(nn.Dropout())(x)
    fastnoise.uninstall(), fastnoise.install(attention="torch")
    with pytest.warns(RuntimeWarning), block(), pytest.raises(RuntimeError, match="stay torch's"):
        attend(x, 8)


def test_a_second_generators_block_raises():
    def stream(id):
        with block([id]):
            yield torch.randn(1)

    next(first := stream(1))
    with pytest.raises(RuntimeError, match="do not await or yield"):
        next(stream(2))
    first.close()


def test_a_task_that_runs_inside_another_tasks_block_raises():
    async def waits():
        with block([1]):
            await asyncio.sleep(0)

    async def draws():
        torch.randn(1)

    async def both():
        return await asyncio.gather(waits(), draws(), return_exceptions=True)

    assert "do not await" in str(asyncio.run(both())[1])
