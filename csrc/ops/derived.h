// The draws of torch's that follow from a normal or an exponential value. Only `install` has them.
#pragma once

#include "variate.h"

namespace fastnoise {
namespace {

struct LogNormal : Variate {
  static constexpr char kName[] = "log_normal";
  static constexpr u64 kSalt = 0xECA3CB62A79F706C;
  static constexpr u32 kDtypes = 1 << kFloat32 | 1 << kFloat64;
  static constexpr Table kTable = kNormalTable;
  enum { kSigma, kMean };

  template <class Real>
  FASTNOISE_INLINE Real attempt(const Noise<Real>& noise, Real, Real, const Real* c) {
    return times_exponential(Real(1), c[kSigma] * noise.z[0] + c[kMean]);
  }
};

struct Cauchy : LogNormal {
  static constexpr char kName[] = "cauchy";
  static constexpr u64 kSalt = 0x5D21472A415BD43A;
  static constexpr u32 kBlocks = 2;
  enum { kSigma, kMedian };

  template <class Real>
  FASTNOISE_INLINE Real attempt(const Noise<Real>& noise, Real, Real, const Real* c) {
    return c[kSigma] * quotient(noise.z[0], noise.z[1]) + c[kMedian];
  }
};

struct Geometric : Variate {
  static constexpr char kName[] = "geometric";
  static constexpr u64 kSalt = 0x4A4757E3E23AB59D;
  static constexpr u32 kDtypes = 1 << kFloat64;
  enum { kP, kHighest };

  FASTNOISE_INLINE double attempt(const Noise<double>& noise, double, double, const double* c) {
    const double p = c[kP], e = exponential_variate<double>(noise.words[0]);
    return clamp(floor(quotient(e, -logarithm(1 - p, -p).value)) + 1, 1.0, c[kHighest]);
  }
};

}  // namespace
}  // namespace fastnoise
