"""Models by Hub name: downloading, the shared cache, and what happens when either goes wrong."""

import fcntl
import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from cli import BINARY
from hub_user import PART, WEIGHTS, User, wait_until, weight_offsets
from mock_hub import MODEL, Fault, MockHub, alter, cut, refuse
from tiny_models import byte_tokenizer

INDEX = "model.safetensors.index.json"
TOKEN = "hf_secret0123"
BUSY = refuse(503, {"Retry-After": "0"})


def test_only_needed_files_are_downloaded_and_a_warm_start_asks_nothing(user: User, hub: MockHub) -> None:
    needed = dict(hub.files)
    hub.files |= {"README.md": b"text", "pytorch_model.bin": b"pickle", "consolidated.safetensors": b"copy"}
    assert "downloading" in user.run()
    assert user.cached_files() == needed
    assert hub.requests[-1].path.endswith(WEIGHTS)
    assert "downloading" not in user.run()
    assert hub.requests == []


def test_exactly_the_shards_in_the_index_are_downloaded(user: User, hub: MockHub, tiny_sharded: Path) -> None:
    hub.publish(tiny_sharded)
    needed = dict(hub.files)
    hub.files["model-00009-of-00009.safetensors"] = b"left over"
    user.run()
    assert user.cached_files() == needed
    user.run()
    assert hub.requests == []


@pytest.mark.parametrize("pattern", ["generation_config.json", INDEX, "*.safetensors"])
def test_a_partial_snapshot_is_not_trusted(user: User, hub: MockHub, tiny_sharded: Path, pattern: str) -> None:
    hub.publish(tiny_sharded)
    user.run()
    max(user.snapshot.glob(pattern)).resolve().unlink()
    assert "lacks" in user.run(status=1, HF_HUB_OFFLINE="1")
    user.run()
    assert user.cached_files() == hub.files


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_killed_download_is_resumed(user: User, hub: MockHub, honours_range: bool) -> None:
    hub.honours_range = honours_range
    user.kill_during_weights()
    assert WEIGHTS not in user.cached_files()
    assert "offline mode" in user.run(status=1, HF_HUB_OFFLINE="1")
    user.run()
    assert weight_offsets(hub) == [PART]
    assert user.cached_files() == hub.files


def test_a_reply_with_the_wrong_range_is_refused(user: User, hub: MockHub) -> None:
    user.kill_during_weights()
    hub.faults[WEIGHTS] = [lambda reply: replace(reply, headers={"Content-Range": "bytes 7-8/9"})]
    assert "wrong range" in user.run(status=1)


def test_broken_and_stalled_transfers_continue_where_they_stopped(user: User, hub: MockHub) -> None:
    hub.faults = {"revision": [BUSY], WEIGHTS: [cut(PART), BUSY]}
    user.run()
    assert weight_offsets(hub) == [0, PART, PART]
    (user.snapshot / WEIGHTS).resolve().unlink()
    hub.faults = {WEIGHTS: [cut(0, stall=True)]}
    assert "Timeout" in user.run(HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert user.cached_files() == hub.files


def test_a_file_is_asked_for_in_bounded_ranges(user: User, hub: MockHub) -> None:
    hub.longest_reply = PART // 10
    assert "interrupted" not in user.run()
    assert weight_offsets(hub) == list(range(0, len(hub.files[WEIGHTS]), hub.longest_reply))
    assert user.cached_files() == hub.files

    hub.commit, hub.faults[WEIGHTS] = "b" * 40, [refuse(400)]
    hub.listing_overrides[WEIGHTS] = {"lfs": {"oid": "c" * 64, "size": 2**30 + 1}}
    user.run("--refresh", status=1)
    assert hub.requests[-1].last_byte == 2**30 - 1


def test_a_damaged_partial_download_starts_again(user: User, hub: MockHub) -> None:
    user.kill_during_weights()
    next(user.cache.glob("blobs/*.incomplete")).write_bytes(bytes(PART))
    user.run()
    assert weight_offsets(hub) == [PART, 0] and user.cached_files() == hub.files


def test_a_login_in_the_endpoint_is_sent_to_the_hub_and_never_shown(user: User, hub: MockHub) -> None:
    endpoint = hub.url.replace("//", "//me:secret@")
    assert "secret" not in user.run(name=f"{MODEL}@v2", status=1, HF_ENDPOINT=endpoint)
    user.run(HF_ENDPOINT=endpoint)
    sent = {(request.to_storage, request.authorization) for request in hub.requests}
    assert sent == {(False, "Basic bWU6c2VjcmV0"), (True, None)}


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "~/$PART"},
        {"HF_HOME": "${HOME}/a${PART}b/$UNSET/${UNSET}/$/${PART"},
        {"HF_HOME": "~", "HUGGINGFACE_HUB_CACHE": "$HOME/$PART.old", "HF_TOKEN_PATH": "~/$PART/key"},
        {"HF_HUB_CACHE": "$TILDE", "HUGGINGFACE_HUB_CACHE": "~/unused", "HF_HUB_ETAG_TIMEOUT": "0"},
    ],
)
def test_the_cache_and_the_token_are_where_huggingface_hub_has_them(hub: MockHub, tmp_path: Path, variables) -> None:
    env = {"HOME": str(tmp_path), "PART": "part", "TILDE": "~/tilde", "HF_ENDPOINT": hub.url} | variables
    code = "from huggingface_hub import constants as c; print(c.HF_HUB_CACHE); print(c.HF_TOKEN_PATH)"
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=60)
    cache, token = (Path(line.replace("~", str(tmp_path))) for line in output.splitlines())  # it expands ~ on use too
    token.parent.mkdir(parents=True, exist_ok=True)
    token.write_text(f"{TOKEN}\r\n", "utf-8-sig")
    subprocess.run([BINARY, "tokenize", "-m", MODEL, "-p", "a"], env=env, cwd=tmp_path, check=True, timeout=60)
    assert (cache / "models--owner--name/refs/main").exists()
    assert {request.authorization for request in hub.requests} == {f"Bearer {TOKEN}"}


def test_retries_are_bounded(user: User, hub: MockHub) -> None:
    hub.faults[WEIGHTS] = [BUSY] * 100
    assert "after 6 tries: HTTP status 503" in user.run(status=1)
    assert len(weight_offsets(hub)) == 6


@pytest.mark.parametrize("name", ["generation_config.json", WEIGHTS])
def test_corrupt_content_is_deleted_and_never_linked(user: User, hub: MockHub, name: str) -> None:
    hub.faults[name] = [alter(lambda body: body[:-1] + bytes([body[-1] ^ 1]))]
    assert f"{name} does not match its checksum" in user.run(status=1)
    assert not (user.snapshot / name).is_symlink()
    assert list(user.cache.glob(f"blobs/{hub.checksum(name)}*")) == []
    user.run()
    assert user.cached_files() == hub.files


@pytest.mark.parametrize("source", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file"])
def test_the_token_goes_to_the_hub_alone(user: User, hub: MockHub, source: str) -> None:
    (user.home / "token").write_text(f"{TOKEN}\n" if source == "file" else "hf_overridden")
    env: dict[str, Any] = {"HF_TOKEN_PATH": ""} if source == "file" else {source: TOKEN}
    assert TOKEN not in user.run(**env)
    sent = {(request.to_storage, request.authorization) for request in hub.requests}
    assert sent == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_a_token_cannot_add_headers(user: User, hub: MockHub) -> None:
    output = user.run(status=1, HF_TOKEN=f"{TOKEN}\r\nX-Extra: 1")
    assert "line break" in output and TOKEN not in output
    assert hub.requests == []


def test_a_listing_cannot_send_the_token_elsewhere(user: User, hub: MockHub) -> None:
    link = {"Link": f'<{hub.storage_url}/elsewhere?recursive=true&cursor=3>; rel="next"'}
    hub.faults["tree"] = [lambda reply: replace(reply, headers=link)]
    user.run(HF_TOKEN=TOKEN)
    assert [request.path for request in hub.requests if request.to_storage] == [f"/{WEIGHTS}"]


def test_offline_mode_makes_no_request(user: User, hub: MockHub) -> None:
    assert "unset HF_HUB_OFFLINE" in user.run(status=1, TRANSFORMERS_OFFLINE="Yes")
    assert hub.requests == []
    user.run()
    user.run(HF_HUB_OFFLINE="1")
    assert "cannot refresh" in user.run("--refresh", status=1, HF_HUB_OFFLINE="1")
    assert hub.requests == []


def test_an_unreachable_hub_is_named(user: User, hub: MockHub) -> None:
    hub.close()
    assert f"cannot reach {hub.url}" in user.run(status=1)


def test_refresh_moves_to_a_new_commit_only_once_it_is_complete(user: User, hub: MockHub) -> None:
    user.run()
    old_commit, hub.commit = hub.commit, "b" * 40
    hub.files["generation_config.json"] += b"\n"
    hub.faults["generation_config.json"] = [refuse(400)]
    user.run("--refresh", status=1)
    assert (user.cache / "refs/main").read_text() == old_commit
    user.run("--refresh")
    assert (user.cache / "refs/main").read_text() == hub.commit
    assert user.cached_files() == hub.files
    assert weight_offsets(hub) == []


def test_a_revision_is_a_branch_or_a_commit(user: User, hub: MockHub) -> None:
    hub.revision = "refs/pr/7"
    assert "has no revision v2" in user.run(name=f"{MODEL}@v2", status=1)
    user.run(name=f"{MODEL}@refs/pr/7")
    for revision in (hub.revision, hub.commit):
        user.run(name=f"{MODEL}@{revision}", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("key", "fault", "message"),
    [
        ("revision", refuse(401), "does not exist or is private"),
        ("config.json", refuse(403, {"X-Error-Code": "GatedRepo"}), "is gated\n  fix: accept its terms"),
        ("revision", alter(lambda _: b"<html>"), "fix: check HF_ENDPOINT"),
        ("revision", alter(lambda _: b'{"sha": "../../../escaped"}'), "invalid commit"),
        ("tree", alter(lambda _: b" " * (17 << 20)), "sent more than 16"),
        (WEIGHTS, alter(lambda body: body + b"x"), "bytes listed"),
    ],
)
def test_a_bad_reply_is_explained(user: User, hub: MockHub, key: str, fault: Fault, message: str) -> None:
    hub.faults[key] = [fault]
    output = user.run(status=1, HF_TOKEN=TOKEN)
    assert message in output and TOKEN not in output
    assert not (user.snapshot / WEIGHTS).exists()


@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [
        ("config.json", {"oid": "../../../escaped"}, "invalid checksum"),
        ("config.json", {"path": "../../../../escaped/config.json"}, "has no config.json"),
        ("tokenizer.json", {"size": -1}, "larger than the limit"),
        (WEIGHTS, {"path": "pytorch_model.bin"}, "has neither model.safetensors"),
        (WEIGHTS, {"lfs": {"oid": "c" * 64, "size": 4 << 40}}, "not enough disk space"),
    ],
)
def test_a_bad_listing_is_refused_before_any_weights_move(
    user: User, hub: MockHub, name: str, entry: dict[str, Any], message: str
) -> None:
    hub.listing_overrides[name] = entry
    assert message in user.run(status=1)
    assert weight_offsets(hub) == []
    assert list(user.home.parent.rglob("escaped*")) == []


@pytest.mark.parametrize(
    ("shard", "message"), [("../../../../escaped.safetensors", "invalid shard"), ("lost.safetensors", "lacks lost")]
)
def test_a_bad_index_is_refused(user: User, hub: MockHub, shard: str, message: str) -> None:
    hub.files["../../../../escaped.safetensors"] = hub.files.pop(WEIGHTS)
    hub.files[INDEX] = json.dumps({"weight_map": {"lm_head.weight": shard}}).encode()
    assert message in user.run(status=1)
    assert list(user.home.parent.rglob("escaped*")) == []


def test_a_download_waits_for_the_lock_that_huggingface_hub_takes(user: User, hub: MockHub) -> None:
    lock_path = user.home / "hub/.locks" / user.cache.name / f"{hub.checksum(WEIGHTS)}.lock"
    lock_path.parent.mkdir(parents=True)
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = user.start()
        wait_until((user.snapshot / "tokenizer.json").exists)
        time.sleep(0.3)
        assert process.poll() is None and weight_offsets(hub) == []
        (user.cache / "blobs" / hub.checksum(WEIGHTS)).write_bytes(hub.files[WEIGHTS])
    process.communicate(timeout=60)
    assert process.returncode == 0 and weight_offsets(hub) == []


def test_huggingface_hub_reads_our_cache(user: User) -> None:
    user.run()
    assert user.snapshot_download(HF_HUB_OFFLINE="1") == user.snapshot


def test_we_read_the_cache_of_huggingface_hub(user: User, hub: MockHub) -> None:
    user.snapshot_download(HF_HUB_DISABLE_TELEMETRY="1")
    user.run()
    assert hub.requests == []
    (user.snapshot / "generation_config.json").unlink()
    assert "lacks generation_config.json" in user.run(status=1, HF_HUB_OFFLINE="1")


def test_vocabulary_files_are_downloaded_only_in_place_of_a_tokenizer(user: User, hub: MockHub, tmp_path: Path) -> None:
    for name in byte_tokenizer().model.save(str(tmp_path)):
        hub.files[Path(name).name] = Path(name).read_bytes()
    user.run()
    assert "vocab.json" not in user.cached_files()
    del hub.files["tokenizer.json"]
    hub.commit = "b" * 40
    user.run("--refresh")
    assert user.cached_files() == hub.files
    user.run(HF_HUB_OFFLINE="1")
    (user.snapshot / "merges.txt").unlink()
    assert "lacks merges.txt" in user.run(status=1, HF_HUB_OFFLINE="1")
