#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/constraint/grammar.h"

// Sets of strings, as automata over characters: what a schema allows between a string's quotes.
namespace hotrow {

// Unicode scalar values, so never a surrogate.
class CharacterSet {
 public:
  using Range = std::pair<char32_t, char32_t>;  // inclusive

  CharacterSet() = default;
  explicit CharacterSet(std::vector<Range> ranges);
  static CharacterSet of(char32_t code) { return CharacterSet({{code, code}}); }
  static CharacterSet all() { return CharacterSet().complement(); }

  CharacterSet complement() const;
  CharacterSet operator&(const CharacterSet& other) const;
  bool contains(char32_t code) const;
  const std::vector<Range>& ranges() const { return ranges_; }
  bool operator<(const CharacterSet& other) const { return ranges_ < other.ranges_; }

 private:
  std::vector<Range> ranges_;  // sorted, and apart
};

struct Language {
  static constexpr StateId start = 0, end = 1;
  static constexpr uint32_t unreachable = UINT32_MAX;

  struct Edge {
    std::optional<CharacterSet> reads;  // or nothing
    StateId to;
  };
  std::vector<std::vector<Edge>> edges{2};  // [state]

  // The work is charged to `budget`.
  static Language at_least(size_t characters, GrammarBuilder& budget);
  static Language only(std::string_view word, GrammarBuilder& budget);
  static Language all_but(std::span<const std::string> words, GrammarBuilder& budget);
  // All in which `marker` does not occur. Its first character must not recur in it.
  static Language without(std::string_view marker, GrammarBuilder& budget);
  // Letters, digits and _-.$, at least one.
  static Language plain_names();
  // It must have one reading of each text, and reach its end only by edges that read nothing.
  Language complement() const;
  Language intersect(const Language& other, GrammarBuilder& budget) const;

  StateId add_state(GrammarBuilder& budget);
  // [state]: the fewest characters that lead to the end.
  std::vector<uint32_t> distances() const;
};

}  // namespace hotrow
