"""How recipes and models are fitted to the cards, with a stand-in for vLLM."""

import dataclasses
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.serve.stand_in import model_of
from vllm_rdna_moe.cards import GIB
from vllm_rdna_moe.plugin import host_memory
from vllm_rdna_moe.serve import fitting, layouts, machine, parsers, recipe
from vllm_rdna_moe.serve.console import UserError
from vllm_rdna_moe.serve.dry_run import BuildRefusal, Refusal, configure, dry_run
from vllm_rdna_moe.serve.machine import Card
from vllm_rdna_moe.serve.recipe import Launch, Recipe
from vllm_rdna_moe.settings import EXPERT_CACHE

V620 = Card("AMD Radeon PRO V620", "gfx1030", 32 * GIB)
RYZEN = Card("AMD Radeon Graphics", "gfx1036", 64 * GIB, built_in=True)
XTX = Card("RX 7900 XTX", "gfx1100", 24 * GIB)
RX6800 = Card("RX 6800", "gfx1030", 16 * GIB)


def busy(card, gib):
    return dataclasses.replace(card, free_bytes=card.memory_bytes - int(gib * GIB))


def resident(weight_gib):
    return model_of(weight_gib, no_cache="our kernels do not run its experts")


def own(**values):
    return Recipe("mine", {"SERVE_MODEL": "org/model", **values})


@pytest.fixture
def fit(monkeypatch):
    """Fit as `serve` does, on a host with 24 GiB available, and return the launch."""

    def fit(subject, model, cards, arguments="", **options):
        monkeypatch.setattr(layouts, "dry_run", model)
        monkeypatch.setattr(machine, "torch_build", lambda: machine.TorchBuild("7.2", None, (), tuple(cards)))
        return fitting.fit_here(subject, arguments.split(), **options).launch({}, arguments.split())

    monkeypatch.setattr(machine, "isolated", lambda question, *arguments, variables: question(*arguments))
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 24 * GIB)
    monkeypatch.setattr(host_memory, "can_lock", lambda size: True)
    monkeypatch.setattr(fitting, "_for_architecture", lambda layout: {})
    return fit


def layout_of(launch):
    sizes = (int(launch.option(f"--{kind}-parallel-size") or 1) for kind in ("tensor", "pipeline"))
    return *sizes, launch.option("--enable-expert-parallel") == "true", int(launch.option("--max-model-len") or 0)


@pytest.mark.parametrize(
    ("cards", "environment", "chosen"),
    [
        ([V620, V620], {}, (f"2 x {V620.name}", None)),
        ([RYZEN, V620], {}, (V620.name, "1")),
        ([V620, XTX, RYZEN, XTX], {}, (f"2 x {XTX.name}", "1,3")),
        ([XTX, V620, XTX], {"HIP_VISIBLE_DEVICES": "2,0,1"}, (XTX.name, None)),
        ([busy(V620, 20), V620], {}, (f"2 x {V620.name}", "1,0")),
        ([busy(V620, 0.4), V620], {}, (f"2 x {V620.name}", None)),
    ],
)
def test_the_cards_are_of_one_kind_never_the_processors_and_idle_ones_first(cards, environment, chosen):
    place = machine.hardware(cards, environment)
    assert (str(place), place.variables.get("HIP_VISIBLE_DEVICES")) == chosen


# One card has 0.92 * 32 - 2 = 27.44 GiB to use, and each of several 26.94. A layout is the tensor and pipeline sizes,
# whether experts are dealt out whole, and the context.
@pytest.mark.parametrize("subject", ["org/model", recipe.load("qwen3-30b")], ids=["model", "recipe"])
@pytest.mark.parametrize(
    ("model", "cards", "arguments", "layout"),
    [
        (model_of(16), 4, "", (1, 1, False, 131072)),
        (model_of(23), 4, "", (1, 1, False, 71 * 1024)),
        (model_of(26), 1, "", (1, 1, False, 23 * 1024)),
        (model_of(26), 4, "", (2, 1, False, 131072)),
        (model_of(70), 4, "", (4, 1, False, 131072)),
        (model_of(70, most_shards=2), 4, "", (4, 1, True, 131072)),
        (model_of(70), 3, "", (1, 3, False, 131072)),
        (model_of(70, heads=24), 4, "", (3, 1, False, 131072)),
        (model_of(16, most_shards=2), 4, "-tp 4", (4, 1, True, 131072)),
        (model_of(16, most_shards=2), 4, "-tp 4 --no-enable-expert-parallel", (4, 1, False, 131072)),
        (model_of(23), 4, "--max-model-len 262144", (2, 1, False, 262144)),
        (model_of(45), 3, "--max-model-len 262144", (1, 3, False, 262144)),
        (model_of(26), 4, "--max-model-len 8192", (1, 1, False, 8192)),
    ],
)
def test_the_fewest_cards_that_leave_an_ample_context(fit, subject, model, cards, arguments, layout):
    launch = fit(subject, model, [V620] * cards, arguments)
    assert layout_of(launch) == layout
    assert launch.variables.get("NCCL_PROTO") == (None if layout[:2] == (1, 1) else "Simple")


@pytest.mark.parametrize(
    ("cards", "layout"), [([V620] * 8, (4, 1)), ([V620] * 3, (1, 3)), ([RX6800] * 8, (8, 1))], ids=["8", "3", "small"]
)
def test_a_bundled_recipes_cards_are_taken_if_they_are_there_and_hold_it(fit, cards, layout):
    assert layout_of(fit(recipe.load("gpt-oss-120b"), model_of(60), cards))[:2] == layout


@pytest.mark.parametrize(
    ("cards", "arguments", "layout"),
    [
        ([V620] * 8, "", (1, 4)),
        ([V620] * 3, "", (1, 3)),
        ([RX6800] * 8, "", (1, 6)),
        ([V620] * 4, "-tp 4", (4, 1)),
        ([V620] * 4, "-pp 3", (1, 3)),
    ],
)
def test_a_pipelines_recipe_stays_a_pipeline_unless_the_user_says(fit, cards, arguments, layout):
    assert layout_of(fit(recipe.load("flash-next-pp"), model_of(60), cards, arguments))[:2] == layout


@pytest.mark.parametrize("name", ["qwen3-30b", "qwen3.6-35b", "demo-radeon"])
def test_a_released_recipe_that_fits_runs_as_it_was_stored(fit, name):
    stored = recipe.load(str(Path(__file__).parents[1] / f"cli/samples/release-0.1/{name}.env"))
    assert fit(stored, model_of(4 if "demo" in name else 16), [V620] * 2) == stored.launch({})


def test_what_a_users_recipe_sets_wins_and_the_rest_is_fitted(fit):
    mine = own(SERVE_TENSOR_PARALLEL_SIZE="2", SERVE_DISABLE_EXPERT_PARALLEL="1", NCCL_PROTO="LL")
    launch = fit(mine, model_of(50, most_shards=1), [V620] * 4)
    assert layout_of(launch) == (2, 1, False, 62 * 1024)
    assert (launch.variables["NCCL_PROTO"], launch.variables["HSA_NO_SCRATCH_RECLAIM"]) == ("LL", "1")
    assert fit(own(SERVE_MAX_MODEL_LEN=""), model_of(26), [V620]).arguments == ()


def test_cards_that_the_user_asks_for_need_not_be_of_one_kind(fit):
    launch = fit(own(SERVE_TENSOR_PARALLEL_SIZE="2"), model_of(20), [V620, RX6800])
    assert layout_of(launch) == (2, 1, False, 71 * 1024) and "HIP_VISIBLE_DEVICES" not in launch.variables
    with pytest.raises(UserError, match="does not fit RX 6800"):
        fit(own(), resident(20), [V620, RX6800], "--device-ids 1")


def test_a_context_that_misses_by_less_than_the_estimate_may_err_is_left_to_vllm(fit, capsys):
    assert layout_of(fit(own(SERVE_MAX_MODEL_LEN="32768"), model_of(26), [V620]))[3] == 32768
    assert "only about 23,552 tokens of that context fit" in capsys.readouterr().err


def test_a_model_that_cannot_be_built_without_weights_stops_all_but_a_users_recipe(fit):
    def fail(launch):
        raise BuildRefusal("no such op on the meta device")

    assert fit(own(), fail, [V620]) == own().launch({})
    with pytest.raises(UserError, match="cannot be served: no such op"):
        fit("org/model", fail, [V620])


def test_it_plans_for_the_memory_that_is_free(fit):
    launch = fit("org/model", model_of(22), [busy(V620, 4)])  # (28 - 0.5) / 32 is 0.859, and 0.85 * 32 - 2 - 22 is 3.2.
    assert (launch.option("--gpu-memory-utilization"), launch.option("--max-model-len")) == ("0.85", str(51 * 1024))
    assert fit("org/model", model_of(22), [busy(V620, 1)]).option("--gpu-memory-utilization") is None


def test_a_measurement_takes_the_context_that_it_needs_and_may_wait_for_the_card(fit):
    launch = fit(recipe.load("qwen3-30b"), model_of(16), [busy(V620, 30)], context=32768, idle=True)
    assert layout_of(launch) == (1, 1, False, 32768) and not launch.option("--gpu-memory-utilization")


@pytest.mark.parametrize(
    ("name", "model", "cards", "arguments", "message"),
    [
        ("qwen3-30b", resident(30), [RX6800], "", "RX 6800 (16.0 GiB): its weights take 30.0 GiB and 4,096 tokens"),
        ("gpt-oss-120b", resident(60), [V620], "", "its weights take 60.0 GiB and 4,096 tokens of context 0.2 GiB"),
        ("gpt-oss-120b", resident(70), [V620] * 2, "", "V620 (32.0 GiB each): its weights take 35.0 GiB a card"),
        ("qwen3-30b", model_of(16), [V620], "-tp 2", "it takes 2 cards (--tensor-parallel-size 2), and there is 1"),
        ("qwen3-30b", model_of(16), [V620], "-pp 2", "V620, 32.0 GiB. Its weights take 16.0 GiB in all"),
        ("qwen3-30b", resident(28), [busy(V620, 3)], "", "with the 3.0 GiB that other programs hold and --gpu-memory"),
        ("qwen3-30b", model_of(16), [busy(V620, 3)], "--gpu-memory-utilization 0.95", "free): lower it to 0.89"),
        ("gpt-oss-120b", model_of(60), [V620], "", "keeps 59.0 GiB there, beside about 5.8 GiB for the server itself"),
        ("qwen3-30b", model_of(28), [V620], "", "It would fit with --gpu-memory-utilization 0.95"),
        ("qwen3-30b", model_of(200), [RX6800], "", "cannot help, since the other weights and the smallest cache take"),
        ("qwen3-30b", model_of(31), [V620], "--cpu-offload-gb 500", "the host's memory: it keeps 30.0 GiB there"),
        ("qwen3-30b", model_of(16), [V620], "--kv-offloading-size 64", "keeps 64.0 GiB there"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_sizes(fit, name, model, cards, arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        fit(recipe.load(name), model, cards, arguments)


@pytest.mark.parametrize(
    ("model", "card", "arguments", "setting"),
    [
        (resident(28), V620, "", "--gpu-memory-utilization 0.95"),
        (resident(15.6), RX6800, "", "--cpu-offload-gb 4"),
        (resident(12), busy(RX6800, 1.5), "--gpu-memory-utilization 0.8", "--cpu-offload-gb 2"),
        (resident(23), V620, "--max-model-len 262144", "--max-model-len 72704"),
    ],
)
def test_a_near_miss_names_a_setting_with_which_it_does_fit(fit, model, card, arguments, setting):
    with pytest.raises(UserError, match=f"(It would fit|, or) with {setting}[.,]"):
        fit("org/model", model, [card], arguments)
    assert layout_of(fit("org/model", model, [card], f"{arguments} {setting}"))[3] >= 4096


@pytest.fixture
def large_host(fit, monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 128 * GIB)


# Beside chunks of 8,192 tokens, a V620 has 26.31 GiB to use, each of several 25.81, and an RX 6800 11.59. The other
# weights take 1 GiB in all, and 65,536 tokens 4 GiB.
@pytest.mark.parametrize(
    ("model", "cards", "arguments", "layout", "size"),
    [
        (model_of(20), [RX6800], "", (1, 1, False, 65536), "6.5"),
        (model_of(20), [RX6800] * 2, "", (2, 1, False, 71 * 1024), None),
        (model_of(60), [V620], "", (1, 1, False, 65536), "21.3"),
        (model_of(70), [V620] * 2, "", (2, 1, False, 65536), "23.3"),
        (model_of(100), [V620] * 3, "", (1, 3, False, 65536), "24.1"),
        (model_of(70, most_shards=1), [V620] * 2, "", (2, 1, True, 65536), "23.3"),
        (model_of(20, context=32768), [RX6800], "", (1, 1, False, 32768), "8.5"),
        (model_of(20), [RX6800], "--max-model-len 8192", (1, 1, False, 8192), "10"),
        (model_of(20), [RX6800], "--max-num-batched-tokens 2048", (1, 1, False, 65536), "7.7"),
        (model_of(20), [RX6800], f"--kv-cache-memory-bytes {GIB}", (1, 1, False, 16384), "9.5"),
        (model_of(60), [RX6800], "", (1, 1, False, 53 * 1024), "7.2"),
    ],
)
def test_more_cards_come_first_and_then_the_expert_cache(fit, large_host, model, cards, arguments, layout, size):
    launch = fit(recipe.load("qwen3-30b"), model, cards, arguments)
    assert (layout_of(launch), launch.variables.get(EXPERT_CACHE)) == (layout, size)
    assert launch.option("--max-num-batched-tokens") == ("8192" if size and "batched" not in arguments else "2048")


def test_chunks_stay_short_where_long_ones_would_take_much_of_the_room(fit, large_host):
    # Of its 7.2 GiB, 1 is other weights, 3.9 the smallest cache and 0.25 the shortest context. Long chunks take 1.1.
    launch = fit(own(), model_of(60), [dataclasses.replace(RX6800, memory_bytes=10 * GIB)])
    assert launch.option("--max-num-batched-tokens") == "2048" and EXPERT_CACHE in launch.variables


def test_it_says_how_it_divided_the_card(fit, large_host, capsys):
    fit(own(SERVE_MAX_NUM_BATCHED_TOKENS="2048"), model_of(20), [RX6800])
    said = " ".join(capsys.readouterr().err.split())
    assert "the weights and expert cache take 8.7 GiB and 65,536 tokens of context 4.0 GiB" in said
    assert "its experts (19.0 GiB) lie in host memory, and a cache of 7.7 GiB on the card holds 34% of them" in said
    assert "Without the expert cache, its weights take 20.0 GiB" in said
    assert "chunks of 2,048 tokens" in said and "--max-num-batched-tokens 8192 reads long ones faster" in said


def test_a_users_expert_cache_wins_and_counts_in_the_fit(fit, large_host, monkeypatch):
    launch = fit(own(**{EXPERT_CACHE: "9"}), model_of(20), [RX6800])
    assert (launch.variables[EXPERT_CACHE], layout_of(launch)) == ("9", (1, 1, False, 25 * 1024))
    assert launch.option("--max-num-batched-tokens") == "8192"
    for value, message in {
        "80%": f"take 17.4 GiB with the expert cache, .* It would fit with {EXPERT_CACHE}=10.3",
        "0.1": "is too small for this model",
        "off": f"cannot help, since {EXPERT_CACHE} turns it off",
    }.items():
        monkeypatch.setenv(EXPERT_CACHE, value)
        with pytest.raises(UserError, match=message):
            fit("org/model", model_of(20), [RX6800])
    monkeypatch.setenv(EXPERT_CACHE, "4")
    with pytest.raises(UserError, match="is set, but our kernels do not run its experts"):
        fit("org/model", resident(20), [RX6800])


def test_too_low_a_limit_on_locked_memory_is_refused_with_the_settings(fit, large_host, monkeypatch):
    monkeypatch.setattr(host_memory, "can_lock", lambda size: size < 10 * GIB)
    with pytest.raises(UserError, match=r"19\.0 GiB of host memory must be locked") as refusal:
        fit("org/model", model_of(20), [RX6800])
    for word in ("ulimit -l", "LimitMEMLOCK=infinity", "--ulimit memlock=-1", "No weights were downloaded"):
        assert word in str(refusal.value)
    fit("org/model", model_of(20), [dataclasses.replace(RX6800, memory_bytes=10 * GIB)] * 2)  # Each locks its half.


@pytest.mark.parametrize(
    ("cards", "lockable_gib", "expected"),
    [
        (4, 128, "it keeps 96.0 GiB in host memory"),
        (4, 1, "stays in its files, since 24.0 GiB of host memory must be locked"),
        (1, 128, "(96.0 GiB) stays in its files, since it needs 104.0 GiB to be pinned, and 52.8 GiB are left for it"),
    ],
)
def test_the_ngram_table_is_pinned_only_if_it_can_be(
    fit, large_host, monkeypatch, capsys, cards, lockable_gib, expected
):
    monkeypatch.setattr(host_memory, "can_lock", lambda size: size <= lockable_gib * GIB)
    fit(recipe.load("flash-next"), model_of(70, table_gib=96), [V620] * cards)
    assert expected in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("ports", "nodes", "level"),
    [
        ([1, 1, 1, 1], [0, 0, 0, 0], "PXB"),
        ([1, 1, 2, 2], [0, 0, 1, 1], "PXB"),
        ([1, 2, 3, 4], [-1, -1, -1, -1], "PHB"),
        ([1, 1, 2, 3], [0, 0, 0, 0], "PHB"),
        ([1, 2], [0, 1], None),
    ],
    ids=["one switch", "two switches", "no switch", "two beside a switch", "two sockets"],
)
def test_direct_copies_are_allowed_as_far_as_the_board_needs(fit, tmp_path, monkeypatch, ports, nodes, level):
    cards = []
    for bus, (port, node) in enumerate(zip(ports, nodes, strict=True), 1):
        bridges = f"pci0000:00/0000:00:0{port}.1/0000:{bus}1:00.0/0000:{bus}2:00.0"  # The last two are on the card.
        device = tmp_path / bridges / f"0000:{bus}3:00.0"
        device.mkdir(parents=True)
        (device / "numa_node").write_text(f"{node}\n")
        (tmp_path / device.name).symlink_to(device)
        cards.append(dataclasses.replace(V620, address=device.name))
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
    assert (
        fit(recipe.load("qwen3-30b"), model_of(16), cards, f"-tp {len(cards)}").variables.get("NCCL_P2P_LEVEL") == level
    )


@pytest.mark.parametrize(
    ("model_type", "name", "template", "expected"),
    [
        ("qwen3_moe", "x", "<tool_call> add_generation_prompt enable_thinking", ("hermes", "qwen3")),
        ("qwen3_moe", "x", "split('<think>') add_generation_prompt assistant", ("hermes", None)),
        ("qwen3_next", "x", "add_generation_prompt assistant <think>", ("hermes", "qwen3")),
        ("qwen3_moe", "x", "<tool_call><function= add_generation_prompt", ("qwen3_coder", None)),
        ("qwen3_moe", "qwen3-coder-30b-a3b-instruct", None, ("qwen3_coder", None)),
        ("qwen3_5_moe", "qwen3.6-35b-a3b", None, ("qwen3_coder", "qwen3")),
        ("gpt_oss", "x", "add_generation_prompt", ("openai", "openai_gptoss")),
        ("granitemoehybrid", "x", None, ("granite4", None)),
        ("mixtral", "x", "[INST]", (None, None)),
    ],
)
def test_parsers_go_by_the_architecture_and_the_chat_template(model_type, name, template, expected):
    assert parsers.choose(model_type, name, template) == expected


def test_vllm_has_every_parser_that_we_name():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    tools, reasoning = map(set, zip(*parsers.BY_TYPE.values(), strict=True))
    assert tools <= set(ToolParserManager.list_registered())
    assert reasoning - {None} <= set(ReasoningParserManager.list_registered())


def test_a_model_whose_code_cannot_be_imported_is_refused_with_the_cause(monkeypatch, request):
    from vllm.model_executor.models import registry

    from vllm_rdna_moe.serve import arguments

    def inspect(*_):
        raise RuntimeError("Error raised in subprocess:\nModuleNotFoundError: No module named 'torchvision'")

    def engine_config(*_):
        registry._try_inspect_model_cls.__wrapped__("MixtralForCausalLM", SimpleNamespace(inspect_model_cls=inspect))
        registry.ModelRegistry._raise_for_unsupported(["MixtralForCausalLM"])

    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    monkeypatch.setattr(registry.logger, "filters", [])
    monkeypatch.setattr(arguments, "engine_config", engine_config)
    with pytest.raises(Refusal, match=r"failed to be inspected: ModuleNotFoundError: No module named 'torchvision'$"):
        configure(Launch("org/model", (), {}))

    def build(_):  # Once vLLM has cached what it learnt of a model, only building it imports its code.
        with pytest.raises(ValueError, match="failed to be inspected") as error:
            engine_config()
        return SimpleNamespace(refusal=str(error.value))

    monkeypatch.setattr(arguments, "engine_config", lambda *_: None)
    monkeypatch.setattr("vllm_rdna_moe.serve.dry_model.build", build)
    with pytest.raises(Refusal, match=r"failed to be inspected: ModuleNotFoundError: No module named 'torchvision'$"):
        dry_run(Launch("org/model", (), {}))
