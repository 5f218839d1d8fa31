#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/constraint/shortlist.h"
#include "runtime/generation/dry_penalty.h"
#include "runtime/generation/gumbel_noise.h"
#include "runtime/generation/score_histogram.h"

namespace hotrow {

struct TokenBias {
  Token token;
  float bias;  // added to its logit; -infinity bans it
};

// They apply in llama.cpp's order: penalties and biases, DRY, top-k, typical, top-p, min-p, XTC, temperature.
struct SamplerOptions {
  float temperature = 0.8f;  // 0 is greedy
  int top_k = 40;            // 0 keeps all
  float top_p = 0.95f;       // a share of what top-k kept; 1 keeps all
  float min_p = 0.05f;       // relative to the likeliest token; 0 keeps all
  float repeat_penalty = 1;  // divides a recent token's logit if that is positive, and multiplies it otherwise
  size_t repeat_last_n = 64;
  uint64_t seed = 0;
  float presence_penalty = 0;   // taken from the logit of each token that has been sampled before
  float frequency_penalty = 0;  // the same, for each time
  Token unpenalised = -1;       // no penalty applies to this one
  std::vector<TokenBias> biases;
  float typical_p = 1;  // the share to keep, of the tokens whose surprise is nearest to the entropy
  // "Exclude top choices": so often, of the tokens that reach the threshold, only the least likely stays.
  float xtc_probability = 0;
  float xtc_threshold = 0.1F;
  // See DryPenalty.
  float dry_multiplier = 0;
  float dry_base = 1.75F;
  size_t dry_allowed_length = 2;
  size_t dry_last_n = SIZE_MAX;                                    // tokens that it looks at
  std::vector<std::string> dry_breakers = {"\n", ":", "\"", "*"};  // a token with one is in no run, and loses nothing
};

// Throws a UsageError that names the flag.
void validate(const SamplerOptions& options);

// Picks each next token, by the Gumbel-max trick: the best of the scores, after noise that follows from the seed, the
// position and the token alone. A drafter that samples with the same Sampler meets the same noise, so it picks the
// model's token about as often as their distributions allow, and cannot change which that is.
//
// It allocates only when it is constructed, so make one for each answer.
class Sampler {
 public:
  Sampler(const SamplerOptions& options, size_t vocabulary, std::vector<Token> banned, size_t prompt_size = 0,
          DryPenalty dry = {});

  // The token after `text`, which is the prompt and the answer so far, from logits[vocabulary]. NaN or +infinity is an
  // Error. Of equal logits, the lower id ranks first.
  Token sample(std::span<const float> logits, std::span<const Token> text) { return choose(logits, text, 1); }

  struct Choice {
    Token token;
    float confidence;  // up to 1, as it leads the other tokens by more
  };
  Choice sample_with_confidence(std::span<const float> logits, std::span<const Token> text);

  // For a constraint to test, before sample() gets the masked logits. Empty without top-k. Valid until the next call.
  Shortlist shortlist(std::span<const float> logits, std::span<const Token> text);

 private:
  struct Candidate {
    float score;
    Token token;
    // The likelier one sorts first.
    bool operator<(const Candidate& other) const {
      return score > other.score || (score == other.score && token < other.token);
    }
  };

  // It leaves the candidates, with their noise.
  Token choose(std::span<const float> logits, std::span<const Token> text, size_t greedy_candidates);
  void score(std::span<const float> logits, std::span<const Token> text);
  void penalise_answer(std::span<const Token> answer);
  void keep_top_k(size_t k, float floor);
  // The candidates are those of top-k, or without it the best token.
  void filter_and_add_noise(bool has_top_k, const TokenNoise& noise);
  std::optional<ScoreHistogram> keep_within_reach();
  double total_weight(float best) const;
  // `whole` is given if the candidates stand for the whole vocabulary.
  void keep_typical(const std::optional<ScoreHistogram>& whole);
  void keep_top_p_and_min_p(const std::optional<ScoreHistogram>& whole);
  void exclude_top_choices();
  void add_noise(const TokenNoise& noise);
  void add_noise_to_all(const TokenNoise& noise);
  bool is_penalised(Token token) const {
    return static_cast<size_t>(token) < vocabulary_ && token != options_.unpenalised;
  }

  SamplerOptions options_;
  size_t vocabulary_;
  std::vector<Token> banned_;
  size_t prompt_size_;
  DryPenalty dry_;
  std::vector<bool> seen_;     // [vocabulary] all false between calls
  std::vector<float> scores_;  // [vocabulary], padded with -infinity to whole blocks
  std::vector<Candidate> candidates_;
  std::vector<Token> shortlist_;
};

}  // namespace hotrow
