#include "predictor/router.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/helpers.h"

namespace hotrow::test {

TEST_CASE("the router picks the highest logits, best first, with a softmax over those alone") {
  const std::vector<float> logits = random_floats(33, 1, 2);
  std::vector<uint32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return logits[a] > logits[b]; });
  for (const size_t count : {1, 2, 8, 33}) {
    std::vector<ExpertChoice> chosen(count);
    choose_experts(logits, chosen);
    double total = 0;
    for (size_t i = 0; i < count; ++i) total += std::exp(logits[order[i]]);
    for (size_t i = 0; i < count; ++i) {
      CHECK(chosen[i].expert == order[i]);
      CHECK(chosen[i].weight == doctest::Approx(std::exp(logits[order[i]]) / total));
    }
  }
}

TEST_CASE("a tie goes to the lower expert, and huge logits do not overflow") {
  std::vector<ExpertChoice> chosen(2);
  choose_experts(std::vector<float>{-1e4, 1e4, 1e4, 1e4}, chosen);
  CHECK(chosen[0].expert == 1);
  CHECK(chosen[1].expert == 2);
  CHECK(chosen[1].weight == 0.5);
}

TEST_CASE("NaN logits still give distinct experts that exist") {
  std::vector<ExpertChoice> chosen(2, {99});
  choose_experts(std::vector<float>(3, NAN), chosen);
  CHECK(chosen[0].expert != chosen[1].expert);
  CHECK(std::max(chosen[0].expert, chosen[1].expert) < 3);
}

}  // namespace hotrow::test
