#pragma once

#include "scheduler/packing/gradient/attention_gradient.h"

namespace hotrow {

// Adds to `at_inputs`, which holds zeros, the gradient at the output of mamba_in. `at_outputs` is that at the mixer's
// output, and is overwritten.
void back_through_mamba(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView at_outputs,
                        RowsView at_inputs);

}  // namespace hotrow
