#pragma once

#include <cmath>
#include <string_view>
#include <utility>

#include "runtime/base/shared.h"

namespace hotrow {

// Saved profiles depend on these numbers, so a new one goes last.
enum class Activation { silu, relu, gelu_tanh, gelu_erf, relu_both, clamped_swish, relu_squared };

// As config.json spells them.
constexpr std::pair<std::string_view, Activation> activation_names[] = {{"silu", Activation::silu},
                                                                        {"swish", Activation::silu},
                                                                        {"relu", Activation::relu},
                                                                        {"relu_both", Activation::relu_both},
                                                                        {"relu2", Activation::relu_squared},
                                                                        {"gelu", Activation::gelu_erf},
                                                                        {"gelu_new", Activation::gelu_tanh},
                                                                        {"gelu_fast", Activation::gelu_tanh},
                                                                        {"gelu_pytorch_tanh", Activation::gelu_tanh}};

// What a neuron computes from its one or two sums.
struct NeuronRule {
  Activation activation = Activation::silu;
  bool gated = true;
  float sharpness = 0;  // of clamped_swish's sigmoid
  float limit = 0;      // of its clamps

  bool operator==(const NeuronRule&) const = default;

  // Whether the neuron gives zero whenever its first sum is negative.
  HOTROW_SHARED bool is_rectified() const {
    return activation == Activation::relu || activation == Activation::relu_both ||
           activation == Activation::relu_squared;
  }

  // Without a gate, `first` is the only sum, and `up` is 1. A NaN passes through, so that it is noticed.
  HOTROW_SHARED float operator()(float first, float up) const {
    switch (activation) {
      case Activation::silu:
        return first / (1 + expf(-first)) * up;
      case Activation::gelu_tanh:
        return first / (1 + expf(-first * (1.59576912F + 0.07135482F * first * first))) * up;
      case Activation::gelu_erf:
        return 0.5F * first * (1 + erff(first * 0.70710678F)) * up;
      case Activation::clamped_swish:
        first = first > limit ? limit : first;
        return first / (1 + expf(-sharpness * first)) * ((up > limit ? limit : up < -limit ? -limit : up) + 1);
      case Activation::relu_squared:
        return (first < 0 ? 0 : first * first) * up;
      default:
        return (first < 0 ? 0 : first) * (activation == Activation::relu_both && up < 0 ? 0 : up);
    }
  }
};

}  // namespace hotrow
