"""The MoE layer's ops: `fused_experts` for the routed experts, `route` for the router, and `moe_block` for both.

Only the first is a custom op. vLLM calls the others from within its own, which tracing does not enter.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ...core.checks import FLOATS, HALVES, TYPE_NAMES, check_in_place, check_tensor, require_tensors
from ...core.execute import NAMESPACE, Bindings, execute, with_aligned_rows
from ...core.plan import Plan
from ...runtime import device_for
from ...weights import limits
from ..linear.op import Dense, check_weights
from .cache import CachedExperts
from .cache_plan import plan_cached
from .decode import plan_route
from .packing import PackedExperts
from .plan import plan
from .problem import Block, Call, Int8, Mode, Router, Shared
from .tiles import Decode, choose, tokens_per_pass

Experts = PackedExperts | CachedExperts
_IDS = (torch.int32, torch.int64, torch.uint32)


def fused_experts(
    x: Tensor,
    experts: PackedExperts,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    fp32_accum: bool | None = None,
    int8_activations: bool | None = None,
    *,
    apply_router_weight_on_input: bool = False,
) -> Tensor:
    """Return the weighted sum of each token's experts, shaped and typed as `x`. CPU tensors run on the emulator.

    Args:
        x: fp16 or bf16 [tokens, hidden]. It is never written.
        experts: from `pack_experts`.
        topk_weights: [tokens, top_k].
        topk_ids: [tokens, top_k]. An id of -1, or any other that is out of range, adds nothing.
        expert_map: [global experts], each one's local index or -1.
        fp32_accum: the fp32-scratch epilogue, else CAS-64. None: as the environment was at import.
        int8_activations: W4A8 at every size, else W4A16. None: as the environment was at import.
        apply_router_weight_on_input: weigh each expert's input instead of its output.
    """
    if not isinstance(apply_router_weight_on_input, bool):
        raise TypeError(f"apply_router_weight_on_input must be True or False, not {apply_router_weight_on_input!r}")
    mode = Mode.resolve(fp32_accum, int8_activations, apply_router_weight_on_input)
    return run_experts(x, experts, topk_weights, topk_ids, expert_map, mode)


def run_experts(
    x: Tensor, experts: Experts, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None, mode: Mode
) -> Tensor:
    """As `fused_experts`, with the mode settled."""
    if isinstance(experts, CachedExperts):  # A cache's state is no argument that a custom op can take.
        return _run_chosen(x, experts, topk_weights, topk_ids, expert_map, mode)
    if not isinstance(experts, PackedExperts):
        raise TypeError(f"experts must come from pack_experts, not be a {type(experts).__name__}")
    require_tensors(x=x, topk_weights=topk_weights, topk_ids=topk_ids)
    require_tensors(True, expert_map=expert_map)
    return _fused_experts(
        x=x,
        w13=experts.w13,
        w2=experts.w2,
        terms=experts.terms,
        topk_weights=topk_weights,
        topk_ids=topk_ids,
        expert_map=expert_map,
        shape_text=experts.shape_text,
        fp32_accum=mode.fp32_accum,
        int8=mode.int8,
        batch_invariant=mode.batch_invariant,
        matrix=mode.matrix,
        weight_on_input=mode.weight_on_input,
    )


def bind(x: Tensor, experts: Experts, expert_map: Tensor | None, y: Tensor) -> Bindings:
    """Return what a layer's plan refers to by name, but for its routing. vLLM's tensors are used as they are."""
    x, w13 = with_aligned_rows(x), experts.w13
    if expert_map is not None and expert_map.dtype != torch.int32:
        expert_map = expert_map.clamp(-1, len(w13)).int()
    return {
        "x": x,
        "x_stride": x.stride(0),
        "y": y,
        "w13": w13,
        "w2": experts.w2,
        "terms": experts.terms,
        "experts": len(w13),
        "expert_map": None if expert_map is None else expert_map.contiguous(),
        "global_experts": len(w13 if expert_map is None else expert_map),
    }


def bind_chosen(topk_weights: Tensor, topk_ids: Tensor) -> Bindings:
    """Return the routing of a plan whose experts are chosen already."""
    weights, ids = topk_weights.float().contiguous(), topk_ids.contiguous()
    return {"topk_weights": weights, "topk_ids": ids, "id_words": ids.element_size() // 4}


def check_layer(x: Tensor, experts: Experts, expert_map: Tensor | None) -> None:
    """Check what tracing can."""
    w13, w2, terms, shape, device = experts.w13, experts.w2, experts.terms, experts.shape, experts.w13.device
    check_tensor("experts.w13", w13, [torch.uint8], ["experts", shape.gate_up.nbytes], device)
    rows = w13.shape[0] if isinstance(experts, PackedExperts) else "rows of the cache"
    check_tensor("experts.w2", w2, [torch.uint8], [rows, shape.down.nbytes], device)
    if shape.terms_bytes:
        if terms is None:
            raise ValueError(f"{shape.down.format} experts need their terms")
        check_tensor("experts.terms", terms, [torch.uint8], [w13.shape[0], shape.terms_bytes], device)
    check_tensor("x", x, HALVES, ["tokens", shape.hidden], device)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, _IDS[:2], ["global experts"], device)


def run_in_passes(
    x: Tensor,
    experts: Experts,
    expert_map: Tensor | None,
    top_k: int,
    mode: Mode,
    routing_of: Callable[[slice], Bindings],
    block: Block | None = None,
) -> Tensor:
    """Return the output of a layer that `check_layer` has passed. `routing_of` binds the rest, for some tokens."""
    shape, tokens = experts.shape, len(x)
    for name in ("w13", "w2", "terms"):
        if (tensor := getattr(experts, name)) is not None:
            check_in_place(f"experts.{name}", tensor)
    global_experts = experts.count if expert_map is None else len(expert_map)
    limits.check_range("the number of tokens in x", tokens, 0, limits.MAX_TOKENS)
    limits.check_range("the length of expert_map", global_experts, 1, 2**31 - 1)
    target = device_for(x.device).target

    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if tokens == 0:
        return y
    call = call_of(experts, tokens, x.dtype, top_k, global_experts)
    size = tokens_per_pass(shape, call)
    planner: Callable[..., Plan] = plan
    of_cache: Bindings = {}
    if isinstance(experts, CachedExperts):
        fetch = experts.cache.begin(experts.index, call, in_passes=size < tokens)
        planner = functools.partial(plan_cached, fetch=fetch)
        of_cache = {**experts.cache.bindings(experts.index), "global_experts": global_experts}
    for start in range(0, tokens, size):
        part, part_call = slice(start, start + size), dataclasses.replace(call, tokens=min(size, tokens - start))
        bindings = {**bind(x[part], experts, expert_map, y[part]), **routing_of(part), **of_cache}
        execute(planner(shape, part_call, mode, target, block), x.device, bindings)
    return y


def call_of(experts: Experts, tokens: int, dtype: torch.dtype, top_k: int, global_experts: int | None) -> Call:
    local = experts.count
    return Call(
        tokens=tokens,
        top_k=top_k,
        experts=local,
        global_experts=max(global_experts or local, local),
        dtype=TYPE_NAMES[dtype],
    )


def _check(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, expert_map: Tensor | None) -> None:
    check_layer(x, experts, expert_map)
    check_tensor("topk_ids", ids, _IDS, [x.shape[0], "top_k"], x.device)
    check_tensor("topk_weights", weights, FLOATS, ids.shape, x.device)


def _run_chosen(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, expert_map: Tensor | None, mode: Mode
) -> Tensor:
    _check(x, experts, weights, ids, expert_map)
    limits.check_range("top_k, the width of topk_ids,", top_k := ids.shape[1], 1, limits.MAX_TOP_K)
    return run_in_passes(x, experts, expert_map, top_k, mode, lambda part: bind_chosen(weights[part], ids[part]))


# The choice of kernel is made in here, where tracing cannot freeze it.
@torch.library.custom_op(f"{NAMESPACE}::fused_experts", mutates_args=())
def _fused_experts(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    terms: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    shape_text: str,
    fp32_accum: bool,
    int8: str,
    batch_invariant: bool,
    matrix: bool | None,
    weight_on_input: bool,
) -> Tensor:
    mode = Mode(
        fp32_accum=fp32_accum,
        int8=cast(Int8, int8),
        batch_invariant=batch_invariant,
        matrix=matrix,
        weight_on_input=weight_on_input,
    )
    return _run_chosen(x, PackedExperts(w13, w2, shape_text, terms), topk_weights, topk_ids, expert_map, mode)


@_fused_experts.register_fake
def _(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    terms: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    shape_text: str,
    *_: object,
) -> Tensor:
    _check(x, PackedExperts(w13, w2, shape_text, terms), weights, ids, expert_map)
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


@dataclass(frozen=True)
class Scores:
    """What a router chooses from."""

    logits: Tensor
    """[tokens, experts]."""
    bias: Tensor | None = None
    """fp32 [experts], added to the scores for the choice alone."""
    expert_scales: Tensor | None = None
    """fp32 [experts], by which the final weights are multiplied."""
    padding: Tensor | None = None
    """bool [tokens]. Such a token gets ids of -1."""

    def bind(self, tokens: slice = slice(None)) -> Bindings:
        logits = self.logits[tokens]
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        rest = {"score_bias": self.bias, "expert_scales": self.expert_scales}
        rest["padding"] = None if self.padding is None else self.padding[tokens]
        whole = {name: None if tensor is None else tensor.contiguous() for name, tensor in rest.items()}
        return {"logits": logits, "logits_stride": logits.stride(0), "id_words": 1, **whole}


@dataclass(frozen=True)
class SharedExpert:
    """down(silu(gate x) * up x), times the sigmoid of `gate` x if there is one."""

    gate_up: Dense
    down: Dense
    gate: Dense | None = None

    @property
    def shape(self) -> Shared:
        return Shared(self.gate_up.shape, self.down.shape, self.gate.shape if self.gate else None)

    def bind(self) -> Bindings:
        gate = self.gate.data if self.gate else None
        return {"shared_gate_up": self.gate_up.data, "shared_down": self.down.data, "shared_gate": gate}


def route(router: Router, scores: Scores) -> tuple[Tensor, Tensor]:
    """Return each token's fp32 weights and int32 ids, best first."""
    logits = scores.logits
    block = _block(router, scores, len(logits), logits.device)
    weights = logits.new_empty(len(logits), router.top_k, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    if len(logits):
        bindings = {**scores.bind(), "topk_weights": weights, "topk_ids": ids}
        execute(plan_route(block, len(logits)), logits.device, bindings)
    return weights, ids


def decodes(experts: Experts, tokens: int, top_k: int, global_experts: int, mode: Mode) -> bool:
    """Tell whether a batch takes the decode kernels, into which a shared expert can be fused."""
    call = call_of(experts, tokens, torch.float16, top_k, global_experts)
    return isinstance(choose(experts.shape, call, mode, device_for(experts.w13.device).target), Decode)


def moe_block(
    x: Tensor,
    experts: Experts,
    router: Router,
    scores: Scores,
    expert_map: Tensor | None,
    mode: Mode,
    shared: SharedExpert | None = None,
) -> Tensor:
    """Return the weighted sum of each token's experts, plus the shared one. That is two launches where it `decodes`."""
    check_layer(x, experts, expert_map)
    if (known := experts.count if expert_map is None else len(expert_map)) < router.experts:
        raise ValueError(f"the router chooses among {router.experts} experts, but the layer knows only {known}")
    if shared:
        _check_shared(shared, x.shape[1], x.device)
    block, fused = _block(router, scores, len(x), x.device, shared), shared.bind() if shared else {}
    return run_in_passes(x, experts, expert_map, router.top_k, mode, lambda part: {**scores.bind(part), **fused}, block)


def _block(
    router: Router, scores: Scores, tokens: int, device: torch.device, shared: SharedExpert | None = None
) -> Block:
    check_tensor("logits", scores.logits, FLOATS, [tokens, router.experts], device)
    limits.check_range("the number of tokens", tokens, 0, 2**31 // limits.MAX_TOP_K)
    for name, tensor in (("bias", scores.bias), ("expert_scales", scores.expert_scales)):
        if tensor is not None:
            check_tensor(name, tensor, [torch.float32], [router.experts], device)
    if scores.padding is not None:
        check_tensor("padding", scores.padding, [torch.bool], [tokens], device)
    return Block(router, TYPE_NAMES[scores.logits.dtype], scores.bias is not None, shared.shape if shared else None)


def _check_shared(shared: SharedExpert, hidden: int, device: torch.device) -> None:
    intermediate = shared.down.shape.inputs
    sizes = {"gate_up": (2 * intermediate, hidden), "down": (hidden, intermediate), "gate": (1, hidden)}
    for part, (outputs, inputs) in sizes.items():
        if dense := getattr(shared, part):
            name, shape = f"the shared expert's {part}", dense.shape
            if (shape.outputs, shape.inputs) != (outputs, inputs):
                raise ValueError(f"{name} must be {outputs} x {inputs}, not {shape.outputs} x {shape.inputs}")
            check_weights(name, dense.data, shape, device)
            check_in_place(name, dense.data)
