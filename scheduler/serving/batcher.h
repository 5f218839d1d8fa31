#pragma once

#include <list>

#include "runtime/base/buffer.h"
#include "scheduler/serving/activity.h"
#include "scheduler/serving/fair_share.h"
#include "scheduler/serving/prompt_readout.h"
#include "scheduler/serving/queue.h"
#include "scheduler/serving/slots.h"

namespace hotrow::serving {

// Runs a queue's jobs on a backend, an answer in each of its sequences. Prompts must fit the context, and must not be
// empty.
class Batcher {
 public:
  // `backend`, `rules`, `queue` and any `activity` must outlive it.
  Batcher(Backend& backend, const TokenRules& rules, Speculation speculation, Queue& queue,
          Activity* activity = nullptr, bool has_router = false);

  // Works until the queue is closed. If the backend fails, it closes the queue with that failure and throws it.
  void run();

  // Shares out the slots, prefills one batch and decodes one. Returns false if there was nothing to do.
  bool step();
  // For idle time: prefills a little of what was decoded for a job that reuses only prefilled tokens, since its next
  // turn will. Returns false if nothing is left.
  bool settle();

 private:
  // An answer, with all that is needed to rebuild its KV cache.
  struct Sequence {
    explicit Sequence(Queue::Task its_task);

    Queue::Task task;
    size_t prefill_size;                     // the first so many tokens are prefilled, and the others decoded
    std::unique_ptr<Generation> generation;  // null until it first runs
    PromptReadout readout;
    size_t slot = 0;  // while it runs
    size_t suspensions = 0;
    size_t recomputation = 0;  // tokens that those discarded
    size_t cached_tokens = 0;
    double started = 0;
    double prefill_seconds = 0;
    bool ended = false;

    const Job& job() const { return task.job(); }
    std::span<const Token> prompt() const { return job().prompt_of(task.answer).tokens; }
    // The prompt, then each sampled token.
    std::span<const Token> tokens() const { return generation ? generation->tokens() : prompt(); }
    size_t sampled() const { return tokens().size() - prompt().size(); }
    std::span<const Token> to_prefill() const { return tokens().first(prefill_size); }
  };
  using Sequences = std::list<Sequence>;

  void retire();
  void schedule();
  std::vector<Contender> contenders(const Sequences& sequences) const;
  // Whether the KV pool would hold `joining` beside the running answers, without `leaving`.
  bool pool_holds(const Sequence& joining, const Sequence* leaving) const;
  // Frees the pages that this step will take: from idle slots, and then by suspending the youngest answers.
  void make_room();
  // Moves a waiting answer into a free slot, for the first time or again.
  void resume(Sequences::iterator sequence);
  // Frees a running answer's slot. It waits at the front, and its KV cache is recomputed when it resumes.
  void suspend(Sequences::iterator sequence);

  size_t computed(const Sequence& running) const { return slots_.state(running.slot).size(); }
  bool prefilling(const Sequence& running) const { return computed(running) < running.prefill_size; }
  bool decoding(const Sequence& running) const {
    return !running.ended && !prefilling(running) && computed(running) + 1 == running.tokens().size();
  }
  void change_to_long_rope();
  bool awaits_shared_prefix(const Sequence& running) const;
  void share_prefixes();
  void prefill();
  void read_out(std::span<Sequence* const> batch, Readout readout);
  void replay();
  void decode();
  // Adds the next pass of each answer, and leaves their sizes in pass_sizes_.
  void add_passes(std::span<Sequence* const> batch);
  void decode_batch(std::span<Sequence* const> batch);
  void add(size_t slot, Token token);
  void add(const Sequence& running, std::span<const Token> tokens);
  void add_next(const Sequence& running, size_t count);
  void compute(Batch batch, double start = now_seconds());
  std::span<float> logit_rows(size_t first, size_t count) const;
  size_t longest_prefill() const;
  size_t advance(Sequence& running, std::span<float> logits);

  Backend& backend_;
  const TokenRules& rules_;
  Speculation speculation_;
  Queue& queue_;
  Activity* activity_;
  bool has_router_;
  Slots slots_;
  Sequences running_;                          // oldest first
  Sequences waiting_;                          // suspended answers, then the next answer of each job
  std::vector<std::vector<Token>> unsettled_;  // [slots] what each should hold, prefilled; often empty

  std::vector<Token> tokens_;  // the batch being gathered
  std::vector<Place> places_;
  std::vector<Owner> owners_;  // of its tokens; empty for idle work, which is not counted
  std::vector<size_t> added_;  // [slots] its tokens in each
  std::vector<size_t> pass_sizes_;
  Buffer<float> logits_;        // [slots or most_drafted_batch, vocabulary]
  Buffer<float> readout_rows_;  // [a batch, vocabulary or width], once a job has wanted them
};

}  // namespace hotrow::serving
