#pragma once

#include <cstddef>
#include <span>

#include "runtime/weights/scalar.h"
#include "runtime/weights/types.h"

namespace hotrow {

const char* name_of(WeightType type);

// `count` is a whole number of the type's blocks.
size_t bytes_for(WeightType type, size_t count);
// Gives the very floats that the format defines. `source` need not be aligned.
void to_floats(WeightType type, const std::byte* source, size_t count, float* out);
// Writes bytes_for(type, values.size()) bytes, for a float type, Q8_0, Q5_0 or Q4_0.
void from_floats(WeightType type, std::span<const float> values, std::byte* out);

// FP8 E4M3 or int8, with a scale for each block of outputs and inputs. A block may be a row, or the whole tensor.
struct ScaledBytes {
  bool fp8 = false;
  const std::byte* scales = nullptr;  // [blocks of outputs, columns]
  WeightType scale_type = WeightType::f32;
  size_t block_outputs = 1;
  size_t block_inputs = 1;
  size_t columns = 1;
  size_t first_output = 0;  // of a range, within its tensor
};

// Weights as a model's source stores them: one row for each output.
struct DenseMatrix {
  const std::byte* data = nullptr;  // [outputs, inputs]; need not be aligned
  WeightType type = WeightType::f32;
  size_t outputs = 0;
  size_t inputs = 0;

  // A few Hugging Face folders depart from that. Only read_weights() reads such a matrix.
  size_t output_step = 1;                // 2 where gate and up take turns
  size_t input_step = 1;                 // over 1 if it is stored transposed: the weights from one input to the next
  const std::byte* exponents = nullptr;  // MXFP4 with its scales apart: [outputs, inputs / 32]
  ScaledBytes bytes{};                   // if it has scales, it replaces `type`

  // A GGUF file may have one beside a tensor, mostly in NVFP4 and F8_E4M3. It multiplies every weight.
  float scale = 1;

  bool is_plain() const {
    return output_step == 1 && input_step == 1 && exponents == nullptr && bytes.scales == nullptr && scale == 1;
  }
  size_t row_bytes() const { return bytes.scales != nullptr ? inputs : bytes_for(type, inputs); }
};

size_t bytes_in(const DenseMatrix& matrix);
DenseMatrix output_range(const DenseMatrix& matrix, size_t first, size_t count);
// One head's share of the outputs.
inline DenseMatrix head_range(const DenseMatrix& matrix, size_t head, size_t heads) {
  return output_range(matrix, head * (matrix.outputs / heads), matrix.outputs / heads);
}
// In a quantised matrix, `first_input` and `count` are multiples of 32.
void read_weights(const DenseMatrix& matrix, size_t output, size_t first_input, size_t count, float* out);

}  // namespace hotrow
