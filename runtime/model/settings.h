#pragma once

#include <fmt/core.h>

#include <cmath>

#include "runtime/base/json.h"

namespace hotrow {

// Typed, range-checked access to one object of a config.json. A null counts as absent.
class Settings {
 public:
  static constexpr auto damaged_fix = "restore the file from the model's publisher";

  Settings(const Json& object, std::string_view origin) : object_(object), origin_(origin) {}

  bool has(const char* key) const { return object_.contains(key) && !object_.at(key).is_null(); }
  Settings child(const char* key) const { return {object_.at(key), origin_}; }
  Settings about(const Json& other) const { return {other, origin_}; }

  template <class T>
  T value(const char* key, const T& fallback) const {
    return has(key) ? object_.at(key).get<T>() : fallback;
  }

  // As Python takes it: files write 0 and 1 too.
  bool truthy(const char* key) const { return has(key) && object_.at(key) != false && object_.at(key) != 0; }

  // With no fallback the key is required.
  double positive(const char* key, double fallback = 0) const {
    if (!has(key) && fallback == 0) refuse(fmt::format("{} is missing", key));
    if (!has(key)) return fallback;
    const Json& number = object_.at(key);
    if (!number.is_number() || !(number.get<double>() > 1e-30) || number.get<double>() > 1e30) {
      refuse(fmt::format("{} must be a positive number, not {:.40}", key, number.dump()));
    }
    return number.get<double>();
  }
  float real(const char* key, double fallback = 0) const { return static_cast<float>(positive(key, fallback)); }
  float real_or_zero(const char* key) const { return has(key) ? real(key) : 0; }

  size_t count(const char* key, size_t limit, size_t fallback = 0) const {
    const double number = positive(key, static_cast<double>(fallback));
    if (number > static_cast<double>(limit) || number != std::floor(number)) {
      refuse(fmt::format("{} is {}, but must be a whole number up to {}", key, number, limit));
    }
    return static_cast<size_t>(number);
  }

  size_t count_or_zero(const char* key, size_t limit) const { return truthy(key) ? count(key, limit) : 0; }

  [[noreturn]] void refuse(const std::string& problem, const std::string& fix = damaged_fix) const {
    throw Error(fmt::format("{}: {}", origin_, problem), fix);
  }

 private:
  const Json& object_;
  std::string_view origin_;
};

}  // namespace hotrow
