// The arithmetic of docs/stream.md that several operations share, on the CPU and in CUDA.
#pragma once

#include "philox.h"

#if defined(__FAST_MATH__) || defined(_M_FP_FAST)
#error "fastnoise needs IEEE arithmetic: build without fast-math"
#endif
#if !defined(__CUDACC__)
#include <math.h>
#include <string.h>

#include "cpu/fused.h"
#endif

namespace fastnoise {

template <class To, class From>
FASTNOISE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

#if defined(__CUDACC__)
#define FASTNOISE_FUSES 1
FASTNOISE_INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
FASTNOISE_INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
#endif

// On a GPU, a false condition fails a device-side assertion. The host checks a CPU's values first.
FASTNOISE_INLINE void assert_on_gpu([[maybe_unused]] bool condition,
                                    [[maybe_unused]] const char* message) {
#if defined(__CUDACC__)
  if (!condition) __assertfail(message, "fastnoise", 0, "a draw", 1);
#endif
}

// x * power + c, where the product is exact, so that fusing only saves time.
template <class Real>
FASTNOISE_INLINE Real scaled_sum(Real x, Real power, Real c) {
#if FASTNOISE_FUSES
  return fused(x, power, c);
#else
  return x * power + c;
#endif
}

FASTNOISE_INLINE double quotient(double a, double b) {
#if defined(__CUDACC__)
  return __ddiv_rn(a, b);
#else
  return a / b;
#endif
}

FASTNOISE_INLINE float quotient(float a, float b) {
#if defined(__CUDACC__)
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

// The upper half of a 128-bit product.
FASTNOISE_INLINE u64 high_product(u64 a, u64 b) {
#if defined(__CUDACC__)
  return __umul64hi(a, b);
#elif defined(__SIZEOF_INT128__)
  return u64(static_cast<__uint128_t>(a) * b >> 64);
#else
  const u64 middle = (a >> 32) * u32(b) + (u64(u32(a)) * u32(b) >> 32);
  return (a >> 32) * (b >> 32) + (middle >> 32) + ((u32(a) * (b >> 32) + u32(middle)) >> 32);
#endif
}

// How a dtype is held in memory, and the working type that it is computed in.
template <Dtype> struct Types { using Stored = u16; using Real = float; };
template <> struct Types<kFloat32> { using Stored = float; using Real = float; };
template <> struct Types<kFloat64> { using Stored = double; using Real = double; };
template <> struct Types<kInt64> { using Stored = double; using Real = double; };
template <> struct Types<kInt32> { using Stored = u32; using Real = float; };
template <> struct Types<kInt8> { using Stored = u8; using Real = float; };

// A draw's constants. Each operation has an enum that names its own.
template <class Real>
struct Constants {
  const Real* rounded;
  const u64* exact;
  Dtype dtype;  // The output's.
};

template <class Real>
FASTNOISE_INLINE Constants<Real> constants_of(const Draw& draw, Dtype dtype) {
  if constexpr (sizeof(Real) == 4) return {draw.f32, draw.integers, dtype};
  else return {draw.f64, draw.integers, dtype};
}

// In what follows `extra` is w[i ^ 1] for float, and v[i] for double.

FASTNOISE_INLINE float signed_uniform(u32 w, u32 extra, float) {
#if defined(__CUDACC__)
  // f * 2^24 as a bit pattern is the float f * 2^-125, and subnormals cost a GPU nothing.
  return fused(bit_cast<float>(__byte_perm(0x8000, extra, 0x0410)), 0x1p125f, float(i32(w)));
#else
  return scaled_sum(float(i32(extra & 255)) + 0.5f, 0x1p-8f, float(i32(w)));
#endif
}

FASTNOISE_INLINE double signed_uniform(u32 w, u32 extra, double) {
#if defined(__CUDACC__)
  return scaled_sum(double(extra) + 0.5, 0x1p-32, double(i32(w)));
#else  // The same, from signed words, which are all that AVX2 can convert.
  return scaled_sum(double(i32(extra ^ 0x80000000u)), 0x1p-32, 0.5 + 0x1p-33) + double(i32(w));
#endif
}

template <class Real>
FASTNOISE_INLINE Real clamp(Real x, Real lowest, Real highest) {
  x = x < lowest ? lowest : x;
  return x > highest ? highest : x;
}

enum Table { kNoTable, kNormalTable, kExponentialTable };

// The normal's rows. The exponential has as many for t > 0, and then as many again for t < 0.
constexpr int kRows32 = 321, kFirstRow32 = (127 - 9) * 8;
constexpr int kRows64 = 513, kFirstRow64 = (1023 - 33) * 8;

FASTNOISE_INLINE u32 table_row(float t) { return (bit_cast<u32>(t) >> 20 & 0x7FF) - kFirstRow32; }

FASTNOISE_INLINE u32 table_row(double t) {
  return (u32(bit_cast<u64>(t) >> 49) & 0x3FFF) - kFirstRow64;
}

template <class Real>
FASTNOISE_INLINE u32 exponential_row(Real t) {
  return table_row(t) + (t > 0 ? 0 : sizeof(Real) == 4 ? kRows32 : kRows64);
}

// E from t and its row of the exponential's table.
FASTNOISE_INLINE float polynomial(float t, const float* row) {
  const float x = fabsf(t);
  return fused(fused(fused(row[3], x, row[2]), x, row[1]), x, row[0]);
}

FASTNOISE_INLINE double polynomial(double t, const double* row) {
  const u64 bits = bit_cast<u64>(t);
  const double x = bit_cast<double>((bits & ((1ull << 49) - 1)) | 1023ull << 52) - 1.0625;
  double z = row[8];
  FASTNOISE_UNROLL
  for (int k = 7; k >= 0; --k) z = fused(z, x, row[k]);
  return z;
}

// z from t and its row of the normal's table.
FASTNOISE_INLINE float quantile(float t, const float* row) {
  return bit_cast<float>(bit_cast<u32>(polynomial(t, row)) ^ (bit_cast<u32>(t) & 0x80000000u));
}

FASTNOISE_INLINE double quantile(double t, const double* row) {
  return bit_cast<double>(bit_cast<u64>(polynomial(t, row)) ^ (bit_cast<u64>(t) & 1ull << 63));
}

FASTNOISE_INLINE float from_bfloat16(u16 x) { return bit_cast<float>(u32(x) << 16); }

// In integers, because x86's own instruction flushes subnormals and GPUs before sm_80 have none.
FASTNOISE_INLINE u16 to_bfloat16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return u16((x != x ? 0x7FC00000u : bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

}  // namespace fastnoise
