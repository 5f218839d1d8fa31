#pragma once

#include "runtime/formats/gguf_header.h"
#include "runtime/formats/tensor_store.h"
#include "runtime/model/model.h"

namespace hotrow {

// Checks each tensor's type, and that it lies within `content`.
void add_gguf_tensors(const GgufHeader& header, Bytes content, StoredTensors& tensors);

// A Model with only its name and its header, which may have no tensors.
Model open_gguf_documents(const Path& path);

// A GGUF or PowerInfer file, or any part of a split one, with every tensor's shape checked. Weights are mapped, not
// read. A dense file does not record its activation: `activation` replaces the architecture's, unless it is empty.
Model open_gguf_model(const Path& path, std::string_view activation = {});
// The same, but the file may hold only an MTP block. The model then has no layers, and cannot run.
Model open_gguf_model_or_head(const Path& path, std::string_view activation = {});

}  // namespace hotrow
