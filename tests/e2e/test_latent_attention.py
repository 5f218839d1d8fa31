"""Latent attention: its cache, and the layouts of its files."""

import numpy as np
import pytest
from gguf_conversion import convert
from logits import hotrow_logits, mean_kl, transformers_logits
from tiny_models import save
from variants import CONTEXT, VARIANTS


def test_a_gguf_matches_from_before_the_converter_split_its_matrix(assert_matches, tmp_path):
    """Such files describe the heads that the latents stand for, and may not say how experts are chosen."""
    model = VARIANTS["deepseek_v3"].model()
    keys = {"attention.key_length": 44, "attention.value_length": 16, "attention.head_count_kv": 6}
    keys |= dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla", "expert_gating_func"])
    content = convert(model).with_keys(keys)
    for index, layer in enumerate(model.model.layers):
        del content.tensors[f"blk.{index}.attn_k_b.weight"], content.tensors[f"blk.{index}.attn_v_b.weight"]
        content.tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
    assert_matches(content.save(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(("cache_type", "bound"), [("f16", 1e-5), ("q8_0", 1e-3), ("q4_0", 0.1)])
def test_every_isa_reads_each_type_of_cache_alike(hotrow, tmp_path, texts, ids, cache_type, bound):
    model = VARIANTS["deepseek_v3, uneven"].model(kv_lora_rank=80)
    folder, types = save(model, tmp_path), ("-ctk", cache_type, "-ctv", cache_type)
    isas = {"scalar", "avx2", "auto"} if "avx2" in str(hotrow.json("doctor")).lower() else {"scalar"}
    runs = {
        isa: hotrow_logits(hotrow, folder, texts["prose"], CONTEXT, "--exact", "--isa", isa, *types)[0] for isa in isas
    }
    assert mean_kl(transformers_logits(model, ids), runs["scalar"]) < bound
    assert max(mean_kl(runs["scalar"], logits) for logits in runs.values()) < bound / 10


def test_the_cache_holds_each_latent_once(hotrow, tmp_path):
    config = VARIANTS["glm4_moe_lite"].model(kv_lora_rank=512, qk_rope_head_dim=64, max_position_embeddings=1024).config
    config.save_pretrained(tmp_path)
    plan = hotrow.json("profile", "-m", tmp_path, "--plan-only", "--cpu-bandwidth", 40, "-c", 1024)
    assert plan["cache_bytes"] == config.num_hidden_layers * 1024 * (512 + 64) * np.float16().nbytes
