"""The launches of a hyper-connection: two on the GEMV, or three on the GEMM. The tiles rest on counts, not on times."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from ...cards import Target
from ...core.plan import ABSENT, Arguments, Launch, Plan, element, first_sizes, headers_of, member, named
from ...core.tiles import (
    PREPARE_WAVES,
    WAVES_A_UNIT,
    Encoding,
    Gemv,
    Grouped,
    column_set,
    even_share,
    grouped_tiles,
    input_encoding,
    row_major_tile,
    segment_multiple,
)
from ...toolchain.kernel import template
from ...weights import limits
from ...weights.formats import INT8_GROUP, Dtype, block_format
from ...weights.shapes import DEPTH_MULTIPLE, STRIP, Matrix, block_matrix, ceil_div, dense_shape, round_up

STREAMS = 4
"""A value's gates are as many sums as an epilogue gets at once."""
_HIDDEN_MULTIPLE = 128  # The shortest segment, which must end where a stream does.
_MOST_HIDDEN = 4096  # Two waves hold a whole stream in their registers.
_MOST_RANK = 1024

# The path. `down` has few columns, so its GEMM keeps few waves busy for all of K until there are many tokens.
_GEMV_TOKENS, _PACKED_GEMV_TOKENS = 64, 256  # About where the two paths' instructions on the busiest SIMD cross.
_SLAB_TOKENS = (1, 4, 8)  # Further slabs of 8 run at the same time, and find the weights in the cache.

# The GEMV. What a wave stages takes three tensors or four parts, so registers bound its segment.
_WAVE_COLUMNS = 16
_MOST_DOWN_SEGMENT = {1: 256, 4: 256, 8: 128}  # By a slab's tokens.
_MOST_DOWN_WAVES = {1: 10, 4: 5, 8: 5}  # Ten take Flash-Next's stream in one trip. Five leave LDS for all workgroups.
_MOST_UP_SEGMENT = 320  # Flash-Next's rank, so that is one trip too.

# The GEMM.
_TALL_TILE = 32


@dataclass(frozen=True, kw_only=True)
class HyperShape:
    """What a hyper-connection's kernels are compiled for. Raises ValueError for one that they cannot take."""

    hidden: int
    rank: int
    dtype: Dtype
    int8: bool = False
    """A matrix that is not in blocks is in int8, and not in `dtype`."""
    down_blocks: str | None = None
    """The GGUF type of `down`, if it has one. The next is that of `up`."""
    up_blocks: str | None = None
    injector: Dtype | None = None
    """The type of the injection's rows, if they lie apart from `down`, as they must if either came in blocks."""

    def __post_init__(self) -> None:
        limits.check_range("the hidden size", self.hidden, _HIDDEN_MULTIPLE, _MOST_HIDDEN)
        if self.hidden % _HIDDEN_MULTIPLE:
            raise ValueError(f"the hidden size is {self.hidden:,}, which is not a multiple of {_HIDDEN_MULTIPLE}")
        limits.check_range("the rank", self.rank, limits.MULTIPLE, _MOST_RANK)
        limits.check_size("the rank", self.rank)
        if self.up_blocks and self.rank % block_format(self.up_blocks).block:
            raise ValueError(f"the rank is {self.rank:,}, which is no multiple of the blocks of {self.up_blocks}")
        if self.down_blocks and not self.injector:
            raise ValueError(f"down is in {self.down_blocks}, so the injection's rows must lie apart")

    @property
    def width(self) -> int:
        return STREAMS * self.hidden

    @property
    def part_columns(self) -> int:
        """What the first product gives: the rank, the injection, and padding."""
        return self.rank + STRIP

    @property
    def down(self) -> Matrix:
        return self._matrix(self.rank if self.injector else self.part_columns, self.width, self.down_blocks)

    @property
    def up(self) -> Matrix:
        return self._matrix(self.width, self.rank, self.up_blocks)

    def _matrix(self, outputs: int, inputs: int, blocks: str | None) -> Matrix:
        if blocks:
            return block_matrix(outputs, inputs, blocks)
        return dense_shape(outputs, inputs, "int8" if self.int8 else self.dtype, INT8_GROUP).matrix

    def __str__(self) -> str:
        plain = f"int8 group {INT8_GROUP} (from {self.dtype})" if self.int8 else self.dtype
        weights = " and ".join(dict.fromkeys((self.down_blocks or plain, self.up_blocks or plain)))
        return f"{weights}, {STREAMS} streams of {self.hidden}, rank {self.rank}"


@dataclass(frozen=True, kw_only=True)
class OnGemv:
    down: Gemv
    up: Gemv


@dataclass(frozen=True, kw_only=True)
class OnGemm:
    down: Grouped
    up: Grouped


Variant = OnGemv | OnGemm


@functools.lru_cache(maxsize=4096)
def plan_hyper_connection(shape: HyperShape, tokens: int, target: Target, batch_invariant: bool = False) -> Plan:
    return plan_variant(shape, tokens, choose_variant(shape, tokens, target, batch_invariant))


def variants(shape: HyperShape, target: Target, batch_invariant: bool) -> list[Variant]:
    """Return every variant that some number of tokens takes."""
    return list(first_sizes(lambda tokens: choose_variant(shape, tokens, target, batch_invariant)))


def choose_variant(shape: HyperShape, tokens: int, target: Target, batch_invariant: bool) -> Variant:
    if batch_invariant:
        return _gemv_tiles(shape, _SLAB_TOKENS[-1], target)
    if tokens <= (_PACKED_GEMV_TOKENS if shape.down.is_packed else _GEMV_TOKENS):
        return _gemv_tiles(shape, next((each for each in _SLAB_TOKENS if tokens <= each), _SLAB_TOKENS[-1]), target)
    return _gemm_tiles(shape, tokens, target)


def _gemv_tiles(shape: HyperShape, rows: int, target: Target) -> OnGemv:
    """The waves of `down` share a stream's k. Those of `up`, whose K is short, share the rows and each stage one."""

    def encoding(matrix: Matrix) -> Encoding:
        chosen = input_encoding(matrix, target)
        return "ActScaledFp32" if chosen == "ActFp32" and matrix.is_packed and rows > 1 else chosen

    segment = _MOST_DOWN_SEGMENT[rows] if shape.hidden % _MOST_DOWN_SEGMENT[rows] == 0 else _HIDDEN_MULTIPLE
    down = Gemv(
        encoding=encoding(shape.down),
        column_sets=_WAVE_COLUMNS // column_set(shape.down),
        segment=segment,
        rows=rows,
        k_waves=even_share(shape.hidden // segment, _MOST_DOWN_WAVES[rows]),
    )
    up = Gemv(
        encoding=encoding(shape.up),
        column_sets=_WAVE_COLUMNS // column_set(shape.up),
        segment=round_up(min(_MOST_UP_SEGMENT, shape.rank), segment_multiple(shape.up)),
        rows=rows,
        team=rows,
    )
    return OnGemv(down=down, up=up)


def _gemm_tiles(shape: HyperShape, tokens: int, target: Target) -> OnGemm:
    def tall(matrix: Matrix, waves: int) -> Grouped:
        if matrix.is_packed:
            return grouped_tiles([matrix], target, rows_per_expert=_TALL_TILE, matrix_unit=False)
        return row_major_tile(matrix, target, rows=_TALL_TILE, waves=waves, chunk=64)

    down = tall(shape.down, waves=4)  # Eight would mostly have no columns.
    waves = ceil_div(tokens, down.rows) * ceil_div(shape.down.columns, down.columns) * down.waves
    if waves < WAVES_A_UNIT * target.compute_units and not shape.down.is_packed:
        down = row_major_tile(shape.down, target, rows=16, waves=2, chunk=128)
    return OnGemm(down=down, up=tall(shape.up, waves=8))


def plan_variant(shape: HyperShape, tokens: int, variant: Variant) -> Plan:
    """Return the launches of a given variant. Its kernels do not depend on the number of tokens."""
    return _on_gemv(shape, tokens, variant) if isinstance(variant, OnGemv) else _on_gemm(shape, tokens, variant)


_STREAMS = member(
    "x",
    **named(
        "streams", "block_output", "injection", "norm_weight", "combined", "streams_stride", "block_stride", "epsilon"
    ),
)


def _streams_type(shape: HyperShape) -> str:
    return template("Streams", element(shape.dtype), shape.hidden)


def _injector(shape: HyperShape) -> tuple[str, Arguments]:
    """Return the type of a kernel's `injector`, and its arguments."""
    if not shape.injector:
        return ABSENT, {"injector": None}
    return template("Injector", element(shape.injector), shape.hidden), member("injector", weights="injector")


def _on_gemv(shape: HyperShape, tokens: int, tiles: OnGemv) -> Plan:
    slabs = ceil_div(tokens, tiles.down.rows)
    injector, of_injector = _injector(shape)
    down = Launch.of(
        "hyper_connections/hyper_down_decode.h",
        template("HyperDownDecode", tiles.down.type(shape.down), _streams_type(shape), injector, shape.part_columns),
        tiles.down.waves,
        (slabs, tiles.down.rows + shape.down.columns // tiles.down.columns(shape.down), STREAMS),
        {**_STREAMS, **of_injector, "weights": "down", **named("parts", "normed", "inverse_rms"), "tokens": tokens},
        *headers_of(shape.down),
    )
    low = template("JoinedParts", shape.rank, shape.part_columns)
    up = Launch.of(
        "hyper_connections/hyper_up_decode.h",
        template("HyperUpDecode", tiles.up.type(shape.up), low, element(shape.dtype)),
        tiles.up.waves,
        (slabs, shape.width // tiles.up.columns(shape.up) + 1),
        {
            **member("low", parts="parts", inverse_rms="inverse_rms", tokens=tokens),
            "weights": "up",
            **named("normed", "block_input", "next_injection"),
        },
        *headers_of(shape.up),
    )
    floats = {"parts": STREAMS * shape.part_columns, "normed": shape.width, "inverse_rms": STREAMS}
    return Plan((down, up), {name: tokens * count * 4 for name, count in floats.items()})


def _on_gemm(shape: HyperShape, tokens: int, tiles: OnGemm) -> Plan:
    def product(name: str, matrix: Matrix, tile: Grouped, epilogue: str, arguments: Arguments) -> Launch:
        scales = f"{name}_scales" if tile.scales_weights else None
        return Launch.of(
            "hyper_connections/hyper_grouped.h",
            template("HyperGrouped", tile.layout(matrix), tile.type(matrix), epilogue),
            tile.waves,
            (ceil_div(tokens, tile.rows), ceil_div(matrix.columns, tile.columns)),
            {**arguments, "weights": name, "weight_scales": scales, "tokens": tokens},
            *headers_of(matrix),
            *tile.headers,
        )

    low: Arguments = {"values": "low", "x_scales": "low_scales", "row_scales": "low_row_scales"}
    down = product(
        "down",
        shape.down,
        tiles.down,
        template("StoreLow", shape.rank, not shape.injector),
        member("x", values="normed", x_scales=None, row_scales="normed_scales")
        | member("out", **low, next_injection="next_injection"),
    )
    up = product(
        "up",
        shape.up,
        tiles.up,
        template("StoreMixedRows", element(shape.dtype), shape.hidden),
        member("x", **low) | member("out", **named("normed", "normed_scales", "block_input")),
    )
    blocks = ceil_div(shape.rank, DEPTH_MULTIPLE)
    scratch = {
        "normed": tokens * shape.width * 2,
        "normed_scales": tokens * 4,
        "low": tokens * blocks * DEPTH_MULTIPLE * 2,
        "low_scales": tokens * blocks * 4,
        "low_row_scales": tokens * 4,
    }
    scaled = {
        name: matrix
        for name, matrix, tile in (("down", shape.down, tiles.down), ("up", shape.up, tiles.up))
        if tile.scales_weights
    }
    scratch |= {f"{name}_scales": matrix.columns * 4 for name, matrix in scaled.items()}
    return Plan((_prepare(shape, tokens, scaled), down, up), scratch)


def _prepare(shape: HyperShape, tokens: int, scaled: Mapping[str, Matrix]) -> Launch:
    """`scaled` has the 16-bit matrices whose columns need scales."""
    injector, arguments = _injector(shape)
    scalers, columns = [], []
    for name in ("down", "up"):
        matrix = scaled.get(name)
        scalers.append(template("ColumnScaler", element(shape.dtype), matrix.depth) if matrix else ABSENT)
        columns.append(matrix.columns if matrix else 0)
        arguments |= member(name, weights=name, found=f"{name}_scales") if matrix else {name: None}
    outputs = named("normed", "normed_scales", "low_row_scales", "next_injection")
    return Launch.of(
        "hyper_connections/hyper_prepare.h",
        template("HyperPrepare", _streams_type(shape), injector, *scalers, columns[0]),
        PREPARE_WAVES,
        (tokens + sum(columns) // PREPARE_WAVES,),
        {**_STREAMS, **outputs, **arguments, "tokens": tokens},
        *(["weights/row_major_gemm.h"] if scaled else []),
    )
