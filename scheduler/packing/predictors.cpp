#include "scheduler/packing/predictors.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/loading/packed_file.h"
#include "scheduler/packing/neuron_encoder.h"

namespace hotrow {
namespace {

constexpr int attempts = 3;

// What a layer's fit was measured against. A pack may resume with other options.
struct Conditions {
  double lambda = 0;
  uint64_t packed_bytes = 0;  // of the whole draft, which tells the precision of its rows
  uint64_t most_bytes = 0;

  bool operator==(const Conditions&) const = default;
};

// Where the file has a limit, an FFN may take its share of that, or what its packed form takes.
uint64_t room_for_ffn(const Model& packed, size_t layer, uint64_t most_bytes) {
  const double bits = std::min(packed.config.bits_per_parameter(most_bytes), 32.0);
  size_t weights = 0, bytes = 0;
  for (const ProductSpec& product : packed.config.specs[layer].products) {
    for (size_t expert = 0; product.branch() == Branch::ffn && expert < product.matrices; ++expert) {
      weights += product.weights();
      bytes += section_size(packed.packed(product, expert).header);
    }
  }
  return std::max(bytes, static_cast<size_t>(bits * static_cast<double>(weights) / 8));
}

InputSamples run_for_ffn_inputs(Passages& text, cpu::Device& device, size_t layer) {
  const LayerSpec& spec = device.model().config.specs[layer];
  InputRecorder recorder(spec);
  device.set_observer(&recorder);
  text.run_layer(device, layer);
  device.set_observer(nullptr);
  return recorder.samples(spec.gate_up(spec.has_router() ? spec.ffns.size() - 1 : 0)).front();  // of every token
}

}  // namespace

Predictors::Predictors(cpu::Team& team, const Model& source, Draft& draft, Passages calibration, Passages held_out,
                       uint64_t most_bytes, const Path& folder, Reporter& reporter)
    : draft_(draft) {
  const Model& packed = draft.model();
  const ModelConfig& config = packed.config;
  size_t end = config.layers;
  while (end > 0 && !can_predict_neurons(config, end - 1)) --end;
  if (end == 0) {
    if (config.neuron.is_rectified()) {
      reporter.note(
          "no neuron predictors: they need a width that is a multiple of 32, and no experts unless those have layers "
          "of their own");
    }
    return;
  }
  cpu::Device device(team, packed, Passages::max_tokens, Passages::max_tokens);
  calibration.embed(device);
  held_out.embed(device);
  const uint64_t packed_bytes = packed_file_size(packed);
  for (size_t layer = 0; layer < end; ++layer) {
    reporter.progress("fitting neuron predictors", layer, end);
    const InputSamples seen = run_for_ffn_inputs(calibration, device, layer),
                       unseen = run_for_ffn_inputs(held_out, device, layer);
    if (!can_predict_neurons(config, layer)) continue;
    const Conditions conditions{packed.packing->lambda, packed_bytes, room_for_ffn(packed, layer, most_bytes)};
    const Path path = folder / fmt::format("neurons-{}", layer);
    if (!exists(path) || Container(path).array<Conditions>("conditions", 1)[0] != conditions) {
      ContainerWriter writer(path);
      writer.add_value("conditions", conditions);
      writer.add_value("score",
                       encode_neurons(team, {source, packed, layer, seen, unseen, conditions.most_bytes}, writer));
      source.require_unchanged();
      writer.finish();
      source.release_pages();
    }
    const Container file(path);
    scores_.push_back(file.array<PredictorScore>("score", 1)[0]);
    if (scores_.back().saves_reads()) fitted_.push_back({scores_.back(), file});
  }
  reporter.progress("fitting neuron predictors", end, end);
  std::stable_sort(fitted_.begin(), fitted_.end(),
                   [](const Fitted& a, const Fitted& b) { return a.score.reads < b.score.reads; });
}

void Predictors::apply(bool in_use) {
  for (size_t i = 0; i < fitted_.size(); ++i) {
    const size_t layer = fitted_[i].score.layer;
    std::optional<NeuronFfn> ffn;
    if (in_use && i < chosen_) ffn = open_neurons(fitted_[i].file, draft_.model().config, layer);
    draft_.set_neurons(layer, std::move(ffn));
  }
}

// Errors of one size need not cost the same KL, so the layers' own verdicts are only a proposal.
Trial Predictors::choose(const Trial& plain, double kl, FunctionRef<std::optional<Trial>()> search) {
  chosen_ = fitted_.size();
  for (int attempt = 0; attempt < attempts && chosen_ > 0; ++attempt, chosen_ /= 2) {
    apply(true);
    const std::optional<Trial> trial = search();
    if (trial && trial->kl <= kl && trial->bits_read < plain.bits_read) return *trial;
  }
  chosen_ = 0;
  apply(false);
  return plain;
}

}  // namespace hotrow
