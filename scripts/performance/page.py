"""The text of docs/performance.md. Every figure in it comes from the results."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .results import (
    AVX2,
    BASELINE,
    CHUNK,
    DECODE_TOKENS,
    DEPTH,
    HOTROW,
    IK,
    LLAMA_CPP,
    NATIVE,
    PREFILL_TOKENS,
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
    """For the default pack's figure, divided by the best of the peers' on the baseline."""

    column: Column
    bound: float
    build: str = NATIVE
    peer: str | None = None  # None for both
    with_experts: float | None = None  # the bound, if it differs

    def cells(self, models: Sequence[Results]) -> list[str]:
        bound = f"{'≥' if self.column.more_is_better else '≤'} {self.bound:g}"
        bound += f", or {self.with_experts:g} with experts" if self.with_experts else ""
        return [self.column.title, self.build, self.peer or "the best peer", bound, *map(self._outcome, models)]

    def _outcome(self, results: Results) -> str:
        row = results.default(self.build)
        peers = [peer for peer in results.baselines(self.build) if self.peer in (None, peer.program)]
        if not peers:
            return "no right output"
        best = max(peers, key=lambda peer: (self.column.value(peer) is not None, self.column.merit(peer)))
        ours, theirs = self.column.value(row) if row else None, self.column.value(best)
        if ours is None or not theirs:
            return "not measured"
        ratio, bound = ours / theirs, self.with_experts if results.has_experts and self.with_experts else self.bound
        return verdict(f"{ratio:.2f}", ratio >= bound if self.column.more_is_better else ratio <= bound)


GOALS = (
    Goal(FILE, 1),
    Goal(PROSE, 1),
    Goal(CODE, 1),
    Goal(DECODE, 1.6, with_experts=2),
    Goal(DEEP, 1.6),
    Goal(PREFILL, 2),
    Goal(DECODE, 1.6, AVX2, with_experts=2),
    Goal(PREFILL, 2, AVX2, LLAMA_CPP),
    Goal(PREFILL, 1.3, AVX2, IK),
)
BANDWIDTH_GOAL = 0.85


def verdict(text: str, met: bool) -> str:
    return text if met else f"**{text}, missed**"


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def in_order(results: Results) -> list[Row]:
    """By build, hotrow first, and each program's rows from the best KL to the worst."""
    programs = [HOTROW, LLAMA_CPP, IK]
    return sorted(
        results.rows, key=lambda row: (row.build == AVX2, programs.index(row.program), row.kl.get("prose", 0))
    )


def model_section(results: Results) -> Iterator[str]:
    yield f"## {results.model}"
    columns = (PREFILL, DECODE, DEEP, PROSE, CODE, FILE, MEMORY)
    yield table(
        ["Build", "Program", "Setting", *(column.title for column in columns)],
        [[row.build, row.program, row.setting, *(column.cell(row) for column in columns)] for row in in_order(results)],
    )
    notes = [f"Measured on {results.machine}."]
    if (default := results.default(NATIVE)) and default.pack_seconds:
        notes.append(f"The default pack took {default.pack_seconds:.0f} s to make.")
    if any(row.wrong for row in results.rows):
        notes.append("**The rows without a KL give wrong output on this model**, so nothing is compared with them.")
    if any(row.kl.keys() == {"prose"} for row in results.rows):
        notes.append("The GGUF file splits the code into other tokens, so hotrow is not scored on that as stored.")
    if results.failures:
        notes.append(f"**These failed:** {'; '.join(results.failures)}.")
    yield paragraph(" ".join(notes))


def losses(results: Results) -> Iterator[list[str]]:
    for ours in (row for row in in_order(results) if row.program == HOTROW and not row.wrong):
        peers = [row for row in results.rows if row.program != HOTROW and row.build == ours.build and not row.wrong]
        equals = [
            peer
            for peer in peers
            if peer.file_bytes == ours.file_bytes or any(peer.kl[text] <= kl for text, kl in ours.kl.items())
        ]
        for column in (PREFILL, DECODE, DEEP, FILE, MEMORY):
            rivals = [peer for peer in equals if None not in (column.value(peer), column.value(ours))]
            if rivals and column.merit(best := max(rivals, key=column.merit)) > column.merit(ours):
                kls = "; ".join(f"{kl.cell(ours)} against {kl.cell(best)}" for kl in (PROSE, CODE) if kl.value(ours))
                yield [ours.setting, column.title, column.cell(ours), column.cell(best), best.name, kls]


def losses_section(models: Sequence[Results]) -> Iterator[str]:
    yield "## Where hotrow loses"
    yield paragraph("""Each column in which a peer of the same build wins, on the same file or with a KL as low as
        hotrow's on prose or on code. The best such peer is named.""")
    for results in models:
        yield f"### On {results.model}"
        rows = list(losses(results))
        titles = ["hotrow's setting", "Column", "hotrow", "Peer", "Which peer", "KL on prose; on code"]
        yield table(titles, rows) if rows else "No such peer wins a column."


def bandwidth_section(models: Sequence[Results], generated: Sequence[Any]) -> Iterator[str]:
    yield "## Bandwidth"
    reads = " and ".join(f"{report['stream_gb_s']:.0f}" for report in generated)
    machine = f", on {generated[0]['machine']}. Its two plain reads gave {reads} GB/s" if generated else ""
    yield paragraph(f"""The bytes that the default pack's decode reads in a second, as a share of a plain read by the
        same threads in the same process. The goal is {BANDWIDTH_GOAL:.0%}. The 8B shape is a generated pack with random
        weights{machine}.""")
    shares = {
        results.model: [row.read_share if (row := results.default(build)) else 0 for build in (NATIVE, AVX2)]
        for results in models
    }
    shares["Llama 3 8B's shape"] = [report["decode_gb_s"] / report["stream_gb_s"] for report in generated] or [0, 0]
    yield table(
        ["Model", NATIVE, AVX2],
        [
            [name, *(verdict(f"{share:.0%}", share >= BANDWIDTH_GOAL) if share else "not measured" for share in both)]
            for name, both in shares.items()
        ],
    )


def method_section(results: Results) -> Iterator[str]:
    yield "## Method"
    yield paragraph(f"""The programs take turns, warmed up, for {results.rounds} rounds, and every round counts. Each
        peer is built once for the CPU and once for AVX2 alone, beside which hotrow runs with `--isa avx2`. Both have
        flash attention and huge pages; llama.cpp is llama-cpp-python {results.llama_version}. Their files are
        quantised with an importance matrix from {results.texts["calibration"]}. Memory is the peak resident size in
        the rounds.""")
    yield paragraph(f"""KL is from the source weights, on the same {results.chunks * SCORED:,} tokens of each text for
        all: the second halves of chunks of {CHUNK}. The prose is {results.texts["prose"]}, and the code is
        {results.texts["code"]}. Each program is scored once on each file. Its other settings and builds repeat that
        figure, and are checked for right output on one chunk.""")


def render_page(models: Sequence[Results], bandwidth: Sequence[Any]) -> str:
    parts = [
        "# Performance",
        paragraph("""hotrow beside llama.cpp and ik_llama.cpp. Speeds are tokens a second, ± their standard deviation.
            KL is the divergence from the source weights; lower is better. `scripts/performance-page` measured all
            of this and wrote the page; [Benchmarks](benchmarks.md) says how to run it, and
            [how far to trust a ratio](benchmarks.md#reading-the-spread)."""),
        "![Decode speed against KL for each model, with each file's size and peak memory](performance.png)",
        f"## Against {BASELINE}",
        paragraph(f"""The default pack's figure, divided by a peer's on {BASELINE} at its best setting for that figure.
            Nothing here uses [drafts](speculation.md#the-gain)."""),
        table(
            ["Figure", "Build", "Divided by that of", "Goal", *(results.model for results in models)],
            [goal.cells(models) for goal in GOALS],
        ),
        *(part for results in models for part in model_section(results)),
        *losses_section(models),
        *bandwidth_section(models, bandwidth),
        *method_section(models[0]),
    ]
    return "\n\n".join(parts) + "\n"
