"""One dense layer, for `bench` and `cost`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import reference
from ...cards import Generation, Target
from ...core.checks import dtype_name
from ...core.family import GGUF_TYPES, Arm, Legend, Round, Work, Workload, copy_count, some_of
from ...core.plan import Plan
from ...reference import synthetic
from ...weights import limits
from ...weights.blocks import Blocks
from ...weights.formats import BLOCK_FORMATS, BLOCK_ROWS, FORMATS, UNQUANTISED
from ...weights.parts import Part, shape_of_parts
from ...weights.shapes import DenseShape, dense_shape
from .op import linear, pack_dense
from .plan import plan_linear
from .tiles import LinearCall


@dataclass(frozen=True)
class Storage:
    """How a checkpoint stores a matrix."""

    format: str
    group: int
    zero_points: bool

    @staticmethod
    def of(format: str, group: int | None, zero_points: bool) -> "Storage":
        """Raises ValueError for options that the format does not have."""
        stored = FORMATS.get(format)
        if zero_points and not (stored and stored.is_integer):
            raise ValueError(f"--zero-points does not apply to {format}")
        fixed = stored.group if stored else -1
        if fixed and group not in (None, fixed):
            raise ValueError(f"--group does not apply to {format}")
        if not fixed and group not in (None, -1) and (group <= 0 or group % 32):
            raise ValueError(f"the group must be a multiple of 32, or -1 for one scale a row, not {group}")
        return Storage(format, fixed or group or 128, zero_points)

    @property
    def gguf_type(self) -> str | None:
        return GGUF_TYPES.get(self.format)

    def nbytes(self, outputs: int, inputs: int) -> int:
        """Count the codes, scales and zero points. An integer format's scales have 16 bits."""
        if self.gguf_type:
            return Part.whole(self.gguf_type, outputs, inputs).file_bytes
        if self.format in UNQUANTISED:
            return 2 * outputs * inputs
        stored, per_row = FORMATS[self.format], self.group == -1
        groups = 1 if per_row else math.ceil(inputs / self.group)
        rows = math.ceil(outputs / BLOCK_ROWS) if stored.has_block_scales and not per_row else outputs
        scale_bits = {"fp32": 32, "fp16": 16}.get(stored.scale, 8) + stored.bits * self.zero_points
        return (outputs * inputs * stored.bits + rows * groups * scale_bits) // 8

    def __str__(self) -> str:
        if self.gguf_type:
            return f"GGUF's {self.gguf_type.upper()}"
        if self.format in UNQUANTISED:
            return f"{self.format} weights"
        words = [] if self.format == "int4" else [self.format]
        words.append("one scale a row" if self.group == -1 else f"group {self.group}")
        if FORMATS[self.format].is_integer:
            words.append("zero points" if self.zero_points else "symmetric")
        return ", ".join(words)


@dataclass(frozen=True, kw_only=True)
class Linear(Workload):
    outputs: int
    inputs: int
    format: str
    group: int
    zero_points: bool
    dtype: str

    bench_defaults: ClassVar[Mapping[str, Sequence[Any]]] = {
        "shape": ((5120, 2048), (2048, 4096)),  # Qwen3-30B's attention: queries, keys and values; and the output.
        "tokens": (1, 2, 3, 4, 8, 16, 32, 64, 512, 2048),
    }
    report_arguments = "--shape 5120,2048 --format int4,fp16 --tokens 1,8"
    legend: ClassVar[Legend] = {
        "valu_per_weight": (".2f", "vector instructions x 32 lanes / weights of the matrix"),
        "valu_per_touched_weight": None,
        "weight_reads": (".3f", "weight bytes loaded / checkpoint bytes of the matrix"),
        "weight_memory": (".3f", "its bytes on the card / in the checkpoint"),
    }

    @classmethod
    def of(
        cls,
        shape: tuple[int, int] = (5120, 2048),
        format: str = "int4",
        group: int | None = None,
        zero_points: bool = False,
        dtype: str | None = None,
    ) -> "Linear":
        (outputs, inputs), storage = shape, Storage.of(format, group, zero_points)
        group, gguf_type = storage.group, storage.gguf_type
        try:
            limits.check_linear(outputs, inputs, gguf_type or format, group, in_blocks=bool(gguf_type))
            if gguf_type and inputs % (block := BLOCK_FORMATS[gguf_type].block):
                raise ValueError(f"it has {inputs:,} inputs, and a row of {format} has a multiple of {block}")
        except ValueError as error:
            raise ValueError(f"--shape {outputs},{inputs}: {error}") from None
        dtype = dtype or ("bfloat16" if format == "bf16" else "float16")
        return cls(outputs=outputs, inputs=inputs, format=format, group=group, zero_points=zero_points, dtype=dtype)

    @property
    def storage(self) -> Storage:
        return Storage(self.format, self.group, self.zero_points)

    @property
    def gguf_part(self) -> Part | None:
        gguf_type = self.storage.gguf_type
        return Part.whole(gguf_type, self.outputs, self.inputs) if gguf_type else None

    @property
    def dense_shape(self) -> DenseShape:
        if part := self.gguf_part:
            return shape_of_parts([part])
        return dense_shape(self.outputs, self.inputs, self.format, self.group, self.zero_points)

    @property
    def name(self) -> str:
        return f"{self.outputs}x{self.inputs} {self.format}"

    @property
    def description(self) -> str:
        return f"{self.dtype}, {self.storage}"

    def peers(self, generation: Generation) -> Sequence[str]:
        if self.format in UNQUANTISED:
            return ("torch",)
        if self.gguf_part:  # Each says why it cannot run.
            return ("triton", "marlin") if generation == "nvidia" else ("triton",)
        if not FORMATS[self.format].is_integer:
            return ("marlin",) if generation == "nvidia" else ()
        return ("triton", "exllama", "marlin", "machete") if generation == "nvidia" else ("triton", "exllama")

    def plans(self, tokens: int, routing: str, arm: Arm, target: Target) -> list[Plan]:
        plan = plan_linear(self.dense_shape, LinearCall(tokens, dtype_name(self.dtype), always_ours=True), target)
        return [plan] if plan else []

    def copies(self, where: torch.device, pool_bytes: int) -> "Copies":
        return Copies(self, where, pool_bytes)

    def weights(self, where: torch.device) -> reference.Matrix | Blocks | Tensor:
        if part := self.gguf_part:
            return synthetic.part(part, device=where)
        return synthetic.matrix(
            outputs=self.outputs,
            inputs=self.inputs,
            format=self.format,
            group=self.group,
            zeros=self.zero_points,
            dtype=getattr(torch, self.dtype),
            device=where,
        )

    def own_figures(self, common: Mapping[str, Any], calls: Round, arm: Arm) -> dict[str, Any]:
        return {
            "valu_per_weight": common["valu_per_touched_weight"],
            "weight_memory": self.dense_shape.nbytes / calls.work.weight_bytes,
        }


@dataclass(frozen=True)
class Call:
    x: Tensor
    copy: int


class Copies:
    def __init__(self, layer: Linear, where: torch.device, pool_bytes: int) -> None:
        self.layer, self.dtype, self._where = layer, getattr(torch, layer.dtype), where
        self.weights = layer.weights(where)
        self._nbytes = layer.storage.nbytes(layer.outputs, layer.inputs)
        self.count = copy_count(pool_bytes, 2 * self._nbytes)  # A round reads every copy whole, so half the pool does.
        dense = pack_dense(self.weights)
        self._dense = [replace(dense, data=dense.data.clone()) for _ in range(self.count)]

    def round(self, tokens: int, routing: str) -> Round:
        x = synthetic.activations(tokens, self.layer.inputs, self.dtype, device=self._where)
        rows, size = some_of(torch.arange(tokens, device=self._where)), self.layer.outputs * self.layer.inputs
        return Round(
            calls=[Call(x, copy) for copy in range(self.count)],
            work=Work(products=tokens * size, weights=size, weight_bytes=self._nbytes),
            rows=rows,
            expected=reference.linear(x[rows], self.weights),
        )

    def run(self, call: Call, arm: Arm) -> Tensor:
        # An arm means the same whatever the environment says, and ours is never torch's GEMM.
        return linear(call.x, self._dense[call.copy], batch_invariant=False, always_ours=True)


WORKLOADS = {"linear": Linear}
