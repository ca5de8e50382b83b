"""Rewrites the many spellings of an ALU instruction, across three generations, into the one that the core defines."""

import functools
import re

from .operands import is_inline_constant
from .syntax import Statement, UnsupportedError

_RENAMES = (
    # gfx10
    (r"_(and|or)n2_", r"_\1_not1_"),
    (r"_(and|or)n1_", r"_\1_not0_"),
    (r"^s_ff1_", "s_ctz_"),
    (r"^s_flbit_i32_b", "s_clz_i32_u"),
    (r"^s_flbit_i32$", "s_cls_i32"),
    (r"^v_ffbl_b32", "v_ctz_i32_b32"),
    (r"^v_ffbh_u32", "v_clz_i32_u32"),
    (r"^v_ffbh_i32", "v_cls_i32"),
    (r"_pkrtz_", "_pk_rtz_"),
    (r"_flr_", "_floor_"),
    # gfx12
    (r"_num_f", "_f"),
    (r"^s_add_co_ci_", "s_addc_"),
    (r"^s_sub_co_ci_", "s_subb_"),
    (r"^(s_add|s_addk|s_sub|v_mad)_co_", r"\1_"),
    # Forms that differ only in their encoding, or in the exceptions that they raise
    (r"_fma[am]k_", "_fma_"),
    (r"^v_rcp_iflag_", "v_rcp_"),
)
_ACCUMULATING = (  # Forms whose destination is also their last source
    (r"_fmac_", "_fma_"),
    (r"^(v_dot\d)(c|acc)_", r"\1_"),
    (r"^s_(add|mul)k_", r"s_\1_"),
    (r"^(s_bitset)", r"\1"),
)


@functools.cache
def _renamed(opcode: str) -> tuple[str, bool]:
    for pattern, replacement in _RENAMES:
        opcode = re.sub(pattern, replacement, opcode)
    for pattern, replacement in _ACCUMULATING:
        if re.search(pattern, opcode):
            return re.sub(pattern, replacement, opcode), True
    return opcode, False


def respell(statement: Statement) -> tuple[str, list[str]]:
    """Return the core's name for the operation, and all of its operands, the implied ones included."""
    name, accumulates = _renamed(statement.opcode)
    operands = list(statement.operands)

    if re.match(r"s_(mov|cmp|add|mul)k_", statement.opcode):
        immediate = int(operands[1], 0) & 0xFFFF
        operands[1] = str(immediate if name.endswith("u32") else (immediate ^ 0x8000) - 0x8000)
        name = name.replace("s_movk_i32", "s_mov_b32").replace("s_cmpk_", "s_cmp_")
    unpacked_encoding = accumulates and name.startswith(("v_dot2_f32", "v_pk_"))
    if (unpacked_encoding or name == "v_dot2_f32_bf16") and any(_is_nonzero_inline(text) for text in operands[1:3]):
        raise UnsupportedError("the generations disagree on the high half of an inline constant here")
    if accumulates:
        operands.append(operands[0])

    if name.startswith("v_cmpx_"):
        return name.replace("v_cmpx_", "v_cmp_"), ["exec_lo", *operands]
    if name == "v_div_fmas_f32" or (name == "v_cndmask_b32" and len(operands) == 3):
        operands.append("vcc_lo")
    if name in ("v_dot4_i32_iu8", "v_dot8_i32_iu4"):
        name = integer_dot(statement, bits=int(name[-1]))
    return name, operands


def integer_dot(statement: Statement, bits: int) -> str:
    """Name the dot product of an `iu8` or `iu4` instruction, whose neg_lo says which sources are signed."""
    a, b = ("i" if signed else "u" for signed in statement.numbers("neg_lo")[:2])
    return f"v_dot{32 // bits}_{a}32_{a}{bits}" if a == b else f"v_dot{32 // bits}_i32_{a}{bits}_{b}{bits}"


def _is_nonzero_inline(text: str) -> bool:
    return is_inline_constant(text) and text != "0"
