// The sort keys of a permutation. They are only moved, so they travel as doubles.
#pragma once

#include "operation.h"

namespace fastnoise {
namespace {

struct Permutation : Operation {
  static constexpr char kName[] = "permutation";
  static constexpr u32 kKind = 3, kDtypes = 1 << kInt64;

  FASTNOISE_INLINE double from_words(u32 w, u32 extra, const double*) {
    return bit_cast<double>(u64(w) << 32 | extra);
  }
  FASTNOISE_INLINE double finish(double key, Constants<double>) { return key; }
};

}  // namespace
}  // namespace fastnoise
