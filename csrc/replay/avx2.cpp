#include "replay.h"

#if FASTNOISE_X86
#define FASTNOISE_AVX2
#include "../cpu/lanes.h"
#include "tiles.h"

namespace fastnoise {
namespace replay {
namespace {

struct Avx2 : Lanes {
  static constexpr int kThreads = 8;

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
