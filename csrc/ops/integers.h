// Integers in a range. They wrap, so a kernel serves every integer dtype of its size.
#pragma once

#include "operation.h"

namespace fastnoise {
namespace {

struct Integers : Operation {
  static constexpr char kName[] = "integers";
  static constexpr u64 kSalt = 0xB64A67344DCDC73B;
  static constexpr u32 kDtypes = kInts, kWords = 3, kIntegers = 2;
  enum { kLow, kLast };  // The range R is kLast + 1, which may be 2^64.

  // Only an 8-byte dtype has a wide range. With a narrow one, h is not read.
  FASTNOISE_INLINE bool is_wide(const u64* c) { return c[kLast] >> 32; }
  FASTNOISE_INLINE u64 times_range(u32 word, const u64* c) {
    return u64(word) * u32(c[kLast]) + word;
  }
  FASTNOISE_INLINE u64 narrow(u32 w, u32 v, const u64* c) {
    return c[kLow] + ((times_range(w, c) + (times_range(v, c) >> 32)) >> 32);
  }
  // (R * word + carry) >> 32, from 32-bit products, which vectorise. No sum can overflow.
  FASTNOISE_INLINE u64 carried(u32 word, u64 carry, const u64* c) {
    const u64 low = times_range(word, c) + (carry & 0xFFFFFFFF);
    return u64(word) * u32(c[kLast] >> 32) + (carry >> 32) + (low >> 32);
  }
  FASTNOISE_INLINE u64 wide(u32 w, u32 v, u32 h, const u64* c) {
    return c[kLow] + carried(w, carried(v, carried(h, 0, c), c), c);
  }

  // Whether the last word can carry into the result. If not, 0 may stand for it.
  FASTNOISE_INLINE bool narrow_needs_v(u32 w, const u64* c) {
    return u32(c[kLast] + 1) * w > ~u32(c[kLast]);
  }
  FASTNOISE_INLINE bool wide_needs_h(u32 w, u32 v, const u64* c) {
    return (c[kLast] + 1) * (u64(w) << 32 | v) > ~c[kLast];
  }

  FASTNOISE_INLINE u64 from_words(u32 w, u32 v, u32 h, const u64* c) {
    return is_wide(c) ? wide(w, v, h, c) : narrow(w, v, c);
  }
  template <class Real>
  FASTNOISE_INLINE u64 finish(u64 value, Constants<Real>) {
    return value;
  }
};

}  // namespace
}  // namespace fastnoise
