"""`rdna-moe bench`, with real kernels on the emulator and a mock clock."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.measure.command import invoke
from vllm_rdna_moe.cli.bench import bench
from vllm_rdna_moe.core.family import copy_count
from vllm_rdna_moe.families.moe import workload
from vllm_rdna_moe.families.moe.op import run_experts
from vllm_rdna_moe.measure.kernels import baselines, ceilings, results, timing
from vllm_rdna_moe.measure.kernels.bench import POOL_BYTES
from vllm_rdna_moe.runtime import emulation

CPU = torch.device("cpu")
on_the_emulator = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")


@pytest.fixture
def no_vllm(monkeypatch):
    monkeypatch.delitem(sys.modules, f"{baselines.__name__}.moe", raising=False)
    monkeypatch.setitem(sys.modules, "vllm", None)


def run(tmp_path, *arguments):
    path = tmp_path / "new folder" / "out.json"
    return invoke(bench, "--model", "tiny-ep", "--routing", "uniform", *arguments, "-o", path), path


@on_the_emulator
def test_a_whole_run_without_vllm(pretend_gpu, no_vllm, tmp_path):
    with emulation() as trace:
        outcome, path = run(tmp_path, "--model", "TINY", "--tokens", "20, 1", "--routing", "skewed")
    assert outcome.exit_code == 0, outcome.output
    found = results.FORMAT.load(path)
    assert found.complete and found.device == "emulated gfx1030"
    assert len(found.cells) == 2 * 2 * 2 * 5 and len(found.timed()) == 2 * 2 * 2 * 4
    for cell in found.timed().values():
        assert cell.samples_us == [round(600 / cell.calls, 3)] * 9
        assert cell.scratch_bytes == 2000
        assert (cell.row_error > 2e-3) == cell.arm.startswith("w4a8")
    one_token = found.timed()["tiny", "uniform", 1, "w4a16"]
    assert (one_token.calls, one_token.operations) == (4, 2 * 2 * 3 * 256 * 128)
    assert one_token.weight_bytes == 2 * (3 * 256 * 128 // 2 + 2 * 768)
    assert any(launch.counts.cas_attempts for launch in trace)

    assert "triton (tiny-ep, tiny; tokens 1, 20): vllm is not installed" in outcome.stdout
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert invoke(bench, "--show", path).stdout == outcome.stdout


@on_the_emulator
def test_both_read_patterns_are_shown(pretend_gpu):
    lines = invoke(bench, "--read-patterns").stdout.splitlines()
    rate = f"{ceilings.READ_BYTES / (600 / 4) / 1e3:.0f}"  # Four launches a replay.
    assert [(line.split()[0], line.split()[-1]) for line in lines[2:4]] == [("whole", rate), ("every", rate)]


@on_the_emulator
def test_a_dense_layer_is_timed_beside_torch(pretend_gpu, no_vllm, tmp_path):
    chosen = ("--op", "linear", "--shape", "64,256", "--format", "fp16,int4", "--tokens", 1)
    outcome = invoke(bench, *chosen, "-o", tmp_path / "out.json")
    assert outcome.exit_code == 0, outcome.output
    found = results.FORMAT.load(tmp_path / "out.json")
    assert {(cell.model, cell.arm): cell.weight_bytes for cell in found.timed().values()} == {
        ("64x256 fp16", "ours"): 64 * 256 * 2,
        ("64x256 fp16", "torch"): 64 * 256 * 2,
        ("64x256 int4", "ours"): 64 * (128 + 2 * 2),
    }
    assert "ours vs fastest peer" in outcome.stdout and "exllama (64x256 int4; tokens 1): vllm is not" in outcome.stdout


@on_the_emulator
def test_a_gguf_type_is_timed_beside_int4_and_a_peer_says_why_it_is_not(pretend_gpu, tmp_path):
    outcome, path = run(tmp_path, "--format", "int4,q4_k", "--tokens", 1, "--arms", "w4a16,ours,triton")
    assert outcome.exit_code == 0, outcome.output
    timed = results.FORMAT.load(path).timed().values()
    assert {("tiny-ep", "w4a16"), ("tiny-ep q4_k", "ours")} <= {(cell.model, cell.arm) for cell in timed}
    assert "triton (tiny-ep q4_k; tokens 1): vLLM's kernels take none of GGUF's types" in outcome.stdout


@on_the_emulator
def test_attention_is_timed_beside_flash_attention(pretend_gpu, tmp_path):
    chosen = ("--op", "attention", "--context", 40, "--requests", 2, "--tokens", 1, "--arms", "ours,flash")
    outcome = invoke(bench, *chosen, "-o", tmp_path / "out.json")
    assert outcome.exit_code == 0, outcome.output
    timed = results.FORMAT.load(tmp_path / "out.json").timed().values()
    assert {cell.arm: cell.weight_bytes for cell in timed} == dict.fromkeys(("ours", "flash"), 2 * 40 * 4 * 256 * 2)


@on_the_emulator
def test_a_block_is_right_at_decode_and_at_prefill(pretend_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "_WITH_GATED_SHARED_EXPERT", ("tiny-ep",))
    outcome, path = run(tmp_path, "--op", "block", "--tokens", "1,20", "--arms", "w4a16")
    assert outcome.exit_code == 0, outcome.output
    assert [cell.row_error < 1e-3 for cell in results.FORMAT.load(path).cells] == [True, True]


@on_the_emulator
def test_a_wrong_arm_of_ours_is_not_timed_and_fails_the_run(pretend_gpu, tmp_path, monkeypatch):
    def off_with_cas(*arguments, run_experts=run_experts):
        return run_experts(*arguments) * (1 if arguments[-1].fp32_accum else 1.01)

    monkeypatch.setattr("vllm_rdna_moe.families.moe.workload.run_experts", off_with_cas)
    outcome, path = run(tmp_path, "--tokens", 1, "--arms", "w4a16,w4a16-cas,w4a16-matrix")
    assert "w4a16-cas, w4a16-matrix could not be timed" in str(outcome.exception)
    right, wrong, absent = results.FORMAT.load(path).cells
    assert right.samples_us and not wrong.samples_us
    assert "from the reference, where 3e-03 is allowed" in wrong.problem
    assert absent.problem == "this card has no matrix instructions"


@on_the_emulator
def test_a_failing_peer_is_reported_and_the_rest_go_on(pretend_gpu, no_vllm, tmp_path, monkeypatch):
    def contender(name, copies, sizes):
        def forward(call):
            if name == "marlin" and len(call.x) == 2:
                raise RuntimeError("no kernel image [/bold]\nand a long explanation")
            return copies.expected(call, slice(None)).half() * (torch.nan if name == "triton" else 1)

        return lambda call: lambda: forward(call)

    monkeypatch.setattr(baselines, "of", lambda op: SimpleNamespace(contender=contender))
    outcome, path = run(tmp_path, "--tokens", "1,2", "--arms", "w4a16,triton,marlin")
    assert outcome.exit_code == 0
    assert [key[2:] for key in results.FORMAT.load(path).timed()] == [(1, "w4a16"), (1, "marlin"), (2, "w4a16")]
    assert "marlin (tiny-ep; tokens 2): RuntimeError: no kernel image [/bold]\n" in outcome.stdout
    assert "triton (tiny-ep; tokens 1, 2): WrongOutput: a row is inf" in outcome.stdout


@on_the_emulator
def test_an_interrupted_run_keeps_its_cells(pretend_gpu, tmp_path, monkeypatch):
    def interrupted(layer, tokens, *rest, calls=workload.Experts.rotation):
        if tokens == 2:
            raise KeyboardInterrupt
        return calls(layer, tokens, *rest)

    monkeypatch.setattr(workload.Experts, "rotation", interrupted)
    outcome, path = run(tmp_path, "--tokens", "1,2", "--arms", "w4a16")
    assert outcome.exit_code != 0 and "an unfinished run" in outcome.stdout
    assert [cell.tokens for cell in results.FORMAT.load(path).cells] == [1]


@on_the_emulator
@pytest.mark.parametrize("target", ["gfx1030", "gfx1100", "gfx1201"])
def test_the_ceilings_claim_the_work_that_their_kernels_execute(pretend_gpu, target):
    with emulation(target) as trace:
        found = ceilings.measure(CPU)
    counts = {launch.kernel.name: launch.counts for launch in trace}
    us = 600 / 4
    assert found.read_gb_per_s * 1e3 * us == pytest.approx(
        counts["read_ceiling"].regions["memory"].distinct_lines * 128, rel=1e-3
    )
    assert found.float_tflops * 1e6 * us == pytest.approx(counts["dot2_ceiling"].dots * 32 * 4)
    assert found.dot4_tops * 1e6 * us == pytest.approx(counts["dot4_ceiling"].dots * 32 * 8)
    assert found.launch_us == pytest.approx(600 / sum(launch.kernel.name == "launch_ceiling" for launch in trace))


def test_graphs_take_turns_and_a_slow_one_takes_fewer(pretend_gpu):
    graphs = []
    for pretend_gpu.replay_us in (500, 60_000):
        graphs.append(timing.Graph(SimpleNamespace))
    assert timing.replay_times(graphs) == [[500] * 9, [60_000] * 3]


@pytest.mark.parametrize("routing", workload.Experts.routings)
@pytest.mark.parametrize("tokens", [1, 12, 512])
@pytest.mark.parametrize("model", ["flash-next-ep4", "mixtral-8x7b"])
def test_a_round_reads_far_more_than_a_cache_holds_and_no_expert_twice(model, tokens, routing):
    shape = workload.Experts.of(model)
    calls = shape.rotation(tokens, routing, copy_count(POOL_BYTES, shape.experts * shape.expert_bytes))
    read = [(call.copy, id_) for call in calls for id_ in call.topk_ids.unique().tolist() if id_ < shape.experts]
    assert len(read) == len(set(read)) == sum(len(call.touched) for call in calls)
    assert len(read) * shape.expert_bytes >= 4 * 128 * 2**20
    assert all(len(set(row)) == shape.top_k for call in calls for row in call.topk_ids.tolist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "qwen"], "'qwen' is not one of flash-next-ep4"),
        (["--tokens", "1,x"], "'x' is not a number from 1 to 65536"),
        (["--tokens", "65537"], "is not a number from 1 to 65536"),
        (["--tokens", ","], "the list is empty"),
        (["--arms", "fast"], "'fast' is not one of w4a16"),
        (["--group", "48"], "multiple of 32"),
        (["--tp", "3"], "TP 3 does not split flash-next-ep4"),
        (["--dtype", "float32"], "not one of float16, bfloat16"),
        (["-o", "plot.png"], "must name a JSON file"),
    ],
)
def test_a_bad_option_is_named(arguments, message):
    outcome = invoke(bench, *arguments)
    assert outcome.exit_code == 2 and message in outcome.output


@on_the_emulator
def test_without_a_gpu_it_points_to_cost():
    assert "rdna-moe cost" in str(invoke(bench).exception)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    path = tmp_path / "out.json"
    outcome = invoke(bench, "--model", "qwen3-30b", "--tokens", "1,64", "--arms", "w4a16", "-o", path)
    assert outcome.exit_code == 0, outcome.output
    cells = json.loads(path.read_text())["cells"]
    assert len(cells) == 4 and all(cell["time_us"] > 0 and cell["row_error"] < 1e-3 for cell in cells)
