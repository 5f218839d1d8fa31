"""`hotrow chat`, in a pipe and on a terminal."""

import fcntl
import json
import os
import re
import select
import struct
import subprocess
import termios
import time

import pytest
from cli import BINARY
from tiny_models import save_model

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
EXACT = ("--exact", "-t", 1)
GREEDY = (*EXACT, "--temp", 0)
SHORT = ("--json-schema", '{"const": "abc"}', "-n", 3)  # three bytes, whatever the weights are


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It has a token for each byte, and no end token."""
    folder = save_model(tmp_path_factory.mktemp("models") / "talker", max_position_embeddings=2**16)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def piped(model, text: bytes, *flags, status=0) -> tuple[list[dict], str]:
    command = [BINARY, "chat", "-m", model, "--json", *map(str, GREEDY + flags)]
    result = subprocess.run(command, input=text, capture_output=True, timeout=300)
    assert result.returncode == status, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr.decode()


class Terminal:
    def __init__(self, model, *flags):
        self.screen, side = os.openpty()
        fcntl.ioctl(side, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        command = ["setsid", "--ctty", BINARY, "chat", "-m", model, *map(str, EXACT + flags)]
        environment = os.environ | {"TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull}
        self.process = subprocess.Popen(command, stdin=side, stdout=side, stderr=side, env=environment)
        os.close(side)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)

    def expect(self, pattern: bytes) -> re.Match:
        while not (match := re.search(pattern, self.unread, re.DOTALL)):
            assert select.select([self.screen], [], [], 60)[0], self.unread[-500:]
            self.unread += os.read(self.screen, 65536)
        self.unread = self.unread[match.end() :]
        return match

    def wait_for_editor(self) -> None:
        """It shows its prompt a moment before it takes over the keys."""
        deadline = time.monotonic() + 60
        while termios.tcgetattr(self.screen)[3] & termios.ICANON:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def type(self, keys: str, prompt: bytes = rb"\n> ") -> None:
        self.expect(prompt)
        self.wait_for_editor()
        os.write(self.screen, keys.encode())

    def prompt_tokens(self) -> int:
        return int(self.expect(rb"\[prompt (\d+) tokens")[1])


def test_one_answer_is_the_continuation_of_the_template(hotrow, talker, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfText\r\n")
    flags = ("-m", talker, *GREEDY, "-n", 20)
    answer = hotrow("chat", *flags, "--system", "Be brief", "-f", tmp_path / "a.txt", "-p", "Why?")
    assert answer.stdout == hotrow("run", *flags, "-p", "s:Be brief;u:Text\n\nWhy?;a:").stdout


def test_a_real_model_answers_and_remembers(smollm):
    answers, _ = piped(smollm, b"What is the capital of France?\nWhich city did you just name?\n", "-n", 40)
    assert answers[0]["stop"] == "end_of_text" and all("Paris" in answer["text"] for answer in answers)
    assert answers[1]["cached_tokens"] == answers[0]["prompt_tokens"] + answers[0]["answer_tokens"]


def test_a_later_turn_uses_the_cache_and_gives_what_a_fresh_start_gives(hotrow, talker):
    (first, second), _ = piped(talker, b"\xef\xbb\xbfHello\r\n\nAgain", "-n", 12)
    assert first["prompt_tokens"] == len("u:Hello;a:") <= second["cached_tokens"]
    fresh = hotrow.json("run", "-m", talker, *GREEDY, "-n", 12, "-p", f"u:Hello;a:{first['text']};u:Again;a:")
    assert (second["text"], second["prompt_tokens"]) == (fresh["text"], fresh["prompt_tokens"])


def test_a_full_context_forgets_the_oldest_exchanges_and_says_so(talker):
    answers, log = piped(talker, b"0123456789\n" * 9, *SHORT, "-c", 90, "--system", "S")
    sizes = [answer["prompt_tokens"] for answer in answers]
    assert len(sizes) == 9 and max(sizes) <= 87 and sizes != sorted(sizes)
    assert "the context of 90 tokens is full: forgetting the oldest" in log
    assert min(answer["cached_tokens"] for answer in answers[1:]) >= len("s:S;u:")

    [answer], log = piped(talker, b"Hi\n", "-c", 32)
    assert answer["stop"] == "context_full" and "stopped: the context of 32 tokens is full" in log
    answers, log = piped(talker, b"x" * 40 + b"\nHi\n", "-c", 32, status=2)
    assert not answers and "45 tokens, and the context holds 32" in log


def test_wrong_input_names_its_cause(hotrow, talker, tiny_llama):
    assert "has no chat template" in hotrow.error("chat", "-m", tiny_llama, "--exact", "-p", "a")
    hotrow("chat", "-m", tiny_llama, *GREEDY, "-p", "a", "-n", 1, "--chat-template", talker / "chat_template.jinja")
    assert '"not"' in hotrow.error("chat", "-m", "missing", "--json-schema", '{"not": {"const": 1}}', status=2)
    assert "not UTF-8" in piped(talker, b"\xe9\n", status=2)[1]


def test_lines_can_be_edited_and_recalled(talker, tmp_path):
    history = tmp_path / "history"
    with Terminal(talker, *SHORT, "--history", history) as terminal:
        terminal.type("bé!\x7f\x01a\r")  # backspace, and the start of the line
        assert terminal.prompt_tokens() == len("u:abé;a:".encode())
        terminal.type("/clear\r")
        terminal.type('"""\r')
        for line in ["one", "two", '"""']:
            terminal.type(line + "\r", rb"\n\. ")
        assert terminal.prompt_tokens() == len("u:one\ntwo;a:")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    assert history.read_text().startswith("abé\n/clear\n") and history.stat().st_mode & 0o077 == 0
    history.chmod(0o644)
    with Terminal(talker, *SHORT, "--history", history) as terminal:
        terminal.type("\x1b[A" * 3 + "\r")
        assert terminal.prompt_tokens() == len("u:one;a:")
    assert history.stat().st_mode & 0o077 == 0


def test_ctrl_c_stops_the_answer_and_not_the_program(talker):
    with Terminal(talker, "-c", 2**16, "--temp", 5, "--top-k", 0) as terminal:
        terminal.type("Hi\r")
        shown = terminal.expect(rb"Hi\r?\n(.{2000})")[1]
        assert b"\x1b" not in shown and b"\x07" not in shown
        os.write(terminal.screen, b"\x03")
        terminal.expect(rb"\nstopped\r\n\[prompt")
        terminal.type("unwanted")
        terminal.expect(b"unwanted")
        assert termios.tcgetattr(terminal.screen)[6][termios.VINTR] == b"\0"  # a signal could fall between two reads
        os.write(terminal.screen, b"\x03")
        terminal.type("/exit\r")
        assert terminal.process.wait(60) == 0


def test_a_message_that_is_too_long_can_be_typed_again(talker):
    with Terminal(talker, *SHORT, "-c", 32) as terminal:
        terminal.type("x" * 40 + "\r")
        terminal.expect(b"the context holds 32")
        terminal.type("Hi\r")
        assert terminal.prompt_tokens() == len("u:Hi;a:")
