"""By default each draw takes its key from the generator that torch would use."""

import contextlib
import functools
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.utils import checkpoint as checkpoints

import fastnoise
import simulated_gpu
from fastnoise._keys import torch_gpu
from fastnoise._torch import dispatcher
from tests import gpu_keys

from .calls import assert_same

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _cuda_has_started():
    torch.cuda.init()


SEEDS = 0, 1, 1 + 2**32, 2**64 - 1
DRAWS = {
    "rand": lambda device, **given: torch.rand(8, device=device, **given),
    "normal_": lambda device, **given: torch.empty(8, device=device).normal_(**given),
    "randint": lambda device, **given: torch.randint(2**20, (8,), device=device, **given),
    "random_": lambda device, **given: torch.empty(2, device=device).long().random_(**given),
}


class Program:
    """Random steps of seeding, saving, restoring, forking, capturing and drawing."""

    def __init__(self, number, draw):
        self.choose, self.draw = random.Random(number).choice, draw
        self.gpus = range(min(torch.cuda.device_count(), 2))
        torch.manual_seed(0)
        self.on_cpu, self.on_gpus = [torch.default_generator], torch.cuda.default_generators[:2]
        self.private_cpu = [torch.Generator("cpu").manual_seed(0) for _ in range(2)]
        self.private_gpu = [torch.Generator(f"cuda:{index}").manual_seed(0) for index in self.gpus]
        self.on_gpus = [*self.on_gpus, *self.private_gpu]
        self.states, self.graphs, self.results = {}, [], []

    def run(self, steps):
        draws = [self.default_draw] * 4 + [self.private_draw, self.replay, self.replay]
        others = [self.seed, self.save, self.restore, self.restore, self.fork, self.capture]
        for _ in range(steps):
            self.choose([*draws, *others, self.jump])()
        return self.results

    def note(self, tensor, is_private_cpu=False):
        self.results.append((is_private_cpu, *tensor.tolist()))

    def default_draw(self):
        self.note(self.draw(self.choose(["cpu", *self.gpus])))

    def private_draw(self):
        generator = self.choose(self.private_cpu + self.private_gpu)
        self.note(self.draw(generator.device, generator=generator), generator.device.type == "cpu")

    def seed(self):
        generator = self.choose(self.on_cpu + self.private_cpu + self.on_gpus)
        ways = torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all
        self.choose([*ways, generator.manual_seed])(self.choose(SEEDS))

    def jump(self):
        self.choose(self.on_gpus).set_offset(self.choose([0, 4, 8, 2**34, 2**62]))

    def group(self):
        """Generators that may take each other's states."""
        return self.choose([self.on_cpu, self.private_cpu, self.on_gpus, self.on_gpus])

    def save(self):
        group = self.group()
        self.states.setdefault(id(group), []).append(self.choose(group).get_state())

    def restore(self):
        if states := self.states.get(id(group := self.group())):
            self.choose(group).set_state(self.choose(states))

    def fork(self):
        with torch.random.fork_rng(self.choose([[], [0], list(self.gpus)])):
            self.run(self.choose([1, 3]))

    def capture(self):
        index, graph = self.choose(self.gpus), torch.cuda.CUDAGraph()
        generators = [self.choose([None, self.private_gpu[index]]) for _ in range(2)]
        with torch.cuda.device(index), torch.cuda.stream(torch.cuda.Stream()):
            if torch.__version__ < "2.14":
                graph.register_generator_state(self.private_gpu[index])
            graph.capture_begin()
            outputs = [self.draw(index, generator=each) for each in generators]
            graph.capture_end()
        self.graphs.append((index, graph, outputs))

    def replay(self):
        if self.graphs:
            index, graph, outputs = self.choose(self.graphs)
            with torch.cuda.device(index):
                graph.replay()
            for each in outputs:
                self.note(each)


def pattern(results):
    """For each draw, the number of the first that is equal to it."""
    first = {}
    return [first.setdefault(result, number) for number, result in enumerate(results)]


@pytest.mark.parametrize("name", DRAWS)
def test_two_draws_are_equal_exactly_when_they_are_in_plain_torch(name):
    """A CPU torch.Generator's draws are compared only with each other."""
    numbers = [f"{name} {number}" for number in range(25)]
    plain = [pattern(Program(number, DRAWS[name]).run(60)) for number in numbers]
    fastnoise.install(strict=True)
    for number, want in zip(numbers, plain, strict=True):
        assert pattern(Program(number, DRAWS[name]).run(60)) == want, number
    repeats = sum(first != place for each in plain for place, first in enumerate(each))
    assert 100 < repeats < sum(map(len, plain)) - 100


@pytest.mark.parametrize("offset", [0, 2**32, 2**34 + 4, 2**64 - 8])
def test_a_gpus_key(installed, each_way, offset):
    seed = 2**63 + 2**40 + 5
    last = torch.cuda.device_count() - 1
    for own in (torch.cuda.default_generators[last], torch.Generator(f"cuda:{last}")):
        given = {} if own in torch.cuda.default_generators else {"generator": own}
        for _ in range(2):  # The first draw on a device goes through Python.
            own.manual_seed(seed).set_offset(offset)
            state, got = torch.get_rng_state(), torch.randn(9, device=last, **given)
            want = fastnoise.randn(9, generator=fastnoise.Generator(**gpu_keys.key(seed, offset)))
            assert_same((got, torch.get_rng_state()), (want, state))
            assert own.get_offset() == offset + 4


def test_fastnoises_functions_and_patch_use_it_too(installed):
    def rows():
        return fastnoise.randn(2, 9, device="cuda", generator=[None, fastnoise.Generator(1)])[0]

    def listed():
        return torch.cat([x.cpu() for x in fastnoise.normal_([torch.empty(4), want[4:].clone()])])

    torch.manual_seed(0), torch.cuda.manual_seed(5)
    want = torch.randn(9, device="cuda")
    own = functools.partial(fastnoise.randn, 9, device="cuda")
    for draw in (own, rows, listed, fastnoise.patch()(lambda: torch.randn(9, device="cuda"))):
        torch.cuda.manual_seed(5)
        assert_same(draw(), want)


@pytest.mark.parametrize("is_private", [False, True])
def test_threads_never_get_one_key_twice(installed, each_way, is_private):
    generator = torch.Generator("cuda") if is_private else torch.cuda.default_generators[0]
    given = {"generator": generator} if is_private else {}

    def draws(_):
        return [torch.randint(2**62, (), device="cuda", **given).item() for _ in range(150)]

    generator.manual_seed(0)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            values = {each for part in pool.map(draws, range(4)) for each in part}
    finally:
        sys.setswitchinterval(interval)
    assert (len(values), generator.get_offset()) == (600, 2400)


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("count", [1, 2, 2048, 2049, 2**20 + 3])
def test_unbounded_integers_are_the_generators_words(installed, count, is_captured):
    if is_captured and count > 2048 and torch.__version__ < "2.14":
        pytest.skip("this torch does not give a captured kernel its generator's state")
    last, graph = torch.cuda.device_count() - 1, torch.cuda.CUDAGraph()
    whole, positive = torch.empty(count, 2, dtype=torch.int64, device=last).unbind(1)

    def draw():
        whole.random_(-(2**63), None), positive.random_()

    with torch.cuda.device(last):
        if is_captured:
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                draw()
        generator = torch.cuda.default_generators[last].manual_seed(2**63 + 7).set_offset(2**63 - 4)
        graph.replay() if is_captured else draw()
    assert generator.get_offset() == 2**63 + 4
    for j in {0, count // 2, count - 1}:
        assert whole[j].item() % 2**64 == gpu_keys.word(2**63 + 7, 2**63 - 4, j)
        assert positive[j].item() == gpu_keys.word(2**63 + 7, 2**63, j) % 2**63


def test_a_kernel_of_torchs_that_gives_other_words_is_refused(installed, monkeypatch, request):
    request.addfinalizer(torch_gpu._check_kernel.cache_clear)
    torch_gpu._check_kernel.cache_clear()
    real = dispatcher.on_device(dispatcher.RANDOM_FROM, "cuda")
    monkeypatch.setattr(torch_gpu, "_run_kernel", lambda x, g: real(x, 0, None, generator=g))
    x = torch.rand(3, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="the words"):
        torch.rand_like(x + 1)


def test_a_graph_needs_nothing_from_python(installed):
    """It was begun before install, and is replayed from C++ with a state swapped in between."""
    x, graph, other = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph(), torch.Generator("cuda")
    default = torch.cuda.default_generators[0]

    def step():
        first, own = functional.dropout(x), default.graphsafe_get_state()
        default.graphsafe_set_state(other)
        second = functional.dropout(x)
        default.graphsafe_set_state(own)
        return first, second, fastnoise.dropout(x)

    if torch.__version__ < "2.14":
        graph.register_generator_state(other)
    fastnoise.uninstall()
    with torch.cuda.graph(graph):
        fastnoise.install()
        outputs = step()
    for seed in (1, 2):
        torch.manual_seed(seed), other.manual_seed(9)
        want = step()
        torch.manual_seed(seed), other.manual_seed(9), torch._C._CUDAGraph.replay(graph)
        assert_same(outputs, want)
        assert (default.get_offset(), other.get_offset()) == (8, 4)


def test_no_seeding_function_and_no_method_of_a_graph_is_wrapped():
    def functions():
        owners = torch, torch.random, torch.cuda, torch.cuda.random, torch.cuda.CUDAGraph
        return [{k: v for k, v in vars(each).items() if "attention" not in k} for each in owners]

    fastnoise.install(), fastnoise.uninstall()
    before = functions()
    fastnoise.install()
    assert functions() == before


def has_the_right_gradient(function):
    x = torch.ones(256, device="cuda", requires_grad=True)
    (y := function(x)).sum().backward()
    return torch.equal(x.grad, y)


def test_a_recomputation_that_restores_only_the_gpu(installed):
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = torch.cuda.get_rng_state()
            return functional.dropout(x)

        @staticmethod
        def backward(ctx, grad):
            torch.rand(1), torch.cuda.set_rng_state(ctx.state)
            return functional.dropout(grad)

    assert has_the_right_gradient(Recomputed.apply)


@pytest.mark.parametrize("preserves", [False, True])
def test_fastnoises_checkpoint_repeats_a_gpus_keys_whatever_torch_is_told(each_rule, preserves):
    def function(x):
        return x * torch.rand_like(x) * torch.rand_like(x)

    def then_draw(call):
        torch.manual_seed(0)
        assert has_the_right_gradient(call)
        return torch.rand(3, device="cuda")

    wrapped = functools.partial(fastnoise.checkpoint, function, preserve_rng_state=preserves)
    assert_same(then_draw(wrapped), then_draw(function))


@pytest.mark.parametrize("is_private", [False, True])
def test_a_selective_checkpoint_that_keeps_a_draw(each_rule, is_private):
    def policy(context, operator, *args, **kwargs):
        keeps = operator.overloadpacket is torch.ops.aten.rand
        return checkpoints.CheckpointPolicy(0 if keeps else 3)

    def function(x):
        given = {"generator": torch.Generator("cuda").manual_seed(1)} if is_private else {}
        return (
            x * torch.rand(256, device="cuda", **given) * torch.randn(256, device="cuda", **given)
        )

    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, policy)
    options = {"use_reentrant": False, "context_fn": contexts}
    x = torch.ones(256, device="cuda", requires_grad=True)
    (y := checkpoints.checkpoint(function, x, **options)).sum().backward()
    torch.testing.assert_close(x.grad, y)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.filterwarnings("ignore:.*fused attention")
def test_torchs_attention_runs_on_a_seed_from_one_key(is_compiled):
    """On the simulated GPU, the seed can be seen while the kernel runs."""
    fastnoise.install(attention="torch")
    x, seen = torch.ones(2, 2, 8, 64, device="cuda", dtype=torch.float16), []
    generator = torch.cuda.default_generators[0]

    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    def watch(*_):
        seen.append(generator.initial_seed())
        return real(*_)

    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend
    attend(x)
    with contextlib.ExitStack() as stack:
        if simulated_gpu.MODE:
            from simulated_gpu import cuda_only

            real = cuda_only._Attention.output
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(
                cuda_only._Attention, "output", watch
            )
        torch.manual_seed(3), attend(x), attend(x)
    assert (generator.initial_seed(), generator.get_offset()) == (3, 8)
    assert not simulated_gpu.MODE or seen == [gpu_keys.word(3, offset, 0) for offset in (0, 4)]


def test_a_thread_on_the_cpu_does_not_disturb_a_checkpoint(installed):
    def function(x):
        (thread := threading.Thread(target=torch.rand, args=[next(sizes)])).start()
        thread.join()
        return x * torch.rand_like(x)

    sizes = iter([(1,), (0,)])
    assert has_the_right_gradient(lambda x: checkpoints.checkpoint(function, x, use_reentrant=True))


ON_EVERY_CARD = """
import hashlib, torch, fastnoise
from tests.install.calls import OPERATORS, arguments, call
fastnoise.install(strict=True)
torch.manual_seed(0)
results = [x for name in OPERATORS for x in call(name, arguments(name, "cuda"))]
x = torch.ones(20000, device="cuda")
results += torch.dropout(x, 0.1, True), x.long().random_(), x.multinomial(2), torch.randn_like(x)
print(hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in results)).hexdigest())
fastnoise.uninstall()
print(x.normal_().sum().item(), torch.cuda.default_generators[0].get_offset())
"""


@pytest.mark.skipif(not simulated_gpu.MODE, reason="only the simulated card can be changed")
def test_the_number_of_multiprocessors_changes_no_bit():
    def run(count):
        environment = os.environ | {"SIMULATED_GPU_MULTIPROCESSORS": f"{count},1"}
        command = [sys.executable, "-c", ON_EVERY_CARD]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    (ours, torchs), (ours_again, torchs_again) = run(1), run(132)
    assert (ours == ours_again, torchs == torchs_again) == (True, False)
