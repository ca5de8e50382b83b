"""gpt-oss. The converter takes gate and up out of their alternating columns, which is how we want them."""

from . import common
from .common import Config, Tensors, under
from .file import File, Layer

_SWIGLU_LIMIT = 7.0


def config_of(file: File) -> Config:
    config = common.decoder_config(file) | common.attention_config(file)
    rope = config["rope_parameters"]
    if rope["rope_type"] != "yarn":
        raise file.wrong("rope.scaling.type", "yarn, and a factor above 1")
    is_sliding = [index % 2 == 0 for index in range(config["num_hidden_layers"])]
    file.require("attention.sliding_window_pattern", 2, is_sliding)
    file.require("rope.freq_base_swa", rope["rope_theta"])
    file.require("swiglu_clamp_exp", _SWIGLU_LIMIT)
    intermediate = file.count("expert_feed_forward_length")
    file.require("feed_forward_length", intermediate)
    experts, top_k = common.expert_counts(file)
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        **config,
        # No key holds this. It is the published setting, though llama.cpp rounds the ends of YaRN's ramp.
        "rope_parameters": rope | {"truncate": False},
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_sliding],
        "sliding_window": file.count("attention.sliding_window"),
        "attention_bias": True,
        "intermediate_size": intermediate,
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
        "swiglu_limit": _SWIGLU_LIMIT,
    }


def tensors_of(file: File, config: Config) -> Tensors:
    return common.decoder(file, config, _layer) | common.last_norm(file, config)


def _layer(layer: Layer, config: Config) -> Tensors:
    hidden, intermediate, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    return {
        "input_layernorm.weight": layer("attn_norm.weight", hidden),
        **under("self_attn", common.attention(layer, config) | common.qkv(layer, *common.widths(config), None)),
        "self_attn.o_proj.bias": layer("attn_output.bias", hidden),
        "self_attn.sinks": layer("attn_sinks.weight", config["num_attention_heads"]),
        "post_attention_layernorm.weight": layer("post_attention_norm.weight", hidden),
        "mlp.router.weight": layer("ffn_gate_inp.weight", experts, hidden),
        "mlp.router.bias": layer("ffn_gate_inp.bias", experts),
        **under("mlp.experts", common.experts(layer, experts, hidden, intermediate)),
        "mlp.experts.gate_proj.bias": layer("ffn_gate_exps.bias", experts, intermediate),
        "mlp.experts.up_proj.bias": layer("ffn_up_exps.bias", experts, intermediate),
        "mlp.experts.down_proj.bias": layer("ffn_down_exps.bias", experts, hidden),
    }
