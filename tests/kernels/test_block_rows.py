"""Rows of a table in GGUF's blocks, against the gguf package's values."""

import pytest
import torch

from tests.kernels.places import GPU, TRUNCATING
from vllm_rdna_moe.core import self_check
from vllm_rdna_moe.families.linear.block_rows import BlockTable, look_up_rows
from vllm_rdna_moe.reference.blocks import dequantize_blocks, random_blocks

WIDTH = 160
places = pytest.mark.parametrize("place", [TRUNCATING, GPU[0]])


@places
@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"])
def test_a_cards_rows_have_the_files_values_and_the_others_are_zero(place, format):
    table, first = BlockTable(format=format, width=WIDTH, dtype="bf16"), 320_000_000
    data = random_blocks(format, (12, WIDTH), torch.Generator().manual_seed(0))
    if format == "mxfp4":
        data[0, ::17] = torch.tensor([0, 1, 2, 128, 250])  # The least exponents give subnormal scales.
    rows = torch.tensor([[11, 0, 5], [12, -1, 5], [-first, 2**32, 3]])
    with place.running():
        found = look_up_rows(table, data.to(place.device), (rows + first).to(place.device), first).cpu()
        self_check.check(table, torch.device(place.device))
    is_held = (rows >= 0) & (rows < len(data))
    assert torch.equal(found[is_held], dequantize_blocks(format, data[rows[is_held]]).bfloat16())
    assert not found[~is_held].any()


def test_bad_input_is_refused_before_any_launch():
    with pytest.raises(ValueError, match="it is in q4_k, and the kernel takes q8_0"):
        BlockTable(format="q4_k", width=256, dtype="bf16")
    table, ids = BlockTable(format="q8_0", width=WIDTH, dtype="bf16"), torch.zeros(2, dtype=torch.int64)
    with pytest.raises(ValueError, match="data must have shape"):
        look_up_rows(table, torch.zeros(4, 90, dtype=torch.uint8), ids)
    with pytest.raises(TypeError, match="ids must be"):
        look_up_rows(table, torch.zeros(4, 170, dtype=torch.uint8), ids.int())
