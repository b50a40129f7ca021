// Finds a thread's place in a view.
#pragma once

#include "device.cuh"

namespace fastnoise {

// Moves `at` to the start of an item's run, and returns the item's first block along it. An item
// covers `width` runs, side by side in dimension 0.
FASTNOISE_INLINE u32 locate(const StridedParams& p, u32 item, u32 width, Steps& at) {
  u32 along = 0;
  FASTNOISE_UNROLL
  for (int d = 0; d < kMaxDims; ++d) {
    if (d == p.view.ndim) break;
    const Divisor divisor = p.divisors[d];
    const u32 quotient = (__umulhi(item, divisor.multiplier) + item) >> divisor.shift;
    const u32 index = item - quotient * divisor.value;
    item = quotient;
    if (d == p.view.run) along = index;
    else advance(at, p.view.dims[d].steps, d ? index : index * width);
  }
  return along;
}

}  // namespace fastnoise
