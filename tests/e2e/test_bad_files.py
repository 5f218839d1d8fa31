"""A damaged GGUF or PowerInfer file gets a message that names the file, the cause and a fix."""

import struct
from pathlib import Path

import numpy as np
import pytest
from gguf_conversion import convert
from gguf_files import BLOCK_TYPES, FLOAT_TYPES, Q2_0, Gguf, Stored, Type
from powerinfer_files import make_powerinfer
from tiny_models import make_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
UP, QUERY = "blk.1.ffn_up.weight", "blk.0.attn_q.weight"


def content_of(magic: bytes, kind=Type.Q4_0) -> Gguf:
    if magic == b"PWRI":
        return make_powerinfer("llama", kind)
    return convert(make_model(hidden_size=96, intermediate_size=160)).with_types(kind)


@pytest.fixture(params=[b"GGUF", b"PWRI"])
def magic(request) -> bytes:
    return request.param


@pytest.fixture
def refusal(hotrow):
    def run(path: Path, *flags, culprit: Path | None = None) -> str:
        error = hotrow.error("run", "-m", path, "-p", "hello", "-n", 1, "-t", 1, *flags)
        assert str(culprit or path) in error.partition("error: ")[2]
        return error

    return run


def patched(content: bytes, offset: int, form: str, value: int) -> bytes:
    return content[:offset] + struct.pack(form, value) + content[offset + struct.calcsize(form) :]


def after(content: bytes, name: str) -> int:
    return content.index(name.encode()) + len(name)


def test_damaged_bytes_are_explained(hotrow, refusal, tmp_path, magic):
    path = content_of(magic).save(tmp_path / "model.gguf", magic=magic)
    hotrow("run", "-m", path, "-p", "hello", "-n", 1, "-t", 1)
    good = path.read_bytes()
    tokens, record = after(good, "tokenizer.ggml.tokens"), after(good, UP)  # a record: rank, two axes, type, offset
    for content, message in [
        (b"", "empty"),
        (good[:10], "truncated"),
        (good[: tokens + 100], "truncated"),
        (good[:-100], f"truncated: it has {len(good) - 100} bytes"),
        (LFS_POINTER, "git lfs pull"),
        (b"<!doctype html>", "neither a GGUF file"),
        (patched(good, 4, "<I", 1), "version 1"),
        (patched(good, 4, "<I", 4), "version 4"),
        (patched(good, 4, ">I", 3), "big-endian"),
        (patched(good, 8, "<Q", 2**63), f"{2**63} tensors"),
        (patched(good, 16, "<Q", 2**40), f"{2**40} keys"),
        (patched(good, 24, "<Q", 2**64 - 1), "truncated or damaged"),
        (patched(good, tokens + 8, "<Q", 2**32), f"{2**32} elements"),
        (patched(good, record, "<I", 5), f"{UP} has 5 axes"),
        (patched(good, record + 4, "<Q", 2**62), f"{UP} has the absurd shape"),
        (patched(good, record + 4, "<Q", 95), "not whole Q4_0 blocks"),
        (patched(good, record + 20, "<I", Type.Q8_K), f"{UP} has type Q8_K"),
        (patched(good, record + 20, "<I", 4), "Ollama's first gpt-oss files"),
        (patched(good, record + 20, "<I", 144), f"{UP} has type IQ4_KS of the fork ik_llama.cpp"),
        (patched(good, record + 20, "<I", 143), f"{UP} has type PTQ1_0 of the fork Prism's"),
        (patched(good, record + 20, "<I", 337), "a repacked type of the fork ik_llama.cpp"),
        (patched(good, record + 20, "<I", 999), f"{UP} has type 999"),
        (patched(good, record + 24, "<Q", 2**64 - 32), "invalid offset"),
        (good.replace(b"blk.1.attn_k", b"blk.0.attn_k"), "blk.0.attn_k.weight appears twice"),
    ]:
        path.write_bytes(content)
        assert message in refusal(path)


def test_every_named_type_is_the_one_that_the_gguf_package_means(refusal, tmp_path):
    path = content_of(b"GGUF").save(tmp_path / "model.gguf")
    good = path.read_bytes()
    for kind in set(Type) - {*FLOAT_TYPES, *BLOCK_TYPES}:
        path.write_bytes(patched(good, after(good, UP) + 20, "<I", kind))
        assert f"has type {kind.name}, which is not supported" in refusal(path)


def test_rotated_weights_are_refused(refusal, tmp_path):
    model = content_of(b"GGUF")
    model.keys["prism.hadamard.version"] = 1
    assert "prism.hadamard.version: its weights are rotated" in refusal(model.save(tmp_path / "model.gguf"))


def test_q2_0_with_a_forks_longer_blocks_is_refused(refusal, tmp_path):
    tensors = {UP: Stored(Type.I8, np.zeros((64, 34), np.int8)), QUERY: np.zeros((64, 64), np.float32)}
    path = Gguf("llama", content_of(b"GGUF").keys, tensors).save(tmp_path / "model.gguf")
    record = after(path.read_bytes(), UP)
    path.write_bytes(patched(patched(path.read_bytes(), record + 4, "<Q", 128), record + 20, "<I", Q2_0))
    assert f"{UP} is too small for Q2_0" in refusal(path)


def test_wrong_keys_are_named(refusal, tmp_path, magic):
    model = content_of(magic)
    for key, value, message in [
        ("block_count", 2**31, "llama.block_count is 2147483648"),
        ("block_count", 3, "blk.2.attn_norm.weight is missing"),
        ("block_count", 1, "is not part of this architecture"),
        ("block_count", "two", "llama.block_count should be a number"),
        ("embedding_length", None, "llama.embedding_length is missing"),
        ("attention.head_count", 0, "llama.attention.head_count is 0"),
        ("feed_forward_length", 64, "expected shape [64, "),
        ("rope.freq_base", float("nan"), "llama.rope.freq_base must be"),
    ]:
        keys = {name: item for name, item in (model.keys | {"{arch}." + key: value}).items() if item is not None}
        assert message in refusal(Gguf("llama", keys, model.tensors).save(tmp_path / "model.gguf", magic=magic))
    assert '"mamba" is not' in refusal(Gguf("mamba", model.keys, model.tensors).save(tmp_path / "a.gguf", magic=magic))


def test_a_wrong_shape_is_given_beside_the_right_one(refusal, tmp_path, magic):
    model = content_of(magic)
    model.tensors[QUERY] = np.zeros((64, 96), np.float32)
    error = refusal(model.save(tmp_path / "model.gguf", magic=magic))
    assert f"{QUERY}: expected shape [96, 96], found [64, 96]" in error


def test_the_faulty_part_of_a_split_file_is_named(refusal, tmp_path):
    content_of(b"GGUF").save(tmp_path / "model.gguf", tensors_per_part=8)
    first, second, third = sorted(tmp_path.glob("model-*"))
    for content, message in [
        (second.read_bytes()[:-100], "truncated"),
        (LFS_POINTER, "LFS"),
        (third.read_bytes(), "not part 2 of 3"),
    ]:
        second.write_bytes(content)
        assert message in refusal(first, culprit=second)
    second.unlink()
    assert "is missing" in refusal(first, culprit=second)
    assert "original names" in refusal(first.rename(tmp_path / "renamed.gguf"))


def with_nan(tensor: Stored) -> Stored:
    """In every row, since a token reads only some. A block starts with its f16 scale."""
    data = tensor.data.copy()
    if tensor.type in FLOAT_TYPES:
        data[..., 0] = np.nan
    else:
        data[..., :2] = np.array([np.nan], np.float16).view(np.uint8)
    return Stored(tensor.type, data)


@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_0])
def test_nan_weights_are_named(hotrow, tmp_path, magic, kind):
    model, unnoticed = content_of(magic, kind), []
    for name in [name for name in model.tensors if not name.startswith("blk.1")]:
        damaged = Gguf("llama", model.keys, model.tensors | {name: with_nan(model.tensors[name])})
        path = damaged.save(tmp_path / "model.gguf", magic=magic)
        with hotrow.start("run", "-m", path, "-p", "hello", "-n", 1, "-t", 1) as process:
            error = process.communicate(timeout=60)[1]
        label = {"token_embd.weight": "of the embedding", "output.weight": "of the head"}.get(name, name)
        if f"{path}: tensor {label} holds NaN" not in error or process.returncode != 1:
            unnoticed.append(name)
    assert unnoticed == []
