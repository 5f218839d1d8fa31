"""A real model, packed with the defaults, keeps its budget on text that packing has not seen."""

import pytest

BUDGET = 0.05


@pytest.fixture(scope="module")
def packed(shared_hotrow, smollm):
    return shared_hotrow.json("pack", "-m", smollm)


def test_the_default_pack_is_sparse_and_within_budget(packed):
    assert 0 < packed["kl"] <= min(packed["q4_k_m_kl"], BUDGET)
    assert packed["bits_read_per_weight"] <= 4.3


@pytest.mark.parametrize("isa", ["auto", "avx2"])
def test_the_cached_pack_answers_sensibly(shared_hotrow, smollm, packed, isa):
    prompt = "Rome is the capital of Italy, and the capital of France is"
    result = shared_hotrow("run", "-m", smollm, "-p", prompt, "-n", 8, "--temp", 0, "--isa", isa)
    assert "Paris" in result.stdout
    assert f"KL {packed['kl']:.4f}" in result.stderr and "packing" not in result.stderr


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("prose", "-b 1"),
        ("prose", "--prefill"),
        ("code", ""),
        ("code", "--prefill"),
        ("prose", "--prefill --isa avx2"),
        ("code", "-b 1 --isa avx2"),
    ],
)
def test_kl_is_within_budget(hotrow, smollm, packed, texts, text, flags):
    scoring = ("-f", texts[text], "-c", 256, "--chunks", 3, "--reference", smollm)
    report = hotrow.json("perplexity", "-m", packed["path"], *scoring, *flags.split())
    print(report)
    assert 0 < report["kl"] <= BUDGET
    assert report["top1"] > 0.8
    assert report["perplexity"] == pytest.approx(report["reference_perplexity"], rel=0.1)
    assert "--prefill" in flags or report["bits_read_per_weight"] < 4.5
