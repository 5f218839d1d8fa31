"""Running programs, and keeping in the work folder whatever would come out the same again."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class Failure(Exception):
    """One measurement failed; the others go on."""


def say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


@contextmanager
def surviving(what: str, failures: list[str]) -> Iterator[None]:
    """Reports a failure and adds `what` to `failures`, so that it does not cost the rest of a long run."""
    try:
        yield
    except (Failure, OSError) as problem:
        say(f"error: {what}: {problem}")
        failures.append(what)


@dataclass
class Finished:
    output: str
    log: str
    peak_bytes: int  # a child starts from its parent's peak, so this process never holds much


def run(*arguments: object, stdin: str = "", environment: dict[str, str] | None = None) -> Finished:
    line = list(map(str, arguments))
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        given.write(stdin.encode())
        given.seek(0)
        with subprocess.Popen(line, stdin=given, stdout=output, stderr=log, env=os.environ | (environment or {})) as p:
            _, status, usage = os.wait4(p.pid, 0)
            p.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if p.returncode != 0:
            last_words = log.read()[-1500:].decode(errors="replace")
            raise Failure(f"{shlex.join(line)} ended with status {p.returncode}\n{last_words}")
        return Finished(
            output.read().decode(errors="replace"), log.read().decode(errors="replace"), usage.ru_maxrss * 1024
        )


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> str:
    """Identifies a file or folder that is too large to hash."""
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    return " ".join(f"{file.name}:{file.stat().st_size}:{file.stat().st_mtime_ns}" for file in files)


@contextmanager
def pending(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` on success."""
    partial = path.with_name(f"partial.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with pending(path) as partial:
        partial.write_text(text, encoding="utf-8")


def derived(path: Path, sources: Sequence[Path], write: Callable[[Path], object]) -> Path:
    """As make would: writes `path` unless it is newer than its sources. So a file made elsewhere can be put there."""
    if not path.exists() or any(source.stat().st_mtime > path.stat().st_mtime for source in sources):
        say(f"making {path.name}")
        with pending(path) as partial:
            write(partial)
    return path


def remembered(path: Path, key: dict[str, object], compute: Callable[[], Any], product: Path | None = None) -> Any:
    """The value of `compute`, kept in `path`.json for as long as `key` holds and the file that it wrote exists."""
    note = path.with_name(f"{path.name}.json")
    if note.exists() and (product is None or product.exists()):
        kept = json.loads(note.read_text())
        if kept["key"] == key:
            return kept["value"]
    say(f"making {path.name}")
    note.unlink(missing_ok=True)
    value = compute()
    write_text(note, json.dumps({"key": key, "value": value}))
    return value
