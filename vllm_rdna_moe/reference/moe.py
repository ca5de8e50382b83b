"""The MoE block: its router, and its experts from the weights as a checkpoint has them."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..weights.activation import Activation
from ..weights.blocks import Blocks
from .matrices import Arguments, DenseWeights, Matrix, linear


@dataclass(frozen=True)
class Weights(Arguments):
    """The arguments of `pack_experts`."""

    w13: Tensor
    w13_scales: Tensor | None
    w2: Tensor
    w2_scales: Tensor | None
    group_size: int = 128
    w13_zeros: Tensor | None = None
    w2_zeros: Tensor | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    activation: str = "silu"
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None
    w2_group_size: int | None = None
    format: str = "int4"
    w13_global_scale: Tensor | None = None
    w2_global_scale: Tensor | None = None

    @property
    def count(self) -> int:
        return len(self.w13)

    def through(self, expert: int, x: Tensor) -> Tensor:
        """Return one expert's output."""
        gate_up, down = self.matrices(expert)
        projected = linear(x, gate_up, _row(self.w13_bias, expert))
        name = self.activation.replace("gelu_pytorch_tanh", "gelu_tanh")
        if name.endswith("_no_mul"):
            h = _plain(name.removesuffix("_no_mul"), projected)
        else:
            gate, up = (projected[:, 0::2], projected[:, 1::2]) if name == "swigluoai" else projected.chunk(2, dim=1)
            h = _gated(gate, up, activation=name, limit=self.limit, alpha=self.alpha, beta=self.beta)
        return linear(h, down, _row(self.w2_bias, expert))

    def matrices(self, expert: int) -> tuple[Matrix | Tensor, Matrix | Tensor]:
        """Return one expert's gate and up, and its down."""
        if self.w13_scales is None or self.w2_scales is None:
            return self.w13[expert], self.w2[expert]
        first = second = None
        if self.w13_global_scale is not None and self.w2_global_scale is not None:
            each, rows = self.w13_global_scale[expert], self.w13.shape[1]
            alternate = self.activation == "swigluoai"
            first = each.repeat(rows // 2) if alternate else each.repeat_interleave(rows // len(each))
            second = self.w2_global_scale[expert]
        gate_up = Matrix(self.w13, self.w13_scales, self.group_size, zeros=self.w13_zeros, format=self.format)
        down_group = self.w2_group_size or self.group_size
        down = Matrix(self.w2, self.w2_scales, down_group, zeros=self.w2_zeros, format=self.format)
        return (
            dataclasses.replace(gate_up[expert], global_scale=first),
            dataclasses.replace(down[expert], global_scale=second),
        )


@dataclass(frozen=True)
class Stacks(Arguments):
    """The arguments of `pack_stacks`: a GGUF file's experts."""

    gate: Blocks | Tensor
    up: Blocks | Tensor
    down: Blocks | Tensor
    activation: Activation
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @property
    def count(self) -> int:
        return self.down.shape[0]

    def through(self, expert: int, x: Tensor) -> Tensor:
        """Return one expert's output."""

        def project(rows: Tensor, stack: Blocks | Tensor, bias: Tensor | None) -> Tensor:
            own = stack[expert] if isinstance(stack, Tensor) else dataclasses.replace(stack, data=stack.data[expert])
            return linear(rows, own, _row(bias, expert))

        gate, up = project(x, self.gate, self.gate_bias), project(x, self.up, self.up_bias)
        return project(_gated(gate, up, **self.activation.arguments()), self.down, self.down_bias)


def _row(biases: Tensor | None, expert: int) -> Tensor | None:
    return None if biases is None else biases[expert]


def experts(
    x: Tensor,
    weights: Weights | Stacks,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    """Return the layer's output as fp64 [tokens, hidden]."""
    ids = topk_ids.long()
    if expert_map is not None:
        ids = torch.where(ids >= 0, expert_map.long()[ids.clamp(min=0)], -1)
    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        router = topk_weights[tokens, slots].double()[:, None]
        rows = x[tokens].double() * router if weight_on_input else x[tokens].double()
        partials = weights.through(expert, rows)
        y.index_add_(0, tokens, partials if weight_on_input else partials * router)
    return y


def shared_expert(x: Tensor, gate_up: DenseWeights, down: DenseWeights, gate: DenseWeights | None) -> Tensor:
    """Return what a shared expert adds to the routed ones' output, as fp64."""
    gates, ups = linear(x, gate_up).chunk(2, dim=1)
    return linear(_plain("silu", gates) * ups, down) * (1 if gate is None else linear(x, gate).sigmoid())


def _gated(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str,
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
) -> Tensor:
    if activation == "situ":
        assert alpha is not None
        if beta is not None and beta > 0:
            up = beta * torch.tanh(up / beta)
        return alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * up
    limit = limit or (7.0 if activation in ("swigluoai", "swiglustep") else math.inf)
    up = up.clamp(-limit, limit)
    if activation == "swiglustep":
        return _plain("silu", gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if activation.startswith("swigluoai"):
        usual_alpha, usual_beta = (1.702, 1.0) if activation == "swigluoai" else (1.0, 0.0)
        alpha, beta = usual_alpha if alpha is None else alpha, usual_beta if beta is None else beta
        return gate * torch.sigmoid(alpha * gate) * (up + beta)
    return _plain(activation, gate) * up


def _plain(name: str, gate: Tensor) -> Tensor:
    match name:
        case "silu":
            return torch.nn.functional.silu(gate)
        case "gelu":
            return gate * torch.special.erfc(-gate / math.sqrt(2)) / 2
        case "gelu_tanh":
            return torch.nn.functional.gelu(gate, approximate="tanh")
        case "relu2":
            return torch.relu(gate).square()
    raise ValueError(f"the reference has no activation {name!r}")


def route(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalise: bool = True,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    *,
    bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each token's fp64 weights and its ids, best first. Of equal scores the lowest id wins.

    The bias counts only in the choice. With it a group is ranked by its best two scores, and else by its best.
    """
    scores = logits.double().sigmoid() if scoring == "sigmoid" else logits.double().softmax(dim=1)
    ranks = (scores if bias is None else scores + bias.double()).unflatten(1, (groups, -1))
    if top_groups < groups:
        group_ranks = ranks.topk(1 if bias is None else 2).values.sum(dim=2)
        kept = torch.zeros_like(group_ranks, dtype=torch.bool).scatter_(1, _best(group_ranks, top_groups), True)
        ranks = ranks.where(kept[..., None], -math.inf)
    ids = _best(ranks.flatten(1), top_k)
    weights = scores.gather(1, ids)
    if renormalise:
        weights = weights / weights.sum(dim=1, keepdim=True)
    return weights * scale * (1 if expert_scales is None else expert_scales.double()[ids]), ids


def _best(ranks: Tensor, count: int) -> Tensor:
    return ranks.argsort(dim=1, descending=True, stable=True)[:, :count]
