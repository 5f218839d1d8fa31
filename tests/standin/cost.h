#pragma once

// What a kernel costs on the simulated clock. See docs/standin.md.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "tests/standin/control.h"

namespace hotrow::standin {

constexpr size_t sector_bytes = 32;  // what the caches load at once

// What one block did.
struct Tally {
  uint64_t instructions = 0;     // of single threads, beside those that unpack what was loaded
  uint64_t int8_mmas = 0;        // for each lane
  uint64_t tensor_products = 0;  // in int8, or as many of those as take as long
  uint64_t l2_sectors = 0;       // that missed its multiprocessor's own cache
  uint64_t dram_sectors = 0;     // that missed L2 too
};
extern Tally tally;  // of the running block

// Each cache starts empty: L2 for a launch, and L1 for a block.
void start_launch(const Settings& settings);
void start_block(unsigned threads);

constexpr size_t l1_sectors = 2048;
extern uint64_t l1_tags[l1_sectors];
extern uint64_t block_stamp;  // above the bits of any sector's number
void miss_l1(uint64_t sector);

inline void count_load(const void* address) {
  const uint64_t sector = reinterpret_cast<uintptr_t>(address) / sector_bytes;
  if (l1_tags[sector % l1_sectors] != (sector | block_stamp)) miss_l1(sector);
}

// Products in halves with sums in floats, as on a GeForce card.
constexpr uint64_t half_product_cost = 4;

// Of a launch of `blocks`, of which `tallies` are all or a sample. It leaves out the fixed time.
KernelCost cost_of(std::string_view kernel, std::span<const Tally> tallies, uint64_t blocks, const Settings& settings);

}  // namespace hotrow::standin
