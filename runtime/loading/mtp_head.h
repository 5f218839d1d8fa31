#pragma once

#include "runtime/model/model.h"

namespace hotrow {

// The MTP block of `model`, as a model with the same embedding and head. `model` must outlive it.
Model open_mtp_head(const Model& model);
// The same with the block of `file`, which need not outlive it. One made for another model is an Error.
Model open_mtp_head(const Model& model, const Model& file);

// For each layer of Gemma 4's assistant, the model's last layer of that kind which has a cache. Throws an Error if the
// two do not fit together.
std::vector<size_t> layers_lent_to(const Model& assistant, const Model& model);

[[noreturn]] void refuse_head_as_model(const Path& path);

}  // namespace hotrow
