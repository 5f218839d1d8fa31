#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/insertion_ordered_map.h"

namespace hotrow {

// JSON from a request. Keys keep their order, which templates and schemas depend on. An integer of over 64 bits keeps
// its digits, as in Python: it is a binary value, which only the functions below understand.
using OrderedJson = nlohmann::basic_json<InsertionOrderedMap>;
using JsonType = OrderedJson::value_t;

constexpr size_t usual_max_json_values = 250'000;

// A UsageError that names `what` if the text is not JSON, nests deeper than 64 levels or has too many values.
OrderedJson parse_ordered_json(std::string_view text, std::string_view what, size_t max_values = usual_max_json_values);
// The same for text that a model wrote: nothing in place of the error.
std::optional<OrderedJson> try_parse_ordered_json(std::string_view text);

// Null if `json` is not an object with that key.
const OrderedJson* find_member(const OrderedJson& json, std::string_view key);
// Null also if the value is of another type.
const OrderedJson* find_member(const OrderedJson& json, std::string_view key, JsonType type);

// Empty if it is not a string.
std::string_view string_in(const OrderedJson& json);
// The digits of an integer of over 64 bits, with any sign; or else empty.
std::string_view long_integer(const OrderedJson& json);
// Of any size, rounded.
std::optional<double> number_in(const OrderedJson& json);

// On one line, with a space after each comma and colon, as models write it.
std::string dump_spaced(const OrderedJson& json);

// How JSON writes this byte of a string; empty if as it is.
std::string json_escape(char byte);
std::string quote_json(std::string_view text);

}  // namespace hotrow
