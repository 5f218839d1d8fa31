"""Speculative decoding on a real model."""

import pytest

LINE = "The quick brown fox jumps over the lazy dog, and then it runs into the forest.\n"


def test_repeated_text_is_guessed_and_stays_the_same(shared_hotrow, smollm_pack, tmp_path):
    if shared_hotrow.json("doctor")["cpu"]["isa"] == "scalar":
        pytest.skip("scalar kernels do not guess")
    flags = ("-m", smollm_pack["path"], "-t", 1, "--temp", 0, "-n", 80)
    run = ("run", *flags, "-p", LINE * 4)
    guessing, plain = shared_hotrow.json(*run), shared_hotrow.json(*run, "--no-speculation")
    assert guessing["text"] == plain["text"] and plain["text"].startswith(LINE * 4)
    assert plain["guessed_tokens"] == 0 and 30 < guessing["accepted_tokens"] <= guessing["guessed_tokens"]
    figures = f"{guessing['accepted_tokens']} of {guessing['guessed_tokens']} guessed tokens accepted"
    assert figures in shared_hotrow(*run).stderr

    (tmp_path / "bare.jinja").write_text("{{ messages[0].content }}")
    chat = ("chat", *flags, "-p", LINE * 4, "--chat-template", tmp_path / "bare.jinja")
    for switch, expected in [((), guessing), (("--no-speculation",), plain)]:
        answer = shared_hotrow.json(*chat, *switch)
        assert answer["text"].strip() == expected["text"].strip()
        assert answer["accepted_tokens"] == expected["accepted_tokens"]
