"""Small random models, saved by transformers."""

import copy
import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 259,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
OTHER_NAMES = {
    "falcon": {"intermediate_size": "ffn_hidden_size", "num_key_value_heads": None},
    "opt": {"intermediate_size": "ffn_dim", "num_key_value_heads": None},
    "gpt2": {"intermediate_size": "n_inner", "num_key_value_heads": None},
    "nemotron_h": {"num_hidden_layers": None},
}


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def random_weights(model_type: str, name: str, noise: torch.Tensor) -> torch.Tensor:
    """The usual initialisation is so small that every token is about equally likely, whatever the layers compute."""
    if name.endswith("sinks"):
        return 2 + noise
    if name.endswith("A_log"):  # heads that remember a few tokens, and heads that remember all
        return noise - 2
    if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
        return (1 + 0.2 * noise) * (8 if "router.scale" in name else 1)
    if model_type.startswith("gemma4") and "q_norm" in name:  # the scores have no other scale
        return 0.25 + 0.08 * noise
    if noise.ndim == 1 or name.endswith("bias"):
        adds_one = model_type.startswith(("gemma3", "qwen3_5", "qwen3_next", "qwen4")) and "linear_attn" not in name
        is_scale = ("norm" in name or ".ln_" in name) and name.endswith("weight") and not adds_one
        return 0.3 * noise + is_scale
    if model_type == "gpt_oss" and "experts" in name:  # stored by input; large enough to reach the clamp at 7
        return (4 if "gate_up" in name else 0.1) * noise / noise.shape[-2] ** 0.5
    if model_type == "gpt2" and ".c_" in name:  # stored by input
        return noise / noise.shape[0] ** 0.5
    # A recurrent mixer's outputs are far larger than attention's averages.
    if any(mixer + ".out_proj" in name for mixer in ("linear_attn", "mamba", "mixer", "conv")):
        return 0.5 * noise / noise.shape[-1] ** 0.5
    if "input_mix" in name or "block_inject" in name:  # their outputs are divided by the number of streams
        return 3 * noise / noise.shape[-1] ** 0.5
    gain = 2 if any(part in name for part in ("embed", "lm_head", "wte", "wpe")) else 1
    return gain * noise / noise.shape[-1] ** 0.5


def weights_of(model) -> list[tuple[str, torch.Tensor]]:
    """Without a tied head. A router's selection bias is a buffer, as is a layer's scale."""
    kinds = ("e_score_correction_bias", "expert_bias", "layer_scalar")
    return [*model.named_parameters(), *(entry for entry in model.named_buffers() if entry[0].endswith(kinds))]


def make_model(model_type="llama", seed=0, shape=SHAPE, **settings):
    """Settings have llama's names, where the architecture has such a setting."""
    names = OTHER_NAMES.get(model_type, {})
    settings = {names.get(key, key): value for key, value in copy.deepcopy(shape | settings).items()}
    settings.pop(None, None)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    random = torch.Generator().manual_seed(seed)
    for name, parameter in weights_of(model):
        parameter.data = random_weights(model_type, name, torch.randn(parameter.shape, generator=random))
    return model.eval()


def save(model, folder: Path, **saving) -> Path:
    model.save_pretrained(folder, **saving)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def save_model(folder: Path, model_type="llama", dtype=torch.bfloat16, seed=0, saving=None, **settings) -> Path:
    return save(make_model(model_type, seed, **settings).to(dtype), folder, **(saving or {}))


def edit_json(path: Path, **entries) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))
