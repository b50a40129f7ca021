#pragma once

#include "ieee.h"

namespace fastnoise {

using RangeBody = void (*)(const void* context, u64 begin, u64 end);
// The part of parallel_for that starts threads. Call parallel_for instead.
void run_in_parallel(int threads, u64 count, u64 weight, RangeBody body, const void* context);

// Fewer elements than this are not worth waking a second thread, or releasing the GIL.
constexpr u64 kSerialElements = 1 << 15;

// Calls body(begin, end) on ranges that cover the items [0, count), on up to `threads` threads, and
// with IEEE's default rounding and subnormals. One item is as much work as `weight` elements.
template <class Body>
void parallel_for(int threads, u64 count, u64 weight, const Body& body) {
  const RangeBody call = [](const void* context, u64 begin, u64 end) {
    IeeeMode mode;
    (*static_cast<const Body*>(context))(begin, end);
  };
  if (threads < 2 || count * weight < kSerialElements) return call(&body, 0, count);
  run_in_parallel(threads, count, weight, call, &body);
}

// Asks for huge pages under a large new allocation, whose first fill is mostly page faults.
void advise_huge_pages(u64 address, u64 bytes);

}  // namespace fastnoise
