// What both CUDA kernels are made of. NVRTC compiles one kernel at a time, after a prelude that
// defines FASTNOISE_OP, FASTNOISE_DTYPE and FASTNOISE_TABLE (the working type's coefficients).
#pragma once

#include "../ops/all.h"
#include "params.h"

namespace fastnoise {

using Op = decltype(operation_at<FASTNOISE_OP>(Operations()));
constexpr Dtype dtype = Dtype(FASTNOISE_DTYPE);
using Real = Types<dtype>::Real;
using Stored = Types<dtype>::Stored;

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

// The four unscaled values of the block whose counter starts (low, high).
template <class Table>
FASTNOISE_INLINE void block_values(const RoundKeys& keys, u64 stream, u32 low, u32 high,
                                   const Real* c, const Table& rows, Real* z) {
  constexpr int kBlocks = sizeof(Real) / 4;
  u32 x[kBlocks][4];
  FASTNOISE_UNROLL
  for (int n = 0; n < kBlocks; ++n) {
    x[n][0] = low;
    x[n][1] = counter_high<Op>(u64(high) << 32, n);
    x[n][2] = u32(stream);
    x[n][3] = u32(stream >> 32);
  }
  philox<Thread>(x, keys);
  FASTNOISE_UNROLL
  for (int j = 0; j < 4; ++j) {
    z[j] = Op::from_words(x[0][j], x[kBlocks - 1][kBlocks == 1 ? j ^ 1 : j], c);
    if constexpr (Op::kTable) z[j] = quantile(z[j], rows(z[j]).at);
  }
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

}  // namespace fastnoise
