"""How `rdna-moe ab` runs servers, against a fake `vllm`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from vllm_rdna_moe.measure.server.ab import design
from vllm_rdna_moe.serve import processes, server
from vllm_rdna_moe.serve.console import UserError
from vllm_rdna_moe.serve.recipe import Recipe

CARD = {"FAKE_CARD": "AMD Radeon PRO V620"}
SMALL = ("ab", "tiny.env", "--workload", "32/8", "--concurrency", "2")
TWO_ARMS = (*SMALL, "--arm", "fp32", "--arm", "cas", "--repeats", "2")


def saved(shell):
    return json.loads((shell.folder / "ab-tiny/results.json").read_text())


def report(shell):
    return (shell.folder / "ab-tiny/report.md").read_text()


def test_a_whole_run_alternates_arms_and_tells_a_difference_from_noise(shell):
    done = shell.run(*SMALL, "--arm", "fp32", "--arm", "CAS", "--arm", "stock", "--max-num-seqs", "4", **CARD)

    assert done.returncode == 0, done.stderr
    servers, arms = shell.started("server"), ["fp32", "cas", "stock"]
    assert [each["arm"] for each in servers] == [*arms, *reversed(arms), *arms]
    assert servers[0]["argv"][:6] == ["serve", "org/tiny", "--max-num-seqs", "4", "--host", "127.0.0.1"]
    assert servers[0]["environment"]["VLLM_NO_USAGE_STATS"] == "1"
    assert int(servers[0]["environment"]["VLLM_ENGINE_READY_TIMEOUT_S"]) > 10 * 3600
    assert (servers[2]["environment"]["VLLM_RDNA_MOE_KERNELS"], servers[2]["environment"]["VLLM_RDNA_MOE"]) == (
        "none",
        "",
    )
    assert [bench["seed"] for bench in shell.started("bench")] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert shell.survivors() == []

    assert "Timed on AMD Radeon PRO V620." in done.stdout
    cas, stock = (line.split("|")[3] for line in done.stdout.splitlines() if line.startswith(("| `cas", "| `stock")))
    assert cas.endswith(": noise ")
    assert stock.startswith(" tok/s -50.0% (") and stock.endswith(": **slower** ")
    assert "fp32 epilogue, self-check passed` | yes (6 passes) |  |" in report(shell)
    assert "CAS epilogue, self-check passed` | no: 1 of 3 prompts differ, from token 3 (6 passes) | no: 1" in report(
        shell
    )
    assert "the plugin took no layer` | yes (6 passes) | yes |" in report(shell)
    assert (shell.folder / "ab-tiny/plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_cells_leaves_no_process_and_resumes(shell, how):
    process = shell.start(*TWO_ARMS, FAKE_HANGS_IN_CELL="3", **CARD)
    while len(shell.started("bench")) < 3:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    assert "another run is writing" in shell.run(*TWO_ARMS, **CARD).stderr
    for _ in range(3):  # An impatient user.
        process.send_signal(how)
        time.sleep(0.02)

    assert shell.finish(process).returncode == 130
    assert shell.survivors() == []
    kept = saved(shell)["cells"]
    assert len(kept) == 2
    assert "Unfinished: 2 of 4 cells" in report(shell) and "one repeat: no verdict" in report(shell)

    assert shell.run(*TWO_ARMS, **CARD).returncode == 0
    assert saved(shell)["cells"][:2] == kept and len(saved(shell)["cells"]) == 4
    assert len(shell.started("bench")) == 5
    assert "Unfinished" not in report(shell)


def test_a_run_that_is_killed_outright_takes_its_servers_with_it(shell):
    process = shell.start(*TWO_ARMS, "--keep-servers", FAKE_HANGS_IN_CELL="1", **CARD)
    while not shell.started("bench"):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    assert sorted(shell.survivors()) == ["bench", "server", "server", "worker", "worker"]
    process.kill()

    shell.finish(process)  # The guards hold its stderr open until they are done.
    assert shell.survivors() == []


def test_with_output_in_a_file_a_slow_start_shows_its_progress_and_the_port_is_the_users(shell):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = str(holder.getsockname()[1])
        taken = shell.run(*TWO_ARMS, "--port", port, **CARD)
    assert f"cannot listen on port {port}: address already in use" in taken.stderr and shell.started() == []

    done = shell.run(*TWO_ARMS, "--repeats", "1", "--port", port, "--api-key", "k", FAKE_COMPILES="cas", **CARD)

    assert done.returncode == 0, done.stderr
    assert [each["argv"][2:] for each in shell.started("server")] == [["--host", "127.0.0.1", "--port", port]] * 2
    assert "  fp32, repeat 1: starting the server (0 of 2 done, 0 s)" in done.stderr
    assert done.stderr.count("cas, repeat 1: compiling Triton kernel conv (number 3, 9 s so far) (1 of 2 done") >= 2


def test_a_running_server_is_an_arm_and_can_be_timed_at_another_time_with_a_shared_prefix(shell):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    address = f"http://127.0.0.1:{port}"
    theirs = f"{address}/v1/ model=b.gguf"
    command = ("ab", "tiny.env", "--workload", "1k+32/8", "--concurrency", "2", "--repeats", "2")
    command += ("--arm", theirs, "--arm", "fp32")

    absent = shell.run(*command, **CARD)
    assert absent.returncode == 1 and f"no server answers at {address}" in absent.stderr
    assert [cell["arm"] for cell in saved(shell)["cells"]] == ["fp32", "fp32"]

    variables = {**os.environ, "FAKE_JOURNAL": str(shell.journal), "FAKE_MODELS": "a.gguf b.gguf"}
    with processes.child([shell.folder / "bin/vllm", "serve", "x", "--port", port], variables, shell.folder / "log"):
        while "Model loading" not in (shell.folder / "log").read_text():
            time.sleep(0.05)
        done = shell.run(*command, "--only", theirs, **CARD)
        assert "server" in shell.survivors()
        vague = shell.run("ab", "tiny.env", "--arm", address, "--only", address, "--out", "vague", **CARD)

    assert done.returncode == 0, done.stderr
    assert f"serves a.gguf, b.gguf: choose one with --arm '{address} model=NAME'" in vague.stderr
    ours, _, other, _ = (bench["options"] for bench in shell.started("bench"))
    assert (other["--base-url"], other["--model"], other["--tokenizer"]) == (address, "b.gguf", "org/tiny")
    assert (other["--random-prefix-len"], other["--random-input-len"], other["--num-prompts"]) == ("1024", "32", "6")
    assert other["--seed"] == ours["--seed"] != "0"
    assert "| `fp32` | 1024+32/8 at concurrency 2 | tok/s +0.0%" in done.stdout
    assert "Arms did not all take turns" in report(shell) and "timed on whatever hardware it has" in report(shell)


def test_a_run_of_the_first_release_says_why_it_cannot_go_on(shell):
    (shell.folder / "ab-tiny").mkdir()
    old = json.loads((Path(__file__).parent / "samples/ab-v1/results.json").read_text())
    old["setup"]["arms"].append({"name": "stock", "variables": {"VLLM_RDNA_MOE": "0"}})
    (shell.folder / "ab-tiny/results.json").write_text(json.dumps(old))

    done = shell.run(*SMALL, **CARD)

    assert "arms (was stock [VLLM_RDNA_MOE=0], now stock [VLLM_RDNA_MOE= VLLM_RDNA_MOE_KERNELS=none])" in done.stderr
    assert done.returncode == 1 and saved(shell) == old and shell.started() == []


def test_a_server_that_dies_costs_one_cell_which_the_next_run_fills(shell):
    done = shell.run(*TWO_ARMS, FAKE_SERVER_DIES_IN_CELL="2", **CARD)

    assert done.returncode == 1
    assert "cas, repeat 1, failed: the server exited with status -9" in done.stderr
    assert [(cell["arm"], cell["repeat"]) for cell in saved(shell)["cells"]] == [("fp32", 0), ("cas", 1), ("fp32", 1)]
    assert shell.survivors() == []

    other = shell.run(*TWO_ARMS, "--max-num-seqs", "2", **CARD)
    assert "differs in its command (was without it, now --max-num-seqs 2)" in other.stderr
    assert len(saved(shell)["cells"]) == 3

    assert shell.run(*TWO_ARMS, **CARD).returncode == 0
    assert len(shell.started("server")) == 5 and saved(shell)["failures"] == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"FAKE_CANNOT_START": "cas"}, "OutOfMemoryError: HIP out of memory."),
        ({"FAKE_ABORTS": "cas"}, "LLVM ERROR: Cannot select: intrinsic %llvm.amdgcn.fdot2.bf16.bf16: a compiler abort"),
        ({"FAKE_EPILOGUE": "fp32"}, "the CAS epilogue was asked for, but the server reports"),
    ],
)
def test_an_arm_that_cannot_start_or_runs_other_kernels_is_never_timed(shell, fault, message):
    done = shell.run(*TWO_ARMS, **fault, **CARD)

    assert done.returncode == 1
    assert message in done.stderr and message in report(shell)
    assert [each["arm"] for each in shell.started("server")] == ["fp32", "cas", "fp32"]
    assert {cell["arm"] for cell in saved(shell)["cells"]} == {"fp32"}
    assert shell.survivors() == []


def test_kept_servers_start_once_and_an_arm_wins_over_the_environment(shell):
    arms = ("--arm", "w4a8 SERVE_MAX_NUM_SEQS=2 NCCL_ALGO=a|`b`")
    secrets = ("--hf-token", "hf_secret")
    (shell.folder / "tiny.env").write_text("SERVE_MODEL=org/tiny\nHF_TOKEN=hf_secret\n")
    done = shell.run(
        *SMALL,
        *arms,
        *secrets,
        "--keep-servers",
        "--repeats",
        "2",
        NCCL_ALGO="4",
        XDG_STATE_HOME=str(shell.folder),
        **CARD,
    )

    assert done.returncode == 0, done.stderr
    servers = {each["environment"]["NCCL_ALGO"]: each["argv"] for each in shell.started("server")}
    assert len(shell.started("server")) == 2 and len(shell.started("bench")) == 4
    assert "--max-num-seqs" not in servers["4"] and "--max-num-seqs" in servers["a|`b`"]
    assert shell.survivors() == []
    assert r"| `` w4a8 SERVE_MAX_NUM_SEQS=2 NCCL_ALGO=a\|`b` `` | `2 layers on gfx1030: W4A8" in report(shell)
    assert "hf_secret" not in report(shell) + json.dumps(saved(shell))


def test_a_workload_past_the_served_context_stops_before_any_cell(shell):
    done = shell.run("ab", "tiny.env", **CARD)

    assert done.returncode == 1
    assert "16384/1024 does not fit the model's context of 4096" in done.stderr
    assert shell.started("bench") == [] and shell.survivors() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tiny.env", "--arm", "fp23"), "use fp32, cas, w4a8, stock, recipe, plain, drafts or VAR=value"),
        (("tiny.env", "--arm", "VLLM_RDNA_MOE_FP32_ACCUM=0"), "did you mean VLLM_RDNA2_MOE_FP32_ACCUM?"),
        (("tiny.env", "--arm", "cas VLLM_BATCH_INVARIANT=1"), "asks for repeatable bits"),
        (("tiny.env", "--arm", "cas", "--arm", "CAS"), "given twice"),
        (("tiny.env", "--arm", "cas VLLM_RDNA_MOE_KERNELS=linear"), "needs our experts"),
        (("tiny.env", "--workload", "1k"), "such as 1k/512"),
        (("demo", "--arm", "stock"), "no stock arm on the emulator"),
        (("tiny.env", "--only", "recipe"), "the arms are fp32, cas, w4a8, stock"),
        (("tiny.env", "--arm", "http://127.0.0.1:1 cas"), "a running server takes no settings"),
        (("tiny.env", "--arm", "http://me:secret@127.0.0.1:1"), "put its key in OPENAI_API_KEY"),
        (("demo", "--workload", "1k+8/8"), "the workload 1024+8/8 does not fit"),
        (("demo",), "does not fit the model's context of 1024"),
    ],
)
def test_a_mistake_is_refused_in_one_line_before_anything_starts(shell, arguments, message):
    done = shell.run("ab", *arguments, **CARD)

    assert done.returncode == 1
    assert message in done.stderr and done.stderr.count("\n") == 1
    assert shell.started() == [] and not list(shell.folder.glob("ab-*"))


@pytest.mark.slow
@pytest.mark.server
def test_a_real_server_on_the_emulator(tmp_path):
    from tools.make_checkpoint import write

    write(tmp_path / "tiny")
    recipe = "SERVE_MODEL=tiny\nSERVE_MAX_MODEL_LEN=128\nVLLM_RDNA_MOE_EMULATE=gfx1030\n"
    (tmp_path / "tiny.env").write_text(recipe + "VLLM_WORKER_MULTIPROC_METHOD=fork\nOMP_NUM_THREADS=1\n")
    command = [sys.executable, "-m", "vllm_rdna_moe", *SMALL, "--repeats", "2", "--waves", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "ab-tiny/results.json").read_text())
    assert [cell["arm"] for cell in results["cells"]] == ["fp32", "cas", "w4a8", "w4a8", "cas", "fp32"]
    for visit, kernels in zip(results["visits"], ["W4A16 group 32, fp32", "W4A16 group 32, CAS", "W4A8"], strict=False):
        assert kernels in visit["kernels"]
    report = (tmp_path / "ab-tiny/report.md").read_text()
    assert re.search(r"^\| `fp32` .*fp32 epilogue, self-check passed.* \| yes \(4 passes\)", report, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.server
def test_a_model_that_serve_started_is_an_arm_under_a_shared_prefix(tmp_path):
    from tools.make_checkpoint import write

    write(tmp_path / "tiny")
    # Prompts travel as text. Random bytes would not survive that, so each token here is one character.
    tokenizer = tmp_path / "tiny/tokenizer.json"
    by_character = {"pre_tokenizer": None, "decoder": {"type": "Fuse"}}
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_bytes()) | by_character))
    port, program = server.free_port(), [sys.executable, "-m", "vllm_rdna_moe"]
    address = f"http://127.0.0.1:{port}"
    environment = {**os.environ, "VLLM_RDNA_MOE_EMULATE": "gfx1030", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    (tmp_path / "tiny.env").write_text("SERVE_MODEL=tiny\n")
    serve = [*program, "serve", str(tmp_path / "tiny"), "--port", str(port)]
    ab = [*program, "ab", "tiny.env", "--arm", address, "--only", address, "--workload", "48+16/4"]
    ab += ["--concurrency", "2", "--repeats", "1", "--waves", "1"]

    with processes.child(serve, environment, tmp_path / "log") as process:
        server.Server(address, {"no_proxy": "127.0.0.1"}, process, tmp_path / "log").wait_until_ready()
        done = subprocess.run(ab, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "self-check passed" in (tmp_path / "log").read_text()
    (raw,) = (json.loads(path.read_text()) for path in (tmp_path / "ab-tiny/logs").glob("*.json"))
    assert (raw["model_id"], raw["completed"]) == ("tiny", 4)
    assert raw["input_lens"] == [64] * 4


def runnable(texts, model, **variables):
    arms = design.arms(texts, emulated=False)
    launches = {
        arm.name: Recipe("r", {"SERVE_MODEL": model, **variables}).launch({}, (), arm.variables) for arm in arms
    }
    return [arm.name for arm in design.runnable(arms, launches)]


def test_under_the_expert_cache_the_stock_arm_is_skipped_with_the_reason(capsys):
    cached = {"VLLM_RDNA_MOE_EXPERT_CACHE": "40%"}
    assert runnable([], "org/m") == ["fp32", "cas", "w4a8", "stock"]
    assert runnable([], "org/m", **cached) == ["fp32", "cas", "w4a8"]
    assert "Skipping the arm stock: the experts lie in host memory" in capsys.readouterr().err
    own = ["fp32", "stock VLLM_RDNA_MOE_EXPERT_CACHE=off"]
    assert runnable(own, "org/m", **cached) == own
    with pytest.raises(UserError, match="nothing to compare"):
        runnable(["fp32,stock"], "org/m", **cached)


def test_the_stock_arm_is_skipped_where_its_own_model_is_a_gguf_file(capsys):
    assert runnable([], "org/m:Q8_0") == ["fp32", "cas"]
    assert "Skipping the arm stock: a GGUF file runs on our kernels alone" in capsys.readouterr().err
    others = ["stock SERVE_MODEL=org/m", "http://127.0.0.1:1"]
    assert runnable(["stock", *others], "m.gguf") == others
    assert runnable(["stock", "stock SERVE_MODEL=m.gguf", "fp32"], "org/m") == ["stock", "fp32"]


def test_an_arm_with_another_model_is_fitted_anew_and_the_report_says_how(shell):
    arms = ("--arm", "fp32", "--arm", "SERVE_MODEL=org/large", "--repeats", "1")
    done = shell.run(*SMALL, *arms, FAKE_CARDS="2", **CARD)

    assert done.returncode == 0, done.stderr
    assert ["--tensor-parallel-size" in each["argv"] for each in shell.started("server")] == [False, True]
    assert re.search("Arm `SERVE_MODEL=org/large`: .*SERVE_TENSOR_PARALLEL_SIZE=2", report(shell))
