// The input times 1 / (1 - p) where a Bernoulli draw gives 1, and times 0 elsewhere.
#pragma once

#include "bernoulli.h"

namespace fastnoise {
namespace {

struct Dropout : Bernoulli {
  static constexpr char kName[] = "dropout";
  static constexpr u32 kDtypes = kFloats, kIntegers = 1;
  static constexpr int kInputs = 1;
  enum { kThreshold };  // Exact.
  enum { kFactor };     // Rounded: 1 / (1 - p).
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype dtype, int) { return dtype; }

  template <class Real>
  FASTNOISE_INLINE Real finish(u32 w, Constants<Real> c, Real input) {
    return input * if_below(w, c.exact[kThreshold], c.rounded[kFactor]);
  }
};

}  // namespace
}  // namespace fastnoise
