#include "apps/api/logprobs_json.h"

#include <fmt/core.h>

#include "runtime/base/json.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::app {

std::string token_spelling(const Tokenizer& tokenizer, Token token) {
  const std::string_view piece = tokenizer.piece(token);
  if (valid_utf8_length(piece) == piece.size()) return std::string(piece);
  std::string text = "bytes:";
  for (const char byte : piece) text += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return text;
}

Json logprobs_json(const Tokenizer& tokenizer, std::span<const TokenLogprobs> positions) {
  const auto describe = [&](Logprob logprob) -> Json {
    const std::string_view piece = tokenizer.piece(logprob.token);
    return {{"token", token_spelling(tokenizer, logprob.token)},
            {"logprob", logprob.value},
            {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
  };
  Json list = Json::array();
  for (const TokenLogprobs& position : positions) {
    Json entry = describe(position.sampled);
    entry["top_logprobs"] = Json::array();
    for (const Logprob other : position.top) entry["top_logprobs"].push_back(describe(other));
    list.push_back(std::move(entry));
  }
  return list;
}

}  // namespace hotrow::app
