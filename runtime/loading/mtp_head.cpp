#include "runtime/loading/mtp_head.h"

#include <fmt/core.h>

#include <algorithm>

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
             .head_streams_down = block.head_streams_down,
             .head_streams_up = block.head_streams_up,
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

std::vector<size_t> layers_lent_to(const Model& assistant, const Model& model) {
  const ModelConfig &own = assistant.config, &config = model.config;
  const auto refuse = [&](const std::string& problem) {
    throw Error(fmt::format("the assistant {} is for another model: {}", assistant.name, problem),
                "use the assistant that was published with this model");
  };
  if (!config.architecture->has_assistants)
    refuse(fmt::format("this is a {} model, not Gemma 4", config.architecture->name));
  if (own.assisted_width != config.width || own.vocabulary != config.vocabulary) {
    refuse(fmt::format("it expects a width of {} and {} tokens, and this one has {} and {}", own.assisted_width,
                       own.vocabulary, config.width, config.vocabulary));
  }
  std::vector<size_t> layers;
  for (const LayerSpec& layer : own.specs) {
    const AttentionSpec& wanted = layer.attention();
    const auto lender = std::find_if(config.specs.rbegin(), config.specs.rend(), [&](const LayerSpec& spec) {
      const AttentionSpec& attention = spec.attention();
      return !attention.cache_source && (attention.window > 0) == (wanted.window > 0);
    });
    if (lender == config.specs.rend() || lender->attention().kv_heads != wanted.kv_heads ||
        lender->attention().head_size != wanted.head_size) {
      refuse(fmt::format("its layer {} reads a cache with {} KV heads of {}", layer.index, wanted.kv_heads,
                         wanted.head_size));
    }
    layers.push_back(lender->index);
  }
  return layers;
}

void refuse_head_as_model(const Path& path) {
  throw Error(fmt::format("{} holds only an MTP head, which drafts for a model", path.string()),
              "give that model to -m, and this one to -md");
}

}  // namespace hotrow
