// What the CUDA kernels are made of. NVRTC compiles one variant at a time, after a prelude that
// defines FASTNOISE_OP, FASTNOISE_DTYPE, FASTNOISE_SUMS (Op::kSums), FASTNOISE_TABLE (the working
// type's coefficients) and the choices in fastnoise/_backends/cuda/tuning.py.
#pragma once

#include "../ops/all.h"
#include "params.h"

namespace fastnoise {

using Op = decltype(operation_at<FASTNOISE_OP>(Operations()));
constexpr Dtype dtype = Dtype(FASTNOISE_DTYPE);
using Real = TypesOf<Op, dtype>::Real;
using Stored = TypesOf<Op, dtype>::Stored;
using Input = TypesOf<Op, dtype>::Input;
using Wide = Either<sizeof(Input) == 2, float, Input>::Type;  // An input or an old value, loaded.
// What from_words gives. A narrower output needs only the low word of an integer.
using Integer = Either<(Op::kWords > 1 && sizeof(Stored) == 8), u64, u32>::Type;
using Value = Either<Op::kWords == 0, Real, Integer>::Type;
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
  __device__ Row operator()(Real t) const {
    return table[Op::kTable == kExponentialTable ? exponential_row(t) : table_row(t)];
  }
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
  const Key key = draw.keys ? reinterpret_cast<const Key*>(draw.keys)[index] : draw.key;
  return {key.seed, key.stream ^ Op::kSalt, key.offset};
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
      const u32 word1 = counter_high<Op>(any_block, n == 1) | (n == 2 ? kThirdWord : 0);
      Thread::multiply(high ^ word1 ^ keys.k[0][0], kPhilox0, high, low);
      common_[n][2] = high ^ keys.k[1][1];
      common_[n][3] = low;
    }
  }

  // The four unscaled values of the block whose word 0 is `low`.
  template <class O = Op, class Table>
  __device__ __forceinline__ void values(u32 low, Constants<Real> c, const Table& rows,
                                         Value* z) const {
    if constexpr (O::kWords == 3) {
      sparing_values<O>(low, c.exact, z);
    } else {
      u32 x[kCount][4];
      words<0>(low, x);
      FASTNOISE_UNROLL
      for (int j = 0; j < 4; ++j) {
        if constexpr (O::kWords) {
          z[j] = O::from_words(x[0][j], x[kCount - 1][j], 0, c.exact);
        } else {
          z[j] = O::from_words(x[0][j], x[kCount - 1][kCount == 1 ? j ^ 1 : j], c.rounded);
          if constexpr (O::kTable == kNormalTable) z[j] = quantile(z[j], rows(z[j]).at);
          if constexpr (O::kTable == kExponentialTable) z[j] = polynomial(z[j], rows(z[j]).at);
        }
      }
    }
  }

 private:
  // The block of the last word is computed only if one of its four could carry.
  template <class O>
  __device__ __forceinline__ void sparing_values(u32 low, const u64* c, Value* z) const {
    u32 last[1][4];
    bool needed = false;
    if (sizeof(Stored) == 8 && O::is_wide(c)) {
      u32 x[2][4];
      words<0>(low, x);
      FASTNOISE_UNROLL
      for (int j = 0; j < 4; ++j) last[0][j] = 0, needed |= O::wide_needs_h(x[0][j], x[1][j], c);
      if (needed) words<2>(low, last);
      FASTNOISE_UNROLL
      for (int j = 0; j < 4; ++j) z[j] = O::wide(x[0][j], x[1][j], last[0][j], c);
      return;
    }
    u32 w[1][4];
    words<0>(low, w);
    FASTNOISE_UNROLL
    for (int j = 0; j < 4; ++j) {
      z[j] = O::narrow(w[0][j], 0, c);
      needed |= O::narrow_needs_v(w[0][j], c);
    }
    if (!needed) return;
    words<1>(low, last);
    FASTNOISE_UNROLL
    for (int j = 0; j < 4; ++j) z[j] = O::narrow(w[0][j], last[0][j], c);
  }

  // N of the blocks of w, v and h, from the `first` on.
  template <int first, int N>
  __device__ __forceinline__ void words(u32 low, u32 (&x)[N][4]) const {
    u32 high0, low0, high2, low2;
    Thread::multiply(low, kPhilox0, high0, low0);
    Thread::multiply(high0 ^ common_[0][0], kPhilox2, high2, low2);
    FASTNOISE_UNROLL
    for (int n = 0; n < N; ++n) {
      x[n][0] = high2 ^ common_[0][1];
      x[n][1] = low2;
      x[n][2] = low0 ^ common_[first + n][2];
      x[n][3] = common_[first + n][3];
    }
    FASTNOISE_UNROLL
    for (int round = 2; round < 10; ++round) philox_round<Thread>(x, keys_.k[round]);
  }

  static constexpr int kCount = Op::kWords ? Op::kWords : sizeof(Real) / 4;
  const RoundKeys& keys_;
  u32 common_[kCount][4];
};

template <class Table>
FASTNOISE_INLINE void block_values(const RoundKeys& keys, u64 stream, u64 block, Constants<Real> c,
                                   const Table& rows, Value* z) {
  Blocks(keys, stream, block).values(u32(block), c, rows, z);
}

template <class T>
FASTNOISE_INLINE Wide widen(T x) {
  if constexpr (sizeof x == 2 && dtype == kFloat16) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(x)));
    return wide;
  } else if constexpr (sizeof x == 2 && dtype == kBfloat16) {
    return from_bfloat16(x);
  } else {
    return x;
  }
}

template <class T>
FASTNOISE_INLINE Stored narrow(T x) {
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

// N aligned elements. The 16-bit floats go in pairs, which convert in one instruction.
template <int N>
struct Elements {
  static constexpr bool kPaired = dtype == kFloat16 || dtype == kBfloat16;
  Vector<u32, N * sizeof(Stored) / 4> words;

  __device__ Wide get(int j) const {
    if constexpr (dtype == kBfloat16) {
      return bit_cast<float>(j % 2 ? words.at[j / 2] & 0xFFFF0000u : words.at[j / 2] << 16);
    } else if constexpr (kPaired) {
      return widen(u16(words.at[j / 2] >> 16 * (j % 2)));
    } else {
      Stored x;
      memcpy(&x, words.at + j * sizeof x / 4, sizeof x);
      return x;
    }
  }

  template <class T>
  __device__ void set(const T* y) {
    if constexpr (kPaired) {
      FASTNOISE_UNROLL
      for (int j = 0; j < N / 2; ++j) words.at[j] = pair(y[2 * j], y[2 * j + 1]);
    } else if constexpr (sizeof(Stored) < 4) {
      constexpr int kEach = 4 / sizeof(Stored);
      FASTNOISE_UNROLL
      for (int j = 0; j < N / kEach; ++j, y += kEach) {
        if constexpr (kEach == 2) words.at[j] = __byte_perm(y[0], y[1], 0x5410);
        else words.at[j] = __byte_perm(bytes(y[0], y[1]), bytes(y[2], y[3]), 0x5410);
      }
    } else {
      Stored each[N];
      FASTNOISE_UNROLL
      for (int j = 0; j < N; ++j) each[j] = narrow(y[j]);
      memcpy(words.at, each, sizeof words);
    }
  }

  FASTNOISE_INLINE u32 bytes(u32 low, u32 high) { return __byte_perm(low, high, 0x40); }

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

// What an element's result may depend on besides its value. Each operation uses only some of them.
struct Arguments {
  Real scale, shift;  // Of a normal draw.
  Wide input, old;
};

template <class O = Op>
FASTNOISE_INLINE auto finish(Value z, Constants<Real> c, const Arguments& a) {
  if constexpr (O::kIsNormal) return O::finish(z, c, a.scale, O::kReadsOutput ? a.old : a.shift);
  else if constexpr (O::kReadsOutput) return O::finish(z, c, O::combine(c, a.input, a.old));
  else if constexpr (O::kInputs) return O::finish(z, c, a.input);
  else return O::finish(z, c);
}

// `arguments_of(k)` gives those of element k. Z is Value, or the Summed of sums.cuh.
template <int N, class Z, class ArgumentsOf>
FASTNOISE_INLINE Elements<N> finished(const Z* z, Constants<Real> c, ArgumentsOf arguments_of) {
  decltype(finish(*z, c, arguments_of(0))) y[N];
  FASTNOISE_UNROLL
  for (int k = 0; k < N; ++k) y[k] = finish(z[k], c, arguments_of(k));
  Elements<N> result;
  result.set(y);
  return result;
}

// The dense and the transposing kernel load at most one thing for each element, in the output's
// dtype: its input or its old value. This says whether they do.
constexpr bool kLoads = Op::kReadsOutput || Op::kInputs;

FASTNOISE_INLINE Arguments arguments_with(Constants<Real> c, Wide loaded) {
  return {c.rounded[Normal::kScale], c.rounded[Normal::kShift], loaded, loaded};
}

template <int N>
FASTNOISE_INLINE Elements<N> finished_with(const Value* z, Constants<Real> c,
                                           const Elements<N>& loaded) {
  return finished<N>(z, c, [&](int k) { return arguments_with(c, kLoads ? loaded.get(k) : 0); });
}

}  // namespace fastnoise
