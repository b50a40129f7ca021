// The part of CUDA's driver that torch, Triton and fastnoise call. Contexts are kept here, because
// the runtime shares them. Whatever concerns a kernel's code is passed on to driver.py.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <string>

#include "device.h"

using namespace simulated;

namespace {

auto& handlers = *new std::map<std::string, void*>;

template <class T, class Value>
CUresult give(T* out, Value value) {
  *out = T(value);
  return CUDA_SUCCESS;
}

template <class... Arguments>
CUresult in_python(const char* name, Arguments... arguments) {
  const auto found = handlers.find(name);
  if (found == handlers.end()) return CUDA_ERROR_NOT_INITIALIZED;  // torch has not been imported.
  return reinterpret_cast<CUresult (*)(Arguments...)>(found->second)(arguments...);
}

}  // namespace

extern "C" {

void simulated_set_handler(const char* name, void* handler) { handlers[name] = handler; }

// Devices and contexts.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* out) { return give(out, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* out) { return give(out, device_count()); }
CUresult cuCtxGetCurrent(CUcontext* out) { return give(out, this_thread().context()); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&this_thread().context(), context); }

CUresult cuDeviceGet(CUdevice* out, int ordinal) {
  return is_device(ordinal) ? give(out, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice device) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  return give(out, device_attribute(attribute, device));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  contexts[device].active = true;
  return give(out, &contexts[device]);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  *flags = 0;
  return give(active, contexts[device].active);
}

CUresult cuCtxGetDevice(CUdevice* out) {
  return this_thread().context() ? give(out, current_device()) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (this_thread().top + 1 == std::size(this_thread().contexts)) return CUDA_ERROR_OUT_OF_MEMORY;
  ++this_thread().top;
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* out) {
  if (!this_thread().top) return CUDA_ERROR_INVALID_CONTEXT;
  if (out) cuCtxGetCurrent(out);
  --this_thread().top;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr address) {
  if (device_of(reinterpret_cast<void*>(address)) < 0) return CUDA_ERROR_INVALID_VALUE;
  return give(static_cast<CUdeviceptr*>(out), address);  // Triton asks only for this.
}

CUresult cuGetErrorName(CUresult error, const char** out) {
  return in_python("cuGetErrorName", error, out);
}
CUresult cuGetErrorString(CUresult error, const char** out) { return cuGetErrorName(error, out); }

// Captures.

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return CUresult(cudaThreadExchangeStreamCaptureMode((cudaStreamCaptureMode*)mode));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(stream, (cudaStreamCaptureStatus*)status));
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, cudaStreamCaptureStatus* status,
                                   unsigned long long* id) {
  return CUresult(cudaStreamGetCaptureInfo(stream, status, id));
}

// Kernels that belong to no context, as fastnoise loads them.

CUresult cuLibraryLoadData(CUlibrary* out, const void* image, CUjit_option* jit, void** jit_values,
                           unsigned jits, CUlibraryOption* options, void** values, unsigned count) {
  return in_python("cuLibraryLoadData", out, image, jit, jit_values, jits, options, values, count);
}

CUresult cuLibraryGetKernel(CUkernel* out, CUlibrary library, const char* name) {
  return in_python("cuLibraryGetKernel", out, library, name);
}

CUresult cuKernelGetFunction(CUfunction* out, CUkernel kernel) {
  return in_python("cuKernelGetFunction", out, kernel);
}

CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel kernel,
                              CUdevice device) {
  return in_python("cuKernelSetAttribute", which, value, kernel, device);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* out, CUfunction function, int threads,
                                                     size_t shared) {
  return in_python("cuOccupancyMaxActiveBlocksPerMultiprocessor", out, function, threads, shared);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** params, void** extra) {
  ++launches;
  if (this_thread().dry_run) return CUDA_SUCCESS;
  return in_python("cuLaunchKernel", function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                   shared, stream, params, extra);
}

// Kernels of the current context, as Triton loads them. So does torch for a few operators, whose
// code is never run, since that happens in a dry run.

CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  if (this_thread().dry_run) return give(out, contexts);
  return cuLibraryLoadData((CUlibrary*)out, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  if (this_thread().dry_run) return give(out, contexts);
  CUkernel kernel;
  if (const CUresult error = cuLibraryGetKernel(&kernel, CUlibrary(module), name)) return error;
  return cuKernelGetFunction(out, kernel);
}

CUresult cuFuncGetAttribute(int* out, CUfunction_attribute which, CUfunction) {
  return give(out, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  // Triton tries a newer attribute first, and expects an older driver to refuse it.
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return cuKernelSetAttribute(which, value, CUkernel(function), current_device());
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** params,
                          void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, params, extra);
}

// Triton's launcher links against the first three. NVRTC crashes if the last is absent.
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute*, void**, CUdeviceptr) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

}  // extern "C"
