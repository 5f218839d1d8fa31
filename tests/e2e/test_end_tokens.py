"""A folder, its GGUF copy and its pack end an answer at the tokens at which llama.cpp does."""

import re

import pytest
import torch
from gguf_conversion import convert
from tiny_models import byte_tokenizer, edit_json, make_model

SPELLED = "<|im_end|> <|eom_id|> <EOT> <|file_sep|> <|fim_pad|> <|repo_name|>".split()
NAMED = ["<one>", "<two>", "<three>"]
OTHERS = ["<|fim_prefix|>", "<|im_start|>"]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(SPELLED + NAMED + OTHERS)  # not as special ones, as in Qwen's coders
    return tokenizer


@pytest.fixture(scope="module")
def echo():
    """It repeats the last token, since its layers add little and its head is its embedding."""
    model = make_model(vocab_size=272, tie_word_embeddings=True, num_hidden_layers=1)
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter.data /= 100
    model.model.norm.weight.data = torch.ones(model.config.hidden_size)
    return model


def ends_of(hotrow, path, *flags) -> set[str]:
    def answer(token: str) -> str:
        return hotrow("run", "-m", path, "-p", token, "-n", 1, "--temp", 0, "-t", 1, *flags).stdout.strip()

    return {token for token in SPELLED + NAMED + OTHERS if answer(token) != token}


def test_a_folder_and_its_pack_end_where_the_documents_and_the_spellings_say(hotrow, tmp_path, tokenizer, echo):
    echo.save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "generation_config.json", eos_token_id=[tokenizer.token_to_id("<one>")], stop_strings="<two>")
    edit_json(tmp_path / "tokenizer_config.json", eot_token="<three>")
    assert ends_of(hotrow, tmp_path, "--exact") == {*SPELLED, *NAMED}
    hotrow("pack", "-m", tmp_path, "--bits", 16, "-t", 1, "-o", tmp_path / "model.hotrow")
    assert ends_of(hotrow, tmp_path / "model.hotrow") == {*SPELLED, *NAMED}


@pytest.mark.parametrize("names", [("eos", "eot", "eom"), ("fim_pad", "fim_rep", "fim_sep")])
def test_a_gguf_ends_wherever_llama_cpp_does(hotrow, llama_cpp, tmp_path, tokenizer, echo, names):
    content = convert(echo, tokenizer)
    for name, token in zip(names, NAMED, strict=True):
        content.keys[f"tokenizer.ggml.{name}_token_id"] = tokenizer.token_to_id(token)
    path = content.save(tmp_path / "model.gguf")
    theirs = set(re.findall(r"EOG token += \d+ '(<.*)'", llama_cpp("tokenize", "-m", path, "-p", "a")))
    assert {*NAMED, "<|im_end|>"} <= theirs <= ends_of(hotrow, path) == {*SPELLED, *NAMED}


def test_ollama_s_list_of_end_tokens_counts(hotrow, tmp_path, tokenizer, echo):
    content = convert(echo, tokenizer)
    content.keys["tokenizer.ggml.eos_token_ids"] = [tokenizer.token_to_id(token) for token in NAMED]
    assert ends_of(hotrow, content.save(tmp_path / "model.gguf")) == {*SPELLED, *NAMED}
