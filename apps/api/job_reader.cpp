#include "apps/api/job_reader.h"

#include <charconv>
#include <random>

#include "runtime/constraint/gbnf.h"
#include "runtime/constraint/schema_rule.h"
#include "runtime/tokenizer/prompt_limit.h"

namespace hotrow::app {
namespace {

constexpr size_t max_stops = 64;  // and as many breakers for DRY
constexpr size_t max_stop_bytes = 256;
constexpr double max_count = 9e18;

// A step of sampling, as llama.cpp's `samplers` lists it.
struct SamplerStep {
  std::array<std::string_view, 2> names;
  bool (*is_on)(const SamplerOptions&);
  void (*turn_off)(SamplerOptions&);
};

// In the order that they run.
constexpr SamplerStep sampler_steps[] = {
    {{"penalties"},
     [](const SamplerOptions& all) {
       return all.repeat_penalty != 1 || all.presence_penalty != 0 || all.frequency_penalty != 0;
     },
     [](SamplerOptions& all) {
       std::tie(all.repeat_penalty, all.presence_penalty, all.frequency_penalty) = std::tuple(1, 0, 0);
     }},
    {{"dry"},
     [](const SamplerOptions& all) { return all.dry_multiplier != 0; },
     [](SamplerOptions& all) { all.dry_multiplier = 0; }},
    {{"top_k", "top-k"},
     [](const SamplerOptions& all) { return all.top_k > 0; },
     [](SamplerOptions& all) { all.top_k = 0; }},
    {{"typ_p", "typical_p"},
     [](const SamplerOptions& all) { return all.typical_p < 1; },
     [](SamplerOptions& all) { all.typical_p = 1; }},
    {{"top_p", "top-p"},
     [](const SamplerOptions& all) { return all.top_p < 1; },
     [](SamplerOptions& all) { all.top_p = 1; }},
    {{"min_p", "min-p"},
     [](const SamplerOptions& all) { return all.min_p > 0; },
     [](SamplerOptions& all) { all.min_p = 0; }},
    {{"xtc"},
     [](const SamplerOptions& all) { return all.xtc_probability > 0; },
     [](SamplerOptions& all) { all.xtc_probability = 0; }},
    {{"temperature", "temp"},
     [](const SamplerOptions& all) { return all.temperature != 1 && all.temperature != 0; },
     [](SamplerOptions& all) { all.temperature = 1; }},
};

ToolChoice read_tool_mode(Fields& owner, const char* name) {
  const std::string mode = owner.string(name);
  if (mode == "auto") return ToolChoice::automatic;
  if (mode == "none") return ToolChoice::none;
  if (mode == "required") return ToolChoice::required;
  owner.refuse(name, "must be auto, none or required");
}

}  // namespace

void JobReader::read_window(const char* name, size_t& window) {
  if (const auto given = fields_.number<int64_t>(name, -1, max_count)) window = static_cast<size_t>(*given);
  window = std::min(window, served_.context);
}

void JobReader::read_sampling(float usual_repeat_penalty) {
  SamplerOptions& options = job.options.sampling = served_.sampling;
  if (usual_repeat_penalty > 0 && !served_.has_repeat_penalty) options.repeat_penalty = usual_repeat_penalty;
  read_number("temperature", options.temperature, 0, 100);
  read_number("top_p", options.top_p, 0, 1);
  read_number("min_p", options.min_p, 0, 1);
  read_number("top_k", options.top_k, -1, 1 << 30);
  options.top_k = std::max(options.top_k, 0);
  read_number("typical_p", options.typical_p, 0, 1);
  read_number("xtc_probability", options.xtc_probability, 0, 1);
  read_number("xtc_threshold", options.xtc_threshold, 0, 1);
  for (const char* name : {"repetition_penalty", "repeat_penalty"})
    read_number(name, options.repeat_penalty, 0.01, 100);
  read_number("presence_penalty", options.presence_penalty, -2, 2);
  read_number("frequency_penalty", options.frequency_penalty, -2, 2);
  read_window("repeat_last_n", options.repeat_last_n);
  if (!fields_.flag("penalize_nl", true)) {
    const std::vector<Token> newline = served_.rules.tokenizer.encode("\n", {.add_special = false});
    if (!newline.empty()) options.unpenalised = newline.back();
  }
  read_dry();
  read_sampler_list();
  read_seed();
  read_biases();
  job.options.ignore_end = fields_.flag("ignore_eos", false);
  job.options.max_tokens = std::min(job.options.max_tokens, served_.max_tokens);
  for (const char* name :
       {"max_new_tokens", "num_predict", "max_tokens", "n_predict", "max_completion_tokens", "max_output_tokens"}) {
    if (const auto limit = fields_.number<int64_t>(name, -1, max_count))
      job.options.max_tokens = static_cast<size_t>(*limit);
  }
  stream = fields_.flag("stream", false);
}

void JobReader::read_dry() {
  SamplerOptions& options = job.options.sampling;
  read_number("dry_multiplier", options.dry_multiplier, 0, 100);
  read_number("dry_base", options.dry_base, options.dry_multiplier > 0 ? 1 : 0, 100);
  read_number("dry_allowed_length", options.dry_allowed_length, 0, 1 << 24);
  read_window("dry_penalty_last_n", options.dry_last_n);
  const OrderedJson* given = fields_.find("dry_sequence_breakers");
  if (given == nullptr || options.dry_multiplier == 0) return;
  // SillyTavern has sent the list inside a string.
  const OrderedJson list = given->is_string() ? try_parse_ordered_json(string_in(*given)).value_or(*given) : *given;
  if (!list.is_array() || list.size() > max_stops || !std::ranges::all_of(list, &OrderedJson::is_string))
    fields_.refuse("dry_sequence_breakers", fmt::format("must be a list of up to {} strings", max_stops));
  options.dry_breakers = list.get<std::vector<std::string>>();
}

// Those that it leaves out are off. Those that are on must come in hotrow's order.
void JobReader::read_sampler_list() {
  const OrderedJson* listed = fields_.find("samplers", JsonType::array);
  if (listed == nullptr) return;
  SamplerOptions& options = job.options.sampling;
  auto last = listed->begin();
  for (const SamplerStep& step : sampler_steps) {
    const auto place = std::ranges::find_if(*listed, [&](const OrderedJson& name) {
      return !string_in(name).empty() && std::ranges::count(step.names, string_in(name)) > 0;
    });
    if (!step.is_on(options)) continue;
    if (place == listed->end()) {
      step.turn_off(options);
    } else if (std::exchange(last, place) > place) {
      fields_.refuse("samplers", "must keep the order penalties, dry, top_k, typ_p, top_p, min_p, xtc, temperature");
    }
  }
}

void JobReader::read_seed() {
  SamplerOptions& options = job.options.sampling;
  const OrderedJson* seed = fields_.find("seed");
  if (seed != nullptr && !seed->is_number_integer()) fields_.refuse("seed", "must be a whole number of 64 bits");
  const bool given = seed != nullptr && (seed->is_number_unsigned() || *seed != -1);
  const bool seeded = given || (seed == nullptr && served_.seeded);
  if (given) options.seed = seed->get<uint64_t>();
  if (!seeded) options.seed = std::random_device()();
  job.reuse = seeded || options.temperature == 0 ? serving::Reuse::prefilled : serving::Reuse::all;
  if (!fields_.flag("cache_prompt", true)) job.reuse = serving::Reuse::none;
}

Token JobReader::read_token(const char* name, const OrderedJson& id) const {
  if (id.is_number_unsigned() && id.get<uint64_t>() < served_.rules.vocabulary) return id.get<Token>();
  fields_.refuse(name, fmt::format("needs token ids from 0 to {}", served_.rules.vocabulary - 1));
}

// OpenAI's {"id": bias}, or PowerInfer's [[id, bias]].
void JobReader::read_biases() {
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
  std::vector<TokenBias>& all = job.options.sampling.biases;  // so far the model's, which the request's replace
  std::erase_if(all, [&](TokenBias entry) { return tokens.contains(entry.token); });
  all.insert(all.end(), given.begin(), given.end());
}

Token JobReader::read_token_key(const std::string& key) const {
  uint64_t id = 0;
  const auto parsed = std::from_chars(key.data(), key.data() + key.size(), id);
  return read_token("logit_bias", parsed.ec == std::errc() && parsed.ptr == key.data() + key.size() ? OrderedJson(id)
                                                                                                    : OrderedJson());
}

void JobReader::read_stops(const char* name) {
  const OrderedJson* stops = fields_.find(name);
  if (stops == nullptr) return;
  for (const OrderedJson& stop : *stops) {  // a string iterates as itself
    if (stops->is_object() || stops->size() > max_stops || !stop.is_string() ||
        stop.get_ref<const std::string&>().size() > max_stop_bytes) {
      fields_.refuse(name, fmt::format("must be a string of up to {} bytes, or a list of up to {} of them",
                                       max_stop_bytes, max_stops));
    }
    if (!stop.get_ref<const std::string&>().empty()) job.options.stops.emplace_back(string_in(stop));
  }
}

void JobReader::read_named_schema(Fields named, ChatRequest& request) {
  const OrderedJson* schema = named.find("schema", JsonType::object);
  request.response_schema =
      schema != nullptr ? std::make_shared<OrderedJson>(*schema) : parse_schema(R"({"type": "object"})");
  request.has_loose_schema = !named.flag("strict", true);
  named.skip({"name", "description"});
  named.settle_unread();
}

void JobReader::read_constraint(ChatRequest& request) {
  if (fields_.has("response_format")) {
    Fields format = fields_.object("response_format");
    const std::string type = format.string("type");
    if (type != "text" && type != "json_object" && type != "json_schema")
      format.refuse("type", "must be text, json_object or json_schema");
    if (type != "text") read_named_schema(type == "json_schema" ? format.object("json_schema") : format, request);
  }
  if (const OrderedJson* schema = fields_.find("json_schema", JsonType::object))
    request.response_schema = std::make_shared<OrderedJson>(*schema);
  request.grammar = fields_.string("grammar");
  if (request.response_schema != nullptr && !request.grammar.empty())
    fields_.refuse("grammar", "cannot be used with a JSON Schema; leave one out");
}

std::shared_ptr<const Grammar> JobReader::read_plain_grammar() {
  ChatRequest request;
  read_constraint(request);
  if (!request.grammar.empty()) return compile_gbnf(request.grammar, served_.rules.tokenizer);
  if (request.response_schema == nullptr) return nullptr;
  return compile_parsed_schema(*request.response_schema,
                               request.has_loose_schema ? Strictness::loose : Strictness::strict);
}

ChatRequest JobReader::start_chat() {
  if (!served_.chat) throw http::Refusal(400, served_.why_no_chat);
  ChatRequest request{.variables = served_.template_variables, .context = served_.context};
  if (const OrderedJson* given = fields_.find("chat_template_kwargs", JsonType::object)) {
    for (const auto& variable : given->items()) request.variables[variable.key()] = variable.value();
  }
  return request;
}

void JobReader::add_chat(const char* name, const ChatRequest& request) {
  ChatPrompt prompt = served_.chat.value().prepare(request);
  prompt.text = std::string();
  add_prompt(name, std::move(prompt));
}

// An agent asks this to learn whether it is over the context.
size_t JobReader::count_tokens(ChatRequest request) const {
  request.context.reset();
  return served_.chat.value().prepare(request).tokens.size();
}

std::vector<Token> JobReader::read_tokens(const char* name, const OrderedJson& parts) const {
  if (!parts.is_string() && !parts.is_array()) fields_.refuse(name, "must be text or token ids");
  std::vector<Token> tokens;
  bool first = true;
  for (const OrderedJson& part : parts) {
    const std::vector<Token> more =
        part.is_string()
            ? served_.rules.tokenizer.encode(string_in(part), {.add_special = first, .context = served_.context})
            : std::vector{read_token(name, part)};
    tokens.insert(tokens.end(), more.begin(), more.end());
    require_countable(tokens.size(), served_.context);
    first = false;
  }
  return tokens;
}

std::span<const OrderedJson> JobReader::read_prompts(const char* name) {
  const OrderedJson* given = fields_.find(name);
  if (given == nullptr) fields_.refuse(name, "is required");
  const bool are_several = given->is_array() && !given->empty() && !given->front().is_number();
  return are_several ? std::span(&given->front(), given->size()) : std::span(given, 1);
}

void JobReader::add_prompt(const char* name, ChatPrompt prompt) {
  if (prompt.tokens.empty()) fields_.refuse(name, "has no tokens");
  if (prompt.tokens.size() > served_.context) {
    throw http::Refusal(400,
                        fmt::format("the prompt has {} tokens, and the context holds {}; shorten it, or start the "
                                    "server with a larger -c",
                                    prompt.tokens.size(), served_.context),
                        name, "context_length_exceeded");
  }
  if (prompt.grammar && job.options.ignore_end)
    fields_.refuse("ignore_eos", "cannot be used with a schema or with tools");
  job.prompts.push_back(std::move(prompt));
}

bool read_plain_tool_choice(Fields& fields, ChatRequest& request) {
  request.parallel_tool_calls = fields.flag("parallel_tool_calls", true);
  const OrderedJson* given = fields.find("tool_choice");
  if (given != nullptr && given->is_string()) request.tool_choice = read_tool_mode(fields, "tool_choice");
  return given == nullptr || given->is_string();
}

void restrict_tools(Fields allowed, ChatRequest& request) {
  request.tool_choice = read_tool_mode(allowed, "mode");
  std::set<std::string> names;
  const OrderedJson* listed = allowed.find("tools", JsonType::array);
  if (listed == nullptr || listed->empty()) allowed.refuse("tools", "is required");
  for (const OrderedJson& tool : *listed) {
    const OrderedJson* function = find_member(tool, "function");
    const OrderedJson* name = find_member(function != nullptr ? *function : tool, "name", JsonType::string);
    if (name == nullptr) allowed.refuse("tools", "must name functions");
    names.emplace(string_in(*name));
  }
  std::erase_if(request.tools, [&](const Tool& tool) { return !names.contains(tool.name); });
  for (const Tool& tool : request.tools) names.erase(tool.name);
  if (!names.empty()) allowed.refuse("tools", fmt::format("names {:.100}, which is not in `tools`", *names.begin()));
}

Tool make_tool(const std::string& name, const std::string& description, const OrderedJson* parameters, bool strict) {
  Tool tool{.name = name, .strict = strict};
  tool.definition["type"] = "function";
  OrderedJson& function = tool.definition["function"];
  function["name"] = name;
  function["description"] = description;
  if (parameters != nullptr) function["parameters"] = *parameters;
  return tool;
}

void add_line(std::string& text, const std::string& line) { text += text.empty() ? line : '\n' + line; }

void add_line(std::optional<std::string>& text, const std::string& line) {
  add_line(text ? *text : text.emplace(), line);
}

std::string unreadable_part(const std::string& type) {
  return fmt::format("[a part of the type {:.40}, which this model cannot read]", type);
}

std::string spell(const Tokenizer& tokenizer, std::span<const Token> tokens) {
  TextStream stream(tokenizer, true);
  std::string text;
  for (const Token token : tokens) text += stream.push(token);
  return text + stream.finish();
}

}  // namespace hotrow::app
