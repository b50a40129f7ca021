// Chooses an instruction set, and cuts jobs up for threads.
#include "cpu.h"

#include <string.h>

#include <algorithm>

#include "../ops/sums.h"
#include "threads.h"

#if FASTNOISE_X86 && defined(_MSC_VER)
#include <intrin.h>
#elif FASTNOISE_X86
#include <cpuid.h>
#endif

namespace fastnoise {
namespace {

#if FASTNOISE_X86
u32 cpuid(int leaf, int reg) {
  int r[4] = {};
#if defined(_MSC_VER)
  __cpuidex(r, leaf, 0);
#else
  __cpuid_count(leaf, 0, r[0], r[1], r[2], r[3]);
#endif
  return u32(r[reg]);
}

// XCR0: a bit for each set of registers that the operating system saves when it switches threads.
u32 saved_registers() {
#if defined(_MSC_VER)
  return u32(_xgetbv(0));
#else
  u32 low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has(u32 bits, u32 wanted) { return (bits & wanted) == wanted; }

bool has_avx2() {
  constexpr u32 fma = 1 << 12, osxsave = 1 << 27, avx = 1 << 28, f16c = 1 << 29, avx2 = 1 << 5;
  return cpuid(0, 0) >= 7 && has(cpuid(1, 2), fma | osxsave | avx | f16c) &&
         has(cpuid(7, 1), avx2) && has(saved_registers(), 0x06);
}

bool has_avx512() {
  constexpr u32 f = 1 << 16, dq = 1 << 17, bw = 1 << 30, vl = 1u << 31;
  return has_avx2() && has(cpuid(7, 1), f | dq | bw | vl) && has(saved_registers(), 0xE6);
}
#endif

Pieces cut(const View& view) {
  Pieces pieces{view, view.dims[view.run], 0, 1, 0, {}};
  // If the run is not the innermost dimension, its neighbours write to the same cache lines. Short
  // pieces let them do so before those lines are evicted.
  pieces.length = std::min<u64>(pieces.run.size, view.run == 0 ? 4096 : kTileLength);
  Dim* dims = pieces.view.dims;
  dims[view.run] = {(pieces.run.size + pieces.length - 1) / pieces.length, {}};
  if (pieces.run.size < 64) {  // Short runs are visited in the stream's order, to share batches.
    pieces.read_ahead = 1;
    for (int d = 0; d < view.ndim; ++d) {
      pieces.read_ahead += (view.dims[d].size - 1) * view.dims[d].steps.position;
    }
    std::swap(dims[view.run], dims[view.ndim - 1]);  // A run is one piece, so it goes last.
    std::sort(dims, dims + view.ndim - 1, [](const Dim& a, const Dim& b) {
      return a.steps.key != b.steps.key ? a.steps.key < b.steps.key
                                        : a.steps.position < b.steps.position;
    });
    // In a per_sample block they lie far apart in the stream, and values made ahead would be lost.
    if (dims[0].steps.position >= 1024) pieces.read_ahead = 0;
    pieces.view.run = -1;  // No dimension counts a run's pieces.
  } else if (view.run != 0 && dims[0].steps.out == 1 && dims[0].size >= kTileWidth / 4) {
    pieces.across = dims[0];
    dims[0] = {(dims[0].size + kTileWidth - 1) / kTileWidth, {}};
    advance(dims[0].steps, pieces.across.steps, kTileWidth);
  }
  for (int d = 0; d < view.ndim; ++d) pieces.count *= dims[d].size;
  return pieces;
}

}  // namespace

Tables tables;

void set_tables(const char* files) {
  const auto read = [&](auto& table) { memcpy(table, files, sizeof table), files += sizeof table; };
  float exponential[2][321][4];
  read(tables.f32), read(tables.f64), read(exponential), read(tables.exponential64);
  for (int row = 0; row < 321; ++row) {
    for (int k = 0; k < 4; ++k) {
      const float coefficient = tables.by_sign[row][k] = tables.f32[row][k];
      tables.by_sign[2048 + row][k] = k % 2 ? coefficient : -coefficient;
      const float below = tables.exponential_by_sign[row][k] = exponential[0][row][k];
      const float above = exponential[1][row][k];
      tables.exponential_by_sign[2048 + row][k] = k % 2 ? -above : above;
      if (row >= 288 && row < 320) tables.exponential_below[k][(row + 16) % 32] = below;
      if (row >= 312 && row < 320) {
        tables.exponential_above[k][row % 8] = tables.exponential_above[k][row % 8 + 8] = above;
      }
    }
  }
  for (int row = 257; row < 321; ++row) {
    for (int k = 0; k < 4; ++k) tables.top[k][(row + (127 - 9) * 8) % 64] = tables.f32[row][k];
  }
}

const Path* const* paths() {
#if FASTNOISE_X86
  static const Path* const all[] = {&avx512_path, &avx2_path, &portable_path, nullptr};
  static const int unusable = has_avx512() ? 0 : has_avx2() ? 1 : 2;
  return all + unusable;
#elif FASTNOISE_ARM
  static const Path* const all[] = {&neon_path, &portable_path, nullptr};
  return all;
#else
  static const Path* const all[] = {&portable_path, nullptr};
  return all;
#endif
}

void fill(const Path& path, u32 op, Dtype dtype, const Draw& draw, const Span* spans, size_t count,
          int threads) {
  const auto kernel = path.kernels(op, dtype).span;
  const u64 bytes = element_bytes(dtype);
  u64 total = 0;
  for (size_t s = 0; s < count; ++s) total += spans[s].count;
  parallel_for(threads, total, 1, [&](u64 begin, u64 end) {
    u64 first = 0;
    for (const Span* span = spans; first < end; first += span++->count) {
      if (first + span->count <= begin) continue;
      const u64 from = std::max(begin, first) - first, to = std::min(end - first, span->count);
      kernel(draw, {span->address + from * bytes, span->start + from, to - from});
    }
  });
}

void fill(const Path& path, u32 op, Dtype dtype, const Draw& draw, const View& view, int threads) {
  const Kernels kernels = path.kernels(op, dtype);
  const Pieces pieces = cut(view);
  const u64 terms = kernels.sums ? 1 + draw.integers[Sum::kCount] : 1;
  parallel_for(threads, pieces.count,
               terms * pieces.length * std::clamp<u64>(pieces.across.size, 1, kTileWidth),
               [&](u64 begin, u64 end) { kernels.pieces(draw, pieces, begin, end); });
}

}  // namespace fastnoise
