#include "scheduler/packing/size_limit.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/units.h"
#include "scheduler/packing/baseline.h"

namespace hotrow {
namespace {

// Over the KL of Q4_K_M: a line through the measurements in docs/packing.md.
double expected_kl_ratio(const ModelConfig& config, uint64_t bytes) {
  constexpr double at_same_size = 0.65, doublings_per_bit = 1.68;
  const double fewer_bits = config.bits_per_parameter(baseline_bytes(config)) - config.bits_per_parameter(bytes);
  return at_same_size * std::exp2(doublings_per_bit * fewer_bits);
}

double bits_within(const ModelConfig& config, uint64_t bytes) {
  return std::floor(100 * config.bits_per_parameter(bytes)) / 100;
}

}  // namespace

uint64_t room_for_pack(const ModelConfig& config, const PackOptions& options) {
  const uint64_t eighth = options.memory_bytes / 8;
  uint64_t room = options.memory_bytes - eighth - std::min(eighth, GiB);
  for (const LayerSpec& layer : config.specs) room += layer.ngrams.rows * layer.ngrams.row_size;  // it stays on disk
  return room;
}

uint64_t smallest_pack_bytes(const ModelConfig& config) {
  const uint64_t table = config.vocabulary * config.vocabulary_width;
  return config.layer_weights() / 4 + table / 2 + (config.tied_head ? 0 : table / 4) + config.side_weights() / 2;
}

void refuse_bits(double bits, double least) {
  throw Unattainable(
      fmt::format("--bits {} is too small: this model needs at least {:.2f} bits for each weight", bits, least),
      fmt::format("use --bits {:.2f} or more", std::ceil(least * 100) / 100));
}

SizeLimit limit_beyond_memory(const ModelConfig& config, const PackOptions& options) {
  const uint64_t usual = baseline_bytes(config), room = room_for_pack(config, options);
  if (config.has_router()) return {SizeLimit::paged, usual};
  const std::string problem =
      fmt::format("this model does not fit in {} at a good quality", format_bytes(options.memory_bytes));
  const std::string elsewhere =
      fmt::format("--bits {} makes the usual pack, for a larger machine", bits_within(config, usual));
  if (room < smallest_pack_bytes(config) * 41 / 40) throw Unattainable(problem, "choose a smaller model; " + elsewhere);
  throw Unattainable(
      problem, fmt::format("--bits {} would fit, at about {:.0f} times the KL of Q4_K_M; {}", bits_within(config, room),
                           std::max(most_kl_ratio, expected_kl_ratio(config, room)), elsewhere));
}

SizeLimit size_limit(const ModelConfig& config, const PackOptions& options) {
  if (options.bits) {
    const auto bytes = static_cast<uint64_t>(*options.bits * static_cast<double>(config.parameters()) / 8);
    const uint64_t least = smallest_pack_bytes(config);
    if (bytes < least) refuse_bits(*options.bits, config.bits_per_parameter(least + config.layer_weights() / 40));
    return {SizeLimit::given, bytes};
  }
  if (options.max_kl) return {};
  const uint64_t usual = baseline_bytes(config), room = room_for_pack(config, options);
  if (usual <= room) return {SizeLimit::baseline, usual};
  if (expected_kl_ratio(config, room) <= most_kl_ratio) return {SizeLimit::memory, room};
  return limit_beyond_memory(config, options);
}

std::string describe(const SizeLimit& limit, const ModelConfig& config, const PackOptions& options) {
  const std::string memory = format_bytes(options.memory_bytes);
  if (limit.reason == SizeLimit::paged)
    return fmt::format("no pack of good quality fits in {}, so it keeps its quality, and its experts page from disk",
                       memory);
  if (limit.reason != SizeLimit::memory) return "";
  return fmt::format(
      "to fit in {} it gets {} bits for each weight, at about {:.1f} times the KL of Q4_K_M; --bits sets another size",
      memory, bits_within(config, limit.bytes), std::max(1.0, expected_kl_ratio(config, limit.bytes)));
}

}  // namespace hotrow
