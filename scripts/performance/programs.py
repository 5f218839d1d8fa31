"""The three programs, each with a file to run, behind one interface."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from .reference import Reference
from .results import CHUNK, DECODE_TOKENS, DEEP_TOKENS, DEPTH, PREFILL_TOKENS, Speed
from .work import Failure, digest, pending, remembered, run, stamp

# hotrow asks for huge pages, so the peers get them too. Both hold their weights in memory from malloc.
PEER_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Each is the fastest for some figure. Both peers have flash attention on by default.
LLAMA_SWITCHES = ("", "--no-repack")
IK_SWITCHES = ("-mqkv -muge", "-mqkv -muge -rtr")  # merged q, k and v; merged up and gate; repacked weights


def describe_machine(report: Any) -> str:
    threads = f"{report['threads']} thread{'s' if report['threads'] > 1 else ''}"
    # A virtual machine's name for its CPU may not say which generation it is.
    family, model = re.findall(r"^(?:cpu family|model)\s*: (\d+)", Path("/proc/cpuinfo").read_text(), re.M)[:2]
    return f"{report['cpu']} (family {family}, model {model}), {threads}, with hotrow's {report['isa']} kernels"


class OtherTokens(Failure):
    """A GGUF file's rules for splitting text can differ from its source's."""


@dataclass
class Sample:
    prefill: float  # tokens a second
    decode: float
    peak_bytes: int
    read_share: float = 0  # hotrow's decode, of a plain read in the same process


@dataclass
class Drafts:
    file: Path
    most: int  # tokens; 0 is no drafts
    least_chance: float


class Program(Protocol):
    file: Path

    def identity(self) -> str:
        """Changes whenever the program's results might."""

    def kl(self, reference: Reference, scratch: Path) -> float: ...

    def time_round(self) -> Sample: ...

    def time_deep(self, rounds: int) -> Speed: ...


@dataclass
class Hotrow:
    binary: Path
    threads: int
    file: Path
    text: Path  # what it is timed on
    flags: tuple[str, ...] = ()

    def on(self, file: Path, *flags: str) -> "Hotrow":
        return replace(self, file=file, flags=flags)

    def __call__(self, command: str, *flags: object) -> Any:
        machine = ("-t", self.threads, "--device", "cpu")
        return json.loads(run(self.binary, command, "-m", self.file, "--json", *machine, *self.flags, *flags).output)

    def tokens(self, text: Path, *flags: str) -> list[int]:
        return list(json.loads(run(self.binary, "tokenize", "-m", self.file, "-f", text, *flags).output))

    def chunks(self, text: Path, count: int) -> list[list[int]]:
        """As `perplexity` cuts them: each starts with the BOS token, where the tokenizer adds one."""
        tokens = self.tokens(text)
        if len(tokens) < count * CHUNK:
            raise Failure(f"{text} has only {len(tokens)} tokens\n  fix: use a longer text, or fewer --chunks")
        bos = tokens[:1] if tokens[0] != self.tokens(text, "--no-bos")[0] else []
        return [bos + tokens[index * CHUNK + len(bos) : (index + 1) * CHUNK] for index in range(count)]

    def save_logits(self, text: Path, chunks: int, path: Path) -> None:
        self("perplexity", "-f", text, "-c", CHUNK, "--chunks", chunks, "--save-logits", path)

    def bench(self, prefill: int, decode: int, repetitions: int, *flags: object) -> Any:
        return self("bench", "-f", self.text, "-p", prefill, "-n", decode, "-r", repetitions, *flags)

    def identity(self) -> str:
        return " ".join((digest(self.binary), *self.flags))

    def kl(self, reference: Reference, scratch: Path) -> float:
        if self.chunks(reference.text, len(reference.chunks)) != reference.chunks:
            raise OtherTokens(f"{self.file} does not give the source's tokens\n  fix: give a GGUF of the same model")
        self.save_logits(reference.text, len(reference.chunks), scratch)
        return reference.kl_of(scratch)

    def time_round(self) -> Sample:
        report = self.bench(PREFILL_TOKENS, DECODE_TOKENS, 1)
        read_share = report["decode_gb_s"] / report["stream_gb_s"]
        return Sample(report["prefill_tok_s"], report["decode_tok_s"], report["peak_rss_bytes"], read_share)

    def time_deep(self, rounds: int) -> Speed:
        report = self.bench(0, DEEP_TOKENS, rounds, "-d", DEPTH)
        return Speed(report["decode_tok_s"], report["decode_tok_s_deviation"])


@dataclass
class LlamaCpp:
    threads: int
    file: Path
    tokens: list[int]  # what it is timed on
    switches: str = ""  # or "--no-repack"
    python: Path = Path(sys.executable)  # whose llama-cpp-python runs

    def _job(self, name: str, context: int, mapped: bool = False, **arguments: object) -> Any:
        load = {"gguf": str(self.file), "threads": self.threads, "context": context, "mapped": mapped}
        job = json.dumps({"name": name, "load": load | {"switches": self.switches}, "arguments": arguments})
        environment = PEER_ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[1])}
        worker = f"{__package__}.llama_worker"
        return json.loads(run(self.python, "-m", worker, stdin=job, environment=environment).output)

    def identity(self) -> str:
        return run(self.python, "-c", "import llama_cpp; print(llama_cpp.__version__)").output.strip()

    def save_logits(self, chunks: list[list[int]], path: Path) -> None:
        self._job("save_logits", CHUNK, chunks=chunks, path=str(path))

    def kl(self, reference: Reference, scratch: Path) -> float:
        self.save_logits(reference.chunks, scratch)
        return reference.kl_of(scratch)

    def time_round(self) -> Sample:
        return Sample(**self._job("time_round", CHUNK, tokens=self.tokens))

    def time_launch(self) -> float:
        """Seconds to load and to give the logits after its tokens, with the faster way of loading."""
        launch = partial(self._job, "time_launch", len(self.tokens), tokens=self.tokens)
        return min(float(launch(mapped=mapped)) for mapped in (False, True))

    def time_prompt(self, depth: int) -> tuple[float, float]:
        """Seconds for the first `depth` of its tokens, and tokens a second for the rest."""
        prefill_s, decode = self._job("time_prompt", len(self.tokens), tokens=self.tokens, depth=depth)
        return prefill_s, decode

    def time_paged_decode(self) -> float:
        return float(self._job("time_decode", len(self.tokens), mapped=True, tokens=self.tokens))

    def chat_prompts(self, questions: Sequence[str]) -> list[str]:
        return list(self._job("chat_prompts", CHUNK, questions=questions))

    def time_answer(self, prompt: str, tokens: int, drafts: Drafts) -> float:
        how: dict[str, Any] = {"draft_gguf": str(drafts.file), "most": drafts.most, "least_chance": drafts.least_chance}
        return float(self._job("time_answer", CHUNK + tokens, prompt=prompt, tokens=tokens, **how))

    def saved_context(self) -> Path:
        """The KV cache after DEPTH tokens, which takes far longer to compute than the decode that is timed."""
        path = self.file.with_suffix(".context")

        def save() -> None:
            with pending(path) as unfinished:
                self._job("save_context", DEPTH + DEEP_TOKENS, tokens=self.tokens, path=str(unfinished))

        remembered(path, {"file": stamp(self.file), "program": self.identity(), "tokens": self.tokens}, save, path)
        return path

    def time_deep(self, rounds: int) -> Speed:
        path = str(self.saved_context())
        return Speed.of(self._job("time_deep", DEPTH + DEEP_TOKENS, tokens=self.tokens, path=path, rounds=rounds))


@dataclass
class IkLlamaCpp:
    folder: Path
    threads: int
    file: Path
    switches: str

    def _bench(self, *flags: object) -> tuple[list[float], int]:
        """Each test's tokens a second, and the peak memory."""
        switches = [word for flag in self.switches.split() for word in (flag, 1)] + ["-mmp", 0]
        line = [self.folder / "llama-bench", "-m", self.file, "-t", self.threads, "-r", 1, "-o", "json", *switches]
        finished = run(*line, *flags, environment=PEER_ENVIRONMENT)
        rates = [float(rate) for rate in re.findall(r'"avg_ts": ([\d.]+)', finished.output)]  # amid its other output
        if not rates:
            raise Failure(f"llama-bench gave no speed:\n{finished.output}")
        return rates, finished.peak_bytes

    def identity(self) -> str:
        return digest(self.folder / "llama-perplexity")

    def kl(self, reference: Reference, scratch: Path) -> float:
        reference.write_base(scratch)
        line = [self.folder / "llama-perplexity", "-m", self.file, "-t", self.threads, "-c", CHUNK, "-b", CHUNK]
        line += [*self.switches.split(), "--log-disable", "--kl-divergence", "--kl-divergence-base", scratch]
        output = run(*line).output
        if not (found := re.search(r"Mean +KLD: +([\d.]+)", output)):
            raise Failure(f"llama-perplexity gave no KL:\n{output}")
        return float(found[1])

    def time_round(self) -> Sample:
        (prefill, decode), peak_bytes = self._bench("-p", PREFILL_TOKENS, "-n", DECODE_TOKENS)
        return Sample(prefill, decode, peak_bytes)

    def time_answer(self, prompt: str, tokens: int, drafts: Drafts) -> float:
        line = [self.folder / "llama-cli", "-m", self.file, "-t", self.threads, "-c", CHUNK + tokens, "-n", tokens]
        line += [*self.switches.split(), "--no-mmap", "--temp", 0, "-p", prompt]
        if drafts.most > 0:
            line += ["-md", drafts.file, "--spec-type", f"draft:n_max={drafts.most},p_min={drafts.least_chance}"]
        with TemporaryDirectory() as folder:  # without a log file, it prints no speed
            log = run(*line, "--log-file", Path(folder, "llama"), environment=PEER_ENVIRONMENT).log
        if not (found := re.search(r": +eval time =.* ([\d.]+) tokens per second", log)):
            raise Failure(f"llama-cli gave no speed:\n{log}")
        return float(found[1])

    def time_deep(self, rounds: int) -> Speed:
        """One sample of as many tokens as the others' rounds, since each sample would prefill again."""
        return Speed.of(self._bench("-p", 0, "-n", 0, "-gp", f"{DEPTH},{rounds * DEEP_TOKENS}")[0])
