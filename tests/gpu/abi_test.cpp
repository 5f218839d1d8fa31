// Compares gpu/driver/api.h with the toolkit's header, where there is one. A difference fails the build.
#if __has_include(<cuda.h>)

#include <cuda.h>

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "gpu/driver/api.h"

namespace hotrow::gpu::cuda {
namespace {

// Our types stand for the driver's: void* for its handles, int for its enums.
template <class Ours, class Theirs>
constexpr bool same_abi() {
  if constexpr (std::is_same_v<Ours, Handle>) {
    return std::is_pointer_v<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return same_abi<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else if constexpr (std::is_enum_v<Theirs>) {
    return std::is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
  } else {
    return std::is_same_v<Ours, Theirs> ||
           (std::is_same_v<Ours, const LaunchConfig> && std::is_same_v<Theirs, const CUlaunchConfig>);
  }
}

template <class... Ours, class... Theirs>
constexpr bool same_signature(int (*)(Ours...), CUresult (*)(Theirs...)) {
  return (same_abi<Ours, Theirs>() && ...);
}

#define TEXT_OF(name) #name
#define EXPANDED_TEXT_OF(name) TEXT_OF(name)
// cuda.h renames calls to their current symbols. cuEventElapsedTime's dates from 12.8, so we keep the older one.
#define CHECK_CALL(name, suffix, ...)                                                         \
  static_assert(same_signature(std::add_pointer_t<int(__VA_ARGS__)>{}, decltype(&::name){})); \
  static_assert(std::string_view(EXPANDED_TEXT_OF(name)) == #name #suffix ||                  \
                std::string_view(#name) == "cuEventElapsedTime");
HOTROW_DRIVER_CALLS(CHECK_CALL)

#if CUDA_VERSION >= 13000  // earlier headers lack some of the codes
#define CHECK_CODE(name, driver_name, value) static_assert(CUDA_ERROR_##driver_name == (value));
HOTROW_DRIVER_CODES(CHECK_CODE)
#endif

static_assert(device_sm_count == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(device_compute_mode == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
static_assert(device_major == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(device_minor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(device_shared_opt_in == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(function_static_shared == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
static_assert(function_ptx_version == CU_FUNC_ATTRIBUTE_PTX_VERSION);
static_assert(function_max_dynamic_shared == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(host_alloc_device_map == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(stream_non_blocking == CU_STREAM_NON_BLOCKING);
static_assert(event_disable_timing == CU_EVENT_DISABLE_TIMING);
static_assert(capture_global == CU_STREAM_CAPTURE_MODE_GLOBAL);
static_assert(capture_thread_local == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
static_assert(capture_relaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(launch_programmatic_serialization == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));

}  // namespace
}  // namespace hotrow::gpu::cuda

#endif
