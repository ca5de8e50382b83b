"""The parameters that a layer of experts loads into, and the loader that fills them.

vLLM's own loaders cannot split a scale group between ranks, take a ragged group, or load zero points under
expert parallelism. Ours keep the checkpoint's names, which is how a model finds them, but hold plain tensors
whatever the format.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

from ...checkpoints.files import ExpertTensor
from ...checkpoints.quant_config import CheckpointError, Declined
from ...checkpoints.scheme import CHANNEL, FIXED_GROUPS, LayerScheme, Scheme
from ...families.moe.packing import ROUNDED_GROUPS, PackedExperts, pack_experts, pack_rounded
from ...weights import limits
from ...weights.activation import Activation
from ...weights.shapes import LayerShape, ceil_div, layer_shape

_INTERLEAVED = {"w1": "even", "w3": "odd"}


@dataclass(frozen=True, kw_only=True)
class Share:
    """A rank's experts. It holds `intermediate` of each one's `whole_intermediate` channels, from `start`."""

    experts: int
    top_k: int
    hidden: int
    whole_intermediate: int
    ranks: int = 1
    rank: int = 0
    unit: int = 1
    """The channels that cannot be split between ranks, whose shares may then differ by that many."""

    @property
    def intermediate(self) -> int:
        return self._boundary(self.rank + 1) - self.start

    @property
    def start(self) -> int:
        return self._boundary(self.rank)

    def _boundary(self, rank: int) -> int:
        """Return a rank's first channel."""
        units = ceil_div(rank * self.whole_intermediate, self.ranks * self.unit)
        return min(units * self.unit, self.whole_intermediate)


@dataclass(frozen=True, kw_only=True)
class Shard(Share):
    """A share of a layer that a checkpoint stores by `scheme`."""

    scheme: LayerScheme

    @staticmethod
    def of(share: Share, scheme: LayerScheme) -> "Shard":
        """The 4-bit floats cannot split a group."""
        return Shard(**vars(share) | {"unit": FIXED_GROUPS.get(scheme.w2.format, 1)}, scheme=scheme)

    @property
    def w2_group(self) -> int:
        """The down projection's group on this rank."""
        return self.scheme.w2.group if self.ranks == 1 else self.scheme.w2.group_of(self.start, self.intermediate)

    def check(self) -> None:
        """Raise `Declined` if any rank's part is past the kernels' limits, so that all ranks decide alike."""
        try:
            for part in (replace(self, rank=rank) for rank in range(self.ranks)):
                for group in (self.scheme.w13.group, part.w2_group):
                    limits.check_layer(self.experts, self.hidden, part.intermediate, self.top_k, group)
        except ValueError as error:
            where = f" (at tensor parallel size {self.ranks})" if self.ranks > 1 else ""
            raise Declined(f"{error}{where}") from error


class Loader(Protocol):
    """Gets one rank's share of a layer from the files, and packs it."""

    @property
    def shard(self) -> Share: ...

    @property
    def stored(self) -> str:
        """How the experts are held, in a few words."""

    @property
    def formats(self) -> list[str]:
        """Those that `pack` will give."""

    @property
    def groups(self) -> list[int]:
        """The group sizes that the format leaves open."""

    @property
    def int8_activations(self) -> bool:
        """Whether the checkpoint asks for them."""

    def name(self, matrix: str, role: str) -> str:
        """Name the parameter that holds a `role`, such as the codes, of w13 or w2."""

    def shape(self, activation: Activation) -> LayerShape:
        """Return the shape that `pack` will give."""

    def create(self, layer: torch.nn.Module, waits_on: torch.device | None = None) -> None:
        """Register the layer's parameters. With `waits_on`, they stay off the card until the layer is packed."""

    def pack(self, layer: torch.nn.Module, activation: Activation, *, dummy: bool) -> PackedExperts:
        """Remove those parameters from the layer, and return its experts packed."""


class QuantisedLoader:
    """Loads one layer's shard of a quantised checkpoint."""

    def __init__(self, layer: Any, shard: Shard) -> None:
        self._name, self.shard = layer.layer_name, shard
        self.int8_activations = shard.scheme.w13.int8_activations
        self._local_expert = layer.expert_map_manager.map_global_to_local
        self._experts, self._experts_with_copies = layer.moe_config.num_logical_experts, layer.moe_config.num_experts
        self._halves = 1 + layer.moe_config.is_act_and_mul
        self._interleaved = layer.moe_config.activation.value == "swigluoai"
        self._suffixes = {**shard.scheme.w13.suffixes, "bias": "bias"}
        self._kept = {matrix: self._plain(matrix, layer.params_dtype) for matrix in ("w13", "w2")}
        if layer.moe_config.has_bias:
            for kept in self._kept.values():
                kept["bias"] = torch.empty(len(kept["codes"]), dtype=layer.params_dtype, device="meta")
        self._rows_seen: dict[tuple[str, str], set[tuple[int, range]]] = defaultdict(set)
        self._card: torch.device | None = None  # Set if the tensors wait elsewhere.

    @property
    def stored(self) -> str:
        return self.shard.scheme.w13.as_run

    @property
    def formats(self) -> list[str]:
        return [self.shard.scheme.w13.format]

    @property
    def groups(self) -> list[int]:
        return [self.shard.scheme.w13.group, self.shard.scheme.w2_group]

    def name(self, matrix: str, role: str) -> str:
        return f"{matrix}_{self._suffixes[role]}"

    def shape(self, activation: Activation) -> LayerShape:
        shard, (w13, w2) = self.shard, self._kept.values()
        return layer_shape(
            hidden=shard.hidden,
            intermediate=shard.intermediate,
            activation=activation,
            groups=(shard.scheme.w13.group, shard.w2_group),
            zeros=("zeros" in w13, "zeros" in w2),
            biases=("bias" in w13, "bias" in w2),
            format=shard.scheme.w13.format,
        )

    def create(self, layer: torch.nn.Module, waits_on: torch.device | None = None) -> None:
        """Register a parameter for every tensor that the format can have. Those that we only check are empty.

        With `waits_on`, the others stay off the card until the layer is packed, in whatever order they arrive.
        """
        self._card = None if waits_on is None else torch.empty(0).device
        for matrix, kept in self._kept.items():
            for role in self._suffixes:
                like = kept.get(role, torch.empty(0, dtype=torch.uint8))
                data = _zeros((self.shard.experts, *like.shape), like.dtype, waits_on if role in kept else None)
                parameter: Any = torch.nn.Parameter(data, requires_grad=False)
                parameter.weight_loader = self.load
                parameter.rdna_moe_role = (matrix, role)
                parameter.dummy_weight_value = self.shard.scheme.w13.dummy(role)
                layer.register_parameter(self.name(matrix, role), parameter)

    def pack(self, layer: torch.nn.Module, activation: Activation, *, dummy: bool) -> PackedExperts:
        if self._rows_seen or not dummy:
            self._require_all()
        self._rows_seen.clear()  # vLLM can load new weights later.
        tensors = {}
        for matrix, kept in self._kept.items():
            for role in kept:
                name = self.name(matrix, role)
                tensors[matrix if role == "codes" else f"{matrix}_{role}"] = self._on_card(name, getattr(layer, name))
                delattr(layer, name)
        if "w13_global_scale" in tensors:  # Each row holds its projection's. The first is a gate's, the last an up's.
            tensors["w13_global_scale"] = tensors["w13_global_scale"][:, [0, -1][: self._halves]]
            tensors["w2_global_scale"] = tensors["w2_global_scale"][:, 0]
        try:
            return self._pack(**tensors, **activation.arguments())
        except ValueError as error:
            raise CheckpointError.at(self._name, error) from error

    def _pack(self, **arguments: Any) -> PackedExperts:
        scheme, w2_group = self.shard.scheme.w13, self.shard.w2_group
        return pack_experts(**arguments, group_size=scheme.group, w2_group_size=w2_group, format=scheme.format)

    def _on_card(self, name: str, parameter: Any) -> Tensor:
        if self._card is None:
            return parameter.data
        if not parameter.is_meta:
            return parameter.data.to(self._card)
        dummy: Any = torch.zeros_like(parameter, device=self._card)
        dummy.dummy_weight_value = parameter.dummy_weight_value
        initialize_single_dummy_weight(dummy, name=name)
        return dummy

    def load(
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        """Load one tensor of one expert. The arguments are those of vLLM's `RoutedExperts.weight_loader`."""
        expert = self._local_expert(expert_id)
        if expert >= 0:
            try:
                self._store(param, expert, shard_id, loaded_weight)
            except CheckpointError as error:
                what = f"{self.name(*param.rdna_moe_role)} of expert {expert_id} {error}"
                raise CheckpointError.at(self._name, what) from None
        return expert >= 0 if return_success else None

    load.supports_moe_loading = True  # type: ignore[attr-defined]  # Llama 4 looks for this mark.

    def load_named(self, layer: torch.nn.Module, name: str, stored: Tensor, *, transposed: bool) -> str:
        """Load a tensor of one expert or a stack of all, by its name after the layer's. Return the parameter's name.

        `transposed` says that the model's 16-bit stacks have a row for each input.
        """
        tensor, where = ExpertTensor.parse(name), f"{self._name}.{name}"
        matrix = "w2" if tensor and tensor.matrix == "w2" else "w13"
        parameter: Any = tensor and getattr(layer, f"{matrix}_{tensor.suffix}", None)
        if tensor is None or parameter is None or (tensor.expert or 0) >= self._experts:
            raise CheckpointError.at(where, "nothing would use this tensor")
        experts: Iterable[tuple[int, Tensor]]
        if tensor.expert is None:
            experts = enumerate(self._stack(where, tensor, stored, transposed))
        else:
            experts = [(tensor.expert, stored)]
        is_whole = self._halves == 1 or tensor.matrix not in ("w1", "w3")
        shard_id = matrix if is_whole else _INTERLEAVED[tensor.matrix] if self._interleaved else tensor.matrix
        for expert, each in experts:
            parts = {shard_id: each}
            if (shard_id, self._halves, each.numel()) == ("w13", 2, 2) and self._is_single(parameter):
                parts = dict(
                    zip(_INTERLEAVED.values() if self._interleaved else _INTERLEAVED, each.flatten(), strict=True)
                )
            for copy in range(expert, self._experts_with_copies, self._experts):  # As EPLB places them at first.
                for part, values in parts.items():
                    parameter.weight_loader(parameter, values, name, part, copy)
        return f"{matrix}_{tensor.suffix}"

    def _stack(self, where: str, tensor: ExpertTensor, stored: Tensor, transposed: bool) -> Tensor:
        """Return a stack with each expert's tensor as a projection would store it."""
        if stored.numel() == 1:  # All experts share it.
            return stored.reshape(1).expand(self._experts)
        if len(stored) != self._experts:
            raise CheckpointError.at(where, f"it holds {len(stored)} experts, not {self._experts}")
        if where.endswith("_blocks"):
            return stored.flatten(-2)
        # A quantiser that makes a module of each stack, and MXFP4's own layout, give it a row for each output.
        is_turned = where.endswith((f"{tensor.projection}.{tensor.suffix}", "_scales"))
        return stored.mT if transposed and stored.ndim == 3 and not is_turned else stored

    def _is_single(self, parameter: Any) -> bool:
        """Tell whether a projection has one such scale, so that a pair is the gate's and up's."""
        role = parameter.rdna_moe_role[1]
        return role == "global_scale" or (role == "scales" and self.shard.scheme.w13.block_rows == CHANNEL)

    def _plain(self, matrix: str, dtype: torch.dtype) -> dict[str, Tensor]:
        shard = self.shard
        if matrix == "w13":
            return shard.scheme.w13.plain(shard.intermediate * self._halves, shard.hidden, dtype)
        return replace(shard.scheme.w2, group=shard.w2_group).plain(shard.hidden, shard.intermediate, dtype)

    def _whole(self, matrix: str) -> tuple[Scheme, int, int]:
        """Return the scheme, outputs and inputs of w13 or w2 in the checkpoint."""
        shard = self.shard
        if matrix == "w13":
            return shard.scheme.w13, shard.whole_intermediate * self._halves, shard.hidden
        return shard.scheme.w2, shard.hidden, shard.whole_intermediate

    def _store(self, param: Any, expert: int, shard_id: str, stored: Tensor) -> None:
        matrix, role = param.rdna_moe_role
        scheme, outputs, inputs = self._whole(matrix)
        half, is_kept = self.shard.whole_intermediate, role in self._kept[matrix]
        parts = {
            "w1": range(half),
            "w3": range(half, outputs),
            "even": range(0, outputs, 2),
            "odd": range(1, outputs, 2),
        }
        rows = parts.get(shard_id, range(outputs))
        stored = stored.to((self._card or param.device) if is_kept else stored.device)  # The card decodes it faster.
        values = _bias(stored, len(rows), is_kept) if role == "bias" else scheme.read(role, stored, len(rows), inputs)
        if values is None:
            return
        if not param.is_meta:  # When reloading, vLLM first calls the loader on a meta tensor, only to count.
            seen = self._rows_seen[matrix, role]
            if role == "scales" and values.dtype != param.dtype:
                # They keep their own type: a bf16 scale can underflow fp16, and an fp16 one loses bits in bf16.
                param.data = param.data.to(torch.promote_types(param.dtype, values.dtype) if seen else values.dtype)
            seen.add((expert, rows))
        if matrix == "w13":
            self._store_w13(param.data[expert], values, rows)
        else:
            param.data[expert].copy_(self._w2_part(role, values))

    def _store_w13(self, target: Tensor, values: Tensor, rows: range) -> None:
        """Copy what this rank holds of `values`, which are `rows` of the whole w13."""
        shard = self.shard
        if self._interleaved:
            starts, size = [2 * shard.start], 2 * shard.intermediate
        else:
            starts, size = [shard.start, shard.whole_intermediate + shard.start], shard.intermediate
        for part, start in zip(target.split(size), starts, strict=False):
            first, last = (len(range(rows.start, min(row, rows.stop), rows.step)) for row in (start, start + size))
            if held := rows[first:last]:
                part[held[0] - start : held[-1] + 1 - start : held.step].copy_(values[first:last])

    def _w2_part(self, role: str, values: Tensor) -> Tensor:
        shard = self.shard
        if role == "bias":  # The ranks' outputs are summed, so only one may add it.
            return values if shard.rank == 0 else torch.zeros_like(values)
        return values if shard.ranks == 1 else shard.scheme.w2.columns(role, values, shard.start, shard.intermediate)

    def _require_all(self) -> None:
        for matrix, kept in self._kept.items():
            for role in kept:
                rows = sum(len(rows) for _, rows in self._rows_seen[matrix, role])
                if rows != self.shard.experts * self._whole(matrix)[1]:
                    what = f"the checkpoint lacks {self.name(matrix, role)} for some or all experts"
                    raise CheckpointError.at(self._name, what)


class UnquantisedLoader(QuantisedLoader):
    """16-bit experts have vLLM's own parameters. Its loader fills them in each model's way, under the audit."""

    rounded_to: Literal["int8", "int4"] | None = None

    def __init__(self, layer: Any, shard: Shard) -> None:
        super().__init__(layer, shard)
        self._suffixes = {role: self._suffixes[role] for role in self._kept["w13"]}

    @property
    def stored(self) -> str:
        rounded_to, stored = self.rounded_to, super().stored
        return f"{rounded_to} group {ROUNDED_GROUPS[rounded_to]} (from {stored})" if rounded_to else stored

    @property
    def formats(self) -> list[str]:
        return [self.rounded_to] if self.rounded_to else super().formats

    @property
    def groups(self) -> list[int]:
        return [ROUNDED_GROUPS[self.rounded_to]] if self.rounded_to else []

    def shape(self, activation: Activation) -> LayerShape:
        shape = super().shape(activation)
        if self.rounded_to is None:
            return shape
        return layer_shape(
            hidden=shape.hidden,
            intermediate=shape.intermediate,
            activation=activation,
            groups=(ROUNDED_GROUPS[self.rounded_to],) * 2,
            biases=(shape.gate_up.has_bias, shape.down.has_bias),
            format=self.rounded_to,
        )

    def create(self, layer: Any, waits_on: torch.device | None = None) -> None:
        super().create(layer, waits_on)
        for matrix, kept in self._kept.items():
            for role in kept:
                parameter = getattr(layer, self.name(matrix, role))
                parameter.weight_loader = layer.weight_loader
                del parameter.rdna_moe_role

    def _pack(self, **arguments: Any) -> PackedExperts:
        if self.rounded_to:
            return pack_rounded(**arguments, format=self.rounded_to)
        return pack_experts(**arguments, w13_scales=None, w2_scales=None, format=self.shard.scheme.w13.format)

    def _plain(self, matrix: str, dtype: torch.dtype) -> dict[str, Tensor]:
        hidden, intermediate = self.shard.hidden, self.shard.intermediate
        shape = (intermediate * self._halves, hidden) if matrix == "w13" else (hidden, intermediate)
        return {"codes": torch.empty(shape, dtype=dtype, device="meta")}

    def _require_all(self) -> None:
        pass


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    if device is None or device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # Pages of their own take no memory until they are filled, and return to Linux as soon as they are freed.
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=torch.uint8).view(dtype).view(shape)


def _bias(stored: Tensor, outputs: int, is_kept: bool) -> Tensor | None:
    if not is_kept:  # Some GPTQ writers give every projection a bias of zeros.
        if stored.any():
            raise CheckpointError("is not zero, though the model's experts have no bias")
        return None
    if stored.shape != (outputs,) or not stored.is_floating_point():
        raise CheckpointError(f"is {stored.dtype} {list(stored.shape)}, which is no bias for {outputs} outputs")
    return stored
