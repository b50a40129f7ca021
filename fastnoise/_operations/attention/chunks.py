"""Attention on any device, a chunk of queries at a time. Backward computes each chunk again.

Tensors have four dimensions, and arithmetic is in the working type.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._backends.job import working_type
from ..._engine.plan import Plan, Window
from ..._keys.source import Key, on_device
from ..dropout import DROPOUT
from .plain import Inputs, Options, blind_rows, numbering_of, without_autocast

# The scores in a chunk. On the CPU they stay in the cache, and on a GPU they hide the launches.
CPU_SCORES, GPU_SCORES = 2**19, 2**25
_LEAST_ROWS = 64  # Fewer would slow the matrix products.
_CAUSAL_ROWS = 256  # More would compute many scores only to mask them.


class _Chunk:
    """Some queries of some heads, and the keys that they see.

    Its matrices have a dimension for each head of keys, in which a group's rows lie end to end.
    """

    def __init__(
        self, inputs: Inputs, options: Options, place: tuple[slice, slice, slice], keys: Tensor
    ) -> None:
        self.inputs, self.options, self.place = inputs, options, place
        self.seen = min(place[2].stop, keys.shape[1]) if options.causal else keys.shape[1]
        self.keys = keys[:, : self.seen]
        self.shape = inputs.query[place].shape[:3]
        self.queries = self.matrices(inputs.query) * options.scale_for(inputs.query)

    def matrices(self, whole: Tensor) -> Tensor:
        """Its part of a tensor that has a row for each query."""
        return whole[self.place].to(self.keys.dtype).reshape(len(self.keys), -1, whole.shape[3])

    def by_head(self, matrices: Tensor) -> Tensor:
        return matrices.view(*self.shape, -1)

    def part_of_mask(self, mask: Tensor) -> Tensor:
        parts = zip((*self.place, slice(self.seen)), mask.shape, strict=True)
        return mask[tuple(slice(None) if size == 1 else part for part, size in parts)]

    def scores(self) -> Tensor:
        matrices = self.queries @ self.keys.mT
        scores, mask = self.by_head(matrices), self.inputs.mask
        if mask is not None and mask.dtype == torch.bool:  # Adding is quicker than filling.
            scores.add_(torch.where(self.part_of_mask(mask), 0.0, -math.inf))
        elif mask is not None:
            scores.add_(self.part_of_mask(mask))
        if self.options.causal:
            diagonal = scores[..., self.place[2].start :]
            diagonal.add_(scores.new_full(diagonal.shape[2:], -math.inf).triu_(1))
        return matrices

    def weights(self, scores: Tensor) -> Tensor:
        weights = scores.softmax(-1)
        # A blind row's softmax is all NaN. Only the CPU can look for one without a wait.
        if not weights.is_cpu or weights[..., 0].isnan().any():
            weights.masked_fill_(blind_rows(scores), 0)
        return weights

    def sums(self, scores: Tensor) -> Tensor:
        """Each row's two numbers, as _backends/triton/attention_kernels.py defines them."""
        blind, mask = blind_rows(scores), self.inputs.mask
        top = scores.amax(-1, keepdim=True).masked_fill_(blind, 0)
        log = (scores - top).logsumexp(-1, keepdim=True).masked_fill_(blind, math.inf) / math.log(2)
        if mask is None or mask.dtype == torch.bool:  # The kernels then leave scores unscaled.
            top /= self.options.scale_for(self.inputs.query)
        return self.by_head(torch.cat([log, top], -1))

    def drop(self, weights: Tensor, out: Tensor, key: Key) -> Tensor:
        """Each weight has the position that it has among all the scores."""
        whole, corner = numbering_of(self.inputs, key), [part.start for part in self.place]
        start, row = (sum(map(operator.mul, corner, strides)) for strides in whole)
        window = Window(self.by_head(out), start, (self.by_head(weights),), whole, row)
        Plan(DROPOUT, (self.options.p,), [window], by_row=any(whole.keys)).run(key)
        return out


def _groups(
    inputs: Inputs, options: Options
) -> Iterator[tuple[tuple[slice, slice], Iterator[_Chunk]]]:
    """The place of some heads of keys, and the chunks that read those."""
    (batch, heads, length, _), (_, key_heads, key_length, _) = inputs.query.shape, inputs.key.shape
    group, room = heads // key_heads, CPU_SCORES if inputs.query.is_cpu else GPU_SCORES
    rows = max(room // (group * key_length), _LEAST_ROWS)
    rows = min(rows, length, _CAUSAL_ROWS if options.causal else length)
    together = max(room // (group * rows * key_length), 1)
    batches = max(together // key_heads, 1)
    for b, h in itertools.product(range(0, batch, batches), range(0, key_heads, together)):
        place = slice(b, b + batches), slice(h, h + together)
        keys, of_queries = _matrices(inputs.key[place]), slice(h * group, (h + together) * group)
        places = [(place[0], of_queries, slice(r, r + rows)) for r in range(0, length, rows)]
        yield place, (_Chunk(inputs, options, each, keys) for each in places)


def _matrices(heads: Tensor) -> Tensor:
    return heads.to(working_type(heads.dtype)).flatten(0, 1)


def forward(inputs: Inputs, options: Options, key: Key, out: Tensor, sums: Tensor) -> None:
    """Unless `sums` is empty, it gets what the flash kernels would need for backward."""
    key = on_device(key, out.device)
    with without_autocast(out):
        for place, chunks in _groups(inputs, options):
            values = _matrices(inputs.value[place])
            for chunk in chunks:
                scores = chunk.scores()
                if sums.numel():
                    sums[chunk.place] = chunk.sums(scores)
                weights = chunk.weights(scores)
                kept = chunk.drop(weights, weights, key)
                out[chunk.place] = chunk.by_head(kept @ values[:, : chunk.seen])


def backward(
    inputs: Inputs, options: Options, key: Key, grad: Tensor, results: Sequence[Tensor]
) -> None:
    """Fills `results` with the gradients of the inputs. The mask's is empty if it is not wanted."""
    key, scale = on_device(key, grad.device), options.scale_for(inputs.query)
    of_query, of_key, of_value, of_mask = results
    mask_total = torch.zeros_like(of_mask, dtype=working_type(grad.dtype))
    with without_autocast(grad):
        for place, chunks in _groups(inputs, options):
            values = _matrices(inputs.value[place])
            key_total = values.new_zeros(*values.shape[:2], of_key.shape[3])
            value_total = values.new_zeros(values.shape)
            for chunk in chunks:
                scores, grads, seen = chunk.scores(), chunk.matrices(grad), chunk.seen
                weights = chunk.weights(scores)
                kept = chunk.drop(weights, scores, key)
                value_total[:, :seen].baddbmm_(kept.mT, grads)
                of_scores = kept.mul_(grads @ values[:, :seen].mT)
                of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
                key_total[:, :seen].baddbmm_(of_scores.mT, chunk.queries)
                of_query[chunk.place] = chunk.by_head((of_scores @ chunk.keys).mul_(scale))
                if of_mask.numel():
                    part = chunk.part_of_mask(mask_total)
                    part += chunk.by_head(of_scores).sum_to_size(part.shape)
            for result, total in ((of_key[place], key_total), (of_value[place], value_total)):
                result.copy_(total.view(result.shape))
    of_mask.copy_(mask_total)
