#include "scheduler/measure/benchmark.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/generation/session.h"

namespace hotrow {
namespace {

Spread spread_of(const std::vector<double>& values) {
  if (values.empty()) return {};
  const auto count = static_cast<double>(values.size());
  Spread spread{std::reduce(values.begin(), values.end()) / count};
  for (const double value : values) spread.deviation += std::pow(value - spread.mean, 2) / std::max(1.0, count - 1);
  spread.deviation = std::sqrt(spread.deviation);
  return spread;
}

// Tokenizing all of a long text would add to the peak memory that is being measured.
std::string_view enough_of(std::string_view text, size_t tokens) {
  constexpr size_t generous_token_bytes = 32;
  return text.substr(0, text.find_first_of(" \n", tokens * generous_token_bytes));
}

DraftBenchmark time_drafts(Engine& engine, std::span<const Token> prompt, const BenchmarkOptions& options,
                           Reporter& reporter) {
  engine.decoder().state().release();
  const GenerationOptions generation{
      .sampling = {.temperature = 0}, .max_tokens = options.decode_tokens + 1, .ignore_end = true};
  DraftBenchmark result;
  std::vector<double> with_drafts, without;
  for (size_t repetition = 0; repetition < options.repetitions; ++repetition) {
    reporter.progress("benchmarking drafts", repetition, options.repetitions);
    for (const bool drafts : {false, true}) {
      Session session(engine.model(), engine.tokenizer(), engine.decoder(),
                      drafts ? engine.speculation() : Speculation());
      const Turn turn = session.answer(
          {.tokens = {prompt.begin(), prompt.end()}}, generation, [](const Reply&) {}, [] { return false; });
      (drafts ? with_drafts : without).push_back(static_cast<double>(turn.decoded_tokens) / turn.ending.decode_seconds);
      result = {spread_of(with_drafts), spread_of(without), turn.ending.draft_tokens, turn.ending.accepted_tokens,
                turn.decoded_tokens};
    }
  }
  reporter.progress("benchmarking drafts", options.repetitions, options.repetitions);
  return result;
}

}  // namespace

BenchmarkResult run_benchmark(Engine& engine, std::string_view text, const BenchmarkOptions& options,
                              Reporter& reporter) {
  const size_t needed = options.context(), longest = std::max(needed, options.draft_prompt()), depth = options.depth;
  std::vector<Token> tokens = engine.tokenizer().encode(enough_of(text, longest));
  if (tokens.empty()) throw Error("the benchmark's text has no tokens", "give a file with some text in it");
  for (size_t i = 0; tokens.size() < longest; ++i) {
    tokens.push_back(tokens[i]);
  }
  Decoder decoder(engine.model().config, engine.plain_backend());
  decoder.state().expect(needed);
  decoder.state().checkpoint(depth);
  if (depth > 0) decoder.prefill(std::span(tokens).first(depth));
  const auto prefill_rate = [&](size_t count) {
    decoder.state().truncate(depth);
    const double start = now_seconds();
    decoder.prefill(std::span(tokens).subspan(depth, count));
    return static_cast<double>(count) / (now_seconds() - start);
  };
  const auto decode_rate = [&](size_t count) {
    decoder.state().truncate(depth);
    const double start = now_seconds();
    for (size_t i = 0; i < count; ++i) decoder.decode(tokens[depth + i]);
    return static_cast<double>(count) / (now_seconds() - start);
  };
  constexpr size_t warm_up_tokens = 32;
  if (options.prefill_tokens > 0) prefill_rate(std::min(warm_up_tokens, options.prefill_tokens));
  decode_rate(std::min<size_t>(4, options.decode_tokens));

  std::vector<double> prefill, decode;
  Traffic traffic;
  for (size_t repetition = 0; repetition < options.repetitions; ++repetition) {
    reporter.progress("benchmarking", repetition, options.repetitions);
    if (options.prefill_tokens > 0) prefill.push_back(prefill_rate(options.prefill_tokens));
    const Traffic before = engine.traffic();
    if (options.decode_tokens > 0) decode.push_back(decode_rate(options.decode_tokens));
    traffic = engine.traffic() - before;
  }
  reporter.progress("benchmarking", options.repetitions, options.repetitions);
  BenchmarkResult result{spread_of(prefill), spread_of(decode)};
  if (traffic.tokens > 0) {
    result.decode_bytes_per_token = static_cast<double>(traffic.bytes()) / static_cast<double>(traffic.tokens);
    result.gpu_bytes_per_token = static_cast<double>(traffic.gpu_bytes) / static_cast<double>(traffic.tokens);
    result.disk_bytes_per_token = static_cast<double>(traffic.disk_bytes) / static_cast<double>(traffic.tokens);
    result.bits_read_per_weight = traffic.bits_per_weight(engine.model().config.active_layer_weights());
  }
  if (engine.speculation().is_on() && options.decode_tokens > 0)
    result.drafts = time_drafts(engine, std::span(tokens).first(options.draft_prompt()), options, reporter);
  return result;
}

}  // namespace hotrow
