// Exposes templates, constraints and reply parsing to the end-to-end tests. CASES is a JSON array, and each case gets a
// line of JSON. A case may have:
//   "template"  Jinja source in place of the model's own; with "context", it is rendered with just those variables
//   "messages"  and the other fields of a ChatRequest: gives "text" and "tokens"
//   "reply"     tokens to parse: gives "reply", and "allowed" if the request has a grammar
//   "walks"     how many random answers to draw under the request's grammar, or under "schema"
#include <fmt/ranges.h>

#include <cmath>
#include <random>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/chat/jinja/template.h"
#include "runtime/chat/reply_parser.h"
#include "runtime/constraint/constraint.h"
#include "runtime/files/model_folder.h"
#include "runtime/model/documents.h"
#include "runtime/text/utf8.h"
#include "tests/tools/tool.h"

namespace hotrow::test {
namespace {

constexpr std::time_t now = 1'700'000'000;
constexpr size_t max_walk = 20'000;

class Probe {
 public:
  Probe(const Path& folder, const std::string& end_token)
      : model_(open_folder_documents(folder)),
        tokenizer_(read_tokenizer(model_)),
        end_(tokenizer_.find(end_token).value()),
        trie_(tokenizer_, {end_}) {}

  std::string answer(const OrderedJson& test) {
    const auto text = [&](const char* key) { return test.find(key) != nullptr ? test.find(key)->text : ""; };
    const auto json = [&](const char* key) { return test.find(key) != nullptr ? test.find(key)->dump() : ""; };
    if (const OrderedJson* context = test.find("context")) {
      const jinja::Value variables = jinja::Value::from_json(*context, jinja::Origin::request);
      const jinja::Text rendered = jinja::Template(text("template"), "it").render(*variables.as<jinja::Dict>(), now);
      return "\"text\": " + quote_json(rendered.bytes());
    }
    ChatPrompt prompt;
    if (test.find("messages") != nullptr) {
      Model model = model_;
      if (const OrderedJson* source = test.find("template")) model.documents["chat_template.jinja"] = source->text;
      const std::string choice = text("tool_choice");
      prompt = ChatTemplate(model, tokenizer_)
                   .prepare({json("messages"), json("tools"),
                             choice == "none"       ? ToolChoice::none
                             : choice == "required" ? ToolChoice::required
                                                    : ToolChoice::automatic,
                             text("tool_name"), text("parallel") != "false", json("schema"), json("variables"), now,
                             text("effort")});
    } else {
      prompt.grammar = compile_json_schema(json("schema"));
    }
    std::string result = fmt::format(R"("text": {}, "tokens": {})", quote_json(prompt.text), prompt.tokens);
    if (const OrderedJson* reply = test.find("reply")) {
      std::vector<Token> tokens;
      for (const OrderedJson& token : reply->items) tokens.push_back(static_cast<Token>(token.number));
      if (prompt.format) result += ", \"reply\": " + parse(prompt, tokens);
      if (prompt.grammar) result += fmt::format(", \"allowed\": {}", allows(prompt, tokens));
    }
    std::vector<std::string> walks;
    for (int i = 0; test.find("walks") != nullptr && i < test.find("walks")->number; ++i) {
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
    for (const OrderedJson& each : cases.items) {
      try {
        fmt::print("{{{}}}\n", probe.answer(each));
      } catch (const Error& error) {
        fmt::print("{{\"error\": {}, \"fix\": {}}}\n", quote_json(error.what()), quote_json(error.fix()));
      }
    }
  });
}
