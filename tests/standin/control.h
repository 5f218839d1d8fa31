#pragma once

// How a test steers the stand-in driver loaded in its own process. See docs/standin.md.

#include <dlfcn.h>

#include <cstdint>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>

namespace hotrow::standin {

struct Settings {
  uint64_t vram_mib = 24576;
  uint64_t used_mib = 0;  // held by other programs
  int sm = 89;
  int sm_count = 8;  // few, because grids are sized by it and every thread costs CPU time
  int driver_version = 13000;
  uint64_t library_version = 130000;  // of the stand-in cuBLASLt
  uint64_t library_mib = 0;           // of VRAM, that it takes while it is open
  int compute_mode = 0;
  // The rates are of the whole card, however many multiprocessors share them. These are an RTX 4090's.
  double vram_gb_s = 1008;
  double l2_gb_s = 5000;
  uint64_t l2_mib = 72;
  double instructions_t_s = 27;    // of single threads, in 10^12 a second
  double tensor_t_s = 230;         // int8 products, likewise
  double pcie_gb_s = 25;           // each way
  double call_us = 2;              // the host's time to queue one operation or graph
  double latency_us = 3;           // from queueing to the earliest start
  double kernel_us = 2;            // added to every kernel, copy and memset
  bool geforce = false;            // by its name
  bool blocking_launches = false;  // as with CUDA_LAUNCH_BLOCKING
  std::string lost_kernel;         // its launches succeed and do nothing
  // To time large shapes, only one in so many of a launch's blocks runs, and cuBLASLt computes nothing. The results
  // are then meaningless.
  uint64_t sampling = 1;
  uint64_t seed = 1;  // of the order in which streams, blocks, warps and lanes run
};

struct Counters {
  uint64_t calls = 0;
  uint64_t faults_injected = 0;
  uint64_t allocations = 0;  // device and pinned
  uint64_t pageable_copies = 0;
  uint64_t launches = 0;             // calls that launch or capture a kernel; replays do not count
  uint64_t overlapped_launches = 0;  // those of them that allow a programmatic dependent launch
  uint64_t graph_launches = 0;
  uint64_t host_waits = 0;  // for a stream or an event
  uint64_t deadlocks = 0;   // waits of the host's for work that was waiting for the host
  uint64_t library_products = 0;
  uint64_t live_handles = 0;  // context references, modules, allocations, streams, events, graphs, and cuBLASLt's
  uint64_t device_bytes = 0;
  uint64_t peak_device_bytes = 0;
  uint64_t device_bytes_read = 0;  // by finished kernels, through __ldg, __ldcs and __ldcg
  uint64_t host_bytes_read = 0;    // the same, from pinned memory
};

struct KernelCost {
  uint64_t launches = 0;
  double seconds = 0;
  uint64_t l2_bytes = 0;
  uint64_t dram_bytes = 0;
};

// Called before a kernel runs, and may change device memory. It returns true if the launch must not be sampled.
using LaunchHook = std::function<bool(std::string_view kernel, const void* arguments)>;

class Control {
 public:
  // As if the process had just started: every handle is void, and the counters and the clock are 0.
  virtual void reset(const Settings& settings = {}) = 0;
  // Makes the `nth` call from now of `function` ("cuMemAlloc", or "*" for any) return `code` and do nothing, unless
  // it frees something. A sticky code stays. With code 0 the call is lost silently.
  virtual void inject(const char* function, int code, uint64_t nth = 1) = 0;
  virtual Counters counters() = 0;
  // By name, of the kernels that have run since the last call.
  virtual std::map<std::string, KernelCost> take_kernel_costs() = 0;
  virtual void set_launch_hook(LaunchHook hook) = 0;
  // The host's simulated time, in seconds.
  virtual double now() = 0;
  // Accounts for work on the CPU.
  virtual void advance_host(double seconds) = 0;

  // For the stand-in cuBLASLt. Its work takes as long as moving `bytes` on the card, or as `products` in int8 on its
  // tensor cores. Returns the driver's code.
  virtual int queue_library_work(void* stream, std::function<void()> work, size_t bytes, uint64_t products) = 0;
  virtual void count_library_handles(int change) = 0;
  virtual bool is_device_memory(const void* pointer, size_t bytes) = 0;
  virtual Settings settings() = 0;

 protected:
  ~Control() = default;
};

// Null if libcuda.so.1 is a real driver or is absent.
inline Control* find_control() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "hotrow_standin_control") : nullptr;
  return entry != nullptr ? reinterpret_cast<Control* (*)()>(entry)() : nullptr;
}

inline Control& control() {
  static Control* const found = find_control();
  if (found == nullptr) {
    throw std::runtime_error(
        "this test needs the stand-in: set LD_LIBRARY_PATH to build/standin, or pass -tse=standin");
  }
  return *found;
}

}  // namespace hotrow::standin
