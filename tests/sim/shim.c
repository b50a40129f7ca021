/* The stand-in driver's exported entry points. Each forwards to a handler that Python installs. */

#ifndef CUDA_VERSION /* A test includes cuda.h first, to hold these signatures to the real ones. */
typedef int CUresult, CUdevice, CUdevice_attribute;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream;
#endif
#include <stddef.h>

#define FORWARD(name, parameters, arguments) \
    CUresult(*name##_handler) parameters;    \
    CUresult name parameters { return name##_handler arguments; }

FORWARD(cuInit, (unsigned flags), (flags))
FORWARD(cuDeviceGet, (CUdevice* out, int ordinal), (out, ordinal))
FORWARD(cuDeviceGetAttribute, (int* out, CUdevice_attribute which, CUdevice device),
        (out, which, device))
FORWARD(cuDevicePrimaryCtxRetain, (CUcontext* out, CUdevice device), (out, device))
FORWARD(cuCtxGetCurrent, (CUcontext* out), (out))
FORWARD(cuCtxPushCurrent_v2, (CUcontext context), (context))
FORWARD(cuCtxPopCurrent_v2, (CUcontext* out), (out))
FORWARD(cuModuleLoadData, (CUmodule* out, const void* image), (out, image))
FORWARD(cuModuleGetFunction, (CUfunction* out, CUmodule module, const char* name),
        (out, module, name))
FORWARD(cuOccupancyMaxActiveBlocksPerMultiprocessor,
        (int* out, CUfunction function, int threads, size_t shared),
        (out, function, threads, shared))
FORWARD(cuLaunchKernel,
        (CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
         unsigned bz, unsigned shared, CUstream stream, void** params, void** extra),
        (function, gx, gy, gz, bx, by, bz, shared, stream, params, extra))
FORWARD(cuGetErrorName, (CUresult error, const char** out), (error, out))
