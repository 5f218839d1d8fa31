"""Every architecture gives the logits that transformers gives, from a folder and from GGUF."""

import json
import re

import numpy as np
import pytest
import torch
from gguf_conversion import convert
from gguf_files import Type
from huggingface_hub import constants
from logits import MAX_KL, first_tokens, hotrow_logits, mean_kl, token_kl, transformers_logits
from safetensors.torch import load_file, save_file
from tiny_models import SHAPE, byte_tokenizer, edit_json, make_model, save
from tokenizers import Tokenizer
from transformers import (
    AutoModelForCausalLM,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    Mistral3Config,
    Mistral3ForConditionalGeneration,
    Mxfp4Config,
)
from variants import ARCHITECTURES, CONTEXT, IN_GGUF, VARIANTS, use_old_rope_keys

GPT2 = "openai-community/gpt2"


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def rewrite_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("name", VARIANTS)
def test_a_folder_matches_and_each_setting_matters(assert_matches, tmp_path, ids, name):
    model = VARIANTS[name].model()
    expected = transformers_logits(model, ids)
    for mistake in VARIANTS[name].mistakes:
        assert mean_kl(expected, transformers_logits(VARIANTS[name].model(**mistake), ids)) > 10 * MAX_KL, mistake
    assert_matches(save(model, tmp_path), model)


@pytest.mark.parametrize("name", IN_GGUF)
def test_a_gguf_copy_matches(assert_matches, hotrow, tmp_path, texts, ids, name):
    model = VARIANTS[name].model()
    path = convert(model).save(tmp_path / "model.gguf")
    assert_matches(path, model)
    assert mean_kl(transformers_logits(model, ids), hotrow_logits(hotrow, path, texts["prose"], CONTEXT)[0]) < MAX_KL


@pytest.mark.parametrize("name", [name for name in IN_GGUF if VARIANTS[name].in_llama_cpp])
def test_llama_cpp_agrees_on_the_gguf_copy(llama_cpp, tmp_path, ids, name):
    model = VARIANTS[name].model()
    actual = llama_cpp.logits(convert(model).save(tmp_path / "model.gguf"), byte_tokenizer(), ids)
    assert mean_kl(transformers_logits(model, ids), actual) < MAX_KL


def test_the_real_gpt2_matches(hotrow, tmp_path, texts):
    env = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_TOKEN_PATH": constants.HF_TOKEN_PATH}
    actual, _ = hotrow_logits(hotrow, GPT2, texts["prose"], 64, "--exact", env=env)
    model, tokenizer = load(GPT2), Tokenizer.from_pretrained(GPT2)
    expected = transformers_logits(model, first_tokens(tokenizer, texts["prose"], 64))
    assert mean_kl(expected, actual) < MAX_KL
    path = convert(model, tokenizer).save(tmp_path / "gpt2.gguf")
    assert mean_kl(expected, hotrow_logits(hotrow, path, texts["prose"], 64, "--exact")[0]) < MAX_KL
    path.unlink()


def test_a_gguf_of_gemma_27b_gets_the_scale_that_it_cannot_record(assert_matches, tmp_path):
    model = VARIANTS["gemma3_text"].model(num_hidden_layers=62, query_pre_attn_scalar=12)  # the width for each head
    assert_matches(convert(model).save(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3_moe", "olmoe", "granitemoe", "glm4_moe", "minimax_m2", "lfm2_moe", "nemotron_h"]
)
def test_experts_match_when_saved_as_one_tensor(assert_matches, tmp_path, name):
    model = VARIANTS[name].model()
    for original in (True, False):
        weights = save(model, tmp_path, save_original_format=original) / "model.safetensors"
        assert bool(re.search(rb"\.experts\.(gate_)?up_proj", weights.read_bytes())) != original
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("name", ["llama, tied and biased", "gemma3_text", "falcon", "opt", "gpt2"])
def test_a_base_model_matches_without_its_prefix(assert_matches, tmp_path, name):
    model = VARIANTS[name].model()
    save(model.base_model, tmp_path)
    assert not any(name.startswith(model.base_model_prefix) for name in load_file(tmp_path / "model.safetensors"))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3_text", "phi3", "phi3, long factors", "gpt_oss"])
def test_the_rope_keys_of_transformers_4_match(assert_matches, tmp_path, name):
    model = VARIANTS[name].model()
    rewrite_config(save(model, tmp_path), use_old_rope_keys)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("period", [1, 2])
def test_gemma_s_window_pattern_matches(assert_matches, tmp_path, period):
    model = VARIANTS["gemma3_text"].model(sliding_window_pattern=period)
    rewrite_config(save(model, tmp_path), use_old_rope_keys)
    assert_matches(tmp_path, model)


def test_qwen_s_window_layers_match_without_their_list(assert_matches, tmp_path):
    model = VARIANTS["qwen2, window"].model()
    rewrite_config(save(model, tmp_path), lambda config: config.pop("layer_types"))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_absent_settings_take_the_architecture_s_defaults(assert_matches, tmp_path, model_type):
    shape = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 8, "num_attention_heads": 32}
    shape |= {key: SHAPE[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")}
    if model_type == "gemma3_text":  # published files leave out even the heads
        shape["num_hidden_layers"] = 6
        del shape["num_attention_heads"]
    if model_type.startswith("gemma4"):  # the sixth layer has no window, and neither has the last
        shape |= {"num_hidden_layers": 7, "num_attention_heads": 4}
    if model_type == "gemma4_text":
        shape["vocab_size_per_layer_input"] = SHAPE["vocab_size"]
    if model_type == "ministral":  # transformers fails without it
        shape["head_dim"] = 4
    if model_type in ("qwen3_moe", "qwen3_5_moe_text", "qwen3_next"):
        shape["moe_intermediate_size"] = 4
    if model_type.startswith(("deepseek", "glm4_moe_lite")):
        shape |= {"moe_intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
        shape |= {"deepseek_v2": {"num_experts_per_tok": 2}, "deepseek_v3": {"num_hidden_layers": 4}}.get(
            model_type, {}
        )
    if model_type == "nemotron_h":
        shape |= {"moe_intermediate_size": 4, "hidden_size": 32}
    if model_type == "lfm2_moe":  # transformers fails without the list
        shape |= {"moe_intermediate_size": 4, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
    if model_type.startswith(("qwen3_5", "qwen3_next")):  # the fourth layer attends, with heads of 256
        shape |= {"num_hidden_layers": 4, "num_attention_heads": 4}
    if model_type == "qwen4_exp_text":  # transformers has no defaults for the indexer
        shape |= {key: value for key, value in VARIANTS[model_type].settings.items() if key.startswith("indexer")}
        shape |= {"num_hidden_layers": 4, "num_attention_heads": 4, "moe_intermediate_size": 4, "indexer_head_dim": 256}
        shape |= {"ple_layer_ids": [2], "ngram_vocab_size_base": 100, "eos_token_id": 68}
    model = make_model(model_type, shape=shape)
    # With faint embeddings, the first norm depends on its epsilon. The last norm makes up for them in a tied head.
    for name, parameter in model.named_parameters():
        if re.search(r"embed(?!ding_norm)|wte|wpe|lm_head", name):
            parameter.data /= 50
        if re.search(r"(model.norm|model.norm_f|embedding_norm|decoder.final_layer_norm|ln_f).weight", name):
            parameter.data *= 50
    save(model, tmp_path)
    kept = {*shape, "model_type", "ffn_dim", "ffn_hidden_size", "n_layer", "n_embd", "n_head", "n_inner"}
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() & kept}))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("original_names", [True, False])
def test_gemma_matches_inside_its_multimodal_model(assert_matches, tmp_path, original_names):
    text = VARIANTS["gemma3_text"].model(final_logit_softcapping=None)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    model = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    )
    model.model.language_model.load_state_dict(text.model.state_dict())
    assert_matches(save(model, tmp_path, save_original_format=original_names), model.eval())


def test_mistral_matches_inside_its_multimodal_model(assert_matches, tmp_path):
    text = VARIANTS["mistral"].model()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Mistral3Config(text_config=text.config, vision_config=vision, tie_word_embeddings=False)
    model = Mistral3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    assert_matches(save(model, tmp_path), model.eval())


def test_a_layer_after_the_last_must_be_announced_as_an_mtp_block(assert_matches, hotrow, llama_cpp, tmp_path, ids):
    model = VARIANTS["glm4_moe"].model()
    last, width = model.config.num_hidden_layers - 1, model.config.hidden_size

    def with_one_more(tensors: dict, layers: str, copy) -> dict:
        names = [name for name in tensors if f"{layers}.{last}." in name]
        return tensors | {name.replace(f".{last}.", f".{last + 1}.", 1): copy(tensors[name]) for name in names}

    rewrite_weights(save(model, tmp_path), lambda tensors: with_one_more(tensors, "layers", torch.clone))
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert_matches(tmp_path, model)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    assert f"layers.{last + 1}." in hotrow.error("run", "-m", tmp_path, "--exact", "-p", "a")

    content = convert(model).with_keys({"block_count": last + 2, "nextn_predict_layers": 1})
    own = {"eh_proj": (width, 2 * width), "enorm": width, "hnorm": width}
    content.tensors.update(with_one_more(content.tensors, "blk", np.copy))
    content.tensors.update({f"blk.{last + 1}.nextn.{name}.weight": np.ones(shape) for name, shape in own.items()})
    path = content.save(tmp_path / "model.gguf")
    assert_matches(path, model)
    assert mean_kl(transformers_logits(model, ids), llama_cpp.logits(path, byte_tokenizer(), ids)) < MAX_KL


@pytest.fixture
def mxfp4_folder(tmp_path):
    """A gpt_oss model as it is published, with random codes for its experts."""
    random = torch.Generator().manual_seed(0)

    def with_blocks(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape, exponent = (experts, outputs, inputs // 32), 123 if "gate_up" in name else 118
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
            tensors[f"{name}_scales"] = exponent + torch.randint(3, shape, generator=random, dtype=torch.uint8)
        return tensors

    rewrite_weights(save(VARIANTS["gpt_oss"].model(hidden_size=64, intermediate_size=96), tmp_path), with_blocks)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return tmp_path


def test_mxfp4_experts_match(assert_matches, mxfp4_folder):
    model = load(mxfp4_folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    assert_matches(mxfp4_folder, model)
    copy = convert(model).with_types(lambda name: Type.MXFP4 if "_exps" in name else Type.F32)
    assert_matches(copy.save(mxfp4_folder / "model.gguf"), model)


@pytest.mark.parametrize(("name", "setting"), [("llama", "hidden_act"), ("falcon", "activation")])
def test_a_flag_gives_a_gguf_the_activation_that_it_cannot_record(assert_matches, tmp_path, name, setting):
    model = VARIANTS[name].model(**{setting: "relu"})
    assert_matches(convert(model).save(tmp_path / "model.gguf"), model, "--activation", "relu")


@pytest.mark.parametrize("name", VARIANTS)
def test_a_folder_packs(hotrow, packed_variant, texts, name):
    chunks = 8  # on one, rounding alone moves the median by a third
    ids = first_tokens(byte_tokenizer(), texts["prose"], chunks * CONTEXT)
    expected, path = transformers_logits(VARIANTS[name].model(), ids, chunks), packed_variant(name)
    for flags, bound in ((["--prefill"], 0.015), (["-b", 1], 0.07)):
        actual, _ = hotrow_logits(hotrow, path, texts["prose"], CONTEXT, *flags, chunks=chunks)
        assert token_kl(expected, actual).median() < bound
