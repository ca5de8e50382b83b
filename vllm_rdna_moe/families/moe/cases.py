"""The expert layer, the router and the MoE block, on random weights of the layer's shape."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import reference
from ...cards import Target
from ...core.checks import TORCH_TYPES, TYPE_NAMES
from ...core.execute import Bindings, execute
from ...core.family import Case, Result
from ...core.plan import Plan
from ...reference import synthetic
from ...settings import Settings
from ...weights.activation import activation
from ...weights.formats import FORMATS, UNQUANTISED, Dtype
from ...weights.parts import Part, shape_of_stacks
from ...weights.shapes import LayerShape, ceil_div, dense_shape, layer_shape
from ..linear.cases import random_matrix
from ..linear.op import pack_dense
from .cache import ExpertCache, HostExperts
from .cache_plan import Fetch, plan_cached_variant, plan_stream
from .decode import plan_route
from .op import Experts, Scores, SharedExpert, bind, bind_chosen, call_of, route
from .packing import PackedExperts, pack_layer
from .plan import plan_variant, variants
from .problem import Block, Call, Mode, Router, Shared
from .tiles import Decode, Variant

_EXPERTS = 2
_PAIRS = 96  # Of which one expert gets enough to fill the tallest tile and start another.
_DECODE_TOKENS = 2
_ROUTED_TOKENS = 5
_LOCAL_IDS = (1, 0, 1, 1, -1, 1, 1)
_ROUTER_TOLERANCE = 1e-5  # Its weights are fp32.
Weights = reference.Weights | reference.Stacks


@dataclass(frozen=True)
class ExpertsCase:
    """A layer of routed experts."""

    shape: LayerShape
    call: Call
    """Of any number of tokens."""
    mode: Mode
    cached: bool = False
    """Its experts lie in host memory."""

    @staticmethod
    def of(
        experts: Experts,
        dtype: torch.dtype,
        top_k: int,
        mode: Mode,
        global_experts: int | None = None,
        *,
        cached: bool = False,
    ) -> "ExpertsCase":
        return ExpertsCase(experts.shape, call_of(experts, 1, dtype, top_k, global_experts), mode, cached)

    def variants(self, target: Target) -> dict[Variant, Plan]:
        plans: dict[Variant, Plan] = {}
        for variant in variants(self.shape, self.call, self.mode, target):
            small = dataclasses.replace(
                self.call, tokens=self._tokens(variant), experts=_EXPERTS, global_experts=_EXPERTS
            )
            if self.cached and plans and not isinstance(variant, Decode):  # The first keeps its misses, on either path.
                staged = plan_cached_variant(self.shape, small, self.mode, variant, None, Fetch.STAGED)
                launches = plan_stream(self.shape, target).launches + staged.launches
                plans[variant] = dataclasses.replace(staged, launches=launches)
            else:
                plans[variant] = self.plan(small, variant)
        return plans

    def plan(self, call: Call, variant: Variant, block: Block | None = None) -> Plan:
        if self.cached:
            return plan_cached_variant(self.shape, call, self.mode, variant, block, Fetch.KEEP)
        return plan_variant(self.shape, call, self.mode, variant, block)

    def bind(self, x: Tensor, packed: PackedExperts, expert_map: Tensor | None, y: Tensor) -> Bindings:
        """A cached layer gets a new cache, whose one slot another layer holds. So one miss is kept, and one staged."""
        bindings = bind(x, packed, expert_map, y)
        if not self.cached:
            return bindings
        hosts = [HostExperts.of(each, x.device) for each in (packed.map(lambda tensor: tensor.flip(0)), packed)]
        return {**bindings, **ExpertCache.of_equal_layers(hosts, x.device, top_k=1, slots=1).bindings(1)}

    def run(self, variants: Mapping[Variant, Plan], device: torch.device) -> Iterator[Result]:
        tokens, top_k = self._tokens(None), self.call.top_k
        weights, packed, x = self.random_layer(tokens, device)
        topk_weights, _ = synthetic.routing(tokens, top_k, top_k)
        topk_ids = _local_ids(tokens * top_k).view(tokens, top_k)
        expected = reference.experts(x.cpu(), weights, topk_weights, topk_ids, None, self.mode.weight_on_input)

        for variant, plan in variants.items():
            rows = self._tokens(variant)
            y = torch.full_like(x[:rows], torch.nan)
            chosen = bind_chosen(topk_weights[:rows].to(device), topk_ids[:rows].to(device))
            execute(plan, device, {**self.bind(x, packed, None, y), **chosen})
            yield Result(what=str(variant), found=y, expected=expected[:rows], allowed=self.tolerance(variant))

    def tolerance(self, variant: Variant) -> float:
        return reference.tolerance(TORCH_TYPES[self.call.dtype], self.mode.fp32_accum, variant.int8)

    def random_layer(self, tokens: int, device: torch.device) -> tuple[Weights, PackedExperts, Tensor]:
        """Return weights on the CPU, the same packed on the device, and an input there."""
        shape, parts = self.shape, _gguf_parts(self.shape)
        weights: Weights
        if parts:
            weights = synthetic.stacks(_EXPERTS, *parts, shape.activation, shape.biases)
        else:
            weights = self._random_weights(device)
        x = synthetic.activations(tokens, shape.hidden, TORCH_TYPES[self.call.dtype], device=device)
        return weights.to("cpu"), pack_layer(weights, device), x

    def _random_weights(self, device: torch.device) -> reference.Weights:
        shape, dtype = self.shape, TORCH_TYPES[self.call.dtype]
        full = synthetic.weights(
            experts=_EXPERTS,
            hidden=shape.hidden,
            intermediate=shape.intermediate,
            group_size=shape.gate_up.group,
            **shape.activation.arguments(),
            zeros=True,
            bias=True,
            w2_group_size=shape.down.group,
            format=shape.down.format,
            dtype=dtype,
            device=device,
        )
        return dataclasses.replace(
            full,
            w13_zeros=full.w13_zeros if shape.gate_up.has_zeros else None,
            w2_zeros=full.w2_zeros if shape.down.has_zeros else None,
            w13_bias=full.w13_bias if shape.gate_up.has_bias else None,
            w2_bias=full.w2_bias if shape.down.has_bias else None,
        )

    def _tokens(self, variant: Variant | None) -> int:
        return _DECODE_TOKENS if isinstance(variant, Decode) else ceil_div(_PAIRS, self.call.top_k)


@dataclass(frozen=True)
class RouterCase:
    """A router in a launch of its own."""

    router: Router
    logits_dtype: torch.dtype
    biased: bool = False

    @property
    def block(self) -> Block:
        return Block(self.router, TYPE_NAMES[self.logits_dtype], self.biased)

    def variants(self, target: Target) -> dict[Router, Plan]:
        return {self.router: plan_route(self.block, _ROUTED_TOKENS)}

    def run(self, variants: Mapping[Router, Plan], device: torch.device) -> Iterator[Result]:
        scores, chosen = self.random_scores(_ROUTED_TOKENS, device)
        yield Result(
            what=str(self.router),
            found=self._by_expert(*route(self.router, scores)),
            expected=self._by_expert(*chosen),
            allowed=_ROUTER_TOLERANCE,
        )

    def random_scores(self, tokens: int, device: torch.device) -> tuple[Scores, tuple[Tensor, Tensor]]:
        """Return scores on the device, and the reference's weights and ids for them."""
        experts = self.router.experts
        logits = synthetic.activations(tokens, experts, self.logits_dtype, seed=1)
        bias = synthetic.activations(1, experts, torch.float32, seed=2)[0] / 100 if self.biased else None
        chosen = reference.route(logits, *dataclasses.astuple(self.router)[1:], bias=bias)
        return Scores(logits.to(device), None if bias is None else bias.to(device)), chosen

    def _by_expert(self, weights: Tensor, ids: Tensor) -> Tensor:
        spread = torch.zeros(len(ids), self.router.experts + 1, dtype=torch.float64, device="cpu")
        return spread.scatter_add_(1, ids.cpu().long().clamp(0, self.router.experts), weights.cpu().double())


@dataclass(frozen=True)
class BlockCase:
    """The kernels that `moe_block` launches beside those of its two parts: decode, with the router fused in."""

    experts: ExpertsCase
    routing: RouterCase
    shared: Shared | None = None
    """A shared expert that is fused in too."""

    def variants(self, target: Target) -> dict[Variant, Plan]:
        shape, mode = self.experts.shape, self.experts.mode
        call = dataclasses.replace(self.experts.call, tokens=_DECODE_TOKENS)
        block = dataclasses.replace(self.routing.block, shared=self.shared)
        return {
            variant: self.experts.plan(call, variant, block)
            for variant in variants(shape, call, mode, target)
            if isinstance(variant, Decode)
        }

    def run(self, variants: Mapping[Variant, Plan], device: torch.device) -> Iterator[Result]:
        weights, packed, x = self.experts.random_layer(_DECODE_TOKENS, device)
        scores, chosen = self.routing.random_scores(_DECODE_TOKENS, device)
        expert_map, bindings = _local_ids(self.routing.router.experts), scores.bind()
        expected = reference.experts(x.cpu(), weights, *chosen, expert_map, self.experts.mode.weight_on_input)
        if shared := self.shared:
            gate_up, down = random_matrix(shared.gate_up), random_matrix(shared.down)
            gate = random_matrix(shared.gate) if shared.gate else None
            expected += reference.shared_expert(x.cpu(), gate_up, down, gate)
            on_device = (pack_dense(part, device) for part in (gate_up, down, gate) if part is not None)
            bindings = {**bindings, **SharedExpert(*on_device).bind()}

        for variant, plan in variants.items():
            y = torch.full_like(x, torch.nan)
            execute(plan, device, {**self.experts.bind(x, packed, expert_map.to(device), y), **bindings})
            allowed = self.experts.tolerance(variant)
            yield Result(what=f"the MoE block in {variant}", found=y, expected=expected, allowed=allowed)


def _gguf_parts(shape: LayerShape) -> tuple[Part, Part, Part] | None:
    """Return a gate, an up and a down of which `pack_stacks` makes this shape, if there are any."""
    if not shape.activation.gated or any(each.is_packed and not each.in_blocks for each in (shape.gate_up, shape.down)):
        return None
    gate, up = (Part.like(shape.gate_up, shape.intermediate, shape.hidden, odd=odd) for odd in (False, True))
    down = Part.like(shape.down, shape.hidden, shape.intermediate)
    return (gate, up, down) if shape_of_stacks(gate, up, down, shape.activation, shape.biases) == shape else None


def _local_ids(count: int) -> Tensor:
    return torch.tensor(_LOCAL_IDS, dtype=torch.int32, device="cpu").repeat(count)[:count]


def samples(asked: Settings) -> dict[str, dict[str, Case]]:
    hidden, intermediate, router = 512, 256, Router(experts=8, top_k=2)

    def experts(
        mode: Mode, format: str = "int4", group: int = 128, zeros: bool = False, dtype: Dtype = "fp16"
    ) -> ExpertsCase:
        group = (format in FORMATS and FORMATS[format].group) or group
        shape = layer_shape(hidden, intermediate, activation("silu"), (group, group), (zeros, zeros), format=format)
        call = Call(tokens=1, top_k=router.top_k, experts=router.experts, global_experts=router.experts, dtype=dtype)
        return ExpertsCase(shape, call, mode)

    def int4(fp32_accum: bool, int8: bool) -> dict[str, Case]:
        title = f"{'W4A8' if int8 else 'W4A16'} with the {'fp32' if fp32_accum else 'CAS'} epilogue"
        return {title: experts(Mode(fp32_accum=fp32_accum, int8="prefill" if int8 else "never"))}

    def from_gguf(gate_up: str, down: str) -> dict[str, Case]:
        gate = Part.whole(gate_up, intermediate, hidden)
        shape = shape_of_stacks(gate, gate, Part.whole(down, hidden, intermediate), activation("silu"))
        title = f"GGUF's {gate_up.upper()} with down in {down.upper()}"
        return {title: dataclasses.replace(experts(Mode()), shape=shape)}

    block = BlockCase(experts(Mode()), RouterCase(router, torch.float16))
    shared = Shared(
        gate_up=dense_shape(2 * intermediate, hidden, "fp16"),
        down=dense_shape(hidden, intermediate, "fp16"),
        gate=dense_shape(1, hidden, "fp16"),
    )
    in_groups = Router(experts=128, top_k=8, scoring="sigmoid", groups=8, top_groups=4)
    return {
        "experts": {
            **({"from host memory": dataclasses.replace(experts(Mode()), cached=True)} if asked.expert_cache else {}),
            **int4(fp32_accum=asked.fp32_accum, int8=asked.int8_activations),
            **int4(fp32_accum=True, int8=False),
            **int4(fp32_accum=False, int8=False),
            **int4(fp32_accum=True, int8=True),
            "int4 in groups of 32 with zero points, bf16": experts(Mode(), group=32, zeros=True, dtype="bf16"),
            **{format: experts(Mode(), format) for format in FORMATS if format != "int4"},
            **{format: experts(Mode(), format, dtype=format) for format in UNQUANTISED},
            **from_gguf("q4_k", down="q6_k"),
            **from_gguf("iq3_xxs", down="iq4_xs"),
        },
        "router": {
            "softmax": RouterCase(Router(experts=128, top_k=8), torch.float16),
            "sigmoid with a bias, in groups": RouterCase(in_groups, torch.float32, biased=True),
            "the whole block": block,
            "the whole block with a shared expert": dataclasses.replace(block, shared=shared),
        },
    }
