#include <doctest/doctest.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "runtime/base/units.h"
#include "tests/standin/fixture.h"
#include "tests/support/helpers.h"

namespace hotrow::gpu {
namespace {

namespace fs = std::filesystem;
using standin::control;
using test::contains;

constexpr const char* card = "sys/bus/pci/devices/0000:01:00.0/";

// A healthy desktop with an RTX 4090, which each case then breaks.
struct Machine {
  test::TemporaryFolder folder;
  ProbeOptions options = test::probe_options();

  Machine() {
    options.root = folder.path();
    unsetenv("CUDA_VISIBLE_DEVICES");
    write("sys/bus/pci/devices/0000:00:00.0/vendor", "0x8086");
    write(Path(card) / "vendor", "0x10de");
    write(Path(card) / "class", "0x030000");
    write(Path(card) / "device", "0x2684");
    bind_card_to("nvidia");
    load_module("580.65.06");
    for (const char* node : {"dev/nvidiactl", "dev/nvidia-uvm", "dev/nvidia0"}) write(node, "");
  }
  void write(const Path& path, const std::string& line) const {
    fs::create_directories((options.root / path).parent_path());
    std::ofstream(options.root / path) << line << '\n';
  }
  void remove(const Path& path) const { fs::remove_all(options.root / path); }
  void bind_card_to(const char* driver) const {
    remove(Path(card) / "driver");
    fs::create_symlink(Path("../../drivers") / driver, options.root / card / "driver");
  }
  void load_module(const std::string& version) const {
    write("proc/driver/nvidia/version",
          "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  " + version + "  Release");
  }
  void unload_module() const {
    remove("proc");
    remove("dev");
  }

  Diagnosis diagnosis() const {
    const ProbeResult result = probe(options);
    REQUIRE(result.diagnosis.has_value());
    CHECK(result.context == nullptr);
    return *result.diagnosis;
  }
  // For a failure that the stand-in cannot give, since it depends on the library's path.
  std::string cause_with_library(const char* path, int result) const {
    return diagnose({.step = Step::initialise, .code = result, .library_path = path}, gather_evidence(options.root))
        .cause;
  }
};

struct StandinMachine : Machine {
  StandinMachine() { control().reset(); }
  std::string cause_when(const char* call, int result) const {
    control().reset();
    control().inject(call, result);
    const Diagnosis found = diagnosis();
    CHECK(found.code == result);
    return found.cause;
  }
};

bool mentions(const Diagnosis& diagnosis, std::string_view text) {
  for (const std::string& line : diagnosis.evidence) {
    if (contains(line, text)) return true;
  }
  return false;
}

TEST_CASE_FIXTURE(Machine, "a build without GPU code says so") {
  options.device_code = {};
  CHECK(diagnosis().cause == "no_gpu_code");
}

TEST_CASE_FIXTURE(Machine, "without a driver library, the files tell why") {
  options.library = folder.path() / "libcuda.so.1";
  unload_module();
  const Diagnosis found = diagnosis();
  CHECK(found.cause == "no_driver");
  CHECK(found.step == Step::load_library);
  CHECK(mentions(found, "libcuda.so.1"));
  CHECK(mentions(found, "2684 at 0000:01:00.0"));

  write("run/.containerenv", "");
  CHECK(diagnosis().cause == "container_without_gpu");
  bind_card_to("nouveau");
  CHECK(diagnosis().cause == "other_kernel_driver");
  write(Path(card) / "class", "0x040300");  // an audio function
  CHECK(diagnosis().cause == "no_card");
  write("dev/dxg", "");
  CHECK(diagnosis().cause == "wsl_driver");
}

TEST_CASE_FIXTURE(Machine, "a library that lacks a call is too old, and the call is named") {
  options.library = "libm.so.6";
  const Diagnosis found = diagnosis();
  CHECK(found.cause == "driver_too_old");
  CHECK(mentions(found, "lacks cuDriverGetVersion"));
}

TEST_CASE_FIXTURE(Machine, "the library's path tells causes apart") {
  CHECK(cause_with_library("/usr/local/cuda/lib64/stubs/libcuda.so", code::no_device) == "stub_library");
  CHECK(cause_with_library("/usr/lib/libcuda.so.575.57.08", code::unknown) == "version_mismatch");
  CHECK(cause_with_library("/usr/lib/libcuda.so.580.65.06", code::unknown) == "after_suspend");
  unload_module();
  write(Path(card) / "device", "0x1b38");  // a P40
  CHECK(cause_with_library("/usr/lib/libcuda.so.590.44.01", code::no_device) == "driver_too_new");
  CHECK(cause_with_library("/usr/lib/libcuda.so.580.65.06", code::no_device) == "module_not_loaded");
  write("dev/dxg", "");
  CHECK(cause_with_library("/usr/lib/libcuda.so.580.65.06", code::no_device) == "wsl_driver");
  CHECK(cause_with_library("/usr/lib/wsl/lib/libcuda.so.1", code::no_device) == "unknown");
}

TEST_CASE_FIXTURE(Machine, "device files that the user may not open are blamed, whatever the code") {
  fs::permissions(options.root / "dev/nvidiactl", fs::perms::none);
  Evidence evidence = gather_evidence(options.root);
  if (geteuid() == 0) evidence.denied_nodes = {"/dev/nvidiactl"};  // nothing is denied to root
  for (const int result : {code::no_device, code::operating_system, code::not_permitted, code::unknown}) {
    const Diagnosis found = diagnose({.step = Step::initialise, .code = result}, evidence);
    CHECK(found.cause == "no_permission");
    CHECK(mentions(found, "/dev/nvidiactl"));
  }
}

TEST_SUITE("standin") {
  TEST_CASE_FIXTURE(StandinMachine, "a code with one meaning gives its cause") {
    CHECK(cause_when("cuDriverGetVersion", code::stub_library) == "stub_library");
    CHECK(cause_when("cuInit", code::call_requires_newer_driver) == "driver_too_old");
    CHECK(cause_when("cuInit", code::operating_system) == "sandbox");
    CHECK(cause_when("cuInit", code::system_not_ready) == "fabric_manager");
    CHECK(cause_when("cuInit", code::system_driver_mismatch) == "version_mismatch");
    CHECK(cause_when("cuInit", code::compat_not_supported_on_device) == "compat_library");
    CHECK(cause_when("cuDevicePrimaryCtxRetain", code::out_of_memory) == "out_of_memory");
    CHECK(cause_when("cuModuleLoadData", code::invalid_image) == "unreadable_kernels");
    for (const int result : {221, 222, 223}) CHECK(cause_when("cuModuleLoadData", result) == "ptx_not_compiled");
    CHECK(cause_when("cuStreamSynchronize", code::launch_failed) == "kernel_failed");
  }

  TEST_CASE_FIXTURE(StandinMachine, "a code with many meanings is decided by the files") {
    CHECK(cause_when("cuInit", code::unknown) == "after_suspend");
    remove("dev/nvidia-uvm");
    for (const int result : {999, 3, 46, 100}) CHECK(cause_when("cuInit", result) == "uvm_not_loaded");
    write(Path(card) / "device", "0x1b38");
    load_module("590.44.01");
    CHECK(cause_when("cuInit", code::no_device) == "driver_too_new");
    unload_module();
    CHECK(cause_when("cuInit", code::no_device) == "module_not_loaded");
    write(".dockerenv", "");
    CHECK(cause_when("cuInit", code::no_device) == "container_without_gpu");
    CHECK(cause_when("cuDevicePrimaryCtxRetain", code::not_permitted) == "container_lost_gpu");
    bind_card_to("nouveau");
    CHECK(cause_when("cuInit", code::no_device) == "other_kernel_driver");
    write("dev/dxg", "");
    CHECK(cause_when("cuInit", code::no_device) == "wsl_driver");
  }

  TEST_CASE_FIXTURE(StandinMachine, "CUDA_VISIBLE_DEVICES is blamed only if nothing more basic is wrong") {
    for (const char* value : {"", "-1", "3,0"}) {
      setenv("CUDA_VISIBLE_DEVICES", value, 1);
      CHECK(diagnosis().cause == "devices_hidden");
    }
    CHECK(mentions(diagnosis(), "CUDA_VISIBLE_DEVICES=\"3,0\""));
    setenv("CUDA_VISIBLE_DEVICES", "0", 1);
    unload_module();
    CHECK(cause_when("cuInit", code::no_device) == "module_not_loaded");
    unsetenv("CUDA_VISIBLE_DEVICES");
  }

  TEST_CASE_FIXTURE(StandinMachine, "an old driver is shown with both versions") {
    options.device_code.toolkit_version = 13000;
    control().reset({.driver_version = 12040});
    const Diagnosis found = diagnosis();
    CHECK(found.cause == "driver_too_old");
    CHECK(mentions(found, "supports CUDA 12.4; this build needs 13.0"));
    CHECK(contains(found.fix, "580"));
    CHECK(contains(found.library_path, "standin/libcuda.so.1"));
    options.device_code.toolkit_version = 12090;
    CHECK(probe(options).context != nullptr);
  }

  TEST_CASE_FIXTURE(StandinMachine, "a reserved card is told from a suspended one") {
    control().reset({.compute_mode = 3});
    CHECK(diagnosis().cause == "device_reserved");
    control().reset({.compute_mode = 2});
    control().inject("cuDevicePrimaryCtxRetain", code::unknown);
    CHECK(diagnosis().cause == "device_reserved");
  }

  TEST_CASE_FIXTURE(StandinMachine, "a card without kernels is named with the build's targets") {
    control().reset({.sm = 61});
    control().inject("cuModuleLoadData", code::no_binary_for_gpu);
    const Diagnosis found = diagnosis();
    CHECK(found.cause == "no_kernel_for_gpu");
    CHECK(found.step == Step::load_kernels);
    CHECK(mentions(found, "is sm_61; this build has " + std::string(options.device_code.targets)));
  }

  TEST_CASE_FIXTURE(StandinMachine, "memory held by others is shown as free, total and needed") {
    control().reset({.vram_mib = 8192, .used_mib = 7168});
    options.needed_bytes = 2 * GiB;
    const Diagnosis found = diagnosis();
    CHECK(found.cause == "out_of_memory");
    CHECK(
        mentions(found, format_bytes(GiB) + " free, " + format_bytes(8 * GiB) + " in total, " + format_bytes(2 * GiB)));
  }

  TEST_CASE_FIXTURE(StandinMachine, "a kernel that silently does not run is noticed") {
    CHECK(cause_when("cuLaunchKernelEx", code::success) == "kernel_failed");
  }

  TEST_CASE_FIXTURE(StandinMachine, "a fault at any call of the probe ends in a diagnosis and leaks nothing") {
    uint64_t calls = 0;
    {
      const ProbeResult healthy = probe(options);
      REQUIRE(healthy.context != nullptr);
      calls = control().counters().calls;
    }
    constexpr uint64_t calls_that_free = 6;  // a stream and two buffers, each after making the context current
    for (const int result : {code::out_of_memory, code::unknown, code::launch_failed}) {
      uint64_t survived = 0;
      for (uint64_t nth = 1; nth <= calls; ++nth) {
        CAPTURE(nth);
        control().reset();
        control().inject("*", result, nth);
        const std::optional<Diagnosis> found = probe(options).diagnosis;
        survived += !found;
        if (found) CHECK(found->code == result);
        CHECK(control().counters().faults_injected == 1);
        CHECK(control().counters().live_handles == 0);
      }
      CHECK(survived == (code::is_sticky(result) ? 0 : calls_that_free));
    }
  }
}

}  // namespace
}  // namespace hotrow::gpu
