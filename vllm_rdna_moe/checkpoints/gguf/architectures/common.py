"""The keys and tensors that most architectures share."""

from collections.abc import Callable
from typing import Any

from .file import File, Layer
from .source import Source

Config = dict[str, Any]
Tensors = dict[str, Source]

# Far beyond any model. Lists of layers and heads are made from these keys before a tensor has confirmed them.
MOST_LAYERS = 1024
MOST_HEADS = 4096


def decoder_config(file: File) -> Config:
    """Return what every architecture's config says. `block_count` includes the layers of a draft head."""
    file.require("attention.causal", True)
    file.require("pooling_type", 0)
    blocks = file.count("block_count", most=MOST_LAYERS)
    drafts = file.count("nextn_predict_layers", 0, least=0, most=min(1, blocks - 1))
    if drafts and not file.has_layer(0):
        raise file.refusal("it holds only a draft head. Name the model's own file")
    vocabulary = file.shape("token_embd.weight")[0]
    file.require("vocab_size", vocabulary)
    return {
        "dtype": "bfloat16",
        "num_hidden_layers": blocks - drafts,
        "hidden_size": file.count("embedding_length"),
        "num_attention_heads": file.count("attention.head_count", most=MOST_HEADS),
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": file.count("context_length"),
        "vocab_size": vocabulary,
        "tie_word_embeddings": not file.has("output.weight"),
        "bos_token_id": file.token("bos"),
        "eos_token_id": file.token("eos"),
    }


def draft_layers(file: File, config: Config) -> int:
    """Count the layers of the draft head. Some files count one in their keys, but its tensors were taken out."""
    return int(config["num_hidden_layers"] < file.count("block_count") and file.has_layer(config["num_hidden_layers"]))


def attention_config(file: File, rotates_whole_heads: bool = True) -> Config:
    heads = file.count("attention.head_count")
    head_dim = file.count("attention.key_length", file.count("embedding_length") // heads)
    file.require("attention.value_length", head_dim)
    rope = rope_parameters(file)
    if rotates_whole_heads:
        file.require("rope.dimension_count", head_dim)
    else:
        rope["partial_rotary_factor"] = file.count("rope.dimension_count", head_dim, most=head_dim) / head_dim
    if heads % (kv_heads := file.count("attention.head_count_kv", heads)):
        raise file.wrong("attention.head_count_kv", f"a divisor of its {heads} query heads")
    return {
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rope_parameters": rope,
    }


def rope_parameters(file: File) -> Config:
    """The defaults are llama.cpp's."""
    file.require("rope.scaling.type", "linear", "none", "yarn")
    file.require("rope.scaling.attn_factor", 1)
    file.require("rope.scaling.finetuned", True, False)  # llama.cpp only prints it.
    kind = file.value("rope.scaling.type", "linear")
    theta = file.number("rope.freq_base", 10_000)
    factor = file.number("rope.scaling.factor", 1)
    original = file.count("rope.scaling.original_context_length", file.count("context_length"))
    beta_fast, beta_slow = file.number("rope.scaling.yarn_beta_fast", 32), file.number("rope.scaling.yarn_beta_slow", 1)
    if kind == "none" or factor == 1:
        return {"rope_type": "default", "rope_theta": theta}
    scaled = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    yarn = {"original_max_position_embeddings": original, "beta_fast": beta_fast, "beta_slow": beta_slow}
    return scaled | yarn if kind == "yarn" else scaled


def expert_counts(file: File) -> tuple[int, int]:
    """Return the number of experts, and top_k."""
    if not file.value("expert_count", 0):
        raise file.refusal("it has no experts, and we serve GGUF files only of mixture-of-experts models")
    experts = file.count("expert_count")
    return experts, file.count("expert_used_count", most=experts)


def require_plain_routing(file: File) -> None:
    """Refuse any router but a softmax over all experts, whose chosen weights are brought to a sum of 1."""
    file.require("expert_gating_func", 1, 0)
    file.require("expert_weights_norm", True)
    file.require("expert_weights_scale", 1, 0)
    require_no_expert_groups(file)


def require_no_expert_groups(file: File) -> None:
    file.require("expert_group_count", 1, 0)
    file.require("expert_group_used_count", 1, 0)


def under(module: str, tensors: Tensors) -> Tensors:
    return {f"{module}.{name}": source for name, source in tensors.items()}


def decoder(file: File, config: Config, of_layer: Callable[[Layer, Config], Tensors]) -> Tensors:
    """Return the embedding, the layers and the head. The last norm is the caller's."""
    shape = config["vocab_size"], config["hidden_size"]
    tensors = {"model.embed_tokens.weight": file.tensor("token_embd.weight", *shape)}
    for index in range(config["num_hidden_layers"]):
        tensors |= under(f"model.layers.{index}", of_layer(file.layer(index), config))
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = file.tensor("output.weight", *shape)
    return tensors


def last_norm(file: File, config: Config) -> Tensors:
    return {"model.norm.weight": file.tensor("output_norm.weight", config["hidden_size"])}


def qkv(layer: Layer, q: int, kv: int, hidden: int | None) -> Tensors:
    """Return the weights of three projections, or their biases if `hidden` is None."""
    leaf, columns = ("weight", (hidden,)) if hidden else ("bias", ())
    rows = {f"attn_q.{leaf}": q, f"attn_k.{leaf}": kv, f"attn_v.{leaf}": kv}
    parts = layer.fused_or_apart(f"attn_qkv.{leaf}", rows, *columns)
    return {f"{name}_proj.{leaf}": part for name, part in zip("qkv", parts, strict=True)}


def widths(config: Config) -> tuple[int, int]:
    """Return the width of all query heads, and of all key or value heads."""
    return config["num_attention_heads"] * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]


def attention(layer: Layer, config: Config) -> Tensors:
    q, kv = widths(config)
    hidden = config["hidden_size"]
    return qkv(layer, q, kv, hidden) | {"o_proj.weight": layer("attn_output.weight", hidden, q)}


def head_norms(layer: Layer, head_dim: int) -> Tensors:
    return {
        "q_norm.weight": layer("attn_q_norm.weight", head_dim),
        "k_norm.weight": layer("attn_k_norm.weight", head_dim),
    }


def mlp(layer: Layer, hidden: int, intermediate: int, suffix: str = "") -> Tensors:
    """A shared expert's names have the suffix `_shexp`."""
    return {
        "gate_proj.weight": layer(f"ffn_gate{suffix}.weight", intermediate, hidden),
        "up_proj.weight": layer(f"ffn_up{suffix}.weight", intermediate, hidden),
        "down_proj.weight": layer(f"ffn_down{suffix}.weight", hidden, intermediate),
    }


def experts(layer: Layer, count: int, hidden: int, intermediate: int) -> Tensors:
    """Return three stacks. A file may hold the first two as one, in which each expert has its gate above its up."""
    if layer.has("ffn_gate_up_exps.weight"):
        fused = layer("ffn_gate_up_exps.weight", count, 2 * intermediate, hidden)
        gate, up = fused.rows(0, intermediate), fused.rows(intermediate, intermediate)
    else:
        gate = layer("ffn_gate_exps.weight", count, intermediate, hidden)
        up = layer("ffn_up_exps.weight", count, intermediate, hidden)
    down = layer("ffn_down_exps.weight", count, hidden, intermediate)
    return {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}
