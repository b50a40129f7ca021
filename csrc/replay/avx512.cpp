#include "replay.h"

#if FASTNOISE_X86
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include "tiles.h"

namespace fastnoise {
namespace replay {
namespace {

// A word sits in the low half of a 64-bit lane, as the multiplier wants.
struct Avx512 {
  using Word = __m512i;
  static constexpr int kThreads = 16;

  static void multiply(Word x, u32 m, Word& high, Word& low) {
    low = _mm512_mul_epu32(x, splat(m));
    high = _mm512_srli_epi64(low, 32);
  }
  static Word mix(Word a, Word b, u32 key) {
    return _mm512_ternarylogic_epi32(a, b, splat(key), 0x96);
  }
  static Word splat(u32 x) { return _mm512_set1_epi32(i32(x)); }
  static Word evens(u32 first) {
    return _mm512_add_epi32(splat(first), _mm512_set_epi64(14, 12, 10, 8, 6, 4, 2, 0));
  }
  static void store(Word even, Word odd, u32* out) {
    const Word both = _mm512_mask_blend_epi32(0xAAAA, even, _mm512_slli_epi64(odd, 32));
    _mm512_store_si512(reinterpret_cast<Word*>(out), both);
  }
};

}  // namespace

void avx512_tiles(const Launch& launch, u64 begin, u64 end) { run<Avx512>(launch, begin, end); }

}  // namespace replay
}  // namespace fastnoise
#endif
