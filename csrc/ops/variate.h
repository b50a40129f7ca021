// The operations in which each element has Philox blocks of its own, and may reject them.
// They have their own kernels, in cpu/variates.h and cuda/variates.cu, which take only views.
//   kBlocks      how many blocks an attempt reads. With the normal's table, each also gives a z.
//   kAttempts    the most that an element gets
//   attempt      (noise, first, second, c) gives the result, or NaN to reject. `first` and `second`
//                are the element's inputs, as far as it has any. `c` holds the rounded constants.
//   check        (first, second, c) stops a GPU at inputs that are not valid
//   kSearches    whether some elements take a search in place of attempts. See counts.h.
#pragma once

#include "../elementary.h"
#include "operation.h"

namespace fastnoise {
namespace {

template <class Real>
struct Noise {
  u32 words[2][4];
  Real z[2];
};

struct Variate : Operation {
  static constexpr u32 kDtypes = kFloats, kBlocks = 1, kAttempts = 1;
  static constexpr bool kDense = false, kSearches = false;
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype dtype, int) { return dtype; }

  template <class Real>
  FASTNOISE_INLINE void check(Real, Real, const Real*) {}

  template <class Real>
  FASTNOISE_INLINE bool is_parameter(Real x) {
    return x >= 0 && x <= Format<Real>::kLargest;
  }

  template <class Real>
  FASTNOISE_INLINE Real unless_rejected(bool accepted, Real x) {
    return accepted ? x : bit_cast<Real>(~typename Format<Real>::Bits(0) >> 1);
  }

  // t, from a word and the 16 bits that lengthen it.
  template <class Real>
  FASTNOISE_INLINE Real signed_uniform(u32 w, u32 half) {
    constexpr int kBits = sizeof(Real) == 4 ? 8 : 16;
    return Real(i32(w)) + (Real(i32(half >> (16 - kBits))) + Real(0.5)) * Real(1.0 / (1 << kBits));
  }

  // What a kernel looks up in the normal's table.
  template <class Real>
  FASTNOISE_INLINE Real normal_t(u32 word0, u32 word1) {
    return signed_uniform<Real>(word0, word1 & 0xFFFF);
  }

  template <class Real>
  FASTNOISE_INLINE Real exponential_variate(const u32 (&words)[4]) {
    const Real y = signed_uniform<Real>(words[2], words[1] >> 16) * Real(-0x1p-32);
    return -logarithm(y < 0 ? 1 + y : y, y).value;
  }
};

// The counter of an element's block. `stream` has the operation's salt in it already.
template <class Op>
FASTNOISE_INLINE void set_counter(u32 (&x)[4], u64 position, u32 block, u64 stream, u32 attempt) {
  stream ^= Op::kSalt ^ Op::kSalt * (2 * attempt + 1);
  x[0] = u32(position), x[1] = u32(position >> 32) | block << 31;
  x[2] = u32(stream), x[3] = u32(stream >> 32);
}

// An element as it lies in memory.
template <Dtype dtype>
using Held = typename Either<dtype == kInt64, i64, typename Types<dtype>::Stored>::Type;

}  // namespace
}  // namespace fastnoise
