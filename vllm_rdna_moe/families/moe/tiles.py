"""The choice of path and tiles for an expert layer.

A Radeon's rests on its counts and limits, and none of it is timed on one. NVIDIA's was timed on an H200. It has no
fp16 dot, so it spends registers and time on conversions that a Radeon does not make, and gets its own numbers.
"""

import math
from dataclasses import dataclass, replace

from ...cards import Target
from ...core.tiles import (
    SHORT_ROWS_PER_EXPERT,
    Encoding,
    Gemv,
    Grouped,
    codebook_bytes,
    column_set,
    even_share,
    grouped_tiles,
    input_encoding,
    on_matrix_unit,
    row_major_tile,
    segment_for,
)
from ...weights.shapes import STRIP, LayerShape, Matrix, ceil_div, round_up
from .problem import Call, Mode


@dataclass(frozen=True, kw_only=True)
class Decode:
    """Two launches, which read an expert once for each of its tokens, unless they take the tokens `together`."""

    gate_up: Gemv
    down: Gemv
    sets: int
    """Of waves, among which a workgroup of `down` shares out a token's slots."""
    dot_flushes_subnormals: bool
    """A fused shared expert's fp16 weights must then be multiplied in fp32."""
    together: int = 0
    """If not 0, the most tokens of a call. Each expert is read once for them all: see csrc/rocm/moe/together.h."""

    @property
    def int8(self) -> bool:
        return self.gate_up.encoding == "ActInt8"


@dataclass(frozen=True, kw_only=True)
class Gemms:
    """The grouped path. Both GEMMs take the same tiles of sorted rows."""

    gate_up: Grouped
    down: Grouped

    @property
    def rows(self) -> int:
        return self.down.rows

    @property
    def int8(self) -> bool:
        return self.down.int8


Variant = Decode | Gemms


# Decode reads an expert once for each of its tokens. Up to 8 tokens, saving the grouped path's further launches
# always pays, since the repeats come from the cache. Below 16 it pays while few tokens share an expert.
ALWAYS_DECODE_TOKENS = 8
DECODE_TOKENS = 15
# A request's token and up to three drafts, which often choose the same experts. With more tokens, one workgroup of the
# second launch for all of them would go through too many experts in turn.
TOGETHER_TOKENS = 4
_TOGETHER_PAIRS = 64  # They are the bits of a RowSet.
_USUAL_TOGETHER_TOKENS = 3  # Two drafts.
# Two strips a workgroup halve the work of encoding the row. From 3 tokens there are workgroups enough for that.
WIDE_TOKENS = 3
# This many local rows fill the card many times over. A larger call runs in parts, so sort and scratch stop growing.
ROWS_PER_PASS = 32_768

_DECODE_WAVES = 16  # At most, in a workgroup, unless it has more sets.
_MOST_SETS = 17  # Sixteen routed experts and a shared one. More slots take turns, as a workgroup has at most 32 waves.
_STAGED_VALUES = 7168  # In all the waves of a workgroup. As fp32 they take 32 KiB of LDS.
_SPARE_LDS_BYTES = 4096  # Beside those and a shared expert's, of the 48 KiB that NVIDIA allows.
# For 16-bit weights, in order of preference. At 256, a lane has 64 registers of them, and eight waves cover 4 KB of
# each row, as the dense GEMV's do. The others are for a K that it does not divide, where it would read some twice.
_ROW_MAJOR_SEGMENTS = (256, 320, 192, 128, 64)
_ROW_MAJOR_ROWS = 32  # Of the GEMM's tile.

_NVIDIA_DECODE_TOKENS = 64  # Below this, short dot tiles are too few to fill an H200.
_NVIDIA_SEGMENT = 640  # A longer one costs more in registers than it saves.


def choose(shape: LayerShape, call: Call, mode: Mode, target: Target) -> Variant:
    """Return the path and tiles for a call. Each variant serves one unbroken range of token counts."""
    matrices = [shape.gate_up, shape.down]
    if mode.int8 == "always" and not takes_int8(shape):
        raise ValueError(f"int8 activations need int4 weights, but these are {shape.down.format}")
    unquantised = [matrix for matrix in matrices if not matrix.is_packed]
    if mode.matrix and unquantised:
        raise ValueError(f"{unquantised[0].format} experts have no kernels for the matrix unit")
    short = call.rows_per_expert <= SHORT_ROWS_PER_EXPERT
    few = call.tokens <= ALWAYS_DECODE_TOKENS or (call.tokens <= DECODE_TOKENS and call.rows_per_expert <= 1)
    on_dots = not on_matrix_unit(matrices, target, int8=mode.int8 == "always", wanted=mode.matrix)
    if target.family == "nvidia" and on_dots:
        few |= short and call.tokens <= _NVIDIA_DECODE_TOKENS
    # Under batch invariance every size takes the grouped path, whose order of summation is the same for any tile.
    if few and not mode.batch_invariant:
        return _decode(shape, call, mode, target)
    if unquantised:
        return Gemms(gate_up=_beside_16_bits(shape.gate_up, target), down=_beside_16_bits(shape.down, target))
    int8 = mode.int8 == "always" or (mode.int8 == "prefill" and (mode.batch_invariant or not short))

    def tiles(own: Matrix, other: Matrix) -> Grouped:
        return grouped_tiles(
            [own, other],
            target,
            rows_per_expert=call.rows_per_expert,
            int8=int8 and takes_int8(shape),
            batch_invariant=mode.batch_invariant,
            matrix_unit=mode.matrix,
        )

    return Gemms(gate_up=tiles(shape.gate_up, shape.down), down=tiles(shape.down, shape.gate_up))


def _beside_16_bits(matrix: Matrix, target: Target) -> Grouped:
    """The epilogues need 256 columns. With few rows an expert, memory is the limit, so one tile serves all."""
    if not matrix.is_packed:
        return row_major_tile(matrix, target, rows=_ROW_MAJOR_ROWS, waves=8, chunk=64)
    tallest = grouped_tiles([matrix], target, rows_per_expert=math.inf, matrix_unit=False)
    return replace(tallest, rows=_ROW_MAJOR_ROWS)


def takes_int8(shape: LayerShape) -> bool:
    """Tell whether a layer has kernels for int8 activations."""
    return shape.down.format == "int4"


def tokens_per_pass(shape: LayerShape, call: Call) -> int:
    """Return the size of the equal parts in which a call runs."""
    addressable = 2**30 // max(shape.gate_up.depth, shape.down.depth)  # Offsets into encoded rows have 31 bits.
    pairs = min(ROWS_PER_PASS * min(call.global_experts, 4 * call.experts) // call.experts, addressable)
    return ceil_div(call.tokens, ceil_div(call.tokens, pairs // call.top_k))


def _decode(shape: LayerShape, call: Call, mode: Mode, target: Target) -> Decode:
    together = min(TOGETHER_TOKENS, _TOGETHER_PAIRS // call.top_k)
    if not (mode.fp32_accum and 1 < call.tokens <= together):  # CAS is there to have a workgroup for each pair.
        return _for_each_token(shape, call, mode, target)

    # The first launch has workgroups to spare. The second has no more than for one token, so it keeps that tile.
    alone = _for_each_token(shape, replace(call, tokens=1), mode, target)
    several = _for_each_token(shape, replace(call, tokens=WIDE_TOKENS), mode, target)
    down, pairs = alone.down, min(together, _USUAL_TOGETHER_TOKENS) * call.top_k
    most_sets = max(alone.sets, min(_DECODE_WAVES, _staged_values(shape.down) // down.segment) // down.k_waves)
    sets = even_share(min(pairs, _local_share(pairs, call)), most_sets)
    return replace(alone, gate_up=several.gate_up, sets=sets, together=together)


def _sets(call: Call, mode: Mode) -> int:
    if not mode.fp32_accum:
        return 1
    sets = even_share(call.top_k, _MOST_SETS)
    return min(sets, _local_share(call.top_k, call)) if call.tokens >= WIDE_TOKENS else sets


def _local_share(pairs: int, call: Call) -> int:
    """Return a little over how many pairs have their expert on this card. No wave should sit idle on another's."""
    return math.ceil(1.2 * pairs * call.experts / call.global_experts)


def _for_each_token(shape: LayerShape, call: Call, mode: Mode, target: Target) -> Decode:
    column_sets = 2 if call.tokens >= WIDE_TOKENS and shape.hidden % (2 * STRIP) == 0 else 1
    sets = _sets(call, mode)
    return Decode(
        gate_up=_gate_up(shape.gate_up, mode, target, column_sets=column_sets),
        down=_down(shape.down, call, mode, target, column_sets=column_sets, sets=sets),
        sets=sets,
        dot_flushes_subnormals=target.dot_flushes_subnormals,
    )


def _gate_up(matrix: Matrix, mode: Mode, target: Target, *, column_sets: int) -> Gemv:
    if not matrix.is_packed:
        return _unquantised(matrix, input_encoding(matrix, target), most_waves=_DECODE_WAVES // 2)
    segment = segment_for(matrix, _longest_segment(matrix, column_sets))
    return Gemv(
        encoding="ActInt8" if mode.int8 == "always" else input_encoding(matrix, target),
        column_sets=column_sets,
        segment=segment,
        k_waves=even_share(ceil_div(matrix.depth, segment), _DECODE_WAVES // 2),
    )


def _down(matrix: Matrix, call: Call, mode: Mode, target: Target, *, column_sets: int, sets: int) -> Gemv:
    if not matrix.is_packed:
        return _unquantised(matrix, "ActFp32", most_waves=_DECODE_WAVES // sets)
    depth, room = matrix.depth, _staged_values(matrix) // sets // 128 * 128
    if target.family != "nvidia":
        segment, waves = segment_for(matrix, min(_longest_segment(matrix, column_sets), room)), _DECODE_WAVES // sets
    elif depth <= min(_NVIDIA_SEGMENT, room):
        column_sets, segment, waves = 1, segment_for(matrix), 1
    else:
        column_sets, segment = 1, 256
        waves = min(ceil_div(depth, 256 if call.tokens < WIDE_TOKENS else 768), 24 // sets, 8)
    return Gemv(
        # h stays in fp32: rounded, one large value would cost the whole row its accuracy.
        encoding="ActInt8" if mode.int8 == "always" else "ActFp32",
        column_sets=column_sets,
        segment=segment,
        k_waves=even_share(ceil_div(depth, segment), min(waves, room // segment)),
    )


def _staged_values(matrix: Matrix) -> int:
    """Return how many all the waves of a workgroup may stage. A large codebook takes some of their room."""
    return _STAGED_VALUES - max(0, codebook_bytes(matrix) - _SPARE_LDS_BYTES) // 4


def _longest_segment(matrix: Matrix, column_sets: int) -> int:
    """The registers hold no more weights."""
    return 768 if matrix.bits <= 4 or column_sets == 1 else 384


def _unquantised(matrix: Matrix, encoding: Encoding, *, most_waves: int) -> Gemv:
    segment = min(_ROW_MAJOR_SEGMENTS, key=lambda each: round_up(matrix.depth, each))
    return Gemv(
        encoding=encoding,
        column_sets=STRIP // column_set(matrix),  # As many columns as a fused shared expert has, if it is packed.
        segment=segment,
        k_waves=even_share(ceil_div(matrix.depth, segment), most_waves),
    )
