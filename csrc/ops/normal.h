// scale * z + shift, and the same added to what is there.
#pragma once

#include "operation.h"

namespace fastnoise {
namespace {

struct Normal : Operation {
  static constexpr char kName[] = "normal";
  static constexpr u32 kKind = 0, kDtypes = kFloats;
  static constexpr Table kTable = kNormalTable;
  static constexpr bool kScales = true, kShifts = true;

  template <class Real>
  FASTNOISE_INLINE Real from_words(u32 w, u32 extra, const Real*) {
    return signed_uniform(w, extra, Real());
  }
  template <class Real>
  FASTNOISE_INLINE Real finish(Real z, Real scale, Real shift, const Real*) {
    return fused(scale, z, shift);
  }
};

struct Add : Normal {
  static constexpr char kName[] = "add";
  static constexpr bool kShifts = false, kReadsOutput = true;
};

}  // namespace
}  // namespace fastnoise
