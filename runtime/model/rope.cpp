#include "runtime/model/rope.h"

#include <algorithm>
#include <numbers>

#include "runtime/model/config.h"
#include "runtime/model/settings.h"

namespace hotrow {
namespace {

constexpr auto original_key = "original_max_position_embeddings";  // phi3 keeps it outside, and there it wins
constexpr double turn = 2 * std::numbers::pi;
// GGUF's way to stop a pair. Its tiny sines would give denormal numbers, which are slow.
constexpr float stopping_divisor = 1e30F;

std::string rope_type(const Settings& scaling) {
  return scaling.value("rope_type", scaling.value<std::string>("type", "default"));
}

// Slows each frequency by the factor, but for the share of it that `kept(index, frequency)` gives.
template <class Kept>
void interpolate(Rope& rope, double factor, Kept kept) {
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    const double frequency = rope.frequencies[i], share = std::clamp(kept(static_cast<double>(i), frequency), 0.0, 1.0);
    rope.frequencies[i] = static_cast<float>(frequency * (share + (1 - share) / factor));
  }
}

std::vector<float> divided(const Settings& scaling, const char* key, std::vector<float> frequencies) {
  const auto divisors = scaling.value<std::vector<float>>(key, {});
  if (divisors.size() != frequencies.size() ||
      !std::all_of(divisors.begin(), divisors.end(), [](float divisor) { return divisor > 1e-9F; })) {
    scaling.refuse(fmt::format("RoPE's {} must be {} positive numbers", key, frequencies.size()));
  }
  for (size_t i = 0; i < divisors.size(); ++i) {
    frequencies[i] = divisors[i] < stopping_divisor ? frequencies[i] / divisors[i] : 0;
  }
  return frequencies;
}

double yarn_gain(double factor, double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); }

void apply_yarn(Rope& rope, const Settings& scaling, double theta, double original, double factor) {
  const auto size = static_cast<double>(2 * rope.frequencies.size());
  const auto index_of = [&](double turns) {
    return size * std::log(original / (turns * turn)) / (2 * std::log(theta));
  };
  double low = index_of(scaling.positive("beta_fast", 32)), high = index_of(scaling.positive("beta_slow", 1));
  if (scaling.value("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, size - 1);
  interpolate(rope, factor, [&](double i, double) { return 1 - (i - low) / (high != low ? high - low : 0.001); });
  const auto gain_for = [&](double weight) { return yarn_gain(factor, weight); };
  const double weight = scaling.value("mscale", 0.0), all = scaling.value("mscale_all_dim", 0.0);
  rope.gain = scaling.real("attention_factor", weight > 0 && all > 0 ? gain_for(weight) / gain_for(all) : gain_for(1));
}

Rope read_rope(const Settings& settings, const Settings& scaling, double default_theta, const ModelConfig& config,
               size_t head_size) {
  const float theta = scaling.real("rope_theta", default_theta);
  const auto whole = static_cast<double>(head_size);
  const double rotary_size = config.architecture->reads("rotary_dim") ? settings.positive("rotary_dim", whole) : whole;
  const double share =
      scaling.positive("partial_rotary_factor", settings.positive("partial_rotary_factor", rotary_size / whole));
  const std::string type = rope_type(scaling);
  const auto turned = static_cast<size_t>(std::min(share, 1.0) * whole);
  const size_t size = type == "proportional" ? head_size : turned;
  if (size < 2 || size % 2 != 0 || share > 1) {
    settings.refuse(fmt::format("RoPE over {} of a head of size {} is not a usable shape", share, head_size));
  }
  Rope rope{std::vector<float>(size / 2)};
  for (size_t i = 0; i < size / 2; ++i) {
    rope.frequencies[i] = 1 / std::pow(theta, static_cast<float>(2 * i) / static_cast<float>(size));
  }

  const auto longest = static_cast<double>(config.max_context);

  const double original = settings.positive(original_key, scaling.positive(original_key, longest));
  if (type == "linear") {
    interpolate(rope, scaling.positive("factor"), [](double, double) { return 0.0; });
  } else if (type == "proportional") {  // the pairs and their frequencies are the whole head's, but only the first turn
    std::ranges::fill(std::span(rope.frequencies).subspan(turned / 2), 0.F);
    interpolate(rope, scaling.positive("factor", 1), [](double, double) { return 0.0; });
  } else if (type == "llama3") {
    const double low = scaling.positive("low_freq_factor"), high = scaling.positive("high_freq_factor");
    interpolate(rope, scaling.positive("factor"), [&](double, double frequency) {
      return (original * frequency / turn - low) / std::max(high - low, 1e-9);
    });
  } else if (type == "longrope" || type == "su" || (type == "yarn" && scaling.has("long_factor"))) {
    const double factor = std::max(1.0, scaling.positive("factor", longest / original));
    rope.long_frequencies = divided(scaling, "long_factor", rope.frequencies);
    rope.frequencies = divided(scaling, "short_factor", rope.frequencies);
    rope.short_context = static_cast<size_t>(std::min(original, longest));
    rope.gain = scaling.real("attention_factor", std::sqrt(1 + std::log(factor) / std::log(std::max(original, 2.0))));
  } else if (type == "yarn") {
    apply_yarn(rope, scaling, theta, original, scaling.positive("factor", longest / original));
  } else if (type != "default") {
    settings.refuse(fmt::format("RoPE scaling \"{:.40}\" is not supported", type),
                    "use a model with default, linear, llama3, yarn, longrope or proportional RoPE");
  }
  if (scaling.has("gguf_divisors")) rope.frequencies = divided(scaling, "gguf_divisors", rope.frequencies);
  rope.gain *= settings.real("gguf_rope_gain", 1);
  return rope;
}

}  // namespace

void Rope::angles(size_t position, bool long_rope, float* out) const {
  const std::vector<float>& used = long_rope && !long_frequencies.empty() ? long_frequencies : frequencies;
  for (size_t i = 0; i < used.size(); ++i) {
    const float angle = static_cast<float>(position) * used[i];
    out[i] = std::cos(angle) * gain;
    out[used.size() + i] = std::sin(angle) * gain;
  }
}

float read_latent_score_gain(const Settings& settings) {
  const char* key = settings.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!settings.has(key)) return 1;
  const Settings rope = settings.child(key);
  if (rope_type(rope) == "default" || !rope.truthy("mscale_all_dim")) return 1;
  return static_cast<float>(std::pow(yarn_gain(rope.positive("factor"), rope.positive("mscale_all_dim")), 2));
}

QueryTemperature read_temperature(const Settings& settings, const ModelConfig& config) {
  const Settings rope = settings.child(settings.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (!rope.truthy("llama_4_scaling_beta")) return {};
  const size_t period = settings.count(original_key, 1 << 24, rope.count(original_key, 1 << 24, config.max_context));
  return {.beta = rope.real("llama_4_scaling_beta"), .period = static_cast<uint32_t>(period)};
}

std::vector<Rope> read_ropes(const Settings& settings, const ModelConfig& config, size_t head_size,
                             size_t windowed_head_size) {
  static const Json none = Json::object();
  const auto child = [&](const Settings& parent, const char* key, const Settings& fallback) {
    return parent.has(key) ? parent.child(key) : fallback;
  };
  const Settings empty(none, ""), parameters = child(settings, "rope_parameters", empty);
  const Settings global = child(parameters, "full_attention", parameters.has("sliding_attention") ? empty : parameters);
  const double theta = settings.positive("rope_theta", 10000);
  const bool local = config.architecture->local_rope;
  std::vector<Rope> ropes = {read_rope(settings, child(settings, "rope_scaling", global),
                                       local ? global.positive("rope_theta", theta) : theta, config, head_size)};
  if (!local) return ropes;
  ropes.push_back(read_rope(settings, child(parameters, "sliding_attention", empty),
                            settings.positive("rope_local_base_freq"), config, windowed_head_size));
  return ropes;
}

}  // namespace hotrow
