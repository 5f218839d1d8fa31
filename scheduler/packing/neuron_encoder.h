#pragma once

#include "cpu/team.h"
#include "predictor/calibration/calibration.h"
#include "runtime/formats/container.h"
#include "runtime/model/model.h"

namespace hotrow {

// Whether packing fits a NeuronFfn to the layer: ModelConfig::can_predict_neurons(), and rows of whole blocks.
bool can_predict_neurons(const ModelConfig& config, size_t layer);

struct NeuronTask {
  const Model& source;
  const Model& packed;  // at its chosen settings
  size_t layer = 0;
  const InputSamples& calibration;  // the FFNs' inputs, for the fit
  const InputSamples& held_out;     // and for every choice and measurement
  uint64_t most_bytes = 0;          // to store, predictor included
};

// Finds the rank, row type and threshold that read least while erring no more than the packed FFN does. Writes that
// NeuronFfn's sections if it saves reads.
PredictorScore encode_neurons(cpu::Team& team, const NeuronTask& task, ContainerWriter& writer);

}  // namespace hotrow
