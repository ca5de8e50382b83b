"""From a checkpoint's tensors to the form that the kernels read."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ... import reference
from ...core.checks import FLOATS, TORCH_TYPES, check_tensor, require_tensors
from ...core.packing import Quantised, code_types, group_of, pack_blocks, part_of, require_finite
from ...weights import formats, limits, quantising
from ...weights.activation import Activation
from ...weights.activation import activation as settle_activation
from ...weights.blocks import Blocks
from ...weights.parts import shape_of_stacks
from ...weights.shapes import LayerShape, Matrix, layer_shape

ROUNDED_GROUPS = {"int8": quantising.INT8_GROUP, "int4": quantising.INT4_GROUP}
_WEIGHTS_AT_ONCE = 2**24
_SMALLEST_SCALES = {"fp16": 2.0**-10, "bf16": 2.0**-112}  # As in csrc/rocm/weights/row_major_gemm.h.


@dataclass(frozen=True, eq=False)
class PackedExperts:
    """A layer's experts. Row e of each tensor holds its part of expert e, so moving rows moves experts."""

    w13: Tensor = field(repr=False)
    w2: Tensor = field(repr=False)
    shape_text: str
    terms: Tensor | None = field(default=None, repr=False)
    """The scales and biases of 16-bit experts, whose w13 and w2 are the bytes of the caller's own tensors."""

    def __post_init__(self) -> None:
        for name, tensor in self.tensors.items():  # A tensor that is mapped from a file can start anywhere.
            if not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.data_ptr() % 16:
                object.__setattr__(self, name, tensor.clone())

    @property
    def shape(self) -> LayerShape:
        return LayerShape.from_text(self.shape_text)

    @property
    def count(self) -> int:
        return len(self.w13)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"w13": self.w13, "w2": self.w2} | ({} if self.terms is None else {"terms": self.terms})

    def map(self, function: Callable[[Tensor], Tensor]) -> "PackedExperts":
        """Return the experts with each tensor put through `function`."""
        changed: dict[str, Any] = {name: function(tensor) for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, **changed)

    def to(self, device: torch.device | str) -> "PackedExperts":
        return self.map(lambda tensor: tensor.to(device))

    def self_contained(self) -> "PackedExperts":
        """Return the experts with all their bytes in w13 and w2. That copies 16-bit ones, and changes no result."""
        if self.terms is None:
            return self
        first, second = self.terms.split([self.shape.gate_up.terms_bytes, self.shape.down.terms_bytes], dim=1)
        w13, w2 = torch.cat([self.w13, first], dim=1), torch.cat([self.w2, second], dim=1)
        return PackedExperts(w13, w2, self.shape.self_contained().to_text())


def pack_experts(
    w13: Tensor,
    w13_scales: Tensor | None,
    w2: Tensor,
    w2_scales: Tensor | None,
    group_size: int | None = None,
    w13_zeros: Tensor | None = None,
    w2_zeros: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: str = "silu",
    *,
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    w2_group_size: int | None = None,
    format: str = "int4",
    w13_global_scale: Tensor | None = None,
    w2_global_scale: Tensor | None = None,
) -> PackedExperts:
    """Pack a layer for `fused_experts`, on the device that the tensors are on.

    docs/using/api.md lists the types of each format. fp16 and bf16 weights have None for their scales. They are read
    where they lie if they are contiguous, and must be packed again after they change.

    Args:
        w13: [E, 2I, H], gate rows then up rows, or [E, 2I, H/2] of 4-bit codes with the low nibble first. An activation
            without a gate has I rows. With `swigluoai`, gate and up rows alternate.
        w13_scales: [E, rows, ceil(H / group_size)]. In fp8, one row of scales can serve 128 rows, or all of them.
        w2: [E, H, I], or [E, H, I/2].
        w2_scales: [E, H, ceil(I / group_size)].
        group_size: a multiple of 16, or -1 for one scale a row. None: 128, or what the format fixes.
        w13_zeros, w2_zeros: an integer format's zero points, one a byte, shaped as the scales. Absent: the middle code.
        w13_bias, w2_bias: [E, rows].
        activation: a name of vLLM's `MoEActivation`, with its `limit`, `alpha` and `beta` where it has them.
        w2_group_size: if w2's groups differ from w13's.
        format: int4, int8, fp8, mxfp4, nvfp4, fp16 or bf16.
        w13_global_scale, w2_global_scale: [E, 2] for gate and up, and [E]. They multiply, and only nvfp4 has them.
    """
    require_tensors(w13=w13, w2=w2)
    require_tensors(True, w13_zeros=w13_zeros, w2_zeros=w2_zeros, w13_bias=w13_bias, w2_bias=w2_bias)
    require_tensors(True, w13_global_scale=w13_global_scale, w2_global_scale=w2_global_scale)
    settled = settle_activation(activation, limit, alpha, beta)
    if format in formats.UNQUANTISED:
        of_quantised = {
            "w13_scales": w13_scales,
            "w2_scales": w2_scales,
            "w13_zeros": w13_zeros,
            "w2_zeros": w2_zeros,
            "w13_global_scale": w13_global_scale,
            "w2_global_scale": w2_global_scale,
            "group_size": None if group_size == -1 else group_size,
            "w2_group_size": None if w2_group_size == -1 else w2_group_size,
        }
        if given := [name for name, value in of_quantised.items() if value is not None]:
            raise ValueError(f"{format} takes no {given[0]}")
        return _in_place(w13, w2, w13_bias, w2_bias, settled, format)

    stored = formats.named(format, beside=formats.UNQUANTISED)
    require_tensors(w13_scales=w13_scales, w2_scales=w2_scales)
    assert w13_scales is not None and w2_scales is not None
    first_group = group_of("group_size", group_size, stored, w13_scales)
    second_group = group_of("w2_group_size", group_size if w2_group_size is None else w2_group_size, stored, w2_scales)
    hidden, intermediate = _sizes(w13, w2, code_types(stored), settled, per_item=8 // stored.bits)
    experts, halves = len(w13), 1 + settled.gated

    if w13_global_scale is not None:
        check_tensor("w13_global_scale", w13_global_scale, FLOATS, [experts, halves], w13.device)
        each = w13_global_scale
        w13_global_scale = (
            each.repeat(1, intermediate) if settled.interleaved else each.repeat_interleave(intermediate, 1)
        )
    if w2_global_scale is not None:
        check_tensor("w2_global_scale", w2_global_scale, FLOATS, [experts], w13.device)
        w2_global_scale = w2_global_scale[:, None].expand(-1, hidden)
    gate_up = Quantised(
        prefix="w13_",
        format=stored,
        group=first_group,
        codes=w13,
        scales=w13_scales,
        zeros=w13_zeros,
        bias=w13_bias,
        global_scale=w13_global_scale,
        gate_and_up=("alternate" if settled.interleaved else "halves") if settled.gated else None,
    )
    down = Quantised(
        prefix="w2_",
        format=stored,
        group=second_group,
        codes=w2,
        scales=w2_scales,
        zeros=w2_zeros,
        bias=w2_bias,
        global_scale=w2_global_scale,
    )
    gate_up.check()
    down.check()

    zeros, biases = (w13_zeros is not None, w2_zeros is not None), (w13_bias is not None, w2_bias is not None)
    shape = layer_shape(hidden, intermediate, settled, (first_group, second_group), zeros, biases, format)
    return PackedExperts(gate_up.pack(shape.gate_up), down.pack(shape.down), shape.to_text())


def pack_rounded(w13: Tensor, w2: Tensor, format: Literal["int8", "int4"], **rest: Any) -> PackedExperts:
    """Round 16-bit experts to the nearest codes of a format, and pack them. The rest goes to `pack_experts`."""
    rounded, group = quantising.to_int8 if format == "int8" else quantising.to_int4, ROUNDED_GROUPS[format]
    first, first_scales = (part.unflatten(0, w13.shape[:2]) for part in rounded(w13.flatten(0, 1)))
    second, second_scales = (part.unflatten(0, w2.shape[:2]) for part in rounded(w2.flatten(0, 1)))
    return pack_experts(first, first_scales, second, second_scales, group, format=format, **rest)


def pack_stacks(
    gate: Blocks | Tensor,
    up: Blocks | Tensor,
    down: Blocks | Tensor,
    activation: Activation,
    device: torch.device | str,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> PackedExperts:
    """Pack a GGUF file's experts onto `device`, a few at a time, from wherever they are.

    Each stack is [experts, rows, inputs] in its own type, and each bias is [experts, rows].
    """
    stacks = {"gate": (gate, gate_bias), "up": (up, up_bias), "down": (down, down_bias)}
    experts = down.shape[0]
    limits.check_range("the number of experts", experts, 1, limits.MAX_EXPERTS)
    for name, (stack, bias) in stacks.items():
        if len(stack.shape) != 3 or stack.shape[0] != experts:
            raise ValueError(f"{name} must have shape [{experts}, rows, inputs], not {list(stack.shape)}")
        if bias is not None:
            check_tensor(f"{name}_bias", bias, FLOATS, stack.shape[:2], bias.device)
            require_finite(f"{name}_bias", bias)
    if (gate_bias is None) != (up_bias is None):
        raise ValueError("gate and up must both have a bias, or neither")
    w13_bias = None if gate_bias is None or up_bias is None else torch.stack([gate_bias, up_bias], dim=2).flatten(1)
    biases = (w13_bias is not None, down_bias is not None)
    shape = shape_of_stacks(part_of(gate), part_of(up), part_of(down), activation, biases)

    def packed(name: str, parts: Sequence[Blocks | Tensor], bias: Tensor | None, matrix: Matrix) -> Tensor:
        out = torch.empty(experts, matrix.nbytes, dtype=torch.uint8, device=device)
        if blocks := [part for part in parts if isinstance(part, Blocks)]:
            return pack_blocks(name, blocks, matrix, bias, out)
        return _copy_16_bits([part for part in parts if isinstance(part, Tensor)], matrix, bias, out)

    w13 = packed("the experts' gate and up", [gate, up], w13_bias, shape.gate_up)
    return PackedExperts(w13, packed("the experts' down", [down], down_bias, shape.down), shape.to_text())


def pack_layer(weights: reference.Weights | reference.Stacks, device: torch.device | str) -> PackedExperts:
    """Pack weights that are given as the reference takes them."""
    if isinstance(weights, reference.Stacks):
        return pack_stacks(**weights.arguments(), device=device)
    return pack_experts(**weights.to(device).arguments())


@torch.no_grad()
def _copy_16_bits(parts: Sequence[Tensor], matrix: Matrix, bias: Tensor | None, out: Tensor) -> Tensor:
    """Fill each expert's row of `out` with its padded weights, in which the parts' rows alternate, and its terms."""
    weights = out[:, : matrix.scales_at].view(parts[0].dtype).unflatten(1, (matrix.columns, matrix.depth)).zero_()
    _, rows, depth = parts[0].shape
    at_once = max(1, _WEIGHTS_AT_ONCE // (rows * depth))
    for first, part in enumerate(parts):
        own = weights[:, first :: len(parts)][:, :rows, :depth]
        for to, some in zip(own.split(at_once), part.split(at_once), strict=True):
            to.copy_(some)
    if bias is not None:
        bias = torch.nn.functional.pad(bias.to(out.device), (0, matrix.columns - bias.shape[1]))
    out[:, matrix.scales_at :] = _terms(weights, bias, matrix)
    return out


def _sizes(
    w13: Tensor, w2: Tensor, dtypes: list[torch.dtype], activation: Activation, *, per_item: int
) -> tuple[int, int]:
    """Check the two stacks, and return the hidden and the intermediate size."""
    half = " / 2" if per_item == 2 else ""
    check_tensor("w13", w13, dtypes, ["experts", "rows", f"hidden{half}"], w13.device)
    experts, hidden = w13.shape[0], per_item * w13.shape[2]
    check_tensor("w2", w2, dtypes, [experts, hidden, f"intermediate{half}"], w13.device)
    intermediate = per_item * w2.shape[2]
    try:
        limits.check_layer(experts, hidden, intermediate)
    except ValueError as error:
        raise ValueError(f"w13 {list(w13.shape)} and w2 {list(w2.shape)}: {error}") from None
    if w13.shape[1] != (rows := intermediate * (1 + activation.gated)):
        raise ValueError(f"w13 must have {rows} rows for {activation.name} and w2 {list(w2.shape)}, not {w13.shape[1]}")
    return hidden, intermediate


def _in_place(
    w13: Tensor, w2: Tensor, w13_bias: Tensor | None, w2_bias: Tensor | None, activation: Activation, format: str
) -> PackedExperts:
    dtypes = [dtype for name, dtype in TORCH_TYPES.items() if name == format]
    hidden, intermediate = _sizes(w13, w2, dtypes, activation, per_item=1)
    for name, bias, weights in (("w13_bias", w13_bias, w13), ("w2_bias", w2_bias, w2)):
        if bias is not None:
            check_tensor(name, bias, FLOATS, weights.shape[:2], w13.device)
            require_finite(name, bias)
    shape = layer_shape(
        hidden, intermediate, activation, biases=(w13_bias is not None, w2_bias is not None), format=format
    )
    terms = torch.cat([_terms(w13, w13_bias, shape.gate_up), _terms(w2, w2_bias, shape.down)], dim=1)
    first, second = (each.detach().contiguous().flatten(1).view(torch.uint8) for each in (w13, w2))
    return PackedExperts(first, second, shape.to_text(), terms)


@torch.no_grad()
def _terms(weights: Tensor, bias: Tensor | None, matrix: Matrix) -> Tensor:
    """Return uint8 [experts, matrix.terms_bytes], as `Stack` describes them."""
    at_once = max(1, _WEIGHTS_AT_ONCE // weights[0].numel())
    parts = [torch.cat([_column_scales(some, matrix.format) for some in weights.split(at_once)])]
    if bias is not None:
        parts.append(bias.float())
    if matrix.stack and matrix.stack.halves:
        parts = [part.unflatten(1, (2, -1)).mT.flatten(1) for part in parts]
    terms = torch.cat(parts, dim=1).view(torch.uint8)
    return torch.nn.functional.pad(terms, (0, matrix.terms_bytes - terms.shape[1]))


def _column_scales(weights: Tensor, format: str) -> Tensor:
    """Return what the ColumnScaler of csrc/rocm/weights/row_major_gemm.h finds for each row.

    A dense layer runs that in every call. For experts it would double the bytes that a prefill reads.
    """
    sizes = weights.abs()
    largest, smallest = sizes.amax(-1).float(), sizes.masked_fill_(sizes == 0, torch.inf).amin(-1).float()
    power_of_two = (largest.nan_to_num().view(torch.int32) & 0x7F800000).view(torch.float32)
    scales = (power_of_two * 2.0**-15).clamp(min=_SMALLEST_SCALES[format])
    return scales.where(largest.isfinite() & (smallest >= scales * 2.0**-14), -scales)
