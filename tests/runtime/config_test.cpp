#include "runtime/model/config.h"

#include <doctest/doctest.h>
#include <fmt/core.h>

#include "runtime/loading/gguf_keys.h"
#include "runtime/model/end_tokens.h"
#include "tests/support/gguf_vocabulary.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

// A later key replaces an earlier one.
ModelConfig config_with(const std::string& entries) {
  return parse_config(R"({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48,
                          "vocab_size": 100, "num_attention_heads": 4, )" +
                          entries + "}",
                      "config.json");
}

TEST_CASE("absent and null settings take the defaults of transformers") {
  const ModelConfig config = config_with(R"("head_dim": null, "rope_scaling": null)");
  CHECK(config.specs[0].attention().head_size == 8);
  CHECK(config.specs[0].attention().kv_heads == 4);
  CHECK(config.max_context == 2048);
  CHECK(!config.tied_head);
  CHECK(relative_error(config.ropes.at(0).frequencies, std::vector{1.F, 0.1F, 0.01F, 0.001F}) < 1e-6);
  CHECK(config.parameters() == 2 * (4 * 32 * 32 + 3 * 32 * 48) + 2 * 100 * 32);
}

TEST_CASE("the old and the new spelling of RoPE agree") {
  const ModelConfig old = config_with(R"("rope_theta": 16, "rope_scaling": {"type": "linear", "factor": 2})");
  CHECK(old.ropes.at(0).frequencies == std::vector{0.5F, 0.25F, 0.125F, 0.0625F});
  CHECK(config_with(R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 16})")
            .ropes.at(0)
            .frequencies == old.ropes.at(0).frequencies);
}

TEST_CASE("a config that cannot be run is refused with its name and the cause") {
  const std::pair<const char*, const char*> cases[] = {
      {R"("model_type": "mamba")", "\"mamba\" is not supported"},
      {R"("model_type": 3)", "invalid JSON"},
      {R"("hidden_act": "mish")", "\"mish\" is not supported"},
      {R"("rope_scaling": {"rope_type": "dynamic"})", "\"dynamic\" is not supported"},
      {R"("rope_scaling": {"rope_type": "linear"})", "factor is missing"},
      {R"("quantization_config": {"quant_method": "awq"})", "quantised with awq"},
      {R"("quantization_config": {"quant_method": "compressed-tensors", "format": "int-quantized",
          "config_groups": {"0": {"weights": {"num_bits": 1e300}}}})",
       "in fewer bits"},
      {R"("per_layer_config": {"1": {"rms_norm_eps": 1}})", "per_layer_config is"},
      {R"("configuration_files": ["config.5.0.0.json"])", "configuration_files is"},
      {R"("transformers_weights": "other.safetensors")", "transformers_weights is"},
      {R"("partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2})", "partial_rotary_factor is"},
      {R"("rope_parameters": {"full_attention": {}, "sliding_attention": {"rope_theta": 5}})", "rope_parameters is"},
      {R"("model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5})", "rope_parameters is"},
      {R"("model_type": "qwen3", "layer_types": ["full_attention", "chunked_attention"])", "chunked_attention"},
      {R"("model_type": "mistral3", "text_config": {"model_type": "mistral4"})", "\"mistral4\" is not supported"},
      {R"("model_type": "smollm3", "no_rope_layers": [])", "no_rope_layers has 0 values"},
      {R"("model_type": "glm4_moe", "num_key_value_heads": 4, "first_k_dense_replace": 0, "n_group": 3)",
       "3 equal groups"},
      {R"("hidden_size": null)", "hidden_size is missing"},
      {R"("hidden_size": "32")", "hidden_size must be a positive number"},
      {R"("hidden_size": 65536)", "up to 65535"},
      {R"("num_attention_heads": 0)", "num_attention_heads must be a positive number"},
      {R"("num_hidden_layers": 1.5)", "whole number"},
      {R"("num_key_value_heads": 3)", "not a usable shape"},
      {R"("head_dim": 7)", "not a usable shape"},
      {R"("model_type": "granitemoe", "num_local_experts": 2, "num_experts_per_tok": 3)", "num_experts_per_tok is 3"},
  };
  for (const auto& bad : cases) {
    const std::string error = error_of([&] { config_with(bad.first); });
    CHECK_MESSAGE(error.starts_with("config.json: "), error);
    CHECK_MESSAGE(contains(error, bad.second), error);
  }
}

double window_of(const std::string& architecture, const std::map<std::string, float>& keys) {
  GgufVocabulary file("llama", {{"a"}});
  file.set("general.architecture", architecture);
  for (const auto& [key, value] : keys) file.set(fmt::format("{}.{}", architecture, key), value);
  return GgufKeys(file.header()).number("attention.sliding_window");
}

TEST_CASE("a published model gets the window that its GGUF files leave out") {
  std::map<std::string, float> mistral = {
      {"block_count", 32}, {"feed_forward_length", 14336}, {"attention.head_count_kv", 8}, {"context_length", 32768}};
  CHECK(window_of("llama", mistral) == 4096);
  mistral["rope.freq_base"] = 1e6;  // v0.2 and later
  CHECK(window_of("llama", mistral) == 0);
  CHECK(window_of("phi3", {{"block_count", 32}, {"context_length", 4096}}) == 2047);
  CHECK(window_of("phi3", {{"block_count", 32}, {"context_length", 4096}, {"attention.sliding_window", 0}}) == 0);
  CHECK(window_of("gpt-oss", {}) == 128);
  CHECK(window_of("phi3", {{"block_count", 40}, {"context_length", 16384}}) == 0);  // Phi-4
}

TEST_CASE("end tokens are the union of what the documents say") {
  const Tokenizer tokenizer = Tokenizer::from_vocabulary_files(
      R"({"a": 5, "b": 6, "c": 7, "d": 8, "e": 9, "<|endoftext|>": 10})", "", "", "model");
  const Model model{
      .documents = {{"config.json", R"({"eos_token_id": 1, "text_config": {"eos_token_id": 4}})"},
                    {"generation_config.json", R"({"eos_token_id": [2, 3, -1], "stop_strings": ["c"]})"},
                    {"tokenizer_config.json", R"({"eos_token": "a", "eos_token_id": null, "eot_token": "d"})"},
                    {"special_tokens_map.json", R"({"eos_token": {"content": "b"}})"}}};
  CHECK(end_tokens(model, tokenizer) == std::vector<Token>{1, 2, 3, 4, 5, 6, 7, 8, 10});
}

}  // namespace
}  // namespace hotrow::test
