// The parameters of the CUDA kernels, shared with the host code that fills them in.
#pragma once

#include "../job.h"

namespace fastnoise {

constexpr int kMaxSpans = 120;  // As many as fit in 4 KB of parameters.
constexpr u64 kLine = 128;      // Tiles start on a cache line, in bytes.

// Each span is cut into tiles, and the grid shares all the tiles out evenly.
struct DenseParams {
  Draw draw;
  u32 span_count;
  u32 tiles_until[kMaxSpans];  // The tiles in this span and all before it.
  Span spans[kMaxSpans];
};

// Division of a number below 2^31 by a constant: (mulhi(n, multiplier) + n) >> shift.
struct Divisor {
  u32 value, multiplier, shift;
};

// An item is one Philox block from every `run_step` elements of one run. The run's divisor counts
// the items that share it; the others count runs.
struct StridedParams {
  Draw draw;
  View view;
  Dim run;
  Divisor divisors[kMaxDims];
  u32 items, run_step;
};

// For the kernels of sampler.cu. Each row of `n` contiguous weights is cut into `parts`, and a team
// of threads takes each part. fastnoise/_backends/cuda/sampler.py packs these words.
struct SamplerParams {
  Key key;
  u64 keys, rows_per_key;  // Unless it is 0, `keys` is a table that replaces `key`.
  u64 weights, rows, n;
  u64 out, count;  // `count` int64 samples for each row.
  u64 scratch;
  u64 parts, team;  // A team is a power of two: part of a warp, or else a whole block.
  u64 phase;        // With several parts, a kernel is launched once for each of its phases.
};

// The runs in an item of the transposing kernel, by the element's size in bytes. They are
// neighbours in memory, so that one store takes an element of each.
FASTNOISE_INLINE constexpr u32 columns(u64 bytes) { return bytes == 8 ? 2 : 4; }

static_assert(sizeof(DenseParams) <= 4096, "too many parameters for CUDA");

}  // namespace fastnoise
