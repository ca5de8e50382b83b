"""The weights that GGUF's blocks stand for, by the `gguf` package's dequantiser, and seeded random blocks.

`gguf` is imported on use, since only these models need it.
"""

import functools
import math

import torch
from torch import Tensor

from ..weights.formats import block_format

_SAMPLE_BLOCKS = 256
# llama.cpp gives these scales either sign, so that the largest weight gets the code that has no opposite.
_SIGNED = ("q2_0", "q4_0", "q5_0", "q3_k", "q6_k", "iq4_nl", "iq4_xs")
# The fp16 that follows the scale, in units of it, where the weights are centred on zero.
_MINIMUMS = {"q4_1": -7.5, "q5_1": -15.5, "q2_k": 1.5, "q4_k": 7.5, "q5_k": 15.5}


def dequantize_blocks(format: str, data: Tensor) -> Tensor:
    """Return fp64 [..., rows, inputs] of uint8 [..., rows, bytes], on the same device."""
    import gguf

    if format == "q2_0":  # The package lacks it: an fp16 scale, and 64 codes of 2 bits from the low end.
        blocks = data.unflatten(-1, (-1, 18))
        codes = torch.stack([blocks[..., 2:] // 4**place % 4 for place in range(4)], dim=-1).flatten(-2)
        return ((codes.double() - 1) * blocks[..., :2].contiguous().view(torch.float16)).flatten(-2)
    values = gguf.dequantize(data.cpu().contiguous().numpy(), gguf.GGMLQuantizationType[format.upper()])
    return torch.from_numpy(values).to(data.device).double()


def random_blocks(format: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Return uint8 [..., rows, bytes] for weights of `shape`, which keep a row's magnitude about the same.

    Codes and the scales of groups are drawn evenly, so every bit of a block counts. The fp16 scales are as small as a
    trained model's, and so are often subnormal in the types that have two levels of scales.
    """
    weights = block_format(format).block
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
    size, at, device = block_format(format).nbytes, block_format(format).scale_at, generator.device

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
    if format in _SIGNED:
        scales = scales.where(blocks[:, at : at + 1] < 128, -scales)
    floats = torch.cat([scales, scales * around(_MINIMUMS[format], 0.2)], dim=1) if format in _MINIMUMS else scales
    blocks[:, at : at + 2 * floats.shape[1]] = floats.half().view(torch.uint8)
    return blocks
