"""The types of under four bits, against llama.cpp's own rounding and reading of them."""

import ctypes

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf_conversion import convert
from gguf_files import Gguf, Stored, Type
from tiny_models import make_model

SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}


def pointer(array: np.ndarray) -> ctypes.c_void_p:
    return array.ctypes.data_as(ctypes.c_void_p)


@pytest.fixture(scope="module")
def ggml(llama_cpp) -> ctypes.CDLL:
    return ctypes.CDLL(llama_cpp.programs.parent / "lib" / "libggml-base.so")


def rounded_by(ggml, values: np.ndarray, kind: Type) -> Stored:
    (rows, width), (weights, size) = values.shape, GGML_QUANT_SIZES[kind]
    source, importance = np.ascontiguousarray(values, np.float32), np.ones(width, np.float32)
    data = np.zeros((rows, width // weights * size), np.uint8)
    ggml.ggml_quantize_chunk(
        kind, pointer(source), pointer(data), *map(ctypes.c_int64, (0, rows, width)), pointer(importance)
    )
    return Stored(kind, data)


def test_the_tests_read_q1_0_as_llama_cpp_does(ggml):
    stored = Stored(Type.Q1_0, np.random.default_rng(0).integers(0, 256, (100, 18), dtype=np.uint8))
    expected = np.zeros((100, 128), np.float32)
    ggml.dequantize_row_q1_0(pointer(stored.data), pointer(expected), ctypes.c_int64(expected.size))
    with np.errstate(invalid="ignore"):
        assert np.array_equal(stored.values(), expected, equal_nan=True)


@pytest.mark.parametrize("kind", [Type.IQ3_S, Type.IQ2_XXS], ids=lambda kind: kind.name)
def test_a_codebook_file_packs_and_its_cost_is_estimated(hotrow, ggml, texts, tmp_path, kind):
    content = convert(make_model(**SHAPE, max_position_embeddings=64))
    tensors = {
        name: rounded_by(ggml, values, kind) if values.ndim == 2 else values for name, values in content.tensors.items()
    }
    original = content.save(tmp_path / "original.gguf")
    rounded = Gguf(content.architecture, content.keys, tensors).save(tmp_path / "rounded.gguf")

    def kl(model, reference, *flags) -> float:
        scoring = ("-f", texts["prose"], "-c", 64, "--chunks", 8)
        return hotrow.json("perplexity", "-m", model, "--reference", reference, *scoring, *flags)["kl"]

    pack, cost = hotrow.json("pack", "-m", rounded), kl(rounded, original, "--exact")
    assert cost / 1.5 < pack["estimated_source_kl"] < cost * 1.5
    assert kl(pack["path"], rounded) == pytest.approx(pack["kl"], rel=0.3)


def test_a_ternary_file_packs_and_has_cost_nothing(hotrow, tmp_path):
    content = convert(make_model(**SHAPE, max_position_embeddings=64)).with_types(Type.TQ1_0)
    assert hotrow.json("pack", "-m", content.save(tmp_path / "model.gguf"))["estimated_source_kl"] == 0
