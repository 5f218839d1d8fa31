"""Has a released hotrow write the files that later ones must still open: `make_fixtures.py BINARY FOLDER`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from test_predictors import BUDGET, relu_model
from test_stored_files import SCORING, TEXT
from tiny_models import save
from variants import VARIANTS


def main(binary: str, folder: Path) -> None:
    def hotrow(*arguments) -> None:
        subprocess.run([binary, *map(str, arguments), "-t", "1"], check=True, stdout=subprocess.DEVNULL)

    models = {
        "dense": (VARIANTS["falcon, two norms"].model(), "--bits", 12),
        "experts": (VARIANTS["gpt_oss"].model(intermediate_size=44), "--bits", 16),
        "predictors": (relu_model("opt", [False, True]), "--max-kl", BUDGET),
    }
    for name, (model, *target) in models.items():
        with tempfile.TemporaryDirectory() as scratch:
            pack, text = folder / f"{name}.hotrow", Path(scratch, "text.txt")
            text.write_text(TEXT)
            hotrow("pack", "-m", save(model, Path(scratch, name)), *target, "-o", pack)
            hotrow("perplexity", "-m", pack, "-f", text, *SCORING, "--save-logits", pack.with_suffix(".logits"))
            hotrow("profile", "-m", pack, "-f", text, "-o", pack.with_suffix(".profile"))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
