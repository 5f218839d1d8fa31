#pragma once

#include "scheduler/packing/gradient/attention_gradient.h"

namespace hotrow {

// Adds to `at_inputs`, which holds zeros, the gradient at the output of latent_in. `at_outputs` is that at the mixer's
// output.
void back_through_latent_attention(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView at_outputs,
                                   RowsView at_inputs);

}  // namespace hotrow
