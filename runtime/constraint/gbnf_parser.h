#pragma once

#include "runtime/constraint/language.h"

namespace hotrow::gbnf {

struct Node {
  enum class Kind { text, characters, reference, sequence, choice, repeat };
  static constexpr uint32_t unlimited = UINT32_MAX;

  Kind kind = Kind::sequence;
  std::string text;  // not empty
  CharacterSet characters;
  size_t rule = 0;
  std::vector<Node> parts;  // of a repeat, one
  uint32_t least = 0, most = 0;
};

struct Rule {
  std::string name;
  std::optional<Node> body;
};

// The root comes first, and each has a body. Anything else is a UsageError that gives the line.
std::vector<Rule> parse(std::string_view text, const Tokenizer& tokenizer, GrammarBuilder& budget);

}  // namespace hotrow::gbnf
