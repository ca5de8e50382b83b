"""The choice of path and tiles. It rests on gfx1030's counts and limits, and none of it is timed on a Radeon."""

import math
from dataclasses import dataclass

from ..layout import STRIP
from ..shapes import LayerShape, Matrix, ceil_div, round_up
from ..targets import Family, Target
from .launches import Constants
from .problem import Call, Mode

# Decode reads an expert once for each of its tokens. Up to 8 tokens, saving the grouped path's three or more further
# launches always pays, since the repeats come from the cache. Below 16 it pays while few tokens share an expert.
ALWAYS_DECODE_TOKENS = 8
DECODE_TOKENS = 15
# With 4 rows an expert on average, 2% of experts have more than a short tile's 8 and are read twice.
SHORT_ROWS_PER_EXPERT = 4
# Two strips a workgroup halve the work of encoding the row. From 3 tokens there are workgroups enough for that.
WIDE_TOKENS = 3

# This many local rows fill the card many times over. A larger call runs in parts, so sort and scratch stop growing.
ROWS_PER_PASS = 32_768

WORKGROUP_COLUMNS = 256
_MATRIX_STEP: dict[Family, int] = {"rdna3": 16, "rdna4": 32, "nvidia": 64}  # k of one product in matrix_builtins.h


@dataclass(frozen=True)
class Decode:
    """Two launches, with `wide` strips a workgroup."""

    int8: bool
    wide: int


@dataclass(frozen=True)
class Grouped:
    """Tiles of up to `rows` rows, skipped `band` rows at a time. A band of 0 is the matrix unit's."""

    int8: bool
    rows: int
    band: int
    waves: int
    chunk: int

    def constants(self, matrix: Matrix) -> Constants:
        """Return what csrc/rocm/tiling.h is compiled with."""
        block = encoded_block(matrix, self.int8)
        chunk = min(self.chunk, 2 * block)  # A thread stages at most one step.
        tile = {"ROWS": self.rows, "DOT_BAND": self.band, "MATRIX": not self.band, "WAVES": self.waves}
        return {"INT8": self.int8, "BLOCK": block, "CHUNK": chunk, **tile}


Variant = Decode | Grouped


def encoded_block(matrix: Matrix, int8: bool) -> int:
    """Return how many of the grouped path's activations share a step. In int8 they must share a scale too."""
    return math.gcd(matrix.group, 64) if int8 else 64


def choose(shape: LayerShape, call: Call, mode: Mode, target: Target) -> Variant:
    """Return the path and tiles for a call."""
    few = call.tokens <= ALWAYS_DECODE_TOKENS or (call.tokens <= DECODE_TOKENS and call.rows_per_expert <= 1)
    # Under batch invariance every size takes the grouped path, whose order of summation is the same for any tile.
    if few and not mode.batch_invariant:
        return Decode(mode.int8 == "always", 2 if call.tokens >= WIDE_TOKENS and shape.hidden % (2 * STRIP) == 0 else 1)
    short = call.rows_per_expert <= SHORT_ROWS_PER_EXPERT
    int8 = mode.int8 == "always" or (mode.int8 == "prefill" and (mode.batch_invariant or not short))
    return grouped_tiles([shape.gate_up, shape.down], short, int8, mode, target)


def grouped_tiles(matrices: list[Matrix], short: bool, int8: bool, mode: Mode, target: Target) -> Grouped:
    """Return the tallest tile that 256 registers hold, or a short one that leaves room for more waves."""
    if mode.matrix and not target.has_matrix_unit:
        raise ValueError(f"{target.name} has no matrix unit")
    wanted = target.family in ("rdna3", "rdna4") if mode.matrix is None else mode.matrix
    # One integer product must lie within one block.
    fits = wanted and all(encoded_block(matrix, int8) >= _MATRIX_STEP[target.family] for matrix in matrices)
    if fits and (mode.batch_invariant or not short):
        if target.family == "nvidia":
            return Grouped(int8, rows=64, band=0, waves=8, chunk=64)
        return Grouped(int8, rows=32 if int8 else 64, band=0, waves=4, chunk=64 if int8 else 32)
    if short:
        return Grouped(int8, rows=8, band=2, waves=2, chunk=64)
    return Grouped(True, rows=24, band=2, waves=2, chunk=64) if int8 else Grouped(False, 32, band=4, waves=2, chunk=32)


def decode_segments(depth: int, most_waves: int) -> tuple[int, int]:
    """Return how many k a wave takes at once, and how many waves share a row.

    Longer segments than 512 cost registers and save nothing, unless one takes the whole row.
    """

    def instructions(segment: int) -> int:
        return ceil_div(depth, segment) * (segment // 64 * 38 + 100)  # 38 a load; 100 to encode and sum a segment.

    segment = round_up(depth, 128) if depth <= 768 else min((512, 384, 256), key=instructions)
    count = ceil_div(depth, segment)
    return segment, ceil_div(count, ceil_div(count, most_waves))


def tokens_per_pass(shape: LayerShape, call: Call) -> int:
    """Return the size of the equal parts in which a call runs."""
    addressable = 2**30 // max(shape.gate_up.depth, shape.down.depth)  # Offsets into encoded rows have 31 bits.
    pairs = min(ROWS_PER_PASS * min(call.global_experts, 4 * call.experts) // call.experts, addressable)
    return ceil_div(call.tokens, ceil_div(call.tokens, pairs // call.top_k))
