#pragma once

#include "cpu/team.h"
#include "predictor/placement/read_counts.h"
#include "runtime/formats/container.h"

// What a model read on some text, and the file that keeps it (docs/profile.md).
namespace hotrow {

constexpr uint64_t max_profile_tokens = UINT32_MAX;

// Both come from content, so they survive moving and copying the model.
struct ModelIdentity {
  uint64_t source = 0;   // the source's files; every pack of them has the same
  uint64_t variant = 0;  // what decides which rows are read: their order and the thresholds
};
ModelIdentity identify(cpu::Team& team, const Model& model, Reporter& reporter);

// Of a layer with a NeuronFfn.
struct NeuronReads {
  struct Totals {
    uint64_t bytes = 0;  // of the neurons' rows. A picked neuron whose ReLU is closed reads only its first
    // Over a sample of the tokens, for which every neuron was computed.
    uint64_t picked = 0;
    uint64_t fired = 0;
    uint64_t picked_and_fired = 0;
  };
  Totals totals;
  std::vector<uint32_t> picks;  // [neurons]
};

struct Profile {
  struct Totals {
    uint64_t tokens = 0;
    uint64_t cache_bytes = 0;  // of the KV cache
    uint64_t head_bytes = 0;   // for `head_tokens` of the tokens
    uint64_t head_tokens = 0;
  };

  ModelIdentity identity;
  Totals totals;
  ModelReads reads;
  std::vector<NeuronReads> neurons;  // [layers]

  // With no tokens.
  Profile(const Model& model, ModelIdentity of);
  // Adds one of the same identity.
  void merge(const Profile& other);
};

void write_profile(ContainerWriter& writer, const Profile& profile, const Model& model);
// One of another source, pack or version is an Error that names both.
Profile read_profile(const Path& path, const Model& model, ModelIdentity identity);

// Replaces the frequencies that placement goes by.
void apply_profile(const Profile& profile, Model& model);
// The same from a file, which may also be of another pack of this source: then only its experts' counts apply.
// Returns a description of what was applied.
std::string apply_profile_file(const Path& path, Model& model, ModelIdentity identity);

}  // namespace hotrow
