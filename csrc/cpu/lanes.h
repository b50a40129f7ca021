// The lane type for philox(). Define FASTNOISE_AVX2 or FASTNOISE_AVX512 first for a wide one.
#pragma once

#include "cpu.h"

#if defined(FASTNOISE_AVX2) || defined(FASTNOISE_AVX512)
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#endif

namespace fastnoise {
namespace {

// On x86 a word sits in the low half of a 64-bit lane, as the multiplier wants. The high half is
// ignored.
#if defined(FASTNOISE_AVX512)
struct Lanes {
  using Word = __m512i;
  static void multiply(Word x, u32 m, Word& high, Word& low) {
    low = _mm512_mul_epu32(x, splat(m));
    high = _mm512_shuffle_epi32(low, _MM_PERM_CDAB);
  }
  static Word mix(Word a, Word b, u32 key) {
    return _mm512_ternarylogic_epi32(a, b, splat(key), 0x96);
  }
  static Word splat(u32 x) { return _mm512_set1_epi32(i32(x)); }
};
#elif defined(FASTNOISE_AVX2)
struct Lanes {
  using Word = __m256i;
  static void multiply(Word x, u32 m, Word& high, Word& low) {
    low = _mm256_mul_epu32(x, splat(m));
    high = _mm256_shuffle_epi32(low, 0xB1);
  }
  static Word mix(Word a, Word b, u32 key) {
    return _mm256_xor_si256(a, _mm256_xor_si256(b, splat(key)));
  }
  static Word splat(u32 x) { return _mm256_set1_epi32(i32(x)); }
};
#else
struct Lanes {
  using Word = u32;
  static void multiply(u32 x, u32 m, u32& high, u32& low) {
    const u64 product = u64(x) * m;
    high = u32(product >> 32);
    low = u32(product);
  }
  static u32 mix(u32 a, u32 b, u32 key) { return a ^ b ^ key; }
  static u32 splat(u32 x) { return x; }
};
#endif

}  // namespace
}  // namespace fastnoise
