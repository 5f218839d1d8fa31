#include "runtime/files/weight_loader.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "runtime/base/error.h"
#include "runtime/files/tensor_names.h"

namespace hotrow {
namespace {

using Part = SourceMatrix::Part;

Part slice(const Part& part, size_t first, size_t count) {
  Part range{part.name, output_range(part.weights, first, count)};
  if (!part.bias.empty()) range.bias.assign(&part.bias[first], &part.bias[first] + count);
  return range;
}

// The even outputs, or the odd ones.
Part alternate(const Part& part, size_t first) {
  Part half{part.name, output_range(part.weights, first, part.weights.outputs / 2)};
  half.weights.output_step = 2;
  for (size_t n = first; n < part.bias.size(); n += 2) half.bias.push_back(part.bias[n]);
  return half;
}

// As Q, K and V, from `groups` runs of the three.
std::vector<Part> split_qkv(const Part& fused, const LayerShape& shape, size_t groups) {
  const size_t queries = shape.queries / groups, keys = shape.keys / groups;
  std::vector<Part> parts;
  for (const auto& [first, count] : {std::pair<size_t, size_t>(0, queries), {queries, keys}, {queries + keys, keys}}) {
    for (size_t group = 0; group < groups; ++group)
      parts.push_back(slice(fused, group * (queries + 2 * keys) + first, count));
  }
  return parts;
}

class Loader {
 public:
  Loader(TensorStore& store, SourceKind kind, std::string prefix, Model& model)
      : store_(store),
        kind_(kind),
        names_(kind == SourceKind::folder ? folder_tensor_names() : gguf_tensor_names()),
        prefix_(std::move(prefix)),
        model_(model),
        config_(model.config) {}

  void take_all() {
    take_vocabulary();
    if (config_.has_final_norm) {
      take_norm(choose(prefix_, names_.final_norm), config_.width, model_.final_norm, &model_.final_norm_bias);
    }
    const auto has_layer = [&](std::string_view layers) {
      return store_.has(choose(fmt::format("{}{}.0.", prefix_, layers), names_.vectors[Vector::attention_norm]));
    };
    const std::string_view layers = *std::find_if(names_.layers.begin(), names_.layers.end() - 1, has_layer);
    for (size_t layer = 0; layer < config_.layers; ++layer) {
      model_.layers.push_back(take_layer(fmt::format("{}{}.{}.", prefix_, layers, layer), layer));
    }
  }

 private:
  // The name that is there. If none is, the one to report as missing: as in earlier layers, or the usual one.
  std::string choose(const std::string& prefix, const Names& names) {
    for (const std::string_view name : names) {
      if (store_.has(prefix + std::string(name))) return prefix + std::string(*chosen_.insert(name).first);
    }
    return prefix + std::string(*std::find_if(names.begin(), names.end() - 1,
                                              [&](std::string_view name) { return chosen_.contains(name); }));
  }

  void take_norm(const std::string& name, size_t size, std::vector<float>& weight, std::vector<float>* bias = nullptr) {
    weight = store_.take_floats(name, {size});
    if (config_.architecture->norms_add_one && kind_ == SourceKind::folder) {
      for (float& value : weight) value += 1;
    }
    if (config_.architecture->layer_norm && bias != nullptr) *bias = store_.take_floats(name + ".bias", {size});
  }

  void take_vocabulary() {
    const TensorStore::Shape shape = {config_.vocabulary, config_.vocabulary_width};
    const DenseMatrix embedding = store_.take(choose(prefix_, names_.embedding), shape);
    DenseMatrix head = embedding;
    if (const std::string name = choose("", names_.head); !config_.tied_head || store_.has(name)) {
      head = store_.take_matrix(name, shape, config_.scale_block);
      config_.tied_head = config_.tied_head && head.type == embedding.type && head.is_plain() &&
                          std::equal(head.data, head.data + bytes_in(head), embedding.data);
    }
    model_.embedding = embedding;
    model_.head = config_.tied_head ? embedding : head;
    if (config_.positions == Positions::learned) {
      model_.positions = store_.take(choose(prefix_, names_.positions),
                                     {config_.architecture->position_offset + config_.max_context, config_.width});
    }
    if (config_.vocabulary_width == config_.width) return;
    model_.project_in = store_.take(prefix_ + "project_in", {config_.width, config_.vocabulary_width});
    model_.project_out = store_.take(prefix_ + "project_out", {config_.vocabulary_width, config_.width});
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
                                         : store_.take_matrix(name, shape({outputs, inputs}), config_.scale_block);
    const std::string bias_name = name + (store_.has(name + "_bias") ? "_bias" : ".bias");
    const auto bias = store_.has(bias_name) ? store_.take_floats(bias_name, shape({outputs})) : std::vector<float>();

    std::vector<Part> parts(std::max<size_t>(stacked, 1));
    const size_t rows = all.outputs / parts.size();
    for (size_t expert = 0; expert < parts.size(); ++expert) {
      Part& part = parts[expert] = {full_name, output_range(all, expert * rows, rows)};
      if (transposed) part.weights = {part.weights.data, all.type, outputs, inputs, 1, outputs};
      if (!bias.empty()) part.bias.assign(&bias[expert * outputs], &bias[expert * outputs] + outputs);
    }
    return parts;
  }

  const MatrixNaming& choose_naming(const std::string& prefix, const LayerShape& shape, Role role) const {
    const MatrixNaming* usual = nullptr;
    for (const MatrixNaming& naming : (shape.routes(role) ? names_.experts : names_.matrices)[role]) {
      if (role == Role::gate_up && !shape.gated && naming.parts.size() > 1) continue;
      const std::string name = prefix + fmt::format(fmt::runtime(naming.parts.front()), 0);
      if (store_.has(name) || store_.has(name + "_blocks")) return naming;
      usual = &naming;
    }
    return *usual;
  }

  // transformers would leave such a bias out, so the folder contradicts itself. Zeros change nothing.
  void refuse_undeclared_bias(const Part& part, Role role) const {
    if (kind_ != SourceKind::folder || config_.biased[role]) return;
    if (std::ranges::all_of(part.bias, [](float value) { return value == 0; })) return;
    const Architecture& architecture = *config_.architecture;
    const char* setting = architecture.bias_settings[role];
    store_.refuse(fmt::format("tensor {} has a bias, but {}", part.name,
                              architecture.reads(setting)
                                  ? fmt::format("{} is not true in config.json", setting)
                                  : fmt::format("a {} model has none there", architecture.name)));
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

  std::vector<Matrix> take_matrices(const std::string& prefix, const LayerShape& shape, Role role) {
    const MatrixNaming& naming = choose_naming(prefix, shape, role);
    const size_t experts = shape.matrices(role), count = naming.parts.size();
    const bool by_input = shape.routes(role) && config_.architecture->gpt_oss && kind_ == SourceKind::folder;
    const bool one_each = naming.parts.front().find("{}") != std::string_view::npos;
    const float frequency = static_cast<float>(shape.uses_per_token(role)) / static_cast<float>(experts);
    std::vector<SourceMatrix> matrices(experts, {{}, frequency});
    for (size_t i = 0; i < count; ++i) {
      const size_t outputs = count == 3 ? (i == 0 ? shape.queries : shape.keys) : shape.outputs(role) / count;
      for (size_t expert = 0; expert < experts;) {
        for (Part& part : take_parts(prefix + fmt::format(fmt::runtime(naming.parts[i]), expert),
                                     shape.routes(role) && !one_each ? experts : 0, outputs, shape.inputs(role),
                                     by_input || naming.layout == MatrixNaming::transposed)) {
          refuse_undeclared_bias(part, role);
          matrices[expert++].parts.push_back(std::move(part));
        }
      }
    }
    for (SourceMatrix& matrix : matrices) {
      if (count > 1) break;
      const Part& fused = matrix.parts.front();
      if (role == Role::qkv) {
        matrix.parts = split_qkv(fused, shape, naming.layout == MatrixNaming::by_kv_head ? config_.kv_heads : 1);
      } else if (role == Role::gate_up && config_.architecture->gpt_oss) {
        matrix.parts = {alternate(fused, 0), alternate(fused, 1)};
        if (kind_ == SourceKind::folder) continue;
        for (Part& part : matrix.parts) part = with_adjacent_rows(std::move(part));
      }
    }
    return {std::make_move_iterator(matrices.begin()), std::make_move_iterator(matrices.end())};
  }

  NeuronFfn take_neurons(const std::string& prefix, const LayerShape& shape) {
    const TensorStore::Shape& first = store_.shape_of(prefix + "fc1");
    const size_t rank = std::clamp<size_t>(first.empty() ? 0 : first.front(), 1, shape.neurons + shape.width);
    NeuronFfn ffn{.reduce = {take_parts(prefix + "fc1", 0, rank, shape.width, false)},
                  .expand = {take_parts(prefix + "fc2", 0, shape.neurons, rank, false)},
                  .trained = true};
    for (const char* name : {"ffn_gate", "ffn_up"}) {
      if (!shape.gated && name == std::string_view("ffn_gate")) continue;
      ffn.gate_up.parts.push_back(take_parts(prefix + name, 0, shape.neurons, shape.width, false).front());
    }
    const std::string down = prefix + "ffn_down_t";
    ffn.down = {store_.full_name(down), store_.take(down, {shape.neurons, shape.width})};
    if (store_.has(down + ".bias")) ffn.down.bias = store_.take_floats(down + ".bias", {shape.width});
    return ffn;
  }

  void take_router(const std::string& prefix, const LayerShape& shape, Layer& layer) {
    const std::string name = choose(prefix, names_.router);
    std::vector<float> weights;
    layer.router = store_.take_checked(name, {shape.experts, shape.width}, weights);  // a NaN would never be chosen
    if (config_.architecture->gpt_oss)
      layer.vectors[Vector::router_bias] = store_.take_floats(name + ".bias", {shape.experts});
    if (is_float(layer.router.type)) return;
    // Near ties deserve better than int8 inputs.
    layer.router.data = std::as_bytes(std::span(model_.own(std::move(weights)))).data();
    layer.router.type = WeightType::f32;
  }

  void take_vectors(const std::string& prefix, size_t index, PerVector<std::vector<float>>& vectors) {
    using enum Vector;
    const auto name_of = [&](Vector vector) { return choose(prefix, names_.vectors[vector]); };
    take_norm(name_of(attention_norm), config_.width, vectors[attention_norm], &vectors[attention_norm_bias]);
    if (config_.parallel_branches && !store_.has(name_of(ffn_norm))) {
      vectors[ffn_norm] = vectors[attention_norm];
      vectors[ffn_norm_bias] = vectors[attention_norm_bias];
    } else {
      take_norm(name_of(ffn_norm), config_.width, vectors[ffn_norm], &vectors[ffn_norm_bias]);
    }
    for (const Vector vector : {attention_out_norm, ffn_out_norm, query_norm, key_norm, sink_logits}) {
      if (const size_t size = config_.size(vector, index); size > 0) take_norm(name_of(vector), size, vectors[vector]);
    }
  }

  Layer take_layer(const std::string& prefix, size_t index) {
    const LayerShape& shape = config_.shapes[index];
    Layer layer;
    take_vectors(prefix, index, layer.vectors);
    if (shape.has_router) take_router(prefix, shape, layer);
    if (kind_ == SourceKind::powerinfer) layer.neurons = take_neurons(prefix, shape);
    for (const Role role : roles) {
      if (!layer.neurons || role < Role::gate_up) layer.matrices[role] = take_matrices(prefix, shape, role);
    }
    return layer;
  }

  TensorStore& store_;
  SourceKind kind_;
  const TensorNames& names_;
  std::string prefix_;
  Model& model_;
  ModelConfig& config_;
  std::set<std::string_view> chosen_;
};

}  // namespace

void take_weights(TensorStore& store, SourceKind kind, const std::string& prefix, Model& model) {
  Loader(store, kind, prefix, model).take_all();
  store.require_all_taken();
}

}  // namespace hotrow
