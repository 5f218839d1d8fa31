"""What a run measures. It is saved as JSON, from which the page is made."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, stdev

PREFILL_TOKENS, DECODE_TOKENS = 512, 128
DEPTH, DEEP_TOKENS = 4096, 32  # tokens of context, and those decoded after them
CHUNK = 512  # tokens; as in `hotrow perplexity`, the second half is scored, bar the last token
SCORED = CHUNK // 2 - 1

HOTROW, LLAMA_CPP, IK = "hotrow", "llama.cpp", "ik_llama.cpp"
BASELINE = "Q4_K_M"
DEFAULT, AS_STORED = "default", f"{BASELINE} as stored"
NATIVE, AVX2 = "native", "AVX2"  # the instructions that all three programs are held to
WRONG_KL = 2  # beyond what rounding costs: the program does not compute this model


@dataclass
class Speed:
    """Tokens a second."""

    mean: float
    deviation: float | None  # None for a single sample

    @staticmethod
    def of(samples: list[float]) -> "Speed":
        return Speed(fmean(samples), stdev(samples) if len(samples) > 1 else None)


@dataclass
class Row:
    """One program on one file, with one setting."""

    program: str
    file: str  # a GGUF type, or how hotrow packed the model
    switches: str = ""
    build: str = NATIVE
    file_bytes: int = 0
    peak_bytes: int = 0
    kl: dict[str, float] = field(default_factory=dict)  # on "prose" and "code"; empty if wrong
    speed: dict[str, Speed] = field(default_factory=dict)  # "prefill", "decode", and for some "deep"
    read_share: float = 0  # hotrow's decode, of a plain read in the same process
    pack_seconds: float | None = None  # only for a pack that reused no work

    @property
    def wrong(self) -> bool:
        """A program that fails its check is not scored."""
        return not self.kl

    @property
    def setting(self) -> str:
        return f"{self.file}, {self.switches}" if self.switches else self.file

    @property
    def name(self) -> str:
        return f"{self.program}, {self.setting}" + (f", {AVX2}" if self.build == AVX2 else "")


@dataclass
class Results:
    model: str
    has_experts: bool
    machine: str
    llama_version: str
    rounds: int
    chunks: int
    texts: dict[str, str]  # what "prose", "code" and "calibration" are
    rows: list[Row]
    failures: list[str]  # what could not be measured

    def default(self, build: str) -> Row | None:
        return next((row for row in self.rows if (row.file, row.build) == (DEFAULT, build)), None)

    def baselines(self, build: str) -> list[Row]:
        """The peers that give right output on the baseline's file."""
        return [row for row in self.rows if (row.file, row.build) == (BASELINE, build) and not row.wrong]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @staticmethod
    def load(path: Path) -> "Results":
        fields = json.loads(path.read_text())
        for row in fields["rows"]:
            row["speed"] = {name: Speed(**speed) for name, speed in row["speed"].items()}
        return Results(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
