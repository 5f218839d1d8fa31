#include "predictor/selection/router.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/helpers.h"

namespace hotrow::test {

namespace {

std::vector<ExpertChoice> route(RouterRule rule, const std::vector<float>& logits,
                                const std::vector<float>& bias = {}) {
  rule.experts = static_cast<uint32_t>(logits.size());
  std::vector<uint32_t> experts(rule.used, 99);
  std::vector<ExpertChoice> choices(rule.used);
  choose_experts(rule, logits.data(), bias, experts.data());
  weight_experts(rule, logits.data(), experts.data(), choices.data());
  return choices;
}

}  // namespace

TEST_CASE("the router picks the highest logits, best first, with a softmax over those alone") {
  const std::vector<float> logits = random_floats(33, 1, 2);
  std::vector<uint32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return logits[a] > logits[b]; });
  for (const uint32_t count : {1, 2, 8, 33}) {
    const auto chosen = route({.used = count}, logits);
    double total = 0;
    for (size_t i = 0; i < count; ++i) total += std::exp(logits[order[i]]);
    for (size_t i = 0; i < count; ++i) {
      CHECK(chosen[i].expert == order[i]);
      CHECK(chosen[i].weight == doctest::Approx(std::exp(logits[order[i]]) / total));
    }
  }
}

TEST_CASE("a tie goes to the lower expert, and huge logits do not overflow") {
  const auto chosen = route({.used = 2}, {-1e4, 1e4, 1e4, 1e4});
  CHECK(chosen[0].expert == 1);
  CHECK(chosen[1].expert == 2);
  CHECK(chosen[1].weight == 0.5);
}

TEST_CASE("a selection bias changes which experts a sigmoid router picks, and not their weights") {
  const std::vector<float> logits = {0, std::log(3.F), -std::log(3.F)},
                           bias = {0, 0, 0.6F};  // sigmoids: 2, 3 and 1 quarters
  RouterRule rule{.used = 2, .score = RouterRule::sigmoid, .scale = 2};
  const auto chosen = route(rule, logits, bias);
  CHECK((chosen[0].expert == 2 && chosen[1].expert == 1));
  CHECK(chosen[0].weight == doctest::Approx(0.5));
  CHECK(chosen[1].weight == doctest::Approx(1.5));
  rule.renormalizes = false;
  CHECK(route(rule, logits)[1].weight == doctest::Approx(1));
  rule.renormalizes = true;
  CHECK(route(rule, {-1e4, -1e4})[0].weight == 0);
}

TEST_CASE("experts come from the groups whose two best are highest, even if another has the very best") {
  const RouterRule rule{.used = 2, .score = RouterRule::sigmoid, .groups = 2, .groups_used = 1};
  const auto chosen = route(rule, {9, -9, -9, 1, -20, 2});
  CHECK((chosen[0].expert == 5 && chosen[1].expert == 3));
}

TEST_CASE("NaN logits still give distinct experts that exist") {
  const auto chosen = route({.used = 2}, std::vector<float>(3, NAN));
  CHECK(chosen[0].expert != chosen[1].expert);
  CHECK(std::max(chosen[0].expert, chosen[1].expert) < 3);
}

}  // namespace hotrow::test
