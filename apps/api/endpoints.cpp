#include "apps/api/endpoints.h"

#include "apps/api/embeddings.h"
#include "apps/api/llama_server.h"
#include "apps/api/messages.h"
#include "apps/api/openai.h"
#include "apps/api/responses.h"
#include "runtime/tokenizer/prompt_limit.h"

namespace hotrow::app {
namespace {

constexpr Endpoint endpoint_table[] = {
    {"/v1/chat/completions", read_chat_completion, "messages", openai_error_body},
    {"/v1/completions", read_text_completion, "prompt", openai_error_body},
    {"/v1/responses", read_response, "input", openai_error_body},
    {"/v1/responses/input_tokens", count_response_tokens, "input", openai_error_body},
    {"/v1/embeddings", read_embeddings, "input", openai_error_body},
    {"/v1/messages", read_message, "messages", anthropic_error_body},
    {"/v1/messages/count_tokens", count_message_tokens, "messages", anthropic_error_body},
    {"/completion", read_native_completion, "prompt", openai_error_body},
    {"/infill", read_infill, "input_prefix", openai_error_body},
    {"/tokenize", read_tokenize, "content", openai_error_body},
    {"/detokenize", read_detokenize, "tokens", openai_error_body},
};

}  // namespace

std::span<const Endpoint> endpoints() { return endpoint_table; }

const Endpoint* find_endpoint(std::string_view path) {
  const bool lacks_version = path == "/chat/completions" || path == "/responses";
  const std::string full = (lacks_version ? "/v1" : "") + std::string(path);
  const auto* found = std::ranges::find(endpoint_table, full, &Endpoint::path);
  return found != std::end(endpoint_table) ? found : nullptr;
}

std::string explain(const Error& error) { return fmt::format("{}; {}", error.what(), error.fix()); }

Call read_call(const ServedModel& served, const Endpoint& endpoint, std::string_view body,
               std::vector<std::string>& ignored) {
  // A chat's values cost far more memory once they are a template's. `logit_bias` may have three for each token.
  const bool is_chat = endpoint.input == std::string_view("messages") || endpoint.path.starts_with("/v1/responses");
  const size_t max_values = is_chat ? 2 * usual_max_json_values + 3 * served.rules.vocabulary : SIZE_MAX;
  try {
    const OrderedJson request = parse_ordered_json(body, "the request", max_values);
    if (!request.is_object()) throw http::Refusal(400, "the request must be a JSON object");
    Fields fields(request, ignored);
    fields.string("model");  // there is only one
    return endpoint.read(served, fields);
  } catch (const PromptTooLong& error) {
    throw http::Refusal(400, explain(error), endpoint.input, "context_length_exceeded");
  } catch (const Error& error) {
    throw http::Refusal(400, explain(error));
  }
}

std::string error_body(std::string_view path, const http::Refusal& refusal) {
  const Endpoint* endpoint = find_endpoint(path);
  return (endpoint != nullptr ? endpoint->error_body : openai_error_body)(refusal);
}

}  // namespace hotrow::app
