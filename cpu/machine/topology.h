#pragma once

#include <cstddef>
#include <string>

namespace hotrow::cpu {

// The part of the machine that this process may use.
struct Topology {
  std::string name;
  size_t logical_cpus = 1;
  size_t cores = 1;
  size_t performance_cores = 1;
  size_t numa_nodes = 1;
};

Topology read_topology();

}  // namespace hotrow::cpu
