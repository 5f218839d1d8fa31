#include "scheduler/measure/perplexity.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"

namespace hotrow {
namespace {

constexpr size_t slice_tokens = 256;  // whose logits are held at once

// The summed negative log-likelihood of `targets`.
double surprise(const Engine& engine, std::span<const float> logits, std::span<const Token> targets) {
  const size_t vocabulary = engine.model().config.vocabulary;
  double total = 0;
  for (size_t t = 0; t < targets.size(); ++t) {
    const float* row = &logits[t * vocabulary];
    total += engine.team().kernels().log_total(row, vocabulary) - row[targets[t]];
  }
  if (!std::isfinite(total)) {
    throw Error(fmt::format("{} gives NaN or infinite logits", engine.model().path.string()),
                "the weights are damaged: download or copy the model again");
  }
  return total;
}

void require_comparable(const Engine& engine, const Engine& reference, std::string_view text,
                        const std::vector<Token>& tokens) {
  if (reference.model().config.vocabulary == engine.model().config.vocabulary &&
      reference.tokenizer().encode(text) == tokens) {
    return;
  }
  throw Error(fmt::format("{} and {} have different vocabularies", engine.model().name, reference.model().name),
              "give the model that this one was packed from as --reference");
}

}  // namespace

PerplexityResult measure_perplexity(Engine& engine, Engine* reference, std::string_view text,
                                    const PerplexityOptions& options, Reporter& reporter) {
  const ModelConfig& config = engine.model().config;
  const size_t size = engine.decoder().context();
  if (size < 4) throw UsageError(fmt::format("a context of {} leaves nothing to score", size), "use -c 4 or more");
  std::vector<Token> tokens = engine.tokenizer().encode(text);
  require_in_vocabulary(config, tokens);
  if (reference != nullptr) require_comparable(engine, *reference, text, tokens);
  PerplexityResult result{.chunks = std::min(options.chunks, tokens.size() / size)};
  if (result.chunks == 0) {
    throw Error(fmt::format("the text has {} tokens, fewer than one chunk of {}", tokens.size(), size),
                "use a longer text, or lower -c");
  }
  if (options.chunks != SIZE_MAX && result.chunks < options.chunks) {
    reporter.note(fmt::format("the text holds only {} chunks of {} tokens", result.chunks, size));
  }
  const std::vector<Token> markers = engine.tokenizer().encode("");
  const bool adds_bos = !markers.empty() && markers.front() == tokens.front();

  const Buffer<float> actual(slice_tokens * config.vocabulary), expected(actual.size());
  const Traffic before = engine.traffic();
  double loss = 0, reference_loss = 0;
  Comparison comparison;
  for (size_t index = 0; index < result.chunks; ++index) {
    reporter.progress("scoring", index, result.chunks);
    const std::span<Token> chunk = std::span(tokens).subspan(index * size, size);
    if (adds_bos) chunk.front() = markers.front();
    const auto feed = [&](std::span<const Token> part, size_t logits) {
      engine.decoder().feed(part, options.reading, actual.span().first(logits), options.batch_size);
      if (reference != nullptr) reference->decoder().feed(part, options.reading, expected.span().first(logits));
    };
    for (Engine* scorer : {&engine, reference}) {
      if (scorer == nullptr) continue;
      scorer->decoder().state().release();
      scorer->decoder().state().expect(size);
    }
    feed(chunk.first(size / 2), 0);
    for (size_t first = size / 2; first + 1 < size; first += slice_tokens) {
      const size_t count = std::min(slice_tokens, size - 1 - first), logits = count * config.vocabulary;
      feed(chunk.subspan(first, count), logits);
      result.tokens += count;
      loss += surprise(engine, actual.span(), chunk.subspan(first + 1, count));
      if (options.on_logits) options.on_logits(actual.span().first(logits));
      if (reference == nullptr) continue;
      reference_loss += surprise(*reference, expected.span(), chunk.subspan(first + 1, count));
      comparison += compare_logits(engine.team(), expected.span().first(logits), actual.span(), config.vocabulary);
    }
  }
  reporter.progress("scoring", result.chunks, result.chunks);
  result.perplexity = std::exp(loss / static_cast<double>(result.tokens));
  result.bits_read_per_weight = (engine.traffic() - before).bits_per_weight(config.active_layer_weights());
  if (reference != nullptr) {
    result.reference_perplexity = std::exp(reference_loss / static_cast<double>(result.tokens));
    result.comparison = comparison;
  }
  return result;
}

}  // namespace hotrow
