"""What can be chosen within the GEMV and the GEMM, and the paths that are made of them."""

import math
from dataclasses import dataclass
from typing import Literal

from ..cards import Generation, Target
from ..toolchain.kernel import fields, template
from ..weights.formats import FORMATS, RUN, Dtype
from ..weights.shapes import DEPTH_MULTIPLE, STRIP, Matrix, ceil_div, round_up
from .plan import element, format_of, layout_of, member, stack_of

WORKGROUP_COLUMNS = 256
"""Of the GEMM. Only a dense layer's 16-bit weights have a narrower tile too."""
_SPLIT_WAVE_COLUMNS = 32
Encoding = Literal["ActFp16", "ActFp32", "ActScaledFp32", "ActInt8"]
"""As in csrc/rocm/core/encodings.h."""


@dataclass(frozen=True, kw_only=True)
class Gemv:
    """The GemvTile of csrc/rocm/core/gemv.h, which explains each field."""

    encoding: Encoding
    column_sets: int
    segment: int
    k_waves: int = 1
    rows: int = 1
    batch: int = 1
    team: int = 1

    @property
    def waves(self) -> int:
        return self.team * self.k_waves

    def columns(self, matrix: Matrix) -> int:
        """Return how many a workgroup takes."""
        return self.team * self.column_sets * column_set(matrix)

    def type(self, matrix: Matrix) -> str:
        tile = fields(
            "GemvTile",
            rows=self.rows,
            column_sets=self.column_sets,
            segment=self.segment,
            batch=self.batch,
            team=self.team,
            k_waves=self.k_waves,
        )
        encoding = _act_int8(matrix, math.gcd(matrix.group, 32)) if self.encoding == "ActInt8" else self.encoding
        return template("Gemv", layout_of(matrix), encoding, tile)


def column_set(matrix: Matrix) -> int:
    """Return the columns that a wave of the GEMV covers with one load."""
    return STRIP if matrix.is_packed else 4


def even_share(count: int, most: int) -> int:
    """Return how many, of at most `most`, should share `count` pieces of work so that none has far less."""
    return ceil_div(count, ceil_div(count, max(1, most)))


@dataclass(frozen=True, kw_only=True)
class Grouped:
    """The GEMM, on tiles of up to `rows` rows, skipped `band` rows at a time. A band of 0 is the matrix unit's."""

    int8: bool
    rows: int
    band: int
    waves: int
    chunk: int
    peeled: bool = False
    """See the Tiling of csrc/rocm/core/gemm_tile.h."""
    split_k: bool = False
    """Lanes share a column's k, as 16-bit weights need: see csrc/rocm/core/split_dot_tile.h."""
    scales_weights: bool = False
    """16-bit weights are scaled into fp16's range, column by column: see csrc/rocm/weights/row_major_gemm.h."""

    @property
    def columns(self) -> int:
        """Of a workgroup."""
        return self.waves * _SPLIT_WAVE_COLUMNS if self.split_k else WORKGROUP_COLUMNS

    @property
    def on_matrix_unit(self) -> bool:
        return self.band == 0

    @property
    def headers(self) -> tuple[str, ...]:
        if self.split_k:
            return ("core/split_dot_tile.h", "weights/row_major_gemm.h")
        return ("hardware/matrix_tile.h",) if self.on_matrix_unit else ()

    def layout(self, matrix: Matrix) -> str:
        if matrix.is_packed:
            return layout_of(matrix)
        shape = fields(
            "RowMajorGemmShape",
            columns=matrix.columns,
            width=matrix.depth,
            depth=matrix.padded_depth,
            scaled=self.scales_weights,
        )
        return template("RowMajorGemm", matrix.format.capitalize(), shape, *stack_of(matrix))

    def encoding(self, matrix: Matrix) -> str:
        return _act_int8(matrix, encoded_block(matrix, True)) if self.int8 else "ActFp16"

    def type(self, matrix: Matrix) -> str:
        # A thread stages one x_scale.
        chunk = math.gcd(self.chunk, 2 * encoded_block(matrix, self.int8), matrix.padded_depth)
        tiling = fields(
            "Tiling", rows=self.rows, waves=self.waves, chunk=chunk, scale_sums=scales_sums(matrix), peeled=self.peeled
        )
        on_dots = "SplitDotTile" if self.split_k else template("DotTile", self.band)
        product = "MatrixTile" if self.on_matrix_unit else on_dots
        return template("GemmTile", product, self.encoding(matrix), tiling)

    def encoded_bytes(self, matrix: Matrix, rows: int) -> dict[str, int]:
        """Return the scratch of input rows that are encoded for `matrix`."""
        scales = matrix.depth // encoded_block(matrix, True) if self.int8 else 1
        return {"x_values": rows * matrix.padded_depth * (1 if self.int8 else 2), "x_scales": rows * scales * 4}

    def encoder(self, matrix: Matrix, width: int, dtype: Dtype) -> str:
        return template("RowEncoder", element(dtype), self.encoding(matrix), width, matrix.padded_depth)


def scales_sums(matrix: Matrix) -> bool:
    """Tell whether the GEMM should scale sums, and keep weights exact, or scale the weights in fp16.

    A 4-bit float times its scale is exact in fp16. An integer's product is rounded, which is harmless around zero but
    not under the common offset that a zero point can give a group. From 64 k a group, scaling sums is cheaper too.
    """
    if not matrix.is_packed:
        return False
    if matrix.in_blocks:
        return True
    format = FORMATS[matrix.format]
    return format.scale == "fp32" or (format.is_integer and (matrix.has_zeros or matrix.group >= 64))


def encoded_block(matrix: Matrix, int8: bool) -> int:
    """Return how many of the GEMM's activations share an x_scale. In int8 they must lie in one group too."""
    return math.gcd(matrix.group, 64) if int8 else 64


def _act_int8(matrix: Matrix, block: int) -> str:
    return template("ActInt8", format_of(matrix), block)


# With 4 rows an expert on average, 2% of experts have more than a short tile's 8 and are read twice.
SHORT_ROWS_PER_EXPERT = 4
_MATRIX_K_STEP: dict[Generation, int] = {"rdna3": 16, "rdna4": 32, "nvidia": 64}  # k of one product in matrix_tile.h
_NVIDIA_LOW_ROWS_PER_EXPERT = 24
_NARROW_BITS = 5  # Up to here, a short tile has the registers for a longer chunk.


def grouped_tiles(
    matrices: list[Matrix],
    target: Target,
    *,
    rows_per_expert: float,
    int8: bool = False,
    batch_invariant: bool = False,
    matrix_unit: bool | None = None,
) -> Grouped:
    """Return the tallest tile that 256 registers hold, or a short one that leaves room for more waves."""
    short = rows_per_expert <= SHORT_ROWS_PER_EXPERT
    matrix = on_matrix_unit(matrices, target, int8=int8, wanted=matrix_unit)
    if target.family == "nvidia":
        if matrix:
            low = rows_per_expert <= _NVIDIA_LOW_ROWS_PER_EXPERT
            return Grouped(int8=int8, rows=32 if low else 64, band=0, waves=8, chunk=128 if low else 64)
        if not int8:  # With its conversions, a taller tile's loop overflows the instruction cache.
            return Grouped(int8=False, rows=8, band=2, waves=2, chunk=32)
    if matrix and (batch_invariant or not short):
        return Grouped(int8=int8, rows=32 if int8 else 64, band=0, waves=4, chunk=64 if int8 else 32)
    if short:
        chunk = 64 if matrices[0].bits <= _NARROW_BITS else 32
        return Grouped(int8=int8, rows=8, band=2, waves=2, chunk=chunk, peeled=target.family != "nvidia")
    if int8:
        return Grouped(int8=True, rows=24, band=2, waves=2, chunk=64)
    return Grouped(int8=False, rows=32, band=4, waves=2, chunk=32)


def row_major_tile(matrix: Matrix, target: Target, *, rows: int, waves: int, chunk: int) -> Grouped:
    """Return a tile for 16-bit weights. All such tiles sum in one order, so a row has the same bits in each."""
    return Grouped(
        int8=False,
        rows=rows,
        band=4,
        waves=waves,
        chunk=chunk,
        split_k=True,
        scales_weights=needs_fp32(matrix, target.dot_flushes_subnormals),
    )


def input_encoding(matrix: Matrix, target: Target) -> Encoding:
    """Return the form in which 16-bit rows meet `matrix` in the GEMV. Only fp16 has a dot, and only on a Radeon."""
    if target.family == "nvidia" or needs_fp32(matrix, target.dot_flushes_subnormals):
        return "ActFp32"
    return "ActFp16"


def needs_fp32(matrix: Matrix, dot_flushes_subnormals: bool) -> bool:
    """Tell whether the fp16 dot would lose some weights. Packed ones are normal, but 16-bit ones stay as they are."""
    return matrix.format == "bf16" or (matrix.format == "fp16" and dot_flushes_subnormals)


def segment_for(matrix: Matrix, most: int = 768) -> int:
    """Return how many k a wave takes at once. Over 512 costs registers and saves nothing, unless it is all."""

    def instructions(segment: int) -> int:
        return ceil_div(matrix.depth, segment) * (segment // 64 * 54 + 70)  # 54 a load; 70 to stage and sum a segment.

    if matrix.depth <= most:
        return round_up(matrix.depth, 128)
    segments = [segment for segment in (512, 384, 256, 128) if segment <= most]
    if matrix.in_blocks:  # A segment that cut a block, or ran past the end, would read some bytes twice.
        whole = [segment for segment in segments if segment % matrix.group == 0 == matrix.depth % segment]
        segments = [segment for segment in whole if segment > 128] or segments
    return min(segments, key=instructions)


def segment_multiple(matrix: Matrix) -> int:
    """Return what every segment must be a multiple of. In GGUF's types, four lanes each take a whole run."""
    return 4 * RUN if matrix.in_blocks else DEPTH_MULTIPLE


def codebook_bytes(matrix: Matrix) -> int:
    """Return the LDS that a matrix's codebooks take."""
    return sum({format.codebook: format.codebook_bytes for format in matrix.block_formats}.values())


def on_matrix_unit(matrices: list[Matrix], target: Target, *, int8: bool, wanted: bool | None) -> bool:
    """Tell whether the GEMM runs on the matrix unit. Unless `wanted` says, it does on the Radeons that have one."""
    if wanted and not target.has_matrix_unit:
        raise ValueError(f"{target.name} has no matrix unit")
    if wanted is None:
        wanted = target.family in ("rdna3", "rdna4")

    def fits(matrix: Matrix) -> bool:
        """One product must lie within one block of integers, and under one scale where its sums are scaled."""
        k_step = _MATRIX_K_STEP[target.family]
        if matrix.in_blocks:  # Every lane along k unpacks a whole run, which is too much for four of them.
            return all(min(format.scale_span, RUN) >= k_step for format in matrix.block_formats)
        return encoded_block(matrix, int8) >= k_step and not (scales_sums(matrix) and matrix.group % k_step)

    return wanted and all(map(fits, matrices))


WAVES_A_UNIT = 4  # That fill a card. A unit has two SIMDs: each then has a second wave to run.
PREPARE_WAVES = 8
ENCODER = member("encoder", x="x", values="x_values", x_scales="x_scales", x_stride="x_stride")
ENCODED = member("x", values="x_values", x_scales="x_scales", row_scales="x_scales")
"""The RowEncoder and the EncodedRows of csrc/rocm/core/gemm_staging.h."""
