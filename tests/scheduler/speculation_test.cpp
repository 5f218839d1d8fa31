#include <doctest/doctest.h>

#include <algorithm>

#include "cpu/machine/isa.h"
#include "runtime/generation/prompt_lookup.h"
#include "runtime/generation/session.h"
#include "tests/support/allocations.h"
#include "tests/support/drafts.h"
#include "tests/support/hashed_cache.h"
#include "tests/support/helpers.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

using Tokens = std::vector<Token>;

constexpr size_t copier_vocabulary = 256, copy_distance = 40;
const Speculation by_lookup = speculate_by_lookup(linear_costs(0.37F));

// Favours the letter that came `copy_distance` places earlier, except at about one place in `slip_period`, where it
// favours any. Every logit depends on a hash of the whole sequence, so a stale draft token in the cache changes the
// answer.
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

  Turn run(const Speculation& speculation, const GenerationOptions& options) {
    Session session(model, tokenizer, decoder, speculation);
    return session.answer(
        {.tokens = prompt}, options, [](const Reply&) {}, [] { return false; });
  }
  Turn run(const Speculation& speculation, size_t max_tokens, const SamplerOptions& sampling = {.temperature = 0}) {
    return run(speculation, {.sampling = sampling, .max_tokens = max_tokens});
  }

  Tokenizer tokenizer = Tokenizer::from_json(tiny_tokenizer(), "tiny");
  Tokens prompt = random_letters(copy_distance, 1);
  Model model{.config = {.vocabulary = copier_vocabulary}};
  Copier backend;
  Decoder decoder{model.config, backend};
};

TEST_CASE("a lookup continues the longest match, and a text that runs into itself") {
  const auto drafted = [](std::string_view text) {
    PromptLookup lookup(text.size());
    Tokens tokens(text.begin(), text.end());
    std::string letters;
    while (const auto next = letters.size() < 5 ? lookup.propose(tokens, letters.size()) : std::nullopt) {
      tokens.push_back(next->token);
      letters += static_cast<char>(next->token);
    }
    return letters;
  };
  CHECK(drafted("a").empty());
  CHECK(drafted("abcde-ab").empty());
  CHECK(drafted("abc12345-abc67890+abc") == "67890");
  CHECK(drafted("stuvwabc12345-abc67890+stu-stuvwabc") == "12345");
  CHECK(drafted("-xyxyx") == "yxyxy");
}

TEST_CASE("speculation changes no token, greedy or sampled, and saves passes") {
  const SamplerOptions samplers[] = {
      {.temperature = 0},
      {.temperature = 1.2F, .top_p = 1, .min_p = 0, .seed = 1},
      {.temperature = 1.2F, .top_p = 1, .min_p = 0, .repeat_penalty = 1.1F, .seed = 2, .frequency_penalty = 0.1F}};
  for (const SamplerOptions& sampling : samplers) {
    CopyRig plain, drafting;
    const Turn expected = plain.run({}, 300, sampling), actual = drafting.run(by_lookup, 300, sampling);
    CHECK((actual.tokens == expected.tokens));
    CHECK((expected.ending.draft_tokens == 0 && plain.backend.passes == 299 && actual.decoded_tokens == 299));
    CHECK(actual.ending.accepted_tokens > 60);
    CHECK(actual.ending.accepted_tokens < actual.ending.draft_tokens);
    CHECK(drafting.backend.passes == 299 - actual.ending.accepted_tokens);
    CHECK(actual.decode_traffic.bytes() == drafting.backend.passes + actual.ending.draft_tokens);
  }
}

TEST_CASE("text that does not repeat, gets next to no drafts, and a dear batch none") {
  CHECK(CopyRig(2000, 1).run(by_lookup, 1900).ending.draft_tokens < 10);
  CHECK(CopyRig().run(speculate_by_lookup(linear_costs(0.98F)), 300).ending.draft_tokens == 0);
}

TEST_CASE("a drafter that has fallen behind is asked once going without it has cost as much as catching up") {
  struct Behind final : Drafter {
    explicit Behind(float cost) : left(cost) {}
    std::optional<DraftToken> propose(std::span<const Token> /*text*/, size_t /*drafted*/) override {
      left = 0;
      return DraftToken{1, 1};
    }
    float catch_up_cost(size_t /*text_size*/) const override { return left; }
    float left;
  };
  const auto passes_without_drafts = [](float cost) {
    Sampler sampler({}, copier_vocabulary, {});
    const auto make = [cost](const DraftedAnswer&) { return std::make_unique<Behind>(cost); };
    Speculator speculator({{make}, linear_costs(0)}, {1, 0, sampler}, 100);
    Tokens text{1};
    while (speculator.next_pass(text, {.room = 2}).size() == 1) text.push_back(1);
    text.insert(text.end(), {1, 1});
    CHECK(speculator.next_pass(text, {.room = 2}).size() == 2);
    return text.size() - 3;
  };
  CHECK(passes_without_drafts(0) == 0);
  CHECK(passes_without_drafts(15) == 16);  // each would have gained a token, and costs carry a margin of a tenth
}

TEST_CASE("the chance of a draft token follows how its like have fared") {
  const auto chance_after = [](bool fourth_repeats) {
    Tokens text;
    for (Token round = 0; round < 50; ++round) {
      text.insert(text.end(), {1, 2, 3, fourth_repeats ? 4 : 300 + round, 100 + round, 200 + round});
    }
    text.insert(text.end(), {1, 2, 3});
    return PromptLookup(0).propose(text, 0).value().chance;
  };
  CHECK(chance_after(true) > 0.9F);
  CHECK((chance_after(false) > 0 && chance_after(false) < 0.1F));
}

TEST_CASE("an answer ends at the same token, wherever in a batch its end falls") {
  const Tokens whole = CopyRig(400, 1000).run({}, 100).tokens;
  for (size_t length = 56; length < 66; ++length) {
    const Tokens expected(whole.begin(), whole.begin() + length);
    CopyRig limited(400, 1000);
    const Turn by_limit = limited.run(by_lookup, length);
    CHECK((by_limit.tokens == expected && by_limit.ending.reason == StopReason::token_limit &&
           by_limit.ending.accepted_tokens > 0));
    CHECK(limited.decoder.position() == copy_distance + length - 1);

    const Turn by_context = CopyRig(copy_distance + length - 1, 1000).run(by_lookup, SIZE_MAX);
    CHECK((by_context.tokens == expected && by_context.ending.reason == StopReason::context_full));
  }
  for (size_t length = 25; length < 35; ++length) {
    CopyRig rig(400, SIZE_MAX);
    rig.prompt[length] = '.';
    rig.model.documents["config.json"] = R"({"eos_token_id": 46})";
    const Turn ended = rig.run(by_lookup, 100);
    CHECK((ended.tokens == Tokens(rig.prompt.begin(), rig.prompt.begin() + length)));
    CHECK((ended.ending.reason == StopReason::end_of_text && ended.ending.accepted_tokens > 0));
    CHECK(rig.decoder.position() == copy_distance + length);
  }
}

TEST_CASE("a session answers the same with drafts: interrupted, from its cache, and under a schema") {
  const auto converse = [](const Speculation& speculation, size_t stop_after) {
    CopyRig rig;
    Session session(rig.model, rig.tokenizer, rig.decoder, speculation);
    ChatPrompt prompt{.tokens = rig.prompt};
    for (size_t round = 0; round < 3; ++round) {
      if (round == 2) prompt.grammar = compile_json_schema(R"({"type": "string", "pattern": "^[a-y]{100}$"})");
      std::string answer;
      const Turn turn = session.answer(
          prompt, {.sampling = {.seed = round}, .max_tokens = 90}, [&](const Reply& piece) { answer += piece.content; },
          [&] { return round == 0 && answer.size() == stop_after; });
      CHECK(answer.size() == (round == 0 ? stop_after : 90));
      CHECK(turn.ending.cached_tokens == (round == 0 ? 0 : prompt.tokens.size() - 1));
      CHECK((turn.ending.accepted_tokens > 0) == speculation.is_on());
      prompt.tokens.insert(prompt.tokens.end(), turn.tokens.begin(), turn.tokens.end());
    }
    return prompt.tokens;
  };
  for (size_t stop_after = 50; stop_after < 58; ++stop_after)
    CHECK((converse(by_lookup, stop_after) == converse({}, stop_after)));
}

TEST_CASE("speculation on a packed model gives a single token's logits but for rounding, and allocates nothing") {
  const TemporaryFolder folder;
  write_tiny_model(folder.path() / "source", {});
  const Model model = pack_tiny_model(folder.path() / "source", folder.path() / "packed");
  const size_t at_start = allocation_count();
  cpu::Team team(cpu::choose_kernels("auto"), 1);
  cpu::Device device(team, model, {.context = 128, .sequences = 2}, 16);
  Decoder plain(model.config, device, 0), drafting(model.config, device, 1);
  Tokens text = random_letters(50, 2);
  plain.prefill(text);
  drafting.prefill(text);
  text.resize(100);
  std::copy_n(text.begin(), 50, text.begin() + 50);
  text[80] = '.';
  const size_t width = model.config.vocabulary;
  const Buffer<float> logits(longest_pass * width);
  Sampler sampler({}, width, {});
  Speculator speculator(by_lookup, {50, 1, sampler}, text.size());
  const size_t ready = allocation_count();
  double worst = 0;
  size_t accepted = 0;
  for (size_t position = 50; position < text.size();) {
    const std::span<const Token> pass = speculator.next_pass(std::span(text).first(position + 1), {longest_pass});
    drafting.feed(pass, Reading::selected, logits.span().first(pass.size() * width));
    const size_t kept = std::ranges::mismatch(pass, std::span(text).subspan(position)).in1 - pass.begin();
    for (size_t row = 0; row < kept; ++row) {
      worst = std::max(worst, relative_error(logits.span().subspan(row * width, width), plain.decode(pass[row])));
    }
    position = drafting.state().truncate(position + kept);
    accepted += kept - 1;
  }
  const size_t at_end = allocation_count();
  CHECK((ready > at_start && at_end == ready));
  CHECK(worst < 0.15);  // rounding also tips rows over their threshold
  CHECK(accepted > 20);
}

TEST_CASE("a stop string ends an answer at the same text and log-probabilities, wherever in a pass it falls") {
  const std::string whole = CopyRig(400, 1000).run({}, 100).reply.content;
  for (size_t start = 20; start < 32; ++start) {
    const GenerationOptions options{
        .sampling = {.temperature = 0}, .stops = {whole.substr(start, 6)}, .top_logprobs = 2};
    const Turn turn = CopyRig(400, 1000).run(by_lookup, options), plain = CopyRig(400, 1000).run({}, options);
    CHECK((turn.reply.content == whole.substr(0, start) && turn.ending.reason == StopReason::stop_string));
    CHECK((turn.ending.tokens == start + 6 && turn.ending.accepted_tokens > 0));
    REQUIRE((turn.logprobs.size() == start && plain.logprobs.size() == start));
    for (size_t i = 0; i < start; ++i) CHECK(turn.logprobs[i].top[1].value == plain.logprobs[i].top[1].value);
  }
}

}  // namespace
}  // namespace hotrow::test
