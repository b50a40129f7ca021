"""Draws inside a compiled cond, loop, map or nested region."""

import pytest
import torch
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

import fastnoise
from tests.engine.test_compile import _forget_compilations, same  # noqa: F401


def twice_in_subgraphs(f):
    """Each is `f(f(x))`, for an `x` whose sum is positive. `map` does that for each row."""
    region = torch.compiler.nested_compile_region(f)
    return {
        "region": lambda x: region(region(x)),
        "cond": lambda x: torch.cond(x.sum() > 0, lambda x: f(f(x)), torch.neg, (x,)),
        "loop": lambda x: torch.while_loop(
            lambda i, _: i < 2, lambda i, x: (i + 1, f(x)), (torch.tensor(0), x)
        )[1],
        "scan": lambda x: scan(lambda x, _: (f(x), x.sum()), x, x.new_ones(2))[0],
        "map": lambda x: map_rows(lambda row: f(f(row)), x),
    }


def with_seeds(x):
    added = fastnoise.add_normal_(x.detach().repeat_interleave(2, -1)[..., ::2], 0.5, seed=2)
    return fastnoise.dropout(x * fastnoise.randn_like(x, seed=1), seed=3) + added


SEEDED = twice_in_subgraphs(with_seeds)


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, "aot_eager") for name in SEEDED), ("cond", "inductor")]
)
def test_a_draw_with_a_seed_is_that_of_eager_code(device, name, compiler):
    x = torch.ones(2, 3, 8, device=device, requires_grad=name != "scan")
    got = torch.compile(SEEDED[name], backend=compiler, fullgraph=True)(x)
    parts = [with_seeds(with_seeds(part)) for part in (x if name == "map" else [x])]
    want = torch.stack(parts).view_as(x)
    same(got, want)
    if x.requires_grad:
        same(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))


@pytest.mark.parametrize("name", SEEDED)
def test_a_draw_from_a_generator_raises_and_names_the_way_out(name):
    g, x = fastnoise.Generator(1), torch.ones(2, 3, requires_grad=name == "region")
    function = twice_in_subgraphs(lambda x: x + fastnoise.randn_like(x, generator=g))[name]
    with pytest.raises(RuntimeError, match="draw before the call"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    assert g.offset == 0


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_region_may_draw_from_a_generator_only_while_gradients_are_off(compiler, outside):
    """With them on, torch would give `x` no gradient from the region, and say nothing."""
    g, x = fastnoise.Generator(1), torch.ones(3, requires_grad=True)
    region = torch.compiler.nested_compile_region(lambda x: x * fastnoise.randn(3, generator=g))

    def step(x, inside):
        with torch.set_grad_enabled(inside):
            noise = region(x * 1) + region(x * 2)
        return x * noise

    compiled, noise = torch.compile(step, backend=compiler), fastnoise.randn(2, 3, seed=1)
    with torch.set_grad_enabled(outside):
        with pytest.raises(RuntimeError, match="draw before the call"):
            compiled(x, True)
        same(y := compiled(x, False), noise[0] + 2 * noise[1])
    if outside:
        same(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_function_of_the_programs_is_no_subgraph_whatever_its_name():
    @torch.compiler.allow_in_graph
    def scan(x):
        return fastnoise.randn_like(x)

    compiled, results = torch.compile(lambda x: scan(x), backend="aot_eager", fullgraph=True), []
    for each in (scan, compiled):
        torch.manual_seed(0)
        results.append(each(torch.ones(3)))
    same(*results)
