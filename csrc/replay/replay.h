// torch's CUDA normal kernel, worked out on the CPU. docs/replay.md gives the layout.
#pragma once

#include "../cpu/cpu.h"

namespace fastnoise {
namespace replay {

constexpr int kTile = 256;  // GPU threads that go through the stages together: one CUDA block.

struct Launch {
  u64 address, count;  // Contiguous, aligned float32 or float64.
  u64 seed, block;     // `block` is the low half of the first round's counter.
  u64 grid;            // Threads on the GPU, a multiple of kTile.
  double scale, shift;
  bool wide;  // float64.
};

// Runs tiles [begin, end), counted along the grid and then from round to round.
using Tiles = void(const Launch&, u64 begin, u64 end);
Tiles avx2_tiles, avx512_tiles;

void fill(const Path&, const Launch&, int threads);

}  // namespace replay
}  // namespace fastnoise
