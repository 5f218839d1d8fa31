#pragma once

#include "cpu/team.h"
#include "predictor/calibration.h"
#include "runtime/files/container.h"
#include "runtime/model/model.h"

namespace hotrow {

// Writes a layer's sections with every fine row, and beside each matrix what its fine rows would gain.
void encode_layer(cpu::Team& team, const Model& source, size_t layer, const InputRecorder& recorder,
                  ContainerWriter& writer);

// [rows] floats, descending: calibration energy over the matrix's typical energy, so comparable across the model.
std::string gain_section(size_t layer, Role role, size_t expert);

}  // namespace hotrow
