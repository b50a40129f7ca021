// Ones and zeros. The one comes as its bits, so a kernel serves every dtype of its size.
#pragma once

#include "operation.h"

namespace fastnoise {
namespace {

struct Bernoulli : Operation {
  static constexpr char kName[] = "bernoulli";
  static constexpr u64 kSalt = 0x83555A586F017E25;
  static constexpr u32 kDtypes = kInts, kWords = 1, kIntegers = 2;
  enum { kOne, kThreshold };  // The threshold is from 0 to 2^32.

  // In 32 bits, and what depends on the threshold alone is done once for a whole loop.
  template <class T>
  FASTNOISE_INLINE T if_below(u32 w, u64 threshold, T value) {
#if defined(__CUDACC__)
    const T unless_never = threshold ? value : T(0);
#else  // The same, in a form that clang does not fold into the loop's comparison.
    using Bits = typename Either<sizeof(T) == 4, u32, u64>::Type;
    const T unless_never = bit_cast<T>(bit_cast<Bits>(value) & Bits(i64(0 - threshold) >> 33));
#endif
    return w <= u32(threshold - 1) ? unless_never : T(0);
  }

  FASTNOISE_INLINE u32 from_words(u32 w, u32, u32, const u64*) { return w; }
  template <class Real>
  FASTNOISE_INLINE u64 finish(u32 w, Constants<Real> c) {
    return if_below(w, c.exact[kThreshold], c.exact[kOne]);
  }
};

// These two read a probability `p` for each element.
struct Bernoulli32 : Bernoulli {
  static constexpr char kName[] = "bernoulli32";
  static constexpr int kInputs = 1;
  static constexpr bool kDense = false;
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype, int) { return kFloat32; }
  enum { kOne, kChecks };  // Whether a GPU stops at a p outside [0, 1], as torch's kernel does.

  template <class Real>
  FASTNOISE_INLINE void check(Real p, const u64* c) {
    assert_on_gpu(!c[kChecks] || (p >= 0 && p <= 1), "fastnoise: bernoulli needs 0 <= p <= 1");
  }

  // As a conditional, compilers make a branch of it.
  FASTNOISE_INLINE u64 one_if(bool chosen, const u64* c) { return c[kOne] & (0 - u64(chosen)); }

  // Without float64, which many GPUs are slow at. w's top 24 bits are a float, and their distance
  // from p * 2^32 is exact wherever it is small enough for the low 8 bits to matter.
  template <class Real>
  FASTNOISE_INLINE u64 finish(u32 w, Constants<Real> c, float p) {
    check(p, c.exact);
    const float rest = scaled_sum(p, 0x1p24f, -float(i32(w >> 8)));
    return one_if(scaled_sum(float(i32(w & 255)), 0x1p-8f, 0x1p-9f) < rest, c.exact);
  }
};

struct Bernoulli64 : Bernoulli32 {
  static constexpr char kName[] = "bernoulli64";
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype, int) { return kFloat64; }

  template <class Real>
  FASTNOISE_INLINE u64 finish(u32 w, Constants<Real> c, double p) {
    check(p, c.exact);
    return one_if(scaled_sum(double(w), 0x1p-32, 0x1p-33) < p, c.exact);
  }
};

}  // namespace
}  // namespace fastnoise
