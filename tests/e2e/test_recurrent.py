"""Recurrent models: their folders, going back to a snapshot, and the commands that must know of it."""

import json
import math
import subprocess

import numpy as np
import pytest
from cli import BINARY
from gguf_conversion import convert
from gguf_files import Gguf
from logits import hotrow_logits, token_kl, transformers_logits
from mtp_files import MtpBlock, StreamsBlock
from serving import Server
from tiny_models import byte_tokenizer, save
from transformers import AutoConfig, AutoModelForImageTextToText
from variants import CONTEXT, VARIANTS

GREEDY = ("--exact", "--temp", 0, "-t", 1)
QUESTION = "A question of some length." * 12
END = "<|im_end|>"
OPENING = "assistant:<think> Let me think about it."  # longer than the end of a prompt that the server always runs


@pytest.fixture(scope="module", params=["qwen3_5_text", "qwen4_exp_text, uneven", "nemotron_h, dense", "lfm2"])
def thinker(request, tmp_path_factory):
    """As in Qwen's template, an earlier answer loses its reasoning, and the tag that opened that."""
    model = VARIANTS[request.param].model(max_position_embeddings=2048, tie_word_embeddings=False, eos_token_id=256)
    model.lm_head.weight.data[256:] = 0  # so that no answer ends early
    folder = save(model, tmp_path_factory.mktemp("models") / "thinker")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    turn = "{{ m.role }}:{{ m.content if m.role == 'user' else 'Yes' }}" + END
    (folder / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}" + OPENING)
    return folder


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text"])
def test_the_text_part_of_a_multimodal_folder_matches(assert_matches, tmp_path, name):
    text = VARIANTS[name].model()
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
    config = AutoConfig.for_model(name.removesuffix("_text"), text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    block = (StreamsBlock if name == "qwen4_exp_text" else MtpBlock)(text)
    assert_matches(block.add_to_folder(save(model, tmp_path)), model.eval())


def test_a_gguf_matches_with_merged_tensors_listed_layers_and_an_mtp_block(assert_matches, tmp_path):
    model = VARIANTS["qwen3_5_text, uneven"].model()
    keys = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [False, True, False]}
    content = convert(model).with_keys(keys)
    content.tensors["blk.2.nextn.enorm.weight"] = np.ones(72)
    for merged, parts in {
        "blk.1.attn_qkv_gate": ["blk.1.attn_qkv", "blk.1.attn_gate"],
        "blk.1.ssm_beta_alpha": ["blk.1.ssm_beta", "blk.1.ssm_alpha"],
        "blk.0.attn_qkv": ["blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v"],
    }.items():
        for kind in ("weight", "bias") if merged.startswith("blk.0") else ("weight",):
            content.tensors[f"{merged}.{kind}"] = np.concatenate(
                [content.tensors.pop(f"{part}.{kind}") for part in parts]
            )
    assert_matches(content.save(tmp_path / "model.gguf"), model)


def test_qwen3_next_matches_as_ollama_and_early_converters_wrote_it(assert_matches, tmp_path):
    model = VARIANTS["qwen3_next"].model()
    content = convert(model)
    assert_matches(Gguf("qwen35moe", content.keys, content.tensors).save(tmp_path / "ollama.gguf"), model)
    del content.tensors["blk.0.attn_qkv.weight"], content.tensors["blk.0.attn_gate.weight"]
    content.tensors["blk.0.ssm_in.weight"] = model.model.layers[0].linear_attn.in_proj_qkvz.weight.detach().numpy()
    assert_matches(content.save(tmp_path / "model.gguf"), model)


def test_nemotron_matches_with_its_published_keys_and_an_mtp_block(assert_matches, tmp_path):
    model = VARIANTS["nemotron_h"].model()
    config = json.loads((save(model, tmp_path) / "config.json").read_text())
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": "MEM*E", "time_step_limit": [0.0, math.inf], "remark": 'An " and Infinity'}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(tmp_path, model)

    content = convert(model)
    longer = {key: [*content.keys["{arch}." + key], 2] for key in ("attention.head_count_kv", "feed_forward_length")}
    content = content.with_keys(longer | {"block_count": 6, "nextn_predict_layers": 1})
    content.tensors["blk.5.nextn.enorm.weight"] = np.ones(72)
    assert_matches(content.save(tmp_path / "model.gguf"), model)


def test_latent_experts_with_biases_are_refused_by_name(hotrow, tmp_path):
    save(VARIANTS["nemotron_h, latent experts"].model(mlp_bias=True), tmp_path)
    assert "mlp_bias is not supported beside moe_latent_size" in hotrow.error("run", "-m", tmp_path, "-p", "a")


def test_lfm2_matches_inside_its_multimodal_model(assert_matches, tmp_path):
    text = VARIANTS["lfm2"].model()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("lfm2_vl", text_config=text.config, vision_config=vision, projector_hidden_size=8)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    assert_matches(save(model, tmp_path), model.eval())


def test_a_pack_of_a_gguf_keeps_its_order_of_heads(hotrow, tmp_path, texts, ids):
    model = VARIANTS["qwen3_5_text"].model()
    gguf = convert(model).save(tmp_path / "model.gguf")
    hotrow("pack", "-m", gguf, "--max-kl", 0.02, "-o", tmp_path / "model.hotrow")
    actual, _ = hotrow_logits(hotrow, tmp_path / "model.hotrow", texts["prose"], CONTEXT, "--prefill")
    assert token_kl(transformers_logits(model, ids), actual).median() < 0.03


def test_a_second_turn_of_chat_starts_from_the_last_message(hotrow, thinker):
    command = [BINARY, "chat", "-m", thinker, "--json", "-n", 40, *GREEDY]
    lines = f"{QUESTION}\nmore\n".encode()
    output = subprocess.run(list(map(str, command)), input=lines, capture_output=True, check=True).stdout
    first, second = map(json.loads, output.splitlines())
    assert second["cached_tokens"] == first["prompt_tokens"] - len(OPENING)
    prompt = f"user:{QUESTION}{END}assistant:Yes{END}user:more{END}{OPENING}"
    assert second["text"] == hotrow.json("run", "-m", thinker, "-p", prompt, "-n", 40, *GREEDY)["text"]


def test_a_served_turn_starts_from_the_last_message_and_answers_as_a_fresh_run(hotrow, thinker):
    def answer(server, contents, **fields):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
        fields |= {"messages": messages, "max_tokens": 30, "temperature": 0, "logprobs": True, "top_logprobs": 20}
        return server("/v1/chat/completions", fields).json

    with Server(hotrow, "-m", thinker, "--exact") as server:
        first = answer(server, [QUESTION])
        second = answer(server, [QUESTION, "Yes", "more"])
        fresh = answer(server, [QUESTION, "Yes", "more"], cache_prompt=False)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == first["usage"]["prompt_tokens"] - len(OPENING)
    assert fresh["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["choices"] == fresh["choices"]


def test_profile_and_bench_go_back_to_a_snapshot(hotrow, packed_variant, texts):
    path = packed_variant("qwen3_5_text")
    for flags in (["--plan-only"], ["-f", texts["prose"], "-n", 200]):
        source = path.parent if "--plan-only" in flags else path
        assert hotrow.json("profile", "-m", source, *flags, "--vram-budget", 1)["cpu_bytes_per_token"] == 0
    assert "decode" in hotrow("bench", "-m", path, "-p", 8, "-n", 4, "--depth", 20).stdout
