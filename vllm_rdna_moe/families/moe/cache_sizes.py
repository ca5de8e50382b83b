"""How a size is divided among the pools of the expert cache, and what the cache then takes. It needs no torch.

Layers whose experts have the same size share a pool of slots, each of which keeps a recent expert. A GGUF file's layers
differ in their types, and so make several pools. All of them share the two staging buffers:

    | slots of one pool | slots of the next | staging for even layers | staging for odd layers |

A staging buffer has a row for each of a layer's experts. It takes those that a call needs but the cache does not keep.
The card has this twice: for the experts' w13, and for their w2.
"""

import bisect
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ...cards import GIB
from ...settings import EXPERT_CACHE, CacheSize, SettingError
from ...weights.shapes import LayerShape

STAGING_BUFFERS = 2  # One layer computes while the next is copied.
PREFILL_TOKENS = 8192
"""The chunk of a prompt, unless the user sets one. Each chunk copies all absent experts once.

By a V620's published rates, computing outlasts that copy from about 1,500 tokens for Qwen3.6 with half of its experts
cached, and from 3,500 for Flash-Next with a quarter. A link of eight lanes needs twice as many.
"""
_SHARES = 2**20  # That the search tells apart.


@dataclass(frozen=True, kw_only=True)
class CachedLayer:
    """One rank's part of a layer of experts. Equal ones share a pool."""

    experts: int
    top_k: int
    w13_bytes: int
    w2_bytes: int
    """Of one packed expert, as is the above."""

    @staticmethod
    def of(shape: LayerShape, *, experts: int, top_k: int) -> "CachedLayer":
        shape = shape.self_contained()
        return CachedLayer(experts=experts, top_k=top_k, w13_bytes=shape.gate_up.nbytes, w2_bytes=shape.down.nbytes)

    @property
    def row_bytes(self) -> tuple[int, int]:
        return self.w13_bytes, self.w2_bytes

    @property
    def expert_bytes(self) -> int:
        return self.w13_bytes + self.w2_bytes


@dataclass(frozen=True, kw_only=True)
class PoolSize:
    """The pool of some equal layers."""

    layer: CachedLayer
    layers: int
    slots: int

    @property
    def experts(self) -> int:
        return self.layers * self.layer.experts

    @property
    def stages(self) -> bool:
        """A pool that holds every expert stages none."""
        return self.slots < self.experts


@dataclass(frozen=True)
class Sizes:
    """The cache of one card."""

    pools: tuple[PoolSize, ...]

    @property
    def staging_bytes(self) -> tuple[int, int]:
        """Of one buffer, for w13 and for w2. Kernels count in a pool's own rows, so several pools need one to spare."""
        layers = [pool.layer for pool in self.pools if pool.stages]
        spare = len(layers) > 1
        return (
            max(((layer.experts + spare) * layer.w13_bytes for layer in layers), default=0),
            max(((layer.experts + spare) * layer.w2_bytes for layer in layers), default=0),
        )

    @property
    def slot_bytes(self) -> int:
        return sum(pool.slots * pool.layer.expert_bytes for pool in self.pools)

    @property
    def card_bytes(self) -> int:
        return self.slot_bytes + STAGING_BUFFERS * sum(self.staging_bytes)

    @property
    def host_bytes(self) -> int:
        """Pinned and locked: every expert, whether cached or not."""
        return sum(pool.experts * pool.layer.expert_bytes for pool in self.pools)

    @property
    def share(self) -> float:
        """Of the experts' bytes that the slots hold."""
        return self.slot_bytes / self.host_bytes


def divide(size: CacheSize, layers: Iterable[CachedLayer]) -> Sizes:
    """Give each pool the same share of its experts, or raise `SettingError` if the size is too small to work."""
    counts = Counter(layers)
    least = _with_share(counts, 0)
    if size.unit == "%":
        if size.amount >= _least_percent(counts):
            return _with_share(counts, size.amount / 100)
    elif size.amount * GIB >= least.card_bytes:
        too_large = bisect.bisect(
            range(_SHARES + 1), size.amount * GIB, key=lambda share: _with_share(counts, share / _SHARES).card_bytes
        )
        return _with_share(counts, (too_large - 1) / _SHARES)
    raise SettingError(
        f"{EXPERT_CACHE}={size} is too small for this model: it must be at least "
        f"{CacheSize(_rounded_up(least.card_bytes / GIB), 'GiB')} (GiB) or {CacheSize(_least_percent(counts), '%')}, "
        "which holds one token's experts, and two layers' as they are copied"
    )


def smallest(layers: Iterable[CachedLayer]) -> Sizes:
    """Return the least that works."""
    return _with_share(Counter(layers), 0)


def _with_share(counts: Counter[CachedLayer], share: float) -> Sizes:
    """Hold the largest layers whole, where that takes no more of the card than staging buffers of their size would."""
    largest_first = sorted(counts, key=lambda layer: layer.experts * layer.expert_bytes, reverse=True)

    def pool(layer: CachedLayer, is_whole: bool) -> PoolSize:
        experts = counts[layer] * layer.experts
        slots = max(_fewest_slots(layer), math.floor(share * experts + 1e-6))
        return PoolSize(layer=layer, layers=counts[layer], slots=experts if is_whole else slots)

    choices = (
        Sizes(tuple(pool(layer, layer in largest_first[:whole]) for layer in counts))
        for whole in range(len(counts), -1, -1)
    )
    return min(choices, key=lambda sizes: sizes.card_bytes)


def _fewest_slots(layer: CachedLayer) -> int:
    return min(layer.top_k, layer.experts)


def _least_percent(counts: Counter[CachedLayer]) -> float:
    fewest = sum(_fewest_slots(layer) * layer.expert_bytes for layer in counts)
    return _rounded_up(100 * fewest / _with_share(counts, 1).host_bytes)


def _rounded_up(value: float) -> float:
    """To three significant digits, so that a user can type it."""
    digits = 2 - math.floor(math.log10(value))
    return round(math.ceil(value * 10**digits) / 10**digits, digits)
