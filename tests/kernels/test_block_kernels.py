"""GGUF's types in the GEMV and the GEMM, weight by weight against the `gguf` package's values."""

import numpy as np
import pytest
import torch

from tests.kernels.gguf_blocks import dequantised, drawn, extreme, with_scales
from tests.kernels.places import GPU, NEWER, TRUNCATING, Place
from vllm_rdna_moe import reference
from vllm_rdna_moe.core.checks import TYPE_NAMES
from vllm_rdna_moe.core.execute import execute
from vllm_rdna_moe.core.packing import pack_blocks
from vllm_rdna_moe.core.tiles import Gemv, grouped_tiles
from vllm_rdna_moe.families.linear.op import bind
from vllm_rdna_moe.families.linear.plan import plan_linear_variant
from vllm_rdna_moe.families.linear.tiles import LinearCall, Slabs
from vllm_rdna_moe.reference import synthetic
from vllm_rdna_moe.runtime import device_for
from vllm_rdna_moe.weights.blocks import Blocks
from vllm_rdna_moe.weights.formats import BLOCK_FORMATS
from vllm_rdna_moe.weights.shapes import DenseShape, block_matrix

COLUMNS, DEPTH = 24, 512
GEMVS = {
    "row": Gemv(encoding="ActFp16", column_sets=1, segment=256, k_waves=2),
    "row-fp32": Gemv(encoding="ActFp32", column_sets=1, segment=256),
    "slab": Gemv(encoding="ActFp16", column_sets=1, segment=256, rows=4, batch=4, team=4),
    "slab-fp32": Gemv(encoding="ActScaledFp32", column_sets=1, segment=128, rows=4, batch=2),
}
ROWS_PER_EXPERT = {"tall": 64, "short": 1}
places = pytest.mark.parametrize("place", [TRUNCATING, GPU[0]])


def some_slow(*pairs):
    """Every type on every path. Only one row, and these pairs of types and a path, are in the default run."""
    quick = {(name, path) for names, path in pairs for name in names.split()}
    return [
        pytest.param(name, path, marks=() if path == "row" or (name, path) in quick else pytest.mark.slow)
        for name in BLOCK_FORMATS
        for path in (*GEMVS, *ROWS_PER_EXPERT)
    ]


def multiply(place, path, x, *parts):
    """Return x times the weights in fp32, and the weights in fp64."""
    weights = torch.stack([dequantised(part)[0] for part in parts], dim=1).flatten(0, 1).double()
    matrix = block_matrix(*weights.shape, *(part.format for part in parts), inputs=parts[0].inputs)
    data = pack_blocks("w", [part.to(place.device) for part in parts], matrix)[0]
    call = LinearCall(rows=len(x), dtype=TYPE_NAMES[x.dtype], fp32_output=True)
    with place.running():
        y = torch.empty(len(x), len(weights), device=place.device)
        if path in GEMVS:
            tile = Slabs(GEMVS[path])
        else:
            tile = grouped_tiles([matrix], device_for(y.device).target, rows_per_expert=ROWS_PER_EXPERT[path])
        plan = plan_linear_variant(DenseShape.of(*weights.shape, matrix), call, (tile,))
        execute(plan, y.device, bind(x.to(place.device), data, None, y))
    return y.cpu().double(), weights


def assert_close(place, path, x, *parts):
    """Hold each result to a few roundings of its own products, which no cancellation may hide behind."""
    y, weights = multiply(place, path, x, *parts)
    assert ((y - x.double() @ weights.T).abs() <= 2e-5 * x.double().abs() @ weights.abs().T + 2.0**-140).all()
    return reference.row_errors(y, x.double() @ weights.T).max()


def with_weights_of_zero(name):
    """Where a minimum is a whole number of scales, some weights are exactly zero, though their codes are not."""
    blocks, format = drawn(name, 1, COLUMNS, DEPTH), BLOCK_FORMATS[name]
    if not format.has_minimum:
        return blocks
    scales = np.float16([3 * 2.0**-10, (2 if format.sub_bits else -7) * 3 * 2.0**-10])
    return with_scales(blocks, np.tile(scales, (1, COLUMNS, DEPTH // format.block, 1)))


@places
@pytest.mark.parametrize(
    ("name", "path"),
    some_slow(
        ("q8_0 q4_k q6_k q2_k q5_1 mxfp4 iq4_xs iq3_xxs", "tall"),
        ("q5_k iq2_s", "short"),
        ("q4_k q2_k", "slab"),
        ("q4_1", "slab-fp32"),
        ("q5_k", "row-fp32"),
    ),
)
def test_every_weight_and_one_huge_input(place, name, path):
    dtype = torch.bfloat16 if path == "slab-fp32" else torch.float16
    one_hot, x = torch.eye(DEPTH, dtype=dtype), synthetic.activations(37, DEPTH, dtype)
    y, weights = multiply(place, path, one_hot, extreme(name, 1, COLUMNS, DEPTH))
    # Sums of several rows are rescaled from group to group. A single row's are not.
    torch.testing.assert_close(y.T, weights, rtol=2.0**-23 if path.startswith("row") else 1e-5, atol=0)
    assert_close(place, path, x, extreme(name, 1, COLUMNS, DEPTH, seed=1))
    assert assert_close(place, path, x, drawn(name, 1, COLUMNS, DEPTH)) <= 2e-5
    beside_huge = (x.sign() / 128).where(one_hot[::14] == 0, 60_000)
    assert_close(place, path, beside_huge, with_weights_of_zero(name))


@places
@pytest.mark.parametrize("path", ["row", "tall"])
def test_mxfp4_with_dead_blocks_and_rows(place, path):
    blocks = drawn("mxfp4", 1, COLUMNS, DEPTH)
    each = blocks.data.unflatten(-1, (-1, BLOCK_FORMATS["mxfp4"].nbytes))
    each[:, :, ::3, 0] = torch.tensor([0, 1, 20, 33, 40, 0])  # Decayed: only the exponent is small.
    each[:, :, 1] = 0
    each[:, 5] = 0
    assert_close(place, path, synthetic.activations(37, DEPTH), blocks)


@places
@pytest.mark.parametrize(
    ("even", "odd", "path"),
    [
        ("q4_k", "q6_k", "row"),
        ("iq2_xxs", "iq4_xs", "row"),
        ("q5_1", "q2_k", "tall"),
        *(pytest.param("iq3_s", "q2_k", path, marks=pytest.mark.slow) for path in (*GEMVS, *ROWS_PER_EXPERT)),
    ],
)
def test_even_and_odd_columns_of_two_types_with_cut_blocks(place, even, odd, path):
    inputs = range(416, 768), range(64, 128)
    parts = [Blocks(name, extreme(name, 1, 12, 768).data, inputs) for name in (even, odd)]
    assert_close(place, path, synthetic.activations(5, 416), *parts)


@pytest.mark.parametrize("place", NEWER)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "q2_k" else pytest.mark.slow) for name in BLOCK_FORMATS]
)
def test_the_matrix_unit(place, name):
    assert_close(place, "tall", synthetic.activations(70, DEPTH), extreme(name, 1, COLUMNS, DEPTH))


@pytest.mark.parametrize(("name", "paths"), [("q4_k", ("tall", "short")), ("q4_k", ("slab",))], ids=["gemm", "gemv"])
def test_a_row_has_the_same_bits_in_any_company(name, paths):
    place, blocks = Place("gfx1030", truncating_dot=True), drawn(name, 1, COLUMNS, DEPTH)
    x = synthetic.activations(37, DEPTH)
    among_others, _ = multiply(place, paths[0], x, blocks)
    alone, _ = multiply(place, paths[-1], x[35:36], blocks)
    assert torch.equal(among_others[35:36], alone)
