#pragma once

#include <memory>
#include <optional>
#include <variant>

#include "runtime/base/mapped_file.h"
#include "runtime/model/config.h"
#include "runtime/model/ngram_table.h"
#include "runtime/weights/packed.h"

namespace hotrow {

class Container;

// A product's weights as the source stores them. The outputs of the parts follow one another.
struct SourceMatrix {
  struct Part {
    std::string name;
    DenseMatrix weights;
    std::vector<float> bias;  // [outputs], or empty

    Part range(size_t first, size_t count) const;  // of its outputs
  };
  std::vector<Part> parts;
  float use_frequency = 1;  // the share of tokens that use it, as far as that is known: below 1 for an expert

  size_t outputs() const;
  uint64_t bytes() const;
};

using Matrix = std::variant<SourceMatrix, PackedMatrix>;
using Vocabulary = std::variant<DenseMatrix, PackedVocabulary>;

float use_frequency(const Matrix& matrix);

// A ReLU FFN with a row for each neuron, of which a token reads only those that a predictor picks:
//
//   score = expand(reduce(x)), and neuron n is skipped if score[n] < threshold
//
// With experts it has all their neurons, numbered by LayerSpec::first_neuron(). They share `reduce`, and a token scores
// only the neurons of its own experts.
struct NeuronFfn {
  SourceMatrix reduce;  // [rank, width], in one part
  SourceMatrix expand;  // [neurons, rank], in one part
  // PowerInfer's predictors read the residual before its norm, and have a ReLU in the middle. Ours have neither.
  bool trained = false;
  float threshold = 0;
  float scored_share = 1;  // of the neurons, for each token

  SourceMatrix gate_up;          // the gate if there is one, then up: [neurons, width] each
  SourceMatrix::Part down;       // [neurons, width]: what each neuron adds. The bias is [width]
  std::vector<float> frequency;  // [neurons] the share of tokens that pick each; empty until it is known

  size_t rank() const { return reduce.outputs(); }
  uint64_t predictor_bytes() const { return reduce.bytes() + expand.bytes(); }
  double predictor_reads() const {
    return static_cast<double>(reduce.bytes()) + scored_share * static_cast<double>(expand.bytes());
  }
  uint64_t neuron_bytes() const;  // of one
};

// The matrices of a LatentAttentionSpec that are no products. They are never packed in planes.
struct LatentMatrices {
  DenseMatrix query_up;  // [queries, query_rank]
  DenseMatrix key_up;    // [heads * latent_size, key_size]
  DenseMatrix value_up;  // [heads * value_size, latent_size]

  uint64_t bytes() const { return bytes_in(query_up) + bytes_in(key_up) + bytes_in(value_up); }
};

// Likewise those of a StreamSpec, for one branch or the head. `floats` is the residual's.
struct StreamMatrices {
  DenseMatrix down;    // [rank, floats]
  DenseMatrix up;      // [floats, rank]
  DenseMatrix inject;  // [count, floats]; the head has none

  uint64_t bytes() const { return bytes_in(down) + bytes_in(up) + bytes_in(inject); }
};

// Likewise those of an NgramSpec.
struct NgramMatrices {
  DenseMatrix key;    // [the residual's floats, features]
  DenseMatrix value;  // [width, features]

  uint64_t bytes() const { return bytes_in(key) + bytes_in(value); }
};

// Likewise those of an FfnSpec with a latent size.
struct ExpertLatentMatrices {
  DenseMatrix down;  // [latent_size, width]
  DenseMatrix up;    // [width, latent_size]

  uint64_t bytes() const { return bytes_in(down) + bytes_in(up); }
};

struct Layer {
  PerVector<std::vector<float>> vectors;
  LatentMatrices latent;
  ExpertLatentMatrices expert_latents;
  StreamMatrices mixer_streams, ffn_streams;
  NgramMatrices ngrams;
  NgramTable ngram_table;
  DenseMatrix router;                        // [experts, width] in a float type, if the layer has one
  PerProduct<std::vector<Matrix>> matrices;  // one for each expert
  std::optional<NeuronFfn> neurons;          // in place of the layer's FFNs, whose products then have no matrices
  float sink_norm = 0;                       // packed models: a residual longer than this marks an attention sink

  const StreamMatrices& streams(Branch branch) const { return branch == Branch::ffn ? ffn_streams : mixer_streams; }
  bool uses_neurons_for(const ProductSpec& product) const { return neurons && product.branch() == Branch::ffn; }
};

// Joins a token's embedding to the hidden state of the token before:
//
//   projection * [embedding_norm(embedding), hidden_norm(hidden)]
//
// Where the residual has several streams, so has the hidden state, and each is joined by itself.
struct MtpInput {
  std::vector<float> embedding_norm;  // [width]
  std::vector<float> hidden_norm;     // [the residual's floats]
  DenseMatrix projection;             // [width, 2 * width]
};

// A block for multi-token prediction. From that input, it gives the model's head the input for the token after both.
// It runs as a model of its own (mtp_head.h). Its matrices are SourceMatrix, in a pack too.
struct MtpBlock : MtpInput {
  std::vector<float> final_norm;                   // [the residual's floats]
  DenseMatrix head_streams_down, head_streams_up;  // as in Model
  std::vector<LayerSpec> specs;                    // ModelConfig::mtp_specs()
  std::vector<Layer> layers;
};

// How the best predictor fitted to a layer did, on text that the fit did not see. Packed files hold it as it is.
struct PredictorScore {
  uint32_t layer = 0;
  uint32_t rank = 0;       // 0 if none was as accurate as the packed FFN, in the room that it had
  float recall = 0;        // the share of firing neurons that it picks
  float share = 0;         // of all the neurons, that it picks
  float firing_share = 0;  // of all the neurons
  float reads = 0;         // bytes, its own included, over those of the packed FFN

  // By enough to be worth a slower prefill.
  bool saves_reads() const { return rank > 0 && reads < 0.95F; }
};

// What packing chose and measured.
struct Packing {
  uint64_t source_fingerprint = 0;
  float lambda = 0;  // the price of reading a row (predictor/selection/selection.h)
  double kl = 0;
  double bits_read_per_weight = 0;
  bool prefill_merges_planes = true;       // unless that would break the budget
  double source_rounding_kl = 0;           // an estimate of what a quantised source had lost already; `kl` comes on top
  double baseline_kl = 0;                  // what Q4_K_M would cost, if that was the budget
  float nudge = 0;                         // the most that a split may favour resident experts by (DevicePrices)
  std::vector<PredictorScore> predictors;  // kept or not
};

// Weights are views of mapped files, which `files` keeps open. Copies share them.
struct Model {
  std::string name;
  Path path;
  Documents documents;
  ModelConfig config;
  Vocabulary embedding;
  Vocabulary head;
  DenseMatrix positions;    // [position_offset + max_context, width], if they are learned
  DenseMatrix project_in;   // [width, vocabulary_width], if the two differ
  DenseMatrix project_out;  // [vocabulary_width, width]
  // An assistant's: from the other model's embedding and hidden state, and back to such a hidden state.
  DenseMatrix assistant_in;   // [width, 2 * assisted_width]
  DenseMatrix assistant_out;  // [assisted_width, width]
  // See PerLayerEmbedding.
  DenseMatrix per_layer_table;                     // [tokens, layers * size]
  DenseMatrix per_layer_projection;                // [layers * size, width]
  DenseMatrix per_layer_norm;                      // [1, size]
  DenseMatrix head_streams_down, head_streams_up;  // see head_streams()
  std::vector<float> final_norm;                   // [the residual's floats], or empty
  std::vector<float> final_norm_bias;              // [width], or empty
  std::vector<Layer> layers;
  std::optional<Packing> packing;
  std::optional<MtpBlock> mtp;        // the first, if the files have several
  std::optional<MtpInput> mtp_input;  // if this is such a block
  uint64_t mtp_bytes = 0;             // of the files, in all such blocks
  // Source weights run as the reference, with everything in float. Without this, quantised ones meet int8 inputs,
  // and the KV cache has 16 bits.
  bool exact = false;
  bool pages_experts = false;                  // they do not all fit in memory
  std::shared_ptr<const Container> container;  // of a pack whose experts have yet to be checked; else null
  std::vector<std::shared_ptr<const MappedFile>> files;
  std::vector<std::shared_ptr<const void>> owned;  // what views point to that is in no file

  template <class T>
  const T& own(T value) {
    const auto kept = std::make_shared<const T>(std::move(value));
    owned.push_back(kept);
    return *kept;
  }

  const std::vector<Matrix>& matrices(const ProductSpec& product) const {
    return layers[product.layer].matrices[product];
  }
  std::vector<Matrix>& matrices(const ProductSpec& product) { return layers[product.layer].matrices[product]; }
  const PackedMatrix& packed(const ProductSpec& product, size_t expert = 0) const {
    return std::get<PackedMatrix>(matrices(product)[expert]);
  }

  bool has_packed_head() const { return std::holds_alternative<PackedVocabulary>(head); }
  StreamMatrices head_streams() const { return {head_streams_down, head_streams_up}; }

  // The constants of PerLayerEmbedding, with its division by sqrt(2) taken into them.
  std::vector<float> per_layer_norm_weights() const;
  float per_layer_table_scale() const;
  // Dividing a norm's input by sqrt(width) is the same as multiplying its epsilon by the width.
  float per_layer_norm_epsilon() const { return config.norm_epsilon * static_cast<float>(config.width); }

  uint64_t file_bytes() const;
  uint64_t ngram_table_bytes() const;
  uint64_t expert_bytes() const;  // of the routed products
  // What should fit in memory: the files, but for their n-gram tables and MTP blocks.
  uint64_t resident_bytes() const { return file_bytes() - std::min(file_bytes(), ngram_table_bytes() + mtp_bytes); }
  // Throws an Error if one of the files has been written to since it was opened.
  void require_unchanged() const;
  void release_pages() const;
  // For weights that now live on another device.
  void surrender_pages(Bytes weights) const;
  double bits_stored_per_weight() const {
    return config.bits_per_parameter(file_bytes() - std::min(file_bytes(), mtp_bytes));
  }
  size_t largest_rank() const;  // of the neuron predictors; 0 if there are none

  // Every matrix that is not packed, but for n-gram tables and the MTP block. The weights are views, and the biases are
  // left out.
  std::vector<SourceMatrix::Part> source_matrices() const;
  // For when logits are not finite: throws an Error that names the damaged tensor, if there is one.
  [[noreturn]] void refuse_damaged_weights() const;
};

}  // namespace hotrow
