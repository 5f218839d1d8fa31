"""Turns a transformers model into the keys and tensors that llama.cpp's converter gives it."""

import json
import math
from collections.abc import Iterator

import gguf
import numpy as np
from gguf_files import Gguf, Stored, Type
from tiny_models import byte_tokenizer, weights_of
from tokenizers import Tokenizer

ARCHITECTURES = {
    "mistral": "llama",
    "ministral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "qwen4_exp_text": "qwen4exp",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "lfm2_moe": "lfm2moe",
    **dict.fromkeys(["glm4_moe_lite", "deepseek_v2", "deepseek_v3"], "deepseek2"),
}
PERMUTED = (
    "llama",
    "mistral3",
    "smollm3",
    "arcee",
    "granite",
    "granitemoe",
    "granitehybrid",
    "nemotron_h",
    "nemotron_h_moe",
)
HYBRID = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp")
STREAM_MODULES = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn"}
STREAM_MODULES["hyper_connection_mixer"] = "output_hc"
STREAM_PARTS = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
STREAM_PARTS["block_inject_weight"] = "inject"
GEMMA4_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "layer_scalar": "layer_output_scale.weight",
}
SIGMOID = int(gguf.ExpertGatingFuncType.SIGMOID)
UNQUANTISED = ("ssm_a", "ssm_d", "ssm_norm.weight", "shortconv.conv.weight", "ple_conv1d.weight")
OPTIONAL_KEYS = {
    "attention.key_length": ("head_dim", int),
    "attention.value_length": ("head_dim", int),
    "expert_count": ("num_local_experts", int),
    "expert_used_count": ("num_experts_per_tok", int),
    "expert_feed_forward_length": ("moe_intermediate_size", int),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size", int),
    "expert_shared_count": ("n_shared_experts", int),
    "moe_latent_size": ("moe_latent_size", int),
    "expert_group_count": ("n_group", int),
    "expert_group_used_count": ("topk_group", int),
    "expert_weights_scale": ("routed_scaling_factor", float),
    "leading_dense_block_count": ("first_k_dense_replace", int),
    "attention.scale": ("attention_multiplier", float),
    "embedding_scale": ("embedding_multiplier", float),
    "residual_scale": ("residual_multiplier", float),
    "logit_scale": ("logits_scaling", float),
    "final_logit_softcapping": ("final_logit_softcapping", float),
}


def tokenizer_keys(tokenizer: Tokenizer, size: int, split="gpt-2") -> dict:
    """For a byte BPE tokenizer, padded to `size` tokens."""
    tokens = {number: text for text, number in tokenizer.get_vocab().items()}
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    if not merges:  # llama.cpp wants one; the byte 0xFF is in no UTF-8 text
        merges, tokens[len(tokens)] = ["ÿ ÿ"], "ÿÿ"
    types = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for number, token in tokenizer.get_added_tokens_decoder().items():
        types[number] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": split,
        "tokenizer.ggml.tokens": [tokens.get(number, f"[PAD{number}]") for number in range(size)],
        "tokenizer.ggml.token_type": [int(types.get(number, gguf.TokenType.UNUSED)) for number in range(size)],
        "tokenizer.ggml.merges": merges,
    }


def rope_of(config) -> dict:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def head_size(config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_keys(config) -> dict:
    rope = rope_of(config)
    keys = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys |= {f"rope.scaling.yarn_{beta}": float(rope[beta]) for beta in ("beta_fast", "beta_slow") if beta in rope}
    if "sliding_attention" in config.rope_parameters:
        keys["rope.freq_base_swa"] = float(config.rope_parameters["sliding_attention"]["rope_theta"])
    if "llama_4_scaling_beta" in rope:
        keys["attention.temperature_scale"] = float(rope["llama_4_scaling_beta"])
        keys["rope.scaling.yarn_log_multiplier"] = float(rope["mscale_all_dim"])
    if config.model_type in ("glm4_moe", "minimax_m2"):
        keys["rope.dimension_count"] = int(rope.get("partial_rotary_factor", 1) * head_size(config))
    if config.model_type == "phi3":
        original = config.original_max_position_embeddings
        keys["rope.scaling.original_context_length"] = original
        keys["rope.dimension_count"] = int(rope["partial_rotary_factor"] * head_size(config))
        if rope["rope_type"] == "longrope":
            keys["rope.scaling.attn_factor"] = math.log(config.max_position_embeddings, original) ** 0.5
    return keys


def delta_net_keys(config) -> dict:
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": [kind == "linear_attention" for kind in config.layer_types].index(False) + 1,
        "rope.dimension_count": int(rope_of(config)["partial_rotary_factor"] * head_size(config)),
        "rope.dimension_sections": [head_size(config) // 6] * 3 + [0],
    }


def gemma4_keys(config) -> dict:
    layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    windowed = [kind == "sliding_attention" for kind in config.layer_types]
    keys = {
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [
            config.intermediate_size * (2 if config.use_double_wide_mlp and mode == "reuse" else 1)
            for mode in config.kv_sharing_modes
        ],
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config.final_logit_softcapping or 0.0,
    }
    for suffix, layer in (("", layers[-1]), ("_swa", layers[windowed.index(True)])):
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys[key + suffix] = layer.head_dim
    if getattr(config, "enable_moe_block", False):
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    return keys | rope_keys(config)


def in_layers(config, value: int, *kinds: str) -> list[int]:
    return [value if kind in kinds else 0 for kind in config.layer_types]


def stream_keys(model) -> dict:
    config = model.config
    layer = config.ple_layer_ids[0] - 1
    table = model.model.layers[layer].ple.ple_embedding
    return {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": in_layers(config, config.indexer_compress_ratio, "indexed_attention"),
        "ple.layers": [layer],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": table.eos_token_id,
        "embedding_length_per_layer_input": table.ngram_embedding.embedding_dim,
        "ple.layer_multipliers": table.layer_multipliers.numpy().astype(np.uint64),
        "ple.head_offsets": table.ngram_heads_offsets.numpy().astype(np.uint64),
        "ple.head_vocab_sizes": table.ngram_heads_vocab_sizes.numpy().astype(np.uint64),
    }


def mamba_keys(model) -> dict:
    mixer = next(module for module in model.modules() if hasattr(module, "A_log"))
    return {
        "attention.head_count_kv": in_layers(model.config, model.config.num_key_value_heads, "full_attention"),
        "ssm.conv_kernel": mixer.conv_kernel_size,
        "ssm.state_size": mixer.ssm_state_size,
        "ssm.group_count": mixer.n_groups,
        "ssm.inner_size": mixer.intermediate_size,
        "ssm.time_step_rank": mixer.num_heads,
        "rope.scaling.finetuned": getattr(model.config, "position_embedding_type", None) == "rope",
    }


def nemotron_keys(config) -> dict:
    keys = {
        "attention.layer_norm_epsilon": config.layer_norm_epsilon,
        "attention.layer_norm_rms_epsilon": config.layer_norm_epsilon,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.hidden_size // config.num_attention_heads,
        "feed_forward_length": in_layers(config, config.intermediate_size, "mlp"),
    }
    if "moe" not in config.layer_types:
        return keys
    return (keys | optional_keys(config)) | {
        "feed_forward_length": in_layers(config, config.moe_intermediate_size, "moe"),
        "expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
        "expert_weights_norm": config.norm_topk_prob,
    }


def lfm2_keys(model) -> dict:
    config = model.config
    keys = {
        "attention.head_count_kv": in_layers(config, config.num_key_value_heads, "full_attention"),
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "feed_forward_length": model.model.layers[0].feed_forward.w1.out_features,
        "shortconv.l_cache": config.conv_L_cache,
    }
    if config.model_type == "lfm2_moe":
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        keys |= {"expert_feed_forward_length": config.moe_intermediate_size, "expert_gating_func": SIGMOID}
        keys["leading_dense_block_count"] = config.num_dense_layers
    return keys | rope_keys(config)


def latent_keys(config) -> dict:
    keys = {
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "leading_dense_block_count": getattr(config, "first_k_dense_replace", 1),
        "expert_count": config.n_routed_experts,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SOFTMAX) if config.model_type == "deepseek_v2" else SIGMOID,
        "vocab_size": config.vocab_size,
    }
    if config.q_lora_rank:
        keys["attention.q_lora_rank"] = config.q_lora_rank
    if "mscale_all_dim" in config.rope_parameters:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * config.rope_parameters["mscale_all_dim"]
    return keys


def optional_keys(config) -> dict:
    values = {key: (getattr(config, setting, None), kind) for key, (setting, kind) in OPTIONAL_KEYS.items()}
    return {key: kind(value) for key, (value, kind) in values.items() if value}


def model_keys(model, architecture: str) -> dict:
    config = model.config
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if architecture == "gemma4":
        return keys | gemma4_keys(config)
    if config.model_type == "nemotron_h":
        return keys | nemotron_keys(config) | mamba_keys(model)
    if architecture.startswith("lfm2"):
        return keys | lfm2_keys(model)
    if architecture != "gpt2":
        keys["attention.head_count_kv"] = config.num_key_value_heads
    if architecture == "falcon":
        keys["tensor_data_layout"] = "jploski"
    if architecture in ("falcon", "gpt2"):
        width = config.ffn_hidden_size if architecture == "falcon" else config.n_inner or 4 * config.hidden_size
        return keys | {"feed_forward_length": width, "attention.layer_norm_epsilon": config.layer_norm_epsilon}
    keys["attention.layer_norm_rms_epsilon"] = config.rms_norm_eps
    if architecture not in ("qwen35moe", "qwen4exp"):
        keys["feed_forward_length"] = config.intermediate_size
    keys |= optional_keys(config)
    if architecture == "deepseek2":
        keys |= latent_keys(config)
    if architecture == "granitehybrid":
        keys |= mamba_keys(model) | {"expert_shared_feed_forward_length": config.shared_intermediate_size}
    if architecture in PERMUTED:
        keys |= {"vocab_size": config.vocab_size, "rope.dimension_count": head_size(config)}
    if architecture in ("gemma3", "phi3", "gpt-oss"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    if architecture in ("gpt-oss", "minimax-m2"):
        keys["expert_feed_forward_length"] = config.intermediate_size
    if architecture in ("glm4moe", "minimax-m2"):
        keys["expert_gating_func"] = SIGMOID
    if architecture == "glm4moe":
        keys["expert_weights_norm"] = config.norm_topk_prob
    if architecture in HYBRID:
        keys |= delta_net_keys(config)
    if architecture in ("qwen35moe", "qwen3next", "qwen4exp"):
        keys["expert_count"] = config.num_experts
    if architecture == "qwen4exp":
        keys |= stream_keys(model)
    return keys | rope_keys(config)


def rope_tensors(model) -> dict[str, np.ndarray]:
    rope = rope_of(model.config)
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        return {"rope_freqs.weight": rope["rope_theta"] ** -np.linspace(0, 1, len(scaled), endpoint=False) / scaled}
    if rope.get("rope_type") == "proportional":
        return {"rope_freqs.weight": np.where(model.model.rotary_emb.full_attention_inv_freq.numpy() > 0, 1, 1e30)}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{length}.weight": np.array(rope[f"{length}_factor"]) for length in ("long", "short")}
    return {}


def pair_halves(rows: np.ndarray, size: int) -> np.ndarray:
    """Within each head of `size` rows, puts row i + size/2 right after row i."""
    return rows.reshape(-1, 2, size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def ungroup(rows: np.ndarray, config) -> np.ndarray:
    """Falcon's rows come as the queries, key and value of each KV head; GGUF has all queries, all keys, all values."""
    groups = rows.reshape(config.num_key_value_heads, -1, rows.shape[1])
    parts = np.split(groups, [-2 * head_size(config), -head_size(config)], axis=1)
    return np.concatenate([part.reshape(-1, rows.shape[1]) for part in parts])


def expert_tensors(name: str, tensor: np.ndarray, interleaved: bool) -> Iterator[tuple[str, np.ndarray]]:
    kind = "bias" if name.endswith("bias") else "weight"
    if interleaved and kind == "weight":
        tensor = tensor.swapaxes(1, 2)
    if "down_proj" in name:
        yield f"ffn_down_exps.{kind}", tensor
    elif name.endswith(".up_proj"):
        yield "ffn_up_exps.weight", tensor
    else:
        gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if interleaved else np.split(tensor, 2, axis=1)
        yield from [(f"ffn_gate_exps.{kind}", gate), (f"ffn_up_exps.{kind}", up)]


def tile_value_heads(rows: np.ndarray, config) -> np.ndarray:
    """A folder has the value heads of each key head together. GGUF has the first of each, then the second."""
    sharing = config.linear_num_value_heads // config.linear_num_key_heads
    return rows.reshape(config.linear_num_key_heads, sharing, -1).swapaxes(0, 1).reshape(rows.shape)


def delta_net_tensors(name: str, tensor: np.ndarray, config) -> Iterator[tuple[str, np.ndarray]]:
    def tiled(rows: np.ndarray, first=0) -> np.ndarray:
        if config.model_type == "qwen3_next":
            return rows
        return np.concatenate([rows[:first], tile_value_heads(rows[first:], config)])

    first_value = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    match name.removesuffix(".weight"):
        case "in_proj_qkvz":
            key, values = config.linear_key_head_dim, (len(tensor) - first_value) // 2 // config.linear_num_key_heads
            groups = tensor.reshape(config.linear_num_key_heads, -1, tensor.shape[1])
            *qkv, z = (np.concatenate(part) for part in np.split(groups, [key, 2 * key, 2 * key + values], axis=1))
            yield from [("attn_qkv.weight", np.concatenate(qkv)), ("attn_gate.weight", z)]
        case "in_proj_ba":
            yield "ssm_ba.weight", tensor
        case "in_proj_qkv":
            yield "attn_qkv.weight", tiled(tensor, first_value)
        case "in_proj_z":
            yield "attn_gate.weight", tiled(tensor)
        case "in_proj_b":
            yield "ssm_beta.weight", tiled(tensor)
        case "in_proj_a":
            yield "ssm_alpha.weight", tiled(tensor)
        case "conv1d":
            yield "ssm_conv1d.weight", tiled(tensor[:, 0], first_value)
        case "A_log":
            yield "ssm_a", tiled(-np.exp(tensor))
        case "dt_bias":
            yield "ssm_dt.bias", tiled(tensor)
        case "norm":
            yield "ssm_norm.weight", tensor
        case "out_proj":
            yield "ssm_out.weight", np.ascontiguousarray(tiled(tensor.T).T)


def mamba_tensor(name: str, tensor: np.ndarray, groups: int) -> tuple[str, np.ndarray]:
    match name:
        case "A_log":
            return "ssm_a", -np.exp(tensor)[:, None]
        case "D":
            return "ssm_d", tensor[:, None]
        case "dt_bias":
            return "ssm_dt.bias", tensor
        case "norm.weight":
            return "ssm_norm.weight", tensor.reshape(groups, -1)
    return "ssm_" + name.replace("_proj", ""), tensor.squeeze()


def granite_ffn_tensors(name: str, tensor: np.ndarray, config) -> Iterator[tuple[str, np.ndarray]]:
    parts = ["gate", "up"] if "input_linear" in name else ["down"]
    for part, rows in zip(parts, np.split(tensor, len(parts)), strict=True):
        yield f"ffn_{part}{'_shexp' if config.num_local_experts else ''}.weight", rows


def own_layer_tensors(model, name: str, tensor: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Those that are not just renamed as the gguf package says; or none. `name` is in a layer, or in none."""
    config, inside = model.config, name.split(".", 3)[-1]
    if config.model_type.startswith("gemma4") and inside in GEMMA4_NAMES:
        return [(GEMMA4_NAMES[inside], tensor)]
    if ".experts." in name:
        return list(expert_tensors(name, tensor, interleaved=config.model_type == "gpt_oss"))
    if name.endswith(("e_score_correction_bias", "expert_bias")):
        return [("exp_probs_b.bias", tensor)]
    if inside == "self_attn.kv_b_proj.weight":
        heads = tensor.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
        keys, values = np.split(heads, [config.qk_nope_head_dim], axis=1)
        return [("attn_k_b.weight", keys.swapaxes(1, 2)), ("attn_v_b.weight", values)]
    module, _, rest = inside.partition(".")
    if module == "linear_attn":
        return list(delta_net_tensors(rest, tensor, config))
    if module == "shared_mlp":
        return list(granite_ffn_tensors(rest, tensor, config))
    if module in ("mamba", "mixer") and hasattr(mixer := model.get_submodule(name.removesuffix("." + rest)), "A_log"):
        return [mamba_tensor(rest, tensor, mixer.n_groups)]
    return [("shortconv.conv.weight", tensor[:, 0])] if inside == "conv.conv.weight" else []


def stream_tensors(name: str, tensor: np.ndarray, config) -> list[tuple[str, np.ndarray]]:
    """Those of Qwen3.8-Flash-Next that Qwen3.5 lacks, by their full names; or none."""
    block = f"blk.{name.split('.')[2]}." if ".layers." in name else ""
    module, part = ["", *name.split(".")][-3:-1]
    tensor = tensor + 1 if "norm" in part else tensor
    if module in STREAM_MODULES:
        return [(f"{block}{STREAM_MODULES[module]}_{STREAM_PARTS[part]}.weight", tensor)]
    if module == "ple":
        return [(f"{block}ple_{part.removesuffix('_proj')}.weight", tensor.squeeze())]
    if part == "index_qk_proj":
        queries, key = np.split(tensor, [-config.indexer_head_dim])
        return [(f"{block}indexer.q_proj.weight", queries), (f"{block}indexer.k_proj.weight", key)]
    if module == "indexer":
        return [(f"{block}indexer.{part[0]}_norm.weight", tensor)]
    return [("per_layer_token_embd.weight", tensor)] if part == "ngram_embedding" else []


def model_tensors(model, architecture: str) -> Iterator[tuple[str, np.ndarray]]:
    config = model.config
    named_as = "qwen35moe" if architecture == "qwen4exp" else architecture  # which the gguf package lacks
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == named_as)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, parameter in weights_of(model):
        tensor = parameter.detach().float().numpy()
        if architecture == "qwen4exp" and (own := stream_tensors(name, tensor, config)):
            yield from own
            continue
        if own := own_layer_tensors(model, name, tensor):
            yield from ((f"blk.{name.split('.')[2]}.{part}", values) for part, values in own)
            continue
        if architecture in PERMUTED and (".q_proj." in name or ".k_proj." in name):
            tensor = pair_halves(tensor, head_size(config))
        elif architecture in ("gemma3", *HYBRID) and name.endswith("norm.weight"):
            tensor = tensor + 1
        elif architecture == "falcon" and "query_key_value" in name:
            tensor = ungroup(tensor, config)
        elif architecture == "gpt2" and ".c_" in name:
            tensor = tensor.T
        known = name.replace(".sinks", ".sinks.weight").replace("moe.router.", "moe.router.layer.")
        if config.model_type == "nemotron_h":
            known = known.replace("model.", "backbone.")
        elif architecture == "glm4moe":  # which names the FFN's norm as transformers does
            known = known.replace("post_attention_layernorm", "post_self_attn_layernorm")
        yield names.get_name(known, try_suffixes=(".weight", ".bias")), tensor


def convert(model, tokenizer: Tokenizer | None = None) -> Gguf:
    """`convert(make_model("qwen3")).with_types(Type.F16).save(path)` writes a small model with the byte tokenizer."""
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    if architecture == "nemotron_h" and "moe" in model.config.layer_types:
        architecture = "nemotron_h_moe"
    keys = {"{arch}." + key: value for key, value in model_keys(model, architecture).items()}
    keys |= tokenizer_keys(tokenizer or byte_tokenizer(), model.config.vocab_size)
    tensors = rope_tensors(model) | dict(model_tensors(model, architecture))
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name.endswith(UNQUANTISED):
            tensors[name] = Stored(Type.F32, np.ascontiguousarray(tensor))
    return Gguf(architecture, keys, tensors)
