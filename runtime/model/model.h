#pragma once

#include <memory>
#include <optional>
#include <variant>

#include "runtime/model/config.h"
#include "runtime/weights/packed.h"

namespace hotrow {

// A product's weights as the source stores them. The outputs of the parts follow one another.
struct SourceMatrix {
  struct Part {
    std::string name;
    DenseMatrix weights;
    std::vector<float> bias;  // [outputs], or empty
  };
  std::vector<Part> parts;
};

using Matrix = std::variant<SourceMatrix, PackedMatrix>;
using Vocabulary = std::variant<DenseMatrix, PackedVocabulary>;

struct Layer {
  std::vector<float> attention_norm;      // [width]
  std::vector<float> ffn_norm;            // [width]
  DenseMatrix router;                     // [experts, width], if the model has one
  PerRole<std::vector<Matrix>> matrices;  // one for each expert
  float sink_norm = 0;                    // packed models: a residual longer than this marks an attention sink

  const PackedMatrix& packed(Role role, size_t expert) const { return std::get<PackedMatrix>(matrices[role][expert]); }
};

// What packing chose and measured.
struct Packing {
  uint64_t source_fingerprint = 0;
  float threshold = 0;  // λ: the price of reading a row (predictor/selection.h)
  double kl = 0;
  double bits_read_per_weight = 0;
  bool prefill_merges_planes = true;  // unless that would break the budget
};

// Weights are views of mapped files, which `files` keeps open. Copies share them.
struct Model {
  std::string name;
  Path path;
  Documents documents;
  ModelConfig config;
  Vocabulary embedding;
  Vocabulary head;
  std::vector<float> final_norm;  // [width]
  std::vector<Layer> layers;
  std::optional<Packing> packing;
  std::vector<std::shared_ptr<const MappedFile>> files;

  uint64_t file_bytes() const {
    uint64_t bytes = 0;
    for (const auto& file : files) bytes += file->bytes().size();
    return bytes;
  }
  void release_pages() const {
    for (const auto& file : files) hotrow::release_pages(file->bytes());
  }
  // For weights that now live on another device.
  void surrender_pages(Bytes weights) const {
    for (const auto& file : files) file->surrender(weights);
  }
  double bits_stored_per_weight() const { return config.bits_per_parameter(file_bytes()); }
};

}  // namespace hotrow
