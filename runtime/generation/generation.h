#pragma once

#include <deque>

#include "runtime/base/function_ref.h"
#include "runtime/generation/piece.h"
#include "runtime/generation/sampler.h"
#include "runtime/generation/speculator.h"
#include "runtime/generation/stop_strings.h"
#include "runtime/generation/token_rules.h"
#include "runtime/tokenizer/text_stream.h"

namespace hotrow {

struct GenerationOptions {
  SamplerOptions sampling;
  size_t max_tokens = SIZE_MAX;
  std::vector<std::string> stops;      // valid UTF-8. In a chat they end only the content
  bool ignore_end = false;             // nothing of the model's own ends the answer
  std::optional<size_t> top_logprobs;  // if set, each token comes with its log-probability and this many of the best
  bool scores_end = false;             // an end token has one too
};

// One answer: it turns logits into tokens, and those into pieces of text. It runs no model. Its owner prefills the
// prompt and calls advance() with the last logits; then, until ended(), decodes a pass and calls advance() again.
class Generation {
 public:
  // `rules` must outlive it. The prompt is not empty, and fits the context.
  Generation(const TokenRules& rules, const ChatPrompt& prompt, const GenerationOptions& options, size_t context);
  Generation(const Generation&) = delete;

  // From now on it drafts, in that sequence of the backend. Called again, it forgets what it has learned.
  void start_drafts(const Speculation& speculation, size_t sequence);

  // The prompt, then the answer so far.
  std::span<const Token> tokens() const { return tokens_; }
  bool ended() const { return ended_; }

  // The token at `position`, then any draft tokens. That is the last token, unless the passes since start_drafts() are
  // being run again. The room should not depend on the token limit: a pass's size changes its rounding, and an answer
  // that is cut short should be the start of the longer one.
  std::span<const Token> pass_at(size_t position, const PassSetting& setting);

  // Samples from logits[tokens of the pass, vocabulary], which it overwrites. It takes a further row for as long as
  // each sample equals the draft token and `emit` returns true, so a draft never changes the distribution.
  // Returns the rows that it took: only so many of the pass's tokens belong in the KV cache.
  size_t advance(std::span<float> logits, FunctionRef<bool(Piece)> emit);

  // Ends the answer here, with the text that was held back.
  Piece interrupt();

 private:
  // They wait with their text, so that those of a stop string are dropped with it.
  struct HeldLogprobs {
    size_t text_start;  // as StopStrings::pushed() counts
    TokenLogprobs logprobs;
  };

  Piece sample(std::span<float> logits);
  Piece accept(Token token);
  Piece conclude(Piece piece);
  void add_text(Reply reply, Piece& piece);
  Ending stopped_by(size_t stop) const;
  size_t answer_size() const { return tokens_.size() - prompt_size_; }

  const TokenRules& rules_;
  GenerationOptions options_;
  size_t context_;
  size_t prompt_size_;
  std::vector<Token> tokens_;
  Sampler sampler_;
  std::optional<Constraint> constraint_;
  std::optional<ReplyParser> parser_;  // for a chat, in place of text_
  TextStream text_;
  StopStrings stops_;  // the request's, then the model's
  std::deque<HeldLogprobs> held_logprobs_;
  Speculator speculator_;
  std::span<const Token> pass_;  // the last one, in speculator_
  size_t reasoning_tokens_ = 0;
  size_t draft_tokens_ = 0;
  size_t accepted_tokens_ = 0;
  bool ended_ = false;
};

}  // namespace hotrow
