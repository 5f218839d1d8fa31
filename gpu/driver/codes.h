#pragma once

namespace hotrow::gpu::code {

// The driver's result codes, as X(our name, the driver's name after CUDA_ERROR_, value).
#define HOTROW_DRIVER_CODES(X)                                           \
  X(invalid_value, INVALID_VALUE, 1)                                     \
  X(out_of_memory, OUT_OF_MEMORY, 2)                                     \
  X(not_initialized, NOT_INITIALIZED, 3)                                 \
  X(deinitialized, DEINITIALIZED, 4)                                     \
  X(stub_library, STUB_LIBRARY, 34)                                      \
  X(call_requires_newer_driver, CALL_REQUIRES_NEWER_DRIVER, 36)          \
  X(device_unavailable, DEVICE_UNAVAILABLE, 46)                          \
  X(no_device, NO_DEVICE, 100)                                           \
  X(invalid_device, INVALID_DEVICE, 101)                                 \
  X(device_not_licensed, DEVICE_NOT_LICENSED, 102)                       \
  X(invalid_image, INVALID_IMAGE, 200)                                   \
  X(invalid_context, INVALID_CONTEXT, 201)                               \
  X(no_binary_for_gpu, NO_BINARY_FOR_GPU, 209)                           \
  X(ecc_uncorrectable, ECC_UNCORRECTABLE, 214)                           \
  X(invalid_ptx, INVALID_PTX, 218)                                       \
  X(jit_compiler_not_found, JIT_COMPILER_NOT_FOUND, 221)                 \
  X(unsupported_ptx_version, UNSUPPORTED_PTX_VERSION, 222)               \
  X(jit_compilation_disabled, JIT_COMPILATION_DISABLED, 223)             \
  X(operating_system, OPERATING_SYSTEM, 304)                             \
  X(invalid_handle, INVALID_HANDLE, 400)                                 \
  X(illegal_state, ILLEGAL_STATE, 401)                                   \
  X(not_found, NOT_FOUND, 500)                                           \
  X(not_ready, NOT_READY, 600)                                           \
  X(illegal_address, ILLEGAL_ADDRESS, 700)                               \
  X(launch_out_of_resources, LAUNCH_OUT_OF_RESOURCES, 701)               \
  X(launch_timeout, LAUNCH_TIMEOUT, 702)                                 \
  X(context_is_destroyed, CONTEXT_IS_DESTROYED, 709)                     \
  X(failed_assert, ASSERT, 710)                                          \
  X(hardware_stack_error, HARDWARE_STACK_ERROR, 714)                     \
  X(illegal_instruction, ILLEGAL_INSTRUCTION, 715)                       \
  X(misaligned_address, MISALIGNED_ADDRESS, 716)                         \
  X(invalid_address_space, INVALID_ADDRESS_SPACE, 717)                   \
  X(invalid_pc, INVALID_PC, 718)                                         \
  X(launch_failed, LAUNCH_FAILED, 719)                                   \
  X(not_permitted, NOT_PERMITTED, 800)                                   \
  X(not_supported, NOT_SUPPORTED, 801)                                   \
  X(system_not_ready, SYSTEM_NOT_READY, 802)                             \
  X(system_driver_mismatch, SYSTEM_DRIVER_MISMATCH, 803)                 \
  X(compat_not_supported_on_device, COMPAT_NOT_SUPPORTED_ON_DEVICE, 804) \
  X(stream_capture_unsupported, STREAM_CAPTURE_UNSUPPORTED, 900)         \
  X(stream_capture_invalidated, STREAM_CAPTURE_INVALIDATED, 901)         \
  X(stream_capture_merge, STREAM_CAPTURE_MERGE, 902)                     \
  X(stream_capture_unmatched, STREAM_CAPTURE_UNMATCHED, 903)             \
  X(stream_capture_unjoined, STREAM_CAPTURE_UNJOINED, 904)               \
  X(stream_capture_isolation, STREAM_CAPTURE_ISOLATION, 905)             \
  X(captured_event, CAPTURED_EVENT, 907)                                 \
  X(stream_capture_wrong_thread, STREAM_CAPTURE_WRONG_THREAD, 908)       \
  X(unknown, UNKNOWN, 999)

constexpr int success = 0;
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define HOTROW_DEFINE_CODE(name, driver_name, value) constexpr int name = value;
HOTROW_DRIVER_CODES(HOTROW_DEFINE_CODE)
#undef HOTROW_DEFINE_CODE

// After one of these, every call fails until the process restarts.
constexpr bool is_sticky(int code) {
  return code == illegal_address || code == launch_timeout || code == failed_assert || code == ecc_uncorrectable ||
         (code >= hardware_stack_error && code <= launch_failed);
}

}  // namespace hotrow::gpu::code
