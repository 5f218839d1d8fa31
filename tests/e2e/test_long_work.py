"""Before a long download or pack: the disk is checked for both, the cost is given, and a terminal is asked."""

import os
import re
import select
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hub_user import WEIGHTS, User, weight_offsets
from mock_hub import MODEL, refuse
from test_packing import inflate

GIB = 2**30


def pretend_size(user: User, name: str, size: int) -> None:
    """Lists the file with this size. Its download fails at once."""
    user.hub.files.setdefault(name, b"")
    user.hub.listing_overrides[name] = {"lfs": {"oid": "c" * 64, "size": size}}
    user.hub.faults[name] = [refuse(400)] * 9


def free_space(user: User, least: int) -> int:
    free = shutil.disk_usage(user.home).free
    if not least < free < 10**12:
        pytest.skip("this disk is too full or too empty for the sizes that the test can pretend")
    return free


def on_terminal(user: User, keys: bytes, *arguments) -> str:
    """Types `keys` at the question, if one comes. Returns all that the terminal showed."""
    screen, side = os.openpty()
    with user.hotrow.start(*arguments, env=user.env, stdin=side, stderr=side):
        os.close(side)
        shown = b""
        while select.select([screen], [], [], 60)[0]:
            try:
                shown += os.read(screen, 65536)
            except OSError:  # the program has ended
                break
            if shown.endswith(b"[Y/n] "):
                os.write(screen, keys)
        os.close(screen)
    return shown.decode()


def test_the_disk_is_checked_for_the_download_and_the_pack_together(user, own_llama):
    free = free_space(user, 4 * GIB)
    inflate(own_llama, free // 5)  # packing needs a little over two bytes for each parameter
    user.hub.files["config.json"] = (own_llama / "config.json").read_bytes()
    pretend_size(user, WEIGHTS, free * 3 // 4)
    error = user.hotrow.error("pack", "-m", MODEL, env=user.env)
    assert "the download with its packing needs" in error and weight_offsets(user.hub) == []
    assert "HTTP status 400" in user.run(status=1)  # --exact only downloads

    pretend_size(user, WEIGHTS, free // 4)
    assert "HTTP status 400" in user.hotrow.error("pack", "-m", MODEL, env=user.env)


def test_a_gguf_model_needs_disk_for_packing_only_if_it_is_packed(user):
    pretend_size(user, "m-Q4_0.gguf", free_space(user, GIB) // 2)
    assert "with its packing needs" in user.hotrow.error("pack", "-m", f"{MODEL}:Q4_0", env=user.env)
    assert "HTTP status 400" in user.hotrow.error("run", "-m", f"{MODEL}:Q4_0", "-p", "a", env=user.env)


@pytest.mark.parametrize("flag", ["--output", "--work"])
def test_each_file_system_is_checked_for_its_own_part(user, own_llama, flag):
    other = Path("/dev/shm")
    if not other.exists() or other.stat().st_dev == user.home.stat().st_dev:
        pytest.skip("there is no second file system")
    room = shutil.disk_usage(other).free
    inflate(own_llama, min(room, 10**12))
    user.hub.files["config.json"] = (own_llama / "config.json").read_bytes()
    free_space(user, room * 2)
    # The default size follows the memory, so its work alone might just fit.
    error = user.hotrow.error("pack", "-m", MODEL, "--bits", "8", flag, other / "never-written", env=user.env)
    assert f"not enough disk space in {other}" in error and weight_offsets(user.hub) == []


def test_a_long_download_is_announced_and_only_a_terminal_is_asked(user):
    free_space(user, 9 * GIB)
    for name, size in [("m-Q8_0.gguf", 8 * GIB), ("m-Q4_K_M.gguf", 5 * GIB), ("m-Q2_K.gguf", 3 * GIB)]:
        pretend_size(user, name, size)
    command = ("run", "-m", f"{MODEL}:Q8_0", "-p", "a")
    for keys in (b"No\n", b"\x04"):
        shown = on_terminal(user, keys, *command)
        assert "about 11 min: 8.00 GiB to download" in shown and f"-m {MODEL}:Q4_K_M" in shown
        assert "stopped, as you asked" in shown and weight_offsets(user.hub) == []
    assert re.search(r"\[Y/n].*HTTP status 400", on_terminal(user, b"y\n", *command), re.DOTALL)
    for output in (on_terminal(user, b"n\n", *command, "--yes"), user.hotrow.error(*command, env=user.env)):
        assert "about 11 min" in output and "[Y/n]" not in output and "HTTP status 400" in output
    assert "this will take" not in on_terminal(user, b"n\n", "run", "-m", f"{MODEL}:Q4_K_M", "-p", "a")


def test_a_download_that_turns_out_slow_is_announced_then(user):
    def dawdle(reply):
        time.sleep(5)
        return replace(reply, cut_at=100)

    pretend_size(user, WEIGHTS, GIB // 8)
    user.hub.faults[WEIGHTS].insert(0, dawdle)
    shown = on_terminal(user, b"n\n", "run", "-m", MODEL, "--exact", "-p", "a")
    assert "at this link's" in shown and "GGUF" in shown and "stopped, as you asked" in shown


def test_a_long_pack_of_a_folder_is_announced_before_any_work(user, own_llama):
    inflate(own_llama, 10**11)
    shown = on_terminal(user, b"n\n", "pack", "-m", own_llama, "--bits", 8, "-t", 1)
    assert "this will take about" in shown and "GGUF:Q4_K_M" in shown and "stopped, as you asked" in shown
    assert list(user.hotrow.cache.glob("*.hotrow*")) == []
