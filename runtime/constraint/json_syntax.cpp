#include "runtime/constraint/json_syntax.h"

#include "runtime/base/ordered_json.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

constexpr uint32_t max_indent = 40;

bool is_everything(const CharacterSet& set) { return set.complement().ranges().empty(); }

}  // namespace

JsonSyntax::JsonSyntax(GrammarBuilder& builder) : builder_(builder), space_(builder.add_state()) {
  builder_.read(space_, ' ', ' ', Grammar::end);
  const StateId line = builder_.after_text(space_, "\n"), indent = builder_.add_state();
  builder_.skip(line, Grammar::end);
  builder_.skip(line, indent, max_indent);
  for (const char blank : {' ', '\t'}) builder_.read(indent, blank, blank, line);
}

StateId JsonSyntax::after_space(StateId from) {
  const StateId to = builder_.after_call(from, space_);
  builder_.skip(from, to);
  return to;
}

StateId JsonSyntax::after_key(StateId from, std::string_view name) {
  return builder_.after_optional(builder_.after_text(from, quote_json(name) + ':'), " ");
}

StateId JsonSyntax::number_rule(const NumberRange& range) {
  const auto [known, is_new] = numbers_.emplace(range, Grammar::end);
  if (is_new) known->second = add_number_rule(builder_, range);
  return known->second;
}

// A character is allowed only if the shortest way on from it still fits in the length, so no string gets stuck.
StateId JsonSyntax::string_rule(const Language& language, uint32_t max_length) {
  const StateId rule = builder_.add_state();
  const std::vector<uint32_t> distance = language.distances();
  if (distance[Language::start] == Language::unreachable || distance[Language::start] > max_length) return rule;
  std::vector<StateId> states(distance.size());
  for (StateId& state : states) state = builder_.add_state();
  builder_.read(rule, '"', '"', states[Language::start]);
  builder_.read(states[Language::end], '"', '"', Grammar::end);
  for (size_t from = 0; from < states.size(); ++from) {
    for (const Language::Edge& edge : language.edges[from]) {
      if (!edge.reads) {
        builder_.skip(states[from], states[edge.to]);
      } else if (distance[edge.to] < max_length) {
        const uint32_t limit = max_length == any_length ? 0 : max_length - distance[edge.to];
        builder_.call(states[from], character_rule(*edge.reads), states[edge.to], limit);
      }
    }
  }
  return rule;
}

StateId JsonSyntax::character_rule(const CharacterSet& set) {
  const auto [known, is_new] = characters_.emplace(set, Grammar::end);
  if (!is_new) return known->second;
  const StateId rule = known->second = builder_.add_state();
  const CharacterSet escaped({{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
  const CharacterSet as_they_are = set & escaped.complement(), as_escapes = set & escaped;
  for (const auto& [low, high] : as_they_are.ranges()) add_utf8(rule, low, high);

  std::map<std::string, StateId> starts = {{"", rule}};  // of escapes
  const auto after = [&](const std::string& text) {
    for (size_t size = 1; size <= text.size(); ++size) {
      if (starts.contains(text.substr(0, size))) continue;
      starts[text.substr(0, size)] = builder_.after_text(starts[text.substr(0, size - 1)], text.substr(size - 1, 1));
    }
    return starts[text];
  };
  for (const auto& [low, high] : as_escapes.ranges()) {
    for (char32_t code = low; code <= high; ++code) {
      const std::string escape = json_escape(static_cast<char>(code));
      builder_.read(after(escape.substr(0, escape.size() - 1)), escape.back(), escape.back(), Grammar::end);
    }
  }
  if (is_everything(set)) {
    builder_.read(after("\\"), '/', '/', Grammar::end);
    add_unicode_escapes(after("\\u"));
  }
  return rule;
}

// Splits the range until, in each part, every byte varies independently of the others.
void JsonSyntax::add_utf8(StateId from, char32_t low, char32_t high) {
  const auto split_after = [&](char32_t code) {
    add_utf8(from, low, code);
    add_utf8(from, code + 1, high);
  };
  for (const char32_t longest : {0x7F, 0x7FF, 0xFFFF}) {
    if (low <= longest && high > longest) return split_after(longest);
  }
  for (const char32_t tail : {0x3F, 0xFFF, 0x3FFFF}) {
    if (high < 0x80 || (low | tail) == (high | tail)) break;
    if ((low & tail) != 0) return split_after(low | tail);
    if ((high & tail) != tail) return split_after((high & ~tail) - 1);
  }
  std::string first, last;
  append_character(first, low);
  append_character(last, high);
  for (size_t i = 0; i < first.size(); ++i) {
    const StateId to = i + 1 == first.size() ? Grammar::end : builder_.add_state();
    builder_.read(from, first[i], last[i], to);
    from = to;
  }
}

// Surrogates come only in pairs.
void JsonSyntax::add_unicode_escapes(StateId after_u) {
  using Choices = std::vector<std::string_view>;  // for each byte
  constexpr std::string_view hex = "0123456789ABCDEFabcdef";
  for (const Choices& escape : {Choices{"0123456789ABCEFabcef", hex, hex, hex}, Choices{"Dd", "01234567", hex, hex},
                                Choices{"Dd", "89ABab", hex, hex, "\\", "u", "Dd", "CDEFcdef", hex, hex}}) {
    StateId from = after_u;
    for (const std::string_view bytes : escape) {
      const StateId to = builder_.add_state();
      for (const char byte : bytes) builder_.read(from, byte, byte, to);
      from = to;
    }
    builder_.skip(from, Grammar::end);
  }
}

}  // namespace hotrow
