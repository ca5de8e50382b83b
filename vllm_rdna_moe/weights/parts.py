"""The shapes of layers that are made of a GGUF file's matrices, known from their types and sizes alone."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..cards import LINE_BYTES
from . import limits
from .activation import Activation
from .formats import UNQUANTISED, block_format
from .shapes import DEPTH_MULTIPLE, DenseShape, LayerShape, Matrix, Panel, Stack, block_matrix, dense_shape, round_up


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
