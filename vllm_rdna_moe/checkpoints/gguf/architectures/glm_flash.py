"""GLM-4.7-Flash, which llama.cpp writes as `deepseek2`: GLM with latent attention (MLA).

The converter cuts `kv_b_proj` into each head's keys and values, and transposes the keys. So their blocks run across the
checkpoint's rows, and we give that one matrix as plain values. vLLM holds it in 16 bits whatever the checkpoint.
"""

import torch
from torch import Tensor

from . import common, glm
from .common import Config, Tensors, under
from .file import File, Layer
from .source import Source

# The first uploads do not name their router's function. llama.cpp knows them by the size of their vocabulary too.
_VOCABULARY = 154_880


def config_of(file: File) -> Config:
    _require_glm(file)
    config = glm.moe_config(file)
    heads, dense = config["num_attention_heads"], config["first_k_dense_replace"]
    rank, rope_dim = file.count("attention.kv_lora_rank"), file.count("rope.dimension_count")
    # These three describe the latent as llama.cpp caches it.
    file.require("attention.head_count_kv", 1, heads)
    file.require("attention.key_length", rank + rope_dim)
    file.require("attention.value_length", rank)
    return {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        **config,
        "mlp_layer_types": ["dense"] * dense + ["sparse"] * (config["num_hidden_layers"] - dense),
        "topk_method": "noaux_tc",
        "num_key_value_heads": heads,
        "q_lora_rank": file.count("attention.q_lora_rank"),
        "kv_lora_rank": rank,
        "qk_nope_head_dim": file.count("attention.key_length_mla", least=rope_dim + 1) - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": file.count("attention.value_length_mla"),
        "rope_parameters": common.rope_parameters(file),
    }


def _require_glm(file: File) -> None:
    gating = file.value("expert_gating_func", 0)
    is_sigmoid = gating == glm.SIGMOID or (not gating and file.shape("token_embd.weight")[0] == _VOCABULARY)
    differences = {
        "its router has no sigmoid": not is_sigmoid,
        "its experts are in groups": file.count("expert_group_count", 1, least=0) > 1,
        "its positions are scaled": common.rope_parameters(file)["rope_type"] != "default",
        "its queries have no latent": not file.value("attention.q_lora_rank", 0),
    }
    if found := [difference for difference, is_so in differences.items() if is_so]:
        only = "of the models that llama.cpp calls deepseek2 we serve only GLM-4.7-Flash"
        raise file.refusal(f"{only}, and this is another: {', and '.join(found)}")


def tensors_of(file: File, config: Config) -> Tensors:
    return glm.with_draft(file, config, _layer)


def _layer(layer: Layer, config: Config) -> Tensors:
    hidden = config["hidden_size"]
    return {
        "input_layernorm.weight": layer("attn_norm.weight", hidden),
        **under("self_attn", _attention(layer, config)),
        "post_attention_layernorm.weight": layer("ffn_norm.weight", hidden),
        **under("mlp", glm.mlp(layer, config)),
    }


def _attention(layer: Layer, config: Config) -> Tensors:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope_dim, rope_dim, v_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    keys, values = layer("attn_k_b.weight", heads, rank, nope_dim), layer("attn_v_b.weight", heads, v_dim, rank)

    def kv_b() -> Tensor:
        return torch.cat([keys.values().mT, values.values()], dim=1).flatten(0, 1)

    return {
        "q_a_proj.weight": layer("attn_q_a.weight", q_rank, hidden),
        "q_a_layernorm.weight": layer("attn_q_a_norm.weight", q_rank),
        "q_b_proj.weight": layer("attn_q_b.weight", heads * (nope_dim + rope_dim), q_rank),
        "kv_a_proj_with_mqa.weight": layer("attn_kv_a_mqa.weight", rank + rope_dim, hidden),
        "kv_a_layernorm.weight": layer("attn_kv_a_norm.weight", rank),
        "kv_b_proj.weight": Source(
            stored_name=f"{keys.stored_name} and {values.stored_name}",
            format="fp32",
            shape=(heads * (nope_dim + v_dim), rank),
            read=kv_b,
        ),
        "o_proj.weight": layer("attn_output.weight", hidden, heads * v_dim),
    }
