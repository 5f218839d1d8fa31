"""Runs tests/tools/chat_probe.cpp, and transformers at the same fixed time."""

import json
import subprocess
import tempfile
from datetime import datetime
from pathlib import Path
from unittest import mock

from cli import BINARY, TIMEOUT
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.utils import chat_template_utils

END = "<|im_end|>"
CONTROL = [END, "<|im_start|>", "<s>", "<|python_tag|>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
CONTROL += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "[THINK]", "[/THINK]"]
CONTROL += ["<|channel>", "<channel|>"]
ADDED = ["<tool_call>", "</tool_call>", "<think>", "<|user|>", "<b>"]  # not special; </think> is several tokens

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The <weather> in a city, in °C",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "It's a name", "maxLength": 20},
                "days": {"type": "integer", "description": "How many", "minimum": 1, "maximum": 7},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time", "description": "The time"}}


def probe(folder: Path, cases: list[dict], end: str = END) -> list[dict]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(cases, file)
        file.flush()
        command = [BINARY.with_name("chat_probe"), folder, end, file.name]
        result = subprocess.run(command, capture_output=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.split(b"\n")[:-1]]


def fixed_clock():
    return mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime.fromtimestamp(1.7e9)))


def save_chat_tokenizer(folder: Path) -> Path:
    """A small vocabulary that adds a BOS, with tokens that cross JSON's punctuation and split characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), max_token_length=5, show_progress=False
    )
    sample = [WEATHER, [[10, -2.5e-7], {}], 'мир 中文 🙂 "q" \\ \n', True, None]
    styles = [{"indent": 2}, {"ensure_ascii": False}, {"separators": ",:"}]
    tokenizer.train_from_iterator([json.dumps(sample, **style) for style in styles], trainer)
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    names = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return folder
