"""`run`, `chat` and `serve` have the same stop strings, schemas and log-probabilities."""

import json

import pytest
import torch
from serving import Server
from tiny_models import byte_tokenizer, edit_json
from transformers import AutoModelForCausalLM

FLAGS = ["--exact", "-t", 1, "-p", "abc", "--temp", 0]


@pytest.fixture
def model(own_llama):
    """It writes only letters, and its template adds nothing to a message."""
    (own_llama / "chat_template.jinja").write_text("{{ messages[0].content }}")
    others = [id for token, id in byte_tokenizer().get_vocab().items() if not (token.isascii() and token.isalpha())]
    edit_json(own_llama / "generation_config.json", suppress_tokens=others)
    return own_llama


@pytest.mark.parametrize("command", ["run", "chat"])
def test_an_answer_ends_before_the_first_stop_string(hotrow, model, command):
    start = [command, "-m", model, *FLAGS, "-n", 30]
    whole = hotrow.json(*start)["text"]
    stop = whole[10:14]
    cut = whole[: whole.index(stop)]
    answer = hotrow.json(*start, "--stop", "---", "--stop", stop, "--stop", whole[:9] + "!")
    assert (answer["text"], answer["stop"], answer["stop_string"]) == (cut, "stop_string", stop)
    assert hotrow(*start, "-r", stop).stdout == cut + "\n"
    assert hotrow(*start, "--reverse-prompt", whole[-3:] + "!").stdout == whole + "\n"
    assert "--stop is empty" in hotrow.error(*start, "--stop", "", status=2)


def test_the_models_own_stop_strings_end_every_kind_of_answer_but_json(hotrow, model):
    start = ["-m", model, *FLAGS, "-n", 30]
    whole = hotrow.json("run", *start)["text"]
    schema = ["--json-schema", '{"const": "hello"}']
    edit_json(model / "generation_config.json", stop_strings=["ell", whole[10:14]])
    cut = whole[: whole.index(whole[10:14])]
    for command in ("run", "chat"):
        answer = hotrow.json(command, *start)
        assert (answer["text"], answer["stop"]) == (cut, "end_of_text")
    assert "not supported" not in hotrow("run", *start).stderr
    with Server(hotrow, "-m", model, "--exact") as server:
        request = {"prompt": "abc", "temperature": 0, "max_tokens": 30}
        choice = server("/v1/completions", request).json["choices"][0]
        assert (choice["text"], choice["finish_reason"]) == (cut, "stop")
        assert server("/v1/completions", request | {"ignore_eos": True}).json["choices"][0]["text"] == whole
    edit_json(model / "generation_config.json", suppress_tokens=[], eos_token_id=byte_tokenizer().token_to_id("!"))
    for command in ("run", "chat"):
        assert json.loads(hotrow.json(command, *start, *schema)["text"]) == "hello"


def test_log_probabilities_are_those_of_transformers(hotrow, model):
    start = ["-m", model, *FLAGS, "-n", 5, "--logprobs", 3]
    answer = hotrow.json("run", *start)
    prompt = byte_tokenizer().encode("abc").ids
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        rows = reference(torch.tensor([prompt + answer["tokens"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for entry, token, row in zip(answer["logprobs"], answer["tokens"], rows, strict=True):
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        best = row[: byte_tokenizer().get_vocab_size()].topk(3).values.tolist()
        assert [other["logprob"] for other in entry["top_logprobs"]] == pytest.approx(best, abs=1e-3)
    assert "".join(entry["token"] for entry in answer["logprobs"]) == answer["text"]
    assert hotrow.json("chat", *start)["logprobs"] == answer["logprobs"]
    assert "without --json" in hotrow.error("run", *start, status=2)
