#include "apps/api/openai_responder.h"

#include "apps/api/logprobs_json.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::app {

ChoiceResponder::ChoiceResponder(const ServedModel& served, const serving::Job& job, bool stream, ChoiceStyle style)
    : Responder(served, job, stream),
      style_(std::move(style)),
      id_(random_id(style_.is_chat ? "chatcmpl-" : "cmpl-")),
      answers_(job.answers()) {
  // As from llama-server, a whole message starts with its prefill, and a stream has only what is new.
  for (size_t index = 0; index < answers_.size() && !stream; ++index) {
    const Prefill& prefill = job.prompt_of(index).prefill;
    answers_[index].whole = {.answer = index, .reply = {prefill.content, prefill.reasoning}};
  }
}

Json ChoiceResponder::tool_calls(const Reply& reply, Progress& progress) const {
  progress.has_called |= !reply.calls.empty();
  Json list = Json::array();
  const auto add = [&](const auto& call) -> Json& {
    Json& entry = list.emplace_back(Json{{"function", {{"arguments", call.arguments}}}});
    if (call.id.empty()) return entry;
    entry.update({{"id", call.id}, {"type", "function"}});
    entry["function"]["name"] = call.name;
    ++progress.calls_begun;
    return entry;
  };
  if (!stream_) {
    for (const ToolCall& call : reply.calls) add(call);
    return list;
  }
  for (const CallDelta& delta : reply.call_deltas) {
    Json& entry = add(delta);
    entry["index"] = progress.calls_begun - 1;
  }
  return list;
}

Json ChoiceResponder::chat_choice(const Piece& piece, Progress& progress) const {
  const Reply& reply = piece.reply;
  Json message = Json::object(), logprobs, calls = tool_calls(reply, progress);
  if (!progress.begun) message["role"] = "assistant";
  if (!progress.begun || !reply.content.empty()) {
    message["content"] = reply.content.empty() && !calls.empty() ? Json() : Json(reply.content);
  }
  if (!reply.reasoning.empty()) message["reasoning_content"] = reply.reasoning;
  if (!calls.empty()) message["tool_calls"] = std::move(calls);
  if (job_.options.top_logprobs) {
    logprobs = {{"content", logprobs_json(served_.rules.tokenizer, piece.logprobs)}, {"refusal", nullptr}};
  }
  return {{stream_ ? "delta" : "message", std::move(message)}, {"logprobs", std::move(logprobs)}};
}

Json ChoiceResponder::completion_logprobs(const Piece& piece, Progress& progress) const {
  if (!job_.options.top_logprobs) return nullptr;
  const Tokenizer& tokenizer = served_.rules.tokenizer;
  Json lists;
  for (const char* name : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) lists[name] = Json::array();
  const auto add_token = [&](Token token, Json logprob, Json others) {
    lists["tokens"].push_back(token_spelling(tokenizer, token));
    lists["token_logprobs"].push_back(std::move(logprob));
    lists["top_logprobs"].push_back(std::move(others));
    lists["text_offset"].push_back(progress.characters);
    if (!tokenizer.is_control(token)) progress.characters += count_characters(tokenizer.piece(token));
  };
  const auto add = [&](const TokenLogprobs& position) {
    Json others;
    for (const Logprob entry : position.top) others.emplace(token_spelling(tokenizer, entry.token), entry.value);
    others[token_spelling(tokenizer, position.sampled.token)] = position.sampled.value;
    add_token(position.sampled.token, position.sampled.value, std::move(others));
  };
  if (!progress.begun) {
    if (style_.echo) add_token(job_.prompt_of(piece.answer).tokens.front(), nullptr, nullptr);
    std::ranges::for_each(piece.prompt_logprobs, add);
    progress.characters = count_characters(style_.prompts[piece.answer / job_.answers_each]);
  }
  std::ranges::for_each(piece.logprobs, add);
  return lists;
}

Json ChoiceResponder::choice(const Piece& piece) {
  Progress& progress = answers_[piece.answer];
  const std::string echoed = style_.echo && !progress.begun ? style_.prompts[piece.answer / job_.answers_each] : "";
  Json result = style_.is_chat
                    ? chat_choice(piece, progress)
                    : Json{{"text", echoed + piece.reply.content}, {"logprobs", completion_logprobs(piece, progress)}};
  result["index"] = piece.answer;
  result["finish_reason"] = nullptr;
  if (piece.ending)
    result["finish_reason"] = is_cut_short(*piece.ending) ? "length" : progress.has_called ? "tool_calls" : "stop";
  progress.begun = true;
  return result;
}

Json ChoiceResponder::envelope(Json choices, bool with_usage) const {
  const char* chat_object = stream_ ? "chat.completion.chunk" : "chat.completion";
  Json result = {{"id", id_},
                 {"object", style_.is_chat ? chat_object : "text_completion"},
                 {"created", created_},
                 {"model", served_.name},
                 {"system_fingerprint", "hotrow-" HOTROW_VERSION},
                 {"choices", std::move(choices)}};
  if (style_.stream_usage) result["usage"] = nullptr;
  if (!with_usage) return result;
  const Usage used = usage();
  result["usage"] = {{"prompt_tokens", used.prompt_tokens},
                     {"completion_tokens", used.answer_tokens},
                     {"total_tokens", used.prompt_tokens + used.answer_tokens},
                     {"prompt_tokens_details", {{"cached_tokens", used.cached_tokens}}},
                     {"completion_tokens_details", {{"reasoning_tokens", used.reasoning_tokens}}}};
  return result;
}

std::string ChoiceResponder::write(const Piece& piece) {
  if (stream_)
    return events_for(piece, [&](const Piece& part) { return envelope(Json::array({choice(part)}), false); });
  answers_[piece.answer].whole.append(piece);
  return "";
}

std::string ChoiceResponder::finish() {
  Json choices = Json::array();
  if (stream_) return (style_.stream_usage ? event(dump_json(envelope(choices, true))) : "") + event("[DONE]");
  for (const Progress& progress : answers_) choices.push_back(choice(progress.whole));
  return dump_json(envelope(std::move(choices), true));
}

}  // namespace hotrow::app
