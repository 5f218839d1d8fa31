#include "apps/api/responder.h"

#include <random>
#include <utility>

namespace hotrow::app {

std::string Responder::add(const Piece& piece) {
  if (piece.ending) endings_[piece.answer] = *piece.ending;
  return write(piece);
}

std::string Responder::fail(const http::Refusal& refusal) { return event(openai_error_body(refusal)); }

Usage Responder::usage() const {
  Usage usage;
  for (size_t index = 0; index < endings_.size(); ++index) {
    usage.answer_tokens += endings_[index].tokens;
    usage.reasoning_tokens += endings_[index].reasoning_tokens;
    if (index % job_.answers_each != 0) continue;  // a prompt counts once
    usage.prompt_tokens += job_.prompt_of(index).tokens.size();
    usage.cached_tokens += endings_[index].cached_tokens;
  }
  return usage;
}

std::string random_id(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

std::string openai_error_body(const http::Refusal& refusal) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const char* client_error = refusal.status == 429 ? "rate_limit_error" : "invalid_request_error";
  return dump_json({{"error",
                     {{"message", refusal.what()},
                      {"type", refusal.status >= 500 ? "server_error" : client_error},
                      {"param", or_null(refusal.parameter)},
                      {"code", or_null(refusal.code)}}}});
}

std::string event(std::string_view json) { return fmt::format("data: {}\n\n", json); }

std::string events_for(Piece piece, FunctionRef<Json(const Piece&)> describe) {
  const Piece last{.answer = piece.answer, .ending = std::exchange(piece.ending, std::nullopt)};
  std::string events;
  for (const Piece* part : {&std::as_const(piece), &last}) {
    if (!part->empty()) events += event(dump_json(describe(*part)));
  }
  return events;
}

std::string named_event(std::string_view type, Json fields) {
  fields["type"] = type;
  return fmt::format("event: {}\n{}", type, event(dump_json(fields)));
}

}  // namespace hotrow::app
