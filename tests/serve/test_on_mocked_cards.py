"""`serve MODEL` and `doctor MODEL` for real models' configs, with vLLM's own code on mocked V620s."""

import itertools
import json
import re
import shlex
from pathlib import Path

import pytest

from tests import forking, gguf_files
from tests.serve.configs import REAL
from tools.rehearsal import models, uploads
from vllm_rdna_moe.settings import EXPERT_CACHE

pytestmark = pytest.mark.server


def ask(scratch, questions):
    """Put questions of the form [cards, arguments...], by name, to one process."""
    (scratch / "questions.json").write_text(json.dumps(list(questions.values())))
    done = forking.ON_MOCKED_CARD.run("tests.serve.on_mocked_cards", scratch)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(zip(questions, json.loads((scratch / "answers.json").read_text()), strict=True))


def from_the_manual(word):
    """Return the arguments of the one command in docs/using/recipes.md that holds this word."""
    lines = (Path(__file__).parents[2] / "docs/using/recipes.md").read_text().replace("\\\n", "").splitlines()
    (line,) = (line for line in lines if line.startswith("rdna-moe ") and word in line)
    return shlex.split(line, comments=True)[1:]


LINES = {
    "misspelt": "SERVE_MAX_MODL_LEN=4096\nSERVE_DTYPE=float17",
    "three cards": "SERVE_MAX_NUM_SEQS=4\nSERVE_TENSOR_PARALLEL_SIZE=3",
    "a card too many": "SERVE_MAX_NUM_SEQS=4\nSERVE_TENSOR_PARALLEL_SIZE=2",
    "lora": "SERVE_MAX_NUM_SEQS=4\nSERVE_ENABLE_LORA=1",
    "no such parser": "SERVE_ENABLE_AUTO_TOOL_CHOICE=yes\nSERVE_TOOL_CALL_PARSER=qwen",
    "sound": "SERVE_ENABLE_PREFIX_CACHING=1\nSERVE_MAX_MODEL_LEN=4096",
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("models")
    small = models.write(scratch / "Small-Qwen", models.few_layers(models.QWEN3_30B))
    wide = models.write(scratch / "wide", models.few_layers(models.QWEN3_30B) | {"vocab_size": 5_120_000})
    whole = models.write(scratch / "whole", models.QWEN3_30B)
    hybrid = models.write(scratch / "hybrid", models.few_layers(models.QWEN3_6_35B))
    flash = models.write(scratch / "flash", models.few_layers(models.FLASH_NEXT))
    gpt_oss = models.write(scratch / "gpt-oss", models.GPT_OSS_20B)
    qwen_file = str(uploads.write(scratch / "Qwen-Q2_K_XL.gguf", "qwen3.6-35b-gguf"))
    questions = {
        "file": [1, "serve", "-m", str(gguf_files.path("qwen35moe")), "--dry-run"],
        "file, with lora": [1, "serve", str(gguf_files.path("qwen3moe")), "--dry-run", "--enable-lora"],
        "doctor, file": ["rx6800", f"SERVE_MODEL={qwen_file}", "doctor", "qwen3.6-35b-gguf"],
        "cached": ["rx6800", f"SERVE_MODEL={gpt_oss}", "serve", "gpt-oss-20b", "--dry-run"],
        "doctor, cached": ["rx6800", "HOST_GIB=8", f"{EXPERT_CACHE}=50%", "doctor", str(gpt_oss)],
        "serve": [2, "serve", str(small), "--dry-run", "--max-num-seqs", "16"],
        "too large": [1, "serve", str(wide), "--dry-run"],
        "two cards": [2, "serve", str(wide), "--dry-run"],
        "doctor": [1, "doctor", str(small)],
        "doctor, too large": [1, "doctor", str(wide)],
        "bf16": [1, "serve", str(hybrid), "--dry-run"],
        "recipe": [1, f"SERVE_MODEL={hybrid}", "serve", "qwen3.6-35b", "--dry-run"],
        "recipe, too large": [1, f"SERVE_MODEL={wide}", "serve", "gpt-oss-120b", "--dry-run"],
        "doctor with flags": [1, "doctor", "--max-model-len", "8192", str(small), "--cpu-offload-gb", "500"],
        "small host": [4, "HOST_GIB=24", f"SERVE_MODEL={flash}", "doctor", "flash-next"],
        "one card for Flash-Next": [
            1,
            f"SERVE_MODEL={flash}",
            "doctor",
            "flash-next",
            "--gpu-memory-utilization",
            "0.1",
        ],
        "yarn": [1, f"SERVE_MODEL={whole}", *from_the_manual("yarn"), "--dry-run"],
        "images": [1, f"SERVE_MODEL={hybrid}", *from_the_manual("--no-language-model-only"), "--dry-run"],
    }
    for index, (name, lines) in enumerate(LINES.items()):
        (scratch / f"{index}.env").write_text(f"SERVE_MODEL={small}\n{lines}\n")
        questions[name] = [4 if name == "three cards" else 1, "doctor", str(scratch / f"{index}.env")]
    return ask(scratch, questions)


def findings(answer, status):
    return [f"{each['text']}; {each['fix']}" for each in answer["findings"] if each["status"] == status]


def test_serve_chooses_a_command_that_vllm_takes(answers):
    answer = answers["serve"]
    words = shlex.split(answer["stdout"].splitlines()[-1])
    value = dict(itertools.pairwise(words))
    assert (answer["cards"], answer["context"]) == (1, models.QWEN3_30B["max_position_embeddings"])
    assert (answer["dtype"], value["--served-model-name"], value["--host"]) == ("float16", "small-qwen", "127.0.0.1")
    assert (value["--tool-call-parser"], value["--reasoning-parser"]) == ("hermes", "qwen3")
    assert json.loads(value["--compilation-config"])["cudagraph_capture_sizes"] == [1, 2, 4, 8, 16]


def test_a_gguf_file_gets_a_short_name_and_the_parsers_of_its_template(answers):
    words = shlex.split(answers["file"]["stdout"].splitlines()[-1])
    value = dict(itertools.pairwise(words))
    assert (value["serve"], value["--served-model-name"]) == (str(gguf_files.path("qwen35moe")), "qwen35moe")
    assert (value["--tool-call-parser"], value["--reasoning-parser"]) == ("qwen3_coder", "qwen3")
    assert answers["file"]["dtype"] == "bfloat16"
    refusal = answers["file, with lora"]["refusal"]
    assert refusal.startswith(f"{gguf_files.path('qwen3moe')} cannot be served, since --enable-lora")


def test_doctor_gives_a_files_types_and_its_recipe_is_whole_on_16_gb(answers):
    assert findings(answers["doctor, file"], "problem") == []
    said = "\n".join(findings(answers["doctor, file"], "ok"))
    assert "a qwen3_5_moe_text model in a GGUF file of 12.6 GB" in said and "lie in host memory" not in said
    # 37 layers of 256 experts, of 2,048 x 512 weights at 2.31, 2.31 and 3.06 bits.
    assert "37 expert layers (8.9 GiB) in iq2_xs, iq3_xxs: our kernels" in said
    assert "1 embedding layer (0.3 GiB) in q5_k: our kernels" in said
    context = re.search(r"it fits AMD Radeon RX 6800 with ([\d,]+) tokens", said)[1]
    assert int(context.replace(",", "")) >= 48 * 1024


def test_a_model_is_refused_with_its_sizes_or_spread_over_more_cards(answers):
    # Its embeddings and lm_head take 2 x 5,120,000 x 2,048 x 2 bytes, or 39.1 GiB, and its two layers 0.6.
    for name in ("too large", "recipe, too large"):
        assert "does not fit AMD Radeon PRO V620 (30.0 GiB): its weights take 39.7 GiB" in answers[name]["refusal"]
    assert "its weights take 39.7 GiB" in findings(answers["doctor, too large"], "problem")[0]
    assert answers["two cards"]["cards"] == 2 and "export NCCL_PROTO=Simple" in answers["two cards"]["stdout"]


def test_a_model_that_the_card_cannot_hold_gets_the_expert_cache_and_64k_of_context(answers):
    answer = answers["cached"]
    assert answer["context"] == 65536 and "--max-num-batched-tokens 8192" in answer["stdout"]
    assert re.search(rf"export {EXPERT_CACHE}=\d", answer["stdout"])
    # 24 layers of 32 experts, of 3 x 2,880 x 2,880 weights of 4.25 bits, take 9.5 GiB before padding.
    assert re.search(r"its experts \(9\.[5-9] GiB\) lie in host memory", " ".join(answer["stderr"].split()))


def test_doctor_gives_the_share_cached_the_cost_of_the_link_and_the_host_memory(answers):
    said = "\n".join(findings(answers["doctor, cached"], "ok"))
    assert "holds 50% of them" in said and "estimated, not timed" in said
    at_random = float(re.search(r"([\d.]+) ms if routing were random", said)[1])
    assert at_random == pytest.approx(1e3 * 24 * 4 / 2 * 3 * 2880**2 * 4.25 / 8 / 23e9, rel=0.05)
    (problem,) = findings(answers["doctor, cached"], "problem")
    assert "does not fit the host's memory" in problem and "8.0 GiB are available" in problem


def test_a_recipe_gets_the_context_that_its_model_does_and_a_model_keeps_its_dtype(answers):
    assert (answers["bf16"]["context"], answers["bf16"]["dtype"]) == (262144, "bfloat16")
    assert (answers["recipe"]["context"], answers["recipe"]["dtype"]) == (262144, "bfloat16")


def test_a_ring_buffer_does_not_shrink_with_the_context(answers):
    (problem,) = findings(answers["one card for Flash-Next"], "problem")
    # Its one layer of full attention takes 2 KiB a token, and the recurrent states a few MiB.
    assert 8 < int(re.search(r"4,096 tokens of context (-?\d+) MiB", problem)[1]) < 40


def test_the_manuals_ways_to_128k_and_to_images(answers):
    assert answers["yarn"]["context"] == 131072 and "***" not in answers["yarn"]["stdout"]
    assert "131,072 tokens of context 6.0 GiB" in answers["yarn"]["stderr"]
    assert "may refuse" not in answers["yarn"]["stderr"]
    assert "text alone" in answers["recipe"]["stderr"] and "text alone" not in answers["images"]["stderr"]


def test_doctor_takes_vllms_flags_and_checks_host_memory(answers):
    said = "\n".join(findings(answers["doctor with flags"], "ok"))
    # The two layers can move, and the embeddings and lm_head, 2 x 151,936 x 2,048 x 2 bytes, cannot.
    assert "the weights take 1.2 GiB and 8,192 tokens" in said and "holds the 0.6 GiB that it keeps there" in said
    # The n-gram table has 16 heads of 20 million rows, of 160 bf16 values.
    assert findings(answers["small host"], "problem") == []
    assert "n-gram table (95.4 GiB) stays in its files" in "\n".join(findings(answers["small host"], "ok"))


@pytest.mark.parametrize("name", ["doctor", "sound"])
def test_doctor_gives_each_kind_of_layer_its_format_and_kernel_and_says_that_it_fits(answers, name):
    assert findings(answers[name], "problem") == []
    said = "\n".join(findings(answers[name], "ok"))
    assert "2 expert layers (0.6 GiB) in int4 group 128: our kernels" in said
    assert "4 dense layers (19 MiB) in int4 group 128: our kernels" in said
    assert "1 lm_head layer (0.6 GiB) in fp16: our kernels" in said
    assert "2 attention layers in 32/4 heads of 128: our kernels" in said and "it fits AMD Radeon PRO V620" in said


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("misspelt", ["line 3: argument --dtype: invalid choice", "line 2: vLLM has no --max-modl-len; did you mean"]),
        ("three cards", ["line 3: Total number of attention heads (32) must be divisible"]),
        ("a card too many", ["line 3: it takes 2 cards (--tensor-parallel-size 2), and there is 1"]),
        ("lora", ["line 3: 2 expert layers"]),
        ("no such parser", ["line 3: --tool-call-parser has no qwen"]),
    ],
)
def test_doctor_names_the_line_of_a_recipe_that_vllm_or_our_kernels_refuse(answers, name, faults):
    found = findings(answers[name], "problem")
    assert len(found) == len(faults) and all(fault in text for fault, text in zip(faults, found, strict=True)), found


# The fewest of 1, 2 and 4 cards that hold each, from its published size.
FEWEST = dict.fromkeys(REAL, 1) | {"Qwen3-Next-80B-A3B-Thinking": 2, "Qwen3-235B-A22B": 8, "MiniMax-M2.7": 8}
FEWEST |= dict.fromkeys(("Qwen3-30B-A3B", "Qwen3.8-Flash-Next", "gpt-oss-120b", "Qwen3.5-122B-A10B"), 4)
CACHED = [
    *((name, "rx6800") for name in ("Qwen3.6-35B-A3B", "gpt-oss-20b")),
    *((name, 1) for name in ("gpt-oss-120b", "Qwen3.5-122B-A10B", "Qwen3.8-Flash-Next")),
]


@pytest.fixture(scope="module")
def dry_runs(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("models")
    folders = {name: str(models.write(scratch / name, config)) for name, config in REAL.items()}
    asked = [*itertools.product(REAL, (1, 2, 4)), *CACHED]
    return ask(scratch, {(name, cards): [cards, "serve", folders[name], "--dry-run"] for name, cards in asked})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cards"), CACHED)
def test_the_expert_cache_leaves_a_real_model_64k_of_context(dry_runs, name, cards):
    answer = dry_runs[name, cards]
    assert answer["context"] == 65536 and f"export {EXPERT_CACHE}=" in answer["stdout"]
    assert ("stays in its files" in " ".join(answer["stderr"].split())) == ("Flash-Next" in name)


@pytest.mark.slow
@pytest.mark.parametrize("cards", [1, 2, 4])
@pytest.mark.parametrize("name", REAL)
def test_vllm_takes_the_command_for_a_real_model_which_is_cached_on_too_few_cards(dry_runs, name, cards):
    answer = dry_runs[name, cards]
    assert "refusal" not in answer, answer["refusal"]
    assert (EXPERT_CACHE in answer["stdout"]) == (cards < FEWEST[name])
    assert answer["cards"] <= cards and answer["context"] >= 16384
    assert answer["dtype"] == REAL[name]["dtype"]
    assert ("--tool-call-parser" in answer["stdout"]) == (name != "Mixtral-8x7B")
    assert "will not run its experts" not in answer["stderr"]


@pytest.mark.slow
def test_gguf_files_of_real_sizes_on_several_cards_with_drafts_and_under_the_cache(tmp_path):
    flash, qwen = (
        str(uploads.write(tmp_path / f"{name}.gguf", name)) for name in ("flash-next-gguf", "qwen3.6-35b-q4_k_m")
    )
    questions = {
        "recipe": [2, f"SERVE_MODEL={flash}", "serve", "flash-next-gguf", "--dry-run", "--no-drafts"],
        "cached": [1, "HOST_GIB=64", "serve", flash, "--dry-run"],
        "drafts": [1, "serve", qwen, "--dry-run"],
    }
    recipe, cached, drafts = ask(tmp_path, questions).values()
    assert recipe["cards"] == 2 and recipe["context"] >= 131072 and EXPERT_CACHE not in recipe["stdout"]
    assert cached["context"] == 65536 and EXPERT_CACHE in cached["stdout"]
    assert "n-gram table (26.8 GiB) stays in its files" in " ".join(cached["stderr"].split())
    assert '"method": "mtp"' in drafts["stdout"] and EXPERT_CACHE not in drafts["stdout"]
