"""A bad model or prompt gives exit status 1, its cause and a fix."""

import contextlib
import shutil

import pytest
from mock_hub import MODEL, MockHub
from tiny_models import edit_json

PROMPT = ("-p", "hello", "-n", 1)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def flip(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


@pytest.mark.parametrize("name", ["absent", "absent.hotrow"])
def test_a_missing_model_is_named(hotrow, tmp_path, name):
    assert f"{tmp_path / name} does not exist" in hotrow.error("run", "-m", tmp_path / name, *PROMPT)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("fault", ["missing", "empty", "truncated", "pointer"])
def test_a_bad_file_in_a_folder_is_named_and_nothing_is_cached(hotrow, own_llama, name, fault):
    path = own_llama / name
    if fault == "missing":
        path.unlink()
    else:
        path.write_bytes({"empty": b"", "truncated": path.read_bytes()[:-10], "pointer": LFS_POINTER}[fault])
    error = hotrow.error("run", "-m", own_llama, *PROMPT)
    assert name in error and ("git lfs pull" in error) == (fault == "pointer")
    assert list(hotrow.cache.glob("*.hotrow*")) == []


def test_a_missing_shard_is_named(hotrow, tiny_sharded, tmp_path):
    shard = max(shutil.copytree(tiny_sharded, tmp_path / "model").glob("*.safetensors"))
    shard.unlink()
    assert f"{shard} is missing" in hotrow.error("run", "-m", shard.parent, *PROMPT)


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hotrow, own_llama):
    edit_json(own_llama / "config.json", model_type="mamba")
    with contextlib.closing(MockHub()) as hub:
        hub.publish(own_llama)
        env = {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1", "HF_TOKEN": "", "HF_HUB_OFFLINE": ""}
        error = hotrow.error("run", "-m", MODEL, *PROMPT, env=env)
    assert '"mamba" is not supported' in error and "llama" in error
    assert [request for request in hub.requests if "safetensors" in request.path] == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda old: old[: len(old) // 2], "is truncated"),
        (lambda old: old[:8] + b"\x63" + old[9:], "format version 99"),
        (lambda old: flip(old, len(old) // 2), "is damaged"),
        (lambda old: flip(old, len(old) - 1), "is damaged"),
        (lambda old: LFS_POINTER, "LFS pointer"),
        (lambda old: b"", "is empty"),
    ],
)
def test_a_bad_packed_file_is_refused(hotrow, tiny_packed, tmp_path, change, cause):
    path = tmp_path / "bad.hotrow"
    path.write_bytes(change(tiny_packed.read_bytes()))
    error = hotrow.error("run", "-m", path, *PROMPT)
    assert str(path) in error and cause in error


def test_a_packed_file_cannot_run_exactly(hotrow, tiny_packed):
    assert "needs the source weights" in hotrow.error("run", "-m", tiny_packed, "--exact", *PROMPT)


def test_a_prompt_or_context_that_is_too_long_is_refused(hotrow, tiny_packed):
    command = ("run", "-m", tiny_packed, *PROMPT)
    assert "the prompt has 5 tokens, and the context holds 4" in hotrow.error(*command, "-c", 4)
    assert len(hotrow.json(*command, "-c", 5)["tokens"]) == 1
    assert "limit of 128" in hotrow.error(*command, "-c", 129)


def test_a_bad_text_file_is_refused(hotrow, tiny_packed, tmp_path):
    path = tmp_path / "text.txt"
    assert f"cannot open {path}" in hotrow.error("run", "-m", tiny_packed, "-f", path)
    path.write_text("hello", encoding="utf-16")
    assert "UTF-16" in hotrow.error("run", "-m", tiny_packed, "-f", path)
    path.write_text("hello")
    assert "fewer than one chunk" in hotrow.error("perplexity", "-m", tiny_packed, "-f", path)


@pytest.mark.parametrize("name", ["text.txt", "model.safetensors", "chat_template.jinja"])
def test_saved_logits_replace_neither_the_text_nor_the_model(hotrow, own_llama, name):
    (own_llama / "text.txt").write_text("Some text to score. " * 20)
    (own_llama / "chat_template.jinja").write_text("{{ messages }}")
    before = (own_llama / name).read_bytes()
    flags = ["--exact", "-c", 8, "-f", own_llama / "text.txt", "--save-logits", own_llama / name]
    assert "would overwrite" in hotrow.error("perplexity", "-m", own_llama, *flags, status=2)
    assert (own_llama / name).read_bytes() == before
