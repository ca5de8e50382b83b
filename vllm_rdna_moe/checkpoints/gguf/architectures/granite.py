"""Granite's MoE, with or without a shared expert, which llama.cpp calls `granitemoe`.

The converter cuts each `input_linear` into gate and up. It also interleaves the two halves of each head of q and k,
because llama.cpp rotates neighbouring values here.
"""

from . import common
from .common import Config, Tensors, under
from .file import File, Layer
from .source import joined

# A Granite 4 whose layers are all attention is written as this architecture, with the sizes of layers that it lacks.
_OF_MAMBA_LAYERS = ("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank")


def config_of(file: File) -> Config:
    common.require_plain_routing(file)
    file.require("rope.scaling.finetuned", True)  # For Granite, false means that there is no rotation.
    for key in _OF_MAMBA_LAYERS:
        file.count(key, 0, least=0)
    experts, top_k = common.expert_counts(file)
    config = common.decoder_config(file) | common.attention_config(file)
    if config["head_dim"] * config["num_attention_heads"] != config["hidden_size"] or config["head_dim"] % 2:
        raise file.wrong("attention.key_length", "heads of an even size that add up to embedding_length")
    shared = file.count("expert_shared_feed_forward_length", 0, least=0)
    return {
        "architectures": ["GraniteMoeSharedForCausalLM" if shared else "GraniteMoeForCausalLM"],
        "model_type": "granitemoeshared" if shared else "granitemoe",
        **config,
        **({"shared_intermediate_size": shared} if shared else {}),
        "intermediate_size": file.count("feed_forward_length"),
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
        "attention_multiplier": file.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": file.number("embedding_scale", 1),
        "residual_multiplier": file.number("residual_scale", 1),
        "logits_scaling": file.number("logit_scale"),
    }


def tensors_of(file: File, config: Config) -> Tensors:
    return common.decoder(file, config, _layer) | common.last_norm(file, config)


def _layer(layer: Layer, config: Config) -> Tensors:
    hidden, experts = config["hidden_size"], config["num_local_experts"]
    attention = common.attention(layer, config)
    for name in ("q_proj.weight", "k_proj.weight"):
        attention[name] = attention[name].rows_transposed((config["head_dim"] // 2, 2))
    tensors = {
        "input_layernorm.weight": layer("attn_norm.weight", hidden),
        **under("self_attn", attention),
        "post_attention_layernorm.weight": layer("ffn_norm.weight", hidden),
        "block_sparse_moe.router.layer.weight": layer("ffn_gate_inp.weight", experts, hidden),
        **under("block_sparse_moe.experts", common.experts(layer, experts, hidden, config["intermediate_size"])),
    }
    if intermediate := config.get("shared_intermediate_size"):
        gate, up, down = common.mlp(layer, hidden, intermediate, "_shexp").values()
        tensors |= {"shared_mlp.input_linear.weight": joined(gate, up), "shared_mlp.output_linear.weight": down}
    return tensors
