"""What llama.cpp's converter does to tensors: it changes some values, and then moves and renames them."""

import re
from collections.abc import Iterator, Mapping

import gguf
import torch
from torch import Tensor

from .metadata import Config, architecture

_HYBRIDS = ("qwen35moe", "qwen4exp")
# The `gguf` package has llama.cpp's own table of names. These are newer than it, or are named by the converter's code.
_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_OF_LAYER = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "self_attn.indexer.q_proj.weight": "indexer.q_proj.weight",
    "self_attn.indexer.k_proj.weight": "indexer.k_proj.weight",
    "self_attn.indexer.q_layernorm.weight": "indexer.q_norm.weight",
    "self_attn.indexer.k_layernorm.weight": "indexer.k_norm.weight",
    "ple.key_proj.weight": "ple_key.weight",
    "ple.value_proj.weight": "ple_value.weight",
    **{f"ple.{part}.weight": f"ple_{part}.weight" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{
        f"{theirs}_hyper_connection.{part}.weight": f"hc_{block}_{short}.weight"
        for theirs, block in (("attn", "attn"), ("mlp", "ffn"))
        for part, short in (_MIXER | {"block_inject_weight": "inject"}).items()
    },
}
_OF_QWEN_DRAFT = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    **{f"hyper_connection_mixer.{part}": f"hc_head_{short}" for part, short in _MIXER.items()},
}
_NOT_ROTATED = 1e30


def converted(state: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    changed = {}
    for name, tensor in state.items():
        if name.endswith("A_log"):
            changed[name] = -tensor.exp()
        elif tensor.is_floating_point():
            changed[name] = tensor + 1 if _gains_one(name, config) else tensor
    stored = _placed(changed, config)
    if architecture(config) == "gemma4":  # Its global layers rotate only some pairs. The others get a huge divisor.
        pairs = config["global_head_dim"] // 2
        rotated = pairs * config["rope_parameters"]["full_attention"]["partial_rotary_factor"]
        stored["rope_freqs.weight"] = torch.where(torch.arange(pairs) < rotated, 1, _NOT_ROTATED)
    return stored


def restored(stored: Mapping[str, Tensor], like: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Undo `converted`, for a state shaped as `like`. It numbers the weights, and sees where each number is moved."""
    sizes = {name: tensor.numel() for name, tensor in like.items() if tensor.is_floating_point()}
    values = torch.full((sum(sizes.values()),), torch.nan)

    def shaped(flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split(list(sizes.values()))
        return {name: part.view(like[name].shape) for name, part in zip(sizes, parts, strict=True)}

    for name, numbers in _placed(shaped(torch.arange(len(values))), config).items():
        values[numbers] = stored[name].reshape(numbers.shape)
    state = dict(like)
    for name, tensor in shaped(values).items():
        state[name] = (-tensor).log() if name.endswith("A_log") else tensor - _gains_one(name, config) * 1.0
    if config["tie_word_embeddings"]:
        state["lm_head.weight"] = state["model.embed_tokens.weight"]
    return state


def _gains_one(name: str, config: Config) -> bool:
    return architecture(config) in _HYBRIDS and "norm" in name and "linear_attn" not in name


def _placed(state: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    state, arch, layers = dict(state), architecture(config), config["num_hidden_layers"]
    if config["tie_word_embeddings"]:
        del state["lm_head.weight"]
    if "mtp.fc_hidden.weight" in state:
        state["mtp.fc.weight"] = torch.cat([state.pop(f"mtp.fc_{part}.weight") for part in ("embedding", "hidden")], 1)
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known["qwen35moe" if arch in _HYBRIDS else arch], layers + 1)

    def looked_up(name: str) -> str:
        if (found := table.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise ValueError(f"llama.cpp has no name for {name}")
        return found

    stored = {}
    for name, tensor in state.items():
        name = name.replace("mtp.layers.0.", f"model.layers.{layers}.")
        if name.endswith("ngram_embedding.weight"):
            stored["per_layer_token_embd.weight"] = tensor
        elif name.startswith("mtp."):
            stored[f"blk.{layers}.nextn.{_OF_QWEN_DRAFT[name.removeprefix('mtp.').removesuffix('.weight')]}.weight"] = (
                tensor
            )
        elif name.startswith("model.hyper_connection_mixer."):
            stored[f"output_hc_{_MIXER[name.split('.')[2]]}.weight"] = tensor
        elif in_layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
            layer = in_layer[1]
            for part, moved in _moved(in_layer[2], tensor, config):
                if part in _OF_LAYER:
                    stored[f"blk.{layer}.{_OF_LAYER[part]}"] = moved
                else:
                    stored[looked_up(f"model.layers.{layer}.{part}")] = moved
        else:
            stored[looked_up(name)] = tensor
    return stored


def _moved(name: str, tensor: Tensor, config: Config) -> Iterator[tuple[str, Tensor]]:
    """Yield what becomes of one tensor of a layer."""
    arch = architecture(config)
    if name.endswith("conv1d.weight"):
        tensor = tensor.squeeze(1)
    if experts := re.search(r"\bexperts\.(gate_up|down)_proj(_bias)?$", name):
        yield from _experts(experts[1], "bias" if experts[2] else "weight", tensor, arch)
    elif name.startswith("linear_attn."):
        yield name, _value_heads_by_turns(name.split(".")[1], tensor, config)
    elif arch == "granitemoe" and name in ("self_attn.q_proj.weight", "self_attn.k_proj.weight"):
        # llama.cpp rotates neighbours here, where transformers pairs the two halves of a head.
        half = config["hidden_size"] // config["num_attention_heads"] // 2
        yield name, tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
    elif name == "self_attn.kv_b_proj.weight":
        heads = tensor.unflatten(0, (config["num_attention_heads"], -1))
        yield "self_attn.k_b_proj.weight", heads[:, : config["qk_nope_head_dim"]].mT
        yield "self_attn.v_b_proj.weight", heads[:, config["qk_nope_head_dim"] :]
    elif name == "self_attn.indexer.index_qk_proj.weight":
        yield "self_attn.indexer.q_proj.weight", tensor[: -config["indexer_head_dim"]]
        yield "self_attn.indexer.k_proj.weight", tensor[-config["indexer_head_dim"] :]
    else:
        yield name, tensor


def _experts(projection: str, kind: str, tensor: Tensor, arch: str) -> Iterator[tuple[str, Tensor]]:
    if arch == "gpt-oss" and kind == "weight":
        tensor = tensor.mT
    if arch == "gemma4":  # Only its gate and up stay in one tensor.
        yield f"experts.{projection}_proj.{kind}", tensor
    elif projection == "down":
        yield f"mlp.experts.down_proj.{kind}", tensor
    else:
        gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if arch == "gpt-oss" else tensor.chunk(2, dim=1)
        yield f"mlp.experts.gate_proj.{kind}", gate
        yield f"mlp.experts.up_proj.{kind}", up


def _value_heads_by_turns(module: str, tensor: Tensor, config: Config) -> Tensor:
    """transformers keeps a key head's value heads together. llama.cpp has the first of each, then the second."""
    if module == "norm":
        return tensor
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    axis = 1 if module == "out_proj" else 0
    before = 2 * key_heads * config["linear_key_head_dim"] if module in ("in_proj_qkv", "conv1d") else 0
    values = torch.arange(before, tensor.shape[axis]).view(key_heads, value_heads // key_heads, -1)
    return tensor.index_select(axis, torch.cat([torch.arange(before), values.transpose(0, 1).flatten()]))
