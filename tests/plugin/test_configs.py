"""Configs as they are published, through vLLM's own start-up."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import forking
from tests.plugin import summary
from tests.plugin.engine import Refused
from tests.plugin.models import EXPERTS, GROUP, HIDDEN, INTERMEDIATE, Model
from tools.make_checkpoint import Format, encode, quantization_config, random_projection
from tools.rehearsal import models
from vllm_rdna_moe.doctor.model import diagnose

pytestmark = pytest.mark.server
slow = pytest.mark.slow
LAYERS = "model.language_model.layers"
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def modelopt_nvfp4(layers):
    """The quantization_config of nvidia/Gemma-4-26B-A4B-NVFP4, from a copy in github.com/ai-dynamo/aiconfigurator."""
    fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    dense = [f"{LAYERS}.{layer}.{part}*" for layer in range(layers) for part in ("mlp", "router", "self_attn")]
    return {
        "config_groups": {"group_0": {"input_activations": fp4, "weights": fp4, "targets": ["Linear"]}},
        "ignore": ["lm_head", "model.embed_vision*", *dense, "model.vision_tower*"],
        "quant_algo": "NVFP4",
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
        "producer": {"name": "modelopt", "version": "0.43.0rc2.dev91+gc79ebc014"},
        "quant_method": "modelopt",
    }


def ignoring_by_name():
    """As LLM Compressor lists the modules that it found. The second layer attends fully, and has no v_proj."""
    attention = [f"{layer}.self_attn.{part}_proj" for layer, parts in enumerate(("qkvo", "qko")) for part in parts]
    config = quantization_config(Format.SYMMETRIC, GROUP)
    config["config_groups"]["experts"]["targets"] = ["Linear"]
    return config | {"ignore": [*(f"{LAYERS}.{name}" for name in attention), r"re:.*(vision|router|lm_head|\.mlp\.).*"]}


@pytest.mark.parametrize(
    ("config", "experts"),
    [(modelopt_nvfp4(layers=2), "nvfp4, its fp4 activations left in 16 bits"), (ignoring_by_name(), "int4 group 32")],
    ids=["modelopt", "ignore-by-name"],
)
def test_gemma_4_as_published_is_judged_from_its_config_alone(engines, tmp_path, config, experts):
    gemma = models.few_layers(models.GEMMA_4_26B) | {"quantization_config": config}
    gemma["vision_config"] |= {"intermediate_size": 4304, "num_hidden_layers": 1}
    built = engines.dry_model(models.write(tmp_path, gemma), language_model_only=True, kv_cache_dtype="bfloat16")
    assert (built.refusal, len(built.taken)) == (None, 2)
    formats = {(kind.name, kind.format) for kind in built.kinds if kind.name in ("experts", "dense")}
    assert formats == {("experts", experts), ("dense", "bf16")}


def tiny_gemma_4(folder):
    """The vision size is no multiple of 64, so vLLM builds only the language model with the quantisation."""
    from transformers import AutoModelForCausalLM, Gemma4Config

    text = {
        "vocab_size": 256,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "hidden_size": HIDDEN,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": INTERMEDIATE,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 2,
        "head_dim": 64,
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": EXPERTS,
        "moe_intermediate_size": INTERMEDIATE,
    }
    vision = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1, "position_embedding_size": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
    model = AutoModelForCausalLM.from_config(Gemma4Config(text_config=text, vision_config=vision))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        noise = 1 + noise / 10 if parameter.ndim < 2 else noise / parameter.shape[-1] ** 0.5
        if "q_norm" in name:  # Gemma 4 does not scale its attention scores.
            noise /= 8
        parameter.data = noise.bfloat16().float()
    model.save_pretrained(folder / "dense")
    config = json.loads((folder / "dense/config.json").read_text())
    return Model(folder, config, load_file(folder / "dense/model.safetensors"))


def to_nvfp4(weight, generator):
    outputs, inputs = weight.shape
    codes = torch.randint(16, (outputs, inputs), generator=generator)
    scales = (1 + torch.rand(outputs, inputs // 16, generator=generator)).to(torch.float8_e4m3fn)
    global_scale = torch.tensor(1 / (4 * inputs**0.5))
    weight.copy_(E2M1[codes] * scales.float().repeat_interleave(16, 1) * global_scale)
    pairs = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return {"weight": pairs, "weight_scale": scales, "weight_scale_2": global_scale, "input_scale": torch.tensor(1.0)}


def to_fp8_blocks(weight, generator):
    scales = (1 + torch.rand([size // 128 for size in weight.shape], generator=generator)) / 256
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    codes = (weight / each).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * each)
    return {"weight": codes, "weight_scale_inv": scales}


def to_int4(weight, generator):
    projection = random_projection(*weight.shape, GROUP, True, generator)
    weight.copy_(projection.dense())
    return encode(projection, Format.SYMMETRIC)


@pytest.mark.parametrize(
    ("config", "quantise", "with_attention"),
    [
        pytest.param(FP8_BLOCKS | {"store_dtype": "fp8"}, to_fp8_blocks, True, id="fp8"),
        pytest.param(modelopt_nvfp4(layers=2), to_nvfp4, False, id="modelopt", marks=slow),
        pytest.param(ignoring_by_name(), to_int4, False, id="ignore-by-name", marks=slow),
    ],
)
def test_gemma_4_as_published_answers_rightly(engines, tmp_path, config, quantise, with_attention):
    model, generator = tiny_gemma_4(tmp_path), torch.Generator().manual_seed(0)
    assert f"{LAYERS}.1.self_attn.v_proj.weight" not in model.tensors
    stored, stacks = {}, []
    for name, tensor in model.tensors.items():
        layer, _, leaf = name.rpartition(".")
        if layer.endswith(".experts"):
            stacks.append(name)
            projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for expert, matrix in enumerate(tensor):
                for projection, weight in zip(projections, matrix.chunk(len(projections)), strict=True):
                    stored[f"{layer}.{expert}.{projection}"] = quantise(weight, generator)
        elif with_attention and layer.startswith(LAYERS) and layer.endswith(("q_proj", "k_proj", "v_proj")):
            stored[layer] = quantise(tensor, generator)
    answers = engines.answers(
        model.write(config, stored, without=stacks),
        checked=False,
        kernels=["experts", "linear"] if with_attention else ["experts"],
        language_model_only=True,
        kv_cache_dtype="float16",
    )
    model.assert_matches(answers)
    assert [taken.layers for taken in summary.taken(answers.log)] == [2]


@slow
def test_a_head_in_fp8_answers_rightly(engines, tmp_path):
    model, generator = Model.of("qwen3_moe", tmp_path), torch.Generator().manual_seed(0)
    names = [name for name in model.tensors if ".experts." in name or name == "lm_head.weight"]
    stored = {name.removesuffix(".weight"): to_fp8_blocks(model.tensors[name], generator) for name in names}
    folder = model.write(FP8_BLOCKS | {"lm_head": True}, stored)
    model.assert_matches(engines.answers(folder, checked=False))


def test_dense_gptq_that_says_symmetric_with_zero_points_that_vary_is_refused_by_name(engines, tmp_path):
    model, name = Model.of("qwen3_moe", tmp_path), "model.layers.1.self_attn.o_proj"
    projections = model.int4_experts()
    projections[name] = random_projection(HIDDEN, HIDDEN, GROUP, False, torch.Generator().manual_seed(0))
    stored = {module: encode(projection, Format.GPTQ) for module, projection in projections.items()}
    with pytest.raises(Refused, match=rf"{name}\.qzeros: it holds zero points that are not the middle code"):
        engines.answers(model.write(quantization_config(Format.GPTQ, GROUP), stored), checked=False)


@slow
def test_of_two_patterns_that_match_a_layer_the_one_that_fits_answers_rightly(engines, tmp_path):
    model, name = Model.of("qwen3_moe", tmp_path), "model.layers.1.self_attn.o_proj"
    stored = {module: encode(projection, Format.SYMMETRIC) for module, projection in model.int4_experts().items()}
    stored[name] = to_int4(model.tensors[f"{name}.weight"], torch.Generator().manual_seed(0))
    config = quantization_config(Format.SYMMETRIC, GROUP)
    int4 = config["config_groups"]["experts"]
    int8 = int4 | {"weights": int4["weights"] | {"num_bits": 8, "group_size": GROUP // 2}}  # As many words a scale.
    config["config_groups"] = {"a": int8 | {"targets": ["re:.*_proj"]}, "b": int4 | {"targets": ["re:model.*_proj"]}}
    model.assert_matches(engines.answers(model.write(config, stored), checked=False))


def qwen(folder, config):
    return models.write(folder, models.few_layers(models.QWEN3_30B) | {"quantization_config": config})


@pytest.mark.parametrize(
    "config",
    [FP8_BLOCKS, {"quant_method": "auto-round", "bits": 4, "group_size": 128}],
    ids=["fp8", "auto-round"],
)
def test_an_unknown_key_stops_vllm_before_it_builds_a_model(engines, tmp_path, config):
    with pytest.raises(Refused, match=r"sets quantization_config\.codebook, .* delete it from the model's config"):
        engines.dry_model(qwen(tmp_path, config | {"codebook": "nf4"}))


def doctors_findings(folder):
    return list(diagnose(str(folder), arguments=[], cards=[], environment=os.environ))


@slow
def test_doctor_names_an_unknown_key(tmp_path):
    folder = qwen(tmp_path, FP8_BLOCKS | {"codebook": "nf4"})
    (*_, found), _ = forking.COMMANDS.call(doctors_findings, folder)  # This process may have chosen no platform.
    assert found.status == "problem"
    assert "sets quantization_config.codebook, which" in found.text
    assert found.text.endswith("makes a copy to edit and serve.")


def test_an_unknown_key_that_is_null_passes_compressed_tensors_own_parser(engines, tmp_path):
    config = quantization_config(Format.SYMMETRIC, GROUP)
    config["config_groups"]["experts"]["weights"]["codebook"] = None
    assert len(engines.dry_model(qwen(tmp_path, config)).taken) == 2


def test_only_the_shards_that_the_index_names_say_what_is_quantised(tmp_path, plugin):
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    save_file({"proj.qweight": torch.zeros(2, 2, dtype=torch.int32)}, tmp_path / "model-1.safetensors")
    save_file({"proj.weight": torch.zeros(2, 16)}, tmp_path / "original.safetensors")
    assert {"proj.qweight", "proj.weight"} <= set(get_safetensors_params_metadata(str(tmp_path)))
    index = {"weight_map": {"proj.qweight": "model-1.safetensors", "other.qweight": "model-2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert set(get_safetensors_params_metadata(str(tmp_path))) - {"__metadata__"} == {"proj.qweight"}
