"""Ready packs by Hub name."""

from collections.abc import Iterator

import pytest
from gguf_conversion import convert
from hub_user import User, weight_offsets
from mock_hub import MODEL, MockHub, read_tree
from tiny_models import make_model

PACK = "packs/Tiny.hotrow"
GREEDY = ("-p", "Once", "-n", 8, "--temp", 0)


@pytest.fixture
def hub(tiny_packed) -> Iterator[MockHub]:
    mock = MockHub()
    mock.files = {PACK: tiny_packed.read_bytes(), "README.md": b"A pack."}
    yield mock
    mock.close()


def answer(user: User, name: str, **env: str) -> str:
    user.hub.requests.clear()
    return user.hotrow("run", "-m", name, *GREEDY, env=user.env | env).stdout


@pytest.mark.parametrize("suffix", ["", f":{PACK}", ":tiny.HOTROW", "@main:Tiny.hotrow"])
def test_a_pack_downloads_runs_as_it_is_and_then_needs_no_network(user: User, hub, tiny_packed, suffix):
    expected = answer(user, tiny_packed)
    assert answer(user, MODEL + suffix) == expected
    assert user.cached_files() == {PACK: hub.files[PACK]}
    assert answer(user, MODEL + suffix) == expected and hub.requests == []
    assert answer(user, MODEL + suffix, HF_HUB_OFFLINE="1") == expected
    assert list(user.hotrow.cache.glob("*.hotrow")) == []


def test_safetensors_and_gguf_come_before_a_pack_that_is_not_named(user: User, hub, tiny_llama, tmp_path):
    hub.files["m.gguf"] = convert(make_model()).save(tmp_path / "m.gguf").read_bytes()
    user.run()
    assert list(user.cached_files()) == ["m.gguf"]
    hub.files |= read_tree(tiny_llama)
    hub.commit = "b" * 40
    user.run("--refresh")
    assert "model.safetensors" in user.cached_files() and PACK not in user.cached_files()
    answer(user, f"{MODEL}:{PACK}")
    assert PACK in user.cached_files()


def test_several_packs_or_an_unknown_one_list_the_choices(user: User, hub):
    hub.files["small.hotrow"] = b"other"
    for suffix, problem in [("", "2 packs and no safetensors"), (":large.hotrow", "no pack large.hotrow")]:
        error = user.hotrow.error("run", "-m", MODEL + suffix, *GREEDY, env=user.env)
        assert problem in error and f"one of {PACK}, small.hotrow" in error
    hub.files = {"m.gguf": b"other"}
    assert "has no packs" in user.hotrow.error("run", "-m", f"{MODEL}:m.hotrow", *GREEDY, env=user.env)


@pytest.mark.parametrize("flags", [["--exact"], ["--bits", 5]], ids=str)
def test_what_needs_the_source_is_refused_before_the_download(user: User, hub, flags):
    assert "is already packed" in user.hotrow.error("run", "-m", MODEL, *GREEDY, *flags, env=user.env)
    assert weight_offsets(hub) == [] and user.cached_files() == {}


def test_a_pack_that_was_uploaded_damaged_is_refused(user: User, hub):
    content = bytearray(hub.files[PACK])
    content[len(content) // 2] ^= 1
    hub.files[PACK] = bytes(content)
    assert "is damaged" in user.hotrow.error("run", "-m", MODEL, *GREEDY, env=user.env)


def test_a_pack_that_is_damaged_in_the_cache_is_downloaded_again(user: User, hub):
    expected = answer(user, MODEL)
    (user.snapshot / PACK).write_bytes(hub.files[PACK][::-1])
    assert answer(user, MODEL) == expected and user.cached_files() == {PACK: hub.files[PACK]}
