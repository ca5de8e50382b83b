"""The expert cache: a layer has the resident one's bits, whatever is cached, and no expert is copied twice."""

import functools
from dataclasses import replace

import pytest
import torch

from tests.kernels.places import CAS, FP32, GFX1030, GPU, INT8, NEWER_IF_SLOW, Place, batch, layer
from vllm_rdna_moe import pack_experts, reference, settings
from vllm_rdna_moe.cards import GIB
from vllm_rdna_moe.core import self_check
from vllm_rdna_moe.core.execute import execute
from vllm_rdna_moe.families.linear.op import pack_dense
from vllm_rdna_moe.families.moe import cache_sizes, tiles
from vllm_rdna_moe.families.moe.cache import ExpertCache, HostExperts
from vllm_rdna_moe.families.moe.cache_plan import Fetch, plan_cached
from vllm_rdna_moe.families.moe.cache_sizes import CachedLayer, PoolSize, Sizes
from vllm_rdna_moe.families.moe.cases import BlockCase, ExpertsCase, RouterCase
from vllm_rdna_moe.families.moe.op import Scores, SharedExpert, moe_block, run_experts
from vllm_rdna_moe.families.moe.packing import PackedExperts
from vllm_rdna_moe.families.moe.problem import Call, Router
from vllm_rdna_moe.reference import synthetic
from vllm_rdna_moe.runtime import device_for, emulation
from vllm_rdna_moe.weights.formats import FORMATS

places = pytest.mark.parametrize("place", [GFX1030, *NEWER_IF_SLOW, GPU[0]])
LAYERS, EXPERTS = 4, 4
DECODE, SHORT_PROMPT, PROMPT = 3, 24, 40  # With `batch`'s top 2 of 4, one for each way to fetch.


@functools.cache
def packed_layers(format="int4", layers=LAYERS, experts=EXPERTS):
    group = (format in FORMATS and FORMATS[format].group) or 32
    whole = pack_experts(**layer(layers * experts, group=group, format=format).arguments())
    return [whole.map(lambda tensor, index=index: tensor.split(experts)[index]) for index in range(layers)]


def cached(place, resident, slots):
    device = torch.device(place.device)
    return ExpertCache.of_equal_layers(
        [HostExperts.of(each, device) for each in resident], device, top_k=2, slots=slots
    )


def on(place, *tensors):
    return [tensor.to(place.device) for tensor in tensors]


def copied_bytes(launches):
    regions = (launch.counts.regions for launch in launches)
    return sum(
        each[name].bytes_loaded for each in regions for name in ("rows.host_w13", "rows.host_w2") if name in each
    )


def held(pool):
    """Return the slot of each cached expert, once the tables are seen to agree with each other and with the rows."""
    slot_of = {entry: slot for entry, slot in enumerate(pool.entries[:, 2].tolist()) if slot >= 0}
    assert slot_of == {entry: slot for slot, entry in enumerate(pool.slots[:, 2].tolist())}
    assert len(slot_of) == pool.size.slots
    matrices = zip(*(host.matrices(host.memory) for host in pool.hosts), strict=True)
    for rows, of_layers in zip((pool.w13, pool.w2), matrices, strict=True):
        assert torch.equal(rows[list(slot_of.values())].cpu(), torch.cat(of_layers)[list(slot_of)])
    return slot_of


def step(place, cache, resident, tokens, seed, mode=FP32):
    """Run every layer both ways, and hold the link to each absent expert once."""
    (pool,) = cache.pools
    for index, experts in enumerate(resident):
        x, weights, ids = batch(tokens, seed=seed * LAYERS + index)
        ids[-1, -1] = -1
        before, counted = held(pool), pool.counters.tolist()
        absent = [{e for e in range(EXPERTS) if each * EXPERTS + e not in before} for each in (index, index + 1)]
        inputs = on(place, x, weights, ids)
        with place.running() as launches:
            y = run_experts(inputs[0], cache.layers[index], *inputs[1:], None, mode)
        with place.running():
            assert torch.equal(y, run_experts(inputs[0], experts.to(place.device), *inputs[1:], None, mode))

        used = set(ids.flatten().tolist()) - {-1}
        if tokens <= DECODE:
            expected = [len(used - absent[0]), len(used & absent[0]), 0]
        elif tokens == SHORT_PROMPT:
            expected = [0, 0, len(used & absent[0])]
        else:
            expected = [0, 0, len(absent[0]) * (index == 0) + len(absent[1]) * (index + 1 < LAYERS)]
        if place.target is None:
            torch.cuda.synchronize()
        assert [now - then for now, then in zip(pool.counters.tolist(), counted, strict=True)] == expected
        assert launches is None or copied_bytes(launches) == sum(expected[1:]) * pool.size.layer.expert_bytes
        assert tokens <= DECODE or held(pool) == before


@places
@pytest.mark.parametrize("slots", [2, 3, 7, 16])
def test_the_bits_are_the_resident_layers_at_any_size(place, slots):
    resident = packed_layers()
    cache = cached(place, resident, slots)
    first = held(*cache.pools)
    for seed, tokens in enumerate([1, DECODE, PROMPT, 1, SHORT_PROMPT, DECODE]):
        step(place, cache, resident, tokens, seed)
    assert (held(*cache.pools) != first) == (slots < 16)


@places
@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *(pytest.param(format, FP32, marks=pytest.mark.slow) for format in FORMATS if format != "int4"),
        ("bf16", FP32),
        pytest.param("int4", INT8, marks=pytest.mark.slow),
        ("int4", replace(FP32, batch_invariant=True)),
        ("int4", replace(FP32, weight_on_input=True)),
    ],
)
def test_other_formats_and_modes(place, format, mode):
    resident = packed_layers(format)
    cache = cached(place, resident, slots=3)
    for seed, tokens in enumerate([DECODE, PROMPT]):
        step(place, cache, resident, tokens, seed, mode)


@places
def test_pools_of_different_sizes_share_the_staging_buffers(place):
    device = torch.device(place.device)
    kinds = [packed_layers(format) for format in ("int4", "bf16", "int8")]
    resident = [kinds[kind][turn] for kind, turn in ((0, 0), (1, 0), (2, 0), (0, 1), (0, 2), (1, 1))]
    layers = [CachedLayer.of(each.shape, experts=EXPERTS, top_k=2) for each in resident]
    pools = zip(layers[:3], (2, 3, EXPERTS), strict=True)  # The last holds all of its experts.
    sizes = Sizes(tuple(PoolSize(layer=each, layers=layers.count(each), slots=slots) for each, slots in pools))
    hosts = [HostExperts.of(each, device) for each in resident]
    cache = ExpertCache(sizes, list(zip(layers, hosts, strict=True)), device)
    assert sum(rows.untyped_storage().nbytes() for rows in (cache.pools[0].w13, cache.pools[0].w2)) == sizes.card_bytes

    for seed, tokens in enumerate([DECODE, PROMPT, SHORT_PROMPT]):
        x, weights, ids = on(place, *batch(tokens, seed=seed))
        with place.running():
            for from_host, experts in zip(cache.layers, resident, strict=True):
                found, expected = (
                    run_experts(x, each, weights, ids, None, FP32) for each in (from_host, experts.to(device))
                )
                assert torch.equal(found, expected)
    assert all(held(pool) for pool in cache.pools)
    assert [pool.counters[2].item() > 0 for pool in cache.pools] == [True, True, False]


@places
@pytest.mark.parametrize("tokens", [DECODE, PROMPT])
def test_the_cas_epilogue(place, tokens):
    weights, (x, *routing) = layer(), batch(tokens)
    cache = cached(place, [*packed_layers()[1:], pack_experts(**weights.arguments())], slots=2)
    with place.running():
        y = run_experts(x.to(place.device), cache.layers[-1], *on(place, *routing), None, CAS)
    error = reference.row_errors(y.cpu(), reference.experts(x, weights, *routing)).max()
    assert error <= reference.tolerance(x.dtype, fp32_accum=False, int8=False)


@places
def test_a_block_with_a_shared_expert_on_one_rank_of_several(place):
    """Its router, map and shared expert are those of test_block.py, whose kernels are then compiled already."""
    resident, router = packed_layers(), Router(9, 3)
    cache = cached(place, resident, slots=3)
    expert_map = torch.tensor([-1, 3, -1, 0, 2, -1, -1, 1, -1], dtype=torch.int32, device=place.device)
    sizes = ((352, 256), (256, 176), (1, 256))
    shared = SharedExpert(*(pack_dense(synthetic.matrix(*size, format="fp16").to(place.device)) for size in sizes))
    for index, tokens in enumerate([8, 8, 70, 8]):
        x, logits = on(place, synthetic.activations(tokens, 256), synthetic.activations(tokens, 9, seed=index))
        scores = Scores(logits, padding=torch.arange(tokens, device=place.device) % 4 == 2)
        fused = shared if tokens == 8 else None
        with place.running() as launches:
            y = moe_block(x, cache.layers[index], router, scores, expert_map, FP32, fused)
        with place.running():
            expected = moe_block(x, resident[index].to(place.device), router, scores, expert_map, FP32, fused)
        assert torch.equal(y, expected)
        if launches and fused:
            assert [launch.kernel.name for launch in launches] == ["cache_fetch", "gate_up_decode", "down_decode"]
    held(*cache.pools)


@places
def test_a_prompt_in_passes_copies_once(place, monkeypatch):
    monkeypatch.setattr(tiles, "ROWS_PER_PASS", PROMPT)
    resident = packed_layers()
    step(place, cached(place, resident, slots=3), resident, PROMPT, seed=0)


@places
def test_a_step_that_stops_halfway_leaves_nothing_stale(place):
    resident = packed_layers()
    cache = cached(place, resident, slots=3)
    x, *routing = on(place, *batch(PROMPT))
    for experts in cache.layers[:2]:
        run_experts(x, experts, *routing, None, FP32)
    if place.target is None:
        torch.cuda.synchronize()
    for seed, tokens in enumerate([DECODE, PROMPT]):
        step(place, cache, resident, tokens, seed)


class _NoWaiting(torch.utils._python_dispatch.TorchDispatchMode):
    """Lets torch allocate and take views. Anything else could read a value or be a launch of its own."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.is_view or function.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.zeros), function
        return function(*args, **kwargs or {})


def test_the_host_takes_no_part_in_a_decode_step(monkeypatch):
    cache, (x, weights, ids) = cached(GFX1030.values[0], packed_layers(), slots=2), batch(DECODE)
    emulated, queued = device_for(x.device), []
    assert emulated.target
    monkeypatch.setattr(type(emulated), "launch", lambda _, kernel, *rest: queued.append(kernel.name))
    monkeypatch.setattr(torch.Tensor, "any", lambda _: False)  # Only the emulator's counters are looked at.
    with _NoWaiting():
        for experts in cache.layers:
            run_experts(x, experts, weights, ids, None, FP32)
    assert queued == ["cache_fetch", "gate_up_decode", "down_decode"] * LAYERS


# The launch that fetches, alone, on experts of a few bytes.


class Fetcher:
    def __init__(self, place, *, layers, experts, slots):
        shape = pack_experts(**layer(1, hidden=16, intermediate=16).arguments()).shape
        generator = torch.Generator().manual_seed(0)

        def rows(matrix):
            return torch.randint(256, (experts, matrix.nbytes), dtype=torch.uint8, generator=generator)

        self.resident = [PackedExperts(rows(shape.gate_up), rows(shape.down), shape.to_text()) for _ in range(layers)]
        self.place, self.cache = place, cached(place, self.resident, slots)
        (self.pool,) = self.cache.pools
        call = Call(tokens=1, top_k=2, experts=experts, global_experts=experts)
        plan = plan_cached(shape, call, FP32, device_for(self.pool.w13.device).target, None, Fetch.KEEP)
        self.plan = replace(plan, launches=plan.launches[:1], scratch={})

    def __call__(self, index, ids):
        """Fetch, and see that each id got a row with its expert."""
        chosen = torch.tensor(ids, dtype=torch.int32, device=self.place.device)
        placed, placed_w2, (launch,) = torch.empty_like(chosen), torch.empty_like(chosen), self.plan.launches
        launch = replace(launch, arguments={**launch.arguments, "count": len(ids)})
        routing = {"topk_ids": chosen, "id_words": 1, "expert_map": None, "global_experts": self.resident[0].count}
        bindings = {**self.cache.bindings(index), **routing, "placed": placed, "placed_w2": placed_w2}
        execute(replace(self.plan, launches=(launch,)), placed.device, bindings)
        assert torch.equal(self.pool.w13[placed].cpu(), self.resident[index].w13[ids])
        assert torch.equal(self.pool.w2[placed_w2].cpu(), self.resident[index].w2[ids])


@places
def test_a_layer_of_1024_experts_and_more_misses_than_slots(place):
    fetch = Fetcher(place, layers=6, experts=1024, slots=2100)
    with place.running():
        fetch(3, list(range(1023, -1, -1)))
    assert fetch.pool.counters.tolist() == [350, 674, 0]
    assert sum(entry // 1024 == 3 for entry in held(fetch.pool)) == 350 + 256  # As many as threads offer.


@places
def test_a_much_used_expert_outlasts_a_recent_one(place):
    fetch = Fetcher(place, layers=1, experts=8, slots=2)
    with place.running():
        for expert in (5, 5, 5, 6, 7):
            fetch(0, [expert])
    assert set(held(fetch.pool)) == {5, 7}


@places
def test_a_step_larger_than_the_cache_still_hits(place):
    fetch = Fetcher(place, layers=6, experts=8, slots=6)
    for _ in range(4):
        before = fetch.pool.counters.clone()
        for index in range(6):
            fetch(index, [6, 7])
    assert (fetch.pool.counters - before).tolist() == [6, 6, 0]


@pytest.mark.parametrize(
    ("place", "calls"),
    [
        pytest.param(Place("gfx1030"), 2000, id="gfx1030"),
        pytest.param(Place("gfx1030"), 40_000, id="gfx1030-10000-steps", marks=pytest.mark.slow),
        pytest.param(Place(None), 10_000, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_changing_traffic_across_the_wrap_of_the_clock(place, calls):
    fetch, generator = Fetcher(place, layers=4, experts=24, slots=29), torch.Generator().manual_seed(1)
    fetch.pool.clock.fill_(-calls // 2)
    used = 0
    for call in range(calls):
        if call % 400 == 0:
            topic = torch.rand(4, 24, generator=generator) ** 6
            pairs = int(torch.randint(1, 12, (), generator=generator))
            held(fetch.pool)
        ids = torch.multinomial(topic[call % 4], pairs, replacement=True, generator=generator).tolist()
        fetch(call % 4, ids)
        used += len(set(ids))
    hits, misses, _ = fetch.pool.counters.tolist()
    assert hits + misses == used and hits > misses > 0


# Graphs and streams.


@pytest.mark.gpu
@pytest.mark.parametrize("slots", [2, 9])
def test_10000_steps_in_graphs_between_prompts(slots):
    """Nothing waits for the card until the end, so a copy that is not ordered with its readers can show."""
    place, router = Place(None), Router(8, 2)
    resident = [each.to("cuda") for each in packed_layers(layers=6, experts=8)]
    cache = cached(place, resident, slots)
    x = synthetic.activations(512, 256).cuda()
    logits = torch.zeros(6, 512, 8, dtype=torch.float16, device="cuda")
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")

    def forward(tokens):
        for experts, in_place, scores in zip(cache.layers, resident, logits, strict=True):
            found, expected = (
                moe_block(x[:tokens], each, router, Scores(scores[:tokens]), None, FP32) for each in (experts, in_place)
            )
            wrong.add_((found.view(torch.int16) != expected.view(torch.int16)).sum())

    graphs = []
    for tokens in (1, 4, 128):
        forward(tokens)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            forward(tokens)
    torch.manual_seed(0)
    for number in range(10_000):
        if number % 100 == 0:
            topic = torch.randn(6, 1, 8, device="cuda")
            forward(512)
        logits.normal_().add_(topic)
        graphs[number % 7 // 3].replay()
        if number % 97 == 0:
            torch.cuda.set_sync_debug_mode("error")
            try:
                forward(2)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert wrong.item() == 0 and min(cache.pools[0].counters.tolist()) > 0
    held(*cache.pools)


# The self-check.


@places
def test_the_self_check_runs_the_caches_kernels(place):
    experts = ExpertsCase.of(packed_layers()[0], torch.float16, top_k=2, mode=FP32, cached=True)
    names = set()
    for case in (experts, BlockCase(experts, RouterCase(Router(4, 2), torch.float16))):
        with place.running():
            self_check.check(case, torch.device(place.device))
            names |= {kernel.name for kernel in self_check.kernels(case, device_for(torch.device(place.device)).target)}
    assert {"cache_fetch", "cache_stream"} <= names


@pytest.mark.parametrize("broken", ["cache_fetch", "cache_stream"])
def test_the_self_check_notices_a_copy_that_falls_short(broken, monkeypatch):
    emulated = type(device_for(torch.device("cpu")))
    launch = emulated.launch

    def short(device, kernel, grid, arguments):
        launch(device, kernel, grid, {**arguments, "rows.w2_pieces": 0} if kernel.name == broken else arguments)

    monkeypatch.setattr(emulated, "launch", short)
    monkeypatch.setattr(self_check, "_passed", set())
    with pytest.raises(self_check.SelfCheckError), emulation():
        self_check.check(ExpertsCase.of(packed_layers()[0], torch.float16, 2, FP32, cached=True), torch.device("cpu"))


# Sizes.

QWEN = [CachedLayer(experts=128, top_k=8, w13_bytes=1_628_160, w2_bytes=819_200)] * 48


def divide(text, layers=QWEN):
    return cache_sizes.divide(settings.read({settings.EXPERT_CACHE: text}).expert_cache, layers)


def test_a_size_in_gib_is_filled_but_never_passed():
    mixed = [replace(QWEN[0], w13_bytes=3_256_320)] * 10 + QWEN[10:]
    for layers in (QWEN, mixed):
        sizes = divide(" 6.5 GiB\r", layers)
        assert 0 <= 6.5 * GIB - sizes.card_bytes < sum(pool.layer.expert_bytes for pool in sizes.pools)
        assert all(pool.slots / pool.experts == pytest.approx(sizes.share, abs=1e-3) for pool in sizes.pools)


def test_many_kinds_of_layer_take_the_staging_of_one():
    kinds = [replace(QWEN[0], w13_bytes=QWEN[0].w13_bytes - 128 * kind) for kind in range(12)]
    assert divide("25%", kinds * 4).card_bytes <= 1.002 * divide("25%").card_bytes


def test_a_lone_layer_of_large_experts_is_held_whole_and_not_staged():
    large = replace(QWEN[0], w13_bytes=4 * QWEN[0].w13_bytes)
    sizes = divide("25%", [large, *QWEN])
    assert [pool.stages for pool in sizes.pools] == [False, True]
    assert sizes.card_bytes == divide("25%").card_bytes + 128 * large.expert_bytes


def test_a_share_counts_the_slots_alone():
    assert [pool.slots for pool in divide("50%").pools] == [3072]
    assert divide("50%").card_bytes == (3072 + 256) * QWEN[0].expert_bytes
    for text in ("100%", "97%", "500"):
        assert divide(text).card_bytes == divide(text).host_bytes == 6144 * QWEN[0].expert_bytes


@pytest.mark.parametrize("text", ["0.6", "0.13%"])
def test_too_small_a_size_names_the_smallest(text):
    with pytest.raises(settings.SettingError, match=rf"^{settings.EXPERT_CACHE}={text} .* 0.602 \(GiB\) or 0.131%"):
        divide(text)
    assert divide("0.602") == divide("0.131%") == cache_sizes.smallest(QWEN)


@pytest.mark.parametrize("text", ["0%", "101%", "12GB", "1e3", "nan", "4,5", "on"])
def test_a_size_that_means_nothing(text):
    with pytest.raises(settings.SettingError, match=f"^{settings.EXPERT_CACHE}='{text}'"):
        divide(text)
