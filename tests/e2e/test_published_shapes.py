"""`profile --plan-only` takes the published models' sizes."""

import pytest
from published_shapes import SHAPES, config_of, hollow_model
from transformers import LlamaConfig


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "deepseek-v3"])  # which takes seconds
def test_a_config_plans_with_the_parameters_that_transformers_counts(hotrow, tmp_path, name):
    config = config_of(name)
    config.save_pretrained(tmp_path)
    plan = hotrow.json("profile", "-m", tmp_path, "--plan-only", "--cpu-bandwidth", 40)
    assert plan["model"]["parameters"] == pytest.approx(hollow_model(config).num_parameters(), rel=0.01)
    assert plan["predicted_tok_s"] > 0


def test_a_70b_model_at_2_5_bits_fits_24_gb_and_a_27b_model_at_3_bits_12_gb(hotrow, tmp_path):
    llama = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    llama |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    for config, bits, card in ((LlamaConfig(**llama), 2.5, "rtx3090"), (config_of("qwen3.6-27b"), 3, "rtx3060")):
        config.save_pretrained(tmp_path)
        flags = ("--bits", bits, "--gpu", card, "-c", 4096, "--cpu-bandwidth", 40)
        plan = hotrow.json("profile", "-m", tmp_path, "--plan-only", *flags)
        assert 8 * plan["model"]["bytes"] / plan["model"]["parameters"] == pytest.approx(bits, rel=0.005)
        assert plan["cpu_bytes_per_token"] == 0 < plan["vram_bytes"]
