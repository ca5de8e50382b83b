"""What vLLM and the plugin would make of a launch, and the memory that it would take, told without reading a weight.

`dry_run` and `configure` load vLLM, so call them through `machine.isolated`.
"""

import logging
import math
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .. import settings
from ..cards import GIB
from ..families.moe import cache_sizes
from ..families.moe.cache_sizes import Sizes
from ..settings import EXPERT_CACHE, CacheSize, SettingError
from . import demo_model, logs
from .console import UserError
from .recipe import Launch

if TYPE_CHECKING:
    from .dry_model import DryModel

# What a card needs beside weights and cache. These are estimates, generous so that a first start does not fail.
_WORKING_BYTES = 2 * GIB
_COLLECTIVE_BYTES = GIB // 2
_USUAL_CHUNK = 2048  # The tokens of a step that the two above allow for.
_BYTES_A_FURTHER_TOKEN = 192 << 10  # Flash-Next's: 100 KiB of its experts' scratch, and four copies of its streams.
_WORKER_HOST_BYTES = 2 * GIB  # For the process that drives a card.
# The share of Flash-Next's experts that is cached, and the hit rate that is published for it.
_HIT_RATES = {0: 0, 1 / 8: 0.67, 1 / 4: 0.81, 0.64: 0.98, 1: 1}
_CONTEXT_STEP = 1024
_SEE_LOGS = ". Please check the logs"  # What vLLM says of a model whose code cannot be imported.
_import_errors: list[logging.LogRecord] = []  # What it logged of that, since `configure` was last called.


class Refusal(UserError):
    """vLLM, or the plugin, would not start with these flags and this model."""


class BuildRefusal(Refusal):
    """vLLM takes the flags and the model's config, but building its layers fails."""


class CacheRefusal(Refusal):
    """The model can be built, but not served from an expert cache of this size."""


@dataclass(frozen=True)
class Fit:
    """A model on its fullest card."""

    weight_bytes: int
    usable_bytes: int
    """For the weights and the cache."""
    asked: int
    """The context that was asked for, in tokens."""
    longest: int
    """As much of it as fits."""
    cache_bytes: int
    """For one request of the length asked for."""
    held: str = "weights"
    """What `weight_bytes` counts."""

    def __str__(self) -> str:
        return (
            f"the {self.held} take {gib(self.weight_bytes)} and {self.asked:,} tokens of context "
            f"{gib(self.cache_bytes)}, of an estimated {gib(self.usable_bytes)} that are usable"
        )


@dataclass(frozen=True)
class DryRun:
    config: Any
    """vLLM's `VllmConfig`."""
    model: "DryModel"
    expert_caches: tuple[Sizes, ...] = ()
    """Of a card of each pipeline stage, if the experts lie in host memory."""

    def with_expert_cache(self, size: CacheSize | None) -> "DryRun":
        """Return the same run with a cache of this size on each card, or raise CacheRefusal."""
        if size is None:
            return self
        if self.model.no_cache:
            raise CacheRefusal(f"{EXPERT_CACHE} is set, but {self.model.no_cache}")
        try:
            caches = tuple(cache_sizes.divide(size, stage.cached_layers) for stage in self.model.stages)
        except SettingError as error:
            raise CacheRefusal(str(error)) from None
        return replace(self, model=self.model.under_expert_cache(), expert_caches=caches)

    @property
    def cards(self) -> int:
        return self.config.parallel_config.world_size_across_dp

    @property
    def cards_a_stage(self) -> int:
        return self.cards // self.config.parallel_config.pipeline_parallel_size

    @property
    def movable_bytes(self) -> int:
        """The weights of one card that --cpu-offload-gb can move, which are those inside the decoder layers."""
        in_layers = sum(kind.weight_bytes for kind in self.model.kinds if kind.name not in ("lm_head", "embedding"))
        return in_layers // self.config.parallel_config.pipeline_parallel_size

    @property
    def offloaded_bytes(self) -> int:
        return min(int(self.config.offload_config.uva.cpu_offload_gb * GIB), self.movable_bytes)

    @property
    def weight_bytes(self) -> int:
        """What stays on the fullest card, with its expert cache."""
        if self.expert_caches:
            stages = zip(self.model.stages, self.expert_caches, strict=True)
            return max(stage.other_bytes + cache.card_bytes for stage, cache in stages)
        return self.model.weight_bytes - self.offloaded_bytes

    @property
    def working_bytes(self) -> int:
        chunk = self.config.scheduler_config.max_num_batched_tokens if self.expert_caches else _USUAL_CHUNK
        further = max(chunk - _USUAL_CHUNK, 0)
        return _WORKING_BYTES + _COLLECTIVE_BYTES * (self.cards > 1) + further * _BYTES_A_FURTHER_TOKEN

    @property
    def host_expert_bytes(self) -> int:
        """The experts that all cards together keep in host memory."""
        return sum(cache.host_bytes for cache in self.expert_caches) * self.cards_a_stage

    @property
    def cached_share(self) -> float:
        """Of those, what the cards hold at any time."""
        cached = sum(cache.share * cache.host_bytes for cache in self.expert_caches) * self.cards_a_stage
        return cached / self.host_expert_bytes

    @property
    def hit_rate(self) -> float:
        """An estimate of how often a chosen expert is on the card."""
        import numpy as np

        share = self.cached_share if self.expert_caches else 1
        return float(np.interp(share, list(_HIT_RATES), list(_HIT_RATES.values())))

    @property
    def table_bytes(self) -> int:
        """The n-gram tables, if they are pinned in host memory."""
        return self.model.table_bytes * self.config.parallel_config.tensor_parallel_size

    @property
    def host_bytes(self) -> int:
        """All else that is kept in host memory: experts, offloaded weights and offloaded cache."""
        cache = int((self.config.cache_config.kv_offloading_size or 0) * GIB)
        return self.host_expert_bytes + self.offloaded_bytes * self.cards + cache

    @property
    def host_working_bytes(self) -> int:
        """Under the expert cache, where a model may take nearly all, the API process and a layer in transit count."""
        layers = [pool.layer for cache in self.expert_caches for pool in cache.pools]
        in_transit = max((layer.experts * layer.expert_bytes for layer in layers), default=0)
        return (_WORKER_HOST_BYTES + in_transit) * self.cards + _WORKER_HOST_BYTES * bool(layers)

    def cache_bytes(self, tokens: int) -> int:
        """Return the cache that one request of this length takes on the fullest card."""
        fewer = self.config.model_config.max_model_len - tokens
        return self.model.kv_bytes_per_request - fewer * self.model.kv_bytes_per_token

    def fit(self, budget_bytes: int, free_bytes: int) -> Fit:
        """Fit into what vLLM may take of a card. A cache of a given size is bound only by what is free."""
        usable = max(budget_bytes - self.working_bytes, 0)
        if fixed := self.config.cache_config.kv_cache_memory_bytes:
            usable = min(self.weight_bytes + fixed, free_bytes)
        room, per_token = usable - self.weight_bytes, self.model.kv_bytes_per_token
        longest = asked = self.config.model_config.max_model_len
        if (lacking := self.cache_bytes(asked) - room) > 0:
            longest -= math.ceil(lacking / per_token) if per_token else asked
            longest = max(longest // _CONTEXT_STEP * _CONTEXT_STEP, 0) if room > 0 else 0
        return Fit(
            weight_bytes=self.weight_bytes,
            usable_bytes=usable,
            asked=asked,
            longest=longest,
            cache_bytes=self.cache_bytes(asked),
            held="weights and expert cache" if self.expert_caches else "weights",
        )


def gib(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB / 10 else f"{math.ceil(count / 2**20)} MiB"


def dry_run(launch: Launch) -> DryRun:
    """Build the model as the server would, but with no memory behind it. Raise Refusal if it would not start."""
    config = configure(launch)
    from .dry_model import build

    model = build(config)
    if model.refusal:
        raise BuildRefusal(_with_logged_cause(model.refusal))
    return DryRun(config, model).with_expert_cache(expert_cache_of(launch))


def expert_cache_of(launch: Launch) -> CacheSize | None:
    return settings.read({**os.environ, **launch.variables}).expert_cache


def configure(launch: Launch, flags_alone: bool = False) -> Any:
    """Take a launch through vLLM's parser and, unless `flags_alone`, its checks of the flags against the model."""
    logging.disable(logging.WARNING)  # vLLM warns of every optional library that it lacks.
    from . import arguments

    _import_errors.clear()
    # A filter, because vLLM drops a handler whenever it sets its logging up again.
    registry = logging.getLogger("vllm.model_executor.models.registry")
    registry.filters = [_import_errors.append]  # type: ignore[list-item]
    try:
        check = arguments.parse if flags_alone else arguments.engine_config
        return check(demo_model.locate(launch.model), launch.arguments)
    except Exception as error:  # vLLM refuses with a dozen types of exception.
        raise Refusal(_with_logged_cause(_gist(error))) from None


def _with_logged_cause(refusal: str) -> str:
    logged = [each.exc_info[1] for each in _import_errors if each.exc_info]
    if logged and _SEE_LOGS in refusal:
        return f"{refusal.partition(_SEE_LOGS)[0]}: {logs.cause(f'{type(logged[-1]).__name__}: {logged[-1]}')}"
    return refusal


def _gist(error: Exception) -> str:
    faults = [fault["msg"] for fault in error.errors()] if hasattr(error, "errors") else [str(error) or repr(error)]
    return " ".join("; ".join(faults).removeprefix("Value error, ").split())[:500]
