#pragma once

#include "runtime/formats/container.h"
#include "runtime/model/model.h"

// Which sections a packed model is made of (docs/format.md).
namespace hotrow {

// A Model with only its name and documents. Like open_packed_model, it does not check the sections' checksums.
Model open_packed_documents(const Container& container);
Model open_packed_model(const Container& container);
// An Error if the pack was calibrated on another reading of its source's keys than today's.
void require_packed_for(const Container& container, const Model& source);

// The parts, for a model whose sections are still spread over several containers.
Layer open_layer_vectors(const Container& container, const LayerSpec& spec);  // without its matrices or neurons
NeuronFfn open_neurons(const Container& container, const ModelConfig& config, size_t layer);

std::string matrix_section(const ProductSpec& product, size_t expert);
constexpr std::string_view embedding_section = "embedding";
constexpr std::string_view head_section = "head";  // absent if the head is tied

// Everything of a layer but its packed matrices.
void write_layer_vectors(ContainerWriter& writer, const Layer& layer, size_t index);
// For a table that is too large to be given to write_layer_vectors() whole.
void write_ngram_shard(ContainerWriter& writer, const NgramTable::Shard& shard, size_t layer);
void write_neurons(ContainerWriter& writer, const NeuronFfn& ffn, size_t layer);
// Everything of an MtpBlock but its layers, and one of their matrices.
void write_mtp_description(ContainerWriter& writer, const MtpBlock& block);
void write_mtp_matrix(ContainerWriter& writer, const ProductSpec& product, size_t expert,
                      const SourceMatrix::Part& matrix);
// Everything outside the layers but the embedding and the head.
void write_model_description(ContainerWriter& writer, const Model& model);

// The size of the file that would hold `model`, a packed one, without its MTP block.
uint64_t packed_file_size(const Model& model);
// The same without its packed matrices and vocabularies.
uint64_t packed_description_size(const Model& model);

}  // namespace hotrow
