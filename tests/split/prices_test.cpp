// A price for each device: the card reads in full, and the CPU skips more.
#include <doctest/doctest.h>

#include "scheduler/engine/report.h"
#include "scheduler/plan/pricing.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"
#include "tests/support/generated_model.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

const Model& skipping_experts() {
  static const GeneratedModel generated({.layers = 2, .width = 64, .neurons = 64, .experts = 8, .experts_used = 2},
                                        {.mix = usual_packing.mix, .lambda = 0.03F});
  return generated.model();
}

Placement with_prices(const Model& model, Placement placement, DevicePrices::Rule rule, float nudge = 0) {
  placement.prices = {.rule = rule, .nudge = nudge};
  placement.prices.cpu = SkipBudget(model, placement).cpu_price();
  return placement;
}

std::vector<float> logits_on_cpu(const Model& model, const Placement* priced, std::span<const Token> tokens,
                                 Reading reading = Reading::selected) {
  cpu::Device cpu(test_team(), model, tokens.size(), tokens.size());
  cpu.follow_prices(priced);
  return logits_of(model, cpu, tokens, {{reading}});
}

double mean_kl(const Model& model, std::span<const float> expected, std::span<const float> actual) {
  return compare_logits(test_team(), expected, actual, model.config.vocabulary).mean_kl();
}

}  // namespace

TEST_CASE("a split takes each device's price and the nudge, as the CPU does for both") {
  const Model& model = skipping_experts();
  const std::vector<Token> tokens = random_tokens(24, model.config.vocabulary, 1);
  const Placement plain = place_experts(model, tokens.size(), 3);
  const std::vector<Placement> placements = {plain, with_prices(model, plain, DevicePrices::except_experts),
                                             with_prices(model, plain, DevicePrices::by_device),
                                             with_prices(model, plain, DevicePrices::by_device, 1)};
  for (const Placement& placement : placements) {
    const auto gpu = open_gpu({.sm_count = 2});
    SplitBackend split(*gpu, test_team(), model, placement);
    const std::vector<float> logits = logits_of(model, split, tokens, {{Reading::selected}});
    const auto distance = [&](const Placement& other) {
      return median_divergence(model, logits_on_cpu(model, &other, tokens), logits, INFINITY);
    };
    for (const Placement& other : placements) {
      if (&other != &placement) CHECK(distance(placement) < distance(other) / 3);
    }
  }
}

TEST_CASE("prefill is not nudged") {
  const Model& model = skipping_experts();
  const std::vector<Token> tokens = random_tokens(20, model.config.vocabulary, 2);
  const auto prefill = [&](float nudge) {
    const auto gpu = open_gpu({.sm_count = 2});
    SplitBackend split(*gpu, test_team(), model,
                       with_prices(model, place_experts(model, tokens.size(), 3), DevicePrices::by_device, nudge));
    return logits_of(model, split, tokens, {{Reading::every_row}});
  };
  CHECK(prefill(1) == prefill(0));
}

TEST_CASE("at any room for experts, prices save the CPU's bytes and skip no more error than one price") {
  const Model& model = skipping_experts();
  const std::vector<Token> tokens = random_tokens(256, model.config.vocabulary, 3);
  const std::vector<float> in_full = logits_on_cpu(model, nullptr, tokens, Reading::every_row);
  for (const size_t frames : {0, 2, 4, 7}) {
    INFO(frames, " frames");
    const Placement plain = place_experts(model, tokens.size(), frames);
    const PricedOutcome before = replay_prices(test_team(), model, plain, tokens, in_full);
    for (const auto rule : {DevicePrices::by_device, DevicePrices::except_experts}) {
      const PricedOutcome after = replay_prices(test_team(), model, with_prices(model, plain, rule), tokens, in_full);
      CHECK(after.kl < before.kl);
      CHECK(after.cpu_bytes < 0.95 * before.cpu_bytes);
    }
  }
}

TEST_CASE("in a dense split too, prices save the CPU's bytes and skip no more error") {
  const GeneratedModel generated({.layers = 4, .width = 128, .neurons = 256},
                                 {.mix = usual_packing.mix, .lambda = 0.02F});
  const Model& model = generated.model();
  const std::vector<Token> tokens = random_tokens(48, model.config.vocabulary, 4);
  const std::vector<float> in_full = logits_on_cpu(model, nullptr, tokens, Reading::every_row);
  const auto outcome = [&](const Placement& placement) {
    const auto gpu = open_gpu({.sm_count = 2});
    SplitBackend split(*gpu, test_team(), model, placement);
    const double kl = mean_kl(model, in_full, logits_of(model, split, tokens, {{Reading::selected}}));
    return std::pair(kl, split.traffic().bytes() - split.traffic().gpu_bytes);
  };
  for (const double share : {0.4, 0.7}) {
    const Placement plain = place_share(model, tokens.size(), share);
    const auto [kl, cpu_bytes] = outcome(plain);
    const auto [priced_kl, priced_bytes] = outcome(with_prices(model, plain, DevicePrices::by_device));
    CHECK(priced_kl < kl);
    CHECK(priced_bytes < cpu_bytes);
  }
}

TEST_CASE("the CPU's price follows the experts that tokens miss") {
  const Model& model = skipping_experts();
  const Placement placement = with_prices(model, place_experts(model, 8, 4), DevicePrices::by_device);
  const auto price_after = [&](bool resident) {
    SkipBudget budget(model, placement);
    for (const LayerSpec& spec : model.config.specs) {
      uint32_t expert = 0;
      while (placement.layers[spec.index].is_resident(spec, expert) != resident) ++expert;
      budget.observe(spec.index, std::vector<ExpertChoice>(2000, {expert}));
    }
    return budget.cpu_price();
  };
  CHECK(price_after(true) == 4);
  CHECK(price_after(false) == doctest::Approx(with_prices(model, placement, DevicePrices::except_experts).prices.cpu));
}

TEST_CASE("with many clients, an answer does not depend on where others' requests have moved the experts") {
  const Model& model = skipping_experts();
  const std::vector<Token> tokens = random_tokens(24, model.config.vocabulary, 5);
  const auto dependence = [&](DevicePrices::Rule rule, float nudge) {
    const auto gpu = open_gpu({.sm_count = 2});
    SplitBackend split(*gpu, test_team(), model, with_prices(model, place_experts(model, 64, 2), rule, nudge));
    const std::vector<float> first = logits_of(model, split, tokens, {{Reading::selected}});
    split.cache().sequence(0).release();
    logits_of(model, split, std::vector<Token>(64, 7), {{Reading::every_row, 56}, {Reading::every_row, SIZE_MAX, 4}});
    REQUIRE(split.experts_moved() > 0);
    split.cache().sequence(0).release();
    return median_divergence(model, first, logits_of(model, split, tokens, {{Reading::selected}}), INFINITY);
  };
  CHECK(dependence(DevicePrices::except_experts, 0) < dependence(DevicePrices::by_device, 0.5F) / 10);
}

TEST_CASE("a plan gets prices where they are faster, and no nudge for many clients") {
  RandomWeights weights = usual_packing;
  weights.with_codes = false;
  TinyShape shape = shape_35b_a3b;
  shape.layers = 4;
  shape.vocabulary = 256;
  const GeneratedModel generated(shape, weights);
  Model model = generated.model();
  model.packing->nudge = 0.1F;
  const auto plan_for = [&](uint64_t budget, bool many_clients) {
    Plan plan = plan_split(model, {{512}, budget}).value();
    const double cpu_bytes = plan.cpu_bytes_per_token;
    choose_device_prices(model, many_clients, plan);
    CHECK((plan.cpu_bytes_per_token < cpu_bytes) == (plan.placement.prices.cpu > 1));
    return plan.placement.prices;
  };
  const DevicePrices alone = plan_for(600 * MiB, false), served = plan_for(600 * MiB, true);
  CHECK(alone.rule == DevicePrices::by_device);
  CHECK(describe_prices(alone).text.find("favour resident experts by 0.1") != std::string::npos);
  CHECK(served.rule == DevicePrices::except_experts);
  CHECK(served.nudge == 0);
  CHECK(plan_for(24 * GiB, false).rule == DevicePrices::one_price);
}

TEST_CASE("packing measures a nudge for a model with experts, which the file keeps") {
  const PackedTinyModel packed({.experts = 8, .experts_used = 3}, {.max_kl = 0.05});
  CHECK(packed.model.packing->nudge > 0);
  CHECK(packed.model.packing->nudge < 0.15F);
  CHECK(ragged_dense().model.packing->nudge == 0);
  const auto nudged_kl = [](float nudge) { return 0.04 + 0.3 * nudge * nudge; };
  CHECK(nudged_kl(affordable_nudge(0.04, 0.03, nudged_kl)) == doctest::Approx(0.0415));
  CHECK(affordable_nudge(0.04, 0.041, nudged_kl) == 0);
}

}  // namespace hotrow::test
