#include "runtime/constraint/constraint.h"

#include <doctest/doctest.h>

#include <random>

#include "runtime/generation/sampler.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

TEST_CASE("a shortlist spares the whole mask inside a text, and changes no token") {
  const Tokenizer tokenizer = Tokenizer::from_json(tiny_tokenizer(), "tiny");
  const TokenTrie trie(tokenizer, {});
  const auto grammar = compile_json_schema(R"({"type": "array", "minItems": 300, "items": {"type": "object",
      "properties": {"a": {"type": "string", "maxLength": 30}, "b": {"enum": ["yes", "no"]}}, "required": ["a", "b"]}})");
  for (const SamplerOptions& options : {SamplerOptions{.temperature = 0}, {.top_k = 3, .repeat_penalty = 1.5F}}) {
    Sampler sampler(options, tokenizer.size(), {});
    Constraint whole(trie, grammar), lazy(trie, grammar);
    std::mt19937 random(1);
    std::vector<Token> text;
    size_t spared = 0;
    while (text.size() < 300) {
      std::vector<float> logits(tokenizer.size());
      for (float& logit : logits) logit = std::normal_distribution<float>()(random);
      std::vector<float> masked = logits;
      whole.mask(masked);
      lazy.mask(logits, sampler.shortlist(logits, text));
      spared += static_cast<size_t>(logits != masked);
      const Token token = sampler.sample(masked, text);
      REQUIRE(sampler.sample(logits, text) == token);
      whole.accept(token);
      lazy.accept(token);
      text.push_back(token);
    }
    CHECK(spared > 50);
    CHECK(spared < 290);
  }
}

}  // namespace
}  // namespace hotrow::test
