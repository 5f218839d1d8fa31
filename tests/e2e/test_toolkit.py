"""Which compiler the scripts give a build, with stand-ins for the driver's and the toolkit's programs."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
CUDA_11 = ("11.8", "sm_61 sm_86 sm_90")
CUDA_12_0 = ("12.0", "sm_61 sm_86 sm_90")
CUDA_12_9 = ("12.9", "sm_61 sm_86 sm_120")
CUDA_13 = ("13.0", "sm_75 sm_86 sm_120")


def program(path: Path, script: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)
    return path


def compiler(path: Path, release: str, codes: str) -> Path:
    return program(path, f"[[ $1 == --version ]] && echo 'tools, release {release}, V' || printf '%s\\n' {codes}")


def changes_compiler(folder: Path, command: str, installed, cards: str) -> bool:
    """`installed` is a compiler's release and codes, or else the value that CMake has kept."""
    fetched = compiler(folder / "hotrow/cuda-12.9/bin/hotrow-nvcc", *CUDA_12_9)
    configured = installed if isinstance(installed, str) else compiler(folder / "a toolkit/nvcc", *installed)
    (folder / "build").mkdir()
    (folder / "build/CMakeCache.txt").write_text(f"HOTROW_NVCC:FILEPATH={configured}\n")
    program(folder / "bin/nvidia-smi", cards)
    program(folder / "bin/cmake", 'echo "${@: -1}"')
    script = f'set -euo pipefail; source "$1/common.sh"; source "$1/toolkit.sh"; root=$2; {command}'
    env = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}", "XDG_CACHE_HOME": str(folder)}
    said = subprocess.check_output(["bash", "-c", script, "bash", SCRIPTS, folder], env=env, text=True)
    assert said in ("", f"-DHOTROW_NVCC={fetched}\n")
    return bool(said)


@pytest.mark.parametrize(
    ("installed", "cards", "changes"),
    [
        ("HOTROW_NVCC-NOTFOUND", "echo 8.6", True),
        ("HOTROW_NVCC-NOTFOUND", "exit 127", False),
        ("HOTROW_NVCC-NOTFOUND", "echo 'No devices were found'; exit 6", False),
        ("OFF", "echo 8.6", False),
        (CUDA_11, "echo 8.6", True),
        (CUDA_12_0, "echo 8.6", False),
        (CUDA_12_0, "echo 12.0", True),
        (CUDA_13, "echo 8.6; echo 12.0", False),
        (CUDA_13, "echo 8.6; echo 6.1", True),
    ],
)
def test_a_run_gets_a_compiler_for_each_card(tmp_path, installed, cards, changes):
    assert changes_compiler(tmp_path, "cover_cards", installed, cards) == changes


@pytest.mark.parametrize(
    ("installed", "changes"),
    [("HOTROW_NVCC-NOTFOUND", True), ("OFF", True), (CUDA_12_0, True), (CUDA_13, True), (CUDA_12_9, False)],
)
def test_a_package_gets_one_for_pascal_to_blackwell(tmp_path, installed, changes):
    assert changes_compiler(tmp_path, "require_gpu_code 61 120", installed, "exit 127") == changes
