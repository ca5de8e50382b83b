"""A stack of quantised matrices as a caller gives them: checked, and packed a little at a time."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..weights import block_layout, layout, limits
from ..weights.blocks import Blocks
from ..weights.formats import Format
from ..weights.parts import Part
from ..weights.shapes import STRIP, Matrix, ceil_div
from .checks import FLOATS, HALVES, TYPE_NAMES, check_tensor, integer

_BYTES_AT_ONCE = 32 * 2**20  # Packing takes a few times this much memory, beside its input and output.
_FP8_BLOCK = 128
_BLOCK_WEIGHTS_AT_ONCE = {"cpu": 2**23, "cuda": 2**26}  # Within a CPU's cache; enough to pay for a card's launches.


def code_types(format: Format) -> list[torch.dtype]:
    if format.bits == 4:
        return [torch.uint8]
    return [torch.uint8, torch.int8] if format.is_integer else [torch.float8_e4m3fn]


def group_of(name: str, given: int | None, format: Format, its_scales: Tensor) -> int:
    """Settle a group size. FP8 by channel or by tensor needs none."""
    if given is None:
        whole_rows = format.scale == "fp32" and (its_scales.dim() < 3 or its_scales.shape[2] == 1)
        return format.group or (-1 if whole_rows else 128)
    group = integer(name, given)
    limits.check_group(name, group)
    if format.group not in (None, group):
        raise ValueError(f"{name} is {group}, but {format.name} has groups of {format.group}")
    return group


@dataclass(frozen=True)
class Quantised:
    """Each tensor is [matrices, rows, ...], and its argument's name starts with `prefix`."""

    prefix: str
    format: Format
    group: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    bias: Tensor | None = None
    global_scale: Tensor | None = None
    gate_and_up: Literal["halves", "alternate"] | None = None
    """How a gated matrix's rows are given. Packed, they alternate."""

    def check(self) -> None:
        """Raise an error that names the argument whose type or shape is wrong."""
        (count, rows, width), format, prefix = self.codes.shape, self.format, self.prefix
        groups = 1 if self.group == -1 else ceil_div(width * 8 // format.bits, self.group)
        shape, device = [count, rows, groups], self.codes.device
        types = {"e8m0": (torch.uint8, torch.float8_e8m0fnu), "e4m3": (torch.float8_e4m3fn,)}.get(format.scale, FLOATS)
        check_tensor(f"{prefix}scales", self._scales_by_row(), types, shape, device)
        if self.zeros is not None:
            if not format.is_integer:
                raise ValueError(f"{prefix}zeros is given, but {format.name} has no zero points")
            check_tensor(f"{prefix}zeros", self.zeros, [self.codes.dtype], shape, device)
            if format.bits == 4 and self.zeros.max() > 15:
                raise ValueError(f"{prefix}zeros must be 0 to 15, one a byte, but holds {self.zeros.max()}")
        if (self.global_scale is None) == (format.scale == "e4m3"):
            raise ValueError(
                f"{format.name} {'needs' if self.global_scale is None else 'takes no'} {prefix}global_scale"
            )
        for name, tensor in (("bias", self.bias), ("global_scale", self.global_scale)):
            if tensor is not None:
                check_tensor(prefix + name, tensor, FLOATS, shape[:2], device)
                require_finite(prefix + name, tensor)

    @torch.no_grad()
    def pack(self, matrix: Matrix) -> Tensor:
        """Return uint8 [matrices, matrix.nbytes]."""
        device = self.codes.device
        tensors = (self.codes, self._scales_by_row(), self.zeros, self.bias, self.global_scale)
        packed = torch.empty(len(self.codes), matrix.nbytes, dtype=torch.uint8, device=device)
        at_once = max(1, _BYTES_AT_ONCE // matrix.nbytes)
        with torch.autocast(device.type, enabled=False):
            for start in range(0, len(packed), at_once):
                some = (
                    None if tensor is None else self._in_order(tensor[start : start + at_once]) for tensor in tensors
                )
                parts = self._plain(layout.Parts._make(some))
                try:
                    packed[start : start + at_once] = layout.pack(parts, matrix)
                except ValueError as error:
                    raise ValueError(f"{self.prefix}scales: {error}") from None
        return packed

    def _scales_by_row(self) -> Tensor:
        """Repeat FP8's scales of a block, of gate and up, or of a whole matrix for each of its rows."""
        given, (count, rows, _) = self.scales, self.codes.shape
        if self.format.scale != "fp32" or not 1 <= given.dim() <= 3 or len(given) != count:
            return given
        given = given.reshape(*given.shape, *(1,) * (3 - given.dim()))
        row, half = torch.arange(rows, device="cpu"), rows // 2
        # Each way to read them gives every row the index of its scales.
        by_block = [row // _FP8_BLOCK]
        if self.gate_and_up == "halves":
            by_block.append(row // half * ceil_div(half, _FP8_BLOCK) + row % half // _FP8_BLOCK)
        readings = [index for index in by_block if index[-1] + 1 == given.shape[1]]
        if given.shape[1] == 1:
            readings = [row * 0]
        elif given.shape[1] == 2 and self.gate_and_up and (self.scales.dim() == 2 or self.group == -1 or not readings):
            readings = [row // half if self.gate_and_up == "halves" else row % 2]
        if not readings:
            return given
        if not torch.equal(readings[0], readings[-1]):
            raise ValueError(
                f"{self.prefix}scales has {given.shape[1]} blocks of {_FP8_BLOCK} rows, which could run through all "
                f"{rows} rows or start again at the up rows: give each row its own scales"
            )
        return given[:, readings[0].to(given.device)]

    def _in_order(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if self.gate_and_up == "halves" else rows

    def _plain(self, given: layout.Parts) -> layout.Parts:
        """Return the parts as the layout takes them, or refuse values that the kernels would get wrong."""
        format, name = self.format, f"{self.prefix}scales"
        parts = given._replace(
            codes=_unsigned(given.codes),
            scales=layout.widen_scales(given.scales, format),
            zeros=None if given.zeros is None else _unsigned(given.zeros),
        )
        require_finite(name, parts.scales)
        if format.scale == "fp32":
            if (parts.codes & 0x7F).max() == 0x7F:
                raise ValueError(f"{self.prefix.rstrip('_') or 'codes'} holds a NaN")
        elif layout.lost_scales(parts.scales, format).any():
            live = parts.scales * self._has_weights(parts)
            # A few small groups that lose bits do not matter. Where they are most of a row, that row is wrong.
            lost = layout.lost_scales(live, format).sum(2)
            if ((lost > 0) & (2 * lost >= live.count_nonzero(2))).any():
                raise ValueError(f"{name} spans too wide a range: most of a row lies over 2^24 times below its largest")
            return parts._replace(scales=live)
        return parts

    def _has_weights(self, parts: layout.Parts) -> Tensor:
        """Tell which groups have a weight that is not zero. The others' scales mean nothing."""
        codes = layout.nibbles(parts.codes) if self.format.bits == 4 else parts.codes
        live = []
        for index, group in enumerate(codes.split(self.group, dim=2)):
            if not self.format.is_integer:
                live.append((group & 7).any(2))
            else:
                zero = 2 ** (self.format.bits - 1) if parts.zeros is None else parts.zeros[..., index, None]
                live.append((group != zero).any(2))
        return torch.stack(live, dim=2)


def part_of(weights: Blocks | Tensor) -> Part:
    """Describe a matrix, or one of a stack."""
    if isinstance(weights, Blocks):
        return Part(weights.format, weights.shape[-2], weights.kept)
    if weights.dtype not in HALVES:
        raise ValueError(f"weights that are not quantised must be in float16 or bfloat16, not {weights.dtype}")
    return Part.whole(TYPE_NAMES[weights.dtype], *weights.shape[-2:])


@torch.no_grad()
def pack_blocks(
    name: str,
    parts: Sequence[Blocks],
    matrix: Matrix,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return uint8 [matrices, matrix.nbytes], which is `out` if that is given. Blocks move there a few at a time.

    Args:
        name: what errors call the weights.
        parts: one stack [matrices, rows, bytes], or two whose rows alternate, as gate and up do.
        matrix: from `block_matrix`. Its further columns and inputs are zero.
        bias: [matrices, columns], in the order of the packed columns.
    """
    even, odd = parts if len(parts) == 2 else (parts[0].rows(slice(0, None, 2)), parts[0].rows(slice(1, None, 2)))
    for blocks, format in zip((even, odd), matrix.block_formats, strict=True):
        block_layout.check_fits(name, blocks, format, matrix)
    count, device = len(even.data), (even.data if out is None else out).device
    packed = torch.zeros(count, matrix.nbytes, dtype=torch.uint8, device=device) if out is None else out.zero_()
    if (bias is not None) != matrix.has_bias:
        raise ValueError(f"{name} {'needs a' if matrix.has_bias else 'takes no'} bias")
    if bias is not None:
        require_finite(f"the bias of {name}", bias)
        packed[:, matrix.biases_at : matrix.zeros_at].view(torch.float32)[:, : bias.shape[1]] = bias

    strips = max(1, _BLOCK_WEIGHTS_AT_ONCE["cpu" if device.type == "cpu" else "cuda"] // (STRIP * matrix.depth))
    at_once = max(1, strips * STRIP // matrix.columns)
    for start in range(0, count, at_once):
        for first in range(0, matrix.columns // STRIP, strips):
            some = slice(start, start + at_once), slice(first * STRIP // 2, (first + strips) * STRIP // 2)
            halves = [dataclasses.replace(blocks, data=blocks.data[some]) for blocks in (even, odd)]
            try:
                block_layout.pack(halves, matrix, packed[some[0]], slice(first, first + strips))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
    return packed


def _unsigned(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) ^ 0x80 if codes.dtype == torch.int8 else codes.view(torch.uint8)


def require_finite(name: str, tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity")
