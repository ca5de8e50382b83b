"""The experts of a GGUF file."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...checkpoints import Declined
from ...checkpoints.gguf import GgufError
from ...checkpoints.gguf.architectures import Source
from ...families.moe.packing import PackedExperts, pack_stacks
from ...weights import limits
from ...weights.activation import Activation
from ...weights.blocks import Blocks
from ...weights.formats import RUN
from ...weights.parts import shape_of_stacks
from ...weights.shapes import LayerShape
from ..experts import cache
from ..experts.method import RdnaMoEMethod, activation_of, check_layer, share_of
from ..families import declining
from .file import Claim, File, in_16_bits, part_of, placeholder, type_names, vacate

_PROJECTIONS = ("gate", "up", "down")


def method_for(layer: Any, file: File, prefix: str) -> RdnaMoEMethod:
    """Return our method for a layer that vLLM is building, or raise `Declined`."""
    check_layer(layer, layer.moe_config)
    activation = activation_of(layer.moe_config)
    loader = GgufLoader(layer, file, file.experts(prefix), activation)
    return RdnaMoEMethod(layer, loader, activation, in_host_memory=cache.is_building())


class GgufLoader:
    """Packs a rank's share of a layer's three stacks from the mapped file."""

    int8_activations = False

    def __init__(self, layer: Any, file: File, sources: dict[str, Source], activation: Activation) -> None:
        moe = layer.moe_config
        self._file, self._dtype = file, layer.params_dtype
        self._claim = vars(layer)["rdna_moe_claim"] = Claim(sources)
        self._has_bias = moe.has_bias
        self.shard = replace(share_of(moe), unit=RUN)
        self._check_shapes(layer)
        stacks = self._stacks()
        self.stored, self.formats = type_names(stacks), [stack.format for stack in stacks]
        self.groups: list[int] = []
        with declining():
            for rank in range(self.shard.ranks):  # So that all ranks decide alike.
                intermediate = replace(self.shard, rank=rank).intermediate
                limits.check_layer(self.shard.experts, self.shard.hidden, intermediate, self.shard.top_k)
            gate, up, down = map(part_of, stacks)
            self._shape = shape_of_stacks(gate, up, down, activation, biases=(self._has_bias,) * 2)

    def name(self, matrix: str, role: str) -> str:
        return f"{matrix}_weight"

    def shape(self, activation: Activation) -> LayerShape:
        return self._shape

    def create(self, layer: Any, waits_on: torch.device | None = None) -> None:
        """With `waits_on`, the packed experts will not stay on the card. They wait in the file."""
        self._card, shape = torch.empty(0).device, self._shape.self_contained()
        device = None if waits_on is None else torch.device("meta")
        for matrix, packed in (("w13", shape.gate_up), ("w2", shape.down)):
            parameter = placeholder((self.shard.experts, packed.nbytes), device)
            layer.register_parameter(self.name(matrix, "codes"), parameter)

    def pack(self, layer: Any, activation: Activation, *, dummy: bool) -> PackedExperts:
        for matrix in ("w13", "w2"):
            vacate(layer, self.name(matrix, "codes"))
        # Dummy experts are all one, since the CPU would take minutes to draw a model's.
        held = slice(0, 1) if self._claim.is_dummy else _local_experts(layer)
        gate, up, down = (self._read(stack, held) for stack in self._stacks())
        biases = {f"{name}_bias": self._bias(name, held) for name in _PROJECTIONS if self._has_bias}
        try:
            experts = pack_stacks(gate, up, down, activation, self._card, **biases)
        except ValueError as error:
            raise GgufError.at(self._file.name, f"{layer.layer_name} cannot be packed: {error}") from None
        return experts.map(lambda rows: rows.repeat(self.shard.experts, 1)) if self._claim.is_dummy else experts

    def _check_shapes(self, layer: Any) -> None:
        hidden, intermediate = self.shard.hidden, self.shard.whole_intermediate
        expected: dict[str, tuple[int, ...]] = {}
        for name in _PROJECTIONS:
            rows, inputs = (hidden, intermediate) if name == "down" else (intermediate, hidden)
            expected[f"{name}_proj.weight"] = (rows, inputs)
            expected |= {f"{name}_proj.bias": (rows,)} if self._has_bias else {}
        if expected.keys() != self._sources().keys():
            raise Declined(f"it needs {', '.join(expected)}, and the file has {', '.join(self._sources()) or 'none'}")
        for name, source in self._sources().items():
            needed = (layer.moe_config.num_logical_experts, *expected[name])
            self._file.require_shape(f"{layer.layer_name}.{name}", source.shape, needed)

    def _sources(self) -> dict[str, Source]:
        return {name.partition(".experts.")[2]: source for name, source in self._claim.sources.items()}

    def _stacks(self) -> list[Source]:
        """Return gate, up and down of all experts, cut to this rank's channels."""
        gate, up, down = (self._sources()[f"{name}_proj.weight"] for name in _PROJECTIONS)
        start, count = self.shard.start, self.shard.intermediate
        stacks = (gate.rows(start, count), up.rows(start, count), down.columns(range(start, start + count)))
        return [in_16_bits(stack, self._dtype) for stack in stacks]

    def _read(self, source: Source, held: slice) -> Blocks | Tensor:
        stack = self._claim.weights(replace(source, shape=(1, *source.shape[1:])) if self._claim.is_dummy else source)
        return replace(stack, data=stack.data[held]) if isinstance(stack, Blocks) else stack[held]

    def _bias(self, projection: str, held: slice) -> Tensor:
        bias = self._read(self._sources()[f"{projection}_proj.bias"], held)
        assert isinstance(bias, Tensor)
        if projection != "down":
            return bias.narrow(1, self.shard.start, self.shard.intermediate)
        return bias if self.shard.rank == 0 else torch.zeros_like(bias)  # The ranks' outputs are summed.


def _local_experts(layer: Any) -> slice:
    """Return this rank's experts. vLLM deals them out in runs or in turns, so a view of the file holds them."""
    if layer.expert_map is None:
        return slice(None)
    places = layer.expert_map.tolist()
    experts = sorted((expert for expert, place in enumerate(places) if place >= 0), key=places.__getitem__)
    held = slice(experts[0], experts[-1] + 1, experts[1] - experts[0] if len(experts) > 1 else 1)
    if list(range(len(places))[held]) != experts:
        raise NotImplementedError(f"rdna_moe: {layer.layer_name} holds experts {experts}, which are not evenly spaced")
    return held
