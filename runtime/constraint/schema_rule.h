#pragma once

#include "runtime/constraint/json_syntax.h"
#include "runtime/constraint/schema.h"

namespace hotrow {

// A rule for JSON values of the given types that satisfy `schema`. It need not allow every such value: properties come
// in the schema's order, and others than those listed only if "additionalProperties" asks for them.
StateId add_schema_rule(JsonSyntax& syntax, const OrderedJson& schema, unsigned types = Types::all,
                        Strictness strictness = Strictness::strict);

// The two halves of compile_json_schema().
std::shared_ptr<const OrderedJson> parse_schema(std::string_view text);
std::shared_ptr<const Grammar> compile_parsed_schema(const OrderedJson& schema);

}  // namespace hotrow
