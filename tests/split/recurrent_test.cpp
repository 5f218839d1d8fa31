// Gated DeltaNet, gated attention and gated shared experts. All but the last case run on a real driver too.
#include <doctest/doctest.h>

#include <cmath>

#include "gpu/model/state_runs.h"
#include "runtime/base/json.h"
#include "runtime/loading/model_folder.h"
#include "runtime/model/tensors.h"
#include "scheduler/split/guarded_backend.h"
#include "tests/split/conversations.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/allocations.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

// A Qwen3.5 in memory, as a GGUF file would give it: with a mixer's input in many slices, of up to four types.
class RandomHybrid {
 public:
  RandomHybrid(const TinyShape& shape, const Json& settings, std::vector<WeightType> types) : types_(std::move(types)) {
    Json json = Json::parse(tiny_config(shape));
    json.update(settings);
    const ModelConfig& config = model.config = parse_config(json.dump(), "a random hybrid", KeyScope::all);
    model.embedding = model.head = matrix(WeightType::f32, config.vocabulary, config.width, 2);
    model.final_norm.assign(config.width, 1);
    for (const LayerSpec& spec : config.specs) model.layers.push_back(layer(spec));
  }

  Model model;

 private:
  DenseMatrix matrix(WeightType type, size_t outputs, size_t inputs, float gain) {
    const float deviation = gain / std::sqrt(static_cast<float>(inputs));
    return {model.own(random_rows(type, outputs, inputs, deviation, ++seed_)).data(), type, outputs, inputs};
  }

  SourceMatrix source(const ProductSpec& product) {
    constexpr size_t slices = 2;
    SourceMatrix result{.use_frequency =
                            static_cast<float>(product.uses_per_token) / static_cast<float>(product.matrices)};
    for (size_t index = 0; index < product.parts.size(); ++index) {
      const WeightType type = types_[index * types_.size() / product.parts.size()];
      const size_t count = product.to == Port::mixer ? slices : 1, outputs = product.parts[index] / count;
      for (size_t slice = 0; slice < count; ++slice) {
        result.parts.push_back(
            {.weights = matrix(type, outputs, product.inputs, product.to == Port::residual ? 0.3F : 1)});
        if (product.to == Port::mixer) result.parts.back().bias = random_floats(outputs, ++seed_, 0.2F);
      }
    }
    return result;
  }

  Layer layer(const LayerSpec& spec) {
    Layer result;
    for (const VectorTensor& tensor : tensor_registry().vectors) {
      std::vector<float>& values = result.vectors[tensor.vector] = random_floats(tensor.size(spec), ++seed_, 0.3F);
      for (float& value : values) {
        if (tensor.is_norm || tensor.vector == Vector::state_norm) value += 1;
        if (tensor.vector == Vector::decay_rate) value = -value * value;  // so that a state remembers many tokens
      }
    }
    if (spec.has_router()) result.router = matrix(WeightType::f32, spec.router().experts, spec.width, 2);
    for (const ProductSpec& product : spec.products) {
      std::vector<Matrix>& matrices = result.matrices.emplace_back();
      for (size_t expert = 0; expert < product.matrices; ++expert) matrices.emplace_back(source(product));
    }
    return result;
  }

  std::vector<WeightType> types_;
  unsigned seed_ = 0;
};

Json delta_settings(size_t key_heads, size_t value_heads, size_t key_size, size_t value_size, size_t taps) {
  return {{"linear_num_key_heads", key_heads},
          {"linear_num_value_heads", value_heads},
          {"linear_key_head_dim", key_size},
          {"linear_value_head_dim", value_size},
          {"linear_conv_kernel_dim", taps}};
}

const Model& stored_hybrid() {
  using enum WeightType;
  Json settings = delta_settings(2, 4, 16, 16, 4);
  settings.update({{"model_type", "qwen3_5_moe_text"},
                   {"num_experts", 4},
                   {"num_experts_per_tok", 2},
                   {"moe_intermediate_size", 32},
                   {"shared_expert_intermediate_size", 64}});
  static const RandomHybrid hybrid({.layers = 3, .width = 64, .heads = 4, .head_size = 16, .delta_heads = 2}, settings,
                                   {q8_0, f16, q4_0, f32});
  return hybrid.model;
}

// It skips no rows, so that the devices differ only by their rounding.
Model packed_hybrid() {
  static const PackedTinyModel packed({.layers = 3, .delta_heads = 2});
  Model model = packed.model;
  model.packing->lambda = 0;
  return model;
}

// The devices round a pack's coefficients differently, so each is judged by how far that takes it from the source.
class ConversationCheck {
 public:
  explicit ConversationCheck(const Model& model) : model_(model), on_cpu_(conversations_on_cpu(model)) {
    reference_ = model.packing ? conversations_on_cpu(open_model_folder(model.path.parent_path() / "source")) : on_cpu_;
  }

  void operator()(Backend& backend, double margin) const {
    const std::vector<float> actual = logits_of_conversations(model_, backend);
    // The prompts are most of the tokens, so the last few are also judged by themselves.
    for (const size_t floats : {actual.size(), 15 * model_.config.vocabulary}) {
      const auto divergence = [&](std::span<const float> logits) {
        return median_divergence(model_, std::span(reference_).last(floats), logits.last(floats));
      };
      CHECK(divergence(actual) < 2 * divergence(on_cpu_) + margin);
    }
  }

 private:
  const Model& model_;
  std::vector<float> on_cpu_;
  std::vector<float> reference_;
};

}  // namespace

TEST_CASE("runs of tokens go in parallel only if none touches a state that another writes") {
  std::array<gpu::StateRun, 5> runs{};
  const auto schedule = [&](const std::vector<StateUpdate>& updates) {
    return gpu::schedule_states(updates, runs.data());
  };
  const gpu::StateSchedule apart = schedule({{no_page, 0}, {3, 1}, {1, 1}, {1, 1}, {3, 2}});
  CHECK(apart.runs == 3);
  CHECK(apart.runs_at_once == 3);
  CHECK(apart.longest_run == 3);
  CHECK(runs[1].from == 3);
  CHECK(runs[1].end_token == 4);
  CHECK(schedule({{0, 1}, {0, 0}}).runs_at_once == 1);
  CHECK(schedule({{0, 0}, {0, 1}}).runs_at_once == 1);
  CHECK(schedule({{0, 0}, {1, 1}, {0, 0}}).runs_at_once == 1);
  CHECK(schedule({{0, 0}, {no_page, 0}}).runs == 2);
}

TEST_CASE("Gated DeltaNet matches the CPU to float rounding, with real heads and ragged ones") {
  Json tiled = delta_settings(2, 6, 13, 70, 3);
  tiled["gguf_tiled_heads"] = true;
  // All of a real model's heads would take the stand-in too long.
  const size_t real_heads = standin::find_control() != nullptr ? 1 : 16;
  for (const Json& settings : {delta_settings(real_heads, 2 * real_heads, 128, 128, 4), tiled,
                               delta_settings(2, 2, 40, 135, 1), delta_settings(2, 4, 8, 5, 2)}) {
    INFO(settings.dump());
    // Attention would round to halves, so only the first layer is kept.
    Model model = RandomHybrid({.width = 40, .neurons = 32, .delta_heads = 1}, settings, {WeightType::f32}).model;
    model.config.layers = 1;
    model.config.specs.resize(1);
    model.layers.resize(1);
    const auto gpu = open_gpu(small_card);
    SplitBackend split(*gpu, test_team(), model, with_three_sequences(place_share(model, 64, 1)));
    CHECK(split.replays_graph());
    CHECK(relative_error(logits_of_conversations(model, split), conversations_on_cpu(model)) < 1e-5);
  }
}

TEST_CASE("a hybrid model gives the CPU's logits through snapshots and mixed batches, however it is split") {
  for (const Model& model : {stored_hybrid(), packed_hybrid()}) {
    const ConversationCheck check(model);
    for (unsigned seed = 0; seed <= 4; ++seed) {
      INFO("packed ", model.packing.has_value(), ", placement ", seed);
      const auto gpu = open_gpu(small_card);
      const Placement placement = seed == 0 ? place_share(model, 64, 1) : random_placement(model, 64, seed);
      SplitBackend split(*gpu, test_team(), model, with_three_sequences(placement));
      check(split, 1e-3);
    }
  }
}

TEST_CASE("a hybrid model's prompts go through tiles, streamed or not") {
  const TemporaryFolder folder;
  Reporter silent;
  unsigned seed = 0;
  for (const Model& model : {stored_hybrid(), packed_hybrid()}) {
    const ConversationCheck check(model);
    for (const gpu::TileKernel& kernel : {gpu::tile_kernels[0], gpu::tile_kernels[3]}) {
      for (const bool streams : {false, true}) {
        const auto context = open_gpu(small_card);
        if (context->facts().sm < kernel.least_sm || !(streams || kernel.library)) continue;
        INFO("packed ", model.packing.has_value(), ", library ", kernel.library, ", streams ", streams);
        gpu::PrefillPath path = path_through(*context, model, kernel, folder.path() / "cache", silent);
        if (streams) path.streams_from = 10;
        if (!kernel.library && !model.packing) path.kernel.reset();
        SplitBackend split(*context, test_team(), model, with_three_sequences(random_placement(model, 64, ++seed)),
                           std::move(path));
        check(split, 1e-3 + 15 * kernel.added_error);
        CHECK((split.gpu().bytes_streamed() > 0) == streams);
      }
    }
  }
}

TEST_CASE("a recurrent prompt gives the same logits wherever it is cut into batches") {
  const Model model =
      RandomHybrid({.width = 40, .neurons = 32, .delta_heads = 1}, delta_settings(2, 4, 24, 40, 4), {WeightType::f32})
          .model;
  const std::vector<Token> tokens = random_tokens(30, model.config.vocabulary, 1);
  const auto gpu = open_gpu(small_card);
  SplitBackend split(*gpu, test_team(), model, with_three_sequences(place_share(model, 64, 1)));
  const std::vector<float> whole = logits_of(model, split, tokens, {{Reading::every_row}});
  CHECK(logits_of(model, split, tokens, {{Reading::every_row, 11}, {Reading::every_row}}) == whole);
}

TEST_CASE("a plan holds a hybrid model's states within its bytes, and a token reads what it predicts") {
  const Model& model = stored_hybrid();
  const Plan plan = plan_split(model, {three_sequences, GiB}).value();
  const auto gpu = open_gpu(small_card);
  const size_t before = gpu->allocated_bytes();
  SplitBackend split(*gpu, test_team(), model, plan.placement);
  CHECK(gpu->allocated_bytes() - before <= plan.gpu_bytes);
  Decoder decoder(model.config, split);
  decoder.decode(1);
  const Forecast first_token = forecast(model, plan.placement, {}, {});
  CHECK(split.traffic().gpu_bytes == doctest::Approx(first_token.gpu_bytes_per_token).epsilon(0.001));
  const size_t allocations = allocation_count();
  decoder.decode(2);
  if (standin::find_control() == nullptr) CHECK(allocation_count() == allocations);  // the stand-in's queues allocate
}

TEST_CASE("after a fault the CPU rebuilds recurrent states and their snapshots" * doctest::test_suite("standin")) {
  const Model& model = stored_hybrid();
  const std::vector<Token> tokens = random_tokens(14, model.config.vocabulary, 1);
  const auto two_turns = [&](Backend& backend) {
    Decoder decoder(model.config, backend);
    decoder.state().checkpoint(6);
    decoder.prefill(std::span(tokens).first(10));
    std::vector<float> logits(8 * model.config.vocabulary);
    decoder.feed(std::span(tokens).last(4), Reading::selected, std::span(logits).first(logits.size() / 2), 1);
    REQUIRE(decoder.state().truncate(8) == 6);
    decoder.feed(std::span(tokens).last(4), Reading::selected, std::span(logits).last(logits.size() / 2), 1);
    return logits;
  };
  cpu::Device cpu(test_team(), model, 64, 64);
  Notes notes;
  GuardedBackend guarded(open_gpu(small_card), test_team(), model, place_share(model, 64, 1), {}, {}, notes);
  standin::control().inject("cuGraphLaunch", gpu::code::illegal_address, 2);
  CHECK(median_divergence(model, two_turns(cpu), two_turns(guarded), 1e-3) < 1e-4);
  CHECK(contains(notes.text, "the GPU failed at token 11"));
}

}  // namespace hotrow::test
