#include "apps/api/messages.h"

#include "apps/api/block_responder.h"
#include "apps/api/job_reader.h"

namespace hotrow::app {
namespace {

// Claude Code starts its system prompt with such a block, which changes with each request and would void the cache.
constexpr std::string_view billing_header = "x-anthropic-billing-header:";

// A string, or a list of text blocks.
std::string read_block_text(Fields& owner, const char* name, bool is_result = false) {
  if (const OrderedJson* given = owner.find(name); given == nullptr || given->is_string()) return owner.string(name);
  std::string text;
  for (Fields block : owner.objects(name)) {
    const std::string type = block.string("type");
    if (type != "text" && !is_result) block.refuse("type", "must be text");
    const std::string more = type == "text" ? block.string("text") : unreadable_part(type);
    if (is_result || !more.starts_with(billing_header)) add_line(text, more);
  }
  return text;
}

void add_block(Fields& block, Message& message, std::vector<Message>& results) {
  const std::string type = block.string("type");
  if (type == "text") {
    add_line(message.content, block.string("text"));
  } else if (type == "thinking") {
    add_line(message.reasoning, block.string("thinking"));
  } else if (type == "tool_use") {
    const OrderedJson* input = block.find("input", JsonType::object);
    message.calls.push_back(
        {block.string("id"), block.required_string("name"), input != nullptr ? *input : OrderedJson::object()});
  } else if (type == "tool_result") {
    const std::string text = (block.flag("is_error", false) ? "Error: " : "") + read_block_text(block, "content", true);
    results.push_back({.role = Speaker::tool, .content = text, .call_id = block.string("tool_use_id")});
  } else if (type == "document" && block.object("source").string("type") == "text") {
    add_line(message.content, block.object("source").string("data"));
  } else if (type != "redacted_thinking") {
    block.refuse("type", "must be text, thinking, tool_use or tool_result: the model reads no images or PDFs");
  }
}

// The results in a user's turn become messages of their own, before its text.
void add_turn(Fields& turn, std::vector<Message>& messages) {
  const std::string role = turn.string("role");
  if (role != "user" && role != "assistant" && role != "system") turn.refuse("role", "must be user or assistant");
  Message message{.role = role == "user" ? Speaker::user : role == "system" ? Speaker::system : Speaker::assistant};
  const size_t earlier = messages.size();
  if (const OrderedJson* content = turn.find("content"); content != nullptr && content->is_string()) {
    message.content = turn.string("content");
  } else {
    for (Fields block : turn.objects("content")) add_block(block, message, messages);
  }
  if (message.content || !message.calls.empty() || messages.size() == earlier) messages.push_back(std::move(message));
}

void read_anthropic_tools(Fields& fields, ChatRequest& request) {
  for (Fields tool : fields.has("tools") ? fields.objects("tools") : std::vector<Fields>()) {
    const OrderedJson* schema = tool.find("input_schema", JsonType::object);
    if (schema == nullptr && tool.has("type") && tool.string("type") != "custom") {
      fields.ignore("tools." + tool.string("type"));  // one that Anthropic runs or defines
      continue;
    }
    request.tools.push_back(
        make_tool(tool.required_string("name"), tool.string("description"), schema, tool.flag("strict", false)));
  }
  if (!fields.has("tool_choice")) return;
  Fields choice = fields.object("tool_choice");
  const std::string type = choice.string("type");
  if (type != "auto" && type != "any" && type != "tool" && type != "none")
    choice.refuse("type", "must be auto, any, tool or none");
  request.tool_choice = type == "auto"   ? ToolChoice::automatic
                        : type == "none" ? ToolChoice::none
                                         : ToolChoice::required;
  if (type == "tool") request.tool_name = choice.required_string("name");
  request.parallel_tool_calls = !choice.flag("disable_parallel_tool_use", false);
}

void read_anthropic_format(Fields& owner, const char* name, ChatRequest& request) {
  if (!owner.has(name)) return;
  Fields format = owner.object(name);
  if (format.string("type") != "json_schema") format.refuse("type", "must be json_schema");
  JobReader::read_named_schema(format, request);
}

// As Anthropic has it, a model thinks only when it is asked to.
void read_thinking(Fields& fields, ChatRequest& request) {
  if (fields.has("output_config")) {
    Fields output = fields.object("output_config");
    request.reasoning_effort = output.string("effort");
    read_anthropic_format(output, "format", request);
  }
  if (!fields.has("thinking") || fields.object("thinking").string("type") == "disabled") {
    request.reasoning_effort = "none";
  } else if (!request.variables.contains("enable_thinking")) {
    request.variables["enable_thinking"] = true;
  }
}

ChatRequest read_anthropic_request(JobReader& reader, Fields& fields) {
  ChatRequest request = reader.start_chat();
  reader.read_sampling();
  reader.read_stops("stop_sequences");
  if (const std::string system = read_block_text(fields, "system"); !system.empty())
    request.messages.push_back({Speaker::system, system});
  read_anthropic_tools(fields, request);
  read_anthropic_format(fields, "output_format", request);
  read_thinking(fields, request);
  fields.skip({"messages"});
  fields.settle_unread();
  for (Fields turn : fields.objects("messages")) add_turn(turn, request.messages);
  return request;
}

class MessageResponder final : public BlockResponder {
 public:
  MessageResponder(const ServedModel& served, const serving::Job& job, bool stream, bool thinks)
      : BlockResponder(served, job, stream) {
    shows_reasoning_ = thinks;
  }

  std::string begin() override {
    return named_event("message_start",
                       {{"message", message(Json::array(), {{"stop_reason", nullptr}, {"stop_sequence", nullptr}})}});
  }
  std::string keep_alive() override { return named_event("ping", Json::object()); }
  std::string fail(const http::Refusal& refusal) override {
    return "event: error\n" + event(anthropic_error_body(refusal));
  }

  std::string finish() override {
    if (stream_) {
      return named_event("message_delta", {{"delta", stop()}, {"usage", tokens()}}) +
             named_event("message_stop", Json::object());
    }
    // The arguments go in as text, which keeps the order of their keys and the digits of their numbers.
    std::string content;
    for (const Block& block : blocks_) {
      if (!block.is_whole) continue;
      Json fields = describe(block, block.text);
      const bool is_call = fields.erase("input") > 0;
      content +=
          (content.empty() ? "" : ",") + (is_call ? with_member(fields, "input", block.text) : dump_json(fields));
    }
    Json whole = message({}, stop());
    whole.erase("content");
    return with_member(whole, "content", '[' + content + ']');
  }

 private:
  static std::string with_member(const Json& object, std::string_view name, std::string_view json) {
    return fmt::format(R"({{"{}":{},{})", name, json, dump_json(object).substr(1));
  }

  static Json describe(const Block& block, const std::string& text) {
    if (block.kind == Block::Kind::text) return {{"type", "text"}, {"text", text}};
    if (block.kind == Block::Kind::reasoning)
      return {{"type", "thinking"}, {"thinking", text}, {"signature", text.empty() ? "" : signature}};
    return {{"type", "tool_use"}, {"id", block.id}, {"name", block.name}, {"input", Json::object()}};
  }

  std::string opened() override {
    return named_event("content_block_start",
                       {{"index", last_index()}, {"content_block", describe(blocks_.back(), "")}});
  }

  std::string delta(std::string_view type, const char* key, const std::string& text) const {
    return named_event("content_block_delta", {{"index", last_index()}, {"delta", {{"type", type}, {key, text}}}});
  }

  std::string extended(const std::string& text) override {
    if (blocks_.back().kind == Block::Kind::text) return delta("text_delta", "text", text);
    if (blocks_.back().kind == Block::Kind::reasoning) return delta("thinking_delta", "thinking", text);
    return delta("input_json_delta", "partial_json", text);
  }

  std::string closed() override {
    const bool is_signed = blocks_.back().kind == Block::Kind::reasoning;
    return (is_signed ? delta("signature_delta", "signature", signature) : "") +
           named_event("content_block_stop", {{"index", last_index()}});
  }

  Json stop() const {
    const StopReason reason = ending().reason;
    const char* name = reason == StopReason::token_limit    ? "max_tokens"
                       : reason == StopReason::context_full ? "model_context_window_exceeded"
                       : reason == StopReason::stop_string  ? "stop_sequence"
                       : has_called()                       ? "tool_use"
                                                            : "end_turn";
    return {{"stop_reason", name}, {"stop_sequence", reason == StopReason::stop_string ? Json(ending().stop) : Json()}};
  }

  Json tokens() const {
    const Usage used = usage();
    return {{"input_tokens", used.prompt_tokens - used.cached_tokens},
            {"cache_read_input_tokens", used.cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", used.answer_tokens}};
  }

  Json message(Json content, Json fields) const {
    fields.update({{"id", id_},
                   {"type", "message"},
                   {"role", "assistant"},
                   {"model", served_.name},
                   {"content", std::move(content)},
                   {"usage", tokens()}});
    return fields;
  }

  static constexpr auto signature = "unsigned";  // clients send back only the thinking that has one
  std::string id_ = random_id("msg_");
};

}  // namespace

Call read_message(const ServedModel& served, Fields& fields) {
  JobReader reader(served, fields);
  const ChatRequest request = read_anthropic_request(reader, fields);
  reader.add_chat("messages", request);
  const bool thinks = request.reasoning_effort != "none";
  return {std::move(reader.job), reader.stream, respond_with<MessageResponder>(served, reader.stream, thinks)};
}

Call count_message_tokens(const ServedModel& served, Fields& fields) {
  JobReader reader(served, fields);
  return answered_call(dump_json({{"input_tokens", reader.count_tokens(read_anthropic_request(reader, fields))}}));
}

std::string anthropic_error_body(const http::Refusal& refusal) {
  static const std::map<unsigned, const char*> types = {
      {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"}, {413, "request_too_large"},
      {429, "rate_limit_error"},     {500, "api_error"},        {503, "overloaded_error"}};
  const char* type = types.contains(refusal.status) ? types.at(refusal.status) : "invalid_request_error";
  // Agents know by these words that they should compact the conversation.
  const std::string start = refusal.code == "context_length_exceeded" ? "prompt is too long: " : "";
  return dump_json({{"type", "error"}, {"error", {{"type", type}, {"message", start + refusal.what()}}}});
}

}  // namespace hotrow::app
