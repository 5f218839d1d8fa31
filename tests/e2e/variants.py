"""A small model for each architecture, and for each setting that changes its arithmetic."""

from dataclasses import dataclass, field

from tiny_models import make_model

CONTEXT = 100  # tokens, of which the second half is scored: past every window below
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
LINEAR_ROPE = PLAIN_ROPE | {"rope_type": "linear", "factor": 3.0}
LLAMA3_ROPE = PLAIN_ROPE | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = PLAIN_ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
UNROUNDED_YARN = YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}
# llama.cpp always rounds the ends of the blend. With heads of 16, these make them whole numbers already.
WHOLE_YARN = UNROUNDED_YARN | {"rope_theta": 10500.0, "original_max_position_embeddings": 202}
LONG_ROPE = PLAIN_ROPE | {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 1.9, 2.4, 3.0],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 12.0],
}
EXPERTS = {"intermediate_size": 148, "num_local_experts": 5, "num_experts_per_tok": 2}  # torch needs rows of 16 bytes
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
OLMO_EXPERTS = {"intermediate_size": 148, "num_experts": 5, "num_experts_per_tok": 2}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GEMMA = {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 24}
GPT_OSS = EXPERTS | {"head_dim": 16, "sliding_window": 24}
TEMPERED_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
GLM = {"num_hidden_layers": 3, "head_dim": 16, "moe_intermediate_size": 44, "n_routed_experts": 8}
GLM |= {"num_experts_per_tok": 3, "routed_scaling_factor": 1.5}
HYBRID = {"full_attention_interval": 2, "head_dim": 24, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID_EXPERTS = HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
UNEVEN_HYBRID = HYBRID | {"linear_key_head_dim": 13, "linear_value_head_dim": 70, "linear_conv_kernel_dim": 3}
UNEVEN_HYBRID |= {"layer_types": ["full_attention", "linear_attention"]}
# With few heads, the indexer's scores would often tie at zero.
STREAMS = HYBRID_EXPERTS | {"hc_lowrank": 32, "output_gate_type": "sigmoid", "partial_rotary_factor": 0.25}
STREAMS |= {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_compress_ratio": 4}
STREAMS |= {"indexer_budget": 24, "ple_layer_ids": [1], "heads_per_ngram": 2, "ple_embed_dim": 128}
STREAMS |= {"ngram_vocab_size_base": 200, "split_ngram_parts": 3, "eos_token_id": 68}  # the letter e
UNEVEN_STREAMS = STREAMS | UNEVEN_HYBRID | {"hc_count": 3, "hc_lowrank": 13, "output_gate_type": None}
UNEVEN_STREAMS |= {"num_hidden_layers": 3, "layer_types": ["full_attention", *["linear_attention"] * 2]}
UNEVEN_STREAMS |= {"indexer_n_heads": 9, "indexer_head_dim": 11, "indexer_compress_ratio": 8, "indexer_budget": 24}
UNEVEN_STREAMS |= {"ple_layer_ids": [2, 3], "ngram_size": 4, "heads_per_ngram": 1, "ple_embed_dim": 21}
UNEVEN_STREAMS |= {"ple_conv_kernel_size": 3, "make_ngram_vocab_size_divisible_by": 7, "eos_token_id": [220, 68]}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_E = GEMMA4 | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_E |= {"layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")]}
GEMMA4_E |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 259}
GEMMA4_EXPERTS = GEMMA4 | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 44}
PROPORTIONAL_ROPE = PLAIN_ROPE | {"rope_type": "proportional", "partial_rotary_factor": 0.5}
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 16}
NEMOTRON |= {"chunk_size": 32}
NEMOTRON_EXPERTS = NEMOTRON | {"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5}
NEMOTRON_EXPERTS |= {"moe_intermediate_size": 44, "moe_shared_expert_intermediate_size": 64}
GRANITE_H = MULTIPLIERS | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 64}
GRANITE_H |= {"mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 32}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 64}
LFM2 = {"layer_types": ["conv", "full_attention"]}
LATENT = {"num_key_value_heads": 6, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 12, "moe_intermediate_size": 44, "n_routed_experts": 8, "num_experts_per_tok": 3}
LATENT |= {"routed_scaling_factor": 1.5}
DEEPSEEK_YARN = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}


def gemma_rope(local=PLAIN_ROPE | {"rope_theta": 50.0}, full=LINEAR_ROPE) -> dict:
    return {"rope_parameters": {"sliding_attention": local, "full_attention": full}}


def rope(parameters: dict, **changes) -> dict:
    return {"rope_parameters": parameters | changes}


def use_old_rope_keys(config: dict) -> None:
    """Rewrites a config.json as transformers 4 wrote it."""
    rope = config.pop("rope_parameters")
    if "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    config["rope_theta"] = int(rope.pop("rope_theta"))
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if config["model_type"] == "phi3":
        rope.pop("original_max_position_embeddings", None)
    kind = rope.pop("rope_type")
    spelling = {"llama3": "rope_type", "linear": "rope_type"}.get(kind, "type")
    config["rope_scaling"] = None if kind == "default" else rope | {spelling: kind.replace("longrope", "su")}
    if config["model_type"].startswith(("granitemoehybrid", "lfm2")):
        config["layer_types"] = [kind.replace("linear_attention", "mamba") for kind in config["layer_types"]]
    elif "linear_attention" in (types := config.pop("layer_types", None) or []):
        config["full_attention_interval"] = [kind == "linear_attention" for kind in types].index(False) + 1


@dataclass
class Variant:
    model_type: str
    settings: dict = field(default_factory=dict)
    mistakes: list[dict] = field(default_factory=list)  # changes of settings, each of which must move the logits
    in_gguf: bool = True  # whether llama.cpp's converter records all the settings
    in_llama_cpp: bool = True  # whether llama.cpp also obeys them

    @property
    def is_recurrent(self) -> bool:
        return self.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4", "nemotron_h", "granitemoehybrid", "lfm2"))

    def model(self, **changes):
        return make_model(self.model_type, **(self.settings | changes))


VARIANTS = {
    "llama": Variant("llama", rope(LLAMA3_ROPE), [rope(LLAMA3_ROPE, high_freq_factor=2.0), {"hidden_act": "relu"}]),
    "llama, tied and biased": Variant(
        "llama",
        rope(LINEAR_ROPE) | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 20},
        [rope(PLAIN_ROPE)],
    ),
    "mistral": Variant("mistral", {"sliding_window": None, "rms_norm_eps": 0.01}, [{"rms_norm_eps": 1e-6}]),
    "mistral, window": Variant("mistral", {"sliding_window": 24}, [{"sliding_window": 25}], in_gguf=False),
    "ministral": Variant(
        "ministral",
        {"head_dim": 12, "sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]},
        [{"layer_types": None}],
        in_gguf=False,
    ),
    "ministral3": Variant(
        "ministral3",
        rope(TEMPERED_YARN) | {"head_dim": 16},
        [rope(TEMPERED_YARN, llama_4_scaling_beta=0.2), rope(TEMPERED_YARN, mscale=2.0)],
    ),
    "smollm3": Variant("smollm3", {"num_hidden_layers": 5}, [{"no_rope_layer_interval": 9}]),
    "smollm3, own layers and window": Variant(
        "smollm3",
        QWEN_WINDOW | {"no_rope_layers": [0, 1], "attention_bias": True},
        [{"no_rope_layers": [1, 0]}, {"use_sliding_window": False}],
        in_gguf=False,
    ),
    "arcee": Variant("arcee", rope(YARN), [{"hidden_act": "relu"}]),
    "qwen2": Variant("qwen2", rope(YARN), [rope(YARN, truncate=False), rope(YARN, attention_factor=1.0)]),
    "qwen2, window": Variant(
        "qwen2",
        QWEN_WINDOW | {"max_window_layers": 1},
        [{"use_sliding_window": False}, {"max_window_layers": 0}],
        in_gguf=False,
    ),
    "qwen3": Variant("qwen3", {"head_dim": 20, "tie_word_embeddings": True}),
    "qwen3, window and biases": Variant(
        "qwen3",
        QWEN_WINDOW | {"head_dim": 20, "max_window_layers": 1, "attention_bias": True},
        [{"sliding_window": 25}],
        in_gguf=False,
    ),
    "qwen3_moe": Variant(
        "qwen3_moe", QWEN_EXPERTS | {"head_dim": 20, "norm_topk_prob": True}, [{"norm_topk_prob": False}]
    ),
    "qwen3_moe, dense layers and window": Variant(
        "qwen3_moe",
        QWEN_EXPERTS | QWEN_WINDOW | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        [{"norm_topk_prob": True}, {"use_sliding_window": False}],
        in_gguf=False,
    ),
    "qwen3_5_text": Variant("qwen3_5_text", HYBRID, [{"partial_rotary_factor": 0.5}]),
    "qwen3_5_text, uneven": Variant(
        "qwen3_5_text",
        UNEVEN_HYBRID | {"attention_bias": True, "tie_word_embeddings": True},
        [{"hidden_act": "gelu"}],
        in_gguf=False,
    ),
    "qwen3_5_moe_text": Variant("qwen3_5_moe_text", HYBRID_EXPERTS, [{"num_experts_per_tok": 3}]),
    "qwen3_next": Variant("qwen3_next", HYBRID_EXPERTS, [{"norm_topk_prob": False}]),
    "qwen3_next, uneven with a dense layer": Variant(
        "qwen3_next",
        HYBRID_EXPERTS | UNEVEN_HYBRID | {"mlp_only_layers": [0], "norm_topk_prob": False},
        [{"norm_topk_prob": True}],
        in_gguf=False,
    ),
    # The oracle's llama.cpp is older than this family.
    "qwen4_exp_text": Variant(
        "qwen4_exp_text",
        STREAMS,
        [{"output_gate_type": "silu"}, {"indexer_budget": 40}, {"eos_token_id": 220}, {"seed": 1}],
        in_llama_cpp=False,
    ),
    "qwen4_exp_text, uneven": Variant(
        "qwen4_exp_text", UNEVEN_STREAMS, [{"indexer_compress_ratio": 4}, {"eos_token_id": 68}], in_gguf=False
    ),
    "mixtral": Variant("mixtral", EXPERTS, [{"num_experts_per_tok": 3}]),
    "mixtral, window": Variant("mixtral", EXPERTS | {"sliding_window": 24}, [{"sliding_window": 25}], in_gguf=False),
    # llama.cpp's olmoe has a KV head for every head.
    "olmoe": Variant("olmoe", OLMO_EXPERTS | {"num_key_value_heads": 6}, [{"norm_topk_prob": True}]),
    "olmoe, clipped": Variant(
        "olmoe",
        OLMO_EXPERTS | {"clip_qkv": 1.2, "norm_topk_prob": True},
        [{"clip_qkv": None}, {"norm_topk_prob": False}],
        in_gguf=False,
    ),
    "glm4_moe": Variant(
        "glm4_moe",
        GLM | {"attention_bias": True, "use_qk_norm": True},
        [{"routed_scaling_factor": 1.0}, {"norm_topk_prob": False}, {"partial_rotary_factor": 1.0}],
    ),
    "glm4_moe, groups and no dense layer": Variant(
        "glm4_moe",
        GLM
        | {"n_group": 4, "topk_group": 2, "norm_topk_prob": False, "routed_scaling_factor": 0.7}
        | {"n_shared_experts": 2, "first_k_dense_replace": 0, "num_hidden_layers": 2},
        [{"topk_group": 4}, {"n_group": 2, "topk_group": 1}],
    ),
    "glm4_moe_lite": Variant("glm4_moe_lite", LATENT, [{"rope_interleave": False}]),
    "deepseek_v2": Variant(
        "deepseek_v2",
        LATENT | rope(DEEPSEEK_YARN) | {"first_k_dense_replace": 1},
        [rope(DEEPSEEK_YARN, mscale=1.0, mscale_all_dim=1.0)],
    ),
    "deepseek_v2, groups and plain queries": Variant(
        "deepseek_v2",
        LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
        [{"topk_method": "greedy"}],
        in_llama_cpp=False,
    ),
    "deepseek_v3": Variant(
        "deepseek_v3", LATENT | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}, [{"topk_group": 2}]
    ),
    "deepseek_v3, uneven": Variant(
        "deepseek_v3",
        LATENT
        | rope(DEEPSEEK_YARN, mscale=2.0)
        | {"q_lora_rank": 19, "kv_lora_rank": 37, "qk_nope_head_dim": 7, "qk_rope_head_dim": 6, "v_head_dim": 11}
        | {"first_k_dense_replace": 2, "rope_interleave": False, "attention_bias": True},
        [rope(DEEPSEEK_YARN)],
        in_gguf=False,
    ),
    "minimax_m2": Variant(
        "minimax_m2", EXPERTS | {"head_dim": 16, "rotary_dim": 8}, [{"rotary_dim": 16}, {"num_experts_per_tok": 3}]
    ),
    "granite": Variant("granite", MULTIPLIERS, [{name: 1.2 * value} for name, value in MULTIPLIERS.items()]),
    "granitemoe": Variant("granitemoe", MULTIPLIERS | EXPERTS, [{"num_experts_per_tok": 3}]),
    "granitemoehybrid": Variant(
        "granitemoehybrid", GRANITE_H | EXPERTS, [{"position_embedding_type": "rope"}, {"num_experts_per_tok": 3}]
    ),
    "granitemoehybrid, dense with RoPE": Variant(
        "granitemoehybrid",
        GRANITE_H | NO_EXPERTS | {"position_embedding_type": "rope", "mamba_n_groups": 3},
        [{"position_embedding_type": "nope"}],
    ),
    "nemotron_h": Variant(
        "nemotron_h", NEMOTRON_EXPERTS | {"hybrid_override_pattern": "MEM*E"}, [{"routed_scaling_factor": 1.0}]
    ),
    "nemotron_h, latent experts": Variant(
        "nemotron_h",
        NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 20},
        [{"routed_scaling_factor": 1.0}],
    ),
    "nemotron_h, dense": Variant(
        "nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M--*M"}, [{"mlp_hidden_act": "relu"}]
    ),
    "nemotron_h, uneven": Variant(
        "nemotron_h",
        NEMOTRON_EXPERTS
        | {"hybrid_override_pattern": "-M*E", "mamba_num_heads": 9, "mamba_head_dim": 37, "n_groups": 3}
        | {"ssm_state_size": 11, "conv_kernel": 3, "use_conv_bias": False, "use_bias": True, "mlp_bias": True}
        | {"time_step_limit": [0.3, 1.2], "mamba_hidden_act": "gelu", "n_group": 4, "topk_group": 2},
        [{"time_step_limit": [0.0, 1.2]}, {"time_step_limit": [0.3, 9.0]}, {"mamba_hidden_act": "silu"}],
        in_gguf=False,
    ),
    "lfm2": Variant("lfm2", LFM2 | {"block_multiple_of": 32}, [{"norm_eps": 0.01}]),
    "lfm2, biases and more taps": Variant(
        "lfm2",
        {"full_attn_idxs": [0], "conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False},
        in_gguf=False,
    ),
    "lfm2_moe": Variant("lfm2_moe", LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1}, [{"norm_topk_prob": False}]),
    "gemma3_text": Variant(
        "gemma3_text",
        GEMMA | gemma_rope() | {"final_logit_softcapping": 6.0},
        [
            {"final_logit_softcapping": None},
            {"sliding_window": 25},
            {"sliding_window_pattern": 7},
            gemma_rope(full=PLAIN_ROPE),
            gemma_rope(local=PLAIN_ROPE),
        ],
    ),
    "gemma3_text, own scale and layers": Variant(
        "gemma3_text",
        {"head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window": 24, "tie_word_embeddings": False}
        | {"layer_types": ["full_attention", "sliding_attention"]},
        [{"query_pre_attn_scalar": 16}, {"layer_types": None}],
        in_gguf=False,
    ),
    "gemma4_text": Variant(
        "gemma4_text",
        GEMMA4_E | {"final_logit_softcapping": 6.0},
        [{"final_logit_softcapping": None}, {"sliding_window": 25}, gemma_rope(full=PROPORTIONAL_ROPE)],
    ),
    "gemma4_text, experts": Variant(
        "gemma4_text", GEMMA4_EXPERTS | KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}, [{"top_k_experts": 3}]
    ),
    "gemma4_text, all at once and uneven": Variant(
        "gemma4_text",
        GEMMA4_EXPERTS
        | GEMMA4_E
        | KEYS_AS_VALUES
        | gemma_rope(full=PROPORTIONAL_ROPE | {"factor": 2.0, "partial_rotary_factor": 0.3})
        | {"head_dim": 10, "global_head_dim": 22, "hidden_size_per_layer_input": 13, "vocab_size_per_layer_input": 270}
        | {"attention_bias": True, "tie_word_embeddings": False},
        [gemma_rope(full=PROPORTIONAL_ROPE | {"partial_rotary_factor": 0.3})],
        in_gguf=False,
    ),
    "gemma4_unified_text": Variant("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES, [{"sliding_window": 25}]),
    "phi3": Variant("phi3", rope(PLAIN_ROPE, partial_rotary_factor=0.5), [rope(PLAIN_ROPE)]),
    "phi3, short factors": Variant(
        "phi3",
        rope(LONG_ROPE) | {"original_max_position_embeddings": 256, "max_position_embeddings": 2048},
        [rope(LONG_ROPE, short_factor=LONG_ROPE["long_factor"]), {"max_position_embeddings": 256}],
    ),
    "phi3, long factors": Variant(
        "phi3",
        rope(LONG_ROPE) | {"original_max_position_embeddings": 32},
        [rope(LONG_ROPE, long_factor=LONG_ROPE["short_factor"])],
    ),
    "phi3, window": Variant("phi3", {"sliding_window": 24}, [{"sliding_window": 25}], in_llama_cpp=False),
    "gpt_oss": Variant(
        "gpt_oss",
        GPT_OSS | rope(WHOLE_YARN) | {"max_position_embeddings": 808},
        [{"sliding_window": 25}, {"swiglu_limit": 100.0}, rope(WHOLE_YARN, attention_factor=1.0)],
    ),
    "gpt_oss, unrounded blend": Variant(
        "gpt_oss", GPT_OSS | rope(UNROUNDED_YARN), [rope(UNROUNDED_YARN, truncate=True)], in_llama_cpp=False
    ),
    "falcon": Variant("falcon", {}, [{"activation": "relu"}]),
    "falcon, two norms": Variant("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon, one norm and KV groups": Variant(
        "falcon", {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1}
    ),
    # transformers rounds ALiBi to BF16. With six heads every slope is a power of two, so nothing is lost.
    "falcon, sequential with ALiBi": Variant(
        "falcon",
        {"multi_query": False, "parallel_attn": False, "alibi": True, "bias": True},
        [{"alibi": False}],
        in_gguf=False,
    ),
    "opt": Variant("opt", {}, [{"activation_function": "gelu"}], in_gguf=False),
    "opt, post-norm and projected": Variant(
        "opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 40}, in_gguf=False
    ),
    "gpt2": Variant("gpt2", {}, [{"activation_function": "relu"}]),
}
ARCHITECTURES = [name for name, variant in VARIANTS.items() if name == variant.model_type]
IN_GGUF = [name for name, variant in VARIANTS.items() if variant.in_gguf]
