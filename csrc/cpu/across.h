// Philox for runs that lie side by side in memory, such as the channels of a channels_last tensor.
// Each run has a lane of its own, so the words come out in memory's order, with no transposition.
#pragma once

#include "isa.h"

namespace fastnoise {
namespace {

// One block for each of kTileWidth runs. Word 0 of run j's counter is lows[j], and word k of its
// block goes to rows[k][j].
template <class Isa>
FASTNOISE_ONCE void blocks_across(const RoundKeys& keys, const u32* lows, u32 high, u64 stream,
                                  u32 (&rows)[4][kTileWidth]) {
  constexpr u64 kStep = Isa::kGroup * Isa::kLanes;
  static_assert(kTileWidth % kStep == 0);
  for (u64 j = 0; j < kTileWidth; j += kStep) {
    typename Isa::Word x[Isa::kGroup][4];
    FASTNOISE_UNROLL
    for (u64 g = 0; g < Isa::kGroup; ++g) {
      counters<Isa>(x[g], 0, high, stream);
      x[g][0] = Isa::load_lanes(lows + j + g * Isa::kLanes);
    }
    philox<Isa>(x, keys);
    FASTNOISE_UNROLL
    for (u64 g = 0; g < Isa::kGroup; ++g) {
      FASTNOISE_UNROLL
      for (int k = 0; k < 4; ++k) Isa::store_lanes(x[g][k], k, rows[k] + j + g * Isa::kLanes);
    }
  }
}

}  // namespace
}  // namespace fastnoise
