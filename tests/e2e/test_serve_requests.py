"""What agents, chat programs and evaluation harnesses send, beside plain chat."""

import copy
import json
import re

import numpy as np
import pytest
import torch
from client_requests import CLAUDE_CODE, CODEX, REQUESTS, text
from gguf_conversion import convert
from serving import Server
from test_chat_template import STYLES
from tiny_models import byte_tokenizer, make_model, save
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
ENDINGS = ("response.completed", "response.incomplete", "message_stop")
GAP_MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(GAP_MARKERS)
    return tokenizer


@pytest.fixture(scope="module")
def server(shared_hotrow, tokenizer, tmp_path_factory):
    file = convert(make_model(max_position_embeddings=32768, vocab_size=tokenizer.get_vocab_size()), tokenizer)
    file.keys |= {"tokenizer.chat_template": STYLES["hermes"][0], "tokenizer.ggml.eos_token_id": 0}
    with Server(shared_hotrow, "-m", file.save(tmp_path_factory.mktemp("models") / "a.gguf"), "-n", 8) as running:
        yield running


@pytest.mark.parametrize("program", REQUESTS)
def test_a_programs_request_is_answered(server, program):
    path, body = REQUESTS[program]
    response = server(path, body | ({"max_tokens": 8} if "max_tokens" in body else {}))
    assert response.status == 200, response.text
    last = response.events[-1]
    assert last.get("type") in ENDINGS or last.get("stop") or "choices" in last


def test_an_agents_long_start_is_computed_once(server):
    instructions = "Take care. " * 2000

    def ask_as_codex(turn: int) -> tuple[int, int]:
        body = CODEX | {"instructions": instructions, "input": CODEX["input"][: 2 + 3 * turn], "stream": False}
        usage = server("/v1/responses", body).json["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]

    def ask_as_claude_code(turn: int) -> tuple[int, int]:
        body = copy.deepcopy(CLAUDE_CODE) | {"stream": False, "max_tokens": 8}
        body["system"] = [text(f"x-anthropic-billing-header: cch={turn};"), text(instructions)]
        usage = server("/v1/messages", body | {"messages": body["messages"][: 1 + 2 * turn]}).json["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]

    for ask in (ask_as_codex, ask_as_claude_code):
        (first, _), (_, cached) = ask(0), ask(1)
        assert first > 20_000 and cached > first - 100


def test_new_fields_are_named_in_a_header_and_unmet_ones_refused_together(server):
    answered = server(CHAT, HELLO | {"next_month": 1, "a\r\nb: é": 2, "store": True, "mirostat": 0})
    assert (answered.status, answered.headers["X-Hotrow-Ignored"]) == (200, "next_month, a%0D%0Ab%3A%20%C3%A9")
    assert "X-Hotrow-Ignored" not in server(CHAT, HELLO).headers
    assert server("/v1/responses", CODEX).headers["X-Hotrow-Ignored"] == "tools.web_search"
    refusal = server(CHAT, HELLO | {"guided_json": {"type": "null"}, "mirostat": 2, "temprature": 0, "maxTokens": 1})
    named = re.findall("`(.+?)`", refusal.error(400))
    assert named == ["guided_json", "mirostat", "temprature", "temperature", "maxTokens", "max_tokens"]


def test_a_grammar_holds_on_every_endpoint_that_takes_one(server):
    grammar = {"grammar": 'root ::= [xy]{3} "z"'}
    answers = [
        server(CHAT, HELLO | grammar).json["choices"][0]["message"]["content"],
        server("/v1/completions", {"prompt": "a"} | grammar).json["choices"][0]["text"],
        server("/completion", {"prompt": "a"} | grammar).json["content"],
    ]
    assert all(re.fullmatch("[xy]{3}z", answer) for answer in answers), answers
    assert "missing" in server(CHAT, HELLO | {"grammar": "root ::= missing"}).error(400)


def test_text_becomes_tokens_and_comes_back(server, tokenizer):
    words = "Grüße <|fim_middle|>"
    tokens = server("/tokenize", {"content": words}).json["tokens"]
    assert tokens == tokenizer.encode(words).ids
    assert server("/detokenize", {"tokens": tokens}).json["content"] == words
    pieces = server("/tokenize", {"content": "aü", "with_pieces": True}).json["tokens"]
    assert [token["piece"] for token in pieces] == ["a", [0xC3], [0xBC]]
    assert "token ids" in server("/detokenize", {"tokens": [10**6]}).error(400)
    props = server("/props").json
    assert props["chat_template"] == STYLES["hermes"][0] and props["default_generation_settings"]["n_ctx"] == 32768


def test_a_gap_is_filled_from_both_sides(server):
    greedy = {"temperature": 0, "max_tokens": 8}
    expected = server("/v1/completions", {"prompt": "{}def f({}): pass{}".format(*GAP_MARKERS)} | greedy).json
    with_suffix = server("/v1/completions", {"prompt": "def f(", "suffix": "): pass"} | greedy).json
    infilled = server("/infill", {"input_prefix": "def f(", "input_suffix": "): pass"} | greedy).json
    assert with_suffix["choices"][0]["text"] == infilled["content"] == expected["choices"][0]["text"]
    assert infilled["tokens_evaluated"] == expected["usage"]["prompt_tokens"]


def test_a_harness_gets_the_log_likelihoods_of_transformers(shared_hotrow, smollm):
    """lm-evaluation-harness sends batches of tokens, and reads all but the first and the last value."""
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    encode = AutoTokenizer.from_pretrained(smollm).encode
    prompts = [encode("The capital of France is Paris.<|im_end|>"), encode("Two and two make five. " * 100)]
    request = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    with Server(shared_hotrow, "-m", smollm, "--exact", "-c", 1024) as server:
        server("/v1/completions", request)  # the cache must not shorten the second answer
        choices = server("/v1/completions", request).json["choices"]
    for tokens, choice in zip(prompts, choices, strict=True):
        expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach()
        ours = choice["logprobs"]
        assert ours["token_logprobs"][0] is None
        np.testing.assert_allclose(ours["token_logprobs"][1:-1], expected[range(len(expected)), tokens[1:]], atol=0.02)
        best = [max(top.values()) for top in ours["top_logprobs"][1:-1]]
        np.testing.assert_allclose(best, expected.max(-1).values, atol=0.02)


@pytest.mark.parametrize("rule", ["lasttoken", "mean_tokens"])
def test_embeddings_are_those_of_transformers(hotrow, tmp_path, rule):
    model = make_model("qwen3", max_position_embeddings=1024)
    folder = save(model.model, tmp_path / "embedder")  # as Qwen3-Embedding is, with no head
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"tie_word_embeddings": True}))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{rule}": True}))
    texts = ["One", "Another, which takes two batches. " * 20]
    states = [model.model(torch.tensor([byte_tokenizer().encode(t).ids])).last_hidden_state[0] for t in texts]
    pooled = torch.stack([state[-1] if rule == "lasttoken" else state.mean(0) for state in states]).detach()
    with Server(hotrow, "-m", folder, "--exact") as server:
        for options in ({}, {"encoding_format": "float"}, {"dimensions": 8}):
            answer = server.client.embeddings.create(model="text-embedding-3-small", input=texts, **options)
            expected = torch.nn.functional.normalize(pooled[:, : options.get("dimensions")])
            np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=2e-3)
        assert answer.usage.prompt_tokens == sum(map(len, texts))


def test_a_model_without_a_pooling_rule_gives_no_embeddings(server):
    assert "--pooling" in server("/v1/embeddings", {"input": "a"}).error(400)
