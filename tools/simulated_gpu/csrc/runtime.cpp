// The part of CUDA's runtime that torch calls. The library is preloaded, so these functions are
// found before those of libcudart.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <chrono>
#include <memory>

#include "device.h"

using namespace simulated;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
  Capture* capture = nullptr;  // The one in which it was recorded.
  Stream* stream = nullptr;
  std::shared_ptr<bool> done = std::make_shared<bool>(true);
  Clock::time_point time;

  Capture* open_capture() const { return capture && capture->open ? capture : nullptr; }
};

namespace {

std::atomic<int> open_captures;

cudaError_t report(int error) {
  if (error) this_thread().last_error = error;
  return cudaError_t(error);
}

template <class T, class Value>
cudaError_t give(T* out, Value value) {
  *out = T(value);
  return cudaSuccess;
}

cudaError_t invalidate(Capture* capture) {
  if (!capture) return cudaSuccess;
  capture->invalidated = true;
  return report(cudaErrorStreamCaptureUnsupported);
}

// For the "potentially unsafe" calls, by the rules of cudaThreadExchangeStreamCaptureMode.
cudaError_t refuse_during_capture() {
  const int mode = this_thread().capture_mode;
  if (!open_captures || mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (Stream* stream : all_streams()) {
    Capture* capture = stream->capture();
    if (!capture || capture->mode == cudaStreamCaptureModeRelaxed) continue;
    const bool global = mode == cudaStreamCaptureModeGlobal && capture->mode == mode;
    if (global || capture->thread == std::this_thread::get_id()) return invalidate(capture);
  }
  return cudaSuccess;
}

cudaError_t finish_device(int device) {
  for (Stream* stream : all_streams()) {
    if (const int error = stream->device == device ? stream->run_queue() : 0) return report(error);
  }
  return cudaSuccess;
}

cudaError_t submit(cudaStream_t stream, Work work) {
  start_context();
  return this_thread().dry_run ? cudaSuccess : report(stream_of(stream).submit(std::move(work)));
}

// One of torch's own kernels, which nothing here can run.
cudaError_t launch_of_torch() {
  start_context();
  ++launches;
  if (this_thread().dry_run) return cudaSuccess;
  fputs("simulated GPU: a kernel of torch's was launched outside any operator\n", stderr);
  return report(cudaErrorNotSupported);
}

int not_supported() { return cudaErrorNotSupported; }

}  // namespace

#define DOES_NOTHING(name, ...) \
  cudaError_t name(__VA_ARGS__) { return cudaSuccess; }

extern "C" {

// Devices and errors.

cudaError_t cudaGetDeviceCount(int* out) {
  *out = device_count();
  return report(*out ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* out) { return give(out, current_device()); }
cudaError_t cudaDriverGetVersion(int* out) { return give(out, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* out) { return give(out, CUDART_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* out, int, int) { return give(out, false); }
cudaError_t cudaPeekAtLastError() { return cudaError_t(this_thread().last_error); }

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  this_thread().last_error = 0;
  return error;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) return report(cudaErrorInvalidDevice);
  this_thread().context() = &contexts[device];
  start_context();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int device) {
  if (!is_device(device)) return report(cudaErrorInvalidDevice);
  return give(out, device_attribute(attribute, device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  if (!is_device(device)) return report(cudaErrorInvalidDevice);
  const auto get = [=](int attribute) { return device_attribute(attribute, device); };
  *out = {};
  strcpy(out->name, "Simulated GPU");
  out->uuid.bytes[0] = char(device);
  out->totalGlobalMem = kMemoryBytes;
  out->unifiedAddressing = true;
  out->major = get(cudaDevAttrComputeCapabilityMajor);
  out->minor = get(cudaDevAttrComputeCapabilityMinor);
  out->multiProcessorCount = get(cudaDevAttrMultiProcessorCount);
  out->warpSize = get(cudaDevAttrWarpSize);
  out->maxThreadsPerBlock = get(cudaDevAttrMaxThreadsPerBlock);
  for (int axis = 0; axis < 3; ++axis) {
    out->maxThreadsDim[axis] = get(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = get(cudaDevAttrMaxGridDimX + axis);
  }
  out->maxThreadsPerMultiProcessor = get(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->maxBlocksPerMultiProcessor = get(cudaDevAttrMaxBlocksPerMultiprocessor);
  out->regsPerBlock = get(cudaDevAttrMaxRegistersPerBlock);
  out->regsPerMultiprocessor = get(cudaDevAttrMaxRegistersPerMultiprocessor);
  out->sharedMemPerBlock = get(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->l2CacheSize = get(cudaDevAttrL2CacheSize);
  out->memoryBusWidth = get(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  void* const found = dlsym(RTLD_DEFAULT, name);
  return give(out, found ? found : reinterpret_cast<void*>(not_supported));
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kMemoryBytes;
  return give(free, kMemoryBytes - bytes_in_use(start_context()));
}

cudaError_t cudaMalloc(void** out, size_t bytes) {
  if (const cudaError_t error = refuse_during_capture()) return error;
  *out = allocate(start_context(), bytes);
  return report(*out ? cudaSuccess : cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* address) {
  start_context();
  if (const cudaError_t error = refuse_during_capture()) return error;
  const cudaError_t error = finish_device(device_of(address));
  release(address);
  return error;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  pin(address, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  unpin(address);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) {
  start_context();
  if (const cudaError_t error = refuse_during_capture()) return error;
  if (posix_memalign(out, 4096, bytes)) return report(cudaErrorMemoryAllocation);
  return cudaHostRegister(*out, bytes, 0);
}

cudaError_t cudaFreeHost(void* address) {
  unpin(address);
  free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  *out = {};
  out->devicePointer = const_cast<void*>(address);
  if (device_of(address) < 0) {
    return give(&out->type, is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered);
  }
  out->device = device_of(address);
  return give(&out->type, cudaMemoryTypeDevice);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (this_thread().dry_run && device_of(to) < 0) {  // No kernel has computed the real values.
    memset(to, 0, bytes);
    this_thread().dry_run_read_back = true;
  }
  // The caller may free or read pageable memory as soon as this returns.
  const auto is_pageable = [](const void* at) { return device_of(at) < 0 && !is_pinned(at); };
  if (stream_of(stream).held && (is_pageable(to) || is_pageable(from))) {
    if (const int error = stream_of(stream).run_queue()) return report(error);
  }
  return submit(stream, [=] { return memmove(bytes_at(to), bytes_at(from), bytes), 0; });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = cudaStreamSynchronize(nullptr)) return error;
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return submit(stream, [=] { return memset(bytes_at(to), value, bytes), 0; });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

// Streams and events.

cudaError_t cudaStreamCreate(cudaStream_t* out) { return give(out, &new_stream()); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreate(out); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  return cudaStreamCreate(out);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* out) { return give(out, 0); }
DOES_NOTHING(cudaStreamDestroy, cudaStream_t)

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (const cudaError_t error = invalidate(stream_of(stream).capture())) return error;
  if (const cudaError_t error = refuse_during_capture()) return error;
  return stream_of(stream).held ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  start_context();
  ++waits;
  const cudaError_t state = cudaStreamQuery(stream);
  return state == cudaErrorNotReady ? report(stream_of(stream).run_queue()) : state;
}

cudaError_t cudaDeviceSynchronize() {
  const int device = start_context();
  ++waits;
  for (Stream* stream : all_streams()) {
    if (stream->device == device && stream->capture()) return invalidate(stream->capture());
  }
  return finish_device(device);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return submit(stream, [=] { return function(data), 0; });
}

cudaError_t cudaEventCreate(cudaEvent_t* out) { return give(out, new CUevent_st); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Stream& stream = stream_of(handle);
  *event = {stream.capture(), &stream, std::make_shared<bool>(stream.capture()), Clock::now()};
  return report(stream.submit([done = event->done] { return *done = true, 0; }));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (const cudaError_t error = invalidate(event->open_capture())) return error;
  if (const cudaError_t error = refuse_during_capture()) return error;
  return *event->done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ++waits;
  const cudaError_t state = cudaEventQuery(event);
  return state == cudaErrorNotReady ? report(event->stream->run_queue(event->done.get())) : state;
}

cudaError_t cudaEventElapsedTime(float* out, cudaEvent_t start, cudaEvent_t end) {
  return give(out, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Stream& stream = stream_of(handle);
  if (Capture* capture = event->open_capture()) {  // The stream joins it, if it can be captured.
    if (&stream == &stream_of(nullptr)) return invalidate(capture);
    stream.last_capture = capture;
  } else if (!*event->done) {
    stream.held = true;
    stream.submit([other = event->stream, done = event->done] {
      return other->run_queue(done.get());
    });
  }
  return cudaSuccess;
}

// Graphs. One is its own executable form.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  const int before = this_thread().capture_mode;
  this_thread().capture_mode = *mode;
  return give(mode, before);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static std::atomic<unsigned long long> last_id;
  Stream& stream = stream_of(handle);
  if (&stream == &stream_of(nullptr)) return report(cudaErrorStreamCaptureUnsupported);
  if (stream.capture()) return report(cudaErrorIllegalState);
  stream.last_capture = new Capture{++last_id, mode, std::this_thread::get_id()};
  ++open_captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  Capture* const capture = stream_of(stream).capture();
  if (!capture) return report(cudaErrorIllegalState);
  capture->open = false;
  --open_captures;
  give(out, capture->invalidated ? nullptr : capture->graph);
  return report(capture->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
  const Capture* capture = stream_of(stream).capture();
  return give(out, !capture               ? cudaStreamCaptureStatusNone
                   : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                          : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  if (const Capture* capture = stream_of(stream).capture()) {
    if (id) give(id, capture->id);
    if (graph) give(graph, capture->graph);
  }
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                          unsigned long long) {
  return give(out, graph);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, reinterpret_cast<Graph*>(graph)->size());
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  ++launches;
  return submit(stream, [=] {
    for (const Work& node : *reinterpret_cast<Graph*>(graph)) {
      if (const int error = node()) return error;
    }
    return 0;
  });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* out, void*, cudaHostFn_t, unsigned, unsigned) {
  return give(out, nullptr);
}
DOES_NOTHING(cudaGraphRetainUserObject, cudaGraph_t, cudaUserObject_t, unsigned, unsigned)
DOES_NOTHING(cudaUserObjectRelease, cudaUserObject_t, unsigned)
DOES_NOTHING(cudaGraphDestroy, cudaGraph_t)
DOES_NOTHING(cudaGraphExecDestroy, cudaGraphExec_t)

// torch's kernels, which it launches in three ways.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch_of_torch();
}
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch_of_torch();
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return launch_of_torch();
}
cudaError_t __cudaGetKernel(cudaKernel_t* out, const void* function) { return give(out, function); }
DOES_NOTHING(__cudaPushCallConfiguration, dim3, dim3, size_t, void*)
DOES_NOTHING(__cudaPopCallConfiguration, dim3*, dim3*, size_t*, void*)
DOES_NOTHING(cudaFuncSetAttribute, const void*, cudaFuncAttribute, int)

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = kArch;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void*, int,
                                                                   size_t, unsigned) {
  return give(out, 1);
}

// NVIDIA's libraries refuse to start, and operators.cpp then leaves the whole operator to the CPU.
int cublasCreate_v2() { return 1; }
int cublasLtCreate() { return 1; }
int cusolverDnCreate() { return 1; }

}  // extern "C"
