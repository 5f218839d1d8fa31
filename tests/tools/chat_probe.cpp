// Exposes templates, constraints and reply parsing to the end-to-end tests. CASES is a JSON array, and each case gets a
// line of JSON. A case may have:
//   "template"  Jinja source in place of the model's own; with "context", it is rendered with just those variables
//   "messages"  and the other fields of a ChatRequest: gives "text" and "tokens"
//   "reply"     tokens to parse: gives "reply", and "allowed" if the request has a grammar
//   "walks"     how many random answers to draw under the request's grammar, or under "schema" or the GBNF of "grammar"
#include <fmt/ranges.h>

#include <cmath>
#include <random>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/chat/jinja/template.h"
#include "runtime/chat/openai_format.h"
#include "runtime/chat/reply_parser.h"
#include "runtime/constraint/constraint.h"
#include "runtime/constraint/gbnf.h"
#include "runtime/constraint/schema_rule.h"
#include "runtime/loading/model_folder.h"
#include "runtime/model/documents.h"
#include "runtime/tokenizer/utf8.h"
#include "tests/tools/tool.h"

namespace hotrow::test {
namespace {

constexpr std::time_t now = 1'700'000'000;
constexpr size_t max_walk = 20'000;

std::string text_of(const OrderedJson& test, const char* key) {
  const OrderedJson* value = find_member(test, key);
  return std::string(value != nullptr ? string_in(*value) : "");
}

ChatRequest request_of(const OrderedJson& test) {
  ChatRequest request{.messages = read_openai_messages(*find_member(test, "messages")),
                      .tool_name = text_of(test, "tool_name"),
                      .now = now,
                      .reasoning_effort = text_of(test, "effort")};
  if (const OrderedJson* tools = find_member(test, "tools")) request.tools = read_openai_tools(*tools);
  if (text_of(test, "tool_choice") == "none") request.tool_choice = ToolChoice::none;
  if (text_of(test, "tool_choice") == "required") request.tool_choice = ToolChoice::required;
  if (const OrderedJson* parallel = find_member(test, "parallel")) request.parallel_tool_calls = *parallel != false;
  if (const OrderedJson* schema = find_member(test, "schema"))
    request.response_schema = std::make_shared<OrderedJson>(*schema);
  if (const OrderedJson* variables = find_member(test, "variables")) request.variables = *variables;
  return request;
}

class Probe {
 public:
  Probe(const Path& folder, const std::string& end_token)
      : model_(open_folder_documents(folder)),
        tokenizer_(read_tokenizer(model_)),
        end_(tokenizer_.find(end_token).value()),
        trie_(tokenizer_, {end_}) {}

  std::string answer(const OrderedJson& test) {
    if (const OrderedJson* context = find_member(test, "context")) {
      const jinja::Value variables = jinja::Value::from_json(*context, jinja::Origin::request);
      const jinja::Text rendered =
          jinja::Template(text_of(test, "template"), "it").render(*variables.as<jinja::Dict>(), now);
      return "\"text\": " + quote_json(rendered.bytes());
    }
    ChatPrompt prompt;
    if (find_member(test, "messages") != nullptr) {
      Model model = model_;
      if (const OrderedJson* source = find_member(test, "template"))
        model.documents["chat_template.jinja"] = string_in(*source);
      prompt = ChatTemplate(model, tokenizer_).prepare(request_of(test));
    } else if (find_member(test, "grammar") != nullptr) {
      prompt.grammar = compile_gbnf(text_of(test, "grammar"), tokenizer_);
    } else {
      prompt.grammar = compile_parsed_schema(*find_member(test, "schema"));
    }
    std::string result = fmt::format(R"("text": {}, "tokens": {})", quote_json(prompt.text), prompt.tokens);
    if (const OrderedJson* reply = find_member(test, "reply")) {
      std::vector<Token> tokens;
      for (const OrderedJson& token : *reply) tokens.push_back(token.get<Token>());
      if (prompt.format) result += ", \"reply\": " + parse(prompt, tokens);
      if (prompt.grammar) result += fmt::format(", \"allowed\": {}", allows(prompt, tokens));
    }
    std::vector<std::string> walks;
    for (int i = 0; find_member(test, "walks") != nullptr && i < *number_in(*find_member(test, "walks")); ++i) {
      walks.push_back(prompt.format ? parse(prompt, walk(prompt)) : spell(walk(prompt)));
    }
    return result + fmt::format(", \"walks\": [{}]", fmt::join(walks, ", "));
  }

 private:
  std::string parse(const ChatPrompt& prompt, const std::vector<Token>& tokens) const {
    ReplyParser parser(prompt, tokenizer_);
    Reply reply;
    for (const Token token : tokens) reply.append(parser.push(token));
    reply.append(parser.finish());
    std::vector<std::string> calls;
    calls.reserve(reply.calls.size());
    for (const ToolCall& call : reply.calls) calls.push_back(fmt::format("[\"{}\", {}]", call.name, call.arguments));
    return fmt::format(R"({{"content": {}, "reasoning": {}, "calls": [{}]}})", quote_json(reply.content),
                       quote_json(reply.reasoning), fmt::join(calls, ", "));
  }

  std::string spell(const std::vector<Token>& tokens) const {
    std::string text;
    for (const Token token : tokens) {
      if (tokenizer_.is_control(token)) throw std::runtime_error("JSON holds a control token");
      text += tokenizer_.piece(token);
    }
    if (valid_utf8_length(text) < text.size()) throw std::runtime_error("JSON is not UTF-8");
    return quote_json(text);
  }

  std::vector<float> masked(Constraint& constraint) const {
    std::vector<float> logits(tokenizer_.size());
    constraint.mask(logits);
    return logits;
  }

  bool allows(const ChatPrompt& prompt, std::vector<Token> tokens) const {
    Constraint constraint(trie_, prompt.grammar);
    tokens.push_back(end_);
    for (const Token token : tokens) {
      if (std::isinf(masked(constraint)[token])) return false;
      constraint.accept(token);
    }
    return true;
  }

  // Often prefers tokens that close something, and more so as the text grows, so that it ends.
  std::vector<Token> walk(const ChatPrompt& prompt) {
    Constraint constraint(trie_, prompt.grammar);
    for (std::vector<Token> tokens; tokens.size() < max_walk;) {
      const std::vector<float> logits = masked(constraint);
      std::vector<Token> any, closing;
      for (Token token = 0; token < std::ssize(logits); ++token) {
        if (std::isinf(logits[token])) continue;
        any.push_back(token);
        const std::string_view piece = tokenizer_.piece(token);
        if (token == end_ || (piece.find_first_of("\"]}>") != piece.npos && piece.find(',') == piece.npos)) {
          closing.push_back(token);
        }
      }
      const bool closes = !closing.empty() && random_() % 400 < std::min<size_t>(80 + tokens.size(), 360);
      const std::vector<Token>& from = closes ? closing : any;
      const Token token = from[random_() % from.size()];
      if (token == end_) return tokens;
      constraint.accept(tokens.emplace_back(token));
    }
    throw std::runtime_error("a walk does not end");
  }

  Model model_;
  Tokenizer tokenizer_;
  Token end_;
  TokenTrie trie_;
  std::mt19937 random_{1};
};

}  // namespace
}  // namespace hotrow::test

int main(int argc, char** argv) {
  using namespace hotrow;
  return test::run_tool(argc, argv, 3, "MODEL_FOLDER END_TOKEN CASES", [](const auto& arguments) {
    test::Probe probe(arguments[0], arguments[1]);
    const OrderedJson cases = parse_ordered_json(read_file(arguments[2], 256 * MiB), arguments[2], SIZE_MAX);
    for (const OrderedJson& each : cases) {
      try {
        fmt::print("{{{}}}\n", probe.answer(each));
      } catch (const Error& error) {
        fmt::print("{{\"error\": {}, \"fix\": {}}}\n", quote_json(error.what()), quote_json(error.fix()));
      }
    }
  });
}
