// A tensor as the planner sees it, and what follows from its shape and strides.
#pragma once

#include <algorithm>
#include <vector>

#include "../job.h"

namespace fastnoise {

// One of torch's dtypes. Bool and the unsigned types count as the signed one of their size, and a
// complex element is two real parts.
struct Type {
  Dtype dtype;
  u32 parts;
};
// In the order of TYPES in fastnoise/_backends/job.py. A Dtype is also its own place here.
constexpr Type kTypes[] = {{kFloat16, 1}, {kBfloat16, 1}, {kFloat32, 1}, {kFloat64, 1},
                           {kInt64, 1},   {kInt32, 1},    {kInt16, 1},   {kInt8, 1},
                           {kInt8, 1},    {kInt8, 1},     {kInt16, 1},   {kInt32, 1},
                           {kInt64, 1},   {kFloat32, 2},  {kFloat64, 2}};
constexpr int kTypeCount = sizeof kTypes / sizeof *kTypes;

constexpr int kCpu = -1;  // Any other device is a GPU's index.

// Dimensions of size 1 are left out, so a tensor has fewer than 64. Two more may be added.
constexpr int kMostDims = 66;

struct Layout {
  u64 address;
  int type, device, ndim;  // `type` is a place in kTypes.
  const i64 *sizes, *strides;

  // `measure` sets the rest.
  u64 item_bytes, count;
  u64 reach;  // The elements from the first to the last, gaps included.
  bool contiguous;

  void measure(u64 bytes) {
    item_bytes = bytes, count = reach = 1, contiguous = true;
    for (int d = ndim; d--; count *= u64(sizes[d])) {
      contiguous &= sizes[d] == 1 || u64(strides[d]) == count;
      reach += u64(sizes[d] - 1) * u64(strides[d]);
    }
  }
  void measure() { measure(element_bytes(dtype()) * parts()); }

  Dtype dtype() const { return kTypes[type].dtype; }
  u64 parts() const { return kTypes[type].parts; }
  u64 positions() const { return count * parts(); }
  u64 end() const { return address + reach * item_bytes; }

  // Whether a storage holds all of its elements. FSDP, for one, frees the storage of live tensors.
  bool is_backed(u64 storage_offset, u64 storage_bytes) const {
    return address != storage_offset * item_bytes &&
           (storage_offset + reach) * item_bytes <= storage_bytes;
  }

  bool broadcasts_to(const Layout& out) const {
    for (int d = 0, lead = out.ndim - ndim; lead >= 0 && d < ndim; ++d) {
      if (sizes[d] != 1 && sizes[d] != out.sizes[lead + d]) return false;
    }
    return ndim <= out.ndim;
  }

  // Its stride along dimension `d` of a tensor that it broadcasts to.
  u64 stride_in(const Layout& out, int d) const {
    d -= out.ndim - ndim;
    return d < 0 || sizes[d] == 1 ? 0 : u64(strides[d]);
  }

  // Whether, once broadcast, its elements lie as far apart as those of `out` do.
  bool lies_like(const Layout& out) const {
    for (int d = 0; d < out.ndim; ++d) {
      if (stride_in(out, d) != out.stride_in(out, d)) return false;
    }
    return item_bytes == out.item_bytes;
  }
};

inline void sort_by_stride(Dim* dims, int count) {
  std::sort(dims, dims + count, [](auto& a, auto& b) { return a.steps.out < b.steps.out; });
}

// Whether two elements have one address. The dimensions are sorted, and none has size 1.
inline bool shares_memory(const Dim* dims, int count) {
  // A dimension is tangled if its stride does not step past all that the smaller ones reach.
  int tangled = 0;
  u64 reach = 1, elements = 1;
  bool crowded = false;
  for (int d = 0; d < count; ++d) {
    if (dims[d].steps.out < reach) tangled = d + 1;
    reach += (dims[d].size - 1) * dims[d].steps.out, elements *= dims[d].size;
    crowded |= elements > reach;
  }
  if (!tangled || crowded) return crowded;
  // Only as_strided interleaves dimensions. List their addresses.
  std::vector<u64> offsets{0};
  for (int d = 0; d < tangled; ++d) {
    for (size_t i = 0, more = offsets.size() * (dims[d].size - 1); i < more; ++i) {
      offsets.push_back(offsets[i] + dims[d].steps.out);
    }
  }
  std::sort(offsets.begin(), offsets.end());
  return std::adjacent_find(offsets.begin(), offsets.end()) != offsets.end();
}

}  // namespace fastnoise
