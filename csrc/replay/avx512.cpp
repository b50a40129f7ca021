#include "replay.h"

#if FASTNOISE_X86
#define FASTNOISE_AVX512
#include "../cpu/lanes.h"
#include "tiles.h"

namespace fastnoise {
namespace replay {
namespace {

struct Avx512 : Lanes {
  static constexpr int kThreads = 16;

  static Word count(u32 first, int odd) {
    return _mm512_add_epi32(splat(first + u32(odd)), _mm512_set_epi64(14, 12, 10, 8, 6, 4, 2, 0));
  }
  static void store(Word even, Word odd, int, u32* out) {
    const Word both = _mm512_mask_blend_epi32(0xAAAA, even, _mm512_slli_epi64(odd, 32));
    _mm512_store_si512(reinterpret_cast<Word*>(out), both);
  }
};

}  // namespace

void avx512_tiles(const Launch& launch, u64 begin, u64 end) { run<Avx512>(launch, begin, end); }

}  // namespace replay
}  // namespace fastnoise
#endif
