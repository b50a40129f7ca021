// scale * z + shift, and the same added to what is there.
#pragma once

#include "operation.h"

namespace fastnoise {
namespace {

// Each part of a complex element has half the variance, and so this factor in its scale.
constexpr double kComplexPart = 0.7071067811865476;

struct Normal : Operation {
  static constexpr char kName[] = "normal";
  static constexpr u32 kKind = 0, kDtypes = kFloats;
  static constexpr Table kTable = kNormalTable;
  static constexpr bool kIsNormal = true;
  enum { kScale, kShift };

  template <class Real>
  FASTNOISE_INLINE Real from_words(u32 w, u32 extra, const Real*) {
    return signed_uniform(w, extra, Real());
  }
  template <class Real>
  FASTNOISE_INLINE Real finish(Real z, Constants<Real>, Real scale, Real shift) {
    return fused(scale, z, shift);
  }
};

// The element's old value takes the place of the shift.
struct Add : Normal {
  static constexpr char kName[] = "add";
  static constexpr bool kReadsOutput = true;
};

}  // namespace
}  // namespace fastnoise
