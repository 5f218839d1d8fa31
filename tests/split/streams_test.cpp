// Qwen3.8-Flash-Next: residual streams, indexed attention and n-grams. All but the last case run on a real driver too.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include "runtime/base/json.h"
#include "runtime/model/tensors.h"
#include "scheduler/check/random_model.h"
#include "scheduler/split/guarded_backend.h"
#include "tests/split/conversations.h"
#include "tests/standin/fixture.h"
#include "tests/support/allocations.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

constexpr auto flash_next_settings = R"({"model_type": "qwen4_exp_text", "hidden_size": 64, "vocab_size": 128,
  "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
  "max_position_embeddings": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
  "partial_rotary_factor": 0.5, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
  "linear_value_head_dim": 16, "output_gate_type": "sigmoid", "num_experts": 4, "num_experts_per_tok": 2,
  "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64, "hc_lowrank": 32, "indexer_n_heads": 4,
  "indexer_head_dim": 32, "indexer_compress_ratio": 4, "indexer_budget": 12, "ple_layer_ids": [1, 3],
  "heads_per_ngram": 2, "ple_embed_dim": 64, "ngram_vocab_size_base": 50, "eos_token_id": 5})";

const RandomWeights float_weights{.branch_rms = 0.3F, .stored_types = {WeightType::f32}};
const RandomWeights quantized_weights{.branch_rms = 0.3F, .stored_types = {WeightType::q8_0, WeightType::q4_0}};
const RandomWeights packed_weights{.lambda = 0, .branch_rms = 0.3F};

// Its norms differ from element to element. With float_weights it has no quantised matrix at all.
class FlashNext {
 public:
  explicit FlashNext(const RandomWeights& weights, const Json& changes = Json::object())
      : random_(settings_with(changes), weights), model(random_.model()) {
    vary(model.final_norm);
    for (Layer& layer : model.layers) {
      for (const VectorTensor& tensor : tensor_registry().vectors) {
        if (tensor.is_norm) vary(layer.vectors[tensor.vector]);
      }
    }
  }

 private:
  static std::string settings_with(const Json& changes) {
    Json settings = Json::parse(flash_next_settings);
    settings.update(changes);
    return settings.dump();
  }
  void vary(std::vector<float>& weights) {
    const std::vector<float> noise = random_floats(weights.size(), ++seed_, 0.3F);
    for (size_t i = 0; i < weights.size(); ++i) weights[i] *= 1 + noise[i];
  }

  RandomModel random_;
  unsigned seed_ = 0;

 public:
  Model model;
};

// The devices round a pack's coefficients to int8 in different groups.
double rounding_kl(const Model& model) { return model.packing ? 1e-3 : 2e-4; }

// A few may be: rounding can tip a block out of a token's selection.
size_t tokens_further_than(double bound, const Model& model, std::span<const float> actual,
                           std::span<const float> expected) {
  const size_t size = model.config.vocabulary;
  size_t count = 0;
  for (size_t at = 0; at < expected.size(); at += size)
    count += relative_error(actual.subspan(at, size), expected.subspan(at, size)) < bound ? 0 : 1;
  return count;
}

}  // namespace

TEST_CASE("streams and n-grams match the CPU to float rounding, wherever the mixers and the head are") {
  const Json recurrent = {{"layer_types", {"linear_attention", "linear_attention", "linear_attention"}}};
  Json uneven = {{"hidden_size", 75},    {"hc_count", 3},       {"hc_lowrank", 13},          {"ngram_size", 4},
                 {"heads_per_ngram", 1}, {"ple_embed_dim", 21}, {"ple_conv_kernel_size", 3}, {"ple_layer_ids", {2, 3}}};
  uneven.update(recurrent);
  for (const Json& changes : {recurrent, uneven}) {
    const FlashNext flash(float_weights, changes);
    const std::vector<float> expected = conversations_on_cpu(flash.model);
    for (unsigned seed = 0; seed <= 5; ++seed) {
      INFO(changes.dump(), ", placement ", seed);
      const auto gpu = open_gpu(small_card);
      const Placement placement = seed == 0 ? place_share(flash.model, 64, 1) : random_placement(flash.model, 64, seed);
      SplitBackend split(*gpu, test_team(), flash.model, with_three_sequences(placement));
      if (seed == 0) CHECK(split.replays_graph());
      CHECK(relative_error(logits_of_conversations(flash.model, split), expected) < 1e-5);
    }
  }
}

TEST_CASE("indexed attention matches the CPU past its budget, for each size of block and type of cache") {
  using enum CacheType;
  const auto indexer = [](size_t heads, size_t size, size_t block, size_t budget, Json more = Json::object()) {
    more.update({{"num_hidden_layers", 1},
                 {"layer_types", {"full_attention"}},
                 {"ple_layer_ids", Json::array()},
                 {"indexer_n_heads", heads},
                 {"indexer_head_dim", size},
                 {"indexer_compress_ratio", block},
                 {"indexer_budget", budget}});
    return more;
  };
  const struct {
    Json settings;
    CacheTypes types;
    int sm = 89;
  } cases[] = {{indexer(4, 128, 4, 132, {{"num_attention_heads", 12}, {"num_key_value_heads", 1}, {"head_dim", 256}})},
               {indexer(9, 11, 8, 24, {{"num_attention_heads", 19}, {"num_key_value_heads", 1}}), {q8_0, q8_0}},
               {indexer(1, 16, 1, 200), {q4_0, q4_0}},  // with one head, half of the scores tie at zero
               {indexer(2, 40, 2, 70, {{"head_dim", 80}}), {}, 61},
               {indexer(3, 16, 64, 64), {q4_0, f16}}};
  constexpr size_t prompt = 270, context = 320;
  for (const auto& [settings, types, sm] : cases) {
    const std::string described = settings.dump();
    INFO(described);
    const FlashNext flash(float_weights, settings);
    const Model& model = flash.model;
    const size_t size = model.config.vocabulary;
    // The fork is in the middle of a block, and the batches mix sequences that select with one that does not.
    const auto run = [&](Backend& backend) {
      std::vector<float> logits = logits_of(
          model, backend, random_tokens(prompt, size, 1),
          {{Reading::every_row, 9}, {Reading::selected, 2, 1}, {Reading::every_row, 200}, {Reading::every_row}});
      Decoder(model.config, backend, 1).prefill(random_tokens(10, size, 2));
      REQUIRE(backend.cache().sequence(2).fork(backend.cache().sequence(0), 254) == 254);
      for (const Reading reading : {Reading::selected, Reading::every_row}) {
        for (const std::vector<uint32_t>& sequences : {std::vector<uint32_t>{2}, {0, 0, 1, 2, 0}, {0}, {2, 1}, {1, 1}})
          append_logits(backend, size, sequences, reading, logits);
      }
      return logits;
    };
    Placement placement = place_share(model, context, 1);
    placement.capacity = {.context = context, .sequences = 3, .types = types};
    cpu::Device cpu(test_team(), model, placement.capacity, context);
    const auto gpu = open_gpu({.sm = sm, .sm_count = 4});
    SplitBackend split(*gpu, test_team(), model, placement);
    const std::vector<float> expected = run(cpu), actual = run(split);
    const double bound = types.keys ? 1e-3 : 3e-4;
    CHECK(tokens_further_than(bound, model, actual, expected) <= 2);
    CHECK(tokens_further_than(bound, model, std::span(actual).subspan(prompt * size),
                              std::span(expected).subspan(prompt * size)) <= 1);
  }
}

TEST_CASE("Flash-Next gives the CPU's logits through snapshots and mixed batches, however it is split") {
  for (const RandomWeights& weights : {quantized_weights, packed_weights}) {
    const FlashNext flash(weights);
    const Model& model = flash.model;
    const std::vector<float> expected = conversations_on_cpu(model);
    for (unsigned seed = 0; seed <= 6; ++seed) {
      INFO("packed ", model.packing.has_value(), ", placement ", seed);
      const auto gpu = open_gpu(small_card);
      const Placement placement = seed == 0 ? place_share(model, 64, 1) : random_placement(model, 64, seed);
      SplitBackend split(*gpu, test_team(), model, with_three_sequences(placement));
      const std::vector<float> actual = logits_of_conversations(model, split);
      for (const size_t floats : {actual.size(), 15 * model.config.vocabulary})
        CHECK(median_divergence(model, std::span(expected).last(floats), std::span(actual).last(floats)) <
              rounding_kl(model));
    }
  }
}

TEST_CASE("Flash-Next's prompts go through tiles, streamed or not") {
  const TemporaryFolder folder;
  Reporter silent;
  unsigned seed = 0;
  for (const RandomWeights& weights : {quantized_weights, packed_weights}) {
    const FlashNext flash(weights);
    const Model& model = flash.model;
    const std::vector<float> expected = conversations_on_cpu(model);
    for (const auto& [kernel, streams] :
         {std::pair(gpu::tile_kernels[0], true), {gpu::tile_kernels[3], false}, {gpu::tile_kernels[3], true}}) {
      const auto context = open_gpu(small_card);
      if (context->facts().sm < kernel.least_sm) continue;
      const std::string described =
          fmt::format("packed {}, library {}, streams {}", model.packing.has_value(), kernel.library, streams);
      INFO(described);
      gpu::PrefillPath path = path_through(*context, model, kernel, folder.path() / "cache", silent);
      if (streams) path.streams_from = 10;
      const Placement placement = streams ? random_placement(model, 64, ++seed) : place_share(model, 64, 1);
      SplitBackend split(*context, test_team(), model, with_three_sequences(placement), std::move(path));
      CHECK(median_divergence(model, expected, logits_of_conversations(model, split)) <
            rounding_kl(model) + kernel.added_error);
      CHECK((split.gpu().bytes_streamed() > 0) == streams);
    }
  }
}

TEST_CASE("a prompt of Flash-Next gives the same logits wherever it is cut into batches") {
  const FlashNext flash(float_weights);
  const Model& model = flash.model;
  const std::vector<Token> tokens = random_tokens(50, model.config.vocabulary, 1);
  const auto gpu = open_gpu(small_card);
  SplitBackend split(*gpu, test_team(), model, place_share(model, 64, 1));
  const std::vector<float> whole = logits_of(model, split, tokens, {{Reading::every_row}});
  CHECK(logits_of(model, split, tokens, {{Reading::every_row, 10}, {Reading::every_row, 19}, {Reading::every_row}}) ==
        whole);
}

TEST_CASE("a plan holds Flash-Next within its bytes, and a token past the indexer's budget reads what it predicts") {
  const FlashNext flash(quantized_weights);
  const Model& model = flash.model;
  const Plan plan = plan_split(model, {three_sequences, GiB}).value();
  const auto gpu = open_gpu(small_card);
  const size_t before = gpu->allocated_bytes();
  SplitBackend split(*gpu, test_team(), model, plan.placement);
  CHECK(gpu->allocated_bytes() - before <= plan.gpu_bytes);
  Decoder decoder(model.config, split);
  decoder.prefill(random_tokens(40, model.config.vocabulary, 1));
  const Traffic earlier = split.traffic();
  const size_t allocations = allocation_count();
  decoder.decode(1);
  if (standin::find_control() == nullptr) CHECK(allocation_count() == allocations);  // the stand-in's queues allocate
  const Forecast token = forecast(model, plan.placement, {.position = 40}, {});
  CHECK((split.traffic() - earlier).gpu_bytes == doctest::Approx(token.gpu_bytes_per_token).epsilon(0.001));
}

TEST_CASE("after a fault the CPU rebuilds the indexer's keys and the n-grams' state" * doctest::test_suite("standin")) {
  const FlashNext flash(float_weights);
  const Model& model = flash.model;
  const std::vector<Token> tokens = random_tokens(36, model.config.vocabulary, 1);
  const std::vector<Feed> feeds = {{Reading::every_row, 26}, {Reading::selected, SIZE_MAX, 1}};
  cpu::Device cpu(test_team(), model, 64, 64);
  Notes notes;
  GuardedBackend guarded(open_gpu(small_card), test_team(), model, place_share(model, 64, 1), {}, {}, notes);
  standin::control().inject("cuGraphLaunch", gpu::code::illegal_address, 4);
  CHECK(relative_error(logits_of(model, guarded, tokens, feeds), logits_of(model, cpu, tokens, feeds)) < 3e-4);
  CHECK(contains(notes.text, "the GPU failed at token 29"));
}

}  // namespace hotrow::test
