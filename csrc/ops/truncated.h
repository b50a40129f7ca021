// Normal values between two bounds. They are scaled and clamped as uniform ones are.
#pragma once

#include "uniform.h"

namespace fastnoise {
namespace {

struct Truncated : Uniform {
  static constexpr char kName[] = "truncated";
  static constexpr u32 kKind = 2;
  static constexpr Table kTable = kNormalTable;
  enum { kWidth = kHighest + 1, kBelowLow, kBelowHigh, kAboveLow, kAboveHigh };

  // Works from the nearer tail, where floats are dense, so bounds far out lose no precision.
  template <class Real>
  FASTNOISE_INLINE Real from_words(u32 w, u32 extra, const Real* c) {
    const Real s = signed_uniform(w, extra, Real());
    const Real below_low = c[kBelowLow], below_high = c[kBelowHigh];
    const Real above_low = c[kAboveLow], above_high = c[kAboveHigh];
    const Real below = fused(s, c[kWidth], s > 0 ? below_low : below_high);
    const Real above = fused(-s, c[kWidth], s > 0 ? above_low : above_high);
    const Real least = Real(sizeof(Real) == 4 ? 0x1p-9 : 0x1p-33);
    const Real t = clamp(below <= above ? below : above, least, Real(0x1p31));
    return below <= above ? t : -t;
  }
};

}  // namespace
}  // namespace fastnoise
