"""What a GGUF model says of itself before its weights: its metadata, and the type, shape and place of each tensor."""

import mmap
import os
import warnings
import weakref
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from ..quant_config import CheckpointError

PLAIN = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}
"""The formats of tensors that are not quantised."""


class GgufError(CheckpointError):
    """A GGUF model cannot be found, or cannot be read rightly."""

    @classmethod
    def at(cls, where: str, what: object) -> "GgufError":
        """Return the error as the user sees it."""
        return cls(printable(f"rdna_moe: {where}: {what}."))


def printable(text: str) -> str:
    """Names from a file or a repository may hold anything, and must stay text in a terminal and one line in a log."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@dataclass(frozen=True)
class Part:
    """One file of a model."""

    path: str
    """On this machine, or in a repository."""
    size: int
    modified: int | None
    """When it was last written or replaced, in nanoseconds. None: it is in a repository."""

    @classmethod
    def on_disk(cls, path: str) -> "Part":
        status = os.stat(path)
        return cls(path, size=status.st_size, modified=max(status.st_mtime_ns, status.st_ctime_ns))

    def mapping(self) -> mmap.mmap:
        """Return the file, mapped for reading. Its tensors share one mapping, which lasts as long as any of them."""
        if self.modified is None:
            raise GgufError.at(self.path, "its weights have not been downloaded")
        if (mapping := _MAPPINGS.get(self)) is None:
            try:
                with open(self.path, "rb") as file:
                    if Part.on_disk(self.path) != self:
                        raise GgufError.at(self.path, "it has changed since its header was read. Start again")
                    mapping = _MAPPINGS[self] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise GgufError.at(self.path, f"it cannot be read ({error.strerror})") from None
        return mapping

    def fetch(self, start: int, end: int) -> bytes:
        return self.mapping()[start:end]


_MAPPINGS: weakref.WeakValueDictionary[Part, mmap.mmap] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as the file has it."""

    format: str
    """A key of `PLAIN`, or a quantised type's name in lower case."""
    shape: tuple[int, ...]
    """In weights, and in torch's order: k comes last."""
    nbytes: int
    part: Part
    offset: int
    """From the start of its part."""

    def read(self) -> torch.Tensor:
        """Return a view of the mapped file, which must not be written to: uint8 `[..., rows, bytes]` if quantised."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            data = torch.frombuffer(self.part.mapping(), dtype=torch.uint8, count=self.nbytes, offset=self.offset)
        if self.format in PLAIN:
            return data.view(PLAIN[self.format]).view(self.shape)
        return data.view(*self.shape[:-1], self.nbytes // prod(self.shape[:-1]))


@dataclass(frozen=True)
class Header:
    """Of one file, or of a whole model with its parts joined."""

    name: str
    """What messages call it."""
    metadata: dict[str, Any]
    """Plain values: numbers, strings and lists of them. The vocabulary's long lists are not among them."""
    tensors: dict[str, StoredTensor]
    vocabulary: dict[str, Any] = field(default_factory=dict, repr=False)
    """Those lists, under their keys in the file. Only the tokenizer is made from them, so workers get none."""
