"""PowerInfer's files and command lines."""

import numpy as np
import pytest
import torch
from gguf_files import Gguf, Type
from logits import MAX_KL, hotrow_logits, mean_kl, scored
from powerinfer_files import Reference, make_powerinfer, save_powerinfer

CONTEXT = 64
MODELS = {
    "llama": {"architecture": "llama", "width": 256},
    "llama, threshold": {"architecture": "llama", "threshold": -0.5},
    "bamboo, 12 layers": {"architecture": "bamboo", "layers": 12},
    "falcon": {"architecture": "falcon", "kv_heads": 1},
    "falcon, two norms and threshold": {"architecture": "falcon", "two_norms": True, "threshold": 0.25},
    "opt": {"architecture": "opt"},
}


def tokens_of(hotrow, path, text) -> list[int]:
    return hotrow.json("tokenize", "-m", path, "-f", text)[:CONTEXT]


@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_the_logits_of_the_formulas(hotrow, tmp_path, texts, name, kind):
    model = make_powerinfer(kind=kind, **MODELS[name])
    ids = tokens_of(hotrow, save_powerinfer(model, tmp_path), texts["prose"])
    reference = Reference(model, ids)
    expected, shares = scored(reference.logits), reference.selected.mean((1, 2))
    assert 0.05 < shares.min() and shares.max() < 0.4
    without_predictors = mean_kl(expected, scored(Reference(model, ids, threshold=-np.inf).logits))
    assert without_predictors > 0.1

    path = save_powerinfer(model, tmp_path, reference.selected.sum(1))
    for batch in [(), ("-b", 1), ("--prefill",)]:
        assert mean_kl(expected, hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "--exact", *batch)[0]) < MAX_KL
        # Rounding moves some scores across the threshold.
        assert (
            mean_kl(expected, hotrow_logits(hotrow, path, texts["prose"], CONTEXT, *batch)[0]) < without_predictors / 20
        )


@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("architecture", ["llama", "bamboo", "falcon", "opt"])
def test_a_prompt_that_picks_many_neurons_gives_the_same_logits(hotrow, tmp_path, texts, architecture, kind):
    """Its tokens take their neurons together."""
    model = make_powerinfer(architecture, kind, threshold=-1.25)
    path = save_powerinfer(model, tmp_path)
    reference = Reference(model, tokens_of(hotrow, path, texts["prose"]))
    assert 0.4 < reference.selected.mean((1, 2)).min() < 0.9
    actual, _ = hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "--exact", "--prefill")
    assert mean_kl(scored(reference.logits), actual) < MAX_KL


def test_only_predicted_neurons_are_read(hotrow, tmp_path, texts):
    model = make_powerinfer("llama", neurons=2048)
    path = save_powerinfer(model, tmp_path)
    share = Reference(model, tokens_of(hotrow, path, texts["prose"])).selected.mean()

    def bits_read(env):
        return hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "-b", 1, env=env)[1]["bits_read_per_weight"]

    def weights(*names):
        return sum(tensor.data.size for name, tensor in model.tensors.items() if any(part in name for part in names))

    in_attention = weights("attn_q", "attn_k", "attn_v", "attn_output")
    in_neurons = weights("ffn_gate", "ffn_up", "ffn_down_t")
    most = 16 * (in_attention + weights("fc1", "fc2") + share * in_neurons) / (in_attention + in_neurons)
    assert bits_read({}) <= most < bits_read({"LLAMA_SPARSE_PRED_THRESHOLD": "-1e9"}) / 2


def test_the_environment_overrides_the_threshold(hotrow, tmp_path, texts):
    model = make_powerinfer("bamboo", threshold=0.5)
    path = save_powerinfer(model, tmp_path)
    ids = tokens_of(hotrow, path, texts["prose"])
    for threshold in ("0", "-0.75"):
        env = {"LLAMA_SPARSE_PRED_THRESHOLD": threshold}
        actual, _ = hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "--exact", env=env)
        assert mean_kl(scored(Reference(model, ids, float(threshold)).logits), actual) < MAX_KL
        assert mean_kl(scored(Reference(model, ids).logits), actual) > 100 * MAX_KL
    refusal = hotrow.error("run", "-m", path, "-p", "a", env={"LLAMA_SPARSE_PRED_THRESHOLD": "high"}, status=2)
    assert "LLAMA_SPARSE_PRED_THRESHOLD" in refusal


def test_a_score_equal_to_the_threshold_is_active(hotrow, tmp_path, texts):
    model = make_powerinfer("opt")
    model.tensors["blk.1.fc2.weight"].data[::2] = 0
    path = save_powerinfer(model, tmp_path)
    expected = scored(Reference(model, tokens_of(hotrow, path, texts["prose"])).logits)
    for batch in [(), ("-b", 1)]:
        assert mean_kl(expected, hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "--exact", *batch)[0]) < MAX_KL


def test_a_dense_bamboo_file_keeps_both_relus(hotrow, tmp_path, texts):
    model = make_powerinfer("bamboo")
    tensors = {name: tensor for name, tensor in model.tensors.items() if ".fc" not in name}
    for layer in range(2):
        tensors[f"blk.{layer}.ffn_down.weight"] = tensors.pop(f"blk.{layer}.ffn_down_t.weight").values().T
    path = Gguf("bamboo", model.keys, tensors).save(tmp_path / "dense.gguf")
    expected = scored(Reference(model, tokens_of(hotrow, path, texts["prose"]), threshold=-np.inf).logits)
    assert mean_kl(expected, hotrow_logits(hotrow, path, texts["prose"], CONTEXT)[0]) < MAX_KL


def test_greedy_generation_follows_the_formulas(hotrow, tmp_path):
    model = make_powerinfer("llama")
    path = save_powerinfer(model, tmp_path)
    prompt = hotrow.json("tokenize", "-m", path, "-p", "Once upon a time")
    answer = hotrow.json("run", "-m", path, "-p", "Once upon a time", "-n", 12, "--temp", 0, "--exact")["tokens"]
    assert len(answer) == 12
    assert Reference(model, prompt + answer[:-1]).logits[len(prompt) - 1 :].argmax(-1).tolist() == answer


@pytest.mark.parametrize("flags", [[], ["--reset-gpu-index"], ["--disable-gpu-index"]], ids=" ".join)
def test_powerinfer_s_command_lines_run(hotrow, tmp_path, flags):
    path = save_powerinfer(make_powerinfer("falcon", Type.Q4_0), tmp_path, np.ones((2, 320)), torch.int64)
    result = hotrow("run", "-m", path, "-n", 16, "-t", 2, "-p", "Once upon a time", "--seed", 1, *flags)
    assert result.stdout.strip()
