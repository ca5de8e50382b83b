"""The settings that llama.cpp's converter writes for each architecture."""

from collections.abc import Callable, Mapping
from typing import Any

import gguf
from gguf import GGUFWriter
from torch import Tensor

Config = dict[str, Any]
"""A text model's config.json, with transformers' defaults filled in."""


def architecture(config: Config) -> str:
    return _ARCHITECTURES[config["model_type"].removesuffix("_text")][0]


def draft_layers(config: Config) -> int:
    return config.get("mtp_num_hidden_layers") or config.get("num_nextn_predict_layers") or 0


def add(writer: GGUFWriter, config: Config, state: Mapping[str, Tensor]) -> None:
    _common(writer, config)
    _ARCHITECTURES[config["model_type"].removesuffix("_text")][1](writer, config)
    for name, constants in state.items():
        if not constants.is_floating_point():  # The hash of Flash-Next's n-grams.
            key = name.rpartition(".")[2].replace("ngram_heads", "head")
            kinds = gguf.GGUFValueType
            writer.add_key_value(f"{writer.arch}.ple.{key}", constants.tolist(), kinds.ARRAY, sub_type=kinds.UINT64)


def _common(writer: GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"] + draft_layers(config))
    if draft_layers(config):
        writer.add_nextn_predict_layers(draft_layers(config))
    adders: dict[str, Callable[[Any], None]] = {
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "num_experts_per_tok": writer.add_expert_used_count,
        "top_k_experts": writer.add_expert_used_count,
        "n_group": writer.add_expert_group_count,
        "topk_group": writer.add_expert_group_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
    }
    for key, adder in adders.items():
        if config.get(key) is not None:
            adder(config[key])
    writer.add_expert_count(config.get("n_routed_experts") or config.get("num_experts") or config["num_local_experts"])

    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])


def _heads(writer: GGUFWriter, config: Config) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])


def _partly_rotated_heads(writer: GGUFWriter, config: Config) -> None:
    _heads(writer, config)
    writer.add_rope_dimension_count(int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]))


def _qwen35(writer: GGUFWriter, config: Config) -> None:
    _partly_rotated_heads(writer, config)
    writer.add_rope_dimension_sections([*config["rope_parameters"]["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_full_attention_interval(config["full_attention_interval"])


def _flash_next(writer: GGUFWriter, config: Config) -> None:
    _qwen35(writer, config)
    ngram_heads = (config["ngram_size"] - 1) * config["heads_per_ngram"]
    numbers = {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": config["eos_token_id"],
        "ple.image_token_id": config["image_token_id"],
        "embedding_length_per_layer_input": config["ple_embed_dim"] // ngram_heads,
    }
    for key, number in numbers.items():
        writer.add_uint32(f"{writer.arch}.{key}", number)
    kinds = config["layer_types"] + ["full_attention"] * draft_layers(config)
    ratios = [0 if kind == "linear_attention" else config["indexer_compress_ratio"] for kind in kinds]
    writer.add_array(f"{writer.arch}.attention.compress_ratios", ratios)
    writer.add_array(f"{writer.arch}.ple.layers", [layer - 1 for layer in config["ple_layer_ids"]])


def _gpt_oss(writer: GGUFWriter, config: Config) -> None:
    _heads(writer, config)
    writer.add_sliding_window(config["sliding_window"])
    writer.add_expert_feed_forward_length(config["intermediate_size"])


def _gemma4(writer: GGUFWriter, config: Config) -> None:
    sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(sliding)
    writer.add_head_count_kv(
        [config["num_key_value_heads" if slides else "num_global_key_value_heads"] for slides in sliding]
    )
    for adder in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        adder(config["global_head_dim"])
    for adder in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        adder(config["head_dim"])
    writer.add_rope_freq_base_swa(config["rope_parameters"]["sliding_attention"]["rope_theta"])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    writer.add_shared_kv_layers(config["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])


def _granite(writer: GGUFWriter, config: Config) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _glm_experts(writer: GGUFWriter, config: Config) -> None:
    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_expert_shared_count(config["n_shared_experts"])
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_weights_scale(config["routed_scaling_factor"])
    writer.add_expert_weights_norm(config["norm_topk_prob"])


def _glm(writer: GGUFWriter, config: Config) -> None:
    _partly_rotated_heads(writer, config)
    _glm_experts(writer, config)


def _glm_flash(writer: GGUFWriter, config: Config) -> None:
    """llama.cpp describes latent attention as one wide head of keys and values."""
    _glm_experts(writer, config)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(config["q_lora_rank"])
    writer.add_kv_lora_rank(config["kv_lora_rank"])
    writer.add_key_length(config["kv_lora_rank"] + config["qk_rope_head_dim"])
    writer.add_value_length(config["kv_lora_rank"])
    writer.add_key_length_mla(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(config["qk_rope_head_dim"])


_ARCHITECTURES: dict[str, tuple[str, Callable[[GGUFWriter, Config], None]]] = {
    "qwen3_moe": ("qwen3moe", _heads),
    "qwen3_5_moe": ("qwen35moe", _qwen35),
    "qwen4_exp": ("qwen4exp", _flash_next),
    "gpt_oss": ("gpt-oss", _gpt_oss),
    "gemma4": ("gemma4", _gemma4),
    "granitemoe": ("granitemoe", _granite),
    "glm4_moe": ("glm4moe", _glm),
    "glm4_moe_lite": ("deepseek2", _glm_flash),
}
