#pragma once

#include "runtime/formats/tensor_store.h"
#include "runtime/model/model.h"

namespace hotrow {

enum class SourceKind { folder, gguf, powerinfer };

// Gives `model`, which has its config, every weight, with each shape checked. A tensor left over is an Error.
// `prefix` is what all names but the head's start with. A GGUF file with only an MTP block gives no layers.
void take_weights(TensorStore& store, SourceKind kind, const std::string& prefix, Model& model);

}  // namespace hotrow
