#include "runtime/loading/mtp_head.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/formats/container.h"

namespace hotrow {

Model open_mtp_head(const Model& model) {
  const MtpBlock& block = model.mtp.value();
  Model head{.name = "the model's MTP head",
             .path = model.path,
             .config = model.config,
             .embedding = model.embedding,
             .head = model.head,
             .final_norm = block.final_norm,
             .layers = block.layers,
             .mtp_input = static_cast<const MtpInput&>(block),
             .exact = model.exact};
  head.config.layers = block.specs.size();
  head.config.specs = block.specs;
  for (size_t index = 0; index < head.config.layers; ++index) {
    head.config.specs[index].index = index;
    head.config.specs[index].complete();
  }
  if (!model.container) return head;
  for (const SourceMatrix::Part& part : head.source_matrices()) model.container->require_sound({part.weights.data, 1});
  return head;
}

Model open_mtp_head(const Model& model, const Model& file) {
  const auto describe = [](const ModelConfig& config) {
    return fmt::format("{} layers of width {}, and {} tokens", config.layers, config.width, config.vocabulary);
  };
  if (describe(file.config) != describe(model.config) || model.config.mtp_specs().empty()) {
    throw Error(fmt::format("the MTP head {} is for a {} model with {}; this one is a {} model with {}", file.name,
                            file.config.architecture->name, describe(file.config), model.config.architecture->name,
                            describe(model.config)),
                "use the head that was published with this model");
  }
  Model head = open_mtp_head(file);
  head.name = fmt::format("the MTP head {}", file.name);
  head.embedding = model.embedding;
  head.head = model.head;
  head.files = file.files;
  head.owned = file.owned;
  return head;
}

}  // namespace hotrow
