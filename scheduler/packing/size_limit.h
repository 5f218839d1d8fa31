#pragma once

#include "runtime/model/config.h"
#include "scheduler/packing/options.h"

// How large a pack may be, from the model's shape and the machine's memory alone.
namespace hotrow {

// To fit the machine, a default pack may have this many times the KL of Q4_K_M.
constexpr double most_kl_ratio = 4;

struct SizeLimit {
  enum Reason : uint8_t {
    none,
    given,     // --bits
    baseline,  // the size of Q4_K_M
    memory,    // less than that, to fit
    paged      // the size of Q4_K_M, since what would fit is too coarse
  };
  Reason reason = none;
  uint64_t bytes = UINT64_MAX;
};

// Throws Unattainable if --bits is too small, or if a default pack of a dense model would be too coarse to fit.
SizeLimit size_limit(const ModelConfig& config, const PackOptions& options);
// What the limit will cost, where it is not the usual one; or empty.
std::string describe(const SizeLimit& limit, const ModelConfig& config, const PackOptions& options);

// For a pack that turns out too coarse at the size that fits: `paged`, or for a dense model Unattainable.
SizeLimit limit_beyond_memory(const ModelConfig& config, const PackOptions& options);

// The largest file whose weights leave room for a context and for other programs.
uint64_t room_for_pack(const ModelConfig& config, const PackOptions& options);
// With 2 bits wherever a pack can have them.
uint64_t smallest_pack_bytes(const ModelConfig& config);
[[noreturn]] void refuse_bits(double bits, double least);

}  // namespace hotrow
