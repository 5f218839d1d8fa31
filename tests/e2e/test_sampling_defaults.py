"""A model's own sampling values replace hotrow's, and flags and requests replace those."""

import json

import pytest
import torch
from gguf_conversion import convert
from serving import Server
from tiny_models import byte_tokenizer, edit_json, make_model
from transformers import AutoModelForCausalLM

WRITTEN = {"temperature": 1.5, "top_k": 0, "top_p": 0.875, "min_p": 0.0, "repetition_penalty": 1.5}
IN_GGUF = {"temp": 1.5, "top_k": 0, "top_p": 0.875, "min_p": 0.0, "penalty_repeat": 1.5, "penalty_last_n": 128}
AS_FLAGS = ["--temp", 1.5, "--top-k", 0, "--top-p", 0.875, "--min-p", 0, "--repeat-penalty", 1.5, "--repeat-last-n", -1]
OURS = ["--temp", 0.8, "--top-k", 40, "--top-p", 0.95, "--min-p", 0.05, "--repeat-penalty", 1]
SUMMARY = "from the model: temp 1.5, top-k 0, top-p 0.875, min-p 0, repeat-penalty 1.5, repeat-last-n 128"
PROMPT = ["-p", "abc", "-n", 30, "--seed", 1, "-t", 1]


def save_gguf(path, sampling: dict):
    file = convert(make_model())
    file.keys |= {f"general.sampling.{key}": value for key, value in sampling.items()}
    return file.save(path)


@pytest.mark.parametrize("source", ["folder", "gguf"])
@pytest.mark.parametrize("packed", [False, True])
def test_written_values_act_as_their_flags_and_flags_replace_them(hotrow, own_llama, tmp_path, source, packed):
    edit_json(own_llama / "generation_config.json", do_sample=True, **WRITTEN)
    model = own_llama if source == "folder" else save_gguf(tmp_path / "model.gguf", IN_GGUF)
    if packed:
        model = hotrow.json("pack", "-m", model, "--bits", 16, "-t", 1, "-o", tmp_path / "model.hotrow")["path"]
    command = ["run", "-m", model, *PROMPT, *([] if packed else ["--exact"])]
    own = hotrow(*command)
    assert f"sampling {SUMMARY}\n" in own.stderr
    assert own.stdout == hotrow(*command, *AS_FLAGS).stdout != hotrow(*command, *OURS).stdout


def test_greedy_decoding_with_a_penalty_and_suppressed_tokens_is_that_of_transformers(hotrow, own_llama):
    text = "".join(map(chr, range(40, 126)))  # longer than llama.cpp's window of 64
    command = ["run", "-m", own_llama, "--exact", "-p", text, "-n", 40, "-t", 1]
    settings = own_llama / "generation_config.json"
    edit_json(settings, do_sample=False, temperature=5.0, repetition_penalty=3.0)
    edit_json(settings, suppress_tokens=[*hotrow.json(*command)["tokens"][:2], 256, 257, 258])
    prompt = torch.tensor([byte_tokenizer().encode(text).ids])
    model = AutoModelForCausalLM.from_pretrained(own_llama, dtype=torch.float32)
    expected = model.generate(prompt, max_new_tokens=40)[0, prompt.shape[1] :].tolist()
    assert hotrow.json(*command)["tokens"] == expected != hotrow.json(*command, "--repeat-last-n", 64)["tokens"]


def test_what_cannot_be_applied_is_named_and_the_rest_is_used(hotrow, own_llama, tmp_path):
    def summary(model) -> str:
        return hotrow("run", "-m", model, "--exact", *PROMPT).stderr.split("sampling ")[1].split("\n")[0]

    off = {"num_beams": 1, "bad_words_ids": [], "top_h": None, "max_length": 20}
    edit_json(own_llama / "generation_config.json", top_k=-1, top_p=7, min_p="low", typical_p=0.5, **off)
    assert summary(own_llama) == (
        "from the model: top-k 0, typical-p 0.5; by default: temp 0.8, top-p 0.95, min-p 0.05; "
        'in the model but not supported: top_p 7, min_p "low"'
    )
    keys = {"top_k": "many", "mirostat": 2, "xtc_probability": 0.0, "sequence": "temperature;top_k"}
    assert summary(save_gguf(tmp_path / "model.gguf", keys)).endswith(
        'not supported: top_k "of the wrong type", mirostat 2, sequence "temperature;top_k"'
    )


def test_chat_and_every_endpoint_take_them_and_a_request_replaces_them(hotrow, own_llama):
    (own_llama / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model = ["-m", own_llama, "--exact"]
    plain = hotrow.json("run", *model, *PROMPT)["text"]
    edit_json(own_llama / "generation_config.json", **WRITTEN)
    expected = hotrow.json("run", *model, *PROMPT)["text"]
    assert json.loads(hotrow("chat", *model, *PROMPT, "--json").stdout)["text"] == expected != plain
    request = {"prompt": "abc", "max_tokens": 30, "seed": 1}
    with Server(hotrow, *model) as server:
        assert server("/v1/completions", request).json["choices"][0]["text"] == expected
        assert server("/completion", {"prompt": "abc", "n_predict": 30, "seed": 1}).json["content"] == expected
        chat = {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 30, "seed": 1}
        assert server("/v1/chat/completions", chat).json["choices"][0]["message"]["content"] == expected
        ours = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1}
        assert server("/v1/completions", request | ours).json["choices"][0]["text"] == plain


def test_the_repeat_penalty_flag_holds_on_completion(hotrow, tiny_llama):
    with Server(hotrow, "-m", tiny_llama, "--exact", "--repeat-penalty", 1) as server:
        assert server("/completion", {"prompt": "a", "n_predict": 0}).json["generation_settings"]["repeat_penalty"] == 1
