#pragma once

#include <map>
#include <optional>
#include <set>

#include "runtime/base/ordered_json.h"
#include "runtime/constraint/number_rule.h"

// What a JSON Schema document says, apart from how it is enforced.
namespace hotrow {

// A set of JSON's types. A number is `whole` or a `fraction`.
struct Types {
  static constexpr unsigned null = 1, boolean = 2, whole = 4, fraction = 8, string = 16, array = 32, object = 64;
  static constexpr unsigned number = whole | fraction, all = 127;
  static unsigned of(const OrderedJson& value);
};

// One schema object, with its keywords read and checked.
struct Schema {
  using List = std::vector<const Schema*>;

  unsigned types = Types::all;
  unsigned described = 0;                              // the types that its other keywords are about
  std::vector<std::vector<const OrderedJson*>> enums;  // from "enum" and "const": the value is in each
  NumberRange range;
  uint32_t min_length = 0, max_length = UINT32_MAX;
  std::optional<std::string_view> pattern, format;
  uint32_t min_items = 0, max_items = UINT32_MAX;
  List prefix_items;
  const Schema* items = nullptr;
  bool lists_properties = false;
  std::vector<std::string_view> property_order;
  std::map<std::string_view, const Schema*> properties;
  std::set<std::string_view> required;
  const Schema* additional_properties = nullptr;
  const Schema* names = nullptr;                 // "propertyNames"
  std::optional<std::string_view> name_pattern;  // all its properties are written to match it
  List all_of;                                   // with the target of "$ref"
  List any_of, one_of;

  bool says_nothing_itself() const { return types == Types::all && described == 0 && enums.empty(); }
  // Null where anything is allowed.
  const Schema* item(size_t index) const { return index < prefix_items.size() ? prefix_items[index] : items; }
  const Schema* property(std::string_view name) const;
};

// What becomes of a keyword that is malformed or cannot be enforced.
enum class Strictness {
  strict,  // a UsageError that names it
  loose,   // it is left out
};

// Every schema that the root reaches.
class SchemaDocument {
 public:
  // `root` must outlive it. The work is charged to `budget`.
  SchemaDocument(const OrderedJson& root, Strictness strictness, GrammarBuilder& budget);
  SchemaDocument(const SchemaDocument&) = delete;

  const Schema& root() const { return schemas_.at(&root_); }

 private:
  const Schema* schema_at(const OrderedJson& json);
  Schema::List schemas_in(std::string_view keyword, const OrderedJson& list);
  const OrderedJson& resolve(const OrderedJson& reference);
  void read(const OrderedJson& json);
  void read_keyword(const OrderedJson& json, std::string_view keyword, const OrderedJson& value);
  bool read_special_form(const OrderedJson& json, Schema& schema, std::string_view keyword, const OrderedJson& value);
  // Each returns the types that the keyword is about, or 0 if it is not one of its keywords.
  unsigned read_array_keyword(Schema& schema, std::string_view keyword, const OrderedJson& value);
  unsigned read_object_keyword(Schema& schema, std::string_view keyword, const OrderedJson& value);
  void read_general_keyword(Schema& schema, std::string_view keyword, const OrderedJson& value);
  size_t height(const Schema& schema, size_t depth);

  const OrderedJson& root_;
  const OrderedJson nothing_ = false;
  Strictness strictness_;
  GrammarBuilder& budget_;
  std::map<const OrderedJson*, Schema> schemas_;
  std::vector<const OrderedJson*> unread_;
  std::map<const Schema*, size_t> heights_;
};

// The Types that each named property of an object may have. None are named if `root` cannot be read.
std::map<std::string, unsigned, std::less<>> property_types(const OrderedJson& root);

}  // namespace hotrow
