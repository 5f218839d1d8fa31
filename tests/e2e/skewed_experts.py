"""`python skewed_experts.py LAYERS FILE` writes a GGUF file for timing experts that are paged from disk.

It has Qwen3.6-35B-A3B's shape and random weights, and SmolLM2's tokenizer, so that a text gives varied tokens. Some of
its routers' rows are longer than others, which makes their experts as much more popular as Granite 3.1 1B-A400M's are:
there, on prose, the busier half takes 81% of the uses, and the busiest quarter 51%.
"""

import sys
from pathlib import Path

import numpy as np
from gguf_conversion import tokenizer_keys
from published_shapes import generate
from tokenizers import Tokenizer

SPREAD = 0.2  # of the rows' log lengths

if __name__ == "__main__":
    content, random = generate("qwen3.6-35b-a3b", int(sys.argv[1])), np.random.default_rng(1)
    tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    content.keys |= tokenizer_keys(tokenizer, len(content.keys["tokenizer.ggml.tokens"]), "smollm")
    for name, rows in content.tensors.items():
        if name.endswith("ffn_gate_inp.weight"):
            rows *= random.lognormal(0, SPREAD, (len(rows), 1))
    content.save(Path(sys.argv[2]))
