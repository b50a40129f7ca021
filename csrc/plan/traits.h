// The operations of csrc/ops as plain data, for code that knows an operation only by its code.
#pragma once

#include <float.h>
#include <math.h>

#include <array>

#include "../ops/all.h"

namespace fastnoise {

// A tensor that an operation reads, and where a View keeps its address and its strides.
struct Operand {
  u64 View::*address;
  u64 Steps::*step;
  Dtype (*type)(Dtype);  // Given the kernel's.
};
constexpr int kMostOperands = 2;

// ops/all.h explains the fields.
struct Traits {
  const char* name;
  u32 kind, dtypes, table;
  bool scales, shifts, reads_output, input, dense;
  u32 words, integers, blocks, attempts;
  u64 salt;
  Dtype (*working)(Dtype);
  Dtype (*scale_type)(Dtype);
  Dtype (*shift_type)(Dtype);

  // The scales and then the shifts, as far as it takes them.
  int operand_count() const { return scales + shifts; }
  Operand operand(int index) const {
    if (index == 0 && scales) return {&View::scales, &Steps::scale, scale_type};
    return {&View::shifts, &Steps::shift, shift_type};
  }

  // The kernel that writes a dtype is its own, or else the one for integers of that size.
  Dtype kernel_dtype(Dtype dtype) const {
    if (dtypes >> dtype & 1) return dtype;
    return dtype == kFloat64 ? kInt64 : dtype == kFloat32 ? kInt32 : kInt16;
  }

  // Whether it is Normal or Add, whose constants come from `normal_constants`.
  bool is_normal() const { return scales && !input; }
};

namespace {

template <class... Ops>
constexpr std::array<Traits, sizeof...(Ops)> traits_of(List<Ops...>) {
  static_assert(((Ops::kIntegers <= kMostIntegers) && ...));
  return {{{Ops::kName, Ops::kKind, Ops::kDtypes, Ops::kTable, Ops::kScales, Ops::kShifts,
            Ops::kReadsOutput, Ops::kInput, Ops::kDense, Ops::kWords, Ops::kIntegers, Ops::kBlocks,
            Ops::kAttempts, Ops::kSalt, Ops::working, Ops::scale_type, Ops::shift_type}...}};
}

constexpr auto kTraits = traits_of(Operations());

}  // namespace

// Sets the scale and the shift of a normal draw. One that the working type cannot hold becomes
// infinite. `second` is the mean, or for Add it is alpha. Call it in IEEE mode. Volatile, so that
// the arithmetic cannot move out from under the mode.
inline void normal_constants(const Traits& traits, Dtype working, bool is_complex,
                             volatile double sigma, volatile double second, double (&out)[2]) {
  const double most = working == kFloat64 ? DBL_MAX : FLT_MAX;
  double scale = traits.shifts ? sigma : second * sigma;
  if (is_complex) scale *= 0.7071067811865476;  // Each of the two parts has half the variance.
  const double shift = traits.shifts ? second : 0;
  const_cast<volatile double&>(out[kScale]) = fabs(scale) <= most ? scale : INFINITY;
  const_cast<volatile double&>(out[kShift]) = fabs(shift) <= most ? shift : INFINITY;
}

}  // namespace fastnoise
