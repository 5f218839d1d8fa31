"""Speculative decoding on a real model."""

import pytest
from serving import Server

LINE = "The quick brown fox jumps over the lazy dog, and then it runs into the forest.\n"


def test_repeated_text_is_drafted_and_stays_the_same(shared_hotrow, smollm_pack, tmp_path):
    if shared_hotrow.json("doctor")["cpu"]["isa"] == "scalar":
        pytest.skip("scalar kernels do not speculate")
    flags = ("-m", smollm_pack["path"], "-t", 1, "--temp", 0, "-n", 80)
    run = ("run", *flags, "-p", LINE * 4)
    drafting, plain = shared_hotrow.json(*run), shared_hotrow.json(*run, "--no-speculation")
    assert drafting["text"] == plain["text"] and plain["text"].startswith(LINE * 4)
    assert plain["guessed_tokens"] == 0 and 30 < drafting["accepted_tokens"] <= drafting["guessed_tokens"]
    figures = f"{drafting['accepted_tokens']} of {drafting['guessed_tokens']} draft tokens accepted"
    assert figures in shared_hotrow(*run).stderr

    (tmp_path / "bare.jinja").write_text("{{ messages[0].content }}")
    chat = ("chat", *flags, "-p", LINE * 4, "--chat-template", tmp_path / "bare.jinja")
    for switch, expected in [((), drafting), (("--no-speculation",), plain)]:
        answer = shared_hotrow.json(*chat, *switch)
        assert answer["text"].strip() == expected["text"].strip()
        assert answer["accepted_tokens"] == expected["accepted_tokens"]

    request = {"prompt": LINE * 4, "temperature": 0, "max_tokens": 80}
    for switch, expected in [((), drafting), (("--no-speculation",), plain)]:
        with Server(shared_hotrow, "-m", smollm_pack["path"], *switch) as server:
            assert server("/v1/completions", request).json["choices"][0]["text"] == expected["text"]
            assert server.metric("accepted_tokens_total") == expected["accepted_tokens"]
            assert server.metric("draft_tokens_total") == expected["guessed_tokens"]
