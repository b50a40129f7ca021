// Exponential values. They are scaled and clamped as uniform ones are, with a shift of 0.
#pragma once

#include "uniform.h"

namespace fastnoise {
namespace {

struct Exponential : Uniform {
  static constexpr char kName[] = "exponential";
  static constexpr u64 kSalt = 0xFB7AFB8450D24B34;
  static constexpr u32 kKind = 0;
  static constexpr Table kTable = kExponentialTable;

  template <class Real>
  FASTNOISE_INLINE Real from_words(u32 w, u32 extra, const Real*) {
    return signed_uniform(w, extra, Real());
  }
};

}  // namespace
}  // namespace fastnoise
