// The random part of a multinomial draw. Sorting or searching then finds the categories.
#pragma once

#include "exponential.h"

namespace fastnoise {
namespace {

// The input holds the weights. float32 ones have float64 scores, and float64 ones have int64
// scores, which travel as doubles.
struct Race : Exponential {
  static constexpr char kName[] = "race";
  static constexpr u64 kSalt = 0x940B9874E83CEF1C;
  static constexpr u32 kDtypes = 1 << kFloat64 | 1 << kInt64;
  static constexpr int kInputs = 1;
  static constexpr bool kDense = false;
  FASTNOISE_INLINE constexpr Dtype working(Dtype dtype) {
    return dtype == kInt64 ? kFloat64 : kFloat32;
  }
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype dtype, int) { return working(dtype); }

  FASTNOISE_INLINE double finish(float e, Constants<float>, float weight) {
    return quotient(double(weight), double(e));
  }
  // A weight that is not positive gets the least int64.
  FASTNOISE_INLINE double finish(double e, Constants<double>, double weight) {
    constexpr u64 kMantissa = (1ull << 52) - 1;
    const bool subnormal = weight < 0x1p-1022;
    const u64 bits = bit_cast<u64>(subnormal ? scaled_sum(weight, 0x1p64, 0.0) : weight);
    const double m = bit_cast<double>((bits & kMantissa) | 1022ull << 52);
    const u64 exponent = (bits & ~kMantissa) - ((subnormal ? 2045ull + 64 : 2045ull) << 52);
    return bit_cast<double>(weight > 0 ? bit_cast<u64>(quotient(m, e)) + exponent : 1ull << 63);
  }
};

// Points below the input, which holds each row's sum of shares.
struct Choice : Operation {
  static constexpr char kName[] = "choice";
  static constexpr u64 kSalt = 0x2AE2EA44308882F9;
  static constexpr u32 kDtypes = 1 << kInt64, kWords = 2;
  static constexpr int kInputs = 1;
  static constexpr bool kDense = false;
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype, int) { return kInt64; }

  FASTNOISE_INLINE u64 from_words(u32 w, u32 v, u32, const u64*) { return u64(w) << 32 | v; }
  FASTNOISE_INLINE u64 finish(u64 fraction, Constants<double>, u64 sum) {
    return high_product(sum, fraction);
  }
};

}  // namespace
}  // namespace fastnoise
