"""Decodes scalar and vector ALU instructions, by the signatures in the core's table."""

import re

from . import core
from .instruction import Clamp, Dpp, Instruction, Operand, Operation, Place, Select
from .lane_patterns import apply_dpp
from .operands import destination, half, source
from .spellings import integer_dot, respell
from .syntax import Statement, UnsupportedError

_SDWA_FIELDS = {**{f"BYTE_{n}": (8 * n, 8) for n in range(4)}, "WORD_0": (0, 16), "WORD_1": (16, 16)}
_SDWA_UNUSED = {"UNUSED_PAD": Select.PADDED_FIELD, "UNUSED_SEXT": Select.SIGNED_FIELD, "UNUSED_PRESERVE": Select.FIELD}
_FLOAT_CLAMPS = {"f": Clamp.F32, "h": Clamp.F16, "H": Clamp.PACKED_F16}


def decode_alu(statement: Statement, truncating_dot: bool) -> Instruction:
    if statement.opcode.startswith("v_wmma_"):
        return _wmma(statement, truncating_dot)
    if statement.opcode.startswith("v_s_"):
        return _pseudo_scalar(statement)

    name, texts = respell(statement)
    results, sources = (letters.replace("c", "") for letters in _operation(name).signature.split(":"))
    if len(texts) != len(results) + len(sources):
        raise UnsupportedError(f"expected {len(results) + len(sources)} operands")
    source_texts = texts[len(results) :]
    clamped = statement.flag("clamp")
    clamp = _FLOAT_CLAMPS.get(results[:1], Clamp.NONE) if clamped else Clamp.NONE
    name = _variant(name, saturating=clamped and not clamp, truncating=truncating_dot)
    instruction = Instruction(
        _operation(name),
        dst=list(map(destination, texts, results)),
        src=list(map(source, source_texts, sources)),
        clamp=clamp,
    )

    if "x" in sources:
        _apply_mixed(statement, instruction, source_texts)
    elif name.startswith("v_permlane"):
        fetch_inactive, bound_control = statement.numbers("op_sel")[:2]
        instruction.offset = (fetch_inactive, bound_control)
    elif statement.modifiers:
        (_apply_packed if name.startswith(("v_pk_", "v_dot2")) else _apply_op_sel)(statement, instruction, sources)
        _apply_sdwa(statement, instruction, source_texts)
    apply_dpp(statement, instruction)

    if not (instruction.dpp != Dpp.NONE or clamp or any(operand.modified for operand in instruction.src)):
        whole = all(operand.select == Select.WHOLE for operand in instruction.dst)
        instruction.operation = core.operations().get(f"{name}/plain" if whole else name, instruction.operation)
    return instruction


def _operation(name: str) -> Operation:
    if name not in core.operations():
        raise UnsupportedError("unknown opcode")
    return core.operations()[name]


def _variant(name: str, saturating: bool, truncating: bool) -> str:
    if saturating:
        return f"{name}/clamp"
    return f"{name}/truncating" if truncating and name.startswith("v_dot2_f32") else name


def _apply_op_sel(statement: Statement, instruction: Instruction, sources: str) -> None:
    """Pick the high halves of 16-bit operands: a bit for each source, then one for the destination."""
    bits = statement.numbers("op_sel", ())
    for operands, index, high in (
        *((instruction.src, index, high) for index, high in enumerate(bits[: len(sources)])),
        *((instruction.dst, 0, high) for high in bits[len(sources) :]),
    ):
        if high and operands[index].select != Select.FIELD:
            raise UnsupportedError("op_sel on an operand that is not 16 bits wide")
        if high:
            operands[index] = half(operands[index], 1)


def _apply_packed(statement: Statement, instruction: Instruction, sources: str) -> None:
    selects = statement.numbers("op_sel"), statement.numbers("op_sel_hi", (1, 1, 1))
    negations = statement.numbers("neg_lo"), statement.numbers("neg_hi")
    for i, (letter, low, high, neg_low, neg_high) in enumerate(zip(sources, *selects, *negations, strict=False)):
        operand = instruction.src[i]
        if letter == "H" or (letter != "f" and not (neg_low or neg_high)):
            flip = neg_low << 15 | neg_high << 31
            instruction.src[i] = operand._replace(select=Select.HALVES, shift=16 * low, width=16 * high, flip=flip)
        elif letter == "f" and high and not low:  # A dot product's accumulator
            instruction.src[i] = operand._replace(flip=neg_low << 31, clear=neg_high << 31)
        else:
            raise UnsupportedError("a packed modifier that does not suit its operand")


def _apply_mixed(statement: Statement, instruction: Instruction, texts: list[str]) -> None:
    """v_fma_mix*: op_sel_hi marks the sources that are fp16, and op_sel picks their halves."""
    for i, (high, is_half) in enumerate(zip(statement.numbers("op_sel"), statement.numbers("op_sel_hi"), strict=True)):
        if is_half:
            value = source(texts[i], "h").value
            instruction.src[i] = instruction.src[i]._replace(select=Select.WIDENED_HALF, shift=16 * high, value=value)
    if statement.opcode == "v_fma_mixhi_f16":
        instruction.dst[0] = half(instruction.dst[0], 1)


def _apply_sdwa(statement: Statement, instruction: Instruction, texts: list[str]) -> None:
    for i, text in enumerate(texts[:2]):
        if field := _SDWA_FIELDS.get(statement.modifiers.pop(f"src{i}_sel", "DWORD")):
            select = Select.SIGNED_FIELD if "sext(" in text else Select.PADDED_FIELD
            instruction.src[i] = instruction.src[i]._replace(select=select, shift=field[0], width=field[1])
    if "dst_sel" in statement.modifiers:
        dst = instruction.dst[0]
        select = _SDWA_UNUSED[statement.modifiers.pop("dst_unused")]
        if field := _SDWA_FIELDS.get(statement.modifiers.pop("dst_sel")):
            instruction.dst[0] = dst._replace(select=select, shift=field[0], width=field[1])
        else:
            instruction.dst[0] = Operand(dst.place, dst.first, dst.registers)


def _wmma(statement: Statement, truncating_dot: bool) -> Instruction:
    if match := re.fullmatch(r"v_wmma_f32_16x16x16_(b?f16)", statement.opcode):
        dot = _variant(f"v_dot2_f32_{match[1]}", saturating=False, truncating=truncating_dot)
    elif match := re.fullmatch(r"v_wmma_i32_16x16x16_iu(8)", statement.opcode):
        dot = _variant(integer_dot(statement, int(match[1])), saturating=statement.flag("clamp"), truncating=False)
    else:
        raise UnsupportedError("unknown opcode")
    d, *sources = statement.operands
    return Instruction(_borrowing("wmma", dot), dst=[destination(d)], src=list(map(source, sources)))


def _pseudo_scalar(statement: Statement) -> Instruction:
    name = statement.opcode.replace("v_s_", "v_")
    letter = _operation(name).signature[-1]
    d, a = statement.operands
    if source(a).place == Place.VGPR:
        raise UnsupportedError("expected a scalar source")
    return Instruction(_borrowing("pseudo_scalar", name), dst=[destination(d)], src=[source(a, letter)])


def _borrowing(handler: str, lanes: str) -> Operation:
    """Pair one operation's handler with another's lane function."""
    return _operation(handler)._replace(lanes=_operation(lanes).lanes)
