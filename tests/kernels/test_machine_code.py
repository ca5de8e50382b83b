"""What the shipped assembly holds, and what it executes at the shapes that it is tuned for."""

import re

import pytest

from vllm_rdna_moe import cards
from vllm_rdna_moe.core import self_check
from vllm_rdna_moe.emulator.assembly import read_kernels
from vllm_rdna_moe.families.moe.cases import ExpertsCase
from vllm_rdna_moe.families.moe.grouped import plan_gemm
from vllm_rdna_moe.families.moe.plan import plan
from vllm_rdna_moe.families.moe.problem import Call, GemmCall, Mode
from vllm_rdna_moe.measure.kernels.launch_cost import innermost_loops
from vllm_rdna_moe.runtime import assembly
from vllm_rdna_moe.toolchain import compiler
from vllm_rdna_moe.weights.activation import activation
from vllm_rdna_moe.weights.parts import Part, shape_of_stacks
from vllm_rdna_moe.weights.shapes import PRESETS, layer_shape

W4A16, W4A8 = Mode(), Mode(int8="always")
MODES = [W4A16, Mode(fp32_accum=False), W4A8, Mode(fp32_accum=False, int8="always")]
MODE_NAMES = ["w4a16", "w4a16-cas", "w4a8", "w4a8-cas"]


def modules(target, mode, name="qwen3-30b", group=128, zeros=False, dtype="fp16"):
    preset, target = PRESETS[name], cards.radeon(target)
    shape = layer_shape(preset.hidden, preset.intermediate, activation(preset.activation), (group,) * 2, (zeros,) * 2)
    call = Call(1, preset.top_k, preset.experts, preset.global_experts, dtype)
    return compiler.in_parallel(assembly, self_check.kernels(ExpertsCase(shape, call, mode), target), target)


def gemm_modules(target, mode):
    target = cards.radeon(target)
    calls = [GemmCall(rows, 768, 2048, 128, 128, 1, rows + 896, 8) for rows in (8, 16_384)]
    return compiler.in_parallel(assembly, [k for call in calls for k in plan_gemm(call, mode, target).kernels], target)


def assert_no_spills(found):
    for kernel, text in found.items():
        info = read_kernels(text)[kernel.name]
        assert (info.spills, info.scratch_bytes) == (0, 0), kernel


@pytest.mark.parametrize("mode", MODES, ids=MODE_NAMES)
def test_dots_epilogues_and_spills_on_gfx1030(mode):
    found = modules("gfx1030", mode) | gemm_modules("gfx1030", mode)
    assert_no_spills(found)
    dot = "v_dot2" if mode.int8 == "never" else "v_dot4"
    for kernel, text in found.items():
        in_loops = [line for line, loop in zip(text.splitlines(), innermost_loops(text), strict=True) if loop]
        if kernel.name.endswith("_grouped"):
            copies = 2 if ".peeled = true" in kernel.type else 1  # The last chunk has its own.
            assert copies * sum(dot in line for line in in_loops) == text.count(dot) > 0
        elif kernel.name.endswith("_decode"):
            assert ("v_fma_mix" if (kernel.name, dot) == ("down_decode", "v_dot2") else dot) in text
        adds_by_cas = not mode.fp32_accum and kernel.name.startswith(("down", "gemm"))
        assert set(re.findall(r"\w+_(?:cmpswap|cmpst)\w*", text)) == (
            {"global_atomic_cmpswap_x2"} if adds_by_cas else set()
        )


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
@pytest.mark.parametrize(("mode", "wmma"), [(W4A16, "v_wmma_f32_16x16x16_f16"), (W4A8, "v_wmma_i32_16x16x16_iu8")])
def test_newer_cards_decode_on_dots_and_prefill_on_wmma(target, mode, wmma):
    found = modules(target, mode)
    assert_no_spills(found)
    assert {kernel.name for kernel, text in found.items() if wmma in text} == {"gate_up_grouped", "down_grouped"}
    assert all(re.search(r"v_(dual_)?dot[24]", text) for kernel, text in found.items() if "up_decode" in kernel.name)


@pytest.mark.parametrize(
    "target", ["gfx1102", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gfx1036", "gfx1150"))]
)
def test_no_spills_on_a_sample_of_other_targets(target):
    """These have fewer registers, or other opcodes."""
    assert_no_spills(modules(target, W4A16, "flash-next-ep4", group=32, zeros=True, dtype="bf16"))


@pytest.mark.slow
@pytest.mark.parametrize("target", cards.RADEONS)
@pytest.mark.parametrize("mode", [W4A16, MODES[3]], ids=["w4a16", "w4a8-cas"])
def test_no_spills_on_any_target(target, mode):
    assert_no_spills(modules(target, mode, group=32, zeros=True))


@pytest.mark.slow
@pytest.mark.parametrize("target", cards.EMULATED)
@pytest.mark.parametrize("name", PRESETS)
def test_no_spills_at_any_preset(target, name):
    assert_no_spills(modules(target, W4A16, name) | modules(target, MODES[1], name, group=32, zeros=True))


@pytest.mark.parametrize(
    ("name", "gate_up", "down", "tokens"),
    [
        ("flash-next-ep4", "iq3_xxs", "iq4_nl", 3),
        pytest.param("qwen3-30b", "q4_k", "q4_k", 8, marks=pytest.mark.slow),
        pytest.param("qwen3.6-35b", "q2_k", "q6_k", 2048, marks=pytest.mark.slow),
        pytest.param("gemma-4-26b", "q5_k", "q8_0", 2048, marks=pytest.mark.slow),
    ],
)
def test_no_spills_where_the_types_of_gguf_need_most_registers(name, gate_up, down, tokens):
    preset = PRESETS[name]
    gate = Part.whole(gate_up, preset.intermediate, preset.hidden)
    shape = shape_of_stacks(
        gate, gate, Part.whole(down, preset.hidden, preset.intermediate), activation(preset.activation)
    )
    call = Call(tokens, preset.top_k, preset.global_experts, preset.global_experts, "bf16")
    assert_no_spills(compiler.in_parallel(assembly, plan(shape, call, W4A16, cards.V620).kernels, cards.V620))


def test_the_8_row_tile_keeps_most_of_a_chunk_in_flight():
    found = {kernel: text for kernel, text in modules("gfx1030", W4A16).items() if ".peeled = true" in kernel.type}
    assert len(found) == 2
    for text in found.values():
        lines = list(zip(text.splitlines(), innermost_loops(text), strict=True))
        main = {loop for line, loop in lines if loop and "v_dot2" in line}
        left = [int(count) for line, loop in lines if loop in main for count in re.findall(r"vmcnt\((\d+)\)", line)]
        assert min(left) >= 6  # Of the 11 or 12 loads of a chunk.
