#pragma once

#include "runtime/model/model.h"

namespace hotrow {

// What a device does for each step of a LayerSpec. It owns the activations and the KV cache, and is free to fuse a
// step into the next one.
class LayerSteps {
 public:
  virtual void normalize(size_t layer, Branch branch) = 0;  // the residual -> the input of the branch
  virtual void multiply(const ProductSpec& product) = 0;
  virtual void attend(size_t layer) = 0;                  // qkv -> RoPE -> KV cache -> the input of attention_out
  virtual void run_delta_net(size_t layer) = 0;           // delta_in -> recurrent state -> the input of delta_out
  virtual void route(size_t layer) = 0;                   // picks each token's experts
  virtual void activate(const ProductSpec& gate_up) = 0;  // its outputs -> the input of its FFN's down
  // Like run_delta_net(). A device without such a step must not be given a model that needs it.
  virtual void run_mamba(size_t layer);
  virtual void run_short_convolution(size_t layer);
  // In place of the FFNs' products and activations, in a layer with a NeuronFfn.
  virtual void predict_neurons(size_t layer) = 0;
  virtual void add_neurons(size_t layer) = 0;

 protected:
  ~LayerSteps() = default;
};

// Takes the layers from `first` to before `end` through their steps: for every device, format and batch size.
void run_layers(const Model& model, LayerSteps& steps, size_t first, size_t end);

}  // namespace hotrow
