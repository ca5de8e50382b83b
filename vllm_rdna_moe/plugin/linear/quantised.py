"""Dense layers that the checkpoint has quantised. One loader serves every format, as all are plain by rows."""

from collections import defaultdict
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ...checkpoints import CheckpointError, Declined, Scheme
from ...families.linear.op import pack_linear
from ...weights import limits
from .. import rewritten
from ..checkpoint import check_loading
from .method import DenseMethod, ShardId, Use, check_class, check_layer, projections, sizes


class QuantisedMethod(DenseMethod, LinearMethodBase):
    """Loads, packs, checks and runs one layer."""

    reorders_rows = True
    """Tells `rewritten` that Llama 4 can leave the order of q and k to `load`."""

    def __init__(self, layer: Any, scheme: Scheme) -> None:
        """Take a layer that vLLM is building, or raise `Declined`."""
        inputs = sizes(layer)[1]
        self._start = layer.tp_rank * inputs if inputs != layer.input_size else None
        self._group = scheme.group if self._start is None else scheme.group_of(self._start, inputs)
        self.scheme, self.parameter, self.stored = scheme, scheme.suffixes["codes"], str(scheme)
        if scheme.activations:
            self.stored += f", its {scheme.activations} activations left in 16 bits"
        self.use = Use(getattr(layer, "params_dtype", torch.get_default_dtype()))
        _check_class(layer, scheme)
        check_layer(layer, self.use.dtype, scheme.format, self._group)
        check_loading()
        config = get_current_vllm_config()
        is_draft_head = isinstance(layer, ParallelLMHead) and config.speculative_config is not None
        self._may_stay_empty = config.load_config.load_format == "dummy" or is_draft_head  # It gets its target's.
        self._seen: dict[str, set[ShardId]] = defaultdict(set)

    def create_weights(self, layer: Any, *_: Any, **keywords: Any) -> None:  # type: ignore[override]
        """Register a parameter for every tensor that the format can have. Those that we only check are empty."""
        self.use = Use(getattr(layer, "params_dtype", self.use.dtype))
        self._kept = replace(self.scheme, group=self._group).plain(*sizes(layer), self.use.dtype)
        for role, name in self.scheme.suffixes.items():
            like = self._kept.get(role, torch.empty(0, dtype=torch.uint8))
            parameter: Any = torch.nn.Parameter(torch.zeros(like.shape, dtype=like.dtype), requires_grad=False)
            parameter.weight_loader = MethodType(_load, layer)  # Reloading knows how to detach a layer's method.
            parameter.rdna_moe_role = role
            if like.ndim == 2:  # Some models reorder a stored tensor's outputs before they hand it over.
                parameter.output_dim = int(self.scheme.encoding.transposed_scales)
            parameter.dummy_weight_value = self.scheme.dummy(role)
            layer.register_parameter(name, parameter)

    def load(self, layer: Any, param: Any, stored: Tensor, shard_id: ShardId) -> None:
        """Make one whole tensor of the checkpoint plain, and have vLLM copy this rank's rows of it."""
        role, parts = param.rdna_moe_role, projections(layer, shard_id)
        if role in self._kept:
            rewritten.note_arrival(layer, role, stored)
        here = stored.to(param.device if role in self._kept else stored.device)
        values = self.scheme.read(role, here, sum(parts.values()), layer.input_size)
        if values is None:
            return
        values = rewritten.in_rotary_order(values, stored)
        if self._start is not None:
            values = self.scheme.columns(role, values, self._start, sizes(layer)[1])
        if not param.is_meta:  # When reloading, vLLM first calls the loader on a meta tensor, only to count.
            if values.dtype != param.dtype:
                # Scales keep their own type: a bf16 one can underflow fp16, and an fp16 one loses bits in bf16.
                both = torch.promote_types(param.dtype, values.dtype)
                param.data = param.data.to(both if self._seen[role] else values.dtype)
            self._seen[role].update(parts)
        target: Any = param.data
        target.output_dim = 0
        for part, rows in zip(parts, values.split(list(parts.values())), strict=True):
            layer.weight_loader(target, rows, *(() if part is None else (part,)))

    def process_weights_after_loading(self, layer: Any) -> None:
        """Swap the loaded tensors for packed ones, under the codes' name, since CPU offloading goes by name."""
        names = {role: self.scheme.suffixes[role] for role in self._kept}
        missing = [name for role, name in names.items() if self._seen[role] != set(projections(layer))]
        if missing and (any(self._seen.values()) or not self._may_stay_empty):
            raise CheckpointError.at(layer.prefix, f"the checkpoint lacks {missing[0]}, or a part of it")
        self._seen.clear()  # vLLM can load new weights later.
        tensors = {role: getattr(layer, name).data for role, name in names.items()}
        for name in names.values():
            delattr(layer, name)
        try:
            dense = pack_linear(**tensors, group_size=self._group, format=self.scheme.format)
        except ValueError as error:
            raise CheckpointError.at(layer.prefix, error) from error
        layer.register_parameter(self.parameter, torch.nn.Parameter(dense.data, requires_grad=False))
        self.hold(layer, dense)


def _load(layer: Any, param: Any, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
    """The arguments are those of vLLM's `weight_loader`."""
    try:
        layer.quant_method.load(layer, param, loaded_weight, loaded_shard_id)
    except CheckpointError as error:
        name = layer.quant_method.scheme.suffixes[param.rdna_moe_role]
        raise CheckpointError.at(layer.prefix, f"{name} {error}") from None


def _check_class(layer: Any, scheme: Scheme) -> None:
    check_class(layer)
    # Packing keeps the scales of blocks once for that many rows, so no block may end between them.
    if scheme.block_rows > 1 and any(size % limits.MULTIPLE for size in layer.output_partition_sizes):
        raise Declined(f"its scales are by block, and its outputs are not in multiples of {limits.MULTIPLE}")
