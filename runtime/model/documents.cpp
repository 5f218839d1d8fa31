#include "runtime/model/documents.h"

#include <fmt/core.h>

#include "runtime/base/error.h"

namespace hotrow {
namespace {

std::string_view require_document(const Model& model, std::string_view name) {
  const auto found = model.documents.find(name);
  if (found != model.documents.end()) return found->second;
  throw Error(fmt::format("{} has no {}", model.path.string(), name),
              "give a Hugging Face model folder with config.json, tokenizer.json and safetensors weights");
}

}  // namespace

ModelConfig read_config(const Model& model) {
  return parse_config(require_document(model, "config.json"), (model.path / "config.json").native());
}

Tokenizer read_tokenizer(const Model& model) {
  return Tokenizer::from_json(require_document(model, "tokenizer.json"), (model.path / "tokenizer.json").native());
}

}  // namespace hotrow
