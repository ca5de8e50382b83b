"""`linear`: a dense layer, and its weights in the form that the kernels read."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ... import reference, settings
from ...core.checks import FLOATS, HALVES, TYPE_NAMES, check_in_place, check_tensor
from ...core.execute import NAMESPACE, Bindings, execute, with_aligned_rows
from ...core.packing import Quantised, code_types, group_of
from ...runtime import device_for
from ...weights import formats, limits
from ...weights.shapes import DenseShape, dense_shape
from .plan import plan_linear, rows_per_pass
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


def pack_dense(weights: reference.Matrix | Tensor) -> Dense:
    """Pack weights that are given as the reference takes them."""
    return in_place(weights) if isinstance(weights, Tensor) else pack_linear(**weights.arguments())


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
