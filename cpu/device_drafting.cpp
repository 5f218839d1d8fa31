// The hidden states that pass from a model to its MTP head or assistant.
#include <algorithm>

#include "cpu/device.h"

namespace hotrow::cpu {

void Device::give_hidden_states() {
  const size_t count = batch_.hidden_tokens();
  if (count == 0) return;
  const RowsView hidden{batch_.hidden.data(), batch_.hidden_floats};
  const RowsView states = config_.streams.count > 1 ? last_residuals(count) : head_inputs(count);
  if (config_.is_assistant()) {
    traffic_.other_bytes += stored_.multiply(model_.assistant_out, token_uses(states, hidden, count));
    return;
  }
  for (size_t token = 0; token < count; ++token) std::copy_n(states[token], batch_.hidden_floats, hidden[token]);
}

// After a GPU's fault, a sequence is rebuilt from its tokens alone.
void Device::join_hidden_states(const MtpInput& input) {
  const size_t tokens = batch_.tokens.size(), width = config_.width;
  for (size_t first = 0; first < config_.residual_floats(); first += width) {  // each stream has the embedding
    const RowsView stream = RowsView(residual_).from_column(first);
    const Norm hidden_norm{&input.hidden_norm[first], nullptr, width, config_.norm_epsilon};
    for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
      float* hidden = joined_[token] + width;
      team_.kernels().normalize(stream[token], norm_of(input.embedding_norm, {}), joined_[token]);
      if (batch_.earlier_hidden.empty()) {
        std::fill_n(hidden, width, 0.F);
      } else {
        team_.kernels().normalize(&batch_.earlier_hidden[token * batch_.hidden_floats + first], hidden_norm, hidden);
      }
    });
    traffic_.other_bytes += stored_.multiply(input.projection, token_uses(joined_, stream, tokens));
  }
}

void Device::project_assisted_states() {
  const size_t tokens = batch_.tokens.size();
  for (size_t token = 0; token < tokens; ++token)
    token_uses_[token] = {&batch_.earlier_hidden[token * model_.assistant_in.inputs], residual_[token]};
  traffic_.other_bytes += stored_.multiply(model_.assistant_in, std::span(token_uses_).first(tokens));
}

}  // namespace hotrow::cpu
