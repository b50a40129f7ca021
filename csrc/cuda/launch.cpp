#include "launch.h"

#include <algorithm>

#include "params.h"

namespace fastnoise {
namespace {

u64 divide_up(u64 a, u64 b) { return (a + b - 1) / b; }

// A fresh thread has no context, and the tensor's device need not be the current one.
int launch_in_context(const CudaKernel& kernel, void* stream, u64 blocks, void* params) {
  void* current = nullptr;
  if (const int error = kernel.get_context(&current)) return error;
  const bool foreign = current != kernel.context;
  if (const int error = foreign ? kernel.push_context(kernel.context) : 0) return error;
  const int error = kernel.launch(kernel.function, u32(blocks), 1, 1, u32(kernel.threads), 1, 1, 0,
                                  stream, &params, nullptr);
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

}  // namespace

int launch(const CudaKernel& kernel, void* stream, Dtype dtype, const Draw& draw, const Span* spans,
           size_t count) {
  const u64 bytes = element_bytes(dtype);
  const u64 tile = 32 * 4 * (bytes == 8 ? kTileBlocks<8> : kTileBlocks<4>);
  const auto tiles = [&](const Span& span) {
    return divide_up(span.address % kLine / bytes + span.count, tile);
  };
  for (size_t done = 0; done < count; done += kMaxSpans) {
    DenseParams params{draw, u32(std::min<size_t>(count - done, kMaxSpans)), 0, {}, {}};
    u64 total = 0, chunks = 0;
    for (u32 s = 0; s < params.span_count; ++s) total += tiles(params.spans[s] = spans[done + s]);
    // Give every warp the same number of chunks, each as long as it may be.
    const u64 warps = kernel.blocks * kernel.threads / 32;
    params.chunk_tiles = u32(divide_up(total, warps * divide_up(total, warps * kernel.chunk)));
    for (u32 s = 0; s < params.span_count; ++s) {
      params.chunks_until[s] = u32(chunks += divide_up(tiles(params.spans[s]), params.chunk_tiles));
    }
    const u64 blocks = std::min(divide_up(chunks, 4), kernel.blocks);
    if (const int error = launch_in_context(kernel, stream, blocks, &params)) return error;
  }
  return 0;
}

int launch(const CudaKernel& kernel, void* stream, const Draw& draw, const View& view) {
  StridedParams params{draw, view, view.dims[view.run], {}, 1, 0};
  const u64 run_blocks = divide_up(params.run.size + (in_phase(draw, view) ? 0 : 3), 4);
  u64 runs = 1;
  for (int d = 0; d < view.ndim; ++d) runs *= d == view.run ? 1 : view.dims[d].size;
  // Once the GPU is full, a thread takes several blocks and spreads its set-up over them.
  const u64 each = runs * run_blocks / (kernel.blocks * kernel.threads);
  u64 sharers = divide_up(run_blocks, std::clamp<u64>(each, 1, kernel.chunk));
  // A warp that writes along the run needs whole lines of it.
  if (view.run == 0) sharers = std::min(divide_up(sharers, 32) * 32, run_blocks);
  params.run_step = u32(4 * sharers);
  for (int d = 0; d < view.ndim; ++d) {
    params.divisors[d] = divisor(d == view.run ? sharers : view.dims[d].size);
    params.items *= params.divisors[d].value;
  }
  return launch_in_context(kernel, stream, divide_up(params.items, kernel.threads), &params);
}

}  // namespace fastnoise
