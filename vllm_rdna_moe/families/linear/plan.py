"""The launches of a dense layer, and of the rows of an embedding."""

import dataclasses
import functools
from collections import defaultdict

from ...cards import Target
from ...core.plan import (
    ABSENT,
    WAVE,
    Arguments,
    Launch,
    Plan,
    element,
    first_sizes,
    headers_of,
    layout_of,
    member,
    named,
)
from ...core.tiles import ENCODED, ENCODER, PREPARE_WAVES, Grouped
from ...toolchain.kernel import fields, template
from ...weights.formats import RUN, Dtype
from ...weights.shapes import STRIP, DenseShape, Panel, ceil_div, round_up
from .tiles import GEMV_ROWS, LinearCall, Slabs, choose_linear

Variant = tuple[Slabs | Grouped, ...]
"""The path and the tile of each panel."""
_EMBED_WAVES = 2  # A lane takes a run of a row, so these take 2,048 inputs.


@functools.lru_cache(maxsize=4096)
def plan_linear(shape: DenseShape, call: LinearCall, target: Target) -> Plan | None:
    """Return the launches for at least one row and at most `rows_per_pass`, or None where torch's GEMM is as good."""
    variant = _choose(shape, call, target)
    return plan_linear_variant(shape, call, variant) if variant else None


def linear_variants(shape: DenseShape, call: LinearCall, target: Target) -> list[Variant]:
    """Return every variant of ours that a call like this one takes at some number of rows."""
    found = first_sizes(lambda rows: _choose(shape, dataclasses.replace(call, rows=rows), target))
    return [variant for variant in found if variant]


def rows_per_pass(shape: DenseShape) -> int:
    """Offsets into encoded rows have 31 bits."""
    return 2**30 // max(panel.matrix.depth for panel in shape.panels)


def _choose(shape: DenseShape, call: LinearCall, target: Target) -> Variant:
    """Return no tiles for torch's GEMM. Panels fill the card together, so each is tiled as if it had all columns."""
    if len(shape.panels) == 1:
        return (tile,) if (tile := choose_linear(shape, call, target)) else ()

    def tile_of(panel: Panel) -> Slabs | Grouped:
        has_own_launch = not panel.matrix.is_packed and call.rows > GEMV_ROWS
        columns = panel.outputs if has_own_launch else round_up(shape.outputs, STRIP)
        whole = DenseShape.of(columns, shape.inputs, dataclasses.replace(panel.matrix, columns=columns))
        tile = choose_linear(whole, dataclasses.replace(call, always_ours=True), target)
        assert tile
        return tile

    return tuple(map(tile_of, shape.panels))


def plan_linear_variant(shape: DenseShape, call: LinearCall, variant: Variant) -> Plan:
    """Return the launches of a given variant. Its kernels do not depend on the number of rows.

    The panels on the GEMV share one launch. So do the packed ones on the GEMM, whose tiles are alike.
    """
    on_gemv: dict[Panel, Slabs] = {}
    on_gemm: dict[object, dict[Panel, Grouped]] = defaultdict(dict)
    for panel, tile in zip(shape.panels, variant, strict=True):
        if isinstance(tile, Slabs):
            on_gemv[panel] = tile
        else:
            alike = (tile.rows, tile.waves, panel.matrix.padded_depth)
            on_gemm[alike if panel.matrix.is_packed else panel][panel] = tile

    plans = [_on_gemm(shape, call, tiles) for tiles in on_gemm.values()]
    if on_gemv:
        plans.append(_on_gemv(shape, call, on_gemv))
    scratch = {name: max(each.scratch.get(name, 0) for each in plans) for plan in plans for name in plan.scratch}
    return Plan(tuple(launch for plan in plans for launch in plan.launches), scratch, plans[-1].counters)


def panel_of(panel: Panel, product: str, parts: int = 1) -> str:
    """Spell the Panel of csrc/rocm/core/panels.h."""
    place = fields("PanelPlace", first_output=panel.first_output, outputs=panel.outputs, parts=parts, at=panel.at)
    return template("Panel", product, place)


def _on_gemm(shape: DenseShape, call: LinearCall, tiles: dict[Panel, Grouped]) -> Plan:
    first, alike = next(iter(tiles.items()))
    scratch = alike.encoded_bytes(first.matrix, call.rows)
    if alike.scales_weights:
        scratch["weight_scales"] = first.outputs * 4
    panels = (
        panel_of(panel, template("OnGemm", tile.layout(panel.matrix), tile.type(panel.matrix)))
        for panel, tile in tiles.items()
    )
    blocks = sum(ceil_div(panel.outputs, tile.columns) for panel, tile in tiles.items())
    product = Launch.of(
        "linear/linear_grouped.h",
        template("LinearGrouped", element(call.dtype), element(call.output_dtype), shape.outputs, *panels),
        alike.waves,
        (ceil_div(call.rows, alike.rows), blocks),
        {
            **ENCODED,
            **named("weights"),
            "weight_scales": "weight_scales" if alike.scales_weights else None,
            **member("out", bias="bias", y="y"),
            "rows": call.rows,
        },
        *(header for panel, tile in tiles.items() for header in (*headers_of(panel.matrix), *tile.headers)),
    )
    return Plan((_before_gemm(shape, call, first, alike), product), scratch)


def _before_gemm(shape: DenseShape, call: LinearCall, panel: Panel, tile: Grouped) -> Launch:
    """Encode the rows, and find the scales of 16-bit weights that need them."""
    scaler, at, columns, headers = ABSENT, 0, 0, []
    arguments: Arguments = {"scaler": None}
    if tile.scales_weights:
        scaler = template("ColumnScaler", panel.matrix.format.capitalize(), shape.inputs)
        at, columns, headers = panel.at, panel.outputs, ["weights/row_major_gemm.h"]
        arguments = member("scaler", weights="weights", found="weight_scales")
    return Launch.of(
        "linear/encode_rows.h",
        template("EncodeRows", tile.encoder(panel.matrix, shape.inputs, call.dtype), scaler, at),
        PREPARE_WAVES,
        (ceil_div(call.rows + columns, PREPARE_WAVES),),
        {**ENCODER, **arguments, "rows": call.rows, "columns": columns},
        *headers,
    )


def _on_gemv(shape: DenseShape, call: LinearCall, tiles: dict[Panel, Slabs]) -> Plan:
    slabs = max(ceil_div(call.rows, tile.gemv.rows) for tile in tiles.values())
    blocks = sum(ceil_div(panel.outputs, tile.gemv.columns(panel.matrix)) for panel, tile in tiles.items())
    parts = max(tile.parts for tile in tiles.values())
    panels = (panel_of(panel, tile.gemv.type(panel.matrix), parts=tile.parts) for panel, tile in tiles.items())
    launch = Launch.of(
        "linear/linear_decode.h",
        template("LinearDecode", element(call.dtype), element(call.output_dtype), shape.inputs, shape.outputs, *panels),
        max(tile.gemv.waves for tile in tiles.values()),
        (slabs, blocks, parts),
        {
            **member("x", first="x", stride="x_stride"),
            "weights": "weights",
            **member("out", bias="bias", y="y"),
            "parts": "parts" if parts > 1 else None,
            "counters": "counters" if parts > 1 else None,
            "rows": call.rows,
        },
        *(header for panel in tiles for header in headers_of(panel.matrix)),
    )
    if parts == 1:
        return Plan((launch,), {})
    return Plan((launch,), {"parts": parts * call.rows * shape.outputs * 4}, counters=slabs * blocks)


@functools.lru_cache(maxsize=4096)
def plan_embed(shape: DenseShape, tokens: int, dtype: Dtype) -> Plan:
    """Return the launch that unpacks the rows "ids", of which there is at least one."""
    launch = Launch.of(
        "linear/embed.h",
        template("Embed", layout_of(shape.matrix), element(dtype), shape.outputs, shape.inputs),
        _EMBED_WAVES,
        (tokens, ceil_div(shape.inputs, _EMBED_WAVES * WAVE * RUN)),
        named("ids", "weights", "y", "id_words"),
        *headers_of(shape.matrix),
    )
    return Plan((launch,), {})
