"""The packed form of a quantised matrix, which serves every kernel and mode, and its inverse.

A word holds 8 k of one column, or 4 of an 8-bit format, in the order in which the format unpacks them. A lane's 16
bytes hold two words of each of two columns, and a 128-byte line those of a strip of 16 columns. In 4 bits:

    word    0        1         2        3         4 ...    31
    column  0        0         1        1         2 ...    15
    k       0-7      8-15      0-7      8-15      0-7      8-15

A strip's lines follow each other, so at decode a workgroup reads one run of memory. 16 columns a strip give a single
expert enough workgroups to fill the card. Gate and up columns alternate, so a lane holds a gate with its up.

Scales and zero points lie as [strip, group, column of the strip]. Where blocks of columns share their scales, a strip
keeps two: one for its even columns and one for its odd ones.

Each column has an fp32 factor, which gives its stored scales back their range.
A column's scales are divided by a power of two that puts the largest just under 2^`Format.scale_exponent`. So whatever
the range of the checkpoint's scales, a value times its scale is a normal fp16 number, and 16-bit scales stay exact.
"""

import dataclasses
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import FORMATS, Format
from .shapes import STRIP, Matrix

_LINE_DEPTH_BYTES = 8  # Of one column.
_SCALE_TYPES = {"fp16": torch.float16, "e8m0": torch.uint8, "e4m3": torch.uint8, "fp32": torch.float32}
_E4M3_GAIN = 16  # As csrc/rocm/weights/nvfp4.h applies it.
NEGLIGIBLE_SCALE = 2.0**-48  # Under such a scale no fp16 input moves an fp16 result. Dead neurons leave them behind.


class Parts(NamedTuple):
    """Some experts' matrices. Each tensor is [experts, columns, ...]."""

    codes: Tensor
    """uint8, in the order of k with the low nibble first. Integer codes and zero points are unsigned."""
    scales: Tensor
    """fp64, one for each column and group."""
    zeros: Tensor | None = None
    bias: Tensor | None = None
    global_scale: Tensor | None = None
    """One for each column."""


def pack(parts: Parts, matrix: Matrix) -> Tensor:
    """Return uint8 [experts, matrix.nbytes]. Columns beyond those given get a factor of zero."""
    format = FORMATS[matrix.format]

    def padded(tensor: Tensor, length: int) -> Tensor:
        return pad(tensor, (0, length - tensor.shape[2], 0, matrix.columns - tensor.shape[1]))

    scales, factors = encode_scales(padded(parts.scales, matrix.groups), format)
    if parts.global_scale is not None:
        factors *= padded(parts.global_scale.float()[..., None], 1)
    codes = _reorder(padded(parts.codes, matrix.depth * format.bits // 8), format.order)
    pieces = [
        _to_strips(codes, _LINE_DEPTH_BYTES),
        _shared_by_strips(scales, factors) if format.has_block_scales else _to_strips(scales, 1),
        factors.flatten(1),
    ]
    if parts.bias is not None:
        pieces.append(padded(parts.bias.float()[..., None], 1).flatten(1))
    if parts.zeros is not None:
        zeros = _to_strips(padded(parts.zeros, matrix.groups), 1)
        pieces.append(from_nibbles(zeros) if format.bits == 4 else zeros)
    packed = torch.cat([piece.contiguous().view(torch.uint8) for piece in pieces], dim=1)
    return pad(packed, (0, matrix.nbytes - packed.shape[1]))


def unpack(packed: Tensor, matrix: Matrix) -> Parts:
    """Invert `pack`, up to its padding. A global scale comes back within the scales."""
    format = FORMATS[matrix.format]

    def piece(start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return packed[:, start:stop].contiguous().view(dtype)

    codes = _from_strips(piece(0, matrix.scales_at, torch.uint8), matrix, _LINE_DEPTH_BYTES)
    stored = piece(matrix.scales_at, matrix.factors_at, _SCALE_TYPES[format.scale])
    if format.has_block_scales:
        stored = stored.unflatten(1, (-1, 2)).repeat(1, 1, STRIP // 2).flatten(1)
    factors = piece(matrix.factors_at, matrix.biases_at, torch.float32)[..., None]
    zeros = None
    if matrix.has_zeros:
        zeros = piece(matrix.zeros_at, matrix.zeros_end, torch.uint8)
        zeros = _from_strips(nibbles(zeros) if format.bits == 4 else zeros, matrix, 1)
    return Parts(
        _reorder(codes, [format.order.index(k) for k in range(len(format.order))]),
        decode_scales(_from_strips(stored, matrix, 1), factors, format),
        zeros,
        piece(matrix.biases_at, matrix.zeros_at, torch.float32) if matrix.has_bias else None,
    )


def some_strips(packed: Tensor, matrix: Matrix, strips: Tensor) -> tuple[Tensor, Matrix]:
    """Return the packed form and the shape of a matrix that has only these strips of one packed matrix."""
    whole = (packed[start:stop] for start, stop in pairwise(matrix.edges) if start < stop)
    pieces = [piece.view(matrix.columns // STRIP, -1)[strips].flatten() for piece in whole]
    return torch.cat(pieces), dataclasses.replace(matrix, columns=len(strips) * STRIP)


def nibbles(tensor: Tensor) -> Tensor:
    """Return each byte as two, the low nibble first."""
    return torch.stack([tensor & 15, tensor >> 4], dim=-1).flatten(-2)


def from_nibbles(tensor: Tensor) -> Tensor:
    """Invert `nibbles`."""
    return tensor[..., 0::2] | tensor[..., 1::2] << 4


def _reorder(codes: Tensor, order: Sequence[int]) -> Tensor:
    """Put code order[i] of each word in its place i."""
    word = codes.unflatten(-1, (-1, 4)).unbind(-1)
    if len(order) == len(word):
        return torch.stack([word[k] for k in order], dim=-1).flatten(-2)
    low = [word[k // 2] >> 4 if k % 2 else word[k // 2] & 15 for k in order[0::2]]
    high = [word[k // 2] & 0xF0 if k % 2 else word[k // 2] << 4 for k in order[1::2]]
    return (torch.stack(low, dim=-1) | torch.stack(high, dim=-1)).flatten(-2)


def _shared_by_strips(scales: Tensor, factors: Tensor) -> Tensor:
    """[expert, column, group] to [expert, (strip, group, parity of the column)]."""
    pairs, live = (tensor.unflatten(1, (-1, STRIP // 2, 2)) for tensor in (scales, factors != 0))
    shared = pairs.take_along_dim(live.byte().argmax(2, keepdim=True), dim=2)
    if ((pairs != shared) & live).any():
        raise ValueError(f"the scales differ by group and also within a block of {STRIP} rows")
    return shared.squeeze(2).transpose(2, 3).flatten(1)


def _to_strips(tensor: Tensor, run: int) -> Tensor:
    """[expert, column, k] to [expert, (strip, k / run, column of the strip, k % run)]."""
    return tensor.unflatten(2, (-1, run)).unflatten(1, (-1, STRIP)).transpose(2, 3).flatten(1)


def _from_strips(tensor: Tensor, matrix: Matrix, run: int) -> Tensor:
    return tensor.unflatten(1, (matrix.columns // STRIP, -1, STRIP, run)).transpose(2, 3).flatten(3).flatten(1, 2)


def widen_scales(scales: Tensor, format: Format) -> Tensor:
    """Return a checkpoint's scales as fp64."""
    if format.scale != "e8m0":
        return scales.double()
    exponents = scales.view(torch.uint8).long()
    return _power_of_two(exponents - 127).where(exponents < 255, torch.nan)


def encode_scales(scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Return what is stored of fp64 scales [experts, columns, groups], and the factors [experts, columns, 1]."""
    peak = scales.abs().amax(2, keepdim=True)
    if format.scale == "e4m3":
        return scales.to(torch.float8_e4m3fn).view(torch.uint8), (peak > 0).float() / _E4M3_GAIN
    if scales.shape[2] == 1:
        factors, stored = scales, torch.ones_like(scales)
    else:
        factors = _power_of_two((torch.frexp(peak).exponent.long() - format.scale_exponent).clamp(min=-126))
        factors, stored = factors * (peak > 0), scales / factors
    if format.scale == "e8m0":  # The high byte of an fp16.
        return (stored.half().view(torch.int16) >> 8).to(torch.uint8), factors.float()
    return stored.to(_SCALE_TYPES[format.scale]), factors.float()


def decode_scales(stored: Tensor, factors: Tensor, format: Format) -> Tensor:
    """Invert `encode`."""
    if format.scale == "e4m3":
        return stored.view(torch.float8_e4m3fn).double() * _E4M3_GAIN * factors
    return ((stored.short() << 8).view(torch.float16) if format.scale == "e8m0" else stored).double() * factors


def lost_scales(scales: Tensor, format: Format) -> Tensor:
    """Tell which scales lie so far below their column's largest that storing them loses precision."""
    error = (decode_scales(*encode_scales(scales, format), format) - scales).abs()
    return (error > scales.abs() * 2**-10) & (scales.abs() > NEGLIGIBLE_SCALE)


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)
