"""The quantised formats.

Each `Format` has a header of its name in csrc/rocm/weights, which says how its codes are unpacked. GGUF's types are
rows of parameters, the `BlockFormat`s, for csrc/rocm/weights/block_formats.h.
"""

import functools
from dataclasses import dataclass
from typing import Literal

Dtype = Literal["fp32", "fp16", "bf16", "fp8"]
"""An element type, as everything below the commands spells it. csrc/rocm/hardware/elements.h has a struct for each."""
INT8_GROUP = 128
"""Of the 16-bit weights that are quantised to int8 as they load."""


@dataclass(frozen=True)
class Format:
    """weight = value(code) x its group's scale x its column's factor."""

    name: str
    struct: str
    """Its type in that header."""
    order: tuple[int, ...]
    """The k of each code in a packed 32-bit word, from the low end."""
    scale: Literal["fp16", "e8m0", "e4m3", "fp32"]
    """How a scale is stored. fp32 scales belong to blocks of columns, and the others to one column."""
    scale_exponent: int
    """A column's scales are brought just under 2 to this power, so that no value times its scale overflows fp16."""
    code_deviation: float
    """The standard deviation of the value of a code that is drawn evenly, by which random layers are scaled."""
    is_integer: bool = False
    """value = code - zero point, where the zero point is the middle code unless it is stored."""
    group: int | None = None
    """The group size, where the format fixes it."""
    has_global_scale: bool = False
    """Whether a checkpoint also stores one float for each matrix, which multiplies all its scales."""
    values: tuple[float, ...] | None = None
    """The value of each code, for floats that torch cannot convert."""

    @property
    def bits(self) -> int:
        return 32 // len(self.order)

    @property
    def has_block_scales(self) -> bool:
        """Whether neighbouring columns share their scales."""
        return self.scale == "fp32"

    @property
    def strip_scale_bytes(self) -> int:
        """What the 16 columns of a strip store for one group."""
        return {"fp16": 32, "e8m0": 16, "e4m3": 16, "fp32": 8}[self.scale]


E2M1_ORDER = (2, 6, 0, 4, 3, 7, 1, 5)
_E2M1_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
E2M1_VALUES = (*_E2M1_SIZES, *(-size for size in _E2M1_SIZES))
FORMATS = {
    format.name: format
    for format in (
        Format(
            name="int4",
            struct="Int4",
            order=(0, 2, 4, 6, 1, 3, 5, 7),
            scale="fp16",
            scale_exponent=11,
            code_deviation=4.6,
            is_integer=True,
        ),
        Format(
            name="mxfp4",
            struct="Mxfp4",
            order=E2M1_ORDER,
            scale="e8m0",
            scale_exponent=14,
            code_deviation=2.9,
            group=32,
            values=E2M1_VALUES,
        ),
        Format(
            name="nvfp4",
            struct="Nvfp4",
            order=E2M1_ORDER,
            scale="e4m3",
            scale_exponent=13,
            code_deviation=2.9,
            group=16,
            has_global_scale=True,
            values=E2M1_VALUES,
        ),
        Format(
            name="int8",
            struct="Int8",
            order=(0, 1, 2, 3),
            scale="fp16",
            scale_exponent=8,
            code_deviation=74.0,
            is_integer=True,
        ),
        Format(
            name="fp8",
            struct="ScaledFp8",
            order=(2, 0, 3, 1),
            scale="fp32",
            scale_exponent=11,
            code_deviation=100.0,
        ),
    )
}
BLOCK_ROWS = 128  # That share their scales, in a format that has block scales.
UNQUANTISED: tuple[Dtype, ...] = ("fp16", "bf16")
"""Weights in these formats are read where they lie, row after row."""


def named(name: str, beside: tuple[str, ...] = ()) -> Format:
    """Return a quantised format, or raise ValueError. Its message also lists those that the caller takes `beside`."""
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format {name!r} is not one of {', '.join((*FORMATS, *beside))}")
    return FORMATS[name]


RUN = 32
"""The k that GGUF's types are packed by. It divides every type's block."""


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    """A type of GGUF: weight = value(code) x its group's sub-scale x its block's scale + its group's minimum."""

    name: str
    block: int
    """The weights that share a scale."""
    nbytes: int
    """Of a block in the file."""
    scale_at: int = 0
    """The byte of the file's block at which its scale lies. The minimum, or the minimums' own scale, follows it."""
    kind: Literal["integer", "codebook", "e2m1"] = "integer"
    """What a code is. The scale is an fp16, but that of e2m1 is one byte, a power of two."""
    bits: int
    """Of a code."""
    zero: int = 0
    """The integer code whose value is zero."""
    width: int = 1
    """The weights that a code stands for: an entry of a codebook has several."""
    sign_bits: int = 0
    """What eight weights store for their signs, if those lie apart. With 7, an even number of them is negative."""
    group: int = RUN
    sub_bits: int = 0
    """That a sub-scale takes once it is packed. So does the integer that multiplies the minimums' scale."""
    sub_step: int = 1
    sub_base: int = 0
    """sub-scale = what is stored x sub_step + sub_base."""
    has_minimum: bool = False
    folds: bool = False
    """Whether every value times every sub-scale is exact in fp16, so that sums are scaled only once a block."""

    @property
    def scale_bytes(self) -> int:
        return 1 if self.kind == "e2m1" else 2 + 2 * self.has_minimum

    @property
    def block_bytes(self) -> int:
        """What is packed apart from the runs. A block of one run keeps its scale in that."""
        return self.scale_bytes if self.block > RUN else 0

    @property
    def run_bytes(self) -> int:
        """Of a packed run."""
        codes = RUN // self.width * self.bits + RUN // 8 * self.sign_bits
        subs = RUN // self.group * self.sub_bits * (1 + self.has_minimum)
        return (codes + subs + 7) // 8 + self.scale_bytes - self.block_bytes

    @property
    def codebook(self) -> str | None:
        """The name of its codebook, which the two types of 4 bits share."""
        if self.kind != "codebook":
            return None
        return self.name if self.sign_bits else "iq4_nl"

    @property
    def codebook_bytes(self) -> int:
        return 2**self.bits * self.width * 2 if self.codebook else 0

    @property
    def scale_span(self) -> int:
        """The k whose sum is scaled as one."""
        return self.group if self.sub_bits and not self.folds else self.block

    def file_bytes(self, weights: int) -> int:
        return weights * self.nbytes // self.block


_flat = functools.partial(BlockFormat, block=RUN)
_k_quant = functools.partial(BlockFormat, block=256, sub_bits=8, folds=True)
_i_quant = functools.partial(BlockFormat, block=256, kind="codebook", sub_bits=4, sub_step=2, sub_base=1, folds=True)
BLOCK_FORMATS = {
    format.name: format
    for format in (
        _flat(name="q8_0", nbytes=34, bits=8, zero=128),
        _flat(name="q5_0", nbytes=22, bits=5, zero=16),
        _flat(name="q4_0", nbytes=18, bits=4, zero=8),
        _flat(name="q5_1", nbytes=24, bits=5, has_minimum=True),
        _flat(name="q4_1", nbytes=20, bits=4, has_minimum=True),
        _flat(name="mxfp4", nbytes=17, kind="e2m1", bits=4),
        BlockFormat(name="q2_0", block=64, nbytes=18, bits=2, zero=1),
        _k_quant(name="q6_k", nbytes=210, scale_at=208, bits=6, zero=32, group=16, sub_base=-128, folds=False),
        _k_quant(name="q5_k", nbytes=176, bits=5, has_minimum=True),
        _k_quant(name="q4_k", nbytes=144, bits=4, has_minimum=True),
        _k_quant(name="q3_k", nbytes=110, scale_at=108, bits=3, zero=4, group=16, sub_base=-32),
        _k_quant(name="q2_k", nbytes=84, scale_at=80, bits=2, group=16, sub_bits=4, has_minimum=True),
        # Two neighbouring codes of 4 bits count as one index.
        _flat(name="iq4_nl", nbytes=18, kind="codebook", bits=8, width=2),
        _k_quant(name="iq4_xs", nbytes=136, kind="codebook", bits=8, width=2, sub_base=-32, folds=False),
        _i_quant(name="iq3_s", nbytes=110, bits=9, width=4, sign_bits=8),
        _i_quant(name="iq3_xxs", nbytes=98, bits=8, width=4, sign_bits=7),
        _i_quant(name="iq2_s", nbytes=82, bits=10, width=8, sign_bits=8, group=16),
        _i_quant(name="iq2_xs", nbytes=74, bits=9, width=8, sign_bits=7, group=16),
        _i_quant(name="iq2_xxs", nbytes=66, bits=8, width=8, sign_bits=7),
    )
}
"""By GGUF's names in lower case. Its mxfp4 has the values of the one in `FORMATS`, but lies and is packed as these."""


def block_format(name: str) -> BlockFormat:
    """Return a type of GGUF, or raise ValueError."""
    if not isinstance(name, str) or name not in BLOCK_FORMATS:
        raise ValueError(f"type {name!r} is not one of {', '.join(BLOCK_FORMATS)}")
    return BLOCK_FORMATS[name]
