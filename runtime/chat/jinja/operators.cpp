#include "runtime/chat/jinja/operators.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "runtime/chat/jinja/library.h"
#include "runtime/chat/jinja/printing.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::jinja {
namespace {

constexpr double largest_integer = 1e37;
constexpr size_t max_name_bytes = 40;  // in messages

Value undefined(std::string_view name) {
  name = name.substr(0, max_name_bytes);
  return Undefined{std::string(name.substr(0, valid_utf8_length(name)))};
}

[[noreturn]] void refuse_pair(std::string_view symbol, const Value& a, const Value& b) {
  if (a.is<Undefined>() || b.is<Undefined>()) (a.is<Undefined>() ? a : b).refuse("use");
  throw Fault(fmt::format("cannot work out {} {} {}", a.type_name(), symbol, b.type_name()));
}

Value calculate_numbers(std::string_view symbol, const Value& a, const Value& b) {
  const double x = a.number(), y = b.number();
  const bool divides = symbol == "/" || symbol == "//" || symbol == "%";
  if (divides && y == 0) throw Fault("it divides by zero");
  const auto remainder = [&] {
    const double rest = std::fmod(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
  };
  const double real = symbol == "+"    ? x + y
                      : symbol == "-"  ? x - y
                      : symbol == "*"  ? x * y
                      : symbol == "/"  ? x / y
                      : symbol == "//" ? std::round((x - remainder()) / y)
                      : symbol == "%"  ? remainder()
                                       : std::pow(x, y);
  if (!a.is_whole() || !b.is_whole() || symbol == "/" || (symbol == "**" && y < 0)) return Value::real(real);
  if (std::abs(real) > largest_integer) throw Fault("an integer has more than 37 digits");

  const Integer m = a.whole(), n = b.whole();
  if (divides) {
    const Integer quotient = m / n - (m % n != 0 && (m < 0) != (n < 0) ? 1 : 0);
    return Value::integer(symbol == "%" ? m - quotient * n : quotient);
  }
  if (symbol != "**") return Value::integer(symbol == "+" ? m + n : symbol == "-" ? m - n : m * n);
  Integer power = 1;
  for (Integer i = 0; i < n; ++i, spend(1)) power *= m;
  return Value::integer(power);
}

Value join_strings(const String& a, const String& b) {
  const bool markup = a.markup || b.markup;
  Text joined;
  for (const String* part : {&a, &b}) {
    markup && !part->markup ? joined.append(escape_html(*part->text)) : joined.append(*part->text);
  }
  return {std::move(joined), markup};
}

Value repeat(const Value& value, Integer times) {
  Text text;
  List list(value.is<List>() ? value.as<List>()->kind() : List::Kind::list);
  for (Integer i = 0; i < times; ++i, spend(1)) {
    if (value.is<Text>()) {
      text.append(value.text());
    } else {
      for (const Value& item : *value.as<List>()) list.add(item);
    }
  }
  return value.is<Text>() ? Value(std::move(text)) : Value(std::move(list));
}

Value loop_attribute(const Loop& loop, std::string_view name) {
  const List& items = *loop.items.as<List>();
  const size_t index = loop.index, after = items.size() - index - 1;
  const std::pair<std::string_view, size_t> counts[] = {
      {"index0", index},        {"index", index + 1}, {"revindex0", after}, {"revindex", after + 1},
      {"length", items.size()}, {"depth0", 0},        {"depth", 1}};
  for (const auto& [count_name, count] : counts) {
    if (name == count_name) return Value::integer(count);
  }
  if (name == "first" || name == "last") return Value::boolean((name == "first" ? index : after) == 0);
  if (name == "previtem" && index > 0) return items[index - 1];
  if (name == "nextitem" && after > 0) return items[index + 1];
  return undefined(name);
}

// Where each character starts, and then the end.
std::vector<uint32_t> character_offsets(std::string_view text) {
  spend_on_bytes(16 * text.size());
  std::vector<uint32_t> offsets;
  for (uint32_t i = 0; i <= text.size(); ++i) {
    if (i == text.size() || !is_continuation_byte(text[i])) offsets.push_back(i);
  }
  return offsets;
}

}  // namespace

bool equal(const Value& a, const Value& b) {
  spend(1);
  if (a.is_whole() && b.is_whole()) return a.whole() == b.whole();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.type_name() != b.type_name()) return false;
  if (a.is<Text>()) {
    spend_on_bytes(std::min(a.text().size(), b.text().size()));
    return a.text().bytes() == b.text().bytes();
  }
  if (const List* list = a.as<List>()) {
    const List& other = *b.as<List>();
    return list->kind() == other.kind() && std::equal(list->begin(), list->end(), other.begin(), other.end(), equal);
  }
  if (const Dict* dict = a.as<Dict>()) {
    return a.length() == b.length() && std::all_of(dict->begin(), dict->end(), [&](const Dict::Entry& entry) {
             const Value* other = b.as<Dict>()->find(entry.first);
             return other != nullptr && equal(entry.second, *other);
           });
  }
  if (a.is<Namespace*>()) return *a.as<Namespace*>() == *b.as<Namespace*>();
  return a.is<None>() || a.is<Undefined>();
}

bool less(const Value& a, const Value& b) {
  spend(1);
  if (a.is_whole() && b.is_whole()) return a.whole() < b.whole();
  if (a.is_number() && b.is_number()) return a.number() < b.number();
  if (a.is<Text>() && b.is<Text>()) {
    spend_on_bytes(std::min(a.text().size(), b.text().size()));
    return a.text().bytes() < b.text().bytes();
  }
  if (!a.is<List>() || !b.is<List>()) refuse_pair("<", a, b);
  const List &left = *a.as<List>(), &right = *b.as<List>();
  const auto [x, y] = std::mismatch(left.begin(), left.end(), right.begin(), right.end(), equal);
  return y != right.end() && (x == left.end() || less(*x, *y));
}

bool contains(const Value& container, const Value& item) {
  if (container.is<Text>()) return find(container.text().bytes(), item.text().bytes()) != std::string_view::npos;
  if (const Dict* dict = container.as<Dict>()) return dict->find(item) != nullptr;
  const Value elements = container.elements();
  const List& list = *elements.as<List>();
  return std::any_of(list.begin(), list.end(), [&](const Value& each) { return equal(each, item); });
}

bool compare(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "==" || symbol == "!=") return equal(a, b) == (symbol == "==");
  if (symbol.ends_with("in")) return contains(b, a) == (symbol == "in");
  return (symbol[0] == '<' ? less(a, b) : less(b, a)) || (symbol.ends_with('=') && equal(a, b));
}

Value calculate(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "~") {
    Text joined = to_text(a);
    print(joined, b);
    return joined;
  }
  if (a.is_number() && b.is_number()) return calculate_numbers(symbol, a, b);
  if (symbol == "+" && a.is<Text>() && b.is<Text>()) return join_strings(*a.as<String>(), *b.as<String>());
  if (symbol == "+" && a.is<List>() && b.is<List>()) {
    List joined = *a.as<List>();
    spend(joined.size());
    for (const Value& item : *b.as<List>()) joined.add(item);
    return joined;
  }
  for (const auto& [repeated, times] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    if (symbol == "*" && (repeated->is<Text>() || repeated->is<List>())) return repeat(*repeated, times->whole());
  }
  refuse_pair(symbol, a, b);
}

Value attribute_of(const Value& value, std::string_view name) {
  if (value.is<Undefined>()) value.refuse("use");
  if (const std::string_view method = find_method(value, name); !method.empty()) return Method{value, method};
  if (value.is<Loop>()) return loop_attribute(*value.as<Loop>(), name);
  const Dict* dict = value.is<Namespace*>() ? &(*value.as<Namespace*>())->attributes : value.as<Dict>();
  const Value* found = dict != nullptr ? dict->find(name) : nullptr;
  return found != nullptr ? *found : undefined(name);
}

Value item_of(const Value& value, const Value& key) {
  if (value.is<Undefined>()) value.refuse("use");
  if (const Value* found = value.is<Dict>() ? value.as<Dict>()->find(key) : nullptr) return *found;
  if (key.is<Text>()) return attribute_of(value, key.text().bytes());
  if (key.is_whole() && (value.is<List>() || value.is<Text>())) {
    const Integer length = value.length(), index = key.whole() + (key.whole() < 0 ? length : 0);
    if (index >= 0 && index < length) {
      if (value.is<List>()) return (*value.as<List>())[static_cast<size_t>(index)];
      return slice_of(value, Value::integer(index), Value::integer(index + 1), None());
    }
  }
  return undefined(to_text(key).bytes());
}

Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is<List>() && !value.is<Text>()) value.refuse("slice");
  const Integer length = value.length(), stride = step.is<None>() ? 1 : step.whole();
  if (stride == 0) throw Fault("a slice has a step of zero");
  const Integer lowest = stride > 0 ? 0 : -1, highest = lowest + length;
  const auto bound = [&](const Value& given, Integer otherwise) {
    if (given.is<None>()) return otherwise;
    return std::clamp(given.whole() + (given.whole() < 0 ? length : 0), lowest, highest);
  };
  const Integer first = bound(start, stride > 0 ? lowest : highest), end = bound(stop, stride > 0 ? highest : lowest);
  const auto for_each_index = [&](auto visit) {
    for (Integer i = first; stride > 0 ? i < end : i > end; i += stride) visit(static_cast<size_t>(i));
  };
  if (const List* list = value.as<List>()) {
    List part(list->kind());
    for_each_index([&](size_t i) { part.add((*list)[i]); });
    return part;
  }
  const std::vector<uint32_t> offsets = character_offsets(value.text().bytes());
  if (stride == 1) return value.text().part(offsets[first], offsets[std::max(first, end)] - offsets[first]);
  Text part;
  for_each_index([&](size_t i) { part.append(value.text(), offsets[i], offsets[i + 1] - offsets[i]); });
  return part;
}

}  // namespace hotrow::jinja
