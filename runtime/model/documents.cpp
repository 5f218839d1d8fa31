#include "runtime/model/documents.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/tokenizer/gguf_tokenizer.h"

namespace hotrow {
namespace {

std::string_view require_document(const Model& model, std::string_view name) {
  const auto found = model.documents.find(name);
  if (found != model.documents.end()) return found->second;
  throw Error(fmt::format("{} has no {}", model.path.string(), name),
              "give a Hugging Face model folder with config.json, tokenizer.json and safetensors weights");
}

}  // namespace

ModelConfig read_config(const Model& model, KeyScope scope) {
  return parse_config(require_document(model, "config.json"), (model.path / "config.json").native(),
                      model.documents.contains(gguf_document) ? KeyScope::all : scope);
}

Tokenizer read_tokenizer(const Model& model, Reporter& reporter) {
  const Documents& documents = model.documents;
  if (documents.contains(gguf_document))
    return gguf_tokenizer({bytes_of(documents.at(gguf_document)), model.path}, reporter);
  if (documents.contains("vocab.json") && documents.contains("merges.txt")) {
    const auto settings = documents.find("tokenizer_config.json");
    return Tokenizer::from_vocabulary_files(documents.at("vocab.json"), documents.at("merges.txt"),
                                            settings != documents.end() ? settings->second : "", model.path.native());
  }
  return Tokenizer::from_json(require_document(model, "tokenizer.json"), (model.path / "tokenizer.json").native());
}

Tokenizer read_tokenizer(const Model& model) {
  Reporter silent;
  return read_tokenizer(model, silent);
}

}  // namespace hotrow
