#pragma once

#include "cpu/team.h"
#include "runtime/formats/container.h"
#include "runtime/model/model.h"

// Large matrices that are no products: a layer's SideTensors, and the tables of per-layer embeddings and n-grams. A
// pack holds them as plain rows.
namespace hotrow {

// Q8_0, unless the source's own type is smaller or its rows are not whole blocks.
WeightType side_matrix_type(const DenseMatrix& weights);

// The weights in that type. `storage` gets the copy, if one is needed.
DenseMatrix round_side_matrix(cpu::Team& team, const DenseMatrix& weights, Buffer<std::byte>& storage);
// Likewise, but the copy is kept in the file at `path`, which `model` holds open.
DenseMatrix round_side_matrix(cpu::Team& team, const DenseMatrix& weights, const Path& path, Model& model);

// write_layer_vectors(), with the layer's side matrices in that type.
void write_with_side_matrices(cpu::Team& team, Layer layer, size_t index, ContainerWriter& writer);

}  // namespace hotrow
