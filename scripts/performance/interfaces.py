"""Each way of asking hotrow for an answer, timed as its user sees it. None drafts tokens, since `bench` does not."""

import ctypes
import http.client
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from .programs import Hotrow
from .work import Failure


@dataclass(frozen=True)
class Question:
    text: str
    tokens: int  # of the answer, at most
    settings: dict[str, Any] = field(default_factory=dict)  # by the names of the server's parameters
    schema: dict[str, Any] | None = None
    earlier: tuple[dict[str, str], ...] = ()  # messages
    caches: bool = True  # whether a server may reuse the start of an earlier prompt

    @property
    def messages(self) -> list[dict[str, str]]:
        return [*self.earlier, {"role": "user", "content": self.text}]


@dataclass
class Timing:
    first_token_s: float
    decode_s: float  # after that token
    tokens: int
    prompt_tokens: int
    text: str = ""

    @property
    def decode_rate(self) -> float:
        if self.tokens < 2:
            raise Failure("an answer ended with its first token")
        return (self.tokens - 1) / self.decode_s


Interface = Callable[[Question], Timing]


def command(hotrow: Hotrow, name: str) -> Interface:
    def ask(question: Question) -> Timing:
        flags = [word for key, value in question.settings.items() for word in (f"--{key.replace('_', '-')}", value)]
        flags += ["--json-schema", json.dumps(question.schema)] if question.schema else []
        answer = hotrow(name, "-p", question.text, "-n", question.tokens, "-s", 1, "--no-speculation", *flags)
        if name == "chat":
            return Timing(answer["prefill_s"], answer["decode_s"], answer["answer_tokens"], answer["prompt_tokens"])
        tokens = len(answer["tokens"])
        prefill_s = answer["prompt_tokens"] / answer["prefill_tok_s"]  # first_token_s includes loading
        return Timing(prefill_s, (tokens - 1) / (answer["decode_tok_s"] or 1), tokens, answer["prompt_tokens"])

    return ask


def chat_body(question: Question) -> dict[str, Any]:
    body = {"messages": question.messages, "max_tokens": question.tokens, "stream_options": {"include_usage": True}}
    return body | ({"json_schema": question.schema} if question.schema else {})


def completions_body(question: Question) -> dict[str, Any]:
    return {key: value for key, value in chat_body(question).items() if key != "messages"} | {"prompt": question.text}


def llama_server_body(question: Question) -> dict[str, Any]:
    body = {"prompt": question.text, "n_predict": question.tokens}
    return body | ({"json_schema": question.schema} if question.schema else {})


def responses_body(question: Question) -> dict[str, Any]:
    body = {"input": question.messages, "max_output_tokens": question.tokens}
    form = {"type": "json_schema", "name": "answer", "schema": question.schema}
    return body | ({"text": {"format": form}} if question.schema else {})


def messages_body(question: Question) -> dict[str, Any]:
    body = {"messages": question.messages, "max_tokens": question.tokens}
    form = {"type": "json_schema", "schema": question.schema}
    return body | ({"output_config": {"format": form}} if question.schema else {})


CHAT = "/v1/chat/completions"
DIALECTS = {
    CHAT: chat_body,
    "/v1/completions": completions_body,
    "/v1/responses": responses_body,
    "/v1/messages": messages_body,
    "/completion": llama_server_body,
}
# In any dialect's event.
PIECE = re.compile(rb'"(?:content|text|delta|reasoning_content|thinking)":("(?:[^"\\]|\\.)+")')
COUNT = re.compile(rb'"(?:completion_tokens|output_tokens|tokens_predicted)":(\d+)')
PROMPT_COUNT = re.compile(rb'"(?:prompt_tokens|input_tokens|tokens_evaluated)":([1-9]\d*)')


def endpoint(port: int, path: str) -> Interface:
    def ask(question: Question) -> Timing:
        body = DIALECTS[path](question) | question.settings | {"stream": True, "model": "any"}
        body["cache_prompt"] = question.caches
        body["ignore_eos"] = question.schema is None and "grammar" not in body
        start, arrivals, pieces, tokens, prompt_tokens = time.perf_counter(), [], [], 0, 0
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise Failure(f"{path} answered {response.read().decode()}")
            for line in response:
                if piece := PIECE.search(line):
                    arrivals.append(time.perf_counter())
                    pieces.append(json.loads(piece[1]))
                if count := COUNT.search(line):
                    tokens = int(count[1])
                if count := PROMPT_COUNT.search(line):
                    prompt_tokens = int(count[1])
        if not arrivals:
            raise Failure(f"{path} sent no text")
        return Timing(arrivals[0] - start, arrivals[-1] - arrivals[0], tokens, prompt_tokens, "".join(pieces))

    return ask


@contextmanager
def server(hotrow: Hotrow, slots: int) -> Iterator[int]:
    """Yields its port."""
    flags = ("--port", 0, "--parallel", slots, "-t", hotrow.threads, "--device", "cpu", "--no-speculation")
    line = list(map(str, (hotrow.binary, "serve", "-m", hotrow.file, *flags, *hotrow.flags)))
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            ready = next(filter(None, (re.match(r"serving .+:(\d+)$", each) for each in process.stderr)), None)
            if ready is None:
                raise Failure("the server did not start")
            yield int(ready[1])
        finally:
            process.terminate()


ON_TEXT = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


def structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


# As in hotrow.h.
SIZE, TEXT, POINTER = ctypes.c_size_t, ctypes.c_char_p, ctypes.c_void_p
LoadOptions = structure(
    **{"context": SIZE, "threads": SIZE, "device": ctypes.c_int, "vram_budget": ctypes.c_uint64},
    **{"max_kl": ctypes.c_double, "exact": ctypes.c_bool, "no_speculation": ctypes.c_bool},
    **{"chat_template": TEXT, "on_note": POINTER, "user": POINTER},
)
Options = structure(
    **{"max_tokens": SIZE, "temperature": ctypes.c_float, "top_k": ctypes.c_int, "top_p": ctypes.c_float},
    **{"min_p": ctypes.c_float, "repeat_penalty": ctypes.c_float, "seed": ctypes.c_int64},
    **{"json_schema": TEXT, "on_text": ON_TEXT, "user": POINTER},
)
Answer = structure(
    **{"text": TEXT, "text_size": SIZE, "reasoning": TEXT, "stop": ctypes.c_int},
    **{f"{kind}_tokens": SIZE for kind in ("prompt", "cached", "answer", "guessed", "accepted")},
)
DEVICE_CPU = 1


def ask_library(hotrow: Hotrow, question: Question) -> Timing:
    calls = ctypes.CDLL(str(hotrow.binary.parent / "libhotrow.so"))
    calls.hotrow_default_options.restype = Options
    calls.hotrow_error_cause.restype = TEXT
    arrivals: list[float] = []

    def check(status: int) -> None:
        if status != 0:
            raise Failure(calls.hotrow_error_cause().decode())

    def on_text(*_: object) -> bool:
        arrivals.append(time.perf_counter())
        return True

    options, answer, model = calls.hotrow_default_options(), Answer(), POINTER()
    options.max_tokens, options.seed, options.on_text = question.tokens, 1, ON_TEXT(on_text)
    options.json_schema = json.dumps(question.schema).encode() if question.schema else None
    load = LoadOptions(threads=hotrow.threads, device=DEVICE_CPU, no_speculation=True)
    check(calls.hotrow_load(bytes(hotrow.file), ctypes.byref(load), ctypes.byref(model)))
    start = time.perf_counter()
    check(calls.hotrow_generate(model, question.text.encode(), ctypes.byref(options), ctypes.byref(answer)))
    calls.hotrow_free(model)
    return Timing(arrivals[0] - start, arrivals[-1] - arrivals[0], answer.answer_tokens, answer.prompt_tokens)


def library(hotrow: Hotrow) -> Interface:
    def ask(question: Question) -> Timing:
        with ProcessPoolExecutor(1) as process:  # later children's peak memory would start from this one's
            return process.submit(ask_library, hotrow, question).result()

    return ask
