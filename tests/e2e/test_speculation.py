"""Speculative decoding, by lookup and from a draft model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from draft_costs import CHEAP, MEASURED, keep_costs
from serving import Server
from tiny_models import save
from variants import VARIANTS

LINE = "The quick brown fox jumps over the lazy dog, and then it runs into the forest.\n"
REPEATS = LINE * 8  # after four, the model is nearly as likely to stop repeating


def test_repeated_text_is_drafted_and_stays_the_same(shared_hotrow, smollm_pack, tmp_path):
    flags = ("-m", smollm_pack["path"], "-t", 1, "--temp", 0, "-n", 80)
    run = ("run", *flags, "-p", REPEATS)
    drafting, plain = shared_hotrow.json(*run), shared_hotrow.json(*run, "--no-speculation")
    assert drafting["text"] == plain["text"] and plain["text"].startswith(LINE * 4)
    assert plain["guessed_tokens"] == 0 and 30 < drafting["accepted_tokens"] <= drafting["guessed_tokens"]
    figures = f"{drafting['accepted_tokens']} of {drafting['guessed_tokens']} draft tokens accepted"
    assert figures in shared_hotrow(*run).stderr

    (tmp_path / "bare.jinja").write_text("{{ messages[0].content }}")
    chat = ("chat", *flags, "-p", REPEATS, "--chat-template", tmp_path / "bare.jinja")
    for switch, expected in [((), drafting), (("--no-speculation",), plain)]:
        answer = shared_hotrow.json(*chat, *switch)
        assert answer["text"].strip() == expected["text"].strip()
        assert answer["accepted_tokens"] == expected["accepted_tokens"]

    request = {"prompt": REPEATS, "temperature": 0, "max_tokens": 80}
    for switch, expected in [((), drafting), (("--no-speculation",), plain)]:
        with Server(shared_hotrow, "-m", smollm_pack["path"], *switch) as server:
            assert server("/v1/completions", request).json["choices"][0]["text"] == expected["text"]
            assert server.metric("accepted_tokens_total") == expected["accepted_tokens"]
            assert server.metric("draft_tokens_total") == expected["guessed_tokens"]


def test_costs_are_measured_once_and_decide_the_drafts(hotrow, tiny_packed):
    def run(*flags, wish=""):
        result = hotrow("run", "-m", tiny_packed, "-p", "ab" * 9, "-n", 2, *flags, env={"HOTROW_DRAFT_COSTS": wish})
        return re.search(r"4 tokens cost (.+) times one.* \((.+)\)", result.stderr).groups()

    assert run("-c", 20)[1] == "assumed, since the context is too short to time"
    assert run() == run() and run()[1] == "measured"
    keep_costs(hotrow, 1, 20, 30, 40, 80, 160, 0)
    assert run()[0] == "40.00"
    assert run("-t", 3)[0] != "40.00" and run("-md", tiny_packed)[0] != "40.00"
    assert run(wish="measure")[0] != "40.00"
    keep_costs(hotrow, 0, -1)
    assert run()[1] == "measured"
    assert "use measure or assume" in hotrow.error(
        "run", "-m", tiny_packed, "-p", "a", env={"HOTROW_DRAFT_COSTS": "x"}, status=2
    )


def test_a_draft_model_leaves_the_answer_as_it_was_in_each_command(hotrow, smollm_pack):
    model = ("-m", smollm_pack["path"], "-md", smollm_pack["path"], "-t", 1)
    hotrow("run", *model, "-p", "a", "-n", 1, env=MEASURED)
    keep_costs(hotrow, *CHEAP)
    for sampling in [("--temp", 0), ("--temp", 0.3, "-s", 1, "--presence-penalty", 0.1)]:
        run = ("-p", "Count to twenty: one, two, three,", "-n", 16, *sampling)
        drafted = hotrow.json("run", *model, *run, env=MEASURED)
        assert drafted["text"] == hotrow.json("run", *model[:2], *run, "--no-speculation")["text"]
        assert drafted["accepted_tokens"] >= 10

    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    question = ("-p", "The capital of France, as JSON", "--temp", 0, "--json-schema", json.dumps(schema))
    answer = hotrow.json("chat", *model, *question, env=MEASURED)
    assert json.loads(answer["text"])["city"] == "Paris" and answer["guessed_tokens"] > 0

    drafts = hotrow.json("bench", *model, "-p", 8, "-n", 16, "-r", 1, env=MEASURED)["drafts"]
    assert drafts["tokens_per_pass"] > 2 and drafts["accepted_tokens"] <= drafts["guessed_tokens"]
    assert drafts["decode_tok_s"] > 0 and drafts["plain_decode_tok_s"] > 0

    starts = ["one, two, three,", "1, 2, 3,", "a, b, c,"]
    requests = [{"prompt": start, "temperature": 0, "max_tokens": 4} for start in starts]
    with Server(hotrow, *model[:4], "--parallel", 3, env=MEASURED) as server, ThreadPoolExecutor() as clients:
        answers = clients.map(lambda request: server("/v1/completions", request).json["choices"][0]["text"], requests)
        assert list(answers) == [" four, five,", " 4, ", " d, e,"]
        assert server.metric("accepted_tokens_total") >= 3


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "gemma3_text", "mixtral"])
def test_drafts_run_on_each_device(hotrow, gpu, packed_variant, name):
    path = packed_variant(name)
    for flags, place in [(("--device", "cpu"), "not used: as for the model"), (("--device", "cuda"), "Simulated GPU")]:
        run = ("run", "-m", path, "-md", path, "-p", "Once upon a time", "-n", 40, "--temp", 0, *flags)
        hotrow(*run, env=gpu | MEASURED)
        keep_costs(hotrow, *CHEAP)
        result = hotrow(*run, "--json", env=gpu | MEASURED)
        assert f"drafter  gpu: {place}" in result.stderr
        assert json.loads(result.stdout)["accepted_tokens"] > 15


def test_a_draft_model_that_cannot_serve_is_refused_before_it_is_packed(hotrow, smollm_pack, tmp_path):
    run = ("run", "-m", smollm_pack["path"], "-p", "a", "-md")
    assert "has another vocabulary" in hotrow.error(*run, save(VARIANTS["llama"].model(), tmp_path))
    assert not list(hotrow.cache.rglob("*.hotrow"))
    assert "does not exist" in hotrow.error(*run, tmp_path / "absent")
    assert "no effect" in hotrow.error(*run, smollm_pack["path"], "--no-speculation", status=2)
