#pragma once

#include <cstdint>

#include "predictor/selection/router.h"
#include "runtime/base/token.h"
#include "runtime/model/activation.h"
#include "runtime/weights/codes.h"

// What the model's kernels share. All pointers are device addresses.
namespace hotrow::gpu {

constexpr uint32_t block_threads = 256;
constexpr uint32_t widest_block = 1024;  // for the kernels in which one block does a whole token

// What every card gives a block, less the kernels' static arrays.
constexpr size_t max_dynamic_shared = 45 * 1024;

// A token's squared residual norm is kept as this many partial sums, one from each block that wrote it. As many follow
// for the sum of its elements.
constexpr uint32_t energy_parts = 64, energy_size = 2 * energy_parts;

// RMSNorm; or, with a bias, LayerNorm.
struct Norm {
  const float* weight;
  const float* bias;
  float epsilon;
};

// The card's part of a PackedMatrix: a prefix of each plane. It lives in device memory, so that a recorded graph
// follows when experts move.
struct MatrixView {
  const uint16_t* row_input;
  const uint16_t* row_mean;      // bfloat
  const uint16_t* row_scale;     // bfloat
  const uint16_t* output_scale;  // bfloat
  const float* output_offset;
  const uint16_t* exact_input;
  const uint16_t* exact;           // bfloat
  const uint8_t* planes[2];        // coarse, fine
  uint32_t rows[2];                // of each plane on the card
  codes::Runs runs;                // of the whole matrix
  float thresholds[codes::count];  // at a router weight of 1
  uint32_t exact_rows;
  uint32_t fixed_bytes;
};

// Which of a layer's experts the card has, by a count in each one's view that is 0 if it does not.
struct HeldExperts {
  const uint32_t* counts;  // null if it has all that are used
  uint32_t stride;

  HOTROW_SHARED bool holds(uint32_t expert) const { return counts == nullptr || counts[expert * stride] != 0; }
};

// Which matrix each use of a product goes to. Use u belongs to token u / per_token.
struct Uses {
  const MatrixView* matrices;
  const ExpertChoice* choices;  // [uses]; null if all go to the first matrix
  uint32_t per_token;
  uint32_t length;  // the matrices' padded outputs

  // Then the CPU takes the use through both products, and the card leaves it out.
  HOTROW_SHARED bool is_absent_expert(const MatrixView& matrix) const {
    return choices != nullptr && matrix.rows[codes::coarse] == 0;
  }
};

// A product's input. Norms and activations are applied as it is read, which saves a kernel for each.
struct Input {
  enum Kind : uint32_t { plain, normed, activated };
  Kind kind;
  const float* values;  // [rows, stride]
  uint32_t stride;
  uint32_t width;
  uint32_t uses_per_row;
  Norm norm;
  const float* energy;  // [rows, energy_size]
  NeuronRule rule;
  const float* ups;  // [rows, up_stride] what the activated values multiply, if the rule has a gate
  uint32_t up_stride;
};

struct Selection {
  const Place* places;        // [tokens]
  const float* layer_energy;  // [tokens, energy_size] on entering the layer
  float sink_norm;
  uint32_t every_row;
  const uint8_t* replay;           // [uses, width] a bit for each plane that overrides the thresholds; or null
  unsigned long long* bytes_read;  // a running total
};

}  // namespace hotrow::gpu
