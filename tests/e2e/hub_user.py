"""A user of the mock Hub."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mock_hub import MODEL, MockHub, cut, read_tree

WEIGHTS = "model.safetensors"
PART = 100_000  # bytes; less than the weights
PROMPT = ("--exact", "-p", "hi", "-n", "1")


@dataclass
class User:
    """Runs hotrow and huggingface_hub against the mock, with one cache for both."""

    hotrow: Any
    hub: MockHub
    home: Path

    @property
    def env(self) -> dict[str, str]:
        inherited = "HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_HUB_OFFLINE TRANSFORMERS_OFFLINE".split()
        return dict.fromkeys(inherited, "") | {
            "HF_ENDPOINT": self.hub.url,
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_TOKEN_PATH": str(self.home / "token"),
            "no_proxy": "127.0.0.1",
        }

    @property
    def cache(self) -> Path:
        return self.home / "hub" / "models--owner--name"

    @property
    def snapshot(self) -> Path:
        return self.cache / "snapshots" / self.hub.commit

    def cached_files(self) -> dict[str, bytes]:
        return read_tree(self.snapshot)

    def run(self, *options: str, name: str = MODEL, status: int = 0, **env: str) -> str:
        """Returns all that was printed. Afterwards, `hub.requests` holds this run's requests."""
        self.hub.requests.clear()
        result = self.hotrow("run", "-m", name, *PROMPT, *options, env=self.env | env, status=status)
        return str(result.stdout + result.stderr)

    def start(self) -> Any:
        return self.hotrow.start("run", "-m", MODEL, *PROMPT, env=self.env)

    def snapshot_download(self, **env: str) -> Path:
        code = f"import huggingface_hub; print(huggingface_hub.snapshot_download('{MODEL}'))"
        output = subprocess.check_output([sys.executable, "-c", code], env=self.env | env, text=True, timeout=60)
        return Path(output.strip())

    def kill_during_weights(self) -> None:
        self.hub.faults[WEIGHTS] = [cut(PART, stall=True)]
        partial = self.cache / "blobs" / f"{self.hub.checksum(WEIGHTS)}.incomplete"
        with self.start() as process:
            try:
                wait_until(lambda: partial.exists() and partial.stat().st_size == PART)
            finally:
                process.kill()


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def weight_offsets(hub: MockHub) -> list[int]:
    return [request.first_byte for request in hub.requests if request.to_storage]
