#include "runtime/base/ordered_json.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"

namespace hotrow {
namespace {

using Kind = OrderedJson::Kind;

// Takes the events of nlohmann's parser.
class Reader {
 public:
  Reader(std::string_view what, size_t max_values) : what_(what), max_values_(max_values) {}
  OrderedJson take() { return std::move(root_); }

  bool null() { return add({}); }
  bool boolean(bool value) { return add({Kind::boolean, value ? "true" : "false"}); }
  bool number_integer(int64_t value) { return add({Kind::integer, std::to_string(value), static_cast<double>(value)}); }
  bool number_unsigned(uint64_t value) {
    return add({Kind::integer, std::to_string(value), static_cast<double>(value)});
  }
  bool number_float(double value, std::string text) {
    // The parser writes the locale's decimal point.
    std::replace_if(
        text.begin(), text.end(), [](char c) { return c == ','; }, '.');
    const Kind kind = text.find_first_of(".eE") == text.npos ? Kind::integer : Kind::real;
    return add({kind, std::move(text), value});
  }
  bool string(std::string& value) { return add({Kind::string, std::move(value)}); }
  bool binary(const Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(Kind::object); }
  bool start_array(size_t /*size*/) { return open(Kind::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(std::string& name) {
    open_.back().key = std::move(name);
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) const {
    std::string_view detail = error.what();
    detail = detail.substr(0, detail.find("; last read"));  // which may be long, or not UTF-8
    throw UsageError(fmt::format("{}: invalid JSON: {:.200}", what_, detail.substr(detail.find(' ') + 1)),
                     "correct the JSON");
  }

 private:
  struct Open {
    OrderedJson value;
    std::string key;
    std::map<std::string, size_t> places;
  };

  bool open(Kind kind) {
    if (open_.size() == max_json_depth) {
      throw UsageError(fmt::format("{}: JSON is nested more than {} levels deep", what_, max_json_depth), "flatten it");
    }
    open_.push_back({{kind, ""}});
    return true;
  }

  bool close() {
    OrderedJson value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  bool add(OrderedJson value) {
    if (++values_ > max_values_) {
      throw UsageError(fmt::format("{}: JSON has more than {} values", what_, max_values_), "send less at once");
    }
    if (open_.empty()) {
      root_ = std::move(value);
      return true;
    }
    Open& parent = open_.back();
    if (parent.value.is(Kind::object)) {
      const auto [place, is_new] = parent.places.emplace(parent.key, parent.value.items.size());
      if (!is_new) {  // the last value wins, in the first one's place
        parent.value.items[place->second] = std::move(value);
        return true;
      }
      parent.value.keys.push_back(parent.key);
    }
    parent.value.items.push_back(std::move(value));
    return true;
  }

  std::string_view what_;
  size_t max_values_;
  std::vector<Open> open_;
  OrderedJson root_;
  size_t values_ = 0;
};

}  // namespace

const OrderedJson* OrderedJson::find(std::string_view key) const {
  const auto found = std::find(keys.begin(), keys.end(), key);
  return found == keys.end() ? nullptr : &items[found - keys.begin()];
}

const OrderedJson* OrderedJson::find(std::string_view key, Kind wanted) const {
  const OrderedJson* found = find(key);
  return found != nullptr && found->is(wanted) ? found : nullptr;
}

std::string OrderedJson::dump() const {
  if (is(Kind::string)) return quote_json(text);
  if (!is(Kind::array) && !is(Kind::object)) return text;
  std::string result = is(Kind::array) ? "[" : "{";
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) result += ", ";
    if (is(Kind::object)) result += quote_json(keys[i]) + ": ";
    result += items[i].dump();
  }
  return result + (is(Kind::array) ? "]" : "}");
}

OrderedJson parse_ordered_json(std::string_view text, std::string_view what, size_t max_values) {
  require_utf8<UsageError>(text, what);
  Reader reader(what, max_values);
  Json::sax_parse(text, &reader);
  return reader.take();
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
    escape.empty() ? result += byte : result += escape;
  }
  return result + '"';
}

}  // namespace hotrow
