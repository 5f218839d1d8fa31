#include "apps/api/responses.h"

#include "apps/api/block_responder.h"
#include "apps/api/job_reader.h"
#include "runtime/chat/openai_format.h"

namespace hotrow::app {
namespace {

// The model sees every tool as a function. One in a namespace is NAMESPACE.NAME, and a custom one has this parameter.
constexpr auto custom_input = "input";

struct ToolOrigin {
  std::string name, space;
  bool is_custom = false;
};
using ToolOrigins = std::map<std::string, ToolOrigin>;  // by the name that the model sees

std::string qualified(const std::string& space, const std::string& name) {
  return space.empty() ? name : space + '.' + name;
}

// A string, or a list of parts.
std::string read_item_text(Fields& item, const char* name, bool is_result = false) {
  if (const OrderedJson* given = item.find(name); given == nullptr || given->is_string()) return item.string(name);
  std::string text;
  for (Fields part : item.objects(name)) {
    const std::string type = part.string("type");
    const bool is_text = type.ends_with("text") || type == "refusal";
    if (!is_text && !is_result)
      part.refuse("type", "must be input_text or output_text: the model reads no images or files");
    add_line(text, is_text ? part.string(type == "refusal" ? "refusal" : "text") : unreadable_part(type));
  }
  return text;
}

// Reasoning, text and calls that follow one another are one turn of the assistant's.
Message& assistants_turn(std::vector<Message>& messages) {
  if (messages.empty() || messages.back().role != Speaker::assistant) messages.push_back({Speaker::assistant});
  return messages.back();
}

void add_item(Fields& item, std::vector<Message>& messages) {
  const std::string type = item.has("type") ? item.string("type") : "message";
  if (type == "message") {
    const Speaker role = read_role(item.string("role"), "an item of input");
    const std::string text = read_item_text(item, "content");
    if (role == Speaker::assistant) return add_line(assistants_turn(messages).content, text);
    messages.push_back({role, text});
  } else if (type == "reasoning") {
    std::string text = read_item_text(item, "content");
    if (text.empty()) text = read_item_text(item, "summary");
    if (!text.empty()) add_line(assistants_turn(messages).reasoning, text);
  } else if (type == "function_call" || type == "custom_tool_call") {
    PastCall call{item.string("call_id"), qualified(item.string("namespace"), item.required_string("name"))};
    if (type == "function_call") call.arguments = read_call_arguments(item.find("arguments"));
    if (type != "function_call") call.arguments[custom_input] = item.string("input");
    assistants_turn(messages).calls.push_back(std::move(call));
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    messages.push_back(
        {.role = Speaker::tool, .content = read_item_text(item, "output", true), .call_id = item.string("call_id")});
  } else {
    item.refuse("type",
                "must be that of a message, of reasoning, or of a call or its output; this server stores nothing");
  }
}

Tool read_custom_tool(Fields& tool, const std::string& name) {
  std::string description = tool.string("description");
  if (tool.has("format") && tool.object("format").has("definition"))
    add_line(description, "The input follows this grammar:\n" + tool.object("format").string("definition"));
  OrderedJson parameters = parse_ordered_json(R"({"type": "object", "properties": {}})", "");
  parameters["properties"][custom_input]["type"] = "string";
  parameters["required"].push_back(custom_input);
  return make_tool(name, description, &parameters, true);
}

void add_tools(Fields& owner, const std::string& space, ChatRequest& request, ToolOrigins& origins) {
  for (Fields tool : owner.objects("tools")) {
    const std::string type = tool.string("type");
    if (type == "namespace" && space.empty()) {
      add_tools(tool, tool.required_string("name"), request, origins);
    } else if (type == "function" || type == "custom") {
      const std::string name = qualified(space, tool.required_string("name"));
      origins[name] = {tool.string("name"), space, type == "custom"};
      request.tools.push_back(type == "custom"
                                  ? read_custom_tool(tool, name)
                                  : make_tool(name, tool.string("description"),
                                              tool.find("parameters", JsonType::object), tool.flag("strict", false)));
    } else {
      owner.ignore("tools." + type);  // one that OpenAI runs or defines
    }
  }
}

void read_response_tool_choice(Fields& fields, ChatRequest& request) {
  if (read_plain_tool_choice(fields, request)) return;
  Fields choice = fields.object("tool_choice");
  const std::string type = choice.string("type");
  if (type == "allowed_tools") return restrict_tools(choice, request);
  if (type != "function" && type != "custom") choice.refuse("type", "must be function, custom or allowed_tools");
  request.tool_choice = ToolChoice::required;
  request.tool_name = qualified(choice.string("namespace"), choice.required_string("name"));
}

void read_text_format(Fields& fields, ChatRequest& request) {
  if (!fields.has("text") || !fields.object("text").has("format")) return;
  Fields format = fields.object("text").object("format");
  const std::string type = format.string("type");
  if (type == "json_schema" || type == "json_object") return JobReader::read_named_schema(format, request);
  if (type != "text") format.refuse("type", "must be text, json_object or json_schema");
}

ChatRequest read_response_request(JobReader& reader, Fields& fields, ToolOrigins& origins) {
  ChatRequest request = reader.start_chat();
  request.allows_prefill = false;
  reader.read_sampling();
  reader.read_stops("stop");
  if (const std::string system = fields.string("instructions"); !system.empty())
    request.messages.push_back({Speaker::system, system});
  if (fields.has("reasoning")) request.reasoning_effort = fields.object("reasoning").string("effort");
  if (fields.has("tools")) add_tools(fields, "", request, origins);
  read_response_tool_choice(fields, request);
  read_text_format(fields, request);
  const OrderedJson* input = fields.find("input");
  fields.settle_unread();
  if (input != nullptr && input->is_string()) {
    request.messages.push_back({Speaker::user, fields.string("input")});
  } else {
    for (Fields item : fields.objects("input")) add_item(item, request.messages);
  }
  return request;
}

// The settings that a response repeats.
Json repeated_settings(Fields& fields) {
  Json settings = {{"tools", Json::array()},
                   {"tool_choice", "auto"},
                   {"parallel_tool_calls", true},
                   {"store", false},
                   {"text", {{"format", {{"type", "text"}}}}},
                   {"truncation", "disabled"}};
  for (const char* name : {"tools", "tool_choice", "parallel_tool_calls", "text", "instructions", "reasoning",
                           "metadata", "max_output_tokens"}) {
    const OrderedJson* given = fields.find(name);
    if (given != nullptr || !settings.contains(name))
      settings[name] = given != nullptr ? Json::parse(dump_spaced(*given), nullptr, false) : Json();
  }
  return settings;
}

class ResponseResponder final : public BlockResponder {
 public:
  ResponseResponder(const ServedModel& served, const serving::Job& job, bool stream, ToolOrigins origins, Json settings)
      : BlockResponder(served, job, stream), origins_(std::move(origins)), settings_(std::move(settings)) {}

  std::string begin() override {
    const std::string created = send("response.created", {{"response", response("in_progress")}});
    return created + keep_alive();
  }
  std::string keep_alive() override { return send("response.in_progress", {{"response", response("in_progress")}}); }

  std::string fail(const http::Refusal& refusal) override {
    Json failed = response("failed");
    failed["error"] = {{"code", "server_error"}, {"message", refusal.what()}};
    return send("response.failed", {{"response", std::move(failed)}});
  }

  std::string finish() override {
    const std::string status = is_cut_short(ending()) ? "incomplete" : "completed";
    Json whole = response(status);
    if (is_cut_short(ending())) whole["incomplete_details"] = {{"reason", "max_output_tokens"}};
    for (size_t index = 0; index < blocks_.size(); ++index) {
      if (blocks_[index].is_whole) whole["output"].push_back(item(index, true));
    }
    const Usage used = usage();
    whole["usage"] = {{"input_tokens", used.prompt_tokens},
                      {"input_tokens_details", {{"cached_tokens", used.cached_tokens}, {"cache_write_tokens", 0}}},
                      {"output_tokens", used.answer_tokens},
                      {"output_tokens_details", {{"reasoning_tokens", used.reasoning_tokens}}},
                      {"total_tokens", used.prompt_tokens + used.answer_tokens}};
    return stream_ ? send("response." + status, {{"response", std::move(whole)}}) : dump_json(whole);
  }

 private:
  std::string send(std::string_view type, Json fields) {
    fields["sequence_number"] = events_++;
    return named_event(type, std::move(fields));
  }

  // About the last block.
  std::string send_in_item(std::string_view type, Json fields) {
    const Block::Kind kind = blocks_.back().kind;
    fields.update({{"item_id", item_id(last_index())}, {"output_index", last_index()}});
    if (kind != Block::Kind::call) fields["content_index"] = 0;
    if (type.starts_with("response.output_text")) fields["logprobs"] = Json::array();
    return send(type, std::move(fields));
  }

  Json response(const std::string& status) const {
    Json fields = settings_;
    fields.update({{"id", "resp_" + id_},
                   {"object", "response"},
                   {"created_at", created_},
                   {"status", status},
                   {"model", served_.name},
                   {"output", Json::array()},
                   {"error", nullptr},
                   {"incomplete_details", nullptr},
                   {"usage", nullptr},
                   {"temperature", job_.options.sampling.temperature},
                   {"top_p", job_.options.sampling.top_p}});
    return fields;
  }

  std::string item_id(size_t index) const {
    const Block::Kind kind = blocks_[index].kind;
    return fmt::format("{}_{}{}",
                       kind == Block::Kind::text   ? "msg"
                       : kind == Block::Kind::call ? "fc"
                                                   : "rs",
                       id_, index);
  }

  bool is_custom(const Block& block) const {
    return block.kind == Block::Kind::call && origins_.at(block.name).is_custom;
  }

  static std::string input_of(const Block& block) {
    const OrderedJson arguments = try_parse_ordered_json(block.text).value_or(OrderedJson());
    const OrderedJson* input = find_member(arguments, custom_input);
    return std::string(input != nullptr ? string_in(*input) : "");
  }

  static Json part(const Block& block) {
    if (block.kind == Block::Kind::reasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"}, {"text", block.text}, {"annotations", Json::array()}, {"logprobs", Json::array()}};
  }

  Json item(size_t index, bool is_done) const {
    const Block& block = blocks_[index];
    const bool is_cut =
        !block.is_whole || (index == last_index() && block.kind != Block::Kind::call && is_cut_short(ending()));
    Json fields = {{"id", item_id(index)}, {"status", !is_done ? "in_progress" : is_cut ? "incomplete" : "completed"}};
    if (block.kind == Block::Kind::call) {
      const ToolOrigin& origin = origins_.at(block.name);
      fields.update({{"type", origin.is_custom ? "custom_tool_call" : "function_call"},
                     {"call_id", block.id},
                     {"name", origin.name}});
      fields[origin.is_custom ? "input" : "arguments"] = origin.is_custom ? input_of(block) : block.text;
      if (!origin.space.empty()) fields["namespace"] = origin.space;
      return fields;
    }
    fields["content"] = is_done ? Json::array({part(block)}) : Json::array();
    fields.update(block.kind == Block::Kind::text ? Json{{"type", "message"}, {"role", "assistant"}}
                                                  : Json{{"type", "reasoning"}, {"summary", Json::array()}});
    return fields;
  }

  std::string text_event(std::string_view step) const {
    const Block& block = blocks_.back();
    const char* call = is_custom(block) ? "custom_tool_call_input" : "function_call_arguments";
    return fmt::format("response.{}.{}",
                       block.kind == Block::Kind::text   ? "output_text"
                       : block.kind == Block::Kind::call ? call
                                                         : "reasoning_text",
                       step);
  }

  std::string opened() override {
    std::string events =
        send("response.output_item.added", {{"output_index", last_index()}, {"item", item(last_index(), false)}});
    if (blocks_.back().kind != Block::Kind::call)
      events += send_in_item("response.content_part.added", {{"part", part(blocks_.back())}});
    return events;
  }

  std::string extended(const std::string& text) override {
    return is_custom(blocks_.back()) ? "" : send_in_item(text_event("delta"), {{"delta", text}});
  }

  // Agents run a call once its item is done, so one that is not whole stays open.
  std::string closed() override {
    const Block& block = blocks_.back();
    if (!block.is_whole) return "";
    std::string events;
    if (is_custom(block)) {
      events += send_in_item(text_event("delta"), {{"delta", input_of(block)}});
      events += send_in_item(text_event("done"), {{"input", input_of(block)}});
    } else if (block.kind == Block::Kind::call) {
      events += send_in_item(text_event("done"), {{"arguments", block.text}, {"name", origins_.at(block.name).name}});
    } else {
      events += send_in_item(text_event("done"), {{"text", block.text}});
      events += send_in_item("response.content_part.done", {{"part", part(block)}});
    }
    return events +
           send("response.output_item.done", {{"output_index", last_index()}, {"item", item(last_index(), true)}});
  }

  ToolOrigins origins_;
  Json settings_;
  std::string id_ = random_id("");
  size_t events_ = 0;
};

}  // namespace

Call read_response(const ServedModel& served, Fields& fields) {
  JobReader reader(served, fields);
  ToolOrigins origins;
  reader.add_chat("input", read_response_request(reader, fields, origins));
  return {std::move(reader.job), reader.stream,
          respond_with<ResponseResponder>(served, reader.stream, origins, repeated_settings(fields))};
}

Call count_response_tokens(const ServedModel& served, Fields& fields) {
  JobReader reader(served, fields);
  ToolOrigins origins;
  const size_t tokens = reader.count_tokens(read_response_request(reader, fields, origins));
  return answered_call(dump_json({{"object", "response.input_tokens"}, {"input_tokens", tokens}}));
}

}  // namespace hotrow::app
