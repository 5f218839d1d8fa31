#include "gpu/model/workspace.h"

#include <algorithm>

#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

size_t length_of(const ModelConfig& config, Role role) { return padded_length(config.outputs(role)); }

// The most that one token needs in any product, given what one use needs.
template <class Size>
size_t largest_for_token(const ModelConfig& config, Size size) {
  size_t most = 0;
  for (const Role role : roles) most = std::max(most, config.uses_per_token(role) * size(role));
  return most;
}

size_t largest_outputs(const ModelConfig& config) {
  return largest_for_token(config, [&](Role role) { return length_of(config, role); });
}

}  // namespace

uint32_t coefficient_groups(size_t inputs) { return 2 * divide_up(inputs, 2 * coefficient_rows); }

Workspace::Workspace(Arena& arena, const ModelConfig& config, size_t tokens) {
  const size_t uses = tokens * config.experts_used, width = padded_length(config.width);
  arena.take(position, 1);
  arena.take(angles, tokens * config.head_size);
  arena.take(residual, tokens * width);
  arena.take(layer_energy, tokens * energy_parts);
  arena.take(ffn_energy, tokens * energy_parts);
  arena.take(qkv, tokens * length_of(config, Role::qkv));
  arena.take(attended, tokens * config.size(Dim::queries));
  arena.take(gate_up, uses * length_of(config, Role::gate_up));
  arena.take(branch, uses * width);
  arena.take(host_sums, tokens * largest_outputs(config));
  arena.take(fixed_sums, largest_outputs(config));
  arena.take(coefficients, tokens * largest_for_token(config, [&](Role role) {
                             return 2 * coefficient_groups(config.inputs(role));
                           }));
  arena.take(attention_partials, config.heads * max_attention_splits * (config.head_size + 2));
  arena.take(attention_arrivals, config.heads);
  arena.take(router_logits, tokens * config.experts);
  arena.take(choices, uses);
  arena.take(expert_counts, config.experts);
  arena.take(expert_lists, config.experts * tokens);
  arena.take(queries, head_queries);
  arena.take(query_values, head_queries * width);
  arena.take(coarse_logits, head_queries * config.vocabulary);
  arena.take(counters, 1);
}

Mailbox::Mailbox(Arena& arena, const ModelConfig& config, size_t tokens, bool handovers) {
  const size_t largest_inputs = largest_for_token(config, [&](Role role) { return config.inputs(role); });
  arena.take(position, 1);
  arena.take(angles, tokens * config.head_size);
  arena.take(residual, tokens * padded_length(config.width));
  arena.take(inputs, handovers ? tokens * std::max(largest_inputs, length_of(config, Role::qkv)) : 0);
  arena.take(sums, handovers ? tokens * largest_outputs(config) : 0);
  arena.take(choices, tokens * config.experts_used);
  arena.take(sinks, tokens);
  arena.take(logits, head_queries * config.vocabulary);
  arena.take(counters, 1);
}

uint64_t workspace_bytes(const ModelConfig& config, size_t tokens) {
  Arena arena;
  const Workspace measured(arena, config, tokens);
  return arena.used();
}

uint64_t mailbox_bytes(const ModelConfig& config, size_t tokens, bool handovers) {
  Arena arena;
  const Mailbox measured(arena, config, tokens, handovers);
  return arena.used();
}

}  // namespace hotrow::gpu
