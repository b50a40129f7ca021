// The values of a sum (ops/sums.h), for the kernel that takes any view.
#pragma once

#include "shared_table.cuh"

namespace fastnoise {

// A thread sums this many blocks side by side, so that they share the set-up of each term's keys.
constexpr int kBlocksAtOnce = FASTNOISE_TILE / 128;

struct Summed {
  Real total;
  u32 word;  // For stochastic rounding.
};

FASTNOISE_INLINE Real finish(Summed value, Constants<Real> c, const Arguments& a) {
  const Real result = Sum::finish(value.total, c, a.scale, Real(a.old));
  return Sum::rounds(c) ? Round::finish(value.word, {nullptr, nullptr, dtype}, result) : result;
}

// For the blocks `first`, `first + step` and so on. `values` starts as zeros. They are right only
// for the blocks that have the first one's counter word 1.
template <int N>
FASTNOISE_INLINE void sum_values(const Draw& draw, const Key& key, u64 first, u32 step,
                                 const SharedTable& rows, Summed (&values)[N][4]) {
  const Constants<Real> c = constants_of<Real>(draw, dtype);
  const Term* const terms = terms_of(draw);
  const u32 count = u32(draw.integers[Sum::kCount]);
  __builtin_assume(__isGlobal(terms));
  Term term = count ? terms[1] : Term{key.seed, 1};
#pragma unroll 1
  for (u32 row = 1;; term = terms[++row]) {
    const RoundKeys keys = round_keys(term.seed);
    const Blocks blocks(keys, key.stream, first);
    const Real alpha = Real(term.alpha);
    FASTNOISE_UNROLL
    for (int n = 0; n < N; ++n) {
      Real z[4];
      blocks.values(u32(first) + n * step, c, rows, z);
      FASTNOISE_UNROLL
      for (int k = 0; k < 4; ++k) values[n][k].total = fused(alpha, z[k], values[n][k].total);
    }
    if (row >= count) break;
  }
  if (!Sum::rounds(c)) return;
  const RoundKeys keys = round_keys(terms->seed);
  const u64 stream = key.stream ^ Round::kSalt;
  const u32 high = counter_high<Round>(first, false);
  FASTNOISE_UNROLL
  for (int n = 0; n < N; ++n) {
    u32 x[1][4] = {{u32(first) + n * step, high, u32(stream), u32(stream >> 32)}};
    philox<Thread>(x, keys);
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) values[n][k].word = x[0][k];
  }
}

}  // namespace fastnoise
