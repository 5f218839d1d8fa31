"""Gives a small model a block for multi-token prediction, laid out as its publisher and llama.cpp's converter do."""

import copy
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from cli import BINARY, TIMEOUT
from gguf_conversion import convert
from gguf_files import Gguf
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, save

# The projection, then the norms of the embedding, the hidden state and the output.
QWEN_NAMES = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
NEMOTRON_NAMES = ("layers.0.eh_proj", "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm")
DEEPSEEK_NAMES = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
GGUF_NAMES = ("eh_proj", "enorm", "hnorm", "shared_head_norm")


def draft_logits(hotrow, path: Path, mode: str, ids: list[int], env=None, assistant="") -> torch.Tensor:
    output, cache = hotrow.home / "draft logits", {"XDG_CACHE_HOME": str(hotrow.cache.parent)}
    command = [BINARY.parent / "draft_logits", path, mode, json.dumps(ids), output, assistant]
    subprocess.run(command, check=True, timeout=TIMEOUT, env=os.environ | cache | (env or {}))
    return torch.frombuffer(bytearray(output.read_bytes()), dtype=torch.float32).view(len(ids) - len(ids) // 2 + 1, -1)


@dataclass
class MtpBlock:
    """Its layers are the last of `donor`, a model of the same shape as the one that gets it."""

    donor: torch.nn.Module

    def __post_init__(self):
        config, random = self.donor.config, torch.Generator().manual_seed(7)
        self.is_qwen, self.is_nemotron = config.model_type.startswith("qwen"), config.model_type == "nemotron_h"
        self.first = config.num_hidden_layers
        self.donor_layers = range(self.first - (2 if self.is_nemotron else 1), self.first)
        width = config.hidden_size
        norms = 1 + 0.2 * torch.randn(3, width, generator=random)
        self.own = [0.1 * torch.randn(width, 2 * width, generator=random), *norms]

    def logits(self, model: torch.nn.Module, ids: list[int], drafted: int) -> torch.Tensor:
        """After each token from the second on. The last `drafted` go on from the block's own hidden states."""
        projection, embedding_norm, hidden_norm, final_norm = self.own
        block = copy.deepcopy(self.donor.model)
        block.layers = torch.nn.ModuleList(block.layers[layer] for layer in self.donor_layers)
        for key in ("layer_types", "layers_block_type"):
            if isinstance(vars(block.config).get(key), list):
                vars(block.config)[key] = vars(block.config)[key][self.donor_layers.start :]
        setattr(block, "norm_f" if self.is_nemotron else "norm", torch.nn.Identity())
        epsilon = getattr(model.config, "layer_norm_epsilon" if self.is_nemotron else "rms_norm_eps")

        def norm(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.rms_norm(values, weight.shape, weight, epsilon)

        tokens = torch.tensor(ids)
        with torch.no_grad():
            hidden = model.model(tokens[None, : -1 - drafted], use_cache=False).last_hidden_state[0]
            for _ in range(1 + drafted):
                embeddings = model.get_input_embeddings()(tokens[1 : 1 + len(hidden)])
                inputs = torch.cat([norm(embeddings, embedding_norm), norm(hidden, hidden_norm)], -1) @ projection.T
                outputs = norm(block(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0], final_norm)
                hidden = torch.cat([hidden, outputs[-1:]])
            return model.lm_head(outputs)

    def folder_tensors(self, scratch: Path) -> dict[str, torch.Tensor]:
        apart = self.is_qwen or self.is_nemotron
        prefix = "mtp." if apart else f"model.layers.{self.first}."
        names = QWEN_NAMES if self.is_qwen else NEMOTRON_NAMES if self.is_nemotron else DEEPSEEK_NAMES
        tensors = {
            f"{prefix}{name}.weight": values - int(self.is_qwen and values.ndim == 1)
            for name, values in zip(names, self.own, strict=True)
        }
        saved = load_file(save(self.donor, scratch) / "model.safetensors")
        for number, layer in enumerate(self.donor_layers):
            for name, values in saved.items():
                if inside := name.partition(f".layers.{layer}.")[2]:
                    tensors[prefix + (f"layers.{number}." if apart else "") + inside] = values.clone()
        if not apart:
            embedding = saved["model.embed_tokens.weight"]
            tensors |= {f"{prefix}{name}.weight": embedding.clone() for name in ("embed_tokens", "shared_head.head")}
        return tensors

    def add_to_folder(self, folder: Path) -> Path:
        weights = folder / "model.safetensors"
        save_file(load_file(weights) | self.folder_tensors(folder / "donor"), weights, {"format": "pt"})
        if not self.is_qwen:  # Qwen3-Next's config does not announce it
            edit_json(folder / "config.json", num_nextn_predict_layers=1)
        return folder

    def add_to_gguf(self, content: Gguf) -> Gguf:
        keys = {"block_count": self.first + 1, "nextn_predict_layers": 1}
        for key in ("attention.head_count_kv", "feed_forward_length") if self.is_nemotron else ():
            keys[key] = [*content.keys["{arch}." + key], max(content.keys["{arch}." + key])]
        prefix = f"blk.{self.first}."
        own = zip(GGUF_NAMES, self.own, strict=True)
        tensors = {f"{prefix}nextn.{name}.weight": values.numpy() for name, values in own}
        for layer in self.donor_layers:
            for name, values in convert(self.donor).tensors.items():
                if inside := name.partition(f"blk.{layer}.")[2]:
                    is_second_norm = prefix + inside in tensors  # Nemotron's two layers become one
                    tensors[prefix + ("post_attention_norm.weight" if is_second_norm else inside)] = values
        return Gguf(content.architecture, content.with_keys(keys).keys, content.tensors | tensors)

    def alone_in_gguf(self, content: Gguf) -> Gguf:
        """As the converter's --mtp writes it."""
        whole = self.add_to_gguf(content)
        kept = ("token_embd", "output.", "output_norm", f"blk.{self.first}.")
        return Gguf(whole.architecture, whole.keys, {n: t for n, t in whole.tensors.items() if n.startswith(kept)})


class StreamsBlock(MtpBlock):
    """Qwen3.8-Flash-Next's starts from all the streams, and ends with the donor's last mixer of them."""

    def __post_init__(self):
        super().__post_init__()
        self.streams = self.donor.config.hc_count
        noise = torch.randn(self.streams * self.donor.config.hidden_size, generator=torch.Generator().manual_seed(8))
        self.own[2] = 1 + 0.2 * noise

    def logits(self, model: torch.nn.Module, ids: list[int], drafted: int) -> torch.Tensor:
        projection, embedding_norm, hidden_norm, _ = self.own
        trunk, block = copy.deepcopy(model.model), copy.deepcopy(self.donor.model)
        trunk.hyper_connection_mixer = block.hyper_connection_mixer = torch.nn.Identity()
        block.layers = block.layers[-1:]
        block.layers[0].register_forward_pre_hook(lambda _, arguments: (inputs[None], *arguments[1:]))

        def norm(values: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.rms_norm(values, values.shape[-1:], eps=model.config.rms_norm_eps)

        tokens = torch.tensor(ids)
        with torch.no_grad():
            hidden = trunk(tokens[None, : -1 - drafted]).last_hidden_state[0]
            for _ in range(1 + drafted):
                following = tokens[1 : 1 + len(hidden)]
                streams = norm(hidden.view(len(hidden), self.streams, -1)) * hidden_norm.view(self.streams, -1)
                embeddings = norm(model.get_input_embeddings()(following)) * embedding_norm
                inputs = (torch.cat([embeddings[:, None].expand_as(streams), streams], -1) @ projection.T).flatten(1)
                outputs = block(following[None]).last_hidden_state[0]
                hidden = torch.cat([hidden, outputs[-1:]])
            return model.lm_head(self.donor.model.hyper_connection_mixer(outputs[None])[0])

    def folder_tensors(self, scratch: Path) -> dict[str, torch.Tensor]:
        tensors = super().folder_tensors(scratch)
        del tensors["mtp.norm.weight"]
        for name, half in zip(("embedding", "hidden"), tensors.pop("mtp.fc.weight").chunk(2, 1), strict=True):
            tensors[f"mtp.fc_{name}.weight"] = half.contiguous()
        mixer = self.donor.model.hyper_connection_mixer.state_dict()
        return tensors | {f"mtp.hyper_connection_mixer.{name}": values for name, values in mixer.items()}

    def add_to_gguf(self, content: Gguf) -> Gguf:
        whole, donors = super().add_to_gguf(content), convert(self.donor).tensors
        prefix, ratios = f"blk.{self.first}.nextn.", "attention.compress_ratios"
        del whole.tensors[prefix + "shared_head_norm.weight"]
        for part in ("norm", "down", "up"):
            whole.tensors[f"{prefix}hc_head_{part}.weight"] = donors[f"output_hc_{part}.weight"]
        return whole.with_keys({ratios: [*content.keys["{arch}." + ratios], self.donor.config.indexer_compress_ratio]})

    def alone_in_gguf(self, content: Gguf) -> Gguf:
        alone = super().alone_in_gguf(content)
        keys = {key: value for key, value in alone.keys.items() if ".ple." not in key}
        return Gguf(alone.architecture, keys, alone.tensors)
