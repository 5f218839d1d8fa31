#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <random>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/model/model.h"
#include "scheduler/serving/batcher.h"
#include "tests/support/drafts.h"
#include "tests/support/hashed_cache.h"
#include "tests/support/helpers.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

using namespace serving;
using namespace std::chrono_literals;

constexpr size_t vocabulary = 256;
constexpr size_t hidden_width = 2;  // a token, and its position
constexpr Token poison = '#';

// Each position holds a hash of its sequence so far, and of which kernels made it. The next token is a letter that
// depends on all of that, so any wrong, stale or differently computed position changes the answer.
class HashingBackend final : public Backend {
 public:
  explicit HashingBackend(CacheLayout layout) : pages_(std::move(layout)) {}

  KvCache& cache() const override { return pages_.cache; }
  size_t max_batch() const override { return streams ? 1000 : 100; }
  bool streams_weights() const override { return streams; }
  Traffic traffic() const override { return {}; }

  void run(const Batch& batch) override {
    if (broken) throw Error("the device fell off", "put it back");
    const size_t count = batch.tokens.size(), first_logits = count - batch.logits.size() / vocabulary;
    REQUIRE(count <= max_batch());
    uint64_t kernel = batch.reading == Reading::selected ? 1 : count < min_prefill ? 2 : 3;
    if (rounds_by_batch && batch.reading == Reading::selected) {
      for (const Token token : batch.tokens) kernel = kernel * 257 + token;
    }
    (batch.reading == Reading::selected ? decodes : prefills).push_back(count);
    std::fill(batch.logits.begin(), batch.logits.end(), 0.F);
    const std::vector<uint64_t> hashes = pages_.run(batch, kernel);
    for (size_t i = first_logits; i < count; ++i) {
      batch.logits[(i - first_logits) * vocabulary + 'a' + (hashes[i] >> 32) % letters] =
          batch.tokens[i] == poison ? NAN : 1;
    }
    for (size_t i = 0; i < batch.hidden.size() / hidden_width; ++i) {
      batch.hidden[hidden_width * i] = static_cast<float>(batch.tokens[i]);
      batch.hidden[hidden_width * i + 1] = static_cast<float>((batch.place(i).position + is_head) % 256);
    }
    for (size_t i = 0; i < batch.earlier_hidden.size() / hidden_width; ++i) {
      const auto [sequence, position] = batch.place(i);
      REQUIRE(batch.earlier_hidden[hidden_width * i + 1] == static_cast<float>(position % 256));
      if (position > 0)
        REQUIRE(batch.earlier_hidden[hidden_width * i] ==
                static_cast<float>(cache().sequence(sequence).tokens()[position - 1]));
    }
  }

  std::vector<size_t> prefills, decodes;  // the size of each batch
  bool broken = false;
  bool streams = false;
  bool is_head = false;  // it checks that each hidden state is that of the token before
  size_t letters = 26;
  bool rounds_by_batch = false;  // a decoded position also depends on the other tokens of its batch

 private:
  mutable HashedCache pages_;
};

const TokenRules& byte_rules() {
  static const Tokenizer tokenizer = Tokenizer::from_json(tiny_tokenizer(), "tiny");
  static const TokenRules rules = [] {
    Model model;
    model.config.vocabulary = vocabulary;
    return TokenRules(model, tokenizer);
  }();
  return rules;
}

// Always sure that the text goes on with the letter a.
Speculation drafting_a() {
  struct LetterA final : Drafter {
    std::optional<DraftToken> propose(std::span<const Token> /*text*/, size_t /*drafted*/) override {
      return DraftToken{'a', 1};
    }
  };
  return {{[](const DraftedAnswer& /*answer*/) { return std::make_unique<LetterA>(); }}, linear_costs(0.05F)};
}

struct Outcome {
  std::string text;
  size_t cached = 0;
};

struct Rig {
  explicit Rig(CacheLayout layout, Speculation speculation = {})
      : backend(std::move(layout)), queue(8), batcher(backend, byte_rules(), std::move(speculation), queue) {}
  Rig(CacheLayout layout, CacheLayout drafters, bool is_head)
      : backend(std::move(layout)),
        drafter(std::in_place, std::move(drafters)),
        drafted(std::in_place, backend, vocabulary, *drafter, bare_drafter(vocabulary, is_head, hidden_width)),
        queue(8),
        batcher(*drafted, byte_rules(), speculate_by_model(*drafted), queue) {
    drafter->is_head = is_head;
  }
  explicit Rig(size_t slots) : Rig(bare_layout({.context = 2000, .sequences = slots})) {}

  std::unique_ptr<Queue::Ticket> submit(const std::string& prompt, size_t tokens, Reuse reuse = Reuse::prefilled) {
    return submit_as(0, prompt, tokens, 1, reuse);
  }

  std::unique_ptr<Queue::Ticket> submit_as(Owner owner, const std::string& prompt, size_t tokens, size_t answers = 1,
                                           Reuse reuse = Reuse::prefilled) {
    return queue.submit({.prompts = {{.tokens = {prompt.begin(), prompt.end()}}},
                         .answers_each = answers,
                         .options = {.sampling = {.temperature = 0}, .max_tokens = tokens},
                         .reuse = reuse,
                         .owner = owner});
  }

  void steps(size_t count) {
    for (; count > 0; --count) batcher.step();
  }

  Outcome finish(Queue::Ticket& ticket) {
    Outcome outcome;
    while (!ticket.finished()) {
      batcher.step();
      for (const Piece& piece : ticket.collect(0ms)) {
        outcome.text += piece.reply.content;
        if (piece.ending) outcome.cached = piece.ending->cached_tokens;
      }
    }
    batcher.step();
    return outcome;
  }

  Outcome answer(const std::string& prompt, size_t tokens, Reuse reuse = Reuse::prefilled) {
    return finish(*submit(prompt, tokens, reuse));
  }

  HashingBackend backend;
  std::optional<HashingBackend> drafter;
  std::optional<FollowedBackend> drafted;
  Queue queue;
  Batcher batcher;
};

std::string alone(const std::string& prompt, size_t tokens) { return Rig(1).answer(prompt, tokens).text; }

std::string random_text(size_t size, unsigned seed) {
  std::string text;
  for (const Token token : random_tokens(size, 26, seed)) text += static_cast<char>('A' + token);
  return text;
}

TEST_CASE("when the KV pool is full, answers wait or are computed again, and none is cut short or changed") {
  for (const size_t window : {size_t{0}, size_t{100}, recurrent_layer}) {
    Rig rig(bare_layout({.context = 1000, .sequences = 4, .pool_tokens = 1000}, {0, window}));
    std::mt19937 random(2);
    const std::string system = random_text(300, 0);
    for (unsigned round = 0; round < 8; ++round) {
      std::vector<std::tuple<std::unique_ptr<Queue::Ticket>, std::string, size_t>> open;
      for (unsigned i = 0; i < 6; ++i) {
        const std::string prompt = system.substr(0, random() % 300) + random_text(20 + random() % 300, 9 * round + i);
        const size_t tokens = 1 + random() % 350;
        open.emplace_back(rig.submit(prompt, tokens), prompt, tokens);
        rig.steps(random() % 30);
      }
      for (auto& [ticket, prompt, tokens] : open) CHECK(rig.finish(*ticket).text == alone(prompt, tokens));
      while (rig.batcher.settle()) {
      }
    }
    CHECK(rig.queue.statistics().suspensions > 0);
  }
}

TEST_CASE("cached pages make room for the whole of a streamed prompt's long batch") {
  Rig rig(bare_layout({.context = 1000, .sequences = 2, .pool_tokens = 1000}));
  rig.backend.streams = true;
  for (const unsigned seed : {1, 2, 3}) {
    const std::string prompt = random_text(900, seed);
    CHECK(rig.answer(prompt, 5).text == alone(prompt, 5));
  }
  CHECK(rig.backend.prefills == std::vector<size_t>(3, 900));
}

TEST_CASE("answers to one long prompt run together in a pool that holds it only once") {
  Rig rig(bare_layout({.context = 1400, .sequences = 4, .pool_tokens = 1400}));
  rig.finish(*rig.submit_as(0, random_text(900, 1), 10, 4));
  CHECK(std::ranges::max(rig.backend.decodes) == 4);
  CHECK(rig.queue.statistics().prefilled_tokens < 1000);
}

TEST_CASE("a second turn on a windowed model prefills only the last answer and the new text") {
  Rig rig(bare_layout({.context = 4000, .sequences = 2}, {64}));
  const std::string first = random_text(900, 1);
  rig.answer(first + "<think>", 600, Reuse::all);
  const std::string second = first + random_text(700, 2);  // the template has dropped the reasoning
  const Outcome outcome = rig.answer(second, 10);
  CHECK(outcome.cached == first.size());
  CHECK(outcome.text == alone(second, 10));
}

TEST_CASE("on a recurrent model, a second turn and further answers prefill little, and match a fresh run") {
  Rig rig(bare_layout({.context = 4000, .sequences = 4}, {recurrent_layer}));
  const std::string first = random_text(900, 1), opening = "<think>";
  rig.finish(*rig.submit_as(0, first + opening, 200, 3));
  CHECK(rig.queue.statistics().prefilled_tokens == first.size() + opening.size() + 2 * min_prefill);

  const std::string second = first + random_text(700, 2);  // the template has dropped the reasoning
  const Outcome outcome = rig.answer(second, 100);
  CHECK(outcome.cached == first.size() + opening.size() - min_prefill);
  CHECK(outcome.text == alone(second, 100));

  while (rig.batcher.settle()) {
  }
  const std::string third = second + outcome.text + random_text(50, 3);
  const Outcome settled = rig.answer(third, 10);
  CHECK(settled.cached == second.size() + 99);
  CHECK(settled.text == alone(third, 10));
}

TEST_CASE("an answer that outgrows LongRoPE's short factors is prefilled again, and shares no pages with short ones") {
  const auto layout = [] { return bare_layout({.context = 2000, .sequences = 2}, {0}, 200); };
  const std::string prompt = random_text(190, 1);
  Rig rig(layout());
  const std::string text = rig.answer(prompt, 30).text;
  CHECK(text.substr(0, 11) == alone(prompt, 11));
  CHECK(text.substr(11) != alone(prompt, 30).substr(11));
  CHECK(rig.backend.cache().sequence(0).has_long_rope());
  CHECK(rig.answer(prompt, 5).cached == 0);
  const std::string longer = prompt + random_text(50, 2);
  CHECK(rig.answer(longer, 5).text == Rig(layout()).answer(longer, 5).text);
}

TEST_CASE("any mix of requests, shared prefixes and departures gives each answer what it would get alone") {
  size_t layer = 0;
  SUBCASE("with attention") {}
  SUBCASE("with recurrent state") { layer = recurrent_layer; }
  std::mt19937 random(1);
  Rig rig(bare_layout({.context = 2000, .sequences = 3}, {layer}));
  std::vector<std::string> known = {"the first prompt"};
  size_t cached = 0;
  for (int round = 0; round < 60; ++round) {
    std::vector<std::pair<std::string, std::unique_ptr<Queue::Ticket>>> asked;
    for (size_t n = 1 + random() % 6; n > 0; --n) {
      const std::string& earlier = known[random() % known.size()];
      std::string prompt = earlier.substr(0, random() % 2 == 0 ? 600 : min_prefill + random() % earlier.size());
      prompt.append(random() % 3 * (random() % 70), static_cast<char>('A' + random() % 3));
      asked.emplace_back(prompt, rig.submit(prompt, 9, random() % 4 == 0 ? Reuse::all : Reuse::prefilled));
      if (random() % 2 == 0) rig.batcher.step();
      if (random() % 5 == 0) asked.pop_back();
    }
    for (const auto& [prompt, ticket] : asked) {
      const Outcome outcome = rig.finish(*ticket);
      if (ticket->job().reuse == Reuse::prefilled) CHECK(outcome.text == alone(prompt, 9));
      known.push_back(prompt + outcome.text);
      cached += outcome.cached;
    }
    for (size_t n = random() % 3; n > 0; --n) rig.batcher.settle();
  }
  CHECK(cached > (layer == recurrent_layer ? 1000 : 5000));
}

TEST_CASE("answers decode in one batch, and go on while a long prompt is prefilled") {
  Rig rig(4);
  const auto a = rig.submit("first", 99), b = rig.submit("second", 99), c = rig.submit("third", 99);
  rig.batcher.step();
  const auto long_one = rig.submit(std::string(660, 'x'), 1);
  for (int i = 0; i < 10; ++i) rig.batcher.step();
  CHECK(rig.backend.decodes == std::vector<size_t>(11, 3));
  CHECK(rig.backend.prefills == std::vector<size_t>{16, 66, 66, 66, 66, 66, 66, 66, 66, 66, 66});
}

TEST_CASE("a short prompt does not wait for a long one") {
  Rig rig(2);
  const auto long_one = rig.submit(std::string(900, 'x'), 1), short_one = rig.submit("short", 1);
  rig.batcher.step();
  CHECK(short_one->collect(0ms).size() == 1);
}

TEST_CASE("prompts that arrive together prefill what they share once") {
  Rig rig(3);
  const std::string start(300, 's');
  const auto a = rig.submit(start + std::string(20, 'a'), 2), b = rig.submit(start + std::string(20, 'b'), 2),
             c = rig.submit(start + std::string(20, 'c'), 2);
  CHECK(rig.finish(*c).cached == 300);
  CHECK(rig.queue.statistics().prefilled_tokens == 360);
}

TEST_CASE("a job's answers decode in the same batches whether or not their prompt is cached") {
  Rig rig(3);
  for (int repeat = 0; repeat < 2; ++repeat) {
    rig.finish(*rig.queue.submit({.prompts = {{.tokens = std::vector<Token>(150, 'p')}},
                                  .answers_each = 5,
                                  .options = {.max_tokens = 3},
                                  .reuse = Reuse::prefilled}));
    CHECK(std::exchange(rig.backend.decodes, {}) == std::vector<size_t>{3, 3, 2, 2});
  }
}

TEST_CASE("two conversations with one system message keep a slot each") {
  Rig rig(2);
  const std::string start(100, 's'), first = start + std::string(50, 'a'), second = start + std::string(50, 'b');
  rig.answer(first, 2);
  CHECK(rig.answer(second, 2).cached == 100);
  CHECK(rig.answer(second + "and some more", 2).cached >= 150);
  CHECK(rig.answer(first + "and some more", 2).cached >= 150);
}

TEST_CASE("a decoded answer is reused at once by a job that allows it, and by others after idle time") {
  const std::string prompt(50, 'p'), next = prompt + alone(prompt, 40) + "and some more";
  const auto cached = [&](Reuse reuse, bool idle) {
    Rig rig(1);
    rig.answer(prompt, 40);
    while (idle && rig.batcher.settle()) continue;
    return rig.answer(next, 1, reuse).cached;
  };
  CHECK(cached(Reuse::all, false) == 89);
  CHECK(cached(Reuse::prefilled, false) == 50);
  CHECK(cached(Reuse::prefilled, true) == 89);
  CHECK(cached(Reuse::none, true) == 0);
}

TEST_CASE("an owner neither reuses nor waits for what another sent") {
  const std::string secret(300, 's');
  for (const size_t slots : {1, 3}) {
    Rig rig(slots);
    rig.finish(*rig.submit_as(1, secret, 2));
    CHECK(rig.finish(*rig.submit_as(2, secret, 2)).cached == 0);
    CHECK(rig.finish(*rig.submit_as(2, secret, 2)).cached == 300 - min_prefill);
  }
  // What the second owner can observe is the same whether its guess is right or wrong.
  const auto batches = [&](char guess) {
    Rig rig(2);
    const auto first = rig.submit_as(1, secret, 2), second = rig.submit_as(2, std::string(300, guess), 2);
    CHECK(rig.finish(*second).cached == 0);
    return rig.backend.prefills;
  };
  CHECK(batches('s') == batches('t'));
}

TEST_CASE("an owner's statistics count only its own jobs, and a full queue does not shut it out") {
  Rig rig(2);
  std::vector<std::unique_ptr<Queue::Ticket>> others;
  while (auto ticket = rig.submit_as(1, "another's prompt", 999)) others.push_back(std::move(ticket));
  const auto own = rig.submit_as(2, "my own prompt", 3);
  REQUIRE(own);
  CHECK(!rig.submit_as(2, "and one more", 3));
  rig.finish(*own);
  const Statistics seen = rig.queue.statistics(2);
  CHECK(std::tuple(seen.running, seen.waiting, seen.prefilled_tokens, seen.sampled_tokens) == std::tuple(0, 0, 13, 3));
  CHECK(rig.queue.statistics().sampled_tokens == 3 + rig.queue.statistics(1).sampled_tokens);
}

TEST_CASE("behind any one job, a 1-token job is answered in the next step, and the other's text stays as it was") {
  for (const size_t slots : {1, 2, 4}) {
    for (const auto& [prompt_size, answers] : {std::pair(20, 1), {20, 32}, {1500, 1}, {1500, 5}}) {
      for (const Owner owner : {0, 1}) {
        const std::string prompt(prompt_size, 'p');
        Rig rig(slots);
        const auto big = rig.submit_as(0, prompt, 60, answers);
        for (const size_t delay : {1, 5, 20}) {
          rig.steps(delay);
          const auto small = rig.submit_as(owner, "a short question", 1);
          rig.steps(1);
          CHECK(small->collect(0ms).size() == 1);
        }
        while (rig.batcher.step()) continue;
        std::vector<std::string> texts(answers);
        for (const Piece& piece : big->collect(0ms)) texts[piece.answer] += piece.reply.content;
        CHECK(texts == std::vector(answers, alone(prompt, 60)));
      }
    }
  }
}

TEST_CASE("with one slot, a resumed answer that must repeat is decoded again singly, and another is prefilled") {
  for (const Reuse reuse : {Reuse::prefilled, Reuse::none, Reuse::all}) {
    Rig rig(1);
    const auto suspended = rig.submit(std::string(20, 'p'), 100, reuse);
    rig.steps(30);
    rig.answer("a short question", 1);
    CHECK(rig.finish(*suspended).text.size() == 100);
    CHECK(rig.backend.prefills == std::vector<size_t>{20, 16, reuse == Reuse::all ? 50U : 20U});
    CHECK(rig.backend.decodes == std::vector<size_t>(reuse == Reuse::all ? 99 : 129, 1));
  }
}

TEST_CASE("long jobs share the slots evenly by owner, then by job, and do not displace each other's last answer") {
  Rig rig(4);
  const auto first = rig.submit_as(0, "the first prompt", 999, 32);
  rig.steps(3);
  const auto second = rig.submit_as(0, "the second prompt", 999), third = rig.submit_as(1, "the third one", 999, 32);
  rig.steps(3);
  CHECK(rig.queue.statistics(1).running == 2);
  CHECK(!second->collect(0ms).empty());
  const uint64_t suspensions = rig.queue.statistics().suspensions;
  const auto fourth = rig.submit_as(0, "the fourth prompt", 999);
  rig.steps(50);
  CHECK(fourth->collect(0ms).empty());
  CHECK(rig.queue.statistics().suspensions == suspensions);
}

TEST_CASE("an endless run of short jobs does not starve a long one") {
  for (const size_t slots : {1, 3}) {
    for (const size_t gap : {1, 7}) {
      Rig rig(slots);
      const auto big = rig.submit_as(0, std::string(400, 'p'), 200, slots);
      std::vector<std::unique_ptr<Queue::Ticket>> small;
      for (size_t endings = 0; endings < slots;) {
        REQUIRE(small.size() < 3000);
        small.push_back(rig.submit("a short question", 1));
        rig.steps(gap);
        for (const Piece& piece : big->collect(0ms)) endings += piece.ending ? 1 : 0;
      }
    }
  }
}

TEST_CASE("a broken logit fails only its own job") {
  Rig rig(2);
  const auto good = rig.submit("a good prompt", 5), bad = rig.submit({'a', poison}, 5);
  CHECK(rig.finish(*good).text == alone("a good prompt", 5));
  CHECK(contains(error_of([&] { rig.finish(*bad); }), "nan"));
}

TEST_CASE("a backend's failure reaches running, waiting and later jobs") {
  Rig rig(1);
  rig.backend.broken = true;
  const auto running = rig.submit("one", 5), waiting = rig.submit("two", 5);
  auto client = std::async(std::launch::async, [&] { return error_of([&] { running->collect(60s); }); });
  CHECK(contains(error_of([&] { rig.batcher.run(); }), "fell off"));
  CHECK(contains(client.get(), "fell off"));
  CHECK(contains(error_of([&] { waiting->collect(0ms); }), "fell off"));
  CHECK(contains(error_of([&] { rig.submit("three", 5); }), "fell off"));
}

// With two letters, half of any drafter's first tokens are right.
template <class... Arguments>
std::unique_ptr<Rig> two_letter_rig(Arguments... arguments) {
  auto rig = std::make_unique<Rig>(std::move(arguments)...);
  rig->backend.letters = 2;
  if (rig->drafter) rig->drafter->letters = 2;
  return rig;
}

// With drafting_a(), then a model that has a window, a recurrent one, and a head.
std::vector<std::unique_ptr<Rig>> rigs_with_each_drafter(const CacheLayout& layout) {
  Capacity capacity = layout.capacity;
  capacity.draft_states = capacity.sequences * usual_draft_states;
  std::vector<std::unique_ptr<Rig>> rigs;
  rigs.push_back(two_letter_rig(layout, drafting_a()));
  rigs.push_back(two_letter_rig(layout, bare_layout(capacity, {0, 30}), false));
  rigs.push_back(two_letter_rig(layout, bare_layout(capacity, {0, recurrent_layer}), false));
  rigs.push_back(two_letter_rig(layout, bare_layout(capacity), true));
  return rigs;
}

void check_drafts_under_load(Rig& rig, const CacheLayout& alone) {
  std::mt19937 random(3);
  for (unsigned round = 0; round < 20; ++round) {
    std::vector<std::tuple<std::unique_ptr<Queue::Ticket>, std::string, size_t>> open;
    for (size_t n = 1 + random() % 3; n > 0; --n) {
      const std::string prompt = random_text(60, 0) + random_text(1 + random() % 200, round);
      const size_t tokens = 1 + random() % 500;
      open.emplace_back(rig.submit(prompt, tokens), prompt, tokens);
      rig.steps(random() % 60);
    }
    for (auto& [ticket, prompt, tokens] : open)
      CHECK(rig.finish(*ticket).text == two_letter_rig(alone)->answer(prompt, tokens).text);
  }
  const Statistics counted = rig.queue.statistics();
  CHECK((counted.suspensions > 0 && counted.draft_tokens > counted.accepted_tokens));
  CHECK(counted.accepted_tokens > counted.sampled_tokens / 4);
}

TEST_CASE(
    "drafts change no answer: in a full pool, behind a window, in a recurrent model, across LongRoPE's limit and at "
    "the context's end") {
  for (const size_t window : {size_t{20}, recurrent_layer}) {
    const auto layout = [&](size_t slots) {
      return bare_layout({.context = 512, .sequences = slots, .pool_tokens = 512, .draft_states = usual_draft_states},
                         {0, window}, 200);
    };
    for (const auto& rig : rigs_with_each_drafter(layout(3))) check_drafts_under_load(*rig, layout(1));
  }
}

TEST_CASE("with drafts and one slot, an answer repeats when it is cached and when it is suspended") {
  const std::string prompt = random_text(50, 1);
  for (const auto& rig : rigs_with_each_drafter(bare_layout({.context = 2000}))) {
    rig->backend.rounds_by_batch = true;
    if (rig->drafter) rig->drafter->rounds_by_batch = true;
    const std::string first = rig->answer(prompt, 150).text;
    const Outcome again = rig->answer(prompt, 150);
    CHECK((again.text == first && again.cached > 0));
    for (const size_t delay : {1, 10, 25}) {
      const auto suspended = rig->submit(prompt, 150);
      for (int times = 0; times < 2; ++times) {
        rig->steps(delay);
        rig->answer("a short question", 1);
      }
      CHECK(rig->finish(*suspended).text == first);
    }
    CHECK(rig->queue.statistics().suspensions == 6);
  }
}

TEST_CASE("a drafter prefills with a request that runs alone, and otherwise catches up in steps when it is asked") {
  const CacheLayout layout = bare_layout({.context = 2000, .sequences = 2});
  const auto prefilled = [](const Rig& rig) {
    return std::reduce(rig.drafter->prefills.begin(), rig.drafter->prefills.end());
  };
  const auto alone = two_letter_rig(layout, layout, false), shared = two_letter_rig(layout, layout, false);
  alone->answer(random_text(600, 1), 1);
  CHECK(prefilled(*alone) == 600);
  const auto other = shared->submit("a", 1000), brief = shared->submit(random_text(600, 1), 1);
  shared->finish(*brief);
  CHECK(prefilled(*shared) == 0);
  const auto longer = shared->submit(random_text(600, 1), 50);
  size_t most_in_a_step = 0;
  for (size_t step = 0; step < 10; ++step) {
    const size_t before = prefilled(*shared);
    shared->steps(1);
    most_in_a_step = std::max(most_in_a_step, prefilled(*shared) - before);
  }
  CHECK((prefilled(*shared) > 600 && most_in_a_step == 256));
}

TEST_CASE("answers share a batch's room for draft tokens, and take it only while it is cheap") {
  const auto first_batch = [](size_t answers, const PassCosts& costs) {
    Speculation speculation = drafting_a();
    speculation.costs = costs;
    const auto rig = two_letter_rig(bare_layout({.context = 2000, .sequences = 4}), speculation);
    const auto ticket = rig->submit_as(0, "a prompt", 99, answers);
    rig->steps(4);
    return rig->backend.decodes.back();
  };
  CHECK(first_batch(1, linear_costs(0.05F)) == longest_pass);
  CHECK(first_batch(4, linear_costs(0.05F)) == most_drafted_batch);
  CHECK(first_batch(1, linear_costs(0.8F)) > 1);
  CHECK(first_batch(4, linear_costs(0.8F)) == 4);
}

}  // namespace
}  // namespace hotrow::test
