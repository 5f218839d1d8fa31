#pragma once

#include <cmath>
#include <cstddef>

#include "runtime/base/shared.h"
#include "runtime/weights/packed.h"

// Which rows of a packed matrix a token needs. The size of a row's coefficient is the predictor: a row is worth
// reading when the error that it removes outweighs the price λ of its bytes.
namespace hotrow {

// One token's use of one matrix.
struct MatrixUse {
  const float* input = nullptr;
  float* output = nullptr;
  float weight = 1;  // what the router multiplies this expert by
  bool sink = false;
  float price = 1;                  // multiplies λ (DevicePrices)
  const uint8_t* replay = nullptr;  // [rows] a bit for each plane, in place of the thresholds (TokenChoices)
};

// A plane's row is read if its squared coefficient reaches this many λ: the code's bits, over the error that they
// remove.
constexpr float code_prices[codes::count] = {4, 3.25F, 2.6F, 620, 345};

// The same as the least |coefficient|.
struct Thresholds {
  float of[codes::count] = {};
};

// For a token that is no sink, at a router weight of 1.
Thresholds thresholds_for(const PackedMatrix::Header& matrix, float lambda);
Thresholds thresholds_for(const PackedMatrix::Header& matrix, float lambda, const MatrixUse& use);

// Every later token attends to a sink, so its errors spread and it reads everything.
constexpr size_t sink_positions = 4;
constexpr float sink_norm_ratio = 4;  // to the layer's typical residual norm
HOTROW_SHARED bool is_sink(size_t position, float residual_norm, float sink_norm) {
  return position < sink_positions || residual_norm > sink_norm;
}

// What a use multiplies its matrix's thresholds by. An expert's errors reach the residual times its router weight.
HOTROW_SHARED float threshold_factor(bool sink, float router_weight) {
  return sink ? 0 : 1 / fmaxf(router_weight, 1e-30F);
}

// The head reads the fine row of each token whose coarse logit is within this many nats of the best one.
constexpr float head_refinement_reach = 9;

}  // namespace hotrow
