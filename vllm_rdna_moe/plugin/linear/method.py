"""What every dense layer on our kernels does, however its weights are stored."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ...checkpoints import Declined
from ...core import self_check
from ...families.linear.cases import LinearCase
from ...families.linear.op import Dense, linear
from ...settings import ENABLED, snapshot
from ...weights import limits
from ..families import check_device, declining

# Other subclasses read their weights, or load them, in ways of their own.
_LAYER_CLASSES = (
    "ReplicatedLinear",
    "GateLinear",
    "ParallelLMHead",
    "RowParallelLinear",
    "ColumnParallelLinear",
    "MergedColumnParallelLinear",
    "QKVParallelLinear",
    "DeepSeekV2FusedQkvAProjLinear",
)
ShardId = int | str | tuple[int, ...] | None
"""vLLM's name for the projections that a tensor holds, of those that it has fused. None is all of them."""


@dataclass(frozen=True)
class Use:
    """How a model calls a dense layer."""

    dtype: torch.dtype
    """Of the input."""
    fp32_output: bool = False
    is_gate: bool = False
    """A gate scores experts. It has few outputs, and the whole block waits for them."""


class DenseMethod:
    """Runs one layer. A subclass is also one of vLLM's quantisation methods, and calls `hold` once it is loaded."""

    parameter = "weight"
    stored: str
    """How the weights are held, in a few words."""
    use: Use
    input_padding: tuple[int, int] | None = None
    """The zeros that go before and after each row of the input, if the weights are wider than the layer."""
    _shape_text: str

    def hold(self, layer: Any, dense: Dense) -> None:
        """Compile and check the kernels for `dense`, whose data the layer's parameter now holds."""
        self._shape_text = dense.shape_text  # vLLM may move or replace the parameter, so hold on to no memory.
        case = LinearCase.of(dense, self.use.dtype, fp32_output=self.use.fp32_output, few_columns=self.use.is_gate)
        self_check.check(case, dense.data.device)
        if isinstance(layer, GateLinear):  # As vLLM marks a quantised gate, so that it asks the method.
            shortcuts = [name for name in vars(layer) if name.startswith("allow_") and name.endswith("_gemm")]
            vars(layer).update(dict.fromkeys([*shortcuts, "is_unquantized"], False))

    def dense(self, layer: Any) -> Dense:
        return Dense(getattr(layer, self.parameter), self._shape_text)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        use = self.use
        x = x.to(use.dtype) if use.is_gate else x
        x = torch.nn.functional.pad(x, self.input_padding) if self.input_padding else x
        return linear(x, self.dense(layer), bias, fp32_output=use.fp32_output, few_columns=use.is_gate)


def check_layer(layer: Any, dtype: torch.dtype, format: str, group: int = -1) -> None:
    """Raise `Declined` unless our kernels can run this rank's share of a layer, stored in `format`."""
    check_engine(dtype)
    with declining():
        limits.check_linear(*sizes(layer), format, group)


def check_engine(dtype: torch.dtype) -> None:
    """Raise `Declined` unless our kernels can run any dense layer here."""
    check_device()
    backend = get_current_vllm_config().kernel_config.linear_backend
    if backend != "auto" and not snapshot().enabled:
        raise Declined(f"--linear-backend {backend} was asked for ({ENABLED}=1 overrides it)")
    if dtype not in (torch.float16, torch.bfloat16):
        raise Declined(f"it runs in {dtype}, not in float16 or bfloat16")


def check_class(layer: Any) -> None:
    """Raise `Declined` unless we know how a layer's rows are split between the cards."""
    kind = type(layer).__name__
    if kind not in _LAYER_CLASSES:
        raise Declined(f"it is a {kind}, which handles its weights itself")
    if getattr(layer, "padding_size", 0) and not isinstance(layer, ParallelLMHead):
        raise Declined("the model pads its outputs")
    if kind == "ColumnParallelLinear" and layer.tp_size > 1 and layer.prefix.endswith("mixer.in_proj"):
        raise Declined("Mamba splits it between the cards in a way of its own")


def projections(layer: Any, shard_id: ShardId = None) -> dict[Any, int]:
    """Return the projections in a stored tensor, each with its outputs over all ranks."""
    parts: dict[Any, int]
    if isinstance(layer, QKVParallelLinear):
        keys, values = (layer.total_num_kv_heads * size for size in (layer.head_size, layer.v_head_size))
        parts = {"q": layer.total_num_heads * layer.head_size, "k": keys, "v": values}
    elif isinstance(layer, MergedColumnParallelLinear):
        parts = dict(enumerate(layer.output_sizes))
    else:
        return {None: getattr(layer, "org_vocab_size", layer.output_size)}
    if shard_id is None:
        return parts
    return {part: parts[part] for part in (shard_id if isinstance(shard_id, tuple) else (shard_id,))}


def sizes(layer: Any) -> tuple[int, int]:
    """Return this rank's outputs and inputs."""
    return sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
