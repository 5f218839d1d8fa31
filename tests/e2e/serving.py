"""Runs `hotrow serve`, and speaks HTTP to it byte by byte where a client library would not."""

import http.client
import json
import re
import socket
import threading
import time
from pathlib import Path

import openai
from cli import TIMEOUT, Hotrow


def eventually(condition) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def wire(path: str, body=None, method=None, version="1.1", **headers) -> bytes:
    """A request. Underscores in header names become dashes, and None leaves a header out."""
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Host": "localhost", "Content_Length": len(data)} | headers
    lines = [f"{method or ('GET' if body is None else 'POST')} {path} HTTP/{version}"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items() if value is not None]
    return "\r\n".join([*lines, "", ""]).encode() + data


class Response:
    def __init__(self, connection: socket.socket):
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            self.status, self.headers, self.text = response.status, response.headers, response.read().decode()

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self) -> list:
        lines = [event.rpartition("\n")[2].removeprefix("data: ") for event in self.text.split("\n\n")[:-1]]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def error(self, status: int) -> str:
        """Checks the status and the shape, OpenAI's or Anthropic's, and returns the message."""
        assert self.status == status, self.text
        details = set() if self.json.get("type") == "error" else {"param", "code"}
        assert self.json["error"].keys() == {"message", "type"} | details
        return self.json["error"]["message"]


class Server:
    """A context manager, which checks that the server ends with `status`."""

    def __init__(self, hotrow: Hotrow, *flags, env=None, status=0):
        self.process = hotrow.start("serve", "--port", 0, "-t", 1, *flags, env=env)
        self.status = status
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if ready := re.fullmatch(r"serving (.+) at (http://.+:(\d+))\n", line):
                break
        assert self.log and ready, "".join(self.log)
        self.model, self.url, self.port = ready[1], ready[2], int(ready[3])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.reader = threading.Thread(target=self.log.extend, args=(self.process.stderr,))
        self.reader.start()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self.process:
            try:
                if failure is None:
                    self.process.terminate()
                    assert self.process.wait(60) == self.status, "".join(self.log[-20:])
            finally:
                self.process.kill()
                self.reader.join()

    def send(self, data: bytes = b"") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), TIMEOUT)
        connection.sendall(data)
        return connection

    def exchange(self, data: bytes) -> Response:
        with self.send(data) as connection:
            return Response(connection)

    def __call__(self, *arguments, **options) -> Response:
        return self.exchange(wire(*arguments, **options))

    def metric(self, name: str) -> float:
        return float(re.search(rf"^hotrow_{name} (.+)$", self("/metrics").text, re.MULTILINE)[1])

    def resident_mib(self) -> float:
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024
