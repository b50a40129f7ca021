// The stream's own logarithm, exponential and reciprocal square root. See docs/stream.md.
// Every operation rounds by itself, and none branches, so that loops over them vectorise.
#pragma once

#include "values.h"

namespace fastnoise {
namespace {

template <class Real> struct Format;

template <> struct Format<float> {
  using Bits = u32;
  static constexpr int kMantissa = 23, kLogTerms = 4, kExpDegree = 7, kNewtonSteps = 3;
  static constexpr Bits kOne = 0x3F800000, kRootOfHalf = 0x3F3504F3, kRootGuess = 0x5F3759DF;
  static constexpr float kLargest = 0x1.FFFFFEp127f, kExpLimit = 87;
  static constexpr float kLn2High = 0x1.62E4p-1f, kLn2Low = 0x1.7F7D1Cp-20f;
};

template <> struct Format<double> {
  using Bits = u64;
  static constexpr int kMantissa = 52, kLogTerms = 9, kExpDegree = 13, kNewtonSteps = 4;
  static constexpr Bits kOne = 0x3FF0000000000000, kRootOfHalf = 0x3FE6A09E667F3BCD;
  static constexpr Bits kRootGuess = 0x5FE6EB50C7B537A9;
  static constexpr double kLargest = 0x1.FFFFFFFFFFFFFp1023, kExpLimit = 708;
  static constexpr double kLn2High = 0x1.62E42FEEp-1, kLn2Low = 0x1.A39EF35793C76p-33;
};

// The sum of Term::at(first + k) * x^k, for k below `count`, by Estrin's scheme. Its chains of
// dependent operations are shorter than Horner's, which matters more here than their number.
template <class Term, int count, int first = 0, class Real>
FASTNOISE_INLINE Real series(Real x) {
  constexpr int kLow = count > 8 ? 8 : count > 4 ? 4 : count > 2 ? 2 : 1;
  if constexpr (count == 1) {
    constexpr Real kCoefficient = Real(Term::at(first));
    return kCoefficient;
  } else {
    const Real x2 = x * x, x4 = x2 * x2;
    const Real power = kLow == 1 ? x : kLow == 2 ? x2 : kLow == 4 ? x4 : x4 * x4;
    return series<Term, kLow, first>(x) + power * series<Term, count - kLow, first + kLow>(x);
  }
}

struct AtanhTerm {
  FASTNOISE_INLINE constexpr double at(int k) { return 1.0 / (2 * k + 3); }
};

struct ExpTerm {
  FASTNOISE_INLINE constexpr double at(int k) {
    double factorial = 1;
    for (int n = 2; n <= k + 1; ++n) factorial *= n;
    return 1 / factorial;
  }
};

// atanh(s) / s - 1, for s up to 0.172.
template <class Real>
FASTNOISE_INLINE Real atanh_rest(Real s) {
  return s * s * series<AtanhTerm, Format<Real>::kLogTerms>(s * s);
}

// Near 1 the value is 2 * s + rest. Callers use those parts to avoid cancellation.
template <class Real>
struct Logarithm {
  Real value, exponent, s, rest;
  FASTNOISE_METHOD bool is_near_one() const { return exponent == 0; }
};

// x is positive and normal. `excess` is x - 1, which the caller may know more exactly.
template <class Real>
FASTNOISE_INLINE Logarithm<Real> logarithm(Real x, Real excess) {
  using F = Format<Real>;
  using Bits = typename F::Bits;
  constexpr Bits kUnit = Bits(1) << F::kMantissa;
  const Bits shifted = bit_cast<Bits>(x) + (F::kOne - F::kRootOfHalf);
  // An integer under this exponent is a float already, which saves a conversion that AVX2 lacks.
  const Real biased = bit_cast<Real>(shifted >> F::kMantissa | bit_cast<Bits>(Real(kUnit)));
  const Real exponent = biased - Real(kUnit + F::kOne / kUnit);
  const Real mantissa = bit_cast<Real>((shifted & (kUnit - 1)) + F::kRootOfHalf);
  const Real f = exponent == 0 ? excess : mantissa - 1;
  const Real s = quotient(f, 2 + f), rest = (s + s) * atanh_rest(s);
  return {exponent * Real(0.6931471805599453) + ((s + s) + rest), exponent, s, rest};
}

// e^x, with x clamped so that the result is normal.
template <class Real>
FASTNOISE_INLINE Real exponential(Real x) {
  using F = Format<Real>;
  using Bits = typename F::Bits;
  constexpr Real kRounder = Real(Bits(3) << (F::kMantissa - 1));
  x = clamp(x, -F::kExpLimit, F::kExpLimit);
  const Real shifted = x * Real(1.4426950408889634) + kRounder, n = shifted - kRounder;
  const Real r = (x - n * F::kLn2High) - n * F::kLn2Low;
  const Real sum = 1 + r * series<ExpTerm, F::kExpDegree>(r);
  return sum * bit_cast<Real>((bit_cast<Bits>(shifted) << F::kMantissa) + F::kOne);
}

// factor * e^x, over the whole range of the type.
template <class Real>
FASTNOISE_INLINE Real times_exponential(Real factor, Real x) {
  const Real root = exponential(x * Real(0.5));
  return factor * root * root;
}

// Two steps leave an error of 5e-6.
template <class Real, int steps = Format<Real>::kNewtonSteps>
FASTNOISE_INLINE Real reciprocal_root(Real x) {
  using F = Format<Real>;
  Real y = bit_cast<Real>(F::kRootGuess - (bit_cast<typename F::Bits>(x) >> 1));
  FASTNOISE_UNROLL
  for (int k = 0; k < steps; ++k) y = y * (Real(1.5) - x * Real(0.5) * y * y);
  return y;
}

}  // namespace
}  // namespace fastnoise
