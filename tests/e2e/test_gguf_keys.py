"""Each key that llama.cpp reads for an architecture is obeyed or refused by name. Others are ignored."""

import gguf
import numpy as np
import pytest
from gguf_conversion import convert
from gguf_files import Gguf
from logits import MAX_KL, hotrow_logits, mean_kl, transformers_logits
from tiny_models import byte_tokenizer, make_model
from variants import ARCHITECTURES, CONTEXT, IN_GGUF, VARIANTS, YARN, rope

# Tensor shapes check these.
SIZES = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "expert_count"),
    *("expert_feed_forward_length", "attention.head_count", "attention.head_count_kv", "attention.key_length"),
    "rope.dimension_count",
    *("expert_shared_count", "leading_dense_block_count", "nextn_predict_layers", "moe_latent_size"),
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"),
    *("full_attention_interval", "attention.recurrent_layers"),
}
# llama.cpp reads these, but not for the logits of a text.
HARMLESS = {"pooling_type", "classifier.output_labels", "expert_group_used_count", "rope.scaling.alpha", "vocab_size"}
HARMLESS |= {"rope.dimension_sections"}  # which of an image's coordinates each pair follows
# Every architecture gets all of these, and must do with them what llama.cpp does.
CHANGED = {
    **dict.fromkeys(["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"], 0.05),
    **dict.fromkeys(["attention.scale", "embedding_scale", "residual_scale", "logit_scale"], 0.7),
    "final_logit_softcapping": 2.0,
    "expert_weights_scale": 0.6,
    "rope.freq_base": 77.0,
    "rope.freq_base_swa": 77.0,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 2.5,
    "rope.scaling.attn_factor": 1.2,
    "attention.sliding_window_pattern": 3,
}
# llama.cpp ignores these in some architectures whose models have them, so transformers is the reference.
IN_TRANSFORMERS = {
    "mistral, window": {"attention.sliding_window": 24},
    "ministral": {"attention.sliding_window": 24, "attention.sliding_window_pattern": [False, True]},
    "olmoe, clipped": {"attention.clamp_kqv": 1.2, "expert_weights_norm": True},
}
# llama.cpp ignores the first, and takes any scaling of DeepSeek's RoPE for YaRN.
UNLIKE_TRANSFORMERS = {
    "lfm2moe": ["expert_weights_scale"],
    "deepseek2": [
        "rope.scaling.type",
        "rope.scaling.factor",
        "rope.scaling.attn_factor",
        "rope.scaling.yarn_log_multiplier",
    ],
}
YARN_KEYS = {
    "rope.scaling.original_context_length": ({"original_max_position_embeddings": 100}, 100),
    "rope.scaling.yarn_beta_fast": ({"beta_fast": 1.5}, 1.5),
    "rope.scaling.yarn_beta_slow": ({"beta_slow": 0.1}, 0.1),
    "rope.scaling.yarn_attn_factor": ({"attention_factor": 0.7}, 0.7),
    "rope.scaling.yarn_log_multiplier": ({"mscale": 1.0, "mscale_all_dim": 3.0}, 3.0),
}
REFUSED = [
    ("llama", "attention.causal", False),
    ("llama", "embedding_length_out", 8),
    ("llama", "attention.value_length", 8),
    ("gemma3", "attention.key_length_swa", 8),
    ("gemma3", "attention.value_length_swa", 8),
    ("gemma3", "rope.dimension_count_swa", 8),
    ("gpt-oss", "rope.freq_base_swa", 77.0),
    ("qwen3moe", "expert_group_count", 2),
    ("granite", "rope.scaling.finetuned", False),
    ("granitemoe", "expert_shared_feed_forward_length", 8),
    ("llama", "attention.temperature_scale", 0.1),
    ("glm4moe", "expert_gating_func", 1),
    ("deepseek2", "rope.scaling.attn_factor", 1.2),
    ("deepseek2", "expert_gating_func", 3),
]


def keys_in(group) -> set[str]:
    keys = {key for item in vars(group).values() if isinstance(item, type) for key in keys_in(item)}
    return keys | {item[7:] for item in vars(group).values() if isinstance(item, str) and item.startswith("{arch}.")}


@pytest.fixture
def logits_of(hotrow, texts):
    return lambda path: hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "--exact", "-t", 1)[0]


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name in IN_GGUF and VARIANTS[name].in_llama_cpp])
def test_all_keys_do_what_they_do_in_llama_cpp(logits_of, llama_cpp, tmp_path, ids, name):
    """A key that is not accounted for gets a value. If llama.cpp reads it, it fails or gives other logits."""
    accounted = SIZES | HARMLESS | CHANGED.keys() | YARN_KEYS.keys() | {key for _, key, _ in REFUSED}
    accounted |= {"expert_used_count", *(key for keys in IN_TRANSFORMERS.values() for key in keys)}
    others = {key: 3 for key in keys_in(gguf.Keys) - accounted if "{" not in key}
    assert len(others) > 50
    lists_layers = {"layer_types", "hybrid_override_pattern"} & VARIANTS[name].settings.keys()
    model = VARIANTS[name].model(**{} if lists_layers else {"num_hidden_layers": 3})  # one must have no window
    content = convert(model)
    own_shapes = {key for key in [*others, "attention.sliding_window_pattern"] if "{arch}." + key in content.keys}
    content = content.with_keys({key: value for key, value in (others | CHANGED).items() if key not in own_shapes})
    content = content.with_keys(dict.fromkeys(UNLIKE_TRANSFORMERS.get(content.architecture, [])))
    if "{arch}.expert_count" in content.keys:
        content = content.with_keys({"expert_used_count": 3})
    path = content.save(tmp_path / "model.gguf")
    expected = llama_cpp.logits(path, byte_tokenizer(), ids)
    assert mean_kl(transformers_logits(model, ids), expected) > 10 * MAX_KL
    assert mean_kl(expected, logits_of(path)) < MAX_KL


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_a_recorded_setting_is_obeyed_as_in_transformers(assert_matches, tmp_path, name):
    model = VARIANTS[name].model()
    assert_matches(convert(model).with_keys(IN_TRANSFORMERS[name]).save(tmp_path / "model.gguf"), model)


def test_yarn_s_keys_are_obeyed_as_in_transformers(assert_matches, tmp_path):
    plain = make_model("qwen2", **rope(YARN))
    for key, (settings, value) in YARN_KEYS.items():
        path = convert(plain).with_keys({key: value}).save(tmp_path / "model.gguf")
        assert_matches(path, make_model("qwen2", **rope(YARN, **settings)))
    # What the converter makes of an attn_factor, which transformers does not read.
    cancelling = {"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * float(np.log(YARN["factor"])))}
    assert_matches(convert(plain).with_keys(cancelling).save(tmp_path / "model.gguf"), plain)


def test_a_key_that_cannot_be_obeyed_is_refused_by_name(hotrow, tmp_path):
    content = convert(VARIANTS["mixtral"].model())
    for architecture, key, value in REFUSED:
        path = Gguf(architecture, content.keys, content.tensors).with_keys({key: value}).save(tmp_path / "model.gguf")
        assert f"{architecture}.{key} is " in hotrow.error("run", "-m", path, "-p", "a", "-t", 1)


def test_a_dense_granite_ignores_the_size_of_a_shared_expert(assert_matches, tmp_path):
    model = VARIANTS["granite"].model()
    keys = {"expert_count": 0, "expert_shared_feed_forward_length": 150, "rope.scaling.finetuned": True}
    assert_matches(convert(model).with_keys(keys).save(tmp_path / "model.gguf"), model)


def test_mistral3_is_a_mistral(assert_matches, llama_cpp, tmp_path, ids):
    model = VARIANTS["mistral"].model()
    content = convert(model).with_keys({"attention.temperature_scale": 0.0})
    path = Gguf("mistral3", content.keys, content.tensors).save(tmp_path / "model.gguf")
    assert_matches(path, model)
    assert mean_kl(transformers_logits(model, ids), llama_cpp.logits(path, byte_tokenizer(), ids)) < MAX_KL


def test_ollama_s_name_for_the_attention_temperature_is_obeyed(assert_matches, tmp_path):
    model = VARIANTS["ministral3"].model()
    content = convert(model)
    content.keys["{arch}.rope.scaling_beta"] = content.keys.pop("{arch}.attention.temperature_scale")
    assert_matches(content.save(tmp_path / "model.gguf"), model)
