#pragma once

#include "runtime/formats/container.h"
#include "scheduler/observe/passages.h"

namespace hotrow {

// Writes a layer's sections with every fine row, and beside each matrix its gains and its stake. `text` is at the
// layer's input, and is moved to its output; `gradient`, [tokens, width], goes the other way.
void encode_layer(cpu::Device& source, size_t layer, Passages& text, std::span<float> gradient,
                  ContainerWriter& writer);

// Until the draft weighs them by their stakes, matrices have the energy of a median token as their unit.
// [rows] floats, descending: what each fine row would gain, in that unit.
std::string gain_section(const ProductSpec& product, size_t expert);
// One float: what an error of that unit costs for each weight, comparable across the model.
std::string stake_section(const ProductSpec& product, size_t expert);

}  // namespace hotrow
