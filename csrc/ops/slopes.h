// The noise of a randomised leaky ReLU: a uniform slope where the input is at most 0, and else 1.
#pragma once

#include "uniform.h"

namespace fastnoise {
namespace {

struct Slopes : Uniform {
  static constexpr char kName[] = "slopes";
  static constexpr bool kShifts = true, kInput = true, kDense = false;
  FASTNOISE_INLINE constexpr Dtype shift_type(Dtype dtype) { return dtype; }

  template <class Real>
  FASTNOISE_INLINE Real finish(Real u, Real scale, Real x, const Real* c) {
    const Real slope = Uniform::finish(u, scale, c[kShift], c);
    return x <= 0 ? slope : Real(1);
  }
};

}  // namespace
}  // namespace fastnoise
