"""GGUF files, written by the gguf package."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import cast

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type


class NewerType(IntEnum):
    """llama.cpp's types that the gguf package does not have yet."""

    Q2_0 = 42
    F8_E4M3 = 43


Q2_0, F8_E4M3 = (cast(Type, kind) for kind in NewerType)
gguf.GGML_QUANT_SIZES.update({Q2_0: (64, 18), F8_E4M3: (1, 1)})

# The byte offsets in a block of its f16 scale and, where it has one, of the f16 scale of its offsets.
SCALES = {
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q8_0: [0],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.IQ4_NL: [0],
    Type.IQ4_XS: [0],
    Type.IQ1_S: [0],
    Type.IQ2_XXS: [0],
    Type.IQ2_XS: [0],
    Type.IQ2_S: [0],
    Type.IQ3_XXS: [0],
    Type.IQ3_S: [0],
    Type.TQ1_0: [52],
    Type.TQ2_0: [64],
    Type.Q1_0: [0],
}
FLOAT_TYPES = [Type.F32, Type.F16, Type.BF16]
BLOCK_TYPES = [*SCALES, Type.MXFP4, Type.NVFP4, Type.IQ1_M]
NEWER_TYPES = [Q2_0, F8_E4M3]  # apart, since the gguf package cannot read files that have them
ALWAYS_F32 = ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "position_embd.weight", "ssm_conv1d.weight", ".bias")


def dequantize(data: np.ndarray, kind: Type) -> np.ndarray:
    """By the gguf package or torch where they can. test_tensor_types.py checks the rest against llama.cpp."""
    if kind == F8_E4M3:
        return torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
    if kind not in (Type.Q1_0, Q2_0):
        return gguf.quants.dequantize(data, kind)
    blocks = data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = (2 * bits if kind == Type.Q1_0 else bits[:, 0::2] + 2 * bits[:, 1::2]) - 1
    return (blocks[:, :2].copy().view(np.float16) * levels).reshape(*data.shape[:-1], -1)


@dataclass
class Stored:
    """A tensor as the file holds it. Block types have bytes along the last axis."""

    type: Type
    data: np.ndarray

    def values(self) -> np.ndarray:
        return dequantize(self.data, self.type)


def set_scales(blocks: np.ndarray, kind: Type, scales: list[np.ndarray]) -> None:
    """`blocks` is [blocks, bytes], and each of `scales` [blocks]."""
    if kind == Type.NVFP4:
        blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(scales[0][:, None] * [1, 1.2, 0.9, 0.8])
    elif kind == Type.IQ1_M:  # in the top nibbles of four 16-bit words
        nibbles = scales[0].astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for offset, scale in zip(SCALES.get(kind, [0]), scales, strict=True):
            blocks[:, offset : offset + 2].view(np.float16)[:, 0] = scale


def random_blocks(kind: Type, shape: tuple[int, ...], rms: float, random: np.random.Generator) -> Stored:
    """Random codes, scaled to `rms` and centred where the type has offsets."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), dtype=np.uint8)

    def values_with(*scales) -> np.ndarray:
        set_scales(blocks, kind, [np.broadcast_to(scale, len(blocks)) for scale in scales])
        return dequantize(blocks, kind)

    has_offsets = len(SCALES.get(kind, [])) == 2
    scales = [1, -values_with(1, 0).mean(1) / values_with(0, 1).mean(1)] if has_offsets else [1]
    gain = rms / np.sqrt(np.square(values_with(*scales)).mean(1)) * random.uniform(0.7, 1.3, len(blocks))
    values_with(*(scale * gain for scale in scales))
    return Stored(kind, blocks.reshape(*shape[:-1], -1))


def store(values: np.ndarray, kind: Type, random: np.random.Generator) -> Stored:
    """The gguf package cannot round to every type: the others get random weights of the same size."""
    if kind == F8_E4M3:
        return Stored(kind, torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy())
    try:
        return Stored(kind, gguf.quants.quantize(np.ascontiguousarray(values, np.float32), kind))
    except NotImplementedError:
        return random_blocks(kind, values.shape, np.sqrt(np.square(values).mean()), random)


@dataclass
class Gguf:
    """A file's content. In `keys`, an int is a u32, a float an f32, an array u64s, and "{arch}" the architecture."""

    architecture: str
    keys: dict
    tensors: dict[str, np.ndarray | Stored]

    def with_keys(self, changes: dict) -> "Gguf":
        """The keys are those under the architecture's name. None removes one."""
        keys = self.keys | {"{arch}." + key: value for key, value in changes.items()}
        return Gguf(self.architecture, {key: value for key, value in keys.items() if value is not None}, self.tensors)

    def with_types(self, types: Type | Callable[[str], Type]) -> "Gguf":
        """Gives matrices one type, or the type for their name. What llama.cpp keeps in F32 stays so."""
        random = np.random.default_rng(0)
        tensors = dict(self.tensors)
        for name, tensor in tensors.items():
            if not isinstance(tensor, Stored):
                kept = tensor.ndim == 1 or name.endswith(ALWAYS_F32)
                tensors[name] = store(tensor, Type.F32 if kept else types(name) if callable(types) else types, random)
        return Gguf(self.architecture, dict(self.keys), tensors)

    def save(self, path: Path, alignment=None, tensors_per_part=0, version=3, magic=b"GGUF") -> Path:
        """Returns the path of the first part."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_part)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.keys.items():
            if isinstance(value, np.ndarray):
                wide = (gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
                writer.add_key_value(key.format(arch=self.architecture), value.tolist(), *wide)
                continue
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key.format(arch=self.architecture), value, kind)
        for name, tensor in self.with_types(Type.F32).tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        parts = writer.format_shard_names(path)
        for part in parts:
            with part.open("r+b") as file:  # little-endian files of versions 2 and 3 differ only in this number
                file.write(magic + version.to_bytes(4, "little"))
        return parts[0]
