// Compiled once for each instruction set. Box-Muller is plain loops that the compiler vectorises.
// An `Isa` supplies what it does badly:
//   Word, multiply, mix, splat    lanes for philox(), as in cpu/isa.h
//   count, store                  a pair of vectors holds kThreads threads, stored in order
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "../cpu/fused.h"
#include "../philox.h"
#include "replay.h"

namespace fastnoise {
namespace replay {
namespace {

template <class Real>
FASTNOISE_INLINE Real multiply_add(Real a, Real b, Real c) {
#if defined(__AVX2__) || FASTNOISE_ARM
  return fused(a, b, c);
#else
  return a * b + c;  // Where fma would be emulated.
#endif
}

// cuRAND's uniforms in (0, 1], with its roundings: near 1 they decide the radius.
FASTNOISE_INLINE float uniform(u32 x) { return float(x) * 0x1p-32f + 0x1p-33f; }
FASTNOISE_INLINE double uniform(u32 x, u32 y) {
  const u32 low = x ^ y << 21;  // Of 53 bits. Signed conversions vectorise everywhere.
  const double bits = double(i32(y >> 11)) * 0x1p32 + (double(i32(low ^ 1u << 31)) + 0x1p31);
  return bits * 0x1p-53 + 0x1p-54;
}

// 1/k + x/(k + 2) + x^2/(k + 4) + ..., up to the denominator `last`.
template <int k, int last, class Real>
FASTNOISE_INLINE Real atanh_series(Real x) {
  if constexpr (k == last) return Real(1.0 / k);
  else return multiply_add(x, atanh_series<k + 2, last>(x), Real(1.0 / k));
}

constexpr double factorial(int k) { return k < 2 ? 1 : k * factorial(k - 1); }

// 1/k! + x/(k + 2)! + ...: from k = 1, at minus an angle's square, the angle's sinc.
template <int k, int last, class Real>
FASTNOISE_INLINE Real sine_series(Real x) {
  constexpr Real first = Real(1 / factorial(k));
  if constexpr (k + 2 > last) return first;
  else return multiply_add(x, sine_series<k + 2, last>(x), first);
}

// sqrt(-2 log u).
template <class Real>
FASTNOISE_INLINE Real radius(Real u) {
  constexpr bool wide = sizeof(Real) == 8;
  using Bits = std::conditional_t<wide, u64, u32>;
  constexpr int digits = wide ? 52 : 23, bias = wide ? 1023 : 127;
  constexpr Bits root_half = Bits(wide ? 0x3FE6A09E667F3BCD : 0x3F3504F3);
  // u = m / 2^halvings, with m between sqrt(1/2) and sqrt(2).
  Bits bits;
  memcpy(&bits, &u, sizeof u);
  bits += (Bits(bias) << digits) - root_half;
  const i32 halvings = bias - i32(bits >> digits);
  bits = (bits & ((Bits(1) << digits) - 1)) + root_half;
  Real m;
  memcpy(&m, &bits, sizeof m);
  const Real t = (m - 1) / (m + 1);  // log m = 2 atanh t.
  const Real square =
      Real(halvings) * Real(1.3862943611198906) - 4 * t * atanh_series<1, wide ? 19 : 9>(t * t);
  if constexpr (wide) return sqrt(square);
  else return sqrtf(square);
}

FASTNOISE_INLINE float magnitude(float x) { return fabsf(x); }
FASTNOISE_INLINE double magnitude(double x) { return fabs(x); }
FASTNOISE_INLINE float with_sign(float x, float sign) { return copysignf(x, sign); }
FASTNOISE_INLINE double with_sign(double x, double sign) { return copysign(x, sign); }

// Of an angle in turns, from 0 to 1. Either is the sine of an angle within a quarter turn of 0.
template <bool cosine, class Real>
FASTNOISE_INLINE Real wave(Real turns) {
  const Real back = Real(0.5) - turns, size = magnitude(back), rest = Real(0.5) - size;
  const Real folded = cosine ? size - Real(0.25) : with_sign(size < rest ? size : rest, back);
  const Real x = folded * Real(6.283185307179586);
  return x * sine_series<1, sizeof(Real) == 8 ? 19 : 11>(-x * x);
}

template <class Isa, class Real>
void tiles(const Launch& launch, u64 begin, u64 end) {
  constexpr int kLanes = 16 / sizeof(Real);
  static_assert(32 % (2 * Isa::kThreads) == 0, "`width` must be whole groups");
  const RoundKeys keys = round_keys(launch.seed);
  const Real scale = Real(launch.scale), shift = Real(launch.shift);
  const u64 grid = launch.grid, count = launch.count;
  alignas(64) u32 w[4][kTile];
  alignas(64) Real r[kTile], turns[kTile];
  for (u64 tile = begin; tile < end; ++tile) {
    const u64 round = tile * kTile / grid, thread = tile * kTile % grid;
    const u64 block = launch.block + round;
    u64 first = round * grid * kLanes + thread;
    if (first >= count) break;
    const int width = count - first < kTile ? int(count - first + 31) & ~31 : kTile;
    for (int i = 0; i < width; i += 2 * Isa::kThreads) {
      typename Isa::Word x[4][4];
      FASTNOISE_UNROLL
      for (int v = 0; v < 4; ++v) {
        x[v][0] = Isa::splat(u32(block));
        x[v][1] = Isa::splat(u32(block >> 32));
        x[v][2] = Isa::count(u32(thread) + u32(i + v / 2 * Isa::kThreads), v % 2);
        x[v][3] = Isa::splat(0);
      }
      philox<Isa>(x, keys);
      FASTNOISE_UNROLL
      for (int k = 0; k < 4; ++k) {
        Isa::store(x[0][k], x[1][k], k, &w[k][i]);
        Isa::store(x[2][k], x[3][k], k, &w[k][i + Isa::kThreads]);
      }
    }
    for (int lane = 0; lane < kLanes && first < count; ++lane, first += grid) {
      if (lane % 2 == 0) {
        const auto uniforms = [&](int k, int i) {
          if constexpr (sizeof(Real) == 4) return uniform(w[lane + k][i]);
          else return uniform(w[2 * k][i], w[2 * k + 1][i]);
        };
        for (int i = 0; i < width; ++i) r[i] = radius(uniforms(0, i));
        for (int i = 0; i < width; ++i) turns[i] = uniforms(1, i);
      }
      Real* out = reinterpret_cast<Real*>(launch.address) + first;
      const int n = count - first < kTile ? int(count - first) : kTile;
      if (lane % 2) {
        for (int i = 0; i < n; ++i) out[i] = r[i] * wave<true>(turns[i]) * scale + shift;
      } else {
        for (int i = 0; i < n; ++i) out[i] = r[i] * wave<false>(turns[i]) * scale + shift;
      }
    }
  }
}

template <class Isa>
void run(const Launch& launch, u64 begin, u64 end) {
  (launch.wide ? tiles<Isa, double> : tiles<Isa, float>)(launch, begin, end);
}

}  // namespace
}  // namespace replay
}  // namespace fastnoise
