#include "gpu/driver/context.h"

#include "gpu/driver/driver.h"
#include "gpu/driver/error.h"

namespace hotrow::gpu {
namespace {

// Earlier drivers cannot capture a programmatic dependent launch in a graph.
constexpr int first_driver_with_overlap = 12030;
constexpr int first_sm_with_overlap = 90;

}  // namespace

DeviceFacts read_device_facts(const Driver& driver) {
  DeviceFacts facts;
  check(driver.cuDriverGetVersion(&facts.driver_version), "cuDriverGetVersion");
  check(driver.cuDeviceGet(&facts.device, 0), "cuDeviceGet");
  char name[256] = {};
  check(driver.cuDeviceGetName(name, sizeof name - 1, facts.device), "cuDeviceGetName");
  facts.name = name;
  check(driver.cuDeviceTotalMem(&facts.total_bytes, facts.device), "cuDeviceTotalMem");

  const auto attribute = [&](int id) {
    int value = 0;
    check(driver.cuDeviceGetAttribute(&value, id, facts.device), "cuDeviceGetAttribute");
    return value;
  };
  facts.sm = 10 * attribute(cuda::device_major) + attribute(cuda::device_minor);
  facts.sm_count = attribute(cuda::device_sm_count);
  facts.shared_bytes_per_block = attribute(cuda::device_shared_opt_in);
  facts.compute_mode = attribute(cuda::device_compute_mode);
  return facts;
}

void Release::operator()(void* resource) const noexcept {
  context->driver_->cuCtxSetCurrent(context->handle_);
  destroy(*context->driver_, resource);
  context->allocated_bytes_ -= device_bytes;
}

Context::Context(const Driver& driver, DeviceFacts facts, LaunchOptions options)
    : driver_(std::make_unique<Driver>(driver)), facts_(std::move(facts)), options_(options) {
  check(driver_->cuDevicePrimaryCtxRetain(&handle_, facts_.device), "cuDevicePrimaryCtxRetain");
}

Context::~Context() {
  module_.reset();
  driver_->cuCtxSetCurrent(nullptr);
  driver_->cuDevicePrimaryCtxRelease(facts_.device);
}

void Context::load_kernels(const DeviceCode& code) {
  cuda::Handle module = nullptr;
  check(bind().cuModuleLoadData(&module, code.fatbin), "cuModuleLoadData");
  module_ = own(module, [](const Driver& driver, void* handle) { driver.cuModuleUnload(handle); });
#define HOTROW_RESOLVE_KERNEL(name, Args) kernels_.name = {find_kernel(#name)};
  HOTROW_KERNELS(HOTROW_RESOLVE_KERNEL)
}

UntypedKernel Context::find_kernel(const char* name) const {
  const Driver& driver = bind();
  const std::string action = std::string("loading the kernel ") + name;
  cuda::Handle function = nullptr;
  check(driver.cuModuleGetFunction(&function, module_.get(), name), "cuModuleGetFunction", action);

  const auto attribute = [&](int id) {
    int value = 0;
    check(driver.cuFuncGetAttribute(&value, id, function), "cuFuncGetAttribute", action);
    return value;
  };
  const size_t max_shared_bytes = facts_.shared_bytes_per_block - attribute(cuda::function_static_shared);
  check(driver.cuFuncSetAttribute(function, cuda::function_max_dynamic_shared, static_cast<int>(max_shared_bytes)),
        "cuFuncSetAttribute", action);
  // The code's generation decides, not the card's: older PTX compiled for a newer card lacks the wait.
  const int generation = attribute(cuda::function_ptx_version);
  const bool can_overlap = options_.dependent_launch && generation >= first_sm_with_overlap &&
                           facts_.driver_version >= first_driver_with_overlap;
  return {.function = function,
          .name = name,
          .max_shared_bytes = max_shared_bytes,
          .generation = generation,
          .can_overlap = can_overlap};
}

const std::string& Context::library_path() const { return driver_->path; }

size_t Context::free_bytes() const {
  size_t free = 0;
  size_t total = 0;
  check(bind().cuMemGetInfo(&free, &total), "cuMemGetInfo");
  return free;
}

const Driver& Context::bind() const {
  check(driver_->cuCtxSetCurrent(handle_), "cuCtxSetCurrent");
  return *driver_;
}

Owned Context::own(void* resource, void (*destroy)(const Driver&, void*), size_t device_bytes) {
  const size_t allocated = allocated_bytes_ += device_bytes;
  size_t peak = peak_bytes_;
  while (peak < allocated && !peak_bytes_.compare_exchange_weak(peak, allocated)) {
  }
  return {resource, Release{this, destroy, device_bytes}};
}

}  // namespace hotrow::gpu
