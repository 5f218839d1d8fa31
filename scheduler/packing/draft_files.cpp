#include "scheduler/packing/draft_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/loading/packed_file.h"
#include "scheduler/packing/gradient/head_gradient.h"
#include "scheduler/packing/layer_encoder.h"
#include "scheduler/packing/vocabulary_encoder.h"

namespace hotrow {
namespace {

// The calibration text's residuals before a layer, kept until that layer is encoded.
Path input_file(const Path& folder, size_t layer) { return folder / fmt::format("input-{}", layer); }

void restore_floats(const Container& file, std::string_view section, std::span<float> values) {
  const std::span<const float> saved = file.array<float>(section, values.size());
  std::copy(saved.begin(), saved.end(), values.begin());
}

// The residuals of both texts after the layers that are done. It is written after the layer's input file.
class Checkpoint {
 public:
  Checkpoint(const Path& folder, Passages& calibration, Passages& reference)
      : path_(folder / "checkpoint"), texts_{{{"calibration", &calibration}, {"reference", &reference}}} {}

  // Returns how many layers are done.
  size_t restore() const {
    if (!exists(path_)) return 0;
    const Container saved(path_);
    saved.verify(1, true);
    for (const auto& [name, text] : texts_) restore_floats(saved, name, text->state());
    return saved.array<size_t>("layers", 1)[0];
  }

  void save(size_t layers) const {
    ContainerWriter writer(path_);
    writer.add_value("layers", layers);
    for (const auto& [name, text] : texts_) writer.add(name, std::as_bytes(text->state()));
    writer.finish();
  }

 private:
  Path path_;
  std::array<std::pair<const char*, Passages*>, 2> texts_;
};

float typical_norm(std::span<const float> residuals, size_t width) {
  std::vector<float> norms;
  for (size_t first = 0; first < residuals.size(); first += width) {
    float energy = 0;
    for (const float value : residuals.subspan(first, width)) energy += value * value;
    norms.push_back(std::sqrt(energy));
  }
  return median(norms);
}

// Before work is saved, since a later run would resume from it.
void require_sound(std::span<const float> residuals, const Model& source, std::string_view part) {
  source.require_unchanged();
  if (std::all_of(residuals.begin(), residuals.end(), [](float value) { return std::isfinite(value); })) return;
  throw Error(fmt::format("{}: {} gives NaN or infinite values", source.path.string(), part),
              "the weights are damaged: download or copy the model again");
}

void run_forwards(cpu::Device& device, Passages& calibration, Passages& reference, const Path& folder,
                  Reporter& reporter) {
  const Model& source = device.model();
  const size_t layers = source.config.layers;
  const Checkpoint checkpoint(folder, calibration, reference);
  const size_t done = checkpoint.restore();
  if (done > 0) {
    reporter.note(fmt::format("resuming from the work in {}", folder.string()));
  } else {
    calibration.embed(device);
    reference.embed(device);
    require_sound(calibration.residuals(), source, "the embedding");
  }
  for (size_t layer = done; layer < layers; ++layer) {
    reporter.progress("calibrating", layer, layers);
    ContainerWriter writer(input_file(folder, layer));
    writer.add("residuals", std::as_bytes(calibration.residuals()));
    writer.finish();
    calibration.run_layer(device, layer);
    reference.run_layer(device, layer);
    require_sound(calibration.residuals(), source, fmt::format("layer {}", layer));
    checkpoint.save(layer + 1);
    source.release_pages();
  }
  if (done < layers) reporter.progress("calibrating", layers, layers);
}

// From the last layer to the first, since a layer's encoding depends on the gradient that reaches it.
void encode_backwards(cpu::Device& device, Model& source, Passages& calibration, const Path& folder,
                      Reporter& reporter) {
  const size_t layers = source.config.layers;
  size_t left = layers;
  while (left > 0 && exists(layer_file(folder, left - 1))) --left;
  if (left == 0) return;
  std::vector<float> gradient =
      left == layers ? head_gradient(device, calibration) : std::vector<float>(calibration.state().size());
  if (left < layers) restore_floats(Container(layer_file(folder, left)), "gradient", gradient);
  for (size_t layer = left; layer-- > 0;) {
    reporter.progress("packing layers", layers - 1 - layer, layers);
    restore_floats(Container(input_file(folder, layer)), "residuals", calibration.residuals());
    source.layers[layer].sink_norm =
        sink_norm_ratio * typical_norm(calibration.residuals(), source.config.residual_floats());
    ContainerWriter writer(layer_file(folder, layer));
    encode_layer(device, layer, calibration, gradient, writer);
    require_sound(gradient, source, fmt::format("layer {}", layer));
    writer.add("gradient", std::as_bytes(std::span(gradient)));
    writer.finish();
    remove(input_file(folder, layer));
    source.release_pages();
  }
  reporter.progress("packing layers", layers, layers);
}

void encode_vocabularies(cpu::Device& device, Passages& calibration, const Path& path) {
  const Model& source = device.model();
  const ModelConfig& config = source.config;
  const size_t tokens = calibration.tokens(), width = config.vocabulary_width;
  const InputSamples samples{calibration.head_inputs(device), std::vector<float>(tokens, 1), std::vector<bool>(tokens)};
  require_sound(samples.inputs, source, "the final norm");
  const InputStatistics inputs = input_statistics({&samples, 1}, width, true).front();
  ContainerWriter writer(path);
  const auto add = [&](std::string_view section, const Vocabulary& weights, const InputStatistics* statistics) {
    writer.add(section, encode_vocabulary(device.team(), std::get<DenseMatrix>(weights), section, statistics).span());
  };
  add(embedding_section, source.embedding, config.tied_head ? &inputs : nullptr);
  if (!config.tied_head) add(head_section, source.head, &inputs);
  source.require_unchanged();
  writer.finish();
}

}  // namespace

Path layer_file(const Path& folder, size_t layer) { return folder / fmt::format("layer-{}", layer); }
Path vocabulary_file(const Path& folder) { return folder / "vocabulary"; }

void write_draft_files(cpu::Team& team, Model source, Passages& calibration, Passages& reference, const Path& folder,
                       Reporter& reporter) {
  cpu::Device device(team, source, Passages::max_tokens, Passages::max_tokens);
  run_forwards(device, calibration, reference, folder, reporter);
  if (!exists(vocabulary_file(folder))) encode_vocabularies(device, calibration, vocabulary_file(folder));
  encode_backwards(device, source, calibration, folder, reporter);
}

}  // namespace hotrow
