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

  template <class Real>
  FASTNOISE_INLINE Real attempt(const Noise<Real>& noise, Real sigma, Real mean, const Real*) {
    return times_exponential(Real(1), sigma * noise.z[0] + mean);
  }
};

struct Cauchy : LogNormal {
  static constexpr char kName[] = "cauchy";
  static constexpr u64 kSalt = 0x5D21472A415BD43A;
  static constexpr u32 kBlocks = 2;

  template <class Real>
  FASTNOISE_INLINE Real attempt(const Noise<Real>& noise, Real sigma, Real median, const Real*) {
    return sigma * quotient(noise.z[0], noise.z[1]) + median;
  }
};

struct Geometric : Variate {
  static constexpr char kName[] = "geometric";
  static constexpr u64 kSalt = 0x4A4757E3E23AB59D;
  static constexpr u32 kDtypes = 1 << kFloat64;

  FASTNOISE_INLINE double attempt(const Noise<double>& noise, double p, double, const double* c) {
    const double e = exponential_variate<double>(noise.words[0]);
    return clamp(floor(quotient(e, -logarithm(1 - p, -p).value)) + 1, 1.0, c[kHighest]);
  }
};

}  // namespace
}  // namespace fastnoise
