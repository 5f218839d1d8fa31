#include "tests/standin/cost.h"

#include <algorithm>
#include <queue>
#include <vector>

#include "runtime/base/units.h"

namespace hotrow::standin {

Tally tally;
uint64_t l1_tags[l1_sectors];
uint64_t block_stamp;

namespace {

// Compiled for sm_89, the loops over weights take 4 to 6.5 instructions for a byte.
constexpr double instructions_for_a_byte = 5;
constexpr uint64_t instructions_for_a_thread = 50;  // to find its work, and to write its result
constexpr uint64_t stamp_step = uint64_t{1} << 43;

std::vector<uint64_t> l2_tags;
uint64_t launch_stamp;

// With its operands' loads, the scaling of its sums, and stalls. The kernels for a few tokens are fitted to an H100's
// times. No card has timed those for prompts, which are charged what gemm_int8 would take with dp4a.
uint64_t instructions_for_an_mma(std::string_view kernel) {
  return kernel == "gemm_int8" || kernel == "gemm_stored_prompt" ? 45 : 100;
}

double seconds_of(const Tally& block, uint64_t mma_instructions, const Settings& settings) {
  const auto bytes = static_cast<double>(block.l2_sectors * sector_bytes);
  const double instructions =
      static_cast<double>(block.instructions + mma_instructions * block.int8_mmas) + instructions_for_a_byte * bytes;
  return settings.sm_count *
         std::max({bytes / (settings.l2_gb_s * 1e9), instructions / (settings.instructions_t_s * 1e12),
                   static_cast<double>(block.tensor_products) / (settings.tensor_t_s * 1e12)});
}

}  // namespace

void start_launch(const Settings& settings) {
  l2_tags.resize(settings.l2_mib * MiB / sector_bytes);
  launch_stamp += stamp_step;
}

void start_block(unsigned threads) {
  tally = {.instructions = instructions_for_a_thread * threads};
  block_stamp += stamp_step;
}

void miss_l1(uint64_t sector) {
  l1_tags[sector % l1_sectors] = sector | block_stamp;
  ++tally.l2_sectors;
  uint64_t& tag = l2_tags[static_cast<uint32_t>(sector) % static_cast<uint32_t>(l2_tags.size())];
  tally.dram_sectors += tag != (sector | launch_stamp) ? 1 : 0;
  tag = sector | launch_stamp;
}

KernelCost cost_of(std::string_view kernel, std::span<const Tally> tallies, uint64_t blocks, const Settings& settings) {
  // Each block goes to the multiprocessor that is free first.
  std::priority_queue<double, std::vector<double>, std::greater<>> free_at({}, std::vector<double>(settings.sm_count));
  const uint64_t mma_instructions = instructions_for_an_mma(kernel);
  KernelCost cost{.launches = 1};
  for (uint64_t index = 0; index < blocks; ++index) {
    const Tally& block = tallies[index % tallies.size()];
    const double end = free_at.top() + seconds_of(block, mma_instructions, settings);
    free_at.pop();
    free_at.push(end);
    cost.seconds = std::max(cost.seconds, end);
    cost.l2_bytes += block.l2_sectors * sector_bytes;
    cost.dram_bytes += block.dram_sectors * sector_bytes;
  }
  cost.seconds = std::max(cost.seconds, static_cast<double>(cost.dram_bytes) / (settings.vram_gb_s * 1e9));
  return cost;
}

}  // namespace hotrow::standin
