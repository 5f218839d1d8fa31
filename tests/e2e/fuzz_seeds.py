"""Writes small valid inputs for the fuzz targets: fuzz_seeds.py FOLDER fills FOLDER/TARGET/."""

import io
import itertools
import json
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from chat_seeds import chat_seeds, gbnf_seeds, request_seeds, schema_seeds, template_seeds
from cli import Hotrow
from eight_bit_files import FP8, INT8, write_copies
from gguf_conversion import convert
from gguf_files import BLOCK_TYPES, FLOAT_TYPES, NEWER_TYPES, Type
from mtp_files import MtpBlock
from powerinfer_files import make_powerinfer
from safetensors.torch import load_file, save, save_file
from tiny_models import SHAPE, edit_json, make_model
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from variants import IN_GGUF, VARIANTS

SEPARATOR, WEIGHTS = b"<<FILE>>", b"<<WEIGHTS>>"  # as in tests/fuzz/targets.h
SMALL = SHAPE | {"num_hidden_layers": 1, "hidden_size": 72, "intermediate_size": 32, "vocab_size": 20}
VOCABULARY = ["<unk>", "<s>", "</s>", "<0x0A>", "<0x0D>", "▁", "Ġ", "T", "h", "e", "a", "1", "he", "The", "▁a", "Ġa"]
MERGES = [("h", "e"), ("T", "he"), ("▁", "a"), ("Ġ", "a")]
IDS = {token: index for index, token in enumerate(VOCABULARY)}


def small_tokenizers() -> Iterator[Tokenizer]:
    pieces = Tokenizer(models.BPE(IDS, MERGES, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    pieces.decoder = decoders.Sequence(steps)
    pieces.add_special_tokens(["<s>", "</s>"])
    pieces.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    yield pieces
    pieces.normalizer = normalizers.NFKD()
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    yield pieces
    words = Tokenizer(models.BPE(IDS, MERGES, ignore_merges=True))
    words.normalizer, words.decoder = normalizers.NFC(), decoders.ByteLevel()
    steps = [pre_tokenizers.Punctuation("contiguous"), pre_tokenizers.Split(Regex(r" ?\p{L}+|\s+(?!\S)"), "isolated")]
    words.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.Digits(), pre_tokenizers.ByteLevel()])
    words.add_tokens([AddedToken("<|end|>", lstrip=True, rstrip=True), AddedToken("quick", single_word=True)])
    yield words


def tokenizer_seeds(_: Path) -> Iterator[list[bytes]]:
    for tokenizer in small_tokenizers():
        yield [tokenizer.to_str().encode()]
    merges = "\n".join(["#version: 0.2", *map(" ".join, MERGES)])
    for config in [
        {"add_bos_token": True, "bos_token": {"content": "<s>", "lstrip": True}, "extra_special_tokens": ["</s>"]},
        {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {"20": {"content": "<|end|>", "special": True}}},
    ]:
        yield [json.dumps(IDS).encode(), merges.encode(), json.dumps(config).encode()]


def torch_seeds(_: Path) -> Iterator[list[bytes]]:
    for dtype in [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64]:
        saved = io.BytesIO()
        torch.save(torch.arange(9).to(dtype)[1::2], saved)
        yield [saved.getvalue()]
        with zipfile.ZipFile(saved) as archive:
            yield [archive.read("archive/data.pkl"), archive.read("archive/data/0")]


SMALLER = dict.fromkeys(["moe_intermediate_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"], 8)
SMALLER |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": SMALL["vocab_size"]}
SMALLER |= dict.fromkeys(["hc_lowrank", "indexer_n_heads", "linear_key_head_dim", "linear_value_head_dim"], 2)
SMALLER |= {"ple_embed_dim": 12, "ngram_vocab_size_base": 2, "eos_token_id": 2, "shared_expert_intermediate_size": 8}


def small_settings(name: str) -> dict:
    settings = VARIANTS[name].settings | {"intermediate_size": 32}
    settings |= {key: size for key, size in SMALLER.items() if settings.get(key)}
    if settings.keys() & {"head_dim", "mamba_n_heads", "kv_lora_rank"}:
        settings["hidden_size"] = 24
    if "full_attention_interval" in settings or "full_attn_idxs" in settings:
        settings["num_hidden_layers"] = 2
    if "layer_types" in settings:
        settings["num_hidden_layers"] = len(settings["layer_types"])
    return settings


def small_models(names) -> Iterator:
    return (make_model(VARIANTS[name].model_type, **(SMALL | small_settings(name))) for name in names)


WITH_MTP = ["qwen3_5_text", "deepseek_v3", "nemotron_h, latent experts"]  # one for each layout in folders


def block_model(model_type: str, **settings):
    """Its rows are whole blocks of 32."""
    return make_model(model_type, **(SMALL | {"hidden_size": 32, "num_attention_heads": 2} | settings))


def gguf_header(path: Path) -> bytes:
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset] + WEIGHTS


def gguf_seeds(scratch: Path) -> Iterator[list[bytes]]:
    path, (_, _, words) = scratch / "m.gguf", small_tokenizers()
    llama = convert(block_model("llama"), words)
    llama.with_types(Type.Q4_0).save(scratch / "split.gguf", tensors_per_part=len(llama.tensors) - 2)
    yield [gguf_header(part) for part in sorted(scratch.glob("split-*"))]
    for architecture in ["llama", "bamboo", "falcon", "opt"]:
        model = make_powerinfer(architecture, Type.Q4_0, layers=1, width=32, neurons=32, threshold=0.5)
        yield [b"PWRI" + gguf_header(model.save(path))[4:]]
    llama.keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [-1.0] * SMALL["vocab_size"]}
    yield [llama.with_types(Type.Q4_0).save(path, alignment=8, version=2).read_bytes()]
    kinds = itertools.cycle(FLOAT_TYPES + BLOCK_TYPES + NEWER_TYPES)
    wide = convert(
        block_model(
            "qwen3_moe", hidden_size=256, head_dim=8, moe_intermediate_size=32, num_experts=2, num_experts_per_tok=1
        ),
        words,
    )
    header_bytes = gguf.GGUFReader(wide.save(path)).data_offset  # the reader does not know the newer types
    for _ in range(5):
        typed = wide.with_types(lambda name: next(kinds) if wide.tensors[name].shape[-1] == 256 else Type.F16)
        yield [typed.save(path).read_bytes()[:header_bytes] + WEIGHTS]
    for name, count in [("blk.0.attn_q", 1), ("blk.0.ffn_up_exps", 2)]:
        wide.tensors |= {f"{name}.{scale}": np.ones(count, np.float32) for scale in ("scale", "input_scale")}
    yield [gguf_header(wide.with_types(Type.F16).save(path))]
    rules = itertools.cycle(["gpt-2", "llama-bpe", "qwen2", "falcon", "gpt-4o", "smollm"])
    for source in small_models(IN_GGUF):
        model = convert(source, words)
        model.keys |= {
            "tokenizer.ggml.pre": next(rules),
            "tokenizer.ggml.bos_token_id": 1,
            "tokenizer.chat_template": "a",
        }
        yield [gguf_header(model.with_types(Type.F16).save(path))]
    for source in small_models(WITH_MTP):
        yield [gguf_header(MtpBlock(source).add_to_gguf(convert(source, words)).with_types(Type.F16).save(path))]


def safetensors_header(path: Path) -> bytes:
    content = path.read_bytes()
    return content[: 8 + int.from_bytes(content[:8], "little")] + WEIGHTS


def folder_seeds(scratch: Path) -> Iterator[list[bytes]]:
    def config() -> bytes:
        return json.dumps(json.loads((scratch / "config.json").read_text()), separators=(",", ":")).encode()

    weights = scratch / "model.safetensors"
    block_model("llama", hidden_size=4, intermediate_size=4).half().save_pretrained(scratch)
    yield [config(), weights.read_bytes(), b'{"eos_token_id": [1, 2]}']
    tensors = load_file(weights)
    shards = {name: f"{'ab'[number % 2]}.safetensors" for number, name in enumerate(tensors)}
    parts = [save({name: tensors[name] for name in list(tensors)[first::2]}) for first in (0, 1)]
    yield [config(), b"", b"", json.dumps({"weight_map": shards}).encode(), *parts]

    for form in [("fp8", FP8, "block"), ("compressed-tensors", FP8, "tensor"), ("compressed-tensors", INT8, "channel")]:
        with tempfile.TemporaryDirectory() as copies:
            small, _ = write_copies(scratch, Path(copies), *form)
            yield [(small / "config.json").read_bytes(), safetensors_header(small / "model.safetensors")]

    block_model("gpt_oss", head_dim=8, num_local_experts=2, num_experts_per_tok=1).half().save_pretrained(scratch)
    tensors = load_file(weights)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        shape = (2, tensors.pop(name).shape[2], 1)
        tensors[f"{name}_blocks"] = torch.zeros(*shape, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.zeros(*shape, dtype=torch.uint8)
    save_file(tensors, weights)
    edit_json(scratch / "config.json", quantization_config={"quant_method": "mxfp4"})
    yield [config(), safetensors_header(weights)]
    for model in small_models(VARIANTS):
        model.half().save_pretrained(scratch)
        has_hash = hasattr(model.config, "ple_layer_ids")  # filler would not pass for its integers
        yield [config(), weights.read_bytes() if has_hash else safetensors_header(weights)]
    for model in small_models(WITH_MTP):
        model.half().save_pretrained(scratch)
        MtpBlock(model).add_to_folder(scratch)
        yield [config(), safetensors_header(weights)]


def packed_seeds(scratch: Path) -> Iterator[list[bytes]]:
    tokenizer, target = next(small_tokenizers()), scratch / "m.hotrow"

    def pack(source: Path) -> list[bytes]:
        Hotrow(scratch)("pack", "-m", source, "-o", target, "--max-kl", 0.5, "-t", 1)
        return [target.read_bytes()]

    tiny = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 32}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 4}
    for model_type, settings in {
        "llama": {},
        "gemma4_text": {
            "head_dim": 4,
            "global_head_dim": 8,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 20,
        },
        "deepseek_v3": SMALLER | {"qk_rope_head_dim": 4},
        "gpt_oss": experts,
        "qwen4_exp_text": small_settings("qwen4_exp_text") | {"hidden_size": 8, "head_dim": 8, "num_experts": 2},
        "opt": {"word_embed_proj_dim": 4},
        "gemma3_text": {"head_dim": 4},
    }.items():
        model = block_model(model_type, **(tiny | settings))
        model.save_pretrained(scratch / model_type)
        tokenizer.save(str(scratch / model_type / "tokenizer.json"), pretty=False)
        yield pack(scratch / model_type)
    yield pack(convert(block_model("llama", **tiny), tokenizer).save(scratch / "m.gguf"))
    sizes = {"moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 8, "n_routed_experts": 2, "head_dim": 4}
    latent = block_model("nemotron_h", **tiny, **sizes, hybrid_override_pattern="*E", moe_latent_size=4)
    latent.save_pretrained(scratch / "latent")
    tokenizer.save(str(scratch / "latent" / "tokenizer.json"), pretty=False)
    yield pack(MtpBlock(latent).add_to_folder(scratch / "latent"))


TARGETS = {
    "gguf": gguf_seeds,
    "folder": folder_seeds,
    "packed": packed_seeds,
    "tokenizer": tokenizer_seeds,
    "torch": torch_seeds,
    "template": template_seeds,
    "schema": schema_seeds,
    "chat": chat_seeds,
    "gbnf": gbnf_seeds,
    "request": request_seeds,
}


def write_seeds(target: str, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    with tempfile.TemporaryDirectory() as scratch:
        for number, files in enumerate(TARGETS[target](Path(scratch))):
            paths.append(folder / f"seed-{number}")
            paths[-1].write_bytes(SEPARATOR.join(files))
    return paths


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for name in TARGETS:
        write_seeds(name, Path(sys.argv[1]) / name)
