#pragma once

// The part of the CUDA driver's ABI that we use, declared here so that building needs no toolkit.
// tests/gpu/abi_test.cpp checks it against cuda.h.

#include <cstddef>

#include "gpu/driver/codes.h"

namespace hotrow::gpu::cuda {

using Handle = void*;
using Address = unsigned long long;

constexpr int device_sm_count = 16;
constexpr int device_compute_mode = 20;
constexpr int device_major = 75;
constexpr int device_minor = 76;
constexpr int device_shared_opt_in = 97;
constexpr int function_static_shared = 1;
constexpr int function_ptx_version = 5;
constexpr int function_max_dynamic_shared = 8;
constexpr unsigned host_alloc_device_map = 2;
constexpr unsigned stream_non_blocking = 1;
constexpr unsigned wait_value_at_least = 0;
constexpr unsigned event_disable_timing = 2;
constexpr int capture_global = 0;
constexpr int capture_thread_local = 1;
constexpr int capture_relaxed = 2;
constexpr int launch_programmatic_serialization = 6;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];  // a union in cuda.h
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// X(name, suffix of the exported symbol, parameters...). Without its suffix a name gives an older ABI.
// Every driver for CUDA 12.0 or later exports all of them.
#define HOTROW_DRIVER_CALLS(X)                                          \
  X(cuDriverGetVersion, , int*)                                         \
  X(cuInit, , unsigned)                                                 \
  X(cuDeviceGetCount, , int*)                                           \
  X(cuDeviceGet, , int*, int)                                           \
  X(cuDeviceGetName, , char*, int, int)                                 \
  X(cuDeviceGetAttribute, , int*, int, int)                             \
  X(cuDeviceTotalMem, _v2, size_t*, int)                                \
  X(cuDevicePrimaryCtxRetain, , Handle*, int)                           \
  X(cuDevicePrimaryCtxRelease, _v2, int)                                \
  X(cuCtxSetCurrent, , Handle)                                          \
  X(cuModuleLoadData, , Handle*, const void*)                           \
  X(cuModuleUnload, , Handle)                                           \
  X(cuModuleGetFunction, , Handle*, Handle, const char*)                \
  X(cuFuncGetAttribute, , int*, int, Handle)                            \
  X(cuFuncSetAttribute, , Handle, int, int)                             \
  X(cuMemGetInfo, _v2, size_t*, size_t*)                                \
  X(cuMemAlloc, _v2, Address*, size_t)                                  \
  X(cuMemFree, _v2, Address)                                            \
  X(cuMemHostAlloc, , void**, size_t, unsigned)                         \
  X(cuMemFreeHost, , void*)                                             \
  X(cuMemHostGetDevicePointer, _v2, Address*, void*, unsigned)          \
  X(cuMemcpyHtoDAsync, _v2, Address, const void*, size_t, Handle)       \
  X(cuMemcpyDtoHAsync, _v2, void*, Address, size_t, Handle)             \
  X(cuMemcpyDtoDAsync, _v2, Address, Address, size_t, Handle)           \
  X(cuMemsetD8Async, , Address, unsigned char, size_t, Handle)          \
  X(cuLaunchKernelEx, , const LaunchConfig*, Handle, void**, void**)    \
  X(cuStreamCreate, , Handle*, unsigned)                                \
  X(cuStreamDestroy, _v2, Handle)                                       \
  X(cuStreamSynchronize, , Handle)                                      \
  X(cuStreamQuery, , Handle)                                            \
  X(cuStreamWaitEvent, , Handle, Handle, unsigned)                      \
  X(cuStreamWaitValue32, _v2, Handle, Address, unsigned, unsigned)      \
  X(cuStreamBeginCapture, _v2, Handle, int)                             \
  X(cuStreamEndCapture, , Handle, Handle*)                              \
  X(cuEventCreate, , Handle*, unsigned)                                 \
  X(cuEventDestroy, _v2, Handle)                                        \
  X(cuEventRecord, , Handle, Handle)                                    \
  X(cuEventSynchronize, , Handle)                                       \
  X(cuEventQuery, , Handle)                                             \
  X(cuEventElapsedTime, , float*, Handle, Handle)                       \
  X(cuGraphInstantiateWithFlags, , Handle*, Handle, unsigned long long) \
  X(cuGraphDestroy, , Handle)                                           \
  X(cuGraphExecDestroy, , Handle)                                       \
  X(cuGraphLaunch, , Handle, Handle)

struct Calls {
#define HOTROW_DECLARE_CALL(name, suffix, ...) \
  int (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  HOTROW_DRIVER_CALLS(HOTROW_DECLARE_CALL)
#undef HOTROW_DECLARE_CALL
};

}  // namespace hotrow::gpu::cuda
