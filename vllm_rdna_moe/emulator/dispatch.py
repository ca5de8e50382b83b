"""What the hardware and the HIP runtime set up before a wave starts, as the kernel's descriptor asks."""

from ctypes import c_uint32

from . import core
from .errors import EmulatorError
from .instruction import SCALAR_REGISTERS, SCC
from .metadata import KernelInfo

_POISON = 0x7FC57FC5  # As in machine.h
_KERNARG_ALIGNMENT = 64  # The compiler may widen a load of the last arguments.
_PRIVATE_SEGMENT_BUFFER = (0, 0, 0, 1 << 23)  # Only ADD_TID_ENABLE, by which the core knows it.
_USER_SGPRS = (  # In the order that they are assigned.
    ("private_segment_buffer", 4),
    ("dispatch_ptr", 2),
    ("queue_ptr", 2),
    ("kernarg_segment_ptr", 2),
    ("dispatch_id", 2),
    ("flat_scratch_init", 2),
    ("private_segment_size", 1),
)
_ONLY_MODES = {
    "wavefront_size32": "1",
    "float_round_mode_32": "0",
    "float_round_mode_16_64": "0",
    "float_denorm_mode_32": "3",
    "float_denorm_mode_16_64": "3",
    "fp16_overflow": "0",
}


def check_modes(info: KernelInfo) -> None:
    """Refuse a kernel that is not wave32, rounding to nearest and keeping subnormals."""
    for name, value in _ONLY_MODES.items():
        if info.descriptor.get(name) != value:
            raise EmulatorError(f"{info.name} cannot be emulated: .amdhsa_{name} must be {value}")


def kernarg_segment(info: KernelInfo, kernarg: bytes, grid: tuple[int, int, int], threads: int) -> bytes:
    """Append the hidden arguments that describe the grid."""
    needed = max((arg.offset + arg.size for arg in info.args if not arg.kind.startswith("hidden_")), default=0)
    if not needed <= len(kernarg) <= _padded(info.kernarg_size):
        raise EmulatorError(f"{info.name} takes {needed} bytes of arguments, not {len(kernarg)}")
    hidden = {
        **{f"hidden_block_count_{axis}": count for axis, count in zip("xyz", grid, strict=True)},
        **{f"hidden_group_size_{axis}": size for axis, size in zip("xyz", (threads, 1, 1), strict=True)},
    }
    segment = bytearray(kernarg.ljust(_padded(info.kernarg_size), b"\0"))
    for arg in info.args:
        if arg.kind in hidden:
            segment[arg.offset : arg.offset + arg.size] = hidden[arg.kind].to_bytes(arg.size, "little")
    return bytes(segment)


def set_registers(launch: core.Launch, info: KernelInfo, kernarg_address: int) -> None:
    """Fill in what registers start with. All else is poison, the queue and dispatch pointers included."""

    def asked(name: str) -> int:
        return int(info.descriptor.get(name, "0") != "0")

    sgprs = [_POISON] * SCALAR_REGISTERS
    sgprs[SCC] = 1
    values = {
        "private_segment_buffer": _PRIVATE_SEGMENT_BUFFER,
        "kernarg_segment_ptr": (kernarg_address & 0xFFFFFFFF, kernarg_address >> 32),
    }
    index = 0
    for name, count in _USER_SGPRS:
        if asked(f"user_sgpr_{name}"):
            sgprs[index : index + count] = values.get(name, [_POISON] * count)
            index += count

    index = int(info.descriptor["user_sgpr_count"])
    for number, axis in enumerate("xyz"):
        launch.id_sgpr[number] = index if asked(f"system_sgpr_workgroup_id_{axis}") else -1
        index += asked(f"system_sgpr_workgroup_id_{axis}")
    if asked("system_sgpr_private_segment_wavefront_offset"):
        sgprs[index + asked("system_sgpr_workgroup_info")] = 0

    launch.initial_sgprs = (c_uint32 * SCALAR_REGISTERS)(*sgprs)
    # From gfx11 the three work-item ids share v0.
    launch.id_vgprs = 1 if launch.generation >= 11 else 1 + int(info.descriptor["system_vgpr_workitem_id"])


def _padded(size: int) -> int:
    return -(-size // _KERNARG_ALIGNMENT) * _KERNARG_ALIGNMENT
