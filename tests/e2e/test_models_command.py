"""`hotrow models` lists and removes packs, and touches nothing else."""

import fcntl
from pathlib import Path


def test_lists_and_removes_only_what_packing_made(hotrow, tiny_llama):
    assert hotrow.json("models") == []
    pack = Path(hotrow.json("pack", "-m", tiny_llama)["path"])
    [lock_path] = (hotrow.cache / "locks").iterdir()
    work = pack.with_name(pack.name + ".work")
    work.mkdir()
    (work / "identity").write_text("hotrow 0.1.0 packing 0\n")
    other = hotrow.cache / "other-0123456789abcdef-bits4.8.hotrow"
    other.write_text("damaged")
    strangers = [hotrow.cache / "mine.hotrow", hotrow.cache / f"{other.name}.work" / "notes.txt"]
    for path in strangers:
        path.parent.mkdir(exist_ok=True)
        path.write_text("keep")
    (hotrow.cache / "link-0123456789abcdef-kl0.05.hotrow.work").symlink_to(work)

    def states() -> dict[Path, str]:
        return {Path(entry["path"]): entry["state"] for entry in hotrow.json("models")}

    assert states() == {other: "ready", pack: "ready", work: "unfinished"}
    assert hotrow.json("models")[1] == {
        "model": "tiny llama",
        "path": str(pack),
        "bytes": pack.stat().st_size,
        "state": "ready",
    }
    assert pack.name in hotrow("models").stdout

    with lock_path.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process" in hotrow.error("models", "--remove", "tiny llama")
        hotrow("models", "--clean")
        assert states() == {other: "ready", pack: "ready", work: "packing"}
    for name in ["mine.hotrow", "tiny", "", "..", f"/elsewhere/{pack.name}"]:
        assert "has no pack" in hotrow.error("models", "--remove", name)

    hotrow("models", "--clean")
    assert states() == {other: "ready", pack: "ready"}
    hotrow("models", "--remove", "Owner/Tiny Llama/")
    assert states() == {other: "ready"}
    hotrow("models", "--remove", "somewhere/other.gguf")
    assert states() == {}
    other.write_text("damaged")
    hotrow("models", "--remove", other.name)
    assert states() == {} and all(path.read_text() == "keep" for path in strangers) and tiny_llama.exists()
