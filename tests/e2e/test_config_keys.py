"""Each key that transformers reads for a model type is obeyed, harmless or refused by name. Others are ignored."""

import dataclasses
import inspect
import json
import re

import pytest
import torch
from logits import MAX_KL, hotrow_logits, mean_kl, transformers_logits
from tiny_models import edit_json, save
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedConfig,
    masking_utils,
    modeling_rope_utils,
)
from variants import (
    ARCHITECTURES,
    CONTEXT,
    LINEAR_ROPE,
    LLAMA3_ROPE,
    LONG_ROPE,
    PLAIN_ROPE,
    QWEN_WINDOW,
    VARIANTS,
    YARN,
    rope,
    use_old_rope_keys,
)

# They serve training, other heads, images or the library itself, or name tokens.
HARMLESS = re.compile(
    r".*(drop|dropout|_token_id|_implementation|label|labels|label2id)|(summary|output(?!_gate)|router)_.*|init(_std|ializer_range)"
    r"|use_cache|return_dict|(torch_)?dtype|architectures|transformers_version|name_or_path|_commit_hash|problem_type"
    r"|pretraining_tp|chunk_size_feed_forward|is_encoder_decoder|reorder_and_upcast_attn"
    r"|(mamba_)?chunk_size|time_step_(min|max|floor)|mamba_dt_(min|max|init_floor)|mtp_\w+|use_mamba_kernels|expand"
    r"|mamba_ssm_cache_dtype|num_logits_to_keep|moe_shared_expert_overlap|residual_in_fp32|rescale_prenorm_residual"
    r"|kv_sharing_modes|(text|vision|audio)_config|mm_tokens_per_image|get_text_config|attention_chunk_size"
)
# They decide which tensors there are, and their shapes. A model that misread one would not load.
SHAPES = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "max_position_embeddings", "tie_word_embeddings", "num_experts", "num_local_experts"),
    *("moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers", "n_embd", "n_embed", "n_head", "n_layer"),
    *("n_inner", "n_positions", "ffn_dim", "word_embed_proj_dim", "_remove_final_layer_norm", "ffn_hidden_size"),
    *("num_kv_heads", "multi_query", "new_decoder_architecture", "num_ln_in_parallel_attn"),
    *("n_routed_experts", "n_shared_experts", "first_k_dense_replace", "use_qk_norm"),
    *("num_mtp_layers", "num_nextn_predict_layers", "moe_latent_size"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_conv_kernel_dim", "full_attention_interval", "shared_expert_intermediate_size"),
    *("global_head_dim", "num_global_key_value_heads", "attention_k_eq_v", "num_kv_shared_layers", "enable_moe_block"),
    *("use_double_wide_mlp", "hidden_size_per_layer_input", "vocab_size_per_layer_input"),
    *("hybrid_override_pattern", "layers_block_type", "mamba_num_heads", "mamba_n_heads", "mamba_head_dim"),
    *("mamba_d_head", "mamba_expand", "n_groups", "mamba_n_groups", "ssm_state_size", "mamba_d_state", "conv_kernel"),
    *("mamba_d_conv", "use_conv_bias", "mamba_conv_bias", "shared_intermediate_size", "num_dense_layers"),
    *("moe_shared_expert_intermediate_size", "conv_L_cache", "full_attn_idxs", "tie_embedding", "use_expert_bias"),
    *("block_ff_dim", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "mlp_layer_types"),
    *("hc_count", "hc_lowrank", "indexer_n_heads", "indexer_head_dim", "ple_layer_ids", "ple_embed_dim", "ngram_size"),
    *("ple_conv_kernel_size", "heads_per_ngram", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by"),
    *("split_ngram_parts", "seed"),  # a checkpoint holds the multipliers that the seed gave
}
BIASES = {"attention_bias": "llama", "mlp_bias": "granite", "bias": "falcon", "enable_bias": "opt"}
BIASES |= {"use_bias": "nemotron_h", "mamba_proj_bias": "granitemoehybrid", "conv_bias": "lfm2"}
REFUSED = {
    "is_causal": False,
    "use_bidirectional_attention": True,
    "add_cross_attention": True,
    "layer_norm_elementwise_affine": False,
    "indexer_kv_heads": 2,
    "per_layer_config": {"1": {"rms_norm_eps": 0.1}},
}
OBEYED = {
    **dict.fromkeys(["hidden_act", "hidden_activation", "activation", "activation_function"], "swish"),
    **dict.fromkeys(["rms_norm_eps", "layer_norm_epsilon", "norm_eps"], 0.05),
    **dict.fromkeys(["mlp_hidden_act", "mamba_hidden_act"], "gelu"),
    **dict.fromkeys(["time_step_limit", "mamba_dt_limit"], [0.5, 0.7]),
    "position_embedding_type": "nope",
    "rope_interleave": False,
    "topk_method": "greedy",
    **dict.fromkeys(["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"], 0.9),
    **dict.fromkeys(["final_logit_softcapping", "attn_logit_softcapping", "clip_qkv", "swiglu_limit"], 1.5),
    **dict.fromkeys(["rope_theta", "rope_local_base_freq"], 77.0),
    "hidden_act": "gelu",
    "rope_scaling": {"rope_type": "linear", "factor": 5.0},
    "rope_parameters": LINEAR_ROPE | {"factor": 7.0},
    "partial_rotary_factor": 1 / 3,
    "original_max_position_embeddings": 8,
    "sliding_window": 9,
    "use_sliding_window": False,
    "max_window_layers": 0,
    "sliding_window_pattern": 2,
    "layer_types": ["full_attention"],  # for each layer
    "query_pre_attn_scalar": 5,
    "num_experts_per_tok": 1,
    "top_k_experts": 1,
    "norm_topk_prob": None,  # the opposite
    "routed_scaling_factor": 0.4,
    "n_group": 2,
    "topk_group": 3,
    "no_rope_layers": [0],  # for each layer
    "no_rope_layer_interval": 2,
    "rotary_dim": 4,
    "swiglu_alpha": 0.7,
    "output_gate_type": "silu",
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
    "alibi": True,
    "parallel_attn": False,
    "do_layer_norm_before": False,
    "scale_attn_weights": False,
    "scale_attn_by_inverse_layer_idx": True,
}
# These change the tensors too, so that only VARIANTS can test them.
IN_VARIANTS = {("falcon", "parallel_attn"), ("opt", "do_layer_norm_before")}
IN_VARIANTS |= {(name, "layer_types") for name in ARCHITECTURES if VARIANTS[name].is_recurrent or "gemma4" in name}
IN_VARIANTS |= {("gemma4_text", "top_k_experts")}
# transformers fails with any value but the default.
UNUSABLE = {("glm4_moe_lite", "partial_rotary_factor")}
# transformers reads these, to no effect.
WITHOUT_EFFECT = {
    ("gpt_oss", "hidden_act"),
    ("olmoe", "sliding_window"),
    ("nemotron_h", "sliding_window"),
    ("deepseek_v2", "norm_topk_prob"),
    ("gemma3_text", "attn_logit_softcapping"),
    ("gemma3_text", "partial_rotary_factor"),
    ("gemma3_text", "original_max_position_embeddings"),
}
ROPE_CHANGES = {
    "rope_type": YARN | {"rope_type": "linear"},
    "type": {"type": "linear", "factor": 2.0, "rope_theta": 500.0},
    "rope_theta": YARN | {"rope_theta": 77.0},
    "factor": YARN | {"factor": 9.0},
    "attention_factor": YARN | {"attention_factor": 0.8},
    "mscale": YARN | {"mscale": 3.0, "mscale_all_dim": 1.0},
    "mscale_all_dim": YARN | {"mscale": 1.0, "mscale_all_dim": 3.0},
    "beta_fast": YARN | {"beta_fast": 1.5},
    "beta_slow": YARN | {"beta_slow": 0.1},
    "truncate": YARN | {"truncate": False},
    "original_max_position_embeddings": YARN | {"original_max_position_embeddings": 100},
    "low_freq_factor": LLAMA3_ROPE | {"low_freq_factor": 0.2},
    "high_freq_factor": LLAMA3_ROPE | {"high_freq_factor": 2.0},
    "partial_rotary_factor": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}


def found_in(pattern: str, *sources) -> set[str]:
    return {key for source in sources for key in re.findall(pattern, inspect.getsource(source))}


def fields_of(config) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def keys_read(model_type: str) -> set[str]:
    config = CONFIG_MAPPING[model_type]
    keys = fields_of(config) | {*config.attribute_map, *config.attribute_map.values()}
    keys |= found_in(r'kwargs\.(?:get|pop)\("(\w+)"', config, PreTrainedConfig.__post_init__)
    attribute = r'(?:\bconfig\.|attr\((?:self\.)?config, ")(\w+)'
    keys |= found_in(
        attribute, inspect.getmodule(MODEL_FOR_CAUSAL_LM_MAPPING[config]), masking_utils.create_causal_mask
    )
    for other in (model_type.replace("_text", sense) for sense in ("_vision", "_audio")):  # in the same module
        if model_type.startswith(("qwen3_5", "qwen4", "gemma4")) and other in CONFIG_MAPPING:
            keys -= (fields_of(CONFIG_MAPPING[other]) | {*vars(CONFIG_MAPPING[other])}) - fields_of(config)
    if model_type.startswith("gemma4"):  # it has none of RoPE's old keys
        return keys - {"rope_scaling", "rope_theta"}
    if "rope_parameters" not in keys:
        return keys - {"rope_scaling", "rope_theta"}
    keys |= {"rope_scaling", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"}
    return keys | ({"layer_types"} if model_type == "mistral" else set())  # AutoConfig then makes it a ministral


def saved_base(model_type: str, folder) -> dict:
    """A model in which every key has an effect. Its config leaves out what would override another key."""
    settings = {"sliding_window": 24} if "sliding_window" in keys_read(model_type) else {}
    if model_type.startswith("qwen") and not VARIANTS[model_type].is_recurrent:
        settings = QWEN_WINDOW | ({} if "moe" in model_type else {"max_window_layers": 1})
    if model_type == "smollm3":
        settings = QWEN_WINDOW
    if model_type == "granitemoehybrid":
        settings = {"position_embedding_type": "rope"}
    if "n_group" in keys_read(model_type):
        settings = {"n_group": 4, "topk_group": 2}
    if model_type == "deepseek_v2":
        settings |= rope(PLAIN_ROPE) | {"topk_method": "group_limited_greedy"}
    if model_type in ("mixtral", "glm4_moe", "minimax_m2"):  # transformers' YaRN needs it, and a third must be even
        settings["head_dim"] = 12
    if model_type.startswith(
        ("qwen3_5", "qwen3_next", "qwen4")
    ):  # RoPE covers a quarter of a head, and needs enough pairs to matter
        settings["head_dim"] = 96
    if model_type == "phi3":
        settings = rope(PLAIN_ROPE) | settings
    config = json.loads((save(VARIANTS[model_type].model(**settings), folder) / "config.json").read_text())
    if "rope_parameters" in config and "gemma4" not in model_type:
        use_old_rope_keys(config)
    config.pop("no_rope_layers", None)
    if "rotary_dim" in config:
        del config["partial_rotary_factor"], config["rope_scaling"]
    return config


def with_temperature(config: dict) -> dict:
    """transformers' Ministral 3 fails unless its RoPE parameters have one."""
    if config["model_type"] != "ministral3":
        return config
    needed = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 32}
    return config | {key: needed | config[key] for key in ("rope_scaling", "rope_parameters") if config.get(key)}


def change_of(key: str, config: dict) -> dict:
    value = OBEYED[key]
    if config["model_type"] == "phi3" and key in ("rope_parameters", "rope_scaling"):
        value = LONG_ROPE  # its only scaling
    if key in ("layer_types", "no_rope_layers"):
        return {key: value * config["num_hidden_layers"]}
    if key == "norm_topk_prob":
        return {key: not config.get(key)}
    if key == "rope_parameters":
        by_layer = {"full_attention": value, "sliding_attention": value}
        if "gemma4" in config["model_type"]:
            return {key: by_layer}
        return {key: by_layer if "rope_local_base_freq" in config else value, "rope_scaling": None}
    if key == "original_max_position_embeddings" and config["model_type"] != "gemma3_text":
        return {key: value, "rope_scaling": LONG_ROPE if config["model_type"] == "phi3" else YARN}
    return {key: value} | ({"rope_scaling": {"rope_type": "default"}} if key == "partial_rotary_factor" else {})


@pytest.fixture
def matching_logits(hotrow, texts, ids, tmp_path):
    """Gives the weights in tmp_path a config, and checks hotrow against transformers."""

    def check(config: dict, label: str) -> torch.Tensor:
        (tmp_path / "config.json").write_text(json.dumps(config))
        expected = transformers_logits(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), ids)
        actual, _ = hotrow_logits(hotrow, tmp_path, texts["prose"], CONTEXT, "--exact", "-t", 1)
        assert mean_kl(expected, actual) < MAX_KL, label
        return expected

    return check


@pytest.fixture
def refusal(hotrow, tmp_path):
    return lambda: hotrow.error("run", "-m", tmp_path, "--exact", "-p", "a", "-n", 1, "-t", 1)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_key_that_transformers_reads_is_accounted_for(model_type):
    known = SHAPES | BIASES.keys() | REFUSED.keys() | OBEYED.keys()
    assert {key for key in keys_read(model_type) - known if not HARMLESS.fullmatch(key)} == set()


def test_every_key_of_rope_and_of_quantization_is_accounted_for():
    inside = found_in(r'rope_parameters(?:_dict)?(?:\.get\(|\[)"(\w+)"', modeling_rope_utils)
    assert inside - ROPE_CHANGES.keys() == {"long_factor", "short_factor"}  # in VARIANTS
    methods = (FineGrainedFP8Config, CompressedTensorsConfig, Mxfp4Config)
    obeyed = {"quant_method", "weight_block_size", "format", "config_groups"}
    told_by_tensors = {"modules_to_not_convert", "modules_to_convert", "ignore", "scale_fmt", "expert_dtype"}
    only_for_8_bit_arithmetic = {"activation_scheme", "kv_cache_scheme", "run_compressed", "dequantize"}
    remarks = {"quantization_status", "global_compression_ratio", "use_optimized_inference", "kwargs", "self"}
    read = {key for method in methods for key in inspect.signature(method.__init__).parameters}
    assert read - obeyed - told_by_tensors - only_for_8_bit_arithmetic - remarks == set()


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_own_keys_are_obeyed_or_refused_and_others_are_ignored(matching_logits, refusal, tmp_path, model_type):
    base, own = saved_base(model_type, tmp_path), keys_read(model_type)
    unchanged = matching_logits(base, "unchanged")
    for key in sorted(own & OBEYED.keys()):
        if (model_type, key) in IN_VARIANTS | UNUSABLE:
            continue
        change = change_of(key, base)
        moved = mean_kl(unchanged, matching_logits(with_temperature(base | change), key)) > 10 * MAX_KL
        has_effect = (model_type, key) not in WITHOUT_EFFECT
        assert moved == has_effect or key == "partial_rotary_factor", key

    for key in own & REFUSED.keys():
        (tmp_path / "config.json").write_text(json.dumps(base | {key: REFUSED[key]}))
        assert f"{key} is " in refusal()

    foreign = OBEYED | REFUSED | dict.fromkeys(SHAPES - {"head_dim", "mlp_layer_types"}, 3) | {"parallel_attn": True}
    foreign |= change_of("layer_types", {"num_hidden_layers": 2} | base) | {
        "gguf_permuted": True,
        "norm_topk_prob": False,
    }
    foreign = {key: value for key, value in foreign.items() if key not in own and key != "rope_parameters"}
    if "gemma4" in model_type:  # transformers would take it for rope_parameters, and fail
        del foreign["rope_scaling"]
    assert mean_kl(unchanged, matching_logits(base | foreign, "foreign keys")) < MAX_KL


def test_the_keys_inside_rope_parameters_are_obeyed(matching_logits, tmp_path):
    base = json.loads((save(VARIANTS["qwen2"].model(), tmp_path) / "config.json").read_text())
    unchanged = matching_logits(base, "unchanged")
    for key, parameters in ROPE_CHANGES.items():
        assert mean_kl(unchanged, matching_logits(base | rope(parameters), key)) > 10 * MAX_KL, key


def test_a_mistral_with_layer_types_has_a_window_only_in_those_layers(matching_logits, tmp_path):
    base = json.loads((save(VARIANTS["ministral"].model(), tmp_path) / "config.json").read_text())
    assert torch.equal(matching_logits(base, "ministral"), matching_logits(base | {"model_type": "mistral"}, "mistral"))


@pytest.mark.parametrize("key", BIASES)
def test_a_bias_that_the_config_denies_is_refused(refusal, tmp_path, key):
    edit_json(save(VARIANTS[BIASES[key]].model(**{key: True}), tmp_path) / "config.json", **{key: False})
    assert f"{key} is not true" in refusal()
