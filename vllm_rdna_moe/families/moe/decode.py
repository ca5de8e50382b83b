"""The two launches of an expert layer at decode, and the router and the shared expert that can be fused into them."""

import functools
from typing import NamedTuple

from ...core.plan import ABSENT, Arguments, Launch, Plan, activation_of, element, headers_of, member, named
from ...core.tiles import Gemv, column_set, even_share, needs_fp32, segment_for, segment_multiple
from ...toolchain.kernel import fields, template
from ...weights.shapes import LayerShape, Matrix, ceil_div, round_up
from ..linear.plan import panel_of
from .problem import ROUTING, Block, Call, Mode, Shared
from .tiles import Decode

_SHARED_WAVES = 4  # At most, in a workgroup of the second launch.


class _FusedPart(NamedTuple):
    """A shared expert's part of a launch."""

    type: str
    arguments: Arguments
    size: int
    """Workgroups of the first launch for each token or all together, or waves in a workgroup of the second."""
    headers: tuple[str, ...] = ()


_NOTHING_FUSED = _FusedPart(type=ABSENT, arguments={"shared": None}, size=0)


def plan_decode(
    shape: LayerShape, call: Call, mode: Mode, variant: Decode, router: str | None, shared: Shared | None
) -> Plan:
    """With the type of a `router`, the first launch writes "topk_ids" and "topk_weights" itself."""
    assert call.tokens <= (variant.together or call.tokens)
    scratch = {"h": call.pairs * shape.down.depth * 4}
    if shared:
        scratch["projected"] = call.tokens * (shared.gate_up.outputs + 4) * 4
    gate_up = _gate_up(shape, call, mode, variant, router, shared)
    return Plan((gate_up, _down(shape, call, mode, variant, shared)), scratch)


def _gate_up(
    shape: LayerShape, call: Call, mode: Mode, variant: Decode, router: str | None, shared: Shared | None
) -> Launch:
    gemv = variant.gate_up
    fused = _shared_gate_up(shared, variant) if shared else _NOTHING_FUSED
    blocks = shape.gate_up.columns // gemv.columns(shape.gate_up)
    of_both = (
        gemv.type(shape.gate_up),
        element(call.dtype),
        shape.hidden,
        activation_of(shape.activation),
        router or ABSENT,
        fused.type,
    )
    arguments: Arguments = {
        "x": "x",
        "weights": "w13",
        "terms": "terms" if shape.terms_bytes else None,
        "input_gains": "topk_weights" if mode.weight_on_input else None,
        "h": "h",
        **ROUTING,
        **({**ROUTER, "routing.ids": None} if router else {"router": None}),
        **fused.arguments,
        "x_stride": "x_stride",
    }
    grid: tuple[int, ...]
    if variant.together:
        kernel = template("GateUpTogether", *of_both, variant.together, call.top_k)
        arguments["tokens"] = call.tokens
        grid = (call.pairs + ceil_div(bool(router) * call.tokens + fused.size, blocks), blocks)
    else:
        kernel = template("GateUpDecode", *of_both)
        arguments |= {"zeroed": None if mode.fp32_accum else "y", "top_k": call.top_k}
        grid = (call.top_k + ceil_div(bool(router) + fused.size, blocks), call.tokens, blocks)
    headers = (*headers_of(shape.gate_up), *fused.headers)
    return Launch.of("moe/gate_up_decode.h", kernel, gemv.waves, grid, arguments, *headers)


def _down(shape: LayerShape, call: Call, mode: Mode, variant: Decode, shared: Shared | None) -> Launch:
    gemv, columns = variant.down, variant.down.columns(shape.down)
    fused = _shared_down(shared, columns) if shared else _NOTHING_FUSED
    slots = fields("Slots", top_k=call.top_k, sets=variant.sets, cas=not mode.fp32_accum)
    of_both = (gemv.type(shape.down), element(call.dtype), slots, fused.type)
    arguments: Arguments = {
        "h": "h",
        "weights": "w2",
        "terms": "terms" if shape.terms_bytes else None,
        "gains": None if mode.weight_on_input else "topk_weights",
        "y": "y",
        **ROUTING,
        **fused.arguments,
    }
    grid: tuple[int, ...]
    if variant.together:
        kernel = template("DownTogether", *of_both, variant.together)
        arguments["tokens"] = call.tokens
        grid = (shape.hidden // columns,)
    else:
        kernel = template("DownDecode", *of_both)
        grid = (call.tokens if mode.fp32_accum else call.pairs, shape.hidden // columns)
    headers = (*headers_of(shape.down), *fused.headers)
    return Launch.of("moe/down_decode.h", kernel, variant.sets * gemv.waves + fused.size, grid, arguments, *headers)


def _shared_gate_up(shared: Shared, variant: Decode) -> _FusedPart:
    routed = variant.gate_up

    def like_routed(matrix: Matrix, column_sets: int) -> Gemv:
        in_fp32 = needs_fp32(matrix, variant.dot_flushes_subnormals) or routed.encoding == "ActFp32"
        segment = round_up(routed.segment, segment_multiple(matrix))
        return Gemv(
            encoding="ActFp32" if in_fp32 else "ActFp16",
            column_sets=column_sets,
            segment=segment,
            k_waves=min(routed.k_waves, ceil_div(matrix.depth, segment)),
        )

    # With these columns a panel needs no more registers than the routed experts do.
    tiles = {
        panel: like_routed(panel.matrix, 1 if panel.matrix.is_packed else routed.column_sets)
        for panel in shared.gate_up.panels
    }
    panels = (panel_of(panel, gemv.type(panel.matrix)) for panel, gemv in tiles.items())
    jobs = sum(ceil_div(panel.outputs, gemv.columns(panel.matrix)) for panel, gemv in tiles.items())
    gate = shared.gate.matrix if shared.gate else None
    matrices = [panel.matrix for panel in tiles] + ([gate] if gate else [])
    return _FusedPart(
        type=template("SharedGateUp", like_routed(gate, 1).type(gate) if gate else ABSENT, shared.down.inputs, *panels),
        arguments=member("shared", weights="shared_gate_up", gate="shared_gate", projected="projected"),
        size=jobs + bool(gate),
        headers=tuple(header for matrix in matrices for header in headers_of(matrix)),
    )


def _shared_down(shared: Shared, columns: int) -> _FusedPart:
    matrix = shared.down.matrix
    segment = segment_for(matrix, 256) if matrix.is_packed else 128
    gemv = Gemv(
        encoding="ActFp32",
        column_sets=columns // column_set(matrix),
        segment=segment,
        k_waves=even_share(ceil_div(matrix.depth, segment), _SHARED_WAVES),
    )
    kernel = template("SharedDown", gemv.type(matrix), bool(shared.gate), shared.down.inputs)
    arguments = member("shared", weights="shared_down", projected="projected")
    return _FusedPart(type=kernel, arguments=arguments, size=gemv.waves, headers=headers_of(matrix))


ROUTER = member(
    "router",
    **named("logits", "expert_scales", "padding"),
    bias="score_bias",
    ids="topk_ids",
    gains="topk_weights",
    stride="logits_stride",
)
"""The Router of csrc/rocm/moe/router.h."""
_ROUTE_WAVES = 4


def router_type(block: Block) -> str:
    router = block.router
    rule = fields(
        "RouterRule",
        experts=router.experts,
        top_k=router.top_k,
        groups=router.groups,
        top_groups=router.top_groups,
        sigmoid=router.scoring == "sigmoid",
        biased=block.biased,
        renormalise=router.renormalise,
        scale=float(router.scale),
    )
    return template("Router", element(block.logits), rule)


@functools.lru_cache(maxsize=4096)
def plan_route(block: Block, tokens: int) -> Plan:
    """Return the launch that writes "topk_ids" and "topk_weights"."""
    kernel, grid = template("Route", router_type(block)), (ceil_div(tokens, _ROUTE_WAVES),)
    return Plan((Launch.of("moe/route.h", kernel, _ROUTE_WAVES, grid, {**ROUTER, "tokens": tokens}),), {})
