#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "apps/cli/answer_flags.h"
#include "apps/cli/commands.h"
#include "apps/cli/line_reader.h"
#include "runtime/base/json.h"
#include "runtime/chat/chat_request.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::app {
namespace {

constexpr std::string_view keys_help =
    "Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves. Put \"\"\" on the lines before and after "
    "a message of several lines.";

struct ChatSettings {
  std::optional<std::string> prompt, file, system, chat_template, history;
  OrderedJson variables = OrderedJson::object();
};

struct Exchange {
  std::string question;
  std::string answer;
};

// A model must not be able to send commands to a terminal.
std::string for_stream(int descriptor, std::string_view text) {
  if (isatty(descriptor) == 0) return std::string(text);
  std::string shown;
  for (Character next; (next = first_character(text)).size > 0; text.remove_prefix(next.size)) {
    const bool is_control = next.code < ' ' || (next.code >= 0x7F && next.code < 0xA0);
    if (!is_control || next.code == '\n' || next.code == '\t') shown += text.substr(0, next.size);
  }
  return shown;
}

class Chat {
 public:
  Chat(Engine& engine, const ChatSettings& settings, const AnswerFlags& flags, TerminalReporter& reporter)
      : engine_(engine),
        settings_(settings),
        flags_(flags),
        reporter_(reporter),
        template_(engine.model(), engine.tokenizer(), settings.chat_template.value_or("")),
        session_(engine.model(), engine.tokenizer(), engine.decoder(), engine.speculation()) {}

  void clear() { exchanges_.clear(); }

  // After a UsageError, the conversation is as it was.
  void say(const std::string& question, FunctionRef<bool()> interrupted) {
    const ChatPrompt prompt = fit(question);
    const GenerationOptions options = flags_.options();
    bool after_reasoning = false;
    const Turn turn = session_.answer(
        prompt, options, [&](const Reply& piece) { show(piece, after_reasoning); }, interrupted);
    if (turn.ending.reason != StopReason::interrupted || turn.ending.tokens > 0) {
      exchanges_.push_back({question, turn.reply.content});
    }
    summarize(turn, options);
  }

 private:
  size_t context() const { return engine_.decoder().context(); }

  ChatPrompt prompt_from(size_t first_exchange, const std::string& question) const {
    ChatRequest request{.response_schema = flags_.schema(),
                        .grammar = flags_.gbnf(),
                        .variables = settings_.variables,
                        .now = started_,
                        .context = context()};
    if (settings_.system) request.messages.push_back({Speaker::system, settings_.system});
    for (const Exchange& exchange : std::span(exchanges_).subspan(first_exchange)) {
      request.messages.push_back({Speaker::user, exchange.question});
      request.messages.push_back({Speaker::assistant, exchange.answer});
    }
    request.messages.push_back({Speaker::user, question});
    return template_.prepare(request);
  }

  // Dropping exchanges voids the KV cache, so when there is little room for an answer, half the context is freed.
  ChatPrompt fit(const std::string& question) {
    const size_t room = std::min({context() / 4, size_t{1024}, flags_.max_tokens()});
    ChatPrompt prompt = prompt_from(0, question);
    if (prompt.tokens.size() + room <= context()) return prompt;
    const auto first_kept = std::partition_point(exchanges_.begin(), exchanges_.end(), [&](const Exchange& first) {
      return prompt_from(&first - exchanges_.data(), question).tokens.size() > context() / 2;
    });
    const size_t dropped = first_kept - exchanges_.begin();
    prompt = prompt_from(dropped, question);
    if (dropped == 0 || prompt.tokens.size() > context()) return prompt;
    reporter_.note(
        fmt::format("the context of {} tokens is full: forgetting the oldest {} of {} exchanges; -c raises it",
                    context(), dropped, exchanges_.size()));
    exchanges_.erase(exchanges_.begin(), first_kept);
    return prompt;
  }

  // Reasoning goes to stderr, so that stdout has only the answer.
  void show(const Reply& piece, bool& after_reasoning) const {
    if (flags_.json()) return;
    std::string reasoning = for_stream(STDERR_FILENO, piece.reasoning);
    if (!reasoning.empty() && isatty(STDERR_FILENO) != 0) reasoning = "\033[2m" + reasoning + "\033[0m";
    after_reasoning |= !piece.reasoning.empty();
    if (after_reasoning && !piece.content.empty()) {
      reasoning += "\n\n";
      after_reasoning = false;
    }
    fmt::print(stderr, "{}", reasoning);
    print(for_stream(STDOUT_FILENO, piece.content));
  }

  void summarize(const Turn& turn, const GenerationOptions& options) const {
    const Ending& ending = turn.ending;
    Json fields = turn_json(turn, options, engine_.tokenizer());
    fields.update({{"reasoning", turn.reply.reasoning},
                   {"cached_tokens", ending.cached_tokens},
                   {"answer_tokens", ending.tokens},
                   {"prefill_s", ending.prefill_seconds},
                   {"decode_s", ending.decode_seconds}});
    print((flags_.json() ? dump_json(fields) : "") + '\n');
    note_full_context(ending, context(), reporter_);
    if (ending.reason == StopReason::token_limit) reporter_.note("stopped: the answer has as many tokens as -n allows");
    if (ending.reason == StopReason::interrupted) reporter_.note("stopped");
    const double rate = turn.decoded_tokens > 0 ? static_cast<double>(turn.decoded_tokens) / ending.decode_seconds : 0;
    reporter_.note(fmt::format("[prompt {} tokens, {} cached; answer {} tokens at {:.1f} tok/s{}]", turn.prompt_tokens,
                               ending.cached_tokens, ending.tokens, rate, describe_drafts(ending)));
  }

  Engine& engine_;
  const ChatSettings& settings_;
  const AnswerFlags& flags_;
  TerminalReporter& reporter_;
  ChatTemplate template_;
  Session session_;
  std::vector<Exchange> exchanges_;
  std::time_t started_ = std::time(nullptr);  // a date that changed at midnight would void the KV cache
};

// On a terminal, a message that is refused can be typed again. In a pipe, the later ones would go on without it.
void converse(Chat& chat, LineReader& reader, TerminalReporter& reporter) {
  if (reader.is_terminal()) reporter.note(fmt::format("\n{}", keys_help));
  for (std::optional<std::string> message; (message = reader.read_message()) && message != "/exit";) {
    if (message->find_first_not_of(" \t\n") == message->npos) continue;
    if (message == "/help" || message == "/clear") {
      if (message == "/clear") chat.clear();
      reporter.note(message == "/clear" ? "the conversation is cleared" : keys_help);
      continue;
    }
    try {
      const Interruption interruption(Interruption::Calls::go_on);
      chat.say(*message, [&] { return interruption.happened(); });
    } catch (const UsageError& error) {
      if (!reader.is_terminal()) throw;
      reporter.note(fmt::format("error: {}\n  fix: {}", error.what(), error.fix()));
    }
  }
}

// With -f or -p, the one message that those and the pipe make.
std::optional<std::string> read_only_message(const ChatSettings& settings, Reporter& reporter) {
  if (!settings.file && !settings.prompt) return std::nullopt;
  return gather_prompt(settings.file, settings.prompt, settings.chat_template.value_or(""), reporter);
}

}  // namespace

void chat_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  EngineRequest request;
  ChatSettings settings;
  flags.add_text("prompt,p", settings.prompt, "answer this one message, and exit; what is piped in comes before it");
  flags.add("file,f", "FILE", settings.file, "the same, from a file; with -p, that text follows the file's");
  flags.add_text("system", settings.system, "the system message");
  flags.add("chat-template", "FILE", settings.chat_template,
            "a Jinja template in place of the model's own, or the name of another that it has");
  flags.add_template_variables(settings.variables);
  flags.add("history", "FILE", settings.history, "keep typed lines in this file (default: only until the end)");
  flags.forbid_together("prompt", "history");
  flags.forbid_together("file", "history");
  flags.add_generating_engine(request);
  AnswerFlags answer_flags(flags);
  if (!flags.parse(arguments)) return;
  answer_flags.check();
  const std::optional<std::string> only_message = read_only_message(settings, reporter);

  Engine engine(request, reporter);
  answer_flags.resolve(engine, reporter);
  Chat chat(engine, settings, answer_flags, reporter);
  if (only_message) return chat.say(*only_message, [] { return false; });
  LineReader reader(settings.history.value_or(""));
  converse(chat, reader, reporter);
}

}  // namespace hotrow::app
