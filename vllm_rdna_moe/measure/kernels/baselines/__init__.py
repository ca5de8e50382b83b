"""vLLM's own kernels, set up without a model around them, to be measured beside ours.

A family with peers has a module here of its folder's name, with `contender(name, copies, sizes) -> Contender`.
If its workload has a `counted_peer`, that module also has `count(workload, calls, target)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .... import families
from ....core.family import Unavailable
from ....weights.formats import FORMATS

Contender = Callable[[Any], Callable[[], Tensor]]
"""It binds one of a round's calls. What it does in binding is not timed."""
NO_GGUF = "vLLM's kernels take none of GGUF's types"


def of(op: str) -> ModuleType:
    return import_module(f".{families.by_op()[op].folder}", __name__)


@dataclass(frozen=True)
class Matrix:
    """One projection of every expert, laid out as `pack_experts` takes it."""

    codes: Tensor
    scales: Tensor
    """Empty for 16-bit weights."""
    zeros: Tensor | None
    group: int
    """Never -1: one scale a row is a group of the row's length."""
    format: str = "int4"
    global_scale: Tensor | None = None

    @property
    def bits(self) -> int:
        return FORMATS[self.format].bits if self.format in FORMATS else 16

    @property
    def n(self) -> int:
        return self.codes.shape[1]

    @property
    def k(self) -> int:
        return self.codes.shape[2] * self.codes.itemsize * 8 // self.bits

    def words(self) -> Tensor:
        """Return the codes as int32 [E, words, N]."""
        return self.codes.view(torch.int32).transpose(1, 2).contiguous()

    def own_copy(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return codes, scales and zero points for Triton, which has the zero points of two rows in a byte."""
        zeros = self.zeros
        if zeros is not None:
            zeros = zeros[:, 0::2] | zeros[:, 1::2] << 4 if self.bits == 4 else zeros.clone()
        return self.codes.clone(), self.scales.clone(), zeros

    def require_whole_groups(self) -> None:
        if self.k % self.group:
            raise Unavailable(f"it takes whole groups only, and {self.k} is not a multiple of {self.group}")
