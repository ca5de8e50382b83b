"""Splits a kernel's assembly into lines, and a line into its opcode, operands and modifiers."""

import re
from dataclasses import dataclass

from .errors import EmulatorError

_ENCODING = re.compile(r"(_e32|_e64)?(_dpp|_sdwa)?$")
_WORD = re.compile(r"(,?)\s*((?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+)")


class UnsupportedError(Exception):
    """Something in one statement that the emulator does not know."""


@dataclass(frozen=True)
class SourceLine:
    number: int
    text: str
    opcodes: tuple[str, ...]

    def __str__(self) -> str:
        return f"line {self.number}: {self.text}"


class Statement:
    """One instruction. Decoding takes the modifiers that it understands, so any left over are unknown."""

    def __init__(self, text: str) -> None:
        mnemonic, _, self.rest = text.strip().partition(" ")
        self.opcode = _opcode(mnemonic)
        self.operands: list[str] = []
        self.modifiers: dict[str, str] = {}
        for comma, word in _WORD.findall(self.rest):
            if comma or not self.operands:
                self.operands.append(word)
            else:
                name, _, value = word.partition(":")
                self.modifiers[name] = value

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name), 0) if name in self.modifiers else default

    def numbers(self, name: str, default: tuple[int, ...] = (0, 0, 0)) -> tuple[int, ...]:
        return tuple(map(int, self.modifiers.pop(name).strip("[]").split(","))) if name in self.modifiers else default


def kernel_body(assembly: str, name: str) -> tuple[list[SourceLine], dict[str, int]]:
    """Return a kernel's instructions, and for each label the position of the one that follows it."""
    start = re.search(rf"^{re.escape(name)}:", assembly, re.MULTILINE)
    if not start:
        raise EmulatorError(f"the assembly has no code for {name}")
    lines: list[SourceLine] = []
    labels: dict[str, int] = {}
    for number, raw in enumerate(assembly[start.start() :].split("\n"), assembly.count("\n", 0, start.start()) + 1):
        text = " ".join(raw.partition(";")[0].split())
        if text.startswith((".section", ".Lfunc_end")):
            break
        if text.endswith(":"):
            labels[text[:-1]] = len(lines)
        elif text and not text.startswith("."):
            lines.append(SourceLine(number, text, tuple(_opcode(half.split()[0]) for half in text.split("::"))))
    return lines, labels


def _opcode(mnemonic: str) -> str:
    return _ENCODING.sub("", mnemonic).replace("v_dual_", "v_")
