#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/base/file.h"

namespace hotrow::gpu {

struct PciCard {
  std::string slot;  // "0000:01:00.0"
  unsigned device_id = 0;
  std::string driver;  // the kernel driver that owns it; empty if none does
};

// What the system says about NVIDIA hardware and its driver. Many causes share one result code; this parts them.
struct Evidence {
  bool pci_visible = false;  // sandboxes may hide the bus, and then `cards` proves nothing
  std::vector<PciCard> cards;
  bool module_loaded = false;
  std::string module_version;  // "580.65.06"; empty if unknown
  bool control_node = false;   // /dev/nvidiactl
  bool uvm_node = false;       // /dev/nvidia-uvm
  std::vector<std::string> denied_nodes;
  bool container = false;
  bool wsl = false;
  std::optional<std::string> visible_devices;  // CUDA_VISIBLE_DEVICES
};

// Reads proc/, sys/ and dev/ under `root`, and the environment. What cannot be read counts as absent.
Evidence gather_evidence(const Path& root);

std::vector<std::string> describe(const Evidence& evidence);

}  // namespace hotrow::gpu
