"""A model file that is written to while it is in use stops the program, with the cause."""

import os
import shutil
import time

import pytest
from serving import Server

CAUSE = "changed while it was in use"
REQUEST = {"prompt": "hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True, "cache_prompt": False}


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def truncate(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_server_answers_500_and_exits(hotrow, tiny_packed, tmp_path, change):
    model = shutil.copy(tiny_packed, tmp_path / "model.hotrow")
    with Server(hotrow, "-m", model, status=1) as server:
        assert server("/v1/completions", REQUEST).status == 200
        change(model)
        server("/v1/completions", REQUEST).error(500)
        server.process.wait(60)
    assert f"error: {model} {CAUSE}" in "".join(server.log)


def test_a_model_that_is_replaced_by_renaming_goes_on_as_it_was(hotrow, tiny_packed, tmp_path):
    model = shutil.copy(tiny_packed, tmp_path / "model.hotrow")
    with Server(hotrow, "-m", model) as server:
        before = server("/v1/completions", REQUEST).json["choices"]
        (tmp_path / "new").write_bytes(b"another model")
        (tmp_path / "new").replace(model)
        assert server("/v1/completions", REQUEST).json["choices"] == before


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_scoring_stops_in_mid_run(hotrow, own_llama, texts, tmp_path, change):
    text, weights = tmp_path / "long.txt", own_llama / "model.safetensors"
    text.write_text(texts["prose"].read_text() * 100)
    with hotrow.start("perplexity", "-m", own_llama, "--exact", "-f", text, "-c", 64, "-b", 1) as process:
        process.stderr.readline()  # the report, which follows loading
        change(weights)
        assert f"error: {weights} {CAUSE}" in process.stderr.read()
        assert process.stdout.read() == ""
    assert process.returncode == 1


def test_a_source_that_changes_gives_no_pack(hotrow, own_llama, tmp_path):
    target, weights = tmp_path / "model.hotrow", own_llama / "model.safetensors"
    with hotrow.start("pack", "-m", own_llama, "-o", target) as process:
        while process.poll() is None and not (tmp_path / "model.hotrow.work").exists():
            time.sleep(0.001)
        overwrite(weights)
        assert f"error: {weights} {CAUSE}" in process.stderr.read()
    assert process.returncode == 1 and not target.exists()
