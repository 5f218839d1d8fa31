#pragma once

#include "cpu/team.h"
#include "runtime/model/model.h"
#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

// Fills in how often a PowerInfer model's neurons are picked, unless that is known: from the files in activation/
// beside it, or else by running it on built-in text. That count is cached, and `recount` discards it.
void find_neuron_frequencies(cpu::Team& team, Model& model, const Tokenizer& tokenizer, bool recount,
                             Reporter& reporter);

}  // namespace hotrow
