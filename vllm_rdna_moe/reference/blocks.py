"""The weights that GGUF's blocks stand for, by the `gguf` package's dequantiser, and seeded random blocks.

`gguf` is imported on use, since only these models need it.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLE_BLOCKS = 256


class _Scales(NamedTuple):
    """Where a block keeps its floats. Any value of its other bytes is valid."""

    at: int = 0
    signed: bool = False
    """llama.cpp gives the scale either sign, so that the largest weight gets the code that has no opposite."""
    minimum: float = 0.0
    """The fp16 that follows the scale, in units of it, where the weights are centred on zero."""


_SCALES = {
    "q4_0": _Scales(signed=True),
    "q5_0": _Scales(signed=True),
    "q8_0": _Scales(),
    "q4_1": _Scales(minimum=-7.5),
    "q5_1": _Scales(minimum=-15.5),
    "q2_k": _Scales(at=80, minimum=1.5),
    "q3_k": _Scales(at=108, signed=True),
    "q4_k": _Scales(minimum=7.5),
    "q5_k": _Scales(minimum=15.5),
    "q6_k": _Scales(at=208, signed=True),
    "iq4_nl": _Scales(signed=True),
    "iq4_xs": _Scales(signed=True),
    "iq3_s": _Scales(),
    "iq3_xxs": _Scales(),
    "iq2_s": _Scales(),
    "iq2_xs": _Scales(),
    "iq2_xxs": _Scales(),
    "mxfp4": _Scales(),
}


def block_size(format: str) -> tuple[int, int]:
    """Return the weights and the bytes of a block."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]


def dequantize_blocks(format: str, data: Tensor) -> Tensor:
    """Return fp64 [..., rows, inputs] of uint8 [..., rows, bytes], on the same device."""
    import gguf

    values = gguf.dequantize(data.cpu().contiguous().numpy(), gguf.GGMLQuantizationType[format.upper()])
    return torch.from_numpy(values).to(data.device).double()


def random_blocks(format: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Return uint8 [..., rows, bytes] for weights of `shape`, which keep a row's magnitude about the same.

    Codes and the scales of groups are drawn evenly, so every bit of a block counts. The fp16 scales are as small as a
    trained model's, and so are often subnormal in the types that have two levels of scales.
    """
    weights, _ = block_size(format)
    if shape[-1] % weights:
        raise ValueError(f"a row of {shape[-1]:,} weights is no multiple of {format}'s blocks of {weights}")
    scale = 1 / (_deviation(format) * math.sqrt(shape[-1]))
    return _draw(format, math.prod(shape) // weights, scale, generator).view(*shape[:-1], -1)


@functools.cache
def _deviation(format: str) -> float:
    """Return the weights' root mean square where the blocks' scales are about 1."""
    sample = _draw(format, _SAMPLE_BLOCKS, 1.0, torch.Generator("cpu").manual_seed(0))
    return dequantize_blocks(format, sample).square().mean().sqrt().item()


def _draw(format: str, count: int, scale: float, generator: torch.Generator) -> Tensor:
    """Return uint8 [count, bytes of a block]."""
    (_, size), where, device = block_size(format), _SCALES[format], generator.device

    def around(value: float, spread: float) -> Tensor:
        drawn = torch.empty(count, 1, dtype=torch.float32, device=device)
        return drawn.uniform_(1 - spread, 1 + spread, generator=generator) * value

    # Eight bytes a draw: a byte at a time takes seconds on a CPU.
    words = torch.empty(count * size // 8 + 1, dtype=torch.int64, device=device)
    blocks = words.random_(-(2**63), None, generator=generator).view(torch.uint8)[: count * size].view(count, size)
    scales = around(scale, 0.5)
    if format == "mxfp4":
        blocks[:, :1] = (scales.log2().round() + 127).to(torch.uint8)
        return blocks
    if where.signed:
        scales = scales.where(blocks[:, where.at : where.at + 1] < 128, -scales)
    floats = torch.cat([scales, scales * around(where.minimum, 0.2)], dim=1) if where.minimum else scales
    blocks[:, where.at : where.at + 2 * floats.shape[1]] = floats.half().view(torch.uint8)
    return blocks
