#include "gpu/model/workspace.h"

#include <algorithm>

#include "gpu/kernels/attention.h"
#include "gpu/kernels/delta_net.h"
#include "gpu/kernels/indexer.h"
#include "runtime/model/tensors.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

// The most that one token needs in any product, given what one use needs.
template <class Size>
size_t largest_for_token(const ModelConfig& config, Size size) {
  return config.max_over_products([&](const ProductSpec& product) { return product.uses_per_token * size(product); });
}

// For each token, of the CPU's share. Its experts give one sum.
size_t shared_outputs(const ProductSpec& product) {
  return product.routed && product.to == Port::neurons ? 0 : output_stride(product);
}

size_t expert_outputs(const LayerSpec& layer) { return layer.has_router() ? output_stride(layer.down()) : 0; }

size_t mixer_input_stride(const LayerSpec& layer) { return output_stride(layer.mixer_input()); }

size_t attention_heads(const LayerSpec& layer) { return layer.attends() ? layer.attention().heads : 0; }

bool has_indexer(const LayerSpec& layer) { return layer.attention().indexer.heads > 0; }

// A row that serves for the mixer's input or its output.
size_t mixer_floats(const LayerSpec& layer) {
  return std::max({mixer_input_stride(layer), layer.mixer_input_floats(), layer.mixer_output().inputs});
}

// Of attention, whose positions may be split. With an indexer, each token of a short batch has its own.
size_t split_tiles(const LayerSpec& layer) { return attention_heads(layer) * (has_indexer(layer) ? short_batch : 1); }

size_t partial_floats(const LayerSpec& layer) {
  return attention_heads(layer) * partial_size(layer.attention().value_size());
}

// For each token, of the matrices that are no products.
size_t side_input_groups(const ModelConfig& config) {
  const size_t of_latents = config.max_over_layers([](const LayerSpec& layer) {
    const LatentAttentionSpec& spec = layer.latent_attention();
    return std::max(divide_up(spec.query_rank, group_inputs),
                    spec.cached.heads * divide_up(std::max(spec.key_size, spec.cached.latent_size), group_inputs));
  });
  const size_t features = config.max_over_layers([](const LayerSpec& layer) { return layer.ngrams.features(); });
  const bool reads_width = config.per_layer.size > 0 || config.max_over_layers(&LayerSpec::expert_latent_size) > 0;
  const size_t inputs =
      std::max({reads_width ? config.width : 0, config.streams.count > 1 ? config.residual_floats() : 0,
                config.streams.rank, features});
  return std::max(of_latents, divide_up(inputs, group_inputs));
}

size_t expert_sum_floats(const LayerSpec& layer) {
  return layer.has_expert_norms || layer.expert_latent_size() > 0 ? output_stride(layer.down()) : 0;
}

size_t gated_ffns(const LayerSpec& layer) { return std::ranges::count_if(layer.ffns, &FfnSpec::has_output_gate); }

// In the experts that a token uses.
size_t active_neurons(const LayerSpec& layer) {
  size_t neurons = 0;
  for (size_t ffn = 0; ffn < layer.ffns.size(); ++ffn)
    neurons += layer.down(ffn).uses_per_token * layer.ffns[ffn].neurons;
  return neurons;
}

bool has_float_rows(const Model& model) {
  const auto holds_floats = [](const SourceMatrix& matrix) {
    return std::any_of(matrix.parts.begin(), matrix.parts.end(),
                       [](const auto& part) { return is_float(part.weights.type); });
  };
  const auto is_of_floats = [](const DenseMatrix& matrix) { return matrix.outputs > 0 && is_float(matrix.type); };
  const auto* head = std::get_if<DenseMatrix>(&model.head);
  bool found = (head != nullptr && is_of_floats(*head)) || is_of_floats(model.per_layer_projection) ||
               is_of_floats(model.head_streams_down) || is_of_floats(model.head_streams_up);
  for (const Layer& layer : model.layers) {
    for (const SideTensor& tensor : tensor_registry().side) found |= is_of_floats(tensor.of(layer));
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

uint32_t residual_stride(const ModelConfig& config) { return padded_length(config.residual_floats()); }

size_t earlier_ngram_features(const ModelConfig& config, size_t layer) {
  size_t features = 0;
  for (const LayerSpec& earlier : std::span(config.specs).first(layer)) features += earlier.ngrams.features();
  return features;
}

uint32_t most_parts(const ProductSpec& product, size_t tokens) {
  // Enough sums to fill the largest card, unless a part would have very few rows.
  constexpr size_t enough_sums = 1 << 17, least_rows = 128;
  const size_t useful = std::min({enough_sums / (product.uses_per_token * output_stride(product)),
                                  product.inputs / least_rows, size_t{most_row_parts}});
  return std::max(tokens > short_batch / 2 ? useful / 2 : useful, divide_up(product.inputs, gather_rows));
}

uint32_t coefficient_groups(size_t inputs) { return round_up(divide_up(inputs, coefficient_rows), gemm_step_groups); }

MixerScratch::MixerScratch(Arena& arena, const LayerSpec& layer, size_t tokens) {
  const AttentionSpec& attention = layer.attention();
  const size_t heads = tokens * attention_heads(layer);
  const auto* delta = std::get_if<DeltaNetSpec>(&layer.mixer);
  const size_t convolved = std::holds_alternative<MambaSpec>(layer.mixer) ? layer.convolution().channels : 0;
  arena.take(query_halves,
             heads * (chunks_in(attention.head_size) + chunks_in(attention.latent_size)) * head_chunk / 2);
  arena.take(queries, tokens * (delta != nullptr ? 2 * delta->key_heads * delta_max_key_size
                                                 : layer.latent_attention().queries()));
  arena.take(values, tokens * (attention.values_from_keys ? attention.keys() : convolved));
  arena.take(latent_queries, heads * attention.latent_size);
  arena.take(latent_mixes, heads * attention.latent_size);
  if (!has_indexer(layer)) return;
  const IndexerSpec& indexer = attention.indexer;
  arena.take(index_queries, tokens * index_head_groups(indexer.heads) * index_heads_at_once * indexer.size);
  lists.stride = indexer.budget + indexer.block;
  arena.take(lists.rows, tokens * lists.stride);
  arena.take(lists.lengths, tokens);
}

StreamScratch::StreamScratch(Arena& arena, const ModelConfig& config, size_t tokens) {
  if (config.streams.count == 1) return;
  arena.take(normed, tokens * config.residual_floats());
  arena.take(products, tokens * (config.residual_floats() + config.width));
}

Workspace::Workspace(Arena& arena, const Model& model, size_t shared_tokens, size_t tokens) {
  const ModelConfig& config = model.config;

  const size_t uses = tokens * config.most_experts_used(), width = padded_length(config.width),
               rank = model.largest_rank();
  arena.take(places, tokens);
  arena.take(angles, tokens * config.angle_count());
  arena.take(residual, tokens * width);
  if (config.streams.count > 1) {
    arena.take(streams, tokens * residual_stride(config));
    arena.take(mixed_streams, tokens * width);
    arena.take(bottleneck, tokens * (config.streams.rank + config.streams.count));
  }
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
  const size_t short_share = short_tokens * config.max_over_products(shared_outputs);
  const auto partials_for = [&](size_t count) {
    return count * largest_for_token(config, [&](const ProductSpec& product) {
             return most_parts(product, count) * output_stride(product);
           });
  };
  const size_t partials =
      model.packing ? std::max(partials_for(short_tokens), partials_for(std::min(tokens, short_batch / 2))) : 0;
  const size_t scratch = config.max_over_layers([&](const LayerSpec& layer) {
    return std::max(bytes_of_layout<MixerScratch>(layer, tokens), bytes_of_layout<StreamScratch>(config, tokens)) /
           sizeof(float);
  });
  arena.take(host_sums, std::max({shared_tokens * config.max_over_products(shared_outputs),
                                  tokens * config.max_over_layers(expert_outputs), short_share + partials, scratch}));
  partial_sums = host_sums != nullptr ? host_sums + short_share : nullptr;
  mixer_scratch = host_sums;
  arena.take(expert_sums, tokens * config.max_over_layers(expert_sum_floats));
  arena.take(per_layer, tokens * config.layers * config.per_layer.size);
  if (model.packing) {
    // In a streamed batch, only experts can go without tiles.
    arena.take(coefficients, largest_for_token(config, [&](const ProductSpec& product) {
                 return (product.routed ? tokens : shared_tokens) * 2 * coefficient_groups(product.inputs);
               }));
  }
  const size_t product_groups = largest_for_token(config, [&](const ProductSpec& product) {
    return !model.packing || rank > 0 ? divide_up(std::max(rank, product.inputs), group_inputs) : 0;
  });
  const size_t groups = tokens * std::max(product_groups, side_input_groups(config));
  arena.take(input_groups, groups);
  if (has_float_rows(model)) arena.take(input_floats, groups * group_inputs);
  arena.take(neuron_values, rank > 0 ? tokens * std::max(rank, config.max_over_layers(active_neurons)) : 0);
  arena.take(attention_partials, most_partials * config.max_over_layers(partial_floats));
  arena.take(attention_arrivals, config.max_over_layers(split_tiles));
  arena.take(state_runs, config.is_recurrent() ? tokens : 0);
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

Mailbox::Mailbox(Arena& arena, const Model& model, const Placement& placement, bool handovers) {
  const ModelConfig& config = model.config;
  const size_t tokens = placement.largest_batch(), shared_tokens = handovers ? placement.max_batch : 0;
  const size_t product_floats = config.max_over_products(
      [](const ProductSpec& product) { return std::max(product.inputs, shared_outputs(product)); });
  const size_t share = std::max(shared_tokens * product_floats, config.max_over_layers([&](const LayerSpec& layer) {
    if (!handovers || placement.layers[layer.index].attention_on_gpu) return size_t{0};
    return (layer.is_recurrent() || has_indexer(layer) ? tokens : shared_tokens) * mixer_floats(layer);
  }));
  const size_t expert_floats = handovers ? tokens * config.max_over_layers(expert_outputs) : 0;
  arena.take(places, tokens);
  arena.take(state_runs, config.is_recurrent() ? tokens : 0);
  arena.take(angles, tokens * config.angle_count());
  arena.take(block_angles, tokens * config.angle_count() * config.max_over_layers(has_indexer));
  arena.take(residual, tokens * residual_stride(config));
  arena.take(ngram_features, tokens * earlier_ngram_features(config, config.layers));
  arena.take(embeddings, config.per_layer.size > 0 ? tokens * config.width : 0);
  arena.take(table_rows, tokens * config.layers * config.per_layer.size);
  arena.take(inputs, share);
  arena.take(sums, share);
  arena.take(expert_inputs, expert_floats);
  arena.take(expert_sums, expert_floats);
  arena.take(scores, model.largest_rank() > 0 ? shared_tokens * config.max_over_layers(active_neurons) : 0);
  arena.take(choices, tokens * config.most_experts_used());
  arena.take(sinks, tokens);
  arena.take(expert_counts, config.most_experts());
  arena.take(logits, head_queries * config.vocabulary);
  arena.take(counters, 1);
}

size_t most_batch_tokens(const ModelConfig& config) {
  const size_t latent_heads =
      config.max_over_layers([](const LayerSpec& layer) { return layer.latent_attention().cached.heads; });
  return UINT16_MAX / std::max(config.most_experts_used(), latent_heads);
}

uint64_t workspace_bytes(const Model& model, size_t shared_tokens, size_t streamed_tokens) {
  return bytes_of_layout<Workspace>(model, shared_tokens, std::max(shared_tokens, streamed_tokens));
}

uint64_t mailbox_bytes(const Model& model, const Placement& placement, bool handovers) {
  return bytes_of_layout<Mailbox>(model, placement, handovers);
}

}  // namespace hotrow::gpu
