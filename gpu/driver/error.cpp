#include "gpu/driver/error.h"

#include <fmt/core.h>

namespace hotrow::gpu {
namespace {

const char* fix_for(int result) {
  if (result == code::out_of_memory) return "close other programs that use the GPU, or lower --vram-budget or -c";
  if (result == code::launch_timeout) return "use a GPU that drives no display, or run with --device cpu";
  if (code::is_sticky(result)) {
    return "restart hotrow; if it happens again, look for Xid lines in `dmesg`, report it, and use --device cpu";
  }
  return "run `hotrow doctor` to check the driver, or run with --device cpu";
}

}  // namespace

std::string_view code_name(int code) {
  switch (code) {
    case code::success:
      return "CUDA_SUCCESS";
#define HOTROW_NAME_CODE(name, driver_name, value) \
  case value:                                      \
    return "CUDA_ERROR_" #driver_name;
      HOTROW_DRIVER_CODES(HOTROW_NAME_CODE)
    default:
      return "an unlisted CUDA error";
  }
}

DriverError::DriverError(std::string_view call, int code, std::string_view action)
    : Error(fmt::format("{} failed with {} ({}){}{}", call, code_name(code), code, action.empty() ? "" : " while ",
                        action),
            fix_for(code)),
      call_(call),
      code_(code) {}

}  // namespace hotrow::gpu
