#include "scheduler/store/neuron_counts.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "predictor/calibration/builtin_text.h"
#include "predictor/placement/neuron_counter.h"
#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/memo.h"
#include "runtime/formats/torch_tensor.h"
#include "scheduler/observe/passages.h"
#include "scheduler/store/pack_cache.h"

namespace hotrow {
namespace {

// The files do not say how many tokens they counted, so the hottest neuron of all is taken to have fired for each.
void read_activation_files(const Path& folder, Model& model) {
  const std::string fix =
      fmt::format("download {} again, or remove it to have hotrow count the neurons", folder.string());
  float most = 1e-30F;
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    const Path path = folder / fmt::format("activation_{}.pt", layer);
    if (!exists(path)) throw Error(fmt::format("{} is missing", path.string()), fix);
    std::vector<float>& counts = model.layers[layer].neurons->frequency =
        parse_torch_vector(MappedFile(path).bytes(), path);
    if (const size_t neurons = model.config.specs[layer].ffns.front().neurons; counts.size() != neurons) {
      throw Error(fmt::format("{} has {} counts, and the layer has {} neurons", path.string(), counts.size(), neurons),
                  fix);
    }
    if (!std::all_of(counts.begin(), counts.end(), [](float count) { return count >= 0 && std::isfinite(count); })) {
      throw Error(fmt::format("{} holds counts that are negative or not finite", path.string()), fix);
    }
    most = std::max(most, *std::max_element(counts.begin(), counts.end()));
  }
  for (Layer& layer : model.layers) {
    for (float& count : layer.neurons->frequency) count /= most;
  }
}

void count_neurons(cpu::Team& team, const Model& model, const Tokenizer& tokenizer, const Path& target,
                   Reporter& reporter) {
  Passages text(calibration_passages(), tokenizer, model.config);
  cpu::Device device(team, model, Passages::max_tokens, Passages::max_tokens);
  NeuronCounter counter(model);
  device.set_observer(&counter);
  ContainerWriter writer(target);
  text.embed(device);
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    reporter.progress("counting neurons", layer, model.layers.size());
    text.run_layer(device, layer);
    const std::vector<float> frequencies = counter.frequencies(layer);
    writer.add(std::to_string(layer), std::as_bytes(std::span(frequencies)));
    model.release_pages();
  }
  reporter.progress("counting neurons", model.layers.size(), model.layers.size());
  model.require_unchanged();
  writer.finish();
}

void read_counted(const Path& path, Model& model) {
  const Container saved(path);
  saved.verify(1, true);
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    const auto shares = saved.array<float>(std::to_string(layer), model.config.specs[layer].ffns.front().neurons);
    model.layers[layer].neurons->frequency.assign(shares.begin(), shares.end());
  }
}

}  // namespace

void find_neuron_frequencies(cpu::Team& team, Model& model, const Tokenizer& tokenizer, bool recount,
                             Reporter& reporter) {
  const std::optional<NeuronFfn>& first = model.layers.front().neurons;
  if (!first || !first->frequency.empty()) return;
  if (const Path folder = absolute(model.path).parent_path() / "activation"; is_directory(folder)) {
    reporter.note(fmt::format("placing neurons by the counts in {}", folder.string()));
    return read_activation_files(folder, model);
  }
  const uint64_t key =
      hash_bytes(std::as_bytes(std::span(&first->threshold, 1)), source_fingerprint(team, model, reporter));
  const Path path = own_cache_folder() / "neurons" / fmt::format("{:016x}", key);
  if (exists(path) && !recount) {
    try {
      read_counted(path, model);
      return reporter.note("placing neurons by hotrow's earlier count; --reset-gpu-index counts again");
    } catch (const Error& error) {
      reporter.note(error.what());
    }
  }
  reporter.note(fmt::format("{} has no activation folder beside it: counting its neurons on built-in text, once",
                            model.path.string()));
  make_directories(path.parent_path());
  count_neurons(team, model, tokenizer, path, reporter);
  read_counted(path, model);
}

}  // namespace hotrow
