#include "runtime/constraint/schema.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "runtime/base/error.h"

namespace hotrow {
namespace {

using Kind = OrderedJson::Kind;

constexpr size_t max_height = 32;
constexpr uint32_t max_step = 1000;

// Any keyword that is neither read nor here is an annotation, as the standard says.
constexpr std::string_view unenforced[] = {"$dynamicRef",
                                           "$recursiveRef",
                                           "additionalItems",
                                           "contains",
                                           "dependencies",
                                           "dependentRequired",
                                           "dependentSchemas",
                                           "if",
                                           "maxProperties",
                                           "minProperties",
                                           "not",
                                           "patternProperties",
                                           "propertyNames",
                                           "unevaluatedItems",
                                           "unevaluatedProperties",
                                           "uniqueItems"};

void expect(bool valid, std::string_view keyword, std::string_view what) {
  if (valid) return;
  throw UsageError(fmt::format("the schema's \"{}\" must be {}", keyword, what), "correct the schema");
}

bool has_no_effect(std::string_view keyword, const OrderedJson& value) {
  return (keyword == "uniqueItems" && value.is_false()) || (keyword == "minProperties" && value.text == "0") ||
         (keyword == "propertyNames" && value.dump() == R"({"type": "string"})");
}

uint32_t read_count(std::string_view keyword, const OrderedJson& value) {
  expect(Types::of(value) == Types::whole && value.number >= 0, keyword, "a whole number that is not negative");
  return static_cast<uint32_t>(std::min<double>(value.number, UINT32_MAX));
}

unsigned read_types(const OrderedJson& value) {
  constexpr std::pair<std::string_view, unsigned> names[] = {
      {"null", Types::null},     {"boolean", Types::boolean}, {"integer", Types::whole}, {"number", Types::number},
      {"string", Types::string}, {"array", Types::array},     {"object", Types::object}};
  unsigned types = 0;
  if (value.is(Kind::array)) {
    for (const OrderedJson& item : value.items) types |= read_types(item);
  }
  for (const auto& [name, type] : names) types |= value.is(Kind::string) && value.text == name ? type : 0;
  expect(types != 0, "type", "null, boolean, integer, number, string, array or object, or a list of those");
  return types;
}

unsigned read_number_keyword(NumberRange& range, std::string_view keyword, const OrderedJson& value) {
  if (keyword == "multipleOf") {
    expect(Types::of(value) == Types::whole && value.number >= 1 && value.number <= max_step, keyword,
           fmt::format("a whole number from 1 to {} to be enforced", max_step));
    range.step = static_cast<uint32_t>(value.number);
    return Types::number;
  }
  const bool lower = keyword == "minimum" || keyword == "exclusiveMinimum";
  if (!lower && keyword != "maximum" && keyword != "exclusiveMaximum") return 0;
  expect(value.is_number(), keyword, "a number");
  const bool was_rounded = value.is(Kind::integer) && std::abs(value.number) >= 0x1p53;
  const bool or_equal = !keyword.starts_with("exclusive") && !was_rounded;
  lower ? range.require_above(value.number, or_equal) : range.require_below(value.number, or_equal);
  return Types::number;
}

unsigned read_string_keyword(Schema& schema, std::string_view keyword, const OrderedJson& value) {
  if (keyword == "minLength" || keyword == "maxLength") {
    (keyword == "minLength" ? schema.min_length : schema.max_length) = read_count(keyword, value);
  } else if (keyword == "pattern" || keyword == "format") {
    expect(value.is(Kind::string), keyword, "a string");
    (keyword == "pattern" ? schema.pattern : schema.format) = value.text;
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

}  // namespace

unsigned Types::of(const OrderedJson& value) {
  if (value.is_number()) return value.number == std::floor(value.number) ? whole : fraction;
  if (value.is(Kind::array)) return array;
  if (value.is(Kind::object)) return object;
  return value.is(Kind::string) ? string : value.is(Kind::boolean) ? boolean : null;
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
  if (!json.is(Kind::object) && !json.is(Kind::boolean)) {
    throw UsageError(fmt::format("the schema has {:.60} where a schema should be", json.dump()),
                     "write an object there; for a list of items by position, use \"prefixItems\"");
  }
  const auto [entry, is_new] = schemas_.try_emplace(&json);
  if (is_new) {
    budget_.spend(schema_cost);
    unread_.push_back(&json);
  }
  return &entry->second;
}

Schema::List SchemaDocument::schemas_in(std::string_view keyword, const OrderedJson& list) {
  expect(list.is(Kind::array) && !list.items.empty(), keyword, "a list of schemas");
  Schema::List schemas;
  for (const OrderedJson& item : list.items) schemas.push_back(schema_at(item));
  return schemas;
}

const OrderedJson& SchemaDocument::resolve(const OrderedJson& reference) {
  std::string_view path = reference.text;
  const OrderedJson* target = path == "#" || path.starts_with("#/") ? &root_ : nullptr;
  for (size_t slash = 0; target != nullptr && (slash = path.find('/')) != path.npos;) {
    path.remove_prefix(slash + 1);
    const std::string step = unescape(path.substr(0, path.find('/')));
    budget_.spend(1 + target->keys.size() / 16);
    size_t index = SIZE_MAX;
    std::from_chars(step.data(), step.data() + step.size(), index);
    target = target->is(Kind::array) && index < target->items.size() ? &target->items[index] : target->find(step);
  }
  if (target != nullptr) return *target;
  throw UsageError(fmt::format("the schema's \"$ref\": {:.100} is not a place in it", reference.dump()),
                   "put the definition under \"$defs\", and refer to it as \"#/$defs/NAME\"");
}

void SchemaDocument::read(const OrderedJson& json) {
  Schema& schema = schemas_.at(&json);
  if (json.is_false()) schema.types = 0;
  for (size_t i = 0; i < json.keys.size(); ++i) {
    try {
      read_keyword(json, json.keys[i], json.items[i]);
    } catch (const UsageError&) {
      if (strictness_ == Strictness::strict) throw;
    }
  }
  // "additionalProperties" does not apply to the names that the patterns match.
  if (json.find("patternProperties") != nullptr) schema.additional_properties = nullptr;
}

void SchemaDocument::read_keyword(const OrderedJson& json, std::string_view keyword, const OrderedJson& value) {
  const bool moves_references = keyword == "$id" && &json != &root_ && !value.text.starts_with('#');
  if (moves_references ||
      (std::count(std::begin(unenforced), std::end(unenforced), keyword) > 0 && !has_no_effect(keyword, value))) {
    throw UsageError(fmt::format("the schema's \"{}\" cannot be enforced", keyword),
                     "remove that keyword, and check for it after the answer");
  }
  const bool is_draft_7_tuple = keyword == "items" && value.is(Kind::array);
  if (is_draft_7_tuple && strictness_ == Strictness::loose) keyword = "prefixItems";
  Schema& schema = schemas_.at(&json);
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
    expect(value.is(Kind::object), keyword, "an object");
    schema.lists_properties = true;
    schema.property_order.assign(value.keys.begin(), value.keys.end());
    for (size_t i = 0; i < value.keys.size(); ++i) schema.properties[value.keys[i]] = schema_at(value.items[i]);
  } else if (keyword == "required") {
    expect(value.is(Kind::array), keyword, "a list of names");
    for (const OrderedJson& name : value.items) {
      expect(name.is(Kind::string), keyword, "a list of names");
      schema.required.insert(name.text);
    }
  } else if (keyword == "additionalProperties") {
    schema.additional_properties = schema_at(value);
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
    expect(value.is(Kind::array), keyword, "a list");
    schema.enums.emplace_back();
    for (const OrderedJson& item : value.items) schema.enums.back().push_back(&item);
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
