#include "apps/cli/answer_flags.h"

#include <fmt/core.h>

#include "apps/api/logprobs_json.h"
#include "apps/cli/user_files.h"
#include "runtime/base/json.h"
#include "runtime/constraint/gbnf.h"
#include "runtime/constraint/schema_rule.h"

namespace hotrow::app {
namespace {

const char* stop_name(StopReason reason) {
  switch (reason) {
    case StopReason::end_of_text:
      return "end_of_text";
    case StopReason::stop_string:
      return "stop_string";
    case StopReason::token_limit:
      return "token_limit";
    case StopReason::context_full:
      return "context_full";
    default:
      return "interrupted";
  }
}

}  // namespace

AnswerFlags::AnswerFlags(Flags& flags) : sampling_(flags) {
  flags.add_number("n-predict,n", max_tokens_, -1, 1 << 30, "the most tokens in an answer (default -1: no limit)");
  flags.add_texts("stop", stops_, "end an answer before this text; may be repeated");
  flags.add_texts("reverse-prompt,r", stops_, "the same, as llama.cpp calls it");
  const auto store_schema = [this](const std::string& text) { schema_ = parse_schema(text); };
  flags.add("json-schema", "JSON", store_schema, "make each answer JSON that satisfies this schema");
  flags.add(
      "grammar", "GBNF", [this](const std::string& text) { gbnf_ = text; }, "make each answer follow this grammar");
  const auto store_file = [this](const std::string& path) {
    gbnf_ = read_prompt(path);
    if (gbnf_.empty())
      throw UsageError(fmt::format("{} is empty", path), "write a grammar with a rule named root in it");
  };
  flags.add("grammar-file", "FILE", store_file, "the same, from a file");
  for (const auto& [first, second] :
       {std::pair("json-schema", "grammar"), {"json-schema", "grammar-file"}, {"grammar", "grammar-file"}})
    flags.forbid_together(first, second);
  flags.add("json", json_, "print each answer and its figures as a line of JSON, once it is complete");
  const auto store_logprobs = [this](const std::string& text) {
    top_logprobs_ = static_cast<size_t>(Flags::parse_number("logprobs", text, 0, max_top_logprobs, true));
  };
  flags.add("logprobs", "N", store_logprobs, "add to --json each token's log-probability, and the N likeliest tokens'");
}

void AnswerFlags::check() {
  if (top_logprobs_ && !json_) throw UsageError("--logprobs has no effect without --json", "add --json");
  if (schema_) grammar_ = compile_parsed_schema(*schema_);
}

void AnswerFlags::resolve(Engine& engine, TerminalReporter& reporter) {
  if (!gbnf_.empty()) grammar_ = compile_gbnf(gbnf_, engine.tokenizer());
  reporter.show(engine.report());
  reporter.show({sampling_.resolve(engine)});
}

GenerationOptions AnswerFlags::options() const {
  return {.sampling = sampling_.options(), .max_tokens = max_tokens(), .stops = stops_, .top_logprobs = top_logprobs_};
}

Json turn_json(const Turn& turn, const GenerationOptions& options, const Tokenizer& tokenizer) {
  const Ending& ending = turn.ending;
  Json fields = {{"text", turn.reply.content},
                 {"stop", stop_name(ending.reason)},
                 {"prompt_tokens", turn.prompt_tokens},
                 {"guessed_tokens", ending.draft_tokens},
                 {"accepted_tokens", ending.accepted_tokens},
                 {"seed", options.sampling.seed}};
  if (ending.reason == StopReason::stop_string) fields["stop_string"] = ending.stop;
  if (options.top_logprobs) fields["logprobs"] = logprobs_json(tokenizer, turn.logprobs);
  return fields;
}

std::string describe_drafts(const Ending& ending) {
  if (ending.draft_tokens == 0) return "";
  return fmt::format("; {} of {} draft tokens accepted", ending.accepted_tokens, ending.draft_tokens);
}

void note_full_context(const Ending& ending, size_t context, Reporter& reporter) {
  if (ending.reason != StopReason::context_full) return;
  reporter.note(fmt::format("stopped: the context of {} tokens is full; -c raises it", context));
}

}  // namespace hotrow::app
