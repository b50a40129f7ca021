// The CPU back end. It knows nothing of Python, so that it can be cross-compiled and run alone.
#pragma once

#include <stddef.h>

#include "../job.h"

#if defined(__x86_64__) || defined(_M_X64)
#define FASTNOISE_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define FASTNOISE_ARM 1
#endif

namespace fastnoise {

struct Tables {
  alignas(64) float f32[321][4];
  alignas(64) double f64[513][9];
  // The top eight octaves of f32 by coefficient, at the low six bits of abs(t)'s bits >> 20.
  alignas(64) float top[4][64];
  // The rows of f32 as cubics in t itself, at t's bits >> 20, less those of the first row. Rounding
  // is symmetric, so negating the even coefficients for negative t negates the result exactly.
  alignas(64) float by_sign[2048 + 321][4];

  alignas(64) double exponential64[2 * 513][9];
  // As by_sign. Negating the odd coefficients for negative t leaves the result exactly as it is.
  alignas(64) float exponential_by_sign[2048 + 321][4];
  // By coefficient, the 32 rows for t > 0 and the 8 for t < 0 from which the others follow, at the
  // low five bits of t's bits >> 20.
  alignas(64) float exponential_below[4][32], exponential_above[4][16];
};

extern Tables tables;
// The files table32.bin, table64.bin, exponential32.bin and exponential64.bin, end to end.
constexpr size_t kTableBytes = 3 * (sizeof tables.f32 + sizeof tables.f64);
void set_tables(const char* files);

// A view is cut into pieces: at most `length` elements along the run each. The run's place in
// `dims` counts those pieces, and the first dimension varies fastest.
struct Pieces {
  View view;
  Dim run;
  u64 length, count;
  // 0, unless runs are short and the next probably continues this one's positions. Values are then
  // made in advance, but not past this many positions from the view's start.
  u64 read_ahead;
  // Unless its size is 0, the dimension that is contiguous in memory. A piece is then a tile of
  // several runs side by side, which is written a cache line at a time, and dims[0] counts tiles.
  Dim across;
};

constexpr u64 kTileWidth = 32, kTileLength = 128;

// The kernels of one operation and dtype.
struct Kernels {
  void (*span)(const Draw&, const Span&);
  void (*pieces)(const Draw&, const Pieces&, u64 begin, u64 end);
};

// The kernels for one instruction set.
struct Path {
  const char* name;
  Kernels (*kernels)(u32 op, Dtype);  // Null where there is no such kernel.
};

extern const Path portable_path, avx2_path, avx512_path, neon_path;

// The paths that this CPU can run, fastest first, ending in a null pointer.
const Path* const* paths();

void fill(const Path&, u32 op, Dtype, const Draw&, const Span* spans, size_t count, int threads);
void fill(const Path&, u32 op, Dtype, const Draw&, const View&, int threads);

}  // namespace fastnoise
