// The parameters of the two CUDA kernels, shared with the host code that fills them in.
#pragma once

#include "../job.h"

namespace fastnoise {

constexpr int kMaxSpans = 120;  // As many as fit in 4 KB of parameters.
constexpr u64 kLine = 128;      // Tiles start on a cache line, in bytes.

// The blocks that a thread computes at once, by the element's size in bytes. A warp's make a tile.
template <int bytes>
constexpr int kTileBlocks = bytes == 8 ? 1 : 4;

// Each span is cut into chunks of `chunk_tiles` tiles. A warp takes one chunk at a time.
struct DenseParams {
  Draw draw;
  u32 span_count, chunk_tiles;
  u32 chunks_until[kMaxSpans];  // The chunks in this span and all before it.
  Span spans[kMaxSpans];
};

// Division of a number below 2^31 by a constant: (mulhi(n, multiplier) + n) >> shift.
struct Divisor {
  u32 value, multiplier, shift;
};

// A thread takes one Philox block from every `run_step` elements of one run. The run's divisor
// counts the threads that share it; the others count elements.
struct StridedParams {
  Draw draw;
  View view;
  Dim run;
  Divisor divisors[kMaxDims];
  u32 items, run_step;
};

static_assert(sizeof(DenseParams) <= 4096, "too many parameters for CUDA");

}  // namespace fastnoise
