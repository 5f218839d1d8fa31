"""Makes one model's files, scores them, and times the programs in turns."""

import argparse
import json
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from .programs import (
    IK_SWITCHES,
    LLAMA_SWITCHES,
    Hotrow,
    IkLlamaCpp,
    LlamaCpp,
    OtherTokens,
    Program,
    Sample,
    describe_machine,
)
from .reference import Reference
from .results import (
    AS_STORED,
    AVX2,
    BASELINE,
    CHUNK,
    DEEP_TOKENS,
    DEFAULT,
    DEPTH,
    HOTROW,
    IK,
    LLAMA_CPP,
    NATIVE,
    WRONG_KL,
    Results,
    Row,
    Speed,
)
from .work import derived, remembered, run, say, stamp, surviving

OTHER_TYPES, OTHER_BUDGETS = ("Q3_K_M", "Q5_K_M"), ("0.025", "0.1")
HOTROW_FLAGS = {NATIVE: (), AVX2: ("--isa", "avx2")}


@dataclass
class Entry:
    row: Row
    program: Program
    samples: list[Sample] = field(default_factory=list)


class Comparison:
    def __init__(self, options: argparse.Namespace, source: Path, f16: Path) -> None:
        self.options, self.f16 = options, f16
        self.hotrow = Hotrow(options.hotrow, options.threads, source, Path(options.prose[0]))
        self.entries: list[Entry] = []
        self.failures: list[str] = []

    def path(self, suffix: str) -> Path:
        return Path(self.options.work, f"{self.hotrow.file.name}.{suffix}")

    def reference(self, name: str, text: str, count: int) -> Reference:
        file, logits = Path(getattr(self.options, text)[0]), self.path(f"{name}.logits")
        reference = Reference(file, self.hotrow.chunks(file, count), logits)
        save = partial(self.hotrow.on(self.hotrow.file, "--exact").save_logits, file, count, logits)
        remembered(logits, {"model": stamp(self.hotrow.file), "tokens": reference.chunks}, save, logits)
        return reference

    @cached_property
    def references(self) -> dict[str, Reference]:
        whole = {text: self.reference(text, text, self.options.chunks) for text in ("prose", "code")}
        return whole | {"check": self.reference("check", "prose", 1)}

    def gguf(self, kind: str) -> Path:
        tools, threads = self.options.llama_tools, self.options.threads
        imatrix = [] if kind == "Q8_0" else [self.imatrix()]  # Q8_0 only serves to make it
        flags = ["--imatrix", *imatrix] if imatrix else []
        return derived(
            self.path(f"{kind}.gguf"),
            [self.f16, *imatrix],
            lambda path: run(tools / "llama-quantize", *flags, self.f16, path, kind, threads),
        )

    def imatrix(self) -> Path:
        model, text = self.gguf("Q8_0"), Path(self.options.calibration[0])
        line = [self.options.llama_tools / "llama-imatrix", "-m", model, "-f", text, "-t", self.options.threads]
        return derived(
            self.path("imatrix.gguf"), [model, text], lambda path: run(*line, "-c", CHUNK, "--no-ppl", "-o", path)
        )

    def kl(self, row: Row, program: Program, text: str) -> float:
        reference = self.references[text]
        key: dict[str, object] = {
            "file": stamp(program.file),
            "program": program.identity(),
            "reference": stamp(reference.logits),
        }
        with TemporaryDirectory(dir=self.options.work) as folder:
            score = partial(program.kl, reference, Path(folder, "logits"))
            return float(remembered(self.path(re.sub(r"[^\w.]+", "-", f"{row.name}.{text}.kl")), key, score))

    def score(self, row: Row, program: Program) -> dict[str, float]:
        kl = {"prose": self.kl(row, program, "prose")}
        with suppress(OtherTokens):
            kl["code"] = self.kl(row, program, "code")
        return kl

    def add(self, row: Row, program: Program) -> None:
        """A program's first right setting on a file is scored. The others are only checked, and take its KL."""
        with surviving(row.name, self.failures):
            row.file_bytes = program.file.stat().st_size
            rows = (entry.row for entry in self.entries)
            scored = [other.kl for other in rows if (other.program, other.file) == (row.program, row.file) and other.kl]
            if self.kl(row, program, "check") <= WRONG_KL:
                row.kl = scored[0] if scored else self.score(row, program)
            say(f"{row.name}: {row.file_bytes} bytes, {'wrong output' if row.wrong else f'KL {row.kl}'}")
            self.entries.append(Entry(row, program))

    def add_peers(self) -> None:
        tokens = list(islice(cycle(self.hotrow.tokens(self.hotrow.text)), DEPTH + DEEP_TOKENS))
        threads, baseline = self.options.threads, self.gguf(BASELINE)
        builds = {NATIVE: (Path(sys.executable), self.options.ik), AVX2: self.options.avx2}
        for build, (python, ik) in builds.items():
            for switches in LLAMA_SWITCHES:
                self.add(
                    Row(LLAMA_CPP, BASELINE, switches, build), LlamaCpp(threads, baseline, tokens, switches, python)
                )
            for switches in IK_SWITCHES:
                self.add(Row(IK, BASELINE, switches, build), IkLlamaCpp(ik, threads, baseline, switches))
        for kind in OTHER_TYPES:
            self.add(Row(LLAMA_CPP, kind), LlamaCpp(threads, self.gguf(kind), tokens))
        LlamaCpp(threads, baseline, tokens).saved_context()

    def pack(self, name: str, *flags: str) -> tuple[Path, float | None]:
        """The file, and the seconds that it took if it reused no work."""
        file, work = self.path(f"{name}.hotrow"), self.path("packing")

        def write() -> float | None:
            start, fresh = time.monotonic(), not work.exists()
            file.unlink(missing_ok=True)
            self.hotrow("pack", "-o", file, "--work", work, *flags)
            return time.monotonic() - start if fresh else None

        maker = self.path(f"{name}.hotrow.maker")
        if not self.options.keep_packs and (not maker.exists() or maker.read_text() != self.hotrow.identity()):
            file.unlink(missing_ok=True)
            maker.write_text(self.hotrow.identity())
        return file, remembered(file, {"model": stamp(self.hotrow.file), "flags": list(flags)}, write, file)

    def add_hotrow(self) -> None:
        shutil.rmtree(self.path("packing"), ignore_errors=True)  # another build may have left it
        try:
            default, seconds = self.pack("default")
            for build, flags in HOTROW_FLAGS.items():
                self.add(Row(HOTROW, DEFAULT, build=build, pack_seconds=seconds), self.hotrow.on(default, *flags))
                self.add(Row(HOTROW, AS_STORED, build=build), self.hotrow.on(self.gguf(BASELINE), *flags))
            for budget in OTHER_BUDGETS:
                with surviving((row := Row(HOTROW, f"--max-kl {budget}")).name, self.failures):
                    self.add(row, self.hotrow.on(self.pack(f"kl{budget}", "--max-kl", budget)[0]))
        finally:
            shutil.rmtree(self.path("packing"), ignore_errors=True)

    def time_deep(self, timed: list[Entry]) -> None:
        """hotrow's default, and each peer's setting that decodes fastest on the baseline."""
        for program in (HOTROW, LLAMA_CPP, IK):
            own = [entry for entry in timed if (entry.row.program, entry.row.build) == (program, NATIVE)]
            if own := [entry for entry in own if entry.row.file in (DEFAULT, BASELINE) and not entry.row.wrong]:
                best = max(own, key=lambda entry: entry.row.speed["decode"].mean)
                with surviving(f"{best.row.name}, after {DEPTH:,} tokens", self.failures):
                    best.row.speed["deep"] = best.program.time_deep(self.options.rounds)
                    say(f"after {DEPTH} tokens: {best.row.name}: decode {best.row.speed['deep'].mean:.1f}")

    def time(self) -> Results:
        os.sync()  # or writing back would share the cores
        # The rows that the ratios compare take their turns side by side, since a machine's speed drifts.
        turns = sorted(self.entries, key=lambda entry: (entry.row.file not in (DEFAULT, BASELINE), entry.row.build))
        for index in range(self.options.rounds):
            for entry in turns:
                with surviving(f"{entry.row.name}, in round {index + 1}", self.failures):
                    entry.samples.append(sample := entry.program.time_round())
                    say(
                        f"round {index + 1}: {entry.row.name}: prefill {sample.prefill:.1f}, decode {sample.decode:.1f}"
                    )
        timed = [entry for entry in self.entries if entry.samples]
        for entry in timed:
            row = entry.row
            row.speed["prefill"] = Speed.of([sample.prefill for sample in entry.samples])
            row.speed["decode"] = Speed.of([sample.decode for sample in entry.samples])
            row.peak_bytes = max(sample.peak_bytes for sample in entry.samples)
            row.read_share = fmean(sample.read_share for sample in entry.samples)
        self.time_deep(timed)
        return Results(
            model=self.hotrow.file.name,
            has_experts="num_experts_per_tok" in (self.hotrow.file / "config.json").read_text(),
            machine=describe_machine(self.hotrow.on(self.path("default.hotrow")).bench(1, 1, 1)),
            llama_version=LlamaCpp(self.options.threads, self.f16, []).identity(),
            rounds=self.options.rounds,
            chunks=self.options.chunks,
            texts={name: getattr(self.options, name)[1] for name in ("prose", "code", "calibration")},
            rows=[entry.row for entry in timed],
            failures=self.failures,
        )


def measure_bandwidth(options: argparse.Namespace) -> str:
    """`hotrow bench` on a generated pack of 8B shape, with each build's kernels, as JSON."""
    say("timing a generated pack of 8B shape")
    with TemporaryDirectory(dir=options.work) as folder:
        run(options.generator, "8b", 0, file := Path(folder, "8b.hotrow"))
        hotrow = Hotrow(options.hotrow, options.threads, file, Path(options.prose[0]))
        # The prefill reads every row, so that decode takes no page faults.
        reports = [hotrow.on(file, *flags).bench(16, 16, options.rounds) for flags in HOTROW_FLAGS.values()]
    return json.dumps([report | {"machine": describe_machine(report)} for report in reports], indent=1)
