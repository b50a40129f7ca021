// What the AVX2 and AVX-512 paths share.
#pragma once

#include "kernels.h"
#include "lanes.h"

namespace fastnoise {
namespace {

struct X86 {
  static void to_float16(const float* in, u16* out) {
    for (int i = 0; i < 16; i += 8) {
      const __m128i half = _mm256_cvtps_ph(_mm256_load_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_store_si128(reinterpret_cast<__m128i*>(out + i), half);
    }
  }

  static void from_float16(const u16* in, float* out) {
    for (int i = 0; i < 16; i += 8) {
      const __m128i half = _mm_load_si128(reinterpret_cast<const __m128i*>(in + i));
      _mm256_store_ps(out + i, _mm256_cvtph_ps(half));
    }
  }

  // Row loads and transposes: gather instructions are slower on most chips.
  static void quantiles(const double* t, double* z, int n) {
    const __m256d mantissa = _mm256_castsi256_pd(_mm256_set1_epi64x((1ll << 49) - 1));
    for (int i = 0; i < n; i += 4) {
      const double* row[4];
      for (int j = 0; j < 4; ++j) row[j] = tables.f64[table_row(t[i + j])];
      const auto pair = [&](int j, int k) {
        const __m256d low = _mm256_castpd128_pd256(_mm_loadu_pd(row[j] + k));
        return _mm256_insertf128_pd(low, _mm_loadu_pd(row[j + 2] + k), 1);
      };
      const __m256d signed_t = _mm256_load_pd(t + i);
      const __m256d from_one = _mm256_or_pd(_mm256_and_pd(signed_t, mantissa), _mm256_set1_pd(1));
      const __m256d x = _mm256_sub_pd(from_one, _mm256_set1_pd(1.0625));
      __m256d sum = _mm256_unpackhi_pd(pair(0, 7), pair(1, 7));
      FASTNOISE_UNROLL
      for (int k = 6; k >= 0; k -= 2) {
        const __m256d even = pair(0, k), odd = pair(1, k);
        sum = _mm256_fmadd_pd(sum, x, _mm256_unpackhi_pd(even, odd));
        sum = _mm256_fmadd_pd(sum, x, _mm256_unpacklo_pd(even, odd));
      }
      _mm256_store_pd(z + i, _mm256_xor_pd(sum, _mm256_and_pd(signed_t, _mm256_set1_pd(-0.0))));
    }
  }
};

}  // namespace
}  // namespace fastnoise
