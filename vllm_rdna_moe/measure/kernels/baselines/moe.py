"""vLLM's own expert kernels, set up for `rdna-moe bench` without a model around them.

Each peer makes the launches that its backend makes in a server, with the tiles that vLLM picks.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

from .... import reference
from ....core.family import Unavailable
from ....families.moe.problem import Router
from ....families.moe.workload import Call, Copies
from . import NO_GGUF, Contender, Matrix
from . import marlin as for_marlin

Tensor = torch.Tensor
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From x, topk_weights and topk_ids to the layer's output."""


@dataclass(frozen=True)
class Experts:
    w13: Matrix
    w2: Matrix
    activation: str
    global_experts: int
    expert_map: Tensor | None
    dtype: torch.dtype = torch.float16

    def activate(self, gate_up: Tensor) -> Tensor:
        gated = gate_up.new_empty(gate_up.numel() // self.w13.n, self.w2.k)
        return apply_moe_activation(MoEActivation(self.activation), gated, gate_up.view(-1, self.w13.n))


def _shapes_only(experts: Experts) -> Experts:
    """Let go of the original weights, for a peer that has its own."""
    w13, w2 = (
        Matrix(m.codes.to("meta"), m.scales.to("meta"), None, m.group, m.format) for m in (experts.w13, experts.w2)
    )
    return replace(experts, w13=w13, w2=w2)


def triton(experts: Experts) -> Forward:
    """Always the Triton kernel: on NVIDIA, vLLM's `fused_experts()` would swap in a CUDA one for small batches."""
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        invoke_fused_moe_wna16_triton_kernel,
        try_get_optimal_moe_config,
    )
    from vllm.triton_utils import tl

    if experts.w13.bits == 16:
        return _triton_unquantised(experts)
    gate_up_weights, down_weights = experts.w13.own_copy(), experts.w2.own_copy()
    layer = _shapes_only(experts)
    w13, w2 = layer.w13, layer.w2
    kind = "int4_w4a16" if w13.bits == 4 else "int8_w8a16"

    def forward(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        tokens, top_k = topk_ids.shape
        config = try_get_optimal_moe_config(
            w13.codes.shape, w2.codes.shape, top_k, kind, tokens, block_shape=[0, w13.group]
        )
        routes = moe_align_block_size(topk_ids, config["BLOCK_SIZE_M"], layer.global_experts, layer.expert_map)

        def project(rows: Tensor, matrix: Matrix, weights: tuple, router_weights: Tensor | None) -> Tensor:
            codes, scales, zeros = weights
            product = x.new_empty(tokens, top_k, matrix.n)
            invoke_fused_moe_wna16_triton_kernel(
                rows,
                codes,
                product,
                scales,
                zeros,
                router_weights,
                *routes,
                mul_routed_weight=router_weights is not None,
                top_k=top_k if matrix is w13 else 1,  # The pairs that share a row.
                config=config,
                compute_type=tl.float16 if x.dtype == torch.float16 else tl.bfloat16,
                use_int8_w8a16=w13.bits == 8,
                use_int4_w4a16=w13.bits == 4,
                block_shape=[0, matrix.group],
            )
            return product

        gated = layer.activate(project(x, w13, gate_up_weights, None))
        partials = project(gated, w2, down_weights, topk_weights)
        return _sum(partials, torch.empty_like(x))

    return forward


def _triton_unquantised(experts: Experts) -> Forward:
    """For 16-bit weights, `fused_experts()` launches Triton's kernel at every size."""
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl

    w13, w2, layer = experts.w13.codes.clone(), experts.w2.codes.clone(), _shapes_only(experts)
    if w13.dtype != experts.dtype:
        raise Unavailable("it takes weights of the activations' type only")

    def forward(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return fused_experts_impl(
            hidden_states=x,
            w1=w13,
            w2=w2,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_experts,
            expert_map=layer.expert_map,
        )

    return forward


def _sum(partials: Tensor, y: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None) -> Tensor:
    ops.moe_sum(partials, y, *(() if expert_map is None else (topk_ids, expert_map)))
    return y


def marlin(experts: Experts) -> Forward:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe

    w13, w13_scales, w13_zeros, w13_global_scale = for_marlin.repack(experts.w13, experts.dtype)
    w2, w2_scales, w2_zeros, w2_global_scale = for_marlin.repack(experts.w2, experts.dtype)
    kind, locks, layer = for_marlin.type_of(experts.w13), for_marlin.locks(w13.device), _shapes_only(experts)

    def forward(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return fused_marlin_moe(
            hidden_states=x,
            w1=w13,
            w2=w2,
            bias1=None,
            bias2=None,
            w1_scale=w13_scales,
            w2_scale=w2_scales,
            w1_zeros=w13_zeros,
            w2_zeros=w2_zeros,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            global_scale1=w13_global_scale,
            global_scale2=w2_global_scale,
            quant_type_id=kind.id,
            global_num_experts=layer.global_experts,
            expert_map=layer.expert_map,
            activation=MoEActivation(layer.activation),
            moe_sum=_sum,
            workspace=locks,
        )

    return forward


def rdna3(experts: Experts) -> Forward:
    """The W4A16 HIP kernel for gfx1100."""
    from vllm.model_executor.layers.fused_moe.experts.rdna3_moe import rdna3_moe_kernel_available

    if not rdna3_moe_kernel_available():
        raise Unavailable("it needs a gfx1100 card, and vLLM built for one")
    if experts.w13.zeros is not None:
        raise Unavailable("it takes symmetric weights only")

    def repack(matrix: Matrix) -> tuple[Tensor, Tensor, Tensor]:
        matrix.require_whole_groups()
        words, scales = matrix.words(), matrix.scales.transpose(1, 2).contiguous()
        for expert in words:
            ops.gptq_shuffle(expert, 4)
        return words, scales, words.new_full((*scales.shape[:2], matrix.n // 8), 0x77777777)  # It adds 1 to each.

    w13, w2, layer = repack(experts.w13), repack(experts.w2), _shapes_only(experts)

    def forward(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        tokens, top_k = topk_ids.shape
        block = 1 if tokens <= 4 else 4  # As Rdna3WNA16Experts chooses.
        routes = moe_align_block_size(topk_ids, block, layer.global_experts, layer.expert_map)
        gate_up, y = x.new_zeros(tokens * top_k, layer.w13.n), torch.zeros_like(x)
        ops.moe_gptq_gemm_rdna3(x, gate_up, *w13, topk_weights.new_empty(0), *routes, top_k, block, False)
        ops.moe_gptq_gemm_rdna3(layer.activate(gate_up), y, *w2, topk_weights.view(-1), *routes, 1, block, True, top_k)
        return y

    return forward


def rdna3_int8(experts: Experts) -> Forward:
    """The opt-in W4A8 decode kernel for gfx11."""
    from vllm.model_executor.layers.fused_moe.experts import rdna3_int4_int8_moe as backend

    if not backend.rdna3_int4_int8_moe_kernel_available():
        raise Unavailable("it needs a gfx11 card, and vLLM built for one")
    if experts.activation != "silu":
        raise Unavailable("it takes SiLU only")
    for matrix in (experts.w13, experts.w2):
        matrix.require_whole_groups()
        if matrix.group % 32:
            raise Unavailable(f"it needs groups that are multiples of 32, not {matrix.group}")
    w13, w2, layer = experts.w13.own_copy(), experts.w2.own_copy(), _shapes_only(experts)

    def forward(x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        tokens, top_k = topk_ids.shape
        if tokens > backend.RDNA3_INT4_INT8_MAX_TOKENS:
            raise Unavailable(f"above {backend.RDNA3_INT4_INT8_MAX_TOKENS} tokens vLLM uses Triton in its place")
        size = backend.moe_w4a8_workspace_bytes(tokens, layer.w13.k, layer.w2.k, top_k)
        y, scratch = torch.empty_like(x), x.new_empty(size, dtype=torch.uint8)
        ops.moe_w4a8_decode_rdna3(y, x, topk_ids, topk_weights, layer.expert_map, scratch, *w13, *w2)
        return y

    return forward


def block(x: Tensor, routed: Forward, router: Router, bias: Tensor | None, gate: Tensor, *shared: Tensor) -> Tensor:
    """Put vLLM's router and any shared expert around its routed experts, all on one stream."""
    from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import fused_topk_bias
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    linear = torch.nn.functional.linear
    if bias is None:
        choice = fused_topk(x, linear(x, gate), router.top_k, router.renormalise)[:2]
    else:
        chosen_by = (router.scoring, bias, router.top_k, router.renormalise)
        choice = fused_topk_bias(x, linear(x, gate), *chosen_by, routed_scaling_factor=router.scale)
    y = routed(x, *choice)
    if not shared:
        return y
    gated = apply_moe_activation(MoEActivation.SILU, x.new_empty(len(x), shared[1].shape[1]), linear(x, shared[0]))
    added = linear(gated, shared[1])
    return y + (added * linear(x, shared[2]).sigmoid() if shared[2:] else added)


PEERS: dict[str, Callable[[Experts], Forward]] = {
    "triton": triton,
    "marlin": marlin,
    "rdna3": rdna3,
    "rdna3-int8": rdna3_int8,
}


def contender(name: str, copies: Copies, sizes: Sequence[int]) -> Contender:
    experts = _experts_of(copies)
    forwards = [PEERS[name](experts) for _ in range(copies.count)]
    if name == "triton":
        _compile_side_by_side(forwards[0], copies, sizes)

    def run(call: Call) -> Tensor:
        forward = forwards[call.routed.copy]
        if around := copies.layer.block:
            return block(call.x, forward, around.router, copies.bias, *call.dense)
        return forward(call.x, call.routed.topk_weights, call.routed.topk_ids)

    return lambda call: lambda: run(call)


def _experts_of(copies: Copies) -> Experts:
    layer, weights = copies.layer, copies.weights
    if isinstance(weights, reference.Stacks):
        raise Unavailable(NO_GGUF)
    w13_group, w2_group = (layer.hidden, layer.intermediate) if layer.group == -1 else (layer.group, layer.w2_group)
    w13_scales, w2_scales = (
        weights.w13.new_empty(0) if scales is None else scales for scales in (weights.w13_scales, weights.w2_scales)
    )
    return Experts(
        w13=Matrix(weights.w13, w13_scales, weights.w13_zeros, w13_group, layer.format, weights.w13_global_scale),
        w2=Matrix(weights.w2, w2_scales, weights.w2_zeros, w2_group, layer.format, weights.w2_global_scale),
        activation=layer.activation,
        global_experts=layer.global_experts,
        expert_map=copies.expert_map,
        dtype=getattr(torch, layer.dtype),
    )


def _compile_side_by_side(forward: Forward, copies: Copies, sizes: Sequence[int]) -> None:
    """Triton compiles anew for most batch sizes, which takes longer than timing them all."""

    def call(tokens: int) -> None:
        routed = copies.layer.route(tokens, "uniform", seed=0)
        with contextlib.suppress(Exception):  # It will fail again, in its cell.
            forward(copies.activations(tokens), routed.topk_weights.to(copies.where), routed.topk_ids.to(copies.where))

    call(sizes[0])  # Alone, while Triton sets itself up.
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, sizes[1:]))
