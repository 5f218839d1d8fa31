"""KL from the source weights' logits. They are read a row at a time, to keep this process small."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from .results import CHUNK, SCORED
from .work import Failure


def log_probabilities(logits: Path, rows: int) -> Iterator[NDArray[np.float64]]:
    vocabulary = logits.stat().st_size // 4 // rows
    with logits.open("rb") as file:
        for _ in range(rows):
            row = np.fromfile(file, np.float32, vocabulary).astype(np.float64)
            row -= row.max()
            yield row - np.log(np.exp(row).sum())


def mean_kl(expected: Path, actual: Path, rows: int) -> float:
    if actual.stat().st_size != expected.stat().st_size:
        raise Failure("the logits do not have the source's shape\n  fix: give a GGUF of the same model")
    pairs = zip(log_probabilities(expected, rows), log_probabilities(actual, rows), strict=True)
    kl = fmean(float((np.exp(p) * (p - q)).sum()) for p, q in pairs)
    if not np.isfinite(kl):
        raise Failure("the logits are not finite")
    return kl


@dataclass
class Reference:
    text: Path
    chunks: list[list[int]]  # [chunks, CHUNK]: the tokens that every program is fed
    logits: Path  # [chunks * SCORED, vocabulary] in float32

    @property
    def rows(self) -> int:
        return len(self.chunks) * SCORED

    @property
    def vocabulary(self) -> int:
        return self.logits.stat().st_size // 4 // self.rows

    def kl_of(self, logits: Path) -> float:
        return mean_kl(self.logits, logits, self.rows)

    def write_base(self, path: Path) -> None:
        """For --kl-divergence-base: the tokens, then each row of logits as a step, a floor and 16-bit codes."""
        with path.open("wb") as file:
            file.write(b"_logits_" + struct.pack("<3i", CHUNK, self.vocabulary, len(self.chunks)))
            file.write(np.array(self.chunks, np.int32).tobytes())
            for row in log_probabilities(self.logits, self.rows):
                span = 24  # of log probabilities, below the greatest
                step, floor = span / 65535, row.max() - span
                codes = np.rint(np.maximum(row - floor, 0) / step).astype(np.uint16)
                file.write(struct.pack("<2f", step, floor) + codes.tobytes() + bytes(self.vocabulary % 2 * 2))
