#include <doctest/doctest.h>

#include "cpu/device.h"
#include "scheduler/check/random_model.h"
#include "scheduler/split/split_backend.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"
#include "tests/support/simulated_cards.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

// With float weights, so that attention is the only thing that the devices round differently.
struct FloatModel {
  explicit FloatModel(const TinyShape& shape) {
    write_stored_model(folder.path() / "model.gguf", shape, {{WeightType::f32}});
    model = open_gguf_model(folder.path() / "model.gguf");
  }
  TemporaryFolder folder;
  Model model;
};

// Prefills two sequences, forks a third in mid-page, and decodes them in several mixes. Returns the decoded logits.
std::vector<float> logits_of_a_busy_cache(const Model& model, Backend& backend) {
  const size_t size = model.config.vocabulary;
  Decoder(model.config, backend, 1).prefill(random_tokens(30, size, 1));
  Decoder(model.config, backend, 0).prefill(random_tokens(190, size, 2));
  backend.cache().sequence(2).fork(backend.cache().sequence(0), 170);
  std::vector<float> logits;
  for (const std::vector<uint32_t>& sequences : {std::vector<uint32_t>{2}, {0}, {0, 0, 0, 1, 2}, {0}, {1}, {2, 1}}) {
    append_logits(backend, size, sequences, Reading::selected, logits);
  }
  // The server puts the last token of each prompt at the batch's end.
  for (const Reading reading : {Reading::selected, Reading::every_row})
    append_logits(backend, size, {1, 1, 0, 0, 2, 1, 0}, reading, logits);
  return logits;
}

// Long batches of several sequences after a fork in mid-page, with decoded tokens between them.
std::vector<float> logits_of_long_batches(const Model& model, Backend& backend) {
  std::vector<float> logits;
  const auto run = [&](std::initializer_list<std::pair<uint32_t, size_t>> runs) {
    std::vector<uint32_t> sequences;
    for (const auto& [sequence, count] : runs) sequences.insert(sequences.end(), count, sequence);
    append_logits(backend, model.config.vocabulary, sequences, Reading::every_row, logits);
  };
  run({{0, 64}});
  run({{1, 5}, {0, 50}, {1, 9}});
  run({{0, 1}});
  backend.cache().sequence(2).fork(backend.cache().sequence(0), 100);
  run({{2, 40}, {0, 20}});
  for (const uint32_t sequence : {0, 1, 2}) run({{sequence, 1}});
  return logits;
}

}  // namespace

TEST_CASE("in a streamed batch, a layer whose cache is on the host attends on the card, and its new pages come back") {
  constexpr auto sizes = R"("hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "num_attention_heads": 2,
                            "max_position_embeddings": 256})";
  const std::pair<std::string, CacheTypes> cases[] = {
      {R"({"model_type": "qwen3", "num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 20,)", {}},
      {R"({"model_type": "mistral", "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32, "sliding_window": 30,)",
       {CacheType::q8_0, CacheType::q8_0}},
      {R"({"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2, "num_key_value_heads": 1,
           "head_dim": 16, "global_head_dim": 32, "sliding_window": 30, "hidden_size_per_layer_input": 0,
           "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],)",
       {}},
      {R"({"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 2, "num_key_value_heads": 2,
           "q_lora_rank": 16, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16,)",
       {}}};
  for (const auto& [settings, types] : cases) {
    const std::string config = settings + sizes;
    INFO(config);
    const RandomModel random(config, {.branch_rms = 0.5F, .stored_types = {WeightType::f32}});
    const Model& model = random.model();
    Placement placement = place_share(model, 256, 1);
    placement.capacity = {.context = 256, .sequences = 3, .types = types};
    placement.max_batch = 8;
    placement.streamed_batch = 64;
    for (LayerPlacement& layer : placement.layers) layer.attention_on_gpu = false;
    const auto gpu = open_gpu({.sm_count = 2});
    SplitBackend split(*gpu, test_team(), model, placement, {.tile_weights = 64 * KiB, .streams_from = 32});
    cpu::Device cpu(test_team(), model, placement.capacity, 64);
    CHECK(relative_error(logits_of_long_batches(model, split), logits_of_long_batches(model, cpu)) <
          (types.keys ? 5e-3 : 1e-3));
    CHECK(split.traffic().gpu_bytes > 0.97 * static_cast<double>(split.traffic().bytes()));
  }
}

TEST_CASE("at 8B shape, a prompt's attention loads under 1 KiB for each query and key" *
          doctest::test_suite("standin")) {
  constexpr size_t count = 1024;
  const GeneratedModel generated({1, 256, 256, shape_8b.heads, shape_8b.kv_heads, shape_8b.head_size, 256, count},
                                 {.stored_types = {WeightType::q8_0}});
  standin::Settings card = rtx_3060;
  card.sampling = 1000;
  const auto gpu = open_gpu(card);
  standin::control().set_launch_hook([](std::string_view kernel, const void*) { return kernel == "load_batch"; });
  SplitBackend split(*gpu, test_team(), generated.model(), place_share(generated.model(), count, 1));
  Decoder(generated.model().config, split).feed(std::vector<Token>(count), Reading::every_row, {});
  const size_t bytes = standin::control().take_kernel_costs().at("attend_prompt").l2_bytes / (count * count / 2);
  MESSAGE("simulated: ", bytes, " bytes through L2 for each query and key");
  // A block for each head of each query would load 16 KiB.
  CHECK(bytes > 0);
  CHECK(bytes <= KiB);
}

TEST_CASE("tiled attention matches the CPU for each cache type, with and without tensor cores") {
  using enum CacheType;
  struct Case {
    TinyShape shape;
    CacheTypes types;
  };
  const auto shape = [](size_t heads, size_t kv_heads, size_t head_size, size_t window) {
    return TinyShape{.layers = 1,
                     .width = 40,
                     .neurons = 32,
                     .heads = heads,
                     .kv_heads = kv_heads,
                     .head_size = head_size,
                     .window = window};
  };
  const Case cases[] = {{shape(6, 2, 20, 0), {}},
                        {shape(1, 1, 256, 70), {}},
                        {shape(3, 1, 512, 0), {}},
                        {shape(1, 1, 300, 70), {q8_0, q8_0}},
                        {shape(35, 1, 8, 70), {}},
                        {shape(2, 1, 128, 0), {q8_0, q8_0}},
                        {shape(3, 1, 80, 70), {q4_0, q4_0}},
                        {shape(2, 2, 48, 0), {q4_0, f16}},
                        {shape(2, 1, 20, 0), {f16, q8_0}}};
  for (const auto& [tiny, types] : cases) {
    const size_t head_size = tiny.head_size;
    const FloatModel source(tiny);
    const Model& model = source.model;
    Placement placement = place_share(model, 256, 1);
    placement.capacity = {.context = 256, .sequences = 3, .types = types};
    cpu::Device cpu(test_team(), model, placement.capacity, 256);
    const std::vector<float> expected = logits_of_a_busy_cache(model, cpu);
    for (const int sm : {61, 89}) {
      INFO("sm_", sm, ", heads of ", head_size);
      const auto gpu = open_gpu({.sm = sm, .sm_count = 3});
      SplitBackend split(*gpu, test_team(), model, placement);
      // Queries and weights are halves on the card. A code that rounding tips costs more.
      CHECK(relative_error(logits_of_a_busy_cache(model, split), expected) < (types.keys ? 3e-4 : 1e-4));
    }
  }
}

}  // namespace hotrow::test
