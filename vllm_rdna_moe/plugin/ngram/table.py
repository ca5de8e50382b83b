"""The n-gram table of vLLM's AMD model code, in pinned memory or in the checkpoint's files.

Both run inside the same op of vLLM's, so torch.compile sees one model. From the files, every rank gathers all of a
step's rows before the graph. The ranks share the page cache, and need no sum between cards.
"""

import logging
import mmap
import re
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_world_group
from vllm.models.qwen4_exp.common.ngram_embedding import Qwen4ExpPLEPinnedHostEmbedding
from vllm.models.qwen4_exp.common.ops.ple import ple_ngram_ids
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.utils.torch_utils import get_accelerator_view_from_cpu_tensor

from ...cards import GIB
from ...checkpoints import CheckpointError
from ...settings import snapshot
from .. import host_memory

_FEW_ROWS = 1024  # A decode step's: 16 a token. Asking ahead costs a system call a row, which threads spare a prompt.
_READERS = 32  # The reads in flight at which an NVMe drive nears its rate.
_MAPPED_FILE = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ [1-9]\d* +/(?!dev/zero)", re.MULTILINE)

_log = logging.getLogger("vllm.rdna_moe")


class MappedRows:
    """A table's rows as bytes, in the shards of it that the loader has mapped from the checkpoint's files."""

    def __init__(self, shards: Mapping[int, Tensor]) -> None:
        """Take the shards by the number of their first row."""
        self._starts = np.array(sorted(shards))
        self._shards = [shards[start].view(torch.uint8).numpy() for start in self._starts]
        self._addresses = np.array([shard.ctypes.data for shard in self._shards])
        self._rows = int(self._starts[-1]) + len(self._shards[-1])
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="ngram-table")
        for shard in self._shards:  # Else each row would bring its neighbours' pages into the cache.
            host_memory.advise(shard.ctypes.data, shard.nbytes, mmap.MADV_RANDOM)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        """Set `out[i]` to row `ids[i]`. Rows that the page cache lacks are read side by side, not one after another."""
        order = np.argsort(ids)
        ids = ids[order]
        if len(ids) and not 0 <= ids[0] <= ids[-1] < self._rows:
            raise IndexError(f"rdna_moe: the n-gram table has {self._rows} rows, and not rows {ids[0]} to {ids[-1]}")
        shard_of = np.searchsorted(self._starts, ids, side="right") - 1
        within = ids - self._starts[shard_of]
        firsts = np.unique(shard_of, return_index=True)[1]

        def copy(first: int, end: int) -> None:
            out[order[first:end]] = self._shards[shard_of[first]][within[first:end]]

        if len(ids) > _FEW_ROWS:  # A GGUF file has one shard, so the readers must share that too.
            firsts = np.union1d(firsts, np.arange(0, len(ids), len(ids) // _READERS))
            list(self._readers.map(copy, firsts, [*firsts[1:], len(ids)]))
            return
        row_bytes = out.shape[1]
        for address in (self._addresses[shard_of] + within * row_bytes).tolist():
            host_memory.advise(address, row_bytes, mmap.MADV_WILLNEED)
        list(map(copy, firsts, [*firsts[1:], len(ids)]))


def is_in_a_file(tensor: Tensor) -> bool:
    mappings = _MAPPED_FILE.findall(Path("/proc/self/maps").read_text(errors="replace"))
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in mappings)


class HostTable(Qwen4ExpPLEPinnedHostEmbedding):
    """Has no storage until `pin` or `leave_in_files` is called."""

    def __init__(self, *arguments: Any, num_ngram_heads: int, max_total_tokens: int, **keywords: Any) -> None:
        super().__init__(*arguments, num_ngram_heads=num_ngram_heads, max_total_tokens=max_total_tokens, **keywords)
        self._step_shape = (max_total_tokens, num_ngram_heads)
        self._device = torch.get_default_device()
        self._staged: Tensor | None = None
        """On the card, if the table is in its files: the rows of this step's tokens."""
        self._needs_shards = False
        self._arrived: dict[int, int] = {}
        """The rows of each shard, by its first."""
        self._shards: dict[int, Tensor] = {}
        self.mapped: MappedRows | None = None

    def allocate_embedding_weight(self, num_embeddings: int, embedding_dim: int, dtype: torch.dtype) -> Tensor:
        is_meta = torch.get_default_device().type == "meta"  # Then vLLM takes every weight from another process.
        return super().allocate_embedding_weight(num_embeddings if is_meta else 0, embedding_dim, dtype)

    @property
    def stored(self) -> Tensor:
        """The parameter that holds the table's rows once they are pinned."""
        return self.weight

    @property
    def pinned_bytes(self) -> int:
        """What this rank's part takes if it is pinned."""
        return self.num_embeddings_per_partition * self.stored.shape[1] * self.stored.itemsize

    def pin(self) -> None:
        rows = super().allocate_embedding_weight(
            self.num_embeddings_per_partition, self.stored.shape[1], self.stored.dtype
        )
        host_memory.lock(rows.data_ptr(), rows.nbytes)
        self.stored.data = rows
        self._uva_weight = get_accelerator_view_from_cpu_tensor(self.stored)

    def leave_in_files(self, *, is_dummy: bool) -> None:
        """Under dummy weights there are no files, and every row is zero."""
        shape = (*self._step_shape, self.stored.shape[1])
        self._staged = torch.zeros(shape, dtype=self.stored.dtype, device=self._device)
        self._needs_shards = not is_dummy

    def weight_loader(self, param: Tensor, loaded_weight: Tensor, checkpoint_start: int | None = None) -> None:
        is_table = param.ndim == 2  # An fp8 table has a scale too.
        if is_table:
            self._arrived[checkpoint_start or 0] = len(loaded_weight)
        if not is_table or self._staged is None:
            super().weight_loader(param, loaded_weight, checkpoint_start)
            return
        if self.mapped:
            raise RuntimeError("rdna_moe: an n-gram table that stays in its files cannot be reloaded")
        if loaded_weight.shape[1:] != self.stored.shape[1:]:
            raise ValueError(f"its rows should have {self.stored.shape[1]} values")
        if loaded_weight.numel() and not is_in_a_file(loaded_weight):
            raise CheckpointError(
                "rdna_moe: the n-gram table must stay in its files, but this loader copies them into memory. Leave out "
                "--load-format, --safetensors-load-strategy and --model-loader-extra-config."
            )
        self._shards[checkpoint_start or 0] = loaded_weight.detach()

    def bind_file_shards(self) -> None:
        """vLLM calls this once the weights are in."""
        if (self._arrived or self._needs_shards) and (rows := sum(self._arrived.values())) != self.org_vocab_size:
            raise CheckpointError.at(self.prefix, f"the checkpoint has {rows:,} of its {self.org_vocab_size:,} rows")
        if not self._shards:
            return
        stored_as, *others = {shard.dtype for shard in self._shards.values()}
        if others:
            raise CheckpointError.at(self.prefix, "its shards are of several types")
        self.mapped = MappedRows({start: shard for start, shard in self._shards.items() if len(shard)})
        self._shards.clear()
        self._host_ids = torch.empty(self._step_shape, dtype=torch.int64, device="cpu", pin_memory=True)
        self._host_rows = torch.empty(
            (*self._step_shape, self.stored.shape[1]), dtype=stored_as, device="cpu", pin_memory=True
        )

    def stage(self, ids: Tensor) -> None:
        """Bring the rows of `ids` to the card. The host waits here for the last step, whose tokens the ids hash."""
        assert self.mapped and self._staged is not None
        if not self.reduce_results and self.tp_rank:  # vLLM goes on to add the ranks' rows, so one rank gives them.
            return
        host_ids, host_rows = self._host_ids[: len(ids)], self._host_rows[: len(ids)]
        with gpu_sync_allowed():
            host_ids.copy_(ids)  # It also ends the last step's copy out of `host_rows`.
        self.mapped.gather(host_ids.numpy().ravel(), out=host_rows.view(torch.uint8).flatten(0, 1).numpy())
        self._staged[: len(ids)].copy_(host_rows, non_blocking=True)

    def sync_lookup(self, ngram_ids: Tensor) -> Tensor:
        return super().sync_lookup(ngram_ids) if self._staged is None else self._staged[: len(ngram_ids)]


def gather_rows(state: Any, input_batch: Any, inputs: Mapping[str, Any]) -> None:
    """Stage this step's rows of each table that stays in its files. A graph's padding tokens keep older rows."""
    if not hasattr(state, "rdna_moe_hashers"):
        owners = (module for module in state.model.modules() if hasattr(module, "ngram_embedding"))
        state.rdna_moe_hashers = [owner for owner in owners if getattr(owner.ngram_embedding, "mapped", None)]
    for hasher in state.rdna_moe_hashers:
        ids = ple_ngram_ids(
            input_ids=input_batch.input_ids[: input_batch.num_tokens],
            query_start_loc=inputs["query_start_loc"],
            ngram_context=inputs["ngram_context"],
            layer_multipliers=hasher.layer_multipliers,
            ngram_heads_vocab_sizes=hasher.ngram_heads_vocab_sizes,
            ngram_heads_offsets=hasher.ngram_heads_offsets,
            eos_token_id=hasher.eos_token_id,
            heads_per_ngram=hasher.heads_per_ngram,
        )
        hasher.ngram_embedding.stage(ids)


@dataclass(frozen=True)
class _Rank:
    """What one rank is about to take of its host's memory."""

    host: str
    table_bytes: int
    expert_bytes: int


def place(model: Any, config: Any) -> None:
    """Pin the tables of a model that was just built, or leave them in their files. All ranks call this together."""
    tables = [module for module in model.modules() if isinstance(module, HostTable) and not module.weight.is_meta]
    mine = _Rank(socket.gethostname(), sum(table.pinned_bytes for table in tables), _expert_bytes(model))
    neighbours = [rank for rank in _of_all_ranks(mine) if rank.host == mine.host]
    size = sum(rank.table_bytes for rank in neighbours)
    others = sum(rank.expert_bytes for rank in neighbours) + int((config.cache_config.kv_offloading_size or 0) * GIB)
    reason = None
    if config.engram_config.disk_offload:
        reason = "disk_offload is set"
    elif tables:
        reason = host_memory.why_not_pinned(
            size, locked_bytes=mine.table_bytes + mine.expert_bytes, left_bytes=host_memory.available_bytes() - others
        )
    reason = next(filter(None, _of_all_ranks(reason)), None)  # Ranks that pin it add their rows up, so all or none do.
    for table in tables:
        if reason:
            table.leave_in_files(is_dummy=config.load_config.load_format == "dummy")
        else:
            table.pin()
    if tables:
        where = f"stays in its files, since {reason}" if reason else "is pinned and locked"
        _log.info("rdna_moe: the n-gram table (%.1f GiB) %s", size / GIB, where)


def _expert_bytes(model: Any) -> int:
    """Count what the expert cache will keep in host memory."""
    if snapshot().expert_cache is None:
        return 0
    from ..experts import cache

    sizes = cache.sizes_of(model)
    return sizes.host_bytes if sizes else 0


def _of_all_ranks(mine: Any) -> list[Any]:
    world = get_world_group()
    gathered = [mine] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(gathered, mine, group=world.cpu_group)
    return gathered
