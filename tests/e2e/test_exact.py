"""`--exact` gives the logits that transformers gives."""

import pytest
import torch
from tiny_models import edit_json, save_model
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

MAX_KL = 1e-4
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GRANITE = {
    "model_type": "granitemoe",
    "intermediate_size": 148,  # torch needs rows of whole 16 bytes for experts
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
MODELS = {
    "untied": {"tie_word_embeddings": False},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "relu": {"hidden_act": "relu"},
    "head_dim": {"head_dim": 20},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 3.0}},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "f16": {"dtype": torch.float16},
    "f32": {"dtype": torch.float32},
    "sharded": {"saving": {"max_shard_size": "100KB"}},
}


def their_logits(folder, text, context):
    """For the scored tokens of the first chunk, with the tokens that follow them."""
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.read_text("utf-8")).ids[:context]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, context // 2 : -1], torch.tensor(ids[context // 2 + 1 :])


def our_logits(hotrow, folder, text, context, *flags):
    path = hotrow.home / "logits"
    scoring = ("-f", text, "-c", context, "--chunks", 1, "--save-logits", path)
    report = hotrow.json("perplexity", "-m", folder, "--exact", *scoring, *flags)
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32).view(report["tokens"], -1), report


def mean_kl(expected, actual):
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def assert_matches(hotrow, folder, text, context):
    expected, targets = their_logits(folder, text, context)
    for flags in [(), ("-b", 1)]:
        actual, report = our_logits(hotrow, folder, text, context, *flags)
        assert actual.shape == expected.shape
        assert mean_kl(expected, actual) < MAX_KL
        loss = torch.nn.functional.cross_entropy(expected, targets)
        assert report["perplexity"] == pytest.approx(loss.exp().item(), rel=0.002)


def test_smollm_matches(hotrow, smollm, texts):
    assert_matches(hotrow, smollm, texts["prose"], 128)


@pytest.mark.parametrize("name", MODELS)
def test_a_llama_matches(hotrow, tmp_path, texts, name):
    assert_matches(hotrow, save_model(tmp_path, **MODELS[name]), texts["prose"], 100)


@pytest.mark.parametrize(("original_names", "tensor"), [(True, b"input_linear.weight"), (False, b"gate_up_proj")])
def test_granite_matches_in_both_namings(hotrow, tmp_path, texts, original_names, tensor):
    save_model(tmp_path, **GRANITE, saving={"save_original_format": original_names})
    assert tensor in (tmp_path / "model.safetensors").read_bytes()
    assert_matches(hotrow, tmp_path, texts["prose"], 100)


@pytest.mark.parametrize(
    "change", [{"rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 2.0}}, {"hidden_act": "relu"}]
)
def test_the_comparison_notices_one_wrong_setting(hotrow, tmp_path, texts, change):
    expected, _ = their_logits(save_model(tmp_path, rope_parameters=LLAMA3_ROPE), texts["prose"], 100)
    edit_json(tmp_path / "config.json", **change)
    assert mean_kl(expected, our_logits(hotrow, tmp_path, texts["prose"], 100)[0]) > 10 * MAX_KL
