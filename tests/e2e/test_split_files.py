"""GGUF, PowerInfer and packed files give the CPU's logits when they are split on the stand-in driver."""

import re
from itertools import cycle

import numpy as np
import pytest
import torch
from cli import replay
from gguf_conversion import convert
from gguf_files import BLOCK_TYPES, FLOAT_TYPES, Type
from logits import MAX_KL, hotrow_logits, token_kl
from powerinfer_files import Reference, make_powerinfer, save_powerinfer
from variants import IN_GGUF, VARIANTS

CONTEXT = 36  # tokens: past the windows
TEXT = "The river rises in the high hills"
ROUNDING_KL = 0.002  # where the devices round an activation to different int8 values
WIDE = {"hidden_size": 288, "num_attention_heads": 24, "intermediate_size": 160}  # a quantised layer is worth splitting


def gpu_share(report: str) -> int:
    return int(re.search(r"predicted to read (\d+)% of a token's bytes", report)[1])


@pytest.fixture
def assert_splits(hotrow, gpu, texts):
    def check(path, limit):
        expected, _ = hotrow_logits(hotrow, path, texts["prose"], CONTEXT)
        part = f"{hotrow.least_budget(path) + path.stat().st_size // 10}B"
        for budget, shares, batch in [(part, range(5, 80), 1), (part, range(5, 80), CONTEXT), ("1GiB", [100], 5)]:
            flags = ("--device", "cuda", "--vram-budget", budget, "-b", batch)
            actual, report = hotrow_logits(hotrow, path, texts["prose"], CONTEXT, *flags, env=gpu)
            assert gpu_share(report["stderr"]) in shares
            # Rounding may give a few tokens another expert or neuron.
            assert token_kl(expected, actual).quantile(0.75) < limit, (budget, batch)

    return check


@pytest.mark.parametrize("name", IN_GGUF)
def test_a_float_gguf_splits(assert_splits, tmp_path, name):
    assert_splits(convert(VARIANTS[name].model()).save(tmp_path / "model.gguf"), MAX_KL)


@pytest.mark.parametrize("name", ["llama, tied and biased", "phi3", "gpt_oss", "falcon"])
def test_a_quantised_gguf_splits(assert_splits, tmp_path, name):
    model = VARIANTS[name].model(**WIDE)
    assert_splits(convert(model).with_types(Type.Q4_0).save(tmp_path / "model.gguf"), ROUNDING_KL)


def test_a_gguf_of_all_types_splits(assert_splits, tmp_path):
    kinds = cycle(BLOCK_TYPES + FLOAT_TYPES)
    model = VARIANTS["granitemoe"].model(hidden_size=256, intermediate_size=256, num_attention_heads=4)
    assert_splits(convert(model).with_types(lambda _: next(kinds)).save(tmp_path / "model.gguf"), ROUNDING_KL)


@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("architecture", ["llama", "bamboo", "falcon", "opt"])
def test_a_powerinfer_file_splits(assert_splits, tmp_path, architecture, kind):
    model = make_powerinfer(architecture, kind, neurons=1024, two_norms=kind == Type.F16)
    counts = Reference(model, list(range(3, 100))).selected.sum(1)
    assert_splits(save_powerinfer(model, tmp_path, counts), MAX_KL if kind == Type.F16 else ROUNDING_KL)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_pack_splits(gpu, packed_variant, name):
    result = replay(packed_variant(name), 0.25, TEXT)
    assert result["kl"] < ROUNDING_KL
    assert 0.1 < result["gpu_share_of_reads"] < 1


@pytest.mark.parametrize(
    "name, sizes",
    [
        ("qwen3_5_text", {}),
        ("qwen3_next", {"moe_intermediate_size": 64}),
        ("nemotron_h, latent experts", {"moe_intermediate_size": 160, "moe_latent_size": 96}),
    ],
)
def test_a_recurrent_gguf_of_mixed_types_splits(assert_splits, tmp_path, name, sizes):
    kinds = cycle([Type.Q8_0, Type.F16, Type.Q5_0, Type.F32, Type.Q4_0])
    model = VARIANTS[name].model(**WIDE | {"num_attention_heads": 4} | sizes)
    assert_splits(convert(model).with_types(lambda _: next(kinds)).save(tmp_path / "model.gguf"), ROUNDING_KL)


def test_the_report_and_profile_place_recurrent_states(hotrow, gpu, packed_variant):
    path = packed_variant("qwen3_5_text")
    report = hotrow("run", "-m", path, "-p", "a", "-n", 2, env=gpu).stderr
    assert "(as one CUDA graph), attends in 1, keeps the recurrent state of 1," in report
    assert re.search(r"kernels +gpu: .*Gated DeltaNet over an f32 state", report)
    plan = hotrow.json("profile", "-m", path.parent, "--plan-only", "--vram-budget", 1, "--cpu-bandwidth", 40)
    assert plan["cpu_bytes_per_token"] == 0 and plan["vram_bytes"] > plan["cache_bytes"] > 0


@pytest.mark.parametrize("change", [{"linear_key_head_dim": 129}, {"linear_conv_kernel_dim": 5}], ids=str)
def test_a_delta_net_too_large_for_the_kernels_is_named(hotrow, gpu, tmp_path, change):
    path = convert(VARIANTS["qwen3_5_text"].model(**change)).save(tmp_path / "model.gguf")
    error = hotrow.error("run", "-m", path, "-p", "a", "--device", "cuda", env=gpu)
    assert "takes keys of up to 128 and 4 taps" in error


@pytest.mark.parametrize(
    "name",
    [
        "gemma4_text",
        "glm4_moe_lite",
        "nemotron_h",
        "nemotron_h, latent experts",
        "granitemoehybrid",
        "lfm2",
        "qwen4_exp_text",
    ],
)
def test_each_kind_of_layer_profiles_with_a_gpu(hotrow, packed_variant, texts, name):
    path = packed_variant(name)
    for source, *flags in ((path.parent, "--plan-only"), (path, "-f", texts["prose"], "-n", 200)):
        plan = hotrow.json("profile", "-m", source, *flags, "--vram-budget", 1)
        assert plan["cpu_bytes_per_token"] == 0 < plan["vram_bytes"]


@pytest.fixture(scope="module")
def deep_model():
    """Twelve layers, with counts. Only the last, which the GPU takes, selects any neurons: the quarter counted hot."""
    model = make_powerinfer("llama", layers=12, width=32, neurons=2048)
    counts = 100 * (np.random.default_rng(0).random((12, 2048)) < 0.25)
    for layer, hot in enumerate(counts):
        signs = np.where((hot > 0) & (layer == 11), 1, -1)
        model.tensors[f"blk.{layer}.fc1.weight"] = np.outer([1, -1], np.ones(32))
        model.tensors[f"blk.{layer}.fc2.weight"] = np.outer(signs, np.ones(2))
    return model.with_types(Type.F16), counts


@pytest.fixture
def run_split(hotrow, gpu, deep_model, tmp_path):
    """With room for about a third of a layer's neurons. Gives the share of bytes that the GPU read, and the report."""
    budget = hotrow.least_budget(save_powerinfer(deep_model[0], tmp_path / "sizing", deep_model[1])) + 80_000

    def run(path, *flags):
        command = ("run", "-m", path, "-p", "Once", "-n", 4, "--temp", 0, "-c", 16, "--vram-budget", budget / 2**30)
        report = hotrow(*command, *flags, env=gpu).stderr
        return int(re.search(r"\((\d+)% on the gpu\)", report)[1]), report

    return run


def test_activation_files_place_the_hot_neurons(run_split, deep_model, tmp_path):
    model, counts = deep_model
    in_text_order = counts[sorted(range(12), key=str)]
    misplaced, _ = run_split(save_powerinfer(model, tmp_path, in_text_order, torch.int32))
    path = save_powerinfer(model, tmp_path, counts, torch.int32)
    unsplit, report = run_split(path, "--disable-gpu-index")
    assert "; 0 of 24576 predicted neurons on the gpu" in report
    assert unsplit < misplaced < run_split(path)[0] - 10


def test_without_activation_files_hotrow_counts_once_and_again_when_asked(run_split, deep_model, tmp_path):
    model, counts = deep_model
    best, _ = run_split(save_powerinfer(model, tmp_path / "with files", counts))
    path = save_powerinfer(model, tmp_path / "alone")
    for flags, counted in [((), True), ((), False), (("--reset-gpu-index",), True)]:
        share, report = run_split(path, *flags)
        assert share >= best - 1 and ("counting its neurons" in report) == counted
    assert list(path.parent.iterdir()) == [path]


def test_wrong_activation_files_are_named(hotrow, gpu, tmp_path):
    model = make_powerinfer("llama")
    for name, counts in [("is missing", np.ones((1, 320))), ("has 7 counts", [np.ones(320), np.ones(7)])]:
        path = save_powerinfer(model, tmp_path, counts)
        assert f"activation_1.pt {name}" in hotrow.error("run", "-m", path, "-p", "a", "--vram-budget", 8, env=gpu)


@pytest.mark.parametrize("budget", [[], ["--vram-budget", 8], ["--vram-budget", 0.5], ["--vram-budget", -1]], ids=str)
def test_powerinfer_s_command_lines_use_the_gpu(hotrow, gpu, tmp_path, budget):
    path = save_powerinfer(make_powerinfer("llama", Type.Q4_0), tmp_path, np.ones((2, 320)))
    result = hotrow("run", "-m", path, "-n", 4, "-t", 2, "-p", "Once upon a time", "--seed", 1, *budget, env=gpu)
    assert "640 of 640 predicted neurons on the gpu" in result.stderr and result.stdout.strip()
