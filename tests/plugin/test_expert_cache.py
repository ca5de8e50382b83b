"""Experts in host memory under vLLM: loading, what is refused, and servers that give the resident model's bits."""

import contextlib
import ctypes
import json
import random
import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from tests.plugin import oracle
from tests.plugin.layers import Experts, batch, build, finish, load, run
from tests.plugin.server import EMULATED, serve
from tests.plugin.test_serve_gpu import NGRAM, on_gpu
from tests.plugin.written.fixture import FOLDER, Fixture
from tools.make_checkpoint import TINY, Family, Format
from vllm_rdna_moe import settings
from vllm_rdna_moe.cards import GIB
from vllm_rdna_moe.families.moe.cache import HostExperts
from vllm_rdna_moe.families.moe.cache_sizes import PREFILL_TOKENS
from vllm_rdna_moe.plugin import entry, host_memory
from vllm_rdna_moe.settings import EXPERT_CACHE, CacheSize

GLM = {"family": Family.GLM4, "stored_as": Format.GPTQ, "layers": 6}  # Five layers of 4 experts, and a shared one.


@pytest.fixture
def cache(plugin, setting):
    from vllm_rdna_moe.plugin.experts import cache

    setting(expert_cache=CacheSize(25, "%"))
    return cache


@pytest.fixture
def whole_cache(cache, setting):
    """The only share that one layer can have."""
    setting(expert_cache=CacheSize(100, "%"))


@contextlib.contextmanager
def building(cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "_is_building", True)
        yield


def model_of(cache, checkpoints, **options):
    with building(cache):
        return torch.nn.ModuleList(each.build(**options) for each in checkpoints)


# Loading.


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.safetensors")))
@pytest.mark.usefixtures("whole_cache")
def test_every_format_reaches_the_host_as_it_would_the_card(cache, name):
    fixture = Fixture.named(name)
    resident = fixture.load()
    with building(cache):
        host = fixture.load().quant_method.host
    packed = resident.quant_method.experts(resident)
    assert host.shape == packed.shape and host.memory.nbytes == packed.nbytes
    assert all(map(torch.equal, host.matrices(host.memory), (packed.w13, packed.w2)))


@pytest.mark.parametrize(
    "options",
    [{}, {"ranks": 2, "rank": 1}, {"ranks": 2, "rank": 1, "engine": {"parallel_config.enable_expert_parallel": True}}],
    ids=["alone", "tensor-parallel", "expert-parallel"],
)
def test_tensors_in_any_order_wait_off_the_card_and_are_freed_layer_by_layer(cache, monkeypatch, options):
    checkpoints = [Experts(seed=seed, intermediate=256 if len(options) == 2 else 128) for seed in range(4)]
    with torch.device("meta"):  # As the card, which then must hold nothing.
        assert not any(each.is_meta and each.numel() for each in model_of(cache, checkpoints, **options).parameters())
    model = model_of(cache, checkpoints, **options)
    tensors = [(layer, item) for layer, each in zip(model, checkpoints, strict=True) for item in each.tensors().items()]
    random.Random(0).shuffle(tensors)
    for layer, item in tensors:
        list(layer.load_weights([item]))

    waiting = [[weakref.ref(each.untyped_storage()) for each in layer.parameters() if each.numel()] for layer in model]
    still_held, pin = [], HostExperts.of

    def noting(packed, device):
        still_held.append(sum(any(storage() is not None for storage in layer) for layer in waiting))
        return pin(packed, device)

    monkeypatch.setattr(HostExperts, "of", noting)
    finish(*model)
    assert still_held == [3, 2, 1, 0] and not any(each.numel() for each in model.parameters())

    (pool,) = {layer.quant_method.cached.pool for layer in model}
    assert pool in cache.pools() and pool.size.slots == pool.size.experts // 4
    inputs = batch(checkpoints[0])
    for layer, each in zip(model, checkpoints, strict=True):
        assert torch.equal(run([layer], *inputs), run([each.load(**options)], *inputs))


@pytest.mark.usefixtures("whole_cache")
def test_16_bit_experts_take_their_scales_to_the_host(cache):
    experts = Experts()
    with building(cache):
        cached = load(build(None), experts.in_16_bits())
    assert not any(each.numel() for each in cached.parameters())
    assert cached.quant_method.host.memory.nbytes == experts.count * cached.quant_method.cached_layer.expert_bytes
    inputs = batch(experts)
    assert torch.equal(run([cached], *inputs), run([load(build(None), experts.in_16_bits())], *inputs))


@pytest.mark.usefixtures("whole_cache")
def test_dummy_weights_are_the_resident_models(cache):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    dummy = {"engine": {"load_config.load_format": "dummy"}}
    layers = [Experts().build(**dummy), *model_of(cache, [Experts()], **dummy)]
    for layer in layers:
        DummyModelLoader(LoadConfig("dummy")).load_weights(layer, None)
    resident, cached = (finish(layer) for layer in layers)
    host, packed = cached.quant_method.host, resident.quant_method.experts(resident)
    assert packed.w13.any() and all(map(torch.equal, host.matrices(host.memory), (packed.w13, packed.w2)))


@pytest.mark.usefixtures("whole_cache")
def test_on_a_radeon_each_layer_is_locked(cache, monkeypatch):
    from vllm_rdna_moe.plugin.experts import method

    locked = []
    monkeypatch.setattr(method, "must_lock", lambda: True)
    monkeypatch.setattr(host_memory, "lock", lambda *extent: locked.append(extent))
    with building(cache):
        memory = Experts().load().quant_method.host.memory
    assert locked == [(memory.data_ptr(), memory.nbytes)]


@pytest.mark.slow
def test_the_peak_of_host_memory(cache, monkeypatch):
    """Here the card is host memory too, so the bound leaves room for the pool and for packing one layer."""
    checkpoint = Experts(count=8, hidden=2048, intermediate=768, group=128)
    tensors, process, samples, done = checkpoint.tensors(), psutil.Process(), [], threading.Event()
    checkpoint.load()
    pin = HostExperts.of

    def trimming(packed, device):
        ctypes.CDLL(None).malloc_trim(0)  # glibc keeps what packing has freed, which on a card is the card's memory.
        return pin(packed, device)

    monkeypatch.setattr(HostExperts, "of", trimming)

    def sample():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    before, sampler = process.memory_info().rss, threading.Thread(target=sample)
    sampler.start()
    try:
        model = model_of(cache, [checkpoint] * 48)
        for layer in model:
            list(layer.load_weights(tensors.items()))
        finish(*model)
    finally:
        done.set()
        sampler.join()
    sizes = cache.sizes_of(model)
    print(f"packed {sizes.host_bytes:,}, pool {sizes.card_bytes:,}, peak {max(samples) - before:,}")
    assert max(samples) - before <= 1.1 * sizes.host_bytes + sizes.card_bytes + GIB / 8


# Refusals.


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"enabled": False}, f"{settings.ENABLED}=0 turns it off"),
        ({"emulate": None}, "there is no Radeon"),
        ({"kernels": frozenset({"linear"})}, "our kernels for experts are off"),
    ],
)
def test_without_our_expert_kernels_the_start_stops(stock_vllm, setting, monkeypatch, asked, cause):
    monkeypatch.setattr(torch.version, "hip", None)
    setting(expert_cache=CacheSize(1, "GiB"), **asked)
    with pytest.raises(RuntimeError, match=f"{EXPERT_CACHE} .*{cause}"):
        entry.register()


def test_a_layer_that_our_kernels_decline_stops_the_start(cache):
    with pytest.raises(RuntimeError, match=f"{EXPERT_CACHE}=25% .* model.layers.0.mlp.experts: .*float32"):
        model_of(cache, [Experts()], dtype=torch.float32)


def test_too_little_of_anything_stops_the_start_before_a_weight_is_read(cache, setting, monkeypatch):
    monkeypatch.setattr(cache, "get_world_group", lambda: type("Alone", (), {"world_size": 1}))
    model = model_of(cache, [Experts()] * 4)
    sizes = cache.sizes_of(model)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: sizes.host_bytes)
    with pytest.raises(RuntimeError, match=f"{EXPERT_CACHE}=25% .* of host memory.*--memory.*MemoryMax"):
        cache._check_host_memory(sizes)

    monkeypatch.setattr(host_memory, "available_bytes", lambda: 2 * sizes.host_bytes)
    monkeypatch.setattr(host_memory, "can_lock", lambda size: size < sizes.host_bytes)
    cache._check_host_memory(sizes)
    monkeypatch.setattr(cache, "must_lock", lambda: True)
    with pytest.raises(RuntimeError, match=f"{EXPERT_CACHE}=25% .*ulimit -l.*LimitMEMLOCK.*--ulimit memlock"):
        cache._check_host_memory(sizes)

    setting(expert_cache=CacheSize(12, "%"))
    with pytest.raises(settings.SettingError, match=f"{EXPERT_CACHE}=12% is too small .* 12.5%"):
        cache.sizes_of(model)


def test_options_that_cannot_work_and_the_default_chunk(stock_vllm, setting, tmp_path):
    from vllm.config import CompilationMode
    from vllm.engine.arg_utils import EngineArgs

    from vllm_rdna_moe.plugin.experts import cache

    setting(expert_cache=CacheSize(25, "%"))
    entry.register()
    model = str(oracle.write(tmp_path))

    def config(**options):
        return EngineArgs(model, skip_tokenizer_init=True, max_model_len=256, **options).create_engine_config()

    assert config().scheduler_config.max_num_batched_tokens == PREFILL_TOKENS
    assert config(max_num_batched_tokens=512).scheduler_config.max_num_batched_tokens == 512
    with pytest.raises(RuntimeError, match=f"{EXPERT_CACHE}=25% cannot work, since --cpu-offload-gb"):
        config(cpu_offload_gb=1)

    made = config()  # vLLM allows few of the others on a CPU.
    for flag, section, name, value in [
        ("--enable-eplb", made.parallel_config, "enable_eplb", True),
        ("--enable-elastic-ep", made.parallel_config, "enable_elastic_ep", True),
        ("--enable-dbo", made.parallel_config, "enable_dbo", True),
        ("--offload-group-size", made.offload_config.prefetch, "offload_group_size", 4),
        ("--enable-sleep-mode", made.model_config, "enable_sleep_mode", True),
        ("--weight-transfer-config", made, "weight_transfer_config", object()),
        ("--compilation-config", made.compilation_config, "mode", CompilationMode.VLLM_COMPILE),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=f"{EXPERT_CACHE}=25% .*{flag}"):
            patch.setattr(section, name, value)
            cache._check_config(lambda _: made, None)


@pytest.mark.usefixtures("whole_cache")
def test_a_draft_stays_on_the_card_and_nothing_can_be_reloaded(cache, monkeypatch):
    from vllm.v1.worker.gpu_worker import Worker

    from vllm_rdna_moe.plugin.audit import Role

    monkeypatch.setattr(cache, "_check_host_memory", lambda sizes: None)
    for is_draft in (True, False):
        monkeypatch.setattr(cache, "role_of", lambda *_, is_draft=is_draft: Role(None, is_draft=is_draft))
        layer = cache._build(lambda *_: Experts().build(), None, None, None)
        assert layer.quant_method.in_host_memory != is_draft
    with pytest.raises(RuntimeError, match=f"cannot be reloaded with {EXPERT_CACHE}"):
        Worker.reload_weights(None)


def test_the_pool_makes_way_while_a_draft_loads(cache, monkeypatch):
    from vllm_rdna_moe.plugin.audit import Role

    experts = Experts()
    model = model_of(cache, [experts] * 4)
    for layer in model:
        list(layer.load_weights(experts.tensors().items()))
    finish(*model)
    lender, pool = model[0].quant_method.cached.cache, model[0].quant_method.cached.pool
    monkeypatch.setattr(cache, "_caches", [lender])
    monkeypatch.setattr(cache, "role_of", lambda *_: Role(None, is_draft=True))
    rows = [weakref.ref(each.untyped_storage()) for each in (pool.w13, pool.w2)]
    assert cache._load(lambda *_: [each() for each in rows], None, None, None) == [None, None]
    inputs = batch(experts)
    assert torch.equal(run([model[1]], *inputs), run([experts.load()], *inputs))

    def no_room():
        raise torch.OutOfMemoryError

    monkeypatch.setattr(lender, "fill", no_room)
    with pytest.raises(RuntimeError, match=f"{EXPERT_CACHE}=25% .* no room .* its draft"):
        cache._load(lambda *_: None, None, None, None)


@pytest.mark.usefixtures("whole_cache")
def test_profile_counts_the_reads_of_cached_experts(cache):
    from vllm_rdna_moe.measure.server.probe import Reads

    resident = Experts().load()
    with building(cache):
        cached = Experts().load()
    found, expected = (Reads(layer, None).of_step([(1, 1)])["experts"] for layer in (cached, resident))
    assert found == expected > 0


# Servers.


def traffic(server, lengths, new_tokens):
    """Return the log-probabilities of prompts that are sent one at a time, with a request cancelled before each."""
    generator, found = random.Random(0), []
    for length in lengths:
        cancelled, prompt = ([generator.randrange(256) for _ in range(size)] for size in (3, length))
        request = {"prompt": cancelled, "max_tokens": 200, "ignore_eos": True, "stream": True}
        with server.session.post(f"{server.url}/v1/completions", json=request, stream=True, timeout=600) as response:
            assert next(response.iter_lines()).startswith(b"data:")
        while re.search(r"^vllm:num_requests_running\S* [1-9]", server.get("/metrics").text, re.M):
            time.sleep(0.05)  # Else it could share a batch with the next, and the batch decides the kernels.
        (choice,) = server.complete([prompt], max_tokens=new_tokens, logprobs=20, return_tokens_as_token_ids=True)
        found.append(choice["logprobs"]["top_logprobs"])
    return found


def shares_cached(server):
    return [int(share) for share in re.findall(r"lie in host memory, .* cache (\d+)% of them", server.log)]


def cache_metrics(server):
    pattern = r'^vllm:rdna_moe_expert_cache_([a-z_]+)_total{.*?(?:phase="(\w+)")?} (\S+)$'
    lines = re.findall(pattern, server.get("/metrics").text, re.MULTILINE)
    return {phase or name: float(value) for name, phase, value in lines}


def check_what_is_reported(server):
    """The workers' counts reach /metrics and the log a moment after the last answer."""
    deadline = time.monotonic() + 60
    while not re.search(r"rdna_moe: expert cache: [\d.]+% hits, ", server.log):
        assert time.monotonic() < deadline, server.log[-3000:]
        time.sleep(0.1)
    counted = cache_metrics(server)
    assert counted.keys() == {"hits", "misses", "decode", "prefill"} and counted["misses"] and counted["prefill"]
    expert_bytes = counted["decode"] / counted["misses"]
    assert expert_bytes.is_integer() and expert_bytes > 1000 and counted["prefill"] % expert_bytes == 0


@pytest.mark.server
@pytest.mark.parametrize(
    ("arguments", "layers", "shares"),
    [
        pytest.param((), 6, [10], id="alone"),
        pytest.param(("-tp", "2"), 6, [10, 10], id="tensor-parallel", marks=pytest.mark.slow),
        pytest.param(("-tp", "2", "-ep"), 6, [20, 20], id="expert-parallel", marks=pytest.mark.slow),
        pytest.param(("-pp", "2"), 10, [10, 12], id="pipeline-parallel", marks=pytest.mark.slow),
    ],
)
def test_served_from_the_smallest_cache_it_gives_the_resident_models_bits(tmp_path, arguments, layers, shares):
    model, found = oracle.write(tmp_path / "model", **GLM | {"layers": layers}), []
    for variables, expected in (({}, []), ({EXPERT_CACHE: f"{max(shares) + 0.5}%"}, shares)):
        logged_often = {"VLLM_LOG_STATS_INTERVAL": "0.5"}
        with serve(model, tmp_path / "log", *arguments, variables=EMULATED | logged_often | variables) as server:
            assert not any(cache_metrics(server).values())  # The warm-up is not counted.
            found.append(traffic(server, lengths=(40, 12), new_tokens=4))
            if variables:
                check_what_is_reported(server)
        assert sorted(shares_cached(server)) == expected
    assert found[0] == found[1]


@pytest.mark.gpu
@pytest.mark.server
@pytest.mark.parametrize("arguments", [(), ("--speculative-config", NGRAM)], ids=["plain", "drafts"])
def test_compiled_and_in_graphs_it_gives_the_resident_models_bits(tmp_path, arguments):
    """Prompts of up to 64 tokens run in piecewise graphs, and the longest is streamed beside the computing."""
    shape = replace(TINY, experts=16, global_experts=16)
    model = oracle.write(tmp_path / "model", shape=shape, layers=6)
    # Inductor times its own kernels, and so may choose others in a second server.
    compiling = {"cudagraph_capture_sizes": [1, 4, 64], "backend": "eager"}
    counted = {}

    def answers(name, variables):
        options = (*arguments, "--compilation-config", json.dumps(compiling))
        with on_gpu(model, tmp_path / name, *options, variables=variables) as server:
            found = traffic(server, lengths=(200, 60, 3, 150), new_tokens=40)
            counted[name] = cache_metrics(server)  # One card's worker lives in the engine's process, as no CPU's does.
        assert "Graph capturing finished" in server.log and shares_cached(server) == [9] * len(variables)
        return found

    with ThreadPoolExecutor() as pool:
        resident, cached = pool.map(answers, ("resident", "cached"), ({}, {EXPERT_CACHE: "10%"}))
    assert cached == resident
    assert counted["cached"]["misses"] and counted["cached"]["prefill"] and not counted["resident"]
