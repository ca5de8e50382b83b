"""Reads an operand's text, given its letter in the operation's signature (csrc/emulator/table.h)."""

import functools
import re
import struct

from .instruction import DISCARD, EXEC, M0, SCC, TTMP, VCC, Operand, Place, Select
from .syntax import UnsupportedError

_REGISTER = re.compile(r"(v|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(\.[lh])?")
_FILES = {"v": (Place.VGPR, 0, 256), "s": (Place.SGPR, 0, VCC), "ttmp": (Place.SGPR, TTMP, 16)}
_NAMED = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "m0": (M0, 1),
    "src_scc": (SCC, 1),
}
_MODIFIED = re.compile(r"(?P<neg>-(?![\d.])|neg\()?(?P<abs>\||abs\()?(?P<sext>sext\()?(?P<core>[^|)]+)[|)]*")


def half(operand: Operand, high: int) -> Operand:
    """Narrow an operand to one half of its register."""
    return operand._replace(select=Select.FIELD, shift=16 * high, width=16)


@functools.cache
def register(text: str) -> Operand | None:
    """Return the registers that `text` names, if it names any."""
    if text in _NAMED:
        return Operand(Place.SGPR, *_NAMED[text])
    if not (match := _REGISTER.fullmatch(text)):
        return None
    place, base, size = _FILES[match[1]]
    first, last = int(match[2] or match[3]), int(match[2] or match[4])
    if not first <= last < size:
        raise UnsupportedError(f"no such register as {text}")
    operand = Operand(place, base + first, last - first + 1)
    return half(operand, match[5] == ".h") if match[5] else operand


def destination(text: str, letter: str = "b") -> Operand:
    if text == "null":
        return Operand(Place.SGPR, DISCARD, 1)
    if (operand := register(text)) is None:
        raise UnsupportedError(f"unknown destination {text}")
    return _sized(operand, letter)


@functools.cache
def source(text: str, letter: str = "b") -> Operand:
    if text == "off":
        return Operand()
    if not (match := _MODIFIED.fullmatch(text)):
        raise UnsupportedError(f"unknown operand {text}")
    operand = _sized(register(match["core"]) or _constant(match["core"], letter), letter)
    sign = 0x8000 if letter in "hw" else 0x80000000
    return operand._replace(clear=sign * bool(match["abs"]), flip=sign * bool(match["neg"]))


def is_inline_constant(text: str) -> bool:
    """Whether `text` is one of the small constants that need no literal, which the compiler prints in decimal."""
    return re.fullmatch(r"-?[\d.]+", text) is not None


def _sized(operand: Operand, letter: str) -> Operand:
    return half(operand, 0) if letter in "hw" and operand.select == Select.WHOLE else operand


def _constant(text: str, letter: str) -> Operand:
    """Inline integers are sign-extended; inline floats take the operand's format, in the low half if it is packed."""
    wide = letter in "qQ"
    if text == "null":
        bits = 0
    elif re.fullmatch(r"-?\d+\.\d+", text):
        bits = int.from_bytes(struct.pack("<d" if wide else "<e" if letter in "hH" else "<f", float(text)), "little")
    elif re.fullmatch(r"-?(\d+|0x[\da-f]+)", text):
        bits = int(text, 0)
        if letter == "Q" and 1 << 31 <= bits < 1 << 32:
            bits -= 1 << 32
    else:
        raise UnsupportedError(f"unknown operand {text}")
    return Operand(Place.CONSTANT, registers=1 + wide, value=bits % (1 << (64 if wide else 32)))
