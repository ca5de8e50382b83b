"""What this machine has: its packages and its cards, and which of the cards a server takes.

torch is asked from another process: a broken ROCm can crash it, and a working one holds memory.
"""

import dataclasses
import importlib.metadata
import math
import multiprocessing
import os
import platform
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from .. import __version__, settings
from .. import cards as targets
from ..plugin.rdna2 import radeon
from . import redaction
from .console import UserError

Answer = TypeVar("Answer")
_VISIBLE = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_CONTEXT_BYTES = 1 << 29  # An estimate of what a server holds on a card before it asks how much is free.
USUAL_SHARE = 0.92  # vLLM's default --gpu-memory-utilization. With less than this free, a card is in use.
PCI_DEVICES = Path("/sys/bus/pci/devices")
_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}  # Of PCIe, by GT/s.


class ProbeError(UserError):
    """A question about the machine raised an error, or crashed its process."""


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    """Such as gfx1030 or sm_90."""
    memory_bytes: int
    built_in: bool = False
    """Part of the processor."""
    free_bytes: int | None = None
    """What other programs leave of its memory, or None for all of it."""
    address: str = ""
    """On the PCI bus, such as 0000:03:00.0."""

    @property
    def free_share(self) -> float:
        """The largest --gpu-memory-utilization with which vLLM would start on it."""
        free = self.memory_bytes if self.free_bytes is None else self.free_bytes
        return max(math.floor(100 * (free - _CONTEXT_BYTES) / self.memory_bytes), 0) / 100


def counted(names: Iterable[str]) -> list[str]:
    """Name each kind of card once, as in `2 x AMD Radeon PRO V620`."""
    return [f"{count} x {name}" if count > 1 else name for name, count in Counter(names).items()]


@dataclass(frozen=True)
class Hardware:
    """The cards that a model may take, in the order in which it takes them, or the host's memory for the emulator."""

    cards: tuple[Card, ...]
    variables: Mapping[str, str]
    """What makes a server see them so."""

    def __str__(self) -> str:
        return " and ".join(counted(card.name for card in self.cards))

    def first(self, count: int) -> "Hardware":
        return Hardware(self.cards[:count], self.variables)

    def idle(self) -> "Hardware":
        return Hardware(tuple(dataclasses.replace(card, free_bytes=None) for card in self.cards), self.variables)

    @property
    def count(self) -> int:
        return len(self.cards)

    @property
    def is_card(self) -> bool:
        return settings.EMULATE not in self.variables

    @property
    def is_radeon(self) -> bool:
        return self.is_card and self.cards[0].architecture in targets.RADEONS

    @property
    def memory_bytes(self) -> int:
        """Of the card that has least, as are the next two."""
        return min(card.memory_bytes for card in self.cards)

    @property
    def free_bytes(self) -> int:
        return min(card.memory_bytes if card.free_bytes is None else card.free_bytes for card in self.cards)

    @property
    def free_share(self) -> float:
        return min(card.free_share for card in self.cards)


@dataclass(frozen=True)
class TorchBuild:
    hip: str | None
    cuda: str | None
    architectures: tuple[str, ...]
    """What its kernels are compiled for."""
    cards: tuple[Card, ...]


def torch_build() -> TorchBuild:
    import torch

    cards = []
    if torch.cuda.is_available():
        torch.cuda.init()  # Until then torch counts the cards with amdsmi, which can list none.
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card: Any = torch.cuda.get_device_properties(index)
        architecture = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        built_in = bool(getattr(card, "is_integrated", False))
        cards.append(
            Card(
                name=card.name,
                architecture=architecture,
                memory_bytes=card.total_memory,
                built_in=built_in,
                free_bytes=_free_bytes(index),
                address=f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0",
            )
        )
    architectures = tuple(name.partition(":")[0] for name in torch.cuda.get_arch_list())
    return TorchBuild(torch.version.hip, torch.version.cuda, architectures, tuple(cards))


def _free_bytes(index: int) -> int | None:
    import torch

    try:
        return torch.cuda.mem_get_info(index)[0]
    except RuntimeError as error:  # A card that torch cannot use is still listed, so that `doctor` can say why.
        return 0 if "out of memory" in str(error) else None


def hardware(cards: Sequence[Card], environment: Mapping[str, str]) -> Hardware:
    """Choose cards of one kind: the Radeons with the most memory, idle ones first, unless the user gave an order."""
    if target := settings.read(environment).emulate:
        host = Card(f"the {target} emulator", target, psutil.virtual_memory().total)
        return Hardware((host,), {settings.EMULATE: target})
    if not cards:
        raise UserError(f"there is no card to choose for: write a recipe, or set {settings.EMULATE}=gfx1030")
    kinds: dict[tuple[str, str], list[int]] = {}
    for index, card in enumerate(cards):
        kinds.setdefault((card.architecture, card.name), []).append(index)
    if any(environment.get(name) for name in _VISIBLE):
        alike = next(iter(kinds.values()))
        return Hardware(tuple(cards[index] for place, index in enumerate(alike) if place == index), {})

    def merit(indices: list[int]) -> tuple[bool, bool, int]:
        card = cards[indices[0]]
        return card.architecture in targets.RADEONS, not card.built_in, card.memory_bytes * len(indices)

    chosen = sorted(max(kinds.values(), key=merit), key=lambda index: -min(cards[index].free_share, USUAL_SHARE))
    visible = "HIP_VISIBLE_DEVICES" if cards[0].architecture.startswith("gfx") else "CUDA_VISIBLE_DEVICES"
    variables = {} if chosen == list(range(len(cards))) else {visible: ",".join(map(str, chosen))}
    return Hardware(tuple(cards[index] for index in chosen), variables)


def peer_level(cards: Sequence[Card]) -> str | None:
    """Return the nearest NCCL_P2P_LEVEL at which every card can copy directly to another, or None to let RCCL choose.

    PXB allows it below PCIe switches, and PHB also through the processor, within one NUMA node.
    """
    try:
        devices = [(PCI_DEVICES / card.address).resolve(strict=True) for card in cards]
        nodes = [(device / "numa_node").read_text().strip() for device in devices]
    except OSError:
        return None
    # In .../pci0000:00/0000:00:01.1/0000:01:00.0/..., the root port is the first device. Only a switch can put two
    # cards below one. A Radeon holds a switch of its own, so that the depth says nothing.
    ports = [next(each for each in (*reversed(path.parents), path) if each.name.count(":") == 2) for path in devices]
    for level, groups in (("PXB", Counter(map(str, ports))), ("PHB", Counter(nodes))):
        if min(groups.values()) > 1:
            return level
    return None


@dataclass(frozen=True)
class Link:
    """A PCIe link."""

    gigatransfers: float
    lanes: int

    @staticmethod
    def to(device: Path) -> "Link":
        """A Radeon sits behind a bridge of its own, whose link always reads as full, so the slowest on the way counts.

        An idle link slows down to save power, so its greatest speed is read.
        """
        way = [each for each in (device.resolve(), *device.resolve().parents) if (each / "current_link_width").exists()]
        return Link(
            gigatransfers=min(float((each / "max_link_speed").read_text().partition(" ")[0]) for each in way),
            lanes=min(int((each / "current_link_width").read_text()) for each in way),
        )

    @property
    def bytes_a_second(self) -> float:
        """Estimated for a kernel that reads host memory: a V620's published 23 GB/s, scaled from 16 GT/s x 16."""
        return 23e9 * self.gigatransfers * self.lanes / (16 * 16)

    def __str__(self) -> str:
        return f"generation {_GENERATIONS.get(self.gigatransfers, '?')}, {self.lanes} lane{'s' * (self.lanes != 1)}"


FULL_LINK = Link(gigatransfers=16, lanes=16)
"""The best that an RDNA2 card has."""


def slowest_link(cards: Sequence[Card]) -> Link | None:
    """Return None if the driver does not say, as in a virtual machine."""
    try:
        links = [Link.to(PCI_DEVICES / card.address) for card in cards if card.address]
    except (OSError, ValueError):
        return None
    return min((link for link in links if link.lanes), key=lambda link: link.bytes_a_second, default=None)


def amdsmi_cards() -> int:
    import amdsmi

    amdsmi.amdsmi_init()
    return len(amdsmi.amdsmi_get_processor_handles())


def cards_for(variables: Mapping[str, str], required: bool = True) -> tuple[Card, ...]:
    """List the cards that a server with these extra variables would see. If `required`, refuse to go on without."""
    if settings.read({**os.environ, **variables}).emulate:
        return ()
    cards = isolated(torch_build, variables=variables).cards
    if required and not cards and not (version("vllm") or "").endswith(("cpu", "xpu")):
        raise UserError(
            f"torch sees no card: `rdna-moe doctor` says why. Without one, {settings.EMULATE}=gfx1030 runs a small "
            "model on the emulator, as `rdna-moe demo` does"
        )
    return cards


def isolated(question: Callable[..., Answer], *arguments: Any, variables: Mapping[str, str] | None = None) -> Answer:
    """Return `question(*arguments)` from a forked process with these extra variables, or raise ProbeError."""
    sys.stdout.flush()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_ask, question, arguments, variables or {}).result()
        except BrokenProcessPool:
            raise ProbeError(f"the process that ran {question.__name__} crashed") from None
        except KeyboardInterrupt:  # Else the pool would wait for a download to end.
            for process in multiprocessing.active_children():
                process.terminate()
            raise


def _ask(question: Callable[..., Answer], arguments: tuple[Any, ...], variables: Mapping[str, str]) -> Answer:
    os.dup2(2, 1)  # vLLM logs to stdout, which is for results.
    os.environ.update({**radeon.runtime_defaults(), **os.environ, **variables})  # Before torch is imported.
    redaction.filter_output()
    settings.recapture()
    try:
        return question(*arguments)
    except UserError as error:
        raise ProbeError(str(error)) from None
    except Exception as error:
        raise ProbeError(" ".join(f"{type(error).__name__}: {error}".split())) from None


def versions() -> dict[str, str | None]:
    return {
        "python": platform.python_version(),
        "vllm-rdna-moe": __version__,
        "vllm": version("vllm"),
        "torch": version("torch"),
        "triton": version("triton-rocm") or version("triton"),
        "ziglang": version("ziglang"),
    }


def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
