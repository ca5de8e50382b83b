"""One tensor of a Hugging Face checkpoint, and how to get it back from what llama.cpp's converter stored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....weights.blocks import Blocks
from ..header import PLAIN

FLOATS = ("fp32", "fp16", "bf16")


@dataclass(frozen=True)
class Source:
    """Everything but `read` is known from the header. A change of rows moves blocks whole, so it rounds nothing."""

    stored_name: str
    """What the file calls it, for messages."""
    format: str
    shape: tuple[int, ...]
    """In weights, not bytes, and in torch's order."""
    read: Callable[[], Blocks | Tensor]
    """Gives a view of the mapped file where it can, and otherwise copies this one tensor."""
    inputs: tuple[range, ...] | None = None
    """The `inputs` of the `Blocks` that it gives. A float tensor comes with its columns already in order."""
    parts: tuple["Source", ...] = ()
    """If the converter cut it into several matrices, those, from its first rows on. Each has a format of its own."""

    @property
    def is_quantised(self) -> bool:
        return self.format not in PLAIN

    @property
    def runs(self) -> tuple[range, ...]:
        """Its `inputs`, even if it keeps them all."""
        return self.inputs or (range(self.shape[-1]),)

    def values(self) -> Tensor:
        """Return the whole tensor in fp32."""
        read = self.read()
        return read.values() if isinstance(read, Blocks) else read.float()

    def rows(self, start: int, count: int) -> "Source":
        """Keep a run of rows, of each expert if it is a stack."""
        axis = self._row_axis
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return replace(self._moved(lambda data: data.narrow(axis, start, count)), shape=shape)

    def rows_transposed(self, grid: tuple[int, int], run: int = 1, start: int = 0) -> "Source":
        """Reorder the rows from `start` on: see them as grids whose cells are `run` rows, and transpose each grid."""
        axis = self._row_axis

        def move(data: Tensor) -> Tensor:
            order = torch.arange(self.shape[axis])
            order[start:] = order[start:].view(-1, *grid, run).transpose(1, 2).flatten()
            return data.index_select(axis, order)

        return self if 1 in grid else self._moved(move)

    def columns(self, *kept: range) -> "Source":
        """Keep runs of its columns, in this order. Blocks stay as they lie, and `inputs` names the runs."""
        if kept == (range(self.shape[-1]),):
            return self
        inputs = tuple(stored for run in kept for stored in self._as_stored(run))

        def read() -> Blocks | Tensor:
            stored = self.read()
            if isinstance(stored, Blocks):
                return replace(stored, inputs=inputs)
            runs = [stored[..., run.start : run.stop] for run in kept]
            return runs[0] if len(runs) == 1 else torch.cat(runs, dim=-1)

        shape = (*self.shape[:-1], sum(map(len, kept)))
        return replace(self, shape=shape, read=read, inputs=inputs if self.is_quantised else None)

    def reshaped(self, *shape: int) -> "Source":
        """Add or drop axes of length 1. The last axis of a quantised tensor must stay."""
        return replace(self._moved(lambda data: data.reshape(*shape[:-1], -1)), shape=shape)

    def computed(self, undo: Callable[[Tensor], Tensor]) -> "Source":
        """Undo arithmetic, which the converter did in fp32."""
        return Source(self.stored_name, "fp32", self.shape, lambda: undo(self.values()))

    @property
    def _row_axis(self) -> int:
        return max(len(self.shape) - 2, 0)

    def _as_stored(self, columns: range) -> Iterator[range]:
        """Yield where some neighbouring columns lie in the file's rows."""
        passed = 0
        for run in self.runs:
            if stored := run[max(columns.start - passed, 0) : max(columns.stop - passed, 0)]:
                yield stored
            passed += len(run)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> "Source":
        def read() -> Blocks | Tensor:
            stored = self.read()
            return replace(stored, data=move(stored.data)) if isinstance(stored, Blocks) else move(stored)

        return replace(self, read=read)


def joined(*parts: Source) -> Source:
    """Put matrices one under another. If their formats differ, only `parts` keeps them, and the whole is in fp32."""
    first = parts[0]
    is_alike = all(part.format == first.format for part in parts)

    def read() -> Blocks | Tensor:
        if not is_alike:
            return torch.cat([part.values() for part in parts])
        stored = [part.read() for part in parts]
        data = torch.cat([each.data if isinstance(each, Blocks) else each for each in stored])
        return Blocks(first.format, data) if first.is_quantised else data

    return Source(
        stored_name=" and ".join(part.stored_name for part in parts),
        format=first.format if is_alike else "fp32",
        shape=(sum(part.shape[0] for part in parts), *first.shape[1:]),
        read=read,
        parts=parts,
    )
