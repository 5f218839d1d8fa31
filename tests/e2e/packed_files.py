"""Reads a .hotrow file as docs/format.md describes it."""

import struct
from pathlib import Path


def set_version(path: Path, version: int) -> None:
    content = path.read_bytes()
    path.write_bytes(content[:8] + struct.pack("<Q", version) + content[16:])


def sections_of(path: str | Path) -> dict[str, bytes]:
    content = Path(path).read_bytes()
    (count,) = struct.unpack_from("<Q", content, 24)
    index = struct.iter_unpack("<40sQQQ", content[-64 * count :])
    return {name.rstrip(b"\0").decode(): content[offset : offset + size] for name, offset, size, _ in index}
