"""Sharded draws on four real gloo processes, which are started once."""

import contextlib
import copy
import datetime
import faulthandler
import functools
import itertools
import multiprocessing
import multiprocessing.connection
import os
import sys
import traceback
import tracemalloc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import fastnoise
import simulated_gpu

if not dist.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import ShardOrderEntry
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from fastnoise._engine import dtensor
from fastnoise._engine.plan import Window
from fastnoise._operations import attention

RANKS = 4
TIMEOUT = datetime.timedelta(seconds=120)
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
R = Replicate()


def strided(dim, pieces):
    return _StridedShard(dim, split_factor=pieces)


def serve(rank, store, pipe):
    faulthandler.enable()
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    store = dist.FileStore(store, RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=TIMEOUT)
    while True:
        name, arguments = pipe.recv()
        torch.manual_seed(100 + rank)
        try:
            globals()[name].__wrapped__(rank, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank}: {traceback.format_exc()}")


class World:
    def __init__(self, folders):
        self.folders, self.processes, self.pipes = folders, [], []

    def start(self):
        context = multiprocessing.get_context("forkserver")  # The ranks share one slow import.
        context.set_forkserver_preload([__name__, "torch._dynamo"])
        store = str(self.folders.mktemp("gloo") / "store")
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, store, theirs), daemon=True)
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
                process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def run(self, name, arguments):
        if not self.processes:
            self.start()
        try:
            for pipe in self.pipes:
                pipe.send((name, arguments))
            waiting = list(self.pipes)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT.total_seconds())
                assert ready, "a rank hangs"
                waiting.remove(ready[0])
                if failure := ready[0].recv():
                    pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()  # The other ranks may be inside a collective.
            raise


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory)
    yield world
    world.stop()


def on_ranks(body):
    """A test whose body runs on every rank, where `world` is the rank. Torch's seeds differ."""

    @functools.wraps(body)
    def test(world, **arguments):
        world.run(body.__name__, arguments)

    return test


@functools.cache
def line(*ranks):
    return DeviceMesh("cpu", list(ranks or range(RANKS)))


@functools.cache
def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def spread(whole, mesh, *placements):
    return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)


def ramp(*shape, dtype=torch.float32):
    """Every element differs, so that reading the wrong one shows."""
    return torch.arange(1, torch.Size(shape).numel() + 1).view(shape).div(16).to(dtype)


def torch_can_gather(placements):
    """Older releases gather only the strided shards that FSDP2 makes."""
    plain = not any(isinstance(placement, _StridedShard) for placement in placements)
    fsdp = [(strided(dim, 2), Shard(dim)) for dim in (0, 1)]
    return plain or placements in fsdp or torch.__version__ >= "2.13"


def same(sharded, whole):
    if sharded.device_mesh.get_coordinate() is None:
        return
    note = f"{sharded.placements} of {tuple(whole.shape)}"
    if torch_can_gather(sharded.placements):
        assert torch.equal(sharded.full_tensor(), whole), note
    # full_tensor alone does not compare the replicas with each other.
    own = spread(whole, sharded.device_mesh, *sharded.placements).to_local()
    assert torch.equal(sharded.to_local().flatten(), own.flatten()), note


@contextlib.contextmanager
def seeded_like(rank):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(100 + rank)
        yield


DRAWS = [
    functools.partial(fastnoise.normal_, sigma=0.5, mean=3.0),
    functools.partial(fastnoise.add_normal_, sigma=0.5, alpha=-2.0),
    functools.partial(fastnoise.trunc_normal_, sigma=0.5, low=-0.25),
    functools.partial(fastnoise.uniform_, low=-1.0, high=2.0),
    fastnoise.randn_like,
    functools.partial(fastnoise.bernoulli_, p=0.3),
    functools.partial(fastnoise.dropout, p=0.3),
    functools.partial(fastnoise.randint_like, low=-5, high=100),
    fastnoise.exponential_,
]


def check(mesh, placements, shape, draws=DRAWS, dtype=torch.float32):
    for draw in draws:
        whole = ramp(*shape, dtype=dtype)
        ours, theirs = fastnoise.Generator(7, offset=3), fastnoise.Generator(7, offset=3)
        sharded = draw(spread(whole, mesh, *placements), generator=ours)
        assert sharded.placements == tuple(placements)
        same(sharded, draw(whole, generator=theirs))
        assert ours.offset == theirs.offset  # Also with an empty shard, and outside the mesh.


@on_ranks
def test_dropout_and_its_gradient_equal_the_whole(world):
    """The default key is the first rank's, and a gradient may be placed unlike its input."""
    whole = ramp(5, 8)
    with seeded_like(0):
        want = fastnoise.dropout(whole, 0.3)
    share = DTensor.from_local(whole / 4, line(), [Partial()])
    for placement, grad in itertools.product(
        [Shard(0), R], [spread(whole, line(), Shard(1)), share]
    ):
        x = spread(whole, line(), placement).requires_grad_()
        with seeded_like(world):
            y = fastnoise.dropout(x, 0.3)
        same(y, want)
        same(torch.autograd.grad(y, x, grad)[0], want)
    same(fastnoise.dropout(share, seed=1), fastnoise.dropout(whole, seed=1))
    p = whole / 4
    got = fastnoise.bernoulli_(spread(whole, line(), Shard(0)), spread(p, line(), Shard(0)), seed=1)
    same(got, fastnoise.bernoulli_(whole.clone(), p, seed=1))


@on_ranks
def test_variates_their_gradients_and_rounding_equal_the_whole(world):
    gammas = [fastnoise.gamma, fastnoise.dirichlet, lambda x, **k: fastnoise.beta(x, x + 1, **k)]
    others = [
        fastnoise.poisson,
        lambda x, **key: fastnoise.binomial(40, x / 4, **key),
        lambda x, **key: fastnoise.copy_stochastic_(x.half(), x / 3, **key),
        lambda x, **key: fastnoise.add_stochastic_([x.bfloat16()], [x / 3], **key)[0],
        lambda x, **key: fastnoise.add_stochastic_([x, x.half()], [None, x / 3], **key)[1],
        lambda x, **key: fastnoise.add_normal_(x.bfloat16(), x, rounding_seed=1, **key),
        lambda x, **_: fastnoise.add_normal_sum_(x.half(), [1, 2], [0.1, 0.2], rounding_seed=1),
    ]
    for placements in [(Shard(0), Shard(1)), (R, Shard(0))]:
        check(grid(), placements, (5, 7), gammas + others)
        check(grid(), placements, (2, 40), gammas[1:2])
        for draw in (*gammas, lambda x, **key: fastnoise.beta(2.0, x, **key)):
            whole = ramp(5, 7).requires_grad_()
            part = spread(whole.detach(), grid(), *placements).requires_grad_()
            for each in (whole, part):
                draw(each, seed=1).square().sum().backward()
            torch.testing.assert_close(part.grad.full_tensor(), whole.grad)


@pytest.mark.parametrize("ranks", [(2,), (1, 3), (0, 1, 2), (0, 1, 2, 3)], ids=str)
@on_ranks
def test_one_to_four_ranks(world, ranks):
    # Even; uneven, with empty shards on four ranks; and all on the first rank.
    for placement, shape in itertools.product([Shard(0), Shard(1), R], [(12, 24), (5, 7), (1, 1)]):
        check(line(*ranks), [placement], shape)
    check(line(*ranks), [R], ())
    check(line(*ranks), [Shard(0)], (70001,), DRAWS[:2])  # Past the kernels' first tile.


@on_ranks
def test_two_dimensional_meshes(world):
    for placements in itertools.product([Shard(0), Shard(2), R], repeat=2):
        check(grid(), placements, (5, 3, 7))
        check(grid(), placements, (1, 2, 3), DRAWS[:2])


@on_ranks
def test_strided_shards(world):
    for dim, size in itertools.product([0, 1], [1, 3, 8, 13]):
        shape = (size, 3) if dim == 0 else (3, size)
        check(grid(), [strided(dim, 2), Shard(dim)], shape)
        check(line(), [strided(dim, 3)], shape, DRAWS[:2])
    check(grid(), [Shard(0), strided(0, 3)], (24, 2))
    check(grid(), [strided(0, 3), strided(1, 2)], (12, 8))


@on_ranks
def test_dtypes_and_layouts(world):
    for dtype in [torch.float16, torch.bfloat16, torch.float64]:
        check(grid(), [Shard(0), Shard(1)], (5, 7), dtype=dtype)
    for placements in [(Shard(0), Shard(1)), (Shard(0), R), (strided(1, 3), R)]:
        whole = torch.zeros(5, 12, dtype=torch.complex64)
        sharded = fastnoise.normal_(spread(whole, grid(), *placements), seed=1, offset=5)
        fastnoise.normal_(whole, seed=1, offset=5)
        # gloo gathers no complex numbers.
        assert torch.equal(sharded.to_local(), spread(whole, grid(), *placements).to_local())
    base = spread(torch.zeros(5, 7), line(), Shard(0))
    fastnoise.normal_(base.t(), seed=1)
    same(base, fastnoise.randn(7, 5, seed=1).t())


@on_ranks
def test_shard_order_and_pending_collectives(world):
    sharded = spread(torch.zeros(8, 3), grid(), Shard(0), Shard(0))
    sharded._spec.shard_order = (ShardOrderEntry(0, (1, 0)),)
    fastnoise.normal_(sharded, seed=1)
    dp, tp = grid().get_coordinate()
    assert torch.equal(sharded.to_local(), fastnoise.randn(8, 3, seed=1).chunk(4)[2 * tp + dp])

    pending = spread(ramp(8, 3), line(), Shard(0)).redistribute(placements=[R], async_op=True)
    same(fastnoise.add_normal_(pending, seed=1), fastnoise.add_normal_(ramp(8, 3), seed=1))


@on_ranks
def test_lists_take_consecutive_positions(world):
    wholes = [ramp(5, 3), ramp(4), ramp(0, 2), ramp(1, 7), ramp(6)]
    mixed = [
        spread(wholes[0], grid(), Shard(0), Shard(1)),
        wholes[1].clone(),
        spread(wholes[2], line(), Shard(1)),
        spread(wholes[3], line(1, 3), Shard(0)),
        spread(wholes[4], grid()["tp"], Shard(0)),
    ]
    fastnoise.add_normal_(mixed, seed=1)
    fastnoise.add_normal_(wholes, seed=1)
    assert torch.equal(mixed[1], wholes[1])
    for i in (0, 3, 4):
        same(mixed[i], wholes[i])


@on_ranks
def test_a_generator_for_each_row(world):
    layouts = [(Shard(0), Shard(1)), (strided(0, 2), Shard(0)), (strided(0, 3), strided(1, 2))]
    for placements in layouts:
        ours, theirs = ([fastnoise.Generator(row) for row in range(12)] for _ in range(2))
        sharded = fastnoise.normal_(spread(ramp(12, 8), grid(), *placements), generator=ours)
        same(sharded, fastnoise.normal_(ramp(12, 8), generator=theirs))
        assert [g.offset for g in ours] == [8] * 12


@on_ranks
def test_tensor_parameters(world):
    for placements in [(Shard(0), Shard(1)), (strided(0, 2), Shard(0)), (strided(1, 3), R)]:
        values = [(ramp(*shape),) * 2 for shape in [(), (12,), (5, 1), (5, 12)]]
        values.append((ramp(12, 5).t(),) * 2)
        values.append((spread(ramp(5, 12), grid(), *placements), ramp(5, 12)))
        values.append((spread(ramp(12), grid(), R, R), ramp(12)))
        for (sigma, whole_sigma), (mean, whole_mean) in zip(values, values[::-1], strict=True):
            sharded, whole = spread(ramp(5, 12), grid(), *placements), ramp(5, 12)
            fastnoise.normal_(sharded, sigma, mean=mean, seed=1)
            same(sharded, fastnoise.normal_(whole, whole_sigma, mean=whole_mean, seed=1))
            fastnoise.add_normal_(sharded, sigma, seed=2)
            same(sharded, fastnoise.add_normal_(whole, whole_sigma, seed=2))
    sharded, whole = spread(ramp(5, 7), grid(), Shard(0), Shard(1)), ramp(5, 7)
    fastnoise.add_normal_(sharded, sharded, seed=1)
    same(sharded, fastnoise.add_normal_(whole, whole, seed=1))
    fastnoise.normal_(sharded, spread(ramp(7), grid(), R, Shard(0)), seed=1)
    same(sharded, fastnoise.normal_(whole, ramp(7), seed=1))


@on_ranks
def test_ranks_with_different_torch_seeds_agree(world):
    layouts = [
        (line(), [R], 0),
        (line(), [Shard(0)], 0),  # Three shards are empty.
        (grid(), [R, Shard(1)], 0),
        (line(1, 3), [Shard(1)], 1),
        (line(3, 2, 1, 0), [R], 3),
        (grid()["tp"], [R], world // 2 * 2),
        (grid()["dp"], [Shard(1)], world % 2),
    ]
    for (mesh, placements, first), draw in itertools.product(layouts, DRAWS):
        with seeded_like(world):
            sharded = draw(spread(ramp(1, 7), mesh, *placements))
            after = torch.get_rng_state()
        with seeded_like(first):
            same(sharded, draw(ramp(1, 7)))
        with seeded_like(world):  # Each rank's own generator has moved as for any draw.
            draw(ramp(1, 7))
            assert torch.equal(torch.get_rng_state(), after)


@on_ranks
def test_a_list_on_several_meshes_has_one_key(world):
    for meshes in [(grid()["tp"], grid()["dp"]), (line(1, 3), line())]:
        with seeded_like(0):
            wholes = fastnoise.normal_([ramp(5), ramp(5), ramp(5)])
        with seeded_like(world):
            plain, *sharded = fastnoise.normal_(
                [ramp(5), *(spread(ramp(5), mesh, Shard(0)) for mesh in meshes)]
            )
        assert torch.equal(plain, wholes[0])
        same(sharded[0], wholes[1])
        same(sharded[1], wholes[2])

    # Rank 3 cannot have both rank 1's key and rank 2's.
    overlapping = [spread(ramp(5), mesh, R) for mesh in (line(1, 3), line(2, 3))]
    if world == 3:
        with pytest.raises(RuntimeError, match="partly overlap"):
            fastnoise.normal_(overlapping)
        assert all(torch.equal(tensor.to_local(), ramp(5)) for tensor in overlapping)
    else:
        fastnoise.normal_(overlapping)


@on_ranks
def test_explicit_keys_need_no_other_rank(world):
    sharded = spread(ramp(8, 3), line(), Shard(0))
    if world == 2:  # Any collective would wait for ever.
        fastnoise.normal_(sharded, seed=1)
        fastnoise.add_normal_(sharded, generator=fastnoise.Generator(2))
        whole = fastnoise.add_normal_(fastnoise.randn(8, 3, seed=1), seed=2)
        assert torch.equal(sharded.to_local(), whole[4:6])


@on_ranks
def test_nothing_the_size_of_a_shard_is_allocated(world):
    size = 2**20
    for placements in [(Shard(0), Shard(0)), (strided(0, 2), Shard(0)), (strided(0, 8), R)]:
        sharded = spread(torch.zeros(size), grid(), *placements)
        fastnoise.add_normal_(sharded)  # A rank's first draw imports modules.
        with torch.profiler.profile(profile_memory=True) as profile:
            fastnoise.add_normal_(sharded)
        assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1024
        assert {e.name for e in profile.events() if "gloo" in e.name} == {"gloo:broadcast"}
        # A new size, so that nothing is cached. A seed keeps gloo's threads out of the count.
        sharded = spread(torch.zeros(size + 32), grid(), *placements)
        tracemalloc.start()
        fastnoise.add_normal_(sharded, seed=1)
        in_python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert in_python < size // 4


@on_ranks
def test_a_shard_takes_few_jobs(world):
    def windows(shape, *placements):
        sharded = spread(torch.zeros(shape), grid(), *placements)
        return dtensor.shards(Window(sharded, 0), ())

    assert len(windows((4000, 3), strided(0, 1000), R)) == 1
    assert len(windows((3999, 3), strided(0, 1000), R)) <= 2
    assert len(windows((3, 4001), strided(1, 2), Shard(1))) == 1
    assert [window.numbering for window in windows((9, 3), Shard(0), R)] == [None]


def torchs_draws(x):
    drawn = [torch.randn_like(x), functional.dropout(x, 0.3), x.detach().clone().exponential_()]
    x = x.detach()
    drawn += torch.bernoulli(x / 4), torch.normal(x, x), torch.poisson(x), torch.randint_like(x, 9)
    return [*drawn, torch._standard_gamma(x), x.multinomial(2), x.multinomial(9, True)]


def own_draws(x):
    g = {"seed": 3, "offset": 1}
    drawn = [fastnoise.dropout(x, 0.3), fastnoise.gamma(x), fastnoise.Normal(x, 2.0).rsample()]
    x = x.detach()
    drawn += fastnoise.add_normal_([x.clone(), x.double()], x, **g)
    drawn += fastnoise.rand_like(x), fastnoise.dirichlet(x), fastnoise.multinomial(x, 2)
    drawn += [fastnoise.add_normal_sum_(x.bfloat16(), [1, 2], [0.1, 0.2], rounding_seed=1)]
    return [*drawn, fastnoise.add_stochastic_(x.bfloat16(), x, alpha=0.001)]


@pytest.mark.parametrize("name", ["torchs_draws", "own_draws"])
@on_ranks
def test_compiled_shards_equal_the_whole(world, name):
    def results(function, x):
        drawn = function(x.requires_grad_())
        total = sum(each.sum() for each in drawn if each.requires_grad)
        return [*(each.detach() for each in drawn), *torch.autograd.grad(total, x)]

    torch.compiler.reset()
    if name == "torchs_draws":
        fastnoise.install(strict=True)
    try:
        compiled = torch.compile(globals()[name], backend="aot_eager", fullgraph=True)
        with seeded_like(0):
            *want, gradient = results(globals()[name], ramp(5, 7))
        if name == "torchs_draws":
            graph = make_fx(lambda x: torch.randn_like(x))(
                x := spread(ramp(5, 7), line(), Shard(0))
            )
            with seeded_like(0):
                same(graph(x), want[0])
        with seeded_like(world):
            *got, part = results(compiled, spread(ramp(5, 7), grid(), Shard(0), Shard(1)))
    finally:
        fastnoise.uninstall()
    for sharded, whole in zip(got, want, strict=True):
        same(sharded, whole)
    torch.testing.assert_close(part.full_tensor(), gradient)


@pytest.mark.parametrize("is_compiled", [False, True])
@on_ranks
def test_attention_on_shards_has_the_mask_of_the_whole(world, is_compiled):
    def results(attend, *inputs):
        leaves = [each.requires_grad_() for each in inputs[:3]]
        with seeded_like(0):
            out = attend(*inputs, 0.3, enable_gqa=True)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    shapes = (2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8), (2, 1, 5, 6)
    inputs = [fastnoise.randn(shape, seed=seed) for seed, shape in enumerate(shapes)]
    attend = fastnoise.scaled_dot_product_attention
    want = results(attend, *map(torch.clone, inputs))
    torch.compiler.reset()
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend
    with (
        mock.patch.object(attention, "SMALL", 0),
        mock.patch.object(attention.plain, "attend", None),
    ):
        for placements in [(Shard(0), Shard(1)), (Shard(1), Shard(2))][: 2 - is_compiled]:
            parts = [spread(each, grid(), *placements) for each in inputs[:3]]
            got = results(attend, *parts, spread(inputs[3], grid(), R, R))
            torch.testing.assert_close([each.full_tensor() for each in got], want)


@pytest.mark.parametrize("kind", ["FSDP2", "mixed precision", "compiled", "tensor parallel"])
@on_ranks
def test_perturbed_shards(world, kind):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from tests.test_perturbed import KEY, changed

    with seeded_like(0):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 7))
    dtype = torch.bfloat16 if kind == "mixed precision" else torch.float32
    x = ramp(2, 8).to(dtype)
    wanted = [changed(model, seed=seed).to(dtype) for seed in (1, 2)]
    real = copy.deepcopy(model).to(dtype)(x)
    if kind == "tensor parallel":
        parallelize_module(model[0], line(), ColwiseParallel(output_layouts=R))
    else:
        if kind == "compiled":
            torch.compiler.reset(), model[2].compile(backend="aot_eager")
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=line(), mp_policy=MixedPrecisionPolicy(dtype))
    for seed, want in enumerate(wanted, 1):
        with torch.no_grad():
            torch.testing.assert_close(model(x), real)
        with fastnoise.perturbed(model, 0.1, **KEY | {"seed": seed}):
            with torch.no_grad():
                torch.testing.assert_close(model(x), want(x))
            model.zero_grad(), model(x).sum().backward(), want(x).sum().backward()
        torch.testing.assert_close(model[0].bias.grad.full_tensor().to(dtype), want[0].bias.grad)


@on_ranks
def test_own_attention_refuses_context_parallel(world):
    from torch.distributed.tensor.experimental import context_parallel

    x, g = torch.ones(1, 2, 8, 4), fastnoise.Generator(0)
    with (
        context_parallel(line(), buffers=[x], buffer_seq_dims=[2]),
        pytest.raises(RuntimeError, match="other ranks' keys"),
    ):
        fastnoise.scaled_dot_product_attention(x, x, x, dropout_p=0.5, generator=g)
    assert g.offset == 0
    fastnoise.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


@on_ranks
def test_refusals_come_before_any_change(world):
    generator = fastnoise.Generator(1)
    plain, good = ramp(8, 4), spread(ramp(8, 4), line(), Shard(0))
    partial = DTensor.from_local(ramp(8, 4), line(), [Partial()])
    lopsided = DTensor.from_local(ramp(3, 4), line(), [Shard(0)], shape=(8, 4), stride=(4, 1))
    expanded = DTensor.from_local(
        ramp(1, 4).expand(2, 4), line(), [Shard(0)], shape=(8, 4), stride=(4, 1)
    )
    state = torch.get_rng_state()
    for other, sigma, message in [
        (partial, 1.0, "Partial.*redistribute"),
        (lopsided, 1.0, r"shape \(3, 4\).*gives this rank \(2, 4\)"),
        (spread(plain, line(3, 2, 1, 0), Shard(0)), 1.0, "ascending"),
        (expanded, 1.0, "share memory"),
        (nn.Parameter(good), 1.0, "no_grad"),
        (good, partial, "sigma has the placement Partial"),
        (good, spread(ramp(8, 4), line(), Shard(1)), "shard sigma like the tensor"),
        (good, spread(ramp(1, 4), line(), Shard(0)), "shard sigma like the tensor"),
        (good, spread(ramp(8, 4), grid(), R, R), "same mesh"),
        (good, -plain, "negative"),
    ]:
        for key in (generator, None):
            with pytest.raises(ValueError, match=message):
                fastnoise.normal_([plain, good, other], sigma, generator=key)
    with pytest.raises(TypeError, match="DTensor"):
        fastnoise.normal_(plain, good, generator=generator)
    for draw in DRAWS[:4]:
        with pytest.raises(ValueError, match="Partial"):
            draw(partial, generator=generator)
    assert generator.offset == 0
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(plain, ramp(8, 4))
    same(good, plain)


@on_ranks
def test_autograd_sees_the_write(world):
    weight = nn.Parameter(spread(ramp(1, 3), line(), Shard(0)))  # Also where the shard is empty.
    loss, version = (weight * weight).sum(), weight._local_tensor._version
    with torch.no_grad():
        fastnoise.add_normal_(weight, seed=1)
    assert world > 0 or weight._local_tensor._version > version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    for draw, gradient in [(fastnoise.add_normal_, 2.0), (fastnoise.normal_, 0.0)]:
        weight = nn.Parameter(spread(ramp(5, 3), line(), Shard(0)))
        out = draw(weight * 2, seed=1)
        same(out.detach(), draw(ramp(5, 3) * 2, seed=1))
        out.full_tensor().sum().backward()
        assert torch.equal(weight.grad.full_tensor(), torch.full((5, 3), gradient))


def network():
    return nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 6), nn.Linear(6, 1))


@pytest.mark.parametrize("kind", ["fsdp", "hybrid", "tensor parallel"])
@on_ranks
def test_a_model_built_on_the_meta_device(world, kind):
    mesh = {"fsdp": line(), "hybrid": grid(), "tensor parallel": grid()["dp"]}[kind]
    with torch.device("meta"):
        model = network()
    if kind == "tensor parallel":
        parallelize_module(model[0], grid()["tp"], ColwiseParallel())
        parallelize_module(model[2], grid()["tp"], RowwiseParallel())
        fully_shard(model[3], mesh=grid())
    fully_shard(model, mesh=mesh)
    assert isinstance(model[0].weight.placements[0], _StridedShard) == (kind == "tensor parallel")

    generator, state, single = fastnoise.Generator(1), torch.get_rng_state(), network()
    torch.set_rng_state(state)
    with torch.no_grad():
        fastnoise.normal_(model.parameters(), generator=generator)
        fastnoise.normal_(model.parameters())
        assert generator.offset == 0
        assert torch.equal(torch.get_rng_state(), state)
        assert all(parameter.is_meta for parameter in model.parameters())

        model.to_empty(device="cpu")
        for each in (model, single):
            fastnoise.trunc_normal_(each.parameters(), 0.5, seed=1)
        with seeded_like(world):
            fastnoise.add_normal_(model.parameters(), 0.1)
        with seeded_like(0):
            fastnoise.add_normal_(single.parameters(), 0.1)
        for sharded, whole in zip(model.parameters(), single.parameters(), strict=True):
            same(sharded.detach(), whole.detach())
        torch.testing.assert_close(model(ramp(2, 6)), single(ramp(2, 6)))  # FSDP's own gather.


def test_indices_are_those_that_torch_splits_off():
    """On meshes larger than four processes can make."""
    cuts = [(ranks, pieces) for ranks in (2, 3, 5) for pieces in (1, 2, 3)]
    for size, along in itertools.product((1, 7, 30, 59), itertools.product(cuts, repeat=2)):
        ours = tuple(dtensor._Cut(d, *cut) for d, cut in enumerate(along))
        for coordinate in itertools.product(*(range(ranks) for ranks, _ in along)):
            expected = torch.arange(size)
            for (ranks, pieces), rank in zip(along, coordinate, strict=True):
                split, _ = strided(0, pieces)._split_tensor(expected, ranks, with_padding=False)
                expected = split[rank]
            held = []
            for block in dtensor._blocks(size, ours, coordinate):
                assert block.local == len(held)
                for run, i in itertools.product(range(block.runs), range(block.length)):
                    held.append(block.start + run * block.step + i)
            assert held == expected.tolist()


@on_ranks
def test_multinomial_samples_as_from_the_whole(world):
    layouts = [(line(), [p]) for p in (Shard(0), Shard(1), R)] + [(line(1, 2), [Shard(0)])]
    layouts += [(grid(), [Shard(0), Shard(1)]), (grid(), [strided(0, 2), Shard(0)])]
    for (mesh, placements), way in itertools.product(layouts, [(1,), (3,), (5, True)]):
        whole = ramp(3 if mesh.ndim == 1 else 8, 9)
        sharded = spread(whole, mesh, *placements)
        for rows in (0, len(whole)):
            ours, twins = ([fastnoise.Generator(k) for k in range(rows or 1)] for _ in range(2))
            got = fastnoise.multinomial(sharded, *way, generator=ours if rows else ours[0])
            same(got, fastnoise.multinomial(whole, *way, generator=twins if rows else twins[0]))
            assert ours[0].offset == twins[0].offset
    for whole in (ramp(9), ramp(5, 9)):
        torch.manual_seed(100 + world)
        got = fastnoise.multinomial(spread(whole, line(), Shard(0)), 4, True)
        with seeded_like(0):
            same(got, fastnoise.multinomial(whole, 4, True))
    whole[4, 0], g = -1, fastnoise.Generator(1)
    with pytest.raises(ValueError, match="not negative" if world == 2 else "on another rank"):
        fastnoise.multinomial(spread(whole, line(), Shard(0)), 1, generator=g)
    assert g.offset == 0


def test_three_uneven_cuts_with_a_strided_one_are_refused():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        mesh, placements = init_device_mesh("cpu", (2, 2, 2)), [strided(0, 4), Shard(0), Shard(0)]
        even = fastnoise.normal_(spread(ramp(16), mesh, *placements), seed=1)
        assert torch.equal(even.to_local(), fastnoise.randn(16, seed=1)[6:8])
        with pytest.raises(ValueError, match="size 6; pad that to a multiple of 8"):
            fastnoise.normal_(spread(ramp(6), mesh, *placements), seed=1)
    finally:
        dist.destroy_process_group()


def test_a_single_rank_in_this_process(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    backend = "nccl" if device.type == "cuda" and not simulated_gpu.MODE else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=TIMEOUT)
    try:
        mesh = init_device_mesh(device.type, (1,))
        for draw, placement in itertools.product(DRAWS, [Shard(1), R]):
            with seeded_like(0):
                sharded = draw(spread(ramp(5, 7).to(device), mesh, placement))
            with seeded_like(0):
                assert torch.equal(sharded.full_tensor().cpu(), draw(ramp(5, 7)))
        fastnoise.normal_(sharded, ramp(7).to(device), mean=torch.tensor(2.0), seed=1)
        whole = fastnoise.normal_(ramp(5, 7), ramp(7), mean=2.0, seed=1)
        assert torch.equal(sharded.full_tensor().cpu(), whole)
    finally:
        dist.destroy_process_group()
