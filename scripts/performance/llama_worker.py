"""One job for llama.cpp, in a process of its own so that the peak memory is its own. JSON comes in and goes out.

It uses the low-level calls, so that Python's sampling and copying are not timed.
"""

import contextlib
import ctypes
import json
import re
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

import llama_cpp
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from .results import CHUNK, DECODE_TOKENS, DEEP_TOKENS, DEPTH, PREFILL_TOKENS, SCORED


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def token_array(tokens: list[int]) -> Any:
    return (llama_cpp.llama_token * len(tokens))(*tokens)


def leave_weights_in_file() -> None:
    """llama.cpp's --no-repack, for which the Llama class has no argument."""
    defaults = llama_cpp.llama_model_default_params()
    defaults.use_extra_bufts = False
    llama_cpp.llama_cpp.llama_model_default_params = lambda: defaults


class Worker:
    def __init__(
        self, gguf: str, threads: int, context: int, cache: str = "f16", mapped: bool = False, switches: str = ""
    ) -> None:
        self.python_bytes = peak_bytes()  # not counted against llama.cpp
        self.launched = time.perf_counter()
        cache_type = getattr(llama_cpp, f"GGML_TYPE_{cache.upper()}")
        # A mapped file would count twice, beside its repacked copy. One that does not fit can have no such copy.
        if mapped or "--no-repack" in switches:
            leave_weights_in_file()
        self.model = llama_cpp.Llama(
            gguf,
            n_ctx=context,
            n_batch=CHUNK,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,
            type_k=cache_type,
            type_v=cache_type,
            use_mmap=mapped,
            verbose=False,
        )

    def _rewind(self, depth: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.model.ctx), 0, depth, -1):
            sys.exit("llama.cpp could not cut its cache back")

    def _feed(self, tokens: list[int], all_logits_from: int | None = None) -> None:
        ids = token_array(tokens)  # must outlive the batch, which borrows it
        batch = llama_cpp.llama_batch_get_one(ids, len(tokens))
        if all_logits_from is not None:
            batch.logits = (ctypes.c_int8 * len(tokens))(*(i >= all_logits_from for i in range(len(tokens))))
        if llama_cpp.llama_decode(self.model.ctx, batch) != 0:
            sys.exit("llama_decode failed")
        llama_cpp.llama_synchronize(self.model.ctx)

    def _rate(self, tokens: list[int], batch: int, depth: int = 0) -> float:
        self._rewind(depth)
        start = time.perf_counter()
        for first in range(0, len(tokens), batch):
            self._feed(tokens[first : first + batch])
        return len(tokens) / (time.perf_counter() - start)

    def time_round(self, tokens: list[int]) -> dict[str, float]:
        self._rate(tokens[:32], 32)  # the warm-up that `hotrow bench` takes too
        self._rate(tokens[:4], 1)
        return {
            "prefill": self._rate(tokens[:PREFILL_TOKENS], PREFILL_TOKENS),
            "decode": self._rate(tokens[:DECODE_TOKENS], 1),
            "peak_bytes": peak_bytes() - self.python_bytes,
        }

    def time_launch(self, tokens: list[int]) -> float:
        self._rate(tokens, CHUNK)
        return time.perf_counter() - self.launched

    def time_prompt(self, tokens: list[int], depth: int) -> tuple[float, float]:
        return depth / self._rate(tokens[:depth], CHUNK), self._rate(tokens[depth:], 1, depth)

    def time_decode(self, tokens: list[int]) -> float:
        self._rate(tokens[:4], 1)
        return self._rate(tokens, 1)

    def _logits(self, row: int) -> Any:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.model.ctx, row), (self.model.n_vocab(),))

    def _draft(self, text: list[int], most: int, least_chance: float) -> list[int]:
        """As llama.cpp's server drafts: greedily, until a token is less likely than that among the best ten."""
        held = llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(self.model.ctx), 0) + 1
        pending = text[held:]
        draft: list[int] = []
        while len(draft) < most:
            self._feed(pending)
            logits = self._logits(-1)
            if 1 / np.exp(np.partition(logits, -10)[-10:] - logits.max()).sum() < least_chance:
                break
            pending = [int(logits.argmax())]
            draft += pending
        return draft

    def chat_prompts(self, questions: list[str]) -> list[str]:
        formatter = Jinja2ChatFormatter(self.model.metadata["tokenizer.chat_template"], eos_token="", bos_token="")
        return [formatter(messages=[{"role": "user", "content": question}]).prompt for question in questions]

    def time_answer(self, prompt: str, tokens: int, draft_gguf: str, most: int, least_chance: float) -> float:
        """Tokens a second of a greedy answer, with drafts of up to `most` tokens."""
        text = self.model.tokenize(prompt.encode(), add_bos=False, special=True)
        drafter = Worker(draft_gguf, self.model.n_threads, self.model.n_ctx())
        with contextlib.closing(drafter.model):
            drafter._feed(text)
            self._feed(text)
            text.append(int(self._logits(-1).argmax()))
            first, start = len(text), time.perf_counter()
            while len(text) - first < tokens and self.model.token_eos() not in text[first:]:
                draft = drafter._draft(text, most, least_chance)
                self._feed([text[-1], *draft], all_logits_from=0)
                for row, drafted in enumerate([*draft, None]):
                    text.append(int(self._logits(row).argmax()))
                    if text[-1] != drafted:
                        break
                self._rewind(len(text) - 1)
                drafter._rewind(len(text) - 1)
            return (len(text) - first) / (time.perf_counter() - start)

    def save_context(self, tokens: list[int], path: str) -> None:
        self._rate(tokens[:DEPTH], CHUNK)
        if not llama_cpp.llama_state_seq_save_file(self.model.ctx, path.encode(), 0, token_array(tokens), DEPTH):
            sys.exit(f"llama.cpp could not write {path}")

    def time_deep(self, tokens: list[int], path: str, rounds: int) -> list[float]:
        saved, count = token_array([0] * DEPTH), ctypes.c_size_t()
        read = llama_cpp.llama_state_seq_load_file(self.model.ctx, path.encode(), 0, saved, DEPTH, ctypes.byref(count))
        if not read or saved[: count.value] != tokens[:DEPTH]:
            sys.exit(f"{path} does not hold this context\n  fix: delete it")
        return self._deep_rates(tokens, rounds)

    def _deep_rates(self, tokens: list[int], rounds: int) -> list[float]:
        self._rate(tokens[DEPTH : DEPTH + 4], 1, DEPTH)
        return [self._rate(tokens[DEPTH : DEPTH + DEEP_TOKENS], 1, DEPTH) for _ in range(rounds)]

    def save_logits(self, chunks: list[list[int]], path: str) -> None:
        with open(path, "wb") as file:
            for chunk in chunks:
                self._rewind(0)
                self._feed(chunk, all_logits_from=CHUNK // 2)
                self._write_logits(range(CHUNK // 2, CHUNK // 2 + SCORED), file)

    def score_deep(self, tokens: list[int], path: str, rounds: int) -> list[float]:
        """Saves the logits that `hotrow perplexity -c DEPTH` would, and then times decoding."""
        self._rate(tokens[: DEPTH // 2], CHUNK)
        with open(path, "wb") as file:
            for first in range(DEPTH // 2, DEPTH, CHUNK):
                self._feed(tokens[first : first + CHUNK], all_logits_from=0)
                self._write_logits(range(min(CHUNK, DEPTH - 1 - first)), file)
        return self._deep_rates(tokens, rounds)

    def _write_logits(self, rows: range, file: BinaryIO) -> None:
        for row in rows:
            file.write(ctypes.string_at(llama_cpp.llama_get_logits_ith(self.model.ctx, row), 4 * self.model.n_vocab()))


if __name__ == "__main__":
    job = json.load(sys.stdin)
    worker = Worker(**job["load"])
    with contextlib.closing(worker.model):
        print(json.dumps(getattr(worker, job["name"])(**job["arguments"])))
