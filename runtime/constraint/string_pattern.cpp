#include "runtime/constraint/string_pattern.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "runtime/base/error.h"
#include "runtime/constraint/determinize.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

using Ranges = std::vector<CharacterSet::Range>;

constexpr size_t max_depth = 64;
constexpr size_t max_pattern_bytes = 65'536;
constexpr size_t unbounded = SIZE_MAX;
// A pattern of up to this many characters, with its repeats written out, may be followed with all its readings at once.
constexpr size_t max_ambiguous_characters = 128;
constexpr size_t max_steps_if_short = 100'000, max_steps_if_long = 4'000'000;  // to determinize a pattern

// The characters that every dialect puts in a class, and those that any does.
struct Class {
  Ranges surely, maybe;

  static Class of(char32_t low, char32_t high) { return {{{low, high}}, {{low, high}}}; }
  Class negated() const {
    return {CharacterSet(maybe).complement().ranges(), CharacterSet(surely).complement().ranges()};
  }
  void add(const Class& other) {
    surely.insert(surely.end(), other.surely.begin(), other.surely.end());
    maybe.insert(maybe.end(), other.maybe.begin(), other.maybe.end());
  }
  bool is_one_character() const { return maybe.size() == 1 && maybe[0].first == maybe[0].second; }
};

Class named_class(char name) {
  const Ranges digits = {{'0', '9'}}, word = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  const Ranges spaces = {{'\t', '\r'}, {' ', ' '}};
  const Ranges other_spaces = {{0x1C, 0x1F},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680},
                               {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                               {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  const Ranges& ascii = name == 'd' ? digits : name == 'w' ? word : spaces;
  Class result{ascii, ascii};
  result.add({{}, name == 's' ? other_spaces : Ranges{{0x80, 0x10FFFF}}});
  return result;
}

struct Node {
  enum class Kind { character, sequence, choice, repeat };
  Kind kind;
  CharacterSet set;
  std::vector<Node> parts;
  size_t least = 0, most = unbounded;
};

Node any_text() { return {.kind = Node::Kind::repeat, .parts = {{Node::Kind::character, CharacterSet::all()}}}; }

bool can_be_empty(const Node& node) {
  if (node.kind == Node::Kind::sequence) return std::all_of(node.parts.begin(), node.parts.end(), can_be_empty);
  if (node.kind == Node::Kind::choice) return std::any_of(node.parts.begin(), node.parts.end(), can_be_empty);
  return node.kind == Node::Kind::repeat && node.least == 0;
}

class Parser {
 public:
  explicit Parser(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  Node parse() {
    if (pattern_.size() > max_pattern_bytes) refuse(fmt::format("more than {} bytes", max_pattern_bytes));
    Node node = choice(0);
    if (!rest_.empty()) refuse("an unmatched )");
    return node;
  }

 private:
  [[noreturn]] void refuse(std::string_view what) const {
    throw UsageError(fmt::format("the schema's \"pattern\" {:.80} cannot be enforced: it has {}", pattern_, what),
                     "use only characters, classes, groups, | and repeats, with ^ and $ at the ends");
  }

  bool take(std::string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  char32_t take_character() {
    const Character next = first_character(rest_);
    if (next.size == 0) refuse("an unfinished end");
    rest_.remove_prefix(next.size);
    return next.code;
  }

  std::optional<size_t> take_number(int base = 10, size_t digits = SIZE_MAX) {
    size_t value = 0;
    const std::string_view text = rest_.substr(0, digits);
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    const size_t taken = end - text.data();
    if (error != std::errc() || (digits != SIZE_MAX && taken != digits)) return std::nullopt;
    rest_.remove_prefix(taken);
    return value;
  }

  Node choice(size_t depth) {
    if (depth > max_depth) refuse(fmt::format("more than {} nested groups", max_depth));
    Node node{Node::Kind::choice};
    do {
      node.parts.push_back(sequence(depth));
    } while (take("|"));
    return node;
  }

  Node sequence(size_t depth) {
    Node node{Node::Kind::sequence};
    const auto at_end = [&] { return rest_.empty() || rest_[0] == '|' || rest_[0] == ')'; };
    if (depth == 0 && !take("^")) node.parts.push_back(any_text());
    while (!at_end()) {
      if (depth == 0 && take("$")) {
        if (!at_end()) refuse("a $ in the middle");
        return node;
      }
      node.parts.push_back(repeated(atom(depth)));
    }
    if (depth == 0) node.parts.push_back(any_text());
    return node;
  }

  Node repeated(Node part) {
    Node node{Node::Kind::repeat};
    if (take("+")) {
      node.least = 1;
    } else if (take("?")) {
      node.most = 1;
    } else if (take("{")) {
      const std::optional<size_t> least = take_number();
      node.least = least.value_or(0);
      node.most = take(",") ? take_number().value_or(unbounded) : node.least;
      if (!least || !take("}") || node.least > node.most) refuse("a malformed {}");
    } else if (!take("*")) {
      return part;
    }
    take("?");  // a lazy repeat matches the same strings
    if (can_be_empty(part)) node.least = 0;
    node.parts.push_back(std::move(part));
    return node;
  }

  Node atom(size_t depth) {
    if (take("(")) {
      if (!take("?:") && rest_.starts_with('?')) refuse("a look-around, a flag or a named group");
      Node group = choice(depth + 1);
      if (!take(")")) refuse("an unmatched (");
      return group;
    }
    if (std::string_view("^$*+?{").find(rest_[0]) != rest_.npos) refuse(fmt::format("a misplaced {}", rest_[0]));
    const Class line_ends{{}, {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}};
    const Class found = take(".") ? line_ends.negated() : take("[") ? bracketed() : single();
    return {Node::Kind::character, CharacterSet(found.surely)};
  }

  Class bracketed() {
    const bool negated = take("^");
    if (rest_.starts_with(']')) refuse("an empty class");
    Class all;
    while (!take("]")) {
      if (rest_.starts_with("[:")) refuse("a POSIX class");
      Class part = single();
      if (!rest_.starts_with("-]") && part.is_one_character() && take("-")) {
        const Class last = single();
        if (!last.is_one_character() || last.maybe < part.maybe) refuse("a malformed range");
        part = Class::of(part.maybe[0].first, last.maybe[0].first);
      }
      all.add(part);
    }
    return negated ? all.negated() : all;
  }

  Class single() {
    char32_t code = take_character();
    if (code != '\\') return Class::of(code, code);
    code = take_character();
    if (code >= 0x80 || std::isalnum(static_cast<int>(code)) == 0) return Class::of(code, code);
    const char letter = static_cast<char>(code);
    if (letter == 'd' || letter == 'w' || letter == 's') return named_class(letter);
    if (letter == 'D' || letter == 'W' || letter == 'S') return named_class(letter - 'A' + 'a').negated();
    std::optional<size_t> value;
    if (letter == 'x' || letter == 'u') value = take_number(16, letter == 'x' ? 2 : 4);
    if (const size_t index = std::string_view("tnvfr").find(letter); index != rest_.npos) value = '\t' + index;
    if (!value || (*value >= 0xD800 && *value <= 0xDFFF)) refuse(fmt::format("the escape \\{}", letter));
    return Class::of(*value, *value);
  }

  std::string_view pattern_, rest_;
};

// A pattern's automaton, which may have many readings of one text.
class PatternAutomaton {
 public:
  PatternAutomaton(std::string_view pattern, GrammarBuilder& budget) : budget_(budget) {
    budget.spend(pattern.size());
    skip(add_node(Language::start, Parser(pattern).parse()), Language::end);
  }

  Language language;
  std::vector<StateCopy> copies = {{Language::start}, {Language::end}};  // [state]
  size_t characters = 0;

 private:
  void skip(StateId from, StateId to) { language.edges[from].push_back({std::nullopt, to}); }

  StateId add_state() {
    const StateId state = language.add_state(budget_);
    copies.push_back({state});
    return state;
  }

  // Returns a new state, to which nothing but `node` leads.
  StateId add_node(StateId from, const Node& node) {
    const StateId to = add_state();
    switch (node.kind) {
      case Node::Kind::character:
        budget_.spend(node.set.ranges().size());
        language.edges[from].push_back({node.set, to});
        ++characters;
        return to;
      case Node::Kind::choice:
        for (const Node& part : node.parts) skip(add_node(from, part), to);
        return to;
      case Node::Kind::sequence:
        for (const Node& part : node.parts) from = add_node(from, part);
        break;
      case Node::Kind::repeat:
        from = add_repeat(from, to, node);
    }
    skip(from, to);
    return to;
  }

  // Once the least count is met, an earlier copy can go on for longer. With no most, a later copy can end sooner.
  StateId add_repeat(StateId from, StateId to, const Node& node) {
    const bool is_open = node.most == unbounded;
    const size_t count = is_open ? node.least : node.most;
    const size_t first_ranked = is_open || node.least == 0 ? 0 : node.least - 1;
    for (size_t i = 0; i < count; ++i) {
      if (i >= node.least) skip(from, to);
      const size_t first_state = copies.size();
      from = add_node(from, node.parts[0]);
      if (i < first_ranked || count == first_ranked + 1) continue;
      const size_t states = copies.size() - first_state, rank = i - first_ranked;
      for (StateCopy& copy : std::span(copies).subspan(first_state)) {
        copy.original -= static_cast<StateId>(rank * states);
        copy.ranks.push_back(static_cast<int32_t>(rank) * (is_open ? -1 : 1));
      }
    }
    if (!is_open) return from;
    const StateId loop = add_state();
    skip(from, loop);
    skip(add_node(loop, node.parts[0]), loop);
    return loop;
  }

  GrammarBuilder& budget_;
};

// Each matches only valid strings, and the usual ones among them.
std::map<std::string_view, std::string> format_patterns() {
  const std::string leap = "([1-9]\\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29";
  const std::string date =
      "([1-9]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|" + leap + ")";
  const std::string minute = "([01]\\d|2[0-3]):[0-5]\\d";
  const std::string time = minute + ":[0-5]\\d(\\.\\d{1,6})?(Z|[+-]" + minute + ")";
  const std::string clock = "T(\\d{1,4}H(\\d{1,4}M(\\d{1,4}S)?)?|\\d{1,4}M(\\d{1,4}S)?|\\d{1,4}S)";
  const std::string days = "(\\d{1,4}Y(\\d{1,4}M(\\d{1,4}D)?)?|\\d{1,4}M(\\d{1,4}D)?|\\d{1,4}D)";
  const std::string label = "[A-Za-z0-9](-?[A-Za-z0-9]){0,19}", top_label = "[A-Za-z]{2,12}";
  const std::string octet = "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)", hex = "[0-9a-f]", group = hex + "{1,4}";
  const std::string groups = "(" + group + "(:" + group + "){0,2})?";
  const std::string url = "([A-Za-z0-9._~!$&'()*+,;=:@/-]|%[0-9A-F]{2})";
  const std::string uri = "[a-z]{2,8}://(" + label + "\\.){0,4}" + top_label + "(:[1-9]\\d{0,3})?(/" + url + "*)?(\\?" +
                          url + "*)?(#" + url + "*)?";
  const auto uuid = [&](const std::string& version, const std::string& variant) {
    return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", hex, version, variant);
  };
  return {{"date", date},
          {"time", time},
          {"date-time", date + "T" + time},
          {"duration", "P(" + days + "(" + clock + ")?|" + clock + "|\\d{1,4}W)"},
          {"email", "\\w([.+-]?\\w){0,31}@(" + label + "\\.){1,3}" + top_label},
          {"hostname", "(" + label + "\\.){0,4}" + top_label},
          {"ipv4", "(" + octet + "\\.){3}" + octet},
          {"ipv6", "(" + group + ":){7}" + group + "|" + groups + "::" + groups},
          {"uri", uri},
          {"uri-reference", uri + "|/\\w" + url + "*"},
          {"uuid", uuid(hex, hex)},
          {"uuid4", uuid("4", "[89ab]")},
          // pydantic's names for strings of any content
          {"binary", ".*"},
          {"password", ".*"},
          {"path", ".*"}};
}

}  // namespace

namespace {

// The first of `marks` that is in no group or class, and is not escaped.
size_t find_outside_groups(std::string_view pattern, std::string_view marks) {
  size_t depth = 0;
  bool in_class = false;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char byte = pattern[i];
    if (byte == '\\') {
      ++i;
    } else if (in_class || byte == '[') {
      in_class = byte != ']';
    } else if (depth == 0 && marks.find(byte) != marks.npos) {
      return i;
    } else if (byte == '(' || byte == ')') {
      depth += byte == '(' ? 1 : -1;
    }
  }
  return pattern.npos;
}

Language language_without_lookahead(std::string_view pattern, bool needs_one_reading, GrammarBuilder& budget) {
  PatternAutomaton automaton(pattern, budget);
  const bool is_short = automaton.characters <= max_ambiguous_characters && !needs_one_reading;
  std::optional<Language> plain =
      determinize(automaton.language, automaton.copies, is_short ? max_steps_if_short : max_steps_if_long, budget);
  if (plain) return std::move(*plain);
  if (is_short) return std::move(automaton.language);
  throw UsageError(fmt::format("the schema's \"pattern\" {:.80} can match one text in too many ways", pattern),
                   "anchor it with ^ and $, lower its counts, or make each repeated part end unlike its start");
}

const std::map<std::string_view, std::string>& known_formats() {
  static const std::map<std::string_view, std::string> patterns = format_patterns();
  return patterns;
}

// pydantic's names for strings that may be anything.
constexpr std::string_view free_formats[] = {"binary", "directory-path", "file-path", "password", "path"};

}  // namespace

// zod's addresses and pydantic's decimals start as ^(?!...).
Language language_of_pattern(std::string_view pattern, GrammarBuilder& budget) {
  std::vector<Language> conditions;
  std::string_view rest =
      pattern.starts_with('^') && find_outside_groups(pattern, "|") == pattern.npos ? pattern.substr(1) : "";
  while (rest.starts_with("(?!") || rest.starts_with("(?=")) {
    const size_t size = find_outside_groups(rest.substr(3), ")");
    if (size == rest.npos || find_outside_groups(rest.substr(3, size), "|") != rest.npos) break;
    const std::string_view ahead = rest.substr(3, size);
    const Language found =
        language_without_lookahead(fmt::format("{}{}", ahead.starts_with('^') ? "" : "^", ahead), true, budget);
    conditions.push_back(rest[2] == '!' ? found.complement() : found);
    rest.remove_prefix(size + 4);
  }
  if (conditions.empty()) return language_without_lookahead(pattern, false, budget);
  Language language = language_without_lookahead(fmt::format("^{}", rest), false, budget);
  for (const Language& condition : conditions) language = language.intersect(condition, budget);
  return language;
}

bool is_known_format(std::string_view format) { return known_formats().contains(format); }

Language language_of_format(std::string_view format, GrammarBuilder& budget) {
  if (std::ranges::count(free_formats, format) > 0) return Language::at_least(0, budget);
  const auto& patterns = known_formats();
  if (const auto found = patterns.find(format); found != patterns.end()) {
    return PatternAutomaton("^(" + found->second + ")$", budget).language;
  }
  std::string known;
  for (const auto& [name, pattern] : patterns) known += fmt::format("{}{}", known.empty() ? "" : ", ", name);
  throw UsageError(fmt::format("the schema's \"format\": \"{:.40}\" cannot be enforced", format),
                   "remove it, give a \"pattern\", or use one of " + known);
}

}  // namespace hotrow
