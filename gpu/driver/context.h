#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>

#include "gpu/driver/device_code.h"
#include "gpu/kernels/list.h"

namespace hotrow::gpu {

struct Driver;
class Context;

struct DeviceFacts {
  int device = 0;  // the driver's handle
  std::string name;
  int sm = 0;  // 89 for compute capability 8.9
  int sm_count = 0;
  size_t total_bytes = 0;
  size_t shared_bytes_per_block = 0;  // static and dynamic together, after opting in
  int compute_mode = 0;               // 0 lets any number of processes use the card
  int driver_version = 0;             // 1000 * major + 10 * minor of the CUDA that it supports
};

// Of the first visible device, which is the fastest unless CUDA_VISIBLE_DEVICES or CUDA_DEVICE_ORDER say otherwise.
DeviceFacts read_device_facts(const Driver& driver);

// Ways to launch faster. Each can be turned off, to rule it out as the cause of a fault; results stay the same.
struct LaunchOptions {
  bool graphs = true;
  bool dependent_launch = true;
  bool queue_ahead = true;  // of the CPU's experts, behind a Gate
};

struct UntypedKernel {
  void* function = nullptr;
  const char* name = "";
  size_t max_shared_bytes = 0;  // dynamic
  int generation = 0;           // that its code was compiled for: 75 for sm_75. It may be older than the card
  bool can_overlap = false;     // see LaunchShape::overlap_previous

  bool has_mma() const { return generation >= 75; }  // see gpu/kernels/mma.h
};

template <class Args>
struct Kernel : UntypedKernel {};

struct Kernels {
#define HOTROW_DECLARE_KERNEL(name, Args) Kernel<struct Args> name;
  HOTROW_KERNELS(HOTROW_DECLARE_KERNEL)
#undef HOTROW_DECLARE_KERNEL
};

// Gives a resource back to the driver from any thread. Failures are ignored: after a sticky error every call fails,
// and releasing the context frees what is left.
struct Release {
  Context* context = nullptr;
  void (*destroy)(const Driver&, void*) = nullptr;
  size_t device_bytes = 0;
  void operator()(void* resource) const noexcept;
};
using Owned = std::unique_ptr<void, Release>;

// One GPU with our kernels loaded; probe() makes it. It must outlive everything made from it.
// Any thread may use it. Failures are DriverErrors.
class Context {
 public:
  Context(const Driver& driver, DeviceFacts facts, LaunchOptions options = {});
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Loads and resolves every listed kernel, so that none can turn out to be missing later.
  void load_kernels(const DeviceCode& code);
  const Kernels& kernels() const { return kernels_; }
  // `name` must outlive the result.
  UntypedKernel find_kernel(const char* name) const;

  const DeviceFacts& facts() const { return facts_; }
  LaunchOptions launch_options() const { return options_; }
  const std::string& library_path() const;
  // An estimate: other processes allocate too.
  size_t free_bytes() const;
  // What DeviceBuffers asked for.
  size_t allocated_bytes() const { return allocated_bytes_; }
  size_t peak_bytes() const { return peak_bytes_; }

  // Makes the context current on this thread.
  const Driver& bind() const;
  Owned own(void* resource, void (*destroy)(const Driver&, void*), size_t device_bytes = 0);

 private:
  friend Release;

  std::unique_ptr<const Driver> driver_;
  DeviceFacts facts_;
  LaunchOptions options_;
  void* handle_ = nullptr;
  Owned module_;
  Kernels kernels_;
  std::atomic<size_t> allocated_bytes_ = 0;
  std::atomic<size_t> peak_bytes_ = 0;
};

}  // namespace hotrow::gpu
