#pragma once

#include "runtime/base/units.h"
#include "runtime/decoder/backend.h"
#include "runtime/model/model.h"

// What each part of a model takes on the card, at most. Rows take their own size.
namespace hotrow::gpu::footprint {

uint64_t base(const Model& model);
uint64_t layer(const Model& model, size_t layer);  // with no rows and no cache
uint64_t ngrams(const Layer& layer);               // their matrices, which go where the layer's state goes
uint64_t head(const Model& model);
uint64_t neuron(const NeuronFfn& ffn);
// Room for any of a layer's experts: in one product, and in both.
uint64_t frame(const Model& model, const ProductSpec& product);
uint64_t frame(const Model& model, size_t layer);

// The bytes that are copied. Arrays that lie one after another in a section go in one piece.
Bytes constants_of(const PackedMatrix& matrix);
Bytes all_of(const PackedVocabulary& head);
std::span<const float> mixer_of(const Rotation& rotation);
// What goes into a frame for one product: each plane, or each part.
size_t frame_pieces(const Matrix& matrix);
Bytes frame_piece(const Matrix& matrix, size_t piece);
uint64_t piece_offset(const Matrix& matrix, size_t piece);  // or the end of the last

}  // namespace hotrow::gpu::footprint
