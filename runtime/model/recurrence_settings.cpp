#include "runtime/model/recurrence_settings.h"

#include <limits>

namespace hotrow {
namespace {

bool has_sigmoid_gate(const Settings& settings, const Architecture& architecture) {
  if (!architecture.reads("output_gate_type")) return false;
  const auto type = settings.value("output_gate_type", settings.value<std::string>("hidden_act", "silu"));
  if (type == "sigmoid" || type == "silu") return type == "sigmoid";
  settings.refuse(fmt::format("output_gate_type \"{:.40}\" is not supported", type),
                  "use a model with sigmoid or silu");
}

DeltaNetSpec read_delta_net(const Settings& settings, const Architecture& architecture) {
  const DeltaNetSpec delta{.key_heads = settings.count("linear_num_key_heads", 1024, 16),
                           .value_heads = settings.count("linear_num_value_heads", 1024, 32),
                           .key_size = settings.count("linear_key_head_dim", max_head_size, 128),
                           .value_size = settings.count("linear_value_head_dim", max_head_size, 128),
                           .taps = settings.count("linear_conv_kernel_dim", ConvolutionSpec::max_taps, 4),
                           .tiled_heads = settings.value("gguf_tiled_heads", false),
                           .sigmoid_gate = has_sigmoid_gate(settings, architecture)};
  if (delta.value_heads % delta.key_heads != 0 || delta.channels() > max_width) {
    settings.refuse(fmt::format("{} value heads of size {} on {} key heads of size {} is not a usable shape",
                                delta.value_heads, delta.value_size, delta.key_heads, delta.key_size));
  }
  return delta;
}

// transformers writes infinity as an object.
float read_time_step_bound(const Json& bound) {
  if (bound == Json{{"__float__", "Infinity"}}) return INFINITY;
  const auto value = bound.get<double>();
  return value > std::numeric_limits<float>::max() ? INFINITY : static_cast<float>(std::max(value, 0.0));
}

MambaSpec read_mamba(const Settings& settings, const ModelConfig& config) {
  const bool own_activation = config.architecture->reads("mamba_hidden_act");
  MambaSpec mamba{.heads = settings.count("mamba_num_heads", 1024),
                  .groups = settings.count("n_groups", 1024),
                  .state_size = settings.count("ssm_state_size", 1024),
                  .taps = settings.count("conv_kernel", ConvolutionSpec::max_taps, 4),
                  .has_convolution_bias = settings.value("use_conv_bias", true),
                  .activation = settings.activation(own_activation ? "mamba_hidden_act" : "hidden_act")};
  mamba.head_size = settings.has("mamba_head_dim") ? settings.count("mamba_head_dim", max_width)
                                                   : settings.count("mamba_expand", 64) * config.width / mamba.heads;
  if (settings.has("time_step_limit")) {
    mamba.least_time_step = read_time_step_bound(settings.at("time_step_limit").at(0));
    mamba.most_time_step = read_time_step_bound(settings.at("time_step_limit").at(1));
  }
  if (mamba.head_size == 0 || mamba.heads % mamba.groups != 0 || mamba.convolution().channels > max_width) {
    settings.refuse(fmt::format("{} Mamba heads of size {} in {} groups with a state of {} is not a usable shape",
                                mamba.heads, mamba.head_size, mamba.groups, mamba.state_size));
  }
  return mamba;
}

ShortConvolutionSpec read_short_convolution(const Settings& settings, size_t width) {
  const size_t taps = settings.count("conv_L_cache", ConvolutionSpec::max_taps, 3);
  if (taps < 2) settings.refuse("conv_L_cache is 1, so no token would see another");
  return {{.channels = width, .taps = taps, .has_bias = settings.truthy("conv_bias")}};
}

}  // namespace

MixerSpec read_recurrence(const Settings& settings, const ModelConfig& config) {
  if (config.architecture->recurrence == Recurrence::delta_net) return read_delta_net(settings, *config.architecture);
  if (config.architecture->recurrence == Recurrence::mamba) return read_mamba(settings, config);
  return read_short_convolution(settings, config.width);
}

}  // namespace hotrow
