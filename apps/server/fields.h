#pragma once

#include <fmt/core.h>

#include <cmath>
#include <optional>
#include <set>

#include "apps/server/http.h"
#include "runtime/base/ordered_json.h"

namespace hotrow::app {

// An object in a request. It remembers which members were read, so that the others can be refused and not ignored.
// A null is the same as no member.
class Fields {
 public:
  // `object` must outlive it.
  explicit Fields(const OrderedJson& object, std::string prefix = {}) : object_(object), prefix_(std::move(prefix)) {}

  [[noreturn]] void refuse(std::string_view name, std::string_view problem) const {
    const std::string parameter = fmt::format("{}{:.100}", prefix_, name);
    throw http::Refusal(400, fmt::format("`{}` {}", parameter, problem), parameter);
  }

  const OrderedJson* find(const char* name) {
    read_.insert(name);
    const auto found = object_.find(name);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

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
    return Fields{*value, fmt::format("{}{}.", prefix_, name)};
  }

  std::string string(const char* name) {
    const OrderedJson* value = find(name, JsonType::string);
    return value != nullptr ? value->get<std::string>() : "";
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

  // For what is not implemented: only the value that turns it off is accepted.
  void allow_only(const char* name, const OrderedJson& neutral, std::string_view advice = "leave it out") {
    const OrderedJson* value = find(name);
    if (value != nullptr && *value != neutral) refuse(name, fmt::format("is not supported; {}", advice));
  }

  // For what cannot change the answer.
  void skip(std::initializer_list<const char*> names) { read_.insert(names.begin(), names.end()); }

  void refuse_unread() const {
    for (auto member = object_.begin(); member != object_.end(); ++member) {
      if (!member->is_null() && !read_.contains(member.key())) refuse(member.key(), "is not supported; leave it out");
    }
  }

 private:
  const OrderedJson& object_;
  std::string prefix_;
  std::set<std::string_view> read_;
};

}  // namespace hotrow::app
