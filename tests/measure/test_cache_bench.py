"""`rdna-moe bench --op cache` on the emulator, its traces, and the simulation behind the replacement policy."""

import itertools

import numpy as np
import pytest
import torch

from tests.measure.command import invoke
from tools import cache_policy
from vllm_rdna_moe.cli.bench import bench
from vllm_rdna_moe.core.family import ARMS, Traffic
from vllm_rdna_moe.families.moe import cache_workload
from vllm_rdna_moe.families.moe.cache_workload import Cache
from vllm_rdna_moe.measure.kernels import ceilings, results, timing
from vllm_rdna_moe.weights.activation import activation
from vllm_rdna_moe.weights.shapes import PRESETS, Preset, layer_shape

on_the_emulator = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")
SMALL = {"model": "small", "layers": 5, "cached": 25}
SHAPE = layer_shape(256, 128, activation("silu"), groups=(128, 128), zeros=(False, False))
EXPERT_BYTES = SHAPE.gate_up.nbytes + SHAPE.down.nbytes


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setitem(PRESETS, "small", Preset(16, 16, top_k=2, hidden=256, intermediate=128))
    monkeypatch.setattr(cache_workload, "SYNTHETIC_STEPS", 4)


@pytest.fixture
def run(pretend_gpu, small, tmp_path, monkeypatch):
    """Replays really run, since the cache has a state. One takes 60 us from the cache, 40 resident, 240 offloaded."""
    monkeypatch.setattr(timing, "Graph", timing.Eager)
    monkeypatch.setattr(timing, "replay_times", lambda graphs: [[us] for us in (60, 40, 240)[: len(graphs)]])
    monkeypatch.setattr(timing, "scratch_bytes", lambda call: 0)  # Its extra call would weigh on a trace this short.
    monkeypatch.setattr(ceilings, "LINK_BYTES", 6_000_000)
    monkeypatch.setattr(ceilings, "measure", lambda where: results.Ceilings(1, "dot2", 1, 1, 1))

    def run(*arguments):
        options = itertools.chain(*((f"--{name}", value) for name, value in SMALL.items()))
        outcome = invoke(bench, "--op", "cache", *options, *arguments, "-o", tmp_path / "out.json")
        assert outcome.exit_code == 0, outcome.output
        assert invoke(bench, "--show", tmp_path / "out.json").stdout == outcome.stdout
        return outcome.stdout, results.FORMAT.load(tmp_path / "out.json").cells

    return run


@on_the_emulator
def test_a_run_prints_the_counted_hits_and_both_rates(run):
    text, (cache, resident, offload) = run("--trace", "50%")
    assert cache.row_error == resident.row_error == offload.row_error < 1e-3
    assert cache.traffic == Traffic(hits=20, misses=20, copied_bytes=20 * EXPERT_BYTES) and resident.traffic is None
    assert "DMA from the host 100.0 GB/s" in text
    rate = EXPERT_BYTES / 1e3  # A call misses once, and takes 1 us longer than resident.
    assert text.split()[-9:] == ["1", "3.0", "2.0", "12.0", "4.00x", "50.0%", f"{rate:.1f}", f"{rate:.0f}%", "1.50x"]


@on_the_emulator
def test_the_cache_is_timed_on_a_gguf_type(run):
    _, (cache, resident, offload) = run("--trace", "50%", "--format", "q4_0")
    assert cache.row_error == resident.row_error == offload.row_error < 1e-3
    assert cache.traffic.copied_bytes == 20 * 3 * 256 * 128 // 32 * 18


@on_the_emulator
def test_a_prefill_copies_each_absent_expert_once_and_takes_no_graph(run, monkeypatch):
    monkeypatch.delattr(timing, "Graph")
    text, (cache, _) = run("--trace", "Prefill", "--tokens", 128, "--arms", "cache,resident")
    assert cache.traffic == Traffic(hits=0, misses=0, copied_bytes=5 * 12 * EXPERT_BYTES)
    assert text.split()[-9:] == ["128", "12.0", "8.0", "-", "-", "-", "-", "-", "1.50x"]


@on_the_emulator
def test_the_offload_arm_reads_from_the_host_what_the_caches_memory_cannot_hold(small):
    layer = Cache.of(**SMALL, trace=50)
    copies = layer.copies(torch.device("cpu"), 1)
    step = copies.round(1, "").calls[: layer.layers]
    for host in copies._pool.hosts:
        host.memory.zero_()
    on_card = [bool(copies.run(call, ARMS["offload"]).any()) for call in step]
    assert on_card == [True] * 4 + [False]
    assert 0 <= sum(on_card) * 16 - len(copies._pool.w13) < 16
    assert Cache.of().offloaded == 22


@on_the_emulator
def test_the_offload_arm_gives_each_pass_of_a_long_prompt_its_own_routing(small, monkeypatch):
    monkeypatch.setattr("vllm_rdna_moe.families.moe.tiles.ROWS_PER_PASS", 128)
    copies = Cache.of(**SMALL, trace="prefill").copies(torch.device("cpu"), 1)
    last = copies.round(128, "").calls[-1]
    assert torch.equal(copies.run(last, ARMS["offload"]), copies.run(last, ARMS["resident"]))


@pytest.mark.parametrize(
    ("hits", "cached", "tokens"), [(0, 50, 1), (30, 25, 1), (90, 50, 1), (90, 50, 3), (99, 70, 1), (100, 50, 1)]
)
def test_a_synthetic_trace_has_its_hit_rate_under_the_policy(hits, cached, tokens):
    layer = Cache.of(trace=hits, cached=cached, layers=8 + 4 * (cached > 50))
    ids = layer.steps(tokens).flatten(2).numpy()
    need = cache_policy.needed(ids, experts=128)
    assert need.sum() == ids.size
    away = cache_policy.absent(np.concatenate([need] * 4), layer.slots, "decayed count")[-len(need) :]
    assert 100 * (need & ~away).sum() / need.sum() == pytest.approx(hits, abs=0.5)


@pytest.mark.parametrize("name", cache_workload.RECORDED)
def test_a_recorded_step_is_of_consecutive_tokens(name):
    trace, steps = cache_workload.recorded(name), Cache.of(trace=name).steps(3)
    assert trace.shape == (cache_policy.TOKENS, 24, 8) and steps.shape == (256, 24, 3, 8)
    assert cache_policy.needed(trace.numpy(), cache_workload.RECORDED_EXPERTS).sum() == trace.numel()
    assert steps[-1, 5].equal(trace[-3:, 5])


@on_the_emulator
def test_the_kernel_misses_as_often_as_the_simulation_of_its_policy(small, monkeypatch):
    monkeypatch.setattr(cache_workload, "RECORDED_STEPS", 16)
    layer = Cache.of(model="small", trace="chat", layers=5, cached=40)
    copies = layer.copies(torch.device("cpu"), 1)
    calls = copies.round(1, "")
    for call in calls.calls:
        copies.run(call, ARMS["cache"])
    need = cache_policy.needed(layer.steps(1).flatten(2).numpy())
    counted, recent = (
        (need & cache_policy.absent(need, layer.slots, policy)).sum() for policy in ("decayed count", "guarded LRU")
    )
    # The two break ties between equal counts differently, and that alone moves the simulation from 260 to 264.
    assert calls.traffic().misses == pytest.approx(counted, abs=3) and counted < recent - 20


def test_the_simulated_policies_on_a_trace_worked_by_hand():
    """One layer with three slots, which start with experts 0, 1 and 2."""
    need = cache_policy.needed(np.array([0, 0, 0, 1, 2, 3, 0, 1]).reshape(-1, 1, 1), experts=4)
    missed_at = {
        policy: (need & cache_policy.absent(need, 3, policy)).nonzero()[0].tolist()
        for policy in ("LRU", "decayed count", "optimum")
    }
    assert missed_at == {"LRU": [5, 6, 7], "decayed count": [5, 7], "optimum": [5]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trace", "poems"], "'poems' is not prose, code, chat, prefill or a percentage"),
        (["--trace", "101"], "'101' is not a whole percentage"),
        (["--cached", "0.5"], "'0.5' is not a whole percentage"),
        (["--cached", "0"], "does not hold one token's experts"),
        (["--cached", "99%"], "leaves none to offload"),
        (["--tokens", "64"], "for more, use --trace prefill"),
        (["--trace", "prefill"], "--tokens 1 is too few for --trace prefill"),
        (["--cached", "10"], "a set hit rate needs 16 slots a layer"),
        (["--op", "experts", "--cached", "50"], "--cached does not apply to --op experts"),
    ],
)
def test_a_bad_option_is_named(pretend_gpu, tmp_path, arguments, message):
    outcome = invoke(bench, "--op", "cache", *arguments, "-o", tmp_path / "out.json")
    assert outcome.exit_code and message in f"{outcome.output}{outcome.exception}"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    outcome = invoke(bench, "--op", "cache", "--layers", 8, "--trace", 90, "-o", tmp_path / "out.json")
    assert outcome.exit_code == 0, outcome.output
    found = results.FORMAT.load(tmp_path / "out.json")
    traffic = found.cells[0].traffic
    assert len(found.timed()) == 3 and found.ceilings.link_gb_per_s
    assert traffic.hits / (traffic.hits + traffic.misses) == pytest.approx(0.9, abs=0.01)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_prefill_on_a_gpu(tmp_path):
    chosen = ("--op", "cache", "--layers", 8, "--trace", "prefill", "--tokens", 512)
    outcome = invoke(bench, *chosen, "-o", tmp_path / "out.json")
    assert outcome.exit_code == 0, outcome.output
    assert results.FORMAT.load(tmp_path / "out.json").cells[0].traffic.copied_bytes
