"""A prompt far past the context is refused without a count of all its tokens, which the error would give."""

import pytest
from serving import Server
from test_chat import piped

# A tiny model has a token for each byte.
TEXTS = pytest.mark.parametrize(
    ("text", "length"),
    [("ab " * 9000, "over 4224 tokens"), ("a" * 90_000, "over 4224 tokens"), ("a" * 2**21, "MiB of text")],
    ids=["words", "one word", "huge"],
)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("templates") / "plain.jinja"
    path.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    return path


@pytest.fixture(scope="module")
def server(shared_hotrow, tiny_llama, template):
    with Server(shared_hotrow, "-m", tiny_llama, "--exact", "-c", 64, "--chat-template", template) as running:
        yield running


@TEXTS
def test_run_and_chat_refuse_it(hotrow, tiny_llama, template, tmp_path, text, length):
    (tmp_path / "prompt").write_text(text)
    flags = ["-c", 64]
    expected = f"{length}, and the context holds 64"
    assert expected in hotrow.error("run", "-m", tiny_llama, "--exact", *flags, "-f", tmp_path / "prompt")
    assert expected in piped(tiny_llama, text.encode(), *flags, "--chat-template", template, status=2)[1]


@TEXTS
def test_the_server_refuses_it(server, text, length):
    parts = [[text[start : start + 1000] for start in range(0, len(text), 1000)]]
    for path, name, value in [
        ("/v1/completions", "prompt", text),
        ("/completion", "prompt", text),
        ("/v1/chat/completions", "messages", [{"role": "user", "content": text}]),
    ]:
        response = server(path, {name: value})
        assert f"{length}, and the context holds 64" in response.error(400)
        assert (response.json["error"]["param"], response.json["error"]["code"]) == (name, "context_length_exceeded")
    assert "over 4224 tokens" in server("/v1/completions", {"prompt": parts}).error(400)
