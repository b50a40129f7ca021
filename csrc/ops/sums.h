// Adds of normal values whose numbers lie in a table of terms in the device's memory, so that the
// host need not know them. fastnoise/_engine/operators/terms.py makes the table.
#pragma once

#include "normal.h"
#include "rounding.h"

namespace fastnoise {
namespace {

// A row of the table. Row 0 holds the rounding seed and the scale, and the sum's terms follow it.
struct Term {
  u64 seed;
  double alpha;
};

struct WithTerms : Normal {
  static constexpr u32 kIntegers = 2;
  static constexpr bool kHasTerms = true;
  enum { kTerms, kCount };            // Exact: the table's address or 0, and its rows after row 0.
  enum { kIsComplex = 2, kRounds };   // Rounded, after the scale and the shift: each is 0 or 1.
};

// input + scale * z, for an output that is apart from its input.
struct Added : WithTerms {
  static constexpr char kName[] = "added";
  static constexpr int kInputs = 1;
  static constexpr bool kIsNormal = false;
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype dtype, int) { return dtype; }

  template <class Real>
  FASTNOISE_INLINE Real finish(Real z, Constants<Real> c, Real input) {
    return fused(c.rounded[kScale], z, input);
  }
};

// As Add, with the total of alpha * z over the terms in place of z. With no terms, z comes from the
// draw's own seed. A kernel passes the result through Round::finish if the draw `rounds`. The terms
// and the rounding have seeds of their own, and take their stream and positions from the draw's key.
struct Sum : WithTerms {
  static constexpr char kName[] = "sum";
  static constexpr bool kReadsOutput = true, kSums = true, kDense = false;

  template <class Real>
  FASTNOISE_INLINE bool rounds(Constants<Real> c) {
    return c.dtype < kFloat32 && c.rounded[kRounds] != 0;
  }
};

FASTNOISE_INLINE const Term* terms_of(const Draw& draw) {
  return reinterpret_cast<const Term*>(draw.integers[WithTerms::kTerms]);
}

// What a kernel starts with: the draw, with its scale replaced by the table's if it has one.
template <class Op, class Real>
FASTNOISE_INLINE decltype(auto) with_stored_scale(const Draw& given) {
  if constexpr (Op::kHasTerms) {
    Draw draw = given;
    if (const Term* terms = terms_of(draw)) {
      const bool is_complex = constants_of<Real>(draw, kFloat32).rounded[Op::kIsComplex] != 0;
      const Real scale = Real(terms->alpha * (is_complex ? kComplexPart : 1));
      if constexpr (sizeof(Real) == 4) draw.f32[Op::kScale] = scale;
      else draw.f64[Op::kScale] = scale;
    }
    return draw;
  } else {
    return given;
  }
}

}  // namespace
}  // namespace fastnoise
