// The operations of csrc/ops as plain data, for code that knows an operation only by its code.
#pragma once

#include <float.h>
#include <math.h>

#include <array>

#include "../ops/all.h"

namespace fastnoise {

// ops/all.h explains the fields.
struct Traits {
  const char* name;
  u32 kind, dtypes, table;
  bool is_normal, reads_output, dense, has_terms, sums;
  int inputs;
  u32 words, integers, blocks, attempts;
  u64 salt;
  Dtype (*working)(Dtype);
  Dtype (*operand_type)(Dtype, int index);

  int operand_count() const { return is_normal ? (reads_output ? 1 : 2) : inputs; }

  // The kernel that writes a dtype is its own, or else the one for integers of that size.
  Dtype kernel_dtype(Dtype dtype) const {
    if (dtypes >> dtype & 1) return dtype;
    return dtype == kFloat64 ? kInt64 : dtype == kFloat32 ? kInt32 : kInt16;
  }
};

namespace {

template <class... Ops>
constexpr std::array<Traits, sizeof...(Ops)> traits_of(List<Ops...>) {
  static_assert(((Ops::kIntegers <= kMostIntegers) && ...));
  return {{{Ops::kName, Ops::kKind, Ops::kDtypes, Ops::kTable, Ops::kIsNormal, Ops::kReadsOutput,
            Ops::kDense, Ops::kHasTerms, Ops::kSums, Ops::kInputs, Ops::kWords, Ops::kIntegers,
            Ops::kBlocks, Ops::kAttempts, Ops::kSalt, Ops::working, Ops::operand_type}...}};
}

constexpr auto kTraits = traits_of(Operations());

}  // namespace

// Sets the scale and the shift of a normal draw. One that the working type cannot hold becomes
// infinite. `second` is the mean, or for Add it is alpha. Call it in IEEE mode. Volatile, so that
// the arithmetic cannot move out from under the mode.
inline void normal_constants(const Traits& traits, Dtype working, bool is_complex,
                             volatile double sigma, volatile double second, double (&out)[2]) {
  const double most = working == kFloat64 ? DBL_MAX : FLT_MAX;
  double scale = traits.reads_output ? second * sigma : sigma;
  if (is_complex) scale *= kComplexPart;
  const double shift = traits.reads_output ? 0 : second;
  const_cast<volatile double&>(out[Normal::kScale]) = fabs(scale) <= most ? scale : INFINITY;
  const_cast<volatile double&>(out[Normal::kShift]) = fabs(shift) <= most ? shift : INFINITY;
}

}  // namespace fastnoise
