// Gamma, Beta and Dirichlet values. Gamma(alpha) is Gamma(alpha + 1) * exp(-E / alpha), and the
// first factor comes by Marsaglia and Tsang's method. One formula for every alpha means that a
// small change in alpha never switches the method.
#pragma once

#include "variate.h"

namespace fastnoise {
namespace {

struct Gamma : Variate {
  static constexpr char kName[] = "gamma";
  static constexpr u64 kSalt = 0xBA61A62B6F0EE9EF;
  static constexpr u32 kAttempts = 32;
  static constexpr Table kTable = kNormalTable;
  static constexpr int kInputs = 1;
  // kIsLenient is 1 for torch's own operators. A concentration that is not valid then does not stop
  // a GPU. All its attempts are rejected, which gives NaN.
  enum { kLowest, kHighest, kIsLenient };

  template <class Real>
  struct Factors {
    Real g, e;  // They are accepted if g is positive.
  };

  template <class Real>
  FASTNOISE_INLINE Factors<Real> factors(const u32 (&words)[4], Real z, Real alpha) {
    constexpr Real kThird = Real(1.0 / 3), kHalf = 0.5;
    const Real d = alpha + Real(2.0 / 3), y = z * (reciprocal_root(d) * kThird), v = 1 + y;
    const Logarithm<Real> log = logarithm(v, y);
    // ln(1 + y) less the first three terms of its series.
    const Real rest = log.is_near_one() ? y * y * (log.s * kHalf - y * kThird) + log.rest
                                        : y * y * (kHalf - y * kThird) + (log.value - y);
    const Real u = (Real(i32(words[3] >> (sizeof(Real) == 4 ? 9 : 1))) + kHalf) *
                   Real(sizeof(Real) == 4 ? 0x1p-23 : 0x1p-31);
    const Real g = log.is_near_one() ? d + d * (y * (3 + y * (3 + y))) : d * (v * v * v);
    const bool is_accepted = (u < exponential(d * rest * 3)) & is_parameter(alpha);
    return {is_accepted ? g : 0, exponential_variate<Real>(words)};
  }

  // E / alpha, which stays finite even if alpha is 0.
  template <class Real>
  FASTNOISE_INLINE Real decay(Real e, Real alpha) {
    constexpr Real kLeast = Real(sizeof(Real) == 4 ? 0x1p-100 : 0x1p-1000);
    return quotient(e, alpha < kLeast ? kLeast : alpha);
  }

  template <class Real>
  FASTNOISE_INLINE void require_concentration(Real alpha, bool is_lenient = false) {
    assert_on_gpu(is_lenient || is_parameter(alpha),
                  "fastnoise: a concentration is negative, infinite or NaN");
  }

  template <class Real>
  FASTNOISE_INLINE void check(Real alpha, Real, const Real* c) {
    require_concentration(alpha, c[kIsLenient] != 0);
  }

  template <class Real>
  FASTNOISE_INLINE Real attempt(const Noise<Real>& noise, Real alpha, Real, const Real* c) {
    const Factors<Real> f = factors(noise.words[0], noise.z[0], alpha);
    const Real x = times_exponential(f.g, -decay(f.e, alpha));
    return unless_rejected(f.g > 0, clamp(x, c[kLowest], c[kHighest]));
  }
};

struct Beta : Gamma {
  static constexpr char kName[] = "beta";
  static constexpr u64 kSalt = 0xCCB9F68CD3B76A0A;
  static constexpr u32 kBlocks = 2;
  static constexpr int kInputs = 2;
  // A value above 1/2 is kTop less its distance from 1. So kTop is 1, except that a draw with
  // gradients sets it to -0, which gives it that distance unrounded.
  enum { kTop = kHighest + 1 };

  template <class Real>
  FASTNOISE_INLINE void check(Real alpha, Real beta, const Real*) {
    require_concentration(alpha), require_concentration(beta);
  }

  template <class Real>
  FASTNOISE_INLINE Real attempt(const Noise<Real>& noise, Real alpha, Real beta, const Real* c) {
    const Factors<Real> first = factors(noise.words[0], noise.z[0], alpha);
    const Factors<Real> second = factors(noise.words[1], noise.z[1], beta);
    const Real gap = decay(first.e, alpha) - decay(second.e, beta);
    // Only the one that decays more is scaled, so they cannot both underflow.
    const Real kept = (gap > 0 ? second.g : first.g) * Real(0.5);
    const Real scaled =
        times_exponential((gap > 0 ? first.g : second.g) * Real(0.5), gap > 0 ? -gap : gap);
    const Real part = quotient(scaled < kept ? scaled : kept, scaled + kept);
    const Real rest = c[kTop] - part;
    const Real x = (gap > 0 ? scaled : kept) < (gap > 0 ? kept : scaled) ? part : rest;
    return unless_rejected((first.g > 0) & (second.g > 0), clamp(x, c[kLowest], c[kHighest]));
  }
};

// A Dirichlet draw has three steps. The first gives the logarithm of each Gamma value.
struct LogGamma64 : Gamma {
  static constexpr char kName[] = "log_gamma64";
  static constexpr u64 kSalt = 0xAE7D236DFF74BBF2;
  static constexpr u32 kDtypes = 1 << kFloat64;

  template <class Real>
  FASTNOISE_INLINE double attempt(const Noise<Real>& noise, Real alpha, Real, const Real*) {
    const Factors<Real> f = factors(noise.words[0], noise.z[0], alpha);
    const double log = logarithm<double>(f.g, double(f.g) - 1).value;
    return unless_rejected(f.g > 0, log - decay<double>(f.e, alpha));
  }
};

struct LogGamma32 : LogGamma64 {
  static constexpr char kName[] = "log_gamma32";
  FASTNOISE_INLINE constexpr Dtype working(Dtype) { return kFloat32; }
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype, int) { return kFloat32; }
};

// The second, like the third, needs no noise. It turns them into weights, given the row's greatest.
struct Weights : Variate {
  static constexpr char kName[] = "weights";
  static constexpr u32 kDtypes = 1 << kFloat64, kBlocks = 0;
  static constexpr int kInputs = 2;
  enum { kGreatestWeight };

  FASTNOISE_INLINE double attempt(const Noise<double>&, double log, double top, const double* c) {
    return times_exponential(c[kGreatestWeight], log - top);
  }
};

// The third divides them by the row's sum, which was taken in integers.
struct Normalise : Weights {
  static constexpr char kName[] = "normalise";
  static constexpr u32 kDtypes = kFloats;
  FASTNOISE_INLINE constexpr Dtype working(Dtype) { return kFloat64; }
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype, int k) { return k ? kInt64 : kFloat64; }
  enum { kLowest, kHighest };

  FASTNOISE_INLINE double attempt(const Noise<double>&, double weight, double sum,
                                  const double* c) {
    return clamp(quotient(weight, sum), c[kLowest], c[kHighest]);
  }
};

}  // namespace
}  // namespace fastnoise
