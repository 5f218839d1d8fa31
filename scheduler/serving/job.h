#pragma once

#include <vector>

#include "runtime/generation/generation.h"

namespace hotrow::serving {

// Which cached positions a prompt may reuse.
enum class Reuse {
  none,
  prefilled,  // decoding skips rows that prefill reads, so only these leave the answer as it would be without a cache
  all,
};

// Who asks: the index of an API key. Owners share no cached tokens and no statistics.
using Owner = size_t;

// What is wanted of a prompt's own tokens. They are then all computed, whatever the cache holds.
enum class Readout {
  none,
  logprobs,
  last_state,  // for an embedding, as is the next
  mean_state,
};

// What is asked of a server, whatever the protocol.
struct Job {
  std::vector<ChatPrompt> prompts;  // one without a format is plain text to continue
  size_t answers_each = 1;          // the k-th is sampled with the seed plus k
  GenerationOptions options;
  Reuse reuse = Reuse::all;
  Owner owner = 0;
  Readout readout = Readout::none;  // it needs Reuse::none

  size_t answers() const { return prompts.size() * answers_each; }
  const ChatPrompt& prompt_of(size_t answer) const { return prompts[answer / answers_each]; }
};

}  // namespace hotrow::serving
