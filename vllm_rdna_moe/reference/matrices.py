"""The weights that a checkpoint's tensors stand for, and a dense layer of them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..weights.blocks import Blocks
from .blocks import dequantize_blocks

_WEIGHTS_AT_ONCE = 2**23  # 64 MiB in fp64.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Arguments:
    """The keyword arguments of an op, some of which are tensors."""

    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def with_own(self, *names: str) -> Self:
        """Return a copy that shares all but these tensors."""
        return dataclasses.replace(self, **{name: getattr(self, name).clone() for name in names})

    def to(self, device: torch.device | str) -> Self:
        moved: dict[str, Any] = {k: v.to(device) for k, v in self.arguments().items() if isinstance(v, Tensor | Blocks)}
        return dataclasses.replace(self, **moved)


@dataclass(frozen=True)
class Matrix(Arguments):
    """The arguments of `pack_linear`, with scales for each row."""

    codes: Tensor
    scales: Tensor
    group_size: int = 128
    zeros: Tensor | None = None
    format: str = "int4"
    global_scale: Tensor | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice) -> "Matrix":
        """Return some rows, or one matrix of a stack."""
        cut: dict[str, Any] = {k: v[index] for k, v in self.arguments().items() if isinstance(v, Tensor) and v.dim()}
        return dataclasses.replace(self, **cut)

    def dequantised(self) -> Tensor:
        """Return fp64 [..., N, K]."""
        weights = dequantize(self.codes, self.scales, self.zeros, self.group_size, self.format)
        return weights if self.global_scale is None else weights.mul_(self.global_scale[..., None])


def dequantize(codes: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, format: str = "int4") -> Tensor:
    """Return value x scale as fp64 [..., N, K]. 4-bit codes come two a byte, with the low nibble first."""
    if format in ("int4", "mxfp4", "nvfp4"):
        codes = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)
    depth = codes.shape[-1]
    group = torch.arange(depth, device=codes.device) // (depth if group_size == -1 else group_size)
    if format in ("mxfp4", "nvfp4"):
        sizes = torch.tensor(_E2M1, dtype=torch.float64, device=codes.device)
        plain = torch.cat([sizes, -sizes])[codes.long()]
    elif format == "fp8" or (codes.dtype == torch.int8 and zeros is None):
        plain = codes.double()
    else:
        plain = codes.double() - (zeros[..., group] if zeros is not None else 8 if format == "int4" else 128)
    scales = torch.exp2(scales.double() - 127) if scales.dtype == torch.uint8 else scales.double()
    return plain.mul_(scales[..., group])


DenseWeights = Matrix | Tensor | Blocks | Sequence[Tensor | Blocks]
"""A sequence is parts that lie side by side."""


def values(weights: Matrix | Tensor | Blocks, rows: slice = slice(None)) -> Tensor:
    """Return some rows as fp64."""
    if isinstance(weights, Blocks):
        whole = dequantize_blocks(weights.format, weights.data[rows])
        return torch.cat([whole[..., kept.start : kept.stop] for kept in weights.kept], dim=-1)
    return weights[rows].double() if isinstance(weights, Tensor) else weights[rows].dequantised()


def linear(x: Tensor, weights: DenseWeights, bias: Tensor | None = None) -> Tensor:
    """Return x times the weights' transpose, plus the bias, as fp64."""
    step = max(1, _WEIGHTS_AT_ONCE // x.shape[-1])
    products = [
        x.double() @ values(part, slice(start, start + step)).T
        for part in (weights if isinstance(weights, Sequence) else [weights])
        for start in range(0, len(part.data if isinstance(part, Blocks) else part), step)
    ]
    return torch.cat(products, dim=-1) + (0 if bias is None else bias.double())
