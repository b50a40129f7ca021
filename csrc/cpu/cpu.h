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

// The polynomials of docs/stream.md, which turn t into a normal or an exponential value. Each row
// covers an eighth of an octave of abs(t). The same numbers are laid out in several ways.
struct Tables {
  alignas(64) float f32[321][4];
  alignas(64) double f64[513][9];
  // For AVX-512, which keeps them in registers: the last 64 rows of f32, transposed. A row's
  // index is the low six bits of (abs(t)'s bits >> 20).
  alignas(64) float top[4][64];
  // f32's rows for both signs of t, indexed by (t's bits >> 20) - kFirstRow32, and evaluated at t
  // instead of abs(t). For negative t the even coefficients are negated. Rounding is symmetric, so
  // that negates the result exactly.
  alignas(64) float by_sign[2048 + 321][4];

  alignas(64) double exponential64[2 * 513][9];
  // As by_sign, but for negative t the odd coefficients are negated, which gives exactly the result
  // at abs(t).
  alignas(64) float exponential_by_sign[2048 + 321][4];
  // For AVX-512, transposed: the 32 rows for t > 0 and the 8 rows for t < 0 from which all the
  // others can be computed. A row's index is the low bits of (t's bits >> 20).
  alignas(64) float exponential_below[4][32], exponential_above[4][16];
};

extern Tables tables;
// The files table32.bin, table64.bin, exponential32.bin and exponential64.bin, end to end.
constexpr size_t kTableBytes = 3 * (sizeof tables.f32 + sizeof tables.f64);
void set_tables(const char* files);

// A view, cut up so that threads can share it. A run is a line of elements at consecutive
// positions, and a piece is at most `length` elements of one run.
struct Pieces {
  View view;  // Its dimension `run` counts a run's pieces. Dimension 0 varies fastest.
  Dim run;    // That dimension as it was before the cut.
  u64 length, count;  // `count` is the number of pieces.
  // 0, unless runs are short. The next run then probably continues this one's positions, so values
  // are made in advance, but not past this many positions from the view's start.
  u64 read_ahead;
  // The dimension that is contiguous in memory, if that is not the run. Otherwise its size is 0.
  // With one, a piece is a tile of up to kTileWidth runs side by side, so that whole cache lines
  // are written, and the view's dimension 0 counts tiles.
  Dim across;
};

constexpr u64 kTileWidth = 32, kTileLength = 128;

// The kernels of one operation and dtype.
struct Kernels {
  void (*span)(const Draw&, const Span&);
  void (*pieces)(const Draw&, const Pieces&, u64 begin, u64 end);
  bool sums = false;  // If so, an element is as much work as all of its terms.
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
