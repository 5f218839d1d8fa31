#include "gpu/model/workspace.h"

#include <algorithm>

#include "gpu/kernels/attention.h"
#include "gpu/kernels/delta_net.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

// The most that one token needs in any product, given what one use needs.
template <class Size>
size_t largest_for_token(const ModelConfig& config, Size size) {
  return config.max_over_products([&](const ProductSpec& product) { return product.uses_per_token * size(product); });
}

size_t largest_outputs(const ModelConfig& config) { return largest_for_token(config, output_stride); }

size_t mixer_input_stride(const LayerSpec& layer) { return output_stride(layer.mixer_input()); }

size_t attention_heads(const LayerSpec& layer) { return layer.is_recurrent() ? 0 : layer.attention().heads; }

size_t partial_floats(const LayerSpec& layer) {
  return layer.is_recurrent() ? 0 : layer.attention().heads * partial_size(layer.attention().head_size);
}

size_t delta_query_and_key_floats(const LayerSpec& layer) {
  const auto* delta = std::get_if<DeltaNetSpec>(&layer.mixer);
  return delta != nullptr ? 2 * delta->key_heads * delta_max_key_size : 0;
}

size_t gated_ffns(const LayerSpec& layer) { return std::ranges::count_if(layer.ffns, &FfnSpec::has_output_gate); }

bool has_float_rows(const Model& model) {
  const auto holds_floats = [](const SourceMatrix& matrix) {
    return std::any_of(matrix.parts.begin(), matrix.parts.end(),
                       [](const auto& part) { return is_float(part.weights.type); });
  };
  const auto* head = std::get_if<DenseMatrix>(&model.head);
  bool found = head != nullptr && is_float(head->type);
  for (const Layer& layer : model.layers) {
    for (const std::vector<Matrix>& matrices : layer.matrices) {
      for (const Matrix& matrix : matrices) found |= !model.packing && holds_floats(std::get<SourceMatrix>(matrix));
    }
    found |= layer.neurons && (holds_floats(layer.neurons->reduce) || holds_floats(layer.neurons->expand) ||
                               holds_floats(layer.neurons->gate_up));
  }
  return found;
}

}  // namespace

uint32_t output_stride(const ProductSpec& product) { return padded_length(product.outputs); }

uint32_t most_parts(const ProductSpec& product, size_t tokens) {
  // Enough sums to fill the largest card, unless a part would have very few rows.
  constexpr size_t enough_sums = 1 << 17, least_rows = 128;
  const size_t useful = std::min({enough_sums / (product.uses_per_token * output_stride(product)),
                                  product.inputs / least_rows, size_t{most_row_parts}});
  return std::max(tokens > short_batch / 2 ? useful / 2 : useful, divide_up(product.inputs, gather_rows));
}

uint32_t coefficient_groups(size_t inputs) { return 2 * divide_up(inputs, 2 * coefficient_rows); }

Workspace::Workspace(Arena& arena, const Model& model, size_t tokens) {
  const ModelConfig& config = model.config;

  const size_t uses = tokens * config.most_experts_used(), width = padded_length(config.width),
               rank = model.largest_rank();
  arena.take(places, tokens);
  arena.take(angles, tokens * config.angle_count());
  arena.take(residual, tokens * width);
  arena.take(layer_energy, tokens * energy_size);
  arena.take(ffn_energy, tokens * energy_size);
  arena.take(qkv, tokens * config.max_over_layers(mixer_input_stride));
  arena.take(attended,
             tokens * config.max_over_layers([](const LayerSpec& layer) { return layer.mixer_output().inputs; }));
  for (size_t ffn = 0; ffn < max_ffns; ++ffn) {
    const auto stride = [&](const ProductSpec& product) {
      return product.to == Port::neurons && product.ffn == ffn ? output_stride(product) : 0;
    };
    arena.take(neuron_sums[ffn], tokens * largest_for_token(config, stride));
  }
  arena.take(branch, std::max<size_t>(uses, rank > 0 ? max_neuron_parts : 0) * width);
  // Only a short batch has partial sums, so they lie where a long one has the rest of the CPU's share.
  const size_t short_tokens = std::min(tokens, short_batch);
  const size_t short_share = short_tokens * largest_outputs(config);
  const auto partials_for = [&](size_t count) {
    return count * largest_for_token(config, [&](const ProductSpec& product) {
             return most_parts(product, count) * output_stride(product);
           });
  };
  const size_t partials =
      model.packing ? std::max(partials_for(short_tokens), partials_for(std::min(tokens, short_batch / 2))) : 0;
  arena.take(host_sums, std::max(tokens * largest_outputs(config), short_share + partials));
  partial_sums = host_sums != nullptr ? host_sums + short_share : nullptr;
  if (model.packing) {
    arena.take(coefficients, tokens * largest_for_token(config, [](const ProductSpec& product) {
                               return 2 * coefficient_groups(product.inputs);
                             }));
  }
  if (!model.packing || rank > 0) {
    const size_t groups = tokens * largest_for_token(config, [&](const ProductSpec& product) {
                            return divide_up(std::max(rank, product.inputs), group_inputs);
                          });
    arena.take(input_groups, groups);
    if (has_float_rows(model)) arena.take(input_floats, groups * group_inputs);
    arena.take(neuron_values, rank > 0 ? tokens * std::max(rank, config.most_neurons()) : 0);
  }
  arena.take(attention_partials, most_partials * config.max_over_layers(partial_floats));
  arena.take(attention_arrivals, config.max_over_layers(attention_heads));
  arena.take(state_runs, config.is_recurrent() ? tokens : 0);
  arena.take(delta_queries_and_keys, tokens * config.max_over_layers(delta_query_and_key_floats));
  arena.take(router_logits, tokens * config.most_experts());
  arena.take(choices, uses);
  arena.take(shared_choices, tokens * config.max_over_layers(gated_ffns));
  arena.take(expert_counts, config.most_experts());
  arena.take(expert_lists, config.most_experts() * tokens);
  arena.take(queries, head_queries);
  arena.take(query_values, head_queries * width);
  arena.take(coarse_logits, head_queries * config.vocabulary);
  arena.take(counters, 1);
  arena.take(spare_word, 1);
}

Mailbox::Mailbox(Arena& arena, const Model& model, size_t tokens, bool handovers) {
  const ModelConfig& config = model.config;
  const size_t largest_inputs = largest_for_token(config, [](const ProductSpec& product) { return product.inputs; });
  arena.take(places, tokens);
  arena.take(state_runs, config.is_recurrent() ? tokens : 0);
  arena.take(angles, tokens * config.angle_count());
  arena.take(residual, tokens * padded_length(config.width));
  arena.take(inputs,
             handovers ? tokens * std::max<size_t>(largest_inputs, config.max_over_layers(mixer_input_stride)) : 0);
  arena.take(sums, handovers ? tokens * largest_outputs(config) : 0);
  arena.take(scores, handovers && model.largest_rank() > 0 ? tokens * config.most_neurons() : 0);
  arena.take(choices, tokens * config.most_experts_used());
  arena.take(sinks, tokens);
  arena.take(expert_counts, config.most_experts());
  arena.take(logits, head_queries * config.vocabulary);
  arena.take(counters, 1);
}

uint64_t workspace_bytes(const Model& model, size_t tokens) {
  Arena arena;
  const Workspace measured(arena, model, tokens);
  return arena.used();
}

uint64_t mailbox_bytes(const Model& model, size_t tokens, bool handovers) {
  Arena arena;
  const Mailbox measured(arena, model, tokens, handovers);
  return arena.used();
}

}  // namespace hotrow::gpu
