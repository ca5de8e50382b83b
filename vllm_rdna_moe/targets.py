"""The GPUs that the kernels are compiled for."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["rdna2", "rdna3", "rdna4", "nvidia"]


@dataclass(frozen=True)
class Target:
    """A compiler target, such as gfx1030 or sm_90."""

    name: str
    family: Family

    @property
    def has_matrix_unit(self) -> bool:
        return self.family != "rdna2"


_RADEON_NUMBERS: dict[Family, tuple[int, ...]] = {
    "rdna2": (1030, 1031, 1032, 1033, 1034, 1035, 1036),
    "rdna3": (1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153),  # gfx115x is RDNA3.5
    "rdna4": (1200, 1201),
}
RADEONS = {f"gfx{n}": Target(f"gfx{n}", family) for family, numbers in _RADEON_NUMBERS.items() for n in numbers}
EMULATED = ("gfx1030", "gfx1100", "gfx1201")  # One of each family.


def radeon(name: str) -> Target:
    """Return the target for an architecture as HIP reports it, such as `gfx1030` or `gfx1030:xnack-`."""
    base = name.partition(":")[0]
    if base not in RADEONS:
        raise ValueError(f"{base} is not a supported Radeon; the kernels are built for {', '.join(RADEONS)}")
    return RADEONS[base]


def nvidia(major: int, minor: int) -> Target:
    """Return the target for a CUDA compute capability."""
    return Target(f"sm_{major}{minor}", "nvidia")
