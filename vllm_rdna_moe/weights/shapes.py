"""What a layer's kernels are compiled for: its sizes, groups and activation, and where its packed parts lie.

`PRESETS` are the expert layers of well-known models, for benchmarks and tests.
"""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..cards import LINE_BYTES
from . import limits
from .activation import Activation
from .formats import BLOCK_FORMATS, FORMATS, RUN, UNQUANTISED, BlockFormat, block_format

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


class Part(NamedTuple):
    """A card's share of one matrix of a GGUF file, without its bytes."""

    format: str
    """One of GGUF's types, fp16 or bf16."""
    rows: int
    inputs: tuple[range, ...]
    """The k that are kept, in their order."""

    @staticmethod
    def whole(format: str, rows: int, inputs: int) -> "Part":
        return Part(format, rows, (range(inputs),))

    @staticmethod
    def like(matrix: Matrix, rows: int, inputs: int, *, odd: bool = False) -> "Part":
        """Return a part that is packed as this matrix's even or odd columns are: cut at its group, if blocks were."""
        format = matrix.block_formats[odd] if matrix.in_blocks else None
        if format and matrix.group < min(format.block, inputs):
            return Part(format.name, rows, (range(matrix.group), range(matrix.group, inputs)))
        return Part.whole(format.name if format else matrix.format, rows, inputs)

    @property
    def depth(self) -> int:
        return sum(map(len, self.inputs))

    @property
    def in_blocks(self) -> bool:
        return self.format not in UNQUANTISED

    @property
    def file_bytes(self) -> int:
        weights = self.rows * self.depth
        return block_format(self.format).file_bytes(weights) if self.in_blocks else 2 * weights


def in_panels(parts: Sequence[Part]) -> list[list[int]]:
    """Return the numbers of the parts in each panel: neighbours of one format that keep the same inputs."""
    with_rows = (index for index, part in enumerate(parts) if part.rows)
    return [list(run) for _, run in itertools.groupby(with_rows, lambda i: (parts[i].format, parts[i].inputs))]


def shape_of_parts(parts: Sequence[Part]) -> DenseShape:
    """Describe a dense layer of parts side by side, or raise ValueError for one that the kernels cannot take."""
    limits.check_range("the number of outputs", sum(part.rows for part in parts), 1, limits.MAX_OUTPUTS)
    if len(depths := {part.depth for part in parts}) > 1:
        raise ValueError(f"its parts must have equal numbers of inputs, not {sorted(depths)}")
    (inputs,), panels, outputs, at = depths, [], 0, 0
    for run in in_panels(parts):
        part, rows = parts[run[0]], sum(parts[index].rows for index in run)
        limits.check_linear(rows, inputs, part.format, in_blocks=part.in_blocks)
        if part.in_blocks:
            matrix = block_matrix(rows, inputs, part.format, inputs=part.inputs)
        else:
            matrix = dense_shape(rows, inputs, part.format).matrix
        panels.append(Panel(rows, matrix, first_output=outputs, at=at))
        outputs, at = outputs + rows, round_up(panels[-1].end, LINE_BYTES)
    return DenseShape(outputs, inputs, tuple(panels))


def shape_of_stacks(
    gate: Part, up: Part, down: Part, activation: Activation, biases: tuple[bool, bool] = (False, False)
) -> LayerShape:
    """Describe a layer by one expert's matrices, or raise ValueError for one that the kernels cannot take.

    `biases` is for gate and up, then for down. 16-bit matrices are copied, and so padded as the quantised ones are.
    """
    hidden, intermediate = down.rows, down.depth
    limits.check_layer(1, hidden, intermediate)
    for name, part in (("gate", gate), ("up", up)):
        if (part.rows, part.depth) != (intermediate, hidden):
            raise ValueError(f"{name} must be {intermediate} x {hidden} to match down, not {part.rows} x {part.depth}")
    if not activation.gated:
        raise ValueError(f"activation {activation.name!r} takes no gate")
    if gate.format != up.format and not (gate.in_blocks and up.in_blocks):
        raise ValueError(
            f"the experts' gate is in {gate.format} and their up in {up.format}, "
            "but where one of the two has 16 bits the kernels need both in one type"
        )

    def matrix(even: Part, odd: Part, *, columns: int, padded_depth: int, has_bias: bool) -> Matrix:
        if even.in_blocks:
            kept = even.inputs + odd.inputs
            return block_matrix(columns, even.depth, even.format, odd.format, inputs=kept, has_bias=has_bias)
        plain = dense_shape(columns, padded_depth, even.format).matrix
        stack = Stack(halves=False, padded_columns=columns, terms_at=plain.scales_at, terms_stride=0)
        return dataclasses.replace(plain, has_bias=has_bias, stack=stack)

    padded = round_up(intermediate, DEPTH_MULTIPLE)
    return LayerShape(
        hidden=hidden,
        intermediate=intermediate,
        activation=activation,
        gate_up=matrix(gate, up, columns=2 * padded, padded_depth=hidden, has_bias=biases[0]),
        down=matrix(down, down, columns=hidden, padded_depth=padded, has_bias=biases[1]),
    )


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
