#include "runtime/constraint/language.h"

#include <algorithm>
#include <deque>
#include <map>

#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

constexpr char32_t last_code = 0x10FFFF, first_surrogate = 0xD800, last_surrogate = 0xDFFF;

std::u32string characters_of(std::string_view text) {
  std::u32string codes;
  for (Character next; (next = first_character(text)).size > 0; text.remove_prefix(next.size)) codes += next.code;
  return codes;
}

}  // namespace

CharacterSet::CharacterSet(std::vector<Range> ranges) {
  std::sort(ranges.begin(), ranges.end());
  const auto add = [&](char32_t low, char32_t high) {
    if (low > high) return;
    if (ranges_.empty() || low > ranges_.back().second + 1) return ranges_.push_back({low, high});
    ranges_.back().second = std::max(ranges_.back().second, high);
  };
  for (const auto& [low, high] : ranges) add(low, std::min<char32_t>(high, first_surrogate - 1));
  for (const auto& [low, high] : ranges) add(std::max<char32_t>(low, last_surrogate + 1), std::min(high, last_code));
}

CharacterSet CharacterSet::complement() const {
  std::vector<Range> gaps;
  char32_t next = 0;
  for (const auto& [low, high] : ranges_) {
    if (low > next) gaps.emplace_back(next, low - 1);
    next = high + 1;
  }
  gaps.emplace_back(next, last_code);
  return CharacterSet(std::move(gaps));
}

CharacterSet CharacterSet::operator&(const CharacterSet& other) const {
  CharacterSet both;
  for (auto a = ranges_.begin(), b = other.ranges_.begin(); a != ranges_.end() && b != other.ranges_.end();) {
    const Range shared{std::max(a->first, b->first), std::min(a->second, b->second)};
    if (shared.first <= shared.second) both.ranges_.push_back(shared);
    ++(a->second < b->second ? a : b);
  }
  return both;
}

bool CharacterSet::contains(char32_t code) const { return !(*this & of(code)).ranges_.empty(); }

StateId Language::add_state(GrammarBuilder& budget) {
  constexpr size_t state_cost = 10;
  budget.spend(state_cost);
  edges.emplace_back();
  return static_cast<StateId>(edges.size() - 1);
}

Language Language::at_least(size_t characters, GrammarBuilder& budget) {
  Language language;
  StateId state = start;
  for (size_t i = 0; i < characters; ++i) {
    const StateId next = language.add_state(budget);
    language.edges[state] = {{CharacterSet::all(), next}};
    state = next;
  }
  language.edges[state] = {{CharacterSet::all(), state}, {std::nullopt, end}};
  return language;
}

Language Language::only(std::string_view word, GrammarBuilder& budget) {
  Language language;
  StateId state = start;
  for (const char32_t code : characters_of(word)) {
    const StateId next = language.add_state(budget);
    language.edges[state] = {{CharacterSet::of(code), next}};
    state = next;
  }
  language.edges[state] = {{std::nullopt, end}};
  return language;
}

// A trie of the words, from which every other character leads to "anything".
Language Language::all_but(std::span<const std::string> words, GrammarBuilder& budget) {
  struct Node {
    std::map<char32_t, StateId> children;
    bool is_word = false;
  };
  Language language;
  const StateId anything = language.add_state(budget);
  language.edges[anything] = {{CharacterSet::all(), anything}, {std::nullopt, end}};
  std::map<StateId, Node> trie = {{start, {}}};
  for (const std::string& word : words) {
    StateId state = start;
    for (const char32_t code : characters_of(word)) {
      const auto [child, is_new] = trie[state].children.emplace(code, start);
      if (is_new) child->second = language.add_state(budget);
      state = child->second;
    }
    trie[state].is_word = true;
  }
  for (const auto& [state, node] : trie) {
    std::vector<CharacterSet::Range> taken;
    for (const auto& [code, child] : node.children) {
      language.edges[state].push_back({CharacterSet::of(code), child});
      taken.emplace_back(code, code);
    }
    language.edges[state].push_back({CharacterSet(taken).complement(), anything});
    if (!node.is_word) language.edges[state].push_back({std::nullopt, end});
  }
  return language;
}

Language Language::without(std::string_view marker, GrammarBuilder& budget) {
  const auto codes = characters_of(marker);
  Language language;
  std::vector<StateId> matched = {start};  // by the characters of the marker that were just read
  while (matched.size() < codes.size()) matched.push_back(language.add_state(budget));
  for (size_t size = 0; size < matched.size(); ++size) {
    const CharacterSet others = CharacterSet({{codes[0], codes[0]}, {codes[size], codes[size]}}).complement();
    std::vector<Edge>& edges = language.edges[matched[size]];
    edges = {{others, start}, {std::nullopt, end}};
    if (size + 1 < matched.size()) edges.push_back({CharacterSet::of(codes[size]), matched[size + 1]});
    if (size > 0) edges.push_back({CharacterSet::of(codes[0]), matched[1]});
  }
  return language;
}

Language Language::plain_names() {
  const CharacterSet allowed({{'$', '$'}, {'-', '.'}, {'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  Language language;
  language.edges[start] = {{allowed, start}, {allowed, end}};
  return language;
}

Language Language::complement() const {
  Language other = *this;
  const auto anything = static_cast<StateId>(edges.size());
  for (StateId state = 0; state < anything; ++state) {
    if (state == end) continue;
    std::vector<Edge>& ways = other.edges[state];
    const bool ended = std::erase_if(ways, [](const Edge& edge) { return !edge.reads; }) > 0;
    std::vector<CharacterSet::Range> taken;
    for (const Edge& edge : ways)
      std::ranges::copy(edge.reads.value_or(CharacterSet()).ranges(), std::back_inserter(taken));
    ways.push_back({CharacterSet(std::move(taken)).complement(), anything});
    if (!ended) ways.push_back({std::nullopt, end});
  }
  other.edges.push_back({{CharacterSet::all(), anything}, {std::nullopt, end}});
  return other;
}

Language Language::intersect(const Language& other, GrammarBuilder& budget) const {
  using Pair = std::pair<StateId, StateId>;
  Language both;
  std::vector<Pair> pairs = {{start, start}, {end, end}};  // [state of both]
  std::map<Pair, StateId> states = {{pairs[start], start}, {pairs[end], end}};
  const auto add = [&](StateId from, std::optional<CharacterSet> reads, Pair to) {
    budget.spend(1 + (reads ? reads->ranges().size() : 0));
    if (reads && reads->ranges().empty()) return;
    const auto [found, is_new] = states.emplace(to, pairs.size());
    if (is_new) {
      pairs.push_back(to);
      both.add_state(budget);
    }
    both.edges[from].push_back({std::move(reads), found->second});
  };
  for (StateId state = 0; state < pairs.size(); ++state) {
    const auto [mine, theirs] = pairs[state];
    for (const Edge& edge : other.edges[theirs]) {
      if (!edge.reads) add(state, std::nullopt, {mine, edge.to});
    }
    for (const Edge& edge : edges[mine]) {
      if (!edge.reads) add(state, std::nullopt, {edge.to, theirs});
      budget.spend(other.edges[theirs].size());
      for (const Edge& beside : other.edges[theirs]) {
        if (!edge.reads || !beside.reads) continue;
        budget.spend(edge.reads->ranges().size() + beside.reads->ranges().size());
        add(state, *edge.reads & *beside.reads, {edge.to, beside.to});
      }
    }
  }
  return both;
}

std::vector<uint32_t> Language::distances() const {
  std::vector<std::vector<std::pair<StateId, uint32_t>>> sources(edges.size());  // with the edge's length
  for (StateId from = 0; from < edges.size(); ++from) {
    for (const Edge& edge : edges[from]) {
      if (!edge.reads || !edge.reads->ranges().empty()) sources[edge.to].emplace_back(from, edge.reads ? 1 : 0);
    }
  }
  std::vector<uint32_t> distance(edges.size(), unreachable);
  distance[end] = 0;
  for (std::deque<StateId> nearest = {end}; !nearest.empty();) {
    const StateId state = nearest.front();
    nearest.pop_front();
    for (const auto& [from, length] : sources[state]) {
      if (distance[state] + length >= distance[from]) continue;
      distance[from] = distance[state] + length;
      length == 0 ? nearest.push_front(from) : nearest.push_back(from);
    }
  }
  return distance;
}

}  // namespace hotrow
