#pragma once

#include "runtime/constraint/json_syntax.h"
#include "runtime/constraint/schema.h"

namespace hotrow {

// A rule for JSON values of the given types that satisfy `schema`. It need not allow every such value: properties come
// in the schema's order, and others than those listed only if "additionalProperties" asks for them.
StateId add_schema_rule(JsonSyntax& syntax, const OrderedJson& schema, unsigned types = Types::all,
                        Strictness strictness = Strictness::strict);

// An object that is not written as JSON: the arguments of a call, in a model's own format.
struct MemberSyntax {
  std::string open, separator, close;  // `close` is not empty
  Quotes name;                         // without escapes
  std::optional<Quotes> string;        // for a value that is one; otherwise it is like the rest
  std::string value_open, value_close;
  bool breaks_lines = false;  // a line break may precede each member, each value's opening, and `close`
};
StateId add_members_rule(JsonSyntax& syntax, const OrderedJson& schema, const MemberSyntax& members,
                         Strictness strictness);

// The two halves of compile_json_schema().
std::shared_ptr<const OrderedJson> parse_schema(std::string_view text);
std::shared_ptr<const Grammar> compile_parsed_schema(const OrderedJson& schema,
                                                     Strictness strictness = Strictness::strict);

}  // namespace hotrow
