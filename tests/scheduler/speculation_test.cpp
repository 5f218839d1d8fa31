#include "scheduler/speculation.h"

#include <doctest/doctest.h>

#include <algorithm>

#include "cpu/machine/isa.h"
#include "runtime/chat/session.h"
#include "runtime/decoder/generation.h"
#include "tests/support/allocations.h"
#include "tests/support/hashed_cache.h"
#include "tests/support/helpers.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

using Tokens = std::vector<Token>;

constexpr size_t copier_vocabulary = 256, copy_distance = 40;
constexpr PassCosts usual_costs{2.1F, 3.6F};

// Favours the letter that came `copy_distance` places earlier, except at about one place in `slip_period`, where it
// favours any. Every logit depends on a hash of the whole sequence, so a stale guess in the cache changes the answer.
class Copier final : public Backend {
 public:
  Copier(size_t context, size_t slip_period)
      : slip_period_(slip_period), cache_(bare_layout({.context = context})), tokens_(context), hashes_(context + 1) {}

  KvCache& cache() const override { return cache_; }
  size_t max_batch() const override { return 64; }
  Traffic traffic() const override { return traffic_; }

  void run(const Batch& batch) override {
    cache_.begin(batch);
    const size_t count = batch.tokens.size(), first_logits = count - batch.logits.size() / copier_vocabulary;
    passes += static_cast<size_t>(batch.reading == Reading::selected);
    traffic_.layer_bytes += count;
    std::fill(batch.logits.begin(), batch.logits.end(), -50.F);
    for (size_t i = 0; i < count; ++i) {
      const size_t next = batch.position + i + 1;
      tokens_.at(next - 1) = batch.tokens[i];
      const uint64_t hash = hashes_[next] = (hashes_[next - 1] + batch.tokens[i] + 1) * 0x9E3779B97F4A7C15;
      if (i < first_logits) continue;
      float* logits = &batch.logits[(i - first_logits) * copier_vocabulary];
      for (size_t letter = 0; letter < 26; ++letter)
        logits['a' + letter] = static_cast<float>(hash >> (30 + letter) & 3);
      const bool copies = next >= copy_distance && (hash >> 32) % slip_period_ != 0;
      logits[copies ? tokens_[next - copy_distance] : 'a' + (hash >> 40) % 26] = 9;
    }
  }

  size_t passes = 0;

 private:
  size_t slip_period_;
  mutable KvCache cache_;
  Tokens tokens_;
  std::vector<uint64_t> hashes_;
  Traffic traffic_;
};

Tokens random_letters(size_t count, unsigned seed) {
  Tokens letters = random_tokens(count, 26, seed);
  for (Token& letter : letters) letter += 'a';
  return letters;
}

struct CopyRig {
  explicit CopyRig(size_t context = 400, size_t slip_period = 30) : backend(context, slip_period) {}

  Generation run(const Speculation& speculation, size_t max_tokens,
                 const SamplerOptions& sampling = {.temperature = 0}) {
    return generate(model, tokenizer, decoder, prompt, max_tokens, sampling, speculation, [](std::string_view) {});
  }

  Tokenizer tokenizer = Tokenizer::from_json(tiny_tokenizer(), "tiny");
  Tokens prompt = random_letters(copy_distance, 1);
  Model model{.config = {.vocabulary = copier_vocabulary}};
  Copier backend;
  Decoder decoder{model.config, backend};
};

TEST_CASE("a lookup continues the longest match, and a text that runs into itself") {
  const auto guesses = [](std::string_view text) {
    const PromptLookup lookup(Tokens(text.begin(), text.end()), text.size());
    std::string guessed;
    for (size_t ahead = 0; ahead < 5 && lookup.chance(ahead) > 0; ++ahead)
      guessed += static_cast<char>(lookup.guess(ahead));
    return guessed;
  };
  CHECK(guesses("a").empty());
  CHECK(guesses("abcde-ab").empty());
  CHECK(guesses("abc12345-abc67890+abc") == "67890");
  CHECK(guesses("stuvwabc12345-abc67890+stu-stuvwabc") == "12345");
  CHECK(guesses("-xyxyx") == "yxyxy");
}

TEST_CASE("guessing changes no token, greedy or sampled, and saves passes") {
  const SamplerOptions samplers[] = {
      {.temperature = 0},
      {.temperature = 1.2F, .top_p = 1, .min_p = 0, .seed = 1},
      {.temperature = 1.2F, .top_p = 1, .min_p = 0, .repeat_penalty = 1.1F, .seed = 2, .frequency_penalty = 0.1F}};
  for (const SamplerOptions& sampling : samplers) {
    CopyRig plain, guessing;
    const Generation expected = plain.run({}, 300, sampling), actual = guessing.run(usual_costs, 300, sampling);
    CHECK((actual.tokens == expected.tokens));
    CHECK((expected.guesses.made == 0 && plain.backend.passes == 299 && actual.decoded_tokens == 299));
    CHECK(actual.guesses.accepted > 60);
    CHECK(actual.guesses.accepted < actual.guesses.made);
    CHECK(guessing.backend.passes == 299 - actual.guesses.accepted);
    CHECK(actual.decode_traffic.bytes() == guessing.backend.passes + actual.guesses.made);
  }
}

TEST_CASE("text that does not repeat, or a dear batch, gets no guesses") {
  CHECK(CopyRig(2000, 1).run(usual_costs, 1900).guesses.made == 0);
  CHECK(CopyRig().run(PassCosts{3.9F, 7.9F}, 300).guesses.made == 0);
}

TEST_CASE("the chance of a guess follows how its like have fared") {
  PromptLookup right({}, 500), wrong({}, 500);
  for (Token round = 0; round < 50; ++round) {
    for (const Token token : {1, 2, 3, 4, 100 + round, 200 + round}) right.append(token);
    for (const Token token : {1, 2, 3, 100 + round, 200 + round}) wrong.append(token);
  }
  for (const Token token : {1, 2, 3}) right.append(token), wrong.append(token);
  CHECK(right.chance(0) > 0.9F);
  CHECK((wrong.chance(0) > 0 && wrong.chance(0) < 0.1F));
}

TEST_CASE("an answer ends at the same token, wherever in a batch its end falls") {
  const Tokens whole = CopyRig(400, 1000).run({}, 100).tokens;
  for (size_t length = 56; length < 66; ++length) {
    const Tokens expected(whole.begin(), whole.begin() + length);
    CopyRig limited(400, 1000);
    const Generation by_limit = limited.run(usual_costs, length);
    CHECK((by_limit.tokens == expected && by_limit.reason == StopReason::token_limit && by_limit.guesses.accepted > 0));
    CHECK(limited.decoder.position() == copy_distance + length - 1);

    const Generation by_context = CopyRig(copy_distance + length - 1, 1000).run(usual_costs, SIZE_MAX);
    CHECK((by_context.tokens == expected && by_context.reason == StopReason::context_full));
  }
  for (size_t length = 25; length < 35; ++length) {
    CopyRig rig(400, SIZE_MAX);
    rig.prompt[length] = '.';
    rig.model.documents["config.json"] = R"({"eos_token_id": 46})";
    const Generation ended = rig.run(usual_costs, 100);
    CHECK((ended.tokens == Tokens(rig.prompt.begin(), rig.prompt.begin() + length)));
    CHECK((ended.reason == StopReason::end_of_text && ended.guesses.accepted > 0));
    CHECK(rig.decoder.position() == copy_distance + length);
  }
}

TEST_CASE("a session answers the same with guesses: interrupted, from its cache, and under a schema") {
  const auto converse = [](const Speculation& speculation, size_t stop_after) {
    CopyRig rig;
    Session session(rig.model, rig.tokenizer, rig.decoder);
    ChatPrompt prompt{.tokens = rig.prompt};
    for (size_t round = 0; round < 3; ++round) {
      if (round == 2) prompt.grammar = compile_json_schema(R"({"type": "string", "pattern": "^[a-y]{100}$"})");
      Tokens answer;
      const Turn turn = session.answer(
          prompt, 90, {.seed = round}, speculation, [&](Token token) { answer.push_back(token); },
          [&] { return round == 0 && answer.size() == stop_after; });
      CHECK(answer.size() == (round == 0 ? stop_after : 90));
      CHECK(turn.cached_tokens == (round == 0 ? 0 : prompt.tokens.size() - 1));
      CHECK((turn.guesses.accepted > 0) == speculation.has_value());
      prompt.tokens.insert(prompt.tokens.end(), answer.begin(), answer.end());
    }
    return prompt.tokens;
  };
  for (size_t stop_after = 50; stop_after < 58; ++stop_after)
    CHECK((converse(usual_costs, stop_after) == converse({}, stop_after)));
}

TEST_CASE("guessing on a packed model gives a single token's logits but for rounding, and allocates nothing") {
  const TemporaryFolder folder;
  write_tiny_model(folder.path() / "source", {});
  const Model model = pack_tiny_model(folder.path() / "source", folder.path() / "packed");
  const size_t at_start = allocation_count();
  cpu::Team team(cpu::choose_kernels("auto"), 1);
  cpu::Device device(team, model, {.context = 128, .sequences = 2}, 16);
  Decoder plain(model.config, device, 0), guessing(model.config, device, 1);
  const Tokens prompt = random_letters(50, 2);
  Tokens answer = prompt;
  answer[30] = '.';
  plain.prefill(prompt);
  guessing.prefill(prompt);
  Speculator speculator(guessing, model.config.vocabulary, prompt, usual_costs);
  const size_t ready = allocation_count();
  double worst = 0;
  for (const Token token : answer)
    worst = std::max(worst, relative_error(speculator.decode(token), plain.decode(token)));
  const size_t at_end = allocation_count();
  CHECK((ready > at_start && at_end == ready));
  CHECK(worst < 0.15);  // rounding also tips rows over their threshold
  CHECK(speculator.guesses().accepted > 20);
}

TEST_CASE("guessing is off, with its reason, wherever a batch shares too little") {
  Model model;
  model.layers.resize(2);
  const auto reason = [&](const cpu::Kernels& kernels = cpu::avx512_kernels, bool on_gpu = false) {
    const SpeculationPlan plan = plan_speculation(model, kernels, on_gpu);
    return plan.speculation ? "on" : plan.line.text;
  };
  CHECK((reason() == "on" && reason(cpu::avx2_kernels) == "on"));
  CHECK(contains(reason(cpu::scalar_kernels), "scalar"));
  CHECK(contains(reason(cpu::avx512_kernels, true), "GPU"));
  const auto with_experts = [&](uint32_t experts) {
    model.config.specs = {{.ffns = {{.router = RouterRule{.experts = experts, .used = 8}}}}};
    model.config.specs.front().complete();
  };
  with_experts(32);
  CHECK(reason() == "on");
  with_experts(128);
  CHECK(contains(reason(), "8 of 128 experts"));
  model.layers.back().neurons.emplace();
  CHECK(contains(reason(), "neuron predictors"));
  model.exact = true;
  CHECK(contains(reason(), "--exact"));
}

}  // namespace
}  // namespace hotrow::test
