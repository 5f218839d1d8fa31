#include "gpu/probe/evidence.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace hotrow::gpu {
namespace {

constexpr unsigned nvidia_vendor = 0x10de;
constexpr unsigned display_class = 0x03;  // the same vendor also makes audio functions and bridges

bool present(const Path& path) { return access(path.c_str(), F_OK) == 0; }

std::string first_line(const Path& path) {
  std::string line;
  std::ifstream file(path);
  std::getline(file, line);
  return line;
}

unsigned read_hex(const Path& path) { return std::strtoul(first_line(path).c_str(), nullptr, 16); }

std::vector<Path> sorted_entries(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::sort(entries.begin(), entries.end());
  return entries;
}

// The open and the proprietary module word their banners differently; in both the first dotted number is the version.
std::string version_in(const std::string& banner) {
  std::istringstream words(banner);
  for (std::string word; words >> word;) {
    if (word.find('.') != std::string::npos && word.find_first_not_of("0123456789.") == std::string::npos) return word;
  }
  return {};
}

}  // namespace

Evidence gather_evidence(const Path& root) {
  Evidence evidence;
  for (const Path& device : sorted_entries(root / "sys/bus/pci/devices")) {
    evidence.pci_visible = true;
    if (read_hex(device / "vendor") != nvidia_vendor || read_hex(device / "class") >> 16 != display_class) continue;
    std::error_code unbound;
    evidence.cards.push_back({.slot = device.filename(),
                              .device_id = read_hex(device / "device"),
                              .driver = std::filesystem::read_symlink(device / "driver", unbound).filename()});
  }

  const Path banner = root / "proc/driver/nvidia/version";
  evidence.module_loaded = present(banner);
  evidence.module_version = version_in(first_line(banner));

  evidence.control_node = present(root / "dev/nvidiactl");
  evidence.uvm_node = present(root / "dev/nvidia-uvm");
  for (const char* node : {"dev/nvidiactl", "dev/nvidia-uvm", "dev/nvidia0"}) {
    if (present(root / node) && access((root / node).c_str(), R_OK | W_OK) != 0) {
      evidence.denied_nodes.push_back(Path("/") / node);
    }
  }

  evidence.container = present(root / ".dockerenv") || present(root / "run/.containerenv");
  evidence.wsl = present(root / "dev/dxg");
  // Set but empty differs from unset: it hides every device.
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) evidence.visible_devices = visible;
  return evidence;
}

std::vector<std::string> describe(const Evidence& evidence) {
  std::vector<std::string> lines;
  if (evidence.cards.empty()) {
    lines.emplace_back(evidence.pci_visible ? "no NVIDIA card on the PCI bus" : "the PCI bus is not visible");
  }
  for (const PciCard& card : evidence.cards) {
    lines.push_back(fmt::format("NVIDIA card {:04x} at {}, kernel driver: {}", card.device_id, card.slot,
                                card.driver.empty() ? "none" : card.driver));
  }
  lines.push_back(evidence.module_loaded ? "kernel module loaded: " + evidence.module_version
                                         : "no /proc/driver/nvidia/version");
  if (!evidence.control_node) lines.emplace_back("no /dev/nvidiactl");
  if (!evidence.uvm_node) lines.emplace_back("no /dev/nvidia-uvm");
  for (const std::string& node : evidence.denied_nodes) lines.push_back("no permission to read and write " + node);
  if (evidence.container) lines.emplace_back("running in a container");
  if (evidence.wsl) lines.emplace_back("running in WSL 2 (/dev/dxg exists)");
  if (evidence.visible_devices) lines.push_back(fmt::format("CUDA_VISIBLE_DEVICES=\"{}\"", *evidence.visible_devices));
  return lines;
}

}  // namespace hotrow::gpu
