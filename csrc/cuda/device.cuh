// What the CUDA kernels are made of. NVRTC compiles one variant at a time, after a prelude that
// defines FASTNOISE_OP, FASTNOISE_DTYPE, FASTNOISE_TABLE (the working type's coefficients) and the
// choices in fastnoise/_backends/cuda/tuning.py.
#pragma once

#include "params.h"

namespace fastnoise {

// For signed_uniform. With the constant second, the assembler loads the selector at every use.
FASTNOISE_INLINE u32 __byte_perm(u32 x, u32 constant, u32 selector) {
  return ::__byte_perm(constant, x, selector ^ 0x4444);
}

}  // namespace fastnoise

#include "../ops/all.h"

namespace fastnoise {

using Op = decltype(operation_at<FASTNOISE_OP>(Operations()));
constexpr Dtype dtype = Dtype(FASTNOISE_DTYPE);
using Real = Types<dtype>::Real;
using Stored = Types<dtype>::Stored;
constexpr u32 kThreads = FASTNOISE_THREADS;

// Moves in as few instructions as its size allows.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

// A float64 row is padded, so that it too loads 16 bytes at a time.
using Row = Vector<Real, sizeof(Real) == 4 ? 4 : 10>;
__device__ const Row table[] = {FASTNOISE_TABLE};

struct GlobalTable {
  __device__ Row operator()(Real t) const { return table[table_row(t)]; }
};

struct Thread {
  using Word = u32;
  FASTNOISE_INLINE void multiply(u32 x, u32 m, u32& high, u32& low) {
    asm("{.reg .b64 p; mul.wide.u32 p, %2, %3; mov.b64 {%1, %0}, p;}"
        : "=r"(high), "=r"(low) : "r"(x), "r"(m));
  }
  FASTNOISE_INLINE u32 mix(u32 a, u32 b, u32 key) { return a ^ (b ^ key); }
};

FASTNOISE_INLINE Key read_key(const Draw& draw, u64 index) {
  return draw.keys ? reinterpret_cast<const Key*>(draw.keys)[index] : draw.key;
}

// For a whole warp. The shuffles keep the assembler from adding the keys up again in every loop.
FASTNOISE_INLINE RoundKeys lasting_keys(u64 seed) {
  RoundKeys keys = round_keys(seed);
  FASTNOISE_UNROLL
  for (int n = 0; n < 20; ++n) keys.k[n / 2][n % 2] = __shfl_sync(~0u, keys.k[n / 2][n % 2], 0);
  return keys;
}

// The blocks whose counters differ only in word 0. Half of their first two rounds is the same for
// all of them, and is done once.
class Blocks {
 public:
  __device__ Blocks(const RoundKeys& keys, u64 stream, u64 any_block) : keys_(keys) {
    FASTNOISE_UNROLL
    for (int n = 0; n < kCount; ++n) {
      u32 high, low;
      Thread::multiply(u32(stream), kPhilox2, high, low);
      common_[n][0] = u32(stream >> 32) ^ keys.k[0][1];
      common_[n][1] = low ^ keys.k[1][0];
      Thread::multiply(high ^ counter_high<Op>(any_block, n) ^ keys.k[0][0], kPhilox0, high, low);
      common_[n][2] = high ^ keys.k[1][1];
      common_[n][3] = low;
    }
  }

  // The four unscaled values of the block whose word 0 is `low`.
  template <class Table>
  __device__ __forceinline__ void values(u32 low, const Real* c, const Table& rows, Real* z) const {
    u32 x[kCount][4], high0, low0, high2, low2;
    Thread::multiply(low, kPhilox0, high0, low0);
    Thread::multiply(high0 ^ common_[0][0], kPhilox2, high2, low2);
    FASTNOISE_UNROLL
    for (int n = 0; n < kCount; ++n) {
      x[n][0] = high2 ^ common_[0][1];
      x[n][1] = low2;
      x[n][2] = low0 ^ common_[n][2];
      x[n][3] = common_[n][3];
    }
    FASTNOISE_UNROLL
    for (int round = 2; round < 10; ++round) philox_round<Thread>(x, keys_.k[round]);
    FASTNOISE_UNROLL
    for (int j = 0; j < 4; ++j) {
      z[j] = Op::from_words(x[0][j], x[kCount - 1][kCount == 1 ? j ^ 1 : j], c);
      if constexpr (Op::kTable) z[j] = quantile(z[j], rows(z[j]).at);
    }
  }

 private:
  static constexpr int kCount = sizeof(Real) / 4;  // A 64-bit value takes a second block.
  const RoundKeys& keys_;
  u32 common_[kCount][4];
};

template <class Table>
FASTNOISE_INLINE void block_values(const RoundKeys& keys, u64 stream, u64 block, const Real* c,
                                   const Table& rows, Real* z) {
  Blocks(keys, stream, block).values(u32(block), c, rows, z);
}

template <class T>
FASTNOISE_INLINE Real widen(T x) {
  if constexpr (dtype == kFloat16) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(x)));
    return wide;
  } else if constexpr (dtype == kBfloat16) {
    return from_bfloat16(x);
  } else {
    return x;
  }
}

FASTNOISE_INLINE Stored narrow(Real x) {
  if constexpr (dtype == kFloat16) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(float(x)));
    return half;
  } else if constexpr (dtype == kBfloat16) {
    return to_bfloat16(x);
  } else {
    return x;
  }
}

// N aligned elements. The 16-bit types go in pairs, which convert in one instruction.
template <int N>
struct Elements {
  static constexpr bool kPaired = sizeof(Stored) == 2;
  Vector<u32, N * sizeof(Stored) / 4> words;

  __device__ Real get(int j) const {
    if constexpr (dtype == kBfloat16) {
      return bit_cast<float>(j % 2 ? words.at[j / 2] & 0xFFFF0000u : words.at[j / 2] << 16);
    } else if constexpr (kPaired) {
      return widen(u16(words.at[j / 2] >> 16 * (j % 2)));
    } else {
      Real x;
      memcpy(&x, words.at + j * sizeof x / 4, sizeof x);
      return x;
    }
  }

  __device__ void set(const Real* y) {
    if constexpr (kPaired) {
      FASTNOISE_UNROLL
      for (int j = 0; j < N / 2; ++j) words.at[j] = pair(y[2 * j], y[2 * j + 1]);
    } else {
      memcpy(words.at, y, sizeof words);
    }
  }

  FASTNOISE_INLINE u32 pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 both;
    if (dtype == kFloat16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return u32(narrow(low)) | u32(narrow(high)) << 16;
#endif
  }
};

// `old` matters only to an operation that reads its output.
template <int N>
FASTNOISE_INLINE Elements<N> finished(const Real* z, Real scale, Real shift, const Elements<N>& old,
                                      const Real* c) {
  Real y[N];
  FASTNOISE_UNROLL
  for (int k = 0; k < N; ++k) {
    y[k] = Op::finish(z[k], scale, Op::kReadsOutput ? old.get(k) : shift, c);
  }
  Elements<N> result;
  result.set(y);
  return result;
}

}  // namespace fastnoise
