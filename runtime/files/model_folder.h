#pragma once

#include "runtime/model/model.h"

namespace hotrow {

// The small files of a Hugging Face folder, and its name: a Model with no config or weights.
Model open_folder_documents(const Path& folder);

// The whole model, with every tensor's shape checked. Weights are mapped, not read.
Model open_model_folder(const Path& folder);

}  // namespace hotrow
