// Makes an instruction set's table of kernels, by operation and dtype. Each walks a job with a
// Writer or a VariateWriter.
#pragma once

#include <utility>

#include "tables.h"
#include "variates.h"
#include "writer.h"

namespace fastnoise {
namespace {

template <class Isa, class Op, Dtype dtype>
void fill_span(const Draw& draw, const Span& span) {
  View view;
  view.address = span.address;
  view.start = span.start;
  view.operands[0] = Op::kInputs ? span.address + draw.to_input : 0;
  view.operands[1] = 0;
  Writer<Isa, Op, dtype>(draw).run(view, {}, {1, 1, 0, {Op::kInputs}}, span.count, 0);
}

// Writes the pieces from `begin` to `end`. `index` counts through the view like an odometer.
template <class Writer>
void fill_pieces(const Draw& draw, const Pieces& pieces, u64 begin, u64 end) {
  const View& view = pieces.view;
  Writer writer(draw);
  u64 index[kMaxDims], rest = begin;
  Steps at{};
  for (int d = 0; d < view.ndim; rest /= view.dims[d++].size) {
    advance(at, view.dims[d].steps, index[d] = rest % view.dims[d].size);
  }
  for (u64 piece = begin; piece < end; ++piece) {
    const u64 done = view.run < 0 ? 0 : index[view.run] * pieces.length;
    Steps first = at;
    advance(first, pieces.run.steps, done);
    const u64 count = least(pieces.run.size - done, pieces.length);
    if (const u64 size = pieces.across.size) {
      writer.tile(pieces, first, least(size - index[0] * kTileWidth, kTileWidth), count);
    } else if (pieces.read_ahead) {
      const Dim& down = view.dims[0];
      const u64 rows = least(down.size - index[0], end - piece);
      const u64 more = writer.short_runs(pieces, at, down.steps, rows) - 1;
      advance(at, down.steps, more);
      index[0] += more;
      piece += more;
    } else {
      writer.run(view, first, pieces.run.steps, count, 0);
    }
    for (int d = 0; d < view.ndim; ++d) {
      advance(at, view.dims[d].steps, 1);
      if (++index[d] < view.dims[d].size) break;
      advance(at, view.dims[d].steps, 0 - index[d]);
      index[d] = 0;
    }
  }
}

template <class Isa, class Op, Dtype dtype>
constexpr Kernels kernels_of() {
  if constexpr (!(Op::kDtypes >> dtype & 1)) return {};
  else if constexpr (Op::kAttempts) return {nullptr, fill_pieces<VariateWriter<Isa, Op, dtype>>};
  else if constexpr (!Op::kDense) return {nullptr, fill_pieces<Writer<Isa, Op, dtype>>, Op::kSums};
  else return {fill_span<Isa, Op, dtype>, fill_pieces<Writer<Isa, Op, dtype>>};
}

template <class Isa, class Op, int... dtypes>
Kernels by_dtype(Dtype dtype, std::integer_sequence<int, dtypes...>) {
  static constexpr Kernels all[] = {kernels_of<Isa, Op, Dtype(dtypes)>()...};
  return all[dtype];
}

template <class Isa, class... Ops>
Kernels by_operation(u32 op, Dtype dtype, List<Ops...>) {
  constexpr std::make_integer_sequence<int, kDtypeCount> dtypes;
  Kernels found{};
  u32 code = 0;
  (void)((op == code++ && (found = by_dtype<Isa, Ops>(dtype, dtypes), true)) || ...);
  return found;
}

template <class Isa>
Kernels kernels(u32 op, Dtype dtype) {
  return by_operation<Isa>(op, dtype, Operations());
}

}  // namespace
}  // namespace fastnoise
