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
DEFAULT, SAME_SIZE, AS_STORED = "default", f"{BASELINE}'s size", f"{BASELINE} as stored"
REPACKED = f"{BASELINE}, -rtr"  # ik_llama.cpp runs with and without it, since it can slow prefill down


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
    """One program on one file."""

    program: str
    setting: str
    file_bytes: int = 0
    peak_bytes: int = 0
    kl: dict[str, float] = field(default_factory=dict)  # on "prose" and "code"; empty if not scored
    speed: dict[str, Speed] = field(default_factory=dict)  # "prefill", "decode", and for some "deep"
    pack_flags: str = ""
    pack_seconds: float | None = None  # only for a pack that reused no work

    @property
    def name(self) -> str:
        return f"{self.program}, {self.setting}"

    @property
    def wrong(self) -> bool:
        """Its KL is beyond what rounding costs: the program does not compute this model."""
        return self.kl.get("prose", 0) > 2


@dataclass
class Results:
    model: str
    machine: str
    peers: str  # their versions and flags
    rounds: int
    chunks: int
    texts: dict[str, str]  # what "prose", "code" and "calibration" are
    rows: list[Row]
    failures: list[str]  # what could not be measured

    def find(self, program: str, setting: str) -> Row | None:
        return next((row for row in self.rows if (row.program, row.setting) == (program, setting)), None)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @staticmethod
    def load(path: Path) -> "Results":
        fields = json.loads(path.read_text())
        for row in fields["rows"]:
            row["speed"] = {name: Speed(**speed) for name, speed in row["speed"].items()}
        return Results(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
