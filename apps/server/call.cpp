#include "apps/server/call.h"

#include <boost/algorithm/string/predicate.hpp>
#include <charconv>
#include <random>

#include "apps/server/fields.h"
#include "runtime/chat/openai_format.h"
#include "runtime/constraint/schema_rule.h"
#include "runtime/tokenizer/prompt_limit.h"

namespace hotrow::app {
namespace {

using serving::Job;

constexpr size_t max_answers = 32;
constexpr size_t max_stops = 64;
constexpr size_t max_stop_bytes = 256;
constexpr double max_count = 9e18;

class CallReader {
 public:
  CallReader(const ServedModel& served, Dialect dialect, Fields& fields)
      : served_(served), tokenizer_(served.rules.tokenizer), fields_(fields), style_{dialect} {}

  Call read() {
    served_.require_name(fields_.string("model"));
    read_sampling();
    read_biases();
    read_stops();
    read_streaming();
    fields_.skip({"user", "metadata", "safety_identifier", "service_tier", "prediction", "prompt_cache_key",
                  "prompt_cache_options", "prompt_cache_retention"});
    if (style_.dialect == Dialect::chat) read_chat();
    if (style_.dialect == Dialect::completion) read_completion();
    if (style_.dialect == Dialect::powerinfer) read_powerinfer();
    return {std::move(job_), std::move(style_)};
  }

 private:
  template <class T>
  void read_number(const char* name, T& value, double low, double high) {
    value = fields_.number<T>(name, low, high).value_or(value);
  }

  void read_sampling() {
    SamplerOptions& options = job_.options.sampling = served_.sampling;
    if (style_.dialect == Dialect::powerinfer && !served_.has_repeat_penalty) options.repeat_penalty = 1.1F;
    read_number("temperature", options.temperature, 0, 100);
    read_number("top_p", options.top_p, 0, 1);
    read_number("min_p", options.min_p, 0, 1);
    read_number("top_k", options.top_k, -1, 1 << 30);
    options.top_k = std::max(options.top_k, 0);
    read_number("repeat_penalty", options.repeat_penalty, 0.01, 100);
    read_number("presence_penalty", options.presence_penalty, -2, 2);
    read_number("frequency_penalty", options.frequency_penalty, -2, 2);
    const auto window = fields_.number<int64_t>("repeat_last_n", -1, max_count).value_or(options.repeat_last_n);
    options.repeat_last_n = std::min(static_cast<size_t>(window), served_.context);
    if (!fields_.flag("penalize_nl", true)) {
      const std::vector<Token> newline = tokenizer_.encode("\n", {.add_special = false});
      if (!newline.empty()) options.unpenalised = newline.back();
    }
    job_.options.ignore_end = fields_.flag("ignore_eos", false);
    for (const char* name : {"tfs_z", "typical_p"}) fields_.allow_only(name, 1, "use top_p or min_p");
    fields_.allow_only("mirostat", 0, "use top_p or min_p");
    fields_.skip({"mirostat_tau", "mirostat_eta"});
    fields_.allow_only("grammar", "", "give a JSON Schema instead");

    const OrderedJson* seed = fields_.find("seed");
    if (seed != nullptr && !seed->is_number_integer()) fields_.refuse("seed", "must be a whole number of 64 bits");
    const bool given = seed != nullptr && (seed->is_number_unsigned() || *seed != -1);
    const bool seeded = given || (seed == nullptr && served_.seeded);
    if (given) options.seed = seed->get<uint64_t>();
    if (!seeded) options.seed = std::random_device()();
    job_.reuse = seeded || options.temperature == 0 ? serving::Reuse::prefilled : serving::Reuse::all;
    if (!fields_.flag("cache_prompt", true)) job_.reuse = serving::Reuse::none;
  }

  Token read_token(const char* name, const OrderedJson& id) const {
    if (id.is_number_unsigned() && id.get<uint64_t>() < served_.rules.vocabulary) return id.get<Token>();
    fields_.refuse(name, fmt::format("needs token ids from 0 to {}", served_.rules.vocabulary - 1));
  }

  // OpenAI's {"id": bias}, or PowerInfer's [[id, bias]].
  void read_biases() {
    const OrderedJson* biases = fields_.find("logit_bias");
    if (biases == nullptr) return;
    const char* shape = R"(must be {"token id": bias} or [[token id, bias]], with biases from -100 to 100, or false)";
    if (!biases->is_structured() || biases->size() > served_.rules.vocabulary) fields_.refuse("logit_bias", shape);
    std::vector<TokenBias> given;
    std::set<Token> tokens;
    for (auto entry = biases->begin(); entry != biases->end(); ++entry) {
      const bool pair = biases->is_array();
      if (pair && (!entry->is_array() || entry->size() != 2)) fields_.refuse("logit_bias", shape);
      const OrderedJson& bias = pair ? (*entry)[1] : *entry;
      if (bias != false && !(bias.is_number() && std::abs(bias.get<double>()) <= 100))
        fields_.refuse("logit_bias", shape);
      const Token token = pair ? read_token("logit_bias", (*entry)[0]) : read_token_key(entry.key());
      given.push_back({token, bias.is_number() ? bias.get<float>() : -INFINITY});
      tokens.insert(token);
    }
    std::vector<TokenBias>& all = job_.options.sampling.biases;  // so far the model's, which the request's replace
    std::erase_if(all, [&](TokenBias entry) { return tokens.contains(entry.token); });
    all.insert(all.end(), given.begin(), given.end());
  }

  Token read_token_key(const std::string& key) const {
    uint64_t id = 0;
    const auto parsed = std::from_chars(key.data(), key.data() + key.size(), id);
    return read_token("logit_bias", parsed.ec == std::errc() && parsed.ptr == key.data() + key.size() ? OrderedJson(id)
                                                                                                      : OrderedJson());
  }

  void read_stops() {
    const OrderedJson* stops = fields_.find("stop");
    if (stops == nullptr) return;
    for (const OrderedJson& stop : *stops) {  // a string iterates as itself
      if (stops->is_object() || stops->size() > max_stops || !stop.is_string() ||
          stop.get_ref<const std::string&>().size() > max_stop_bytes) {
        fields_.refuse("stop", fmt::format("must be a string of up to {} bytes, or a list of up to {} of them",
                                           max_stop_bytes, max_stops));
      }
      if (!stop.get_ref<const std::string&>().empty()) job_.options.stops.emplace_back(string_in(stop));
    }
  }

  void read_streaming() {
    style_.stream = fields_.flag("stream", false);
    if (fields_.find("stream_options") == nullptr) return;
    style_.stream_usage = fields_.object("stream_options").flag("include_usage", false);
  }

  void read_limit(const char* name) {
    if (const auto limit = fields_.number<int64_t>(name, -1, max_count))
      job_.options.max_tokens = static_cast<size_t>(*limit);
  }

  // Null for free text.
  std::shared_ptr<const OrderedJson> read_response_schema() {
    if (fields_.find("response_format") == nullptr) return nullptr;
    Fields format = fields_.object("response_format");
    const std::string type = format.string("type");
    const OrderedJson* schema = nullptr;
    if (type == "json_schema") {
      Fields named = format.object("json_schema");
      schema = named.find("schema", JsonType::object);
      named.skip({"name", "description", "strict"});
      named.refuse_unread();
    } else if (type == "json_object") {
      schema = format.find("schema", JsonType::object);
    } else if (type != "text") {
      format.refuse("type", "must be text, json_object or json_schema");
    }
    format.refuse_unread();
    if (schema != nullptr) return std::make_shared<OrderedJson>(*schema);
    return type == "text" ? nullptr : parse_schema(R"({"type": "object"})");
  }

  ToolChoice read_tool_mode(Fields& owner, const char* name) const {
    const std::string mode = owner.string(name);
    if (mode == "auto") return ToolChoice::automatic;
    if (mode == "none") return ToolChoice::none;
    if (mode == "required") return ToolChoice::required;
    owner.refuse(name, "must be auto, none or required");
  }

  // Keeps those of the request's tools that `allowed` lists.
  void restrict_tools(Fields allowed, ChatRequest& request) {
    request.tool_choice = read_tool_mode(allowed, "mode");
    std::set<std::string> names;
    const OrderedJson* listed = allowed.find("tools", JsonType::array);
    if (listed == nullptr || listed->empty()) allowed.refuse("tools", "is required");
    for (const OrderedJson& tool : *listed) {
      const OrderedJson* function = find_member(tool, "function");
      const OrderedJson* name = function != nullptr ? find_member(*function, "name", JsonType::string) : nullptr;
      if (name == nullptr) allowed.refuse("tools", "must name functions");
      names.emplace(string_in(*name));
    }
    std::erase_if(request.tools, [&](const Tool& tool) { return !names.contains(tool.name); });
    for (const Tool& tool : request.tools) names.erase(tool.name);
    if (!names.empty()) allowed.refuse("tools", fmt::format("names {:.100}, which is not in `tools`", *names.begin()));
  }

  void read_tools(ChatRequest& request) {
    for (const char* name : {"functions", "function_call"})
      fields_.allow_only(name, nullptr, "use tools and tool_choice");
    const OrderedJson* tools = fields_.find("tools", JsonType::array);
    if (tools != nullptr) request.tools = read_openai_tools(*tools);
    request.parallel_tool_calls = fields_.flag("parallel_tool_calls", true);
    const OrderedJson* given = fields_.find("tool_choice");
    if (given == nullptr) return;
    if (given->is_string()) {
      request.tool_choice = read_tool_mode(fields_, "tool_choice");
      return;
    }
    Fields choice = fields_.object("tool_choice");
    const std::string type = choice.string("type");
    if (type == "allowed_tools") return restrict_tools(choice.object("allowed_tools"), request);
    if (type != "function") choice.refuse("type", "must be function or allowed_tools");
    request.tool_choice = ToolChoice::required;
    request.tool_name = choice.object("function").string("name");
    if (request.tool_name.empty()) choice.refuse("function.name", "is required");
  }

  void read_chat() {
    if (!served_.chat) throw http::Refusal(400, served_.why_no_chat);
    read_limit("max_tokens");
    read_limit("max_completion_tokens");
    read_number("n", job_.answers_each, 1, max_answers);
    const auto top = fields_.number<size_t>("top_logprobs", 0, max_top_logprobs);
    if (fields_.flag("logprobs", false)) job_.options.top_logprobs = top.value_or(0);
    if (top > 0U && !job_.options.top_logprobs) fields_.refuse("top_logprobs", "needs `logprobs` to be true");
    fields_.allow_only("modalities", OrderedJson::array({"text"}), "answers are text");
    fields_.allow_only("verbosity", "medium", "ask for it in a message");
    fields_.allow_only("store", false, "this server stores nothing");

    const OrderedJson* messages = fields_.find("messages", JsonType::array);
    ChatRequest request{.response_schema = read_response_schema(), .context = served_.context};
    if (const OrderedJson* given = fields_.find("chat_template_kwargs", JsonType::object)) request.variables = *given;
    if (messages == nullptr) fields_.refuse("messages", "is required");
    read_tools(request);
    request.reasoning_effort = fields_.string("reasoning_effort");
    fields_.refuse_unread();
    request.messages = read_openai_messages(*messages);
    ChatPrompt prompt = served_.chat->prepare(request);
    prompt.text = std::string();
    add_prompt("messages", std::move(prompt));
  }

  // A text, or a list of texts and token ids. Only one that starts with text gets the tokenizer's BOS.
  void add_plain_prompt(const OrderedJson& parts, const std::shared_ptr<const Grammar>& grammar) {
    if (!parts.is_string() && !parts.is_array()) fields_.refuse("prompt", "must be text or token ids");
    std::vector<Token> tokens;
    bool first = true;
    for (const OrderedJson& part : parts) {
      const std::vector<Token> more = part.is_string()
                                          ? tokenizer_.encode(part.get_ref<const std::string&>(),
                                                              {.add_special = first, .context = served_.context})
                                          : std::vector{read_token("prompt", part)};
      tokens.insert(tokens.end(), more.begin(), more.end());
      require_countable(tokens.size(), served_.context);
      first = false;
    }
    add_prompt("prompt", plain_prompt(std::move(tokens), grammar));
  }

  void add_prompt(const char* name, ChatPrompt prompt) {
    if (prompt.tokens.empty()) fields_.refuse(name, "has no tokens");
    if (prompt.tokens.size() > served_.context) {
      throw http::Refusal(400,
                          fmt::format("the prompt has {} tokens, and the context holds {}; shorten it, or start the "
                                      "server with a larger -c",
                                      prompt.tokens.size(), served_.context),
                          name, "context_length_exceeded");
    }
    if (prompt.grammar && job_.options.ignore_end)
      fields_.refuse("ignore_eos", "cannot be used with a schema or with tools");
    job_.prompts.push_back(std::move(prompt));
  }

  const OrderedJson& find_prompt() {
    const OrderedJson* prompt = fields_.find("prompt");
    if (prompt == nullptr) fields_.refuse("prompt", "is required");
    return *prompt;
  }

  std::string spell(std::span<const Token> tokens) const {
    TextStream stream(tokenizer_, true);
    std::string text;
    for (const Token token : tokens) text += stream.push(token);
    return text + stream.finish();
  }

  void read_completion() {
    job_.options.max_tokens = 16;
    read_limit("max_tokens");
    read_number("n", job_.answers_each, 1, max_answers);
    fields_.allow_only("best_of", job_.answers_each, "ask for `n` answers with `logprobs`, and pick the best");
    fields_.allow_only("suffix", "");
    job_.options.top_logprobs = fields_.number<size_t>("logprobs", 0, max_top_logprobs);
    style_.echo = fields_.flag("echo", false);
    if (style_.echo && job_.options.top_logprobs)
      fields_.refuse("echo", "cannot be used with `logprobs`; leave one out");
    const auto schema = read_response_schema();
    const OrderedJson& prompt = find_prompt();
    fields_.refuse_unread();

    const bool several = prompt.is_array() && !prompt.empty() && !prompt.front().is_number();
    const size_t count = several ? prompt.size() : 1;
    if (count * job_.answers_each > max_answers) {
      fields_.refuse("prompt", fmt::format("and `n` ask for over {} answers; send several requests", max_answers));
    }
    const auto grammar = schema != nullptr ? compile_parsed_schema(*schema) : nullptr;
    for (const OrderedJson& one : std::span(several ? &prompt.front() : &prompt, count)) {
      add_plain_prompt(one, grammar);
      style_.prompts.push_back(one.is_string() ? one.get<std::string>() : spell(job_.prompts.back().tokens));
    }
  }

  void read_powerinfer() {
    read_limit("n_predict");
    if (const auto count = fields_.number<size_t>("n_probs", 0, max_top_logprobs); count > 0U)
      job_.options.top_logprobs = count;
    fields_.skip({"slot_id", "n_keep"});  // n_keep is for dropping tokens from a full context, where answers end here
    fields_.allow_only("image_data", OrderedJson::array());
    fields_.allow_only("system_prompt", nullptr, "put it at the start of `prompt`, where it is cached");
    const OrderedJson* schema = fields_.find("json_schema", JsonType::object);
    const OrderedJson& prompt = find_prompt();
    fields_.refuse_unread();
    add_plain_prompt(prompt, schema != nullptr ? compile_parsed_schema(*schema) : nullptr);
    style_.given_prompt = prompt.is_string() ? Json(string_in(prompt)) : Json::array();
    for (size_t i = 0; prompt.is_array() && i < prompt.size(); ++i) {
      style_.given_prompt.push_back(prompt[i].is_string() ? Json(string_in(prompt[i])) : Json(prompt[i].get<Token>()));
    }
  }

  const ServedModel& served_;
  const Tokenizer& tokenizer_;
  Fields& fields_;
  Job job_;
  Style style_;
};

}  // namespace

void ServedModel::require_name(const std::string& name) const {
  const auto matches = [&](const std::string& own) { return boost::iequals(own, name); };
  if (name.empty() || std::any_of(names.begin(), names.end(), matches)) return;
  throw http::Refusal(404,
                      fmt::format("the model \"{:.200}\" is not served here; ask for \"{}\", or start the server with "
                                  "--alias and the name that your client sends",
                                  name, names.front()),
                      "model", "model_not_found");
}

Call read_call(const ServedModel& served, Dialect dialect, std::string_view body) {
  // A chat's values cost far more memory once they are a template's. `logit_bias` may have three for each token.
  const size_t max_values =
      dialect == Dialect::chat ? 2 * usual_max_json_values + 3 * served.rules.vocabulary : SIZE_MAX;
  const OrderedJson request = parse_ordered_json(body, "the request", max_values);
  if (!request.is_object()) throw http::Refusal(400, "the request must be a JSON object");
  Fields fields(request);
  return CallReader(served, dialect, fields).read();
}

}  // namespace hotrow::app
