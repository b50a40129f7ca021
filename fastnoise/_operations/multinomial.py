"""Categories, drawn in proportion to their weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _C, _backends, _checks
from .._engine import notes, tensors, traced
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Request
from .._engine.operators import fills, library
from .._engine.operators.encoding import encode
from .._engine.operators.shards import on_dtensors
from .._engine.route import route
from .._errors import Refusal, RefusedTypeError, RefusedValueError
from .._keys.source import Generators, Key, Keys, on_behalf_of, on_device, rows_of, source
from .._keys.threads import block_checks, per_thread
from .._torch.tensors import in_memory, is_dtensor, is_tracked
from .._torch.tracing import transformed
from .._trace import record
from .._trace.record import tracers
from . import categories
from .arguments import Seed
from .categories import WIDEST
from .integers import INTEGERS

# The weights' scores are int64 if they are float64, and otherwise float64.
RACE = Operation(
    "race",
    (torch.float64, torch.int64),
    lambda: (),
    lambda _: (),
    (Operand("weights"),),
    detaches_operands=True,
    title="",
)
# The input holds each row's sum of shares, as int64, and the values are the points below it.
CHOICE = Operation(
    "choice",
    (torch.int64,),
    lambda: (),
    lambda _: (),
    (Operand("sums"),),
    detaches_operands=True,
    title="",
)


class _Call(NamedTuple):
    samples: int
    replacement: bool
    keys: Keys
    kept: list[Key] | None  # It gets the key, while a trace is on.
    zeros: bool = False  # Whether it goes on to the zero weights when the others run out.

    def draw(self, out: Tensor, operation: Operation, input: Tensor) -> None:
        fill(out, operation, (input,), self.keys, new=True, kept=self.kept)

    def noted(self, weights: Tensor, result: Tensor) -> Tensor:
        if self.kept:
            device = None if weights.is_cpu else weights.device
            call = "multinomial", weights.shape, self.numbers(), self.kept[0], device, result
            record.draw(*call, is_shared=is_dtensor(weights))
        return result

    def numbers(self) -> tuple[int, int]:
        return self.samples, int(self.replacement)


def multinomial(
    input: Tensor,
    num_samples: SupportsIndex,
    replacement: bool = False,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """`num_samples` indices into each row of `input`, a vector or a matrix of weights, as int64.

    `generator`, `seed` and `offset` are as in `normal_`. Each weight takes a position, except that
    with several samples and `replacement` each sample does. So a request's next token needs
    `offset=step * input.shape[-1]`: with `offset=step`, the steps would share their noise.

    Weights that cannot be sampled raise ValueError on the CPU. On a GPU they fail a device-side
    assertion, as in torch.

    >>> fastnoise.multinomial(torch.tensor([[0.0, 5.0, 0.0], [2.0, 0.0, 0.0]]), 1)
    tensor([[1],
            [0]])
    """
    return draw(input, num_samples, replacement, (generator, seed, offset))


def draw(input: Tensor, samples: Any, replacement: bool, keys: Keys) -> Tensor:
    kept: list[Key] | None = [] if tracers else None
    is_usual = not is_dynamo_compiling() and rows_of(keys) is None and per_thread.batch is None
    # In a small draw, Python is most of the cost.
    if is_usual and (rows := _C.small_rows(input, samples, replacement)):
        if _races(samples, replacement):
            call = _Call(samples, replacement, keys, kept)
            return call.noted(input, _sample(input, samples, replacement, call.draw))
        points = WIDEST.new_empty(samples) if input.ndim == 1 else _empty(input, samples)
        fill(points, CHOICE, (WIDEST,), keys, new=True, kept=kept)
        _C.choose(*rows, points.data_ptr(), samples, 1)
        return _Call(samples, replacement, keys, kept).noted(input, points) if kept else points
    samples = _checks.integer("num_samples", samples, 1, 2**63 - 1)
    return _general(input, _Call(samples, replacement, keys, kept))


def on_gpu_quickly(weights: Tensor, samples: int, replacement: bool) -> Tensor | None:
    """For torch's operator with no generator, since a small draw is mostly Python.

    None unless the call is a usual one, and the shortcut can take its key.
    """
    shape = weights.shape
    if tracers or block_checks or not (0 < len(shape) < 3 and 0 not in shape and samples > 0):
        return None
    if not (weights.dtype in _checks.REAL and _C.is_eager_memory(weights)):
        return None
    if (fused := _fused(weights, samples, replacement)) is None:
        return None
    if (key := _C.default_key(weights.get_device(), True)) is None:
        return None
    out, launch = fused
    launch(key)
    return out


def ranking(weights: Tensor, samples: int, keys: Keys) -> Tensor:
    """torch's draw without replacement, which goes on to the zero weights if it has to."""
    return _general(weights, _Call(samples, False, keys, [] if tracers else None, zeros=True))


def _general(input: Tensor, call: _Call) -> Tensor:
    _check_arguments(input, call.samples, call.replacement, call.keys)
    weights, keys = input.detach() if is_tracked(input) else input, source(call.keys)
    if keys.batch is not None:
        if weights.dim() == 1:
            raise RuntimeError(
                "inside fastnoise.per_sample, multinomial needs a row of weights for each sample;"
                " pass a matrix, or a generator"
            )
        width = weights.shape[1] if _races(call.samples, call.replacement) else call.samples
        call = call._replace(keys=keys.with_batch_first().fitted((weights.shape[0], width)))
    if weights.is_meta or not weights.numel():
        return _empty(weights, call.samples)
    # Only install's kernels ask for `zeros`, and on plain tensors they run beneath any tracing.
    is_beneath = call.zeros and not is_dtensor(weights)
    return route([weights], _eager, _sharded, _eager if is_beneath else _traced, weights, call)


def _eager(weights: Tensor, call: _Call) -> Tensor:
    if fused := _fused(weights, call.samples, call.replacement):
        (out, launch), keys, device = fused, source(call.keys), weights.device
        count = _positions(weights, call.samples, call.replacement, keys.by_row)
        launch(on_device(key := keys.take(count, [device]), device))
        if call.kept is not None:
            call.kept.append(key)
        return call.noted(weights, out)
    checked = _checked(weights, call.samples, call.replacement, call.zeros)
    if checked.device != weights.device:
        call = call._replace(keys=on_behalf_of(weights.device, call.keys))
    result = _sample(checked, call.samples, call.replacement, call.draw)
    return call.noted(weights, result).to(weights.device)


def _fused(
    weights: Tensor, samples: int, replacement: bool
) -> tuple[Tensor, Callable[[Key], None]] | None:
    """If a GPU has kernels for all of it: the result, and a function that fills it from a key."""
    if not (weights.is_cuda and (replacement or samples == 1)):
        return None
    if (sampler := _backends.sampler_for(weights.device, weights.dtype)) is None:
        return None
    tensors.check_memory(weights)
    out = _empty(weights, samples)
    if weights.is_neg() or not weights.is_contiguous():
        weights = weights.resolve_neg().contiguous()
    return out, sampler.prepare(weights, out)


def _positions(weights: Tensor, samples: int, replacement: bool, by_row: bool) -> int:
    """How many the draw takes from each key."""
    each = weights.shape[-1] if _races(samples, replacement) else samples
    return each if by_row else each * math.prod(weights.shape[:-1])


def _check_arguments(input: Any, samples: int, replacement: Any, keys: Keys) -> None:
    if not isinstance(input, Tensor):
        raise RefusedTypeError(f"input must be a tensor of weights; got {type(input).__name__}")
    _check_tensor(input)
    if not isinstance(replacement, bool):
        raise RefusedTypeError(f"replacement must be True or False; got {replacement!r}")
    shape = input.shape
    if len(shape) > 2:
        raise RefusedValueError(f"input must be a row or a matrix; got the shape {tuple(shape)}")
    if not replacement and samples > shape[-1]:
        raise RefusedValueError(
            f"num_samples={samples} is more than the {shape[-1]} categories; ask for fewer, or pass"
            " replacement=True"
        )
    if rows_of(keys) is not None:
        if len(shape) == 1:
            raise RefusedValueError(
                "input is one row, so it takes one generator or seed, not a list"
            )
        source(keys).fitted(input.shape)


def _check_tensor(input: Tensor) -> None:
    if input.dtype not in _checks.REAL or not tensors.is_dense(input):
        raise RefusedTypeError(
            "input must be a dense float16, bfloat16, float32 or float64 tensor; got"
            f" {input.dtype}, {'nested' if input.is_nested else input.layout}"
        )
    if not input.ndim or input.shape[-1] == 0:
        raise RefusedValueError(
            f"a row needs at least one weight; got the shape {tuple(input.shape)}"
        )


def _empty(weights: Tensor, samples: int) -> Tensor:
    if weights.ndim == 1:  # torch parses these forms most quickly.
        return weights.new_empty(samples, dtype=torch.int64)
    if weights.ndim == 2:
        return weights.new_empty(weights.shape[0], samples, dtype=torch.int64)
    return weights.new_empty(size=(*weights.shape[:-1], samples), dtype=torch.int64)


def _races(samples: int, replacement: bool) -> bool:
    return not replacement or samples == 1


def _checked(weights: Tensor, samples: int, replacement: bool, zeros: bool = False) -> Tensor:
    """The weights as `categories` takes them. Some devices have no float64, so they use the CPU."""
    _check_tensor(weights)
    if not weights.numel():
        return weights
    tensors.check_memory(weights)
    weights = weights if weights.is_cuda else weights.cpu()
    if weights.element_size() == 2:
        weights = weights.to(torch.float32, memory_format=torch.contiguous_format)
    weights = weights.resolve_neg().contiguous()
    categories.check(weights, 1 if replacement or zeros else samples)
    return weights.abs() if zeros else weights  # If zeros may be chosen, -0.0 must tie with 0.0.


def _sample(
    weights: Tensor,
    samples: int,
    replacement: bool,
    draw: Callable[[Tensor, Operation, Tensor], object],
) -> Tensor:
    """`draw(out, operation, input)` is called once, even for a shard that has no rows."""
    if _races(samples, replacement):
        dtype = torch.int64 if weights.dtype == torch.float64 else torch.float64
        scores = torch.empty_like(weights, dtype=dtype)
        draw(scores, RACE, weights)
        return categories.winners(scores, samples) if scores.numel() else _empty(weights, samples)
    points = _empty(weights, samples)
    if not points.numel():
        draw(points, CHOICE, _empty(weights, 1))
        return points
    return categories.choose(weights, points, lambda sums: draw(points, CHOICE, sums))


def _by_rows(weights: Any) -> list[Any]:
    """A DTensor's placements, as far as they keep each row whole."""
    from torch.distributed.tensor import Replicate

    splits_rows = [weights.dim() > 1 and getattr(p, "dim", 1) == 0 for p in weights.placements]
    return [
        p if keep else Replicate() for p, keep in zip(weights.placements, splits_rows, strict=True)
    ]


def _sharded(weights: Any, call: _Call) -> Tensor:
    """Each rank samples whole rows. The rows stay where they are, and the rest is gathered."""
    from torch.distributed.tensor import DTensor, Partial

    samples, replacement, keys, kept, zeros = call
    mesh, rows, n = weights.device_mesh, weights.shape[:-1], weights.shape[-1]
    placements = _by_rows(weights)
    local = weights.redistribute(mesh, placements).to_local()
    if not (in_memory(local) and local.device.type == mesh.device_type in ("cpu", "cuda")):
        raise RefusedTypeError(
            f"input's shard is a {type(local).__name__} on {local.device}, but must be a plain"
            " tensor on its mesh's CPU or CUDA device; pass input.full_tensor()"
        )
    local, error = local if local.numel() else local.new_empty((0, n)), None
    try:
        local = _checked(local, samples, replacement, zeros)
    except Refusal as refusal:
        error = refusal
    if not local.is_cuda:  # Every rank refuses, so that none is left waiting or moves a generator.
        refused = torch.tensor(int(error is not None), device=mesh.device_type)
        if DTensor.from_local(refused, mesh, [Partial()] * mesh.ndim).full_tensor().sum():
            error = error or RefusedValueError(
                "input has a row on another rank that cannot be sampled"
            )
    if error:
        raise error

    def as_dtensor(part: Tensor) -> Tensor:
        shape = torch.Size((*rows, part.shape[-1]))
        stride = part.stride()[-len(shape) :]
        return DTensor.from_local(part, mesh, placements, shape=shape, stride=stride)

    def draw(out: Tensor, operation: Operation, input: Tensor) -> None:
        given = input if input is WIDEST else as_dtensor(input)
        fill(as_dtensor(out), operation, (given,), keys, kept=kept)

    return call.noted(weights, as_dtensor(_sample(local, samples, replacement, draw)))


# In a graph the draw is one operator, so that no compiler can rearrange its arithmetic.


def _traced(weights: Tensor, call: _Call) -> Tensor:
    samples, replacement = call.samples, call.replacement
    keys, weights = source(call.keys), weights.detach()
    if not is_dynamo_compiling():
        traced.check_now([], keys)
    count = _positions(weights, samples, replacement, keys.by_row)
    # The operator checks too, but only after a generator has moved. A GPU cannot do better.
    is_checked = keys.seed is None and not (weights.is_cuda or is_dtensor(weights))
    checked = _check_operator(weights, samples, replacement) if is_checked else None
    table = traced.take_key(keys, count, [weights], after=checked)
    result = cast(Tensor, _operator(weights, table, samples, replacement, call.zeros))
    if tracers:
        outcomes = result if traced.is_ordinary(weights) and not transformed() else None
        # INTEGERS serves only to pass the two numbers through the graph as integers.
        numbers = Request(INTEGERS, call.numbers())
        notes.traced(
            "multinomial", weights.shape, is_dtensor(weights), numbers, keys, table, outcomes
        )
    return result


def _run(
    weights: Tensor, key: Tensor, samples: int, replacement: bool, zeros: bool = False
) -> Tensor:
    _check_tensor(weights)  # The operator can be handed anything.
    is_table = key.dtype == torch.int64 and key.shape == (*weights.shape[: key.dim() - 1], 3)
    is_usual = is_table and key.dim() <= weights.dim() and key.device == weights.device
    if is_usual and weights.numel() and (fused := _fused(weights, samples, replacement)):
        out, launch = fused
        launch(key.contiguous())
        return out
    return _sample(
        _checked(weights, samples, replacement, zeros),
        samples,
        replacement,
        lambda out, operation, x: fills.fill_([out], key, 0, *encode(Request(operation, (), (x,)))),
    ).to(weights.device)


def _check(weights: Tensor, samples: int, replacement: bool) -> Tensor:
    if not weights.is_cuda:
        _checked(weights, samples, replacement)
    return torch.empty(0, device="cpu")


def _batch(info: Any, dims: Any, weights: Tensor, key: Tensor, *others: Any) -> tuple[Tensor, int]:
    weights = library.batch_first(info, weights, dims[0])
    return _operator(weights, library.batch_first(info, key, dims[1]), *others), 0


def _batch_check(info: Any, dims: tuple[Any, ...], weights: Tensor, *rest: Any) -> Any:
    return _check_operator(weights.movedim(dims[0], 0), *rest), None


_operator = library.define(
    "multinomial(Tensor weights, Tensor key, SymInt samples, bool replacement, bool zeros=False)"
    " -> Tensor",
    _run,
    lambda weights, key, samples, *_: _empty(weights, samples),
)
_check_operator = library.define(
    "check_weights(Tensor weights, SymInt samples, bool replacement) -> Tensor",
    _check,
    lambda *_: torch.empty(0, device="cpu"),
    twin=False,
)
library.register_vmap(_operator, _batch)
library.register_vmap(_check_operator, _batch_check)


@on_dtensors(_operator)
def _traced_shards(weights: Any, *rest: Any) -> Any:
    """Every rank samples all the rows, and keeps its own."""
    from torch.distributed.tensor import Replicate

    mesh, everywhere = weights.device_mesh, [Replicate()] * weights.device_mesh.ndim
    whole = type(weights).from_local(_operator(weights.full_tensor(), *rest), mesh, everywhere)
    return whole.redistribute(mesh, _by_rows(weights))
