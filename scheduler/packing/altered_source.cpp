#include "scheduler/packing/altered_source.h"

#include "scheduler/packing/scorer.h"

namespace hotrow {

double kl_of_altered(cpu::Team& team, const Model& source, Model altered, AlterLayer alter, Passages& reference,
                     std::string_view task, Reporter& reporter) {
  const size_t layers = source.config.layers;
  cpu::Device exact(team, source, Passages::max_tokens, Passages::max_tokens);
  cpu::Device device(team, altered, Passages::max_tokens, Passages::max_tokens);
  Passages text = reference;
  text.embed(device);
  for (size_t layer = 0; layer < layers; ++layer) {
    reporter.progress(task, layer, layers);
    std::vector<Buffer<std::byte>> copies;
    alter(layer, altered.layers[layer], copies);
    text.run_layer(device, layer);
    altered.layers[layer] = source.layers[layer];
    source.release_pages();
  }
  const double kl = mean_divergence(reference, exact, text, device);
  reporter.progress(task, layers, layers);
  return kl;
}

}  // namespace hotrow
