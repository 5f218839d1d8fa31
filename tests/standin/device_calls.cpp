// The driver's calls for the device, its context, modules and memory.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "runtime/base/units.h"
#include "tests/standin/state.h"

namespace hotrow::standin {
namespace {

constexpr uint32_t fatbin_magic = 0xba55ed50;

int shared_opt_in(int sm) {
  if (sm < 70) return 48 * KiB;
  if (sm < 80) return 64 * KiB;
  if (sm == 80) return 163 * KiB;
  return sm == 90 || sm == 100 ? 227 * KiB : 99 * KiB;
}

bool device_is_visible() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return true;
  const std::string_view first(list, std::strcspn(list, ","));
  return first == "0" || first.starts_with("GPU-");
}

size_t free_bytes(const State& state) {
  const size_t total = state.settings.vram_mib * MiB;
  const uint64_t others = state.settings.used_mib + (state.library_handles > 0 ? state.settings.library_mib : 0);
  return total - std::min(total, others * MiB + state.counters.device_bytes);
}

template <class T, class Value>
int give(T* result, Value value) {
  if (result == nullptr) return code::invalid_value;
  *result = value;
  return code::success;
}

int device_call(std::string_view name, int device, const std::function<int(State&)>& body, Frees frees = Frees::no) {
  return call(
      name, Needs::init, [&](State& state) { return device == 0 ? body(state) : code::invalid_device; }, frees);
}

int allocate_in(State& state, Space space, size_t bytes, void** result) {
  if (bytes == 0) return code::invalid_value;
  if (breaks_capture(state)) return code::stream_capture_unsupported;
  if (space == Space::device && bytes > free_bytes(state)) return code::out_of_memory;
  *result = allocate(bytes, space);
  if (*result == nullptr) return code::out_of_memory;
  Counters& counters = state.counters;
  ++counters.allocations;
  ++state.live_allocations;
  if (space == Space::device) counters.device_bytes += bytes;
  counters.peak_device_bytes = std::max(counters.peak_device_bytes, counters.device_bytes);
  return code::success;
}

int free_in(State& state, Space space, void* pointer) {
  if (breaks_capture(state)) return code::stream_capture_unsupported;
  state.timeline.synchronize_all();
  const size_t bytes = deallocate(pointer, space);
  if (bytes == 0) return code::invalid_value;
  --state.live_allocations;
  if (space == Space::device) state.counters.device_bytes -= bytes;
  return code::success;
}

}  // namespace

int cuDriverGetVersion(int* version) {
  return call("cuDriverGetVersion", Needs::nothing,
              [&](State& state) { return give(version, state.settings.driver_version); });
}

int cuInit(unsigned flags) {
  return call("cuInit", Needs::nothing, [&](State& state) {
    if (flags != 0) return code::invalid_value;
    if (!device_is_visible()) return code::no_device;
    return give(&state.initialised, true);
  });
}

int cuDeviceGetCount(int* count) {
  return call("cuDeviceGetCount", Needs::init, [&](State&) { return give(count, 1); });
}

int cuDeviceGet(int* device, int ordinal) {
  return device_call("cuDeviceGet", ordinal, [&](State&) { return give(device, 0); });
}

int cuDeviceGetName(char* name, int size, int device) {
  return device_call("cuDeviceGetName", device, [&](State& state) {
    std::snprintf(name, size, "Simulated %s", state.settings.geforce ? "GeForce" : "GPU");
    return code::success;
  });
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return device_call("cuDeviceGetAttribute", device, [&](State& state) {
    switch (attribute) {
      case cuda::device_sm_count:
        return give(value, state.settings.sm_count);
      case cuda::device_compute_mode:
        return give(value, state.settings.compute_mode);
      case cuda::device_major:
        return give(value, state.settings.sm / 10);
      case cuda::device_minor:
        return give(value, state.settings.sm % 10);
      case cuda::device_shared_opt_in:
        return give(value, shared_opt_in(state.settings.sm));
      default:
        return code::invalid_value;
    }
  });
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return device_call("cuDeviceTotalMem", device,
                     [&](State& state) { return give(bytes, state.settings.vram_mib * MiB); });
}

int cuDevicePrimaryCtxRetain(Handle* context, int device) {
  return device_call("cuDevicePrimaryCtxRetain", device, [&](State& state) {
    if (state.settings.compute_mode != 0) return code::device_unavailable;
    if (state.timeline.sticky_error != 0) return state.timeline.sticky_error;
    if (state.context_references++ == 0) state.context = new_handle();
    return give(context, state.context);
  });
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  const auto release = [](State& state) {
    if (state.context_references == 0) return code::invalid_context;
    if (--state.context_references == 0) state.context = nullptr;
    return code::success;
  };
  return device_call("cuDevicePrimaryCtxRelease", device, release, Frees::yes);
}

int cuCtxSetCurrent(Handle context) {
  return call("cuCtxSetCurrent", Needs::init, [&](State& state) {
    if (context != nullptr && context != state.context) return code::invalid_context;
    return give(&current_context, context);
  });
}

int cuModuleLoadData(Handle* module, const void* image) {
  return call("cuModuleLoadData", Needs::context, [&](State& state) {
    if (image == nullptr || std::memcmp(image, &fatbin_magic, sizeof fatbin_magic) != 0) return code::invalid_image;
    return give(module, state.modules.add(image));
  });
}

int cuModuleUnload(Handle module) {
  const auto unload = [&](State& state) {
    std::erase_if(state.functions, [&](const auto& entry) { return entry.second.module == module; });
    return state.modules.destroy(module);
  };
  return call("cuModuleUnload", Needs::context, unload, Frees::yes);
}

int cuModuleGetFunction(Handle* function, Handle module, const char* name) {
  return call("cuModuleGetFunction", Needs::context, [&](State& state) {
    if (state.modules.get(module) == nullptr) return code::invalid_handle;
    for (const KernelEntry& kernel : kernel_table()) {
      if (std::strcmp(kernel.name, name) == 0) return give(function, state.functions.add({&kernel, module}));
    }
    return code::not_found;
  });
}

int cuFuncGetAttribute(int* value, int attribute, Handle function) {
  return call("cuFuncGetAttribute", Needs::context, [&](State& state) {
    if (state.functions.get(function) == nullptr) return code::invalid_handle;
    if (attribute == cuda::function_static_shared) return give(value, 0);  // only nvcc knows it
    if (attribute == cuda::function_ptx_version) return give(value, state.settings.sm);
    return code::invalid_value;
  });
}

int cuFuncSetAttribute(Handle handle, int attribute, int value) {
  return call("cuFuncSetAttribute", Needs::context, [&](State& state) {
    Function* function = state.functions.get(handle);
    if (function == nullptr) return code::invalid_handle;
    if (attribute != cuda::function_max_dynamic_shared || value < 0 || value > shared_opt_in(state.settings.sm)) {
      return code::invalid_value;
    }
    return give(&function->max_dynamic_shared, value);
  });
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  return call("cuMemGetInfo", Needs::context, [&](State& state) {
    give(total, state.settings.vram_mib * MiB);
    return give(free, free_bytes(state));
  });
}

int cuMemAlloc_v2(Address* address, size_t bytes) {
  return call("cuMemAlloc", Needs::context, [&](State& state) {
    void* pointer = nullptr;
    const int result = allocate_in(state, Space::device, bytes, &pointer);
    return result != code::success ? result : give(address, reinterpret_cast<Address>(pointer));
  });
}

int cuMemFree_v2(Address address) {
  const auto free = [&](State& state) { return free_in(state, Space::device, reinterpret_cast<void*>(address)); };
  return call("cuMemFree", Needs::context, free, Frees::yes);
}

int cuMemHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return call("cuMemHostAlloc", Needs::context,
              [&](State& state) { return allocate_in(state, Space::pinned, bytes, pointer); });
}

int cuMemFreeHost(void* pointer) {
  const auto free = [&](State& state) { return free_in(state, Space::pinned, pointer); };
  return call("cuMemFreeHost", Needs::context, free, Frees::yes);
}

int cuMemHostGetDevicePointer_v2(Address* address, void* pointer, unsigned flags) {
  return call("cuMemHostGetDevicePointer", Needs::context, [&](State&) {
    const Allocation* allocation = find_allocation(pointer, 1);
    if (flags != 0 || allocation == nullptr || allocation->space != Space::pinned) return code::invalid_value;
    return give(address, reinterpret_cast<Address>(pointer));
  });
}

}  // namespace hotrow::standin
