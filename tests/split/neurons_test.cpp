// Neuron predictors inside experts. These cases also run on a real driver.
#include <doctest/doctest.h>

#include "scheduler/check/random_model.h"
#include "tests/split/clear_picks.h"
#include "tests/standin/fixture.h"
#include "tests/support/allocations.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

constexpr auto nemotron_settings = R"({"model_type": "nemotron_h", "hybrid_override_pattern": "E-*E",
  "num_hidden_layers": 4, "hidden_size": 96, "vocab_size": 128, "intermediate_size": 150, "n_routed_experts": 5,
  "num_experts_per_tok": 3, "moe_intermediate_size": 203, "moe_shared_expert_intermediate_size": 310,
  "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64})";

}  // namespace

TEST_CASE("predicted neurons inside experts give the CPU's logits, however they are split") {
  constexpr size_t count = 40;
  const std::vector<Feed> feeds = {
      {Reading::every_row, 20}, {Reading::selected, 7}, {Reading::selected, 3}, {Reading::selected, SIZE_MAX, 1}};
  // The other matrices are floats, so that their rounding hides nothing.
  const RandomModel random(nemotron_settings,
                           {.branch_rms = 0.3F, .stored_types = {WeightType::f32}, .predictor_rank = 32});
  const std::vector<Token> tokens = random_tokens(count, random.model().config.vocabulary, 1);
  const Model model = with_clear_picks(random.model(), tokens, feeds);
  cpu::Device cpu(test_team(), model, count, count);
  const std::vector<float> expected = logits_of(model, cpu, tokens, feeds);
  // The planner takes whole experts in turn from these equal frequencies, and so leaves some with no rows.
  std::vector<Placement> placements = {
      place_share(model, count, 1),
      plan_split(model, {{count}, least_budget(model) + 400 * KiB}, free_handovers).value().placement};
  for (unsigned seed = 1; seed <= 6; ++seed) placements.push_back(random_placement(model, count, seed));
  for (Placement& placement : placements) {
    const size_t index = &placement - placements.data();
    INFO("placement ", index);
    placement.max_batch = count;
    const auto gpu = open_gpu({.sm = index % 3 == 2 ? 61 : 89, .sm_count = 4});
    SplitBackend split(*gpu, test_team(), model, placement);
    if (index == 0) CHECK(split.replays_graph());
    const std::vector<float> actual = logits_of(model, split, tokens, feeds);
    size_t first = 0;
    for (const Feed& feed : feeds) {
      const size_t floats = std::min(feed.tokens, count - first / model.config.vocabulary) * model.config.vocabulary;
      CHECK(median_divergence(model, std::span(expected).subspan(first, floats),
                              std::span(actual).subspan(first, floats)) < 5e-4);
      first += floats;
    }
  }
}

TEST_CASE("a plan holds predicted experts within its bytes, and both devices read what the CPU alone would") {
  const RandomModel random(nemotron_settings, {.lambda = 0, .predictor_rank = 32});
  const Model& model = random.model();
  const std::vector<Token> tokens = random_tokens(12, model.config.vocabulary, 2);
  cpu::Device cpu(test_team(), model, 64, 1);
  logits_of(model, cpu, tokens, {{Reading::selected}});
  for (const uint64_t budget : {least_budget(model) + 400 * KiB, GiB}) {
    const Plan plan = plan_split(model, {{64}, budget}, free_handovers).value();
    const auto gpu = open_gpu(small_card);
    const size_t before = gpu->allocated_bytes();
    SplitBackend split(*gpu, test_team(), model, plan.placement);
    CHECK(gpu->allocated_bytes() - before <= plan.gpu_bytes);
    CHECK(split.has_handovers() == (budget < GiB));
    Decoder decoder(model.config, split);
    decoder.decode(tokens.front());
    const size_t allocations = allocation_count();
    for (const Token token : std::span(tokens).subspan(1)) decoder.decode(token);
    if (standin::find_control() == nullptr) CHECK(allocation_count() == allocations);  // the stand-in's queues allocate
    CHECK(split.traffic().layer_bytes == doctest::Approx(cpu.traffic().layer_bytes).epsilon(0.01));
  }
}

}  // namespace hotrow::test
