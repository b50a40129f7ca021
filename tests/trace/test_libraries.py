"""Traces of real libraries: equal runs agree, and a planted draw is found wherever it is."""

import functools
import sys

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import get_worker_info

from fastnoise._trace.compare import compare
from tests.install import programs
from tests.trace.test_record import assert_agree

for library in ("transformers", "diffusers", "torchvision", "lightning"):
    pytest.importorskip(library)


def two_steps(name, device, folder):
    getattr(programs, name)(torch.device(device), folder, 2, torch.contiguous_format, False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["trainer", "diffusion", "vision", "fit", "ppo"])
def test_a_gpu_equals_the_cpu(traced, tmp_path, name):
    run = functools.partial(traced, two_steps, name, match_cpu=True)
    assert_agree(run("cpu", tmp_path), run("cuda:0", tmp_path), 9)


def test_gpt2_in_micro_batches_and_after_a_resume(traced):
    from tests.per_sample.test_programs import train

    whole, states = traced(train, 8), []
    assert compare([whole, traced(train, 2)]).samples == {"count": 32, "steps": [0, 3]}
    traced(lambda: states.append(train(4, steps=2)))
    found = compare([whole, traced(lambda: train(4, state=states[0]))], is_resumed=True)
    assert (found.difference, found.samples["count"], found.uncovered) == (None, 16, [])


def plant(x):
    return x + 0 * torch.rand(13, device=x.device)[0]


def assert_finds_the_planted_draw(plain, planted, process="main"):
    found = compare([plain, planted]).difference
    assert (found.cause, found.run, found.records[1]["shape"]) == ("extra", 1, [13])
    assert found.process.endswith(process)
    return found


def in_forward(module, _, output):
    if type(module).__name__ == "GPT2LMHeadModel" and module.training:
        plant(output.loss)


def in_backward(module, _, output):
    if type(module).__name__ == "UNet2DModel" and module.training:
        output.sample.register_hook(plant)


def in_a_worker(module, _, output):
    if type(module).__name__ == "ColorJitter" and get_worker_info().id == 1:
        plant(output)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize(
    ("name", "hook", "process"),
    [
        ("trainer", in_forward, "main"),
        ("diffusion", in_backward, "main"),
        ("vision", in_a_worker, "worker1of2"),
    ],
)
def test_an_extra_draw_in_training(traced, tmp_path, name, hook, process):
    run = functools.partial(traced, two_steps, name, "cpu", tmp_path)
    plain = run()
    with register_module_forward_hook(hook):
        found = assert_finds_the_planted_draw(plain, run(), process)
    assert found.records[1]["at"] == f"{__file__}:{plant.__code__.co_firstlineno + 1}"


def compiled(step):
    return torch.compile(step, backend="aot_eager", fullgraph=True)


def replayed(step):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@pytest.mark.parametrize(
    ("device", "wrap"), [("cpu", compiled), pytest.param("cuda", replayed, marks=pytest.mark.gpu)]
)
def test_an_extra_draw_in_a_graph(traced, device, wrap):
    from torchvision.models.vision_transformer import EncoderBlock

    block, x = EncoderBlock(2, 8, 16, 0.1, 0.1).to(device), torch.ones(2, 5, 8, device=device)

    def program(wrap, extra):
        block(x)  # It also warms up for the capture.
        step = wrap(lambda: block(extra(block(x))))
        for _ in range(3):
            step()

    eager = traced(program, lambda step: step, torch.clone)
    assert_agree(eager, traced(program, wrap, torch.clone), 28)
    assert assert_finds_the_planted_draw(eager, traced(program, wrap, plant)).draw == 9
