#include "scheduler/engine/assisted_backend.h"

#include <algorithm>
#include <set>

#include "runtime/loading/mtp_head.h"

namespace hotrow {

AssistedBackend::AssistedBackend(const Model& model, const Devices& devices, const Model& assistant,
                                 const Devices& assistants_devices, cpu::Team& team)
    : DraftedBackend(devices.backend()),
      config_(model.config),
      devices_(devices),
      assistants_devices_(assistants_devices),
      lent_layers_(layers_lent_to(assistant, model)),
      embedding_(team, model),
      batch_states_(max_batch() * config_.width),
      kept_(sequences() * kept_states * config_.width),
      kept_for_(sequences() * kept_states, SIZE_MAX),
      input_(2 * config_.width),
      logits_(config_.vocabulary) {
  if (SplitBackend* split = devices.split()) split->mirror_cache_of(lent_layers_);
}

uint64_t AssistedBackend::host_bytes() const {
  uint64_t bytes = (batch_states_.size() + kept_.size()) * sizeof(float);
  const Plan* plan = devices_.plan();
  for (const size_t layer : std::set(lent_layers_.begin(), lent_layers_.end())) {
    if (plan != nullptr && plan->placement.layers[layer].attention_on_gpu) bytes += cache().layout().bytes(layer);
  }
  return bytes;
}

// A draft only follows a token that has given logits, so a prompt's other tokens still skip the stateless layers.
void AssistedBackend::run(const Batch& batch) {
  const size_t count = batch.logits.size() / config_.vocabulary, width = config_.width;
  Batch with_hidden = batch;
  with_hidden.hidden = batch_states_.span().first(count * width);
  with_hidden.hidden_floats = width;
  model().run(with_hidden);
  for (size_t i = 0; i < count; ++i) {
    const Place place = batch.place(batch.tokens.size() - count + i);
    std::copy_n(&batch_states_[i * width], width, &kept_[row_of(place) * width]);
    kept_for_[row_of(place)] = place.position;
  }
}

size_t AssistedBackend::fork(size_t sequence, size_t source, size_t length) {
  if (sequence != source) {
    const size_t floats = kept_states * config_.width;
    std::copy_n(&kept_[source * floats], floats, &kept_[sequence * floats]);
    std::copy_n(&kept_for_[source * kept_states], kept_states, &kept_for_[sequence * kept_states]);
  }
  return model().fork(sequence, source, length);
}

std::span<const float> AssistedBackend::draft_logits(size_t sequence, std::span<const Token> text, size_t drafted) {
  const size_t seen = text.size() - drafted - 1, width = config_.width;
  const Place last{static_cast<uint32_t>(sequence), static_cast<uint32_t>(seen - 1)};
  if (seen == 0 || seen != cache().sequence(sequence).size() || kept_for_[row_of(last)] != last.position) return {};
  const std::span<float> state = input_.span().last(width);  // after a step, the assistant's own
  if (drafted == 0) std::copy_n(&kept_[row_of(last) * width], width, state.data());
  embedding_.embed(text.back(), input_.data(), 0);
  assistants_devices_.host().borrow_cache(devices_.host(), lent_layers_, last);
  assistants_devices_.backend().run({.tokens = text.last(1),
                                     .logits = logits_.span(),
                                     .hidden = state,
                                     .hidden_floats = width,
                                     .earlier_hidden = input_.span()});
  return logits_.span();
}

}  // namespace hotrow
