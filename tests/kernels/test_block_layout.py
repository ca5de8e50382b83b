"""GGUF's types: our reading of their bytes and the packed form, against the `gguf` package's values."""

import numpy as np
import pytest
import torch

from tests.kernels.gguf_blocks import dequantised, drawn, extreme, with_scales
from vllm_rdna_moe.core import packing
from vllm_rdna_moe.core.packing import pack_blocks
from vllm_rdna_moe.weights import block_layout, layout
from vllm_rdna_moe.weights.blocks import Blocks
from vllm_rdna_moe.weights.formats import BLOCK_FORMATS
from vllm_rdna_moe.weights.shapes import block_matrix

every_type = pytest.mark.parametrize("name", BLOCK_FORMATS)


def packed(*parts, bias=None):
    _, rows, depth = parts[0].shape
    formats = (part.format for part in parts)
    matrix = block_matrix(rows * len(parts), depth, *formats, inputs=parts[0].inputs, has_bias=bias is not None)
    return pack_blocks("w", parts, matrix, bias), matrix


def assert_holds(data, matrix, expected):
    found, _ = block_layout.unpack(data, matrix)
    padding = (0, matrix.depth - expected.shape[2], 0, matrix.columns - expected.shape[1])
    assert torch.equal(found, torch.nn.functional.pad(expected, padding))


@every_type
def test_values_and_the_packed_form_are_those_of_gguf(name):
    blocks = extreme(name, 2, 41, 768)
    assert torch.equal(blocks.values(), dequantised(blocks))
    assert_holds(*packed(blocks), dequantised(blocks))


@every_type
@pytest.mark.parametrize(
    "inputs", [(range(384, 768), range(128)), (range(288, 448),), (range(512, 768),)], ids=["128", "32", "256"]
)
def test_some_inputs_are_kept_in_their_order(name, inputs):
    whole = extreme(name, 1, 16, 768)
    some, expected = Blocks(name, whole.data, inputs), dequantised(whole)[..., [k for kept in inputs for k in kept]]
    assert torch.equal(some.values(), expected)
    assert_holds(*packed(some), expected)


@every_type
def test_even_and_odd_columns_may_differ_in_type(name):
    even = drawn(name, 2, 12, 256)
    for other in ("q4_k", "q5_1", "iq2_xs", "iq2_xxs"):
        odd = drawn(other, 2, 12, 256)
        assert_holds(*packed(even, odd), torch.stack([dequantised(even), dequantised(odd)], dim=2).flatten(1, 2))


@pytest.mark.parametrize("at_once", [16 * 512 * 3, 16 * 512 * 8], ids=["strips", "matrices"])
def test_packing_in_pieces_and_taking_strips(at_once, monkeypatch):
    monkeypatch.setitem(packing._BLOCK_WEIGHTS_AT_ONCE, "cpu", at_once)
    blocks, bias = drawn("q5_k", 3, 56, 512), torch.randn(3, 56)
    data, matrix = packed(blocks, bias=bias)
    assert_holds(data, matrix, dequantised(blocks))
    assert torch.equal(block_layout.unpack(data, matrix)[1][:, :56], bias)
    some, smaller = layout.some_strips(data[1], matrix, torch.tensor([2]))
    assert_holds(some[None], smaller, dequantised(blocks)[1:2, 32:48])


@every_type
def test_it_is_at_most_a_twentieth_larger_than_the_file(name):
    format = BLOCK_FORMATS[name]
    for depth in (512, 640, 704, 768, 2048, 2880):
        if depth % format.block == 0:
            assert block_matrix(2048, depth, name).nbytes <= 1.05 * format.file_bytes(2048 * depth)


@pytest.mark.parametrize("name", [name for name in BLOCK_FORMATS if name != "mxfp4"])
def test_scales_that_are_not_finite_are_refused(name):
    for which in range(1 + BLOCK_FORMATS[name].has_minimum):
        for bad in (np.nan, -np.inf):
            scales = np.ones((1, 16, 256 // BLOCK_FORMATS[name].block, 1 + BLOCK_FORMATS[name].has_minimum), np.float16)
            scales[0, 5, -1, which] = bad
            with pytest.raises(ValueError, match=f"w: a {name} block's scale is a NaN or an infinity"):
                packed(with_scales(drawn(name, 1, 16, 256), scales))


def test_mxfp4_exponents_are_kept_or_refused():
    def with_exponents(*row):
        return with_scales(drawn("mxfp4", 1, 16, 64), np.tile(np.array(row, np.uint8)[:, None], (1, 16, 1, 1)))

    for exponent in range(256):
        with np.errstate(over="ignore"):
            assert torch.equal(with_exponents(exponent, 0).values(), dequantised(with_exponents(exponent, 0)))
    for row in ((0, 88), (39, 127), (217, 129)):
        assert_holds(*packed(with_exponents(*row)), dequantised(with_exponents(*row)))
    with pytest.raises(ValueError, match=r"w: an mxfp4 block's scale is 2\^91"):
        packed(with_exponents(218, 218))
    with pytest.raises(ValueError, match=r"w: the mxfp4 scales of one row lie 2\^89 apart"):
        packed(with_exponents(79, 168))
    for decayed, largest in ((0, 121), (38, 127), (78, 217)):
        expected = dequantised(with_exponents(decayed, largest))
        expected[..., :32] = 0
        assert_holds(*packed(with_exponents(decayed, largest)), expected)
    beside_zeros = with_exponents(127, 0)
    beside_zeros.data[..., 18:] = 0
    assert_holds(*packed(beside_zeros), dequantised(beside_zeros))


def test_blocks_that_make_no_sense_are_refused():
    data = drawn("q4_k", 1, 16, 256).data
    with pytest.raises(ValueError, match="type 'iq1_s' is not one of q8_0"):
        Blocks("iq1_s", data)
    with pytest.raises(ValueError, match="a row has 144 bytes, but q6_k has blocks of 210"):
        Blocks("q6_k", data)
    for inputs in ((range(16, 48),), (range(512),), ()):
        with pytest.raises(ValueError, match="cut at multiples of 32"):
            Blocks("q4_k", data, inputs)
    with pytest.raises(ValueError, match="w, in q4_k with 256 inputs, does not fit"):
        pack_blocks("w", [Blocks("q4_k", data)], block_matrix(16, 256, "q4_0"))
