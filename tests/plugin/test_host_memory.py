"""What a server may lock of the host's memory, and the n-gram table's rows as they are read from its files."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from vllm_rdna_moe.plugin import host_memory
from vllm_rdna_moe.plugin.ngram import table

UNPRIVILEGED = """
import mmap, os, re, resource, numpy
from vllm_rdna_moe.plugin import host_memory
resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 16, 1 << 20))
if os.getuid() == 0:
    os.setuid(65534)
pages = numpy.frombuffer(mmap.mmap(-1, 3 << 19), numpy.uint8)
host_memory.lock(pages.ctypes.data, 3 << 18)
print(re.search(r"VmLck:\\s*(\\d+)", open("/proc/self/status").read())[1], host_memory.can_lock(1 << 18))
host_memory.lock(pages.ctypes.data + (3 << 18), 3 << 18)
"""


def test_memory_is_locked_up_to_the_hard_limit_and_past_it_the_settings_are_named():
    done = subprocess.run([sys.executable, "-c", UNPRIVILEGED], capture_output=True, text=True)
    assert done.stdout.split() == ["768", "True"], done.stderr
    assert "MemoryError" in done.stderr and "the limit on locked memory is 1 MiB" in done.stderr


def test_a_containers_limit_counts_less_what_it_cannot_reclaim(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 100\nfile 700\nshmem 50\n")
    assert host_memory.available_bytes() == 850
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory.available_bytes() > 1000


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float8_e4m3fn])
def stored(request, tmp_path_factory):
    """A table as bytes, and its uneven shards as vLLM's loader gives them."""
    rows = torch.randint(256, (1000, 160 * request.param.itemsize), generator=torch.manual_seed(0), dtype=torch.uint8)
    path = tmp_path_factory.mktemp("table") / "model.safetensors"
    save_file({str(start): rows[start : start + 96].view(request.param).clone() for start in range(0, 1000, 96)}, path)
    with safe_open(path, "pt") as file:
        return rows.numpy(), {int(name): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("count", [0, 16, 5000], ids=["none", "a token's", "a prompt's"])
def test_rows_from_the_files_have_the_tables_bits(stored, count):
    rows, shards = stored
    ids = np.random.default_rng(count).integers(1000, size=count)
    ids[:5] = [999, 0, 95, 96, 96][:count]
    out = np.zeros((count, rows.shape[1]), np.uint8)
    table.MappedRows(shards).gather(ids, out)
    assert np.array_equal(out, rows[ids])


def test_the_readers_share_a_prompts_rows_of_a_table_that_is_one_shard(stored, monkeypatch):
    rows, ids = stored[0], np.random.default_rng(0).integers(1000, size=5000)
    mapped, out, shares = table.MappedRows({0: torch.from_numpy(rows)}), np.zeros_like(rows[ids]), []
    submit = mapped._readers.submit
    monkeypatch.setattr(mapped._readers, "submit", lambda *task: shares.append(task) or submit(*task))
    mapped.gather(ids, out)
    assert np.array_equal(out, rows[ids]) and len(shares) >= 32


@pytest.mark.parametrize("row", [-1, 1000])
def test_a_row_outside_the_table_is_refused(stored, row):
    with pytest.raises(IndexError, match="has 1000 rows"):
        table.MappedRows(stored[1]).gather(np.array([3, row]), np.zeros((2, stored[0].shape[1]), np.uint8))


def test_a_shard_that_a_loader_has_copied_is_told_from_one_in_a_file(stored):
    shard = stored[1][96]
    assert table.is_in_a_file(shard)
    assert not table.is_in_a_file(shard.clone())
