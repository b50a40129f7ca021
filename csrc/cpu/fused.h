// a * b + c, rounded once, on a CPU. The C library's fma is never called, since some round twice.
#pragma once

#include <float.h>
#include <string.h>

#include "../job.h"

#if FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#error "fastnoise needs every operation rounded to its own type: on x87, add -msse2 -mfpmath=sse"
#endif

#if defined(__GNUC__) && (defined(__FMA__) || defined(__aarch64__) || defined(__FP_FAST_FMA))
#define FASTNOISE_FUSES 1
#elif defined(_MSC_VER) && defined(__AVX2__)
#define FASTNOISE_FUSES 1
#include <immintrin.h>
#endif

namespace fastnoise {

// For a CPU with no fma instruction. Call them under an IeeeMode (ieee.h).
float fused_in_software(float a, float b, float c);
double fused_in_software(double a, double b, double c);

#if FASTNOISE_FUSES && defined(__GNUC__)
FASTNOISE_INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FASTNOISE_INLINE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }
#elif FASTNOISE_FUSES
FASTNOISE_INLINE float fused(float a, float b, float c) {
  return _mm_cvtss_f32(_mm_fmadd_ss(_mm_set_ss(a), _mm_set_ss(b), _mm_set_ss(c)));
}
FASTNOISE_INLINE double fused(double a, double b, double c) {
  return _mm_cvtsd_f64(_mm_fmadd_sd(_mm_set_sd(a), _mm_set_sd(b), _mm_set_sd(c)));
}
#else
// The product is exact in a double, but the sum is then rounded twice: to double, and to float.
// That can be wrong only if the first rounding was inexact and ended halfway between two floats,
// where the low 28 bits are 0. Only that rare case takes the slow way.
FASTNOISE_INLINE float fused(float a, float b, float c) {
  const double product = double(a) * b, sum = product + c;
  u64 bits;
  memcpy(&bits, &sum, sizeof bits);
  if (u32(bits) << 4 || (sum - product == c && sum - c == product)) return float(sum);
  return fused_in_software(a, b, c);
}
FASTNOISE_INLINE double fused(double a, double b, double c) { return fused_in_software(a, b, c); }
#endif

}  // namespace fastnoise
