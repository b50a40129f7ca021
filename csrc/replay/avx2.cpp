#include "replay.h"

#if FASTNOISE_X86
#define FASTNOISE_AVX2
#include "../cpu/lanes.h"
#include "tiles.h"

namespace fastnoise {
namespace replay {
namespace {

struct Avx2 : Lanes {
  static constexpr int kThreads = 16;

  static Word count(u32 first, int half) {
    const Word lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_add_epi32(splat(first + 8 * u32(half)), lanes);
  }
  static void store(Word front, Word back, int word, u32* out) {
    const auto ordered = [=](Word x) { return word % 2 ? pick<0xD8>(x, x) : x; };
    _mm256_store_si256(reinterpret_cast<Word*>(out), ordered(front));
    _mm256_store_si256(reinterpret_cast<Word*>(out + 8), ordered(back));
  }
};

}  // namespace

void avx2_tiles(const Launch& launch, u64 begin, u64 end) { run<Avx2>(launch, begin, end); }

}  // namespace replay
}  // namespace fastnoise
#endif
