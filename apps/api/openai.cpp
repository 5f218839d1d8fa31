#include "apps/api/openai.h"

#include "apps/api/infill.h"
#include "apps/api/job_reader.h"
#include "apps/api/openai_responder.h"
#include "runtime/chat/openai_format.h"

namespace hotrow::app {
namespace {

ChoiceStyle read_choices(JobReader& reader, Fields& fields) {
  reader.read_sampling();
  reader.read_stops("stop");
  reader.job.answers_each = fields.number<size_t>("n", 1, max_answers).value_or(1);
  return {.stream_usage = fields.has("stream_options") && fields.object("stream_options").flag("include_usage", false)};
}

void read_chat_tools(Fields& fields, ChatRequest& request) {
  const OrderedJson* tools = fields.find("tools", JsonType::array);
  if (tools != nullptr) request.tools = read_openai_tools(*tools);
  if (read_plain_tool_choice(fields, request)) return;
  Fields choice = fields.object("tool_choice");
  const std::string type = choice.string("type");
  if (type == "allowed_tools") return restrict_tools(choice.object("allowed_tools"), request);
  if (type != "function") choice.refuse("type", "must be function or allowed_tools");
  request.tool_choice = ToolChoice::required;
  request.tool_name = choice.object("function").required_string("name");
}

// Clients also ask for it as OpenRouter and DeepSeek have it.
std::string read_chat_effort(Fields& fields) {
  std::string effort = fields.string("reasoning_effort");
  if (effort.empty() && fields.has("reasoning")) {
    Fields reasoning = fields.object("reasoning");
    effort = reasoning.flag("enabled", true) ? reasoning.string("effort") : "none";
  }
  return fields.has("thinking") && fields.object("thinking").string("type") == "disabled" ? "none" : effort;
}

Json describe_served_model(const std::string& name, std::time_t created) {
  return {{"id", name}, {"object", "model"}, {"created", created}, {"owned_by", "hotrow"}};
}

}  // namespace

Call read_chat_completion(const ServedModel& served, Fields& fields) {
  JobReader reader(served, fields);
  ChatRequest request = reader.start_chat();
  ChoiceStyle style = read_choices(reader, fields);
  style.is_chat = true;
  const auto top = fields.number<size_t>("top_logprobs", 0, max_top_logprobs);
  if (fields.flag("logprobs", false)) reader.job.options.top_logprobs = top.value_or(0);
  if (top > 0U && !reader.job.options.top_logprobs) fields.refuse("top_logprobs", "needs `logprobs` to be true");
  reader.read_constraint(request);
  read_chat_tools(fields, request);
  request.reasoning_effort = read_chat_effort(fields);
  const OrderedJson* messages = fields.find("messages", JsonType::array);
  fields.settle_unread();
  if (messages == nullptr) fields.refuse("messages", "is required");
  request.messages = read_openai_messages(*messages);
  reader.add_chat("messages", request);
  return {std::move(reader.job), reader.stream, respond_with<ChoiceResponder>(served, reader.stream, style)};
}

Call read_text_completion(const ServedModel& served, Fields& fields) {
  JobReader reader(served, fields);
  serving::Job& job = reader.job;
  job.options.max_tokens = 16;
  ChoiceStyle style = read_choices(reader, fields);
  if (fields.number<size_t>("best_of", 1, max_answers).value_or(job.answers_each) != job.answers_each)
    fields.refuse("best_of", "is not supported; ask for `n` answers with `logprobs`, and pick the best");
  job.options.top_logprobs = fields.number<size_t>("logprobs", 0, max_top_logprobs);
  style.echo = fields.flag("echo", false);
  if (style.echo && job.options.top_logprobs) {
    job.readout = serving::Readout::logprobs;
    job.reuse = serving::Reuse::none;
    job.options.scores_end = true;  // evaluation harnesses drop the last entry, as the sampled one
  }
  const std::string suffix = fields.string("suffix");
  const auto grammar = reader.read_plain_grammar();
  const std::span<const OrderedJson> prompts = reader.read_prompts("prompt");
  fields.settle_unread();
  if (prompts.size() * job.answers_each > max_answers)
    fields.refuse("prompt", fmt::format("and `n` ask for over {} answers; send several requests", max_answers));
  for (const OrderedJson& prompt : prompts) {
    if (!suffix.empty() && (!prompt.is_string() || style.echo))
      fields.refuse("suffix", "needs a prompt of text, and no `echo`");
    std::vector<Token> tokens = suffix.empty() ? reader.read_tokens("prompt", prompt)
                                               : infill_prompt(served, {prompt.get<std::string>(), suffix}, "suffix");
    style.prompts.push_back(prompt.is_string() ? prompt.get<std::string>() : spell(served.rules.tokenizer, tokens));
    reader.add_prompt("prompt", plain_prompt(std::move(tokens), grammar));
  }
  return {std::move(job), reader.stream, respond_with<ChoiceResponder>(served, reader.stream, style)};
}

std::string model_body(const std::string& name, std::time_t created) {
  return dump_json(describe_served_model(name, created));
}

std::string model_list_body(const std::string& name, std::time_t created) {
  return dump_json({{"object", "list"}, {"data", Json::array({describe_served_model(name, created)})}});
}

}  // namespace hotrow::app
