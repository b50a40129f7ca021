// What a kernel is asked to do. Mirrors fastnoise/_backends/job.py.
// NVRTC compiles this file too, so it includes no system header.
#pragma once

#if defined(__CUDACC__)
#define FASTNOISE_METHOD __device__ __forceinline__
#define FASTNOISE_UNROLL _Pragma("unroll")
#elif defined(_MSC_VER)
#define FASTNOISE_METHOD __forceinline
#define FASTNOISE_UNROLL
#else
#define FASTNOISE_METHOD inline __attribute__((always_inline))
#define FASTNOISE_UNROLL _Pragma("GCC unroll 16")
#endif
// Internal linkage matters on the CPU: this code is compiled once for each instruction set, and
// the linker must not pick the AVX-512 copy for everyone.
#define FASTNOISE_INLINE static FASTNOISE_METHOD

namespace fastnoise {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;

// An integer one stands for any dtype of its size.
enum Dtype { kFloat16, kBfloat16, kFloat32, kFloat64, kInt64, kInt32, kInt16, kInt8, kDtypeCount };
constexpr u32 kFloats = 1 << kFloat16 | 1 << kBfloat16 | 1 << kFloat32 | 1 << kFloat64;
constexpr u32 kInts = 1 << kInt64 | 1 << kInt32 | 1 << kInt16 | 1 << kInt8;
// The most that an operation has of rounded constants, of exact ones, and of operands.
constexpr int kConstants = 9, kMostIntegers = 2, kMostOperands = 2;

constexpr int kMaxDims = 8;
constexpr u64 kMaxViewElements = 1 << 29;  // So that a GPU indexes a view in 32 bits.

FASTNOISE_INLINE constexpr u64 element_bytes(Dtype dtype) {
  if (dtype >= kInt64) return 8 >> (dtype - kInt64);
  return dtype < kFloat32 ? 2 : dtype == kFloat32 ? 4 : 8;
}

struct Key {
  u64 seed, stream, offset;
};

// Contiguous elements at consecutive positions. `start` counts from the key's offset.
struct Span {
  u64 address, start, count;
};

// One step along a dimension moves this far in each array (in elements), and in the stream.
struct Steps {
  u64 out, position, key, operands[kMostOperands];
};

FASTNOISE_INLINE void advance(Steps& at, const Steps& step, u64 times) {
  at.out += times * step.out;
  at.position += times * step.position;
  at.key += times * step.key;
  at.operands[0] += times * step.operands[0];
  at.operands[1] += times * step.operands[1];
}

struct Dim {
  u64 size;
  Steps steps;
};

// Any view. Dimensions are in order of memory stride, smallest first. Along dimension `run`,
// positions are consecutive and the key is fixed.
struct View {
  u64 address, start;
  u64 operands[kMostOperands];  // Addresses of the tensors that the operation reads, or 0.
  i32 ndim, run;
  Dim dims[kMaxDims];
};

struct Draw {
  Key key;
  u64 keys;  // Address of keys in the device's memory that replace `key`, or 0.
  union {    // The rounded constants, in the working type.
    float f32[kConstants];
    double f64[kConstants];
  };
  u64 integers[kMostIntegers] = {};  // The exact constants.
  // For a span, the bytes from each element to its input, modulo 2^64. A GPU is given only
  // multiples of 16, so that both are aligned alike.
  u64 to_input = 0;

  // Call it in IEEE mode. Volatile, so that the conversion cannot move out from under the mode.
  void set(Dtype working, int constant, volatile double value) {
    if (working == kFloat64) f64[constant] = value;
    else const_cast<volatile float&>(f32[constant]) = float(value);
  }
};

}  // namespace fastnoise
