// Compares gpu/driver/api.h and gpu/blas/api.h with the toolkit's headers, where there are any. A difference fails the
// build.
#if __has_include(<cuda.h>)

#include <cuda.h>
#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#endif

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "gpu/blas/api.h"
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
    return std::is_same_v<Ours, Theirs> || (std::is_class_v<Ours> && std::is_class_v<Theirs> &&
                                            std::is_const_v<Ours> == std::is_const_v<Theirs>);  // laid out alike below
  }
}

template <class Status, class... Ours, class... Theirs>
constexpr bool same_signature(int (*)(Ours...), Status (*)(Theirs...)) {
  return same_abi<int, Status>() && (same_abi<Ours, Theirs>() && ...);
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
static_assert(wait_value_at_least == CU_STREAM_WAIT_VALUE_GEQ);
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

#if defined(CUBLAS_VERSION) && CUBLAS_VERSION >= 120900
using namespace lt;
#define CHECK_BLAS_CALL(name, ...) \
  static_assert(same_signature(std::add_pointer_t<int(__VA_ARGS__)>{}, decltype(&::name){}));
HOTROW_BLAS_CALLS(CHECK_BLAS_CALL)

constexpr std::pair<int64_t, int64_t> blas_constants[] = {
    {success, CUBLAS_STATUS_SUCCESS},
    {invalid_value, CUBLAS_STATUS_INVALID_VALUE},
    {not_supported, CUBLAS_STATUS_NOT_SUPPORTED},
    {type_f32, CUDA_R_32F},
    {type_f16, CUDA_R_16F},
    {type_i8, CUDA_R_8I},
    {type_i32, CUDA_R_32I},
    {type_bf16, CUDA_R_16BF},
    {type_e4m3, CUDA_R_8F_E4M3},
    {compute_f32, CUBLAS_COMPUTE_32F},
    {compute_i32, CUBLAS_COMPUTE_32I},
    {transposed, CUBLAS_OP_T},
    {desc_transpose_a, CUBLASLT_MATMUL_DESC_TRANSA},
    {desc_transpose_b, CUBLASLT_MATMUL_DESC_TRANSB},
    {desc_epilogue, CUBLASLT_MATMUL_DESC_EPILOGUE},
    {desc_bias, CUBLASLT_MATMUL_DESC_BIAS_POINTER},
    {desc_a_scale, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER},
    {desc_b_scale, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER},
    {desc_a_scale_mode, CUBLASLT_MATMUL_DESC_A_SCALE_MODE},
    {desc_b_scale_mode, CUBLASLT_MATMUL_DESC_B_SCALE_MODE},
    {scale_outer_vectors, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F},
    {epilogue_default, CUBLASLT_EPILOGUE_DEFAULT},
    {epilogue_relu, CUBLASLT_EPILOGUE_RELU},
    {epilogue_bias, CUBLASLT_EPILOGUE_BIAS},
    {epilogue_gelu, CUBLASLT_EPILOGUE_GELU},
    {preference_workspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES},
    {cap_split_k, CUBLASLT_ALGO_CAP_SPLITK_SUPPORT},
    {cap_reductions, CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK},
    {cap_swizzling, CUBLASLT_ALGO_CAP_CTA_SWIZZLING_SUPPORT},
    {cap_tiles, CUBLASLT_ALGO_CAP_TILE_IDS},
    {cap_custom_options, CUBLASLT_ALGO_CAP_CUSTOM_OPTION_MAX},
    {cap_stages, CUBLASLT_ALGO_CAP_STAGES_IDS},
    {config_tile, CUBLASLT_ALGO_CONFIG_TILE_ID},
    {config_split_k, CUBLASLT_ALGO_CONFIG_SPLITK_NUM},
    {config_reduction, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME},
    {config_swizzling, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING},
    {config_custom_option, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION},
    {config_stages, CUBLASLT_ALGO_CONFIG_STAGES_ID},
    {sizeof(Algorithm), sizeof(cublasLtMatmulAlgo_t)},
    {sizeof(Heuristic), sizeof(cublasLtMatmulHeuristicResult_t)},
    {offsetof(Heuristic, workspace_bytes), offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize)},
    {offsetof(Heuristic, state), offsetof(cublasLtMatmulHeuristicResult_t, state)}};
static_assert(std::ranges::all_of(blas_constants, [](const auto& pair) { return pair.first == pair.second; }));
#endif

}  // namespace
}  // namespace hotrow::gpu::cuda

#endif
