#pragma once

#include "scheduler/observe/passages.h"

namespace hotrow {

// Whether any matrix has a block type.
bool is_rounded(const Model& source);

// An estimate of the KL between a rounded source and the original that it was made from, without that original.
// `reference` has been through the source's layers.
double estimate_rounding_kl(cpu::Team& team, const Model& source, Passages& reference, Reporter& reporter);

}  // namespace hotrow
