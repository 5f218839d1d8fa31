#pragma once

#include <span>
#include <string_view>

#include "runtime/base/file.h"
#include "runtime/weights/dense.h"
#include "runtime/weights/rotation.h"

// Views of packed weights, and their layout in a file section (docs/format.md).
namespace hotrow {

// For y = W x, row r holds the weights that input row_input[r] feeds:
//
//   coefficient[r] = (x[row_input[r]] - row_mean[r]) * row_scale[r]
//   y = rotate(sum of coefficient[r] * levels of row r) * output_scale + output_offset + sum of x * exact rows
//
// Rows are sorted by what their errors cost in calibration, highest first. So the rows that have a fine plane are a
// prefix, and so are the rows that a faster device should hold.
struct PackedMatrix {
  static constexpr size_t max_exact_rows = 512;

  struct Header {
    uint32_t inputs = 0;
    uint32_t outputs = 0;
    uint32_t exact_rows = 0;
    uint32_t fine_rows = 0;
    float energy_unit = 0;    // of the thresholds: an error of this squared coefficient costs the same in every matrix
    float use_frequency = 0;  // the share of tokens that use this matrix: below 1 for an expert
  };

  Header header;
  Rotation rotation;
  std::span<const uint8_t> coarse_frequency;  // [rows] how often a use of the matrix reads the row, in 255ths
  std::span<const uint8_t> fine_frequency;    // [rows]
  std::span<const uint16_t> row_input;        // [rows]
  std::span<const BFloat> row_mean;           // [rows]
  std::span<const BFloat> row_scale;          // [rows]
  std::span<const BFloat> output_scale;       // [length]
  std::span<const float> output_offset;       // [length] the bias, plus W times the means
  std::span<const uint16_t> exact_input;      // [exact_rows]
  std::span<const BFloat> exact;              // [exact_rows, length] source weights, not rotated
  std::span<const uint8_t> codes;             // [rows + fine_rows, row_bytes] the coarse plane, then the fine one

  size_t rows() const { return header.inputs - header.exact_rows; }
  size_t length() const { return rotation.length; }  // outputs, padded
  size_t row_bytes() const { return length() / 2; }
  float coefficient(size_t row, const float* x) const {
    return (x[row_input[row]] - to_float(row_mean[row])) * to_float(row_scale[row]);
  }
  // The part of its section that products read.
  Bytes arrays() const { return {std::as_bytes(row_input).data(), std::as_bytes(codes).data() + codes.size()}; }
  // What every use reads whichever rows it selects: scales, offsets and exact rows.
  size_t fixed_bytes() const;
};

// An embedding or output head: one row for each token, rotated along the model's width.
//
//   weights[t] = mean_row + rotate(row_scale[t] * levels of row t) / column_scale
//   logit[t] = (weights[t] - mean_row) . (x - input_mean) + mean_row . (x - input_mean) + row_offset[t]
struct PackedVocabulary {
  struct Header {
    uint32_t tokens = 0;
    uint32_t width = 0;
  };

  Header header;
  Rotation rotation;
  std::span<const float> mean_row;      // [length]
  std::span<const float> input_mean;    // [length]
  std::span<const float> column_scale;  // [length] balances the sizes of weights and inputs
  std::span<const BFloat> row_scale;    // [tokens]
  std::span<const float> row_offset;    // [tokens] the source weights times input_mean
  std::span<const uint8_t> codes;       // [2 * tokens, row_bytes] the coarse plane, then the fine one

  size_t length() const { return rotation.length; }  // width, padded
  size_t row_bytes() const { return length() / 2; }
};

// The size of a section with this header. A matrix's fine plane comes last, so dropping fine rows only shortens it.
size_t section_size(const PackedMatrix::Header& header);
size_t section_size(const PackedVocabulary::Header& header);

// Points a view at a section of section_size(header) bytes, aligned to 64, without looking at its content.
PackedMatrix lay_out(const PackedMatrix::Header& header, const std::byte* section);
PackedVocabulary lay_out(const PackedVocabulary::Header& header, const std::byte* section);

// For the code that fills a section which it owns.
template <class T>
std::span<T> writable(std::span<const T> array) {
  return {const_cast<T*>(array.data()), array.size()};
}

}  // namespace hotrow
