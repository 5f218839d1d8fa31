#include "scheduler/packing/side_matrices.h"

#include "runtime/loading/packed_file.h"
#include "runtime/model/tensors.h"
#include "scheduler/packing/matrix_encoder.h"

namespace hotrow {
namespace {

bool is_kept_as_stored(const DenseMatrix& weights) {
  return weights.data == nullptr || (weights.is_plain() && side_matrix_type(weights) == weights.type);
}

}  // namespace

WeightType side_matrix_type(const DenseMatrix& weights) {
  constexpr WeightType usual = WeightType::q8_0;
  const bool fits = weights.inputs % format_of(usual).weights == 0;
  if (!weights.is_plain()) return fits ? usual : WeightType::f32;
  return fits && bytes_for(usual, weights.inputs) < weights.row_bytes() ? usual : weights.type;
}

DenseMatrix round_side_matrix(cpu::Team& team, const DenseMatrix& weights, Buffer<std::byte>& storage) {
  if (is_kept_as_stored(weights)) return weights;
  DenseMatrix rounded{nullptr, side_matrix_type(weights), weights.outputs, weights.inputs};
  storage = Buffer<std::byte>(bytes_in(rounded));
  rounded.data = storage.data();
  round_rows(team, weights, rounded.type, storage.data());
  return rounded;
}

DenseMatrix round_side_matrix(cpu::Team& team, const DenseMatrix& weights, const Path& path, Model& model) {
  if (is_kept_as_stored(weights)) return weights;
  if (!exists(path)) {
    Buffer<std::byte> storage;
    round_side_matrix(team, weights, storage);
    model.require_unchanged();
    ContainerWriter writer(path);
    writer.add("weights", storage.span());
    writer.finish();
  }
  DenseMatrix rounded{nullptr, side_matrix_type(weights), weights.outputs, weights.inputs};
  rounded.data = model.own(Container(path)).array<std::byte>("weights", bytes_in(rounded)).data();
  return rounded;
}

void write_with_side_matrices(cpu::Team& team, Layer layer, size_t index, ContainerWriter& writer) {
  std::vector<Buffer<std::byte>> copies;
  for (const SideTensor& tensor : tensor_registry().side) {
    tensor.in(layer) = round_side_matrix(team, tensor.of(layer), copies.emplace_back());
  }
  write_layer_vectors(writer, layer, index);
}

}  // namespace hotrow
