// Reads, writes and prefetches the elements of tensors, given their addresses as integers.
#pragma once

#include <string.h>

#include "cpu.h"
#include "hints.h"

#if FASTNOISE_X86 && !defined(__GNUC__)
#include <xmmintrin.h>
#endif

namespace fastnoise {
namespace {

// These two use memcpy, since a tensor over a byte buffer need not be aligned to its elements.
template <class T>
FASTNOISE_INLINE T load(u64 address, u64 index) {
  T value;
  memcpy(&value, reinterpret_cast<const char*>(address) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
FASTNOISE_INLINE void store(u64 address, u64 index, T value) {
  memcpy(reinterpret_cast<char*>(address) + index * sizeof value, &value, sizeof value);
}

// These two copy between a buffer and n elements that are `stride` apart.
template <class T>
FASTNOISE_ONCE void gather(T* __restrict buffer, u64 address, u64 stride, int n) {
  if (stride == 0) {
    const T value = load<T>(address, 0);
    for (int i = 0; i < n; ++i) buffer[i] = value;
    return;
  }
  FASTNOISE_IN_ORDER
  for (; n >= 4; n -= 4, address += 4 * stride * sizeof(T)) {
    for (u64 j = 0; j < 4; ++j) *buffer++ = load<T>(address, j * stride);
  }
  for (u64 j = 0; j < u64(n & 3); ++j) buffer[j] = load<T>(address, j * stride);
}

template <class T>
FASTNOISE_ONCE void scatter(const T* __restrict buffer, u64 address, u64 stride, int n) {
  FASTNOISE_IN_ORDER
  for (; n >= 4; n -= 4, address += 4 * stride * sizeof(T)) {
    for (u64 j = 0; j < 4; ++j) store(address, j * stride, *buffer++);
  }
  for (u64 j = 0; j < u64(n & 3); ++j) store(address, j * stride, buffer[j]);
}

// An address at which those elements are contiguous: their own, or else that of a copy in `buffer`.
template <class T>
FASTNOISE_INLINE u64 contiguous(T* buffer, u64 address, u64 stride, int n) {
  if (stride == 1) return address;
  gather(buffer, address, stride, n);
  return reinterpret_cast<u64>(buffer);
}

FASTNOISE_INLINE void prefetch(u64 address, u64 bytes) {
  FASTNOISE_IN_ORDER
  for (u64 line = 0; line < bytes; line += 64) {
    [[maybe_unused]] const char* const at = reinterpret_cast<const char*>(address + line);
#if defined(__GNUC__)
    __builtin_prefetch(at);
#elif FASTNOISE_X86
    _mm_prefetch(at, _MM_HINT_T0);
#endif
  }
}

// Prefetches one row of a tile. It is unrolled, because prefetches in a loop stall a Zen 4 for
// twice as long.
template <class T>
FASTNOISE_INLINE void prefetch_row(u64 address) {
  FASTNOISE_UNROLL
  for (u64 line = 0; line < kTileWidth * sizeof(T); line += 64) prefetch(address + line, 1);
}

}  // namespace
}  // namespace fastnoise
