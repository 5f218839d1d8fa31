"""Seeds for the fuzz targets of templates, grammars, conversations and requests."""

import json
from collections.abc import Iterator
from pathlib import Path

import test_tool_formats as formats
from client_requests import REQUESTS
from test_chat_template import ARGUMENTS, CHATS, RESULT, STYLES, TOOLS, calling
from test_constraint import SCHEMAS
from test_gbnf import GRAMMARS
from test_jinja import CONTEXT, EXPRESSIONS, STATEMENTS


def template_seeds(_: Path) -> Iterator[list[bytes]]:
    for source in STATEMENTS + [f"{{{{ {line} }}}}" for line in EXPRESSIONS]:
        used = {name: value for name, value in CONTEXT.items() if name in source}
        yield [source.encode(), json.dumps(used).encode()]


def schema_seeds(_: Path) -> Iterator[list[bytes]]:
    for schema, _values in SCHEMAS:
        yield [json.dumps(schema).encode()]


def chat_seeds(_: Path) -> Iterator[list[bytes]]:
    messages = json.dumps([*CHATS[1], calling(ARGUMENTS), RESULT | {"content": "<eos>"}])
    for number, style in enumerate(["none", "hermes", "mistral", "llama", "mistral 3", "harmony"]):
        reply = "<think>Hm</think>" * (style == "hermes") + STYLES[style][1]
        yield [text.encode() for text in (chr(number) + "!" * (number % 2), messages, json.dumps(TOOLS), reply)]
    for number, name in enumerate(["Qwen3-Coder", "GLM", "DeepSeek V4", "Glimmer", "Gemma 4", "LFM2"], 6):
        reply = formats.rendered_reply(formats.FORMATS[name][0], formats.CALLS)
        yield [text.encode() for text in (chr(number), messages, json.dumps(formats.TOOLS), reply)]


def gbnf_seeds(_: Path) -> Iterator[list[bytes]]:
    for grammar, *_rest in GRAMMARS:
        yield [grammar.encode()]


def request_seeds(_: Path) -> Iterator[list[bytes]]:
    reply = '<think>Hm.</think>So.<tool_call>{"name": "read", "arguments": {"path": "a"}}</tool_call>'
    others = [("/v1/embeddings", {"input": ["a", "b"]}), ("/tokenize", {"content": "é", "with_pieces": True})]
    others += [("/detokenize", {"tokens": [65, 256]}), ("/v1/completions", {"prompt": [1, 2], "echo": True})]
    for path, body in [*REQUESTS.values(), *others]:
        for fields in ({}, {"stream": False}):
            yield [text.encode() for text in (path.split("?")[0], json.dumps(body | fields), reply)]
