"""Prefill through the stand-in cuBLASLt."""

import pytest
from logits import hotrow_logits, mean_kl

CONTEXT = 48


@pytest.fixture(scope="module")
def cpu_prefill(shared_hotrow, smollm_pack, texts):
    return hotrow_logits(shared_hotrow, smollm_pack["path"], texts["prose"], CONTEXT, "--prefill")[0]


@pytest.mark.parametrize(
    ("flags", "sm", "path"),
    [
        (["--device", "cuda"], 61, "with dp4a, in hotrow's own kernels"),
        (["--device", "cuda"], 86, "int8 by int8 on tensor cores"),
        (["--gemm", "fp8"], 89, "FP8 E4M3 by FP8 E4M3"),
        (["--gemm", "fp16"], 75, "fp16 by fp16"),
        (["--vram-budget", "96MiB", "-t", 1], 120, "the cpu's rows are streamed"),
    ],
)
def test_every_path_matches_the_cpus_prefill(shared_hotrow, gpu, smollm_pack, texts, cpu_prefill, flags, sm, path):
    env = gpu | {"STANDIN_SM": str(sm)}
    scoring = (smollm_pack["path"], texts["prose"], CONTEXT, "--prefill")
    logits, report = hotrow_logits(shared_hotrow, *scoring, *flags, env=env)
    assert path in report["stderr"]
    assert f"int8 {'dp4a' if sm < 75 else 'mma'} GEMM" in report["stderr"]
    assert 0 < mean_kl(cpu_prefill, logits) < 0.02


def test_a_path_that_the_card_lacks_is_refused(hotrow, gpu, tiny_packed):
    run = ["run", "-m", tiny_packed, "-p", "a", "-n", 1, "--gemm"]
    assert "needs sm_89 or later" in hotrow.error(*run, "fp8", env=gpu | {"STANDIN_SM": "86"})
    assert "--gemm" in hotrow.error(*run, "fp4", env=gpu, status=2)


def test_tune_searches_once_and_runs_use_what_it_found(hotrow, gpu, tiny_packed, tmp_path):
    model = ["-m", tiny_packed, "-c", 64]
    first = hotrow.json("tune", *model, env=gpu)
    assert first["searched"] == len(first["shapes"]) > 0 and first["cache"].startswith(str(hotrow.cache))
    assert {shape["tokens"] for shape in first["shapes"]} == {32, 64}
    assert hotrow.json("tune", *model, env=gpu)["searched"] == 0
    tuned = f" {first['searched']} of {first['searched']} shapes tuned"
    run = ["run", *model, "-p", "a" * 40, "-n", 1]
    assert tuned in hotrow(*run, env=gpu).stderr

    variable, flag = tmp_path / "by variable", tmp_path / "by flag"
    env = gpu | {"HOTROW_ALGO_CACHE": str(variable)}
    assert tuned not in hotrow(*run, env=env).stderr
    assert hotrow.json("tune", *model, "--exhaustive", "--algo-cache", flag, env=env)["searched"] > 0
    assert flag.exists() and not variable.exists()
    assert "nothing to tune" in hotrow.error("tune", *model, env=gpu | {"STANDIN_SM": "61"})
