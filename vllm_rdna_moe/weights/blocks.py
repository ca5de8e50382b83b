"""GGUF's quantised weights as a file has them, and what their bytes mean."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .codebooks import codebook
from .formats import BLOCK_FORMATS, E2M1_VALUES, RUN, BlockFormat, block_format

Fields = dict[str, Tensor]
"""Blocks taken apart. Each is uint8 [items of a block, blocks], so that every step works on long rows.

`codes` and, for those of over 8 bits, `high`; `signs`, a byte for 8 weights; `subs` and `mins`, the integers of each
group; `scale`, the bytes of the block's one or two floats.
"""
_WEIGHTS_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Blocks:
    """Rows of weights in one of GGUF's types."""

    format: str
    data: Tensor = field(repr=False)
    """uint8 [..., rows, bytes of a row]."""
    inputs: tuple[range, ...] | None = None
    """The k that are kept, in this order, if not all are. Each starts and stops at a multiple of 32."""

    def __post_init__(self) -> None:
        format, data = block_format(self.format), self.data
        if not isinstance(data, Tensor) or data.dtype != torch.uint8 or data.dim() < 2:
            raise TypeError(f"{self.format} blocks must be a uint8 tensor [..., rows, bytes of a row]")
        if not data.shape[-1] or data.shape[-1] % format.nbytes:
            raise ValueError(f"a row has {data.shape[-1]:,} bytes, but {self.format} has blocks of {format.nbytes}")
        for kept in (range(0),) if self.inputs == () else self.inputs or ():
            if kept.step != 1 or kept.start % RUN or kept.stop % RUN or not 0 <= kept.start < kept.stop <= self.width:
                raise ValueError(
                    f"{self.format} rows of {self.width:,} inputs are cut at multiples of {RUN}, not {kept}"
                )

    @property
    def width(self) -> int:
        """The inputs of a row in the file."""
        format = BLOCK_FORMATS[self.format]
        return self.data.shape[-1] // format.nbytes * format.block

    @property
    def kept(self) -> tuple[range, ...]:
        return self.inputs or (range(self.width),)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return *self.data.shape[:-1], sum(map(len, self.kept))

    def rows(self, index: Any) -> "Blocks":
        """Return some rows of each matrix."""
        return dataclasses.replace(self, data=self.data[..., index, :])

    def to(self, device: torch.device | str) -> "Blocks":
        return dataclasses.replace(self, data=self.data.to(device))

    def values(self) -> Tensor:
        """Return fp32 [..., rows, inputs that are kept], where the blocks are."""
        format, rows = BLOCK_FORMATS[self.format], self.data.flatten(0, -2)
        values = torch.empty(len(rows), self.shape[-1], dtype=torch.float32, device=rows.device)
        at_once = max(1, _WEIGHTS_AT_ONCE // self.width)
        for start in range(0, len(rows), at_once):
            whole = values_of(fields_of(rows[start : start + at_once], format), format).reshape(-1, self.width)
            values[start : start + at_once] = torch.cat([whole[:, kept.start : kept.stop] for kept in self.kept], dim=1)
        return values.view(self.shape)


def fields_of(data: Tensor, format: BlockFormat) -> Fields:
    """Take apart the blocks of uint8 [..., bytes of whole blocks]."""
    raw = data.reshape(-1, format.nbytes).T.contiguous()
    return {"scale": raw[format.scale_at : format.scale_at + format.scale_bytes], **_READERS[format.name](raw)}


def floats_of(fields: Fields) -> Tensor:
    """Return fp32 [1 or 2, blocks]: the fp16 scale, and the minimum or the minimums' scale."""
    low, high = fields["scale"][0::2], fields["scale"][1::2]
    return (low.short() | high.short() << 8).view(torch.float16).float()


def values_of(fields: Fields, format: BlockFormat) -> Tensor:
    """Return fp32 [blocks, weights of a block]. Only adding a minimum can round, as it does in llama.cpp."""
    codes, device = fields["codes"], fields["codes"].device
    if format.kind == "e2m1":  # Doubled, so that the largest exponent is a float too.
        halved = ((fields["scale"].long() + (1023 - 128)) << 52).view(torch.float64).float()
        return (_table(format, device)[codes.int()] * halved).T
    if format.kind == "codebook":
        indices = codes.int() | fields["high"].int() << 8 if "high" in fields else codes.int()
        values = _table(format, device)[indices].transpose(1, 2).flatten(0, 1)
    else:
        values = codes.float() - format.zero
    if format.sign_bits:
        values = values.where(_split(fields["signs"], bits=1, run=1) == 0, -values)

    floats = floats_of(fields)
    scales = (
        floats[:1] * (fields["subs"].float() * format.sub_step + format.sub_base) if format.sub_bits else floats[:1]
    )
    values = values.unflatten(0, (-1, format.group)) * scales[:, None]
    if format.has_minimum:
        values += (-floats[1:] * fields["mins"] if format.sub_bits else floats[1:])[:, None]
    return values.flatten(0, 1).T


@functools.cache
def _table(format: BlockFormat, device: torch.device) -> Tensor:
    values = codebook(format.codebook) if format.codebook else [2 * value for value in E2M1_VALUES]
    return torch.tensor(values, dtype=torch.float32, device=device)


def parity(values: Tensor) -> Tensor:
    """Return 1 for each byte that has an odd number of ones."""
    for shift in (4, 2, 1):
        values = values ^ values >> shift
    return values & 1


def _split(raw: Tensor, *, bits: int, run: int) -> Tensor:
    """Return the items of so many bits. Each `run` bytes hold that many items in their lowest bits, then the next."""
    runs = raw.unflatten(0, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=1).flatten(0, 2)


def _nibbles(raw: Tensor) -> Tensor:
    return _split(raw, bits=4, run=16)


def _five_bits(raw: Tensor) -> Fields:
    return {"codes": _nibbles(raw[4:]) | _split(raw[:4], bits=1, run=1) << 4}


def _subs_and_mins(raw: Tensor) -> Fields:
    """Twelve bytes hold 16 integers of 6 bits. The last four of each kind have their top bits in the first four's."""
    subs, mins, rest = raw[0:4], raw[4:8], raw[8:12]
    return {
        "subs": torch.cat([subs & 63, rest & 15 | subs >> 6 << 4]),
        "mins": torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4]),
    }


def _index_pairs(raw: Tensor) -> Tensor:
    codes = _nibbles(raw)
    return codes[0::2] | codes[1::2] << 4


def _eight_signs(seven: Tensor) -> Tensor:
    return seven | parity(seven) << 7


def _signs_and_subs(words: Tensor) -> Fields:
    """Each word, [4 bytes] of a run, holds four times 7 signs and then a sub-scale."""
    a, b, c, d = words.unbind(1)
    sevens = torch.stack([a, a >> 7 | b << 1, b >> 6 | c << 2, c >> 5 | d << 3], dim=1).flatten(0, 1) & 127
    return {"signs": _eight_signs(sevens), "subs": d >> 4}


def _iq2_xxs(raw: Tensor) -> Fields:
    runs = raw[2:].unflatten(0, (-1, 8))
    return {"codes": runs[:, :4].flatten(0, 1), **_signs_and_subs(runs[:, 4:])}


_READERS: dict[str, Callable[[Tensor], Fields]] = {
    "q8_0": lambda raw: {"codes": raw[2:] ^ 0x80},
    "q5_0": lambda raw: _five_bits(raw[2:]),
    "q4_0": lambda raw: {"codes": _nibbles(raw[2:])},
    "q5_1": lambda raw: _five_bits(raw[4:]),
    "q4_1": lambda raw: {"codes": _nibbles(raw[4:])},
    "mxfp4": lambda raw: {"codes": _nibbles(raw[1:])},
    "q2_0": lambda raw: {"codes": _split(raw[2:], bits=2, run=1)},
    "q6_k": lambda raw: {
        "codes": _split(raw[:128], bits=4, run=64) | _split(raw[128:192], bits=2, run=32) << 4,
        "subs": raw[192:208] ^ 0x80,
    },
    "q5_k": lambda raw: {
        "codes": _split(raw[48:], bits=4, run=32) | _split(raw[16:48], bits=1, run=32) << 4,
        **_subs_and_mins(raw[4:16]),
    },
    "q4_k": lambda raw: {"codes": _split(raw[16:], bits=4, run=32), **_subs_and_mins(raw[4:16])},
    "q3_k": lambda raw: {
        "codes": _split(raw[32:96], bits=2, run=32) | _split(raw[:32], bits=1, run=32) << 2,
        "subs": _split(raw[96:104], bits=4, run=8) | _split(raw[104:108], bits=2, run=4) << 4,
    },
    "q2_k": lambda raw: {"codes": _split(raw[16:80], bits=2, run=32), "subs": raw[:16] & 15, "mins": raw[:16] >> 4},
    "iq4_nl": lambda raw: {"codes": _index_pairs(raw[2:])},
    "iq4_xs": lambda raw: {
        "codes": _index_pairs(raw[8:]),
        "subs": _split(raw[4:8], bits=4, run=1) | _split(raw[2:4], bits=2, run=1) << 4,
    },
    "iq3_s": lambda raw: {
        "codes": raw[2:66],
        "high": _split(raw[66:74], bits=1, run=1),
        "signs": raw[74:106],
        "subs": _split(raw[106:], bits=4, run=1),
    },
    "iq3_xxs": lambda raw: {"codes": raw[2:66], **_signs_and_subs(raw[66:].unflatten(0, (-1, 4)))},
    "iq2_s": lambda raw: {
        "codes": raw[2:34],
        "signs": raw[34:66],
        "high": _split(raw[66:74], bits=2, run=1),
        "subs": _split(raw[74:], bits=4, run=1),
    },
    "iq2_xs": lambda raw: {
        "codes": raw[2:66:2],
        "high": raw[3:66:2] & 1,
        "signs": _eight_signs(raw[3:66:2] >> 1),
        "subs": _split(raw[66:], bits=4, run=1),
    },
    "iq2_xxs": _iq2_xxs,
}
