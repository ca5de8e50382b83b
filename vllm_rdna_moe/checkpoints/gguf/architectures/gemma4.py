"""Gemma 4's MoE. The converter changes no tensor, and unlike Gemma 3's it adds nothing to the norms.

Keys that end in `_swa` are about the sliding layers, and those without it are about the layers of full attention.
"""

from torch import Tensor

from . import common
from .common import Config, Tensors, under
from .file import File, Layer

# The share of a head that full attention rotates. No key holds it, so it is checked once the weights are read.
_ROTATED = 0.25
_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def config_of(file: File) -> Config:
    if file.value("embedding_length_per_layer_input", 0) or file.value("attention.shared_kv_layers", 0):
        raise file.refusal("it is a Gemma 4 with per-layer embeddings or shared KV layers, which we do not serve")
    common.require_plain_routing(file)
    experts, top_k = common.expert_counts(file)
    config = common.decoder_config(file)
    softcap = file.number("final_logit_softcapping") if file.value("final_logit_softcapping", 0) else None
    return {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        **config,
        **_attention_config(file, config["num_hidden_layers"]),
        "final_logit_softcapping": softcap,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": file.count("feed_forward_length"),
        "enable_moe_block": True,
        "num_experts": experts,
        "top_k_experts": top_k,
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
    }


def _attention_config(file: File, layers: int) -> Config:
    is_sliding = file.counts("attention.sliding_window_pattern", layers)
    if is_sliding[-1] or not is_sliding[0]:
        raise file.wrong("attention.sliding_window_pattern", "a sliding layer first and full attention last")
    last = file.layer(layers - 1)
    keys_are_values = not last.has("attn_v.weight") and not last.has("attn_qkv.weight")
    kv_heads = file.counts("attention.head_count_kv", layers)
    of_sliding, of_full = kv_heads[0], kv_heads[-1 if keys_are_values else 0]
    if kv_heads != [of_sliding if each else of_full for each in is_sliding]:
        raise file.wrong("attention.head_count_kv", "one number for each kind of layer")
    head_dims = {suffix: file.count(f"attention.key_length{suffix}") for suffix in ("", "_swa")}
    for suffix, head_dim in head_dims.items():
        file.require(f"attention.value_length{suffix}", head_dim)
        file.require(f"rope.dimension_count{suffix}", head_dim)
    file.require("rope.scaling.type", "none")
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_sliding],
        "sliding_window": file.count("attention.sliding_window"),
        "num_key_value_heads": of_sliding,
        "num_global_key_value_heads": of_full,
        "head_dim": head_dims["_swa"],
        "global_head_dim": head_dims[""],
        "attention_k_eq_v": keys_are_values,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 10_000)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": file.number("rope.freq_base"),
                "partial_rotary_factor": _ROTATED,
            },
        },
    }


def tensors_of(file: File, config: Config) -> Tensors:
    pairs = config["global_head_dim"] // 2
    divisors = file.tensor("rope_freqs.weight", pairs)

    def once_rotation_is_checked(norm: Tensor) -> Tensor:
        """llama.cpp rotates every pair, and stills most of them by dividing their frequencies by 1e30."""
        rotated, stilled = divisors.values().tensor_split([int(_ROTATED * pairs)])
        if not ((rotated == 1).all() and (stilled >= 1e9).all()):
            raise file.refusal("rope_freqs.weight does not rotate just a quarter of each head, as Gemma 4 does")
        return norm

    norm = file.tensor("output_norm.weight", config["hidden_size"]).computed(once_rotation_is_checked)
    return common.decoder(file, config, _layer) | {"model.norm.weight": norm}


def _layer(layer: Layer, config: Config) -> Tensors:
    hidden, experts = config["hidden_size"], config["num_experts"]
    return {
        **{f"{name}.weight": layer(f"{stored}.weight", hidden) for name, stored in _NORMS.items()},
        **under("self_attn", _attention(layer, config)),
        **under("mlp", common.mlp(layer, hidden, config["intermediate_size"])),
        "router.proj.weight": layer("ffn_gate_inp.weight", experts, hidden),
        "router.scale": layer("ffn_gate_inp.scale", hidden),
        "router.per_expert_scale": layer("ffn_down_exps.scale", experts),
        **under("experts", common.experts(layer, experts, hidden, config["moe_intermediate_size"])),
        "layer_scalar": layer("layer_output_scale.weight", 1),
    }


def _attention(layer: Layer, config: Config) -> Tensors:
    is_full = config["layer_types"][layer.index] == "full_attention"
    if is_full:
        config = config | {
            "head_dim": config["global_head_dim"],
            "num_key_value_heads": config["num_global_key_value_heads"],
        }
    norms = common.head_norms(layer, config["head_dim"])
    if not (is_full and config["attention_k_eq_v"]):
        return common.attention(layer, config) | norms
    hidden, (q, kv) = config["hidden_size"], common.widths(config)
    return {
        "q_proj.weight": layer("attn_q.weight", q, hidden),
        "k_proj.weight": layer("attn_k.weight", kv, hidden),
        "o_proj.weight": layer("attn_output.weight", hidden, q),
        **norms,
    }
