"""`rdna-moe cost`."""

import json
import re
from pathlib import Path

import pytest

from tests.measure.command import invoke
from vllm_rdna_moe import cards, emulator
from vllm_rdna_moe.cli.cost import cost
from vllm_rdna_moe.core.family import ARMS
from vllm_rdna_moe.families.moe import workload
from vllm_rdna_moe.families.moe.op import run_experts
from vllm_rdna_moe.measure.kernels import launch_cost
from vllm_rdna_moe.measure.kernels.cost import FORMAT
from vllm_rdna_moe.runtime import assembly

pytest.importorskip("ziglang")
pytestmark = pytest.mark.usefixtures("tiny_presets")
TINY_WEIGHTS = 3 * 256 * 128


def counted(*arguments):
    outcome = invoke(cost, "--json", *arguments)
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)


def executed(found, prefix):
    return sum(count for opcode, count in found["opcodes"].items() if opcode.startswith(prefix))


def test_one_token_of_a_real_model():
    found = counted("--model", "qwen3-30b", "--tokens", 1)
    weights = 8 * 3 * 2048 * 768
    released = FORMAT.load(Path(__file__).with_name("samples") / "cost-v1.json")
    for then, now in (
        (released, found),
        (released["layer"], found["layer"]),
        (released["per_launch"][0], found["per_launch"][0]),
    ):
        assert then.keys() <= now.keys()
    assert (found["format"], found["version"], found["launches"], found["pairs"]) == ("rdna-moe cost", 1, 2, 8)
    assert found["valu_per_weight"] == found["valu_per_touched_weight"] == executed(found, "v_") * 32 / weights
    assert found["dots_per_lds"] == executed(found, "v_dot") / executed(found, "ds_")
    assert 1 <= found["weight_reads"] < 1.1 and found["wide_load_line_use"] == 1
    floor = weights * (1 / 2 + 2 / 128) / 506e3 + 2 * 2.84
    assert floor <= found["v620_lower_bound_us"] < 1.1 * floor
    assert found["v620_estimate_us"] == pytest.approx(weights * (1 / 2 + 2 / 128) / 441e3 + 2 * 5, rel=0.02)


@pytest.mark.parametrize(("int8", "dot", "weights_a_lane"), [([], "v_dot2", 2), (["--int8"], "v_dot4", 4)])
@pytest.mark.parametrize("how", [[], ["--gemm-ops"]])
def test_prefill_is_counted_against_the_unpadded_problem(int8, dot, weights_a_lane, how):
    found = counted("--model", "tiny-ep", "--tokens", 20, *int8, *how)
    assert found["experts_touched"] == 4 < found["pairs"] < 40
    needed = found["pairs"] * TINY_WEIGHTS / weights_a_lane / 32
    assert needed <= executed(found, dot)
    assert found["dot_share"] == pytest.approx(needed / executed(found, "v_"))
    assert found["valu_per_touched_weight"] == pytest.approx(executed(found, "v_") * 32 / (4 * TINY_WEIGHTS))
    assert found["weight_reads"] >= 1 and found["wmma_padding"] is None
    assert found["scratch_bytes"] >= found["pairs"] * 128


def test_a_gguf_type_is_counted_against_the_files_bytes():
    experts = counted("--model", "tiny", "--format", "Q4_K")  # Rows of 128 inputs fall back to Q5_0.
    file_bytes = 2 * (2 * 128 * 144 + 256 * 4 * 22)
    loaded = sum(launch["weight_bytes_loaded"] for launch in experts["per_launch"])
    assert experts["weight_reads"] == pytest.approx(loaded / file_bytes)
    assert experts["weight_memory"] == pytest.approx((2 * 128 * 148 + 256 * 4 * 22) / (file_bytes / 2))
    dense = invoke(cost, "--op", "linear", "--shape", "48,256", "--format", "mxfp4_moe").stdout
    assert "GGUF's MXFP4" in dense and re.search(r"weight_memory +1\.000", dense)


def test_the_target_and_the_prefill_path_are_chosen():
    common = ("--model", "tiny", "--tokens", 20, "--target", "GFX1100")
    matrix, dot = counted(*common), counted(*common, "--prefill", "dot")
    needed = 40 * TINY_WEIGHTS / 16**3
    assert matrix["wmma_padding"] == pytest.approx(1 - needed / executed(matrix, "v_wmma"))
    assert matrix["valu_per_useful_wmma"] == pytest.approx(matrix["valu"] / needed)
    assert matrix["dot_share"] is matrix["v620_lower_bound_us"] is matrix["v620_estimate_us"] is None
    assert dot["wmma_padding"] is None
    assert dot["dot_share"] > 0


def test_the_format_and_the_epilogue_are_chosen():
    found = counted("--model", "tiny", "--cas", "--dtype", "bf16", "--zero-points", "--tp", 2, "--routing", "skewed")
    assert found["per_launch"][-1]["cas_attempts"] >= 2 * 256 / 4
    assert found["layer"] | {"intermediate": 64, "w2_group": 64, "dtype": "bfloat16"} == found["layer"]
    assert found["row_error"] > 1e-3


@pytest.mark.parametrize(
    ("format", "nbytes"),
    [("int8", 1 + 2 / 128), ("fp8", 1 + 4 / 128**2), ("mxfp4", 1 / 2 + 1 / 32), ("nvfp4", 1 / 2 + 1 / 16), ("bf16", 2)],
)
def test_each_format_is_counted_against_its_own_size(format, nbytes):
    found = counted("--model", "tiny", "--format", format.upper())
    loaded = sum(launch["weight_bytes_loaded"] for launch in found["per_launch"])
    assert found["weight_reads"] == pytest.approx(loaded / (2 * TINY_WEIGHTS * nbytes))
    assert found["kernels"] == format.upper() and found["weight_reads"] >= 1


def test_a_dense_layer_is_counted_by_the_weight_whatever_its_rows():
    one, four = counted("--op", "linear", "--shape", "512,1024", "--format", "fp16", "--tokens", "1,4")
    for found in (one, four):
        assert found["valu_per_weight"] == executed(found, "v_") * 32 / (512 * 1024)
        assert found["weight_reads"] == 1 and found["layer"]["outputs"] == 512
    assert four["valu_per_weight"] >= 4 / 2 > one["valu_per_weight"]


@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_the_16_bit_gemm_is_mostly_dots(format):
    found = counted("--op", "linear", "--shape", "1024,2048", "--format", format, "--tokens", 288)
    assert (found["launches"], found["spills"], found["main_loop_bank_conflicts"]) == (2, 0, 0)
    assert found["dot_share"] >= 0.82


@pytest.mark.parametrize(
    ("style", "dense"), [(None, 8), ("_WITH_GATED_SHARED_EXPERT", 8 + 3 * 128 + 1), ("_LIKE_GLM", 8 + 3 * 128)]
)
def test_a_block_is_three_launches_and_its_dense_weights_count(monkeypatch, style, dense):
    if style:
        monkeypatch.setattr(workload, style, ("tiny-ep",))
    found = counted("--op", "block", "--model", "tiny-ep")
    assert found["launches"] == 3 and found["weight_reads"] >= 1
    assert found["valu_per_weight"] == executed(found, "v_") * 32 / (found["pairs"] * TINY_WEIGHTS + dense * 256)


def test_every_op_has_the_same_keys():
    arguments = {"experts": ("--model", "tiny"), "block": ("--model", "tiny"), "linear": ("--shape", "64x256")}
    assert len({frozenset(counted("--op", op, *rest)) for op, rest in arguments.items()}) == 1


def test_several_sizes_give_a_list_of_what_each_gives():
    assert counted("--model", "tiny", "--tokens", "2, 1") == [counted("--model", "tiny", "--tokens", n) for n in (1, 2)]
    assert invoke(cost, "--model", "tiny", "--tokens", "1,2").stdout.count("not timed") == 2


def test_the_text_says_that_nothing_is_timed():
    text = invoke(cost, "--model", "tiny").stdout
    assert text.startswith("Counted on the emulator as gfx1030, not timed")
    assert re.search(r"v620_lower_bound_us +[\d.]+ +a bound.*\nv620_estimate_us +[\d.]+ +an estimate", text)
    assert re.search(r"^launches +2$", text, re.MULTILINE)


def test_a_wrong_layer_has_no_cost(monkeypatch):
    monkeypatch.setattr(
        "vllm_rdna_moe.families.moe.workload.run_experts",
        lambda *arguments, run=run_experts: run(*arguments) * 1.01,
    )
    outcome = invoke(cost, "--model", "tiny")
    assert "output is wrong" in str(outcome.exception) and not outcome.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokens", "0"], "from 1 to 65536"),
        (["--heads", "8"], "--heads does not apply to --op experts"),
        (["--op", "norm"], "'norm' is not one of experts"),
        (["--format", "fp16", "--zero-points"], "--zero-points does not apply to fp16"),
        (["--format", "mxfp4", "--group", "64"], "--group does not apply to mxfp4"),
        (["--format", "fp8", "--zero-points"], "--zero-points does not apply to fp8"),
        (["--format", "int8", "--int8"], "--int8 does not apply to qwen3-30b int8"),
        (["--op", "linear", "--shape", "5120"], "such as 5120,2048"),
        (["--op", "linear", "--shape", "64,100"], "--shape 64,100: it has 100 inputs"),
        (["--op", "linear", "--shape", "64,288", "--format", "q4_k"], "a row of q4_k has a multiple of 256"),
        (["--format", "q4_k", "--int8"], "--int8 does not apply to qwen3-30b q4_k"),
        (["--format", "q4_k", "--group", "64"], "--group does not apply to q4_k"),
        (["--op", "linear", "--cas"], "--cas does not apply"),
        (["--op", "linear", "--model", "tiny"], "--model does not apply to --op linear"),
        (["--op", "block", "--gemm-ops"], "--gemm-ops does not apply to --op block"),
        (["--target", "gfx942"], "not one of gfx1030"),
        (["--prefill", "matrix"], "gfx1030 has no matrix instructions"),
        (["--gemm-ops", "--model", "gemma-4-26b"], "whole groups"),
    ],
)
def test_a_bad_option_is_named(arguments, message):
    outcome = invoke(cost, *arguments)
    assert outcome.exit_code == 2 and message in outcome.output


@pytest.mark.parametrize(("target", "arm"), [("gfx1030", "w4a16"), ("gfx1100", "w4a16-matrix")])
def test_waves_never_exceed_the_compilers_occupancy(target, arm):
    target = cards.radeon(target)
    (plan,) = workload.Experts.of("tiny").plans(20, "uniform", ARMS[arm], target)
    for kernel in set(plan.kernels):
        text = assembly(kernel, target)
        waves = launch_cost.waves_per_simd(emulator.Program(text).kernels[kernel.name], kernel.threads, target)
        occupancy = int(re.search(r"; Occupancy: (\d+)", text)[1])
        assert occupancy - kernel.threads / 32 / 4 <= waves <= occupancy  # Less at most one workgroup.


def test_lines_are_placed_in_their_innermost_loop():
    placed = [
        (None, "; %bb.0:"),
        ("BB0_1", ".LBB0_1:      ; =>This Loop Header: Depth=1"),
        ("BB0_1", "              ;     Child Loop BB0_2 Depth 2"),
        (None, ".LBB0_2:      ;   Parent Loop BB0_1 Depth=1"),
        ("BB0_2", "              ; =>  This Inner Loop Header: Depth=2"),
        ("BB0_2", "\tds_read_b128 v[0:3], v4"),
        ("BB0_1", "; %bb.3:      ;   in Loop: Header=BB0_1 Depth=1"),
        (None, ".LBB0_4:"),
    ]
    assert launch_cost.innermost_loops("\n".join(line for _, line in placed)) == [loop for loop, _ in placed]


def test_a_hyper_connection_reads_its_weights_once_for_a_step_with_drafts():
    found = counted("--op", "hyper_connections", "--shape", "256,32", "--tokens", 3)
    padded = (48 + 32 * 2) / (36 + 32)  # `down` has 48 outputs, and a segment of `up` is 64 k.
    assert found["launches"] == 2 and 1 <= found["weight_reads"] <= padded + 1e-6
