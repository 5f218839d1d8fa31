#pragma once

#include "gpu/kernels/common.h"

// Which rows of a packed matrix a use reads (predictor/selection/selection.h).
namespace hotrow::gpu {

__device__ __forceinline__ MatrixView matrix_of(const Uses& uses, uint32_t use) {
  return uses.matrices[uses.choices != nullptr ? uses.choices[use].expert : 0];
}

// Zeros for a row that the card does not have.
struct RowConstants {
  RowConstants() = default;
  __device__ __forceinline__ RowConstants(const MatrixView& matrix, uint32_t row) {
    const bool exists = row < max(matrix.rows[0], matrix.rows[1]);
    input = exists ? __ldg(matrix.row_input + row) : 0;
    mean = exists ? __ldg(matrix.row_mean + row) : 0;
    scale = exists ? __ldg(matrix.row_scale + row) : 0;
  }

  __device__ __forceinline__ float coefficient(float x) const { return (x - from_bfloat(mean)) * from_bfloat(scale); }

  uint32_t input = 0;
  uint32_t mean = 0;  // bfloat
  uint32_t scale = 0;
};

// These two load when they are made and compute when they are asked, so that other loads can overlap theirs.
// Whole warps use them.
class SinkTest {
 public:
  __device__ __forceinline__ SinkTest(const Selection& selection, uint32_t token)
      : parts_(reinterpret_cast<const float2*>(selection.layer_energy + token * energy_size)[threadIdx.x % warp_lanes]),
        position_(selection.places[token].position),
        sink_norm_(selection.sink_norm) {}

  __device__ __forceinline__ bool value() const {
    return is_sink(position_, sqrtf(warp_sum(parts_.x + parts_.y)), sink_norm_);
  }

 private:
  float2 parts_;
  uint32_t position_;
  float sink_norm_;
};

class ThresholdFactor {
 public:
  __device__ __forceinline__ ThresholdFactor(const Selection& selection, const Uses& uses, uint32_t use)
      : sink_(selection, use / uses.per_token),
        weight_(uses.choices != nullptr ? uses.choices[use].weight : 1),
        every_row_(selection.every_row != 0) {}

  __device__ __forceinline__ float value() const { return every_row_ ? 0 : threshold_factor(sink_.value(), weight_); }

 private:
  SinkTest sink_;
  float weight_;
  bool every_row_;
};

// A bit for each plane. A NaN is read, so that it is noticed. The use's replayed choices start at `first_choice`.
__device__ __forceinline__ uint32_t planes_to_read(const Selection& selection, const MatrixView& matrix,
                                                   uint32_t first_choice, uint32_t row, float coefficient,
                                                   float factor) {
  const uint32_t on_card = (row < matrix.rows[0] ? 1 : 0) | (row < matrix.rows[1] ? 2 : 0);
  if (selection.replay != nullptr && on_card != 0) return selection.replay[first_choice + row] & on_card;
  const float size = fabsf(coefficient);
  const float(&of)[codes::count] = matrix.thresholds;  // with constant indices, it stays in registers
  const codes::Code code = matrix.runs.code_at(codes::coarse, row);
  const float coarse = code == codes::coarse4   ? of[codes::coarse4]
                       : code == codes::coarse3 ? of[codes::coarse3]
                                                : of[codes::coarse2];
  const float fine = matrix.runs.code_at(codes::fine, row) == codes::fine4 ? of[codes::fine4] : of[codes::fine2];
  return ((size < coarse * factor ? 0 : 1) | (size < fine * factor ? 0 : 2)) & on_card;
}

}  // namespace hotrow::gpu
