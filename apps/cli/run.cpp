#include <fmt/core.h>

#include "apps/cli/answer_flags.h"
#include "apps/cli/commands.h"
#include "runtime/base/json.h"
#include "runtime/base/units.h"
#include "runtime/tokenizer/prompt_limit.h"
#include "scheduler/observe/trace.h"

namespace hotrow::app {
namespace {

struct Speeds {
  explicit Speeds(const Turn& turn)
      : prefill(static_cast<double>(turn.prompt_tokens) / turn.ending.prefill_seconds),
        decode(static_cast<double>(turn.decoded_tokens) / turn.ending.decode_seconds) {
    // Only a pass without draft tokens reads as many bytes as it counts.
    const uint64_t bytes = turn.decode_traffic.bytes() - turn.speculative_bytes;
    if (bytes == 0 && turn.ending.draft_tokens > 0) return;
    gb_per_second = static_cast<double>(bytes) / (turn.ending.decode_seconds - turn.speculative_seconds) / 1e9;
  }

  double prefill;  // tokens a second
  double decode;
  std::optional<double> gb_per_second;
};

ReportLine speed_line(const Turn& turn, const Speeds& speeds, uint64_t seed) {
  const Traffic& traffic = turn.decode_traffic;
  std::string bandwidth;
  if (speeds.gb_per_second) bandwidth = fmt::format(", {:.1f} GB/s", *speeds.gb_per_second);
  if (traffic.gpu_bytes > 0) bandwidth += fmt::format(" ({}% on the gpu)", 100 * traffic.gpu_bytes / traffic.bytes());
  if (traffic.disk_bytes > 0) bandwidth += fmt::format(" ({}% from disk)", 100 * traffic.disk_bytes / traffic.bytes());
  return {"speed", fmt::format("prompt {} tokens at {:.1f} tok/s; answer {} tokens at {:.1f} tok/s{}{}; seed {}",
                               turn.prompt_tokens, speeds.prefill, turn.tokens.size(), speeds.decode, bandwidth,
                               describe_drafts(turn.ending), seed)};
}

Turn continue_text(Engine& engine, std::string_view text, const AnswerFlags& flags, const GenerationOptions& options) {
  Session session(engine.model(), engine.tokenizer(), engine.decoder(), engine.speculation());
  const auto show = [&](const Reply& piece) {
    if (!flags.json()) print(piece.content);
  };
  try {
    std::vector<Token> tokens = engine.tokenizer().encode(text, {.context = engine.decoder().context()});
    return session.answer(plain_prompt(std::move(tokens), flags.grammar()), options, show, [] { return false; });
  } catch (const PromptTooLong& error) {  // a failure, and not wrong usage
    throw Error(error.what(), fmt::format("shorten the prompt, or raise -c (this model allows {})",
                                          engine.model().config.max_context));
  }
}

}  // namespace

void run_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  const double start = now_seconds();
  EngineRequest request;
  std::optional<std::string> prompt, file, trace_file;
  flags.add_text("prompt,p", prompt, "the text to continue; what is piped in comes before it");
  flags.add("file,f", "FILE", file, "a file that holds it");
  flags.add_generating_engine(request);
  AnswerFlags answer_flags(flags);
  flags.add("trace", "FILE", trace_file, "write a Chrome trace of the CPU's and the GPU's steps, for Perfetto");
  if (!flags.parse(arguments)) return;
  answer_flags.check();
  if (prompt && file) throw UsageError("only one prompt can be named", "give either -p TEXT or -f FILE");
  const std::optional<std::string> text = gather_prompt(file, prompt, request.model.model, reporter);
  if (!text) throw UsageError("one prompt is needed", "give -p TEXT or -f FILE, or pipe it in");
  std::optional<Trace> trace;
  if (trace_file) {
    refuse_to_overwrite("--trace", *trace_file,
                        {file.value_or(""), request.model.model, request.drafts->model, request.profile});
    request.trace = &trace.emplace(*trace_file);
  }

  Engine engine(request, reporter);
  answer_flags.resolve(engine, reporter);
  const GenerationOptions options = answer_flags.options();
  const Turn turn = continue_text(engine, *text, answer_flags, options);
  const double first_token_seconds = now_seconds() - start - turn.ending.decode_seconds;
  if (!answer_flags.json()) print("\n");
  if (trace) trace->publish();

  const Speeds speeds(turn);
  note_full_context(turn.ending, engine.decoder().context(), reporter);
  reporter.show({speed_line(turn, speeds, options.sampling.seed)});
  if (!answer_flags.json()) return;
  Json fields = turn_json(turn, options, engine.tokenizer());
  fields.update({{"tokens", turn.tokens},
                 {"first_token_s", first_token_seconds},
                 {"prefill_tok_s", speeds.prefill},
                 {"decode_tok_s", speeds.decode},
                 {"decode_gb_s", speeds.gb_per_second ? Json(*speeds.gb_per_second) : Json()},
                 {"peak_rss_bytes", cpu::peak_resident_bytes()}});
  print_json(fields);
}

}  // namespace hotrow::app
