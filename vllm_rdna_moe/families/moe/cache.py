"""Experts in host memory, and the cache of them on the card, which cache_sizes.py draws.

A layer of the cache takes the place of `PackedExperts` in the ops of op.py. The host never learns what is cached: it
neither waits for the card nor decides what to copy, so a call can be part of a graph.
"""

import contextlib
import itertools
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...core.execute import Bindings, execute
from ...runtime import device_for
from ...weights.shapes import LayerShape, ceil_div
from .cache_plan import Fetch, keeps, plan_stream, streams
from .cache_sizes import STAGING_BUFFERS, CachedLayer, PoolSize, Sizes
from .packing import PackedExperts
from .problem import Call


@dataclass(frozen=True, eq=False)
class HostExperts:
    """A layer's packed experts, in pinned host memory of their exact size."""

    memory: Tensor = field(repr=False)
    """uint8: every expert's w13, and then every expert's w2."""
    mapped: Tensor = field(repr=False)
    """The same, for kernels alone: see `Device.map_host`."""
    shape: LayerShape

    @staticmethod
    def of(packed: PackedExperts, device: torch.device) -> "HostExperts":
        packed = packed.self_contained()
        # torch's own pinned memory is rounded up to a power of two.
        pages = mmap.mmap(-1, packed.nbytes, flags=mmap.MAP_PRIVATE)
        _advise(pages, mmap.MADV_DONTFORK)  # Else a fork write-protects the pages, and the driver maps them anew.
        _advise(pages, mmap.MADV_HUGEPAGE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        host = HostExperts(memory, device_for(device).map_host(memory), packed.shape)
        for rows, source in zip(host.matrices(memory), (packed.w13, packed.w2), strict=True):
            rows.copy_(source)
        _advise(pages, mmap.MADV_NOHUGEPAGE)  # The huge pages stay, and Linux does not move the others to merge them.
        return host

    @property
    def count(self) -> int:
        return len(self.memory) // (self.shape.gate_up.nbytes + self.shape.down.nbytes)

    def matrices(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return w13 and w2 within `memory` or `mapped`, with a row for each expert."""
        w13_bytes = self.count * self.shape.gate_up.nbytes
        return memory[:w13_bytes].view(self.count, -1), memory[w13_bytes:].view(self.count, -1)


def _advise(pages: mmap.mmap, advice: int) -> None:
    with contextlib.suppress(OSError):  # Linux can be built without huge pages.
        pages.madvise(advice)


class Pool:
    """The slots that some layers share, and the tables that say what they hold."""

    def __init__(self, size: PoolSize, hosts: Sequence[HostExperts]) -> None:
        layer = size.layer
        for host in hosts:
            held = (host.count, host.shape.gate_up.nbytes, host.shape.down.nbytes)
            if len(hosts) != size.layers or held != (layer.experts, *layer.row_bytes):
                raise ValueError(f"{size} cannot take {len(hosts)} layers of {host.count} experts of {host.shape}")
        self.size, self.hosts = size, tuple(hosts)

    def release(self) -> None:
        del self.w13, self.w2

    def fill(self, w13: Tensor, w2: Tensor) -> None:
        """Take rows that begin with the slots. Those start with an equal share of each layer's first experts."""
        size, layer = self.size, self.size.layer
        self.w13, self.w2 = w13, w2
        owners: list[int] = []
        for index, host in enumerate(self.hosts):
            share = len(range(index, size.slots, size.layers))
            for rows, source in zip((w13, w2), host.matrices(host.memory), strict=True):
                rows[len(owners) : len(owners) + share].copy_(source[:share])
            owners += range(index * layer.experts, index * layer.experts + share)
        slot_of = dict(zip(owners, range(size.slots), strict=True))

        def words(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device="cpu").to(w13.device)

        # The CacheTables of csrc/rocm/moe/cache_fetch.h. The clock starts late enough for any slot to be a victim.
        self.entries = words([(0, 0, slot_of.get(owner, -1), 0) for owner in range(size.experts)])
        self.slots = words([(0, 0, owner, 0) for owner in owners])
        self.clock = words([size.layers])
        self.counters = words([0, 0, 0])
        """Experts that decode hit, that it missed, and that were copied for prefill. Each count wraps at 2^32."""

    def bind(self, index: int, *, w13_staging: int, w2_staging: int) -> Bindings:
        """Return what the cache's plans refer to by name, for a layer whose staging buffer begins at these rows."""
        host, size = self.hosts[index], self.size
        host_w13, host_w2 = host.matrices(host.mapped)
        return {
            "host_w13": host_w13,
            "host_w2": host_w2,
            "w13": self.w13,
            "w2": self.w2,
            "cache.rows": max(len(self.w13), len(self.w2)),
            "cache.entries": self.entries,
            "cache.slots": self.slots,
            "cache.clock": self.clock,
            "cache.counts": self.counters,
            "cache.slot_count": size.slots,
            "cache.layers": size.layers,
            "experts": host.count,
            "cache.first": index * host.count,
            "cache.staging": w13_staging,
            "cache.w2_shift": w2_staging - w13_staging,
        }


class ExpertCache:
    """A card's pools, and the staging buffers that they share. A step calls the layers in order, on one stream."""

    def __init__(self, sizes: Sizes, layers: Sequence[tuple[CachedLayer, HostExperts]], device: torch.device) -> None:
        self.sizes, self._device = sizes, device
        pools = {size.layer: Pool(size, [host for of, host in layers if of == size.layer]) for size in sizes.pools}
        self.pools = tuple(pools.values())
        taken = {layer: itertools.count() for layer in pools}
        self._places = [(pools[layer], next(taken[layer])) for layer, _ in layers]
        staged = [index for index, (pool, _) in enumerate(self._places) if pool.size.stages]
        self._buffer_of = {index: turn % STAGING_BUFFERS for turn, index in enumerate(staged)}
        self._next_staged = dict(itertools.pairwise(staged))
        self._copier = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._ahead: int | None = None
        self.fill()

    @staticmethod
    def of_equal_layers(hosts: Sequence[HostExperts], device: torch.device, *, top_k: int, slots: int) -> "ExpertCache":
        layer = CachedLayer.of(hosts[0].shape, experts=hosts[0].count, top_k=top_k)
        sizes = Sizes((PoolSize(layer=layer, layers=len(hosts), slots=slots),))
        return ExpertCache(sizes, [(layer, host) for host in hosts], device)

    def release(self) -> None:
        """Give the rows back until the next `fill`. No graph may have been captured with them."""
        del self._bindings
        for pool in self.pools:
            pool.release()

    def fill(self) -> None:
        """Make the rows and the tables."""
        (w13, w13_staging), (w2, w2_staging) = self._lay_out(0), self._lay_out(1)
        for pool in self.pools:
            pool.fill(w13[pool], w2[pool])
        self._bindings = []
        for index, (pool, in_pool) in enumerate(self._places):
            at = pool, self._buffer_of.get(index, 0)
            self._bindings.append(pool.bind(in_pool, w13_staging=w13_staging[at], w2_staging=w2_staging[at]))

    def _lay_out(self, matrix: int) -> tuple[dict[Pool, Tensor], dict[tuple[Pool, int], int]]:
        """Allocate for w13 or w2. Return each pool's rows from its slots on, and the row that begins each buffer."""
        pools = sorted(self.pools, key=lambda pool: pool.size.stages)  # A lone pool that stages then ends at a buffer.
        slot_bytes = (pool.size.slots * pool.size.layer.row_bytes[matrix] for pool in pools)
        *starts, end = itertools.accumulate(slot_bytes, initial=0)
        buffer_bytes = self.sizes.staging_bytes[matrix]
        memory = torch.zeros(end + STAGING_BUFFERS * buffer_bytes, dtype=torch.uint8, device=self._device)
        rows, staging = {}, {}
        for pool, start in zip(pools, starts, strict=True):
            row_bytes = pool.size.layer.row_bytes[matrix]
            rows[pool] = memory[start:].unfold(0, row_bytes, row_bytes)
            for buffer in range(STAGING_BUFFERS):
                staging[pool, buffer] = ceil_div(end + buffer * buffer_bytes - start, row_bytes)
        return rows, staging

    @property
    def layers(self) -> list["CachedExperts"]:
        return [
            CachedExperts(self, index, pool, pool.hosts[in_pool]) for index, (pool, in_pool) in enumerate(self._places)
        ]

    def bindings(self, index: int) -> Bindings:
        """Return what the cache's plans refer to by name, for one layer."""
        return self._bindings[index]

    def begin(self, index: int, call: Call, *, in_passes: bool) -> Fetch:
        """Say how a layer's call fetches, and at prefill start copying the experts of the next layer that stages.

        That copy needs a stream of its own, which a graph would have to join before it ends. vLLM's graphs of a prefill
        end at each layer's attention, so under capture a layer fetches for itself.
        """
        if index not in self._buffer_of:
            return Fetch.KEEP if keeps(call) else Fetch.STAGED
        is_captured = self._copier is not None and torch.cuda.is_current_stream_capturing()
        ahead, self._ahead = None if is_captured else self._ahead, None
        if ahead is not None and self._copier is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._copier)
        looks_ahead = streams(call) and not is_captured
        if ahead != index:
            if not looks_ahead and not in_passes:
                return Fetch.KEEP if keeps(call) else Fetch.STAGE
            self._stage(index)
        if looks_ahead and index in self._next_staged:
            self._stage_ahead(self._next_staged[index])
        return Fetch.STAGED

    def _stage(self, index: int) -> None:
        pool, in_pool = self._places[index]
        device = pool.w13.device
        execute(plan_stream(pool.hosts[in_pool].shape, device_for(device).target), device, self._bindings[index])

    def _stage_ahead(self, index: int) -> None:
        self._ahead = index
        if self._copier is None:
            return self._stage(index)
        # The last layer to read this staging buffer is already queued, and the one that is about to be reads the other.
        self._copier.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._copier):
            self._stage(index)


@dataclass(frozen=True)
class CachedExperts:
    """One layer of a cache."""

    cache: ExpertCache
    index: int
    pool: Pool
    host: HostExperts

    @property
    def w13(self) -> Tensor:
        return self.pool.w13

    @property
    def w2(self) -> Tensor:
        return self.pool.w2

    @property
    def terms(self) -> None:
        """A slot holds all of an expert."""

    @property
    def shape(self) -> LayerShape:
        return self.host.shape

    @property
    def count(self) -> int:
        return self.pool.size.layer.experts
