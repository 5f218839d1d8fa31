"""Text that a user gives: it must be UTF-8, and none of it is dropped."""

import json
import os
import subprocess

import pytest

EXACT = ("--exact", "-t", 1)
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
FIRST_BAD_BYTE = {"utf-16": "0xFF at byte offset 0", "utf-16-le": "0x00 at byte offset 1"}


@pytest.fixture
def model(own_llama):
    (own_llama / "chat_template.jinja").write_text(TEMPLATE)
    return own_llama


@pytest.mark.parametrize("encoding", FIRST_BAD_BYTE)
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_model_document_in_utf16_is_named(hotrow, model, name, encoding):
    (model / name).write_text((model / name).read_text("utf-8"), encoding)
    error = hotrow.error("chat", "-m", model, *EXACT, "-p", "a", "-n", 1)
    assert f"line 1: the byte {FIRST_BAD_BYTE[encoding]} is not UTF-8 text" in error and "JSON" not in error
    assert name in error or "the chat template of own llama" in error


@pytest.mark.parametrize(
    "line",
    [
        "run -f",
        "chat -f",
        "chat -p a --chat-template",
        "bench -f",
        "tokenize -f",
        "perplexity -f",
        "profile --exact -f",
        "serve --port 0 --api-key-file",
    ],
)
def test_every_file_gets_one_message_with_its_name_and_the_place(hotrow, model, tmp_path, line):
    path = tmp_path / "latin.txt"
    path.write_bytes("one\r\ncafé noir".encode("latin-1"))
    error = hotrow.error(*line.split(), path, "-m", model, *(EXACT if "template" in line else ()))
    assert "latin.txt, line 2: the byte 0xE9 at byte offset 8 is not UTF-8 text\n  fix: convert it" in error


def test_a_streamed_file_is_checked_across_its_blocks(hotrow, model, tmp_path):
    path = tmp_path / "long.txt"
    sound = "a🙂é中\r\n".encode() * 5000
    path.write_bytes(sound + "中".encode()[:2])
    error = hotrow.error("profile", "-m", model, *EXACT, "-f", path)
    assert f"line 5001: the byte 0xE4 at byte offset {len(sound)} is" in error


@pytest.mark.parametrize("line", ["run --prompt", "chat --prompt", "chat --system", "tokenize --prompt"])
def test_an_argument_is_checked_before_the_model_is_looked_for(hotrow, line):
    error = hotrow.error(*line.split(), os.fsdecode(b"caf\xe9"), "-m", "missing", status=2)
    assert f"{line.split()[1]}, line 1: the byte 0xE9 at byte offset 3" in error


def piping(text: str, delay: int = 0) -> list:
    """A wrapper that puts the command behind another in a pipeline. `text` may have printf's escapes."""
    return ["sh", "-c", f"(sleep {delay}; printf '{text}') | \"$@\"", "sh"]


def answer(hotrow, model, *arguments, **options):
    fields = hotrow.json(*arguments, "-m", model, *EXACT, "--temp", 0, "-n", 8, **options)
    return fields["prompt_tokens"], fields["text"]


@pytest.mark.parametrize(
    ("line", "whole"),
    [
        ("chat -p Why?", "Notes\n\nWhy?"),
        ("chat -f FILE -p Why?", "Notes\n\nFile\n\nWhy?"),
        ("chat -f /dev/stdin -p Why?", "Notes\n\nWhy?"),
        ("run", "Notes"),
        ("run -p Why?", "Notes\n\nWhy?"),
        ("run -f FILE", "Notes\n\nFile"),
    ],
)
def test_piped_or_redirected_text_comes_before_the_prompt(hotrow, model, tmp_path, line, whole):
    (tmp_path / "file").write_text("File\n")
    (tmp_path / "notes").write_text("Notes\n")
    arguments = [tmp_path / "file" if word == "FILE" else word for word in line.split()]
    expected = answer(hotrow, model, arguments[0], "-p", whole)
    assert answer(hotrow, model, *arguments, wrapper=piping(r"\357\273\277Notes\r\n")) == expected
    with (tmp_path / "notes").open() as notes:
        assert answer(hotrow, model, *arguments, stdin=notes) == expected


def test_a_slow_command_is_waited_for_and_an_idle_pipe_is_not(hotrow, model):
    command = ("run", "-m", model, *EXACT, "-p", "a", "-n", 1, "--json")
    with (
        hotrow.start(*command, wrapper=piping("Notes", delay=5)) as slow,
        hotrow.start(*command, stdin=subprocess.PIPE) as idle,
    ):
        assert idle.wait(60) == 0 and "is not read" in idle.stderr.read()
        assert json.loads(idle.stdout.read())["prompt_tokens"] == 1
        assert json.loads(slow.stdout.read())["prompt_tokens"] == len("Notes\n\na")
    assert answer(hotrow, model, "run", "-p", "a", wrapper=piping(""))[0] == 1


def test_a_pipe_stands_in_for_the_text_file(hotrow, model):
    tokens = json.loads(hotrow("tokenize", "-m", model, wrapper=piping(r"\357\273\277a\0\r\n")).stdout)
    assert len(tokens) == 7  # one for each byte
    flags = ("-m", model, *EXACT)
    assert hotrow.json("perplexity", *flags, "-c", 8, wrapper=piping("x" * 24))["chunks"] == 3
    assert hotrow.json("profile", *flags, "--cpu-bandwidth", 9, wrapper=piping("x" * 24))["measured"]["tokens"] == 24
    for command in ("run", "bench", "tokenize"):
        error = hotrow.error(command, "-m", model, wrapper=piping(r"a\n\351"))
        assert "the standard input, line 2: the byte 0xE9" in error
