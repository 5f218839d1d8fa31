#include "apps/server/responder.h"

#include <fmt/core.h>

#include <random>

#include "apps/server/logprobs_json.h"
#include "runtime/base/json.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::app {
namespace {

std::string random_id(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}-{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

Json finish_reason(const std::optional<Ending>& ending, bool has_calls) {
  if (!ending) return nullptr;
  if (ending->reason == StopReason::token_limit || ending->reason == StopReason::context_full) return "length";
  return has_calls ? "tool_calls" : "stop";
}

Json powerinfer_timings(size_t prompt_tokens, const Ending& ending) {
  Json timings;
  const auto add = [&](const std::string& phase, size_t count, double seconds) {
    const auto tokens = static_cast<double>(count);
    timings[phase + "_n"] = count;
    timings[phase + "_ms"] = 1000 * seconds;
    timings[phase + "_per_token_ms"] = count > 0 ? 1000 * seconds / tokens : 0;
    timings[phase + "_per_second"] = seconds > 0 ? tokens / seconds : 0;
  };
  add("prompt", prompt_tokens - ending.cached_tokens, ending.prefill_seconds);
  add("predicted", ending.tokens, ending.decode_seconds);
  return timings;
}

Json powerinfer_settings(const ServedModel& served, const serving::Job& job, bool stream) {
  const SamplerOptions& options = job.options.sampling;
  Json biases = Json::array();
  for (const TokenBias& entry : options.biases) {
    biases.push_back({entry.token, std::isinf(entry.bias) ? Json(false) : Json(entry.bias)});
  }
  return {{"model", served.names.front()},
          {"n_ctx", served.context},
          {"n_predict", static_cast<int64_t>(job.options.max_tokens)},
          {"n_probs", job.options.top_logprobs.value_or(0)},
          {"seed", options.seed},
          {"temp", options.temperature},
          {"top_k", options.top_k},
          {"top_p", options.top_p},
          {"min_p", options.min_p},
          {"repeat_penalty", options.repeat_penalty},
          {"repeat_last_n", options.repeat_last_n},
          {"presence_penalty", options.presence_penalty},
          {"frequency_penalty", options.frequency_penalty},
          {"penalize_nl", options.unpenalised < 0},
          {"logit_bias", std::move(biases)},
          {"ignore_eos", job.options.ignore_end},
          {"stop", job.options.stops},
          {"stream", stream}};
}

Json describe_model(const std::string& name, std::time_t created) {
  return {{"id", name}, {"object", "model"}, {"created", created}, {"owned_by", "hotrow"}};
}

}  // namespace

Responder::Responder(const ServedModel& served, const serving::Job& job, Style style)
    : served_(served),
      job_(job),
      style_(std::move(style)),
      id_(random_id(style_.dialect == Dialect::chat ? "chatcmpl" : "cmpl")),
      created_(std::time(nullptr)),
      answers_(job.answers()) {
  // As from llama-server, a whole message starts with its prefill, and a stream has only what is new.
  for (size_t index = 0; index < answers_.size() && !style_.stream; ++index) {
    const Prefill& prefill = job.prompt_of(index).prefill;
    answers_[index].whole.reply = {prefill.content, prefill.reasoning};
  }
}

Usage Responder::usage() const {
  Usage usage;
  for (size_t index = 0; index < answers_.size(); ++index) {
    const Ending ending = answers_[index].whole.ending.value_or(Ending());
    usage.answer_tokens += ending.tokens;
    if (index % job_.answers_each != 0) continue;  // a prompt counts once
    usage.prompt_tokens += job_.prompt_of(index).tokens.size();
    usage.cached_tokens += ending.cached_tokens;
  }
  return usage;
}

Json Responder::chat_choice(const Piece& piece, Progress& progress) const {
  const Reply& reply = piece.reply;
  Json message = Json::object(), logprobs;
  if (!progress.begun) message["role"] = "assistant";
  if (!progress.begun || !reply.content.empty()) {
    message["content"] = reply.content.empty() && !reply.calls.empty() ? Json() : Json(reply.content);
  }
  if (!reply.reasoning.empty()) message["reasoning_content"] = reply.reasoning;
  for (const ToolCall& call : reply.calls) {
    Json& entry = message["tool_calls"].emplace_back();
    entry = {{"id", call.id}, {"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
    if (style_.stream) entry["index"] = progress.calls;
    ++progress.calls;
  }
  if (job_.options.top_logprobs) {
    logprobs = {{"content", logprobs_json(served_.rules.tokenizer, piece.logprobs)}, {"refusal", nullptr}};
  }
  return {{style_.stream ? "delta" : "message", std::move(message)}, {"logprobs", std::move(logprobs)}};
}

Json Responder::completion_choice(const Piece& piece, Progress& progress) const {
  const Tokenizer& tokenizer = served_.rules.tokenizer;
  const std::string& prompt = style_.prompts[piece.answer / job_.answers_each];
  if (!progress.begun) progress.characters = count_characters(prompt);
  Json logprobs;
  if (job_.options.top_logprobs) {
    for (const char* list : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) logprobs[list] = Json::array();
  }
  for (const TokenLogprobs& position : piece.logprobs) {
    const Token token = position.sampled.token;
    logprobs["tokens"].push_back(token_spelling(tokenizer, token));
    logprobs["token_logprobs"].push_back(position.sampled.value);
    logprobs["text_offset"].push_back(progress.characters);
    if (!tokenizer.is_control(token)) progress.characters += count_characters(tokenizer.piece(token));
    Json& others = logprobs["top_logprobs"].emplace_back();
    for (const Logprob entry : position.top) others.emplace(token_spelling(tokenizer, entry.token), entry.value);
    others[token_spelling(tokenizer, token)] = position.sampled.value;
  }
  return {{"text", (style_.echo && !progress.begun ? prompt : "") + piece.reply.content},
          {"logprobs", std::move(logprobs)}};
}

Json Responder::choice(const Piece& piece) {
  Progress& progress = answers_[piece.answer];
  Json result = style_.dialect == Dialect::chat ? chat_choice(piece, progress) : completion_choice(piece, progress);
  result["index"] = piece.answer;
  result["finish_reason"] = finish_reason(piece.ending, progress.calls > 0);
  progress.begun = true;
  return result;
}

Json Responder::envelope(Json choices, bool with_usage) const {
  const char* chat_object = style_.stream ? "chat.completion.chunk" : "chat.completion";
  Json result = {{"id", id_},
                 {"object", style_.dialect == Dialect::chat ? chat_object : "text_completion"},
                 {"created", created_},
                 {"model", served_.names.front()},
                 {"system_fingerprint", "hotrow-" HOTROW_VERSION},
                 {"choices", std::move(choices)}};
  if (style_.stream_usage) result["usage"] = nullptr;
  if (!with_usage) return result;
  const Usage used = usage();
  result["usage"] = {{"prompt_tokens", used.prompt_tokens},
                     {"completion_tokens", used.answer_tokens},
                     {"total_tokens", used.prompt_tokens + used.answer_tokens},
                     {"prompt_tokens_details", {{"cached_tokens", used.cached_tokens}}}};
  return result;
}

Json Responder::powerinfer_result(const Piece& piece) const {
  const Tokenizer& tokenizer = served_.rules.tokenizer;
  Json result = {{"content", piece.reply.content}, {"stop", piece.ending.has_value()}};
  if (job_.options.top_logprobs) result["completion_probabilities"] = Json::array();
  for (const TokenLogprobs& position : piece.logprobs) {
    Json& token = result["completion_probabilities"].emplace_back();
    token["content"] = token_spelling(tokenizer, position.sampled.token);
    for (const Logprob entry : position.top) {
      token["probs"].push_back({{"tok_str", token_spelling(tokenizer, entry.token)}, {"prob", std::exp(entry.value)}});
    }
  }
  if (!piece.ending) return result;
  const Ending& ending = *piece.ending;
  const size_t prompt_tokens = job_.prompts.front().tokens.size();
  result.update({{"model", served_.names.front()},
                 {"prompt", style_.given_prompt},
                 {"generation_settings", powerinfer_settings(served_, job_, style_.stream)},
                 {"slot_id", 0},  // the real one would show what other clients do
                 {"stopped_eos", ending.reason == StopReason::end_of_text},
                 {"stopped_word", ending.reason == StopReason::stop_string},
                 {"stopped_limit", ending.reason == StopReason::token_limit},
                 {"truncated", ending.reason == StopReason::context_full},
                 {"stopping_word", ending.stop},
                 {"tokens_cached", ending.cached_tokens},
                 {"tokens_evaluated", prompt_tokens},
                 {"tokens_predicted", ending.tokens},
                 {"timings", powerinfer_timings(prompt_tokens, ending)}});
  return result;
}

std::string Responder::add(const Piece& piece) {
  Piece& whole = answers_[piece.answer].whole;
  whole.answer = piece.answer;
  if (!style_.stream) {
    whole.append(piece);
    return "";
  }
  whole.ending = piece.ending;
  const auto write = [&](const Piece& part) {
    if (part.empty()) return std::string();
    const bool plain = style_.dialect == Dialect::powerinfer;
    return event(dump_json(plain ? powerinfer_result(part) : envelope(Json::array({choice(part)}), false)));
  };
  // The ending has an event of its own: some clients read no text from the one that has it.
  const std::string text = write({piece.answer, piece.reply, piece.logprobs});
  return text + write({.answer = piece.answer, .ending = piece.ending});
}

std::string Responder::finish() {
  if (style_.dialect == Dialect::powerinfer)
    return style_.stream ? "" : dump_json(powerinfer_result(answers_.front().whole));
  Json choices = Json::array();
  if (style_.stream) return (style_.stream_usage ? event(dump_json(envelope(choices, true))) : "") + event("[DONE]");
  for (const Progress& progress : answers_) choices.push_back(choice(progress.whole));
  return dump_json(envelope(std::move(choices), true));
}

std::string error_body(const http::Refusal& refusal) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const char* client_error = refusal.status == 429 ? "rate_limit_error" : "invalid_request_error";
  return dump_json({{"error",
                     {{"message", refusal.what()},
                      {"type", refusal.status >= 500 ? "server_error" : client_error},
                      {"param", or_null(refusal.parameter)},
                      {"code", or_null(refusal.code)}}}});
}

std::string model_body(const std::string& name, std::time_t created) {
  return dump_json(describe_model(name, created));
}

std::string model_list_body(const std::string& name, std::time_t created) {
  return dump_json({{"object", "list"}, {"data", Json::array({describe_model(name, created)})}});
}

std::string event(std::string_view json) { return fmt::format("data: {}\n\n", json); }

}  // namespace hotrow::app
