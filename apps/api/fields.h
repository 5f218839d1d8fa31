#pragma once

#include <fmt/core.h>

#include <cmath>
#include <optional>
#include <set>

#include "apps/http/http.h"
#include "runtime/base/ordered_json.h"

namespace hotrow::app {

// An object in a request. It remembers which members were read, so that none of the others is dropped in silence.
// A null is the same as no member.
class Fields {
 public:
  // `object` and `ignored` must outlive it.
  Fields(const OrderedJson& object, std::vector<std::string>& ignored, std::string prefix = {})
      : object_(object), ignored_(ignored), prefix_(std::move(prefix)) {}

  [[noreturn]] void refuse(std::string_view name, std::string_view problem) const {
    const std::string parameter = fmt::format("{}{:.100}", prefix_, name);
    throw http::Refusal(400, fmt::format("`{}` {}", parameter, problem), parameter);
  }

  const OrderedJson* find(const char* name) {
    read_.insert(name);
    const auto found = object_.find(name);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  bool has(const char* name) { return find(name) != nullptr; }

  const OrderedJson* find(const char* name, JsonType type) {
    const OrderedJson* value = find(name);
    if (value != nullptr && value->type() != type) {
      refuse(name, fmt::format("must be a JSON {}, not a JSON {}", OrderedJson(type).type_name(),
                               value->is_binary() ? "number" : value->type_name()));
    }
    return value;
  }

  Fields object(const char* name) {
    const OrderedJson* value = find(name, JsonType::object);
    if (value == nullptr) refuse(name, "is required");
    return {*value, ignored_, fmt::format("{}{}.", prefix_, name)};
  }

  std::vector<Fields> objects(const char* name) {
    const OrderedJson* list = find(name, JsonType::array);
    if (list == nullptr) refuse(name, "is required");
    std::vector<Fields> all;
    for (const OrderedJson& item : *list) {
      if (!item.is_object()) refuse(name, "must be a list of objects");
      all.emplace_back(item, ignored_, fmt::format("{}{}[{}].", prefix_, name, all.size()));
    }
    return all;
  }

  std::string string(const char* name) {
    const OrderedJson* value = find(name, JsonType::string);
    return value != nullptr ? value->get<std::string>() : "";
  }

  std::string required_string(const char* name) {
    std::string value = string(name);
    if (value.empty()) refuse(name, "is required");
    return value;
  }

  bool flag(const char* name, bool otherwise) {
    const OrderedJson* value = find(name, JsonType::boolean);
    return value != nullptr ? value->get<bool>() : otherwise;
  }

  // Whole if T is an integer.
  template <class T>
  std::optional<T> number(const char* name, double low, double high) {
    const OrderedJson* value = find(name);
    if (value == nullptr) return std::nullopt;
    const double size = value->is_number() ? value->get<double>() : NAN;
    if (size >= low && size <= high && (!std::is_integral_v<T> || size == std::floor(size))) return value->get<T>();
    refuse(name, fmt::format("must be a {}number from {} to {}", std::is_integral_v<T> ? "whole " : "", low, high));
  }

  // For what cannot change the answer.
  void skip(std::initializer_list<const char*> names) { read_.insert(names.begin(), names.end()); }

  // For what has no effect, though the client may expect one.
  void ignore(std::string_view name) const;
  // Of the members that were not read, refuses together those that would change the answer and those that are nearly
  // the name of one that was. It ignores the rest.
  void settle_unread() const;

 private:
  // Empty if it can be accepted.
  std::string problem_with(const std::string& name, const OrderedJson& value) const;

  const OrderedJson& object_;
  std::vector<std::string>& ignored_;
  std::string prefix_;
  std::set<std::string_view> read_;
};

}  // namespace hotrow::app
