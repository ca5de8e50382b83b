"""One hybrid model answers rightly on the ROCm branch, and a rehearsal can fail. The slow tests take every recipe."""

import json
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import forking
from tests.checkpoints.gguf_writing import read_header
from tools.rehearsal import execute, models, torch_ops, uploads
from vllm_rdna_moe import settings
from vllm_rdna_moe.checkpoints.gguf.architectures import describe
from vllm_rdna_moe.serve import recipe

HYBRID = "qwen3.6-35b"
DRAFTS = "--spec-method mtp --spec-tokens 2"
IN_ITS_FILE = "--engram-config.disk_offload true"


def run_module(*arguments):
    done = forking.ON_MOCKED_CARD.run(*arguments)
    return done.returncode, done.stdout or done.stderr


def rehearse(*arguments):
    return run_module("tools.rehearse", *arguments)


def findings_with(folder, name, flags, *damages):
    status, printed = run_module("tests.plugin.rdna2.broken_rehearsals", folder, name, flags, *damages)
    assert status == 0, printed
    return json.loads((folder / "findings.json").read_text())


def test_every_recipe_for_a_card_has_a_model_to_rehearse():
    names = {name for name in recipe.bundled_names() if settings.EMULATE not in recipe.load_bundled(name).values}
    assert names == set(models.OF_RECIPE)


@pytest.mark.server
def test_a_hybrid_model_answers_rightly_unless_a_stand_in_is_broken(tmp_path):
    found = findings_with(tmp_path, HYBRID, "", "nothing", "gate_and_up_swapped", "rows_too_far_apart")
    assert found["nothing"]["faults"] == []
    report = "\n".join(found["nothing"]["lines"])
    errors = {case: float(error) for error, case in re.findall(r"([\d.]+) after (.*)", report)}
    assert list(errors) == ["chunked prefill", "a prefix hit", "a mixed batch", "decode"]
    # The recipe is in bf16, where the rule is what transformers itself strays, if that is more.
    (stray,) = map(float, re.findall(r"([\d.]+) in transformers itself", report))
    assert execute.TOLERANCE == 0.02 and stray < 0.04
    assert max(errors.values()) <= max(execute.TOLERANCE, stray)
    assert all(kernel in report for kernel in ("gate_up_decode", "attention_decode", "gated_delta_prefill"))
    assert "logprobs after chunked prefill are wrong" in found["gate_and_up_swapped"]["faults"][0]
    assert re.search("gated: store .* outside every region", found["rows_too_far_apart"]["faults"][0])


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize("name", [name for name in models.ALL if name not in (HYBRID, "gpt-oss-120b")])
def test_every_other_architecture_answers_rightly(name):
    status, printed = rehearse("--execute", name)
    assert status == 0, printed


class StraysFurther(Exception):
    pass


def require_no_fault_but_straying(status, printed, at_worst):
    errors = re.findall(r"FAULT: logprobs after .* are wrong by (\S+),", printed)
    assert len(errors) == printed.count("FAULT") and all(float(error) < at_worst for error in errors), printed
    assert errors or status == 0, printed
    if errors:
        raise StraysFurther(printed)


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.xfail(
    strict=True,
    raises=StraysFurther,
    reason="0.0213 where transformers strays 0.0201 in bf16, and vLLM's own kernels 0.0234. Uncompiled, vLLM's norms "
    "and rotation round every product to bf16. With kernels that round once, or on one card, it passes.",
)
def test_gpt_oss_on_four_cards_answers_rightly():
    require_no_fault_but_straying(*rehearse("--execute", "gpt-oss-120b"), at_worst=0.025)


@pytest.mark.server
def test_flash_next_answers_rightly_from_a_gguf_file():
    status, printed = rehearse("--execute", "qwen4exp.gguf")
    assert status == 0, printed
    assert "5 x q2_k and iq4_nl, 4 streams" in printed and "block_rows" in printed and "is unpacked" not in printed


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((f"{name}.gguf", "") for name in ("qwen3moe", "qwen35moe", "glm4moe", "deepseek2")),
        *((f"{name}.gguf", "--dtype float16") for name in ("granitemoe", "gpt-oss", "gemma4")),
        *((name, DRAFTS) for name in ("qwen3.6-35b-gguf", "glm4moe.gguf", "qwen4exp.gguf")),
        ("flash-next-gguf", IN_ITS_FILE),
    ],
)
def test_every_other_gguf_file_answers_rightly(name, flags):
    status, printed = rehearse("--execute", name, f"--flags={flags}")
    assert status == 0, printed
    assert ("from llama.cpp's by" in printed) == (name not in ("qwen4exp.gguf", "flash-next-gguf"))
    assert ("stays in its files" in printed) == (IN_ITS_FILE in flags)


def rounds_further(name, at_worst, figures):
    reason = f"{figures} in bf16. It comes of rounding activations to bf16: in fp16 the same file is within 0.005."
    return pytest.param(name, at_worst, marks=pytest.mark.xfail(strict=True, raises=StraysFurther, reason=reason))


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "at_worst"),
    [
        rounds_further("granitemoe.gguf", 0.045, "0.0411 where transformers strays 0.0375"),
        rounds_further("gpt-oss.gguf", 0.029, "0.0258 where transformers strays 0.0239"),
        rounds_further("gemma4.gguf", 0.046, "0.0415 where transformers strays 0.0356"),
    ],
)
def test_three_more_gguf_files_answer_rightly_in_their_published_dtype(name, at_worst):
    require_no_fault_but_straying(*rehearse("--execute", name), at_worst)


@pytest.mark.parametrize("name", uploads.ALL)
def test_an_uploads_header_is_understood_and_has_the_published_size(tmp_path, name):
    path, upload = uploads.write(tmp_path / "model.gguf", name), uploads.ALL[name]
    config, real = (
        describe(read_header(path)).config,
        upload.config.get("text_config", upload.config),
    )
    assert path.stat().st_size == pytest.approx(upload.published_bytes, rel=0.002)
    assert all(config[key] == real[key] for key in ("num_hidden_layers", "num_experts", "vocab_size"))


def strays(reason):
    cause = "One token's fourth and fifth experts nearly tie, and rounding to bf16 swaps them."
    return pytest.mark.xfail(strict=True, raises=StraysFurther, reason=f"{reason}. {cause}")


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "cards", "at_worst"),
    [
        (HYBRID, "rx6800", 0),
        ("qwen3.5-122b", "v620", 0),
        ("flash-next", "v620", 0),
        ("flash-next-mtp2", "2xv620", 0),
        ("flash-next-gguf", "v620", 0),
        pytest.param("gpt-oss-20b", "rx6800", 0.085, marks=strays("0.0787 where transformers strays 0.0758 in bf16")),
        pytest.param("gpt-oss-120b", "v620", 0.028, marks=strays("0.0252 where transformers strays 0.0246 in bf16")),
    ],
)
def test_a_launch_that_was_fitted_with_the_expert_cache_answers_rightly(name, cards, at_worst):
    status, printed = rehearse("--execute", "--fit", cards, name)
    assert "cache_fetch, cache_stream" in printed, printed
    assert ("stays in its files" in printed) == (name in ("flash-next", "flash-next-mtp2"))
    require_no_fault_but_straying(status, printed, at_worst)


@pytest.mark.slow
@pytest.mark.server
def test_a_wrong_repair_gives_wrong_answers(tmp_path):
    found = findings_with(tmp_path, "flash-next", "--tensor-parallel-size 1", "bf16_multiply_adds")
    assert "are wrong by" in found["bf16_multiply_adds"]["faults"][0]


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize("name", ["flash-next", "flash-next-mtp2", "flash-next-gguf"])
def test_flash_next_compiles_nothing_inside_a_request(name):
    status, printed = rehearse(name, "--arm", "ours")
    assert status == 0 and "compiled inside a request: nothing" in printed and "sparse_indexer" in printed, printed


@pytest.mark.slow
@pytest.mark.server
def test_the_demos_model_compiles_on_the_official_wheel():
    status, printed = rehearse("demo-radeon", "--brief", "--arm", "ours", "--flags=--enforce-eager")  # No warm-up.
    assert status == 0, printed
    assert "found no gfx1030 code in vLLM's own C++" in printed
    assert "gate_up" in printed.partition("our kernels: ")[2].splitlines()[0]


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("flash-next", "mend_bf16_multiply", "FAULT: the compiler aborted on "),
        ("demo-radeon", "stand_ins", "FAULT: vLLM called _moe_C::topk_softmax, which has no code for gfx1030"),
    ],
)
def test_it_fails_without_a_repair(name, change, fault):
    status, printed = rehearse(name, "--brief", "--arm", "stock", "--without", change)
    assert status == 1 and fault in printed, printed


@pytest.mark.server
@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_counted_step_reads_the_chosen_experts_and_the_cache_in_use(stages):
    layers, hidden, context = 2, 1024, 1000
    flags = f"--flags=--pipeline-parallel-size {stages} --hf-overrides.num_hidden_layers {layers}"
    status, printed = rehearse("--count", "demo-radeon", "--context", context, flags)
    assert status == 0, printed
    counted = json.loads(printed.splitlines()[-1])
    experts = 8 * 3 * hidden * 512 * (1 / 2 + 2 / 128)
    dense, cache, head = 2 * hidden * (3 * hidden + 32), context * 2 * 8 * 64 * 2, 2 * hidden * 49155
    assert counted["bytes"] - head == pytest.approx(layers * (experts + dense + cache), rel=0.1)
    assert (counted["collectives"] > 0) == (stages > 1)
    by_rule = counted["launches"] * 5e-3 + counted["bytes"] / 441e6 + counted["collectives"] * 70e-3
    assert counted["estimated_ms"] == pytest.approx(by_rule, abs=1e-3)


TABLE, ROW, IDS = torch.zeros(1000, 8), torch.zeros(8), torch.tensor([3, 5])


@pytest.mark.parametrize(
    ("call", "moved"),
    [
        (lambda: torch.empty(1000), None),
        (lambda: TABLE + ROW.expand(1000, 8), 32_000 + 32 + 32_000),
        (lambda: torch.add(ROW, ROW, out=TABLE[0]), 3 * 32),
        (lambda: TABLE[0].copy_(ROW), 2 * 32),
        (lambda: TABLE[IDS], 16 + 2 * 64),
        (lambda: TABLE[:0] + 1, None),
    ],
)
def test_a_torch_op_is_charged_for_what_it_touches(call, moved):
    class Charged(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs)
            self.last = torch_ops.bytes_moved(op, args, kwargs, result)
            return result

    with Charged() as charged:
        call()
    assert charged.last == moved
