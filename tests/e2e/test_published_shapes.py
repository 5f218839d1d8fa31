"""`profile --plan-only` takes the published models' sizes."""

import pytest
from published_shapes import SHAPES, config_of, hollow_model


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "deepseek-v3"])  # which takes seconds
def test_a_config_plans_with_the_parameters_that_transformers_counts(hotrow, tmp_path, name):
    config = config_of(name)
    config.save_pretrained(tmp_path)
    plan = hotrow.json("profile", "-m", tmp_path, "--plan-only", "--cpu-bandwidth", 40)
    assert plan["model"]["parameters"] == pytest.approx(hollow_model(config).num_parameters(), rel=0.01)
    assert plan["predicted_tok_s"] > 0
