"""Each arm of a benchmark as a function of its inputs, on its own copies of a layer's weights."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from .. import ops, reference
from . import workload
from .arms import ARMS
from .layer import Layer

Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From x, topk_weights and topk_ids to the layer's output."""


class Contenders:
    def __init__(self, layer: Layer, copies: int, where: torch.device) -> None:
        self.weights = workload.weights(layer, where)
        self.expert_map = workload.expert_map(layer, where)
        self.layer, self._copies = layer, copies

    def forwards(self, arm: str) -> list[Forward]:
        """Return the arm once for each copy of the weights. All copies hold the same values."""
        if not ARMS[arm].ours:
            return self._peer(arm)
        return [functools.partial(self._run, experts, workload.mode(ARMS[arm])) for experts in self._packed]

    def expected(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        return reference.experts(x, self.weights, topk_weights, topk_ids, self.expert_map)

    def _run(
        self, experts: ops.PackedExperts, mode: ops.Mode, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        return ops.run_experts(x, experts, weights, ids, self.expert_map, mode)

    @functools.cached_property
    def _packed(self) -> list[ops.PackedExperts]:
        first = ops.pack_experts(**self.weights.arguments())
        return [first, *(replace(first, w13=first.w13.clone(), w2=first.w2.clone()) for _ in range(1, self._copies))]

    def _peer(self, name: str) -> list[Forward]:
        from ..plugin import peers

        layer, weights = self.layer, self.weights
        w13_group, w2_group = (layer.hidden, layer.intermediate) if layer.group == -1 else (layer.group, layer.w2_group)
        experts = peers.Experts(
            peers.Matrix(weights.w13, weights.w13_scales, weights.w13_zeros, w13_group),
            peers.Matrix(weights.w2, weights.w2_scales, weights.w2_zeros, w2_group),
            layer.activation,
            layer.global_experts,
            self.expert_map,
        )
        return [peers.PEERS[name](experts) for _ in range(self._copies)]
