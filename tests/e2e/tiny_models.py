"""Small random models, saved by transformers."""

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
}


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def save_model(folder: Path, model_type="llama", dtype=torch.bfloat16, seed=0, saving=None, **settings) -> Path:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(SHAPE | settings)))
    random = torch.Generator().manual_seed(seed)
    # The usual initialisation is so small that every token is about equally likely, whatever the layers compute.
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if parameter.ndim == 1:
            parameter.data = 0.3 * noise + ("norm" in name)
        else:
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1
            parameter.data = gain * noise / parameter.shape[-1] ** 0.5
    model.to(dtype).save_pretrained(folder, **(saving or {}))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path: Path, **entries) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))
