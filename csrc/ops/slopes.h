// The noise of a randomised leaky ReLU: a uniform slope where the input is at most 0, and else 1.
#pragma once

#include "uniform.h"

namespace fastnoise {
namespace {

struct Slopes : Uniform {
  static constexpr char kName[] = "slopes";
  static constexpr int kInputs = 1;
  static constexpr bool kDense = false;
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype dtype, int) { return dtype; }

  template <class Real>
  FASTNOISE_INLINE Real finish(Real u, Constants<Real> c, Real input) {
    const Real slope = Uniform::finish(u, c);
    return input <= 0 ? slope : Real(1);
  }
};

}  // namespace
}  // namespace fastnoise
