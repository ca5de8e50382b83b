"""Experts, dense layers and embeddings as a GGUF file has them, in mixed types, against fp64 row by row."""

import dataclasses
import functools

import pytest
import torch

from tests.kernels.places import CAS, FP32, GPU, INT8, NEWER_IF_SLOW, TRUNCATING, batch
from vllm_rdna_moe import cards, reference
from vllm_rdna_moe.core import self_check
from vllm_rdna_moe.families.linear import op as linear_op
from vllm_rdna_moe.families.linear.cases import EmbedCase, LinearCase
from vllm_rdna_moe.families.linear.op import embed, linear, pack_dense, pack_parts
from vllm_rdna_moe.families.linear.plan import linear_variants, plan_linear
from vllm_rdna_moe.families.linear.tiles import LinearCall
from vllm_rdna_moe.families.moe.cache import ExpertCache, HostExperts
from vllm_rdna_moe.families.moe.cases import BlockCase, ExpertsCase, RouterCase
from vllm_rdna_moe.families.moe.op import Scores, SharedExpert, moe_block, run_experts
from vllm_rdna_moe.families.moe.packing import pack_layer
from vllm_rdna_moe.families.moe.problem import Router
from vllm_rdna_moe.reference import synthetic
from vllm_rdna_moe.runtime.device import three_axes
from vllm_rdna_moe.weights.activation import activation
from vllm_rdna_moe.weights.parts import Part, shape_of_parts, shape_of_stacks

places = pytest.mark.parametrize("place", [TRUNCATING, *NEWER_IF_SLOW, GPU[0]])
SILU = activation("silu")
HIDDEN = 256
ALONE, TOGETHER, WIDE, TALL_TILES = 1, 3, 8, 40  # Tokens, with `batch`'s top 2 of 4.
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


# Experts.


def stacks(gate, up, down, *, experts=4, kept=range(256), function=SILU, biases=(False, False)):
    """`kept` is a card's share of the intermediate size."""
    gate, up = (Part.whole(format, len(kept), HIDDEN) for format in (gate, up))
    return synthetic.stacks(experts, gate, up, Part(down, HIDDEN, (kept,)), function, biases)


@functools.cache
def mixed():
    """The second card's third of 1,152 inputs begins within a block and ends at one's end."""
    return stacks("q4_k", "iq3_xxs", "q6_k", kept=range(384, 768))


@pytest.mark.parametrize("place", [TRUNCATING, *NEWER_IF_SLOW, *GPU])
@pytest.mark.parametrize("tokens", [ALONE, TOGETHER, WIDE, TALL_TILES])
def test_gate_up_and_down_each_in_its_own_type(place, tokens):
    place.check(mixed(), *batch(tokens))


@places
@pytest.mark.parametrize("tokens", [ALONE, TALL_TILES])
def test_the_cas_epilogue(place, tokens):
    place.check(mixed(), *batch(tokens), mode=CAS)


@places
def test_under_batch_invariance_a_token_has_the_same_bits_in_any_batch(place):
    mode, inputs = dataclasses.replace(FP32, batch_invariant=True), batch(TALL_TILES)
    whole = place.check(mixed(), *inputs, mode=mode)
    for some in (slice(5, 6), slice(20, 27)):
        assert torch.equal(place.run(mixed(), *(each[some] for each in inputs), mode=mode), whole[some])


@places
@pytest.mark.parametrize("tokens", [TOGETHER, TALL_TILES])
def test_gpt_oss_with_its_biases_on_a_share_that_needs_padding(place, tokens):
    weights = stacks(*["mxfp4"] * 3, kept=range(96, 192), function=activation("swigluoai"), biases=(True, True))
    place.check(weights, *batch(tokens, dtype=torch.bfloat16))


@places
@pytest.mark.parametrize("tokens", [TOGETHER, TALL_TILES, slow(ALONE)])
@pytest.mark.parametrize(
    "types", [("fp16", "fp16", "q5_0"), ("q2_k", "q2_k", "bf16"), slow(("bf16", "bf16", "fp16"))], ids="-".join
)
def test_16_bit_matrices_beside_quantised_ones(place, types, tokens):
    place.check(stacks(*types, kept=range(96), biases=(True, True)), *batch(tokens))


@places
@pytest.mark.parametrize("tokens", [ALONE, TOGETHER, TALL_TILES])
def test_512_experts(place, tokens):
    weights = stacks("q4_k", "q4_k", "q8_0", experts=512, kept=range(32))
    x, topk_weights, ids = batch(tokens, experts=512)
    ids[0] = torch.tensor([511, 256])
    place.check(weights, x, topk_weights, ids)


@places
@pytest.mark.parametrize("tokens", [ALONE, TOGETHER])
@pytest.mark.parametrize(
    ("routed", "shared"),
    [
        (None, ("q8_0", "iq4_xs", "iq2_s")),
        slow(None, ("fp16", "q5_k", "bf16")),
        slow(("bf16", "bf16", "q4_0"), ("q8_0", "q8_0", "q8_0")),
    ],
)
def test_the_block_with_a_shared_expert_of_other_types_is_two_launches(place, routed, shared, tokens):
    weights, router, device = stacks(*routed) if routed else mixed(), Router(4, 2), torch.device(place.device)
    gate_up = [synthetic.part(Part.whole(format, 160, HIDDEN), seed=seed) for seed, format in enumerate(shared[:2])]
    down, gate = [synthetic.part(Part.whole(shared[2], HIDDEN, 160))], synthetic.matrix(1, HIDDEN, format="bf16")
    x, logits = synthetic.activations(tokens, HIDDEN), synthetic.activations(tokens, 4, seed=1)
    expected = reference.experts(x, weights, *reference.route(logits, 2)) + reference.shared_expert(
        x, gate_up, down, gate
    )

    experts, fused = pack_layer(weights, device), SharedExpert(*(pack_dense(m, device) for m in (gate_up, down, gate)))
    with place.running() as launches:
        y = moe_block(x.to(device), experts, router, Scores(logits.to(device)), None, FP32, fused)
    assert reference.row_errors(y.cpu(), expected).max() <= reference.tolerance(x.dtype)
    assert launches is None or len(launches) == 2
    if tokens == ALONE:
        case = BlockCase(ExpertsCase.of(experts, x.dtype, 2, FP32), RouterCase(router, x.dtype), fused.shape)
        with place.running():
            self_check.check(case, device)


@places
@pytest.mark.parametrize("types", [None, ("fp16", "fp16", "q5_0")])
def test_the_cache_gives_the_resident_bits(place, types):
    device = torch.device(place.device)
    experts = pack_layer(stacks(*types, kept=range(96), biases=(True, True)) if types else mixed(), device)
    cache = ExpertCache.of_equal_layers([HostExperts.of(experts, device)] * 2, device, top_k=2, slots=2)
    for tokens in (TOGETHER, TALL_TILES):
        x, weights, ids = (each.to(device) for each in batch(tokens))
        with place.running():
            found, expected = (run_experts(x, each, weights, ids, None, FP32) for each in (cache.layers[1], experts))
        assert torch.equal(found, expected)


@places
def test_the_self_check_packs_its_random_experts_as_the_layers_are(place):
    device = torch.device(place.device)
    for weights in (stacks("fp16", "fp16", "q5_0", kept=range(96)), stacks("bf16", "bf16", "fp16"), mixed()):
        case = ExpertsCase.of(experts := pack_layer(weights, device), torch.float16, 2, FP32)
        assert case.random_layer(1, device)[1].shape == experts.shape
    with place.running():
        self_check.check(case, device)


def test_what_the_experts_do_not_take_is_named():
    q4_k, down = Part.whole("q4_k", 256, 512), Part.whole("q8_0", 512, 256)
    for message, parts in {
        "gate is in bf16 and their up in q4_k": (q4_k._replace(format="bf16"), q4_k, down),
        "up must be 256 x 512 to match down, not 128 x 512": (q4_k, q4_k._replace(rows=128), down),
        "'tq1_0' is not one of": (q4_k, q4_k, down._replace(format="tq1_0")),
        "only at multiples of 32": (q4_k, q4_k, down._replace(inputs=(range(16, 272),))),
    }.items():
        with pytest.raises(ValueError, match=message):
            shape_of_stacks(*parts, SILU)
    with pytest.raises(ValueError, match="int8 activations need int4 weights, but these are q6_k"):
        run_experts(batch(1)[0], pack_layer(mixed(), "cpu"), *batch(1)[1:], None, INT8)


# Dense layers.

INPUTS = 512
EVERY_TILING = (1, 3, 13, 37)


def parts(*described, inputs=(range(INPUTS),)):
    return [synthetic.part(Part(format, rows, inputs), seed=seed) for seed, (format, rows) in enumerate(described)]


def check_dense(place, weights, x, **options):
    """Judge each part by itself, so that a small one cannot hide. Return the output and the launches."""
    dense = pack_parts(weights, place.device)
    bias = synthetic.activations(1, dense.shape.outputs, x.dtype)[0]
    with place.running() as launches:
        y = linear(x.to(place.device), dense, bias.to(place.device), **options).cpu()
    sizes = [part.shape[0] for part in weights]
    for found, expected in zip(y.split(sizes, 1), reference.linear(x, weights, bias).split(sizes, 1), strict=True):
        assert reference.row_errors(found, expected).max() <= reference.tolerance(x.dtype)
    return y, launches and [launch.kernel.name for launch in launches]


@functools.cache
def of_four_types():
    """No panel after the first begins at a multiple of four outputs, and the rows have an odd length."""
    return parts(("q3_k", 40), ("q3_k", 27), ("iq4_xs", 34), ("fp16", 6), ("q8_0", 8))


@places
@pytest.mark.parametrize("rows", EVERY_TILING)
def test_parts_of_different_types_take_one_launch_at_decode(place, rows):
    _, launches = check_dense(place, of_four_types(), synthetic.activations(rows, INPUTS))
    assert launches in (None, ["linear_decode"])


@places
@pytest.mark.parametrize("ragged", [True, slow(False)])
def test_at_prefill_each_part_writes_its_own_columns(monkeypatch, place, ragged):
    def on_a_small_card(shape, call, target):
        return plan_linear(shape, call, dataclasses.replace(target, compute_units=1))

    monkeypatch.setattr(linear_op, "plan_linear", on_a_small_card)
    weights = of_four_types() if ragged else parts(("q4_k", 288), ("bf16", 32), ("q6_k", 64))
    _, launches = check_dense(place, weights, synthetic.activations(70, INPUTS))
    q6_k_is_alone_on_dots = not ragged and place.target == "gfx1201"  # RDNA4's WMMA would span two of its scales.
    assert launches in (None, ["encode_rows", "linear_grouped"] * (3 if q6_k_is_alone_on_dots else 2))


@places
def test_under_batch_invariance_a_row_has_the_same_bits_in_any_batch(place):
    x = synthetic.activations(70, INPUTS)
    whole, _ = check_dense(place, of_four_types(), x, batch_invariant=True)
    assert torch.equal(check_dense(place, of_four_types(), x[5:6], batch_invariant=True)[0], whole[5:6])


@places
@pytest.mark.parametrize("rows", [1, 70, slow(3)])
def test_fp16_weights_are_not_rounded_under_a_bf16_model(place, rows):
    weights, x = parts(("fp16", 24), ("fp16", 13)), synthetic.activations(rows, INPUTS, torch.bfloat16)
    dense = pack_parts(weights, place.device)
    assert torch.equal(dense.data.cpu(), torch.cat(weights))
    with place.running():
        y = linear(x.to(place.device), dense, fp32_output=True).cpu()
    assert reference.row_errors(y, reference.linear(x, weights)).max() <= 2e-5


@places
def test_inputs_in_another_order_than_the_files(place):
    heads = tuple(range(128 * head, 128 * head + 128) for head in (1, 5, 2, 6))
    check_dense(place, parts(("q5_k", 48), inputs=heads), synthetic.activations(1, INPUTS))


@places
def test_the_self_check_of_a_layer_of_several_types(place):
    dense = pack_parts(of_four_types(), place.device)
    with place.running():
        self_check.check(LinearCase.of(dense, torch.float16), dense.data.device)


def test_neighbours_of_one_type_are_one_matrix():
    weights = of_four_types()
    shape = pack_parts(weights, "cpu").shape
    assert [(panel.matrix.format, panel.outputs) for panel in shape.panels][:2] == [("q3_k", 67), ("iq4_xs", 34)]
    joined = dataclasses.replace(weights[0], data=torch.cat([weights[0].data, weights[1].data]))
    assert torch.equal(pack_parts(weights[:2], "cpu").data, pack_parts([joined], "cpu").data)


@pytest.mark.parametrize(("format", "outputs", "inputs"), [("q8_0", 262_144, 2816), ("q6_k", 49_155, 1024)])
def test_the_largest_and_the_oddest_heads_can_be_launched(format, outputs, inputs):
    head = Part.whole(format, outputs, inputs)
    shape = shape_of_parts([head])
    assert head.file_bytes <= shape.nbytes <= 1.001 * head.file_bytes
    assert linear_variants(shape, LinearCall(1), cards.V620)
    for rows in (1, 8, 64, 8192):
        assert all(
            three_axes(each.kernel, each.grid) for each in plan_linear(shape, LinearCall(rows), cards.V620).launches
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "outputs", "inputs"), [("q8_0", 262_144, 2816), ("q6_k", 49_155, 1024)])
def test_the_largest_and_the_oddest_heads_are_right(format, outputs, inputs):
    head = synthetic.blocks(format, (outputs, inputs), device="cuda").to("cpu")
    dense, x = pack_parts([head], "cuda"), synthetic.activations(300, inputs)
    some = torch.cat([torch.arange(0, outputs, 997), torch.arange(outputs - 40, outputs)])
    expected = reference.linear(x, head.rows(some))
    for rows in (1, 7, 300):
        y = linear(x[:rows].cuda(), dense)
        assert reference.row_errors(y[:, some].cpu(), expected[:rows]).max() <= reference.tolerance(x.dtype)
    assert torch.equal(embed(some.cuda(), dense, torch.float32).cpu().double(), reference.values(head.rows(some)))


def test_what_a_dense_layer_does_not_take_is_named():
    for message, weights in {
        "float16 or bfloat16, not torch.float32": [torch.zeros(16, 256)],
        r"equal numbers of inputs, not \[256, 512\]": [*parts(("q8_0", 16)), torch.zeros(16, 256).half()],
        r"each part must be \[rows, inputs\]": [synthetic.blocks("q8_0", (2, 16, 256))],
        "the number of outputs is 0": [],
    }.items():
        with pytest.raises(ValueError, match=message):
            pack_parts(weights, "cpu")


# Embeddings.


@places
@pytest.mark.parametrize(
    ("format", "inputs", "dtype"),
    [
        ("q6_k", 2304, torch.float32),
        ("iq3_s", 256, torch.bfloat16),
        ("q8_0", 96, torch.float16),
        ("fp16", 40, torch.bfloat16),
    ],
)
def test_an_embedding_gives_rows_rounded_once_and_zeros_out_of_range(place, format, inputs, dtype):
    (table,) = parts((format, 35), inputs=(range(inputs),))
    dense, rows = pack_parts([table], place.device), reference.values(table).to(dtype)
    inside, outside = torch.tensor([34, 0, 17, 17, 2]), torch.tensor([35, 47, -1, 2**31 - 1, -(2**31)])
    with place.running():
        for id_type in (torch.int32, torch.int64):
            found = embed(torch.stack([inside, outside], dim=1).to(place.device, id_type).T, dense, dtype).cpu()
            assert torch.equal(found[0], rows[inside]) and not found[1].any()
        assert not embed(torch.tensor([2**32 + 1], device=place.device), dense, dtype).any()
        assert embed(inside[:0].to(place.device), dense, dtype).shape == (0, inputs)
        self_check.check(EmbedCase.of(dense, dtype), dense.data.device)


@places
def test_an_embedding_can_be_traced(place):
    dense = pack_parts(parts(("q8_0", 35), inputs=(range(96),)), place.device)
    ids = torch.tensor([3, 34, 99], device=place.device)
    traced = torch.compile(
        lambda ids: embed(ids, dense, torch.float16) * 2, backend="eager", fullgraph=True, dynamic=True
    )
    with place.running():
        assert torch.equal(traced(ids), embed(ids, dense, torch.float16) * 2)


@pytest.mark.gpu
def test_an_embedding_in_a_graph_follows_its_ids():
    (table,) = parts(("q4_k", 1000))
    dense, ids = pack_parts([table], "cuda"), torch.zeros(8, dtype=torch.int32, device="cuda")
    embed(ids, dense, torch.float32)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = embed(ids, dense, torch.float32)
    ids.copy_(torch.arange(992, 1000))
    graph.replay()
    assert torch.equal(y.cpu().double(), reference.values(table, slice(992, None)))


def test_what_an_embedding_does_not_take_is_named():
    ids = torch.tensor([0])
    with pytest.raises(ValueError, match="one format, but they are in q3_k, iq4_xs, fp16, q8_0"):
        embed(ids, pack_parts(of_four_types(), "cpu"), torch.float16)
    with pytest.raises(ValueError, match="GGUF's types or in 16 bits, not in int4"):
        embed(ids, pack_dense(synthetic.matrix(16, 128)), torch.float16)
    with pytest.raises(TypeError, match="ids must be"):
        embed(ids.float(), pack_parts(parts(("q8_0", 16)), "cpu"), torch.float16)
