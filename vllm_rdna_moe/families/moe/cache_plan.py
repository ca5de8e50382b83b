"""The launches of a layer whose experts lie in host memory: a resident layer's, and one that fetches for them."""

import dataclasses
import functools
from enum import IntEnum

from ...cards import Target
from ...core.plan import ABSENT, Arguments, Launch, Plan, member, named
from ...toolchain.kernel import template
from ...weights.shapes import LayerShape, ceil_div
from .decode import ROUTER, plan_decode, router_type
from .plan import plan_variant
from .problem import ROUTING, Block, Call, Mode
from .tiles import ALWAYS_DECODE_TOKENS, Decode, Variant, choose

_WAVES = 8
_PIECE_BYTES = 16
_CHUNK_BYTES = 16 * 1024
_MOST_ROUTED_PAIRS = 2048
_PLACED = {"w13": "placed", "w2": "placed_w2"}
# On an H200, 8 workgroups copied one matrix at 22 GB/s and 32 at 44, the launch included. A Radeon's link has half that
# rate, so half as many stream beside its GEMMs. That is not timed.
_WORKGROUPS = 32
_RADEON_STREAM_WORKGROUPS = 16
# With more rows an expert, evenly routed tokens use over 86% of a layer, and say little of what the next step will use.
_KEPT_ROWS_PER_EXPERT = 2
# From here on few experts go unused, so copying them all ahead costs less than waiting for the router. Not timed.
_STREAMED_ROWS_PER_EXPERT = 16


class Fetch(IntEnum):
    """What becomes of a call's misses, as in csrc/rocm/moe/cache_fetch.h."""

    KEEP = 0
    STAGE = 1
    STAGED = 2


def keeps(call: Call) -> bool:
    """Tell whether a call is taken for decode, whose misses replace other experts."""
    return call.tokens <= ALWAYS_DECODE_TOKENS or call.rows_per_expert <= _KEPT_ROWS_PER_EXPERT


def streams(call: Call) -> bool:
    """Tell whether a call is a prefill for which all absent experts are copied a layer ahead."""
    return not keeps(call) and call.rows_per_expert >= _STREAMED_ROWS_PER_EXPERT


@functools.lru_cache(maxsize=4096)
def plan_cached(shape: LayerShape, call: Call, mode: Mode, target: Target, block: Block | None, fetch: Fetch) -> Plan:
    """As `plan`. The variant is the resident layer's, so the bits are too."""
    return plan_cached_variant(shape, call, mode, choose(shape, call, mode, target), block, fetch)


def plan_cached_variant(
    shape: LayerShape, call: Call, mode: Mode, variant: Variant, block: Block | None, fetch: Fetch
) -> Plan:
    """Return the launches of a given variant. At decode the router moves into the launch that fetches."""
    shape, router, tiles = shape.self_contained(), None, None
    if isinstance(variant, Decode):
        resident = plan_decode(shape, call, mode, variant, None, block.shared if block else None)
        count, scratch = call.pairs, dict.fromkeys(_PLACED.values(), call.pairs * 4)
        listed = "routing.ids"
        through_rows = member("routing", expert_map=None, id_words=1, global_experts="cache.rows", experts="cache.rows")
        if block:
            assert call.pairs <= _MOST_ROUTED_PAIRS
            router, count = router_type(block), call.tokens
            scratch |= {"topk_ids": call.pairs * 4, "topk_weights": call.pairs * 4}
    else:
        resident = plan_variant(shape, call, mode, variant, block)
        count, scratch = resident.scratch["tiles"] // 16, dict.fromkeys(_PLACED.values(), resident.scratch["tiles"])
        tiles, listed, through_rows = "tiles", "tiles", {}

    workgroups = 1 if fetch == Fetch.STAGED else _workgroups(shape, _WORKGROUPS)
    arguments: Arguments = {
        **_rows(shape, workgroups),
        **member(
            "cache", **_of_pool("entries", "slots", "clock", "counts", "slot_count", "layers", "first", "staging")
        ),
        **ROUTING,
        **({**ROUTER, "routing.ids": None} if router else {"router": None}),
        "tiles": tiles,
        **named(*_PLACED.values()),
        "arrivals": "counters",
        "count": count,
        "fetch": int(fetch),
    }
    kernel, grid = template("CacheFetch", router or ABSENT), (workgroups + bool(router),)
    fetching = Launch.of("moe/cache_fetch.h", kernel, _WAVES, grid, arguments)
    before = [launch for launch in resident.launches if not _list_of_rows(launch)]
    after = [
        dataclasses.replace(launch, arguments={**launch.arguments, **through_rows, listed: placed})
        for launch in resident.launches
        if (placed := _list_of_rows(launch))
    ]
    return Plan((*before, fetching, *after), {**resident.scratch, **scratch}, counters=max(1, resident.counters))


@functools.cache
def plan_stream(shape: LayerShape, target: Target) -> Plan:
    """Return the launch that stages a layer's absent experts. It has no scratch, so any stream can take it."""
    shape = shape.self_contained()
    workgroups = _workgroups(shape, _WORKGROUPS if target.family == "nvidia" else _RADEON_STREAM_WORKGROUPS)
    arguments = _rows(shape, workgroups) | named("experts") | _of_pool("entries", "counts", "first", "staging")
    return Plan((Launch.of("moe/cache_stream.h", "CacheStream", _WAVES, (workgroups,), arguments),), {})


def _of_pool(*names: str) -> Arguments:
    return {name: f"cache.{name}" for name in names}


def _list_of_rows(launch: Launch) -> str | None:
    """Name the list through which a launch finds its experts' weights, if it reads any."""
    return next((placed for weights, placed in _PLACED.items() if weights in launch.arguments.values()), None)


def _workgroups(shape: LayerShape, most: int) -> int:
    return min(most, sum(ceil_div(matrix.nbytes, _CHUNK_BYTES) for matrix in (shape.gate_up, shape.down)))


def _rows(shape: LayerShape, workgroups: int) -> Arguments:
    return member(
        "rows",
        **named("host_w13", "host_w2", "w13", "w2"),
        w13_pieces=shape.gate_up.nbytes // _PIECE_BYTES,
        w2_pieces=shape.down.nbytes // _PIECE_BYTES,
        workgroups=workgroups,
        **_of_pool("slot_count", "w2_shift"),
    )
