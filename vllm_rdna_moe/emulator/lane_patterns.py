"""Which lane each lane reads under DPP and ds_swizzle."""

import re
from collections.abc import Callable

from .instruction import LANES, Dpp, Instruction
from .syntax import Statement, UnsupportedError

_ROW = 16
_ABSENT = 255

# The source within a row of 16 lanes, from the lane's own place in it and the control's number.
_ROW_CONTROLS: dict[str, Callable[[int, int], int]] = {
    "row_shl": lambda lane, n: lane + n,
    "row_shr": lambda lane, n: lane - n,
    "row_ror": lambda lane, n: (lane - n) % _ROW,
    "row_share": lambda lane, n: n,
    "row_xmask": lambda lane, n: lane ^ n,
    "row_mirror": lambda lane, n: lane ^ 15,
    "row_half_mirror": lambda lane, n: lane ^ 7,
}


def apply_dpp(statement: Statement, instruction: Instruction) -> None:
    """Take the statement's DPP modifiers, if it has any."""
    if "dpp8" in statement.modifiers:
        instruction.source_lanes = _repeated(statement.numbers("dpp8"))
        instruction.dpp, instruction.dpp_lanes = Dpp.ZERO_IF_ABSENT, (1 << LANES) - 1
        return
    if "quad_perm" in statement.modifiers:
        instruction.source_lanes = _repeated(statement.numbers("quad_perm"))
    elif control := next((name for name in statement.modifiers if name in _ROW_CONTROLS), None):
        n = int(statement.modifiers.pop(control) or 0)
        instruction.source_lanes = _repeated(tuple(_ROW_CONTROLS[control](lane, n) for lane in range(_ROW)))
    else:
        return
    rows, banks = statement.number("row_mask", 0xF), statement.number("bank_mask", 0xF)
    instruction.dpp_lanes = sum((rows >> lane // _ROW & banks >> lane // 4 % 4 & 1) << lane for lane in range(LANES))
    instruction.dpp = Dpp.ZERO_IF_ABSENT if statement.flag("bound_ctrl") else Dpp.KEEP_IF_ABSENT


def swizzle_lanes(offset: str) -> bytes:
    """Read ds_swizzle's offset, which the compiler prints as a macro such as `swizzle(SWAP,16)`."""
    match re.findall(r"\w+", offset):
        case ["swizzle", "QUAD_PERM", *lanes]:
            return _repeated(tuple(map(int, lanes)))
        case ["swizzle", "SWAP", size]:
            return bytes(lane ^ int(size) for lane in range(LANES))
        case ["swizzle", "REVERSE", size]:
            return bytes(lane ^ int(size) - 1 for lane in range(LANES))
        case ["swizzle", "BROADCAST", size, lane]:
            return _repeated((int(lane),) * int(size))
        case ["swizzle", "BITMASK_PERM", letters]:  # Each bit of the lane's number is 0, 1, preserved or inverted.
            kept, flipped = (int("".join("01"[letter in these] for letter in letters), 2) for these in ("pi", "1i"))
            return bytes(lane & kept ^ flipped for lane in range(LANES))
        case []:
            return bytes(LANES)
    raise UnsupportedError(f"unknown swizzle {offset}")


def _repeated(group: tuple[int, ...]) -> bytes:
    """Give every group of lanes the same pattern; a source outside the group is absent."""
    size = len(group)
    return bytes(start + lane if 0 <= lane < size else _ABSENT for start in range(0, LANES, size) for lane in group)
