#include "runtime/generation/sampler.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float largest = std::numeric_limits<float>::max();
constexpr size_t max_repeat_last_n = size_t{1} << 24;
constexpr size_t block = 64;           // scores that are ruled out together
constexpr size_t rivals_counted = 16;  // in the confidence of a greedy choice
constexpr size_t longest_shortlist = 512;
constexpr const char* broken_logits_fix = "the weights may be damaged: download or pack the model again";

template <class Value>
void require(bool valid, std::string_view flag, Value value, std::string_view range) {
  if (valid) return;
  throw UsageError(fmt::format("{} {} is out of range", flag, value), fmt::format("give {} {}", flag, range));
}

// NaN counts as above. The fixed length and the lack of branches let the compiler vectorise this.
bool any_above(const float* scores, float threshold) {  // scores[block]
  unsigned at_most = 0;
  for (size_t i = 0; i < block; ++i) at_most += scores[i] <= threshold;
  return at_most != block;
}

float greatest(const float* scores) {  // scores[block]
  float peak = -infinity;
#pragma omp simd reduction(max : peak)
  for (size_t i = 0; i < block; ++i) peak = scores[i] > peak ? scores[i] : peak;
  return peak;
}

}  // namespace

void validate(const SamplerOptions& options) {
  require(std::isfinite(options.temperature) && options.temperature >= 0, "--temp", options.temperature,
          "a positive number, or 0 for greedy decoding");
  require(options.top_k >= 0, "--top-k", options.top_k, "a positive number, or 0 to keep all tokens");
  require(options.top_p >= 0 && options.top_p <= 1, "--top-p", options.top_p, "a number from 0 to 1");
  require(options.min_p >= 0 && options.min_p <= 1, "--min-p", options.min_p, "a number from 0 to 1");
  require(std::isfinite(options.repeat_penalty) && options.repeat_penalty > 0, "--repeat-penalty",
          options.repeat_penalty, "a positive number; 1 turns it off");
  require(options.repeat_last_n <= max_repeat_last_n, "--repeat-last-n", options.repeat_last_n,
          fmt::format("a number from 0 to {}", max_repeat_last_n));
  require(std::abs(options.presence_penalty) <= 2, "--presence-penalty", options.presence_penalty,
          "a number from -2 to 2");
  require(std::abs(options.frequency_penalty) <= 2, "--frequency-penalty", options.frequency_penalty,
          "a number from -2 to 2");
}

Sampler::Sampler(const SamplerOptions& options, size_t vocabulary, std::vector<Token> banned, size_t prompt_size,
                 DryPenalty dry)
    : options_(options),
      vocabulary_(vocabulary),
      banned_(std::move(banned)),
      prompt_size_(prompt_size),
      dry_(std::move(dry)),
      seen_(vocabulary),
      scores_(round_up(vocabulary, block), -infinity) {
  validate(options);
  std::erase_if(banned_, [&](Token token) { return static_cast<size_t>(token) >= vocabulary; });
  std::erase_if(options_.biases, [&](TokenBias entry) { return static_cast<size_t>(entry.token) >= vocabulary; });
  candidates_.reserve(vocabulary);
  shortlist_.reserve(longest_shortlist);
}

Token Sampler::choose(std::span<const float> logits, std::span<const Token> text, size_t greedy_candidates) {
  if (logits.size() != vocabulary_) {
    throw std::invalid_argument(fmt::format("sampling: expected {} logits, found {}", vocabulary_, logits.size()));
  }
  const bool greedy = options_.temperature == 0;
  score(logits, text);
  const bool has_top_k = greedy || (options_.top_k > 0 && static_cast<size_t>(options_.top_k) < vocabulary_);
  keep_top_k(greedy ? greedy_candidates : has_top_k ? options_.top_k : 1, -infinity);
  if (candidates_.empty()) throw Error("the model gave no allowed token a finite logit", broken_logits_fix);
  if (!greedy) filter_and_add_noise(has_top_k, TokenNoise(options_.seed, text.size()));
  return std::min_element(candidates_.begin(), candidates_.end())->token;
}

void Sampler::filter_and_add_noise(bool has_top_k, const TokenNoise& noise) {
  constexpr Token no_token = -1;
  const bool excludes = noise.uniform(no_token) < options_.xtc_probability;
  const bool filters = has_top_k || excludes || options_.typical_p < 1 || options_.top_p < 1 || options_.min_p > 0;
  if (!filters) return add_noise_to_all(noise);
  std::optional<ScoreHistogram> whole = has_top_k ? std::nullopt : keep_within_reach();
  if (options_.typical_p < 1) keep_typical(std::exchange(whole, std::nullopt));
  keep_top_p_and_min_p(whole);
  if (excludes) exclude_top_choices();
  add_noise(noise);
}

Sampler::Choice Sampler::sample_with_confidence(std::span<const float> logits, std::span<const Token> text) {
  const Token token = choose(logits, text, rivals_counted);
  const float best = std::min_element(candidates_.begin(), candidates_.end())->score;
  const float nats = options_.temperature == 0 ? 1 : options_.temperature;  // of logits, in a unit of the scores
  float total = 0;
  for (const Candidate& candidate : candidates_) total += std::exp((candidate.score - best) * nats);
  return {token, 1 / total};
}

Shortlist Sampler::shortlist(std::span<const float> logits, std::span<const Token> text) {
  const size_t needed = options_.temperature == 0 ? 1 : options_.top_k, size = 2 * needed + 8;
  if (needed == 0 || size > std::min(longest_shortlist, vocabulary_)) return {};
  score(logits, text);
  keep_top_k(size, -infinity);
  shortlist_.clear();
  for (const Candidate& candidate : candidates_) shortlist_.push_back(candidate.token);
  return {shortlist_, needed};
}

void Sampler::score(std::span<const float> logits, std::span<const Token> text) {
  std::copy(logits.begin(), logits.end(), scores_.begin());
  for (const Token token :
       text.last(options_.repeat_penalty == 1 ? 0 : std::min(text.size(), options_.repeat_last_n))) {
    if (!is_penalised(token) || !std::isfinite(logits[token])) continue;
    const float logit = logits[token];  // not the score: a token is penalised once, however often it came
    const float penalised = logit > 0 ? logit / options_.repeat_penalty : logit * options_.repeat_penalty;
    scores_[token] = std::clamp(penalised, -largest, largest);
  }
  if (options_.presence_penalty != 0 || options_.frequency_penalty != 0) penalise_answer(text.subspan(prompt_size_));
  dry_.apply(text, scores_);
  for (const TokenBias& entry : options_.biases) scores_[entry.token] += entry.bias;
  for (const Token token : banned_) scores_[token] = -infinity;
}

void Sampler::penalise_answer(std::span<const Token> answer) {
  for (const Token token : answer) {
    if (!is_penalised(token)) continue;
    scores_[token] -= options_.frequency_penalty + (seen_[token] ? 0 : options_.presence_penalty);
    seen_[token] = true;
  }
  std::fill(seen_.begin(), seen_.end(), false);
}

// One pass. The threshold is the k-th best score at the last pruning, so nearly every block is skipped whole.
void Sampler::keep_top_k(size_t k, float floor) {
  float threshold = floor;
  const auto prune = [&] {
    std::nth_element(candidates_.begin(), candidates_.begin() + (k - 1), candidates_.end());
    candidates_.resize(k);
    threshold = candidates_.back().score;
  };
  candidates_.clear();
  for (size_t start = 0; start < scores_.size(); start += block) {
    if (!any_above(&scores_[start], threshold)) continue;
    for (size_t token = start; token < start + block; ++token) {
      const float value = scores_[token];
      if (value <= threshold) continue;
      if (!std::isfinite(value)) {
        throw Error(fmt::format("the model gave token {} the logit {}", token, value), broken_logits_fix);
      }
      candidates_.push_back({value, static_cast<Token>(token)});
    }
    if (candidates_.size() >= 2 * k) prune();
  }
  if (candidates_.size() > k) prune();
}

// Without top-k, only the tokens that the next filter could keep become candidates.
std::optional<ScoreHistogram> Sampler::keep_within_reach() {
  const float best = candidates_.front().score;
  std::optional<ScoreHistogram> whole;
  float floor = std::nextafter(best + std::log(options_.min_p), -infinity);
  if (options_.typical_p < 1) {
    whole.emplace(scores_, best);
    floor = whole->floor_around(whole->expected_score(), options_.typical_p);
  } else if (options_.top_p < 1) {
    floor = std::max(floor, whole.emplace(scores_, best).floor_around(best, options_.top_p));
  }
  keep_top_k(vocabulary_, floor);
  return whole;
}

double Sampler::total_weight(float best) const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += std::exp(candidate.score - best);
  return total;
}

// A token's surprise equals the entropy where its score equals the expected score.
void Sampler::keep_typical(const std::optional<ScoreHistogram>& whole) {
  const float best = std::min_element(candidates_.begin(), candidates_.end())->score;
  const double total = whole ? whole->total_weight() : total_weight(best);
  const auto add_term = [&](double sum, const Candidate& candidate) {
    return sum + std::exp(candidate.score - best) / total * candidate.score;
  };
  const double expected =
      whole ? whole->expected_score() : std::accumulate(candidates_.begin(), candidates_.end(), 0.0, add_term);
  std::ranges::sort(candidates_, {}, [&](const Candidate& candidate) {
    return std::pair(std::abs(candidate.score - expected), candidate.token);
  });
  size_t kept = 0;
  for (double mass = 0; kept < candidates_.size() && mass <= options_.typical_p * total; ++kept)
    mass += std::exp(candidates_[kept].score - best);
  candidates_.resize(kept);
}

// Each keeps a prefix of the ranking, so min-p can go first and spare most of the sort, once top-p has its total.
void Sampler::keep_top_p_and_min_p(const std::optional<ScoreHistogram>& whole) {
  const float best = std::min_element(candidates_.begin(), candidates_.end())->score;
  const double total = whole ? whole->total_weight() : options_.top_p < 1 ? total_weight(best) : 0;
  const float lowest = best + std::log(options_.min_p);
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.score < lowest; });
  if (options_.top_p == 1) return;
  std::sort(candidates_.begin(), candidates_.end());
  size_t kept = 0;
  double mass = 0;
  do {
    mass += std::exp(candidates_[kept++].score - best);
  } while (kept < candidates_.size() && mass < options_.top_p * total);
  candidates_.resize(kept);
}

void Sampler::exclude_top_choices() {
  const float best = std::min_element(candidates_.begin(), candidates_.end())->score;
  const double least = options_.xtc_threshold * total_weight(best);
  const auto unlikely = std::partition(candidates_.begin(), candidates_.end(), [&](const Candidate& candidate) {
    return std::exp(candidate.score - best) >= least;
  });
  if (unlikely == candidates_.begin()) return;
  std::sort(candidates_.begin(), unlikely);
  candidates_.erase(candidates_.begin(), unlikely - 1);
}

void Sampler::add_noise(const TokenNoise& noise) {
  std::iter_swap(candidates_.begin(), std::min_element(candidates_.begin(), candidates_.end()));
  GumbelRace race(noise, candidates_.front().score, options_.temperature);
  for (Candidate& candidate : candidates_) candidate.score = race.enter(candidate.token, candidate.score);
}

// With no filter, every token is a candidate. Only those that come near the lead are kept.
void Sampler::add_noise_to_all(const TokenNoise& noise) {
  const Candidate best = candidates_.front();
  GumbelRace race(noise, best.score, options_.temperature);
  race.enter(best.token, best.score);
  candidates_.clear();
  for (size_t start = 0; start < scores_.size(); start += block) {
    const uint64_t least_bits = race.least_bits_to_contend(greatest(&scores_[start]));
    for (auto token = static_cast<Token>(start); token < static_cast<Token>(start + block); ++token) {
      if (noise.bits(token) >= least_bits && scores_[token] > -infinity)
        candidates_.push_back({race.enter(token, scores_[token]), token});
    }
  }
}

}  // namespace hotrow
