#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/chat/reply_parser.h"
#include "runtime/sampling/sampler.h"

// What is asked of a server, and what comes back, whatever the protocol.
namespace hotrow::serving {

// Which cached positions a prompt may reuse.
enum class Reuse {
  none,
  prefilled,  // decoding skips rows that prefill reads, so only these leave the answer as it would be without a cache
  all,
};

// Who asks: the index of an API key. Owners share no cached tokens and no statistics.
using Owner = size_t;

struct Job {
  std::vector<ChatPrompt> prompts;  // one without a format is plain text to continue
  size_t answers_each = 1;          // the k-th is sampled with the seed plus k
  SamplerOptions sampling;
  size_t max_tokens = SIZE_MAX;
  std::vector<std::string> stops;
  bool ignore_end = false;             // never sample a token that ends the answer
  std::optional<size_t> alternatives;  // if set, each token comes with its odds and this many of the likeliest
  Reuse reuse = Reuse::all;
  Owner owner = 0;

  size_t answers() const { return prompts.size() * answers_each; }
  const ChatPrompt& prompt_of(size_t answer) const { return prompts[answer / answers_each]; }
};

// As the model gives them, before penalties, constraints and temperature.
struct TokenOdds {
  struct Entry {
    Token token;
    float log_probability;
  };
  Entry sampled;
  std::vector<Entry> likeliest;
};

struct Ending {
  enum Reason { end_of_text, stop_string, token_limit, context_full };
  Reason reason = end_of_text;
  std::string stop;   // the string, if that is the reason
  size_t tokens = 0;  // without the one that ended the text
  size_t cached_tokens = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

struct Piece {
  size_t answer = 0;
  Reply reply;
  std::vector<TokenOdds> odds;
  std::optional<Ending> ending;  // in an answer's last piece

  bool empty() const { return reply.empty() && odds.empty() && !ending; }
};

}  // namespace hotrow::serving
