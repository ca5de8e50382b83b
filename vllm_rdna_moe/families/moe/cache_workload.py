"""`bench --op cache`: steps through many layers of experts, with a routing that is recorded or synthetic.

A round is one graph that is replayed several times, so the cache sees its steps as a cycle, and is warm when it is
timed. tools/cache_policy.py makes the recorded traces. A prefill is one evenly routed chunk, and runs without a graph,
since only then are its experts copied a layer ahead.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...cards import Target
from ...core.checks import dtype_name
from ...core.family import Arm, Round, Traffic, Unavailable, Work, Workload, some_of
from ...core.plan import Plan
from . import problem, workload
from .cache import ExpertCache, HostExperts
from .cache_plan import streams
from .cache_sizes import STAGING_BUFFERS
from .op import bind_chosen, run_experts, run_in_passes
from .packing import PackedExperts
from .problem import Mode
from .tiles import ALWAYS_DECODE_TOKENS

RECORDED = ("prose", "code", "chat")
PREFILL = "prefill"
RECORDED_EXPERTS = 32
RECORDED_STEPS, SYNTHETIC_STEPS = 256, 64
_LAYERS = 48  # As in Qwen3-30B and Flash-Next. With fewer, the two staging layers would outweigh what is compared.
_MODE = Mode(fp32_accum=True, int8="never", matrix=False)


def recorded(name: str) -> Tensor:
    """Return the demo model's choices on a text, as int32 [tokens, layers, top_k]."""
    with resources.files(__package__).joinpath("routing_traces.npz").open("rb") as file, np.load(file) as traces:
        return torch.from_numpy(traces[name]).int()


def synthetic(*, hits: float, each_step: int, experts: int, slots: int, layers: int) -> Tensor:
    """Return int32 [steps, layers, each_step] that hit at a set rate when repeated, in a cache of `slots` a layer.

    Hits take turns among some experts that fit the cache. Misses take turns among more than fit beside those, and each
    of them comes back less often, so it has been evicted by then. `each_step` is at most half of `slots`.
    """
    hot = max(each_step, math.floor(hits * slots)) if hits else 0
    cold = min(experts - hot, 2 * (slots - hot))
    steps, misses = SYNTHETIC_STEPS, 0
    if hits < 1:  # The misses go round a whole number of times, so that the last step leads into the first.
        misses_a_step = each_step * (1 - hits)
        misses = cold * math.ceil(steps * misses_a_step / cold)
        steps = round(misses / misses_a_step)
    uses = steps * each_step
    misses = min(misses, uses) if hits else uses

    generator, found = torch.Generator().manual_seed(0), []
    for layer in range(layers):
        missed = (torch.arange(uses + 1) * misses + layer * uses // layers) // uses  # Layers miss at different steps.
        is_miss, missed = missed.diff().bool(), missed[:-1]
        turn = torch.where(is_miss, hot + missed % max(cold, 1), (torch.arange(uses) - missed) % max(hot, 1))
        found.append(torch.randperm(experts, generator=generator)[turn].view(steps, each_step))
    return torch.stack(found, dim=1).int()


@dataclass(frozen=True, kw_only=True)
class Cache(Workload):
    """A preset's experts, all on one card. A recorded trace brings its own number of experts, layers and top-k."""

    layer: workload.Experts
    layers: int
    cached: int
    """The percentage of the experts that the slots hold."""
    trace: str | int
    """A recorded one, `PREFILL`, or a synthetic one's percentage of hits."""

    bench_defaults: ClassVar[Mapping[str, Sequence[Any]]] = {"trace": (100, 90, 0, *RECORDED), "tokens": (1,)}

    @classmethod
    def of(
        cls,
        model: str = "qwen3-30b",
        format: str = "int4",
        group: int | None = None,
        zero_points: bool = False,
        dtype: str = "float16",
        tp: int = 1,
        trace: str | int = 90,
        cached: int = 50,
        layers: int = _LAYERS,
    ) -> "Cache":
        layer = workload.Experts.of(
            model=model, format=format, group=group, zero_points=zero_points, dtype=dtype, tp=tp
        )
        if isinstance(trace, str) and trace != PREFILL:
            if trace not in RECORDED:
                raise ValueError(f"--trace {trace!r} is not {', '.join(RECORDED)}, {PREFILL} or a percentage of hits")
            _, recorded_layers, top_k = recorded(trace).shape
            layer, layers = replace(layer, experts=RECORDED_EXPERTS, top_k=top_k), min(layers, recorded_layers)
        found = cls(layer=replace(layer, global_experts=layer.experts), layers=layers, cached=cached, trace=trace)
        if found.slots < layer.top_k:
            raise ValueError(f"--cached {cached} of {layers} layers does not hold one token's experts")
        if found.offloaded < 1:
            raise ValueError(f"--cached {cached} of {layers} layers, with two more for staging, leaves none to offload")
        return found

    @property
    def slots(self) -> int:
        return self.layers * self.layer.experts * self.cached // 100

    @property
    def offloaded(self) -> int:
        """The layers that `--cpu-offload-gb` leaves in host memory, given at least the cache's memory on the card."""
        return self.layers - STAGING_BUFFERS - math.ceil(self.slots / self.layer.experts)

    @property
    def name(self) -> str:
        trace = self.trace if isinstance(self.trace, str) else f"{self.trace}% hits"
        return f"{self.layer.name}, {self.cached}% cached, {trace}"

    @property
    def description(self) -> str:
        layer = self.layer
        return (
            f"{layer.description}; top {layer.top_k} of {layer.experts} experts, {self.layers} layers; "
            f"the offload arm has {self.offloaded} of them in host memory"
        )

    @property
    def arms(self) -> Sequence[str]:
        return ("cache", "resident", "offload")

    def plans(self, tokens: int, routing: str, arm: Arm, target: Target) -> list[Plan]:
        """Return a resident layer's. The cache's own kernels load on its first call, which comes before any capture."""
        layer = self.layer
        if self.trace == PREFILL:
            if not streams(problem.Call(tokens, layer.top_k, layer.experts, layer.experts, dtype_name(layer.dtype))):
                raise Unavailable(f"--tokens {tokens} is too few for --trace {PREFILL}: try 2048,8192")
        elif tokens > ALWAYS_DECODE_TOKENS:
            raise Unavailable(f"a decode step has up to {ALWAYS_DECODE_TOKENS} tokens: for more, use --trace {PREFILL}")
        needed, held = 2 * tokens * layer.top_k, self.slots // self.layers
        if isinstance(self.trace, int) and held < needed:
            raise Unavailable(
                f"a set hit rate needs {needed} slots a layer for --tokens {tokens}, and {self.name} has {held}: "
                "raise --cached, or take a recorded --trace"
            )
        return layer.plans(tokens, "uniform", arm, target)

    def copies(self, where: torch.device, pool_bytes: int) -> "Copies":
        try:
            return Copies(self, where, pool_bytes)
        except torch.OutOfMemoryError:
            raise Unavailable(f"the card has no room for {self.name}: lower --layers or --cached") from None

    def steps(self, tokens: int) -> Tensor:
        """Return ids of [steps, layers, tokens, top_k]. A recorded step's tokens follow each other, as drafts do."""
        if self.trace == PREFILL:
            return torch.stack([self.layer.route(tokens, "uniform", seed).topk_ids for seed in range(self.layers)])[
                None
            ]
        if isinstance(self.trace, str):
            ids = recorded(self.trace)[:, : self.layers]
            steps = min(RECORDED_STEPS, len(ids) // tokens)
            return ids[-steps * tokens :].unflatten(0, (steps, tokens)).transpose(1, 2).contiguous()
        ids = synthetic(
            hits=self.trace / 100,
            each_step=tokens * self.layer.top_k,
            experts=self.layer.experts,
            slots=self.slots // self.layers,
            layers=self.layers,
        )
        return ids.unflatten(2, (tokens, self.layer.top_k))


@dataclass(frozen=True, kw_only=True)
class Call(workload.Call):
    layer: int


class Copies(workload.Copies):
    """The pool has its full size. Outside it, layers take turns on a few copies, too large for an L2 or L3 cache."""

    def __init__(self, cache: Cache, where: torch.device, pool_bytes: int) -> None:
        super().__init__(cache.layer, where, 2 * pool_bytes)
        self._cache = cache
        hosts = [HostExperts.of(packed, where) for packed in self._packed[: cache.layers]]
        in_turn = [hosts[index % self.count] for index in range(cache.layers)]
        self._cached = ExpertCache.of_equal_layers(in_turn, where, top_k=cache.layer.top_k, slots=cache.slots).layers
        self._pool = self._cached[0].pool
        self._in_place = [PackedExperts(*host.matrices(host.mapped), host.shape.to_text()) for host in hosts]

    def round(self, tokens: int, routing: str) -> Round:
        layer, x, ids = self.layer, self.activations(tokens), self._cache.steps(tokens).flatten(0, 1)
        weights = torch.full(ids.shape[1:], 1 / layer.top_k, device=self.where)
        calls = []
        for turn, (chosen, on_card) in enumerate(zip(ids, ids.to(self.where), strict=True)):
            index = turn % self._cache.layers
            routed = workload.Routed(
                topk_weights=weights,
                topk_ids=on_card,
                pairs=chosen.numel(),
                touched=chosen.unique().tolist(),
                copy=index % self.count,
            )
            calls.append(Call(x=x, routed=routed, layer=index))

        touched = fmean(len(call.routed.touched) for call in calls)
        work = Work(
            products=ids[0].numel() * layer.expert_weights,
            weights=touched * layer.expert_weights,
            weight_bytes=touched * layer.expert_bytes,
        )
        rows = some_of(torch.arange(tokens, device=self.where))
        return Round(
            calls=calls,
            work=work,
            rows=rows,
            expected=self.expected(calls[-1], rows),
            traffic=self._traffic,
            eager=self._cache.trace == PREFILL,
        )

    def run(self, call: Any, arm: Arm) -> Tensor:
        """vLLM offloads whole layers, which are read in place. Here they are the last, so that one is checked."""
        weights, ids = call.routed.topk_weights, call.routed.topk_ids
        if arm.cached:
            return run_experts(call.x, self._cached[call.layer], weights, ids, None, _MODE)
        if arm.offloaded and call.layer >= self._cache.layers - self._cache.offloaded:
            # To torch these experts are on the CPU, so `run_experts` would refuse them.
            experts = self._in_place[call.routed.copy]
            return run_in_passes(
                call.x, experts, None, ids.shape[1], _MODE, lambda part: bind_chosen(weights[part], ids[part])
            )
        return run_experts(call.x, self._packed[call.routed.copy], weights, ids, None, _MODE)

    def _traffic(self) -> Traffic:
        hits, misses, streamed = self._pool.counters.tolist()
        self._pool.counters.zero_()
        copied_bytes = (misses + streamed) * self._pool.size.layer.expert_bytes
        return Traffic(hits=hits, misses=misses, copied_bytes=copied_bytes)


WORKLOADS = {"cache": Cache}
