#pragma once

#include "runtime/model/model.h"
#include "runtime/text/tokenizer.h"

// The document that holds a GGUF file's header, and so its tokenizer.
constexpr auto gguf_document = "header.gguf";

// What a model's documents describe. A missing document is an Error.
namespace hotrow {

// `scope` is for a folder's config.json. One that was derived from a GGUF file holds only keys that count.
ModelConfig read_config(const Model& model, KeyScope scope = KeyScope::own);
// `reporter` hears if the file leaves the split rule to a guess.
Tokenizer read_tokenizer(const Model& model, Reporter& reporter);
Tokenizer read_tokenizer(const Model& model);

}  // namespace hotrow
