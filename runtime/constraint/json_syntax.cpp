#include "runtime/constraint/json_syntax.h"

#include <fmt/ranges.h>

namespace hotrow {
namespace {

constexpr uint32_t max_indent = 40;

bool is_everything(const CharacterSet& set) { return set.complement().ranges().empty(); }

}  // namespace

JsonSyntax::JsonSyntax(GrammarBuilder& builder, const std::string& quote)
    : builder_(builder), space_(builder.add_state()) {
  if (!quote.empty()) quotes_ = {.open = quote, .close = quote, .escapes = false};
  builder_.read(space_, ' ', ' ', Grammar::end);
  const StateId line = builder_.after_text(space_, "\n"), indent = builder_.add_state();
  builder_.skip(line, Grammar::end);
  builder_.skip(line, indent, max_indent);
  for (const char blank : {' ', '\t'}) builder_.read(indent, blank, blank, line);
}

std::string JsonSyntax::write(const OrderedJson& value) const {
  if (!has_bare_names()) return dump_spaced(value);
  if (value.is_string()) return quotes_.open + value.get<std::string>() + quotes_.close;
  if (!value.is_structured()) return dump_spaced(value);
  std::vector<std::string> items;
  for (const auto& item : value.items())
    items.push_back((value.is_object() ? item.key() + ':' : "") + write(item.value()));
  return value.is_object() ? fmt::format("{{{}}}", fmt::join(items, ",")) : fmt::format("[{}]", fmt::join(items, ","));
}

StateId JsonSyntax::after_space(StateId from) {
  const StateId to = builder_.after_call(from, space_);
  builder_.skip(from, to);
  return to;
}

StateId JsonSyntax::after_key(StateId from, std::string_view name) {
  return builder_.after_optional(
      builder_.after_text(from, (has_bare_names() ? std::string(name) : quote_json(name)) + ':'), " ");
}

StateId JsonSyntax::number_rule(const NumberRange& range) {
  const auto [known, is_new] = numbers_.emplace(range, Grammar::end);
  if (is_new) known->second = add_number_rule(builder_, range);
  return known->second;
}

// A character is allowed only if the shortest way on from it still fits in the length, so no string gets stuck.
StateId JsonSyntax::string_rule(Language language, uint32_t max_length, const Quotes& quotes) {
  // No text spells a control token.
  const std::string_view end = std::string_view(quotes.close).substr(quotes.close.starts_with('\n') ? 1 : 0);
  if (!quotes.escapes && !end.empty() && end.find(control_start) == end.npos)
    language = language.intersect(Language::without(end, builder_), builder_);
  const StateId rule = builder_.add_state();
  const std::vector<uint32_t> distance = language.distances();
  if (distance[Language::start] == Language::unreachable || distance[Language::start] > max_length) return rule;
  std::vector<StateId> states(distance.size());
  for (StateId& state : states) state = builder_.add_state();
  builder_.skip(builder_.after_text(rule, quotes.open), states[Language::start]);
  builder_.skip(builder_.after_text(states[Language::end], quotes.close), Grammar::end);
  for (size_t from = 0; from < states.size(); ++from) {
    for (const Language::Edge& edge : language.edges[from]) {
      if (!edge.reads) {
        builder_.skip(states[from], states[edge.to]);
      } else if (distance[edge.to] < max_length) {
        const uint32_t limit = max_length == any_length ? 0 : max_length - distance[edge.to];
        builder_.call(states[from], character_rule(*edge.reads, quotes.escapes), states[edge.to], limit);
      }
    }
  }
  return rule;
}

StateId JsonSyntax::character_rule(const CharacterSet& set, bool escapes) {
  const auto [known, is_new] = characters_.emplace(std::pair(set, escapes), Grammar::end);
  if (!is_new) return known->second;
  const StateId rule = known->second = builder_.add_state();
  const CharacterSet escaped = escapes ? CharacterSet({{0, 0x1F}, {'"', '"'}, {'\\', '\\'}}) : CharacterSet();
  const CharacterSet as_they_are = set & escaped.complement(), as_escapes = set & escaped;
  for (const auto& [low, high] : as_they_are.ranges()) builder_.read_characters(rule, low, high, Grammar::end);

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
  if (escapes && is_everything(set)) {
    builder_.read(after("\\"), '/', '/', Grammar::end);
    add_unicode_escapes(after("\\u"));
  }
  return rule;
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
