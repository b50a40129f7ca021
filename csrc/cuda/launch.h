// Launches a loaded kernel. The driver is reached through pointers, so nothing of CUDA's is
// needed to build this.
#pragma once

#include <stddef.h>

#include "../job.h"

namespace fastnoise {

// Packed by fastnoise/_backends/cuda.py as nine 64-bit words.
struct CudaKernel {
  int (*get_context)(void** context);   // cuCtxGetCurrent
  int (*push_context)(void* context);   // cuCtxPushCurrent_v2
  int (*pop_context)(void** context);   // cuCtxPopCurrent_v2
  int (*launch)(void* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                u32 block_z, u32 shared_bytes, void* stream, void** params,
                void** extra);          // cuLaunchKernel
  void* context;
  void* function;
  u64 threads;  // In a block.
  u64 blocks;   // As many as the GPU holds at once.
  u64 chunk;    // The most tiles (dense) or Philox blocks (strided) that share one set-up.
};

// Both return a CUresult.
int launch(const CudaKernel&, void* stream, Dtype, const Draw&, const Span* spans, size_t count);
int launch(const CudaKernel&, void* stream, const Draw&, const View&);

}  // namespace fastnoise
