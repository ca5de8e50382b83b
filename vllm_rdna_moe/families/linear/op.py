"""`linear` and `embed`: a dense layer, and its weights in the form that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ... import reference, settings
from ...core.checks import FLOATS, HALVES, TYPE_NAMES, check_in_place, check_tensor
from ...core.execute import NAMESPACE, Bindings, execute, with_aligned_rows
from ...core.packing import Quantised, code_types, group_of, pack_blocks, part_of
from ...runtime import device_for
from ...weights import formats, limits
from ...weights.blocks import Blocks
from ...weights.parts import in_panels, shape_of_parts
from ...weights.shapes import DenseShape, dense_shape
from .plan import plan_embed, plan_linear, rows_per_pass
from .tiles import LinearCall


@dataclass(frozen=True, eq=False)
class Dense:
    """A dense layer's weights: packed bytes, or the 16-bit matrix itself."""

    data: Tensor = field(repr=False)
    shape_text: str

    @property
    def shape(self) -> DenseShape:
        return DenseShape.from_text(self.shape_text)


def pack_linear(
    codes: Tensor,
    scales: Tensor,
    group_size: int | None = None,
    *,
    format: str = "int4",
    zeros: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Dense:
    """Pack a dense layer from tensors like those of one expert. `global_scale` is one number, or one for each row."""
    stored = formats.named(format)
    group = group_of("group_size", group_size, stored, scales[None])
    check_tensor("codes", codes, code_types(stored), ["outputs", "inputs"], codes.device)
    outputs, inputs = codes.shape[0], codes.shape[1] * 8 // stored.bits
    limits.check_linear(outputs, inputs, format, group)
    each_row = None if global_scale is None else global_scale.reshape(1, -1).expand(1, outputs)
    stack = Quantised(
        prefix="",
        format=stored,
        group=group,
        codes=codes[None],
        scales=scales[None],
        zeros=None if zeros is None else zeros[None],
        global_scale=each_row,
    )
    stack.check()
    shape = dense_shape(outputs, inputs, format, group, zeros is not None)
    return Dense(stack.pack(shape.matrix)[0], shape.to_text())


def in_place(weight: Tensor) -> Dense:
    """Describe a 16-bit matrix [outputs, inputs], which is not copied."""
    check_tensor("weight", weight, HALVES, ["outputs", "inputs"], weight.device)
    check_in_place("weight", weight)
    (outputs, inputs), format = weight.shape, TYPE_NAMES[weight.dtype]
    limits.check_linear(outputs, inputs, format)
    return Dense(weight, dense_shape(outputs, inputs, format).to_text())


@torch.no_grad()
def pack_parts(parts: Sequence[Blocks | Tensor], device: torch.device | str) -> Dense:
    """Pack a GGUF file's matrices [rows, inputs] side by side, from wherever they are. 16-bit ones keep their type."""
    if any(len(part.shape) != 2 for part in parts):
        raise ValueError(f"each part must be [rows, inputs], but they are {[list(part.shape) for part in parts]}")
    described = [part_of(part) for part in parts]
    shape = shape_of_parts(described)
    data = torch.zeros(shape.nbytes, dtype=torch.uint8, device=device)
    for panel, run in zip(shape.panels, in_panels(described), strict=True):
        out, own = data[panel.at : panel.end], [parts[index] for index in run]
        if blocks := [part for part in own if isinstance(part, Blocks)]:
            name = f"the weights of outputs {panel.first_output:,} to {panel.first_output + panel.outputs - 1:,}"
            pack_blocks(name, [_one_stack(blocks)], panel.matrix, out=out[None])
            continue
        plain = [part for part in own if isinstance(part, Tensor)]
        rows = out.view(plain[0].dtype).view(-1, shape.inputs)
        for to, part in zip(rows.split([len(part) for part in plain]), plain, strict=True):
            to.copy_(part)
        if not shape.is_packed:
            return in_place(rows)
    return Dense(data, shape.to_text())


def _one_stack(parts: Sequence[Blocks]) -> Blocks:
    """Join the rows of parts that keep the same inputs."""
    width = min(part.data.shape[1] for part in parts)
    data = torch.cat([part.data[:, :width] for part in parts]) if len(parts) > 1 else parts[0].data
    return replace(parts[0], data=data[None])


def pack_dense(weights: reference.DenseWeights, device: torch.device | str | None = None) -> Dense:
    """Pack weights that are given as the reference takes them, on `device` or where they are."""
    if isinstance(weights, Tensor | reference.Matrix):
        moved = weights.to(device) if device else weights
        return in_place(moved) if isinstance(moved, Tensor) else pack_linear(**moved.arguments())
    parts = [weights] if isinstance(weights, Blocks) else weights
    return pack_parts(parts, device or parts[0].data.device)


def linear(
    x: Tensor,
    dense: Dense,
    bias: Tensor | None = None,
    *,
    fp32_output: bool = False,
    batch_invariant: bool | None = None,
    few_columns: bool = False,
    always_ours: bool = False,
) -> Tensor:
    """Return x [..., inputs] times the weights' transpose, plus the bias. Sums are fp32, in a fixed order.

    Over 64 rows, 16-bit weights go to torch's GEMM where that is fast and right, unless bits must not depend on the
    batch. `LinearCall` explains `few_columns`, which is for a router's gate, and `always_ours`.
    """
    return _linear(x, dense.data, bias, dense.shape_text, fp32_output, batch_invariant, few_columns, always_ours)


def check_weights(name: str, data: Tensor, shape: DenseShape, device: torch.device) -> None:
    """Check that `data` is what its shape says."""
    if shape.is_packed:
        check_tensor(name, data, [torch.uint8], [shape.nbytes], device)
    else:
        check_tensor(name, data, [HALVES[shape.matrix.format == "bf16"]], [shape.outputs, shape.inputs], device)


def bind(x: Tensor, data: Tensor, bias: Tensor | None, y: Tensor) -> Bindings:
    """Return what a dense layer's plan refers to by name."""
    x, bias = with_aligned_rows(x), None if bias is None else bias.to(x.dtype).contiguous()
    return {"x": x, "x_stride": x.stride(0), "weights": data, "bias": bias, "y": y}


def _output(x: Tensor, data: Tensor, bias: Tensor | None, shape: DenseShape, fp32_output: bool) -> Tensor:
    check_weights("the weights", data, shape, data.device)
    check_tensor("x", x, HALVES, [*["rows"] * (x.dim() - 1), shape.inputs], data.device)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, [shape.outputs], data.device)
    return x.new_empty(*x.shape[:-1], shape.outputs, dtype=torch.float32 if fp32_output else x.dtype)


@torch.library.custom_op(f"{NAMESPACE}::linear", mutates_args=())
def _linear(
    x: Tensor,
    data: Tensor,
    bias: Tensor | None,
    shape_text: str,
    fp32_output: bool,
    batch_invariant: bool | None,
    few_columns: bool,
    always_ours: bool,
) -> Tensor:
    shape = DenseShape.from_text(shape_text)
    output = _output(x, data, bias, shape, fp32_output)
    check_in_place("the weights", data)
    invariant = settings.snapshot().batch_invariant if batch_invariant is None else batch_invariant
    target, size = device_for(x.device).target, rows_per_pass(shape)
    all_x, all_y = x.reshape(-1, shape.inputs), output.view(-1, shape.outputs)
    for start in range(0, len(all_x), size):
        rows, y = all_x[start : start + size], all_y[start : start + size]
        call = LinearCall(
            rows=len(rows),
            dtype=TYPE_NAMES[x.dtype],
            fp32_output=fp32_output,
            batch_invariant=invariant,
            few_columns=few_columns,
            always_ours=always_ours,
        )
        if plan := plan_linear(shape, call, target):
            execute(plan, x.device, bind(rows, data, bias, y))
        elif bias is None:
            torch.mm(rows, data.T, out=y)
        else:
            torch.addmm(bias.to(x.dtype), rows, data.T, out=y)
    return output


@_linear.register_fake
def _(x: Tensor, data: Tensor, bias: Tensor | None, shape_text: str, fp32_output: bool, *_: object) -> Tensor:
    return _output(x, data, bias, DenseShape.from_text(shape_text), fp32_output)


def embed(ids: Tensor, dense: Dense, dtype: torch.dtype) -> Tensor:
    """Return the rows `ids` of a matrix in GGUF's blocks or in 16 bits, as [*ids.shape, inputs], rounded once.

    An id that is out of range gives zeros, so a card that holds some rows of a vocabulary needs no mask.
    """
    return _embed(ids, dense.data, dense.shape_text, dtype)


def _embedded(ids: Tensor, data: Tensor, shape: DenseShape, dtype: torch.dtype) -> Tensor:
    if shape.matrix.is_packed and not shape.matrix.in_blocks:
        raise ValueError(f"an embedding must be in one of GGUF's types or in 16 bits, not in {shape.formats}")
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}, not {dtype}")
    check_weights("the weights", data, shape, data.device)
    check_tensor("ids", ids, [torch.int32, torch.int64], ["tokens"] * ids.dim(), data.device)
    return data.new_empty(*ids.shape, shape.inputs, dtype=dtype)


@torch.library.custom_op(f"{NAMESPACE}::embed", mutates_args=())
def _embed(ids: Tensor, data: Tensor, shape_text: str, dtype: torch.dtype) -> Tensor:
    shape = DenseShape.from_text(shape_text)
    y = _embedded(ids, data, shape, dtype)
    check_in_place("the weights", data)
    if ids.numel():
        bindings: Bindings = {"ids": ids.contiguous(), "id_words": ids.element_size() // 4, "weights": data, "y": y}
        execute(plan_embed(shape, ids.numel(), TYPE_NAMES[dtype]), data.device, bindings)
    return y


@_embed.register_fake
def _(ids: Tensor, data: Tensor, shape_text: str, dtype: torch.dtype) -> Tensor:
    return _embedded(ids, data, DenseShape.from_text(shape_text), dtype)
