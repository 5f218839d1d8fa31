#include "tests/standin/state.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <utility>

namespace hotrow::standin {

thread_local Handle current_context = nullptr;

namespace {

[[noreturn]] void reject_variable(const char* name, const char* expected) {
  std::fprintf(stderr, "stand-in driver: %s=%s is not %s\n", name, std::getenv(name), expected);
  std::abort();
}

template <class T>
void read_variable(const char* name, T& value) {
  const char* text = std::getenv(name);
  if (text == nullptr) return;
  std::istringstream stream(text);
  if (!(stream >> value) || !stream.eof()) reject_variable(name, "a number");
}

Settings settings_from_environment() {
  Settings settings;
  read_variable("STANDIN_VRAM_MIB", settings.vram_mib);
  read_variable("STANDIN_USED_MIB", settings.used_mib);
  if (const char* kernel = std::getenv("STANDIN_LOST_KERNEL")) settings.lost_kernel = kernel;
  read_variable("STANDIN_SM", settings.sm);
  read_variable("STANDIN_SM_COUNT", settings.sm_count);
  read_variable("STANDIN_DRIVER_VERSION", settings.driver_version);
  read_variable("STANDIN_LIBRARY_VERSION", settings.library_version);
  read_variable("STANDIN_COMPUTE_MODE", settings.compute_mode);
  read_variable("STANDIN_VRAM_GB_S", settings.vram_gb_s);
  read_variable("STANDIN_L2_GB_S", settings.l2_gb_s);
  read_variable("STANDIN_INSTRUCTIONS_T_S", settings.instructions_t_s);
  read_variable("STANDIN_TENSOR_T_S", settings.tensor_t_s);
  read_variable("STANDIN_PCIE_GB_S", settings.pcie_gb_s);
  read_variable("STANDIN_CALL_US", settings.call_us);
  read_variable("STANDIN_LATENCY_US", settings.latency_us);
  read_variable("STANDIN_KERNEL_US", settings.kernel_us);
  read_variable("CUDA_LAUNCH_BLOCKING", settings.blocking_launches);
  read_variable("STANDIN_SEED", settings.seed);
  return settings;
}

bool names_a_call(std::string_view function) {
#define STANDIN_NAME_CALL(name, ...) #name,
  constexpr std::string_view names[] = {"*", "cublasLtMatmul", HOTROW_DRIVER_CALLS(STANDIN_NAME_CALL)};
  return std::find(std::begin(names), std::end(names), function) != std::end(names);
}

std::vector<Injection> injections_from_environment() {
  const char* text = std::getenv("STANDIN_FAULT");
  std::istringstream list(text != nullptr ? text : "");
  std::vector<Injection> injections;
  for (std::string item; std::getline(list, item, ',');) {
    char function[64];
    int result = 0;
    unsigned long long nth = 1;
    if (std::sscanf(item.c_str(), "%63[^:]:%d@%llu", function, &result, &nth) < 2 || !names_a_call(function)) {
      reject_variable("STANDIN_FAULT", "a list of FUNCTION:CODE[@NTH], such as cuMemAlloc:2@3");
    }
    injections.push_back({function, result, nth});
  }
  return injections;
}

class Driver final : public Control {
 public:
  std::mutex lock;
  std::unique_ptr<State> state{
      new State{.settings = settings_from_environment(), .injections = injections_from_environment()}};

  void reset(const Settings& settings) override {
    const std::lock_guard guard(lock);
    state.reset(new State{.settings = settings});
    deallocate_all();
  }
  void inject(const char* function, int code, uint64_t nth) override {
    if (!names_a_call(function)) throw std::invalid_argument(std::string("no driver call is named ") + function);
    const std::lock_guard guard(lock);
    state->injections.push_back({function, code, nth});
  }
  Counters counters() override {
    const std::lock_guard guard(lock);
    Counters result = state->counters;
    result.live_handles = state->context_references + state->live_allocations + state->modules.size() +
                          state->streams.size() + state->events.size() + state->graphs.size() +
                          state->executables.size() + state->library_handles;
    return result;
  }
  double now() override {
    const std::lock_guard guard(lock);
    return state->timeline.host_time;
  }
  void advance_host(double seconds) override {
    const std::lock_guard guard(lock);
    state->timeline.host_time += seconds;
  }
  std::map<std::string, KernelCost> take_kernel_costs() override {
    const std::lock_guard guard(lock);
    return std::exchange(state->timeline.kernel_costs, {});
  }
  void set_launch_hook(LaunchHook hook) override {
    const std::lock_guard guard(lock);
    state->timeline.launch_hook = std::move(hook);
  }
  int queue_library_work(void* stream, std::function<void()> work, size_t bytes, uint64_t products) override {
    if (settings().sampling > 1) work = [] {};
    return submit_library_work(stream, {.move_bytes = std::move(work), .bytes = bytes, .products = products});
  }
  void count_library_handles(int change) override {
    const std::lock_guard guard(lock);
    state->library_handles += change;
  }
  bool is_device_memory(const void* pointer, size_t bytes) override {
    const std::lock_guard guard(lock);
    const Allocation* allocation = find_allocation(pointer, bytes);
    return allocation != nullptr && allocation->space == Space::device;
  }
  Settings settings() override {
    const std::lock_guard guard(lock);
    return state->settings;
  }
};

// Never destroyed, since a program's own static destructors may still call the driver.
Driver& driver() {
  static auto* const instance = new Driver;
  return *instance;
}

std::optional<int> take_injection(State& state, std::string_view name) {
  std::optional<int> result;
  for (Injection& injection : state.injections) {
    if (injection.calls_left == 0 || (injection.function != "*" && injection.function != name)) continue;
    if (--injection.calls_left == 0) result = injection.code;
  }
  return result;
}

}  // namespace

Handle new_handle() {
  static uintptr_t last = 0x1000;
  return reinterpret_cast<Handle>(++last);
}

int call(std::string_view name, Needs needs, const std::function<int(State&)>& body, Frees frees) {
  const std::lock_guard guard(driver().lock);
  State& state = *driver().state;
  int& sticky_error = state.timeline.sticky_error;
  ++state.counters.calls;
  state.timeline.notice_host_writes();

  const std::optional<int> injected = take_injection(state, name);
  if (injected) {
    ++state.counters.faults_injected;
    if (code::is_sticky(*injected)) sticky_error = *injected;
    if (frees == Frees::no) return *injected;
  }
  if (needs != Needs::nothing && !state.initialised) return code::not_initialized;
  if (needs != Needs::context) {
    const int result = body(state);
    return injected.value_or(result);
  }
  if (state.context == nullptr || current_context != state.context) return code::invalid_context;
  if (sticky_error != 0 && frees == Frees::no) return sticky_error;
  const int result = body(state);
  return sticky_error != 0 ? sticky_error : injected.value_or(result);
}

bool breaks_capture(State& state) {
  bool broke = false;
  for (auto& [handle, stream] : state.streams) {
    Capture* capture = stream.capture.get();
    if (capture == nullptr || capture->mode == cuda::capture_relaxed) continue;
    if (capture->mode == cuda::capture_global || capture->thread == std::this_thread::get_id()) {
      broke = capture->invalid = true;
    }
  }
  return broke;
}

STANDIN_EXPORT Control* hotrow_standin_control() { return &driver(); }

}  // namespace hotrow::standin
