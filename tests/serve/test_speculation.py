"""When fitting turns a checkpoint's own draft head on. But for the last test, a stand-in takes vLLM's place."""

import dataclasses
import json
from types import SimpleNamespace

import pytest

from tests import gguf_files
from tests.checkpoints.gguf_writing import draft_head, without_draft_head
from tests.serve.stand_in import model_of
from tests.serve.test_fitting import V620, fit, own  # noqa: F401
from tests.serve.test_on_mocked_cards import ask
from tools.rehearsal import models
from vllm_rdna_moe import settings
from vllm_rdna_moe.cards import GIB
from vllm_rdna_moe.plugin.decisions import Decision
from vllm_rdna_moe.serve import flags, machine, recipe, speculation
from vllm_rdna_moe.serve.dry_run import Refusal
from vllm_rdna_moe.serve.speculation import Step

TWO_DRAFTS = {"method": "mtp", "num_speculative_tokens": 2}
MATRIX, NORM = {"dtype": "BF16", "shape": [64, 64]}, {"dtype": "BF16", "shape": [64]}
LAYER = {"self_attn.q_proj.weight": MATRIX, "mlp.gate.weight": MATRIX, "input_layernorm.weight": NORM}
PACKED = {"mlp.experts.0.up_proj.weight_packed": {"dtype": "I32", "shape": [64, 8]}, "self_attn.k_scale": NORM}
STACKED = {"mlp.experts.gate_up_proj": {"dtype": "BF16", "shape": [64, 128, 64]}}


def under(prefix, tensors):
    return {f"{prefix}.{name}": header for name, header in tensors.items()}


MODEL = under("model.language_model.layers.1", LAYER | PACKED) | {"lm_head.weight": MATRIX}
QWEN = under("mtp.layers.0", LAYER | STACKED) | under("mtp", {"fc.weight": MATRIX, "a.weight": NORM, "b.weight": NORM})
GLM = under("model.layers.2", LAYER | PACKED | {"eh_proj.weight": MATRIX, "enorm.weight": NORM, "hnorm.weight": NORM})


def without(tensors, word):
    return {name: header for name, header in tensors.items() if word not in name}


@pytest.mark.parametrize(
    ("tensors", "refusal"),
    [
        (MODEL | QWEN, None),
        (MODEL | GLM, None),
        ({}, "cannot be read"),
        (MODEL, "do not hold it"),
        (MODEL | under("vision_tower.encoder.layers.9", LAYER), "do not hold it"),
        (MODEL | without(QWEN, "experts"), "only a part"),
        (MODEL | without(QWEN, "fc"), "only a part"),
        (MODEL | without(GLM, "eh_proj") | {"model.layers.2.embed_tokens.weight": MATRIX}, "only a part"),
        (MODEL | QWEN | {"mtp.layers.0.mlp.gate.weight": {"dtype": "BF16", "shape": [128, 64]}}, "other sizes"),
    ],
)
def test_the_files_must_hold_the_whole_head(tensors, refusal):
    if refusal is None:
        speculation.check_files(tensors, layers=2)
    else:
        with pytest.raises(Refusal, match=refusal):
            speculation.check_files(tensors, layers=2)


def with_a_head(weight_gib, runs=True):
    """Its head takes 1 GiB, and a token takes a sixteenth of the experts."""

    def layer(kind, gib):
        return Decision(family="", layer="", kind=kind, weight_bytes=int(gib * GIB))

    def dry_run(launch):
        run, drafts = model_of(weight_gib)(launch), bool(launch.option("--speculative-config"))
        if drafts and not runs:
            raise Refusal("vLLM has no such model")
        config, model = run.config, run.model
        config.speculative_config, config.scheduler_config.max_num_seqs = drafts or None, 8
        sizes = json.loads(launch.option("--compilation-config")).get("cudagraph_capture_sizes")
        config.compilation_config = SimpleNamespace(max_cudagraph_capture_size=max(sizes))
        config.model_config.hf_text_config = SimpleNamespace(num_hidden_layers=2, mtp_num_hidden_layers=1)
        config.model_config.model_arch_config = SimpleNamespace(num_experts=64, num_experts_per_token=4)
        model.decisions = [layer("dense", 4), layer("experts", weight_gib - 4), *[layer("experts", 0.75)] * drafts]
        model.draft_head_bytes, model.weight_bytes = drafts * GIB // 4, model.weight_bytes + drafts * GIB
        model.stages[0].other_bytes += drafts * GIB
        return run

    return dry_run


@pytest.fixture
def served(fit, monkeypatch, capsys):  # noqa: F811
    """Return the speculation that `serve` chooses, its largest graph, and what it says."""
    monkeypatch.setattr(speculation, "tensors_of", lambda model: MODEL | QWEN)
    monkeypatch.setattr("vllm_rdna_moe.plugin.host_memory.available_bytes", lambda: 200 * GIB)

    def served(subject, model, arguments="", cards=1):
        launch = fit(subject, model, [V620] * cards, arguments)
        assert flags.NO_DRAFTS not in launch.arguments
        sizes = json.loads(launch.option("--compilation-config"))["cudagraph_capture_sizes"]
        return json.loads(launch.option("--speculative-config") or "null"), max(sizes), capsys.readouterr().err

    return served


# A card has 27.44 GiB to use, and 64k tokens take 4.
@pytest.mark.parametrize("subject", ["org/model", recipe.load("qwen3.6-35b")], ids=["model", "recipe"])
@pytest.mark.parametrize(
    ("model", "arguments", "cards", "refusal"),
    [
        (with_a_head(22), "", 1, None),
        (with_a_head(23), "", 1, "tokens of context, not 65,536"),
        (with_a_head(23), "", 2, "tokens of context, not 65,536"),
        (with_a_head(23), "--max-model-len 32768", 1, None),
        (with_a_head(19), "--max-model-len 131072", 1, "not 131,072"),
        (with_a_head(26.8), "--max-model-len 4096", 1, "not 4,096"),
        (with_a_head(27), "", 1, "the experts would not fit"),
        (with_a_head(22, runs=False), "", 1, "vLLM has no such model"),
        (with_a_head(22), "--cpu-offload-gb 2", 1, "--cpu-offload-gb"),
        (with_a_head(22), "-cc.cudagraph_capture_sizes=[1,8]", 1, "graphs"),
    ],
)
def test_it_is_on_unless_it_costs_a_card_the_cache_or_the_context(served, subject, model, arguments, cards, refusal):
    chosen, largest_graph, said = served(subject, model, arguments, cards)
    assert (chosen, largest_graph) == ((None, 8) if refusal else (TWO_DRAFTS, 24))
    assert (refusal or "--no-drafts turns it off") in said


def test_a_gguf_files_head_is_taken_from_beside_it_and_a_damaged_one_only_stays_off(served, tmp_path):
    def with_a_head_only_for_drafts(launch):
        run = with_a_head(16)(launch)
        run.config.model_config.hf_text_config.mtp_num_hidden_layers = int(bool(launch.speculation))
        return run

    whole = gguf_files.path("qwen35moe")
    model = str(without_draft_head(whole, tmp_path / "tiny.gguf"))
    chosen, _, said = served(model, with_a_head_only_for_drafts)
    assert chosen is None and "draft head" not in said

    head = draft_head(whole, tmp_path / "MTP/mtp-tiny-Q8_0.gguf")
    chosen, largest_graph, said = served(model, with_a_head_only_for_drafts)
    assert (chosen, largest_graph) == (TWO_DRAFTS, 24) and f"its draft head (MTP, 1.0 GiB, from {head})" in said

    head.write_bytes(head.read_bytes()[:-1000])
    chosen, _, said = served(model, with_a_head_only_for_drafts)
    assert chosen is None and f"stays off: {head}: it is cut short" in said


def test_any_word_of_the_users_wins(served, monkeypatch):
    model, graphs = with_a_head(16), '{"cudagraph_capture_sizes": [8]}'
    assert served("org/model", model, "--no-drafts")[:2] == (None, 8)
    assert served(recipe.load("flash-next-mtp2"), model, "--no-drafts")[:2] == (None, 8)
    assert served(recipe.load("flash-next"), model)[0] is served(recipe.load("flash-next-pp"), model)[0] is None
    assert served(own(SERVE_COMPILATION_CONFIG=graphs), model)[0] is None
    assert served("org/model", model, "--spec-method ngram --spec-tokens 3")[:2] == (None, 32)
    assert own(SERVE_SPEC_METHOD="mtp", SERVE_SPEC_TOKENS="2").launch({}, ["--no-drafts"]).arguments == ()
    assert flags.split_name(["--no-drafts", "name", "-tp", "2"]) == (["name"], ["--no-drafts", "-tp", "2"])
    for name, value in ((speculation.VARIABLE, ""), (settings.BATCH_INVARIANT, "1")):
        with monkeypatch.context() as changed:
            changed.setenv(name, value)
            assert served("org/model", model)[0] is None


def test_under_the_expert_cache_the_link_decides(served, monkeypatch):
    assert served("org/model", with_a_head(30))[0].items() >= TWO_DRAFTS.items()
    monkeypatch.setattr(machine, "slowest_link", lambda cards: machine.Link(gigatransfers=8, lanes=4))
    chosen, _, said = served("org/model", with_a_head(90))
    assert chosen is None and "which is too little" in said


def test_batches_that_would_lose_get_fewer_drafts():
    plain = Step(layers=40, dense_bytes=4 * GIB, expert_bytes=18 * GIB, chosen_share=1 / 32, is_split=False)
    drafting = dataclasses.replace(plain, draft_expert_bytes=GIB, draft_head_bytes=GIB // 4)
    assert speculation.best_schedule(plain, drafting, 8)[0] == [[1, 8, 2]]

    plain, drafting = (dataclasses.replace(each, miss_share=0.3) for each in (plain, drafting))
    schedule, gain = speculation.best_schedule(plain, drafting, 16)
    assert gain > 1.1 and [drafts for *_, drafts in schedule] == [2, 1, 0]
    assert [first for first, *_ in schedule] == [1, *(last + 1 for _, last, _ in schedule[:-1])]
    assert json.loads(speculation.speculative_config(schedule))["num_speculative_tokens_per_batch_size"] == schedule


@pytest.mark.server
def test_vllm_takes_the_command_for_qwen3_6_and_the_heads_memory_counts(tmp_path):
    folder = models.write(tmp_path / "qwen", models.QWEN3_6_35B)
    (folder / "headers.json").write_text(json.dumps(MODEL | QWEN))
    (answer,) = ask(tmp_path, {"recipe": [1, f"SERVE_MODEL={folder}", "serve", "qwen3.6-35b", "--dry-run"]}).values()
    assert json.dumps(TWO_DRAFTS) in answer["stdout"] and "[3, 6, 12, 24]" in answer["stdout"]
    # 256 experts of 3 x 512 x 2,048 in int8 are 0.76 GiB, and 248,320 x 2,048 in int4 are 0.24.
    assert "its draft head (MTP, 1.0 GiB)" in answer["stderr"] and answer["context"] >= 65536, answer["stderr"]
