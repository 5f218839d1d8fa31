"""A Hugging Face Hub with one model, on two local ports: the Hub itself, and the storage that it redirects to."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

MODEL = "owner/name"
PAGE_SIZE = 3  # small, so that every listing has several pages


@dataclass
class Request:
    to_storage: bool
    path: str
    authorization: str | None
    first_byte: int
    last_byte: int | None


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    cut_at: int | None = None  # bytes of the body to send before closing the connection
    stall: bool = False  # at the cut, stay silent until `MockHub.release` is set


Fault = Callable[[Reply], Reply]


def refuse(status: int, headers: dict[str, str] | None = None) -> Fault:
    return lambda _: Reply(status, b"refused", headers or {})


def cut(at: int, stall: bool = False) -> Fault:
    return lambda reply: replace(reply, cut_at=at, stall=stall)


def alter(change: Callable[[bytes], bytes]) -> Fault:
    return lambda reply: replace(reply, body=change(reply.body))


def in_lfs(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf", ".pt"))


def git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def read_tree(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()}


class MockHub:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.commit = "a" * 40
        self.revision = "main"
        self.honours_range = True
        self.longest_reply: int | None = None  # if set, storage refuses an open range, and cuts others to this size
        self.listing_overrides: dict[str, dict[str, Any]] = {}  # by file name
        # By file name, "revision" or "tree". Each fault spoils one reply, in order.
        self.faults: dict[str, list[Fault]] = {}
        self.requests: list[Request] = []
        self.release = threading.Event()
        self._servers = [self._serve(to_storage) for to_storage in (False, True)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def publish(self, folder: Path) -> None:
        self.files = read_tree(folder)

    def close(self) -> None:
        self.release.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def checksum(self, name: str) -> str:
        content = self.files[name]
        return hashlib.sha256(content).hexdigest() if in_lfs(name) else git_hash(content)

    def _entry(self, name: str) -> dict[str, Any]:
        size = len(self.files[name])
        entry: dict[str, Any] = {"type": "file", "path": name, "size": size, "oid": git_hash(self.files[name])}
        if in_lfs(name):
            entry |= {"oid": "0" * 40, "lfs": {"oid": self.checksum(name), "size": size, "pointerSize": 134}}
        return entry | self.listing_overrides.get(name, {})

    def _with_fault(self, key: str, reply: Reply) -> Reply:
        return self.faults[key].pop(0)(reply) if self.faults.get(key) else reply

    def _listing(self, path: str, query: str) -> Reply:
        start = int(parse_qs(query).get("cursor", ["0"])[0])
        end = start + PAGE_SIZE
        recursive = parse_qs(query).get("recursive", ["false"])[0].lower()
        names = sorted(name for name in self.files if recursive == "true" or "/" not in name)
        page = [self._entry(name) for name in names[start:end]]
        next_page = f"{self.url}{path}?recursive={recursive}&cursor={end}"
        link = {"Link": f'<{next_page}>; rel="next"'} if end < len(names) else {}
        return Reply(200, json.dumps(page).encode(), link)

    def _content(self, name: str, request: Request) -> Reply:
        content = self.files[name]
        headers = {"ETag": f'"{self.checksum(name)}"', "X-Repo-Commit": self.commit}
        first, last = request.first_byte, request.last_byte
        if request.to_storage and self.longest_reply and last is None:
            return Reply(400)
        if (first == 0 and last is None) or not self.honours_range:
            return Reply(200, content, headers)
        part = content[first : None if last is None else last + 1][: self.longest_reply]
        headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return Reply(206, part, headers)

    def _answer(self, request: Request) -> Reply:
        url = urlsplit(request.path)
        parent, _, last = url.path.rpartition("/")
        last = unquote(last)
        if url.path == f"/api/models/{MODEL}":
            parent, last = f"{url.path}/revision", "main"
        if parent == f"/api/models/{MODEL}/revision":
            if last not in (self.revision, self.commit):
                return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
            return self._with_fault("revision", Reply(200, json.dumps({"id": MODEL, "sha": self.commit}).encode()))
        if url.path == f"/api/models/{MODEL}/tree/{self.commit}":
            return self._with_fault("tree", self._listing(url.path, url.query))
        prefix = "/" if request.to_storage else f"/{MODEL}/resolve/{self.commit}/"
        if not url.path.startswith(prefix):
            return Reply(401)
        last = unquote(url.path.removeprefix(prefix))
        if last not in self.files:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit})
        if request.to_storage or not in_lfs(last):
            return self._with_fault(last, self._content(last, request))
        headers = {
            "Location": f"{self.storage_url}/{last}",
            "X-Repo-Commit": self.commit,
            "X-Linked-Etag": f'"{self.checksum(last)}"',
            "X-Linked-Size": str(len(self.files[last])),
        }
        return Reply(302, b"Found", headers)

    def _serve(self, to_storage: bool) -> ThreadingHTTPServer:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
                authorization = self.headers.get("Authorization")
                request = Request(to_storage, self.path, authorization, int(first), int(last) if last else None)
                hub.requests.append(request)
                reply = hub._answer(request)
                with contextlib.suppress(ConnectionError):  # the client hangs up on replies that it rejects
                    self.send_response(reply.status)
                    for name, value in (reply.headers | {"Content-Length": str(len(reply.body))}).items():
                        self.send_header(name, value)
                    self.end_headers()
                    if self.command == "GET":
                        self.wfile.write(reply.body[: reply.cut_at])
                if reply.stall:
                    hub.release.wait()

            do_HEAD = do_GET

            def log_message(self, format: str, *args: Any) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server
