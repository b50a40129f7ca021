// The vector of words that philox() works on. It is a single word, unless FASTNOISE_AVX2 or
// FASTNOISE_AVX512 is defined before this file is included.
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

#if defined(FASTNOISE_AVX512)
// Eight words, each in the low half of a 64-bit lane, where the widening multiply reads it. The
// high halves hold rubbish.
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
// Eight words. `multiply` gathers the high halves of the products in one shuffle, which swaps the
// middle two lanes of each four. It saves the shuffle that would swap them back: those halves are
// next mixed with low halves from the round before, whose lanes are in the same order. Two things
// follow. Counter words 1 and 3 must be the same in every lane. And after ten rounds, words 0 and 2
// are in order, while words 1 and 3 have their middle lanes swapped.
struct Lanes {
  using Word = __m256i;
  static void multiply(Word x, u32 m, Word& high, Word& low) {
    const Word even = _mm256_mul_epu32(x, splat(m));
    const Word odd = _mm256_mul_epu32(_mm256_shuffle_epi32(x, 0xB1), splat(m));
    high = pick<0xDD>(even, odd);
    low = _mm256_mullo_epi32(x, splat(m));
  }
  // In each four lanes, two from `a` and then two from `b`.
  template <int order>
  static Word pick(Word a, Word b) {
    return _mm256_castps_si256(
        _mm256_shuffle_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), order));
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
