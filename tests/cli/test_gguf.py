"""The commands on GGUF files, with a fake `vllm` and a fake hub. tests/serve has the fit on vLLM's own code."""

import json
import shutil
import subprocess
import sys

import pytest

from tests import gguf_files
from tests.checkpoints import hub as hubs
from tests.checkpoints.gguf_writing import draft_head, without_draft_head
from tests.cli.test_ab import CARD
from tests.plugin.server import environment
from vllm_rdna_moe.serve import processes, server

FILE = gguf_files.path("qwen3moe")
REMOTE = "org/Tiny-GGUF:Q4_K_M"
SMALL = ("--workload", "32/8", "--concurrency", "1", "--repeats", "1")


@pytest.fixture
def hub(tmp_path):
    with hubs.running(tmp_path / "hub") as running:
        parts = sorted(gguf_files.FOLDER.glob("qwen35moe*.gguf"))
        running.publish("org/Tiny-GGUF", {part.name.replace("qwen35moe", "Tiny-Q4_K_M"): part for part in parts})
        yield running


def downloaded(hub):
    return list(hub.cache.glob("*/snapshots/*/*.gguf"))


def test_a_remote_file_is_judged_first_and_then_downloaded_before_its_server_starts(shell, hub):
    variables = hub.environment | CARD | {"XDG_CACHE_HOME": str(shell.folder)}
    refused = shell.run("serve", REMOTE, "--port=0", FAKE_WEIGHT_GIB="60", **variables)
    assert refused.returncode == 1 and "does not fit" in refused.stderr
    assert "in 3 GGUF files of 0.9 MB, of which 0.9 MB are not downloaded yet" in refused.stderr
    assert not downloaded(hub) and not shell.started()

    done = shell.run("serve", "-hf", REMOTE, "--port=0", **variables)
    assert done.returncode == 0, done.stderr
    assert f"Downloading {REMOTE} (0.9 MB)" in done.stderr and len(downloaded(hub)) == 3
    (started,) = shell.started("server")  # The fake fetches nothing.
    assert started["argv"][:4] == ["serve", REMOTE, "--served-model-name", "tiny-q4_k_m"]


def test_a_local_files_draft_head_is_downloaded_only_for_drafts(shell, hub):
    whole = gguf_files.path("qwen35moe")
    without_draft_head(whole, shell.folder / "tiny.gguf")
    hub.publish("org/Head-GGUF", {"MTP/mtp-Q8_0.gguf": draft_head(whole, shell.folder / "published/head.gguf")})
    (shell.folder / "mine.env").write_text("SERVE_MODEL=tiny.gguf\nSERVE_SPEC_MODEL=org/Head-GGUF\nSERVE_SPEC_TOKENS=2")
    variables = hub.environment | CARD | {"XDG_CACHE_HOME": str(shell.folder)}
    assert shell.run("serve", "mine.env", "--port=0", "--no-drafts", **variables).returncode == 0 and not hub.requests

    done = shell.run("serve", "mine.env", "--port=0", **variables)
    assert done.returncode == 0, done.stderr
    assert "Downloading tiny.gguf with the draft head org/Head-GGUF/MTP/mtp-Q8_0.gguf (0.3 MB)" in done.stderr
    assert len(list(hub.cache.glob("*/snapshots/*/MTP/*.gguf"))) == 1


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        ("serve --port=0 cut.gguf", {}, "rdna-moe: cut.gguf: it is cut short"),
        ("serve --port=0 mine.env", {"VLLM_RDNA_MOE": "0"}, "cut.gguf cannot be served, since a GGUF file runs only"),
        (f"serve --port=0 {FILE} --spec-model cut.gguf", {}, "again. --no-drafts serves the model without a draft"),
        ("profile cut.gguf", {"VLLM_RDNA_MOE_KERNELS": "experts"}, "VLLM_RDNA_MOE_KERNELS leaves out linear"),
        ("quality cat.gguf", {}, "there is no file or folder cat.gguf; did you mean cut.gguf?"),
    ],
)
def test_a_file_that_cannot_run_is_one_line(shell, command, variables, message):
    (shell.folder / "cut.gguf").write_bytes(FILE.read_bytes()[:100_000])
    (shell.folder / "mine.env").write_text("SERVE_MODEL=cut.gguf\n")
    done = shell.run(*command.split(), **variables, **CARD)
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1 and not shell.started()


def test_doctor_refuses_a_file_before_it_checks_any_kernel(shell):
    (shell.folder / "cut.gguf").write_bytes(FILE.read_bytes()[:100_000])
    (shell.folder / "mine.env").write_text("\ufeff# Mine.\r\nSERVE_MODEL=cut.gguf\r\n", newline="")
    done = shell.run("doctor", "mine.env", "--json")
    *others, last = json.loads(done.stdout)["findings"]
    assert done.returncode == 1 and last["text"].startswith("mine.env, line 2: cut.gguf: it is cut short")
    assert "self-check" not in {each["topic"] for each in others}


def test_ab_skips_stock_and_saves_no_path_of_our_cache(shell):
    shutil.copy(FILE, shell.folder / "Tiny-Q4_K_M.gguf")
    cache = str(shell.folder / "private")
    done = shell.run("ab", "Tiny-Q4_K_M.gguf", *SMALL, XDG_CACHE_HOME=cache, **CARD)

    assert done.returncode == 0, done.stderr
    assert "Skipping the arm stock: a GGUF file runs on our kernels alone" in done.stderr
    assert [(each["arm"], each["argv"][1]) for each in shell.started("server")] == [
        *(("fp32", "Tiny-Q4_K_M.gguf"), ("cas", "Tiny-Q4_K_M.gguf"))
    ]
    assert [each["has_tokenizer"] for each in shell.started("bench")] == [True, True]
    saved = [path for path in (shell.folder / "ab-tiny-q4_k_m").rglob("*") if path.suffix in (".json", ".md")]
    assert len(saved) == 4 and not any(cache in path.read_text() for path in saved)


def test_ab_does_not_resume_once_an_arms_file_is_replaced(shell):
    for name in ("a.gguf", "b.gguf"):
        shutil.copy(FILE, shell.folder / name)
    command = ("ab", "a.gguf", "--arm", "SERVE_MODEL=b.gguf", *SMALL)
    assert shell.run(*command, **CARD).returncode == 0
    assert "Resuming ab-a: 2 of 2 cells are done" in shell.run(*command, **CARD).stderr

    shutil.copy(gguf_files.path("granitemoe"), shell.folder / "b.gguf")
    done = shell.run(*command, **CARD)
    assert done.returncode == 1 and "differs in its model_files" in done.stderr and len(shell.started("server")) == 2


@pytest.mark.slow
@pytest.mark.server
def test_serve_answers_from_a_file_and_quality_reads_it(tmp_path):
    program, port = [sys.executable, "-m", "vllm_rdna_moe"], server.free_port()
    variables = environment({"VLLM_RDNA_MOE_EMULATE": "gfx1030", "VLLM_WORKER_MULTIPROC_METHOD": "fork"})
    with processes.child([*program, "serve", "-m", FILE, "--port", str(port)], variables, tmp_path / "log") as process:
        running = server.Server(f"http://127.0.0.1:{port}", {"no_proxy": "127.0.0.1"}, process, tmp_path / "log")
        running.wait_until_ready()
        tokens, expected = gguf_files.logprobs("qwen3moe")
        body = {"model": "qwen3moe", "prompt": tokens[:8], "max_tokens": 1, "temperature": 0, "logprobs": 0}
        with running.request("/v1/completions", body) as response:
            (got,) = response.json()["choices"][0]["logprobs"]["token_logprobs"]
    assert got == pytest.approx(expected[7].max(), abs=0.15)

    command = [*program, "quality", FILE, "--tokens", "16", "--context", "16", "-o", tmp_path / "out.json"]
    subprocess.run(command, env=variables, check=True)
    _, cas = json.loads((tmp_path / "out.json").read_text())["arms"]
    assert cas["name"] == "cas" and cas["figures"]["kl"] < 1e-3
