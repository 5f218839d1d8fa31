#include <fmt/core.h>
#include <unistd.h>

#include "apps/commands.h"
#include "apps/sampling_flags.h"
#include "runtime/base/json.h"
#include "runtime/base/units.h"
#include "runtime/decoder/generation.h"
#include "runtime/text/prompt_limit.h"
#include "scheduler/profile/trace.h"
#include "scheduler/speculation.h"

namespace hotrow::app {
namespace {

std::vector<Token> encode_prompt(Engine& engine, std::string_view text) {
  try {
    return engine.tokenizer().encode(text, {.context = engine.decoder().context()});
  } catch (const PromptTooLong& error) {
    throw Error(error.what(), error.fix());  // for the same exit status as a prompt that is only just too long
  }
}

}  // namespace

void run_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  const double start = now_seconds();
  EngineRequest request;
  std::optional<std::string> prompt, file, trace_file;
  int64_t max_tokens = -1;
  bool json = false, no_speculation = false;
  flags.add_text("prompt,p", prompt, "the text to continue; what is piped in comes before it");
  flags.add("file,f", "FILE", file, "a file that holds it");
  flags.add_number("n-predict,n", max_tokens, -1, 1 << 30, "tokens to generate (default -1: until the text ends)");
  flags.add_engine(request);
  SamplingFlags sampling_flags(flags);
  add_speculation_flag(flags, no_speculation);
  flags.add("trace", "FILE", trace_file, "write a Chrome trace of the CPU's and the GPU's steps, for Perfetto");
  flags.add("json", json, "print the answer and its figures as JSON, at the end");
  if (!flags.parse(arguments)) return;
  if (prompt && file) throw UsageError("only one prompt can be named", "give either -p TEXT or -f FILE");
  const std::optional<std::string> given = gather_prompt(file, prompt, request.model.model, reporter);
  if (!given) throw UsageError("one prompt is needed", "give -p TEXT or -f FILE, or pipe it in");
  const std::string& text = *given;
  std::optional<Trace> trace;
  if (trace_file) {
    refuse_to_overwrite("--trace", *trace_file, {file.value_or(""), request.model.model, request.profile});
    request.trace = &trace.emplace(*trace_file);
  }

  Engine engine(request, reporter);
  const SpeculationPlan plan = plan_speculation(engine, no_speculation);
  reporter.show(engine.report());
  reporter.show({plan.line, sampling_flags.resolve(engine)});
  const SamplerOptions sampling = sampling_flags.options();
  const std::vector<Token> tokens = encode_prompt(engine, text);
  std::string answer;
  const double ready = now_seconds();
  const Generation result =
      generate(engine.model(), engine.tokenizer(), engine.decoder(), tokens, static_cast<size_t>(max_tokens), sampling,
               plan.speculation, [&](std::string_view piece) {
                 if (json)
                   answer += piece;
                 else
                   print(piece);
               });
  if (!json) print("\n");
  if (trace) trace->publish();

  const Traffic& traffic = result.decode_traffic;
  const std::string on_gpu =
      traffic.gpu_bytes == 0 ? "" : fmt::format(" ({}% on the gpu)", 100 * traffic.gpu_bytes / traffic.bytes());
  const double prefill_rate = static_cast<double>(tokens.size()) / result.prefill_seconds;
  const double decode_rate = static_cast<double>(result.decoded_tokens) / result.decode_seconds;
  // Only a pass without guesses reads as many bytes as it counts.
  const Guesses& guesses = result.guesses;
  const bool has_bandwidth = guesses.made == 0 || traffic.bytes() > guesses.bytes;
  const double gb_per_second =
      static_cast<double>(traffic.bytes() - guesses.bytes) / (result.decode_seconds - guesses.seconds) / 1e9;
  const std::string bandwidth = has_bandwidth ? fmt::format(", {:.1f} GB/s{}", gb_per_second, on_gpu) : "";
  if (result.reason == StopReason::context_full) {
    reporter.note(fmt::format("stopped: the context of {} tokens is full; -c raises it", engine.decoder().context()));
  }
  reporter.show(
      {{"speed", fmt::format("prompt {} tokens at {:.1f} tok/s; answer {} tokens at {:.1f} tok/s{}{}; seed {}",
                             tokens.size(), prefill_rate, result.tokens.size(), decode_rate, bandwidth,
                             describe_guesses(guesses), sampling.seed)}});
  if (!json) return;
  constexpr const char* reasons[] = {"end_of_text", "token_limit", "context_full"};
  print_json({{"text", answer},
              {"tokens", result.tokens},
              {"prompt_tokens", tokens.size()},
              {"stop", reasons[static_cast<size_t>(result.reason)]},
              {"seed", sampling.seed},
              {"guessed_tokens", guesses.made},
              {"accepted_tokens", guesses.accepted},
              {"first_token_s", ready - start + result.prefill_seconds},
              {"prefill_tok_s", prefill_rate},
              {"decode_tok_s", decode_rate},
              {"decode_gb_s", has_bandwidth ? Json(gb_per_second) : Json()},
              {"peak_rss_bytes", cpu::peak_resident_bytes()}});
}

}  // namespace hotrow::app
