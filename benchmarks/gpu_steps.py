"""Whole steps on a GPU that need only torch: eager, compiled, in a CUDA graph and in per_sample.

A program is given a size and a function that compiles, and returns its step. None may take more
than 1.05 times as long under fastnoise.install as without it.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import fastnoise
from benchmarks.installed import SIZE
from benchmarks.row import OURS, TORCH, Row, zeros


class Size(NamedTuple):
    batch: int = 16
    length: int = 256
    width: int = 384
    layers: int = 4
    words: int = 32000


TINY = Size(2, 16, 64, 1, 64)  # For the simulated GPU.


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.heads, self.joined = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = self.heads(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        p = self.dropout.p * self.training
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        x = x + self.dropout(self.joined(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.norms[1](x)))


def language_model(size, device="cuda"):
    blocks = (Block(size.width) for _ in range(size.layers))
    ends = nn.Embedding(size.words, size.width), nn.Linear(size.width, size.words)
    return nn.Sequential(ends[0], nn.Dropout(0.1), *blocks, ends[1]).to(device, torch.bfloat16)


def training(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step():
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value.detach()

    return step


def gpt(size, compile):
    """A training step of a small GPT, with dropout of 0.1 in attention and after each layer."""
    model = language_model(size)
    tokens = torch.randint(size.words, (size.batch, size.length), device="cuda")
    compiled = compile(model)
    return training(model, lambda: functional.cross_entropy(compiled(tokens).mT.float(), tokens))


def diffusion(size, compile):
    """A training step that draws times and noise, for a residual network with dropout."""
    layers = [
        nn.Sequential(nn.Linear(size.width, size.width), nn.SiLU(), nn.Dropout(0.1))
        for _ in range(2 * size.layers)
    ]
    model = nn.ModuleList(layers).to("cuda", torch.bfloat16)
    images = torch.rand(size.batch, size.length, size.width, device="cuda").bfloat16()

    def loss():
        kept = torch.randint(1, 1000, (size.batch, 1, 1), device="cuda").bfloat16() / 1000
        noise = torch.randn_like(images)
        x = kept.sqrt() * images + (1 - kept).sqrt() * noise
        for layer in model:
            x = x + layer(x)
        return functional.mse_loss(x, noise)

    return training(model, compile(loss))


def decoding(size, compile):
    """Eight tokens for each sequence, each sampled from a model that sees the last sixteen."""
    model = language_model(size).eval()
    prompt = torch.randint(size.words, (size.batch, 16), device="cuda")

    @compile
    def extend(tokens):
        chosen = torch.multinomial(model(tokens)[:, -1].float().softmax(-1), 1)
        return torch.cat([tokens[:, 1:], chosen], 1)

    @torch.no_grad()
    def step():
        return functools.reduce(lambda tokens, _: extend(tokens), range(8), prompt)

    return step


def eager(program, size):
    return program(size, lambda function: function)


def compiled(program, size):
    return program(size, functools.partial(torch.compile, fullgraph=True))


def graphed(program, size):
    step, graph, side = eager(program, size), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        result = step()

    def replay(step=step):  # The graph reads the tensors that the step keeps alive.
        graph.replay()
        return result

    return replay


def per_sample(program, size):
    step, steps = eager(program, size), itertools.count()
    ids = torch.arange(size.batch, device="cuda")

    def in_a_block():
        with fastnoise.per_sample(ids, seed=0, step=next(steps)):
            return step()

    return in_a_block


PROGRAMS, WAYS = (gpt, diffusion, decoding), (eager, compiled, graphed, per_sample)


def rows(size):
    def contender(way, program, _):
        step = way(program, size)
        return lambda _: step()

    for program in PROGRAMS:
        for way in WAYS:
            ways = {OURS: way, TORCH: eager if way is per_sample else way}
            contenders = {
                k: functools.partial(contender, each, program) for k, each in ways.items()
            }
            case = f"{program.__name__} step, {way.__name__}"
            yield Row(case, SIZE, torch.bfloat16, zeros(0), contenders)
