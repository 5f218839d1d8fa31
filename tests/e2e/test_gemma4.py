"""Gemma 4: its published layouts, heads of 512, the layers that a prompt skips, and its tokenizer."""

import json
import re

import numpy as np
import pytest
import torch
from gguf import TokenType
from gguf_conversion import convert
from gguf_files import Type
from logits import MAX_KL, hotrow_logits, mean_kl, token_kl, transformers_logits
from test_architectures import rewrite_config, rewrite_weights
from test_gguf_tokenizer import PLAIN_TEXT, TEXT, tokenize, write_vocabulary
from test_tokenizer import random_text
from tiny_models import byte_tokenizer, save
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, GemmaTokenizer
from variants import CONTEXT, VARIANTS

SMALL_TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("name", "towers"),
    [
        (
            "gemma4_text",
            {
                "vision_config": SMALL_TOWER | {"intermediate_size": 8, "num_key_value_heads": 2},
                "audio_config": SMALL_TOWER,
            },
        ),
        ("gemma4_unified_text", {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8}, "audio_config": {}}),
    ],
)
def test_the_text_part_of_a_multimodal_folder_matches(assert_matches, tmp_path, name, towers):
    text = VARIANTS[name].model(pad_token_id=258)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(name.removesuffix("_text"), text_config=text.config, **towers)
    )
    model.model.language_model.load_state_dict(text.model.state_dict())
    assert_matches(save(model, tmp_path), model.eval())


def test_a_folder_matches_with_the_published_keys_for_heads_of_512(assert_matches, hotrow, texts, ids, tmp_path):
    model = VARIANTS["gemma4_unified_text"].model(global_head_dim=512)

    def as_published(config):
        del config["per_layer_config"]
        config |= {"global_head_dim": 512, "num_global_key_value_heads": 1}

    rewrite_config(save(model, tmp_path), as_published)
    assert_matches(tmp_path, model)
    actual, _ = hotrow_logits(hotrow, tmp_path, texts["prose"], CONTEXT, "--exact", "-ctk", "q8_0", "-ctv", "q8_0")
    assert mean_kl(transformers_logits(model, ids), actual) < 100 * MAX_KL


def test_unused_keys_and_values_are_skipped(assert_matches, tmp_path):
    """The published E models have them in the layers that read another's cache."""
    model = VARIANTS["gemma4_text"].model()
    shapes = {"k_proj": (32, 72), "v_proj": (32, 72), "k_norm": (16,)}
    unused = {f"model.layers.3.self_attn.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    rewrite_weights(save(model, tmp_path), lambda tensors: tensors | unused)
    assert_matches(tmp_path, model)
    content = convert(model)
    for name, shape in zip(("attn_k", "attn_v", "attn_k_norm"), shapes.values(), strict=True):
        content.tensors[f"blk.3.{name}.weight"] = np.ones(shape)
    assert_matches(content.save(tmp_path / "model.gguf"), model)


def test_a_prompt_of_several_batches_continues_as_in_transformers(hotrow, texts, tmp_path):
    """Only its last token goes through the layers that keep no cache."""
    model = VARIANTS["gemma4_text, all at once and uneven"].model(max_position_embeddings=1024)
    prompt = texts["prose"].read_text().encode("ascii", "ignore").decode()[:700]
    ids = torch.tensor([byte_tokenizer().encode(prompt).ids])
    expected = model.generate(ids, max_new_tokens=8, do_sample=False, suppress_tokens=[256, 257, 258])[0, 700:]
    answer = hotrow.json("run", "-m", save(model, tmp_path), "--exact", "--temp", 0, "-t", 1, "-p", prompt, "-n", 8)
    assert answer["text"] == byte_tokenizer().decode(expected.tolist())


def test_a_quantised_gguf_packs(hotrow, tmp_path, texts):
    model = VARIANTS["gemma4_text"].model(hidden_size=96, intermediate_size=160)
    source, pack = convert(model).with_types(Type.Q8_0).save(tmp_path / "model.gguf"), tmp_path / "model.hotrow"
    hotrow("pack", "-m", source, "--bits", 16, "-o", pack)
    expected, actual = (hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "--prefill")[0] for path in (source, pack))
    assert token_kl(expected, actual).median() < 0.015


def test_the_tokenizer_in_a_gguf_matches_transformers_and_llama_cpp(hotrow, llama_cpp, tmp_path):
    markers = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trained.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    first_tokens = markers + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=first_tokens, limit_alphabet=200, show_progress=False)
    # Without what llama.cpp would take for control tokens, or a NUL, at which it ends a token.
    lines = (re.sub("[|/\0]", "", random_text(seed, 12, rare_share=0)) for seed in range(1000))
    trained.train_from_iterator(lines, trainer)
    learnt = json.loads(trained.to_str())["model"]
    library = GemmaTokenizer(vocab=learnt["vocab"], merges=[*map(tuple, learnt["merges"])])
    tokens = sorted(learnt["vocab"], key=learnt["vocab"].get)
    types = [TokenType.CONTROL] * len(markers) + [TokenType.BYTE] * 256
    keys = {
        "token_types": types + [TokenType.NORMAL] * (len(tokens) - len(types)),
        "token_merges": [" ".join(pair) for pair in learnt["merges"]],
        "bos_token_id": 2,
        "add_bos_token": False,  # as the first files have it
    }
    path = write_vocabulary(tmp_path / "a.gguf", "gemma4", tokens, **keys)
    assert tokenize(hotrow, path, TEXT) == [2, *library.encode(TEXT, add_special_tokens=False)]
    actual = tokenize(hotrow, path, PLAIN_TEXT)
    options = ("-f", tmp_path / "text.txt", "--ids", "--no-escape", "--log-disable")
    assert actual[1:] == json.loads(llama_cpp("tokenize", "-m", path, *options, "--no-bos").splitlines()[-1])
