// The gradients that packing relies on, against finite differences of the forward pass.
#include <doctest/doctest.h>

#include <functional>
#include <numeric>

#include "cpu/machine/isa.h"
#include "runtime/base/json.h"
#include "runtime/loading/model_folder.h"
#include "runtime/model/documents.h"
#include "runtime/model/tensors.h"
#include "scheduler/observe/comparison.h"
#include "scheduler/packing/gradient/head_gradient.h"
#include "scheduler/packing/gradient/layer_gradient.h"
#include "tests/support/helpers.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

struct Differentiated {
  Differentiated(const TinyShape& shape, std::span<const std::string_view> texts,
                 const std::function<void(Model&)>& change)
      : model(open_exactly(folder.path(), shape, change)),
        device(team, model, Passages::max_tokens, Passages::max_tokens),
        text(texts, read_tokenizer(model), model.config) {}

  static Model open_exactly(const Path& path, const TinyShape& shape, const std::function<void(Model&)>& change) {
    write_tiny_model(path, shape);
    Model opened = open_model_folder(path);
    opened.exact = true;
    change(opened);
    return opened;
  }

  void start_from(const std::vector<float>& start, const std::vector<float>& direction, float distance) {
    for (size_t i = 0; i < start.size(); ++i) text.residuals()[i] = start[i] + distance * direction[i];
  }

  TemporaryFolder folder;
  cpu::Team team{cpu::choose_kernels("auto"), 2};
  Model model;
  cpu::Device device;
  Passages text;
};

AttentionSpec& attention_of(Model& model) { return std::get<AttentionSpec>(model.config.specs[0].mixer); }

std::vector<float> near_one(size_t size) {
  std::vector<float> values = random_floats(size, 9, 0.3F);
  for (float& value : values) value += 1;
  return values;
}

// Through the layers from `first` on.
void check_gradient(Differentiated& subject, size_t first) {
  const ModelConfig& config = subject.model.config;
  Passages& text = subject.text;
  const size_t size = text.residuals().size();
  const std::vector<float> start = random_floats(size, 1), at_output = random_floats(size, 2);
  const auto run_layers = [&](const std::vector<float>& direction, float distance, size_t end) {
    subject.start_from(start, direction, distance);
    for (size_t layer = first; layer < end; ++layer) text.run_layer(subject.device, layer);
  };
  std::vector<float> gradient = at_output;
  gradient.resize(text.state().size());
  for (size_t layer = config.layers; layer-- > first;) {
    run_layers(start, 0, layer);
    InputRecorder recorder(config.specs[layer]);
    LayerGradient pass(subject.device, layer, recorder);
    subject.device.set_observer(&pass);
    text.run_layer(subject.device, layer);
    subject.device.set_observer(nullptr);
    pass.take_back(
        {gradient.data(), config.residual_floats()}, [](const ProductSpec&, const OutputGradients&) {},
        text.shared_rows(gradient, layer, 0));
  }

  constexpr float step = 1e-3F;
  std::vector<float> slopes, expected;
  for (unsigned seed = 10; seed < 26; ++seed) {
    const std::vector<float> direction = random_floats(size, seed);
    const auto loss = [&](float distance) {
      run_layers(direction, distance, config.layers);
      return std::inner_product(at_output.begin(), at_output.end(), text.residuals().begin(), 0.0);
    };
    expected.push_back(static_cast<float>((loss(step) - loss(-step)) / (2 * step)));
    slopes.push_back(std::inner_product(direction.begin(), direction.end(), gradient.begin(), 0.F));
  }
  CHECK(relative_error(slopes, expected) < 0.002);
}

constexpr std::string_view words[] = {"eleven byte"};

void check_layer_gradient(const char* name, const TinyShape& shape, const std::function<void(Model&)>& change) {
  INFO(std::string(name));
  Differentiated subject(shape, words, change);
  check_gradient(subject, shape.layers - 1);
}

// Gives the model random layers, as `settings` describe them on top of its own config.json.
void replace_layers(Model& model, std::string_view settings) {
  Json config = Json::parse(model.documents.at("config.json"));
  config.update(Json::parse(settings));
  model.config = parse_config(config.dump(), "the test's config");
  unsigned seed = 100;
  const auto matrix = [&](std::array<size_t, 2> shape) {
    if (shape[0] == 0 || shape[1] == 0) return DenseMatrix();
    const auto& values =
        model.own(random_floats(shape[0] * shape[1], ++seed, 1 / std::sqrt(static_cast<float>(shape[1]))));
    return DenseMatrix{std::as_bytes(std::span(values)).data(), WeightType::f32, shape[0], shape[1]};
  };
  const TensorRegistry& registry = tensor_registry();
  for (const OuterTensor& tensor : registry.outer) model.*tensor.matrix = matrix(tensor.shape(model.config));
  model.final_norm = near_one(model.config.residual_floats());
  model.layers.clear();
  for (const LayerSpec& spec : model.config.specs) {
    Layer& layer = model.layers.emplace_back();
    for (const VectorTensor& tensor : registry.vectors) {
      layer.vectors[tensor.vector] = random_floats(tensor.size(spec), ++seed, 0.1F);
      for (float& value : layer.vectors[tensor.vector]) value += tensor.vector == Vector::decay_rate ? -0.5F : 0.6F;
    }
    for (const SideTensor& tensor : registry.side) tensor.in(layer) = matrix(tensor.shape(spec));
    if (spec.has_router()) layer.router = matrix({spec.router().experts, spec.width});
    for (const ProductSpec& product : spec.products) {
      std::vector<Matrix>& matrices = layer.matrices.emplace_back();
      while (matrices.size() < product.matrices) {
        matrices.emplace_back(SourceMatrix{{{.weights = matrix({product.outputs, product.inputs})}}});
      }
    }
  }
}

constexpr std::string_view with_streams =
    R"({"model_type": "qwen4_exp_text", "layer_types": ["indexed_attention"], "hc_count": 3, "hc_lowrank": 11,
        "indexer_n_heads": 2, "indexer_head_dim": 64, "indexer_budget": 256, "indexer_compress_ratio": 4,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 9})";

TEST_CASE("a gradient goes back through streams, Gemma 4, Mamba-2, short convolutions and latent attention") {
  constexpr std::string_view cases[] = {
      with_streams,
      R"({"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 4,
          "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
          "global_head_dim": 24, "attention_k_eq_v": true, "hidden_size_per_layer_input": 9,
          "vocab_size_per_layer_input": 301})",
      R"({"model_type": "gemma4_text", "global_head_dim": 24, "hidden_size_per_layer_input": 0,
          "enable_moe_block": true, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 20})",
      R"({"model_type": "nemotron_h", "hybrid_override_pattern": "M-", "mamba_num_heads": 6, "mamba_head_dim": 50,
          "n_groups": 2, "ssm_state_size": 7, "time_step_limit": [0.2, 2.5]})",
      R"({"model_type": "nemotron_h", "hybrid_override_pattern": "E", "moe_latent_size": 27,
          "moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 30})",
      R"({"model_type": "lfm2", "layer_types": ["conv"], "conv_bias": true})",
      R"({"model_type": "deepseek_v3", "q_lora_rank": 19, "kv_lora_rank": 21, "qk_nope_head_dim": 7,
          "qk_rope_head_dim": 6, "v_head_dim": 11})",
      R"({"model_type": "deepseek_v3", "q_lora_rank": null, "kv_lora_rank": 21, "qk_nope_head_dim": 7,
          "qk_rope_head_dim": 6, "v_head_dim": 11, "rope_interleave": false})"};
  for (const std::string_view settings : cases) {
    INFO(std::string(settings));
    Differentiated subject({.layers = 1}, words, [&](Model& model) { replace_layers(model, settings); });
    check_gradient(subject, 0);
  }
}

TEST_CASE("a gradient goes back through every kind of layer") {
  const TinyShape shape{.layers = 1, .biases = true};
  check_layer_gradient("llama", shape, [](Model&) {});
  check_layer_gradient("experts", {.layers = 1, .experts = 4, .experts_used = 2},
                       [](Model& model) { model.config.residual_scale = 0.7F; });
  for (const bool renormalizes : {true, false}) {
    check_layer_gradient(
        "a shared expert, a sigmoid router and partial RoPE", {.experts = 6, .experts_used = 3, .shared_experts = 2},
        [&](Model& model) { model.config.specs[1].ffns.front().router.value().renormalizes = renormalizes; });
  }
  check_layer_gradient("a gate on the shared expert", {.experts = 6, .experts_used = 3, .shared_experts = 2},
                       [&](Model& model) {
                         model.config.specs[1].ffns.back().has_output_gate = true;
                         model.layers[1].vectors[Vector::shared_gate] = random_floats(shape.width, 3, 0.2F);
                       });
  check_layer_gradient("attention temperature, and no RoPE", shape, [](Model& model) {
    attention_of(model).temperature = {.beta = 0.5F, .period = 3};
    attention_of(model).rope_pairs = 0;
  });
  check_layer_gradient("parallel branches, with LayerNorm", shape, [&](Model& model) {
    model.config.specs[0].parallel_branches = true;
    model.config.specs[0].complete();
    for (const Vector bias : {Vector::attention_norm_bias, Vector::ffn_norm_bias})
      model.layers[0].vectors[bias] = near_one(shape.width);
  });
  for (const bool sigmoid_gate : {false, true}) {
    CAPTURE(sigmoid_gate);
    check_layer_gradient("Gated DeltaNet", {.layers = 1, .delta_heads = 3}, [&](Model& model) {
      model.config.norm_epsilon = 1e-3F;  // differences are too coarse for a head whose output is nearly zero
      std::get<DeltaNetSpec>(model.config.specs[0].mixer).sigmoid_gate = sigmoid_gate;
    });
  }
  check_layer_gradient("gated attention", {.layers = 2, .delta_heads = 3}, [](Model&) {});
  check_layer_gradient("norms after", shape, [](Model& model) { model.config.norms_after = true; });
  check_layer_gradient("norms on the branches, the queries and the keys", shape, [&](Model& model) {
    attention_of(model).qk_norm = QkNorm::each_head;
    for (const Vector norm : {Vector::attention_out_norm, Vector::ffn_out_norm})
      model.layers[0].vectors[norm] = near_one(shape.width);
    for (const Vector norm : {Vector::query_norm, Vector::key_norm})
      model.layers[0].vectors[norm] = near_one(shape.head_size);
  });
  check_layer_gradient("a window, ALiBi, null logits and adjacent RoPE", shape, [&](Model& model) {
    attention_of(model).window = 4;
    model.config.alibi_slopes = model.layers[0].vectors[Vector::null_logits] = near_one(shape.heads);
    model.config.rope_adjacent = true;
  });
}

TEST_CASE("the head's gradient predicts the KL of a small error") {
  const std::string long_text(Passages::max_tokens, 'a');
  const std::vector<std::string_view> texts(8, long_text);
  const std::function<void(Model&)> changes[] = {[](Model&) {}, [](Model& model) { model.config.logit_cap = 3; },
                                                 [](Model& model) { replace_layers(model, with_streams); }};
  for (const auto& change : changes) {
    Differentiated subject({.layers = 1}, texts, [&](Model& model) {
      change(model);
      model.config.logit_scale = 0.8F;
    });
    const size_t size = subject.text.residuals().size(), width = subject.model.config.residual_floats(),
                 vocabulary = subject.model.config.vocabulary;
    const std::vector<float> start = random_floats(size, 1), error = random_floats(size, 2, 0.05F);
    subject.start_from(start, error, 0);
    const std::vector<float> gradient = head_gradient(subject.device, subject.text).at_input;
    double predicted = 0;
    for (size_t first = 0; first < size; first += width) {
      predicted += std::pow(std::inner_product(&gradient[first], &gradient[first] + width, &error[first], 0.0), 2) / 2;
    }
    Comparison measured;
    std::vector<float> before(scored_tokens(Passages::max_tokens) * vocabulary), after(before.size());
    Passages moved = subject.text;
    std::transform(start.begin(), start.end(), error.begin(), moved.residuals().begin(), std::plus<>());
    for (size_t passage = 0; passage < texts.size(); ++passage) {
      subject.text.predict(subject.device, passage, before);
      moved.predict(subject.device, passage, after);
      measured += compare_logits(subject.team, before, after, vocabulary);
    }
    CHECK(std::fabs(predicted / static_cast<double>(measured.tokens) / measured.mean_kl() - 1) < 0.12);
  }
}

}  // namespace
}  // namespace hotrow::test
