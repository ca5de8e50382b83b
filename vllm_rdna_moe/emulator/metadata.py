"""What the compiler says about each kernel: its metadata and its descriptor."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import yaml

from .errors import EmulatorError


@dataclass(frozen=True)
class Argument:
    """One slot of the kernarg segment."""

    offset: int
    size: int
    kind: str
    """The code object's `.value_kind`: `global_buffer`, `by_value` or `hidden_*`."""


@dataclass(frozen=True)
class KernelInfo:
    """A kernel's resources and arguments."""

    name: str
    vgprs: int
    sgprs: int
    lds_bytes: int
    spills: int
    """Spilled registers, vector and scalar."""
    scratch_bytes: int
    """Private memory, for each lane."""
    max_workgroup_size: int
    kernarg_size: int
    args: tuple[Argument, ...]
    descriptor: Mapping[str, str] = field(repr=False, compare=False)
    """The `.amdhsa_*` directives, without that prefix."""


def read_target(assembly: str) -> str:
    """Return the architecture that the assembly was compiled for, such as gfx1030."""
    return _find(r'\.amdgcn_target\s+"[^"]*(gfx\w+)', assembly, ".amdgcn_target")


def read_kernels(assembly: str) -> dict[str, KernelInfo]:
    """Describe every kernel in the assembly."""
    document = yaml.safe_load(_find(r"\.amdgpu_metadata\s+(---.*?)\n\.\.\.", assembly, ".amdgpu_metadata"))
    return {
        kernel[".name"]: KernelInfo(
            name=kernel[".name"],
            vgprs=kernel[".vgpr_count"],
            sgprs=kernel[".sgpr_count"],
            lds_bytes=kernel[".group_segment_fixed_size"],
            spills=kernel[".vgpr_spill_count"] + kernel[".sgpr_spill_count"],
            scratch_bytes=kernel[".private_segment_fixed_size"],
            max_workgroup_size=kernel[".max_flat_workgroup_size"],
            kernarg_size=kernel[".kernarg_segment_size"],
            args=tuple(Argument(arg[".offset"], arg[".size"], arg[".value_kind"]) for arg in kernel.get(".args", ())),
            descriptor=_descriptor(assembly, kernel[".name"]),
        )
        for kernel in document["amdhsa.kernels"]
    }


def _descriptor(assembly: str, name: str) -> dict[str, str]:
    block = _find(rf"\.amdhsa_kernel {re.escape(name)}\s(.*?)\.end_amdhsa_kernel", assembly, f"descriptor for {name}")
    return dict(re.findall(r"\.amdhsa_(\w+) (.*\S)", block))


def _find(pattern: str, assembly: str, what: str) -> str:
    match = re.search(pattern, assembly, re.DOTALL)
    if not match:
        raise EmulatorError(f"the assembly has no {what}")
    return match[1]
