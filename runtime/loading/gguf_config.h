#pragma once

#include "runtime/formats/gguf_header.h"
#include "runtime/formats/tensor_store.h"

namespace hotrow {

// The config.json that describes the same model as the file's keys, so that one reader serves both, and a pack can
// carry it. Takes the tensors that hold RoPE's factors. `activation` replaces the architecture's, unless it is empty.
std::string gguf_config_json(const GgufHeader& header, TensorStore& store, std::string_view activation);

}  // namespace hotrow
