#include "runtime/constraint/gbnf_parser.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::gbnf {
namespace {

constexpr size_t max_depth = 64;
constexpr uint32_t max_count = 100'000;
constexpr auto syntax_fix = "write it in GBNF, as for llama.cpp";

class Parser {
 public:
  Parser(std::string_view text, const Tokenizer& tokenizer, GrammarBuilder& budget)
      : text_(text), tokenizer_(tokenizer), budget_(budget) {}

  std::vector<Rule> parse() {
    rule_named("root");
    for (skip_space(true); !rest().empty(); skip_space(true)) {
      const size_t rule = rule_named(take_name());
      skip_space(false);
      expect("::=");
      Node body = take_choice(0);
      if (!rest().empty() && !take("\n") && !take("\r")) refuse("the end of the rule");
      rules_[rule].body = std::move(body);
    }
    for (const Rule& rule : rules_) {
      if (!rule.body) throw UsageError(fmt::format("the grammar has no rule \"{:.60}\"", rule.name), "define it");
    }
    return std::move(rules_);
  }

 private:
  std::string_view rest() const { return text_.substr(at_); }

  [[noreturn]] void refuse(std::string_view expected) const {
    const auto line = 1 + std::ranges::count(text_.substr(0, at_), '\n');
    throw UsageError(fmt::format("line {} of the grammar has \"{}\" in place of {}", line,
                                 printable(rest().substr(0, std::min<size_t>(rest().find('\n'), 20))), expected),
                     syntax_fix);
  }

  bool take(std::string_view mark) {
    if (!rest().starts_with(mark)) return false;
    at_ += mark.size();
    return true;
  }

  void expect(std::string_view mark) {
    if (!take(mark)) refuse(mark);
  }

  // A line break ends a rule, except in parentheses and before an alternative.
  void skip_space(bool across_lines) {
    for (;;) {
      at_ = std::min(text_.find_first_not_of(across_lines ? " \t\r\n" : " \t", at_), text_.size());
      if (!take("#")) return;
      at_ = std::min(text_.find_first_of("\r\n", at_), text_.size());
    }
  }

  static bool is_in_name(char byte) {
    return std::isalnum(static_cast<uint8_t>(byte)) != 0 || byte == '-' || byte == '_';
  }

  std::string_view take_name() {
    const std::string_view name = rest().substr(0, std::ranges::find_if_not(rest(), is_in_name) - rest().begin());
    if (name.empty()) refuse("a rule's name");
    at_ += name.size();
    return name;
  }

  size_t rule_named(std::string_view name) {
    const auto [entry, is_new] = numbers_.emplace(name, rules_.size());
    if (is_new) rules_.push_back({std::string(name)});
    return entry->second;
  }

  uint32_t take_number(int base, size_t digits, uint32_t most) {
    uint32_t number = 0;
    const std::string_view text = rest().substr(0, digits);
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
    if (error != std::errc() || number > most || (base == 16 && end != text.end()))
      refuse(fmt::format("a number up to {}", most));
    at_ += end - text.begin();
    return number;
  }

  char32_t take_character() {
    if (!take("\\")) {
      const Character character = first_character(rest());
      if (character.size == 0) refuse("a character");
      at_ += character.size;
      return character.code;
    }
    constexpr std::pair<std::string_view, char32_t> escapes[] = {{"n", '\n'}, {"r", '\r'}, {"t", '\t'}, {"\\", '\\'},
                                                                 {"\"", '"'}, {"[", '['},  {"]", ']'},  {"-", '-'}};
    for (const auto& [letter, code] : escapes) {
      if (take(letter)) return code;
    }
    for (const auto& [letter, digits] : {std::pair("x", 2), {"u", 4}, {"U", 8}}) {
      if (take(letter)) return take_number(16, digits, 0x10FFFF);
    }
    refuse("an escape");
  }

  Node take_literal() {
    std::string text;
    while (!take("\"")) {
      const char32_t code = take_character();
      if (!CharacterSet::all().contains(code)) refuse("what follows a whole character");
      append_character(text, code);
    }
    return text.empty() ? Node() : Node{.kind = Node::Kind::text, .text = std::move(text)};
  }

  Node take_class() {
    const bool is_negated = take("^");
    std::vector<CharacterSet::Range> ranges;
    while (!take("]")) {
      const char32_t low = take_character();
      const char32_t high = !rest().starts_with("-]") && take("-") ? take_character() : low;
      if (low <= high) ranges.emplace_back(low, high);
    }
    const CharacterSet listed = CharacterSet(std::move(ranges)) & CharacterSet::all();
    return {.kind = Node::Kind::characters, .characters = is_negated ? listed.complement() : listed};
  }

  // As <[12]>, or by its spelling.
  Node take_token() {
    const size_t size = rest().find('>') + 1;
    std::optional<Token> token = tokenizer_.find(rest().substr(0, size));
    if (take("<[")) {
      token = static_cast<Token>(take_number(10, 10, INT32_MAX));
      expect("]>");
    } else if (token) {
      at_ += size;
    }
    if (!token || tokenizer_.piece(*token).empty()) refuse("one of the model's tokens");
    return {.kind = Node::Kind::text, .text = marked_piece(tokenizer_, *token)};
  }

  std::optional<Node> take_item(size_t depth) {
    if (take("\"")) return take_literal();
    if (take("[")) return take_class();
    if (take(".")) return Node{.kind = Node::Kind::characters, .characters = CharacterSet::all()};
    if (rest().starts_with('<')) return take_token();
    if (rest().starts_with("!<"))
      throw UsageError("the grammar has a negated token, which is not supported", "use [^...]");
    if (take("(")) {
      Node group = take_choice(depth + 1);
      expect(")");
      return group;
    }
    if (rest().empty() || !is_in_name(rest().front())) return std::nullopt;
    return Node{.kind = Node::Kind::reference, .rule = rule_named(take_name())};
  }

  std::optional<std::pair<uint32_t, uint32_t>> take_counts() {
    if (take("*")) return std::pair(0, Node::unlimited);
    if (take("+")) return std::pair(1, Node::unlimited);
    if (take("?")) return std::pair(0, 1);
    if (!take("{")) return std::nullopt;
    const auto take_count = [&] {
      skip_space(false);
      const uint32_t count = rest().starts_with('}') ? Node::unlimited : take_number(10, 10, max_count);
      skip_space(false);
      return count;
    };
    const uint32_t least = take_count(), most = take(",") ? take_count() : least;
    if (least == Node::unlimited || most < least) refuse("counts in rising order");
    expect("}");
    return std::pair(least, most);
  }

  Node take_sequence(size_t depth) {
    constexpr size_t node_cost = 10;
    Node sequence;
    skip_space(true);
    while (std::optional<Node> item = take_item(depth)) {
      budget_.spend(node_cost);
      skip_space(depth > 0);
      for (size_t height = depth; const auto counts = take_counts(); skip_space(depth > 0)) {
        if (++height > max_depth) refuse("something less deeply nested");
        Node repeat{.kind = Node::Kind::repeat, .least = counts->first, .most = counts->second};
        repeat.parts.push_back(std::move(*item));
        item = std::move(repeat);
      }
      sequence.parts.push_back(std::move(*item));
    }
    return sequence;
  }

  Node take_choice(size_t depth) {
    if (depth > max_depth) refuse("something less deeply nested");
    Node choice{.kind = Node::Kind::choice};
    do {
      budget_.spend(1);
      choice.parts.push_back(take_sequence(depth));
    } while (take("|"));
    return choice;
  }

  std::string_view text_;
  const Tokenizer& tokenizer_;
  GrammarBuilder& budget_;
  size_t at_ = 0;
  std::vector<Rule> rules_;
  std::map<std::string_view, size_t> numbers_;
};

}  // namespace

std::vector<Rule> parse(std::string_view text, const Tokenizer& tokenizer, GrammarBuilder& budget) {
  return Parser(without_bom(text), tokenizer, budget).parse();
}

}  // namespace hotrow::gbnf
