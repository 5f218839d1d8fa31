#include "runtime/loading/weight_loader.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "runtime/base/error.h"
#include "runtime/loading/latent_matrices.h"
#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

using Part = SourceMatrix::Part;

// The even outputs, or the odd ones.
Part alternate(const Part& part, size_t first) {
  Part half{part.name, output_range(part.weights, first, part.weights.outputs / 2)};
  half.weights.output_step = 2;
  for (size_t n = first; n < part.bias.size(); n += 2) half.bias.push_back(part.bias[n]);
  return half;
}

// From `groups` runs, each with its share of every part.
std::vector<Part> split_parts(const Part& fused, std::span<const size_t> sizes, size_t groups) {
  std::vector<Part> parts;
  size_t first = 0;
  for (const size_t outputs : sizes) {
    for (size_t group = 0; outputs > 0 && group < groups; ++group) {
      parts.push_back(fused.range((group * fused.weights.outputs + first) / groups, outputs / groups));
    }
    first += outputs;
  }
  return parts;
}

// From a first part in which each head's gates follow its queries.
std::vector<Part> with_gates_apart(const std::vector<Part>& given, const AttentionSpec& attention) {
  std::vector<Part> parts;
  const auto add_heads = [&](size_t offset) {
    for (size_t head = 0; head < attention.heads; ++head) {
      parts.push_back(given.front().range(2 * head * attention.head_size + offset, attention.head_size));
    }
  };
  add_heads(0);
  const auto after_values = given.begin() + 3;
  parts.insert(parts.end(), given.begin() + 1, after_values);
  add_heads(attention.head_size);
  parts.insert(parts.end(), after_values, given.end());
  return parts;
}

struct NamedPart {
  std::string_view name;
  size_t outputs;
};

// The tensors that hold a product under that naming.
std::vector<NamedPart> named_parts(const MatrixNaming& naming, const ProductSpec& product) {
  if (naming.parts.size() == 1) return {{naming.parts.front(), product.outputs}};
  std::vector<NamedPart> parts;
  auto sizes = product.parts.begin();
  for (size_t i = 0; i < naming.parts.size(); ++i) {
    const size_t count = naming.contents.empty() ? 1 : naming.contents[i].parts;
    if (const size_t outputs = std::reduce(sizes, sizes + count); outputs > 0)
      parts.push_back({naming.parts[i], outputs});
    sizes += count;
  }
  return parts;
}

// From one tensor for each of the naming's contents.
std::vector<Part> split_contents(const std::vector<Part>& tensors, const MatrixNaming& naming,
                                 std::span<const size_t> sizes, const LayerSpec& layer) {
  std::vector<Part> parts;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const MatrixNaming::Content& content = naming.contents[i];
    const size_t groups = content.by_key_head ? layer.delta_net().key_heads : 1;
    std::ranges::move(split_parts(tensors[i], sizes.first(content.parts), groups), std::back_inserter(parts));
    sizes = sizes.subspan(content.parts);
  }
  return parts;
}

class Loader {
 public:
  Loader(TensorStore& store, SourceKind kind, std::string prefix, Model& model)
      : store_(store),
        kind_(kind),
        prefix_(std::move(prefix)),
        model_(model),
        config_(model.config),
        architecture_(*config_.architecture) {}

  void take_all() {
    const auto has_layer = [&](std::string_view layers) {
      const VectorTensor& first_norm = registry_.vectors.front();
      return store_.has(choose(fmt::format("{}{}.0.", prefix_, layers), in_source(first_norm.names)));
    };
    const Names& layer_names = in_source(registry_.layers);
    const std::string_view layers = *std::find_if(layer_names.begin(), layer_names.end() - 1, has_layer);
    const auto prefix_of = [&](size_t layer) { return fmt::format("{}{}.{}.", prefix_, layers, layer); };
    const bool only_mtp = kind_ == SourceKind::gguf && config_.mtp_blocks > 0 && !has_layer(layers) &&
                          store_.has(choose(prefix_of(config_.layers), in_source(registry_.mtp.projection)));
    chosen_.clear();
    take_vocabulary();
    take_outer_tensors(only_mtp);
    chosen_.clear();  // a name can mean another tensor inside a layer
    for (size_t layer = 0; !only_mtp && layer < config_.layers; ++layer)
      model_.layers.push_back(take_layer(prefix_of(layer), config_.specs[layer]));

    const uint64_t bytes_before_mtp = store_.bytes_left();
    if (config_.mtp_blocks > 0) model_.mtp = take_mtp_block(prefix_of(config_.layers), false);
    // Qwen3-Next's config.json does not announce its block.
    if (!model_.mtp) model_.mtp = take_mtp_block(std::string(registry_.mtp.apart), true);
    // What is left: later blocks, copies of the embedding and the head, and blocks of other kinds.
    for (size_t mtp = 0; mtp < config_.mtp_blocks; ++mtp) store_.discard_starting_with(prefix_of(config_.layers + mtp));
    store_.discard_starting_with(std::string(registry_.mtp.apart));
    model_.mtp_bytes = bytes_before_mtp - store_.bytes_left();
  }

 private:
  template <class T>
  const T& in_source(const BySource<T>& names) const {
    return kind_ == SourceKind::folder ? names.folder : names.gguf;
  }

  // The name that is there. If none is, the one to report as missing: as in earlier layers, or the usual one.
  std::string choose(const std::string& prefix, const Names& names) {
    for (const std::string_view name : names) {
      if (store_.has(prefix + std::string(name))) return prefix + std::string(*chosen_.insert(name).first);
    }
    return prefix + std::string(*std::find_if(names.begin(), names.end() - 1,
                                              [&](std::string_view name) { return chosen_.contains(name); }));
  }

  std::vector<float> take_norm(const std::string& name, size_t size) {
    std::vector<float> weight = store_.take_floats(name, {size});
    if (architecture_.norms_add_one && kind_ == SourceKind::folder) {
      for (float& value : weight) value += 1;
    }
    return weight;
  }

  DenseMatrix take_dense(const std::string& name, const TensorStore::Shape& shape) {
    return kind_ == SourceKind::folder ? store_.take_matrix(name, shape, config_.scale_block)
                                       : store_.take(name, shape);
  }

  // What a GGUF file multiplies each of a tensor's `count` matrices by.
  std::vector<float> take_scales(const std::string& name, size_t count) {
    std::vector<float> scales(count, 1);
    if (kind_ != SourceKind::gguf) return scales;
    store_.discard_starting_with(name + ".input_scale");  // serves only arithmetic in 4 or 8 bits
    if (store_.has(name + ".scale")) scales = store_.take_floats(name + ".scale", {count});
    return scales;
  }

  void take_vocabulary() {
    const TensorStore::Shape shape = {config_.vocabulary, config_.vocabulary_width};
    const DenseMatrix embedding = store_.take(choose(prefix_, in_source(registry_.embedding)), shape);
    DenseMatrix head = embedding;
    if (const std::string name = choose("", in_source(registry_.head)); !config_.tied_head || store_.has(name)) {
      head = take_dense(name, shape);
      head.scale = take_scales(name, 1).front();
      config_.tied_head = config_.tied_head && head.type == embedding.type && head.is_plain() &&
                          std::equal(head.data, head.data + bytes_in(head), embedding.data);
    }
    model_.embedding = embedding;
    model_.head = config_.tied_head ? embedding : head;
  }

  // A file with only an MTP block may lack them.
  void take_outer_tensors(bool optional) {
    for (const OuterTensor& tensor : registry_.outer) {
      const auto [outputs, inputs] = tensor.shape(config_);
      const std::string name = choose(tensor.at_root ? "" : prefix_, in_source(tensor.names));
      if (outputs == 0 || (optional && !store_.has(name))) continue;
      const auto shape = tensor.is_vector ? TensorStore::Shape{inputs} : TensorStore::Shape{outputs, inputs};
      model_.*tensor.matrix = store_.take(name, shape);
    }
    const std::string name = choose(prefix_, in_source(registry_.final_norm));
    if (!config_.has_final_norm || (optional && !store_.has(name))) return;
    model_.final_norm = take_norm(name, config_.residual_floats());
    if (architecture_.layer_norm) model_.final_norm_bias = store_.take_floats(name + ".bias", {config_.width});
  }

  // One part for each of `stacked` experts; or just one, from a tensor without that axis, if `stacked` is 0.
  std::vector<Part> take_parts(const std::string& name, size_t stacked, size_t outputs, size_t inputs,
                               bool transposed) {
    const auto shape = [&](TensorStore::Shape axes) {
      if (stacked > 0) axes.insert(axes.begin(), stacked);
      return axes;
    };
    const bool split_fp4 = store_.has(name + "_blocks");
    transposed = transposed && !split_fp4;
    const std::string full_name = split_fp4 ? name : store_.full_name(name);
    const DenseMatrix all = split_fp4    ? store_.take_split_fp4(name, shape({outputs, inputs}))
                            : transposed ? store_.take(name, shape({inputs, outputs}))
                                         : take_dense(name, shape({outputs, inputs}));
    const std::string bias_name = name + (store_.has(name + "_bias") ? "_bias" : ".bias");
    const auto bias = store_.has(bias_name) ? store_.take_floats(bias_name, shape({outputs})) : std::vector<float>();

    std::vector<Part> parts(std::max<size_t>(stacked, 1));
    const std::vector<float> scales = take_scales(name, parts.size());
    const size_t rows = all.outputs / parts.size();
    for (size_t expert = 0; expert < parts.size(); ++expert) {
      Part& part = parts[expert] = {full_name, output_range(all, expert * rows, rows)};
      if (transposed) part.weights = {part.weights.data, all.type, outputs, inputs, 1, outputs};
      part.weights.scale = scales[expert];
      if (!bias.empty()) part.bias.assign(&bias[expert * outputs], &bias[expert * outputs] + outputs);
    }
    return parts;
  }

  const MatrixNaming& choose_naming(const std::string& prefix, const ProductSpec& product) const {
    const std::vector<MatrixNaming>& namings = in_source(product.tensor->namings);
    return *std::find_if(namings.begin(), namings.end() - 1, [&](const MatrixNaming& naming) {
      // Namings with contents can start alike, and differ in their last tensor.
      if (!naming.contents.empty() && !store_.has(prefix + std::string(naming.parts.back()))) return false;
      const std::string name = prefix + fmt::format(fmt::runtime(named_parts(naming, product).front().name), 0);
      return store_.has(name) || store_.has(name + "_blocks");
    });
  }

  // transformers would leave such a bias out, so the folder contradicts itself. Zeros change nothing.
  void refuse_undeclared_bias(const Part& part, BiasGroup group) const {
    if (kind_ != SourceKind::folder || config_.biased[group]) return;
    if (std::ranges::all_of(part.bias, [](float value) { return value == 0; })) return;
    const char* setting = architecture_.bias_settings[group];
    store_.refuse(fmt::format("tensor {} has a bias, but {}", part.name,
                              setting != nullptr && architecture_.reads(setting)
                                  ? fmt::format("{} is not true in config.json", setting)
                                  : fmt::format("a {} model has none there", architecture_.name)));
  }

  // Stored products read rows that follow one another, so a GGUF file's alternating rows are copied.
  Part with_adjacent_rows(Part part) {
    DenseMatrix& weights = part.weights;
    std::vector<std::byte> rows(weights.outputs * weights.row_bytes());
    for (size_t output = 0; output < weights.outputs; ++output) {
      std::copy_n(output_range(weights, output, 1).data, weights.row_bytes(), &rows[output * weights.row_bytes()]);
    }
    weights.data = model_.own(std::move(rows)).data();
    weights.output_step = 1;
    return part;
  }

  // Where one tensor holds all the parts. Gate and up may stay together, since both halves have the same size.
  std::vector<Part> separate(const Part& fused, const LayerSpec& layer, const ProductSpec& product,
                             MatrixNaming::Layout layout) {
    if (product.to == Port::mixer) {
      const bool grouped = layout == MatrixNaming::by_kv_head;
      return split_parts(fused, product.parts, grouped ? layer.attention().kv_heads : 1);
    }
    if (product.to != Port::neurons || !architecture_.gate_and_up_alternate) return {fused};
    if (kind_ == SourceKind::folder) return {alternate(fused, 0), alternate(fused, 1)};
    return {with_adjacent_rows(alternate(fused, 0)), with_adjacent_rows(alternate(fused, 1))};
  }

  std::vector<Matrix> take_matrices(const std::string& prefix, const LayerSpec& layer, const ProductSpec& product) {
    const MatrixNaming& naming = choose_naming(prefix, product);
    const bool transposed = naming.layout == MatrixNaming::transposed ||
                            (product.routed && architecture_.experts_by_input && kind_ == SourceKind::folder);
    const bool stacked = product.routed && naming.parts.front().find("{}") == std::string_view::npos;
    const float frequency = static_cast<float>(product.uses_per_token) / static_cast<float>(product.matrices);
    std::vector<SourceMatrix> matrices(product.matrices, {.use_frequency = frequency});
    for (const NamedPart& named : named_parts(naming, product)) {
      for (size_t expert = 0; expert < product.matrices;) {
        const std::string name = prefix + fmt::format(fmt::runtime(named.name), expert);
        for (Part& part : take_parts(name, stacked ? product.matrices : 0, named.outputs, product.inputs, transposed)) {
          refuse_undeclared_bias(part, product.tensor->bias);
          matrices[expert++].parts.push_back(std::move(part));
        }
      }
    }
    if (naming.parts.size() == 1) {
      for (SourceMatrix& matrix : matrices)
        matrix.parts = separate(matrix.parts.front(), layer, product, naming.layout);
    }
    std::vector<Part>& parts = matrices.front().parts;  // a mixer has no other matrix
    if (!naming.contents.empty()) parts = split_contents(parts, naming, product.parts, layer);
    if (naming.layout == MatrixNaming::gate_after_each_query) parts = with_gates_apart(parts, layer.attention());
    return {std::make_move_iterator(matrices.begin()), std::make_move_iterator(matrices.end())};
  }

  NeuronFfn take_neurons(const std::string& prefix, const LayerSpec& spec) {
    const size_t neurons = spec.ffns.front().neurons;
    const TensorStore::Shape& first = store_.shape_of(prefix + "fc1");
    const size_t rank = std::clamp<size_t>(first.empty() ? 0 : first.front(), 1, neurons + spec.width);
    NeuronFfn ffn{.reduce = {take_parts(prefix + "fc1", 0, rank, spec.width, false)},
                  .expand = {take_parts(prefix + "fc2", 0, neurons, rank, false)},
                  .trained = true};
    for (const char* name : {"ffn_gate", "ffn_up"}) {
      if (!spec.ffns.front().gated && name == std::string_view("ffn_gate")) continue;
      ffn.gate_up.parts.push_back(take_parts(prefix + name, 0, neurons, spec.width, false).front());
    }
    const std::string down = prefix + "ffn_down_t";
    ffn.down = {store_.full_name(down), store_.take(down, {neurons, spec.width})};
    if (store_.has(down + ".bias")) ffn.down.bias = store_.take_floats(down + ".bias", {spec.width});
    return ffn;
  }

  DenseMatrix take_router(const std::string& prefix, const LayerSpec& spec) {
    std::vector<float> weights;  // checked, since a NaN would never be chosen
    DenseMatrix router =
        store_.take_checked(choose(prefix, in_source(registry_.router)), {spec.router().experts, spec.width}, weights);
    if (is_float(router.type)) return router;
    // Near ties deserve better than int8 inputs.
    router.data = std::as_bytes(std::span(model_.own(std::move(weights)))).data();
    router.type = WeightType::f32;
    return router;
  }

  // Sources differ in which axes of size 1 they keep.
  std::vector<float> take_squeezed(const std::string& name, const TensorStore::Shape& shape) {
    const TensorStore::Shape stored = store_.shape_of(name);
    const auto squeezed = [](TensorStore::Shape axes) {
      std::erase(axes, 1);
      return axes;
    };
    return store_.take_floats(name, !stored.empty() && squeezed(stored) == squeezed(shape) ? stored : shape);
  }

  // The source has only every `dilation`-th of the taps.
  std::vector<float> take_convolution(const std::string& name, const ConvolutionSpec& convolution, size_t dilation) {
    const size_t channels = convolution.channels, taps = divide_up(convolution.taps, dilation);
    const std::vector<float> by_channel = take_squeezed(name, {channels, taps});
    std::vector<float> by_tap(convolution.taps * channels);
    for (size_t i = 0; i < by_channel.size(); ++i) by_tap[i % taps * dilation * channels + i / taps] = by_channel[i];
    return by_tap;
  }

  std::vector<float> take_vector(const std::string& name, const VectorTensor& tensor, const LayerSpec& spec) {
    if (tensor.is_norm) return take_norm(name, tensor.size(spec));
    if (tensor.form == VectorTensor::by_channel) return take_convolution(name, spec.convolution(), 1);
    if (tensor.form == VectorTensor::dilated)
      return take_convolution(name, spec.ngram_convolution(), spec.ngrams.length);
    const auto* mamba = std::get_if<MambaSpec>(&spec.mixer);
    if (tensor.form == VectorTensor::by_group && mamba != nullptr && kind_ == SourceKind::gguf) {
      return take_squeezed(name, {mamba->groups, mamba->group_size()});
    }
    std::vector<float> values = take_squeezed(name, {tensor.size(spec)});
    if (tensor.form == VectorTensor::negated_log && kind_ == SourceKind::folder) {
      for (float& value : values) value = -std::exp(value);
    }
    if (tensor.form == VectorTensor::times_root_size) {
      for (float& value : values) value /= std::sqrt(static_cast<float>(values.size()));
    }
    return values;
  }

  PerVector<std::vector<float>> take_vectors(const std::string& prefix, const LayerSpec& spec) {
    PerVector<std::vector<float>> vectors;
    PerVector<std::string> names;
    bool one_norm = false;  // parallel branches may share theirs
    for (const VectorTensor& tensor : registry_.vectors) {
      const size_t size = tensor.size(spec);
      if (size == 0 || (one_norm && tensor.bias_of == Vector::ffn_norm)) continue;
      if (tensor.form == VectorTensor::absent) {
        vectors[tensor.vector].assign(size, 1);
        continue;
      }
      std::string& name = names[tensor.vector];
      name = tensor.bias_of ? names[*tensor.bias_of] + ".bias" : choose(prefix, in_source(tensor.names));
      if (tensor.vector == Vector::ffn_norm && spec.parallel_branches && !store_.has(name)) {
        one_norm = true;
        vectors[Vector::ffn_norm] = vectors[Vector::attention_norm];
        vectors[Vector::ffn_norm_bias] = vectors[Vector::attention_norm_bias];
      } else {
        vectors[tensor.vector] = take_vector(name, tensor, spec);
      }
    }
    return vectors;
  }

  void take_side_matrices(const std::string& prefix, const LayerSpec& spec, Layer& layer) {
    const size_t heads = spec.attention().heads;
    const bool apart = kind_ == SourceKind::gguf && store_.has(prefix + "attn_v_b");
    for (const SideTensor& tensor : registry_.side) {
      const auto [outputs, inputs] = tensor.shape(spec);
      if (inputs == 0 || (tensor.by_head && !apart)) continue;
      const auto shape =
          tensor.by_head ? TensorStore::Shape{heads, outputs / heads, inputs} : TensorStore::Shape{outputs, inputs};
      tensor.in(layer) = store_.take_matrix(choose(prefix, in_source(tensor.names)), shape, config_.scale_block);
    }
    if (!spec.has_latents()) return;
    const std::string both = choose(prefix, in_source(registry_.latent_up));
    if (apart) return store_.discard_starting_with(both + ".");  // some converters write both forms
    const LatentAttentionSpec& latent = spec.latent_attention();
    const TensorStore::Shape shape = {heads * (latent.key_size + latent.value_size), latent.cached.latent_size};
    split_latent_up(store_.take_matrix(both, shape, config_.scale_block), latent, layer.latent, model_);
  }

  NgramTable take_ngram_table(const std::string& prefix, const NgramSpec& spec) {
    const NgramTensors& tensors = registry_.ngram_table;
    NgramTable table;
    for (const NgramTensors::Integers& integers : tensors.integers) {
      table.*integers.values =
          store_.take_integers(prefix + std::string(in_source(integers.names)), integers.size(spec));
    }
    const std::string name =
        kind_ == SourceKind::folder ? prefix + std::string(tensors.in_folder) : std::string(tensors.in_gguf);
    // An FP8 checkpoint has one scale for all the shards.
    const std::string scale_name = name + ".weight_scale";
    const std::optional<float> scale =
        store_.has(scale_name) ? std::optional(take_squeezed(scale_name, {1}).front()) : std::nullopt;
    const auto append = [&](const std::string& tensor, size_t rows) {
      DenseMatrix shard =
          scale ? store_.take(tensor, {rows, spec.row_size}) : take_dense(tensor, {rows, spec.row_size});
      shard.scale = scale.value_or(1);
      table.append(shard);
    };
    if (!store_.has(name + ".shard_0")) append(name, spec.rows);
    while (table.size() < spec.rows) {
      const std::string shard = fmt::format("{}.shard_{}", name, table.shards.size());
      const TensorStore::Shape& shape = store_.shape_of(shard);
      append(shard, std::clamp<size_t>(shape.empty() ? 0 : shape.front(), 1, spec.rows - table.size()));
    }
    if (!table.suits(spec)) store_.refuse(fmt::format("the heads of {} do not lie among its {} rows", name, spec.rows));
    return table;
  }

  Layer take_layer(const std::string& prefix, const LayerSpec& spec) {
    Layer layer{.vectors = take_vectors(prefix, spec)};
    take_side_matrices(prefix, spec, layer);
    if (spec.has_ngrams()) layer.ngram_table = take_ngram_table(prefix, spec.ngrams);
    if (spec.has_router()) layer.router = take_router(prefix, spec);
    if (kind_ == SourceKind::powerinfer) layer.neurons = take_neurons(prefix, spec);
    for (const ProductSpec& product : spec.products) {
      layer.matrices.push_back(layer.uses_neurons_for(product) ? std::vector<Matrix>()
                                                               : take_matrices(prefix, spec, product));
    }
    if (spec.attention().cache_source) {
      for (const std::string_view name : in_source(registry_.unused_with_cache_source)) {
        store_.discard_starting_with(fmt::format("{}{}.", prefix, name));
      }
    }
    return layer;
  }

  DenseMatrix take_mtp_halves(const std::string& prefix) {
    const size_t width = config_.width;
    std::vector<float> joined(2 * width * width);
    for (size_t half = 0; half < 2; ++half) {
      const DenseMatrix stored =
          take_dense(prefix + std::string(registry_.mtp.projection_halves[half]), {width, width});
      for (size_t row = 0; row < width; ++row) read_weights(stored, row, 0, width, &joined[(2 * row + half) * width]);
    }
    return {std::as_bytes(std::span(model_.own(std::move(joined)))).data(), WeightType::f32, width, 2 * width};
  }

  // Nothing if its projection is not there. Unless the block lies `apart`, its layers have its own prefix.
  std::optional<MtpBlock> take_mtp_block(const std::string& prefix, bool apart) {
    MtpBlock block;
    block.specs = config_.mtp_specs();
    const std::string projection = choose(prefix, in_source(registry_.mtp.projection));
    const bool in_halves = store_.has(prefix + std::string(registry_.mtp.projection_halves.front()));
    if (block.specs.empty() || (!store_.has(projection) && !in_halves)) return std::nullopt;
    block.projection = in_halves ? take_mtp_halves(prefix) : take_dense(projection, {config_.width, 2 * config_.width});
    block.projection.scale = take_scales(projection, 1).front();
    for (const MtpTensors::Side& side : registry_.mtp.side) {
      const auto [outputs, inputs] = side.shape(config_);
      if (outputs > 0) block.*side.matrix = take_dense(choose(prefix, in_source(side.names)), {outputs, inputs});
    }
    for (const MtpTensors::Norm& norm : registry_.mtp.norms) {
      const std::string name = choose(prefix, in_source(norm.names));
      // As in llama.cpp, a GGUF file's block may share the model's final norm.
      const bool shared = norm.values == &MtpBlock::final_norm && kind_ == SourceKind::gguf && !store_.has(name) &&
                          !model_.final_norm.empty();
      block.*norm.values = shared ? model_.final_norm : take_norm(name, norm.size(config_));
    }
    for (const LayerSpec& spec : block.specs) {
      block.layers.push_back(
          take_layer(apart ? fmt::format("{}layers.{}.", prefix, block.layers.size()) : prefix, spec));
    }
    return block;
  }

  TensorStore& store_;
  SourceKind kind_;
  const TensorRegistry& registry_ = tensor_registry();
  std::string prefix_;
  Model& model_;
  ModelConfig& config_;
  const Architecture& architecture_;
  std::set<std::string_view> chosen_;
};

}  // namespace

void take_weights(TensorStore& store, SourceKind kind, const std::string& prefix, Model& model) {
  Loader(store, kind, prefix, model).take_all();
  store.require_all_taken();
}

}  // namespace hotrow
