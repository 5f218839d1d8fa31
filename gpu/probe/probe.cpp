#include "gpu/probe/probe.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "gpu/driver/driver.h"
#include "gpu/driver/error.h"
#include "gpu/driver/memory.h"
#include "gpu/driver/stream.h"
#include "gpu/kernels/probe.h"

namespace hotrow::gpu {
namespace {

// Each step below first notes itself in `progress`, which becomes the Failure if the step throws.
[[noreturn]] void fail(const std::string& message) { throw Error(message, ""); }

void check_version(const Driver& driver, Failure& progress) {
  progress.step = Step::check_version;
  if (driver.cuDriverGetVersion != nullptr) {
    check(driver.cuDriverGetVersion(&progress.driver_version), "cuDriverGetVersion");
  }
  if (!driver.missing_symbol.empty()) fail("the driver lacks " + driver.missing_symbol);
  if (progress.driver_version < progress.device_code.oldest_driver_version()) fail("the driver's version is too low");
}

DeviceFacts find_device(const Driver& driver, Failure& progress) {
  progress.step = Step::initialise;
  check(driver.cuInit(0), "cuInit");
  progress.step = Step::find_device;
  int count = 0;
  check(driver.cuDeviceGetCount(&count), "cuDeviceGetCount");
  if (count == 0) throw DriverError("cuDeviceGetCount", code::no_device, "");
  return progress.device.emplace(read_device_facts(driver));
}

constexpr uint32_t test_block = 128;
constexpr uint32_t test_words = 2 * test_block;

struct TestData {
  int8_t left[4 * test_words];
  int8_t right[4 * test_words];
  int32_t sum;
};

void run_test_kernel(Context& context, Failure& progress) {
  progress.step = Step::allocate;
  const size_t free_bytes = progress.free_bytes.emplace(context.free_bytes());
  if (free_bytes < progress.needed_bytes) throw DriverError("the check of free memory", code::out_of_memory, "");
  const PinnedBuffer staging(context, sizeof(TestData), "the test kernel");
  const DeviceBuffer memory(context, sizeof(TestData), "the test kernel");
  TestData& host = *staging.host<TestData>();
  TestData* device = memory.device<TestData>();
  for (size_t i = 0; i < std::size(host.left); ++i) {
    host.left[i] = static_cast<int8_t>(i * 7);
    host.right[i] = static_cast<int8_t>(i * i + 3);
  }
  host.sum = 0;
  const int32_t expected = std::inner_product(std::begin(host.left), std::end(host.left), std::begin(host.right), 0);

  progress.step = Step::launch;
  Stream stream(context);
  stream.copy_to_device(device, &host, sizeof host);
  stream.launch(context.kernels().probe_dot, {test_words / test_block, test_block},
                {.left = device->left, .right = device->right, .sum = &device->sum, .words = test_words});
  stream.copy_to_host(&host.sum, &device->sum, sizeof host.sum);
  stream.synchronize();

  progress.step = Step::check_result;
  if (host.sum != expected) fail(fmt::format("the test kernel gave {}, expected {}", host.sum, expected));
}

std::unique_ptr<Context> open_gpu(const ProbeOptions& options, Failure& progress) {
  if (options.device_code.fatbin == nullptr) fail("hotrow was built without nvcc");

  progress.step = Step::load_library;
  const Driver driver(options.library);
  progress.library_path = driver.path;
  check_version(driver, progress);
  const DeviceFacts facts = find_device(driver, progress);

  progress.step = Step::create_context;
  auto context = std::make_unique<Context>(driver, facts, options.launch);
  progress.free_bytes = context->free_bytes();

  progress.step = Step::load_kernels;
  context->load_kernels(options.device_code);
  run_test_kernel(*context, progress);
  progress.free_bytes =
      context->free_bytes();  // also throws if a sticky error came up while the test's resources were freed
  return context;
}

}  // namespace

ProbeResult probe(const ProbeOptions& options) {
  Failure progress{.device_code = options.device_code,
                   .needed_bytes = std::max(options.needed_bytes, sizeof(TestData))};
  try {
    return {.context = open_gpu(options, progress), .free_bytes = progress.free_bytes.value_or(0)};
  } catch (const DriverError& error) {
    progress.code = error.code();
    progress.message = error.what();
  } catch (const Error& error) {
    progress.message = error.what();
  }
  return {.diagnosis = diagnose(progress, gather_evidence(options.root))};
}

}  // namespace hotrow::gpu
