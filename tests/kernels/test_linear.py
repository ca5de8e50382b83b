"""Dense layers against fp64, row by row."""

import dataclasses

import pytest
import torch

from tests.kernels.places import GFX1030, GPU, NEWER, TRUNCATING, Place
from vllm_rdna_moe import cards, reference
from vllm_rdna_moe.core import self_check
from vllm_rdna_moe.core.tiles import Gemv
from vllm_rdna_moe.families.linear import op as linear_op
from vllm_rdna_moe.families.linear.cases import LinearCase
from vllm_rdna_moe.families.linear.op import linear, pack_dense
from vllm_rdna_moe.families.linear.plan import plan_linear, plan_linear_variant
from vllm_rdna_moe.families.linear.tiles import LinearCall, Slabs, choose_linear
from vllm_rdna_moe.reference import synthetic
from vllm_rdna_moe.weights.quantising import to_int8
from vllm_rdna_moe.weights.shapes import dense_shape

places = pytest.mark.parametrize("place", [TRUNCATING, GPU[0]])
# fp16 weights take other kernels where the dot flushes subnormals.
with_either_dot = pytest.mark.parametrize("place", [GFX1030, TRUNCATING, GPU[0]])
EVERY_TILING = (1, 3, 7, 13, 37, 70)


def run(place, weights, x, bias=None, **options):
    dense = pack_dense(weights.to(place.device))
    with place.running():
        return linear(x.to(place.device), dense, None if bias is None else bias.to(place.device), **options).cpu()


def check(place, weights, x, bias=None, **options):
    y = run(place, weights, x, bias, **options)
    assert y.dtype == (torch.float32 if options.get("fp32_output") else x.dtype)
    assert reference.row_errors(y, reference.linear(x, weights, bias)).max() <= reference.tolerance(x.dtype)
    return y


def dtype_for(format):
    return torch.bfloat16 if format in ("bf16", "mxfp4") else torch.float16


@with_either_dot
@pytest.mark.parametrize(
    ("format", "outputs", "inputs"), [("fp16", 37, 1032), ("bf16", 32, 520), ("int4", 136, 1040), ("int8", 48, 512)]
)
def test_every_tiling_at_ragged_sizes(place, format, outputs, inputs):
    weights, dtype = synthetic.matrix(outputs, inputs, format=format, zeros=format == "int4"), dtype_for(format)
    for rows in EVERY_TILING:
        check(place, weights, synthetic.activations(rows, inputs, dtype), synthetic.activations(1, outputs, dtype)[0])


@places
@pytest.mark.parametrize(("format", "group"), [("mxfp4", 32), ("nvfp4", 16), ("fp8", 128), ("int4", 32), ("int4", -1)])
def test_formats_and_groups(place, format, group):
    weights = synthetic.matrix(48, 576, format=format, group=group)
    for rows in (1, 3):
        check(place, weights, synthetic.activations(rows, 576, dtype_for(format)))


@pytest.mark.parametrize("place", [TRUNCATING, *NEWER, GPU[0]])
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_the_gemm(place, format):
    weights = synthetic.matrix(4104, 128, format=format, group=64, zeros=format == "int4")
    with place.running():
        device = torch.device(place.device)
        plan = plan_linear(pack_dense(weights).shape, LinearCall(270), linear_op.device_for(device).target)
    assert [kernel.name for kernel in plan.kernels] == ["encode_rows", "linear_grouped"]
    check(place, weights, synthetic.activations(270, 128), synthetic.activations(1, 4104)[0])


def on_the_large_tile(monkeypatch):
    """One compute unit is soon full, so small layers get the tile that large ones have on a V620."""

    def plan(shape, call, target):
        return plan_linear(shape, call, dataclasses.replace(target, compute_units=1))

    monkeypatch.setattr(linear_op, "plan_linear", plan)


@pytest.mark.parametrize("place", [GFX1030, TRUNCATING, *NEWER, GPU[0]])
@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_both_tiles_of_the_16_bit_gemm_give_the_same_bits(monkeypatch, place, format):
    weights, x = synthetic.matrix(301, 376, format=format), synthetic.activations(70, 376, dtype_for(format))
    weights[290, :2] = torch.tensor([1e4, 1e-7])  # Where weights are scaled, the second block is multiplied in fp32.
    x[:, 0] = 0
    bias, options = synthetic.activations(1, 301, x.dtype)[0], {"fp32_output": True, "always_ours": True}
    small = check(place, weights, x, bias, **options)
    assert reference.row_errors(small, reference.linear(x, weights, bias)).max() <= 2e-5
    assert torch.equal(run(place, weights, x[6:7], bias, batch_invariant=True, **options), small[6:7])
    on_the_large_tile(monkeypatch)
    assert torch.equal(run(place, weights, x, bias, **options), small)


@places
def test_bf16_weights_of_any_size_or_range_are_multiplied_exactly(place):
    weights, x = synthetic.matrix(301, 376, format="bf16"), synthetic.activations(70, 376, torch.bfloat16)
    weights[:100] *= torch.logspace(-25, 25, 100)[:, None]
    weights[100], weights[101, ::2] = 0, -0.0
    x[:, 0] = 0

    def worst_column(weights):
        y = run(place, weights, x, fp32_output=True, always_ours=True)
        return reference.row_errors(y.T, reference.linear(x, weights).T).max()

    assert worst_column(weights) <= 2e-5
    for largest in (2.0**29, 2.0**30, 1e30):  # The first is the most that fp16 holds beside a 1.
        weights[200] = weights[200].sign() * 1.25
        weights[200, 0] = largest
        assert worst_column(weights) <= 2e-5


@places
def test_a_weight_that_is_not_finite_stays_in_its_column(place):
    weights, x = synthetic.matrix(301, 376, format="bf16"), synthetic.activations(70, 376, torch.bfloat16)
    weights[3, 9], weights[299, 375] = torch.inf, torch.nan
    finite = run(place, weights, x, fp32_output=True, always_ours=True).isfinite()
    assert (~finite).any(0).nonzero().flatten().tolist() == [3, 299] and not finite[:, [3, 299]].any()


@places
def test_the_gemm_follows_weights_that_are_rewritten_in_place(place):
    weights = synthetic.matrix(301, 376, format="bf16").to(place.device)
    dense, x = pack_dense(weights), synthetic.activations(70, 376, torch.bfloat16).to(place.device)
    with place.running():
        before = linear(x, dense, fp32_output=True, always_ours=True)
        weights *= 2.0**40
        assert torch.equal(linear(x, dense, fp32_output=True, always_ours=True), before * 2.0**40)


@pytest.mark.parametrize(
    ("format", "call", "flushes", "ours"),
    [
        ("bf16", LinearCall(512, "bf16"), False, True),
        ("fp16", LinearCall(512), False, False),
        ("fp16", LinearCall(512), True, True),
        ("fp16", LinearCall(1, batch_invariant=True), False, True),
    ],
)
def test_which_16_bit_calls_take_our_gemm(format, call, flushes, ours):
    card = dataclasses.replace(cards.V620, dot_flushes_subnormals=flushes)
    plan = plan_linear(dense_shape(5120, 2048, format), call, card)
    assert plan.kernels[-1].name == "linear_grouped" if ours else plan is None


@pytest.mark.parametrize("place", NEWER)
@pytest.mark.parametrize("format", ["int4", "bf16"])
def test_the_gemv_on_newer_cards(place, format):
    for rows in (1, 3):
        check(place, synthetic.matrix(48, 576, format=format), synthetic.activations(rows, 576, dtype_for(format)))


@places
@pytest.mark.parametrize("rows", [1, 3])
def test_a_gate_in_fp32_from_bf16_weights(place, rows):
    weights, x = synthetic.matrix(32, 520, format="bf16"), synthetic.activations(rows, 520)
    y = check(place, weights, x, fp32_output=True, few_columns=True)
    assert reference.row_errors(y, reference.linear(x, weights)).max() <= 1e-5


@with_either_dot
@pytest.mark.parametrize("format", ["fp16", "int4"])
@pytest.mark.parametrize("rows", [1, 13])
def test_rows_that_grow_shrink_or_are_subnormal(place, format, rows):
    weights = synthetic.matrix(*((37, 1032) if format == "fp16" else (136, 1040)), format=format, zeros=True)
    x = synthetic.activations(rows, 1032 if format == "fp16" else 1040)
    ramp = torch.logspace(-3, 3, x.shape[1])
    for shaped in (x * ramp, x * ramp.flip(0)):
        check(place, weights, shaped.half(), batch_invariant=rows > 1)
    check(place, weights, x * 1e-5, fp32_output=True)


@with_either_dot
@pytest.mark.parametrize("format", ["fp16", "int4"])
def test_under_batch_invariance_a_row_has_the_same_bits_in_any_batch(place, format):
    weights = synthetic.matrix(*((37, 1032) if format == "fp16" else (136, 1040)), format=format, zeros=True)
    x = synthetic.activations(70, 1032 if format == "fp16" else 1040) * torch.logspace(-2, 2, 70).half()[:, None]
    whole = check(place, weights, x, batch_invariant=True)
    for some in (slice(5, 6), slice(30, 35), slice(20, 70)):
        assert torch.equal(run(place, weights, x[some], batch_invariant=True), whole[some])


@places
def test_any_strides_and_any_number_of_axes(place):
    weights, x = synthetic.matrix(37, 1032, format="fp16"), synthetic.activations(6, 1032).to(place.device)
    plain = check(place, weights, x.cpu())
    for view in (torch.cat([x, x], 1)[:, 1032:], torch.cat([x[:, :3], x], 1)[:, 3:], x.T.contiguous().T):
        assert torch.equal(run(place, weights, view), plain)
    assert torch.equal(run(place, weights, x.view(2, 3, -1)), plain.view(2, 3, -1))
    assert run(place, weights, x[:0]).shape == (0, 37)


@places
def test_a_nan_stays_in_its_row(place):
    x = synthetic.activations(3, 1040)
    x[1, 700] = torch.nan
    assert run(place, synthetic.matrix(136, 1040, zeros=True), x).isnan().all(1).tolist() == [False, True, False]


@with_either_dot
def test_fp16_weights_that_are_partly_subnormal(place):
    weights = (synthetic.activations(37, 1032, torch.float32, seed=1) * 2e-4).half()
    for rows in (1, 3, 70):
        check(place, weights, synthetic.activations(rows, 1032))


@places
@pytest.mark.parametrize("tiles", [cards.V620, cards.nvidia(9, 0)], ids=["fp16-rows", "fp32-rows"])
def test_huge_and_tiny_bf16_rows_against_groups_whose_scale_is_zero(monkeypatch, place, tiles):
    monkeypatch.setattr(linear_op, "plan_linear", lambda *of: plan_linear(*of[:2], tiles))
    weights = synthetic.matrix(48, 576, group=32)
    weights.scales[:, 1::3] = weights.scales[:, -1] = 0
    for size in (1e16, 1e30, 1e-20):
        x = synthetic.activations(2, 576, torch.bfloat16) * size
        check(place, weights, x[:1])
        check(place, weights, x, batch_invariant=True)  # K is not split, so one sum goes from group to group.


@places
def test_rows_that_are_all_but_dead_are_quantised_to_int8(place):
    weights, x = synthetic.matrix(48, 512, format="bf16"), synthetic.activations(3, 512)
    weights[0, 128:] *= 1e-10
    weights[1] *= 1e-36
    weights[2] = 0
    codes, scales = to_int8(weights)
    y = check(place, reference.Matrix(codes, scales, format="int8"), x)
    assert reference.row_errors(y, reference.linear(x, weights)).max() <= 1e-2
    assert reference.row_errors(y[:, 0], reference.linear(x, weights)[:, 0]) <= 2e-2


@with_either_dot
def test_workgroups_that_begin_at_different_k(monkeypatch, place):
    weights, x = synthetic.matrix(300, 1032, format="fp16"), synthetic.activations(3, 1032)
    slabs = Slabs(Gemv(encoding="ActFp32", column_sets=4, segment=256, rows=4, batch=2, team=4))
    monkeypatch.setattr(linear_op, "plan_linear", lambda shape, call, _: plan_linear_variant(shape, call, (slabs,)))
    check(place, weights, x)


@places
@pytest.mark.parametrize(("format", "outputs"), [("bf16", 1001), ("int4", 2056)])
def test_a_few_rows_share_k_within_a_workgroup(monkeypatch, place, format, outputs):
    monkeypatch.setattr(linear_op, "plan_linear", lambda *of: plan_linear(*of[:2], cards.V620))
    weights, dtype = synthetic.matrix(outputs, 528, format=format), dtype_for(format)
    tile = choose_linear(pack_dense(weights).shape, LinearCall(7), cards.V620)
    assert tile.parts == 1 and tile.gemv.k_waves > 1
    x = synthetic.activations(7, 528, dtype) * torch.logspace(-2, 2, 528).to(dtype)
    check(place, weights, x, synthetic.activations(1, outputs, dtype)[0])


def test_parts_of_k_are_summed_in_one_order_whichever_arrives_last():
    weights, x = synthetic.matrix(136, 1040, zeros=True), synthetic.activations(3, 1040)
    assert plan_linear(pack_dense(weights).shape, LinearCall(3), cards.radeon("gfx1030")).counters
    first, *others = (run(Place("gfx1030", seed=seed), weights, x) for seed in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("outputs", "inputs", "format", "message"),
    [(16, 20, "fp16", "20 inputs"), (12, 64, "int4", "12 outputs"), (1_000_008, 16, "int4", "1,000,000")],
)
def test_sizes_that_are_not_taken_are_named(outputs, inputs, format, message):
    with pytest.raises(ValueError, match=message):
        pack_dense(synthetic.matrix(outputs, inputs, format=format))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp16", "bf16", "int4", "int8"])
def test_graphs_on_two_streams_keep_their_counters_apart(format):
    weights = synthetic.matrix(2048, 4096, format=format, device="cuda")
    dense, x = pack_dense(weights), synthetic.activations(8, 4096, dtype_for(format), device="cuda")
    self_check.check(LinearCase.of(dense, x.dtype), dense.data.device)
    eager, graph, side = linear(x, dense), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            aside = [linear(x, dense) for _ in range(20)]
        along = [linear(x, dense) for _ in range(20)]
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(20):
        graph.replay()
    assert all(torch.equal(y, eager) for y in aside + along)
    assert reference.row_errors(eager, reference.linear(x, weights)).max() <= reference.tolerance(x.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp16", "int4"])
def test_the_tiles_of_gfx1030_on_a_gpu(monkeypatch, format):
    """Whichever tiles this GPU would choose, those that ship for gfx1030 also meet real concurrency."""
    monkeypatch.setattr(linear_op, "plan_linear", lambda *of: plan_linear(*of[:2], cards.radeon("gfx1030")))
    for rows in (1, 7, 37):
        check(Place(None), synthetic.matrix(2048, 4096, format=format), synthetic.activations(rows, 4096))
