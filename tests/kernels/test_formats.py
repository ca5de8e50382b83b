"""Each quantised format, in the experts and in a dense layer."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.places import (
    CAS,
    FP32,
    GPU,
    NEWER,
    NEWER_IF_SLOW,
    TRUNCATING,
    batch,
    both_paths,
    layer,
    on_gfx1030_and_gpu,
)
from vllm_rdna_moe import fused_experts, pack_experts, reference
from vllm_rdna_moe.families.linear.op import linear, pack_dense
from vllm_rdna_moe.reference import Matrix, synthetic
from vllm_rdna_moe.weights import layout

NEW = ["mxfp4", "nvfp4", "int8", "fp8"]
E4M3 = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F], dtype=torch.uint8).view(torch.float8_e4m3fn)
main_places = pytest.mark.parametrize("place", [TRUNCATING, GPU[0]])
new_formats = pytest.mark.parametrize("format", NEW)


@on_gfx1030_and_gpu
@new_formats
@both_paths
@pytest.mark.parametrize("mode", [FP32, CAS], ids=["fp32", "cas"])
def test_experts(place, format, tokens, mode):
    weights = layer(4, 272, 176, 64, format=format, zeros=format == "int8", bias=True)
    place.check(weights, *batch(tokens, 272), mode=mode)


@pytest.mark.parametrize("place", [NEWER[0], NEWER_IF_SLOW[1]])
@new_formats
def test_experts_on_the_matrix_unit(place, format):
    place.check(layer(format=format), *batch(40))


@main_places
@both_paths
def test_an_expert_layer_like_that_of_gpt_oss(place, tokens):
    weights = layer(4, 2880 // 9, 2880 // 9, format="mxfp4", bias=True, activation="swigluoai")
    place.check(weights, *batch(tokens, 2880 // 9, dtype=torch.bfloat16))


@main_places
@both_paths
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_one_scale_for_each_row(place, tokens, format):
    place.check(layer(group=-1, format=format), *batch(tokens))


def every_code_at_every_scale(format):
    """Return a matrix whose rows each hold every code, and which between them have every scale."""
    nibbles = torch.arange(256, dtype=torch.uint8).view(2, 128)[0] % 16 * 17 ^ 0xF0
    if format == "mxfp4":  # The last three overflow fp32 itself.
        scales = torch.arange(256, dtype=torch.uint8).clamp(max=252)[:, None].expand(256, 8)
        return Matrix(nibbles.expand(256, 128), scales, 32, None, format)
    if format == "nvfp4":
        bytes_ = E4M3.view(torch.uint8)[(torch.arange(256)[:, None] + 37 * torch.arange(16)) % len(E4M3)]
        return Matrix(nibbles.expand(256, 128), bytes_.view(E4M3.dtype), 16, None, format, torch.tensor(2.0**-5))
    sizes = 2.0 ** (torch.arange(256) // 16 * 2 - 24) * 1.5
    scales = sizes[:, None] * torch.tensor([1, -4])
    if format == "fp8":
        codes = E4M3.view(torch.uint8)[torch.arange(256) % len(E4M3)].expand(256, 256)
        return Matrix(codes.view(E4M3.dtype), scales, 128, None, format)
    zeros = torch.arange(256, dtype=torch.uint8)[:, None].expand(256, 2)
    if format == "int4":
        return Matrix(nibbles.expand(256, 128), scales, 128, zeros % 16)
    return Matrix(torch.arange(256, dtype=torch.uint8).expand(256, 256), scales, 128, zeros, format)


@main_places
@pytest.mark.parametrize(
    ("format", "dtype"), [*((format, torch.float16) for format in ("int4", *NEW)), ("mxfp4", torch.bfloat16)], ids=str
)
def test_every_code_and_scale_unpacks_exactly(place, format, dtype):
    matrix, one_hot = every_code_at_every_scale(format), torch.eye(256, dtype=dtype)
    dense, expected = pack_dense(matrix.to(place.device)), matrix.dequantised().T
    with place.running():
        rows = [linear(row[None].to(place.device), dense, fp32_output=True) for row in one_hot]
    found, expected = torch.cat(rows).cpu(), expected.float()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("format", ["int4", *NEW])
def test_unpack_inverts_pack(format):
    matrix = synthetic.matrix(48, 208, format=format, group=32, zeros=format.startswith("int"))
    dense = pack_dense(matrix)
    codes, scales, zeros, *_ = layout.unpack(dense.data[None], dense.shape.matrix)
    unpacked = reference.dequantize(codes.view(matrix.codes.dtype), scales, zeros, matrix.group_size, format)
    assert torch.equal(unpacked[0, :, :208], matrix.dequantised())


@pytest.mark.parametrize(
    ("format", "bits"), [("mxfp4", 4 + 8 / 32), ("nvfp4", 4 + 8 / 16), ("int8", 8.125), ("fp8", 8 + 1 / 32)]
)
def test_scales_stay_their_stored_size(format, bits):
    """FP8's are repeated for each strip, as two fp32 for 16 x 128 weights."""
    assert pack_dense(synthetic.matrix(128, 2048, format=format)).data.nbytes <= 1.005 * 128 * 2048 * bits / 8


@pytest.mark.parametrize("activation", ["silu", "swigluoai"])
@pytest.mark.parametrize("intermediate", [64, 80, 96, 112, 128, 208])
@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 1)])
def test_one_fp8_scale_for_gate_and_one_for_up(activation, intermediate, shape):
    w, two = layer(2, 256, intermediate, -1, format="fp8", activation=activation), torch.tensor([[1, 2], [5, 3]]) / 2e3
    by_row = two.repeat(1, intermediate) if activation == "swigluoai" else two.repeat_interleave(intermediate, 1)
    w = replace(w, w13_scales=by_row[..., None])
    packed = pack_experts(**w.arguments() | {"w13_scales": two.view(shape)})
    assert torch.equal(packed.w13, pack_experts(**w.arguments()).w13)
    if (activation, intermediate) == ("silu", 80):
        x, *routing = batch(1, experts=2)
        assert reference.row_errors(fused_experts(x, packed, *routing), reference.experts(x, w, *routing)) <= 1e-3


@pytest.mark.parametrize(("intermediate", "blocks"), [(80, 2), (208, 4)])
def test_fp8_blocks_that_can_be_read_in_two_ways_are_refused(intermediate, blocks):
    arguments = layer(2, 256, intermediate, 128, format="fp8").arguments()
    with pytest.raises(ValueError, match=r"w13_scales .* give each row its own"):
        pack_experts(**arguments | {"w13_scales": torch.ones(2, blocks, 2)})


@pytest.mark.parametrize(("gate_up_rows", "down_rows"), [(4, 2), (2, 1), (1, 1)], ids=["block", "half", "tensor"])
def test_fp8_scales_that_serve_many_rows(gate_up_rows, down_rows):
    w, groups = layer(2, 256, 256, 128, format="fp8"), 2 if gate_up_rows == 4 else 1
    first, second = torch.rand(2, gate_up_rows, groups) + 0.5, torch.rand(2, down_rows, groups) + 0.5
    compact = pack_experts(w.w13, first, w.w2, second, format="fp8")
    by_row = (first.repeat_interleave(512 // gate_up_rows, 1), second.repeat_interleave(256 // down_rows, 1))
    whole = pack_experts(w.w13, by_row[0], w.w2, by_row[1], 128 if groups > 1 else -1, format="fp8")
    assert torch.equal(compact.w13, whole.w13) and torch.equal(compact.w2, whole.w2)


def test_signed_int8_codes_are_the_unsigned_ones_less_128():
    w = layer(format="int8")
    signed = replace(w, w13=(w.w13.int() - 128).to(torch.int8), w2=(w.w2.int() - 128).to(torch.int8))
    assert torch.equal(pack_experts(**signed.arguments()).w13, pack_experts(**w.arguments()).w13)


def poisoned(tensor, value):
    tensor = tensor.clone()
    (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).view(-1)[5] = value
    return tensor


@pytest.mark.parametrize(
    ("format", "name", "change"),
    [
        ("mxfp4", "w2_scales", lambda t: poisoned(t, 255)),
        ("nvfp4", "w13_scales", lambda t: poisoned(t, 0xFF)),
        ("nvfp4", "w13_global_scale", lambda t: poisoned(t, torch.nan)),
        ("nvfp4", "w2_global_scale", lambda t: None),
        ("int8", "w2_scales", lambda t: poisoned(t, torch.nan)),
        ("fp8", "w13_scales", lambda t: poisoned(t, torch.nan)),
        ("fp8", "w13_scales", lambda t: poisoned(t, 3.0)),
        ("fp8", "w2", lambda t: poisoned(t, 0x7F)),
        ("mxfp4", "w13_zeros", lambda t: torch.zeros(4, 256, 8, dtype=torch.uint8)),
        ("mxfp4", "group_size", lambda t: 128),
    ],
)
def test_what_a_format_cannot_mean_is_refused_by_name(format, name, change):
    arguments = layer(format=format).arguments()
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        pack_experts(**arguments | {name: change(arguments[name])})


def test_the_scale_of_a_block_of_zeros_means_nothing():
    w = layer(format="mxfp4")
    w.w13[:, :, :16], w.w13_scales[:, :, 0] = 0x80, 250
    TRUNCATING.values[0].check(w, *batch(3))


def test_int8_activations_are_for_int4_alone():
    with pytest.raises(ValueError, match="need int4 weights"):
        x, *routing = batch(1)
        fused_experts(x, pack_experts(**layer(format="fp8").arguments()), *routing, int8_activations=True)
