#pragma once

#include <optional>

#include "runtime/model/model.h"

namespace hotrow {

// How the final states of a text's tokens become its embedding.
enum class Pooling { last, mean };

// What a GGUF file's pooling_type or a folder's 1_Pooling/config.json says. Nothing for any other rule, or none.
std::optional<Pooling> read_pooling(const Model& model);

}  // namespace hotrow
