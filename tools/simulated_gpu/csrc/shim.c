/* The stand-in driver's exported entry points. Each forwards to a handler that Python installs. */

#ifndef CUDA_VERSION /* A test includes cuda.h first, to hold these signatures to the real ones. */
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute;
typedef int CUjit_option, CUlibraryOption;
typedef void *CUcontext, *CUlibrary, *CUkernel, *CUfunction, *CUstream;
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
FORWARD(cuCtxGetDevice, (CUdevice* out), (out))
FORWARD(cuLibraryLoadData,
        (CUlibrary* out, const void* image, CUjit_option* jit, void** jit_values, unsigned jits,
         CUlibraryOption* options, void** values, unsigned count),
        (out, image, jit, jit_values, jits, options, values, count))
FORWARD(cuLibraryGetKernel, (CUkernel* out, CUlibrary library, const char* name),
        (out, library, name))
FORWARD(cuKernelGetFunction, (CUfunction* out, CUkernel kernel), (out, kernel))
FORWARD(cuKernelSetAttribute,
        (CUfunction_attribute which, int value, CUkernel kernel, CUdevice device),
        (which, value, kernel, device))
FORWARD(cuOccupancyMaxActiveBlocksPerMultiprocessor,
        (int* out, CUfunction function, int threads, size_t shared),
        (out, function, threads, shared))
FORWARD(cuLaunchKernel,
        (CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
         unsigned bz, unsigned shared, CUstream stream, void** params, void** extra),
        (function, gx, gy, gz, bx, by, bz, shared, stream, params, extra))
FORWARD(cuGetErrorName, (CUresult error, const char** out), (error, out))
