"""Which layers are taken, and what the log says of them."""

from functools import partialmethod
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.plugin import summary
from tests.plugin.layers import NAME, Experts, LeftToVllm, build, finish
from tools.make_checkpoint import Format, quantization_config
from vllm_rdna_moe.checkpoints import CheckpointError
from vllm_rdna_moe.plugin import decisions
from vllm_rdna_moe.settings import CacheSize

pytestmark = pytest.mark.usefixtures("plugin")
GPTQ, AWQ = quantization_config(Format.GPTQ, 32), quantization_config(Format.AWQ, 32)
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def compressed(scheme=None, top=None, **weights):
    config = quantization_config(Format.SYMMETRIC, 32)
    group = config["config_groups"]["experts"]
    group["weights"] |= weights
    group |= scheme or {}
    return config | (top or {})


def quark(top=None, inputs=None, **weights):
    weights = {"dtype": "int4", "qscheme": "per_group", "group_size": 32, "symmetric": True} | weights
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "exclude": [],
        "global_quant_config": {"weight": weights, "input_tensors": inputs},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    } | (top or {})


def reason(log, config=GPTQ, *sizes, **options):
    with pytest.raises(LeftToVllm):
        build(config, *sizes, **options)
    (left,) = summary.left(log.text)
    assert left.layer == NAME
    return left.reason


def in_layer(index):
    return [f"model.layers.{index}.mlp.experts.{expert}.{name}" for expert in range(4) for name in PROJECTIONS]


INT4, INT8 = (compressed(num_bits=bits)["config_groups"]["experts"] for bits in (4, 8))
MIXED = {
    "compressed-tensors": compressed(
        top={
            "config_groups": {"a": INT4 | {"targets": ["Linear"]}, "b": INT8 | {"targets": [r"re:.*layers\.1\..*"]}},
            "ignore": in_layer(2),
        }
    ),
    "gptq": GPTQ | {"dynamic": {r"+:.*layers\.1\..*_proj": {"bits": 8}, r"-:.*layers\.2\.mlp\.experts$": {}}},
    "auto-round": AUTO_ROUND
    | {"extra_config": {name: {"bits": bits} for index, bits in ((1, 8), (2, 16)) for name in in_layer(index)}},
    "quark": quark(
        top={
            "layer_quant_config": {"*layers.1.*": quark(dtype="int8", qscheme="per_channel")["global_quant_config"]},
            "exclude": in_layer(2),
        }
    ),
}


@pytest.mark.parametrize("config", MIXED.values(), ids=MIXED)
@pytest.mark.parametrize("required", [None, True])
def test_an_int4_an_int8_and_a_16_bit_layer_are_each_taken_in_their_format(config, required, setting, log):
    setting(enabled=required)
    layers = [build(config, name=f"model.layers.{index}.mlp.experts") for index in (0, 1, 2)]
    assert [layer.quant_method.shard.scheme.w13.format for layer in layers] == ["int4", "int8", "fp16"]
    assert not summary.left(log.text)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"engine": {"lora_config": SimpleNamespace()}}, "LoRA"),
        ({"activation": "situ"}, "situ"),
        ({"hidden": 264}, "264"),
    ],
)
def test_16_bit_experts_that_we_cannot_serve_are_left_even_where_our_kernels_are_required(options, named, log, setting):
    setting(enabled=True)
    assert named in reason(log, None, **options)


def test_awqs_list_of_unconverted_modules():
    config = AWQ | {"modules_to_not_convert": ["gate", *in_layer(0)]}
    assert build(config).quant_method.loader.stored == "fp16"
    assert build(config, name="model.layers.1.mlp.experts").quant_method.method_name == "RdnaMoEMethod"


def test_one_line_for_what_was_taken_and_one_for_each_reason(log, setting, monkeypatch, tmp_path):
    from vllm_rdna_moe.plugin import experts, families

    setting(fp32_accum=False)
    monkeypatch.setenv(decisions.FOLDER, str(tmp_path))
    stock = mock.Mock(**{"maybe_roundup_sizes.return_value": (256, 128), "scheme": None, "bytes_per_weight": None})
    monkeypatch.setattr(families, "_on", {"experts": experts.HOOK})
    log.clear()
    layers = []
    for stored in (Experts(), Experts(Format.W4A8, group=64)):
        layers.append(stored.build())
        list(layers[-1].load_weights(stored.tensors().items()))
    with mock.patch.object(type(layers[0]), "_get_quant_method", partialmethod(_offer_before, stock)):
        layers += [build(None, name=f"model.layers.{index}.mlp.experts", dtype=torch.float32) for index in (2, 3)]
    finish(*layers)
    left = "model.layers.2.mlp.experts stays on vLLM's kernel: its weights are torch.float32, not float16 or bfloat16"
    taken = "2 layers on gfx1030 (emulated): W4A16/W4A8 group 32/64, CAS epilogue, self-check passed; 2 left to vLLM"
    assert log.messages == [f"rdna_moe: {left}", f"rdna_moe: {taken}"]
    (outcome,) = outcomes = decisions.read(tmp_path)
    assert decisions.lines(outcomes) == [taken, left]
    assert [each.ours for each in outcome.decisions] == [True, True, False, False]


def _offer_before(layer, stock_method, *arguments):
    from vllm_rdna_moe.plugin import experts

    return experts._offer(lambda *_: stock_method, layer, *arguments)


STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "dynamic": False}
ROTATION = {"config_groups": {"v": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}
FORMATS_LEFT = [
    (compressed(type="float"), "4-bit float"),
    (quark(is_scale_quant=True), "is_scale_quant"),
    (compressed(group_size=24), "24"),
    (compressed(top={"format": "marlin-24"}), "marlin-24"),
    (compressed({"output_activations": STATIC_INT8}), "outputs"),
    (compressed(top={"transform_config": ROTATION}), "transform_config"),
    (GPTQ | {"checkpoint_format": "bitblas"}, "bitblas"),
    (GPTQ | {"pack_dtype": "int16"}, "int16"),
    (GPTQ | {"dynamic": {".*experts.*": {"sym": False}}}, "asymmetric GPTQ"),
    (GPTQ | {"dynamic": {".*up_proj": {"group_size": 64}}}, "different ways"),
    (AUTO_ROUND | {"sym": False}, "asymmetric AutoRound"),
    (AWQ | {"version": "GEMV"}, "gemv"),
    (quark(qscheme="per_channel"), "per_channel"),
    (quark(ch_axis=0), "axis 0"),
    (quark(top={"algo_config": [{"name": "rotation"}]}), "rotation"),
]


@pytest.mark.parametrize(("config", "named"), FORMATS_LEFT, ids=[named for _, named in FORMATS_LEFT])
def test_a_4_bit_format_that_we_cannot_read_is_left_with_its_reason(config, named, log, setting):
    why = reason(log, config)
    assert named in why
    setting(enabled=True)
    with pytest.raises(RuntimeError, match=f"VLLM_RDNA_MOE=1 requires our kernels, but {NAME}.*{named}"):
        build(config)


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
OTHERS_LEFT = [
    (FP8 | {"weight_block_size": [1, 32]}, "blocks of a multiple of 16 rows"),
    (compressed(top={"format": "float-quantized"}, type="float", num_bits=8), "blocks of a multiple of 16 rows"),
    (compressed(num_bits=3), "3-bit int"),
    (quark(dtype="fp6_e2m3", scale_format="e8m0"), "fp6_e2m3"),
]


@pytest.mark.parametrize(("config", "named"), OTHERS_LEFT, ids=[named for _, named in OTHERS_LEFT])
def test_another_width_that_we_cannot_read_is_left_even_where_our_kernels_are_required(config, named, log, setting):
    setting(enabled=True)
    assert named in reason(log, config)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"engine": {"lora_config": SimpleNamespace()}}, "LoRA"),
        ({"engine": {"kernel_config.moe_backend": "triton"}}, "--moe-backend triton"),
        ({"engine": {"load_config.load_format": "sharded_state"}}, "sharded_state"),
        ({"engine": {"scheduler_config.max_num_batched_tokens": 65537}}, "65536"),
        ({"dtype": torch.float32}, "float32"),
        ({"activation": "situ"}, "situ"),
        ({"experts": 1025}, "1024"),
        ({"experts": 64, "top_k": 33}, "top_k is 33"),
        ({"hidden": 264}, "264"),
        ({"intermediate": 144, "ranks": 2}, "tensor parallel size 2"),
    ],
)
def test_what_we_cannot_serve_is_left_with_its_reason(options, named, log):
    assert named in reason(log, **options).replace(",", "")


@pytest.mark.parametrize(("pack_method", "zero_point"), [("order", True), ("order", False), ("reorder", False)])
def test_what_vllm_would_misread_is_not_left_to_it(pack_method, zero_point, log):
    lora = {"lora_config": SimpleNamespace()}
    with pytest.raises(CheckpointError, match=f"{NAME} .* LoRA .* overlooks Quark's pack_method {pack_method}"):
        build(AWQ | {"pack_method": pack_method, "zero_point": zero_point}, engine=lora)
    assert "LoRA" in reason(log, AWQ | {"pack_method": "reorder"}, engine=lora)


def test_floats_that_vllm_would_cast_to_another_kind_are_not_left_to_it():
    with pytest.raises(CheckpointError, match="its fmt is e5m2"):
        build(FP8 | {"fmt": "e5m2"})


def test_a_models_own_layer_class_is_left_with_its_name(log):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    assert "OwnRoutedExperts" in reason(log, routed_experts_cls=type("OwnRoutedExperts", (RoutedExperts,), {}))


def test_requiring_our_kernels_overrides_a_moe_backend(setting):
    setting(enabled=True)
    assert build(GPTQ, engine={"kernel_config.moe_backend": "triton"}).quant_method.method_name == "RdnaMoEMethod"


@pytest.fixture
def on_radeon(setting, monkeypatch):
    def pretend(card):
        from vllm_rdna_moe.plugin import families

        setting(emulate=None)
        monkeypatch.setattr(families, "current_platform", SimpleNamespace(is_cuda_alike=lambda: True))
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", {1: SimpleNamespace(gcnArchName=card)}.get)

    return pretend


MTP = SimpleNamespace(
    method="mtp", target_model_config=SimpleNamespace(hf_text_config=SimpleNamespace(num_hidden_layers=2))
)


@pytest.mark.parametrize(
    ("card", "asked", "name"),
    [
        ("gfx1030", {}, NAME),
        ("gfx1100", {"kernels": frozenset({"experts"})}, NAME),
        ("gfx1100", {"enabled": True}, NAME),
        ("gfx1100", {"expert_cache": CacheSize(50, "%")}, NAME),
        ("gfx1201", {}, "mtp.layers.0.mlp.experts"),
        ("gfx1201", {}, "model.layers.2.mlp.experts"),
    ],
)
def test_16_bit_experts_are_ours_on_rdna2_on_request_and_in_a_draft_head(card, asked, name, on_radeon, setting):
    on_radeon(card)
    setting(**asked)
    assert build(None, name=name, engine={"speculative_config": MTP}).quant_method.loader.stored == "fp16"


@pytest.mark.parametrize("card", ["gfx1100", "gfx1201"])
def test_other_16_bit_experts_keep_the_matrix_unit_and_can_still_be_fitted_to_the_cache(card, on_radeon, log):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    from vllm_rdna_moe.plugin.experts import HOOK, _offer
    from vllm_rdna_moe.serve import dry_model

    layer, config = build(None), VllmConfig()
    ours = list(HOOK.describe(layer, None))
    on_radeon(card)
    assert "matrix unit" in reason(log, None, engine={"speculative_config": MTP})

    stock = mock.Mock(spec=UnquantizedFusedMoEMethod)
    with set_current_vllm_config(config):
        vars(layer)["quant_method"] = _offer(lambda *_: stock, layer, NAME, None, layer.moe_config)
    model = dry_model.DryModel(decisions=tuple(HOOK.describe(layer, None)))
    assert model.left and model.leaves_by_choice and not model.under_expert_cache().left
    assert dry_model._stage(model.left, 0).cached_layers == dry_model._stage(ours, 0).cached_layers != ()


@pytest.mark.parametrize(("card", "taken"), [("gfx1030", True), ("gfx1151:xnack-", True), ("gfx942:sramecc+", False)])
def test_only_a_supported_radeon_is_taken(card, taken, on_radeon, log):
    on_radeon(card)
    if taken:
        assert build(GPTQ).quant_method.method_name == "RdnaMoEMethod"
    else:
        assert "gfx942 is not a supported Radeon" in reason(log)
