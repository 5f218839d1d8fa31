#pragma once

#include <optional>
#include <span>

#include "scheduler/serving/job.h"

// The scheduling policy: which answer gets a free slot, and which must give one up. It knows nothing of storage.
namespace hotrow::serving {

// An answer that holds a slot or waits for one.
struct Contender {
  const Job* job;
  bool new_job;              // none of its job's answers has had a slot yet
  size_t prompt_left;        // tokens to prefill
  size_t answer_left;        // tokens to decode, at most
  size_t computed;           // tokens in its KV cache, which suspending it discards
  size_t length;             // tokens of its prompt and its answer so far
  size_t suspensions = 0;    // so far
  size_t recomputation = 0;  // tokens that those discarded
};

// Indices into `running` and `waiting`.
struct Preemption {
  size_t suspended;
  size_t started;
};

// Who gets a free slot: the owner with the fewest, then the job with the fewest, then the first in `waiting`.
size_t next_to_run(std::span<const Contender> running, std::span<const Contender> waiting);

// For when no slot is free. A slot changes hands if that makes the shares more even, or to let a short job pass a long
// one. Repeated calls come to an end, and no answer is put off for ever.
std::optional<Preemption> next_preemption(std::span<const Contender> running, std::span<const Contender> waiting);

}  // namespace hotrow::serving
