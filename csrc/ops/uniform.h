// Uniform values between two bounds.
#pragma once

#include "operation.h"

namespace fastnoise {
namespace {

struct Uniform : Operation {
  static constexpr char kName[] = "uniform";
  static constexpr u32 kKind = 1, kDtypes = kFloats;
  enum { kScale, kShift, kLowest, kHighest };

  FASTNOISE_INLINE float from_words(u32 w, u32, const float*) {
    return float(i32(w >> 8)) * 0x1p-24f;
  }
  FASTNOISE_INLINE double from_words(u32 w, u32 extra, const double*) {
    return scaled_sum(double(i32(extra >> 11)), 0x1p-53, double(w) * 0x1p-32);
  }
  template <class Real>
  FASTNOISE_INLINE Real finish(Real u, Constants<Real> constants) {
    const Real* const c = constants.rounded;
    return clamp(fused(c[kScale], u, c[kShift]), c[kLowest], c[kHighest]);
  }
};

}  // namespace
}  // namespace fastnoise
