#pragma once

#include "../job.h"

namespace fastnoise {

// Replaces the keys by their indices in ascending order of key, with ties in order of index.
// Uniform keys take linear time and six more bytes each. No keys take more than n log n.
void argsort(i64* keys, u32 count, int threads);

}  // namespace fastnoise
