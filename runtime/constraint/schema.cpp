#include "runtime/constraint/schema.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "runtime/base/error.h"

namespace hotrow {
namespace {

constexpr size_t max_height = 32;
constexpr uint32_t max_step = 1000;

// Any keyword that is neither read nor here is an annotation, as the standard says.
constexpr std::string_view unenforced[] = {"$dynamicRef",
                                           "$recursiveRef",
                                           "contains",
                                           "dependencies",
                                           "dependentRequired",
                                           "dependentSchemas",
                                           "if",
                                           "maxProperties",
                                           "minProperties",
                                           "not",
                                           "patternProperties",
                                           "unevaluatedItems",
                                           "unevaluatedProperties",
                                           "uniqueItems"};

void expect(bool valid, std::string_view keyword, std::string_view what) {
  if (valid) return;
  throw UsageError(fmt::format("the schema's \"{}\" must be {}", keyword, what), "correct the schema");
}

bool has_no_effect(std::string_view keyword, const OrderedJson& value) {
  return (keyword == "uniqueItems" && value == false) || (keyword == "minProperties" && value == 0);
}

uint32_t read_count(std::string_view keyword, const OrderedJson& value) {
  const double count = number_in(value).value_or(0);
  expect(Types::of(value) == Types::whole && count >= 0, keyword, "a whole number that is not negative");
  return static_cast<uint32_t>(std::min<double>(count, UINT32_MAX));
}

unsigned read_types(const OrderedJson& value) {
  constexpr std::pair<std::string_view, unsigned> names[] = {
      {"null", Types::null},     {"boolean", Types::boolean}, {"integer", Types::whole}, {"number", Types::number},
      {"string", Types::string}, {"array", Types::array},     {"object", Types::object}};
  unsigned types = 0;
  if (value.is_array()) {
    for (const OrderedJson& item : value) types |= read_types(item);
  }
  for (const auto& [name, type] : names) types |= string_in(value) == name ? type : 0;
  expect(types != 0, "type", "null, boolean, integer, number, string, array or object, or a list of those");
  return types;
}

unsigned read_number_keyword(NumberRange& range, std::string_view keyword, const OrderedJson& value) {
  const double number = number_in(value).value_or(0);
  if (keyword == "multipleOf") {
    expect(Types::of(value) == Types::whole && number >= 1 && number <= max_step, keyword,
           fmt::format("a whole number from 1 to {} to be enforced", max_step));
    range.step = static_cast<uint32_t>(number);
    return Types::number;
  }
  const bool lower = keyword == "minimum" || keyword == "exclusiveMinimum";
  if (!lower && keyword != "maximum" && keyword != "exclusiveMaximum") return 0;
  expect(number_in(value).has_value(), keyword, "a number");
  const bool was_rounded = !value.is_number_float() && std::abs(number) >= 0x1p53;
  const bool or_equal = !keyword.starts_with("exclusive") && !was_rounded;
  if (lower) {
    range.require_above(number, or_equal);
  } else {
    range.require_below(number, or_equal);
  }
  return Types::number;
}

unsigned read_string_keyword(Schema& schema, std::string_view keyword, const OrderedJson& value) {
  if (keyword == "minLength" || keyword == "maxLength") {
    (keyword == "minLength" ? schema.min_length : schema.max_length) = read_count(keyword, value);
  } else if (keyword == "pattern" || keyword == "format") {
    expect(value.is_string(), keyword, "a string");
    (keyword == "pattern" ? schema.pattern : schema.format) = string_in(value);
  } else {
    return 0;
  }
  return Types::string;
}

// A step of a JSON pointer in a URI fragment.
std::string unescape(std::string_view text) {
  std::string step;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    const char* digits = text.data() + i + 1;
    if (byte == '%' && i + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      i += 2;
    } else if (text.substr(i, 2) == "~0" || text.substr(i, 2) == "~1") {
      byte = text[++i] == '0' ? '~' : '/';
    }
    step += static_cast<char>(byte);
  }
  return step;
}

// Definitions are often shared, so each is visited once.
class TypeFinder {
 public:
  void add_properties(const Schema& schema, std::map<std::string, unsigned, std::less<>>& types) {
    if (!visited_.insert(&schema).second) return;
    for (const auto& [name, property] : schema.properties) types[std::string(name)] |= types_of(*property);
    for (const Schema::List* list : {&schema.all_of, &schema.any_of, &schema.one_of}) {
      for (const Schema* part : *list) add_properties(*part, types);
    }
  }

 private:
  unsigned types_of(const Schema& schema) {
    if (const auto known = types_.find(&schema); known != types_.end()) return known->second;
    unsigned types = schema.types == Types::all && schema.described != 0 ? schema.described : schema.types;
    const auto keep_any_of = [&](const auto& options, auto types_of_one) {
      unsigned any = options.empty() ? Types::all : 0;
      for (const auto* option : options) any |= types_of_one(*option);
      types &= any;
    };
    for (const auto& values : schema.enums) keep_any_of(values, Types::of);
    for (const Schema::List* list : {&schema.any_of, &schema.one_of})
      keep_any_of(*list, [&](const Schema& option) { return types_of(option); });
    for (const Schema* part : schema.all_of) types &= types_of(*part);
    types_[&schema] = types;
    return types;
  }

  std::set<const Schema*> visited_;
  std::map<const Schema*, unsigned> types_;
};

}  // namespace

std::map<std::string, unsigned, std::less<>> property_types(const OrderedJson& root) {
  std::map<std::string, unsigned, std::less<>> types;
  try {
    GrammarBuilder budget;
    TypeFinder().add_properties(SchemaDocument(root, Strictness::loose, budget).root(), types);
  } catch (const UsageError&) {
    return {};
  }
  return types;
}

unsigned Types::of(const OrderedJson& value) {
  if (const std::optional<double> amount = number_in(value)) return *amount == std::floor(*amount) ? whole : fraction;
  if (value.is_array()) return array;
  if (value.is_object()) return object;
  return value.is_string() ? string : value.is_boolean() ? boolean : null;
}

const Schema* Schema::property(std::string_view name) const {
  const auto found = properties.find(name);
  return found != properties.end() ? found->second : additional_properties;
}

SchemaDocument::SchemaDocument(const OrderedJson& root, Strictness strictness, GrammarBuilder& budget)
    : root_(root), strictness_(strictness), budget_(budget) {
  schema_at(root);
  while (!unread_.empty()) {
    const OrderedJson& json = *unread_.back();
    unread_.pop_back();
    read(json);
  }
  for (const auto& [json, schema] : schemas_) height(schema, 0);
}

const Schema* SchemaDocument::schema_at(const OrderedJson& json) {
  constexpr size_t schema_cost = 50;
  if (!json.is_object() && !json.is_boolean()) {
    throw UsageError(fmt::format("the schema has {:.60} where a schema should be", dump_spaced(json)),
                     "write an object there");
  }
  const auto [entry, is_new] = schemas_.try_emplace(&json);
  if (is_new) {
    budget_.spend(schema_cost);
    unread_.push_back(&json);
  }
  return &entry->second;
}

Schema::List SchemaDocument::schemas_in(std::string_view keyword, const OrderedJson& list) {
  expect(list.is_array() && !list.empty(), keyword, "a list of schemas");
  Schema::List schemas;
  for (const OrderedJson& item : list) schemas.push_back(schema_at(item));
  return schemas;
}

const OrderedJson& SchemaDocument::resolve(const OrderedJson& reference) {
  std::string_view path = string_in(reference);
  const OrderedJson* target = path == "#" || path.starts_with("#/") ? &root_ : nullptr;
  for (size_t slash = 0; target != nullptr && (slash = path.find('/')) != path.npos;) {
    path.remove_prefix(slash + 1);
    const std::string step = unescape(path.substr(0, path.find('/')));
    budget_.spend(1);
    size_t index = SIZE_MAX;
    std::from_chars(step.data(), step.data() + step.size(), index);
    target = target->is_array() && index < target->size() ? &(*target)[index] : find_member(*target, step);
  }
  if (target != nullptr) return *target;
  throw UsageError(fmt::format("the schema's \"$ref\": {:.100} is not a place in it", dump_spaced(reference)),
                   "put the definition under \"$defs\", and refer to it as \"#/$defs/NAME\"");
}

void SchemaDocument::read(const OrderedJson& json) {
  Schema& schema = schemas_.at(&json);
  if (json == false) schema.types = 0;
  if (!json.is_object()) return;
  for (const auto& member : json.items()) {
    try {
      read_keyword(json, member.key(), member.value());
    } catch (const UsageError&) {
      if (strictness_ == Strictness::strict) throw;
    }
  }
  // "additionalProperties" does not apply to the names that the patterns match.
  if (find_member(json, "patternProperties") != nullptr && !schema.name_pattern) schema.additional_properties = nullptr;
}

// Those that pydantic and zod write with keywords which cannot be enforced in general, or which mean another thing
// today.
bool SchemaDocument::read_special_form(const OrderedJson& json, Schema& schema, std::string_view keyword,
                                       const OrderedJson& value) {
  if (keyword == "not" && value.is_object() && value.empty()) {
    schema.all_of.push_back(schema_at(nothing_));
  } else if (keyword == "items" && value.is_array()) {
    schema.described |= read_array_keyword(schema, "prefixItems", value);
  } else if (keyword == "additionalItems") {
    if (find_member(json, "items", JsonType::array) != nullptr) schema.items = schema_at(value);
  } else if (keyword == "patternProperties" && value.is_object() && value.size() == 1 && !json.contains("properties") &&
             !json.contains("required") && json.value("additionalProperties", OrderedJson(false)).is_boolean()) {
    schema.described |= Types::object;
    schema.name_pattern = value.begin().key();
    schema.additional_properties = schema_at(value.front());
  } else {
    return keyword == "additionalProperties" && schema.name_pattern;
  }
  return true;
}

void SchemaDocument::read_keyword(const OrderedJson& json, std::string_view keyword, const OrderedJson& value) {
  Schema& schema = schemas_.at(&json);
  if (read_special_form(json, schema, keyword, value)) return;
  const bool moves_references = keyword == "$id" && &json != &root_ && !string_in(value).starts_with('#');
  if (moves_references ||
      (std::count(std::begin(unenforced), std::end(unenforced), keyword) > 0 && !has_no_effect(keyword, value))) {
    throw UsageError(fmt::format("the schema's \"{}\" cannot be enforced", keyword),
                     "remove that keyword, and check for it after the answer");
  }
  schema.described |= read_number_keyword(schema.range, keyword, value) | read_string_keyword(schema, keyword, value) |
                      read_array_keyword(schema, keyword, value) | read_object_keyword(schema, keyword, value);
  read_general_keyword(schema, keyword, value);
}

unsigned SchemaDocument::read_array_keyword(Schema& schema, std::string_view keyword, const OrderedJson& value) {
  if (keyword == "minItems" || keyword == "maxItems") {
    (keyword == "minItems" ? schema.min_items : schema.max_items) = read_count(keyword, value);
  } else if (keyword == "items") {
    schema.items = schema_at(value);
  } else if (keyword == "prefixItems") {
    schema.prefix_items = schemas_in(keyword, value);
  } else {
    return 0;
  }
  return Types::array;
}

unsigned SchemaDocument::read_object_keyword(Schema& schema, std::string_view keyword, const OrderedJson& value) {
  if (keyword == "properties") {
    expect(value.is_object(), keyword, "an object");
    schema.lists_properties = true;
    for (const auto& member : value.items()) schema.property_order.emplace_back(member.key());
    for (const auto& member : value.items()) schema.properties[member.key()] = schema_at(member.value());
  } else if (keyword == "required") {
    expect(value.is_array(), keyword, "a list of names");
    for (const OrderedJson& name : value) {
      expect(name.is_string(), keyword, "a list of names");
      schema.required.insert(string_in(name));
    }
  } else if (keyword == "additionalProperties") {
    schema.additional_properties = schema_at(value);
  } else if (keyword == "propertyNames") {
    schema.names = schema_at(value);
  } else {
    return 0;
  }
  return Types::object;
}

void SchemaDocument::read_general_keyword(Schema& schema, std::string_view keyword, const OrderedJson& value) {
  if (keyword == "type") {
    schema.types = read_types(value);
  } else if (keyword == "const") {
    schema.enums.push_back({&value});
  } else if (keyword == "enum") {
    expect(value.is_array(), keyword, "a list");
    schema.enums.emplace_back();
    for (const OrderedJson& item : value) schema.enums.back().push_back(&item);
  } else if (keyword == "$ref") {
    schema.all_of.push_back(schema_at(resolve(value)));
  } else if (keyword == "allOf") {
    for (const Schema* part : schemas_in(keyword, value)) schema.all_of.push_back(part);
  } else if (keyword == "anyOf" || keyword == "oneOf") {
    (keyword == "anyOf" ? schema.any_of : schema.one_of) = schemas_in(keyword, value);
  }
}

// The longest chain of schemas that describe the same value. One that comes back to its start has no meaning.
size_t SchemaDocument::height(const Schema& schema, size_t depth) {
  const auto known = heights_.find(&schema);
  size_t result = known != heights_.end() ? known->second : 0;
  if (depth + result > max_height) {
    throw UsageError(
        fmt::format("the schema's $ref, allOf, anyOf and oneOf form a circle, or a chain of more than {}", max_height),
        "let a schema refer to itself only inside a property or an item");
  }
  if (known != heights_.end()) return result;
  for (const Schema::List* list : {&schema.all_of, &schema.any_of, &schema.one_of}) {
    for (const Schema* part : *list) result = std::max(result, 1 + height(*part, depth + 1));
  }
  return heights_[&schema] = result;
}

}  // namespace hotrow
