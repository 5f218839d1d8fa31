#pragma once

#include "runtime/model/model.h"
#include "runtime/tokenizer/tokenizer.h"

// The document that holds a GGUF file's header, and so its tokenizer.
constexpr auto gguf_document = "header.gguf";
// A folder's additional_chat_templates/NAME.jinja, as a JSON object by name: a pack's section names are short.
constexpr auto named_templates_document = "additional_chat_templates.json";
constexpr auto processor_template_document = "chat_template.json";
constexpr auto pooling_document = "1_Pooling/config.json";

// What a model's documents describe. A missing document is an Error.
namespace hotrow {

// `scope` is for a folder's config.json. One that was derived from a GGUF file holds only keys that count.
ModelConfig read_config(const Model& model, KeyScope scope = KeyScope::own);
// `reporter` hears if the file leaves the split rule to a guess.
Tokenizer read_tokenizer(const Model& model, Reporter& reporter);
Tokenizer read_tokenizer(const Model& model);

}  // namespace hotrow
