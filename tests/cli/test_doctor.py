"""The whole of `rdna-moe doctor`, on this machine."""

import json

import platformdirs
import pytest

from tools.rehearsal import models


def test_the_whole_command_reports_under_a_bad_setting(shell):
    models.write(shell.folder / "model", models.few_layers(models.QWEN3_30B))
    (shell.folder / "mine.conf").write_text("SERVE_MODEL=~/model\nVLLM_RDNA_MOE_EMULATE=gfx1030\n")
    home = {"HOME": str(shell.folder), "XDG_CACHE_HOME": str(platformdirs.user_cache_path())}  # Keeps the caches.
    done = shell.run("doctor", "mine.conf", "--json", VLLM_RDNA2_MOE_FP32_ACCUM="maybe", **home)

    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["version"]) == (1, False, 1)
    assert {tuple(finding) for finding in report["findings"]} == {("status", "topic", "text", "fix")}
    (problem,) = (finding["text"] for finding in report["findings"] if finding["status"] == "problem")
    assert problem.startswith("from the environment: VLLM_RDNA2_MOE_FP32_ACCUM='maybe'")
    texts = "\n".join(finding["text"] for finding in report["findings"])
    assert "VLLM_RDNA_MOE_EMULATE=gfx1030, from the recipe" in texts
    assert "W4A16 with the fp32 epilogue passed" in texts
    assert "2 expert layers (0.6 GiB) in int4 group 128: our kernels" in texts


@pytest.mark.parametrize(("name", "advice"), [("model.gguf", "there is no file"), ("Qwen3-30B-A3B", "qwen3-30b?")])
def test_what_is_neither_a_model_nor_a_recipe_is_told_at_once(shell, name, advice):
    done = shell.run("doctor", name)
    assert done.returncode == 1 and advice in done.stdout and done.stdout.endswith("\n1 problem found.\n")
