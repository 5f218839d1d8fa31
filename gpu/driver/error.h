#pragma once

#include <string>
#include <string_view>

#include "gpu/driver/codes.h"
#include "runtime/base/error.h"

namespace hotrow::gpu {

// "CUDA_ERROR_OUT_OF_MEMORY". From our own table, since a broken driver cannot name its codes.
std::string_view code_name(int code);

class DriverError : public Error {
 public:
  // `action` completes "... while", as in "allocating 2 GiB for the KV cache". It may be empty.
  DriverError(std::string_view call, int code, std::string_view action);

  const std::string& call() const { return call_; }
  int code() const { return code_; }
  std::string_view name() const { return code_name(code_); }

 private:
  std::string call_;
  int code_;
};

inline void check(int result, std::string_view call, std::string_view action = {}) {
  if (result != code::success) throw DriverError(call, result, action);
}

}  // namespace hotrow::gpu
