"""Qwen3.8-Flash-Next: indexed attention over long texts, the layouts of its files, and its table on disk."""

import json
import os

import numpy as np
import pytest
import torch
from gguf_conversion import convert
from gguf_files import Type
from logits import MAX_KL, first_tokens, hotrow_logits, mean_kl, token_kl, transformers_logits
from safetensors.torch import load_file, save_file
from tiny_models import byte_tokenizer, edit_json, save
from variants import CONTEXT, VARIANTS

FLASH_NEXT = VARIANTS["qwen4_exp_text"]
TABLE = "model.layers.0.ple.ple_embedding."


def test_indexed_attention_matches_with_a_budget_of_several_pages(hotrow, tmp_path, texts):
    context = 1100
    ids = first_tokens(byte_tokenizer(), texts["prose"], context)
    model, dense = (FLASH_NEXT.model(indexer_budget=size, max_position_embeddings=context) for size in (324, context))
    expected = transformers_logits(model, ids)
    assert mean_kl(expected, transformers_logits(dense, ids)) > 3 * MAX_KL
    save(model, tmp_path)
    for flags in (["-b", 1, "-t", 2], ["-b", 7], ["-b", 333, "--isa", "scalar"], ["--prefill"]):
        assert mean_kl(expected, hotrow_logits(hotrow, tmp_path, texts["prose"], context, "--exact", *flags)[0]) < 1e-6


def test_a_gguf_matches_with_merged_tensors(assert_matches, tmp_path):
    model = FLASH_NEXT.model()
    content = convert(model)
    merged = {"blk.1.attn_qkv": ["blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_v"]}
    for stem in ("blk.0.hc_attn_", "blk.1.hc_attn_", "blk.1.hc_ffn_"):
        merged[stem + "down_inject"] = [stem + "down", stem + "inject"]
    for name, parts in merged.items():
        content.tensors[f"{name}.weight"] = np.concatenate([content.tensors.pop(f"{part}.weight") for part in parts])
    assert_matches(content.save(tmp_path / "model.gguf", tensors_per_part=20), model)


def test_a_table_matches_as_one_tensor(assert_matches, tmp_path):
    model = FLASH_NEXT.model()
    assert TABLE + "ngram_embedding.weight" in load_file(
        save(model, tmp_path, save_original_format=False) / "model.safetensors"
    )
    assert_matches(tmp_path, model)


def test_a_table_in_fp8_matches_and_packs_beside_an_older_name_for_its_attention(
    assert_matches, hotrow, tmp_path, texts, ids
):
    model, scale = FLASH_NEXT.model(), torch.tensor([2**-7], dtype=torch.bfloat16)
    table = model.get_submodule(TABLE + "ngram_embedding").weight
    table.data = (table.data / scale).to(torch.float8_e4m3fn).float() * scale
    weights = save(model, tmp_path) / "model.safetensors"
    tensors = load_file(weights)
    tensors |= {name: (rows / scale).to(torch.float8_e4m3fn) for name, rows in tensors.items() if "shard_" in name}
    save_file(tensors | {TABLE + "ngram_embedding.weight_scale": scale}, weights)
    edit_json(tmp_path / "config.json", layer_types=["linear_attention", "qwen_sparse_attention"])
    assert_matches(tmp_path, model)
    hotrow("pack", "-m", tmp_path, "--bits", 16, "-o", tmp_path / "model.hotrow")
    actual, _ = hotrow_logits(hotrow, tmp_path / "model.hotrow", texts["prose"], CONTEXT, "--prefill")
    assert token_kl(transformers_logits(model, ids), actual).median() < 0.03


def test_a_pack_of_a_gguf_keeps_its_table_and_hash(hotrow, tmp_path, texts):
    content = convert(FLASH_NEXT.model()).with_types(lambda name: Type.IQ4_NL if "per_layer" in name else Type.F32)
    source, path = content.save(tmp_path / "model.gguf"), tmp_path / "model.hotrow"
    hotrow("pack", "-m", source, "--bits", 16, "-o", path)
    assert content.tensors["per_layer_token_embd.weight"].data.tobytes() in path.read_bytes()
    expected, actual = (hotrow_logits(hotrow, file, texts["prose"], CONTEXT, "--prefill")[0] for file in (source, path))
    assert token_kl(expected, actual).median() < 0.03


def test_a_table_larger_than_memory_stays_on_disk(hotrow, tmp_path):
    """Its rows are a hole in the file."""
    prime, row_size = 1_000_000_007, 16
    folder = save(
        FLASH_NEXT.model(ngram_size=2, heads_per_ngram=1, ple_embed_dim=row_size, max_position_embeddings=512), tmp_path
    )
    edit_json(folder / "config.json", ngram_vocab_size_base=prime, make_ngram_vocab_size_divisible_by=1)
    tensors = {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if "shard_" not in name}
    save_file(tensors | {TABLE + "ngram_heads_vocab_sizes": torch.tensor([prime])}, folder / "layers.safetensors")
    (folder / "model.safetensors").unlink()
    name, size = TABLE + "ngram_embedding.weight", prime * row_size * 4
    header = json.dumps({name: {"dtype": "F32", "shape": [prime, row_size], "data_offsets": [0, size]}}).encode()
    with (folder / "table.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    files = dict.fromkeys(tensors, "layers.safetensors") | {name: "table.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    prompt = bytes(np.random.default_rng(0).integers(33, 127, 400).tolist()).decode()
    with hotrow.start("run", "-m", folder, "--exact", "-p", "a" + prompt, "-n", 8) as process:
        report = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and "an n-gram table of 59.60 GiB, read by row" in report and "again and again" not in report
    assert usage.ru_minflt + usage.ru_majflt < 50_000 and usage.ru_inblock * 512 < 2**26


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("ple.head_offsets", np.array([0, 0, 0, 800], np.uint64), "do not lie among its 896 rows"),
        ("ple.head_vocab_sizes", np.array([5, 0, 5, 5], np.uint64), "do not lie among its 896 rows"),
        ("ple.layer_multipliers", np.array([3, 5], np.uint64), "ple.layer_multipliers: expected shape [3]"),
        ("ple.layer_multipliers", [3, 5, 7], "should be a list of 64-bit integers"),
        ("ple.layers", [1], "not a linear_attention layer"),
        ("ple.layers", [0, 1], "should name one of the 2 layers"),
        ("attention.compress_ratios", [0, 3], "blocks of 3 and a budget of 24 is not a usable shape"),
        ("hyper_connection.count", 1, "no streams to mix"),
    ],
)
def test_a_gguf_with_unusable_keys_is_refused(hotrow, tmp_path, key, value, problem):
    path = convert(FLASH_NEXT.model()).with_keys({key: value}).save(tmp_path / "model.gguf")
    assert problem in hotrow.error("run", "-m", path, "-p", "a")
