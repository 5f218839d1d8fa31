#include "runtime/base/ordered_json.h"

#include <fmt/core.h>

#include <charconv>

#include "runtime/base/json_builder.h"
#include "runtime/base/plain_text.h"

namespace hotrow {

OrderedJson parse_ordered_json(std::string_view text, std::string_view what, size_t max_values) {
  require_utf8<UsageError>(text, what);
  JsonBuilder<OrderedJson> builder(max_values);
  if (!builder.parse(text)) {
    throw UsageError(fmt::format("{}: {}", what, builder.problem()), "give valid JSON, within any limit that is named");
  }
  return builder.take();
}

std::optional<OrderedJson> try_parse_ordered_json(std::string_view text) {
  try {
    return parse_ordered_json(text, "");
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

const OrderedJson* find_member(const OrderedJson& json, std::string_view key) {
  const auto found = json.find(key);
  return found != json.end() ? &*found : nullptr;
}

const OrderedJson* find_member(const OrderedJson& json, std::string_view key, JsonType type) {
  const OrderedJson* found = find_member(json, key);
  return found != nullptr && found->type() == type ? found : nullptr;
}

std::string_view string_in(const OrderedJson& json) {
  if (!json.is_string()) return {};
  return json.get_ref<const std::string&>();
}

std::string_view long_integer(const OrderedJson& json) {
  if (!json.is_binary()) return {};
  return {reinterpret_cast<const char*>(json.get_binary().data()), json.get_binary().size()};
}

std::optional<double> number_in(const OrderedJson& json) {
  if (json.is_number()) return json.get<double>();
  const std::string_view digits = long_integer(json);
  if (digits.empty()) return std::nullopt;
  double value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return value;
}

std::string dump_spaced(const OrderedJson& json) {
  if (json.is_string()) return quote_json(string_in(json));
  if (json.is_binary()) return std::string(long_integer(json));
  if (!json.is_structured()) return json.dump();
  std::string text = json.is_array() ? "[" : "{";
  for (auto item = json.begin(); item != json.end(); ++item) {
    if (item != json.begin()) text += ", ";
    if (json.is_object()) text += quote_json(item.key()) + ": ";
    text += dump_spaced(*item);
  }
  return text + (json.is_array() ? "]" : "}");
}

std::string json_escape(char byte) {
  constexpr std::string_view plain = "\"\\\b\f\n\r\t", letters = "\"\\bfnrt";
  if (static_cast<uint8_t>(byte) >= ' ' && byte != '"' && byte != '\\') return {};
  const size_t index = plain.find(byte);
  return index == plain.npos ? fmt::format("\\u{:04x}", static_cast<int>(byte)) : std::string{'\\', letters[index]};
}

std::string quote_json(std::string_view text) {
  std::string result = "\"";
  for (const char byte : text) {
    const std::string escape = json_escape(byte);
    result += escape.empty() ? std::string_view(&byte, 1) : std::string_view(escape);
  }
  return result + '"';
}

}  // namespace hotrow
