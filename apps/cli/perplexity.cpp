#include "scheduler/measure/perplexity.h"

#include <fmt/core.h>

#include "apps/cli/commands.h"
#include "runtime/base/json.h"

namespace hotrow::app {
namespace {

void print_result(const PerplexityResult& result, bool json) {
  Json fields = {{"perplexity", result.perplexity},
                 {"chunks", result.chunks},
                 {"tokens", result.tokens},
                 {"bits_read_per_weight", result.bits_read_per_weight}};
  std::string text = fmt::format("perplexity {:.4f} on {} tokens in {} chunks; {:.2f} bits read for each weight\n",
                                 result.perplexity, result.tokens, result.chunks, result.bits_read_per_weight);
  if (result.comparison) {
    const double top1 = static_cast<double>(result.comparison->same_best) / static_cast<double>(result.tokens);
    fields.update(
        {{"kl", result.comparison->mean_kl()}, {"top1", top1}, {"reference_perplexity", result.reference_perplexity}});
    text += fmt::format("reference  {:.4f}; KL {:.4f}; same best token {:.1f}%\n", result.reference_perplexity,
                        result.comparison->mean_kl(), 100 * top1);
  }
  json ? print_json(fields) : print(text);
}

}  // namespace

void perplexity_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  EngineRequest request{.default_context = 512};
  PerplexityOptions options;
  std::optional<std::string> file, reference_model, logits_path;
  bool prefill = false, json = false;
  flags.add("file,f", "FILE", file, "the text to score, taken byte for byte (default: what is piped in)");
  flags.add_number("chunks", options.chunks, 1, 1 << 30, "chunks of -c tokens to score (default: all)");
  flags.add("reference", "MODEL", reference_model, "also run this model exactly, and report KL from it");
  flags.add("prefill", prefill, "score prefill's arithmetic instead of decode's selection");
  flags.add_number("batch-size,b", options.batch_size, 1, 1 << 24,
                   "tokens at a time, at most; 1 runs decode's own kernels");
  flags.add("save-logits", "FILE", logits_path, "write the scored tokens' logits as raw 32-bit floats");
  flags.add_engine(request);
  flags.add("json", json, "print the result as JSON");
  if (!flags.parse(arguments)) return;
  if (prefill) options.reading = Reading::every_row;
  const std::optional<std::string> text = read_exact_text(file, reporter);
  if (!text) throw UsageError("no text was given", "give -f FILE, or pipe it in");
  std::optional<PendingFile> logits;
  if (logits_path) {
    refuse_to_overwrite("--save-logits", *logits_path,
                        {file.value_or(""), request.model.model, reference_model.value_or(""), request.profile});
    logits.emplace(*logits_path);
    options.on_logits = [&](std::span<const float> values) { logits->append(std::as_bytes(values)); };
  }

  Engine engine(request, reporter);
  reporter.show(engine.report());
  std::optional<Engine> reference;
  if (reference_model) {
    reference.emplace(
        EngineRequest{.model = {.model = *reference_model, .exact = true, .confirm = request.model.confirm},
                      .machine = request.machine,
                      .devices = {DeviceRequest::Kind::cpu},
                      .context = engine.decoder().context()},
        reporter);
  }
  const PerplexityResult result =
      measure_perplexity(engine, reference ? &*reference : nullptr, *text, options, reporter);
  if (logits) logits->publish();
  print_result(result, json);
}

}  // namespace hotrow::app
