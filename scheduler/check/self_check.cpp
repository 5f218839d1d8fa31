#include "scheduler/check/self_check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "gpu/driver/error.h"
#include "gpu/kernels/attention.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/memo.h"
#include "runtime/decoder/decoder.h"
#include "runtime/weights/random_weights.h"
#include "scheduler/check/random_model.h"
#include "scheduler/observe/comparison.h"
#include "scheduler/plan/prefill_planner.h"
#include "scheduler/split/split_backend.h"

namespace hotrow {
namespace {

// These models amplify errors. Rounding gives up to 0.009, or 0.02 in FP8, and a kernel that is left out over 0.9.
constexpr double most_kl = 0.1;

struct Trial {
  const char* name;
  bool (*is_needed_by)(const LayerSpec&, const Layer&);
  const char* settings;  // beside common_settings
  const char* family_settings = "{}";
  size_t predictor_rank = 0;
};

// Every matrix has a multiple of 256 inputs, as some types need.
constexpr auto common_settings =
    R"({"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256, "num_hidden_layers": 1,
  "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "max_position_embeddings": 256,
  "tie_word_embeddings": false})";

// Every token uses both experts, so that no choice of the router's can tip.
constexpr auto flash_next_settings =
    R"({"model_type": "qwen4_exp_text", "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256,
  "shared_expert_intermediate_size": 256, "hc_lowrank": 32, "indexer_n_heads": 4, "indexer_head_dim": 128,
  "indexer_compress_ratio": 4, "indexer_budget": 24})";

template <class Mixer>
bool has_mixer(const LayerSpec& layer, const Layer& /*weights*/) {
  return std::holds_alternative<Mixer>(layer.mixer);
}

// The first also has every type of weights that is asked for. The first two are also run split.
constexpr Trial trials[] = {
    {"attention and dense layers", [](const LayerSpec&, const Layer&) { return true; }, R"({"model_type": "qwen3"})"},
    {"experts", [](const LayerSpec& layer, const Layer&) { return layer.has_router(); },
     R"({"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2})"},
    {"neuron predictors", [](const LayerSpec&, const Layer& weights) { return weights.neurons.has_value(); },
     R"({"model_type": "nemotron_h", "hybrid_override_pattern": "E", "n_routed_experts": 6, "num_experts_per_tok": 2,
         "moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 256})",
     "{}", 32},
    {"latent experts", [](const LayerSpec& layer, const Layer&) { return layer.expert_latent_size() > 0; },
     R"({"model_type": "nemotron_h", "hybrid_override_pattern": "-E", "hidden_size": 512, "moe_latent_size": 256,
         "moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 256, "n_routed_experts": 4})"},
    {"wide heads",
     [](const LayerSpec& layer, const Layer&) { return layer.attention().head_size > gpu::narrow_head_size; },
     R"({"model_type": "qwen3", "num_attention_heads": 1, "head_dim": 512})"},
    {"Gated DeltaNet", has_mixer<DeltaNetSpec>,
     R"({"model_type": "qwen3_5_text", "layer_types": ["linear_attention"], "linear_num_key_heads": 1,
         "linear_num_value_heads": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 128})"},
    {"residual streams and n-grams", [](const LayerSpec& layer, const Layer&) { return layer.has_streams(); },
     R"({"layer_types": ["linear_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2,
         "output_gate_type": "sigmoid", "ple_layer_ids": [1], "ngram_vocab_size_base": 50, "eos_token_id": 0})",
     flash_next_settings},
    {"indexed attention", [](const LayerSpec& layer, const Layer&) { return layer.attention().indexer.heads > 0; },
     R"({"layer_types": ["full_attention"]})", flash_next_settings},
    {"Mamba-2", has_mixer<MambaSpec>,
     R"({"model_type": "nemotron_h", "hybrid_override_pattern": "M", "mamba_num_heads": 4, "mamba_head_dim": 64,
         "n_groups": 2, "ssm_state_size": 128})"},
    {"short convolutions", has_mixer<ShortConvolutionSpec>,
     R"({"model_type": "lfm2", "layer_types": ["conv"], "block_auto_adjust_ff_dim": false})"},
    {"latent attention", has_mixer<LatentAttentionSpec>,
     R"({"model_type": "deepseek_v3", "first_k_dense_replace": 1, "num_key_value_heads": 2, "q_lora_rank": 64,
         "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128})"}};

// Each size takes other kernels. The first fills more than a page of the cache.
struct Pass {
  const char* name;
  Reading reading;
  size_t tokens;
  size_t batch;
};
constexpr Pass passes[] = {{"a prompt", Reading::every_row, 66, 66},
                           {"a batch of 11", Reading::selected, 11, 11},
                           {"a batch of 3", Reading::selected, 3, 3},
                           {"decoding", Reading::selected, 3, 1}};
constexpr size_t checked_context = 83, checked_tokens = 3;  // the last of each pass

std::vector<float> logits_of_passes(const ModelConfig& config, Backend& backend) {
  const size_t size = checked_tokens * config.vocabulary;
  std::vector<float> logits(std::size(passes) * size);
  Decoder decoder(config, backend);
  for (const Pass& pass : passes) {
    std::vector<Token> tokens(pass.tokens);
    for (size_t i = 0; i < tokens.size(); ++i)
      tokens[i] = static_cast<Token>((decoder.position() + i) * 37 % config.vocabulary);
    decoder.feed(tokens, pass.reading, std::span(logits).subspan((&pass - passes) * size, size), pass.batch);
  }
  return logits;
}

// With `shared`, the CPU has half of the experts; or, if there are none, of the rows of the first product.
std::vector<float> logits_on_gpu(const Model& model, gpu::Context& context, cpu::Team& team,
                                 const gpu::GemmRequest& gemm, bool shared) {
  Reporter silent;
  gpu::PrefillPath path = gpu::choose_prefill_path(context, model, gemm, silent);
  Placement placement = plan_with_prefill(model, {.capacity = {.context = checked_context}, .budget = GiB}, path,
                                          [] { return MachineRates::usual(1); })
                            .value()
                            .placement;
  LayerPlacement& layer = placement.layers.front();
  if (shared && layer.frames.empty()) layer.rows.front().front().coarse /= 2;
  for (size_t left = layer.frames.size() / 2; shared && left > 0; --left) {
    layer.set_resident(model, 0, layer.frames.back(), false);
    layer.frames.pop_back();
  }
  SplitBackend split(context, team, model, std::move(placement), std::move(path));
  return logits_of_passes(model.config, split);
}

// `types` is empty for a pack.
std::optional<std::string> run_trial(const Trial& trial, const std::vector<WeightType>& types, gpu::Context& context,
                                     cpu::Team& team, const gpu::GemmRequest& gemm) {
  const bool is_first = &trial == trials;
  Json settings = Json::parse(common_settings);
  settings.update(Json::parse(trial.family_settings));
  settings.update(Json::parse(trial.settings));
  const size_t layers = is_first ? std::max<size_t>(1, divide_up(types.size(), 4)) : 1;
  settings["num_hidden_layers"] = layers;
  const RandomModel random(settings.dump(), {.lambda = 0.002F,
                                             .branch_rms = 0.6F / std::sqrt(static_cast<float>(layers)),
                                             .stored_types = types,
                                             .predictor_rank = trial.predictor_rank});
  const Model& model = random.model();
  cpu::Device cpu(team, model, checked_context, checked_context);
  const std::vector<float> expected = logits_of_passes(model.config, cpu);
  const std::string subject = fmt::format("{} of {}", trial.name, types.empty() ? "a pack" : "a GGUF file");
  for (const bool shared : {false, true}) {
    if (shared && &trial >= trials + 2) break;
    std::vector<float> actual;
    try {
      actual = logits_on_gpu(model, context, team, gemm, shared);
    } catch (const gpu::DriverError&) {
      throw;
    } catch (const Error&) {  // the weights are sound, so only the card can have made the logits infinite
      return fmt::format("its self-check gave logits that are not finite, for {}", subject);
    }
    const size_t size = expected.size() / std::size(passes);
    for (size_t pass = 0; pass < std::size(passes); ++pass) {
      const double kl = median_kl(team, std::span(expected).subspan(pass * size, size),
                                  std::span(actual).subspan(pass * size, size), model.config.vocabulary);
      if (kl < most_kl) continue;
      return fmt::format("its self-check gave wrong logits (KL {:.2g} from the CPU's) for {}, in {}{}", kl, subject,
                         passes[pass].name, shared ? " with a split" : "");
    }
  }
  return std::nullopt;
}

std::vector<WeightType> stored_types_of(const Model& model) {
  std::set<WeightType> types;
  if (model.packing) return {};
  for (const SourceMatrix::Part& part : model.source_matrices()) types.insert(part.weights.type);
  return {types.begin(), types.end()};
}

// All that a trial's outcome may depend on, but the trial.
std::string describe_setup(const gpu::Context& context, const std::vector<WeightType>& types,
                           gpu::GemmRequest::Kind gemm) {
  const gpu::DeviceFacts& facts = context.facts();
  const gpu::DeviceCode code = gpu::embedded_device_code();
  const gpu::LaunchOptions launch = context.launch_options();
  std::string key =
      fmt::format("{} {} {} {} {} {} {} {}", hash_bytes({static_cast<const std::byte*>(code.fatbin), code.bytes}),
                  facts.name, facts.driver_version, context.library_path(), launch.graphs, launch.dependent_launch,
                  launch.queue_ahead, static_cast<int>(gemm));
  for (const WeightType type : types) key += fmt::format(" {}", name_of(type));
  return key;
}

}  // namespace

bool wants_self_check() { return environment("HOTROW_SELF_CHECK") != "0"; }

std::optional<std::string> check_kernels_for(const Model& model, gpu::Context& context, cpu::Team& team,
                                             const gpu::GemmRequest& request) {
  const std::vector<WeightType> types = stored_types_of(model);
  gpu::GemmRequest gemm = request;  // a trial's own weights might take another path
  if (gpu::prefers_own_kernels(model, context.facts(), gemm.kind)) gemm.kind = gpu::GemmRequest::own;
  const std::string setup = describe_setup(context, types, gemm.kind);
  for (const Trial& trial : trials) {
    const Memo passed{.kind = "self-checks", .key = fmt::format("{}: {}", setup, trial.name)};
    const auto needs_it = [&](const LayerSpec& layer) { return trial.is_needed_by(layer, model.layers[layer.index]); };
    if (std::ranges::none_of(model.config.specs, needs_it) || !passed.read().empty()) continue;
    if (std::optional<std::string> wrong = run_trial(trial, types, context, team, gemm)) return wrong;
    passed.write(passed.key);
  }
  return std::nullopt;
}

std::optional<std::string> check_all_kernels(gpu::Context& context, cpu::Team& team) {
  for (const Trial& trial : trials) {
    if (std::optional<std::string> wrong = run_trial(trial, {}, context, team, {})) return wrong;
  }
  if (std::optional<std::string> wrong = run_trial(trials[0], all_weight_types(), context, team, {})) return wrong;
  const std::vector<WeightType> usual_types = {WeightType::q4_k, WeightType::q6_k};
  if (std::optional<std::string> wrong = run_trial(trials[0], usual_types, context, team, {gpu::GemmRequest::own}))
    return wrong;
  return run_trial(trials[1], usual_types, context, team, {});
}

}  // namespace hotrow
