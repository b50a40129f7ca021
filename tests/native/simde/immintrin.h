// Stands in for the compiler's header, so that the AVX-512 path runs on a CPU without it.
#pragma once

#include <string.h>

#include <cmath>

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// What Debian 12's SIMDe lacks, built from the 256-bit forms that it has.
#ifndef _mm512_shuffle_epi32
using __mmask16 = simde__mmask16;
enum _MM_PERM_ENUM { _MM_PERM_CDAB = 0xB1 };
#define HALF(x, i) _mm512_extracti64x4_epi64(x, i)
#define JOIN(low, high) _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1)
#define _mm512_shuffle_epi32(x, order) \
  JOIN(_mm256_shuffle_epi32(HALF(x, 0), order), _mm256_shuffle_epi32(HALF(x, 1), order))
#define _mm512_mask_shuffle_epi32(old, mask, x, order) \
  _mm512_mask_mov_epi32(old, mask, _mm512_shuffle_epi32(x, order))
#define _knot_mask16(mask) __mmask16(~(mask))

static inline __m256i _mm512_cvtps_ph(__m512 x, int) {
  const auto half = [](__m256i bits) { return _mm256_cvtps_ph(_mm256_castsi256_ps(bits), 0); };
  const __m512i bits = _mm512_castps_si512(x);
  return _mm256_set_m128i(half(HALF(bits, 1)), half(HALF(bits, 0)));
}

static inline __m512 _mm512_cvtepi32_ps(__m512i x) {
  const auto real = [](__m256i half) { return _mm256_castps_si256(_mm256_cvtepi32_ps(half)); };
  return _mm512_castsi512_ps(JOIN(real(HALF(x, 0)), real(HALF(x, 1))));
}

static inline __m512 _mm512_cvtph_ps(__m256i x) {
  const auto wide = [](__m128i half) { return _mm256_castps_si256(_mm256_cvtph_ps(half)); };
  return _mm512_castsi512_ps(
      JOIN(wide(_mm256_castsi256_si128(x)), wide(_mm256_extracti128_si256(x, 1))));
}
#endif

#ifndef _mm512_cvtepu16_epi32
static inline __m512i _mm512_cvtepu16_epi32(__m256i x) {
  const __m256i low = _mm256_cvtepu16_epi32(_mm256_castsi256_si128(x));
  const __m256i high = _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1));
  return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}
#endif

// SIMDe's own multiplies and then adds, rounding twice.
template <class Real, class Vector>
static inline Vector fused_lanes(Vector a, Vector b, Vector c) {
  Real x[3][sizeof a / sizeof(Real)];
  memcpy(x[0], &a, sizeof a), memcpy(x[1], &b, sizeof a), memcpy(x[2], &c, sizeof a);
  for (size_t i = 0; i < sizeof a / sizeof(Real); ++i)
    x[0][i] = std::fma(x[0][i], x[1][i], x[2][i]);
  memcpy(&a, x[0], sizeof a);
  return a;
}
#undef _mm512_fmadd_ps
#undef _mm256_fmadd_pd
#define _mm512_fmadd_ps fused_lanes<float>
#define _mm256_fmadd_pd fused_lanes<double>
