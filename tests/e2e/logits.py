"""The logits that hotrow, transformers and llama.cpp give the scored tokens of a text's first chunks."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from cli import TIMEOUT
from tokenizers import Tokenizer

MAX_KL = 1e-4


def first_tokens(tokenizer: Tokenizer, text: Path, context: int) -> list[int]:
    return tokenizer.encode(text.read_text("utf-8")).ids[:context]


def scored(logits) -> torch.Tensor:
    return torch.as_tensor(logits)[len(logits) // 2 : -1]


def transformers_logits(model, ids: list[int], chunks=1) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat(
            [scored(logits) for logits in model(torch.tensor(ids).view(chunks, -1), use_cache=False).logits]
        )


def hotrow_logits(
    hotrow, model: Path, text: Path, context: int, *flags, env=None, chunks=1
) -> tuple[torch.Tensor, dict]:
    """With the JSON of `hotrow perplexity`, and its load report under "stderr"."""
    path = hotrow.home / "logits"
    scoring = ("-f", text, "-c", context, "--chunks", chunks, "--save-logits", path)
    result = hotrow("perplexity", "-m", model, *scoring, *flags, "--json", env=env)
    report = json.loads(result.stdout) | {"stderr": result.stderr}
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32).view(report["tokens"], -1), report


def token_kl(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    assert actual.shape == expected.shape
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


def mean_kl(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return token_kl(expected, actual).mean().item()


@dataclass
class LlamaCpp:
    programs: Path

    def __call__(self, program: str, *arguments) -> str:
        """Returns both streams."""
        command = [self.programs / f"llama-{program}", *map(str, arguments)]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(command, **options, encoding="utf-8", errors="replace", timeout=TIMEOUT)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def logits(self, model: Path, tokenizer: Tokenizer, ids: list[int]) -> torch.Tensor:
        path = model.with_suffix(".results")
        in_float = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
        machine = ("-t", 1, "--device", "none", "--fit", "off")
        self("results", "-m", model, "-p", tokenizer.decode(ids), "-c", len(ids), *in_float, *machine, "-o", path)
        results = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
        assert results["tokens"].tolist() == ids
        return scored(results["logits"].reshape(len(ids), -1).copy())
