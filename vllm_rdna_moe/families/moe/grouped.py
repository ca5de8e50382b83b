"""The launches that sort pairs by expert and run the GEMM: an expert layer past decode, and the single-GEMM ops."""

import dataclasses
import functools
from typing import NamedTuple

from ...cards import Target
from ...core.plan import Arguments, Launch, Plan, activation_of, element, headers_of, member, named
from ...core.tiles import (
    ENCODED,
    ENCODER,
    PREPARE_WAVES,
    WORKGROUP_COLUMNS,
    encoded_block,
    even_share,
    grouped_tiles,
)
from ...toolchain.kernel import fields, template
from ...weights.formats import Dtype
from ...weights.shapes import LayerShape, ceil_div, padded_matrix
from .problem import ROUTING, Call, GemmCall, Mode
from .tiles import Gemms

_BUDGET_TOKENS = 2048  # vLLM's smallest default batch, at which it measures how much memory a step needs.


def scratch_budget(shape: LayerShape, call: Call) -> int:
    """Return what vLLM's Triton experts ask for. vLLM's users budget for that much, so our scratch stays within it."""
    pairs = dataclasses.replace(call, tokens=max(call.tokens, _BUDGET_TOKENS)).pairs
    projected = shape.intermediate * (1 + shape.activation.gated)
    return pairs * 2 * (max(shape.intermediate, shape.hidden) + max(projected, shape.hidden))


def plan_grouped(shape: LayerShape, call: Call, mode: Mode, variant: Gemms) -> Plan:
    """Return a layer's launches: the sort, and two GEMMs."""
    first, second = variant.gate_up, variant.down
    assert (first.rows, first.int8) == (second.rows, second.int8)
    tiles, h_values = call.pairs // variant.rows + call.experts, call.pairs * shape.down.padded_depth
    scratch = {
        "tiles": tiles * 16,
        "sorted": call.pairs * 16,
        **first.encoded_bytes(shape.gate_up, call.tokens),
        "h_values": h_values * (1 if variant.int8 else 2),
        "h_scales": h_values // encoded_block(shape.down, variant.int8) * 4,
        "h_row_scales": call.pairs * 4,
    }
    if mode.fp32_accum:
        scratch["tallies"] = call.tokens * tally_words(shape.hidden) * 4
        room = scratch_budget(shape, call) - sum(scratch.values())
        epilogue = _through_slots(shape.hidden, call.dtype, tokens=call.tokens, top_k=call.top_k, room=room)
    else:
        epilogue = _direct("AddByCas", shape.hidden, call.dtype)
    h = member("h", values="h_values", x_scales="h_scales", row_scales="h_row_scales")
    common: Arguments = {**named("tiles", "sorted"), **h, "terms": "terms" if shape.terms_bytes else None}

    prepare = Launch.of(
        "moe/prepare_layer.h",
        template("PrepareLayer", first.encoder(shape.gate_up, shape.hidden, call.dtype), shape.hidden, call.top_k),
        PREPARE_WAVES,
        (call.experts + ceil_div(call.tokens, PREPARE_WAVES),),
        {
            **ENCODER,
            **ROUTING,
            "gains": "topk_weights",
            **named("tiles", "sorted", "h_row_scales", "y"),
            "tallies": "tallies" if mode.fp32_accum else None,
            "tokens": call.tokens,
            "tile_rows": variant.rows,
        },
        *headers_of(shape.gate_up),
    )
    gate_up = Launch.of(
        "moe/gate_up_grouped.h",
        template(
            "GateUpGrouped",
            first.layout(shape.gate_up),
            first.type(shape.gate_up),
            activation_of(shape.activation),
            second.encoding(shape.down),
        ),
        first.waves,
        (ceil_div(shape.gate_up.padded_columns, WORKGROUP_COLUMNS), tiles),
        {**common, **ENCODED, "weights": "w13", "weighted": int(mode.weight_on_input)},
        *headers_of(shape.gate_up),
        *first.headers,
    )
    down = template("DownGrouped", second.layout(shape.down), second.type(shape.down), epilogue.type)
    arguments = {**common, "weights": "w2", "weighted": int(not mode.weight_on_input)}
    headers = (*headers_of(shape.down), *second.headers)
    slices = [
        Launch.of("moe/down_grouped.h", down, second.waves, (tiles, blocks), arguments | out, *headers)
        for blocks, out in epilogue.slices
    ]
    return Plan((prepare, gate_up, *slices), scratch | epilogue.scratch)


_SLOT_BYTES = 2**27  # At most. A prefill of 2,048 tokens then takes one or two launches.


@functools.lru_cache(maxsize=4096)
def plan_gemm(call: GemmCall, mode: Mode, target: Target) -> Plan:
    """Return a single-GEMM op's launches. Summed in fp32, by `output_topk`, "y" and "tallies" must start as zeros."""
    matrix = padded_matrix(call.columns, call.depth, call.group, has_zeros=True, has_bias=False)
    variant = grouped_tiles(
        [matrix],
        target,
        rows_per_expert=call.ids / call.experts,
        int8=mode.int8 != "never",
        batch_invariant=mode.batch_invariant,
        matrix_unit=mode.matrix,
    )
    tiles = call.entries // variant.rows + call.experts
    summed = bool(call.output_topk) and mode.fp32_accum
    if summed:
        epilogue = _through_slots(
            call.columns, call.dtype, tokens=call.output_rows, top_k=call.output_topk, room=_SLOT_BYTES
        )
    else:
        epilogue = _direct("AddByCas" if call.output_topk else "StoreRows", call.columns, call.dtype)

    prepare = Launch.of(
        "moe/prepare_gemm.h",
        template("PrepareGemm", variant.encoder(matrix, call.depth, call.dtype), call.columns),
        PREPARE_WAVES,
        (call.experts + ceil_div(call.rows, PREPARE_WAVES),),
        {
            **ENCODER,
            **named("used", "tiles", "sorted", "block_shift"),
            "gains": "topk_weights",
            "ids": "sorted_token_ids",
            "block_experts": "expert_ids",
            "tallies": "tallies" if summed else None,
            "entries": call.entries,
            "experts": call.experts,
            "top_k": call.top_k,
            "ids_per_row": call.output_topk or 1,
            "tokens": call.rows,
            "tile_rows": variant.rows,
        },
        "weights/int4.h",
    )
    shape = fields("GptqShape", columns=call.columns, width=call.depth, depth=matrix.depth, group=matrix.group)
    kernel = template("GemmGrouped", template("Gptq", element(call.dtype), shape), variant.type(matrix), epilogue.type)
    arguments = (
        named("tiles", "sorted") | ENCODED | member("matrices", **named("weights", "scales", "zeros", "zero_offset"))
    )
    slices = [
        Launch.of("moe/gemm_grouped.h", kernel, variant.waves, (tiles, blocks), arguments | out, *variant.headers)
        for blocks, out in epilogue.slices
    ]
    scratch = {"tiles": tiles * 16, "sorted": call.entries * 16, **variant.encoded_bytes(matrix, call.rows)}
    return Plan((prepare, *slices), scratch | epilogue.scratch)


class Epilogue(NamedTuple):
    """How the GEMM's results reach "y": a type of csrc/rocm/moe/epilogues.h, for a kernel's member `out`."""

    type: str
    slices: list[tuple[int, Arguments]]
    """The blocks of columns and the arguments of each launch."""
    scratch: dict[str, int]


def _direct(name: str, columns: int, dtype: Dtype) -> Epilogue:
    """Return StoreRows or AddByCas."""
    whole = ceil_div(columns, WORKGROUP_COLUMNS), {**member("out", y="y"), "first_column": 0}
    return Epilogue(template(name, element(dtype), columns), [whole], {})


def _through_slots(columns: int, dtype: Dtype, *, tokens: int, top_k: int, room: int) -> Epilogue:
    """Return SumInSlots, in as few slices as keep the slots within `room` bytes. It needs "tallies" too."""
    blocks, pairs = ceil_div(columns, WORKGROUP_COLUMNS), tokens * top_k
    width = min(columns, even_share(blocks, room // (pairs * WORKGROUP_COLUMNS * 4)) * WORKGROUP_COLUMNS)
    slices = []
    for first in range(0, columns, width):
        out = member("out", y="y", slots="slots", tallies="tallies", slice_first=first, slice_columns=width)
        slices.append((ceil_div(min(width, columns - first), WORKGROUP_COLUMNS), {**out, "first_column": first}))
    return Epilogue(template("SumInSlots", element(dtype), columns, top_k), slices, {"slots": pairs * width * 4})


def tally_words(columns: int) -> int:
    """Return the 32-bit words of "tallies" that a token takes."""
    return 1 + ceil_div(columns, WORKGROUP_COLUMNS)
