"""The n-gram table of a GGUF file. It keeps the file's type, and only a step's rows are unpacked, on the card."""

from typing import Any

import torch
from torch import Tensor

from ...checkpoints.gguf import GgufError
from ...checkpoints.gguf.architectures import Source
from ...core import self_check
from ...core.checks import TYPE_NAMES
from ...families.linear.block_rows import BlockTable, look_up_rows
from ..gguf.file import Claim, File, placeholder
from .table import HostTable


class GgufHostTable(HostTable):
    """Reads its rows from the file itself, which spares them the loader's look at every value."""

    def __init__(self, sources: dict[str, Source], *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.rdna_moe_claim = Claim(sources)
        self.weight.rdna_moe_role = "table"

    def bind_file_shards(self) -> None:
        claim = self.rdna_moe_claim
        if not (claim.is_dummy or self._arrived):
            (name,) = claim.sources
            self.weight_loader(self.stored, claim.read(name).data, checkpoint_start=0)
        super().bind_file_shards()


class BlockHostTable(GgufHostTable):
    """Its `weight` has no rows. vLLM reads from that only the dtype in which they come back."""

    def __init__(self, table: BlockTable, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._table = table
        rows, device = len(self.weight), self.weight.device
        self.blocks = placeholder((rows, table.row_bytes), device)
        self.weight.data = self.weight.new_empty(0, self.embedding_dim)

    @property
    def stored(self) -> Tensor:
        return self.blocks

    def leave_in_files(self, *, is_dummy: bool) -> None:
        super().leave_in_files(is_dummy=is_dummy)
        tokens, heads = self._step_shape
        self._staged_ids = torch.arange(tokens * heads, device=self._device).view(tokens, heads)

    def bind_file_shards(self) -> None:
        self_check.check(self._table, self._device)
        super().bind_file_shards()

    def sync_lookup(self, ngram_ids: Tensor) -> Tensor:
        if self._staged is None:
            return super().sync_lookup(ngram_ids)
        return look_up_rows(self._table, self._staged.flatten(0, 1), self._staged_ids[: len(ngram_ids)])

    def _lookup(self, input_ids: Tensor) -> Tensor:  # type: ignore[override]
        rows = self._uva_weight[: self.shard_indices.num_org_elements]
        return look_up_rows(self._table, rows, input_ids, first=self.shard_indices.org_vocab_start_index)


def from_file(file: File, rows: int, width: int, *, prefix: str, params_dtype: torch.dtype, **others: Any) -> HostTable:
    """Build the table that vLLM asks for. The arguments after `file` are those of its own class."""
    sources = file.dense(prefix)
    (source,) = sources.values()
    file.require_shape(prefix, source.shape, (rows, width))
    keywords = {"prefix": prefix, "params_dtype": params_dtype, **others}
    if not source.is_quantised:
        return GgufHostTable(sources, rows, width, **keywords)
    try:
        table = BlockTable(format=source.format, width=width, dtype=TYPE_NAMES[params_dtype])
    except ValueError as error:
        raise GgufError.at(file.name, f"its n-gram table {source.stored_name} cannot be read: {error}") from None
    return BlockHostTable(table, sources, rows, width, **keywords)
