"""The MoE of Qwen3.5 and 3.6, which llama.cpp calls `qwen35moe`.

The converter adds 1 to every norm but linear attention's own, stores -exp(A_log), and drops the convolution's middle
axis. It also reorders linear attention's value heads. With two key heads a and b, the checkpoint has a0 a1 b0 b1, and
the file has a0 b0 a1 b1.
"""

from torch import Tensor

from . import common
from .common import MOST_HEADS, Config, Tensors, under
from .file import File, Layer
from .source import Source


def config_of(file: File) -> Config:
    return {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", **hybrid_config(file)}


def hybrid_config(file: File) -> Config:
    """Return what Flash-Next's config has too."""
    common.require_plain_routing(file)
    file.count("feed_forward_length", 0, least=0)  # No layer has this size.
    experts, top_k = common.expert_counts(file)
    config = common.decoder_config(file) | common.attention_config(file, rotates_whole_heads=False)
    config["rope_parameters"] |= {
        "mrope_section": file.counts("rope.dimension_sections")[:3],
        "mrope_interleaved": True,
    }
    key_heads = file.count("ssm.group_count")
    value_heads = file.count("ssm.time_step_rank", most=MOST_HEADS)
    if value_heads % key_heads:
        raise file.wrong("ssm.time_step_rank", f"a multiple of its {key_heads} key heads")
    if file.count("ssm.inner_size") % (32 * value_heads):
        raise file.wrong("ssm.inner_size", f"a multiple of 32 for each of its {value_heads} value heads")
    return {
        **config,
        "layer_types": _layer_types(file, config["num_hidden_layers"]),
        "attn_output_gate": True,
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.count("ssm.state_size"),
        "linear_value_head_dim": file.count("ssm.inner_size") // value_heads,
        "mamba_ssm_dtype": "float32",
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.count("expert_shared_feed_forward_length"),
        "mtp_num_hidden_layers": common.draft_layers(file, config),
    }


def _layer_types(file: File, layers: int) -> list[str]:
    interval = file.count("full_attention_interval", 4)
    if file.has_key("attention.recurrent_layers"):
        is_linear = file.counts("attention.recurrent_layers")[:layers]  # It may go on into a draft head.
        if len(is_linear) < layers:
            raise file.wrong("attention.recurrent_layers", f"a flag for each of its {layers} layers")
    else:
        is_linear = [(index + 1) % interval for index in range(layers)]
    return ["linear_attention" if each else "full_attention" for each in is_linear]


def tensors_of(file: File, config: Config) -> Tensors:
    hidden = config["hidden_size"]
    tensors = common.decoder(file, config, _layer)
    tensors["model.norm.weight"] = less_one(file.tensor("output_norm.weight", hidden))
    if config["mtp_num_hidden_layers"]:
        draft = file.layer(config["num_hidden_layers"])
        tensors |= {
            "mtp.pre_fc_norm_embedding.weight": less_one(draft("nextn.enorm.weight", hidden)),
            "mtp.pre_fc_norm_hidden.weight": less_one(draft("nextn.hnorm.weight", hidden)),
            "mtp.fc.weight": draft("nextn.eh_proj.weight", hidden, 2 * hidden),
            **under("mtp.layers.0", _layer(draft, config)),
            "mtp.norm.weight": less_one(draft("nextn.shared_head_norm.weight", hidden)),
        }
    return tensors


def _layer(layer: Layer, config: Config) -> Tensors:
    hidden = config["hidden_size"]
    return {
        "input_layernorm.weight": less_one(layer("attn_norm.weight", hidden)),
        **attention(layer, config),
        "post_attention_layernorm.weight": less_one(layer("post_attention_norm.weight", hidden)),
        **under("mlp", moe(layer, config)),
    }


def less_one(norm: Source) -> Source:
    return norm.computed(lambda values: values - 1)


def is_linear(layer: Layer, config: Config) -> bool:
    """A draft's layer, which is beyond the list, has full attention."""
    return config["layer_types"][layer.index : layer.index + 1] == ["linear_attention"]


def attention(layer: Layer, config: Config) -> Tensors:
    if is_linear(layer, config):
        return under("linear_attn", _linear_attention(layer, config))
    hidden, (q, kv) = config["hidden_size"], common.widths(config)
    tensors = {
        **common.qkv(layer, 2 * q, kv, hidden),  # Each query head has its output's gate beside it.
        "o_proj.weight": layer("attn_output.weight", hidden, q),
        **{name: less_one(norm) for name, norm in common.head_norms(layer, config["head_dim"]).items()},
    }
    return under("self_attn", tensors)


def _linear_attention(layer: Layer, config: Config) -> Tensors:
    hidden, kernel, head_dim = config["hidden_size"], config["linear_conv_kernel_dim"], config["linear_value_head_dim"]
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    qk, v = 2 * key_heads * config["linear_key_head_dim"], heads * head_dim
    grid = heads // key_heads, key_heads

    def a_log(stored: Tensor) -> Tensor:
        if not (stored <= 0).all():
            raise layer.file.refusal(f"blk.{layer.index}.ssm_a is not negative, so it cannot be -exp(A_log)")
        return stored.neg().log()

    qkv, z = layer.fused_or_apart("attn_qkv_gate.weight", {"attn_qkv.weight": qk + v, "attn_gate.weight": v}, hidden)
    b, a = layer.fused_or_apart("ssm_beta_alpha.weight", {"ssm_beta.weight": heads, "ssm_alpha.weight": heads}, hidden)
    conv = layer("ssm_conv1d.weight", qk + v, kernel)
    out = layer("ssm_out.weight", hidden, v)
    places = (place for key_head in range(key_heads) for place in range(key_head, heads, key_heads))
    inputs = [range(place * head_dim, (place + 1) * head_dim) for place in places]
    return {
        "in_proj_qkv.weight": qkv.rows_transposed(grid, head_dim, start=qk),
        "in_proj_z.weight": z.rows_transposed(grid, head_dim),
        "in_proj_b.weight": b.rows_transposed(grid),
        "in_proj_a.weight": a.rows_transposed(grid),
        "conv1d.weight": conv.rows_transposed(grid, head_dim, start=qk).reshaped(qk + v, 1, kernel),
        "A_log": layer("ssm_a", heads).rows_transposed(grid).computed(a_log),
        "dt_bias": layer("ssm_dt.bias", heads).rows_transposed(grid),
        "norm.weight": layer("ssm_norm.weight", head_dim),
        "out_proj.weight": out if 1 in grid else out.columns(*inputs),
    }


def moe(layer: Layer, config: Config) -> Tensors:
    hidden, experts = config["hidden_size"], config["num_experts"]
    return {
        "gate.weight": layer("ffn_gate_inp.weight", experts, hidden),
        **under("experts", common.experts(layer, experts, hidden, config["moe_intermediate_size"])),
        "shared_expert_gate.weight": layer("ffn_gate_inp_shexp.weight", 1, hidden),
        **under("shared_expert", common.mlp(layer, hidden, config["shared_expert_intermediate_size"], "_shexp")),
    }
