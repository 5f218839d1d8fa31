#pragma once

#include <functional>

#include "scheduler/store/model_source.h"

namespace hotrow {

// A model as far as its header or config.json describes it: enough to plan with, though its weights may be blank.
struct Sketch {
  Model model;
  std::vector<std::string> assumptions;
  // Makes a model on which this one's kernels can be timed.
  std::function<Model()> to_time;
};

// Neither downloads safetensors nor packs. The request's model may also be a config.json, or the start of a GGUF file.
Sketch sketch_model(const ModelRequest& request, Reporter& reporter);

}  // namespace hotrow
