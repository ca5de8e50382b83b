"""What a plan consists of, and how it spells the C++ types that kernels are instantiated with."""

import bisect
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ..toolchain.kernel import Kernel, fields, template
from ..weights.activation import Activation
from ..weights.codebooks import codebook
from ..weights.formats import FORMATS, BlockFormat, Dtype
from ..weights.limits import MAX_TOKENS
from ..weights.shapes import Matrix

WAVE = 32
Argument = str | int | float | None
"""A string names a scratch buffer, or something of the caller's."""
Arguments = dict[str, Argument]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: Mapping[str, Argument]
    """By the names of the kernel's parameters."""

    @staticmethod
    def of(
        source: str, type: str, waves: int, grid: tuple[int, ...], arguments: Mapping[str, Argument], *headers: str
    ) -> "Launch":
        """Launch the struct `type` of csrc/rocm/`source`. Its symbol, which profilers show, is the file's name."""
        name = source.removesuffix(".h").rpartition("/")[2]
        kernel = Kernel(source, name, waves * WAVE, type, tuple(arguments), tuple(dict.fromkeys(headers)))
        return Launch(kernel, grid, arguments)


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    scratch: Mapping[str, int]
    """The bytes of each buffer. None needs any initial value."""
    counters: int = 0
    """The 32-bit zeros that "counters" names. The launches leave them at zero: see csrc/rocm/core/arrival.h."""

    @property
    def scratch_bytes(self) -> int:
        return sum(self.scratch.values())

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.launches]


def named(*names: str) -> Arguments:
    """Return arguments that have the names of their parameters."""
    return {name: name for name in names}


def member(outer: str, /, **inner: Argument) -> Arguments:
    """Return the arguments of a member that is itself a struct."""
    return {f"{outer}.{name}": argument for name, argument in inner.items()}


Choice = TypeVar("Choice")


def first_sizes(choice_at: Callable[[int], Choice]) -> dict[Choice, int]:
    """Return each choice with the fewest rows that get it. Each must serve one unbroken range of sizes."""
    sizes, found = range(1, MAX_TOKENS + 1), {}
    while sizes:
        found[choice_at(sizes[0])] = sizes[0]
        sizes = sizes[bisect.bisect_left(sizes, True, key=lambda size: choice_at(size) not in found) :]
    return found


ABSENT = "Absent"


def element(dtype: Dtype) -> str:
    return dtype.capitalize()


def format_of(matrix: Matrix) -> str:
    if not matrix.is_packed:
        return template("Unquantised", matrix.format.capitalize())
    format = FORMATS[matrix.format]
    return template(format.struct, matrix.has_zeros) if format.is_integer else format.struct


def block_format_of(format: BlockFormat) -> str:
    sizes = ("block", "run_bytes", "block_bytes", "bits", "zero", "width", "sign_bits", "group", "sub_bits")
    rules = ("sub_step", "sub_base", "has_minimum", "folds")
    row = fields("BlockType", **{name: getattr(format, name) for name in (*sizes, *rules)})
    book = [_book_name(format.codebook)] if format.codebook else []
    return template(f"{format.kind.capitalize()}Blocks", row, *book)


def _book_name(name: str) -> str:
    return f"{name.title().replace('_', '')}Book"


@functools.cache
def _book_header(name: str) -> str:
    """Return the text of a Book of csrc/rocm/weights/codebook.h."""
    words = codebook(name).view("<u4").ravel().tolist()
    return (
        f"TABLE u32 {name.upper()}_CODEBOOK[] = {{{', '.join(map(hex, words))}}};\n"
        f"struct {_book_name(name)} {{\n"
        f"    static constexpr int BYTES = {4 * len(words)};\n"
        f"    static DEVICE const u32* words() {{ return {name.upper()}_CODEBOOK; }}\n"
        "};"
    )


def layout_of(matrix: Matrix) -> str:
    if matrix.in_blocks:
        shape = fields(
            "BlocksShape",
            columns=matrix.columns,
            depth=matrix.depth,
            block=matrix.group,
            has_bias=matrix.has_bias,
            biases_at=f"{matrix.biases_at}u",
            bytes=f"{matrix.nbytes}u",
        )
        return template("InBlocks", *map(block_format_of, matrix.block_formats), shape)
    if not matrix.is_packed:
        shape = fields("RowMajorShape", columns=matrix.columns, depth=matrix.depth)
        return template("RowMajor", format_of(matrix), shape, *stack_of(matrix))
    names = ("columns", "depth", "group", "has_bias", "scales_at", "factors_at", "biases_at", "zeros_at")
    shape = fields("TiledShape", **{name: getattr(matrix, name) for name in names}, bytes=matrix.nbytes)
    return template("Tiled", format_of(matrix), shape)


def stack_of(matrix: Matrix) -> tuple[str, ...]:
    """Return the further template argument of a 16-bit expert's Layout."""
    if not (stack := matrix.stack):
        return ()
    spelt = fields(
        "Stack",
        halves=stack.halves,
        has_bias=matrix.has_bias,
        padded_columns=stack.padded_columns,
        bytes=f"{matrix.nbytes}u",
        terms_at=f"{stack.terms_at}u",
        terms_stride=stack.terms_stride,
    )
    return (spelt,)


def headers_of(matrix: Matrix) -> tuple[str, ...]:
    """Return the headers that declare a matrix's Layout and Format."""
    if matrix.in_blocks:
        return "weights/in_blocks.h", *(_book_header(each.codebook) for each in matrix.block_formats if each.codebook)
    return ("weights/tiled.h", f"weights/{matrix.format}.h") if matrix.is_packed else ("weights/row_major.h",)


def activation_of(of: Activation) -> str:
    return fields("Activation", function=of.function.name, gated=of.gated, limit=of.limit, alpha=of.alpha, beta=of.beta)
