"""The sizes of published models, and GGUF files of those shapes with random weights, for timing.

`python published_shapes.py NAME LAYERS FILE [KEY=NUMBER...]` writes one, with its first LAYERS layers and those changes
to its config. Its types follow Q4_K_M's, or with `type=IQ2_XS` are all that one.
"""

import re
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf_conversion import convert
from gguf_files import ALWAYS_F32, Gguf, Stored, Type, store
from tiny_models import weights_of
from transformers import AutoConfig, AutoModelForCausalLM


def llama_sizes(layers: int, width: int, heads: int, kv_heads: int, neurons: int) -> dict:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    return dict(zip(names, (layers, width, heads, kv_heads, neurons), strict=True))


LARGE_GEMMA = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
LARGE_GEMMA |= {"sliding_window": 1024, "final_logit_softcapping": 30.0}
NEMOTRON = {"model_type": "nemotron_h", "max_position_embeddings": 262144}
QWEN = {"model_type": "qwen3_5_text", "max_position_embeddings": 262144}
QWEN_EXPERTS = QWEN | {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8}
SHAPES = {
    "smollm2-1.7b": llama_sizes(24, 2048, 32, 32, 8192)
    | {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True},
    "qwen3.5-0.8b": llama_sizes(24, 1024, 8, 2, 3584)
    | QWEN
    | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    "qwen3.5-9b": llama_sizes(32, 4096, 16, 4, 12288) | QWEN,
    "qwen3.6-27b": llama_sizes(64, 5120, 24, 4, 17408) | QWEN | {"linear_num_value_heads": 48},
    "qwen3.6-35b-a3b": llama_sizes(40, 2048, 16, 2, 512)
    | QWEN_EXPERTS
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "qwen3.5-122b-a10b": llama_sizes(48, 3072, 32, 2, 1024)
    | QWEN_EXPERTS
    | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024, "linear_num_value_heads": 64},
    "qwen3-next-80b": {"model_type": "qwen3_next"},
    "qwen3.8-flash-next": llama_sizes(48, 2560, 24, 2, 640)
    | {"model_type": "qwen4_exp_text", "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
    | {"linear_num_value_heads": 48, "ple_layer_ids": [2], "ple_embed_dim": 2560, "eos_token_id": 248044}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_compress_ratio": 4}
    | {"indexer_budget": 2048, "output_gate_type": "sigmoid", "partial_rotary_factor": 0.25},
    "gemma-4-e2b": llama_sizes(35, 1536, 8, 1, 6144)
    | {"model_type": "gemma4_text", "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    "gemma-4-e4b": llama_sizes(42, 2560, 8, 2, 10240) | {"model_type": "gemma4_text", "num_kv_shared_layers": 18},
    "gemma-4-12b": llama_sizes(48, 3840, 16, 8, 15360)
    | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma-4-26b-a4b": llama_sizes(30, 2816, 16, 8, 2112)
    | LARGE_GEMMA
    | {"num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704},
    "gemma-4-31b": llama_sizes(60, 5376, 32, 16, 21504) | LARGE_GEMMA | {"num_global_key_value_heads": 4},
    "nemotron-3-nano-4b": llama_sizes(42, 3136, 40, 8, 12544)
    | NEMOTRON
    | {"hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-"}
    | {"mamba_num_heads": 96, "mamba_head_dim": 80},
    "nemotron-3-nano-30b": llama_sizes(52, 2688, 32, 2, 1856)
    | NEMOTRON
    | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", "mamba_num_heads": 64}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "nemotron-3-super": llama_sizes(88, 4096, 32, 2, 2688)
    | NEMOTRON
    | {"hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME", "mamba_num_heads": 128}
    | {"n_routed_experts": 512, "num_experts_per_tok": 22, "routed_scaling_factor": 5.0, "moe_latent_size": 1024}
    | {"moe_intermediate_size": 2688, "moe_shared_expert_intermediate_size": 5376},
    "glm-4.7-flash": {"model_type": "glm4_moe_lite"},
    "deepseek-v2-lite": llama_sizes(27, 2048, 16, 16, 10944)
    | {"model_type": "deepseek_v2", "vocab_size": 102400, "q_lora_rank": None, "first_k_dense_replace": 1}
    | {"moe_intermediate_size": 1408, "num_experts_per_tok": 6},
    "deepseek-v3": {"model_type": "deepseek_v3"},
    "granite-4.0-h-tiny": llama_sizes(40, 1536, 12, 4, 512)
    | {"model_type": "granitemoehybrid", "vocab_size": 100352, "tie_word_embeddings": True}
    | {"layer_types": (["linear_attention"] * 5 + ["full_attention"] + ["linear_attention"] * 4) * 4}
    | {"mamba_n_heads": 48, "mamba_d_state": 128, "num_local_experts": 64, "num_experts_per_tok": 6},
    "lfm2-1.2b": llama_sizes(16, 2048, 32, 8, 12288) | {"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "lfm2-8b-a1b": llama_sizes(24, 2048, 32, 8, 7168)
    | {
        "model_type": "lfm2_moe",
        "layer_types": ["conv", "conv", "full_attention", "conv"] * 5 + ["conv", "full_attention", "conv", "conv"],
    },
}


def config_of(name: str, layers: int | None = None, **changes):
    settings = SHAPES[name] | changes
    if layers:
        settings |= {
            key: settings[key][:layers] for key in settings.keys() & {"layer_types", "hybrid_override_pattern"}
        }
        settings["num_hidden_layers"] = layers
    return AutoConfig.for_model(**settings)


def hollow_model(config):
    """Each tensor is a view of one number, so that its size costs no memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, tensor in weights_of(model):
        module, _, attribute = name.rpartition(".")
        view = torch.full((), -2.0 if attribute == "A_log" else 1.0).expand(tensor.shape)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        setattr(model.get_submodule(module), attribute, torch.nn.Parameter(view) if is_parameter else view)
    model.tie_weights()
    for table in (module for module in model.modules() if hasattr(module, "layer_multipliers")):
        table.layer_multipliers = 3 ** torch.arange(25, 25 + table.ngram_size)
        table.ngram_heads_offsets = torch.tensor(table.head_offsets)
        table.ngram_heads_vocab_sizes = torch.tensor(table.head_vocab_sizes)
    if getattr(model.model, "rotary_emb", None) is not None:
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model


def q4_k_m_type(name: str, inputs: int, tied: bool) -> Type:
    in_every_second_layer = name.startswith("blk.") and int(name.split(".")[1]) % 2 == 0
    finer = name == ("token_embd.weight" if tied else "output.weight")
    finer |= in_every_second_layer and (".attn_v." in name or ".ffn_down" in name)
    if inputs % 256 == 0:
        return Type.Q6_K if finer else Type.Q4_K
    return Type.Q8_0 if finer else Type.Q5_0


def random_tensor(name: str, shape: tuple[int, ...], kind: Type, random: np.random.Generator) -> np.ndarray | Stored:
    # Faint branches leave the residual close to the token's embedding, so that routers spread their choices.
    rms = shape[-1] ** -0.5 * (0.1 if re.search("ffn_down|ssm_out|attn_output|out_proj", name) else 1)
    if name.endswith(ALWAYS_F32):
        return random.normal(0, rms, shape)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rms = 1 if "token_embd" in name else rms
    if weights == 1:
        return store(random.normal(0, rms, shape), kind, random)
    blocks = store(random.normal(0, rms, (4096, weights)), kind, random).data
    picks = random.integers(len(blocks), size=np.prod(shape) // weights, dtype=np.uint16)
    return Stored(kind, blocks[picks].reshape(*shape[:-1], shape[-1] // weights * size))


def generate(name: str, layers: int, only_type: Type | None = None, **changes) -> Gguf:
    content, random = convert(hollow_model(config_of(name, layers, **changes))), np.random.default_rng(0)
    tied = "output.weight" not in content.tensors
    for tensor_name, tensor in content.tensors.items():
        if not isinstance(tensor, Stored) and tensor.ndim > 1:
            kind = q4_k_m_type(tensor_name, tensor.shape[-1], tied) if only_type is None else only_type
            content.tensors[tensor_name] = random_tensor(tensor_name, tensor.shape, kind, random)
    return content


if __name__ == "__main__":
    given = dict(change.split("=") for change in sys.argv[4:])
    only_type = Type[given.pop("type")] if "type" in given else None
    changes = {key: int(value) for key, value in given.items()}
    generate(sys.argv[1], int(sys.argv[2]), only_type, **changes).save(Path(sys.argv[3]))
