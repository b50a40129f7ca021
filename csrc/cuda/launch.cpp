#include "launch.h"

#include <algorithm>

#include "params.h"

namespace fastnoise {
namespace {

// Fewer elements would not repay copying the table. The guard's window must reach this.
constexpr u64 kLeastTransposed = 4096;

u64 divide_up(u64 a, u64 b) { return (a + b - 1) / b; }

// The default stream means that of the current context, so one that the caller has chosen on this
// device, such as a green context, must stay. But a fresh thread has none, and the tensor's device
// need not be the current one.
int launch_in_context(const CudaKernel& kernel, const CudaKernel::Entry& entry, void* stream,
                      u64 blocks, void* params) {
  void* current = nullptr;
  if (const int error = kernel.get_context(&current)) return error;
  bool foreign = current != kernel.context;
  if (foreign && current) {
    int device = 0;
    if (const int error = kernel.get_device(&device)) return error;
    foreign = device != kernel.device;
  }
  if (const int error = foreign ? kernel.push_context(kernel.context) : 0) return error;
  const int error = kernel.launch(entry.kernel, u32(blocks), 1, 1, u32(entry.threads), 1, 1,
                                  u32(entry.shared_bytes), stream, &params, nullptr);
  const int pop_error = foreign ? kernel.pop_context(&current) : 0;
  return error ? error : pop_error;
}

Divisor divisor(u64 value) {
  u32 shift = 0;
  while (1ull << shift < value) ++shift;
  return {u32(value), u32((((1ull << shift) - value) << 32) / value + 1), shift};
}

// Whether every run starts a block, so that none needs an extra one at its end.
bool in_phase(const Draw& draw, const View& view) {
  u64 bits = draw.key.offset + view.start;
  for (int d = 0; d < view.ndim; ++d) bits |= d == view.run ? 0 : view.dims[d].steps.position;
  return !draw.keys && bits % 4 == 0;
}

// Whether neighbours in memory lie in different runs, all in one phase, and make aligned vectors.
bool transposes(const View& view, u64 bytes) {
  const Dim& inner = view.dims[0];
  if (view.run == 0 || inner.steps.out != 1 || inner.steps.position % 4) return false;
  u64 bits = view.address / bytes | inner.size, elements = 1, keys = 0;
  for (int d = 0; d < view.ndim; ++d) {
    bits |= d ? view.dims[d].steps.out : 0;
    keys |= view.dims[d].steps.key;
    elements *= view.dims[d].size;
  }
  return bits % columns(bytes) == 0 && !(keys | view.operands[0] | view.operands[1]) &&
         elements >= kLeastTransposed;
}

}  // namespace

int launch(const CudaKernel& kernel, void* stream, u32 blocks, u32 threads, void* params) {
  return launch_in_context(kernel, {kernel.main.kernel, threads}, stream, blocks, params);
}

int launch(const CudaKernel& kernel, void* stream, Dtype dtype, const Draw& draw, const Span* spans,
           size_t count) {
  const CudaKernel::Entry& entry = kernel.main;
  for (size_t done = 0; done < count; done += kMaxSpans) {
    DenseParams params{draw, u32(std::min<size_t>(count - done, kMaxSpans)), {}, {}};
    u64 tiles = 0;
    for (u32 s = 0; s < params.span_count; ++s) {
      const Span& span = params.spans[s] = spans[done + s];
      tiles += divide_up(span.address % kLine / element_bytes(dtype) + span.count, kernel.tile);
      params.tiles_until[s] = u32(tiles);
    }
    // Whole waves of blocks, each with as much as it may take, and a tile for four warps at least.
    const u64 waves = divide_up(tiles, entry.blocks * entry.threads / 32 * entry.chunk);
    const u64 blocks = std::min(divide_up(tiles, 4), waves * entry.blocks);
    if (const int error = launch_in_context(kernel, entry, stream, blocks, &params)) return error;
  }
  return 0;
}

int launch(const CudaKernel& kernel, void* stream, const Draw& draw, const View& view) {
  const bool transposing = kernel.transposing.kernel && transposes(view, kernel.element_bytes);
  const CudaKernel::Entry& entry = transposing ? kernel.transposing : kernel.main;
  StridedParams params{draw, view, view.dims[view.run], {}, 1, 0};
  Dim* const dims = params.view.dims;
  if (transposing) dims[0].size /= columns(kernel.element_bytes);
  const u64 run_blocks = divide_up(params.run.size + (in_phase(draw, view) ? 0 : 3), 4);
  u64 runs = 1;
  for (int d = 0; d < view.ndim; ++d) runs *= d == view.run ? 1 : dims[d].size;
  // Once the GPU is full, an item has several blocks and spreads its set-up over them. The
  // transposing kernel's threads stay, and each takes several items so that they finish together.
  const u64 each = runs * run_blocks / (entry.blocks * entry.threads * (transposing ? 8 : 1));
  const u64 at_once = kernel.tile / 128;  // A thread's blocks. Only a sum has more than one.
  u64 sharers = divide_up(run_blocks, std::clamp<u64>(each / at_once, 1, entry.chunk) * at_once);
  // A warp that writes along the run needs whole lines of it.
  if (view.run == 0) sharers = std::min(divide_up(sharers, 32) * 32, run_blocks);
  params.run_step = u32(4 * sharers);
  for (int d = 0; d < view.ndim; ++d) {
    params.divisors[d] = divisor(d == view.run ? sharers : dims[d].size);
    params.items *= params.divisors[d].value;
  }
  u64 blocks = divide_up(params.items, entry.threads);
  if (transposing) blocks = std::min(blocks, entry.blocks);
  return launch_in_context(kernel, entry, stream, blocks, &params);
}

}  // namespace fastnoise
