#pragma once

#include "predictor/calibration/energy_spread.h"
#include "runtime/formats/container.h"
#include "scheduler/observe/passages.h"

namespace hotrow {

// Writes a layer's sections but for its matrices, and what calibration tells of those. `text` is at the layer's input,
// and is moved to its output; `gradient`, [tokens, width], goes the other way.
void survey_layer(cpu::Device& source, size_t layer, Passages& text, std::span<float> gradient,
                  ContainerWriter& writer);

// What that wrote of one matrix. Its energies are in the unit of its header: that of a median token.
struct SurveyedMatrix {
  SurveyedMatrix(const Container& file, const ProductSpec& product, size_t expert);

  Bytes constants;                  // of a MatrixSurvey, whose header has its use_frequency
  std::span<const float> energies;  // [rows] the mean of each in a use, descending
  float stake;                      // what an error of that unit costs for each weight, comparable across the model
  const EnergySpread* spread;       // of the product's rows
  std::span<const float> input_squares;  // [inputs] as mean_squares() gives them
};

}  // namespace hotrow
