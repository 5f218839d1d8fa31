#include <doctest/doctest.h>

#include <map>
#include <random>

#include "runtime/base/units.h"
#include "tests/support/hashed_cache.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

// Returns the hash of the last token.
uint64_t extend(HashedCache& device, size_t sequence, std::span<const Token> tokens, size_t batch = 100) {
  uint64_t hash = 0;
  for (; !tokens.empty(); tokens = tokens.subspan(std::min(batch, tokens.size()))) {
    hash = device
               .run({.tokens = tokens.first(std::min(batch, tokens.size())),
                     .position = device.cache.sequence(sequence).size(),
                     .sequence = sequence})
               .back();
  }
  return hash;
}

uint64_t hash_of_tokens(std::span<const Token> tokens) {
  uint64_t hash = 0;
  for (const Token token : tokens) hash = (hash + 4 * token) * 0x9E3779B97F4A7C15;
  return hash;
}

size_t pages_in_use(const KvCache& cache, size_t group) {
  return cache.layout().groups[group].pages - cache.pool(group).free_pages();
}

bool counts_its_owners(const KvCache& cache, size_t group) {
  std::map<Page, size_t> owners;
  for (size_t sequence = 0; sequence < cache.layout().capacity.sequences; ++sequence) {
    for (const Page page : cache.sequence(sequence).pages(group)) ++owners[page];
  }
  owners.erase(no_page);
  return owners.size() == pages_in_use(cache, group) &&
         std::ranges::all_of(owners, [&](auto entry) { return cache.pool(group).owners(entry.first) == entry.second; });
}

bool counts_its_states(const KvCache& cache) {
  std::map<Page, size_t> owners;
  for (size_t sequence = 0; sequence < cache.layout().capacity.sequences; ++sequence) {
    const RecurrentState& held = cache.sequence(sequence).recurrent();
    ++owners[held.current()];
    for (const RecurrentState::Snapshot& snapshot : held.snapshots()) ++owners[snapshot.state];
  }
  owners.erase(no_page);
  const PagePool& pool = cache.state_pool();
  return owners.size() + pool.free_pages() == cache.layout().states() &&
         std::ranges::all_of(owners, [&](auto entry) { return pool.owners(entry.first) == entry.second; });
}

}  // namespace

TEST_CASE("under any mix of growth, forks, cuts and checkpoints, a sequence reads just its own past") {
  for (const std::vector<size_t>& windows :
       {std::vector<size_t>{0}, {0, 70}, {200, 5, 0}, {64}, {recurrent_layer}, {recurrent_layer, 70}}) {
    CAPTURE(windows.size());
    constexpr size_t context = 2500, sequences = 4;
    HashedCache device(bare_layout({.context = context, .sequences = sequences, .pool_tokens = 3000}, windows));
    KvCache& cache = device.cache;
    std::mt19937 random(1);
    size_t refusals = 0, resumed_behind = 0;
    for (unsigned step = 0; step < 1500; ++step) {
      const size_t index = random() % sequences, action = random() % 16;
      SequenceState& state = cache.sequence(index);
      const SequenceState& source = action == 0 ? cache.sequence(random() % sequences) : state;
      if (action <= 1) {
        const std::vector<Token> before(source.tokens().begin(), source.tokens().end());
        const size_t wanted = random() % (before.size() + 1);
        const size_t reached = action == 0 ? state.fork(source, wanted) : state.truncate(wanted);
        REQUIRE(reached <= wanted);
        REQUIRE(std::ranges::equal(state.tokens(), std::span(before).first(reached)));
        if (windows == std::vector<size_t>{0}) REQUIRE(reached == wanted);
        if (reached > 0 && reached + 300 < before.size()) ++resumed_behind;
      } else if (action <= 4) {
        state.checkpoint(state.size() + random() % 200);
      } else {
        const size_t count = std::min<size_t>(context - state.size(), action < 8 ? 1 : 1 + random() % 300);
        const size_t wanted = cache.pages_to_append(index, count), free = cache.free_pages();
        if (count == 0 || wanted > free) {
          ++refusals;
          cache.sequence(random() % sequences).release();
          continue;
        }
        const uint64_t hash = extend(device, index, random_tokens(count, 50, step), count);
        REQUIRE(hash == hash_of_tokens(state.tokens()));
        REQUIRE(free - cache.free_pages() == wanted);
        const size_t back = std::min(state.size(), std::min(count, rewind_tokens));
        if (!cache.layout().is_recurrent()) REQUIRE(state.reachable(state.size() - back) == state.size() - back);
        REQUIRE(state.reachable(state.size()) == state.size());
      }
      REQUIRE(counts_its_states(cache));
      for (size_t group = 0; group < windows.size(); ++group) REQUIRE(counts_its_owners(cache, group));
    }
    CHECK(refusals > 0);
    CHECK(resumed_behind > 5);
    for (size_t index = 0; index < sequences; ++index) cache.sequence(index).release();
    for (size_t group = 0; group < windows.size(); ++group) CHECK(pages_in_use(cache, group) == 0);
    CHECK(cache.state_pool().free_pages() == cache.layout().states());
  }
}

TEST_CASE("a fork shares its pages, and copies only the one that it writes to") {
  HashedCache device(bare_layout({.context = 2000, .sequences = 2}));
  extend(device, 0, random_tokens(1000, 50, 1));
  CHECK(device.cache.sequence(1).fork(device.cache.sequence(0), 990) == 990);
  CHECK(pages_in_use(device.cache, 0) == 16);
  extend(device, 1, random_tokens(5, 50, 2));
  CHECK(pages_in_use(device.cache, 0) == 17);
}

TEST_CASE("a windowed layer keeps its window, and its first and latest checkpoints") {
  constexpr size_t window = 128, length = 20000;
  constexpr Token message_end = 99;
  HashedCache device(bare_layout({.context = 32768}, {0, window}));
  SequenceState& state = device.cache.sequence(0);
  std::vector<Token> prompt = random_tokens(length, 50, 1);
  for (size_t end = 1000; end < length; end += 1000) prompt[end - 1] = message_end;

  extend(device, 0, prompt);
  CHECK(pages_in_use(device.cache, 1) <= divide_up(window + rewind_tokens + 100, page_tokens) + 1);
  CHECK(state.truncate(length - 1000) == 0);

  state.checkpoint_messages(prompt, {&message_end, 1});
  extend(device, 0, prompt);
  extend(device, 0, random_tokens(3000, 50, 2), 7);
  CHECK(pages_in_use(device.cache, 1) <= 5 * (divide_up(window + rewind_tokens, page_tokens) + 1));
  for (const size_t kept : {length, length - 20, length - 1000, size_t{1000}}) CHECK(state.reachable(kept) == kept);
  CHECK(state.reachable(5000) == round_up(1000, page_tokens));
}

TEST_CASE("a recurrent sequence can go back to its first message and to the end of its prompt, from inside one batch") {
  constexpr size_t length = 1005;
  constexpr Token message_end = 99;
  HashedCache device(bare_layout({.context = 2000}, {recurrent_layer}));
  SequenceState& state = device.cache.sequence(0);
  std::vector<Token> prompt = random_tokens(length, 50, 1);
  for (size_t end = 100; end < length; end += 100) prompt[end - 1] = message_end;

  state.checkpoint_messages(prompt, {&message_end, 1});
  extend(device, 0, prompt, length);
  extend(device, 0, random_tokens(300, 50, 2), 1);
  for (const size_t kept : {length, length - 1, size_t{1000}, size_t{100}}) CHECK(state.reachable(kept) == kept);
  CHECK(state.reachable(99) == 0);
  CHECK(state.reachable(999) == 100);
  CHECK(state.truncate(length - 2) == 1000);
  const uint64_t hash = extend(device, 0, random_tokens(10, 50, 3));
  CHECK(hash == hash_of_tokens(state.tokens()));
}

TEST_CASE("the cache of Gemma 3 27B's shape takes under 4 GB for 32,768 tokens") {
  Model model;

  for (size_t layer = 1; layer <= 62; ++layer) {
    model.config.specs.push_back(
        {.mixer = AttentionSpec{.kv_heads = 16, .head_size = 128, .window = layer % 6 == 0 ? 0U : 1024U}});
  }
  CHECK(CacheLayout(model, {.context = 32768}).bytes() < 4e9);
}

}  // namespace hotrow::test
