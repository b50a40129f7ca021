#include "cpu.h"

#if FASTNOISE_X86
#define FASTNOISE_AVX2
#include "x86.h"

namespace fastnoise {
namespace {

struct Avx2 : Lanes, X86 {
  static constexpr int kLanes = 4, kGroup = 3;

  // In the order that store() undoes.
  static Word count(u32 first) {
    return _mm256_add_epi32(splat(first), _mm256_setr_epi64x(0, 2, 1, 3));
  }
  static void store(const Word (&x)[4], u32* out) {
    const Word front = _mm256_blend_epi32(x[0], _mm256_slli_epi64(x[1], 32), 0xAA);
    const Word back = _mm256_blend_epi32(x[2], _mm256_slli_epi64(x[3], 32), 0xAA);
    _mm256_store_si256(reinterpret_cast<Word*>(out), _mm256_unpacklo_epi64(front, back));
    _mm256_store_si256(reinterpret_cast<Word*>(out + 8), _mm256_unpackhi_epi64(front, back));
  }

  static void swap_pairs(const u32* in, u32* out) {
    for (int i = 0; i < 16; i += 8) {
      const Word words = _mm256_load_si256(reinterpret_cast<const Word*>(in + i));
      _mm256_store_si256(reinterpret_cast<Word*>(out + i), _mm256_shuffle_epi32(words, 0xB1));
    }
  }

  using X86::quantiles;
  static void quantiles(const float* t, float* z, int n) {
    alignas(32) u32 offsets[kBatch];
    for (int i = 0; i < n; ++i) offsets[i] = table_row(t[i]) * 4;
    const float* table = reinterpret_cast<const float*>(&tables.f32);
    const __m256 sign = _mm256_set1_ps(-0.0f);
    for (int i = 0; i < n; i += 8) {
      const auto rows = [&](int j) {
        const __m256 low = _mm256_castps128_ps256(_mm_load_ps(table + offsets[i + j]));
        return _mm256_insertf128_ps(low, _mm_load_ps(table + offsets[i + j + 4]), 1);
      };
      const __m256 r0 = rows(0), r1 = rows(1), r2 = rows(2), r3 = rows(3);
      const __m256 low01 = _mm256_unpacklo_ps(r0, r1), high01 = _mm256_unpackhi_ps(r0, r1);
      const __m256 low23 = _mm256_unpacklo_ps(r2, r3), high23 = _mm256_unpackhi_ps(r2, r3);
      const __m256 signed_t = _mm256_load_ps(t + i), x = _mm256_andnot_ps(sign, signed_t);
      __m256 sum = _mm256_shuffle_ps(high01, high23, 0xEE);
      sum = _mm256_fmadd_ps(sum, x, _mm256_shuffle_ps(high01, high23, 0x44));
      sum = _mm256_fmadd_ps(sum, x, _mm256_shuffle_ps(low01, low23, 0xEE));
      sum = _mm256_fmadd_ps(sum, x, _mm256_shuffle_ps(low01, low23, 0x44));
      _mm256_store_ps(z + i, _mm256_xor_ps(sum, _mm256_and_ps(signed_t, sign)));
    }
  }
};

}  // namespace

const Path avx2_path{"avx2", kernels<Avx2>};

}  // namespace fastnoise
#endif
