#include "apps/api/llama_server.h"

#include "apps/api/infill.h"
#include "apps/api/job_reader.h"
#include "apps/api/logprobs_json.h"
#include "runtime/base/units.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow::app {
namespace {

constexpr float powerinfer_repeat_penalty = 1.1F;

Json native_timings(size_t prompt_tokens, const Ending& ending) {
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

Json native_settings(const ServedModel& served, const serving::Job& job, bool stream) {
  const SamplerOptions& options = job.options.sampling;
  Json biases = Json::array();
  for (const TokenBias& entry : options.biases) {
    biases.push_back({entry.token, std::isinf(entry.bias) ? Json(false) : Json(entry.bias)});
  }
  return {{"model", served.name},
          {"n_ctx", served.context},
          {"n_predict", static_cast<int64_t>(job.options.max_tokens)},
          {"n_probs", job.options.top_logprobs.value_or(0)},
          {"seed", options.seed},
          {"temp", options.temperature},
          {"top_k", options.top_k},
          {"top_p", options.top_p},
          {"min_p", options.min_p},
          {"typical_p", options.typical_p},
          {"xtc_probability", options.xtc_probability},
          {"xtc_threshold", options.xtc_threshold},
          {"dry_multiplier", options.dry_multiplier},
          {"dry_base", options.dry_base},
          {"dry_allowed_length", options.dry_allowed_length},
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

class NativeResponder final : public Responder {
 public:
  NativeResponder(const ServedModel& served, const serving::Job& job, bool stream, Json given_prompt)
      : Responder(served, job, stream), given_prompt_(std::move(given_prompt)) {}

  std::string finish() override { return stream_ ? "" : dump_json(result(whole_)); }

 private:
  std::string write(const Piece& piece) override {
    if (stream_) return events_for(piece, [&](const Piece& part) { return result(part); });
    whole_.append(piece);
    return "";
  }

  Json result(const Piece& piece) const {
    const Tokenizer& tokenizer = served_.rules.tokenizer;
    Json fields = {{"content", piece.reply.content}, {"stop", piece.ending.has_value()}};
    if (job_.options.top_logprobs) fields["completion_probabilities"] = Json::array();
    for (const TokenLogprobs& position : piece.logprobs) {
      Json& token = fields["completion_probabilities"].emplace_back();
      token["content"] = token_spelling(tokenizer, position.sampled.token);
      for (const Logprob entry : position.top) {
        token["probs"].push_back(
            {{"tok_str", token_spelling(tokenizer, entry.token)}, {"prob", std::exp(entry.value)}});
      }
    }
    if (!piece.ending) return fields;
    const Ending& last = *piece.ending;
    const size_t prompt_tokens = job_.prompts.front().tokens.size();
    fields.update({{"model", served_.name},
                   {"prompt", given_prompt_},
                   {"generation_settings", native_settings(served_, job_, stream_)},
                   {"slot_id", 0},  // the real one would show what other clients do
                   {"stop_type", is_cut_short(last)                       ? "limit"
                                 : last.reason == StopReason::stop_string ? "word"
                                                                          : "eos"},
                   {"stopped_eos", last.reason == StopReason::end_of_text},
                   {"stopped_word", last.reason == StopReason::stop_string},
                   {"stopped_limit", last.reason == StopReason::token_limit},
                   {"truncated", last.reason == StopReason::context_full},
                   {"stopping_word", last.stop},
                   {"tokens_cached", last.cached_tokens},
                   {"tokens_evaluated", prompt_tokens},
                   {"tokens_predicted", last.tokens},
                   {"timings", native_timings(prompt_tokens, last)}});
    return fields;
  }

  Json given_prompt_;
  Piece whole_;
};

std::shared_ptr<const Grammar> read_native_options(JobReader& reader, Fields& fields, float usual_repeat_penalty) {
  reader.read_sampling(usual_repeat_penalty);
  reader.read_stops("stop");
  for (const char* name : {"logprobs", "n_probs"}) {
    if (const auto count = fields.number<size_t>(name, 0, max_top_logprobs); count > 0U)
      reader.job.options.top_logprobs = count;
  }
  return reader.read_plain_grammar();
}

Json piece_json(const Tokenizer& tokenizer, Token token) {
  const std::string_view piece = tokenizer.piece(token);
  return valid_utf8_length(piece) == piece.size() ? Json(piece)
                                                  : Json(std::vector<uint8_t>(piece.begin(), piece.end()));
}

}  // namespace

Call read_native_completion(const ServedModel& served, Fields& fields) {
  JobReader reader(served, fields);
  const auto grammar = read_native_options(reader, fields, powerinfer_repeat_penalty);
  const OrderedJson* prompt = fields.find("prompt");
  fields.settle_unread();
  if (prompt == nullptr) fields.refuse("prompt", "is required");
  reader.add_prompt("prompt", plain_prompt(reader.read_tokens("prompt", *prompt), grammar));
  const Json given = Json::parse(dump_spaced(*prompt));
  return {std::move(reader.job), reader.stream, respond_with<NativeResponder>(served, reader.stream, given)};
}

Call read_infill(const ServedModel& served, Fields& fields) {
  JobReader reader(served, fields);
  const auto grammar = read_native_options(reader, fields, 0);
  Gap gap{.prefix = fields.string("input_prefix") + fields.string("prompt"), .suffix = fields.string("input_suffix")};
  for (Fields file : fields.has("input_extra") ? fields.objects("input_extra") : std::vector<Fields>())
    gap.other_files.emplace_back(file.string("filename"), file.string("text"));
  fields.settle_unread();
  reader.add_prompt("input_prefix", plain_prompt(infill_prompt(served, gap, "input_prefix"), grammar));
  return {std::move(reader.job), reader.stream, respond_with<NativeResponder>(served, reader.stream, Json(gap.prefix))};
}

// vLLM calls the text `prompt`, and adds a BOS unless it is told not to.
Call read_tokenize(const ServedModel& served, Fields& fields) {
  const Tokenizer& tokenizer = served.rules.tokenizer;
  const bool as_vllm = !fields.has("content") && fields.has("prompt");
  const std::string text = fields.string(as_vllm ? "prompt" : "content");
  const EncodeOptions options{.add_special = fields.flag("add_special", fields.flag("add_special_tokens", as_vllm)),
                              .parse_special = fields.flag("parse_special", true)};
  const bool with_pieces = fields.flag("with_pieces", false);
  fields.settle_unread();
  // As text, since a tree of millions of tokens would take a hundred times the request's size.
  const std::vector<Token> tokens = tokenizer.encode(text, options);
  std::string list;
  for (const Token token : tokens) {
    if (!list.empty()) list += ',';
    list += with_pieces ? dump_json({{"id", token}, {"piece", piece_json(tokenizer, token)}}) : std::to_string(token);
  }
  return answered_call(
      fmt::format(R"({{"tokens":[{}],"count":{},"max_model_len":{}}})", list, tokens.size(), served.context));
}

Call read_detokenize(const ServedModel& served, Fields& fields) {
  const Tokenizer& tokenizer = served.rules.tokenizer;
  const OrderedJson* ids = fields.find("tokens", JsonType::array);
  fields.settle_unread();
  if (ids == nullptr) fields.refuse("tokens", "is required");
  constexpr size_t max_text_bytes = 16 * MiB;
  const JobReader reader(served, fields);
  TextStream stream(tokenizer, true);
  std::string text;
  for (const OrderedJson& id : *ids) {
    const Token token = reader.read_token("tokens", id);
    text += tokenizer.is_control(token) ? stream.finish().append(tokenizer.piece(token)) : stream.push(token);
    if (text.size() > max_text_bytes)
      fields.refuse("tokens", fmt::format("spell over {}; send fewer", format_bytes(max_text_bytes)));
  }
  text += stream.finish();
  return answered_call(dump_json({{"content", text}, {"prompt", text}}));
}

std::string props_body(const ServedModel& served) {
  const serving::Job usual{.options = {.sampling = served.sampling, .max_tokens = served.max_tokens}};
  Json params = native_settings(served, usual, false);
  params["temperature"] = served.sampling.temperature;
  if (!served.seeded) params["seed"] = -1;
  return dump_json({{"default_generation_settings", {{"n_ctx", served.context}, {"params", std::move(params)}}},
                    {"total_slots", served.slots},
                    {"model_alias", served.name},
                    {"model_path", served.name},
                    {"chat_template", served.chat ? served.chat->source() : ""},
                    {"modalities", {{"vision", false}, {"audio", false}}},
                    {"build_info", "hotrow-" HOTROW_VERSION}});
}

}  // namespace hotrow::app
