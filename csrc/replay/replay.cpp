#include "../cpu/lanes.h"
#include "../cpu/threads.h"
#include "tiles.h"

namespace fastnoise {
namespace replay {
namespace {

struct Portable : Lanes {
  static constexpr int kThreads = 2;

  static u32 count(u32 first, int odd) { return first + u32(odd); }
  static void store(u32 even, u32 odd, int, u32* out) {
    out[0] = even;
    out[1] = odd;
  }
};

}  // namespace

void fill([[maybe_unused]] const Path& path, const Launch& launch, int threads) {
  Tiles* kernel = run<Portable>;
#if FASTNOISE_X86
  if (&path == &avx2_path) kernel = avx2_tiles;
  if (&path == &avx512_path) kernel = avx512_tiles;
#endif
  const u64 lanes = launch.wide ? 2 : 4, round = launch.grid * lanes;
  const u64 count = (launch.count + round - 1) / round * (launch.grid / kTile);
  parallel_for(threads, count, kTile * 4, [&](u64 begin, u64 end) { kernel(launch, begin, end); });
}

}  // namespace replay
}  // namespace fastnoise
