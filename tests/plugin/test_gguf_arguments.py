"""The way into vLLM for a GGUF file's name, and what it refuses. No test here builds a model."""

import functools
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from tests import gguf_files
from tests.checkpoints.gguf_writing import draft_head, without_draft_head
from tests.plugin.rdna2.moved_targets import damaged, damages
from vllm_rdna_moe.checkpoints.gguf import METHOD, GgufError, tokenizer_for
from vllm_rdna_moe.plugin import entry, patching

FILE = str(gguf_files.path("qwen3moe"))
WITH_A_HEAD = str(gguf_files.path("qwen35moe"))


@pytest.fixture
def arguments(stock_vllm, monkeypatch):
    """Return vLLM's `EngineArgs`, whose two ways to a config give back the arguments as they then are."""
    from vllm import plugins
    from vllm.engine.arg_utils import EngineArgs

    monkeypatch.setattr(plugins, "plugins_loaded", True)
    monkeypatch.setattr(EngineArgs, "create_model_config", lambda self: self)
    monkeypatch.setattr(EngineArgs, "create_engine_config", lambda self: self.create_model_config())
    with patching.temporarily():
        yield EngineArgs


@pytest.fixture
def configure(arguments):
    def configured(name=FILE, **options):
        entry.register()
        return arguments(name, **options).create_engine_config()

    return configured


def test_the_name_gives_way_to_a_folder_and_is_still_the_one_that_is_served(configure, log):
    made = configure(revision="main")
    config = json.loads(Path(made.model, "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == METHOD
    assert (made.served_model_name, made.revision) == ([FILE], None)
    assert made.tokenizer == str(tokenizer_for(Path(made.model)))
    assert log.messages[-1] == f"rdna_moe: {FILE} is loaded by vllm-rdna-moe"
    assert made.create_engine_config().model == made.model and made.served_model_name == [FILE]
    assert configure(served_model_name=["mine"]).served_model_name == ["mine"]
    assert configure("org/model").model == "org/model"


@pytest.mark.parametrize("name", ["qwen35moe", "qwen4exp"])
def test_vllm_loads_the_tokenizer_as_it_stands_and_without_complaint(configure, name):
    from vllm.tokenizers import get_tokenizer
    from vllm.transformers_utils.config import get_config

    folder = configure(str(gguf_files.path(name))).tokenizer
    get_config(folder, trust_remote_code=False)  # vLLM would log its failure as an error, twice.
    tokenizer = get_tokenizer(folder)
    assert tokenizer.encode("e\u0301") != tokenizer.encode("\xe9")
    assert all(tokenizer.encode(text) == ids for text, ids in gguf_files.token_ids(name))


def test_old_habits_and_the_files_name_in_other_options_are_understood(configure):
    made = configure(load_format="gguf", quantization="gguf", config_format="gguf", tokenizer=FILE)
    assert (made.load_format, made.quantization, made.config_format) == ("auto", None, "auto")
    assert made.tokenizer == configure().tokenizer
    assert configure(tokenizer="org/model", load_format="dummy").tokenizer == "org/model"
    assert configure(tokenizer=WITH_A_HEAD).tokenizer == configure(WITH_A_HEAD).tokenizer != made.tokenizer
    made = configure(WITH_A_HEAD, speculative_config={"method": "mtp", "model": WITH_A_HEAD})
    assert made.speculative_config["model"] == made.model


def test_a_draft_head_in_another_file_is_taken_only_for_drafts_and_the_log_names_it(configure, log, tmp_path):
    model = str(without_draft_head(WITH_A_HEAD, tmp_path / "tiny.gguf"))
    beside, named = (str(draft_head(WITH_A_HEAD, tmp_path / name)) for name in ("mtp-tiny.gguf", "other.gguf"))

    def heads(made):
        return json.loads(Path(made.model, "config.json").read_bytes())["mtp_num_hidden_layers"]

    assert heads(configure(model)) == heads(configure(model, spec_method="ngram")) == 0
    assert heads(configure(model, speculative_config={"method": "mtp"})) == 1
    assert log.messages[-1].endswith(f"is loaded by vllm-rdna-moe. Its draft head is {beside}")
    for options in ({"spec_model": named}, {"speculative_config": {"method": "mtp", "model": named}}):
        made = configure(model, **options)
        assert heads(made) == 1 and any(line.endswith(f"Its draft head is {named}") for line in log.messages)
        assert (made.speculative_config, made.spec_model) == ({"method": "mtp", "model": made.model}, None)
    with pytest.raises(GgufError, match=f"org/model cannot be served, since its draft {named} is a GGUF file"):
        configure("org/model", spec_model=named)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"load_format": "runai_streamer"}, "--load-format runai_streamer"),
        ({"quantization": "awq"}, "--quantization awq"),
        ({"quantization_config": {"linear": "fp8_per_tensor"}}, "--quantization-config"),
        ({"hf_config_path": "org/model"}, "--hf-config-path"),
        ({"model_impl": "transformers"}, "--model-impl transformers"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"enable_eplb": True}, "--enable-eplb"),
        ({"enable_elastic_ep": True}, "--enable-elastic-ep"),
        ({"weight_transfer_config": {}}, "--weight-transfer-config"),
        ({"speculative_config": {"method": "mtp"}}, "none is in the file or lies with it"),
        ({"spec_method": "mtp"}, "none is in the file or lies with it"),
        ({"spec_model": WITH_A_HEAD, "spec_method": "eagle3"}, "for the method mtp and not eagle3"),
        ({"speculative_config": {"draft-lm-head-quantization": "fp8"}}, "draft_lm_head_quantization"),
    ],
)
def test_what_cannot_work_is_refused_by_name(configure, options, cause):
    with pytest.raises(GgufError, match=f"^rdna_moe: {FILE} cannot be served, since .*{cause}"):
        configure(**options)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"enabled": False}, "VLLM_RDNA_MOE=0 turns the plugin off"),
        ({"emulate": None}, "without a Radeon the plugin is off unless VLLM_RDNA_MOE=1"),
        ({"kernels": frozenset({"experts", "router"})}, "VLLM_RDNA_MOE_KERNELS leaves out linear"),
        ({"kernels": frozenset()}, "VLLM_RDNA_MOE_KERNELS leaves out experts and linear"),
    ],
)
def test_without_our_kernels_the_start_stops(configure, setting, monkeypatch, asked, cause):
    monkeypatch.setattr(torch.version, "hip", None)
    setting(**asked)
    with pytest.raises(GgufError, match=f"runs only on our kernels, and {cause}$"):
        configure()


def test_with_the_plugin_off_a_name_that_vllm_may_know_is_left_to_it(configure, setting, tmp_path):
    setting(enabled=False)
    for name in ("model.gguf", "config.json"):
        (tmp_path / name).touch()
    assert [configure(name).model for name in (str(tmp_path), "org/model-GGUF")] == [str(tmp_path), "org/model-GGUF"]


def test_a_refusal_that_nothing_catches_is_one_line(configure, capsys, monkeypatch):
    from vllm_rdna_moe.plugin.gguf.arguments import _spare_refusals_a_traceback

    others = []
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: others.append(kind))
    _spare_refusals_a_traceback.cache_clear()
    with pytest.raises(GgufError) as refusal:
        configure("absent.gguf")
    capsys.readouterr()
    sys.excepthook(refusal.type, refusal.value, refusal.tb)
    sys.excepthook(KeyError, KeyError(), None)
    assert (capsys.readouterr().err, others) == ("rdna_moe: absent.gguf: there is no such file.\n", [KeyError])


def test_offline_a_name_on_the_hub_is_not_taken_for_a_repositorys(arguments, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    entry.register()
    assert arguments("org/model:Q4_K_M", tokenizer="org/model:Q4_K_M").model == "org/model:Q4_K_M"


def test_if_vllm_has_moved_what_a_file_needs_only_files_are_refused(arguments, configure):
    from vllm_rdna_moe.plugin import families, linear
    from vllm_rdna_moe.plugin.gguf import loading

    for patch in (*loading.PATCHES, linear.HOOK.patches[-1]):
        for damage in damages(patch):
            with damaged(patch, damage), patching.temporarily():
                families._on.clear()
                with pytest.raises(GgufError, match=r"runs only on our kernels, and (vLLM .* has moved|those of the)"):
                    configure()
                assert configure("org/model").model == "org/model"


def register_the_other_plugin(arguments, monkeypatch):
    """Do to the arguments what vllm-gguf-plugin 0.0.5 does."""
    stock = arguments.create_model_config

    @functools.wraps(stock)
    def theirs(self):
        if self.model.endswith(".gguf"):
            self.quantization = self.load_format = self.config_format = "gguf"
            self.model_weights, self.model = self.model, str(Path(self.model).parent)
        return stock(self)

    monkeypatch.setitem(sys.modules, "vllm_gguf_plugin", ModuleType("vllm_gguf_plugin"))
    arguments.create_model_config = theirs


@pytest.mark.parametrize("way", ["create_engine_config", "create_model_config"])
@pytest.mark.parametrize("first", ["ours", "theirs"])
@pytest.mark.parametrize("enabled", [None, False])
def test_beside_the_other_plugin_the_log_says_who_loads_the_file(
    arguments, monkeypatch, setting, log, way, first, enabled
):
    setting(enabled=enabled)
    plugins = [entry.register, functools.partial(register_the_other_plugin, arguments, monkeypatch)]
    for register in plugins if first == "ours" else reversed(plugins):
        register()
    made = getattr(arguments(FILE), way)()
    (line,) = (line for line in log.messages if FILE in line)
    if enabled is False:
        assert (made.load_format, made.model_weights) == ("gguf", FILE)
        assert line.endswith("is left to vllm-gguf-plugin, as VLLM_RDNA_MOE=0 turns the plugin off")
    else:
        assert (made.load_format, made.quantization, made.config_format) == ("auto", None, "auto")
        assert made.model_weights == made.model and Path(made.model, "config.json").exists()
        assert line.endswith("is loaded by vllm-rdna-moe, and not by vllm-gguf-plugin")


def test_weights_are_not_reloaded_and_another_checkpoints_draft_takes_nothing_from_the_file(plugin):
    from vllm_rdna_moe.plugin.gguf import loading
    from vllm_rdna_moe.plugin.gguf.quant_config import GgufConfig

    def built_under(model_config):
        def create_model(loader, config, *_):
            return SimpleNamespace(modules=list, named_modules=list, quant_config=config.quant_config)

        return loading._build(create_model, None, config, model_config).quant_config

    config = SimpleNamespace(quant_config=GgufConfig({}))
    ours, other = SimpleNamespace(quantization=METHOD), SimpleNamespace(quantization=None)
    assert built_under(other) is None and built_under(ours) is config.quant_config is not None
    with pytest.raises(RuntimeError, match="GGUF file cannot be reloaded"):
        loading.WORKER_PATCHES[0].find()(SimpleNamespace(model_config=ours))
