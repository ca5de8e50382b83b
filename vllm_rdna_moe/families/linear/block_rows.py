"""`look_up_rows`: some rows of a table that stays in GGUF's blocks, such as Flash-Next's n-gram table."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...cards import Target
from ...core.checks import TORCH_TYPES, check_tensor
from ...core.execute import Bindings, execute
from ...core.family import Result
from ...core.plan import Launch, Plan, element, named
from ...reference.blocks import dequantize_blocks, random_blocks
from ...toolchain.kernel import fields, template
from ...weights import limits
from ...weights.formats import BLOCK_FORMATS, RUN, Dtype
from ...weights.shapes import ceil_div

_WAVES = 4
_MOST_WIDTH = 1024
_CHECKED_ROWS = 9
_TYPES = [name for name, format in BLOCK_FORMATS.items() if format.block == RUN]
"""All that fit the n-gram table's rows of 160."""


@dataclass(frozen=True, kw_only=True)
class BlockTable:
    """What the kernel is compiled for, and its case for the self-check. Raises ValueError for what it cannot take."""

    format: str
    width: int
    dtype: Dtype
    """Of the rows that come back."""

    def __post_init__(self) -> None:
        if self.format not in _TYPES:
            raise ValueError(f"it is in {self.format}, and the kernel takes {', '.join(_TYPES)}")
        limits.check_range("the width of a row", self.width, RUN, _MOST_WIDTH)

    @property
    def row_bytes(self) -> int:
        return BLOCK_FORMATS[self.format].file_bytes(self.width)

    def variants(self, target: Target) -> dict[str, Plan]:
        return {"its one kernel": _plan(self, _CHECKED_ROWS)}

    def run(self, variants: Mapping[str, Plan], device: torch.device) -> Iterator[Result]:
        with torch.device("cpu"):
            data = random_blocks(self.format, (_CHECKED_ROWS, self.width), torch.Generator("cpu").manual_seed(0))
            ids = torch.arange(_CHECKED_ROWS).flip(0)
        yield Result(
            what=f"a row of a table in {self.format}",
            found=look_up_rows(self, data.to(device), ids.to(device)),
            expected=dequantize_blocks(self.format, data[ids]).to(TORCH_TYPES[self.dtype]).double(),
            allowed=0,
        )


def look_up_rows(table: BlockTable, data: Tensor, ids: Tensor, first: int = 0) -> Tensor:
    """Return [*ids.shape, width], each weight rounded once. It takes one launch.

    Args:
        table: what `data` holds.
        data: uint8 [rows, bytes of a row], on the card or in host memory that is mapped for it.
        ids: int64. An id that `data` has no row for gives zeros, so that cards can add up their parts of a table.
        first: the id of the first row.
    """
    check_tensor("data", data, [torch.uint8], ["rows", table.row_bytes], data.device)
    check_tensor("ids", ids, [torch.int64], list(ids.shape), ids.device)
    y = torch.empty((*ids.shape, table.width), dtype=TORCH_TYPES[table.dtype], device=ids.device)
    if ids.numel():
        bindings: Bindings = {
            "table": data.contiguous(),
            "ids": ids.contiguous(),
            "y": y,
            "first": first,
            "rows": len(data),
        }
        execute(_plan(table, ids.numel()), ids.device, bindings)
    return y


@functools.lru_cache(maxsize=4096)
def _plan(table: BlockTable, count: int) -> Plan:
    kernel = template("BlockRows", _spelt(table.format), table.width // RUN, element(table.dtype))
    arguments = {**named("table", "ids", "y", "first", "rows"), "count": count}
    return Plan((Launch.of("linear/block_rows.h", kernel, _WAVES, (ceil_div(count, _WAVES),), arguments),), {})


def _spelt(format: str) -> str:
    import gguf

    block = BLOCK_FORMATS[format]
    levels = getattr(gguf.quants, format.upper()).kvalues if block.kind != "integer" else [0] * 16
    low, high = np.array(levels, np.int8).view("<u8").tolist()
    return fields(
        "BlockOf32",
        bits=block.bits // block.width,
        zero=block.zero,
        has_minimum=block.has_minimum,
        is_scale_a_power=block.kind == "e2m1",
        low_levels=f"{low}ull",
        high_levels=f"{high}ull",
    )
