// The first half of a CPU kernel: an operation's values at consecutive positions of the stream,
// before any operand is applied. They are made a batch at a time, and kept in a buffer.
#pragma once

#include "../ops/all.h"
#include "across.h"

namespace fastnoise {
namespace {

// from_words for 16 float32 values, each of which also reads its neighbour's word.
template <class Isa, class Op>
FASTNOISE_INLINE void from_sixteen(const u32* w, const float* constants, float* __restrict out) {
  alignas(64) u32 neighbours[16];
  Isa::swap_pairs(w, neighbours);
  for (int j = 0; j < 16; ++j) out[j] = Op::from_words(w[j], neighbours[j], constants);
}

// An operation's value: a real number, one word, or an integer of the output's size.
template <class Op, Dtype dtype, class T = TypesOf<Op, dtype>>
using ValueOf = std::conditional_t<Op::kWords == 0, typename T::Real,
                                   std::conditional_t<Op::kWords == 1, u32, typename T::Stored>>;

template <class Isa, class Op, Dtype dtype>
class ValueBuffer {
  using Real = typename TypesOf<Op, dtype>::Real;
  using Stored = typename TypesOf<Op, dtype>::Stored;
  using Input = typename TypesOf<Op, dtype>::Input;
  using Value = ValueOf<Op, dtype>;

 public:
  explicit ValueBuffer(const Draw& draw) : draw_(draw) {
    memcpy(c_, constants_of<Real>(draw, dtype).rounded, sizeof c_);
    use(draw.keys ? load<Key>(draw.keys, 0) : draw.key);
  }

  // Which of the draw's keys is in use, and that key's offset.
  u64 key_index() const { return key_index_; }
  u64 offset() const { return key_.offset; }
  void use_key(u64 index) {
    if (index != key_index_) use(load<Key>(draw_.keys, key_index_ = index));
  }
  // For a sum's terms: these replace that key's seed, and the scale that `write_directly` applies.
  void use_seed(u64 seed) { set_round_keys(keys_, seed), held_ = 0; }
  void use_scale(Real scale) { c_[Normal::kScale] = scale; }

  // Whether the buffer holds a position's value. If so, how many it holds from there on, and where.
  bool holds(u64 position) const { return position - first_ < held_; }
  u64 held_from(u64 position) const { return first_ + held_ - position; }
  const Value* at(u64 position) const { return z_ + (position - first_); }

  // Refills the buffer from `position` on, with up to `wanted` values. `out` and `in` are the
  // addresses of a whole batch of outputs and of inputs, to be prefetched, or 0.
  void generate(u64 position, u64 wanted, u64 out, u64 in) {
    const u64 block = position / 4;
    first_ = block * 4;
    held_ = batch_length(first_, position % 4 + wanted);
    const int n = int(held_ + 15) & ~15;
    if constexpr (Op::kWords == 1) {
      words(block, kW, n, z_, out, in);
    } else if constexpr (Op::kWords != 0) {
      from_several_words(block, n, out);
    } else if constexpr (sizeof(Real) == 8 && Op::kTable != kNoTable && kWholeWideBatch<Isa>) {
      Isa::template wide_batch<Isa, Op, false>(keys_, block, key_.stream, u64(n), c_,
                                               reinterpret_cast<u64>(z_));
    } else if constexpr (sizeof(Real) == 4 && Op::kIsNormal && kNormalBatch<Isa> > 0) {
      Isa::template normal_batch<false, kFloat32, false>(
          keys_, block, key_.stream, n, c_, reinterpret_cast<u64>(z_), {out, sizeof(Stored)});
    } else {
      in_stages(block, n, out, in);
    }
  }

  // For a normal draw with no operands and a contiguous output: if the Isa can, it writes results
  // straight to `out`, past the buffer. Returns how many of the `count` it wrote, which may be 0.
  u64 write_directly(u64 position, u64 count, [[maybe_unused]] u64 out) {
    if (position % 4) return 0;
    [[maybe_unused]] const u64 block = position / 4;
    if constexpr (kNormalBatch<Isa> > 0 && sizeof(Real) == 4) {
      u64 n = batch_length(position, count, kNormalBatch<Isa>);
      if (n % 16) n -= n % kBatch;  // The buffer takes the last batch, which ends mid-vector.
      if (!n) return 0;
      const Prefetch ahead{out + kBatch * sizeof(Stored), sizeof(Stored)};
      Isa::template normal_batch<Op::kReadsOutput, dtype, true>(keys_, block, key_.stream, int(n),
                                                                c_, out, ahead);
      return n;
    } else if constexpr (kWholeBatch<Isa> && sizeof(Real) == 4) {
      const u64 n = batch_length(position, count);
      if (n % 16) return 0;
      alignas(64) u32 w[kBatch + kSlack];
      words(block, kW, int(n), w, 0);
      Isa::template batch<Op, dtype, true>(w, int(n), c_, out);
      return n;
    } else if constexpr (kWholeWideBatch<Isa> && sizeof(Real) == 8) {
      const u64 n = batch_length(position, count, count) / 4 * 4;
      Isa::template wide_batch<Isa, Op, true>(keys_, block, key_.stream, n, c_, out);
      return n;
    }
    return 0;
  }

  // blocks_across, for blocks that share counter word 1 with the block of `position`.
  void words_across(u64 position, const u32* lows, u32 (&rows)[4][kTileWidth]) const {
    blocks_across<Isa>(keys_, lows, counter_high<Op>(position / 4, false), key_.stream, rows);
  }

  // A batch starts with a Philox block. It ends at the latest where counter word 0 wraps, which is
  // every 2^34 positions, so that counter word 1 is the same throughout.
  static u64 batch_length(u64 first, u64 wanted, u64 most = kBatch) {
    return least(least(wanted, most), (1ull << 34) - first % (1ull << 34));
  }

 private:
  void use(const Key& key) {
    key_ = key;
    key_.stream ^= Op::kSalt;
    use_seed(key.seed);
  }

  // The three words that docs/stream.md defines at each position.
  enum Which { kW, kV, kH };

  // Makes one of them for n positions. `out` and `in` are as in `generate`.
  void words(u64 block, Which which, int n, u32* to, u64 out, u64 in = 0) const {
    const u32 high = counter_high<Op>(block, which == kV) | (which == kH ? kThirdWord : 0);
    // A float64 value always needs both w and v, so each of those calls prefetches half the output.
    constexpr u64 bytes = Op::kWords == 0 && sizeof(Real) == 8 ? 4 : sizeof(Stored);
    blocks<Isa>(keys_, u32(block), high, key_.stream, n / 4, to, {out, bytes},
                {Op::kInputs ? in : 0, sizeof(Input)});
  }

  // For integers. A range's last word (v for a narrow one, h for a wide one) can only carry 1 into
  // the result, which is rare. So it is made only for the batches in which it might.
  void from_several_words(u64 block, int n, u64 out) {
    alignas(64) u32 w[kBatch + kSlack], v[kBatch + kSlack];
    const u64 c[] = {draw_.integers[0], draw_.integers[1]};
    u32 needed = 0;
    words(block, kW, n, w, out);
    if constexpr (Op::kWords == 2) {
      words(block, kV, n, v, 0);
      for (int i = 0; i < n; ++i) z_[i] = Op::from_words(w[i], v[i], 0, c);
    } else if (sizeof(Stored) == 8 && Op::is_wide(c)) {
      words(block, kV, n, v, 0);
      // With a range above 2^56 that is no power of two, a batch so often needs h that looking
      // would be a waste.
      needed = c[Op::kLast] >> 56 && c[Op::kLast] & (c[Op::kLast] + 1);
      if (!needed) {
        for (int i = 0; i < n; ++i) needed |= Op::wide_needs_h(w[i], v[i], c);
      }
      if (needed) {
        alignas(64) u32 h[kBatch + kSlack];
        words(block, kH, n, h, 0);
        for (int i = 0; i < n; ++i) z_[i] = Value(Op::wide(w[i], v[i], h[i], c));
      } else {
        for (int i = 0; i < n; ++i) z_[i] = Value(Op::wide(w[i], v[i], 0, c));
      }
    } else {
      for (int i = 0; i < n; ++i) needed |= Op::narrow_needs_v(w[i], c);
      if (needed) {
        words(block, kV, n, v, 0);
        for (int i = 0; i < n; ++i) z_[i] = Value(Op::narrow(w[i], v[i], c));
      } else {
        for (int i = 0; i < n; ++i) z_[i] = Value(Op::narrow(w[i], 0, c));
      }
    }
  }

  // For real values: words, then t, then the table if there is one.
  void in_stages(u64 block, int n, u64 out, u64 in) {
    alignas(64) u32 w[kBatch + kSlack];
    alignas(64) Real t[kBatch];
    Real* const first = Op::kTable != kNoTable ? t : z_;
    words(block, kW, n, w, out, in);
    if constexpr (sizeof(Real) == 4 && Op::kTable != kNoTable && kWholeBatch<Isa>) {
      Isa::template batch<Op, kFloat32, false>(w, n, c_, reinterpret_cast<u64>(z_));
    } else if constexpr (sizeof(Real) == 4) {
      FASTNOISE_IN_ORDER
      for (int i = 0; i < n; i += 16) from_sixteen<Isa, Op>(w + i, c_, first + i);
      if constexpr (Op::kTable != kNoTable) Isa::template quantiles<Op::kTable>(t, z_, n);
    } else {
      alignas(64) u32 v[kBatch + kSlack];
      words(block, kV, n, v, out ? out + 4 * kBatch : 0);
      for (int i = 0; i < n; ++i) first[i] = Op::from_words(w[i], v[i], c_);
      if constexpr (Op::kTable != kNoTable) Isa::template quantiles<Op::kTable>(t, z_, n);
    }
  }

  alignas(64) Value z_[kBatch + kSlack];  // The values at positions first_ to first_ + held_.
  u64 first_ = 0, held_ = 0, key_index_ = 0;
  Real c_[kConstants];
  const Draw& draw_;
  Key key_;
  RoundKeys keys_;
};

}  // namespace
}  // namespace fastnoise
