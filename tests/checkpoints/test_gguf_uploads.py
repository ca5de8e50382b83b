"""Real uploads are understood from their headers alone, and whatever is not understood is refused by name."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoints import uploads
from tests.checkpoints.uploads import (
    FLASH_NEXT,
    GEMMA_4_26B,
    GLM_4_5_AIR,
    GLM_4_6,
    GLM_4_7_FLASH,
    GPT_OSS_20B,
    GRANITE,
    QWEN3_6_35B,
    QWEN3_30B,
)
from tools.rehearsal import models
from vllm_rdna_moe.checkpoints.gguf.architectures import ARCHITECTURES, describe
from vllm_rdna_moe.checkpoints.gguf.header import GgufError

_GLM = {"attention_bias": True, "head_dim": 128, "norm_topk_prob": True, "num_nextn_predict_layers": 1} | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
}
PUBLISHED = {
    "Qwen3-30B-A3B": (QWEN3_30B, models.QWEN3_30B | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "Granite-3.1-1B": (GRANITE, models.GRANITE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1.5e6}}),
    "gpt-oss-20b": (GPT_OSS_20B, models.GPT_OSS_20B),
    "gemma-4-26B-A4B": (GEMMA_4_26B, models.GEMMA_4_26B["text_config"] | {"tie_word_embeddings": True}),
    "Qwen3.6-35B-A3B": (QWEN3_6_35B, models.QWEN3_6_35B["text_config"]),
    # Its uploads keep the draft head in a file apart. The table's first head has the first prime from the base on.
    "Qwen3.8-Flash-Next": (
        FLASH_NEXT,
        models.FLASH_NEXT["text_config"] | {"mtp_num_hidden_layers": 0, "ngram_vocab_size_base": 20_000_003},
    ),
    "GLM-4.5-Air": (GLM_4_5_AIR, _GLM | {"num_hidden_layers": 46, "use_qk_norm": False, "routed_scaling_factor": 1.0}),
    "GLM-4.6": (GLM_4_6, _GLM | {"num_hidden_layers": 92, "use_qk_norm": True, "first_k_dense_replace": 3}),
    "GLM-4.7-Flash": (GLM_4_7_FLASH, models.GLM_4_7_FLASH),
}
# They are about a safetensors copy, about images, or say again what another key does.
_BESIDE_THE_POINT = {
    *("quantization_config", "dtype", "split_ngram_parts"),
    *("use_bidirectional_attention", "full_attention_interval", "mtp"),
}


def test_every_architecture_has_a_real_upload():
    assert {upload.architecture for upload, _ in PUBLISHED.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_real_upload_gives_the_published_config(name):
    upload, published = PUBLISHED[name]
    assert upload.count in (len(upload.tensors), None)
    header = upload.header()
    header.metadata["tokenizer.ggml.eos_token_id"] = 248046 if upload is FLASH_NEXT else published.get("eos_token_id")
    config = describe(header).config
    expected = {key: value for key, value in published.items() if key not in _BESIDE_THE_POINT}
    assert {key: config.get(key) for key in expected} == expected
    assert config["dtype"] == "bfloat16"


def test_yarn_that_an_uploader_switched_on_is_kept():
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32768}
    config = describe(QWEN3_30B.header(yarn | {"context_length": 131072})).config
    assert config["max_position_embeddings"] == 131072
    assert config["rope_parameters"] == {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 4.0,
        "original_max_position_embeddings": 32768,
        "beta_fast": 32,
        "beta_slow": 1,
    }


@pytest.mark.parametrize(
    "upload, keys, tensors",
    [
        (GRANITE, {"rope.scaling.type": "none", "attention.causal": True}, {}),
        (GRANITE, {"rope.scaling.finetuned": True, "attention.head_count_kv": [8] * 24, "ssm.conv_kernel": 4}, {}),
        (GPT_OSS_20B, {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0}, {}),
        (FLASH_NEXT, {"attention.compress_ratios": [0] * 48}, {}),
        (GLM_4_7_FLASH, {"expert_gating_func": None}, {}),
        (GLM_4_6, {"expert_group_count": 1, "expert_group_used_count": 1}, {}),
        (QWEN3_6_35B, {"attention.recurrent_layers": [True, True, True, False] * 10 + [False]}, {}),
        (QWEN3_6_35B, {}, {"blk.0.ffn_gate_inp_shexp.weight": (2048, 1)}),  # Before llama-quantize.
        (QWEN3_6_35B, {}, {"blk.40.nextn.shared_head_head.weight": (2048, 248320)}),
        (QWEN3_30B, {"a_later_setting": 0, "vision.block_count": 27}, {"v.blk.0.ln1.weight": (1152,)}),
        (QWEN3_30B, {}, {"blk.0.attn_q.input_scale": (1,)}),
    ],
)
def test_other_converters_ways_of_saying_the_same(upload, keys, tensors):
    usual, other = describe(upload.header()), describe(upload.header(keys, tensors))
    assert other.config == usual.config
    assert {name: each.shape for name, each in other.tensors.items()} == {
        name: each.shape for name, each in usual.tensors.items()
    }


@pytest.mark.parametrize(
    "upload, key", [(QWEN3_6_35B, "mtp_num_hidden_layers"), (GLM_4_5_AIR, "num_nextn_predict_layers")]
)
def test_a_draft_head_that_was_taken_out_is_not_named(upload, key):
    whole = describe(upload.header())
    layers = whole.config["num_hidden_layers"]
    model = describe(upload.header(tensors={name: None for name in upload.tensors if f"blk.{layers}." in name}))
    assert model.config == whole.config | {key: 0}
    assert set(model.tensors) == {name for name in whole.tensors if not re.match(rf"mtp|model.layers.{layers}", name)}


def test_glm_flash_may_have_a_draft_head():
    last = {name.removeprefix("blk.46."): shape for name, shape in GLM_4_7_FLASH.tensors.items() if "blk.46." in name}
    draft = uploads.blocks([47], last | uploads.nextn(2048))
    model = describe(GLM_4_7_FLASH.header({"block_count": 48, "nextn_predict_layers": 1}, draft))
    assert (model.config["num_hidden_layers"], model.config["num_nextn_predict_layers"]) == (47, 1)
    assert model.tensors["model.layers.47.eh_proj.weight"].shape == (2048, 4096)
    assert model.tensors["model.layers.47.self_attn.kv_b_proj.weight"].shape == (20 * (192 + 256), 512)


_DEEPSEEK_V3 = {"expert_group_count": 8, "rope.scaling.type": "yarn", "rope.scaling.factor": 40.0}


@pytest.mark.parametrize(
    "upload, keys, tensors, message",
    [
        (replace(QWEN3_30B, architecture="llama4"), {}, {}, "its architecture is 'llama4', and we serve"),
        (QWEN3_30B, {}, {"blk.7.attn_k_norm.weight": None}, "it lacks the tensor blk.7.attn_k_norm.weight"),
        (QWEN3_30B, {}, {"token_embd.weight": None}, "it lacks the tensor token_embd.weight"),
        (QWEN3_30B, {"block_count": 49}, {}, "it lacks the tensor blk.48.attn_norm.weight"),
        (QWEN3_30B, {"block_count": 47}, {}, "nothing would use the tensor blk.47.attn_norm.weight, or 11 more"),
        (QWEN3_30B, {}, {"blk.3.ffn_up_exps.scale": (128,)}, "nothing would use the tensor blk.3.ffn_up_exps.scale."),
        (GRANITE, {}, {"rope_freqs.weight": (32,)}, "nothing would use the tensor rope_freqs.weight"),
        (GRANITE, {}, {"blk.0.attn_q.bias": (1024,)}, "nothing would use the tensor blk.0.attn_q.bias"),
        (
            QWEN3_30B,
            {},
            {"blk.1.attn_k.weight": (512, 2048)},
            "blk.1.attn_k.weight has the shape [2048, 512], but the keys call for [512, 2048]",
        ),
        (QWEN3_30B, {"expert_used_count": None}, {}, "it lacks the key qwen3moe.expert_used_count"),
        (QWEN3_30B, {"attention.clamp_kqv": 8.0}, {}, "we do not know the key qwen3moe.attention.clamp_kqv = 8.0"),
        (QWEN3_30B, {"expert_used_count": 129}, {}, "qwen3moe.expert_used_count is 129, but"),
        (QWEN3_30B, {"expert_gating_func": 2}, {}, "qwen3moe.expert_gating_func is 2, but"),
        (QWEN3_30B, {"attention.causal": False}, {}, "qwen3moe.attention.causal is False, but"),
        (QWEN3_30B, {"rope.scaling.type": "longrope"}, {}, "qwen3moe.rope.scaling.type is 'longrope', but"),
        (QWEN3_30B, {"attention.head_count": [32] * 47 + [16]}, {}, "qwen3moe.attention.head_count is [32, 32,"),
        (GRANITE, {"rope.scaling.finetuned": False}, {}, "granitemoe.rope.scaling.finetuned is False, but"),
        (GPT_OSS_20B, {"rope.scaling.type": "none"}, {}, "gpt-oss.rope.scaling.type is 'none', but"),
        (GEMMA_4_26B, {"embedding_length_per_layer_input": 256}, {}, "a Gemma 4 with per-layer embeddings"),
        (GEMMA_4_26B, {"expert_count": None}, {}, "it has no experts"),
        (GEMMA_4_26B, {"block_count": 2**31 - 1}, {}, "gemma4.block_count is 2147483647, but"),
        (GLM_4_7_FLASH, _DEEPSEEK_V3, {}, "this is another: its experts are in groups, and its positions are scaled"),
        (GLM_4_7_FLASH, {"expert_gating_func": 1}, {}, "only GLM-4.7-Flash, and this is another: its router has no"),
        (GLM_4_5_AIR, {}, {"blk.46.nextn.hnorm.weight": None}, "it lacks the tensor blk.46.nextn.hnorm.weight"),
        (QWEN3_6_35B, {}, dict.fromkeys(n for n in QWEN3_6_35B.tensors if "blk.40." not in n), "only a draft head"),
        (FLASH_NEXT, {}, {"per_layer_token_embd.weight": (160, 320000000)}, "qwen4exp.ple.head_vocab_sizes is"),
        (FLASH_NEXT, {"ple.head_offsets": [0] * 16}, {}, "qwen4exp.ple.head_offsets is"),
        (
            FLASH_NEXT,
            {"attention.compress_ratios": [0, 0, 0, 4] * 11 + [0] * 4},
            {},
            "qwen4exp.attention.compress_ratios is",
        ),
    ],
)
def test_what_is_not_understood_is_refused_by_name(upload, keys, tensors, message):
    with pytest.raises(GgufError, match=f"^rdna_moe: model.gguf: .*{re.escape(message)}"):
        describe(upload.header(keys, tensors))


def test_rotated_weights_are_refused_though_other_notes_of_an_uploader_pass():
    header = QWEN3_6_35B.header()
    header.metadata["mradermacher.quantize_version"] = "2"
    assert describe(header).config == describe(QWEN3_6_35B.header()).config
    header.metadata["prism.hadamard.block_size"] = 1024
    with pytest.raises(GgufError, match=r"its weights are rotated \(prism.hadamard.block_size\)"):
        describe(header)


_ODD = [None, 0, -1, 1, 3, 2**31 - 1, 2**63, 0.5, float("nan"), True, "", "1", [], [0], [2**63, 1], ["a"], [[1]]]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_damaged_key_gives_a_model_or_a_refusal(data):
    upload, _ = PUBLISHED[data.draw(st.sampled_from(list(PUBLISHED)))]
    key, value = data.draw(st.sampled_from(list(upload.keys))), data.draw(st.sampled_from(_ODD))
    try:
        model = describe(upload.header({key: value}))
    except GgufError as error:
        assert len(str(error)) < 400
    else:
        assert len(model.tensors) > 200
