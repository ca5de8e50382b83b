"""GLM-4.5, 4.5-Air, 4.6 and 4.7, which llama.cpp calls `glm4moe`. The converter changes no tensor."""

from collections.abc import Callable

from . import common
from .common import Config, Tensors, under
from .file import File, Layer

SIGMOID = 2
"""As `expert_gating_func` says it."""


def config_of(file: File) -> Config:
    first = file.layer(0)
    return {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        **moe_config(file),
        **common.attention_config(file, rotates_whole_heads=False),
        "attention_bias": first.has("attn_q.bias") or first.has("attn_qkv.bias"),
        "use_qk_norm": first.has("attn_q_norm.weight"),
    }


def moe_config(file: File) -> Config:
    """Return all but the attention, in which alone GLM-4.7-Flash differs."""
    file.require("expert_gating_func", SIGMOID, 0)
    file.require("expert_weights_norm", False, True)
    common.require_no_expert_groups(file)
    experts, top_k = common.expert_counts(file)
    intermediate, shared = file.count("expert_feed_forward_length"), file.count("expert_shared_count")
    file.require("expert_shared_feed_forward_length", shared * intermediate)
    config = common.decoder_config(file)
    return {
        **config,
        "first_k_dense_replace": file.count("leading_dense_block_count", 0, least=0, most=config["num_hidden_layers"]),
        "intermediate_size": file.count("feed_forward_length"),
        "moe_intermediate_size": intermediate,
        "n_routed_experts": experts,
        "n_shared_experts": shared,
        "num_experts_per_tok": top_k,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": bool(file.value("expert_weights_norm", False)),
        "routed_scaling_factor": file.number("expert_weights_scale", 1),
        "num_nextn_predict_layers": common.draft_layers(file, config),
    }


def tensors_of(file: File, config: Config) -> Tensors:
    return with_draft(file, config, _layer)


def with_draft(file: File, config: Config, of_layer: Callable[[Layer, Config], Tensors]) -> Tensors:
    """Return all tensors. The draft head is numbered on from the last layer."""
    tensors = common.decoder(file, config, of_layer) | common.last_norm(file, config)
    if config["num_nextn_predict_layers"]:
        layer = file.layer(config["num_hidden_layers"])
        tensors |= under(f"model.layers.{layer.index}", of_layer(layer, config) | _around_draft(layer, config))
    return tensors


def _around_draft(layer: Layer, config: Config) -> Tensors:
    hidden = config["hidden_size"]
    tensors = {
        "enorm.weight": layer("nextn.enorm.weight", hidden),
        "hnorm.weight": layer("nextn.hnorm.weight", hidden),
        "eh_proj.weight": layer("nextn.eh_proj.weight", hidden, 2 * hidden),
        "shared_head.norm.weight": layer("nextn.shared_head_norm.weight", hidden),
    }
    for name, stored in (("embed_tokens", "nextn.embed_tokens"), ("shared_head.head", "nextn.shared_head_head")):
        if layer.has(f"{stored}.weight"):  # GLM-4.6 has neither.
            tensors[f"{name}.weight"] = layer(f"{stored}.weight", config["vocab_size"], hidden)
    return tensors


def _layer(layer: Layer, config: Config) -> Tensors:
    hidden = config["hidden_size"]
    return {
        "input_layernorm.weight": layer("attn_norm.weight", hidden),
        **under("self_attn", common.attention(layer, config)),
        **under("self_attn", common.qkv(layer, *common.widths(config), None) if config["attention_bias"] else {}),
        **under("self_attn", common.head_norms(layer, config["head_dim"]) if config["use_qk_norm"] else {}),
        "post_attention_layernorm.weight": layer("post_attention_norm.weight", hidden),
        **under("mlp", mlp(layer, config)),
    }


def mlp(layer: Layer, config: Config) -> Tensors:
    hidden, intermediate, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    if layer.index < config["first_k_dense_replace"]:
        return common.mlp(layer, hidden, config["intermediate_size"])
    return {
        "gate.weight": layer("ffn_gate_inp.weight", experts, hidden),
        "gate.e_score_correction_bias": layer("exp_probs_b.bias", experts),
        **under("experts", common.experts(layer, experts, hidden, intermediate)),
        **under("shared_experts", common.mlp(layer, hidden, config["n_shared_experts"] * intermediate, "_shexp")),
    }
