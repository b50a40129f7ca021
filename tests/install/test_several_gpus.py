"""Real programs that count on each GPU having a generator of its own."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import fastnoise
from benchmarks.installed import unet
from fastnoise._trace.compare import compare

from .calls import assert_same
from .test_attention import language_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
]


def test_the_trainer_with_dataparallel_and_checkpoints(installed, tmp_path):
    transformers = pytest.importorskip("transformers")
    first = language_model("GPT-2")[0]
    data = [{"input_ids": row, "labels": row} for row in fastnoise.randint(50, (12, 8), seed=1)]

    def trained(**options):
        arguments = transformers.TrainingArguments(
            tmp_path, 2, max_steps=3, learning_rate=0.1, optim="sgd", report_to=[], **options
        )
        trainer = transformers.Trainer(copy.deepcopy(first), arguments, train_dataset=data)
        trainer.train()
        assert torch.cuda.default_generators[1].get_offset() == 4 * 7 * 3
        return trainer.model.state_dict()

    torch.testing.assert_close(trained(gradient_checkpointing=True), trained())


def model_step(name, device):
    """A function that does an unedited model's forward pass, and the model."""
    torch.manual_seed(0)
    if name == "diffusers":
        pytest.importorskip("diffusers")
        model, scheduler = unet(4, 8)
        images, times = torch.rand(2, 3, 4, 4).to(device), torch.tensor([1, 5]).to(device)
        scheduler.add_noise(images, images, times)  # It moves its tables to the device.
        return model.to(device), lambda forward: forward(
            scheduler.add_noise(images, torch.randn_like(images), times), times
        ).sample.mean()
    model, tokens = language_model(name)[0].to(device), torch.randint(50, (2, 8)).to(device)
    return model, lambda forward: forward(tokens, use_cache=False).logits.mean()


@pytest.mark.parametrize("name", ["BERT", "GPT-2", "diffusers"])
def test_both_gpus_draw_the_same_eager_compiled_and_graphed(name, tmp_path):
    backend = os.environ.get("FASTNOISE_TEST_COMPILER", "aot_eager")

    def run(device, way, match_cpu=False):
        folder = tmp_path / f"{device} {way} {match_cpu}"
        fastnoise.install(strict=True, match_cpu=match_cpu, trace=folder)
        model, step = model_step(name, device)
        forward = (
            torch.compile(model.train(), backend=backend) if way == "compiled" else model.train()
        )
        with torch.cuda.device(-1 if device == "cpu" else device):
            if way == "graphed":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
                    (output := step(forward)).backward()
                losses = [(graph.replay(), output.item())[1] for _ in range(2)]
            else:
                losses = [(loss := step(forward), loss.backward())[0].item() for _ in range(2)]
        fastnoise.uninstall()
        return folder, losses

    def assert_agree(first, second):
        found = compare([first[0], second[0]])
        assert (found.difference, found.uncovered, found.draws > 12) == (None, [], True)
        assert first[1] == pytest.approx(second[1], rel=1e-4, abs=1e-6)
        assert first[1][0] != first[1][1]

    want = run("cuda:0", "eager")
    for way in ("eager", "compiled", "graphed"):
        assert_agree(run("cuda:1", way), want)
    assert_agree(run("cuda:1", "graphed", True), run("cpu", "eager", True))


def megatron(rank):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.model_parallel_config import ModelParallelConfig

    parallel_state.initialize_model_parallel(2)
    tensor_parallel.model_parallel_cuda_manual_seed(1234, force_reset_rng=True)
    options = {"config": ModelParallelConfig(2), "init_method": torch.nn.init.normal_}
    shard = tensor_parallel.ColumnParallelLinear(8, 8, **options).weight.detach()
    x = torch.ones(256, device="cuda", requires_grad=True)

    def block(x):
        with tensor_parallel.get_cuda_rng_tracker().fork():
            own = functional.dropout(x)
        return own, functional.dropout(x)

    torch.rand(rank + 1), rank and torch.rand(1)  # Only some ranks read data.
    own, replicated = tensor_parallel.checkpoint(block, False, x)
    (own + replicated).sum().backward()
    assert torch.equal(x.grad, own + replicated)
    parallel_state.destroy_model_parallel()
    return {"different": [shard, own.detach()], "same": [replicated.detach()]}


def dtensors(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard, _random

    mesh, ones = init_device_mesh("cuda", (2,)), torch.ones(4, 32, device="cuda")
    sharded, replicated = (DTensor.from_local(ones, mesh, [p]) for p in (Shard(0), Replicate()))
    results = {"different": [], "same": []}
    for first_draw in (functional.dropout, torch.rand_like, fastnoise.dropout):
        _random._rng_tracker = None
        torch.manual_seed(0)
        want = first_draw(torch.ones(8, 32, device="cuda")).chunk(2)[rank]
        torch.manual_seed(rank)
        assert torch.equal(first_draw(sharded).to_local(), want)
        results["same"] += functional.dropout(ones), functional.dropout(replicated).to_local()
    torch.cuda.manual_seed(rank)  # Only the first draw shares the state.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "broadcast", None)
        results["different"].append(functional.dropout(replicated).to_local())
    _random._rng_tracker = None
    _random.manual_seed(rank, mesh)  # As pipeline stages do, to keep seeds of their own.
    results["different"].append(torch.rand_like(replicated).to_local())
    return results


def shards_equal_the_whole(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    def step(x):
        out = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
        return functional.dropout(out) * torch.randn_like(x) + fastnoise.rand_like(x)

    mesh, whole = init_device_mesh("cuda", (2,)), fastnoise.randn(2, 2, 8, 16, seed=1).cuda()
    backend = os.environ.get("FASTNOISE_TEST_COMPILER", "aot_eager")
    torch.manual_seed(0)
    want = step(whole.requires_grad_())
    want = want, *torch.autograd.grad(want.sum(), whole)
    for function in (step, torch.compile(step, backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        x = DTensor.from_local(whole.detach().chunk(2, 1)[rank], mesh, [Shard(1)]).requires_grad_()
        got = function(x).to_local()
        got = got, torch.autograd.grad(got.sum(), x)[0].to_local()
        torch.testing.assert_close(got, [each.chunk(2, 1)[rank] for each in want])
    return {"different": [], "same": []}


def on_a_rank(rank, folder, programs):
    warnings.simplefilter("ignore")
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    fastnoise.install(strict=True)
    torch.save([program(rank) for program in programs], folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_megatrons_tracker_and_dtensors(tmp_path):
    pytest.importorskip("megatron")
    # Megatron needs TorchScript to be imported.
    programs = [megatron] * hasattr(torch.jit, "script") + [dtensors, shards_equal_the_whole]
    torch.multiprocessing.spawn(on_a_rank, (tmp_path, programs), nprocs=2)
    ranks = (torch.load(tmp_path / f"{rank}.pt", "cpu") for rank in range(2))
    for first, second in zip(*ranks, strict=True):
        assert_same(first["same"], second["same"])
        assert not any(map(torch.equal, first["different"], second["different"]))
