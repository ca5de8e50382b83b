"""One hyper-connection, for `bench` and `cost`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...cards import Target
from ...core.checks import dtype_name
from ...core.family import Arm, Legend, Round, Work, Workload, copy_count, some_of
from ...core.plan import Plan
from ...reference import hyper_connections as answers
from ...weights.formats import BLOCK_FORMATS, INT8_GROUP
from .cases import random_weights
from .op import hyper_connection
from .plan import STREAMS, HyperShape, plan_hyper_connection

_FLASH_NEXT = (2560, 320)
_OF_ANY_RANK = "q8_0"


@dataclass(frozen=True, kw_only=True)
class HyperConnection(Workload):
    hidden: int
    rank: int
    format: str
    dtype: str

    bench_defaults: ClassVar[Mapping[str, Sequence[Any]]] = {"tokens": (1, 3, 8, 24, 64, 512, 2048)}
    report_arguments = "--tokens 1,3,512"
    streamed = ("weights",)
    legend: ClassVar[Legend] = {
        "valu_per_weight": (".2f", "vector instructions x 32 lanes / weights of the two matrices"),
        "valu_per_touched_weight": None,
        "weight_reads": (".3f", "weight bytes loaded / bytes of the two matrices"),
    }

    @classmethod
    def of(
        cls, shape: tuple[int, int] = _FLASH_NEXT, format: str | None = None, dtype: str | None = None
    ) -> "HyperConnection":
        dtype = dtype or ("float16" if format == "fp16" else "bfloat16")
        if format not in (None, "int8", dtype_name(dtype), *BLOCK_FORMATS):
            takes = f"{dtype_name(dtype)} or int8 weights, or one of GGUF's types"
            raise ValueError(f"a hyper-connection in {dtype} has {takes}, not {format}")
        workload = cls(hidden=shape[0], rank=shape[1], format=format or dtype_name(dtype), dtype=dtype)
        try:
            workload.shape()
        except ValueError as error:
            raise ValueError(f"--shape {shape[0]},{shape[1]}: {error}") from None
        return workload

    def shape(self) -> HyperShape:
        dtype = dtype_name(self.dtype)
        if self.format not in BLOCK_FORMATS:
            return HyperShape(hidden=self.hidden, rank=self.rank, dtype=dtype, int8=self.format == "int8")
        # llama.cpp too takes another type for rows that are no multiple of a block.
        up = _OF_ANY_RANK if self.rank % BLOCK_FORMATS[self.format].block else self.format
        return HyperShape(
            hidden=self.hidden, rank=self.rank, dtype=dtype, down_blocks=self.format, up_blocks=up, injector=dtype
        )

    @property
    def name(self) -> str:
        return f"{self.hidden}x{self.rank} {self.format}"

    @property
    def description(self) -> str:
        return str(self.shape())

    def plans(self, tokens: int, routing: str, arm: Arm, target: Target) -> list[Plan]:
        return [plan_hyper_connection(self.shape(), tokens, target)]

    def copies(self, where: torch.device, pool_bytes: int) -> "Copies":
        return Copies(self.shape(), where, pool_bytes)

    def own_figures(self, common: Mapping[str, Any], calls: Round, arm: Arm) -> dict[str, Any]:
        return {"valu_per_weight": common["valu_per_touched_weight"]}


@dataclass(frozen=True)
class Call:
    inputs: answers.Inputs
    copy: int


class Copies:
    def __init__(self, shape: HyperShape, where: torch.device, pool_bytes: int) -> None:
        self._shape, self._where = shape, where
        self._connection, weights = random_weights(shape, where)
        self._size = (2 * shape.rank + STREAMS) * shape.width
        count = copy_count(pool_bytes, 2 * (weights.down.nbytes + weights.up.nbytes))  # A round reads each copy whole.
        self._weights = [weights._replace(down=weights.down.clone(), up=weights.up.clone()) for _ in range(count)]

    def round(self, tokens: int, routing: str) -> Round:
        inputs = answers.random_inputs(tokens, self._shape.hidden, self._connection.norm_weight.dtype)
        tensors, rows = [each for each in inputs if each is not None], some_of(torch.arange(tokens))
        expected = answers.hyper_connection(answers.Inputs(*(each[rows] for each in tensors)), self._connection)
        moved = answers.Inputs(*(each.to(self._where) for each in tensors))
        return Round(
            calls=[Call(moved, copy) for copy in range(len(self._weights))],
            work=Work(products=tokens * self._size, weights=self._size, weight_bytes=self._weight_bytes()),
            rows=rows.to(self._where),
            expected=expected.block_input.to(self._where),
        )

    def _weight_bytes(self) -> float:
        """Count them as a checkpoint has them."""
        shape = self._shape
        plain = 1 + 2 / INT8_GROUP if shape.int8 else 2
        each = shape.rank * shape.width
        in_file = [BLOCK_FORMATS[name].file_bytes(each) for name in (shape.down_blocks, shape.up_blocks) if name]
        return sum(in_file) + (self._size - len(in_file) * each) * plain

    def run(self, call: Call, arm: Arm) -> Tensor:
        streams, block_output, injection = call.inputs
        # An arm means the same whatever the environment says.
        return hyper_connection(streams, self._weights[call.copy], block_output, injection, batch_invariant=False)[1]


WORKLOADS = {"hyper_connections": HyperConnection}
