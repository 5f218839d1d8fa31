#include <fmt/ranges.h>

#include "apps/cli/commands.h"
#include "apps/cli/standard_input.h"
#include "predictor/calibration/builtin_text.h"
#include "runtime/base/json.h"
#include "runtime/base/units.h"
#include "scheduler/check/machine_rates.h"
#include "scheduler/measure/benchmark.h"

namespace hotrow::app {
namespace {

std::string text_to_feed(const std::optional<std::string>& file, Reporter& reporter) {
  if (file) return read_prompt(*file);
  if (has_piped_text(true, reporter)) return read_piped_prompt();
  return fmt::format("{}", fmt::join(scoring_passages(), "\n\n"));
}

Json drafts_json(const DraftBenchmark& result, const DraftCosts& costs) {
  return {{"decode_tok_s", result.with_drafts.mean},
          {"decode_tok_s_deviation", result.with_drafts.deviation},
          {"plain_decode_tok_s", result.without.mean},
          {"guessed_tokens", result.drafted},
          {"accepted_tokens", result.accepted},
          {"tokens_per_pass", result.tokens_per_pass()},
          {"pass_costs", std::vector(costs.passes.begin() + 1, costs.passes.end())},
          {"step_cost", costs.step}};
}

}  // namespace

void bench_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  EngineRequest request;
  BenchmarkOptions options;
  std::optional<std::string> file;
  DraftRequest drafts;
  bool json = false, times_drafts = false;
  flags.add_number("n-prompt,p", options.prefill_tokens, 0, 1 << 24, "tokens to prefill (default 512)");
  flags.add_number("n-gen,n", options.decode_tokens, 0, 1 << 24, "tokens to decode (default 128)");
  flags.add_number("depth,d", options.depth, 0, 1 << 24, "tokens of context before both, not timed (default 0)");
  flags.add_number("repetitions,r", options.repetitions, 1, 10000, "default 3");
  flags.add("file,f", "FILE", file, "the text to feed (default: what is piped in, or built-in text)");
  flags.add_engine(request);
  flags.add("drafts", times_drafts, "also time answers with drafts and without; -md implies it");
  flags.add_draft_model(drafts.model);
  flags.forbid_together("exact", "drafts");
  flags.add("json", json, "print the result as JSON");
  if (!flags.parse(arguments)) return;
  if (times_drafts || !drafts.model.empty()) request.drafts = drafts;
  request.default_context = request.drafts ? options.context_with_drafts() : options.context();
  const std::string text = text_to_feed(file, reporter);

  Engine engine(request, reporter);
  reporter.show(engine.report());
  const BenchmarkResult result = run_benchmark(engine, text, options, reporter);
  const uint64_t peak_rss = cpu::peak_resident_bytes();
  const double decode_gb = result.decode.mean * result.decode_bytes_per_token / 1e9;
  const double disk_gb = result.decode.mean * result.disk_bytes_per_token / 1e9;
  const double stream_gb = stream_bandwidth(engine.team(), engine.model().files.back()->bytes()) / 1e9;
  SplitBackend* split = engine.devices().split();
  const double gpu_decode_gb = result.decode.mean * result.gpu_bytes_per_token / 1e9;
  const double gpu_stream_gb = split != nullptr ? split->measure_gpu_bandwidth() / 1e9 : 0;
  const Model& model = engine.model();
  if (json) {
    return print_json({{"prefill_tok_s", result.prefill.mean},
                       {"prefill_tok_s_deviation", result.prefill.deviation},
                       {"decode_tok_s", result.decode.mean},
                       {"decode_tok_s_deviation", result.decode.deviation},
                       {"decode_gb_s", decode_gb},
                       {"stream_gb_s", stream_gb},
                       {"disk_gb_s", disk_gb},
                       {"gpu", split != nullptr ? Json(engine.devices().gpu_facts().name) : Json()},
                       {"gpu_decode_gb_s", gpu_decode_gb},
                       {"gpu_stream_gb_s", gpu_stream_gb},
                       {"bits_read_per_weight", result.bits_read_per_weight},
                       {"drafts", result.drafts ? drafts_json(*result.drafts, engine.drafting()->costs()) : Json()},
                       {"kl", model.packing ? model.packing->kl : 0},
                       {"peak_rss_bytes", peak_rss},
                       {"model_bytes", model.file_bytes()},
                       {"cpu", engine.machine().topology.name},
                       {"isa", engine.machine().kernels->name},
                       {"threads", engine.machine().threads}});
  }
  print(fmt::format("prefill {:5} tokens: {:8.1f} ± {:.1f} tok/s\n", options.prefill_tokens, result.prefill.mean,
                    result.prefill.deviation));
  print(fmt::format("decode  {:5} tokens: {:8.1f} ± {:.1f} tok/s, {:.1f} GB/s, {:.2f} bits for each weight\n",
                    options.decode_tokens, result.decode.mean, result.decode.deviation, decode_gb,
                    result.bits_read_per_weight));
  if (const std::optional<DraftBenchmark>& drafted = result.drafts) {
    print(
        fmt::format("drafts  {:5} tokens: {:8.1f} ± {:.1f} tok/s, against {:.1f} without; {} of {} accepted, {:.2f} "
                    "tokens a pass\n",
                    drafted->decoded, drafted->with_drafts.mean, drafted->with_drafts.deviation, drafted->without.mean,
                    drafted->accepted, drafted->drafted, drafted->tokens_per_pass()));
  }
  print(fmt::format("a plain read of host memory gives {:.1f} GB/s; peak memory was {}\n", stream_gb,
                    format_bytes(peak_rss)));
  if (model.pages_experts) print(fmt::format("the disk gave {:.1f} GB/s of that decode\n", disk_gb));
  if (split == nullptr) return;
  print(fmt::format("the GPU read {:.1f} GB/s of that decode; a plain read of its memory gives {:.1f} GB/s\n",
                    gpu_decode_gb, gpu_stream_gb));
}

}  // namespace hotrow::app
