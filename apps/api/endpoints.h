#pragma once

#include "apps/api/call.h"

namespace hotrow::app {

// One that takes JSON by POST.
struct Endpoint {
  std::string_view path;
  ReadCall read;
  const char* input;  // the parameter that holds the prompt
  std::string (*error_body)(const http::Refusal&);
};

std::span<const Endpoint> endpoints();
// As in llama-server, OpenAI's chat endpoints may lack their "/v1". Null if there is none.
const Endpoint* find_endpoint(std::string_view path);

// Throws a Refusal. `ignored` gets the names of the fields that had no effect, and are not known to be hints.
Call read_call(const ServedModel& served, const Endpoint& endpoint, std::string_view body,
               std::vector<std::string>& ignored);

// In OpenAI's shape, unless the path is another API's.
std::string error_body(std::string_view path, const http::Refusal& refusal);
std::string explain(const Error& error);

}  // namespace hotrow::app
