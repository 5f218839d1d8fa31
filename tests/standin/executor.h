#pragma once

// Runs a kernel on the calling thread: one block at a time, with a fiber for each of the block's threads.

#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "tests/standin/cost.h"

struct uint3 {
  unsigned x, y, z;
};
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace hotrow::standin {

struct KernelEntry {
  const char* name;
  size_t argument_bytes;
  void (*run_thread)(const void* arguments);
};
std::span<const KernelEntry> kernel_table();

struct Launch {
  const KernelEntry* kernel;
  uint3 grid, block;
  size_t shared_bytes;
  std::vector<std::byte> arguments;
  int sm = 0;  // the card's generation
};

struct Outcome {
  int code = 0;
  uint64_t bytes_read[2] = {};  // by Space
  KernelCost cost;
};

// Runs one in `sampling` of its blocks, but no fewer than a few.
Outcome run_kernel(const Launch& launch, const Settings& settings, uint64_t sampling, std::mt19937_64& random);

// The rest is for the running kernel.

extern Outcome outcome;
extern std::byte* dynamic_shared_memory;
extern unsigned current_lane;
extern int current_sm;

// Reports where the kernel was, and abandons it.
[[noreturn]] void fault(int code, const char* what, const void* address = nullptr);
// For a load from outside every allocation: faults unless it is of a constant in the module.
void check_module_load(const void* address);
// Waits for the block's unfinished threads. Returns how many of them gave `vote`.
unsigned block_barrier(bool vote);
// Waits for the lanes in `mask`, and returns the value that lane `source` gave; poison if it took no part.
uint64_t warp_exchange(unsigned mask, uint64_t value, unsigned source);
// As `source`, asks for a mask of the lanes whose value was not 0.
constexpr unsigned ballot_source = 32;

}  // namespace hotrow::standin
