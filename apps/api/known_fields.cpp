#include "apps/api/known_fields.h"

#include <algorithm>

namespace hotrow::app {
namespace {

using Names = std::initializer_list<std::string_view>;

std::map<std::string_view, KnownField> list_known_fields() {
  std::map<std::string_view, KnownField> fields;
  const auto add_hints = [&](Names names) {
    for (const std::string_view name : names) fields[name] = {.is_hint = true};
  };
  const auto add = [&](Names names, std::string_view off, std::string_view advice) {
    for (const std::string_view name : names) fields[name] = {.off = off, .advice = advice};
  };
  // OpenAI
  add_hints({"user", "metadata", "client_metadata", "safety_identifier", "service_tier", "prediction", "store",
             "verbosity", "include", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
             "reasoning_effort", "stream_options", "truncation", "max_tool_calls", "parallel_tool_calls",
             "storage_routing", "access_programs"});
  add({"previous_response_id", "conversation"}, "[]", "this server stores nothing, so send the whole conversation");
  add({"background", "background_options"}, "[false]", "use stream");
  add({"audio", "image", "image_data", "multimodal_data"}, "[]", "the model reads and writes only text");
  add({"modalities"}, R"([["text"]])", "answers are text");
  add({"functions", "function_call"}, R"(["none"])", "use tools and tool_choice");
  add({"moderation", "web_search_options"}, "[]", "leave it out");
  // Anthropic
  add_hints({"cache_control", "context_management", "diagnostics", "inference_geo", "speed", "fallbacks", "betas",
             "anthropic_version", "anthropic_beta", "user_profile_id", "workspace_id", "billing_policy",
             "server_timeout_minutes"});
  add({"container", "mcp_servers", "thread", "resumption", "compaction"}, "[]",
      "run tools in the client, and send the whole conversation");
  // llama-server
  add_hints({"id_slot",
             "slot_id",
             "n_keep",
             "n_discard",
             "n_cache_reuse",
             "timings_per_token",
             "return_progress",
             "sse_ping_interval",
             "backend_sampling",
             "verbose",
             "speculative",
             "speculative.n_max",
             "speculative.n_min",
             "speculative.p_min",
             "speculative.type",
             "mirostat_tau",
             "mirostat_eta",
             "dynatemp_exponent",
             "adaptive_decay",
             "preserved_tokens",
             "grammar_type",
             "reasoning_budget_message"});
  constexpr auto other_samplers = "use top_p, min_p, typical_p, DRY or XTC";
  add({"mirostat", "mirostat_mode", "dynatemp_range", "top_a", "smoothing_factor", "epsilon_cutoff", "eta_cutoff",
       "penalty_alpha", "no_repeat_ngram_size"},
      "[0]", other_samplers);
  add({"top_n_sigma", "adaptive_target"}, "[0, -1, -0.01]", other_samplers);
  add({"tfs_z", "tfs", "guidance_scale", "length_penalty", "num_beams"}, "[1]", other_samplers);
  add({"min_keep"}, "[0, 1]", "leave it out");
  add({"grammar_lazy", "grammar_triggers"}, "[false]", "use tools, or a grammar for the whole answer");
  add({"reasoning_format"}, R"(["auto", "deepseek"])", "reasoning comes as reasoning_content");
  add({"reasoning_budget_tokens", "thinking_budget_tokens"}, "[-1]", "use reasoning_effort");
  add({"lora", "lora_request"}, "[]", "merge the adapter into the model");
  add({"post_sampling_probs", "return_tokens", "return_token_ids"}, "[false]", "use logprobs");
  add({"system_prompt"}, "[]", "put it at the start of the prompt, where it is cached");
  // vLLM
  add_hints({"priority", "request_id", "cache_salt", "spaces_between_special_tokens", "early_stopping",
             "include_reasoning", "guided_decoding_backend", "guided_whitespace_pattern", "kv_transfer_params",
             "mm_processor_kwargs"});
  add({"guided_json", "guided_choice", "guided_regex", "guided_grammar", "structured_outputs", "structural_tag"}, "[]",
      "use response_format, or a GBNF grammar");
  add({"use_beam_search", "include_stop_str_in_output", "return_tokens_as_token_ids", "continue_final_message"},
      "[false]", "leave it out");
  add({"skip_special_tokens", "add_generation_prompt", "do_sample"}, "[true]", "leave it out");
  add({"min_tokens", "min_length"}, "[0]", "use ignore_eos, or a grammar");
  add({"stop_token_ids"}, "[]", "spell the tokens in stop");
  add({"allowed_token_ids", "bad_words", "banned_strings", "logits_processors"}, "[]", "use logit_bias");
  add({"prompt_logprobs"}, "[]", "use echo with logprobs on /v1/completions");
  add({"truncate_prompt_tokens", "prompt_embeds"}, "[]", "leave it out");
  add({"chat_template", "documents"}, "[]", "use --chat-template, or chat_template_kwargs");
  // Other servers', which clients send beside the usual names, and which are nearly those.
  add_hints({"typical", "mode", "models", "temperature_last"});
  // What only some endpoints take.
  constexpr auto elsewhere = "this endpoint does not take it";
  add({"messages", "prompt", "input", "system", "instructions", "tools", "suffix", "response_format", "json_schema",
       "grammar", "chat_template_kwargs", "logit_bias", "stop", "stop_sequences"},
      "[]", elsewhere);
  add({"tool_choice"}, R"(["none", "auto"])", elsewhere);
  add({"echo", "logprobs", "top_logprobs", "n_probs", "stream"}, "[false, 0]", elsewhere);
  add({"n", "n_cmpl", "best_of"}, "[1]", elsewhere);
  return fields;
}

}  // namespace

bool KnownField::accepts(const OrderedJson& value) const {
  const bool is_empty = value.is_string() ? string_in(value).empty() : value.empty();
  // An empty object asks for a search with the usual options.
  const bool asks_by_presence = this == &known_fields().at("web_search_options");
  return is_hint || (is_empty && !asks_by_presence) ||
         std::ranges::count(parse_ordered_json(off, "a known field"), value) > 0;
}

const std::map<std::string_view, KnownField>& known_fields() {
  static const std::map<std::string_view, KnownField> fields = list_known_fields();
  return fields;
}

}  // namespace hotrow::app
