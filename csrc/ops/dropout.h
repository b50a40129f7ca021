// The input times the scale, where a Bernoulli draw gives 1, and times 0 elsewhere.
#pragma once

#include "bernoulli.h"

namespace fastnoise {
namespace {

struct Dropout : Bernoulli {
  static constexpr char kName[] = "dropout";
  static constexpr u32 kDtypes = kFloats, kIntegers = 1;
  static constexpr bool kShifts = true, kInput = true;
  enum { kThreshold };
  FASTNOISE_INLINE constexpr Dtype shift_type(Dtype dtype) { return dtype; }

  template <class Real>
  FASTNOISE_INLINE Real finish(u32 w, Real scale, Real x, const u64* c) {
    return x * if_below(w, c[kThreshold], scale);
  }
};

}  // namespace
}  // namespace fastnoise
