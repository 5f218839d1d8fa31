#include "scheduler/packing/mtp_encoder.h"

#include <algorithm>

#include "runtime/loading/packed_file.h"
#include "runtime/model/tensors.h"
#include "scheduler/packing/matrix_encoder.h"
#include "scheduler/packing/side_matrices.h"

namespace hotrow {
namespace {

// The one that its parts would each have. If those differ, Q8_0 where that fits.
WeightType joined_type(const SourceMatrix& matrix) {
  DenseMatrix like = matrix.parts.front().weights;
  const WeightType first = side_matrix_type(like);
  const auto agrees = [&](const SourceMatrix::Part& part) { return side_matrix_type(part.weights) == first; };
  if (std::ranges::all_of(matrix.parts, agrees)) return first;
  like.type = WeightType::f32;
  return side_matrix_type(like);
}

// `storage` gets the weights.
SourceMatrix::Part join_parts(cpu::Team& team, const SourceMatrix& matrix, Buffer<std::byte>& storage) {
  SourceMatrix::Part joined{
      .weights = {nullptr, joined_type(matrix), matrix.outputs(), matrix.parts.front().weights.inputs}};
  storage = Buffer<std::byte>(bytes_in(joined.weights));
  joined.weights.data = storage.data();
  size_t first = 0;
  for (const SourceMatrix::Part& part : matrix.parts) {
    std::byte* rows = storage.data() + first * joined.weights.row_bytes();
    if (part.weights.is_plain() && part.weights.type == joined.weights.type) {
      std::copy_n(part.weights.data, bytes_in(part.weights), rows);
    } else {
      round_rows(team, part.weights, joined.weights.type, rows);
    }
    if (!part.bias.empty()) {
      joined.bias.resize(joined.weights.outputs);
      std::ranges::copy(part.bias, &joined.bias[first]);
    }
    first += part.weights.outputs;
  }
  return joined;
}

}  // namespace

void encode_mtp_block(cpu::Team& team, const MtpBlock& block, ContainerWriter& writer) {
  Buffer<std::byte> storage;
  MtpBlock rounded = block;
  rounded.projection = round_side_matrix(team, block.projection, storage);
  std::vector<Buffer<std::byte>> side_storage;
  for (const MtpTensors::Side& side : tensor_registry().mtp.side)
    rounded.*side.matrix = round_side_matrix(team, block.*side.matrix, side_storage.emplace_back());
  write_mtp_description(writer, rounded);
  for (size_t i = 0; i < block.layers.size(); ++i) {
    write_with_side_matrices(team, block.layers[i], block.specs[i].index, writer);
    for (const ProductSpec& product : block.specs[i].products) {
      for (size_t expert = 0; expert < product.matrices; ++expert) {
        const auto& matrix = std::get<SourceMatrix>(block.layers[i].matrices[product][expert]);
        write_mtp_matrix(writer, product, expert, join_parts(team, matrix, storage));
      }
    }
  }
}

}  // namespace hotrow
