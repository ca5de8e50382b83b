"""The choice of path and tiles for a dense layer. As in tiles.py, a Radeon's rests on counts, and is not timed."""

import functools
from dataclasses import dataclass, replace

from ...cards import Target
from ...core.tiles import (
    WAVES_A_UNIT,
    WORKGROUP_COLUMNS,
    Encoding,
    Gemv,
    Grouped,
    column_set,
    even_share,
    grouped_tiles,
    input_encoding,
    row_major_tile,
    segment_for,
    segment_multiple,
)
from ...weights.formats import Dtype
from ...weights.shapes import DenseShape, Matrix, ceil_div, round_up


@dataclass(frozen=True)
class LinearCall:
    """One call of a dense layer."""

    rows: int
    dtype: Dtype = "fp16"
    fp32_output: bool = False
    batch_invariant: bool = False
    few_columns: bool = False
    """The matrix is small enough to stay in the cache, and much waits for its result."""
    always_ours: bool = False
    """Keep to our kernels even where torch's GEMM is as good, so that ours can be counted and timed."""

    @property
    def output_dtype(self) -> Dtype:
        return "fp32" if self.fp32_output else self.dtype


# The path.
GEMV_ROWS = 64  # A V620 issues 43 instructions while it reads a 16-bit weight, so memory is the limit up to about here.
_CACHED_ROWS = 8  # Of a call with few columns: reading the matrix again is quicker than summing parts of K.
_SLAB_ROWS = (4, 8, 16)  # Each height is a kernel to compile, and rows that a call lacks cost only registers.
_TALLEST_PACKED, _TALLEST_16_BIT = 16, 32  # The registers hold these rows' sums; packed weights also have scales.

# Filling the card.
_MOST_PARTS = 16  # Of K. The last workgroup to arrive holds all of their sums in registers at once.
_MOST_K_WAVES = 8  # Eight short segments are 4 KB of a 16-bit row. More waves would only add sums to hand over.
_MOST_STAGING_WAVES = 4  # That each stage several rows. Their 8 KiB apiece leave LDS for three such workgroups.
_JOINING_TRIPS = 3  # The last of K's parts to arrive waits for its stores, for the counter, and for the parts' sums.
_LEAST_BUSY_SHARE = 0.75  # Of the units, that must have a workgroup. 2,048 packed columns give 64 to a V620's 72.
_IN_FLIGHT_BYTES_A_UNIT = 28_111  # What a V620 reads in 4 us, several times its memory's latency, over its 72 units.
_SPLIT_BYTES = 2**20  # A smaller matrix is read in less time than the last workgroup's trips to join the parts take.
_WIDE_COLUMNS_A_UNIT = 128  # Two strips a wave halve the staging, and from here still leave a unit four workgroups.

# The k that a wave loads at once. Its weights, and the rows that it stages, must fit in registers beside the sums.
_LONG_SEGMENT, _SHORT_SEGMENT, _SHORTEST_FP32_SEGMENT = 512, 256, 128
_FEW_ROWS = 8  # Up to here, sums leave room for 16-bit weights to take a longer segment.

# A slab's waves.
_LANE_COLUMNS = 4  # Each read of a row from LDS then feeds four dots.
_TEAMS = (4, 8)  # Waves that share the staged rows. Each stages whole rows, so a team has no more waves than rows.
_BATCH_WORDS = 16  # Of each column, unpacked before going through the rows, so that a row's branch is paid for seldom.

# What a slab costs besides dots and unpacking, in vector instructions, from gfx1030's counts.
_STAGE_COST = 2.2  # To stage one value of a row, which all of a workgroup's columns share.
_START_COST = 8  # For a lane to start a segment, by column, which all rows share.
_SUM_UP_COST = 6  # For a lane to join and hand over one sum.
_PADDING_COST = 1 / 8  # For k past the matrix's end. Its dots cost 1/2, but no more memory is read for them.

# Timed on an H200.
_NVIDIA_WORKGROUPS_A_UNIT = 4  # A quarter as many take twice as long at 8 rows.
_NVIDIA_WIDE_COLUMNS_A_UNIT = 32  # From here, two sets of 16-bit columns a wave still give that many workgroups.
_NVIDIA_HUGE_COLUMNS = 2**18  # So many fill the card with any tile, and get a Radeon's.
_NVIDIA_GEMM_WAVES_A_UNIT = 2  # Its times were taken with the GEMM starting at about this many.


@dataclass(frozen=True)
class Slabs:
    """The GEMV, on slabs of `gemv.rows` rows, with K split among `parts` workgroups."""

    gemv: Gemv
    parts: int = 1


LinearVariant = Slabs | Grouped | None
"""None is torch's own GEMM."""


def choose_linear(shape: DenseShape, call: LinearCall, target: Target) -> LinearVariant:
    """Return the path and tiles for a call. Each variant serves one unbroken range of row counts."""
    matrix, encoding = shape.matrix, input_encoding(shape.matrix, target)
    if call.rows <= (_CACHED_ROWS if call.few_columns else 1) and not call.batch_invariant:
        return _one_row(matrix, encoding, target)

    if not matrix.is_packed and (call.batch_invariant or call.rows > GEMV_ROWS):
        if _torch_is_good(matrix, call, target):
            return None
        if target.family != "nvidia" or call.always_ours:  # Without an fp16 dot, the GEMM gains nothing on the GEMV.
            return _row_major_gemm(matrix, call.rows, target)

    if encoding == "ActFp32" and matrix.is_packed and call.dtype == "bf16":
        encoding = "ActScaledFp32"
    tallest = _TALLEST_PACKED if matrix.is_packed else _TALLEST_16_BIT
    if call.batch_invariant:
        return _slab(matrix, encoding, tallest, target, most_parts=1)
    if call.rows <= GEMV_ROWS:
        rows = next((rows for rows in _SLAB_ROWS if call.rows <= rows), tallest)
        slab = _slab(matrix, encoding, rows, target, most_parts=_MOST_PARTS)
        may_shorten = rows <= _FEW_ROWS and target.family != "nvidia"
        return _with_shorter_chain(matrix, slab, call.dtype, target) if may_shorten else slab

    if matrix.is_packed:
        gemm = grouped_tiles([matrix], target, rows_per_expert=GEMV_ROWS)
        tiles = ceil_div(call.rows, gemm.rows) * ceil_div(matrix.columns, WORKGROUP_COLUMNS)
        waves_a_unit = _NVIDIA_GEMM_WAVES_A_UNIT if target.family == "nvidia" else WAVES_A_UNIT
        if tiles * gemm.waves >= waves_a_unit * target.compute_units or gemm.on_matrix_unit:
            return gemm
    return _slab(matrix, encoding, tallest, target, most_parts=1)


def _row_major_gemm(matrix: Matrix, rows: int, target: Target) -> Grouped:
    """Take the tallest tile that the registers hold, unless only a smaller one has waves enough to fill the card."""
    large = row_major_tile(matrix, target, rows=32, waves=8, chunk=64)
    waves = ceil_div(rows, large.rows) * ceil_div(matrix.columns, large.columns) * large.waves
    if waves >= WAVES_A_UNIT * target.compute_units:
        return large
    return row_major_tile(matrix, target, rows=16, waves=2, chunk=128)  # With few waves, each must have more in flight.


def _torch_is_good(matrix: Matrix, call: LinearCall, target: Target) -> bool:
    if matrix.format != call.output_dtype or call.batch_invariant or call.always_ours:
        return False
    if call.dtype == "bf16":
        return target.has_matrix_unit  # On RDNA2, owners time rocBLAS 5-15x slower in bf16.
    return not target.dot_flushes_subnormals  # rocBLAS multiplies on the same dot, and would lose small weights.


def _one_row(matrix: Matrix, encoding: Encoding, target: Target) -> Slabs:
    """Waves share their columns and take turns along K, so that even a small matrix fills the card in one launch."""
    units = target.compute_units
    if target.family == "nvidia" and matrix.columns < _NVIDIA_HUGE_COLUMNS:
        is_wide = not matrix.is_packed and matrix.columns >= _NVIDIA_WIDE_COLUMNS_A_UNIT * units
        gemv = Gemv(encoding=encoding, column_sets=2 if is_wide else 1, segment=_SHORT_SEGMENT)
        return _along_k(matrix, gemv, _MOST_K_WAVES)

    if matrix.is_packed:
        column_sets = 2 if matrix.bits <= 4 and matrix.columns >= _WIDE_COLUMNS_A_UNIT * units else 1
        segment = segment_for(matrix, _LONG_SEGMENT)
    else:  # As many columns a lane as leave each unit a workgroup.
        column_sets = next((sets for sets in (4, 2) if matrix.columns >= sets * column_set(matrix) * units), 1)
        longest = _SHORT_SEGMENT if column_sets == _LANE_COLUMNS else _LONG_SEGMENT
        segment = min(longest, _whole_depth(matrix))
    gemv = Gemv(encoding=encoding, column_sets=column_sets, segment=segment)

    if _blocks(matrix, gemv) < units and matrix.nbytes > _SPLIT_BYTES:
        return _split(matrix, gemv, workgroups=units, most_parts=_MOST_PARTS)
    if not matrix.is_packed:
        # A workgroup reads whole rows. Waves that each began on the same 512 bytes of rows 4 KB apart could crowd two
        # memory channels: a kernel with that pattern is published at 2,300 us on a V620, against 1,277 for whole rows.
        return _along_k(matrix, gemv, _MOST_K_WAVES)
    # Once enough bytes are in flight, a wave had better go on through K: it then has fewer sums to hand over.
    wanted_bytes = target.compute_units * _IN_FLIGHT_BYTES_A_UNIT
    segment_bytes = matrix.columns * segment * matrix.bits // 8
    return _along_k(matrix, gemv, min(_MOST_K_WAVES, ceil_div(wanted_bytes, segment_bytes)))


@functools.cache
def _slab(matrix: Matrix, encoding: Encoding, rows: int, target: Target, most_parts: int) -> Slabs:
    """Waves share the rows, and a lane has four columns. Of the tiles that fill the card, take the cheapest."""
    octet_words = 4 if encoding == "ActFp16" else 8
    gemv = Gemv(
        encoding=encoding,
        column_sets=_LANE_COLUMNS // 2 if matrix.is_packed else _LANE_COLUMNS,  # A lane has two columns of a strip.
        segment=min(_longest_segment(matrix, encoding, rows), _whole_depth(matrix)),
        rows=rows,
        batch=_BATCH_WORDS // octet_words,
        team=_TEAMS[0],
    )
    if target.family == "nvidia":
        if rows <= _FEW_ROWS:
            gemv = replace(gemv, column_sets=gemv.column_sets // 2)
        return _split(matrix, gemv, workgroups=_NVIDIA_WORKGROUPS_A_UNIT * target.compute_units, most_parts=most_parts)

    def idle_units_and_cost(tile: Slabs) -> tuple[int, float]:
        idle = max(0, target.compute_units - _blocks(matrix, tile.gemv) * tile.parts) if most_parts > 1 else 0
        return idle, _overhead(matrix, tile)

    teams = [team for team in _TEAMS if team <= rows] if most_parts > 1 else [gemv.team]
    segments = dict.fromkeys((_SHORT_SEGMENT, _SHORTEST_FP32_SEGMENT, segment_multiple(matrix)))
    shorter = [each for each in segments if each < gemv.segment]
    gemvs = [replace(gemv, team=team, segment=segment) for team in teams for segment in (gemv.segment, *shorter)]
    tiles = [_split(matrix, each, workgroups=target.compute_units, most_parts=most_parts) for each in gemvs]
    return min(tiles, key=idle_units_and_cost)


def _with_shorter_chain(matrix: Matrix, split: Slabs, dtype: Dtype, target: Target) -> Slabs:
    """Share K among a workgroup's waves in place of several workgroups, where that saves trips to memory.

    Each wave then stages the rows for itself, which by gfx1030's counts adds up to 5% to the instructions.
    """
    alone = replace(split.gemv, team=1)
    blocks = _blocks(matrix, alone)
    if split.parts == 1 or blocks < _LEAST_BUSY_SHARE * target.compute_units:
        return split
    waves = min(_MOST_STAGING_WAVES, ceil_div(WAVES_A_UNIT * target.compute_units, blocks))
    longest = min(_longest_segment(matrix, alone.encoding, alone.rows), _whole_depth(matrix))
    shorter = [each for each in (_SHORT_SEGMENT, _SHORTEST_FP32_SEGMENT) if each < longest]
    segments = (longest, *shorter)
    segment = next((each for each in segments if ceil_div(matrix.depth, each) >= waves), segments[-1])
    if (alone.rows, segment) == (_FEW_ROWS, _LONG_SEGMENT) and (matrix.bits, dtype) != (4, "fp16"):
        return split  # Staging so much would add a tenth to the instructions, and take nearly all the registers.
    whole = _along_k(matrix, replace(alone, segment=segment), waves)
    return min(split, whole, key=lambda tile: _trips_to_memory(matrix, tile))


def _trips_to_memory(matrix: Matrix, tile: Slabs) -> int:
    """Return the longest chain of accesses in which each waits for the one before. A segment's loads fly together."""
    segments = ceil_div(matrix.depth, tile.gemv.segment * tile.gemv.k_waves * tile.parts)
    return segments + (_JOINING_TRIPS if tile.parts > 1 else 0)


def _whole_depth(matrix: Matrix) -> int:
    """Return the segment that takes all of K."""
    return round_up(matrix.depth, segment_multiple(matrix))


def _longest_segment(matrix: Matrix, encoding: Encoding, rows: int) -> int:
    if encoding != "ActFp16":
        return _SHORT_SEGMENT if matrix.is_packed or rows <= _FEW_ROWS else _SHORTEST_FP32_SEGMENT
    has_room = (matrix.bits == 4 and not matrix.in_blocks) or (not matrix.is_packed and rows <= _FEW_ROWS)
    return _LONG_SEGMENT if has_room else _SHORT_SEGMENT


def _overhead(matrix: Matrix, tile: Slabs) -> float:
    """Return a slab's instructions for each weight and row, besides dots and unpacking."""
    gemv, k_lanes = tile.gemv, 4 if matrix.is_packed else 8  # As the Layouts divide a wave.
    part = ceil_div(ceil_div(matrix.depth, gemv.segment), tile.parts) * gemv.segment
    staging = _STAGE_COST / gemv.columns(matrix)
    starting = _START_COST * k_lanes / gemv.segment / gemv.rows
    summing_up = _SUM_UP_COST * k_lanes / part
    padding = _PADDING_COST * (part * tile.parts / matrix.depth - 1)
    return staging + starting + summing_up + padding


def _along_k(matrix: Matrix, gemv: Gemv, most_waves: int) -> Slabs:
    """Share K evenly among the waves of one workgroup."""
    return Slabs(replace(gemv, k_waves=even_share(ceil_div(matrix.depth, gemv.segment), most_waves)))


def _split(matrix: Matrix, gemv: Gemv, *, workgroups: int, most_parts: int) -> Slabs:
    """Split K into the fewest parts that give so many workgroups."""
    even = [even_share(ceil_div(matrix.depth, gemv.segment), most) for most in range(1, most_parts + 1)]
    return Slabs(gemv, next((parts for parts in even if parts * _blocks(matrix, gemv) >= workgroups), even[-1]))


def _blocks(matrix: Matrix, gemv: Gemv) -> int:
    return ceil_div(matrix.columns, gemv.columns(matrix))
