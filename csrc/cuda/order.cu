// The stable order of 64-bit keys that are spread evenly, as a permutation's are. Their top bits
// sort them into buckets of about one key, so two passes do what takes a radix sort eight.
#include "../job.h"

namespace fastnoise {

// A bucket is a list that starts in `heads` and goes on in `links`. Both hold an index plus 1, or
// 0 at the end. A list's order varies from run to run, and does not matter.
struct OrderParams {
  const i64* keys;
  u32 *heads, *counts, *links;
  i64* order;
  u64 size, shift;
};

FASTNOISE_INLINE u32 bucket(const OrderParams& p, i64 key) {
  return u32((key ^ 1ull << 63) >> p.shift);
}

extern "C" __global__ void fastnoise_link(const OrderParams p) {
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.size) return;
  const u32 b = bucket(p, p.keys[i]);
  atomicAdd(p.counts + b, 1);
  p.links[i] = atomicExch(p.heads + b, i + 1);
}

// By now each count includes those before it.
extern "C" __global__ void fastnoise_rank(const OrderParams p) {
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.size) return;
  const i64 key = p.keys[i];
  const u32 b = bucket(p, key);
  u32 rank = b ? p.counts[b - 1] : 0;
  for (u32 next = p.heads[b]; next; next = p.links[next - 1]) {
    const i64 other = p.keys[next - 1];
    rank += other < key || (other == key && next - 1 < i);
  }
  p.order[rank] = i;
}

}  // namespace fastnoise
