#pragma once

#include <string_view>
#include <vector>

namespace hotrow::test {

// A Jinja template, and optionally its variables as JSON.
void fuzz_template(const std::vector<std::string_view>& files);
// A JSON Schema.
void fuzz_schema(const std::vector<std::string_view>& files);
// A GBNF grammar.
void fuzz_gbnf(const std::vector<std::string_view>& files);
// A byte that picks a template, messages, tools, and the text of a reply.
void fuzz_chat(const std::vector<std::string_view>& files);
// An endpoint's path, a request's body, and the text of a reply.
void fuzz_request(const std::vector<std::string_view>& files);

}  // namespace hotrow::test
