#pragma once

#include "runtime/model/model.h"

namespace hotrow {

// What a device does for each step of a LayerSpec. It owns the activations and the KV cache, and is free to fuse a
// step into the next one.
class LayerSteps {
 public:
  virtual void add_ngrams(size_t layer) = 0;                // to the residual
  virtual void normalize(size_t layer, Branch branch) = 0;  // the residual -> the input of the branch
  virtual void multiply(const ProductSpec& product) = 0;
  virtual void mix(size_t layer) = 0;                     // the mixer's input -> its cache or state -> its output
  virtual void route(size_t layer) = 0;                   // picks each token's experts
  virtual void activate(const ProductSpec& gate_up) = 0;  // its outputs -> the input of its FFN's down
  // In place of the FFNs' products and activations, in a layer with a NeuronFfn.
  virtual void predict_neurons(size_t layer) = 0;
  virtual void add_neurons(size_t layer) = 0;

 protected:
  ~LayerSteps() = default;
};

// Takes the layers from `first` to before `end` through their steps: for every device, format and batch size.
void run_layers(const Model& model, LayerSteps& steps, size_t first, size_t end);

struct StepIndex {
  size_t layer = 0;
  size_t step = 0;
};

void run_steps(const Model& model, LayerSteps& steps, StepIndex first, StepIndex end);

// The steps from this one on keep nothing of a token, and need only its residual. So a prompt's earlier tokens can
// stop here, usually before the last FFN.
StepIndex first_stateless_step(const ModelConfig& config);

}  // namespace hotrow
