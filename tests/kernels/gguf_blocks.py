"""Blocks of GGUF's types for tests, and their values by the `gguf` package."""

import gguf
import numpy as np
import torch

from vllm_rdna_moe.weights.blocks import Blocks
from vllm_rdna_moe.weights.formats import BLOCK_FORMATS

_EXTREME_SCALES = np.array([65504, -65504, 2.0**-24, -(2.0**-24), 1023 * 2.0**-24, 0, -0.0, 1, -0.37, 3e-3], np.float16)


def dequantised(blocks):
    data = blocks.data.contiguous().numpy()
    if blocks.format == "q2_0":  # The package does not have it yet.
        each = data.reshape(-1, 18)
        codes = (each[:, 2:, None] >> np.uint8([0, 2, 4, 6]) & 3).reshape(-1, 64)
        whole = ((codes - np.float32(1)) * each[:, :2].copy().view(np.float16)).reshape(*data.shape[:-1], -1)
    else:
        whole = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[blocks.format.upper()])
    return torch.cat([torch.from_numpy(whole[..., kept.start : kept.stop]) for kept in blocks.kept], dim=-1)


def with_scales(blocks, scales):
    """Set each block's scales from [..., rows, blocks, 1 or 2], in fp16 or as MXFP4's exponents."""
    format = BLOCK_FORMATS[blocks.format]
    each = blocks.data.unflatten(-1, (-1, format.nbytes))
    each[..., format.scale_at : format.scale_at + format.scale_bytes] = torch.from_numpy(scales.view(np.uint8))
    return blocks


def _random(name, sizes, seed):
    format, generator = BLOCK_FORMATS[name], np.random.default_rng(seed)
    *rows, depth = sizes
    data = torch.from_numpy(generator.integers(0, 256, (*rows, format.file_bytes(depth)), np.uint8))
    return Blocks(name, data), generator, (*rows, depth // format.block, 1 + format.has_minimum)


def drawn(name, *sizes, seed=0):
    """Random bytes under scales of both signs, which differ by up to 4 times."""
    blocks, generator, shape = _random(name, sizes, seed)
    if name == "mxfp4":
        return with_scales(blocks, generator.integers(119, 122, shape, np.uint8))
    format = BLOCK_FORMATS[name]
    size = 2.0**-11 if format.sub_bits or format.bits == 8 else 2.0**-7
    scales = size * generator.uniform(0.25, 1, shape) * generator.choice([-1, 1], (*shape[:-1], 1))
    if format.has_minimum:  # So that the weights lie around zero.
        scales[..., 1] *= 2 ** (format.bits - 1) * (1 if format.sub_bits else -1)
    return with_scales(blocks, scales.astype(np.float16))


def extreme(name, *sizes, seed=0):
    """Random bytes, and rows of all ones, all zeros and so on, under the largest, smallest and zero scales."""
    blocks, generator, shape = _random(name, sizes, seed)
    for row, byte in enumerate((0xFF, 0x00, 0x80, 0x7F)):
        blocks.data[..., row, :] = byte
    if name == "mxfp4":
        return with_scales(
            blocks,
            generator.integers(0, 89, shape, np.uint8) + generator.choice(np.uint8([0, 60, 129]), (*shape[:-2], 1, 1)),
        )
    return with_scales(blocks, generator.choice(_EXTREME_SCALES, shape))
