#include "tests/fuzz/chat_targets.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "apps/api/endpoints.h"
#include "apps/api/responder.h"
#include "runtime/base/error.h"
#include "runtime/chat/jinja/template.h"
#include "runtime/chat/openai_format.h"
#include "runtime/chat/reply_parser.h"
#include "runtime/constraint/constraint.h"
#include "runtime/constraint/gbnf.h"
#include "runtime/model/model.h"
#include "runtime/tokenizer/utf8.h"
#include "tests/fuzz/targets.h"

namespace hotrow::test {
namespace {

constexpr Token end_token = 256;
constexpr size_t max_walk = 60;  // too short to nest past the JSON parser's limit

bool is_utf8(std::string_view text) { return valid_utf8_length(text) == text.size(); }

// A token for each byte, and then control tokens.
const Tokenizer& byte_tokenizer() {
  static const Tokenizer tokenizer = [] {
    std::string vocabulary, added;
    int id = 0;
    for (; id < end_token; ++id) vocabulary += fmt::format(R"({}"<0x{:02X}>": {})", id > 0 ? "," : "", id, id);
    for (const char* name : {"<eos>", "[TOOL_CALLS]", "[ARGS]", "<|channel|>", "<|message|>", "<|end|>"}) {
      added += fmt::format(R"({}{{"id": {}, "content": "{}", "special": true, "normalized": false}})",
                           added.empty() ? "" : ",", id++, name);
    }
    return Tokenizer::from_json(R"({"decoder": {"type": "ByteFallback"}, "added_tokens": [)" + added +
                                    R"(], "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {)" +
                                    vocabulary + "}}}",
                                "bytes");
  }();
  return tokenizer;
}

// A random answer, if it ends soon. Every byte has a token, so there must always be a way on.
std::optional<std::string> walk(const std::shared_ptr<const Grammar>& grammar) {
  static const TokenTrie trie(byte_tokenizer(), {end_token});
  Constraint constraint(trie, grammar);
  std::minstd_rand random;
  std::string text;
  while (!constraint.complete()) {
    if (text.size() >= max_walk) return std::nullopt;
    std::vector<float> logits(byte_tokenizer().size());
    try {
      constraint.mask(logits);
    } catch (const UsageError& error) {
      require(!std::string_view(error.what()).starts_with("this model has no token"), "a grammar has a dead end");
      throw;
    }
    size_t token = random() % 4 == 0 ? '"' : random() % logits.size();
    while (std::isinf(logits[token])) token = (token + 1) % logits.size();
    constraint.accept(static_cast<Token>(token));
    text += byte_tokenizer().piece(static_cast<Token>(token));
  }
  return text;
}

std::vector<ChatTemplate> template_of_each_style() {
  std::vector<ChatTemplate> templates;
  for (const char* call :
       {"", "<tool_call>{{ f | tojson }}</tool_call><think>", "[TOOL_CALLS]{# <think> #}",
        R"({"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}})", "[TOOL_CALLS][CALL_ID][ARGS]{{ f }}",
        "<|channel|> to=functions.{{ f }}", "<tool_call><parameter=text>{{ f }}<think>",
        "<tool_call>probe<arg_key>text</arg_key>{{ f }}", "<｜DSML｜tool_calls>{{ f }}",
        "<atem:function_calls><|message|>{{ f }}", "<|tool_call>call:probe{ {{ f }}", "<|tool_call_start|>{{ f }}"}) {
    const std::string source = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}" +
                               ("{% set f = c.function %}" + std::string(call)) + "{% endfor %}{% endfor %}";
    templates.emplace_back(Model{.documents = {{"chat_template.jinja", source}}}, byte_tokenizer());
  }
  return templates;
}

// As a server parses a reply, with calls in pieces.
void parse_reply(const ChatPrompt& prompt, std::string_view text, FunctionRef<void(const Reply&)> take) {
  ReplyParser parser(prompt, byte_tokenizer());
  for (const Token token : byte_tokenizer().encode(text)) take(parser.push(token));
  take(parser.finish());
}

const app::ServedModel& served_model() {
  static const Model model = [] {
    Model described{.documents = {{"config.json", R"({"eos_token_id": 256})"}}};
    described.config.vocabulary = byte_tokenizer().size();
    described.config.vocabulary_width = 4;
    return described;
  }();
  static const TokenRules rules(model, byte_tokenizer());
  static const app::ServedModel served{
      .rules = rules, .context = 4096, .chat = std::move(template_of_each_style()[1]), .pooling = Pooling::last};
  return served;
}

void require_json(std::string_view text) { require(Json::accept(text), "a response is not JSON"); }

std::string respond(const app::Call& call, std::string_view reply) {
  const std::unique_ptr<app::Responder> responder = call.responder(call.job);
  std::string written = responder->begin();
  for (size_t answer = 0; answer < call.job.answers(); ++answer) {
    const ChatPrompt& prompt = call.job.prompt_of(answer);
    if (prompt.format)
      parse_reply(prompt, reply, [&](const Reply& part) { written += responder->add({answer, part}); });
    written += responder->add({.answer = answer, .ending = Ending()});
  }
  return call.stream ? written + responder->finish() : responder->finish();
}

}  // namespace

void fuzz_template(const std::vector<std::string_view>& files) {
  const jinja::Value variables =
      jinja::Value::from_json(parse_ordered_json(files.size() > 1 ? files[1] : "{}", "it"), jinja::Origin::request);
  if (!variables.is<jinja::Dict>()) return;
  require(is_utf8(jinja::Template(files[0], "it").render(*variables.as<jinja::Dict>(), 0).bytes()),
          "a template wrote invalid UTF-8");
}

void fuzz_schema(const std::vector<std::string_view>& files) {
  const std::optional<std::string> text = walk(compile_json_schema(files[0]));
  try {
    if (text) parse_ordered_json(*text, "it");
  } catch (const UsageError&) {
    require(false, "a complete answer is not JSON");
  }
}

void fuzz_gbnf(const std::vector<std::string_view>& files) { walk(compile_gbnf(files[0], byte_tokenizer())); }

void fuzz_request(const std::vector<std::string_view>& files) {
  const app::Endpoint* endpoint = app::find_endpoint(files[0]);
  if (endpoint == nullptr || files.size() < 3 || !is_utf8(files[2])) return;
  try {
    std::vector<std::string> ignored;
    const app::Call call = app::read_call(served_model(), *endpoint, files[1], ignored);
    const std::string written = call.responder ? respond(call, files[2]) : call.response;
    call.stream ? require(is_utf8(written), "a stream is not UTF-8") : require_json(written);
  } catch (const app::http::Refusal& refusal) {
    require_json(app::error_body(endpoint->path, refusal));
    throw UsageError(refusal.what(), "change the request");
  }
}

void fuzz_chat(const std::vector<std::string_view>& files) {
  static const std::vector<ChatTemplate> templates = template_of_each_style();
  if (files.size() < 4 || files[0].empty()) return;
  const ChatPrompt prompt = templates[static_cast<uint8_t>(files[0][0]) % templates.size()].prepare(
      {.messages = read_openai_messages(parse_ordered_json(files[1], "it")),
       .tools = read_openai_tools(parse_ordered_json(files[2].empty() ? "[]" : files[2], "it")),
       .parallel_tool_calls = files[0].size() == 1});
  require(std::count(prompt.tokens.begin(), prompt.tokens.end(), end_token) == 0, "a message made a control token");
  if (prompt.grammar) walk(prompt.grammar);

  if (!is_utf8(files[3])) return;
  parse_reply(prompt, files[3], [](const Reply& piece) {
    require(is_utf8(piece.content) && is_utf8(piece.reasoning), "a reply is not UTF-8");
    for (const ToolCall& call : piece.calls) require_json(call.arguments);
  });
}

}  // namespace hotrow::test
