#include "replay.h"

#if FASTNOISE_X86
#include <immintrin.h>

#include "tiles.h"

namespace fastnoise {
namespace replay {
namespace {

// A word sits in the low half of a 64-bit lane, as the multiplier wants.
struct Avx2 {
  using Word = __m256i;
  static constexpr int kThreads = 8;

  static void multiply(Word x, u32 m, Word& high, Word& low) {
    low = _mm256_mul_epu32(x, splat(m));
    high = _mm256_shuffle_epi32(low, 0xB1);
  }
  static Word mix(Word a, Word b, u32 key) {
    return _mm256_xor_si256(a, _mm256_xor_si256(b, splat(key)));
  }
  static Word splat(u32 x) { return _mm256_set1_epi32(i32(x)); }
  static Word evens(u32 first) {
    return _mm256_add_epi32(splat(first), _mm256_setr_epi64x(0, 2, 4, 6));
  }
  static void store(Word even, Word odd, u32* out) {
    const Word both = _mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xAA);
    _mm256_store_si256(reinterpret_cast<Word*>(out), both);
  }
};

}  // namespace

void avx2_tiles(const Launch& launch, u64 begin, u64 end) { run<Avx2>(launch, begin, end); }

}  // namespace replay
}  // namespace fastnoise
#endif
