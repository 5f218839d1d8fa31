#pragma once

#include "scheduler/observe/passages.h"

namespace hotrow {

// [tokens, width] The start of the gradient that predictor/calibration/sensitivity.h describes, at the residuals of a
// text that has been through all the layers of the device's source model.
std::vector<float> head_gradient(cpu::Device& device, Passages& text);

}  // namespace hotrow
