#pragma once

#include "runtime/model/model.h"

namespace hotrow {

// Sets key_up and value_up to copies from a matrix that holds, for each head, the transpose of the one and then the
// other. `model` owns the copies.
void split_latent_up(const DenseMatrix& both, const LatentAttentionSpec& spec, LatentMatrices& matrices, Model& model);

}  // namespace hotrow
