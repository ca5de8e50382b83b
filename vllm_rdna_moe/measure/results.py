"""What `bench` found, and its JSON file, which every later release must open."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from .arms import ARMS
from .layer import Layer

FORMAT = "rdna-moe bench"
VERSION = 1


@dataclass(frozen=True)
class Ceilings:
    """What the card can do at best, timed in the same run."""

    read_gb_per_s: float
    float_instruction: str
    """`dot2` on a Radeon, and `fma` on NVIDIA, which has no dot2."""
    float_tflops: float
    dot4_tops: float
    launch_us: float
    """An empty kernel inside a graph."""


@dataclass(frozen=True)
class Cell:
    """One arm on one batch size. It has either samples or a problem."""

    model: str
    routing: str
    tokens: int
    arm: str
    calls: int
    """Calls of the layer in one graph, each on other experts."""
    weight_bytes: float
    """Checkpoint bytes of the experts that a call touches, averaged over the calls."""
    operations: float
    """Two for each weight of each routed token-expert pair, averaged over the calls."""
    samples_us: list[float] = field(default_factory=list)
    """The time of one call, from each replay of the graph."""
    row_error: float | None = None
    scratch_bytes: int | None = None
    problem: str | None = None

    @property
    def time_us(self) -> float:
        return median(self.samples_us)

    def bandwidth_share(self, ceilings: Ceilings) -> float:
        return self.weight_bytes / self.time_us / 1e3 / ceilings.read_gb_per_s

    def arithmetic_share(self, ceilings: Ceilings) -> float:
        ceiling = ceilings.dot4_tops if ARMS[self.arm].int8 else ceilings.float_tflops
        return self.operations / self.time_us / 1e6 / ceiling


@dataclass
class Results:
    device: str
    started: str
    software: dict[str, str]
    ceilings: Ceilings
    layers: list[Layer]
    cells: list[Cell] = field(default_factory=list)
    complete: bool = False

    def timed(self) -> dict[tuple[str, str, int, str], Cell]:
        """Return the cells that have a time, by model, routing, tokens and arm."""
        return {(cell.model, cell.routing, cell.tokens, cell.arm): cell for cell in self.cells if cell.samples_us}

    def routings(self) -> list[str]:
        return list(dict.fromkeys(routing for _, routing, _, _ in self.timed()))

    def sizes(self) -> list[int]:
        return sorted({tokens for _, _, tokens, _ in self.timed()})

    def arms(self) -> list[str]:
        present = {arm for _, _, _, arm in self.timed()}
        return [arm for arm in ARMS if arm in present]


_DERIVED = ("time_us", "bandwidth_share", "arithmetic_share")  # Written for other readers, and worked out anew here.


def save(results: Results, path: Path) -> None:
    """Replace the file in one step, so that it is whole whenever a run is cut off."""
    document = {"format": FORMAT, "version": VERSION, **asdict(results)}
    for cell, entry in zip(results.cells, document["cells"], strict=True):
        if cell.samples_us:
            derived = cell.time_us, cell.bandwidth_share(results.ceilings), cell.arithmetic_share(results.ceilings)
            entry.update(zip(_DERIVED, (round(value, 4) for value in derived), strict=True))
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    os.replace(draft, path)


def load(path: Path) -> Results:
    """Raises ValueError, naming the cause, for a file that this release cannot read."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by {FORMAT}")
    if document.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {document.get('version')}, but this release reads up to {VERSION}: "
            "upgrade vllm-rdna-moe"
        )
    try:
        results = Results(
            device=document["device"],
            started=document["started"],
            software=dict(document["software"]),
            ceilings=Ceilings(**document["ceilings"]),
            layers=[Layer(**layer) for layer in document["layers"]],
            cells=[Cell(**{key: cell[key] for key in cell if key not in _DERIVED}) for cell in document["cells"]],
            complete=document["complete"],
        )
        for cell in results.timed().values():  # Any figure that is not one fails here, and not halfway down a table.
            cell.bandwidth_share(results.ceilings) + cell.arithmetic_share(results.ceilings)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    return results
