// Stochastic rounding of a float32 to a 16-bit dtype. A float32 output gets the value itself.
#pragma once

#include "operation.h"

namespace fastnoise {
namespace {

struct Round : Operation {
  static constexpr char kName[] = "round";
  static constexpr u64 kSalt = 0x9F50705AD87A978C;
  static constexpr u32 kDtypes = 1 << kFloat16 | 1 << kBfloat16 | 1 << kFloat32, kWords = 1;
  static constexpr int kInputs = 1;
  static constexpr bool kDense = false;

  // Clears x's low bits. It first adds random ones, which carry into the bits that stay exactly
  // when w's top bits are less than the dropped ones.
  template <int dropped>
  FASTNOISE_INLINE float shortened(u32 w, float x) {
    return bit_cast<float>((bit_cast<u32>(x) + (~w >> (32 - dropped))) >> dropped << dropped);
  }

  FASTNOISE_INLINE u32 from_words(u32 w, u32, u32, const u64*) { return w; }

  // The dtype holds the result, so the kernel's own rounding changes only what overflows.
  FASTNOISE_INLINE float finish(u32 w, Constants<float> c, float x) {
    if (c.dtype == kFloat32) return x;
    if (c.dtype == kBfloat16) return x != x ? bit_cast<float>(0x7FC00000u) : shortened<16>(w, x);
    // What is subnormal in float16 is rounded as a number of its least steps, 2^-24. A mask chooses
    // between the two ways, because with conditionals GCC does not vectorise the loop.
    const u32 is_small = 0 - u32(fabsf(x) < 0x1p-14f), sign = bit_cast<u32>(x) & 0x80000000u;
    const float steps = bit_cast<float>(bit_cast<u32>(fabsf(x)) & is_small) * 0x1p24f;
    const i32 whole = i32(steps), above = i32((steps - float(whole)) * 0x1p31f);
    const u32 small = bit_cast<u32>(float(whole + (i32(w >> 1) < above)) * 0x1p-24f) | sign;
    const u32 large = bit_cast<u32>(x != x ? x : shortened<13>(w, x));
    return bit_cast<float>((small & is_small) | (large & ~is_small));
  }
};

// These round old + alpha * other, where `other` is float32 or has the output's dtype.
struct AddRound32 : Round {
  static constexpr char kName[] = "add_round32";
  static constexpr bool kReadsOutput = true;
  enum { kAlpha };

  FASTNOISE_INLINE float combine(Constants<float> c, float other, float old) {
    return fused(c.rounded[kAlpha], other, old);
  }
};

struct AddRound16 : AddRound32 {
  static constexpr char kName[] = "add_round16";
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype dtype, int) { return dtype; }
};

}  // namespace
}  // namespace fastnoise
