#include "gpu/probe/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "gpu/driver/codes.h"
#include "runtime/base/units.h"

namespace hotrow::gpu {
namespace {

struct Cause {
  const char* id;
  const char* problem;
  const char* fix;  // {driver} is the oldest driver that this build runs on
};

constexpr Cause no_gpu_code{
    "no_gpu_code", "this build of hotrow has no GPU code",
    "build again with scripts/package, which fetches nvcc, or with -DHOTROW_NVCC=/path/to/nvcc"};
constexpr Cause no_card{"no_card", "there is no NVIDIA GPU on this machine",
                        "use --device cpu, or fit or pass through an NVIDIA GPU and install its driver"};
constexpr Cause no_driver{"no_driver", "the NVIDIA driver is not installed",
                          "install NVIDIA driver {driver} or later; the CUDA Toolkit alone is not a driver"};
constexpr Cause container_without_gpu{
    "container_without_gpu", "this container has no access to a GPU or the NVIDIA driver",
    "install the NVIDIA driver and Container Toolkit on the host, and start the container with --gpus all"};
constexpr Cause stub_library{"stub_library", "the toolkit's stub library was loaded in place of the driver",
                             "remove the stubs folder from LD_LIBRARY_PATH and from the rpath"};
constexpr Cause driver_too_old{"driver_too_old", "the NVIDIA driver is too old for this build",
                               "upgrade the NVIDIA driver to {driver} or later"};
constexpr Cause devices_hidden{"devices_hidden", "CUDA_VISIBLE_DEVICES hides every GPU",
                               "unset CUDA_VISIBLE_DEVICES, or set it to a UUID from `nvidia-smi -L`"};
constexpr Cause other_kernel_driver{
    "other_kernel_driver", "nouveau or nova, which have no CUDA, controls the card",
    "install the NVIDIA driver, blacklist nouveau and nova_core, rebuild the initramfs and reboot"};
constexpr Cause module_not_loaded{
    "module_not_loaded", "the NVIDIA kernel module is not loaded",
    "rebuild it for this kernel and run `sudo modprobe nvidia`; under Secure Boot, enrol its key with mokutil"};
constexpr Cause uvm_not_loaded{"uvm_not_loaded", "the nvidia_uvm kernel module is not loaded",
                               "run `sudo nvidia-modprobe -u`"};
constexpr Cause after_suspend{"after_suspend", "the driver is in a bad state, as it often is after a suspend",
                              "stop all CUDA programs and run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or "
                              "reboot; the module option NVreg_PreserveVideoMemoryAllocations=1 prevents it"};
constexpr Cause no_permission{"no_permission", "this user may not open the NVIDIA device files",
                              "join the group that owns them (`ls -l /dev/nvidia*`) and log in again"};
constexpr Cause device_reserved{
    "device_reserved", "the GPU is reserved for another process, or closed to compute",
    "end the process that `nvidia-smi` lists, or have the mode reset with `sudo nvidia-smi -c DEFAULT`"};
constexpr Cause sandbox{"sandbox", "the system refused a call that the driver needs, as sandboxes do",
                        "allow memfd_create and access to /dev/nvidia*, /proc and /sys in the sandbox's profile"};
constexpr Cause fabric_manager{"fabric_manager", "this server's GPUs need Fabric Manager, which is not ready",
                               "start nvidia-fabricmanager, in the same version as the driver"};
constexpr Cause version_mismatch{"version_mismatch", "the driver's library and kernel module differ in version",
                                 "reboot if the driver was upgraded; otherwise remove the stray libcuda"};
constexpr Cause compat_library{"compat_library", "a forward-compatibility libcuda was loaded, which this card refuses",
                               "upgrade the host's driver to {driver} or later, or use an older container image"};
constexpr Cause container_lost_gpu{"container_lost_gpu", "this container has lost its access to the GPU",
                                   "restart the container; setting Docker's cgroup driver to cgroupfs prevents it"};
constexpr Cause wsl_driver{"wsl_driver", "WSL 2 needs the Windows driver's libcuda, which was not the one found",
                           "keep the NVIDIA driver in Windows and remove any inside Linux, or put /usr/lib/wsl/lib "
                           "first in LD_LIBRARY_PATH"};
constexpr Cause no_kernel_for_gpu{
    "no_kernel_for_gpu", "this build has no kernels for this GPU",
    "build with the card's sm in HOTROW_CUDA_ARCHITECTURES; Pascal (sm_61) and Volta need a CUDA 12 toolkit"};
constexpr Cause ptx_not_compiled{"ptx_not_compiled", "this GPU needs our PTX, which the driver cannot compile",
                                 "upgrade the driver and unset CUDA_DISABLE_PTX_JIT, or build with the card's sm in "
                                 "HOTROW_CUDA_ARCHITECTURES"};
constexpr Cause unreadable_kernels{"unreadable_kernels", "the driver cannot read the format of this build's kernels",
                                   "upgrade the NVIDIA driver; those before 550 cannot read newer compression"};
constexpr Cause out_of_memory{"out_of_memory", "too little of the GPU's memory is free",
                              "close the programs that `nvidia-smi` lists, or lower --vram-budget"};
constexpr Cause driver_too_new{"driver_too_new", "this driver no longer supports this card",
                               "install a driver of the 580 branch, and use a CUDA 12 build of hotrow"};
constexpr Cause kernel_failed{"kernel_failed", "the GPU did not run a test kernel correctly",
                              "look for Xid lines in `dmesg`, undo any overclocking and reboot; or use --device cpu"};
constexpr Cause unknown{
    "unknown", "the driver failed in a way that hotrow does not recognise",
    "check `nvidia-smi` and `dmesg`, and report the output of `hotrow doctor`; or use --device cpu"};

constexpr unsigned first_turing_device_id = 0x1e00;
constexpr int last_branch_before_turing_only = 580;

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// "580.65.06" from ".../libcuda.so.580.65.06"; empty if the name has no such version.
std::string library_version(const Failure& failure) {
  constexpr std::string_view prefix = "libcuda.so.";
  const std::string name = Path(failure.library_path).filename();
  if (!name.starts_with(prefix) || std::atoi(name.c_str() + prefix.size()) < 100) return {};
  return name.substr(prefix.size());
}

bool open_source_driver_owns_card(const Evidence& evidence) {
  bool owns = false;
  for (const PciCard& card : evidence.cards) {
    if (card.driver == "nvidia") return false;
    owns |= card.driver == "nouveau" || card.driver.starts_with("nova") || card.driver.starts_with("Nova");
  }
  return owns;
}

bool driver_dropped_card(const Failure& failure, const Evidence& evidence) {
  // The module refuses to load when it supports no card, and then only the library gives a version.
  const std::string version = evidence.module_loaded ? evidence.module_version : library_version(failure);
  return std::atoi(version.c_str()) > last_branch_before_turing_only && !evidence.cards.empty() &&
         std::all_of(evidence.cards.begin(), evidence.cards.end(),
                     [](const PciCard& card) { return card.device_id < first_turing_device_id; });
}

// Causes that leave the process without a card, whether or not there is a library.
std::optional<Cause> cause_of_absent_card(const Evidence& evidence) {
  if (open_source_driver_owns_card(evidence)) return other_kernel_driver;
  if (evidence.control_node) return {};
  if (evidence.pci_visible && evidence.cards.empty() && !evidence.module_loaded) return no_card;
  if (evidence.container) return container_without_gpu;
  return {};
}

// Codes that have only one meaning.
std::optional<Cause> cause_of_code(int result) {
  switch (result) {
    case code::out_of_memory:
      return out_of_memory;
    case code::stub_library:
      return stub_library;
    case code::call_requires_newer_driver:
      return driver_too_old;
    case code::invalid_image:
      return unreadable_kernels;
    case code::no_binary_for_gpu:
      return no_kernel_for_gpu;
    case code::jit_compiler_not_found:
    case code::unsupported_ptx_version:
    case code::jit_compilation_disabled:
      return ptx_not_compiled;
    case code::operating_system:
      return sandbox;
    case code::system_not_ready:
      return fabric_manager;
    case code::system_driver_mismatch:
      return version_mismatch;
    case code::compat_not_supported_on_device:
      return compat_library;
    default:
      return {};
  }
}

// Why the driver found no device. The code says little here, so the most basic fault that the files show wins.
std::optional<Cause> cause_in_system(const Failure& failure, const Evidence& evidence) {
  const std::optional<std::string>& visible = evidence.visible_devices;
  const bool maybe_hidden = visible && (failure.code == code::no_device || failure.code == code::invalid_device);
  if (maybe_hidden && (visible->empty() || visible->starts_with('-'))) return devices_hidden;

  if (evidence.wsl) {  // which has no NVIDIA module, device files or PCI card
    if (!failure.library_path.starts_with("/usr/lib/wsl/")) return wsl_driver;
  } else {
    if (const auto cause = cause_of_absent_card(evidence)) return cause;
    if (driver_dropped_card(failure, evidence)) return driver_too_new;
    if (!evidence.module_loaded) return module_not_loaded;
    const std::string library = library_version(failure);
    if (!library.empty() && !evidence.module_version.empty() && library != evidence.module_version) {
      return version_mismatch;
    }
    // The driver makes this node only once it has found a device, so hidden devices can leave it absent.
    if (!evidence.uvm_node && !maybe_hidden) return uvm_not_loaded;
  }
  if (maybe_hidden) return devices_hidden;
  return {};
}

Cause decide(const Failure& failure, const Evidence& evidence) {
  if (failure.step == Step::find_device_code) return no_gpu_code;
  if (failure.step == Step::load_library) {
    return evidence.wsl ? wsl_driver : cause_of_absent_card(evidence).value_or(no_driver);
  }
  if (contains(failure.library_path, "/stubs/")) return stub_library;
  if (failure.step == Step::check_version && failure.code == code::success) return driver_too_old;

  const bool found_no_device = failure.step == Step::initialise || failure.step == Step::find_device;
  const bool starting = failure.step <= Step::create_context;
  const bool refused = failure.code == code::operating_system || failure.code == code::not_permitted;
  const std::optional<Cause> by_code = cause_of_code(failure.code);
  if (found_no_device && !evidence.denied_nodes.empty() && (refused || !by_code) &&
      !(evidence.container && failure.code == code::not_permitted)) {
    return no_permission;
  }
  if (by_code) return *by_code;
  if (failure.code == code::not_permitted && evidence.container) return container_lost_gpu;
  if (failure.step == Step::check_result || code::is_sticky(failure.code)) return kernel_failed;

  if (failure.step == Step::create_context && failure.device && failure.device->compute_mode != 0) {
    return device_reserved;
  }
  if (found_no_device) {
    if (const auto cause = cause_in_system(failure, evidence)) return *cause;
  }
  if (starting && evidence.module_loaded && !evidence.uvm_node) return uvm_not_loaded;
  if (starting && failure.code == code::unknown && evidence.uvm_node) return after_suspend;
  if (failure.code == code::device_unavailable) return device_reserved;
  return unknown;
}

std::string format_version(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string oldest_driver(const DeviceCode& device_code) {
  const int major = device_code.toolkit_version / 1000;
  if (major == 12) return "525";
  if (major == 13) return "580";
  return fmt::format("one for CUDA {}", major);
}

std::vector<std::string> describe(const Failure& failure) {
  std::vector<std::string> lines{failure.message};
  const DeviceCode& built = failure.device_code;
  if (failure.driver_version != 0) {
    lines.push_back(fmt::format("the driver supports CUDA {}; this build needs {}",
                                format_version(failure.driver_version), format_version(built.oldest_driver_version())));
  }
  if (!failure.device) return lines;
  const DeviceFacts& device = *failure.device;
  lines.push_back(fmt::format("{} is sm_{}; this build has {}, from CUDA {}", device.name, device.sm, built.targets,
                              format_version(built.toolkit_version)));
  lines.push_back(fmt::format("GPU memory: {} free, {} in total, {} needed",
                              failure.free_bytes ? format_bytes(*failure.free_bytes) : "an unknown amount",
                              format_bytes(device.total_bytes), format_bytes(failure.needed_bytes)));
  if (device.compute_mode != 0) {
    lines.push_back(fmt::format("compute mode: {}", device.compute_mode == 2 ? "prohibited" : "exclusive"));
  }
  return lines;
}

}  // namespace

std::string_view step_name(Step step) {
  constexpr std::string_view names[] = {"finding this build's GPU code",
                                        "loading the driver library",
                                        "checking the driver's version",
                                        "initialising the driver",
                                        "finding a device",
                                        "creating a context",
                                        "loading the kernels",
                                        "allocating memory",
                                        "running a test kernel",
                                        "checking the test kernel's result"};
  static_assert(std::size(names) == static_cast<size_t>(Step::check_result) + 1);
  return names[static_cast<size_t>(step)];
}

Diagnosis diagnose(const Failure& failure, const Evidence& evidence) {
  const Cause cause = decide(failure, evidence);
  std::vector<std::string> lines = describe(failure);
  for (std::string& line : describe(evidence)) lines.push_back(std::move(line));
  const std::string driver = oldest_driver(failure.device_code);
  return {.cause = cause.id,
          .problem = cause.problem,
          .step = failure.step,
          .code = failure.code,
          .evidence = std::move(lines),
          .library_path = failure.library_path,
          .fix = fmt::format(fmt::runtime(cause.fix), fmt::arg("driver", driver))};
}

}  // namespace hotrow::gpu
