"""Flash-Next's n-gram table in vLLM's AMD model code, on the mocked card, with its kernels executed."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import forking, gguf_files
from tests.gguf_files import dequantised
from vllm_rdna_moe import settings
from vllm_rdna_moe.checkpoints.gguf import open_model
from vllm_rdna_moe.plugin import host_memory

pytestmark = pytest.mark.server

GIB = 1 << 30
# Two requests: one goes on from its last two tokens, and one begins.
TOKENS, STARTS, CONTEXT = [5, 9, 200, 7, 7, 31, 2], [0, 3, 7], [[17, 4], [1, 1]]


def look_up(config, shards, host_gib):
    """Build the layer as vLLM's loader does, load `shards` or a GGUF file, and return the bytes of a step's rows."""
    from vllm.forward_context import set_forward_context
    from vllm.models.qwen4_exp.amd.ple_layer import Qwen4ExpPLELayer

    from vllm_rdna_moe.plugin import audit, ngram

    def build(*_):
        config.compilation_config.static_forward_context.clear()
        return Qwen4ExpPLELayer(config.model_config.hf_text_config, config, prefix="model.layers.0.ple")

    host_memory.available_bytes = lambda: host_gib * GIB
    with torch.device("cuda", 0):
        layer = ngram._create_model(build, None, config, config.model_config)
    hasher, ledger = layer.ple_embedding, audit.Ledger()
    table = hasher.ngram_embedding
    if shards:
        hasher.load_weights((name, ledger.watch(name, tensor)) for name, tensor in shards(table).items())
        ledger.require_all_used(audit.Role(config.model_config.hf_text_config))
    else:
        table.rdna_moe_claim.open(open_model(config.quant_config.stored, with_weights=True).tensors)
    table.quant_method.process_weights_after_loading(table)

    tokens, starts, context = (
        torch.tensor(each, dtype=torch.int32, device="cuda") for each in (TOKENS, STARTS, CONTEXT)
    )
    state = SimpleNamespace(model=layer)
    for step in (tokens.flip(0), tokens):
        batch = SimpleNamespace(input_ids=step, num_tokens=len(step))
        ngram._gather_rows(lambda *_: {"query_start_loc": starts, "ngram_context": context}, state, batch, None)
    with set_forward_context(None, config):
        rows = hasher(tokens, starts, context)
    return {"pinned": table.stored.nbytes, "rows": rows.view(torch.uint8).cpu().tolist()}


def dry_runs(config):
    from vllm_rdna_moe.serve import dry_model

    found = {"table": dry_model.build(config).table_bytes}
    with mock.patch.object(config.engram_config, "cpu_offload", False):
        found["on the card"] = dry_model.build(config).refusal
    with mock.patch.dict(os.environ, {settings.KERNELS: "experts,linear"}):
        settings.recapture()
        found["no hyper-connections"] = dry_model.build(config).refusal
    settings.recapture()
    return found


def try_every_way(scratch):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.utils.torch_utils import set_default_torch_dtype

    from tools.rehearsal import engine, kernels, models, run, tensors, tiny
    from vllm_rdna_moe.emulator import Options

    model = models.write(scratch / "model", tiny.shrink(models.FLASH_NEXT, stages=1, layers=2))
    flags = ["--language-model-only", "--max-model-len", "64", "--engram-config", '{"disk_offload": true}']
    config = run.Server("tiny", "ours", flags, without=()).configure(model, [])
    of_gguf = run.Server("tiny", "ours", flags[1:3], without=()).configure(gguf_files.path("qwen4exp"), [])
    dry = dry_runs(of_gguf)
    kernels.install(scratch, Options(count_memory=False, cpu_threads=1))
    kernels.executes, tensors.skips_large = lambda: True, False
    tensors.install()
    engine._pretend_peers()
    locked = []
    host_memory.lock = lambda address, size: locked.append(size)

    def mapped(table, dtype=torch.bfloat16):
        rows = torch.randn(table.org_vocab_size, table.embedding_dim, generator=torch.manual_seed(0)).to(dtype)
        stored = {f"ngram_embedding.shard_{index}.weight": part.clone() for index, part in enumerate(rows.chunk(2))}
        if dtype.itemsize == 1:
            stored["ngram_embedding.weight_scale"] = torch.tensor([0.5])
        save_file(stored, path := scratch / f"{len(list(scratch.iterdir()))}.safetensors")
        return load_file(path)

    def attempt(shards, host_gib):
        try:
            return look_up(config, shards, host_gib)
        except ValueError as error:
            return str(error)

    def both_ways(shards):
        return [attempt(shards, host_gib) for host_gib in (64, 4)]

    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        found = {"asked": attempt(mapped, 64)}
        config.engram_config.disk_offload = False
        found["bf16"], found["locked"] = both_ways(mapped), list(locked)
        found["stored in fp32"] = both_ways(lambda table: mapped(table, torch.float32))
        found["a shard missing"] = both_ways(lambda table: dict(list(mapped(table).items())[:1]))
        found["copied"] = attempt(lambda table: {name: shard.clone() for name, shard in mapped(table).items()}, 4)
        config.model_config.hf_text_config.ple_embedding_dtype = "float8_e4m3fn"
        found["fp8"] = both_ways(lambda table: mapped(table, torch.float8_e4m3fn))
    with set_current_vllm_config(of_gguf), set_default_torch_dtype(torch.bfloat16):
        found["gguf"] = [look_up(of_gguf, None, host_gib) for host_gib in (64, 4)]
    return found | {"dry runs": dry}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return forking.ON_MOCKED_CARD.call(try_every_way, tmp_path_factory.mktemp("ngram"))[0]


@pytest.mark.parametrize("table", ["bf16", "stored in fp32", "fp8", "gguf"])
def test_a_small_host_leaves_the_table_in_its_files_and_the_bits_are_the_same(found, table):
    large_host, small_host = found[table]
    assert large_host["pinned"] > 0 == small_host["pinned"]
    assert small_host["rows"] == large_host["rows"] and len(set(map(tuple, small_host["rows"]))) == len(TOKENS)


def test_a_pinned_table_is_locked_and_disk_offload_pins_none(found):
    assert found["locked"] == [found["bf16"][0]["pinned"]]
    assert found["asked"] == found["bf16"][1]


def test_a_gguf_files_table_takes_the_files_bytes_and_the_dry_run_knows_it(found):
    stored = dequantised.stored("qwen4exp")["per_layer_token_embd.weight"]
    assert found["gguf"][0]["pinned"] == found["dry runs"]["table"] == stored.n_bytes


def test_a_gguf_file_is_refused_where_its_table_or_its_connections_would_be_unpacked_whole(found):
    assert "n-gram table stays off the cards" in found["dry runs"]["on the card"]
    assert f"{settings.KERNELS} leaves out hyper_connections" in found["dry runs"]["no hyper-connections"]


def test_a_missing_shard_is_refused_and_so_is_a_loader_that_copies_the_files(found):
    assert all("the checkpoint has" in refusal and "rows" in refusal for refusal in found["a shard missing"])
    assert "this loader copies them into memory" in found["copied"]
