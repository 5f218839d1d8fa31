#pragma once

#include <fmt/core.h>

#include <cmath>

#include "runtime/base/json.h"
#include "runtime/model/activation.h"

namespace hotrow {

// Typed, range-checked access to one object of a config.json. A null counts as absent.
class Settings {
 public:
  static constexpr auto damaged_fix = "restore the file from the model's publisher";

  Settings(const Json& object, std::string_view origin) : object_(object), origin_(origin) {}

  bool has(const char* key) const { return holder(key).contains(key) && !at(key).is_null(); }
  const Json& at(const char* key) const { return holder(key).at(key); }
  Settings child(const char* key) const { return {at(key), origin_}; }
  // The same, but for the keys that `overrides` has. That may be null.
  Settings with(const Json* overrides) const {
    Settings changed = *this;
    changed.overrides_ = overrides;
    return changed;
  }
  Settings about(const Json& other) const { return {other, origin_}; }

  template <class T>
  T value(const char* key, const T& fallback) const {
    return has(key) ? at(key).get<T>() : fallback;
  }

  // As Python takes it: files write 0 and 1 too.
  bool truthy(const char* key) const { return has(key) && at(key) != false && at(key) != 0; }

  // With no fallback the key is required.
  double positive(const char* key, double fallback = 0) const {
    if (!has(key) && fallback == 0) refuse(fmt::format("{} is missing", key));
    if (!has(key)) return fallback;
    const Json& number = at(key);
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

  // SiLU if the key is absent.
  Activation activation(const char* key) const {
    const auto name = value<std::string>(key, "silu");
    for (const auto& [spelling, named] : activation_names) {
      if (spelling == name) return named;
    }
    refuse(fmt::format("{} \"{:.40}\" is not supported", key, name), "use a model with silu, relu or gelu");
  }

  [[noreturn]] void refuse(const std::string& problem, const std::string& fix = damaged_fix) const {
    throw Error(fmt::format("{}: {}", origin_, problem), fix);
  }

 private:
  const Json& holder(const char* key) const {
    return overrides_ != nullptr && overrides_->contains(key) ? *overrides_ : object_;
  }

  const Json& object_;
  const Json* overrides_ = nullptr;
  std::string_view origin_;
};

}  // namespace hotrow
