#include "apps/capi/hotrow.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <random>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/chat/openai_format.h"
#include "runtime/constraint/schema_rule.h"
#include "runtime/generation/sampling_defaults.h"
#include "runtime/generation/session.h"
#include "scheduler/engine/engine.h"

namespace hotrow {
namespace {

constexpr size_t max_threads = 1024;

thread_local std::string error_cause, error_fix;

// No exception may reach a caller in C.
template <class Action>
hotrow_status guarded(Action action) noexcept {
  const auto result = [](hotrow_status status, const char* cause, const char* fix) {
    try {
      error_cause = cause;
      error_fix = fix;
    } catch (const std::bad_alloc&) {
      error_cause = "out of memory";  // these fit in the strings themselves
      error_fix = "free some";
    }
    return status;
  };
  try {
    action();
    return result(HOTROW_OK, "", "");
  } catch (const UsageError& error) {
    return result(HOTROW_BAD_REQUEST, error.what(), error.fix().c_str());
  } catch (const Error& error) {
    return result(HOTROW_FAILED, error.what(), error.fix().c_str());
  } catch (const std::filesystem::filesystem_error& error) {
    return result(HOTROW_FAILED, error.what(), "check that path and its permissions");
  } catch (const std::bad_alloc&) {
    return result(HOTROW_FAILED, "out of memory", "free some memory, or lower the context");
  } catch (const std::exception& error) {
    return result(HOTROW_FAILED, error.what(), "this is a fault in hotrow: please report it");
  }
}

template <class T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw UsageError(fmt::format("{} is NULL", name), "give one");
  return pointer;
}

const char* required_text(const char* text, std::string_view name) {
  require_utf8<UsageError>(required(text, name), name);
  return text;
}

class CallbackReporter final : public Reporter {
 public:
  explicit CallbackReporter(const hotrow_load_options& options) : on_note_(options.on_note), user_(options.user) {}
  void note(std::string_view line) override {
    if (on_note_ != nullptr) on_note_(std::string(line).c_str(), user_);
  }

 private:
  void (*on_note_)(const char*, void*);
  void* user_;
};

EngineRequest engine_request(const char* name, const char* draft_name, const hotrow_load_options& options) {
  using Kind = DeviceRequest::Kind;
  const int device = options.device;
  if (options.threads > max_threads || !(options.max_kl >= 0 && options.max_kl <= 10) || device < 0 || device > 2) {
    throw UsageError("a load option is out of range",
                     fmt::format("start from zeros; threads go up to {}, and max_kl up to 10", max_threads));
  }
  EngineRequest request{.model = {.model = name, .exact = options.exact},
                        .context = options.context,
                        .drafts = DraftRequest{!options.no_speculation, draft_name}};
  request.machine.threads = options.threads;
  request.devices.kind = device == HOTROW_DEVICE_CPU    ? Kind::cpu
                         : device == HOTROW_DEVICE_CUDA ? Kind::cuda
                                                        : Kind::automatic;
  if (options.vram_budget > 0) request.devices.vram_budget = options.vram_budget;
  if (options.max_kl > 0) request.model.pack.max_kl = options.max_kl;
  return request;
}

// `sampling` holds the model's defaults.
SamplerOptions sampler_options(SamplerOptions sampling, const hotrow_options& options) {
  const auto take = [](auto& value, auto given) {
    if (given != HOTROW_FROM_MODEL) value = given;
  };
  take(sampling.temperature, options.temperature);
  take(sampling.top_k, options.top_k);
  take(sampling.top_p, options.top_p);
  take(sampling.min_p, options.min_p);
  take(sampling.repeat_penalty, options.repeat_penalty);
  sampling.seed = options.seed >= 0 ? static_cast<uint64_t>(options.seed) : std::random_device()();
  validate(sampling);
  return sampling;
}

// Refuses a call that overlaps another, whether from a second thread or from a callback.
class Exclusive {
 public:
  explicit Exclusive(std::atomic<bool>& busy) : busy_(busy) {
    if (busy_.exchange(true)) throw UsageError("the model is already answering", "make one call at a time");
  }
  Exclusive(const Exclusive&) = delete;
  ~Exclusive() { busy_ = false; }

 private:
  std::atomic<bool>& busy_;
};

hotrow_stop stop_of(StopReason reason) {
  switch (reason) {
    case StopReason::end_of_text:
      return HOTROW_STOP_END_OF_TEXT;
    case StopReason::stop_string:
      return HOTROW_STOP_STRING;
    case StopReason::token_limit:
      return HOTROW_STOP_TOKEN_LIMIT;
    case StopReason::context_full:
      return HOTROW_STOP_CONTEXT_FULL;
    default:
      return HOTROW_STOP_CALLBACK;
  }
}

// An answer's log-probabilities, laid out for C. It may be moved, but a copy would point into the original.
class LogprobArrays {
 public:
  LogprobArrays() = default;
  LogprobArrays(const Tokenizer& tokenizer, std::span<const TokenLogprobs> given) {
    const auto convert = [&](Logprob logprob) {
      const std::string_view piece = tokenizer.piece(logprob.token);
      return hotrow_logprob{
          .token = logprob.token, .logprob = logprob.value, .bytes = piece.data(), .size = piece.size()};
    };
    tops_.reserve(given.size());
    for (const TokenLogprobs& position : given) {
      std::vector<hotrow_logprob>& top = tops_.emplace_back();
      std::ranges::transform(position.top, std::back_inserter(top), convert);
      positions_.push_back({.sampled = convert(position.sampled), .top = top.data(), .top_count = top.size()});
    }
  }

  std::span<const hotrow_token_logprobs> positions() const { return positions_; }

 private:
  std::vector<std::vector<hotrow_logprob>> tops_;
  std::vector<hotrow_token_logprobs> positions_;
};

}  // namespace
}  // namespace hotrow

using namespace hotrow;

struct hotrow_model {
 public:
  hotrow_model(const char* name, const char* draft_name, const hotrow_load_options& options)
      : reporter_(options),
        engine_(engine_request(name, draft_name, options), reporter_),
        session_(engine_.model(), tokenizer(), engine_.decoder(), engine_.speculation()),
        sampling_(sampling_defaults(engine_.model(), engine_.decoder().context())) {
    std::vector<ReportLine> lines = engine_.report();
    lines.push_back({"sampling", sampling_.summary});
    report_ = format_report(lines) + '\n';
    if (options.chat_template != nullptr) template_.emplace(engine_.model(), tokenizer(), options.chat_template);
  }

  const Tokenizer& tokenizer() const { return engine_.tokenizer(); }
  const std::string& report() const { return report_; }
  const SamplerOptions& sampling() const { return sampling_.options; }
  std::span<const hotrow_token_logprobs> logprobs() const { return logprobs_.positions(); }

  void set_stops(std::vector<std::string> stops) {
    const Exclusive exclusive(busy_);
    stops_ = std::move(stops);
  }

  void set_top_logprobs(std::optional<size_t> top) {
    const Exclusive exclusive(busy_);
    top_logprobs_ = top;
  }

  hotrow_answer generate(const char* text, const hotrow_options& options) {
    const Exclusive exclusive(busy_);
    const auto schema = options.json_schema != nullptr ? compile_json_schema(options.json_schema) : nullptr;
    return answer(plain_prompt(tokenizer().encode(text, {.context = engine_.decoder().context()}), schema), options);
  }

  hotrow_answer chat(std::span<const hotrow_message> messages, const hotrow_options& options) {
    const Exclusive exclusive(busy_);
    ChatRequest request{.context = engine_.decoder().context()};
    for (const hotrow_message& message : messages) {
      const std::string place = fmt::format("messages[{}]", request.messages.size());
      request.messages.push_back({.role = read_role(required_text(message.role, "a role"), place),
                                  .content = required_text(message.content, "a content")});
    }
    if (options.json_schema != nullptr) request.response_schema = parse_schema(options.json_schema);
    if (!template_) template_.emplace(engine_.model(), tokenizer());
    return answer(template_->prepare(request), options);
  }

 private:
  hotrow_answer answer(const ChatPrompt& prompt, const hotrow_options& options) {
    Reply reply{prompt.prefill.content, prompt.prefill.reasoning};
    bool stopped = false;
    const auto take = [&](const Reply& piece) {
      if (stopped) return;
      reply.append(piece);
      if (options.on_text == nullptr || piece.content.empty()) return;
      stopped = !options.on_text(piece.content.c_str(), piece.content.size(), options.user);
    };
    const GenerationOptions generation{.sampling = sampler_options(sampling(), options),
                                       .max_tokens = options.max_tokens,
                                       .stops = stops_,
                                       .top_logprobs = top_logprobs_};
    const Turn turn = session_.answer(prompt, generation, take, [&] { return stopped; });
    logprobs_ = LogprobArrays(tokenizer(), turn.logprobs);
    reply_ = std::move(reply);
    return {.text = reply_.content.c_str(),
            .text_size = reply_.content.size(),
            .reasoning = reply_.reasoning.c_str(),
            .stop = stop_of(turn.ending.reason),
            .prompt_tokens = turn.prompt_tokens,
            .cached_tokens = turn.ending.cached_tokens,
            .answer_tokens = turn.ending.tokens,
            .guessed_tokens = turn.ending.draft_tokens,
            .accepted_tokens = turn.ending.accepted_tokens};
  }

  CallbackReporter reporter_;
  Engine engine_;
  Session session_;
  SamplingDefaults sampling_;
  std::vector<std::string> stops_;
  std::optional<size_t> top_logprobs_;
  std::optional<ChatTemplate> template_;
  std::string report_;
  Reply reply_;
  LogprobArrays logprobs_;
  std::atomic<bool> busy_ = false;
};

const char* hotrow_version() { return HOTROW_VERSION; }
const char* hotrow_error_cause() { return error_cause.c_str(); }
const char* hotrow_error_fix() { return error_fix.c_str(); }

hotrow_status hotrow_load_with_drafter(const char* name, const char* draft_name, const hotrow_load_options* options,
                                       hotrow_model** model) {
  return guarded([&] {
    *required(model, "the place for the model") = nullptr;
    *model = new hotrow_model(required(name, "the name"), draft_name != nullptr ? draft_name : "",
                              options != nullptr ? *options : hotrow_load_options{});
  });
}

hotrow_status hotrow_load(const char* name, const hotrow_load_options* options, hotrow_model** model) {
  return hotrow_load_with_drafter(name, nullptr, options, model);
}

void hotrow_free(hotrow_model* model) { delete model; }

const char* hotrow_report(const hotrow_model* model) { return model != nullptr ? model->report().c_str() : ""; }

hotrow_status hotrow_tokenize(const hotrow_model* model, const char* text, int32_t* tokens, size_t capacity,
                              size_t* count) {
  return guarded([&] {
    const std::vector<Token> all = required(model, "the model")->tokenizer().encode(required_text(text, "the text"));
    *required(count, "count") = all.size();
    if (capacity > 0) std::copy_n(all.begin(), std::min(capacity, all.size()), required(tokens, "tokens"));
  });
}

hotrow_options hotrow_default_options() {
  return {.max_tokens = SIZE_MAX,
          .temperature = HOTROW_FROM_MODEL,
          .top_k = HOTROW_FROM_MODEL,
          .top_p = HOTROW_FROM_MODEL,
          .min_p = HOTROW_FROM_MODEL,
          .repeat_penalty = HOTROW_FROM_MODEL,
          .seed = -1};
}

hotrow_options hotrow_model_options(const hotrow_model* model) {
  hotrow_options options = hotrow_default_options();
  if (model == nullptr) return options;
  const SamplerOptions& sampling = model->sampling();
  options.temperature = sampling.temperature;
  options.top_k = sampling.top_k;
  options.top_p = sampling.top_p;
  options.min_p = sampling.min_p;
  options.repeat_penalty = sampling.repeat_penalty;
  return options;
}

hotrow_status hotrow_generate(hotrow_model* model, const char* prompt, const hotrow_options* options,
                              hotrow_answer* answer) {
  return guarded([&] {
    const hotrow_answer result =
        required(model, "the model")
            ->generate(required_text(prompt, "the prompt"), options != nullptr ? *options : hotrow_default_options());
    if (answer != nullptr) *answer = result;
  });
}

hotrow_status hotrow_chat(hotrow_model* model, const hotrow_message* messages, size_t count,
                          const hotrow_options* options, hotrow_answer* answer) {
  return guarded([&] {
    const hotrow_answer result =
        required(model, "the model")
            ->chat({required(messages, "messages"), count}, options != nullptr ? *options : hotrow_default_options());
    if (answer != nullptr) *answer = result;
  });
}

hotrow_status hotrow_set_stop_strings(hotrow_model* model, const char* const* stops, size_t count) {
  return guarded([&] {
    std::vector<std::string> copies;
    for (size_t i = 0; i < count; ++i) {
      copies.emplace_back(required_text(required(stops, "stops")[i], "a stop string"));
      if (copies.back().empty()) throw UsageError("a stop string is empty", "leave it out");
    }
    required(model, "the model")->set_stops(std::move(copies));
  });
}

hotrow_status hotrow_set_logprobs(hotrow_model* model, int top) {
  return guarded([&] {
    if (top < -1 || top > static_cast<int>(max_top_logprobs)) {
      throw UsageError(fmt::format("top cannot be {}", top), fmt::format("give -1, or 0 to {}", max_top_logprobs));
    }
    required(model, "the model")->set_top_logprobs(top >= 0 ? std::optional<size_t>(top) : std::nullopt);
  });
}

hotrow_status hotrow_logprobs(const hotrow_model* model, const hotrow_token_logprobs** positions, size_t* count) {
  return guarded([&] {
    const std::span<const hotrow_token_logprobs> all = required(model, "the model")->logprobs();
    *required(positions, "positions") = all.data();
    *required(count, "count") = all.size();
  });
}
