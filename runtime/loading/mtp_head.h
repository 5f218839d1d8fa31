#pragma once

#include "runtime/model/model.h"

namespace hotrow {

// The MTP block of `model`, as a model with the same embedding and head. `model` must outlive it.
Model open_mtp_head(const Model& model);
// The same with the block of `file`, which need not outlive it. One made for another model is an Error.
Model open_mtp_head(const Model& model, const Model& file);

}  // namespace hotrow
