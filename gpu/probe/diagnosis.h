#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/driver/context.h"
#include "gpu/probe/evidence.h"

namespace hotrow::gpu {

// In the probe's order.
enum class Step {
  find_device_code,
  load_library,
  check_version,
  initialise,
  find_device,
  create_context,
  load_kernels,
  allocate,
  launch,
  check_result,
};
std::string_view step_name(Step step);

// Where the probe stopped, and what it had learnt by then.
struct Failure {
  Step step = Step::find_device_code;
  int code = 0;  // the driver's; 0 if no call failed
  std::string message;
  std::string library_path;
  int driver_version = 0;
  DeviceCode device_code;
  std::optional<DeviceFacts> device;
  std::optional<size_t> free_bytes;
  size_t needed_bytes = 0;
};

struct Diagnosis {
  std::string cause;    // a stable id, such as "no_driver"; docs/troubleshooting.md lists them
  std::string problem;  // the cause in words
  Step step = Step::find_device_code;
  int code = 0;
  std::vector<std::string> evidence;
  std::string library_path;  // empty if none was loaded
  std::string fix;
};

// Depends on nothing but its arguments.
Diagnosis diagnose(const Failure& failure, const Evidence& evidence);

}  // namespace hotrow::gpu
