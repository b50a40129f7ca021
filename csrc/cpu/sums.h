// The ValueBuffer of a sum. For one batch of positions it adds each term to the totals, as an add
// would to a tensor. So the totals stay in the L1 cache, and the output is read and written once.
#pragma once

#include "value_buffer.h"

namespace fastnoise {
namespace {

template <class Isa, Dtype dtype>
class ValueBuffer<Isa, Sum, dtype> {
  using Real = typename TypesOf<Sum, dtype>::Real;
  using Normals = ValueBuffer<Isa, Add, Sum::working(dtype)>;

 public:
  explicit ValueBuffer(const Draw& draw)
      : terms_(terms_of(draw)), count_(draw.integers[Sum::kCount]),
        rounds_(Sum::rounds(constants_of<Real>(draw, dtype))), normals_(draw), words_(draw) {}

  u64 key_index() const { return normals_.key_index(); }
  u64 offset() const { return normals_.offset(); }
  void use_key(u64 index) {
    if (index != key_index()) normals_.use_key(index), words_.use_key(index), held_ = 0;
  }

  bool holds(u64 position) const { return position - first_ < held_; }
  u64 held_from(u64 position) const { return first_ + held_ - position; }
  const Real* at(u64 position) const { return totals_ + (position - first_); }
  // The words for stochastic rounding, or null if the draw rounds to nearest.
  const u32* words_at(u64 position) const { return rounds_ ? words_.at(position) : nullptr; }

  void generate(u64 position, u64 wanted, u64 out, u64) {
    first_ = position / 4 * 4;
    held_ = Normals::batch_length(first_, position % 4 + wanted);
    if (rounds_) {
      words_.use_seed(terms_->seed);
      words_.generate(position, wanted, out, 0);
    }
    const u64 padded = (held_ + 15) & ~u64(15);  // The quickest kernels take only whole vectors.
    memset(totals_, 0, padded * sizeof(Real));
    if (!count_) add_term(1, padded);
    for (u64 k = 1; k <= count_; ++k) {
      normals_.use_seed(terms_[k].seed);
      add_term(Real(terms_[k].alpha), padded);
    }
  }

 private:
  void add_term(Real alpha, u64 padded) {
    normals_.use_scale(alpha);
    const u64 done = normals_.write_directly(first_, padded, reinterpret_cast<u64>(totals_));
    if (done >= held_) return;
    normals_.generate(first_ + done, held_ - done, 0, 0);
    add(alpha, normals_.at(first_ + done), totals_ + done, int(held_ - done));
  }

  FASTNOISE_INLINE void add(Real alpha, const Real* __restrict z, Real* __restrict totals, int n) {
    for (int i = 0; i < n; ++i) totals[i] = fused(alpha, z[i], totals[i]);
  }

  alignas(64) Real totals_[kBatch];  // At positions first_ to first_ + held_.
  u64 first_ = 0, held_ = 0;
  const Term* const terms_;
  const u64 count_;
  const bool rounds_;
  Normals normals_;
  ValueBuffer<Isa, Round, kBfloat16> words_;
};

}  // namespace
}  // namespace fastnoise
