"""Blocks for multi-token prediction load, draft, and are kept by packs."""

import json
from pathlib import Path

import numpy as np
import pytest
from draft_costs import CHEAP, MEASURED, keep_costs
from gguf_conversion import convert
from gguf_files import Type, dequantize
from logits import MAX_KL, hotrow_logits, mean_kl, token_kl, transformers_logits
from mock_hub import MODEL
from mtp_files import MtpBlock, StreamsBlock, draft_logits
from packed_files import sections_of
from tiny_models import byte_tokenizer, edit_json, save, weights_of
from variants import CONTEXT, VARIANTS

FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3", "nemotron_h"]
FAMILIES += ["nemotron_h, latent experts"]
FLASH_NEXT = "qwen4_exp_text"
PACK_TYPES = {0: Type.F32, 7: Type.Q8_0}
ROUNDING = 0.004  # half a step of Q8_0, for weights of up to 1


def model_and_block(name: str, **sizes):
    """Rows of the width are whole blocks of Q8_0, and an expert's are not."""
    model, donor = (VARIANTS[name].model(hidden_size=96, seed=seed, **sizes) for seed in (0, 1))
    return model, (StreamsBlock if name == FLASH_NEXT else MtpBlock)(donor)


def write(kind: str, model, block: MtpBlock, folder: Path) -> Path:
    if kind == "folder":
        return block.add_to_folder(save(model, folder))
    return block.add_to_gguf(convert(model)).save(folder / "model.gguf")


def values_of(sections: dict[str, bytes], name: str) -> np.ndarray:
    kind = PACK_TYPES[sections.get(name + "_type", [0])[0]]
    return dequantize(np.frombuffer(sections[name], np.uint8), kind).ravel()


def assert_close(actual: np.ndarray, expected) -> None:
    np.testing.assert_allclose(actual, np.asarray(expected).ravel(), atol=ROUNDING)


@pytest.mark.parametrize("name", [*FAMILIES, FLASH_NEXT])
def test_a_block_changes_no_logits(assert_matches, tmp_path, name):
    model, block = model_and_block(name)
    for kind in ("folder", "gguf"):
        assert_matches(write(kind, model, block, tmp_path), model)


@pytest.mark.parametrize("name", [*FAMILIES, FLASH_NEXT])
def test_a_heads_logits_follow_its_formulas(hotrow, tmp_path, ids, name):
    model, block = model_and_block(name)
    expected = block.logits(model, ids, drafted=2)
    for kind in ("folder", "gguf"):
        actual = draft_logits(hotrow, write(kind, model, block, tmp_path), "exact", ids)
        assert token_kl(expected[-len(actual) :], actual).median() < MAX_KL
        assert token_kl(expected[-2:], actual[-2:]).max() < 10 * MAX_KL


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "glm4_moe_lite", "nemotron_h", FLASH_NEXT])
def test_a_packs_head_gives_those_logits_on_each_device(hotrow, gpu, tmp_path, ids, name):
    model, block = model_and_block(name)
    hotrow("pack", "-m", write("folder", model, block, tmp_path), "--bits", 32, "-o", tmp_path / "model.hotrow")
    expected = block.logits(model, ids, drafted=2)
    for device in ("cpu", "cuda"):
        actual = draft_logits(hotrow, tmp_path / "model.hotrow", device, ids, gpu)
        kl, unrelated = (token_kl(expected[-len(actual) :].roll(shift, 0), actual).median() for shift in (0, 1))
        assert kl < 0.1 * unrelated  # the pack has rounded the hidden states, which tips routers


@pytest.mark.parametrize("name", ["qwen3_5_text", "glm4_moe", "nemotron_h", FLASH_NEXT])
def test_a_head_drafts_by_default_from_inside_the_file_or_beside_it(user, hub, tmp_path, name):
    model, block = model_and_block(name)
    inside, alone = write("gguf", model, block, tmp_path), convert(model).save(tmp_path / "m-F32.gguf")
    head = block.alone_in_gguf(convert(model)).save(tmp_path / "mtp-m-F32.gguf")
    hub.files = {path.name: path.read_bytes() for path in (alone, head)} | {"mtp-m-Q4_0.gguf": b"further"}

    def answer(*flags, **env):
        sampling = ("--temp", 50, "--top-k", 0, "--top-p", 1, "--min-p", 0, "-s", 1)  # so that the noise decides
        run = ("run", *flags, "-p", "Once", "-n", 30, *sampling, "--json")
        user.hotrow(*run, env=user.env | MEASURED | env)
        keep_costs(user.hotrow, *CHEAP)
        result = user.hotrow(*run, env=user.env | MEASURED | env)
        return json.loads(result.stdout) | {"report": result.stderr}

    drafted = [answer(*flags) for flags in [("-m", inside), ("-m", alone, "-md", head), ("-m", MODEL)]]
    plain = answer("-m", inside, "--no-speculation")
    assert "from the model's MTP head" in drafted[0]["report"] and "MTP head mtp-m-F32" in drafted[2]["report"]
    assert {each["text"] for each in drafted} == {plain["text"]}
    assert len({each["accepted_tokens"] for each in drafted}) == 1 and drafted[0]["accepted_tokens"] > 10
    assert set(user.cached_files()) == {alone.name, head.name}

    (user.snapshot / head.name).resolve().unlink()
    assert "going on without the MTP head" in answer("-m", MODEL, HF_HUB_OFFLINE="1")["report"]
    assert "holds only an MTP head" in user.hotrow.error("run", "-m", head, "-p", "a")
    other = convert(VARIANTS[name].model(hidden_size=128)).save(tmp_path / "other.gguf")
    assert "layers of width 96" in user.hotrow.error("run", "-m", other, "-md", head, "-p", "a")


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "glm4_moe"])  # whose blocks its version knows
def test_llama_cpp_takes_the_same_layout(llama_cpp, tmp_path, ids, name):
    model, block = model_and_block(name)
    actual = llama_cpp.logits(write("gguf", model, block, tmp_path), byte_tokenizer(), ids)
    assert mean_kl(transformers_logits(model, ids), actual) < MAX_KL


@pytest.mark.parametrize("kind", ["folder", "gguf"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_pack_keeps_the_weights(hotrow, tmp_path, name, kind):
    model, block = model_and_block(name)
    hotrow("pack", "-m", write(kind, model, block, tmp_path), "--bits", 32, "-o", tmp_path / "model.hotrow")
    sections = sections_of(tmp_path / "model.hotrow")
    for section, values in zip(["projection", "embedding_norm", "hidden_norm", "final_norm"], block.own, strict=True):
        assert_close(values_of(sections, f"mtp/{section}"), values)

    for number, layer in enumerate(block.donor_layers, block.first):
        weights = {name: values.detach().numpy() for name, values in weights_of(block.donor.model.layers[layer])}
        for weight, values in weights.items():
            if weight.endswith("o_proj.weight"):
                assert_close(values_of(sections, f"{number}/attention_out/0"), values)
            for expert, rows in enumerate(values) if ".experts." in weight else ():
                product = "down" if "down_proj" in weight else "gate_up"
                assert_close(values_of(sections, f"{number}/{product}/{expert}"), rows)
        # The rest are joined, reordered or transposed, which sorting undoes.
        own = [name for name in sections if name.startswith(f"{number}/") and not name.endswith(("_type", "header"))]
        expected = [values.ravel() + (block.is_qwen and "norm" in weight) for weight, values in weights.items()]
        assert_close(np.sort(np.concatenate([values_of(sections, name) for name in own])), np.sort(np.hstack(expected)))


def test_a_block_does_not_count_against_bits(hotrow, tmp_path, texts):
    model, block = model_and_block("qwen3_5_moe_text")
    packs = [
        hotrow.json("pack", "-m", folder, "--bits", 12, "-o", folder / "model.hotrow")
        for folder in (save(model, tmp_path / "plain"), write("folder", model, block, tmp_path / "block"))
    ]
    assert packs[1]["bytes"] > packs[0]["bytes"] + block.own[0].numel()
    assert packs[1]["bits_stored_per_weight"] == packs[0]["bits_stored_per_weight"] <= 12
    plain, with_block = (hotrow_logits(hotrow, pack["path"], texts["prose"], CONTEXT)[0] for pack in packs)
    assert plain.equal(with_block)


def test_a_pack_keeps_a_quantised_ggufs_smaller_types(hotrow, tmp_path):
    model, block = model_and_block("qwen3_5_text", intermediate_size=160, head_dim=32)
    content = block.add_to_gguf(convert(model)).with_types(lambda name: Type.Q5_0 if "attn_v" in name else Type.Q4_0)
    hotrow("pack", "-m", content.save(tmp_path / "model.gguf"), "--bits", 32, "-o", tmp_path / "model.hotrow")
    sections = sections_of(tmp_path / "model.hotrow")
    stored = {
        name: content.tensors[f"blk.2.{name}.weight"] for name in ("ffn_gate", "ffn_up", "attn_q", "attn_k", "attn_v")
    }
    assert sections["2/gate_up/0"] == stored["ffn_gate"].data.tobytes() + stored["ffn_up"].data.tobytes()
    # Parts of two types meet in Q8_0. Each head's gates follow its queries in the file, and come last in the product.
    queries, gates = np.split(stored["attn_q"].values().reshape(model.config.num_attention_heads, -1), 2, axis=1)
    parts = (queries, stored["attn_k"].values(), stored["attn_v"].values(), gates)
    assert_close(values_of(sections, "2/qkv/0"), np.hstack([part.ravel() for part in parts]))


def test_an_announced_block_may_be_absent(assert_matches, tmp_path):
    model = VARIANTS["deepseek_v3"].model()
    edit_json(save(model, tmp_path) / "config.json", num_nextn_predict_layers=1)
    assert_matches(tmp_path, model)
    keys = {"block_count": model.config.num_hidden_layers + 1, "nextn_predict_layers": 1}
    assert_matches(convert(model).with_keys(keys).save(tmp_path / "model.gguf"), model)


def test_a_block_of_the_wrong_shape_or_with_a_tensor_missing_is_named(hotrow, tmp_path):
    model, block = model_and_block("qwen3_5_text")
    content = block.add_to_gguf(convert(model))
    del content.tensors["blk.2.ffn_down.weight"]
    error = hotrow.error("run", "-m", content.save(tmp_path / "model.gguf"), "-p", "a")
    assert "blk.2.ffn_down.weight is missing" in error
    block.own[0] = block.own[0][:, :96].contiguous()
    error = hotrow.error("run", "-m", write("folder", model, block, tmp_path), "--exact", "-p", "a")
    assert "mtp.fc.weight: expected shape [96, 192], found [96, 96]" in error
