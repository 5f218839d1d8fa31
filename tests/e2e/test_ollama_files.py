"""GGUF files as Ollama's converter writes them give transformers' logits and the model's own tokens."""

import numpy as np
import pytest
from gguf import TokenType
from gguf_conversion import convert
from gguf_files import Gguf, Type
from logits import hotrow_logits
from test_gguf_tokenizer import tokenize, write_vocabulary
from tiny_models import make_model
from variants import CONTEXT, GEMMA, GPT_OSS, LINEAR_ROPE, PLAIN_ROPE, VARIANTS, YARN, gemma_rope

VISION = {"v.blk.0.attn_q.weight": np.ones((4, 4)), "mm.mm_input_projection.weight": np.ones((4, 4))}
USUAL_LOCAL, USUAL_GLOBAL = PLAIN_ROPE | {"rope_theta": 1e4}, PLAIN_ROPE | {"rope_theta": 1e6}
NO_BASES = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa"])


def test_the_text_only_gemma_has_other_names_for_its_bases_and_a_cap_that_is_not_its_own(assert_matches, tmp_path):
    model = make_model("gemma3_text", **GEMMA, **gemma_rope(full=PLAIN_ROPE))
    model.model.norm.weight.data *= 10  # so that a cap of 30 would show
    keys = NO_BASES | {"rope.global.freq_base": 500.0, "rope.local.freq_base": 50.0, "final_logit_softcapping": 30.0}
    assert_matches(convert(model).with_keys(keys).save(tmp_path / "model.gguf"), model)


def test_the_multimodal_gemma_leaves_out_its_rope_and_holds_its_vision(assert_matches, hotrow, tmp_path):
    rope = gemma_rope(USUAL_LOCAL, LINEAR_ROPE | {"rope_theta": 1e6, "factor": 8.0})
    model = make_model("gemma3_text", **GEMMA, **rope, max_position_embeddings=131072)
    absent = dict.fromkeys(["rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"])
    content = convert(model).with_keys(NO_BASES | absent | {"vision.block_count": 1, "mm.tokens_per_image": 256})
    content.tensors |= VISION
    content.keys["tokenizer.ggml.tokens"].append("<image_soft_token>")  # with no row in the embedding
    content.keys["tokenizer.ggml.token_type"].append(int(TokenType.USER_DEFINED))
    path = content.save(tmp_path / "model.gguf")
    assert_matches(path, model)
    assert max(tokenize(hotrow, path, "<image_soft_token>")) < model.config.vocab_size


def test_llama_cpp_s_gemma_gets_no_scaling_that_it_does_not_record(assert_matches, tmp_path):
    model = make_model("gemma3_text", **GEMMA, **gemma_rope(USUAL_LOCAL, USUAL_GLOBAL), max_position_embeddings=131072)
    assert_matches(convert(model).save(tmp_path / "model.gguf"), model)


def test_yarn_has_other_names(assert_matches, tmp_path):
    model = make_model("gemma3_text", **GEMMA, **gemma_rope(full=YARN | {"beta_fast": 1.5, "beta_slow": 0.1}))
    keys = {f"rope.scaling.yarn_beta_{speed}": None for speed in ("fast", "slow")}
    keys |= {"rope.scaling.beta_fast": 1.5, "rope.scaling.beta_slow": 0.1, "rope.scaling.extrapolation_factor": 1.0}
    assert_matches(convert(model).with_keys(keys).save(tmp_path / "model.gguf"), model)


def as_gptoss(content: Gguf, fused: bool) -> Gguf:
    tensors = {}
    for name, tensor in content.tensors.items():
        if fused and "ffn_up_exps" in name:
            pairs = np.stack([content.tensors[name.replace("_up_", "_gate_")], tensor], axis=2)
            tensors[name.replace("_up_", "_gate_up_")] = pairs.reshape(len(tensor), -1, *tensor.shape[2:])
        elif not (fused and "ffn_gate_exps" in name):
            name = name.replace("attn_output", "attn_out").replace("post_attention_norm", "ffn_norm")
            tensors[name.replace("attn_sinks.weight", "attn_sinks")] = tensor
    absent = dict.fromkeys(["rope.scaling.type", "feed_forward_length", "expert_feed_forward_length"])
    return Gguf("gptoss", content.keys, tensors).with_keys(absent)


@pytest.mark.parametrize("fused", [False, True])
def test_gpt_oss_has_other_names(assert_matches, hotrow, texts, tmp_path, fused):
    model = VARIANTS["gpt_oss, unrounded blend"].model(hidden_size=64, intermediate_size=96)
    usual, ollama = convert(model), as_gptoss(convert(model), fused)
    assert_matches(ollama.save(tmp_path / "model.gguf"), model)

    def quantised_logits(content: Gguf):
        path = content.with_types(lambda name: Type.MXFP4 if "_exps" in name else Type.F32).save(tmp_path / "fp4.gguf")
        return hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "-t", 1)[0]

    assert quantised_logits(ollama).equal(quantised_logits(usual))


def test_gpt_oss_may_lack_its_original_context(assert_matches, tmp_path):
    model = make_model("gpt_oss", **GPT_OSS)
    content = as_gptoss(convert(model), fused=False).with_keys({"rope.scaling.original_context_length": 0})
    assert_matches(content.save(tmp_path / "model.gguf"), model)


def test_qwen_s_experts_have_no_size_and_another_key_for_their_weights(assert_matches, tmp_path):
    model = VARIANTS["qwen3_moe"].model(norm_topk_prob=False)
    keys = {"expert_feed_forward_length": None, "norm_top_k_prob": False}
    assert_matches(convert(model).with_keys(keys).save(tmp_path / "model.gguf"), model)


def test_a_llama_s_rope_size_is_its_width_per_head(assert_matches, tmp_path):
    model = VARIANTS["llama, tied and biased"].model()
    assert_matches(convert(model).with_keys({"rope.dimension_count": 12}).save(tmp_path / "model.gguf"), model)


def test_a_phi3_without_longrope_has_empty_factors(assert_matches, tmp_path):
    model = VARIANTS["phi3, window"].model()
    content = convert(model)
    content.tensors |= {f"rope_factors_{length}.weight": np.zeros(0) for length in ("long", "short")}
    assert_matches(content.save(tmp_path / "model.gguf"), model)


def test_mistral3_holds_its_vision(assert_matches, tmp_path):
    model = VARIANTS["mistral"].model()
    content = convert(model).with_keys({"rope.scaling.factor": 0.0, "rope.scaling.yarn_beta_fast": 0.0})
    assert_matches(Gguf("mistral3", content.keys, content.tensors | VISION).save(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(("architecture", "expected"), [("gemma3", [1, 4]), ("llama", [1, 5])])
def test_gemma_s_text_gets_no_leading_space(hotrow, tmp_path, architecture, expected):
    path = write_vocabulary(tmp_path / "a.gguf", "llama", ["<unk>", "<s>", "</s>", "▁", "a", "▁a"], architecture)
    assert tokenize(hotrow, path, "a") == expected
