// Stochastic rounding of a float32 to a 16-bit dtype.
#pragma once

#include "operation.h"

namespace fastnoise {
namespace {

struct Round : Operation {
  static constexpr char kName[] = "round";
  static constexpr u64 kSalt = 0x9F50705AD87A978C;
  static constexpr u32 kDtypes = 1 << kFloat16 | 1 << kBfloat16, kWords = 1, kIntegers = 1;
  static constexpr bool kShifts = true, kInput = true, kDense = false;
  enum { kIsFloat16 };

  // The sum carries just where w's top bits are less than those that are dropped.
  template <int dropped>
  FASTNOISE_INLINE float shortened(u32 w, float x) {
    return bit_cast<float>((bit_cast<u32>(x) + (~w >> (32 - dropped))) >> dropped << dropped);
  }

  FASTNOISE_INLINE u32 from_words(u32 w, u32, u32, const u64*) { return w; }

  // The dtype holds the result, so the kernel's own rounding changes only what overflows.
  FASTNOISE_INLINE float finish(u32 w, float, float x, const u64* c) {
    if (!c[kIsFloat16]) return x != x ? bit_cast<float>(0x7FC00000u) : shortened<16>(w, x);
    const float size = fabsf(x), steps = (size < 0x1p-14f ? size : 0) * 0x1p24f;  // If subnormal.
    const i32 whole = i32(steps), above = i32((steps - float(whole)) * 0x1p31f);
    const float small = float(whole + (i32(w >> 1) < above)) * 0x1p-24f;
    const u32 sign = bit_cast<u32>(x) & 0x80000000u;
    return size < 0x1p-14f ? bit_cast<float>(bit_cast<u32>(small) | sign)
           : x != x        ? x
                           : shortened<13>(w, x);
  }
};

// These round the output's old value plus the scale times the input.
struct AddRound32 : Round {
  static constexpr char kName[] = "add_round32";
  static constexpr bool kReadsOutput = true;
};

struct AddRound16 : AddRound32 {
  static constexpr char kName[] = "add_round16";
  FASTNOISE_INLINE constexpr Dtype shift_type(Dtype dtype) { return dtype; }
};

}  // namespace
}  // namespace fastnoise
