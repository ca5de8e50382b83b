"""What a kernel family gives to the rest of the package. Importing this needs no torch.

A family has a line in `settings.KERNEL_FAMILIES`, a hook `plugin.<name>`, and a folder under families/ with:

    cases.py      `samples(asked: Settings) -> dict[family name, dict[title, Case]]`. `report` checks them all, and
                  `doctor` the first. The hook passes a case for each layer that it takes to `self_check.check`.
    workload.py   `WORKLOADS: dict[op name, type[Workload]]`, for `bench` and `cost`.

If vLLM has kernels for the same job, measure/kernels/baselines/<folder>.py sets them up.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, get_args

from .. import reference
from ..cards import Generation, Target
from ..weights.formats import BLOCK_FORMATS, FORMATS
from .plan import Plan

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_CHECKED_ROWS = 8
MOST_ELEMENTS = 2**30
"""Of any one tensor that a workload makes for a step."""
Legend = Mapping[str, tuple[str, str] | None]
GGUF_TYPES = {f"{name}_moe" if name in FORMATS else name: name for name in BLOCK_FORMATS}
"""By the names that `--format` takes. There mxfp4 is a checkpoint's, so GGUF's has the name of llama.cpp's files."""


class Case(Protocol):
    """What one layer's kernels are compiled for. It is a frozen dataclass, and equal cases are checked once."""

    def variants(self, target: Target) -> Mapping[Any, Plan]:
        """Return every variant that the layer takes at some batch size, each with the plan of a small call."""

    def run(self, variants: Mapping[Any, Plan], device: torch.device) -> Iterator[Result]:
        """Run each variant on seeded inputs. Yield its output, and as a further result any state that it writes."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """A tensor that a variant wrote, beside the reference's. They are compared along their last axis."""

    what: str
    """Names it in an error."""
    found: Tensor
    expected: Tensor
    """fp64, on the CPU."""
    allowed: float
    """The relative error of any one row."""


@dataclass(frozen=True)
class Arm:
    """One of the implementations that `bench` compares."""

    ours: bool
    int8: bool = False
    """Activations are quantised to int8, so that dot4 is the arithmetic ceiling."""
    matrix: bool = False
    """Our prefill on matrix instructions, else on dots."""
    cas: bool = False
    cached: bool = False
    """The experts lie in host memory, behind the expert cache."""
    offloaded: bool = False
    """Some layers lie in host memory and are read in place, as under vLLM's `--cpu-offload-gb`."""


ARMS = {
    "w4a16": Arm(ours=True),
    "w4a16-cas": Arm(ours=True, cas=True),
    "w4a8": Arm(ours=True, int8=True),
    "w4a8-cas": Arm(ours=True, int8=True, cas=True),
    "w4a16-matrix": Arm(ours=True, matrix=True),
    "w4a16-matrix-cas": Arm(ours=True, matrix=True, cas=True),
    "w4a8-matrix": Arm(ours=True, int8=True, matrix=True),
    "w4a8-matrix-cas": Arm(ours=True, int8=True, matrix=True, cas=True),
    # The same, for what is not 4-bit integer experts.
    "ours": Arm(ours=True),
    "ours-cas": Arm(ours=True, cas=True),
    "ours-matrix": Arm(ours=True, matrix=True),
    "ours-matrix-cas": Arm(ours=True, matrix=True, cas=True),
    # Our kernels, by where the experts lie.
    "cache": Arm(ours=True, cached=True),
    "resident": Arm(ours=True),
    "offload": Arm(ours=True, offloaded=True),
    "triton": Arm(ours=False),
    "torch": Arm(ours=False),
    "marlin": Arm(ours=False),
    "machete": Arm(ours=False),
    "exllama": Arm(ours=False),
    "flash": Arm(ours=False),
    "rdna3": Arm(ours=False),
    "rdna3-int8": Arm(ours=False, int8=True),
}


class Unavailable(Exception):
    """An arm cannot run this workload here. The message says why."""


class WrongOutput(Exception):
    """An arm disagrees with the reference."""


@dataclass(frozen=True, kw_only=True)
class Work:
    """What an average call needs at the least, without padding."""

    products: float
    """Multiply-adds."""
    weights: float
    """The distinct values that it reads from the workload's `streamed` parameters."""
    weight_bytes: float
    """Their size as a checkpoint or a cache stores them."""


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """What the expert cache counted, in the distinct experts of each call."""

    hits: int
    misses: int
    copied_bytes: int
    """For those misses, and for prefill."""


@dataclass(frozen=True, kw_only=True)
class Round:
    """The calls that `bench` records as one graph, or the one call that `cost` counts."""

    calls: Sequence[Any]
    work: Work
    rows: Tensor
    """Those of the last call's output that are checked."""
    expected: Tensor
    """The reference's values for them."""
    traffic: Callable[[], Traffic] | None = None
    """Waits for the card, and returns what a `cached` arm has counted since this was last asked."""
    eager: bool = False
    """The calls are timed without a graph. They must be long enough for Python to keep ahead of the card."""


class Copies(Protocol):
    """A workload's weights on a device."""

    def round(self, tokens: int, routing: str) -> Round:
        """Return seeded calls, of which none finds its weights in the card's own caches."""

    def run(self, call: Any, arm: Arm) -> Tensor:
        """Make one of a round's calls on our kernels."""


class Workload(ABC):
    """One shape in one format, for `bench` and `cost`. It is a frozen dataclass, and its fields go into their JSON."""

    bench_defaults: ClassVar[Mapping[str, Sequence[Any]]]
    """For "tokens", and for any parameters of `of`, the values that `bench` runs by default."""
    report_arguments: ClassVar[str]
    """The options, beside `--op`, of the short `bench` that `report` runs."""
    routings: ClassVar[Sequence[str]] = ()
    """The default comes first. A workload that routes nothing is given ""."""
    streamed: ClassVar[tuple[str, ...]] = ("weights", "scales", "zeros")
    """How the names of the kernels' parameters end that hold `Work.weights`."""
    legend: ClassVar[Legend] = {}
    """How `cost` prints `own_figures`, as a format and a meaning. None hides one of the common figures."""
    counted_peer: ClassVar[str | None] = None
    """A peer that can run on the emulator, and that `cost` counts beside ours."""

    @classmethod
    @abstractmethod
    def of(cls) -> Workload:
        """Its parameters are the command line's options that it takes. It raises ValueError for a bad value."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Tells it from the others in a run."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def plans(self, tokens: int, routing: str, arm: Arm, target: Target) -> Sequence[Plan]:
        """Return what a call launches, or raise `Unavailable` for a size that it cannot take."""

    @abstractmethod
    def copies(self, where: torch.device, pool_bytes: int) -> Copies:
        """Make seeded weights, in copies of about `pool_bytes` together. With 0, a round is a single call."""

    @property
    def arms(self) -> Sequence[str]:
        """Ours, by their names in `ARMS`."""
        return ("ours",)

    def default_arms(self, generation: Generation) -> Sequence[str]:
        return self.arms

    def peers(self, generation: Generation) -> Sequence[str]:
        """Return the names in `ARMS` of the others' kernels that `bench` times on such a card."""
        return ()

    @property
    def known_arms(self) -> list[str]:
        peers = (peer for generation in get_args(Generation) for peer in self.peers(generation))
        return [*self.arms, *dict.fromkeys(peers)]

    def own_figures(self, common: Mapping[str, Any], calls: Round, arm: Arm) -> dict[str, Any]:
        """Return what `cost` adds to the common figures, or puts in their place."""
        return {}

    def tolerance(self, dtype: torch.dtype, arm: Arm) -> float:
        """Our arms are held to their own bounds, and peers to the loosest of them."""
        return reference.tolerance(dtype, fp32_accum=not arm.cas, int8=arm.int8 or not arm.ours)

    def check(self, y: Tensor, calls: Round, arm: Arm) -> float:
        """Return the worst row's error in the output of a round's last call, or raise `WrongOutput`."""
        worst = reference.row_errors(y[calls.rows], calls.expected).max().item()
        allowed = self.tolerance(y.dtype, arm)
        if not worst <= allowed:
            raise WrongOutput(f"a row is {worst:.1e} from the reference, where {allowed:.0e} is allowed")
        return worst


def copy_count(pool_bytes: int, each_bytes: float, most: int = 512) -> int:
    """Return how many copies fill a pool. One that is timed has two at least, so that calls take turns."""
    return min(max(2, math.ceil(pool_bytes / each_bytes)), most) if pool_bytes else 1


def some_of(rows: Tensor) -> Tensor:
    """Return a few rows, from first to last."""
    count = min(len(rows), _CHECKED_ROWS)
    return rows[[round(index * (len(rows) - 1) / max(1, count - 1)) for index in range(count)]]
