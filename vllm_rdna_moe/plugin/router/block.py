"""The whole MoE block on our kernels: at decode, the gate and two launches."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...checkpoints import Declined
from ...core import self_check
from ...families.moe.cases import BlockCase, ExpertsCase, RouterCase
from ...families.moe.op import SharedExpert, decodes, moe_block
from ..experts.method import RdnaMoEMethod
from ..families import check_device
from ..linear.method import DenseMethod
from . import routing

# Each is down(silu(gate x) * up x), times the sigmoid of its `expert_gate` if it has one.
_SHARED_CLASSES = ("Qwen2MoeMLP", "Qwen3MoeMLP", "Glm4MoeMLP", "DeepseekV2MLP")


class RdnaMoERunner(MoERunner):
    """vLLM's runner, until `adopt` gives it a whole block: one whose tokens stay on this card, with our experts.

    vLLM's `forward` stays in charge. It gets the block's scaled sum as the routed experts' output, and no shared one.
    """

    rdna_moe_routing: routing.Routing
    rdna_moe_shared_divisor: float
    rdna_moe_whole = False
    rdna_moe_fused_shared_expert = False

    def _maybe_apply_routed_scale_to_output(
        self, shared_output: Tensor | None, fused_output: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        if self.rdna_moe_whole:  # The scale is in the routing weights.
            return shared_output, fused_output
        return super()._maybe_apply_routed_scale_to_output(shared_output, fused_output)

    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        run = self._run_block if self.rdna_moe_whole else super()._forward_impl
        return run(hidden_states, router_logits, shared_experts_input, input_ids)

    def _run_block(
        self, x: Tensor, logits: Tensor, shared_input: Tensor | None, input_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return nothing in place of the shared expert's output, and the sum in place of the routed experts'."""
        layer: Any = self.routed_experts
        router, shared = self.router, shared_expert(self)
        if self.gate is not None:
            logits, _ = self.gate(x)
        fused = None
        if _is_watched(router):
            y = layer.forward_modular(x, *router.select_experts(x, logits, torch.int32, input_ids=input_ids))
        else:
            method, ours = layer.quant_method, self.rdna_moe_routing
            experts, choice = method.experts(layer), ours.router
            if self.rdna_moe_fused_shared_expert and shared_input is None:
                is_decode = decodes(experts, len(x), choice.top_k, choice.experts, method.mode)
                fused = _weights_of(shared) if is_decode else None
            y = moe_block(x, experts, choice, ours.scores(logits), layer.expert_map, method.mode, fused)
        if shared is not None and fused is None:
            y.add_(shared(x if shared_input is None else shared_input), alpha=1 / self.rdna_moe_shared_divisor)
        return torch.empty_like(x), y


def _enter_block(x: Tensor, logits: Tensor, shared_input: Tensor | None, *rest: Any) -> Tensor:
    """Reach `_forward_impl` by that one of vLLM's two ops which writes to no input, so torch.compile copies none."""
    _, y = torch.ops.vllm.moe_forward_shared(x, logits, None if shared_input is x else shared_input, *rest)
    return y


def adopt(runner: Any) -> None:
    """Give our kernels a runner's routing, and its whole block if they can have it, or raise `Declined`."""
    check_device()
    method = runner.routed_experts.quant_method
    if method.is_monolithic:
        raise Declined("vLLM's kernel for its experts routes them too")
    whole = _why_not_whole(runner) is None
    runner.rdna_moe_shared_divisor = _shared_divisor(runner)
    scale = runner.routed_scaling_factor / runner.rdna_moe_shared_divisor if whole else 1.0
    is_ours = isinstance(method, RdnaMoEMethod)
    ours = routing.read(runner.router, runner.moe_config.num_logical_experts, scale=scale, skips_padding=is_ours)
    runner.rdna_moe_routing = ours
    runner.router._compute_routing = ours.compute
    if whole:
        runner.rdna_moe_whole = True
        runner._forward_entry = _enter_block


def is_whole(runner: Any) -> bool:
    return isinstance(runner, RdnaMoERunner) and runner.rdna_moe_whole


def describe(runner: Any) -> str:
    """Say how an adopted runner routes, and in which launches."""
    ours = runner.rdna_moe_routing
    if not is_whole(runner):
        return f"{ours} in a launch of its own, as {_why_not_whole(runner)}"
    if runner.router.eplb_state is not None:
        return f"{ours} in a launch of its own, as EPLB is on"
    if shared_expert(runner) is None:
        return f"{ours} in the experts' launches"
    if why_apart := _why_not_fused(runner):
        return f"{ours} in the experts' launches, but the shared expert apart, as {why_apart}"
    return f"{ours} and the shared expert in the experts' launches"


def check(runner: Any, logits_dtype: torch.dtype) -> None:
    """Compile and check the kernels of an adopted runner, once it is loaded."""
    ours, layer = runner.rdna_moe_routing, runner.routed_experts
    ours.widen()
    device = next(layer.parameters()).device
    router_case = RouterCase(ours.router, logits_dtype, biased=ours.bias is not None)
    self_check.check(router_case, device)
    if not is_whole(runner) or runner.router.eplb_state is not None:
        return
    shared, method = shared_expert(runner), layer.quant_method
    runner.rdna_moe_fused_shared_expert = shared is not None and _why_not_fused(runner) is None
    experts_case = ExpertsCase.of(
        experts=method.experts(layer),
        dtype=runner.moe_config.in_dtype,
        top_k=ours.router.top_k,
        mode=method.mode,
        global_experts=ours.router.experts,
        cached=method.in_host_memory,
    )
    fused = _weights_of(shared).shape if runner.rdna_moe_fused_shared_expert else None
    self_check.check(BlockCase(experts_case, router_case, fused), device)


def shared_expert(runner: Any) -> Any:
    """Return the model's own module, if the runner holds one."""
    return runner.shared_experts and runner.shared_experts._layer


def _why_not_whole(runner: Any) -> str | None:
    layer, moe = runner.routed_experts, runner.moe_config
    if not isinstance(layer.quant_method, RdnaMoEMethod):
        return "the experts are vLLM's"
    if type(runner) is not RdnaMoERunner:
        return f"the block is a {type(runner).__name__}"
    if runner.do_naive_dispatch_combine or moe.pcp_size > 1:
        return "the cards exchange tokens"
    transforms = (runner.routed_input_transform, runner.routed_output_transform, runner.shared_expert_gate)
    weighs_input = layer.apply_router_weight_on_input and runner.routed_scaling_factor != 1
    if any(each is not None for each in transforms) or weighs_input or moe.hidden_dim != moe.hidden_dim_unpadded:
        return "the model transforms the experts' input or output"
    return None


def _why_not_fused(runner: Any) -> str | None:
    shared = shared_expert(runner)
    if type(shared).__name__ not in _SHARED_CLASSES or type(shared.act_fn).__name__ != "SiluAndMul":
        return f"it is a {type(shared).__name__}"
    if runner.rdna_moe_shared_divisor != 1 or (shared.down_proj.reduce_results and shared.down_proj.tp_size > 1):
        return "the model scales or sums it apart"
    if not all(isinstance(each.quant_method, DenseMethod) and each.bias is None for each in projections(shared)):
        return "vLLM runs its projections"
    if shared.down_proj.quant_method.input_padding:
        return "the cards' shares of it end inside its blocks"
    return None


def projections(shared: Any) -> list[Any]:
    """Return the dense layers of a shared expert that can be fused with the routed ones."""
    if type(shared).__name__ not in _SHARED_CLASSES:
        return []
    gate = getattr(shared, "expert_gate", None)
    return [shared.gate_up_proj, shared.down_proj, *(() if gate is None else (gate,))]


def _weights_of(shared: Any) -> SharedExpert:
    gate_up, down, *gate = (layer.quant_method.dense(layer) for layer in projections(shared))
    return SharedExpert(gate_up, down, gate[0] if gate else None)


def _shared_divisor(runner: Any) -> float:
    """DeepSeek keeps fp16 from overflowing by dividing the shared expert, and not multiplying the routed ones."""
    if runner.shared_experts is None:
        return 1.0
    ones = torch.ones(2, dtype=runner.moe_config.in_dtype, device="cpu")
    shared, _ = runner._maybe_apply_routed_scale_to_output(*ones)
    return 1.0 if shared == 1 else runner.routed_scaling_factor


def _is_watched(router: Any) -> bool:
    """Tell whether vLLM must see the chosen experts: to balance their load, or to report them."""
    return any(each is not None for each in (router.eplb_state, router.capture_fn, router._routing_replay_out))
