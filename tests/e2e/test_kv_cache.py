"""The default context, the KV cache's types, windows and LongRoPE."""

import json
import re
import subprocess

import pytest
import torch
from cli import BINARY
from logits import hotrow_logits, mean_kl
from serving import Server
from tiny_models import byte_tokenizer, make_model, save, save_model
from variants import LONG_ROPE, rope

GREEDY = ("--exact", "--temp", 0, "-t", 1)
PROMPT = "A prompt of 26 byte tokens"


def context_line(hotrow, *arguments, env=None) -> str:
    return re.search(r"^context +(.+)$", hotrow("run", "-p", "a", "-n", 1, *arguments, env=env).stderr, re.M)[1]


def test_the_default_context_is_the_models_limit_or_what_fits(hotrow, tmp_path):
    modest = save_model(tmp_path / "modest", max_position_embeddings=40960)
    assert context_line(hotrow, "-m", modest, "--exact") == "40960 tokens (the model's limit)"
    assert context_line(hotrow, "-m", modest, "--exact", "-c", 100) == "100 tokens (as asked)"
    heads = {"num_attention_heads": 72, "num_key_value_heads": 72, "head_dim": 256}  # 5 TB at its limit
    vast = save_model(tmp_path / "vast", max_position_embeddings=2**24, **heads)
    tokens, reason = re.fullmatch(r"(\d+) tokens \((.+)\)", context_line(hotrow, "-m", vast, "--exact")).groups()
    assert 4096 <= int(tokens) < 2**24 and "memory" in reason


def test_a_card_gets_the_context_that_it_has_room_for(hotrow, gpu, tmp_path):
    folder = save_model(tmp_path / "model", max_position_embeddings=2**20)  # 256 bytes of cache for each token
    hotrow("pack", "-m", folder, "--bits", 16, "-o", folder / "model.hotrow")
    small, large = (
        context_line(hotrow, "-m", folder / "model.hotrow", "--vram-budget", budget, env=gpu)
        for budget in ("14MiB", "400MiB")
    )
    assert small.startswith("32768 tokens") and "off the gpu" in small
    assert large == f"{2**20} tokens (the model's limit)"


def test_longrope_follows_the_sequence_and_not_the_context(hotrow, tmp_path):
    model = make_model("phi3", **rope(LONG_ROPE), original_max_position_embeddings=32)
    ids = byte_tokenizer().encode(PROMPT).ids
    with torch.no_grad():
        for _ in range(20):
            logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1, :256]
            ids.append(logits.argmax().item())
    run = ("run", "-m", save(model, tmp_path / "model"), "-p", PROMPT, *GREEDY)
    assert hotrow.json(*run, "-n", 20)["tokens"] == ids[len(PROMPT) :]
    assert hotrow.json(*run, "-n", 6, "-c", 32)["tokens"] == ids[len(PROMPT) : 32]


def test_smaller_cache_types_cost_more_and_are_reported(hotrow, tmp_path, texts):
    model = save_model(tmp_path / "model", head_dim=64)
    exact, _ = hotrow_logits(hotrow, model, texts["prose"], 128, "--exact")
    costs = []
    for keys, values in [("f16", "f16"), ("Q8_0", "q8_0"), ("q8_0", "q4_0"), ("q4_0", "q4_0")]:
        logits, report = hotrow_logits(hotrow, model, texts["prose"], 128, "--exact", "-ctk", keys, "-ctv", values)
        assert keys.lower() in report["stderr"] and values in report["stderr"]
        costs.append(mean_kl(exact, logits))
    assert costs == sorted(costs) and 0 < costs[0] and costs[1] < 1e-3 and costs[3] < 0.1
    assert "use f16, q8_0 or q4_0" in hotrow.error("run", "-m", model, "-p", "a", "-ctk", "q5_1", status=2)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Its template leaves out earlier answers, as those of thinking models leave out the reasoning."""
    folder = tmp_path_factory.mktemp("models") / "windowed"
    save_model(folder, "mistral", sliding_window=24, max_position_embeddings=4096)
    turn = "{{ m.role[0] }}:{{ m.content if m.role == 'user' or loop.last else m.content[:1] }};"
    (folder / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}a:")
    return folder


def test_a_second_turn_goes_back_to_a_checkpoint(windowed):
    command = [BINARY, "chat", "-m", windowed, "--json", "-n", 500, *GREEDY]
    lines = f"{PROMPT * 20}\nmore\n".encode()
    output = subprocess.run(list(map(str, command)), input=lines, capture_output=True, check=True).stdout
    first, second = map(json.loads, output.splitlines())
    assert second["cached_tokens"] >= first["prompt_tokens"]


def test_going_back_behind_a_window_gives_the_answer_of_a_fresh_run(hotrow, windowed):
    def answer(server, prompt, tokens):
        reply = server("/v1/completions", {"prompt": prompt, "max_tokens": tokens, "temperature": 0}).json
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    prompts = [PROMPT * 20 + " and on it goes", PROMPT * 10 + " and another end"]
    fresh = [hotrow.json("run", "-m", windowed, "-p", prompt, "-n", 10, *GREEDY)["text"] for prompt in prompts]
    with Server(hotrow, "-m", windowed, "--exact") as server:
        answer(server, PROMPT * 20, 400)
        assert answer(server, prompts[0], 10) == (fresh[0], 20 * len(PROMPT))
        assert answer(server, prompts[1], 10) == (fresh[1], 0)


def test_an_unused_context_takes_no_memory(hotrow, tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}  # 1 GiB for each context
    model = save_model(tmp_path / "model", max_position_embeddings=2**17, **heads)
    with Server(hotrow, "-m", model, "--exact", "-c", 2**17, "--parallel", 4) as server:
        assert server("/v1/completions", {"prompt": PROMPT, "max_tokens": 2, "n": 4}).status == 200
        assert server.resident_mib() < 100
