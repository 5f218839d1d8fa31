#pragma once

#include "scheduler/observe/passages.h"

namespace hotrow {

struct HeadGradient {
  std::vector<float> at_input;        // shaped like Passages::state()
  std::vector<float> output_squares;  // [vocabulary] summed over the tokens
};

// The start of the gradient that predictor/calibration/sensitivity.h describes, at the residuals of a
// text that has been through all the layers of the device's source model.
HeadGradient head_gradient(cpu::Device& device, Passages& text);

}  // namespace hotrow
