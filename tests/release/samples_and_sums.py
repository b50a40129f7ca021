"""The programs and saved files for per_sample, the sums, perturbed and version 2 of the trace.

Importing it adds them to those of programs.py, on_gpu.py and saved.py, whose rules hold here too.
"""

import functools
import tempfile
from pathlib import Path

import torch
from torch.nn import functional

import fastnoise
from fastnoise.data import RandomSampler

from .installed_layers import attention_mask, installed, transparent_lstm
from .interface import command_line
from .on_gpu import gpu_generator, gpu_program
from .programs import FLOATING, REAL, position_of_torch, program, ramp
from .saved import KEY, export, run_twice, saved, state

IDS, SEEDS, ALPHAS = [7, -1, 2**40], [3, 2**64 - 1, 3, 12345], [0.003, -0.3, 0.01, 1e-6]


def sample_draws(device):
    x = ramp(3, 4, 5).to(device)
    with installed():
        with fastnoise.per_sample(IDS, seed=2**64 - 3, step=2**33):
            yield functional.dropout(x, 0.3), torch.randn_like(x.double()), fastnoise.rand_like(x)
            yield torch.rand((), device=device), torch.randint_like(x, 9), torch.poisson(x)
            yield x[:, 0].multinomial(1), x[:, 0].multinomial(3, replacement=True)
            yield torch.randn(3, 2, 2, 2, 2, 2, 2, dtype=torch.cfloat, device=device)
            yield transparent_lstm().to(device)(ramp(5, 3, 4).to(device))[0] != 0
            with torch.device(device):
                kept = attention_mask(3, 2)
            yield kept
        with fastnoise.per_sample(IDS, seed=1, step=0, batch_dim=1, flattened=True):
            yield torch.randn(2, 6, 5, device=device)
    yield position_of_torch()


def sums(device):
    for dtype in FLOATING:
        x = ramp(99, 4, dtype=dtype).to(device).t()
        for count in (0, 1, 4):
            terms = SEEDS[:count], ALPHAS[:count]
            yield fastnoise.add_normal_sum_(x.clone(), *terms, offset=2**32 - 3, rounding_seed=3)
        alpha = torch.tensor(-0.01, device=device)
        yield fastnoise.add_normal_(x.clone(), 0.3, alpha=alpha, rounding_seed=2**63, **KEY)
    targets = [ramp(5, dtype=dtype).to(device) for dtype in REAL[:3]]
    sources = [None, ramp(5).to(device), ramp(5).to(device)]
    yield fastnoise.add_stochastic_(targets, sources, alpha=0.001, **KEY)
    yield fastnoise.add_normal_sum_(targets, SEEDS, ALPHAS, rounding_seed=0)


def perturbed_weights(device):
    for dtype in REAL:
        tables = torch.nn.ModuleList(
            torch.nn.Embedding.from_pretrained(ramp(3, 4, dtype=dtype), freeze=frozen)
            for frozen in (False, True, False)
        ).to(device)
        with torch.no_grad(), fastnoise.perturbed(tables, 0.3, alpha=-1.5, **KEY):
            read = [table(torch.arange(3, device=device)) for table in tables]
        yield read


for each in (sample_draws, sums, perturbed_weights):
    program(functools.update_wrapper(functools.partial(each, "cpu"), each))
    gpu_program(functools.update_wrapper(functools.partial(each, "cuda"), each))


@program
def fourth_digest():
    status, text = command_line("verify")
    yield status, text.splitlines()[-4]


@gpu_program
def words_and_seeds_of_a_gpu():
    with installed():
        far = gpu_generator(2**40)
        yield torch.empty(5, dtype=torch.int64, device="cuda").random_(generator=far)
        yield torch.randn(3, device="cuda", generator=far), far.get_offset()
    torch.cuda.manual_seed(7)
    yield fastnoise.randn(3, device="cuda"), position_of_torch()


class Sums(torch.nn.Module):
    def forward(self, x):
        summed = fastnoise.add_normal_sum_(x.bfloat16(), SEEDS, ALPHAS, rounding_seed=3)
        return summed, fastnoise.add_normal_(x.half(), alpha=x[0, 0], rounding_seed=3, **KEY)


def sampler(ranks):
    return RandomSampler(range(23), seed=3, num_replicas=ranks, rank=1)


def sampler_on_other_ranks():
    before, after = sampler(2), sampler(3)
    indices = iter(before)
    next(indices), next(indices)
    after.load_state_dict(before.state_dict())
    next(iter(after))
    return after


def trace_into(folder, batches):
    fastnoise.install(trace=folder)
    try:
        torch.manual_seed(0)
        fastnoise.add_normal_sum_(torch.rand(3), SEEDS, ALPHAS)
        for ids in batches:
            with fastnoise.per_sample(ids, seed=1, step=2):
                torch.bernoulli(functional.dropout(torch.full((len(ids), 4), 0.25)))
    finally:
        fastnoise.uninstall()


def trace():
    with tempfile.TemporaryDirectory() as folder:
        trace_into(folder, [IDS])
        return Path(folder, "main.jsonl").read_text().replace(str(Path(__file__).parent), "")


def compare_with_new_traces(text):
    for batches in ([IDS], [IDS[:1], IDS[1:]], [IDS[:2]]):
        with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
            Path(old, "main.jsonl").write_text(text)
            trace_into(new, batches)
            yield command_line("diff", old, new)[0]


saved("sums", lambda: export(Sums()), run_twice, ["pt2"])
saved("trace of samples", trace, compare_with_new_traces, ["json"])
state("sampler on other ranks", sampler_on_other_ranks, lambda: sampler(4), lambda s: [list(s)])
