#pragma once

#include "runtime/model/model.h"

// The one registry of tensors: what each is called in a folder, a GGUF file and a pack, and its shape.
//
// A source's names come without ".weight". The first that a file has is taken, each tensor only once, and the usual
// name comes last. So one registry serves every architecture.
namespace hotrow {

using Names = std::vector<std::string_view>;

template <class T>
struct BySource {
  T folder, gguf;
};

// The sizes that a layer's matrices are stated in.
enum class Dim {
  width,
  queries,
  gated_queries,  // with the gates on attention's outputs
  keys,           // none if the layer reads another's cache
  values,         // likewise, or if they come from the keys
  attended,       // the outputs of all heads
  index_queries,
  index_key,
  latent_queries,  // or what they are made from
  latent_keys,     // the latent, and the key for RoPE
  delta_keys,      // and queries
  delta_values,    // and gates
  delta_heads,     // those of the values
  mamba_values,    // x, and the gates
  mamba_states,    // B and C together
  mamba_heads,
  ffn_width,  // that of the layer, or of its experts' latent space
  neurons,
  gates,  // as many as the neurons, or none
};
// `ffn` is the one whose neurons count.
size_t size_of(Dim dim, const LayerSpec& layer, size_t ffn);

struct MatrixNaming {
  enum Layout {
    plain,
    transposed,             // [inputs, outputs]
    by_kv_head,             // for each KV head: its queries, its keys, its values
    gate_after_each_query,  // in the first part. The product has the gates after the values
  };
  Names parts;  // a tensor for each part, or one with them all. "{}" stands for the expert; else experts are stacked
  Layout layout = plain;

  // Where tensors hold several parts, but not all: what each one holds.
  struct Content {
    size_t parts = 1;
    bool by_key_head = false;  // for each of DeltaNet's key heads, its share of every part
  };
  std::vector<Content> contents;
};

// The weights of a product.
struct MatrixTensor {
  std::string_view name;
  Port from, to;
  Dim inputs;
  std::vector<Dim> outputs;  // of each part. One of size 0 has no tensor
  BiasGroup bias;
  BySource<std::vector<MatrixNaming>> namings;
};

struct FfnTensors {
  MatrixTensor gate_up, down;
};

struct VectorTensor {
  // How a source stores it.
  enum Form {
    plain,
    by_channel,       // [channels, taps]
    dilated,          // likewise, without the zeros between the taps
    negated_log,      // a folder has log(-x)
    by_group,         // in GGUF, Mamba's has an axis for its groups
    times_root_size,  // of the vector
    absent,           // it is all ones
  };

  Vector vector;
  std::string_view name;
  size_t (*size)(const LayerSpec&);  // 0 if the layer has none
  BySource<Names> names;
  bool is_norm = false;
  Form form = plain;
  std::optional<Vector> bias_of;  // then it is named after that vector
};

// A matrix outside the layers that stays as its source stores it.
struct OuterTensor {
  std::string_view name;
  DenseMatrix Model::*matrix;
  std::array<size_t, 2> (*shape)(const ModelConfig&);  // [outputs, inputs], with no outputs if the model has none
  BySource<Names> names;
  bool is_vector = false;  // a source has no axis for its one output
  bool at_root = false;    // its name has no prefix, like the head's
};

// A layer's matrix that is no product.
struct SideTensor {
  std::string_view name;
  DenseMatrix& (*in)(Layer&);
  std::array<size_t, 2> (*shape)(const LayerSpec&);  // [outputs, inputs], with no inputs if the layer has none
  BySource<Names> names;
  bool by_head = false;  // it has an axis for the heads; and a source may have `latent_up` in its place

  const DenseMatrix& of(const Layer& layer) const { return in(const_cast<Layer&>(layer)); }
};

// An NgramTable. Its integers are tensors in a folder, and keys in GGUF.
struct NgramTensors {
  struct Integers {
    std::string_view name;
    std::vector<uint64_t> NgramTable::*values;
    size_t (*size)(const NgramSpec&);
    BySource<std::string_view> names;
  };
  std::string_view in_folder;  // it may be cut into NAME.shard_0 and so on
  std::string_view in_gguf;    // outside the layers
  std::vector<Integers> integers;
};

// An MtpBlock's own tensors. They lie in the layer after the model's last, or else under `apart`.
struct MtpTensors {
  struct Norm {
    std::string_view name;
    std::vector<float> MtpBlock::*values;
    BySource<Names> names;
    bool for_each_stream = true;

    size_t size(const ModelConfig& config) const { return for_each_stream ? config.residual_floats() : config.width; }
  };
  struct Side {
    std::string_view name;
    DenseMatrix MtpBlock::*matrix;
    std::array<size_t, 2> (*shape)(const ModelConfig&);  // as in OuterTensor
    BySource<Names> names;
  };
  std::string_view apart;
  BySource<Names> projection;
  std::array<std::string_view, 2> projection_halves;  // a folder may have these in its place
  std::vector<Norm> norms;
  std::vector<Side> side;
};

struct TensorRegistry {
  // The embedding and the head are [vocabulary, vocabulary_width], and the final norm has the residual's size.
  BySource<Names> embedding, head, final_norm;
  std::vector<OuterTensor> outer;

  BySource<Names> layers;  // what comes before a layer's number. The names below come after it
  std::vector<VectorTensor> vectors;
  BySource<Names> router;  // [experts, width]
  std::vector<SideTensor> side;
  NgramTensors ngram_table;
  MtpTensors mtp;
  BySource<Names> latent_up;  // for each head, the transpose of its key_up, then its value_up
  MatrixTensor qkv, gated_qkv, indexed_qkv, latent_in, attention_out, delta_in, delta_out, mamba_in, mamba_out,
      convolution_in, convolution_out;
  FfnTensors dense_ffn, experts, shared_expert, embedding_ffn;
  BySource<Names> unused_with_cache_source;  // which a source may have all the same
};

const TensorRegistry& tensor_registry();

}  // namespace hotrow
