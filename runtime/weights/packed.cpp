#include "runtime/weights/packed.h"

#include "runtime/base/units.h"
#include "runtime/weights/row_codec.h"

namespace hotrow {
namespace {

// Places arrays one after another behind a header, each on a cache line. With no section it only measures.
class Layout {
 public:
  Layout(const std::byte* section, size_t header_size) : section_(section), end_(header_size) {}
  size_t size() const { return end_; }

  template <class T>
  void place(std::span<const T>& array, size_t count) {
    const size_t start = round_up(end_, 64);
    if (section_ != nullptr) array = {reinterpret_cast<const T*>(section_ + start), count};
    end_ = start + count * sizeof(T);
  }

 private:
  const std::byte* section_;
  size_t end_;
};

size_t place_arrays(PackedMatrix& matrix, const std::byte* section) {
  const size_t rows = matrix.rows(), length = padded_length(matrix.header.outputs);
  Layout layout(section, sizeof matrix.header);
  layout.place(matrix.coarse_frequency, rows);
  layout.place(matrix.fine_frequency, rows);
  layout.place(matrix.row_input, rows);
  layout.place(matrix.row_mean, rows);
  layout.place(matrix.row_scale, rows);
  layout.place(matrix.output_scale, length);
  layout.place(matrix.output_offset, length);
  layout.place(matrix.exact_input, matrix.header.exact_rows);
  layout.place(matrix.exact, matrix.header.exact_rows * length);
  layout.place(matrix.codes, (rows + matrix.header.fine_rows) * (length / 2));
  return layout.size();
}

size_t place_arrays(PackedVocabulary& vocabulary, const std::byte* section) {
  const size_t tokens = vocabulary.header.tokens, length = padded_length(vocabulary.header.width);
  Layout layout(section, sizeof vocabulary.header);
  layout.place(vocabulary.mean_row, length);
  layout.place(vocabulary.input_mean, length);
  layout.place(vocabulary.column_scale, length);
  layout.place(vocabulary.row_scale, tokens);
  layout.place(vocabulary.row_offset, tokens);
  layout.place(vocabulary.codes, tokens * length);
  return layout.size();
}

}  // namespace

size_t PackedMatrix::fixed_bytes() const {
  return row_input.size_bytes() + row_mean.size_bytes() + row_scale.size_bytes() + output_scale.size_bytes() +
         output_offset.size_bytes() + exact_input.size_bytes() + exact.size_bytes();
}

size_t section_size(const PackedMatrix::Header& header) {
  PackedMatrix matrix{header};
  return place_arrays(matrix, nullptr);
}

size_t section_size(const PackedVocabulary::Header& header) {
  PackedVocabulary vocabulary{header};
  return place_arrays(vocabulary, nullptr);
}

PackedMatrix lay_out(const PackedMatrix::Header& header, const std::byte* section) {
  PackedMatrix matrix{header, rotation_for(padded_length(header.outputs))};
  place_arrays(matrix, section);
  return matrix;
}

PackedVocabulary lay_out(const PackedVocabulary::Header& header, const std::byte* section) {
  PackedVocabulary vocabulary{header, rotation_for(padded_length(header.width))};
  place_arrays(vocabulary, section);
  return vocabulary;
}

}  // namespace hotrow
