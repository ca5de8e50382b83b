"""The MoE block, for `bench` and `cost`.

`--op experts` is the routed layer, from `topk_ids` to the summed output. `--op block` starts at the router's gate, and
adds any shared expert.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import reference
from ...cards import Generation, Target
from ...core.checks import dtype_name
from ...core.family import ARMS, GGUF_TYPES, Arm, Legend, Round, Work, Workload, copy_count, some_of
from ...core.plan import Plan
from ...reference import synthetic
from ...runtime import device_for
from ...weights import limits
from ...weights.activation import activation
from ...weights.formats import BLOCK_FORMATS, FORMATS, RUN, UNQUANTISED
from ...weights.parts import Part, shape_of_stacks
from ...weights.shapes import PRESETS, DenseShape, LayerShape, dense_shape, layer_shape
from ..linear.op import in_place, linear
from ..linear.plan import plan_linear
from ..linear.tiles import LinearCall
from ..linear.workload import Storage
from . import problem, two_gemms
from .op import Scores, SharedExpert, decodes, moe_block, run_experts
from .packing import PackedExperts, pack_layer
from .plan import plan
from .problem import Mode, Router
from .tiles import Decode, choose, tokens_per_pass

_PEERS: dict[Generation, tuple[str, ...]] = {
    "rdna2": ("triton",),
    "rdna3": ("triton", "rdna3", "rdna3-int8"),
    "rdna4": ("triton",),
    "nvidia": ("triton", "marlin"),
}
_WITH_GATED_SHARED_EXPERT = ("flash-next-ep4", "qwen3.6-35b", "qwen3.5-122b")
_LIKE_GLM = ("glm-4.7-flash",)  # Sigmoid scores with a bias and a scale, and a shared expert with no gate.
_FEW_EXPERTS = 3
# What llama.cpp writes where a row is no multiple of a type's block. The other codebooks become IQ4_NL.
_FALLBACKS = {"q2_0": "q4_0", "q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


@dataclass(frozen=True, kw_only=True)
class Experts(Workload):
    """One rank's share of a preset, in one weight format."""

    model: str
    experts: int
    global_experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str
    group: int
    w2_group: int
    """Smaller than `group` where a tensor-parallel shard splits a group."""
    zero_points: bool
    dtype: str
    tensor_parallel: int
    format: str
    gemm_ops: bool
    """Count the layer as two calls of a single-GEMM op."""

    bench_defaults: ClassVar[Mapping[str, Sequence[Any]]] = {
        "model": ("flash-next-ep4", "qwen3-30b", "qwen3.6-35b"),
        "tokens": (1, 2, 3, 4, 8, 16, 32, 64, 128, 512, 2048, 8192),
    }
    report_arguments = "--model qwen3-30b --tokens 1,8,2048 --routing uniform"
    routings = ("uniform", "skewed")
    legend: ClassVar[Legend] = {"weight_memory": (".3f", "an expert's bytes on the card / in the checkpoint")}

    @classmethod
    def of(
        cls,
        model: str = "qwen3-30b",
        format: str = "int4",
        group: int | None = None,
        zero_points: bool = False,
        dtype: str | None = None,
        tp: int = 1,
        gemm_ops: bool = False,
    ) -> "Experts":
        dtype = dtype or ("bfloat16" if format == "bf16" else "float16")
        preset, group = PRESETS[model], Storage.of(format, group, zero_points).group
        multiple = RUN if format in GGUF_TYPES else (format in FORMATS and FORMATS[format].group) or limits.MULTIPLE
        if tp < 1 or preset.intermediate % (multiple * tp):
            raise ValueError(
                f"TP {tp} does not split {model}'s intermediate size of {preset.intermediate} "
                f"into multiples of {multiple}"
            )
        intermediate = preset.intermediate // tp
        w2_group = math.gcd(group, intermediate) if tp > 1 and group != -1 else group
        if gemm_ops and cls is not Experts:
            raise ValueError("--gemm-ops does not apply to --op block")
        if gemm_ops and (format != "int4" or intermediate % w2_group):
            raise ValueError("--gemm-ops takes whole groups of int4")
        return cls(
            model=model,
            experts=preset.experts,
            global_experts=preset.global_experts,
            top_k=preset.top_k,
            hidden=preset.hidden,
            intermediate=intermediate,
            activation=preset.activation,
            group=group,
            w2_group=w2_group,
            zero_points=zero_points,
            dtype=dtype,
            tensor_parallel=tp,
            format=format,
            gemm_ops=gemm_ops,
        )

    @property
    def name(self) -> str:
        return self.model if self.format == "int4" else f"{self.model} {self.format}"

    @property
    def description(self) -> str:
        shard = f", one rank of TP {self.tensor_parallel}" if self.tensor_parallel > 1 else ""
        parts = self.gguf_parts
        down = f" with down in {parts[2].format.upper()}" if parts and parts[2].format != parts[0].format else ""
        return f"{self.dtype}, {Storage(self.format, self.group, self.zero_points)}{down}{shard}"

    @property
    def gguf_parts(self) -> tuple[Part, Part, Part] | None:
        """An expert's gate, up and down, if the format is one of GGUF's types."""
        if not (asked := GGUF_TYPES.get(self.format)):
            return None

        def type_for(width: int) -> str:
            return _FALLBACKS.get(asked, "iq4_nl") if width % BLOCK_FORMATS[asked].block else asked

        gate = Part.whole(type_for(self.hidden), self.intermediate, self.hidden)
        down = Part.whole(type_for(self.intermediate * self.tensor_parallel), self.hidden, self.intermediate)
        return gate, gate, down

    @property
    def shape(self) -> LayerShape:
        if parts := self.gguf_parts:
            return shape_of_stacks(*parts, activation(self.activation))
        return layer_shape(
            hidden=self.hidden,
            intermediate=self.intermediate,
            activation=activation(self.activation),
            groups=(self.group, self.w2_group),
            zeros=(self.zero_points, self.zero_points),
            format=self.format,
        )

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate

    @property
    def expert_bytes(self) -> int:
        """An expert's size in a checkpoint."""
        if parts := self.gguf_parts:
            return sum(part.file_bytes for part in parts)
        gate_up = Storage(self.format, self.group, self.zero_points).nbytes(2 * self.intermediate, self.hidden)
        down = Storage(self.format, self.w2_group, self.zero_points).nbytes(self.hidden, self.intermediate)
        return gate_up + down

    @property
    def block(self) -> problem.Block | None:
        """What surrounds the routed experts."""
        return None

    @property
    def dense_shapes(self) -> list[DenseShape]:
        """The router's gate, then the shared expert's matrices."""
        if not (block := self.block):
            return []
        shared = (block.shared.gate_up, block.shared.down, block.shared.gate) if block.shared else ()
        return [dense_shape(self.global_experts, self.hidden, block.logits), *filter(None, shared)]

    @property
    def arms(self) -> Sequence[str]:
        arms = [name for name in ARMS if name.startswith("w4a" if self.format == "int4" else "ours")]
        return [name for name in arms if not (ARMS[name].matrix and self.format in UNQUANTISED)]

    def default_arms(self, generation: Generation) -> Sequence[str]:
        on_dots = [name for name in self.arms if not ARMS[name].matrix]
        on_matrix_unit = [name for name in self.arms if ARMS[name].matrix and not ARMS[name].cas]
        return on_dots if generation == "rdna2" else [*on_dots, *on_matrix_unit]

    def peers(self, generation: Generation) -> Sequence[str]:
        if self.format == "int4":
            return _PEERS[generation]
        if self.format in UNQUANTISED:
            return ("triton",)
        # With one of GGUF's types, each says why it cannot run.
        able = ("triton", "marlin") if self.format in ("int8", *GGUF_TYPES) else ("marlin",)
        return [peer for peer in _PEERS[generation] if peer in able]

    def plans(self, tokens: int, routing: str, arm: Arm, target: Target) -> list[Plan]:
        shape = self.shape
        call = problem.Call(tokens, self.top_k, self.experts, self.global_experts, dtype_name(self.dtype))
        if self.gemm_ops:
            return two_gemms.plans(shape, call, self.route(tokens, routing, seed=0).topk_ids, arm, target)

        block, mode, dense = self.block, _mode(arm), self.dense_plans(tokens, target)
        if block and isinstance(choose(shape, call, mode, target), Decode):
            dense = dense[:1]  # The shared expert is fused into the routed ones' launches.
        elif block:
            block = replace(block, shared=None)
        size = tokens_per_pass(shape, call)
        passes = (replace(call, tokens=min(size, tokens - start)) for start in range(0, tokens, size))
        return [*(plan(shape, each, mode, target, block) for each in passes), *filter(None, dense)]

    def dense_plans(self, tokens: int, target: Target) -> list[Plan | None]:
        """Return a plan for each of `dense_shapes`, or None where it goes to rocBLAS."""
        plans = []
        for index, shape in enumerate(self.dense_shapes):
            is_gate = index == 0 or shape.outputs == 1
            plans.append(plan_linear(shape, LinearCall(tokens, dtype_name(self.dtype), few_columns=is_gate), target))
        return plans

    def copies(self, where: torch.device, pool_bytes: int) -> "Copies":
        return Copies(self, where, pool_bytes)

    def own_figures(self, common: Mapping[str, Any], calls: Round, arm: Arm) -> dict[str, Any]:
        routed, shape = calls.calls[0].routed, self.shape
        int4_kernels = "W4A8" if arm.int8 else "W4A16"
        return {
            "kernels": int4_kernels if self.format == "int4" else self.format.upper(),
            "gemm_ops": self.gemm_ops,
            "pairs": routed.pairs,
            "experts_touched": len(routed.touched),
            "weight_memory": (shape.gate_up.nbytes + shape.down.nbytes + shape.terms_bytes) / self.expert_bytes,
        }

    def tolerance(self, dtype: torch.dtype, arm: Arm) -> float:
        # Between two single GEMMs values are rounded to 16 bits, as CAS rounds its partials.
        return super().tolerance(dtype, replace(arm, cas=True) if self.gemm_ops else arm)

    def weights(self, experts: int, where: torch.device) -> reference.Weights | reference.Stacks:
        if parts := self.gguf_parts:
            return synthetic.stacks(experts, *parts, activation(self.activation), device=where)
        drawn = synthetic.weights(
            experts=experts,
            hidden=self.hidden,
            intermediate=self.intermediate,
            group_size=self.group,
            zeros=self.zero_points,
            activation=self.activation,
            w2_group_size=self.w2_group,
            dtype=getattr(torch, self.dtype),
            device=where,
            format=self.format,
        )
        if drawn.w13_global_scale is not None:  # Marlin has one global scale for gate and up.
            drawn.w13_global_scale[:, 1:] = drawn.w13_global_scale[:, :1]
        return drawn

    def route(self, tokens: int, routing: str, seed: int) -> "Routed":
        """Draw a routing, on the CPU. The local experts are the first ones."""
        topk_weights, topk_ids = synthetic.routing(
            tokens, self.top_k, self.global_experts, self.experts, skewed=routing == "skewed", seed=seed
        )
        local = topk_ids[topk_ids < self.experts]
        return Routed(topk_weights, topk_ids, pairs=len(local), touched=local.unique().tolist())

    def rotation(self, tokens: int, routing: str, copies: int) -> list["Routed"]:
        """Draw routings until every copy is used up, renaming their experts so that no two calls share one."""
        shuffler = torch.Generator().manual_seed(0)
        draws = (self.route(tokens, routing, seed) for seed in itertools.count())
        found, routed = [], next(draws)
        for copy in range(copies):
            unused = torch.randperm(self.experts, generator=shuffler, dtype=torch.int32)
            while (count := len(routed.touched)) <= len(unused):
                taken, unused = unused[:count], unused[count:]
                names = torch.arange(self.global_experts, dtype=torch.int32)
                names[routed.touched] = taken
                found.append(replace(routed, topk_ids=names[routed.topk_ids], touched=taken.tolist(), copy=copy))
                routed = next(draws)
        return found


@dataclass(frozen=True, kw_only=True)
class Block(Experts):
    """The same experts with their router, and with the shared expert of a model that has one."""

    bench_defaults: ClassVar[Mapping[str, Sequence[Any]]] = {
        "model": ("qwen3-30b", "qwen3.6-35b"),
        "tokens": (1, 2, 3, 4, 8, 16, 64, 512, 2048),
    }
    report_arguments = "--model qwen3-30b --tokens 1,8 --routing uniform"
    streamed = (*Workload.streamed, "gate")
    legend: ClassVar[Legend] = {
        **Experts.legend,
        "valu_per_weight": (".2f", "vector instructions x 32 lanes / weights multiplied, dense ones included"),
        "valu_per_touched_weight": (".2f", "the same / distinct weights"),
        "weight_reads": (".3f", "weight bytes loaded / checkpoint bytes of the weights needed"),
    }

    @property
    def block(self) -> problem.Block:
        router, dtype = Router(self.global_experts, self.top_k), dtype_name(self.dtype)
        shared = problem.Shared(
            gate_up=dense_shape(2 * self.intermediate, self.hidden, dtype),
            down=dense_shape(self.hidden, self.intermediate, dtype),
        )
        if self.model in _LIKE_GLM:
            return problem.Block(replace(router, scoring="sigmoid", scale=1.8), dtype, biased=True, shared=shared)
        if self.model in _WITH_GATED_SHARED_EXPERT:
            return problem.Block(router, dtype, shared=replace(shared, gate=dense_shape(1, self.hidden, dtype)))
        return problem.Block(router, dtype)

    @property
    def description(self) -> str:
        shared = f", 16-bit shared expert of {self.intermediate}" if self.block.shared else ""
        return f"{super().description}, {self.block.router.scoring} router{shared}"


@dataclass(frozen=True)
class Routed:
    topk_weights: Tensor
    topk_ids: Tensor
    pairs: int
    """Token-expert pairs on local experts."""
    touched: list[int]
    """Local experts with at least one token."""
    copy: int = 0
    """Of the experts' weights."""


@dataclass(frozen=True)
class Call:
    x: Tensor
    routed: Routed
    """With a router, what it will choose."""
    dense: tuple[Tensor, ...] = ()
    """Its own copy of the 16-bit weights, in the order of `Experts.dense_shapes`."""


class Copies:
    """A layer's weights. All copies hold the same values.

    Counts do not depend on which weights an expert holds. So with no pool to fill only a few experts are made, and
    copied into the places that the routing touches. The other places are never read, and take no memory.
    """

    def __init__(self, layer: Experts, where: torch.device, pool_bytes: int) -> None:
        self.layer, self.where, self._is_timed = layer, where, pool_bytes > 0
        self.count = copy_count(pool_bytes, layer.experts * layer.expert_bytes)
        self.weights = layer.weights(layer.experts if self._is_timed else _FEW_EXPERTS, where)
        self.expert_map = synthetic.expert_map(layer.experts, layer.global_experts, device=where)
        first = pack_layer(self.weights, where)
        others = (first.map(Tensor.clone) for _ in range(1, self.count))
        self._packed = [first, *others]

        generator = torch.Generator(where).manual_seed(2)
        self._dense = []
        for shape in layer.dense_shapes:
            drawn = torch.randn(shape.outputs, shape.inputs, generator=generator, device=where)
            self._dense.append((drawn / shape.inputs**0.5).to(getattr(torch, layer.dtype)))
        is_biased = layer.block and layer.block.biased
        self.bias = torch.rand(layer.global_experts, generator=generator, device=where) / 16 if is_biased else None

    def round(self, tokens: int, routing: str) -> Round:
        layer = self.layer
        drawn = layer.rotation(tokens, routing, self.count) if self._is_timed else [layer.route(tokens, routing, 0)]
        x = self.activations(tokens)
        calls = [self.call(x, routed) for routed in drawn]
        rows = some_of((calls[-1].routed.topk_ids < layer.experts).any(dim=1).nonzero()[:, 0])

        # The emulator counts nothing of what goes to rocBLAS.
        plans = zip(self._dense, layer.dense_plans(tokens, device_for(self.where).target), strict=True)
        dense = sum(weights.numel() for weights, ours in plans if ours or self._is_timed)
        touched = fmean(len(routed.touched) for routed in drawn)
        work = Work(
            products=fmean(routed.pairs for routed in drawn) * layer.expert_weights + tokens * dense,
            weights=touched * layer.expert_weights + dense,
            weight_bytes=touched * layer.expert_bytes + 2 * dense,
        )
        return Round(calls=calls, work=work, rows=rows, expected=self.expected(calls[-1], rows))

    def activations(self, tokens: int) -> Tensor:
        generator, dtype = torch.Generator(self.where).manual_seed(1), getattr(torch, self.layer.dtype)
        return torch.randn(tokens, self.layer.hidden, generator=generator, dtype=dtype, device=self.where)

    def call(self, x: Tensor, routed: Routed) -> Call:
        """Put a routing on the device. With a router, an input that brings it about takes the place of `x`."""
        topk_weights, topk_ids = routed.topk_weights.to(self.where), routed.topk_ids.to(self.where)
        return Call(
            x=self._input_choosing(topk_ids) if self.layer.block else x,
            routed=replace(routed, topk_weights=topk_weights, topk_ids=topk_ids),
            dense=tuple(map(torch.clone, self._dense)),
        )

    def run(self, call: Call, arm: Arm) -> Tensor:
        routed, experts = call.routed, self._packed[call.routed.copy]
        spread = functools.partial(self._spread, touched=routed.touched)
        if self.layer.gemm_ops:
            assert isinstance(self.weights, reference.Weights)
            return two_gemms.run(call.x, self.weights, spread, routed.topk_weights, routed.topk_ids, arm)
        if not self._is_timed:
            experts = experts.map(spread)
        if block := self.layer.block:
            return self._run_block(call, experts, block.router, _mode(arm))
        return run_experts(call.x, experts, routed.topk_weights, routed.topk_ids, self.expert_map, _mode(arm))

    def expected(self, call: Call, rows: Tensor | slice) -> Tensor:
        x, topk_weights, topk_ids = call.x[rows], call.routed.topk_weights[rows], call.routed.topk_ids[rows]
        if block := self.layer.block:
            router, logits = block.router, reference.linear(x, call.dense[0])
            topk_weights, topk_ids = reference.route(
                logits, router.top_k, router.scoring, scale=router.scale, bias=self.bias
            )
        made = torch.where(topk_ids < self.layer.experts, topk_ids % self.weights.count, -1)
        y = reference.experts(x, self.weights, topk_weights, made)
        if shared := call.dense[1:]:
            gate_up, down, *gate = shared
            y += reference.shared_expert(x, gate_up, down, gate[0] if gate else None)
        return y

    def _run_block(self, call: Call, experts: PackedExperts, router: Router, mode: Mode) -> Tensor:
        """Make the calls that the plugin makes in a server."""
        project, x = functools.partial(linear, batch_invariant=False), call.x
        gate, *matrices = map(in_place, call.dense)
        shared = SharedExpert(*matrices) if matrices else None
        scores = Scores(project(x, gate, few_columns=True), self.bias)
        if not shared or decodes(experts, len(x), router.top_k, router.experts, mode):
            return moe_block(x, experts, router, scores, self.expert_map, mode, shared)
        gates, ups = project(x, shared.gate_up).chunk(2, dim=1)
        added = project(torch.nn.functional.silu(gates) * ups, shared.down)
        if shared.gate:
            added = added * project(x, shared.gate, few_columns=True).sigmoid()
        return moe_block(x, experts, router, scores, self.expert_map, mode).add_(added)

    def _spread(self, few: Tensor, touched: Sequence[int]) -> Tensor:
        experts = few.new_empty(self.layer.experts, *few.shape[1:])
        for expert in touched:
            experts[expert] = few[expert % len(few)]
        return experts

    @functools.cached_property
    def _gate_inverse(self) -> Tensor:
        gate = self._dense[0].double().cpu()
        return torch.linalg.solve(gate @ gate.T, gate).float().to(self.where)

    def _input_choosing(self, ids: Tensor) -> Tensor:
        """Return random rows for which the router chooses these experts, by so much that no rounding can matter."""
        gate = self._dense[0]
        x = synthetic.activations(len(ids), gate.shape[1], torch.float32, device=self.where, seed=int(ids.sum()))
        chosen = torch.linspace(0.48, 0.27, ids.shape[1], device=self.where).expand(ids.shape)
        logits = x.new_full((len(ids), len(gate)), -1).scatter_(1, ids.long(), chosen)
        return (x + (logits - x @ gate.float().T) @ self._gate_inverse).to(gate.dtype)


def _mode(arm: Arm) -> Mode:
    """An arm means the same whatever the environment says."""
    return Mode(fp32_accum=not arm.cas, int8="always" if arm.int8 else "never", matrix=arm.matrix)


WORKLOADS = {"experts": Experts, "block": Block}
