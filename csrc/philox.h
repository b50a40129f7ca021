// Philox4x32-10 over a lane type: one word on a GPU, a vector of words on a CPU.
#pragma once

#include "job.h"

namespace fastnoise {

constexpr u32 kPhilox0 = 0xD2511F53u, kPhilox2 = 0xCD9E8D57u;  // They multiply words 0 and 2.

struct RoundKeys {
  u32 k[10][2];
};

FASTNOISE_INLINE RoundKeys round_keys(u64 seed) {
  RoundKeys keys;
  FASTNOISE_UNROLL
  for (u32 round = 0; round < 10; ++round) {
    keys.k[round][0] = u32(seed) + round * 0x9E3779B9u;
    keys.k[round][1] = u32(seed >> 32) + round * 0xBB67AE85u;
  }
  return keys;
}

// One round of N blocks, which are interleaved to hide latency.
// `Lanes` has a type Word, multiply(x, m, high, low), and mix(a, b, key) = a ^ b ^ key.
template <class Lanes, int N>
FASTNOISE_INLINE void philox_round(typename Lanes::Word (&x)[N][4], const u32 (&key)[2]) {
  FASTNOISE_UNROLL
  for (int n = 0; n < N; ++n) {
    typename Lanes::Word high0, low0, high2, low2;
    Lanes::multiply(x[n][0], kPhilox0, high0, low0);
    Lanes::multiply(x[n][2], kPhilox2, high2, low2);
    x[n][0] = Lanes::mix(high2, x[n][1], key[0]);
    x[n][1] = low2;
    x[n][2] = Lanes::mix(high0, x[n][3], key[1]);
    x[n][3] = low0;
  }
}

// Turns N counters into N blocks, in place.
template <class Lanes, int N>
FASTNOISE_INLINE void philox(typename Lanes::Word (&x)[N][4], const RoundKeys& keys) {
  FASTNOISE_UNROLL
  for (int round = 0; round < 10; ++round) philox_round<Lanes>(x, keys.k[round]);
}

// Counter word 1, for block `block` of w (or of v, when `second`).
template <class Op>
FASTNOISE_INLINE u32 counter_high(u64 block, bool second) {
  return u32(block >> 32) | Op::kKind << 29 | u32(second) << 31;
}

}  // namespace fastnoise
