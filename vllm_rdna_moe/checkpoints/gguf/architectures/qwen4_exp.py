"""Flash-Next, which llama.cpp calls `qwen4exp`: Qwen3.5's layers, with hyper-connections in place of their norms, an
indexer beside full attention, and one table of n-grams.

Beyond what it does to Qwen3.5, the converter cuts the indexer's projection into q and k, joins the table's shards, and
moves the constants of the table's hash into keys. In a draft head it puts two projections side by side.
"""

from collections.abc import Callable
from itertools import accumulate, count, islice
from math import isqrt

import torch

from . import common, qwen3_5
from .common import Config, Tensors, under
from .file import File, Layer
from .qwen3_5 import less_one
from .source import Source, joined

_TABLE = "per_layer_token_embd.weight"
_COMPRESS_RATIO = 4  # As published.
_TABLE_MULTIPLE = 128  # The published table is padded to a multiple of this many rows.


def config_of(file: File) -> Config:
    config = qwen3_5.hybrid_config(file)
    return {
        "architectures": ["Qwen4ExpForCausalLM"],
        "model_type": "qwen4_exp_text",
        **config,
        "output_gate_type": "sigmoid",
        "hc_count": file.count("hyper_connection.count", least=2),
        "hc_lowrank": file.count("hyper_connection.low_rank"),
        **_indexer_config(file, config["layer_types"]),
        **(_ngram_config(file, config["layer_types"]) if file.value("ple.layers", []) else {"ple_layer_ids": []}),
    }


def _indexer_config(file: File, layer_types: list[str]) -> Config:
    budget = file.count("attention.indexer.top_k")
    ratios = file.counts("attention.compress_ratios")[: len(layer_types)]
    # Some uploads have only zeros: their converter did not know transformers' newer name for these layers.
    ratio = max(ratios, default=0) or _COMPRESS_RATIO
    expected = [ratio * (kind == "full_attention") for kind in layer_types]
    if budget % ratio or (any(ratios) and ratios != expected):
        raise file.wrong("attention.compress_ratios", f"one divisor of {budget} on every layer of full attention")
    return {
        "indexer_n_heads": file.count("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": file.count("attention.indexer.key_length"),
        "indexer_budget": budget,
        "indexer_compress_ratio": ratio,
    }


def _ngram_config(file: File, layer_types: list[str]) -> Config:
    """vLLM sizes the table from the config, by giving each head the next prime. The file must have done the same."""
    (index,) = file.counts("ple.layers", 1)
    if layer_types[index : index + 1] != ["linear_attention"]:
        raise file.wrong("ple.layers", "a layer of linear attention")
    file.count("ple.image_token_id", 0, least=0)  # Only images are hashed as it.
    ngram, per_ngram = file.count("ple.ngram_size", least=2, most=8), file.count("ple.heads_per_ngram", most=64)
    heads = (ngram - 1) * per_ngram
    rows = file.shape(_TABLE)[0]
    sizes = file.counts("ple.head_vocab_sizes", heads)
    if sum(sizes) > min(rows, 2**32) or sizes != list(islice(filter(_is_prime, count(sizes[0])), heads)):
        raise file.wrong("ple.head_vocab_sizes", f"successive primes that fit into the table's {rows} rows")
    if file.counts("ple.head_offsets", heads) != list(accumulate(sizes[:-1], initial=0)):
        raise file.wrong("ple.head_offsets", "heads that follow one another in the table")
    if max(file.counts("ple.layer_multipliers", ngram)) >= 2**63:
        raise file.wrong("ple.layer_multipliers", "numbers below 2**63")
    is_padded_as_published = rows == sum(sizes) + -sum(sizes) % _TABLE_MULTIPLE
    return {
        "ple_layer_ids": [index + 1],
        "ple_embed_dim": heads * file.count("embedding_length_per_layer_input", file.shape(_TABLE)[-1]),
        "ple_conv_kernel_size": file.count("ple.conv_kernel"),
        "ngram_size": ngram,
        "heads_per_ngram": per_ngram,
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": _TABLE_MULTIPLE if is_padded_as_published else rows,
        "split_ngram_parts": 1,
        "eos_token_id": file.count("ple.eos_token_id", least=0),  # The hash starts anew at it. It is not the chat's.
    }


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, isqrt(number) + 1))


def tensors_of(file: File, config: Config) -> Tensors:
    tensors = common.decoder(file, config, _layer)
    tensors |= under("model.hyper_connection_mixer", _mixer(file.tensor, "output_hc", config))
    if config["mtp_num_hidden_layers"]:
        tensors |= under("mtp", _draft(file.layer(config["num_hidden_layers"]), config))
    return tensors


def _layer(layer: Layer, config: Config) -> Tensors:
    return {
        **(under("ple", _ngram(layer, config)) if layer.index + 1 in config["ple_layer_ids"] else {}),
        **under("attn_hyper_connection", _hyper_connection(layer, "hc_attn", config)),
        **qwen3_5.attention(layer, config),
        **({} if qwen3_5.is_linear(layer, config) else under("self_attn.indexer", _indexer(layer, config))),
        **under("mlp_hyper_connection", _hyper_connection(layer, "hc_ffn", config)),
        **under("mlp", qwen3_5.moe(layer, config)),
    }


def _mixer(tensor: Callable[..., Source], stem: str, config: Config, down: Source | None = None) -> Tensors:
    streams, rank = config["hc_count"] * config["hidden_size"], config["hc_lowrank"]
    return {
        "hc_norm.weight": less_one(tensor(f"{stem}_norm.weight", streams)),
        "input_mix_weight_down.weight": down or tensor(f"{stem}_down.weight", rank, streams),
        "input_mix_weight_up.weight": tensor(f"{stem}_up.weight", streams, rank),
    }


def _hyper_connection(layer: Layer, stem: str, config: Config) -> Tensors:
    rows = {f"{stem}_down.weight": config["hc_lowrank"], f"{stem}_inject.weight": config["hc_count"]}
    down, inject = layer.fused_or_apart(f"{stem}_down_inject.weight", rows, config["hc_count"] * config["hidden_size"])
    return _mixer(layer, stem, config, down) | {"block_inject_weight.weight": inject}


def _indexer(layer: Layer, config: Config) -> Tensors:
    hidden, head_dim = config["hidden_size"], config["indexer_head_dim"]
    return {
        "index_qk_proj.weight": joined(
            layer("indexer.q_proj.weight", config["indexer_n_heads"] * head_dim, hidden),
            layer("indexer.k_proj.weight", head_dim, hidden),
        ),
        "q_layernorm.weight": less_one(layer("indexer.q_norm.weight", head_dim)),
        "k_layernorm.weight": less_one(layer("indexer.k_norm.weight", head_dim)),
    }


def _ngram(layer: Layer, config: Config) -> Tensors:
    file, hidden, width = layer.file, config["hidden_size"], config["ple_embed_dim"]
    streams, kernel = config["hc_count"] * hidden, config["ple_conv_kernel_size"]
    heads = (config["ngram_size"] - 1) * config["heads_per_ngram"]
    return {
        "ple_embedding.layer_multipliers": _constants(file, "ple.layer_multipliers", config["ngram_size"]),
        "ple_embedding.ngram_heads_offsets": _constants(file, "ple.head_offsets", heads),
        "ple_embedding.ngram_heads_vocab_sizes": _constants(file, "ple.head_vocab_sizes", heads),
        "ple_embedding.ngram_embedding.weight": file.tensor(_TABLE, file.shape(_TABLE)[0], width // heads),
        "key_proj.weight": layer("ple_key.weight", streams, width),
        "value_proj.weight": layer("ple_value.weight", hidden, width),
        "norm_key.weight": less_one(layer("ple_norm_key.weight", streams)),
        "norm_query.weight": less_one(layer("ple_norm_query.weight", streams)),
        "norm_conv.weight": less_one(layer("ple_norm_conv.weight", streams)),
        "conv1d.weight": layer("ple_conv1d.weight", streams, kernel).reshaped(streams, 1, kernel),
    }


def _constants(file: File, key: str, length: int) -> Source:
    values = file.counts(key, length)
    return Source(f"{file.architecture}.{key}", "i64", (length,), lambda: torch.tensor(values, dtype=torch.int64))


def _draft(layer: Layer, config: Config) -> Tensors:
    hidden = config["hidden_size"]
    both = layer("nextn.eh_proj.weight", hidden, 2 * hidden)
    return {
        "pre_fc_norm_embedding.weight": less_one(layer("nextn.enorm.weight", hidden)),
        "pre_fc_norm_hidden.weight": less_one(layer("nextn.hnorm.weight", config["hc_count"] * hidden)),
        "fc_embedding.weight": both.columns(range(hidden)),
        "fc_hidden.weight": both.columns(range(hidden, 2 * hidden)),
        **under("layers.0", _layer(layer, config)),
        **under("hyper_connection_mixer", _mixer(layer, "nextn.hc_head", config)),
    }
