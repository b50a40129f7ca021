// What the CPU kernels need from an instruction set, and Philox for many counters on top of that.
//
// The kernels are compiled once for each instruction set. They work in stages, over buffers that
// stay in the L1 cache. Most stages are plain loops, which the compiler vectorises. A struct `Isa`
// (see neon.cpp for a short one) supplies the stages that it cannot:
//   Word, multiply, mix, splat    a vector of kLanes words, as philox() takes it
//   kGroup                        how many vectors go through Philox together, to hide latency
//   count, store                  make consecutive counters, and write their blocks in order
//   load_lanes, store_lanes       read word 0 of any counters, and write word k of their blocks
//   quantiles<table>(t, z, n)     looks n values up in a table; n is a multiple of 16
//   swap_pairs                    out[i] = in[i ^ 1], for 16 words
//   to_float16, from_float16      convert 16 values
//   kWholeBatch, batch            optional: from words to float32 values in one stage (avx2.cpp)
//   kWholeWideBatch, wide_batch   optional: from counters to float64 values in one stage (x86.h)
//   kNormalBatch, normal_batch    optional: the same for that many float32 normals (avx512.cpp)
#pragma once

#include <type_traits>

#include "../philox.h"
#include "access.h"

namespace fastnoise {
namespace {

constexpr int kBatch = 512;  // Positions that go through the stages together.
constexpr int kSlack = 160;  // Stages work in whole vectors, and may run this far past the end.

FASTNOISE_INLINE u64 least(u64 a, u64 b) { return a < b ? a : b; }

// Whether an Isa has the optional stages.
template <class Isa, class = void>
constexpr bool kWholeBatch = false;
template <class Isa>
constexpr bool kWholeBatch<Isa, std::enable_if_t<Isa::kWholeBatch>> = true;
template <class Isa, class = void>
constexpr bool kWholeWideBatch = false;
template <class Isa>
constexpr bool kWholeWideBatch<Isa, std::enable_if_t<Isa::kWholeWideBatch>> = true;
template <class Isa, class = void>
constexpr int kNormalBatch = 0;
template <class Isa>
constexpr int kNormalBatch<Isa, std::enable_if_t<Isa::kNormalBatch != 0>> = Isa::kNormalBatch;

FASTNOISE_ONCE void set_round_keys(RoundKeys& keys, u64 seed) { keys = round_keys(seed); }

template <class Isa>
FASTNOISE_INLINE void counters(typename Isa::Word (&x)[4], u32 low, u32 high, u64 stream) {
  x[0] = Isa::count(low);
  x[1] = Isa::splat(high);
  x[2] = Isa::splat(u32(stream));
  x[3] = Isa::splat(u32(stream >> 32));
}

// The same keys, by an address that clang cannot trace, so that a loop reads them where it uses
// them. clang would otherwise make a vector of each before the loop, and spill most to the stack.
FASTNOISE_INLINE const RoundKeys& afresh(const RoundKeys& keys) {
  const RoundKeys* address = &keys;
#if defined(__clang__) && FASTNOISE_X86
  __asm__ volatile("" : "+r"(address));
#endif
  return *address;
}

// Memory to prefetch while Philox runs, with `bytes` for each word. An address of 0 means none.
struct Prefetch {
  u64 address, bytes;
};

// Writes at least `count` consecutive blocks, from the counter (low, high, stream) on. Philox
// leaves the memory bus idle, so the draw's output and input are prefetched meanwhile.
template <class Isa>
FASTNOISE_ONCE void blocks(const RoundKeys& keys, u32 low, u32 high, u64 stream, int count,
                           u32* __restrict out, const Prefetch& output, const Prefetch& input) {
  constexpr int kStep = Isa::kGroup * Isa::kLanes;
  for (int b = 0; b < count; b += kStep) {
    const auto fetch = [&](Prefetch soon) {
      if (soon.address) prefetch(soon.address + 4 * soon.bytes * u64(b), 4 * soon.bytes * kStep);
    };
    fetch(output), fetch(input);
    typename Isa::Word x[Isa::kGroup][4];
    FASTNOISE_UNROLL
    for (int g = 0; g < Isa::kGroup; ++g) {
      counters<Isa>(x[g], low + u32(b + g * Isa::kLanes), high, stream);
    }
    // The first three rounds read `keys` itself, so that their constant parts leave the loop.
    const RoundKeys& later = afresh(keys);
    FASTNOISE_UNROLL
    for (int r = 0; r < 10; ++r) philox_round<Isa>(x, (r < 3 ? keys : later).k[r]);
    FASTNOISE_UNROLL
    for (int g = 0; g < Isa::kGroup; ++g) Isa::store(x[g], out + 4 * (b + g * Isa::kLanes));
  }
}

}  // namespace
}  // namespace fastnoise
