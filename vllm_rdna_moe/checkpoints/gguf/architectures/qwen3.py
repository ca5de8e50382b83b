"""Qwen3-MoE, which llama.cpp calls `qwen3moe`. The converter changes no tensor."""

from . import common
from .common import Config, Tensors, under
from .file import File, Layer


def config_of(file: File) -> Config:
    common.require_plain_routing(file)
    experts, top_k = common.expert_counts(file)
    intermediate = file.count("expert_feed_forward_length")
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        **common.decoder_config(file),
        **common.attention_config(file),
        "intermediate_size": file.count("feed_forward_length", intermediate, least=0),  # No layer has this size.
        "moe_intermediate_size": intermediate,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "norm_topk_prob": True,
    }


def tensors_of(file: File, config: Config) -> Tensors:
    return common.decoder(file, config, _layer) | common.last_norm(file, config)


def _layer(layer: Layer, config: Config) -> Tensors:
    hidden, experts = config["hidden_size"], config["num_experts"]
    return {
        "input_layernorm.weight": layer("attn_norm.weight", hidden),
        **under("self_attn", common.attention(layer, config) | common.head_norms(layer, config["head_dim"])),
        "post_attention_layernorm.weight": layer("ffn_norm.weight", hidden),
        "mlp.gate.weight": layer("ffn_gate_inp.weight", experts, hidden),
        **under("mlp.experts", common.experts(layer, experts, hidden, config["moe_intermediate_size"])),
    }
