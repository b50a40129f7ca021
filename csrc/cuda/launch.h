// Launches a loaded kernel. The driver is reached through pointers, so nothing of CUDA's is
// needed to build this.
#pragma once

#include <stddef.h>

#include "../job.h"

namespace fastnoise {

// Packed by fastnoise/_backends/cuda/__init__.py as 64-bit words.
struct CudaKernel {
  struct Entry {
    void* kernel;  // A CUkernel, which runs in whichever context its stream belongs to.
    u64 threads, shared_bytes;  // Of a block.
    u64 blocks;                 // As many as the GPU holds at once.
    u64 chunk;                  // The most turns that a thread takes on one set-up.
  };

  int (*get_context)(void** context);   // cuCtxGetCurrent
  int (*get_device)(int* device);       // cuCtxGetDevice
  int (*push_context)(void* context);   // cuCtxPushCurrent_v2
  int (*pop_context)(void** context);   // cuCtxPopCurrent_v2
  int (*launch)(void* kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                u32 block_z, u32 shared_bytes, void* stream, void** params,
                void** extra);          // cuLaunchKernel
  i64 device;
  void* context;  // The device's primary one.
  u64 element_bytes;
  u64 tile;  // The elements that a warp computes at once.
  Entry main;
  Entry transposing;  // All 0 if there is none.
};

// These return a CUresult. The first launches `main` with parameters that the caller has made.
int launch(const CudaKernel&, void* stream, u32 blocks, u32 threads, void* params);
int launch(const CudaKernel&, void* stream, Dtype, const Draw&, const Span* spans, size_t count);
int launch(const CudaKernel&, void* stream, const Draw&, const View&);

}  // namespace fastnoise
