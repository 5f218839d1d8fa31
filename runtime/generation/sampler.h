#pragma once

#include <random>
#include <span>
#include <vector>

#include "runtime/base/token.h"

namespace hotrow {

struct TokenBias {
  Token token;
  float bias;  // added to its logit; -infinity bans it
};

// They apply in llama.cpp's order: penalties and biases, top-k, top-p, min-p, temperature.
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
};

// Throws a UsageError that names the flag.
void validate(const SamplerOptions& options);

// Picks each next token. Allocates only when it is constructed, so make one for each answer.
class Sampler {
 public:
  Sampler(const SamplerOptions& options, size_t vocabulary, std::vector<Token> banned);

  // Records a token of the prompt or the answer for the repeat penalty. sample() does not.
  void accept(Token token);
  // logits[vocabulary]. NaN or +infinity is an Error. Of equal logits, the lower id ranks first.
  Token sample(std::span<const float> logits);

 private:
  struct Candidate {
    float score;
    Token token;
    // The likelier one sorts first.
    bool operator<(const Candidate& other) const {
      return score > other.score || (score == other.score && token < other.token);
    }
  };

  struct Tally {
    Token token;
    uint32_t times;
  };

  void score(std::span<const float> logits);
  void keep_top_k(size_t k);
  void keep_top_p_and_min_p();
  Token draw();
  Token tally(Token token);

  SamplerOptions options_;
  size_t vocabulary_;
  std::vector<Token> banned_;
  std::vector<Token> recent_;  // a ring of up to repeat_last_n
  size_t oldest_ = 0;
  std::vector<Tally> sampled_;  // kept only under a presence or frequency penalty
  std::vector<float> scores_;   // [vocabulary], padded with -infinity to whole blocks
  std::vector<Candidate> candidates_;
  std::mt19937_64 random_;
};

}  // namespace hotrow
