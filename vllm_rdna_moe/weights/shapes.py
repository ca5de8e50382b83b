"""What a layer's kernels are compiled for: its sizes, groups and activation, and where its packed parts lie.

`PRESETS` are the expert layers of well-known models, for benchmarks and tests.
"""

import dataclasses
import functools
import itertools
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..cards import LINE_BYTES
from .activation import Activation
from .formats import BLOCK_FORMATS, FORMATS, RUN, BlockFormat, block_format

DEPTH_MULTIPLE = 64
"""K is padded to this: the longest run of k that any kernel takes at once."""
STRIP = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Stack(NamedTuple):
    """What a 16-bit expert's matrix has beyond a dense layer's.

    Its terms are fp32: each column's scale for the GEMM, and then each column's bias, if it has them.
    """

    halves: bool
    """All gate rows come before the up rows. The kernels' columns, and so the terms, alternate."""
    padded_columns: int
    """That the GEMM writes, as the next one's K is padded."""
    terms_at: int
    terms_stride: int
    """Bytes from one expert's terms to the next one's, or 0 if they follow each expert's weights."""


@dataclass(frozen=True)
class Matrix:
    """A matrix as the kernels read it. Packed, it is padded, and lies as layout.py or block_layout.py draws it."""

    columns: int
    depth: int
    group: int
    has_zeros: bool
    has_bias: bool
    format: str = "int4"
    stack: Stack | None = None
    odd_format: str | None = None
    """Given for GGUF's blocks alone, where `format` is that of the even columns, and a `group` shares a scale."""

    @staticmethod
    def from_fields(fields: list[Any]) -> "Matrix":
        matrix = Matrix(*fields)
        return dataclasses.replace(matrix, stack=matrix.stack and Stack(*matrix.stack))

    @property
    def is_packed(self) -> bool:
        return self.in_blocks or self.format in FORMATS

    @property
    def in_blocks(self) -> bool:
        return self.odd_format is not None

    @property
    def block_formats(self) -> tuple[BlockFormat, ...]:
        """Those of the even and the odd columns, if the matrix is in blocks."""
        return (BLOCK_FORMATS[self.format], BLOCK_FORMATS[self.odd_format]) if self.odd_format else ()

    @property
    def planes(self) -> tuple[int, int, int, int]:
        """The bytes of a run of two columns that are loaded 16 at a time, 8, 4, and the rest."""
        words = sum(format.run_bytes // 4 for format in self.block_formats)
        tails = sum(format.run_bytes % 4 for format in self.block_formats)
        if tails > 2:
            words, tails = words + 1, 0
        return words // 4 * 16, (words & 2) * 4, (words & 1) * 4, tails

    @property
    def edges(self) -> tuple[int, ...]:
        """Where each piece of a packed matrix starts, and the last ends. Each piece lies strip after strip."""
        if not self.in_blocks:
            return 0, self.scales_at, self.factors_at, self.biases_at, self.zeros_at, self.zeros_end
        planes = (self.columns // 2 * self.depth // RUN * width for width in self.planes)
        return 0, *itertools.accumulate(planes), self.biases_at, self.zeros_at

    @property
    def bits(self) -> int:
        """Of a weight's code. In blocks, of the larger type, and rounded up."""
        if self.in_blocks:
            return max(ceil_div(format.bits, format.width) + bool(format.sign_bits) for format in self.block_formats)
        return FORMATS[self.format].bits if self.is_packed else 16

    @property
    def padded_depth(self) -> int:
        """The k that the GEMM runs over. Only a packed matrix is stored with that many."""
        return round_up(self.depth, DEPTH_MULTIPLE)

    @property
    def padded_columns(self) -> int:
        return self.stack.padded_columns if self.stack else self.columns

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, self.group)

    @property
    def scales_at(self) -> int:
        if self.in_blocks:
            return self.columns // 2 * self.depth // RUN * sum(self.planes)
        return self.columns * self.depth * self.bits // 8

    @property
    def factors_at(self) -> int:
        if self.in_blocks:
            return self.scales_at + self.columns * self.groups * max(each.block_bytes for each in self.block_formats)
        return self.scales_at + self.columns // STRIP * self.groups * FORMATS[self.format].strip_scale_bytes

    @property
    def biases_at(self) -> int:
        return self.factors_at + (0 if self.in_blocks else self.columns * 4)

    @property
    def zeros_at(self) -> int:
        return self.biases_at + self.columns * 4 * self.has_bias

    @property
    def zeros_end(self) -> int:
        return self.zeros_at + self.columns * self.groups * self.bits // 8 * self.has_zeros

    @property
    def terms_bytes(self) -> int:
        """Of a 16-bit expert."""
        return round_up(self.columns * 4 * (1 + self.has_bias), LINE_BYTES)

    @property
    def nbytes(self) -> int:
        if self.is_packed:
            return round_up(self.zeros_end, LINE_BYTES)
        return self.scales_at + (self.terms_bytes if self.stack and not self.stack.terms_stride else 0)


def padded_matrix(
    columns: int, depth: int, group: int, has_zeros: bool, has_bias: bool, format: str = "int4"
) -> Matrix:
    """Describe a matrix of `depth` inputs. A group of -1, or one that covers them all, is one scale a column."""
    padded = round_up(depth, DEPTH_MULTIPLE)
    return Matrix(
        columns=round_up(columns, STRIP),
        depth=padded,
        group=group if 0 < group < depth else padded,
        has_zeros=has_zeros,
        has_bias=has_bias,
        format=format,
    )


def block_matrix(
    columns: int,
    depth: int,
    format: str,
    odd_format: str | None = None,
    *,
    inputs: tuple[range, ...] | None = None,
    has_bias: bool = False,
) -> Matrix:
    """Describe a matrix of GGUF's blocks that keeps `depth` inputs: all of the file's, or its ranges `inputs`."""
    formats = block_format(format), block_format(odd_format or format)
    edges = [edge for kept in inputs or () for edge in (kept.start, kept.stop)]
    blocks = [each.block for each in formats if each.block_bytes] or [RUN]
    group = math.gcd(*blocks, depth, *edges)
    if group % RUN:
        raise ValueError(f"{format} weights can be divided only at multiples of {RUN} inputs, not as {inputs or depth}")
    return Matrix(
        columns=round_up(columns, STRIP),
        depth=round_up(depth, DEPTH_MULTIPLE),
        group=group,
        has_zeros=False,
        has_bias=has_bias,
        format=format,
        odd_format=odd_format or format,
    )


class Panel(NamedTuple):
    """Some neighbouring outputs of a dense layer, whose weights are one matrix."""

    outputs: int
    matrix: Matrix
    first_output: int = 0
    at: int = 0
    """Its first byte in the layer's weights."""

    @property
    def end(self) -> int:
        return self.at + self.matrix.nbytes


@dataclass(frozen=True)
class DenseShape:
    """A dense layer. It has several panels where its parts have different formats, as a GGUF file's q, k and v may."""

    outputs: int
    inputs: int
    panels: tuple[Panel, ...]

    @staticmethod
    def of(outputs: int, inputs: int, matrix: Matrix) -> "DenseShape":
        return DenseShape(outputs, inputs, (Panel(outputs, matrix),))

    @property
    def matrix(self) -> Matrix:
        """Of a layer that has one panel."""
        if len(self.panels) > 1:
            raise ValueError(f"its weights must have one format, but they are in {self.formats}")
        return self.panels[0].matrix

    @property
    def formats(self) -> str:
        return ", ".join(panel.matrix.format for panel in self.panels)

    @property
    def is_packed(self) -> bool:
        """Whether its weights are bytes. Else they are one 16-bit matrix."""
        return len(self.panels) > 1 or self.matrix.is_packed

    @property
    def nbytes(self) -> int:
        return self.panels[-1].end

    def to_text(self) -> str:
        """Return the shape as a custom op can take it."""
        return json.dumps(dataclasses.astuple(self))

    @staticmethod
    @functools.cache
    def from_text(text: str) -> "DenseShape":
        outputs, inputs, fields = json.loads(text)
        panels = (Panel(count, Matrix.from_fields(matrix), *place) for count, matrix, *place in fields)
        return DenseShape(outputs, inputs, tuple(panels))


def dense_shape(outputs: int, inputs: int, format: str, group: int = -1, zeros: bool = False) -> DenseShape:
    """Describe a dense layer. Only a quantised one is padded."""
    if format in FORMATS:
        matrix = padded_matrix(outputs, inputs, group, has_zeros=zeros, has_bias=False, format=format)
    else:
        matrix = Matrix(outputs, inputs, group=inputs, has_zeros=False, has_bias=False, format=format)
    return DenseShape.of(outputs, inputs, matrix)


@dataclass(frozen=True)
class LayerShape:
    """An expert layer, but for how many experts it has."""

    hidden: int
    intermediate: int
    activation: Activation
    gate_up: Matrix
    down: Matrix

    def to_text(self) -> str:
        """Return the shape as a custom op can take it."""
        return json.dumps(dataclasses.astuple(self))

    @staticmethod
    @functools.cache
    def from_text(text: str) -> "LayerShape":
        hidden, intermediate, activation, gate_up, down = json.loads(text)
        return LayerShape(hidden, intermediate, Activation(*activation), *map(Matrix.from_fields, (gate_up, down)))

    @property
    def biases(self) -> tuple[bool, bool]:
        return self.gate_up.has_bias, self.down.has_bias

    @property
    def terms_bytes(self) -> int:
        """What an expert has apart from the rows of its two matrices."""
        return self.down.stack.terms_stride if self.down.stack else 0

    def self_contained(self) -> "LayerShape":
        """Return the shape in which those two rows hold all of an expert, as they always do if it is quantised."""

        def with_terms(matrix: Matrix) -> Matrix:
            stack = matrix.stack and matrix.stack._replace(terms_at=matrix.scales_at, terms_stride=0)
            return dataclasses.replace(matrix, stack=stack)

        return dataclasses.replace(self, gate_up=with_terms(self.gate_up), down=with_terms(self.down))


def layer_shape(
    hidden: int,
    intermediate: int,
    activation: Activation,
    groups: tuple[int, int] = (128, 128),
    zeros: tuple[bool, bool] = (False, False),
    biases: tuple[bool, bool] = (False, False),
    format: str = "int4",
) -> LayerShape:
    """Describe a layer. Each pair is for gate and up, then for down."""
    if format not in FORMATS:
        return _unquantised_layer(hidden, intermediate, activation, biases, format)
    down = padded_matrix(hidden, intermediate, groups[1], has_zeros=zeros[1], has_bias=biases[1], format=format)
    columns = 2 * down.depth if activation.gated else down.depth
    gate_up = padded_matrix(columns, hidden, groups[0], has_zeros=zeros[0], has_bias=biases[0], format=format)
    return LayerShape(hidden, intermediate, activation, gate_up, down)


def _unquantised_layer(
    hidden: int, intermediate: int, activation: Activation, biases: tuple[bool, bool], format: str
) -> LayerShape:
    projections = 1 + activation.gated
    gate_up = dataclasses.replace(dense_shape(projections * intermediate, hidden, format).matrix, has_bias=biases[0])
    down = dataclasses.replace(dense_shape(hidden, intermediate, format).matrix, has_bias=biases[1])
    stride = gate_up.terms_bytes + down.terms_bytes
    first = Stack(
        halves=activation.gated and not activation.interleaved,
        padded_columns=projections * down.padded_depth,
        terms_at=0,
        terms_stride=stride,
    )
    second = Stack(halves=False, padded_columns=hidden, terms_at=gate_up.terms_bytes, terms_stride=stride)
    gate_up, down = dataclasses.replace(gate_up, stack=first), dataclasses.replace(down, stack=second)
    return LayerShape(hidden, intermediate, activation, gate_up, down)


@dataclass(frozen=True)
class Preset:
    """One rank's share of a model's expert layer."""

    experts: int
    """Experts held by this rank."""
    global_experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str = "silu"


PRESETS = {
    "flash-next-ep4": Preset(128, 512, top_k=10, hidden=2560, intermediate=640),
    "qwen3-30b": Preset(128, 128, top_k=8, hidden=2048, intermediate=768),
    "qwen3.6-35b": Preset(256, 256, top_k=8, hidden=2048, intermediate=512),
    "qwen3.5-122b": Preset(256, 256, top_k=8, hidden=3072, intermediate=1024),
    "glm-4.7-flash": Preset(64, 64, top_k=4, hidden=2048, intermediate=1536),
    "gemma-4-26b": Preset(128, 128, top_k=8, hidden=2816, intermediate=704, activation="gelu_tanh"),
    "mixtral-8x7b": Preset(8, 8, top_k=2, hidden=4096, intermediate=14336),
}
