"""A ready pack runs by its model's name without its source, and never for another model's name."""

import fcntl
import os
import shutil
from pathlib import Path

import pytest
from hub_user import WEIGHTS, User, weight_offsets
from mock_hub import MODEL
from packed_files import set_version
from tiny_models import edit_json

PROMPT = ("-p", "hello", "-n", 8, "--seed", 1, "-t", 1)
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def tokens(user: User, name=MODEL, *flags, env=None, **options) -> list[int]:
    user.hub.requests.clear()
    return user.hotrow.json("run", "-m", name, *PROMPT, *flags, env=user.env | (env or {}), **options)["tokens"]


def refusal(user: User, name=MODEL, *flags) -> str:
    return user.hotrow.error("run", "-m", name, *PROMPT, *flags, env=user.env | OFFLINE)


def statuses(*folders: Path) -> dict[Path, tuple[int, int]]:
    paths = [path for folder in folders for path in (folder, *folder.rglob("*")) if path.exists()]
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths}


def flip_last_bit(path: Path) -> None:
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_hub_name_needs_no_source_network_write_or_lock(user):
    expected = tokens(user)
    [lock_path] = (user.hotrow.cache / "locks").iterdir()
    deletions = [lambda: None, (user.snapshot / WEIGHTS).resolve().unlink, lambda: shutil.rmtree(user.home / "hub")]
    with lock_path.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for delete in deletions:
            delete()
            before = statuses(user.home, user.hotrow.cache)
            assert tokens(user) == tokens(user, f"{MODEL}@main", env=OFFLINE) == expected
            assert user.hub.requests == [] and statuses(user.home, user.hotrow.cache) == before
    user.hotrow("tokenize", "-m", MODEL, "-p", "a", env=user.env | OFFLINE)
    study = user.hotrow.json("profile", "-m", MODEL, "-n", 16, "-t", 1, "--cpu-bandwidth", 9, env=user.env | OFFLINE)
    assert study["quality"]["reference"] == "this pack read in full"
    for name, *flags in [
        ("other/name",),
        (f"{MODEL}@v2",),
        (f"{MODEL}:Q4_0",),
        (MODEL, "--bits", 8),
        (MODEL, "--exact"),
    ]:
        assert "offline mode" in refusal(user, name, *flags)


def test_the_default_pack_of_version_2_is_still_used_but_a_new_one_of_its_name_is_no_default(user):
    expected = tokens(user, MODEL, "--max-kl", 0.05)
    [pack] = user.hotrow.cache.glob("*-kl0.05.hotrow")
    set_version(pack, 2)
    assert tokens(user) == expected and list(user.hotrow.cache.glob("*.hotrow")) == [pack]
    shutil.rmtree(user.home / "hub")
    assert tokens(user, env=OFFLINE) == expected
    set_version(pack, 3)
    assert "offline mode" in refusal(user)
    tokens(user)
    assert len(list(user.hotrow.cache.glob("*-default.hotrow"))) == 1


def test_a_name_follows_its_newest_revision(user):
    old = tokens(user)
    user.hub.commit = "b" * 40
    user.hub.files[WEIGHTS] = user.hub.files[WEIGHTS][:-20_000] + bytes(20_000)
    new = tokens(user, MODEL, "--refresh")
    shutil.rmtree(user.home / "hub")
    assert tokens(user, env=OFFLINE) == new != old
    user.hotrow("models", "--remove", MODEL)
    assert "offline mode" in refusal(user)
    assert tokens(user, f"{MODEL}@{'a' * 40}", env=OFFLINE) == old


def test_a_pack_with_no_recorded_name_is_known_by_its_commit(user):
    """Version 0.1.0 recorded only the snapshot's path."""
    expected = tokens(user)
    for folder in ("names", "checked"):
        shutil.rmtree(user.hotrow.cache / folder)
    shutil.rmtree(user.home / "hub")
    assert str(next(user.hotrow.cache.glob("*.hotrow"))) in refusal(user)
    assert tokens(user) == expected and weight_offsets(user.hub) == []
    shutil.rmtree(user.home / "hub")
    assert tokens(user, env=OFFLINE) == expected


def test_a_folder_needs_no_source_but_stands_only_for_its_last_content(user, own_llama, tmp_path):
    expected = tokens(user, own_llama)
    weights, link = (own_llama / WEIGHTS).read_bytes(), tmp_path / "link"
    link.symlink_to(own_llama)
    (own_llama / WEIGHTS).touch()  # its new time cannot be recorded on a full disk
    assert tokens(user, own_llama, file_size_limit=0) == expected
    (own_llama / WEIGHTS).unlink()
    assert tokens(user, own_llama) == expected

    saved = shutil.copytree(own_llama, tmp_path / "saved")
    edit_json(own_llama / "config.json", rms_norm_eps=0.5)
    assert "has neither" in refusal(user, own_llama)
    shutil.rmtree(own_llama)
    assert tokens(user, f"{own_llama}/") == tokens(user, link) == expected
    assert "does not exist" in refusal(user, tmp_path / "elsewhere" / own_llama.name)

    (saved.rename(own_llama) / WEIGHTS).write_bytes(weights)
    flip_last_bit(own_llama / WEIGHTS)
    tokens(user, own_llama, "--exact")
    shutil.rmtree(own_llama)
    assert "does not exist" in refusal(user, own_llama)


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
@pytest.mark.parametrize("damage", [flip_last_bit, lambda path: os.truncate(path, 100)])
def test_a_damaged_download_is_fetched_again_and_not_packed(user, name, damage):
    user.run()
    damage(user.snapshot / name)
    assert f"has a damaged {name}" in refusal(user)
    assert list(user.hotrow.cache.glob("*.hotrow")) == []
    user.run()
    assert user.cached_files() == user.hub.files
    assert weight_offsets(user.hub) == ([0] if name == WEIGHTS else [])


def test_damage_that_leaves_no_trace_in_a_files_status_is_found_before_packing(user):
    user.run()
    blob = (user.snapshot / WEIGHTS).resolve()
    flip_last_bit(blob)
    [record] = [path for path in (user.hotrow.cache / "checked").iterdir() if path.read_text().startswith(blob.name)]
    changed = "{}.{}".format(*divmod(blob.stat().st_ctime_ns, 10**9))
    record.write_text(f"{record.read_text().rpartition(' ')[0]} {changed}\n")
    user.run(HF_HUB_OFFLINE="1")  # it passes for sound
    tokens(user)
    assert weight_offsets(user.hub) == [0] and user.cached_files() == user.hub.files
    assert len(list(user.hotrow.cache.glob("*.hotrow"))) == 1


def test_a_damaged_snapshot_is_not_packed_by_its_path_either(user):
    user.run()
    flip_last_bit(user.snapshot / WEIGHTS)
    assert "does not match its checksum" in refusal(user, user.snapshot)
