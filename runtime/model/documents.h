#pragma once

#include "runtime/model/model.h"
#include "runtime/text/tokenizer.h"

// What a model's documents describe. A missing document is an Error.
namespace hotrow {

ModelConfig read_config(const Model& model);
Tokenizer read_tokenizer(const Model& model);

}  // namespace hotrow
