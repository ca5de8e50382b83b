"""A decoded instruction, as csrc/emulator/instruction.h lays it out and explains it."""

import struct
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

LANES = 32
VCC, TTMP, M0, EXEC, SCC, DISCARD, SCALAR_REGISTERS = 106, 108, 124, 126, 128, 130, 132


class Place(IntEnum):
    NONE, VGPR, SGPR, CONSTANT = range(4)


class Select(IntEnum):
    WHOLE, FIELD, SIGNED_FIELD, PADDED_FIELD, HALVES, WIDENED_HALF = range(6)


class Queue(IntEnum):
    NONE, VECTOR_MEMORY, LDS, SCALAR_MEMORY = range(4)


class Clamp(IntEnum):
    NONE, F32, F16, PACKED_F16 = range(4)


class Dpp(IntEnum):
    NONE, KEEP_IF_ABSENT, ZERO_IF_ABSENT = range(3)


class Space(IntEnum):
    GLOBAL, BUFFER, SCRATCH = range(3)


class Atomic(IntEnum):
    ADD, SUB, SMIN, UMIN, SMAX, UMAX, AND, OR, XOR, SWAP, COMPARE_SWAP, ADD_F32 = range(12)


class Operation(NamedTuple):
    """An entry of the core's table (table.h)."""

    signature: str
    run: int
    lanes: int


_OPERAND = struct.Struct("<4BH2B2IQ")
_HEAD = struct.Struct("<2Q")
_REGISTER_SET_BYTES, _FIRST_SGPR_BIT = 64, 256
_TAIL = struct.Struct(f"<2iI8B{LANES}s4x{_REGISTER_SET_BYTES}s")
INSTRUCTION_BYTES = _HEAD.size + 6 * _OPERAND.size + _TAIL.size


class Operand(NamedTuple):
    place: Place = Place.NONE
    first: int = 0
    """The first register."""
    registers: int = 0
    value: int = 0
    select: Select = Select.WHOLE
    shift: int = 0
    width: int = 0
    clear: int = 0
    flip: int = 0

    @property
    def modified(self) -> bool:
        """Whether a source needs more than to be read. Operations on 16 bits ignore the high half by themselves."""
        low_half = self.select in (Select.FIELD, Select.HALVES) and (self.shift, self.width) == (0, 16)
        return bool(self.clear or self.flip or not (self.select == Select.WHOLE or low_half))

    def pack(self) -> bytes:
        selection = (self.place, self.select, self.shift, self.width)
        return _OPERAND.pack(*selection, self.first, self.registers, self.modified, self.clear, self.flip, self.value)


@dataclass
class Instruction:
    operation: Operation
    dst: list[Operand] = field(default_factory=list)
    src: list[Operand] = field(default_factory=list)
    offset: tuple[int, int] = (0, 0)
    dpp_lanes: int = 0
    queue: Queue = Queue.NONE
    clamp: Clamp = Clamp.NONE
    dpp: Dpp = Dpp.NONE
    space: Space = Space.GLOBAL
    atomic: Atomic = Atomic.ADD
    size: int = 0
    """Bytes that each lane accesses."""
    sign_extend: bool = False
    dual: bool = False
    source_lanes: bytes = b""

    def pack(self) -> bytes:
        kinds = (self.queue, self.clamp, self.dpp, self.space, self.atomic, self.size, self.sign_extend, self.dual)
        named = 0
        for operand in self.dst + self.src:
            if operand.place in (Place.VGPR, Place.SGPR):
                named |= (1 << operand.registers) - 1 << operand.first + _FIRST_SGPR_BIT * (operand.place == Place.SGPR)
        return b"".join(
            (
                _HEAD.pack(self.operation.run, self.operation.lanes),
                b"".join(map(Operand.pack, self.dst)).ljust(2 * _OPERAND.size, b"\0"),
                b"".join(map(Operand.pack, self.src)).ljust(4 * _OPERAND.size, b"\0"),
                _TAIL.pack(
                    *self.offset,
                    self.dpp_lanes,
                    *kinds,
                    self.source_lanes,
                    named.to_bytes(_REGISTER_SET_BYTES, "little"),
                ),
            )
        )
