"""The types of four bits and under, and FP8, against llama.cpp's own rounding and reading of them."""

import ctypes

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf_conversion import convert
from gguf_files import F8_E4M3, Q2_0, Gguf, Stored, Type
from logits import MAX_KL, hotrow_logits, mean_kl, token_kl
from tiny_models import byte_tokenizer, make_model
from variants import CONTEXT, EXPERTS

SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
ROUNDING_KL = 0.005  # what int8 activations cost these small random models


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


def test_the_tests_read_q2_0_as_llama_cpp_does():
    """conda-forge's llama.cpp is older than the type. These weights are from that of llama-cpp-python 0.3.38."""
    block = np.array([0x00, 0x3C, 0xE4, 0x1B] + [0x55] * 14, np.uint8)
    assert Stored(Q2_0, block).values().tolist() == [-1, 0, 1, 2, 2, 1, 0, -1] + [0] * 56


def with_scales(kind: Type) -> tuple[Gguf, Gguf]:
    """Experts with a scale beside each matrix, as llama.cpp's converter writes them; and the same in floats."""
    content, random = convert(make_model("mixtral", **EXPERTS | SHAPE)), np.random.default_rng(0)
    stored = content.with_types(lambda name: Type.F32 if name == "token_embd.weight" else kind).tensors
    scaled, floats = dict(stored), dict(stored)
    for name, tensor in stored.items():
        assert isinstance(tensor, Stored)
        if tensor.type == kind:
            scales = random.uniform(0.5, 1.5, tensor.data.shape[:-2] or 1).astype(np.float32)
            scaled[name.replace(".weight", ".scale")] = scales
            scaled[name.replace(".weight", ".input_scale")] = scales / 7
            floats[name] = tensor.values() * scales.reshape(-1, *[1] * (tensor.data.ndim - 1))
    return Gguf(content.architecture, content.keys, scaled), Gguf(content.architecture, content.keys, floats)


@pytest.mark.parametrize("kind", [Type.NVFP4, F8_E4M3], ids=lambda kind: kind.name)
def test_scale_tensors_multiply_their_weights(hotrow, texts, tmp_path, kind):
    scaled, floats = (content.save(tmp_path / f"{i}.gguf") for i, content in enumerate(with_scales(kind)))
    expected, _ = hotrow_logits(hotrow, floats, texts["prose"], CONTEXT, "--exact")
    assert mean_kl(expected, hotrow_logits(hotrow, scaled, texts["prose"], CONTEXT, "--exact")[0]) < MAX_KL
    for batch in (1, CONTEXT):
        actual, _ = hotrow_logits(hotrow, scaled, texts["prose"], CONTEXT, "-b", batch)
        assert token_kl(expected, actual).quantile(0.75) < ROUNDING_KL, batch
    pack = hotrow.json("pack", "-m", scaled, "--max-kl", 0.05)
    assert mean_kl(expected, hotrow_logits(hotrow, pack["path"], texts["prose"], CONTEXT)[0]) < 2 * pack["kl"] < 0.1


def test_scale_tensors_mean_what_they_do_in_llama_cpp(hotrow, llama_cpp, texts, ids, tmp_path):
    path = with_scales(Type.NVFP4)[0].save(tmp_path / "model.gguf")
    actual, _ = hotrow_logits(hotrow, path, texts["prose"], CONTEXT, "--exact")
    assert token_kl(llama_cpp.logits(path, byte_tokenizer(), ids), actual).quantile(0.75) < ROUNDING_KL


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
