"""Packs and profiles that a released hotrow wrote still open, and give its logits. make_fixtures.py made them."""

from pathlib import Path

import pytest
import torch
from logits import MAX_KL, token_kl

FIXTURES = Path(__file__).parents[1] / "fixtures" / "version-2"
PACKS = ["dense", "experts", "predictors"]
TEXT = "The river rises in the hills and flows north, past several old mills."
SCORING = ("-c", 40, "--chunks", 1, "-b", 1, "--isa", "scalar")


@pytest.fixture
def text(tmp_path) -> Path:
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def read_logits(path: Path) -> torch.Tensor:
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32).view(-1, 259)


@pytest.mark.parametrize("name", PACKS)
def test_a_released_pack_gives_the_logits_that_it_gave(hotrow, text, tmp_path, name):
    saved = tmp_path / "logits"
    hotrow("perplexity", "-m", FIXTURES / f"{name}.hotrow", "-f", text, *SCORING, "-t", 1, "--save-logits", saved)
    assert token_kl(read_logits(FIXTURES / f"{name}.logits"), read_logits(saved)).mean() < MAX_KL


@pytest.mark.parametrize("name", PACKS)
def test_a_released_profile_holds_the_counts_that_a_new_one_would(hotrow, text, name):
    profile = ("profile", "-m", FIXTURES / f"{name}.hotrow", "-t", 1, "--cpu-bandwidth", 10)
    stored = hotrow.json(*profile, "--merge", FIXTURES / f"{name}.profile")["matrices"]
    fresh = hotrow.json(*profile, "-f", text)["matrices"]
    assert ("neurons" in stored) == (name == "predictors")
    assert stored.keys() == fresh.keys()
    for product, counts in stored.items():
        assert counts["bytes_per_token"] == pytest.approx(fresh[product]["bytes_per_token"], rel=0.01), product
