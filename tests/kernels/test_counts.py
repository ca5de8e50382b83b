"""The counts that the docs headline, on gfx1030, at the models' own matrices.

Prefill has fewer experts than the model, each with the rows that it gets at 2,048 tokens.
"""

import functools

import pytest
import torch

from vllm_rdna_moe import fused_experts, pack_experts
from vllm_rdna_moe.families.moe.packing import pack_stacks
from vllm_rdna_moe.reference import synthetic
from vllm_rdna_moe.runtime import emulation
from vllm_rdna_moe.weights.activation import activation
from vllm_rdna_moe.weights.formats import BLOCK_FORMATS
from vllm_rdna_moe.weights.shapes import PRESETS

pytest.importorskip("ziglang")


class MissesGoal(AssertionError):
    """The one way in which a known failure may fail."""


PLAIN, COMMUNITY = {"group_size": 128}, {"group_size": 32, "zeros": True}
EXACT_WEIGHTS = pytest.mark.xfail(
    strict=True, raises=MissesGoal, reason="keeping weights exact under zero points costs 1 in 32"
)


def lane_instructions(launches):
    assert not any(launch.info.spills for launch in launches)
    return 32 * sum(launch.counts.valu for launch in launches)


def weight_bytes(launches):
    regions = (region for launch in launches for region in launch.counts.regions.items())
    return sum(traffic.bytes_loaded for name, traffic in regions if name == "weights")


def layer_counts(name, experts, tokens, top_k, int8=False, **options):
    """Return the launches, the instructions for each routed weight, and the reads of each stored byte."""
    preset = PRESETS[name]
    weights = synthetic.weights(experts, preset.hidden, preset.intermediate, **options)
    x, routing = synthetic.activations(tokens, preset.hidden), synthetic.routing(tokens, top_k, experts)
    with emulation() as launches:
        fused_experts(x, pack_experts(**weights.arguments()), *routing, fp32_accum=True, int8_activations=int8)
    parts = {key: value for key, value in weights.arguments().items() if isinstance(value, torch.Tensor)}
    stored = sum(value.nbytes / (2 if key.endswith("zeros") else 1) for key, value in parts.items())
    routed = tokens * top_k * 3 * preset.hidden * preset.intermediate
    return launches, lane_instructions(launches) / routed, weight_bytes(launches) / stored


@pytest.mark.parametrize("name", ["flash-next-ep4", "qwen3-30b", "qwen3.6-35b"])
@pytest.mark.parametrize(("options", "most"), [(PLAIN, 2.1), (COMMUNITY, 2.4)], ids=["plain", "community"])
def test_decode(name, options, most):
    top_k = PRESETS[name].top_k
    launches, valu, reads = layer_counts(name, top_k, 1, top_k, **options)
    assert len(launches) == 2 and all(launch.counts.regions["weights"].workgroups >= 128 for launch in launches)
    assert valu <= most and reads <= 1.02


@functools.cache
def dot_share(int8, **options):
    _, valu, _ = layer_counts("qwen3-30b", 2, 2 * 128, 1, int8, **options)
    return (0.25 if int8 else 0.5) / valu


@pytest.mark.parametrize(
    ("int8", "options", "least"),
    [
        pytest.param(False, PLAIN, 0.861, id="w4a16"),
        pytest.param(False, COMMUNITY, 0.827, id="w4a16-community"),
        pytest.param(True, PLAIN, 0.775, id="w4a8"),
        pytest.param(True, COMMUNITY, 0.656, id="w4a8-community"),
    ],
)
def test_prefill(int8, options, least):
    assert dot_share(int8, **options) >= least


@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_16_bit_experts(format):
    launches, _, reads = layer_counts("qwen3-30b", 2, 1, 2, format=format)
    assert len(launches) == 2 and reads <= 1.02
    assert dot_share(False, format=format) >= 0.80


@EXACT_WEIGHTS
def test_the_goal_for_prefill_under_zero_points():
    share, goal = dot_share(False, **COMMUNITY), 0.854
    assert share >= goal * 31 / 32, "it misses its goal by more than exact weights cost"
    if share < goal:
        raise MissesGoal(f"{share:.3f}")


def block_counts(format, top_k, ids):
    """The same for Qwen3-30B's experts in one of GGUF's types, and in bf16 as its files run."""
    preset, experts = PRESETS["qwen3-30b"], int(ids.max()) + 1
    gate = synthetic.blocks(format, (1, preset.intermediate, preset.hidden))
    down = synthetic.blocks(format, (1, preset.hidden, preset.intermediate))
    packed = pack_stacks(gate, gate, down, activation("silu"), "cpu").map(lambda rows: rows.repeat(experts, 1))
    x, ids = synthetic.activations(len(ids) // top_k, preset.hidden, torch.bfloat16), ids.view(-1, top_k).int()
    with emulation() as launches:
        fused_experts(x, packed, torch.ones(ids.shape), ids, fp32_accum=True)
    routed, stored = ids.numel() * 3 * preset.hidden * preset.intermediate, experts * 3 * gate.data.nbytes
    return launches, lane_instructions(launches) / routed, weight_bytes(launches) / stored


def types_of_gguf(*quick):
    slow = pytest.mark.slow
    return pytest.mark.parametrize("format", [pytest.param(n, marks=() if n in quick else slow) for n in BLOCK_FORMATS])


@types_of_gguf("q4_k", "iq2_xs")
def test_decode_in_the_types_of_gguf(format):
    launches, valu, reads = block_counts(format, 8, torch.arange(8))
    assert len(launches) == 2 and valu <= (4.5 if BLOCK_FORMATS[format].sign_bits else 3.5) and reads <= 1.05
    for launch in launches:  # A wave has one segment. After any codebook, its loads must all be on their way together.
        code = "\n".join(line.text for line in launch.counts.lines)
        code = code.partition("s_barrier")[2] if BLOCK_FORMATS[format].codebook else code
        assert "vmcnt" not in code[code.index("global_load_dwordx4") : code.rindex("global_load_dwordx4")]


@types_of_gguf("q2_k")
def test_prefill_in_the_types_of_gguf(format):
    rows = torch.tensor([114, 124, 131, 141])  # What an expert gets at 2,048 tokens, with tiles as often part-filled.
    _, valu, _ = block_counts(format, 1, torch.arange(4).repeat_interleave(rows))
    print(f"\n{format}: dot share {0.5 / valu:.3f}")
    assert 0.5 / valu >= 0.75


@pytest.mark.xfail(strict=True, raises=MissesGoal, reason="minimums, and unpacking for tiles that are part-filled")
@pytest.mark.parametrize(
    ("format", "rows", "limit"),
    [
        pytest.param("q2_k", [55, 62, 65, 74], 0.72, id="q2_k-256-experts"),
        pytest.param("q2_k", [33, 38, 42, 47], 0.68, id="q2_k-512-experts"),
        pytest.param("q5_k", [33, 38, 42, 47], 0.71, id="q5_k-512-experts", marks=pytest.mark.slow),
        pytest.param("q6_k", [33, 38, 42, 47], 0.71, id="q6_k-512-experts", marks=pytest.mark.slow),
    ],
)
def test_the_goal_for_gguf_with_the_rows_that_one_of_many_experts_gets(format, rows, limit):
    _, valu, _ = block_counts(format, 1, torch.arange(4).repeat_interleave(torch.tensor(rows)))
    print(f"\n{format}: dot share {0.5 / valu:.3f}")
    assert 0.5 / valu >= limit
    if 0.5 / valu < 0.75:
        raise MissesGoal(f"{0.5 / valu:.3f}")
