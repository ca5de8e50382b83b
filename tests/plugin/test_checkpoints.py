"""Whole checkpoints that other engines have misread, served by vLLM and held to the dequantised model."""

import json
from dataclasses import replace
from operator import itemgetter

import pytest
import torch

from tests.plugin import summary
from tests.plugin.engine import Refused
from tests.plugin.models import EXPERTS, GROUP, HIDDEN, INTERMEDIATE, Model
from tests.plugin.test_tensors import UNCHUNKED
from tools.make_checkpoint import Format, encode, quantization_config, random_projection, words

pytestmark = pytest.mark.server
slow = pytest.mark.slow


def encoded(projections, stored_as):
    return {name: encode(projection, stored_as) for name, projection in projections.items()}


def assert_served(engines, model, folder, layers=2, **options):
    answers = engines.answers(folder, checked=False, kernels=["experts"], **options)
    model.assert_matches(answers)
    assert [taken.layers for taken in summary.taken(answers.log)] == [layers]


@slow
@pytest.mark.parametrize("model_type", ["gpt_oss", "granitemoe", "llama4_text"])
def test_16_bit_experts_that_a_model_loads_in_its_own_way(engines, tmp_path, model_type):
    model = Model.of(model_type, tmp_path)
    assert_served(engines, model, tmp_path / "dense", dtype="float16", hf_overrides=UNCHUNKED)


@pytest.mark.parametrize(
    ("pack_method", "zero_point"),
    [
        ("order", False),
        *(pytest.param(*each, marks=slow) for each in [("order", True), ("reorder", False), ("reorder", True)]),
    ],
)
def test_quarks_awq_export(engines, tmp_path, pack_method, zero_point):
    model = Model.of("qwen3_moe", tmp_path)
    order, flip = [0, 2, 4, 6, 1, 3, 5, 7] if pack_method == "reorder" else None, 0 if zero_point else 8
    stored = {
        name: {"qweight": words(each.codes.T ^ flip, order), "qzeros": words(each.zeros.T ^ flip, order)}
        | {"scales": each.scales.T}
        for name, each in model.int4_experts(symmetric=not zero_point).items()
    }
    config = quantization_config(Format.AWQ, GROUP) | {"zero_point": zero_point, "pack_method": pack_method}
    assert_served(engines, model, model.write(config, stored))


@slow
def test_quarks_awq_export_with_dense_layers_is_right_or_refused(engines, tmp_path):
    model, stored, generator = Model.of("qwen3_moe", tmp_path), {}, torch.Generator().manual_seed(0)
    for name in [name for name in model.tensors if name.endswith("_proj.weight")]:
        each = random_projection(*model.tensors[name].shape, GROUP, True, generator)
        model.tensors[name] = each.dense().float()
        packed = {"qweight": words(each.codes.T ^ 8), "qzeros": words(each.zeros.T ^ 8), "scales": each.scales.T}
        stored[name.removesuffix(".weight")] = packed
    config = quantization_config(Format.AWQ, GROUP) | {"zero_point": False, "pack_method": "order"}
    folder = model.write(config, stored)
    model.assert_matches(engines.answers(folder, checked=False, kernels=["experts", "linear"]))
    with pytest.raises(Refused, match=r"qkv_proj .* are off; .* overlooks Quark's pack_method order"):
        engines.answers(folder, kernels=["experts"])


def test_zero_points_under_a_symmetric_config_are_refused_by_name(engines, tmp_path):
    model = Model.of("qwen3_moe", tmp_path)
    stored = encoded(model.int4_experts(symmetric=False), Format.ASYMMETRIC)
    with pytest.raises(Refused, match=r"layers\.0\.mlp\.experts\.0\.\w+\.weight_zero_point: it holds zero points"):
        engines.answers(model.write(quantization_config(Format.SYMMETRIC, GROUP), stored))


@slow
def test_an_expert_tensor_that_nothing_uses_is_refused_by_loading_and_by_the_dry_run(engines, tmp_path):
    model = Model.of("qwen3_moe", tmp_path)
    stored = encoded(model.int4_experts(), Format.SYMMETRIC)
    stored["model.layers.1.mlp.experts.2"] = {"output_gain": torch.ones(HIDDEN)}
    folder = model.write(quantization_config(Format.SYMMETRIC, GROUP), stored)
    with pytest.raises(Refused, match=r"layers\.1\.mlp\.experts\.2\.output_gain: nothing would use") as refused:
        engines.answers(folder)
    assert engines.dry_model(folder).refusal == str(refused.value)


def test_a_g_idx_that_vllm_would_drop_is_checked(engines, tmp_path):
    model = Model.of("qwen3_moe", tmp_path)
    stored = encoded(model.int4_experts(), Format.GPTQ)
    name = "model.layers.1.mlp.experts.3.up_proj"
    stored[name]["g_idx"] = stored[name]["g_idx"].roll(1)
    with pytest.raises(Refused, match=rf"{name}\.g_idx: .*activation order"):
        engines.answers(model.write(quantization_config(Format.GPTQ, GROUP), stored))


def by_regex(names):
    config = quantization_config(Format.SYMMETRIC, GROUP)
    config["config_groups"]["experts"]["targets"] = [r"re:.*block_sparse_moe\.experts\.\d+\.w[123]$"]
    return Format.SYMMETRIC, config


def by_list(names):
    within_a_block = sorted({name.split(".", 3)[3] for name in names})
    return Format.GPTQ, quantization_config(Format.GPTQ, GROUP) | {"modules_in_block_to_quantize": [within_a_block]}


@pytest.mark.parametrize("named", [by_regex, pytest.param(by_list, marks=slow)])
def test_minimax_m2_whose_files_and_modules_differ_in_name(engines, tmp_path, named):
    model = Model.of("minimax_m2", tmp_path)
    projections = model.int4_experts()
    assert "model.layers.0.block_sparse_moe.experts.0.w1" in projections
    stored_as, config = named(projections)
    assert_served(engines, model, model.write(config, encoded(projections, stored_as)))


@slow
def test_lfm2_in_awq_with_a_float_tensor_beside_its_experts(engines, tmp_path):
    model = Model.of("lfm2_moe", tmp_path)
    assert "model.layers.0.feed_forward.expert_bias" in model.tensors
    stored = encoded(model.int4_experts(symmetric=False), Format.AWQ)
    assert_served(engines, model, model.write(quantization_config(Format.AWQ, GROUP), stored))


@slow
@pytest.mark.parametrize(("stored_as", "key"), [(Format.AWQ, "modules_to_not_convert"), (Format.SYMMETRIC, "ignore")])
def test_layers_excluded_by_a_glob_stay_in_16_bits(engines, tmp_path, stored_as, key):
    model = Model.of("qwen3_moe", tmp_path)
    stored = encoded(model.int4_experts(stored_as is Format.SYMMETRIC, where="layers.0."), stored_as)
    config = quantization_config(stored_as, GROUP) | {key: ["model.layers.1.*", "self_attn", "gate", "lm_head"]}
    folder = model.write(config, stored)
    with_files = engines.dry_model(folder)
    (folder / "model.safetensors").unlink()
    for built in (with_files, engines.dry_model(folder)):
        assert [layer.format.split()[0] for layer in built.taken] == ["int4", "fp16"], built


def gpt_oss_in_int4(model, names, stored_as):
    """Store each expert's matrices apart. `names` are patterns for gate and up, together or apart, then down."""
    generator, stored, replaced = torch.Generator().manual_seed(0), {}, set()
    for layer in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        *first, last = names
        for matrix, patterns in (("gate_up_proj", first), ("down_proj", [last])):
            weights, biases = (model.tensors[f"{layer}.{matrix}{end}"] for end in ("", "_bias"))
            replaced |= {f"{layer}.{matrix}", f"{layer}.{matrix}_bias"}
            for expert in range(EXPERTS):
                whole = random_projection(*weights[expert].T.shape, GROUP, stored_as is not Format.AWQ, generator)
                weights[expert] = whole.dense().T
                for index, pattern in enumerate(patterns):
                    rows = slice(index, None, len(patterns))
                    part = replace(whole, codes=whole.codes[rows], scales=whole.scales[rows], zeros=whole.zeros[rows])
                    bias = {"bias": biases[expert, rows].half()}
                    stored[f"{layer}.{pattern.format(expert)}"] = encode(part, stored_as) | bias
    return model.write(quantization_config(stored_as, GROUP), stored, replaced)


@pytest.mark.parametrize(
    ("names", "stored_as"),
    [
        (("{}.gate_proj", "{}.up_proj", "{}.down_proj"), Format.SYMMETRIC),
        pytest.param(("gate_up_projs.{}", "down_projs.{}"), Format.GPTQ, marks=slow),
        pytest.param(("{}.gate_up_proj", "{}.down_proj"), Format.AWQ, marks=slow),
    ],
)
def test_gpt_oss_with_tensors_for_each_expert(engines, tmp_path, names, stored_as):
    model = Model.of("gpt_oss", tmp_path)
    assert_served(engines, model, gpt_oss_in_int4(model, names, stored_as))


# Each has layers without experts, and an `intermediate_size` or another key that could be taken for the experts'.
HYBRIDS = {
    "GraniteMoeHybridForCausalLM": (
        {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention", "mamba"], "num_local_experts": 8}
        | {"intermediate_size": 128, "shared_intermediate_size": 1024, "mamba_n_heads": 8},
        3,
    ),
    "Lfm2MoeForCausalLM": (
        {"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 2}
        | {"num_experts": 8, "moe_intermediate_size": 128, "intermediate_size": 1024},
        1,
    ),
    "NemotronHForCausalLM": (
        {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*", "n_routed_experts": 8, "head_dim": 64}
        | {"moe_intermediate_size": 128, "intermediate_size": 1024, "mamba_num_heads": 8, "n_groups": 1},
        1,
    ),
    "HunYuanMoEV1ForCausalLM": (
        {"model_type": "hunyuan_v1_moe", "num_experts": 8, "moe_topk": [2] * 3, "moe_intermediate_size": [128] * 3}
        | {"intermediate_size": 128, "head_dim": 64, "use_mixed_mlp_moe": True, "num_shared_expert": [1] * 3},
        3,
    ),
}


def config_only(folder, architecture, **changes):
    sizes = {"num_hidden_layers": 3, "hidden_size": HIDDEN, "num_attention_heads": 4, "num_key_value_heads": 2}
    rest = {"vocab_size": 256, "num_experts_per_tok": 2, "max_position_embeddings": 4096, "dtype": "float16"}
    quantised = {"quantization_config": quantization_config(Format.SYMMETRIC, GROUP)}
    (folder / "config.json").write_text(
        json.dumps({"architectures": [architecture]} | sizes | rest | quantised | changes)
    )
    return folder


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=[] if "Nemotron" in name else slow) for name in HYBRIDS]
)
def test_the_dry_run_counts_and_sizes_experts_as_the_model_does(engines, tmp_path, architecture):
    config, layers = HYBRIDS[architecture]
    built = engines.dry_model(config_only(tmp_path, architecture, **config))
    assert (built.refusal, built.left) == (None, ())
    assert [itemgetter("experts", "top_k", "hidden", "intermediate")(each.details) for each in built.taken] == [
        (8, 2, HIDDEN, INTERMEDIATE)
    ] * layers


QWEN = {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": INTERMEDIATE, "head_dim": 64}


def test_the_dry_run_gives_the_bytes_on_the_fullest_card(engines, tmp_path):
    folder = config_only(tmp_path, "Qwen3MoeForCausalLM", **QWEN | {"num_hidden_layers": 4})
    built = engines.dry_model(folder, tensor_parallel_size=2, pipeline_parallel_size=2, enable_expert_parallel=True)
    assert [itemgetter("experts", "intermediate")(each.details) for each in built.taken] == [(4, INTERMEDIATE)] * 4
    experts, projections = 4 * 3 * HIDDEN * INTERMEDIATE * (1 / 2 + 2 / GROUP), HIDDEN * (2 * 128 + 2 * 64) * 2
    embedding, rotary_table = 128 * HIDDEN * 2, 4096 * 64 * 2
    assert built.weight_bytes == pytest.approx(2 * (experts + projections) + embedding + rotary_table, rel=0.01)
    assert (built.kv_bytes_per_token, built.kv_bytes_per_request) == (2 * 2 * 64 * 2, 4096 * 2 * 2 * 64 * 2)
    held = {kind.name: kind.weight_bytes for kind in built.kinds}
    assert (held["experts"], held["dense"]) == pytest.approx((4 * experts, 4 * projections), rel=0.001)
    assert {(kind.name, kind.format, kind.layers) for kind in built.kinds} == {
        ("experts", "int4 group 32", 4),
        ("router", "fp16", 4),
        ("dense", "fp16", 8),
        ("routing", "softmax top 2 of 8 in the experts' launches", 4),
        ("attention", "2/1 heads of 64", 4),
        ("lm_head", "fp16", 1),
    }


@slow
def test_the_dry_run_gives_the_reason_that_the_log_would(engines, tmp_path):
    folder = config_only(tmp_path, "Qwen3MoeForCausalLM", **QWEN | {"moe_intermediate_size": 144})
    built = engines.dry_model(folder, tensor_parallel_size=2)
    assert not built.taken
    assert built.left[0].layer == "model.layers.0.mlp.experts"
    assert "72, which is not a multiple of 16" in built.left[0].reason


@slow
@pytest.mark.parametrize(
    ("quantization", "changes", "named"),
    [
        ({"desc_act": True}, {}, "desc_act"),
        ({"sym": False}, {}, "sym=False"),
        ({"quant_method": "exl3"}, {}, "exl3"),
        ({}, {"tensor_parallel_size": 3}, "divisible"),
    ],
)
def test_what_vllm_itself_refuses_stops_the_dry_run_with_its_words(engines, tmp_path, quantization, changes, named):
    config = QWEN | {"quantization_config": quantization_config(Format.GPTQ, GROUP) | quantization}
    with pytest.raises(Refused, match=named):
        engines.dry_model(config_only(tmp_path, "Qwen3MoeForCausalLM", **config), **changes)
