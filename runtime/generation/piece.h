#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/chat/reply_parser.h"
#include "runtime/generation/logprobs.h"

// What an answer is made of, whoever asked for it.
namespace hotrow {

enum class StopReason {
  end_of_text,  // one of the model's own end tokens or stop strings
  stop_string,  // one of the request's
  token_limit,
  context_full,
  interrupted,
};

struct Ending {
  StopReason reason = StopReason::end_of_text;
  std::string stop;             // the string, if that is the reason
  size_t tokens = 0;            // without an end token
  size_t reasoning_tokens = 0;  // of those, up to the last that gave reasoning
  size_t draft_tokens = 0;
  size_t accepted_tokens = 0;  // of those

  // Filled in by whoever ran the model.
  size_t cached_tokens = 0;  // of the prompt
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

// What one token adds to an answer, or the sum of several such.
struct Piece {
  size_t answer = 0;  // which, where a request has several
  Reply reply;
  std::vector<TokenLogprobs> logprobs;
  std::optional<Ending> ending;  // in an answer's last piece
  // In its first, if they were asked for.
  std::vector<TokenLogprobs> prompt_logprobs;  // of each token but the first
  std::vector<float> embedding;                // not yet scaled

  bool empty() const {
    return reply.empty() && logprobs.empty() && !ending && prompt_logprobs.empty() && embedding.empty();
  }
  void append(const Piece& next) {
    reply.append(next.reply);
    logprobs.insert(logprobs.end(), next.logprobs.begin(), next.logprobs.end());
    prompt_logprobs.insert(prompt_logprobs.end(), next.prompt_logprobs.begin(), next.prompt_logprobs.end());
    embedding.insert(embedding.end(), next.embedding.begin(), next.embedding.end());
    ending = next.ending;
  }
};

}  // namespace hotrow
