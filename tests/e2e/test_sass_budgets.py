"""The check of compiled kernels fails for each fault that it is there to find."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "sass-budgets"
MULTIPLY, SPILL = "IDP.4A.S8.S8 R0, R1, R2, R0", "STL [R1+0x4], R0"


def faults_of_gather(folder, before, loop):
    code = [*before, *loop, f"@P0 BRA {16 * len(before):#x}", "EXIT"]
    lines = [f"  /*{16 * index:04x}*/  {instruction} ;  /* 0x00 */" for index, instruction in enumerate(code)]
    (folder / "sm_86").write_text("Function : gather_rows_int8\n" + "\n".join(lines))
    said = subprocess.run([sys.executable, SCRIPT, folder / "sm_86"], capture_output=True, text=True, check=False)
    return [line for line in said.stderr.splitlines() if "gather_rows_int8" in line]


def test_a_spill_outside_the_loop_passes(tmp_path):
    assert faults_of_gather(tmp_path, [SPILL], [MULTIPLY] + 10 * ["NOP"]) == []


@pytest.mark.parametrize(
    ("loop", "fault"),
    [([MULTIPLY, SPILL], "spills"), ([MULTIPLY] + 20 * ["NOP"], "over its budget"), (["HFMA2 R0"], "no loop with IDP")],
)
def test_a_fault_in_the_loop_is_named(tmp_path, loop, fault):
    (found,) = faults_of_gather(tmp_path, [MULTIPLY], loop)
    assert fault in found
