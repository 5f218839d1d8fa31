"""Runs the hotrow program."""

import json
import os
import re
import resource
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

BINARY = Path(os.environ.get("HOTROW_BINARY", Path(__file__).parents[2] / "build" / "hotrow"))
TIMEOUT = 900  # seconds; only there to end a hang
STANDIN = {"LD_LIBRARY_PATH": str(BINARY.parent / "standin"), "CUDA_VISIBLE_DEVICES": "0", "STANDIN_SM_COUNT": "2"}
STANDIN["HOTROW_SELF_CHECK"] = "0"  # it would add seconds to every test; test_gpu.py runs it
# Measured costs would make the drafts, and so the rounding, depend on the load; test_speculation.py measures them.
os.environ["HOTROW_DRAFT_COSTS"] = "assume"


@dataclass
class Hotrow:
    """hotrow on the CPU, with its Hub cache and its pack cache under `home`."""

    home: Path

    @property
    def cache(self) -> Path:
        return self.home / "cache" / "hotrow"

    def start(self, *arguments, env=None, wrapper=(), **streams) -> subprocess.Popen[str]:
        isolation = {
            "HF_HOME": str(self.home / "huggingface"),
            "HF_HUB_CACHE": str(self.home / "huggingface" / "hub"),
            "XDG_CACHE_HOME": str(self.cache.parent),
            "CUDA_VISIBLE_DEVICES": "",
        }
        return subprocess.Popen(
            [*map(str, wrapper), BINARY, *map(str, arguments)],
            env=os.environ | isolation | (env or {}),
            encoding="utf-8",
            **({"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams),
        )

    def __call__(self, *arguments, status=0, file_size_limit=None, **options) -> subprocess.CompletedProcess[str]:
        """Checks the exit status, and that a failure comes with its cause and a fix."""
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if file_size_limit is not None:  # inherited; a preexec_fn would not be safe beside torch's threads
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, limits[1]))
        try:
            process = self.start(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with process:
            try:
                stdout, stderr = process.communicate(timeout=TIMEOUT)
            finally:
                process.kill()
        assert process.returncode == status, stderr
        if status != 0:
            assert "error: " in stderr and "\n  fix: " in stderr and "a fault in hotrow" not in stderr, stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def error(self, *arguments, status=1, **options) -> str:
        result = self(*arguments, status=status, **options)
        assert result.stdout == ""
        return result.stderr

    def kill_once_written(self, path: Path, *arguments) -> None:
        with self.start(*arguments) as process:
            while process.poll() is None and not path.exists():
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -signal.SIGKILL

    def least_budget(self, model) -> int:
        """The bytes of VRAM that the stand-in needs for the model, as the refusal of a smaller budget gives them."""
        refusal = self.error("run", "-m", model, "-p", "a", "--vram-budget", "1B", env=STANDIN)
        number, unit = re.search(r"needs at least ([\d.]+) (KiB|MiB)", refusal).groups()
        return int((float(number) + 0.05) * {"KiB": 2**10, "MiB": 2**20}[unit])


def replay(path, share, text):
    """Compares the CPU with a split that has `share` of the weights on the stand-in and repeats the CPU's choices."""
    command = [BINARY.parent / "replay_on_gpu", path, str(share), text]
    return json.loads(subprocess.run(command, env=STANDIN, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT).stdout)
