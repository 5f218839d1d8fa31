#include "runtime/chat/jinja/value.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/chat/jinja/printing.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::jinja {
namespace {

constexpr size_t max_depth = 100;  // printing, comparing and destroying recurse
constexpr size_t max_integer_digits = 36;
constexpr size_t item_bytes = sizeof(Value) + 128;  // with the block that a small value shares

// A string is its own key, and no string starts as the others do.
std::string key_of(const Value& key) {
  if (key.is<Text>()) {
    spend_on_bytes(key.text().size());
    return std::string(key.text().bytes());
  }
  return '\xFF' + std::string(to_text(key.is<bool>() ? Value::integer(key.whole()) : key).bytes());
}

Integer read_integer(std::string_view digits) {
  if (digits.starts_with('-')) return -read_integer(digits.substr(1));
  Integer value = 0;
  for (const char digit : digits) value = 10 * value + (digit - '0');
  return value;
}

}  // namespace

Value::Value(Text text, bool markup) : held_(String{std::make_shared<const Text>(std::move(text)), markup}) {}
Value::Value(List list) : held_(std::make_shared<const List>(std::move(list))) {}
Value::Value(Dict dict) : held_(std::make_shared<const Dict>(std::move(dict))) {}
Value::Value(Loop loop) : held_(std::make_shared<const Loop>(std::move(loop))) {}
Value::Value(Macro macro) : held_(std::make_shared<const Macro>(std::move(macro))) {}
Value::Value(Method method) : held_(std::make_shared<const Method>(std::move(method))) {}

Value Value::from_json(const OrderedJson& json, Origin origin) {
  if (json.is_string()) return Text(string_in(json), origin);
  if (json.is_boolean()) return boolean(json.get<bool>());
  if (json.is_number_unsigned()) return integer(json.get<uint64_t>());
  if (json.is_number_integer()) return integer(json.get<int64_t>());
  const std::string_view digits = long_integer(json);
  if (!digits.empty() && digits.size() <= max_integer_digits) return integer(read_integer(digits));
  if (const std::optional<double> number = number_in(json)) return real(*number);
  if (json.is_null()) return None();
  if (json.is_array()) {
    List list;
    for (const OrderedJson& item : json) list.add(from_json(item, origin));
    return list;
  }
  Dict dict;
  for (const auto& member : json.items()) dict.set(Text(member.key(), origin), from_json(member.value(), origin));
  return dict;
}

bool Value::is_true() const {
  if (is_number()) return number() != 0;
  if (const List* list = as<List>()) return list->kind() == List::Kind::generator || list->size() > 0;
  if (is<Text>()) return text().size() > 0;
  if (is<Dict>()) return length() > 0;
  return !is<Undefined>() && !is<None>();
}

const Text& Value::text() const {
  if (!is<Text>()) refuse("use as a string");
  return *as<Text>();
}

Integer Value::whole() const {
  if (!is_whole()) refuse("use as an integer");
  return is<bool>() ? static_cast<Integer>(*as<bool>()) : *as<Integer>();
}

double Value::number() const {
  if (!is_number()) refuse("use as a number");
  return is<double>() ? *as<double>() : static_cast<double>(whole());
}

Value Value::elements() const {
  if (is<List>()) return *this;
  List list;
  if (const Dict* dict = as<Dict>()) {
    for (const Dict::Entry& entry : *dict) list.add(entry.first);
  } else if (const Text* whole_text = as<Text>()) {
    for (size_t at = 0, size = 0; (size = first_character(whole_text->bytes().substr(at)).size) > 0; at += size) {
      list.add(whole_text->part(at, size));
    }
  } else if (!is<Undefined>()) {
    refuse("loop over");
  }
  return list;
}

size_t Value::length() const {
  if (is<Text>()) return count_characters(text().bytes());
  if (is<List>()) return as<List>()->size();
  if (is<Dict>()) return as<Dict>()->size();
  if (!is<Undefined>()) refuse("take the length of");
  return 0;
}

std::string_view Value::type_name() const {
  constexpr std::string_view names[] = {"undefined", "none", "boolean", "integer", "float", "string", "function",
                                        "namespace", "list", "dict",    "loop",    "macro", "method"};
  static_assert(std::size(names) == std::variant_size_v<decltype(held_)>);
  return names[held_.index()];
}

size_t Value::depth() const {
  if (is<Loop>()) return 1 + as<Loop>()->items.depth();
  if (is<Method>()) return 1 + as<Method>()->receiver.depth();
  return is<List>() ? as<List>()->depth() : is<Dict>() ? as<Dict>()->depth() : 0;
}

void Value::refuse(std::string_view action) const {
  if (is<Undefined>()) throw Fault(fmt::format("\"{}\" is undefined", as<Undefined>()->name));
  throw Fault(fmt::format("cannot {} a value of type {}", action, type_name()));
}

List List::pair(const Value& first, const Value& second) {
  List list(Kind::tuple);
  list.add(first);
  list.add(second);
  return list;
}

void List::add(Value item) {
  depth_ = std::max(depth_, 1 + item.depth());
  require_depth(depth_, max_depth);
  reservation_.grow(item_bytes);
  items_.push_back(std::move(item));
}

const Value* Dict::find(const Value& key) const { return find(key_of(key)); }

const Value* Dict::find(std::string_view key) const {
  const auto found = places_.find(key);
  return found == places_.end() ? nullptr : &entries_[found->second].second;
}

void Dict::set(const Value& key, Value value) {
  depth_ = std::max({depth_, 1 + key.depth(), 1 + value.depth()});
  require_depth(depth_, max_depth);
  const auto [place, is_new] = places_.emplace(key_of(key), entries_.size());
  if (is_new) {
    reservation_.grow(2 * item_bytes + place->first.size());
    entries_.emplace_back(key, Value());
  }
  entries_[place->second].second = std::move(value);
}

List Dict::items(List::Kind kind) const {
  List list(kind);
  for (const auto& [key, value] : entries_) list.add(List::pair(key, value));
  return list;
}

const Value* Arguments::given(size_t index, std::string_view name) const {
  const Value* value = find(index, name);
  return value == nullptr || value->is<None>() ? nullptr : value;
}

const Value& Arguments::required(size_t index, std::string_view name) const {
  const Value* value = find(index, name);
  if (value == nullptr) throw Fault(fmt::format("the argument \"{}\" is missing", name));
  return *value;
}

bool Arguments::flag(size_t index, std::string_view name) const {
  const Value* value = find(index, name);
  return value != nullptr && value->is_true();
}

}  // namespace hotrow::jinja
