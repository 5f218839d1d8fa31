"""The text of docs/performance.md. Every figure in it comes from the results."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .results import (
    BASELINE,
    CHUNK,
    DECODE_TOKENS,
    DEFAULT,
    DEPTH,
    HOTROW,
    IK,
    LLAMA_CPP,
    PREFILL_TOKENS,
    REPACKED,
    SAME_SIZE,
    SCORED,
    Results,
    Row,
)


@dataclass
class Column:
    title: str
    value: Callable[[Row], float | None]
    digits: int
    more_is_better: bool = False
    deviation: Callable[[Row], float | None] = lambda row: None

    def cell(self, row: Row) -> str:
        value, deviation = self.value(row), self.deviation(row)
        if value is None:
            return ""
        return f"{value:.{self.digits}f}" + ("" if deviation is None else f" ± {deviation:.{self.digits}f}")

    def merit(self, row: Row) -> float:
        return (self.value(row) or 0) * (1 if self.more_is_better else -1)


def speed_column(title: str, name: str, digits: int) -> Column:
    return Column(
        title,
        lambda row: row.speed[name].mean if name in row.speed else None,
        digits,
        more_is_better=True,
        deviation=lambda row: row.speed[name].deviation if name in row.speed else None,
    )


PREFILL = speed_column(f"Prefill {PREFILL_TOKENS}", "prefill", 0)
DECODE = speed_column(f"Decode {DECODE_TOKENS}", "decode", 1)
DEEP = speed_column(f"Decode after {DEPTH:,}", "deep", 1)
PROSE = Column("KL, prose", lambda row: row.kl.get("prose"), 4)
CODE = Column("KL, code", lambda row: row.kl.get("code"), 4)
FILE = Column("File, MiB", lambda row: row.file_bytes / 2**20, 0)
MEMORY = Column("Memory, MiB", lambda row: row.peak_bytes / 2**20, 0)


@dataclass
class Goal:
    setting: str  # hotrow's
    column: Column
    peer: str | None  # whose figure divides hotrow's; None for hotrow's itself
    bound: float
    peer_setting: str = BASELINE

    def cells(self, models: Sequence[Results]) -> list[str]:
        over = f"{self.peer}, {self.peer_setting}" if self.peer else ""
        bound = f"{'≥' if self.column.more_is_better else '≤'} {self.bound:g}"
        return [self.setting, self.column.title, over, bound, *map(self._outcome, models)]

    def _outcome(self, results: Results) -> str:
        row, peer = results.find(HOTROW, self.setting), results.find(self.peer or "", self.peer_setting)
        ours = self.column.value(row) if row else None
        theirs = 1 if self.peer is None else self.column.value(peer) if peer else None
        if ours is None or not theirs:
            return "not measured"
        value = ours / theirs
        text = f"{value:.2f}" if self.peer else f"{value:.{self.column.digits}f}"
        met = value >= self.bound if self.column.more_is_better else value <= self.bound
        return verdict(text, met) + (" (its output is wrong)" if peer and peer.wrong else "")


GOALS = (
    Goal(DEFAULT, DECODE, LLAMA_CPP, 1.5),
    Goal(DEFAULT, PREFILL, LLAMA_CPP, 1.8),
    Goal(DEFAULT, DECODE, IK, 1.1, REPACKED),
    Goal(DEFAULT, PREFILL, IK, 1.1, REPACKED),
    Goal(DEFAULT, DECODE, IK, 1.1),
    Goal(DEFAULT, PREFILL, IK, 1.1),
    Goal(DEFAULT, DEEP, LLAMA_CPP, 1.2),
    Goal(DEFAULT, PROSE, None, 0.05),
    Goal(DEFAULT, CODE, None, 0.05),
    Goal(SAME_SIZE, FILE, LLAMA_CPP, 1),
    Goal(SAME_SIZE, PROSE, LLAMA_CPP, 1),
    Goal(SAME_SIZE, CODE, LLAMA_CPP, 1),
    Goal(SAME_SIZE, DECODE, LLAMA_CPP, 1.3),
)
BANDWIDTH_GOAL = 0.7


def verdict(text: str, met: bool) -> str:
    return text if met else f"**{text}, missed**"


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def in_order(results: Results) -> list[Row]:
    """hotrow first, and each program's rows from the best KL to the worst."""
    programs = [HOTROW, LLAMA_CPP, IK]
    return sorted(results.rows, key=lambda row: (programs.index(row.program), row.kl.get("prose", float("inf"))))


def model_section(results: Results) -> Iterator[str]:
    yield f"## {results.model}"
    columns = (PREFILL, DECODE, DEEP, PROSE, CODE, FILE, MEMORY)
    yield table(
        ["Program", "Setting", *(column.title for column in columns)],
        [[row.program, row.setting, *(column.cell(row) for column in columns)] for row in in_order(results)],
    )
    notes = [f"Measured on {results.machine}."]
    if (default := results.find(HOTROW, DEFAULT)) and default.pack_seconds:
        notes.append(f"The default pack took {default.pack_seconds:.0f} s to make.")
    if same_size := results.find(HOTROW, SAME_SIZE):
        notes.append(f"The pack of {SAME_SIZE} is `{same_size.pack_flags}`.")
    if any(not row.kl for row in results.rows):
        notes.append("KL was not measured with `--isa avx2`, and the peers beside that row use AVX-512.")
    if wrong := [row.name for row in results.rows if row.wrong]:
        notes.append(f"""**These give wrong output on this model**, so they are not plotted, and their speeds are only
            a guide: {"; ".join(wrong)}.""")
    if results.failures:
        notes.append(f"**These failed:** {'; '.join(results.failures)}.")
    yield paragraph(" ".join(notes))


def losses(results: Results) -> Iterator[list[str]]:
    for ours in (row for row in in_order(results) if row.program == HOTROW and row.kl):
        peers = [row for row in results.rows if row.program != HOTROW]
        equals = [peer for peer in peers if any(peer.kl[text] <= kl for text, kl in ours.kl.items())]
        for column in (PREFILL, DECODE, DEEP, FILE, MEMORY):
            rivals = [peer for peer in equals if None not in (column.value(peer), column.value(ours))]
            if rivals and column.merit(best := max(rivals, key=column.merit)) > column.merit(ours):
                kls = "; ".join(f"{kl.cell(ours)} against {kl.cell(best)}" for kl in (PROSE, CODE))
                yield [ours.setting, column.title, column.cell(ours), column.cell(best), best.name, kls]


def losses_section(models: Sequence[Results]) -> Iterator[str]:
    yield "## Where hotrow loses"
    yield paragraph("""Each column in which a peer wins while its KL is as low as hotrow's, on prose or on code, with
        the best such peer.""")
    for results in models:
        yield f"### On {results.model}"
        rows = list(losses(results))
        titles = ["hotrow's setting", "Column", "hotrow", "Peer", "Which peer", "KL on prose; on code"]
        yield table(titles, rows) if rows else "No such peer wins a column."


def bandwidth_section(report: Any) -> Iterator[str]:
    yield "## Bandwidth at 8B"
    if report is None:
        yield "Not measured."
        return
    share = report["decode_gb_s"] / report["stream_gb_s"]
    yield paragraph(f"""A generated pack of Llama 3 8B's shape, on {report["machine"]}. Its weights are random, so it
        has no KL. The goal is for decode to read at {BANDWIDTH_GOAL:.0%} of the speed of a plain read.""")
    figures = [f"{report['decode_tok_s']:.1f} ± {report['decode_tok_s_deviation']:.1f}"]
    figures += [f"{report[name]:.1f}" for name in ("bits_read_per_weight", "decode_gb_s", "stream_gb_s")]
    titles = ["Decode", "Bits read for each weight", "Decode, GB/s", "A plain read, GB/s", "Share"]
    yield table(titles, [[*figures, verdict(f"{share:.0%}", share >= BANDWIDTH_GOAL)]])


def method_section(results: Results) -> Iterator[str]:
    yield "## Method"
    yield paragraph(f"""The programs take turns, warmed up, for {results.rounds} rounds. Both peers are compiled for the
        CPU and have flash attention and huge pages; {results.peers}. Their files are quantised with an importance
        matrix from {results.texts["calibration"]}. Memory is the peak resident size in the rounds.""")
    yield paragraph(f"""KL is from the source weights, on the same {results.chunks * SCORED:,} tokens of each text for
        all: the second halves of chunks of {CHUNK}. The prose is {results.texts["prose"]}, and the code is
        {results.texts["code"]}.""")


def render_page(models: Sequence[Results], bandwidth: Any) -> str:
    parts = [
        "# Performance",
        paragraph("""hotrow beside llama.cpp and ik_llama.cpp. Speeds are tokens a second, ± their standard deviation.
            KL is the divergence from the source weights; lower is better. `scripts/performance-page` measured all
            of this and wrote the page; [Benchmarks](benchmarks.md) says how to run it."""),
        "![Decode speed against KL for each model, with each file's size and peak memory](performance.png)",
        f"## Against {BASELINE}",
        table(
            ["hotrow's setting", "Figure", "Divided by that of", "Goal", *(results.model for results in models)],
            [goal.cells(models) for goal in GOALS],
        ),
        *(part for results in models for part in model_section(results)),
        *losses_section(models),
        *bandwidth_section(bandwidth),
        *method_section(models[0]),
    ]
    return "\n\n".join(parts) + "\n"
