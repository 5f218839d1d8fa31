"""GGUF models by Hub name and tag."""

import subprocess
import sys
from collections.abc import Iterator

import pytest
from gguf_conversion import convert
from hub_user import User
from mock_hub import MODEL, MockHub, read_tree, refuse
from tiny_models import make_model

WHOLE = "m-Q4_K_M.gguf"
PARTS = ["F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory) -> dict[str, bytes]:
    folder, model = tmp_path_factory.mktemp("repository"), convert(make_model())
    model.save(folder / WHOLE)
    (folder / "F16").mkdir()
    model.save(folder / "F16/m-F16.gguf", tensors_per_part=len(model.tensors) - 1)
    return read_tree(folder) | {"m-BF16.gguf": b"other", "mmproj-F16.gguf": b"vision", "config.json": b"{}"}


@pytest.fixture
def hub(repository) -> Iterator[MockHub]:
    mock = MockHub()
    mock.files = dict(repository)
    yield mock
    mock.close()


@pytest.mark.parametrize(
    ("suffix", "names"), [(":q4_k_m", [WHOLE]), (f"@main:{WHOLE}", [WHOLE]), (":F16@" + "a" * 40, PARTS)]
)
def test_a_tag_downloads_one_model_which_then_needs_no_network(user: User, hub, suffix, names):
    assert "offline mode" in user.run(name=MODEL + suffix, status=1, HF_HUB_OFFLINE="1")
    assert "downloading" in user.run(name=MODEL + suffix)
    assert user.cached_files() == {name: hub.files[name] for name in names}
    user.run(name=MODEL + suffix)
    assert hub.requests == []
    user.run(name=MODEL + suffix, HF_HUB_OFFLINE="1")


def test_a_missing_or_unknown_tag_lists_the_choices(user: User, hub):
    user.run(name=f"{MODEL}:Q4_K_M")  # the only cached model is not the only one
    for name, problem in [(MODEL, "3 GGUF models and no safetensors"), (f"{MODEL}:Q4_K", "no GGUF model Q4_K")]:
        for offline in ("", "1"):
            output = user.run(name=name, status=1, HF_HUB_OFFLINE=offline)
            assert problem in output and "one of F16, BF16, Q4_K_M" in output


def test_an_only_model_needs_no_tag_but_safetensors_come_first(user: User, hub, tiny_llama):
    hub.files = {WHOLE: hub.files[WHOLE]}
    user.run()
    user.run()
    assert hub.requests == []
    hub.files |= read_tree(tiny_llama)
    hub.commit = "b" * 40
    user.run("--refresh")
    assert user.cached_files() == read_tree(tiny_llama)


def test_a_split_model_is_used_only_when_all_its_parts_are_there(user: User, hub):
    user.hotrow("tokenize", "-m", f"{MODEL}:F16", "-p", "a", env=user.env)
    assert list(user.cached_files()) == PARTS[:1]
    hub.faults[PARTS[1]] = [refuse(400)]
    user.run(name=f"{MODEL}:F16", status=1)
    assert "is not complete" in user.run(name=f"{MODEL}:F16", status=1, HF_HUB_OFFLINE="1")
    user.run(name=f"{MODEL}:F16")
    assert sorted(user.cached_files()) == PARTS


def test_a_model_stays_usable_when_another_tag_moves_the_revision(user: User, hub):
    user.run(name=f"{MODEL}:Q4_K_M")
    hub.commit = "b" * 40
    user.run(name=f"{MODEL}:F16")
    user.run(name=f"{MODEL}:Q4_K_M", HF_HUB_OFFLINE="1")


def test_a_damaged_model_is_downloaded_again(user: User, hub):
    user.run(name=f"{MODEL}:F16")
    part = user.snapshot / PARTS[1]
    part.write_bytes(part.read_bytes()[:-8] + b"12345678")
    assert f"has a damaged {PARTS[1]}" in user.run(name=f"{MODEL}:F16", status=1, HF_HUB_OFFLINE="1")
    user.run(name=f"{MODEL}:F16")
    assert [request.path for request in hub.requests if request.to_storage] == [f"/{PARTS[1]}"]
    assert user.cached_files() == {name: hub.files[name] for name in PARTS}


def test_a_file_that_huggingface_hub_downloaded_is_found(user: User, hub):
    code = f"import huggingface_hub; huggingface_hub.snapshot_download('{MODEL}', allow_patterns='F16/*')"
    subprocess.run([sys.executable, "-c", code], env=user.env | {"HF_HUB_DISABLE_TELEMETRY": "1"}, check=True)
    user.run(name=f"{MODEL}:F16")
    assert hub.requests == []
