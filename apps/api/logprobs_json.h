#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "runtime/generation/logprobs.h"

namespace hotrow::app {

// A token that is not whole characters is spelled bytes:\xe2\x80, so that no two read alike.
std::string token_spelling(const Tokenizer& tokenizer, Token token);

// A list in the form of OpenAI's chat completions: `token`, `logprob`, `bytes` and `top_logprobs`.
nlohmann::json logprobs_json(const Tokenizer& tokenizer, std::span<const TokenLogprobs> positions);

}  // namespace hotrow::app
