#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/model/temperature.h"

namespace hotrow {

class Settings;
struct ModelConfig;

struct Rope {
  std::vector<float> frequencies;  // [pairs] radians for each position
  // LongRoPE has others for all the tokens of a sequence that is longer than `short_context`.
  std::vector<float> long_frequencies;
  size_t short_context = SIZE_MAX;
  float gain = 1;  // on the cosines and sines

  bool operator==(const Rope&) const = default;

  // Writes the cosines, then the sines.
  void angles(size_t position, bool long_rope, float* out) const;
};

// The model's RoPE, then that of its windowed layers if they have their own. `config` has its sizes already.
std::vector<Rope> read_ropes(const Settings& settings, const ModelConfig& config, size_t head_size,
                             size_t windowed_head_size);
// What scaled RoPE multiplies the scores of latent attention by.
float read_latent_score_gain(const Settings& settings);
// Which a config.json keeps among its RoPE parameters.
QueryTemperature read_temperature(const Settings& settings, const ModelConfig& config);

}  // namespace hotrow
