"""Sets what hotrow believes drafts to cost."""

MEASURED = {"HOTROW_DRAFT_COSTS": ""}
CHEAP = (1, 1.01, 1.02, 1.03, 1.07, 1.15, 0.01)


def keep_costs(hotrow, *seconds: float) -> None:
    """Replaces all that was measured: of 1, 2, 3, 4, 8 and 16 tokens, and of a drafter's step."""
    for kept in (hotrow.cache / "drafts").iterdir():
        kept.write_text(" ".join(map(str, seconds)))
