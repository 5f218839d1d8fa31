#include "runtime/generation/sampler.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

const std::vector<float> four_logits = {std::log(0.2f), std::log(0.4f), std::log(0.1f), std::log(0.3f)};

// Each follows the ones before it, and those follow `prompt`.
std::vector<Token> draws(const SamplerOptions& options, std::span<const float> logits, size_t count,
                         std::vector<Token> banned = {}, std::vector<Token> prompt = {}) {
  const size_t prompt_size = prompt.size();
  Sampler sampler(options, logits.size(), std::move(banned), prompt_size);
  for (size_t i = 0; i < count; ++i) prompt.push_back(sampler.sample(logits, prompt));
  return {prompt.begin() + static_cast<ptrdiff_t>(prompt_size), prompt.end()};
}

// Whether 10,000 draws from `four_logits` give each token its share of `weights` to within 0.02, and none if that is 0.
bool draws_in_proportion(const SamplerOptions& options, std::vector<double> weights, std::vector<Token> banned = {}) {
  double counts[4] = {};
  for (const Token token : draws(options, four_logits, 10'000, std::move(banned))) ++counts[token];
  const double total = weights[0] + weights[1] + weights[2] + weights[3];
  return std::equal(weights.begin(), weights.end(), counts, [&](double weight, double count) {
    return weight == 0 ? count == 0 : std::abs(count / 10'000 - weight / total) < 0.02;
  });
}

TEST_CASE("draws follow the softmax at the given temperature") {
  CHECK(draws_in_proportion({.temperature = 1, .top_k = 0, .top_p = 1, .min_p = 0}, {2, 4, 1, 3}));
  CHECK(draws_in_proportion({.temperature = 0.5f, .top_p = 1}, {4, 16, 1, 9}));
}

TEST_CASE("equal tokens of a large vocabulary are drawn equally often") {
  constexpr size_t vocabulary = 500, each = 40;
  std::vector<double> counts(vocabulary);
  const SamplerOptions unfiltered{.temperature = 1, .top_k = 0, .top_p = 1, .min_p = 0};
  for (const Token token : draws(unfiltered, std::vector<float>(vocabulary), vocabulary * each)) ++counts[token];
  double chi_square = 0;
  for (const double count : counts) chi_square += (count - each) * (count - each) / each;
  CHECK(std::abs(chi_square - vocabulary) < 4 * std::sqrt(2 * vocabulary));
}

// The entropy is 1.28, and the surprises are 1.61, 0.92, 2.30 and 1.20.
TEST_CASE("typical keeps the tokens whose surprise is nearest to the entropy") {
  CHECK(draws_in_proportion({.temperature = 1, .top_p = 1, .typical_p = 0.2F}, {0, 0, 0, 3}));
  CHECK(draws_in_proportion({.temperature = 1, .top_p = 1, .typical_p = 0.45F}, {2, 0, 0, 3}));
}

TEST_CASE("XTC drops all but the least of the tokens over its threshold, as often as it is told") {
  SamplerOptions options{.temperature = 1, .top_p = 1, .xtc_probability = 1, .xtc_threshold = 0.15F};
  CHECK(draws_in_proportion(options, {2, 0, 1, 0}));
  options.xtc_probability = 0.5F;
  CHECK(draws_in_proportion(options, {0.1 + 1.0 / 3, 0.2, 0.05 + 1.0 / 6, 0.15}));
  options.xtc_threshold = 0.35F;
  CHECK(draws_in_proportion(options, {2, 4, 1, 3}));
}

TEST_CASE("each filter keeps the likeliest tokens, and at least one") {
  CHECK(draws_in_proportion({.temperature = 1, .top_k = 2}, {0, 4, 0, 3}));
  CHECK(draws_in_proportion({.temperature = 1, .top_p = 0.75f}, {2, 4, 0, 3}));
  CHECK(draws_in_proportion({.temperature = 1, .min_p = 0.6f}, {0, 4, 0, 3}));
  CHECK(draws_in_proportion({.top_p = 0, .min_p = 1}, {0, 1, 0, 0}));
}

TEST_CASE("filters apply in the order top-k, top-p, min-p, temperature") {
  CHECK(draws_in_proportion({.temperature = 1, .top_k = 2, .top_p = 0.5f}, {0, 1, 0, 0}));
  CHECK(draws_in_proportion({.temperature = 1, .top_p = 0.5f, .min_p = 0.6f}, {0, 4, 0, 3}));
  CHECK(draws_in_proportion({.temperature = 0.5f, .min_p = 0.4f}, {4, 16, 0, 9}));
}

TEST_CASE("banned tokens are never drawn") {
  CHECK(draws_in_proportion({.temperature = 1, .top_p = 1, .min_p = 0}, {2, 0, 1, 3}, {1, 99}));
  CHECK(Sampler({.temperature = 0}, 4, {1}).sample(four_logits, {}) == 3);
  CHECK(contains(error_of([] { Sampler({}, 4, {0, 1, 2, 3}).sample(four_logits, {}); }), "no allowed token"));
}

TEST_CASE("top-k finds exactly the best of a large ragged vocabulary") {
  std::vector<float> logits = random_floats(4099, 1);
  logits.back() = 5;
  std::vector<float> sorted = logits;
  std::sort(sorted.rbegin(), sorted.rend());
  std::vector<bool> drawn(logits.size());
  for (const Token token : draws({.temperature = 100, .top_k = 10, .top_p = 1, .min_p = 0}, logits, 300))
    drawn[token] = true;
  for (size_t token = 0; token < logits.size(); ++token) CHECK(drawn[token] == (logits[token] >= sorted[9]));
}

// One token is banned, so a top-k of one fewer than all keeps the same ones, and sorts them.
TEST_CASE("without top-k, each filter draws what it does when all tokens are sorted") {
  constexpr int vocabulary = 3001;
  const SamplerOptions filters[] = {{.top_p = 1, .min_p = 0},
                                    {.top_p = 0.9F, .min_p = 0},
                                    {.top_p = 0.999F, .min_p = 0.0001F},
                                    {.top_p = 1, .min_p = 0.01F},
                                    {.top_p = 0, .min_p = 1},
                                    {.top_p = 0.8F, .min_p = 0, .typical_p = 0.3F},
                                    {.top_p = 1, .min_p = 0.2F, .typical_p = 0.95F}};
  for (const SamplerOptions& given : filters) {
    const bool filters_none = &given == &filters[0];
    SamplerOptions options = given;
    options.temperature = filters_none ? 1 : 30;  // so that the last tokens to be kept are drawn too
    options.top_k = 0;
    Sampler whole(options, vocabulary, {7});
    options.top_k = vocabulary - 1;
    Sampler sorted(options, vocabulary, {7});
    std::vector<Token> text;
    for (const float spread : {0.F, 0.5F, 3.F, 40.F}) {
      INFO("top-p ", options.top_p, ", spread ", spread);
      size_t differing = 0;
      for (unsigned seed = 0; seed < 40; ++seed) {
        std::vector<float> logits = random_floats(vocabulary, seed);
        for (float& logit : logits) logit *= spread;
        text.push_back(whole.sample(logits, text));
        differing += static_cast<size_t>(text.back() != sorted.sample(logits, std::span(text).first(text.size() - 1)));
      }
      CHECK(differing == 0);
    }
  }
}

TEST_CASE("greedy takes the lowest id among equals") {
  CHECK(Sampler({.temperature = 0}, 4, {}).sample(std::vector<float>{1, 7, 7, 7}, {}) == 1);
}

TEST_CASE("the repeat penalty lowers a token once, while it is recent") {
  Sampler sampler({.temperature = 0, .repeat_penalty = 2, .repeat_last_n = 2}, 3, {});
  const auto after = [&](const std::vector<Token>& text, const std::vector<float>& logits) {
    return sampler.sample(logits, text);
  };
  CHECK(after({0, 0}, {4, 3, 0}) == 1);
  CHECK(after({0, 0}, {4, 1.5f, 0}) == 0);
  CHECK(after({0, 0}, {-1, -1.5f, -9}) == 1);
  CHECK(after({0, 0, 2}, {4, 3, 0}) == 1);
  CHECK(after({0, 0, 2, 2}, {4, 3, 0}) == 0);
}

TEST_CASE("the presence penalty counts a sampled token once, and the frequency penalty each time") {
  const auto five = [](const SamplerOptions& options) {
    return draws(options, std::vector<float>{3, 1.5f, 0.2f}, 5, {}, {0});  // the prompt does not count
  };
  CHECK(five({.temperature = 0, .presence_penalty = 2}) == std::vector<Token>{0, 1, 0, 0, 0});
  CHECK(five({.temperature = 0, .frequency_penalty = 1}) == std::vector<Token>{0, 0, 1, 0, 1});
  CHECK(five({.temperature = 0, .repeat_penalty = 9, .frequency_penalty = 2, .unpenalised = 0}) ==
        std::vector<Token>(5, 0));
}

TEST_CASE("a bias is added to a logit before the filters") {
  CHECK(draws_in_proportion({.temperature = 1, .top_k = 2, .top_p = 1, .biases = {{2, std::log(6.f)}, {1, -INFINITY}}},
                            {0, 0, 6, 3}));
}

TEST_CASE("the seed decides the draws") {
  CHECK(draws({.seed = 1}, four_logits, 32) == draws({.seed = 1}, four_logits, 32));
  CHECK(draws({.seed = 1}, four_logits, 32) != draws({.seed = 2}, four_logits, 32));
}

TEST_CASE("a NaN or infinite logit is an error that names the token") {
  for (const float broken : {NAN, INFINITY}) {
    std::vector<float> logits(1000);
    logits[700] = broken;
    CHECK(contains(error_of([&] { Sampler({}, 1000, {}).sample(logits, {}); }), "token 700"));
    CHECK(contains(error_of([&] { Sampler({.temperature = 0}, 1000, {}).sample(logits, {}); }), "token 700"));
  }
}

TEST_CASE("an option out of range is a usage error that names its flag") {
  CHECK_THROWS_AS(validate({.temperature = -1}), UsageError);
  CHECK(contains(error_of([] { validate({.temperature = NAN}); }), "--temp"));
  CHECK(contains(error_of([] { validate({.top_k = -1}); }), "--top-k"));
  CHECK(contains(error_of([] { validate({.top_p = 1.5f}); }), "--top-p"));
  CHECK(contains(error_of([] { validate({.min_p = -0.1f}); }), "--min-p"));
  CHECK(contains(error_of([] { validate({.repeat_penalty = 0}); }), "--repeat-penalty"));
  CHECK(contains(error_of([] { validate({.repeat_last_n = SIZE_MAX}); }), "--repeat-last-n"));
}

}  // namespace
}  // namespace hotrow::test
