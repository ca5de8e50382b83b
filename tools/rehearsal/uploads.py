"""GGUF files with the sizes and the mix of types of real uploads, and no weights.

    python -m tools.rehearsal.uploads NAME FILE.gguf

writes one. It is sparse, so it takes next to no disk, and every weight reads as zero. Its tokenizer has single bytes.

The experts' types, and how many layers have each, are from published lists of the uploads' tensors. So are the types
that the other matrices have, but those are dealt out here so that the file has the upload's size. One layer of each
mix comes first, so that a model of a few layers has every type.
"""

import argparse
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from vllm_rdna_moe.weights.formats import BLOCK_FORMATS

from . import models
from .models import Config

Types = Mapping[str, str | Sequence[str]]
"""By a tensor's name within its layer. The layers take turns at a sequence. What is not named is in fp32."""
Shapes = dict[str, tuple[int, ...]]

_Q2_0 = 42  # It is newer than the gguf package.
_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "qwen3_5_moe": "qwen35moe", "qwen4_exp": "qwen4exp"}
_END = "<|im_end|>"
_NGRAM_MULTIPLIERS = [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071]
_NGRAM_HEAD_ROWS = [20_000_000 + more for more in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]


@dataclass(frozen=True, kw_only=True)
class Upload:
    config: Config
    types: Types
    head_types: Types | None = None
    """Where the draft head's differ, if the file has one."""
    published_bytes: int

    @property
    def least_layers(self) -> int:
        """That have every type of its experts."""
        return max(len(set(_as_sequence(self.types[f"ffn_{part}_exps"]))) for part in ("gate", "down"))


def _as_sequence(types: str | Sequence[str]) -> Sequence[str]:
    return [types] if isinstance(types, str) else types


def _all(names: str, types: str | Sequence[str]) -> dict[str, str | Sequence[str]]:
    return dict.fromkeys(names.split(), types)


def _experts(layers: Mapping[str, int]) -> dict[str, str | Sequence[str]]:
    """Take how many layers have each pair: the type of gate and up, and that of down."""
    pairs = [*layers, *(pair for pair, count in layers.items() for _ in range(count - 1))]
    gate_up, down = zip(*map(str.split, pairs), strict=True)
    return {"ffn_gate_exps": gate_up, "ffn_up_exps": gate_up, "ffn_down_exps": down}


_ATTENTION = "attn_q attn_k attn_v attn_output"
_SHARED_EXPERT = "ffn_gate_shexp ffn_up_shexp ffn_down_shexp"
_HYPER_CONNECTIONS = "hc_attn_down hc_attn_up hc_attn_inject hc_ffn_down hc_ffn_up hc_ffn_inject"

ALL = {
    # unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q2_K_XL
    "qwen3.6-35b-gguf": Upload(
        config=models.QWEN3_6_35B,
        types={
            **_experts({"iq2_xs iq3_xxs": 37, "iq3_xxs iq4_xs": 1, "iq2_xs iq4_xs": 2}),
            **_all(f"token_embd attn_qkv attn_gate ffn_gate_shexp ffn_up_shexp {_ATTENTION}", "q5_k"),
            **_all("ssm_out ffn_down_shexp", "q6_k"),
            "output": "q4_k",
        },
        head_types={**_experts({"q2_k q3_k": 1}), "nextn.eh_proj": "q8_0"},
        published_bytes=12_574_128_416,
    ),
    # ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:IQ3_XXS, with the head in Unsloth's Q4_K_M draft file
    "flash-next-gguf": Upload(
        config=models.FLASH_NEXT,
        types={
            **_experts(
                {
                    **{"iq2_xxs q2_0": 8, "iq3_s iq4_nl": 6, "iq2_xs q2_0": 6, "iq2_s iq4_nl": 4, "iq3_xxs q2_0": 3},
                    **{"iq2_xxs iq4_nl": 1, "iq3_s q2_0": 7, "iq2_xs iq4_nl": 4, "iq2_s q2_0": 6, "iq3_xxs iq4_nl": 3},
                }
            ),
            **_all("attn_qkv attn_q", ("iq4_xs", "q6_k", "q4_k")),
            **_all("attn_gate attn_k", ("q4_k", "iq3_s", "q6_k")),
            **_all("ssm_out attn_output", ("q6_k", "q5_k", "q4_k")),
            **_all("ffn_gate_shexp ffn_up_shexp", "iq4_xs"),
            **_all(f"output_hc_down output_hc_up {_HYPER_CONNECTIONS} ffn_gate_inp ffn_gate_inp_shexp", "bf16"),
            **_all("ssm_alpha ssm_beta indexer.q_proj indexer.k_proj ple_key ple_value", "bf16"),
            **_all("per_layer_token_embd ffn_down_shexp", "iq4_nl"),
            "attn_v": "q6_k",
            "ple_conv1d": "f16",
            "token_embd": "iq3_s",
            "output": "q5_k",
        },
        head_types={
            **_experts({"q4_k q8_0": 1}),
            **_all(f"{_ATTENTION} {_SHARED_EXPERT} {_HYPER_CONNECTIONS} nextn.eh_proj nextn.hc_head_down", "q4_k"),
            **_all("hc_attn_up hc_ffn_up nextn.hc_head_up", "q5_0"),
            "attn_v": "q6_k",
            "ffn_down_shexp": "q8_0",
            **_all("ffn_gate_inp ffn_gate_inp_shexp", "f32"),
        },
        published_bytes=47_039_860_096 + 28_800_138_432 + 1_907_151_936,
    ),
    # unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_M
    "qwen3.6-35b-q4_k_m": Upload(
        config=models.QWEN3_6_35B,
        types={
            **_experts({"q4_k q5_k": 37, "q4_k q6_k": 3}),
            **_all(f"token_embd attn_qkv attn_gate ssm_out {_ATTENTION} {_SHARED_EXPERT}", "q8_0"),
            "output": "q6_k",
        },
        head_types={**_experts({"q4_k q5_k": 1}), "nextn.eh_proj": "q8_0"},
        published_bytes=22_663_387_424,
    ),
    # Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M
    "qwen3-30b-q4_k_m": Upload(
        config=models.QWEN3_30B,
        types={
            **_experts({"q4_k q6_k": 24, "q4_k q4_k": 24}),
            **_all("token_embd attn_q attn_k attn_output", "q4_k"),
            "attn_v": ("q6_k", "q4_k"),
            "output": "q6_k",
        },
        published_bytes=18_556_685_824,
    ),
}


def write(path: Path, name: str, config: Config | None = None) -> Path:
    """Write the upload of that name. `config` takes the place of its own, as one with fewer layers."""
    upload = ALL[name]
    config = config or upload.config
    text, architecture = config.get("text_config", config), _ARCHITECTURES[config["model_type"]]
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in _metadata(text, has_head=upload.head_types is not None).items():
        _add(writer, f"{architecture}.{key}", value)
    _add_tokenizer(writer, "qwen35" if "layer_types" in text else "qwen2")

    size = 0
    for tensor, shape, type in _tensors(text, upload):
        number, nbytes = _stored(type, math.prod(shape))
        writer.add_tensor_info(tensor, shape, np.dtype(np.float32), nbytes, raw_dtype=number)
        size += writer.ggml_pad(nbytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + size)
    return path


def _stored(type: str, weights: int) -> tuple[Any, int]:
    """Return a type's number, and the bytes of so many weights."""
    number: Any = _Q2_0 if type == "q2_0" else gguf.GGMLQuantizationType[type.upper()]
    if type in BLOCK_FORMATS:
        return number, BLOCK_FORMATS[type].file_bytes(weights)
    return number, weights * gguf.GGML_QUANT_SIZES[number][1]


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    kinds = gguf.GGUFValueType
    if isinstance(value, list):
        writer.add_key_value(key, value, kinds.ARRAY, sub_type=kinds.UINT64 if max(value) >> 24 else kinds.INT32)
    else:
        writer.add_key_value(key, value, kinds.UINT32 if isinstance(value, int) else kinds.FLOAT32)


def _add_tokenizer(writer: gguf.GGUFWriter, splitting: str) -> None:
    from tokenizers.pre_tokenizers import ByteLevel

    plain = [*sorted(ByteLevel.alphabet()), "in"]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([*plain, _END, *models.MARKERS])
    writer.add_token_types([kinds.NORMAL] * len(plain) + [kinds.CONTROL] + [kinds.USER_DEFINED] * len(models.MARKERS))
    writer.add_token_merges(["i n"])
    writer.add_eos_token_id(len(plain))
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")


def _metadata(text: Config, has_head: bool) -> dict[str, Any]:
    """Return what llama.cpp's converter writes under the architecture's name."""
    keys = {
        "block_count": text["num_hidden_layers"] + has_head,
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "attention.head_count": text["num_attention_heads"],
        "attention.head_count_kv": text["num_key_value_heads"],
        "attention.key_length": text["head_dim"],
        "attention.value_length": text["head_dim"],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "expert_count": text["num_experts"],
        "expert_used_count": text["num_experts_per_tok"],
        "expert_feed_forward_length": text["moe_intermediate_size"],
        **({"nextn_predict_layers": 1} if has_head else {}),
    }
    if "layer_types" in text:
        rope = text["rope_parameters"]
        keys |= {
            "full_attention_interval": text["layer_types"].index("full_attention") + 1,
            "rope.freq_base": rope["rope_theta"],
            "rope.dimension_count": int(text["head_dim"] * rope["partial_rotary_factor"]),
            "rope.dimension_sections": [*rope["mrope_section"], 0],
            "expert_shared_feed_forward_length": text["shared_expert_intermediate_size"],
            "ssm.conv_kernel": text["linear_conv_kernel_dim"],
            "ssm.state_size": text["linear_key_head_dim"],
            "ssm.group_count": text["linear_num_key_heads"],
            "ssm.time_step_rank": text["linear_num_value_heads"],
            "ssm.inner_size": text["linear_num_value_heads"] * text["linear_value_head_dim"],
        }
    if "hc_count" in text:
        kinds = text["layer_types"] + ["full_attention"] * has_head
        ratios = [text["indexer_compress_ratio"] * (kind == "full_attention") for kind in kinds]
        keys |= {
            "hyper_connection.count": text["hc_count"],
            "hyper_connection.low_rank": text["hc_lowrank"],
            "attention.indexer.head_count": text["indexer_n_heads"],
            "attention.indexer.key_length": text["indexer_head_dim"],
            "attention.indexer.top_k": text["indexer_budget"],
            "attention.compress_ratios": ratios,
            "embedding_length_per_layer_input": text["ple_embed_dim"] // len(_NGRAM_HEAD_ROWS),
            "ple.layers": [layer - 1 for layer in text["ple_layer_ids"]],
            "ple.ngram_size": text["ngram_size"],
            "ple.heads_per_ngram": text["heads_per_ngram"],
            "ple.conv_kernel": text["ple_conv_kernel_size"],
            "ple.eos_token_id": text["eos_token_id"],
            "ple.layer_multipliers": _NGRAM_MULTIPLIERS,
            "ple.head_offsets": [0, *itertools.accumulate(_NGRAM_HEAD_ROWS[:-1])],
            "ple.head_vocab_sizes": _NGRAM_HEAD_ROWS,
        }
    return keys


def _tensors(text: Config, upload: Upload) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Yield each tensor's name, its shape in torch's order, and its type."""

    def named(prefix: str, shapes: Shapes, types: Types, layer: int) -> Iterator[tuple[str, tuple[int, ...], str]]:
        for name, shape in shapes.items():
            turns = _as_sequence(types.get(name, "f32"))
            suffix = "" if name in ("ssm_a", "ssm_dt.bias") else ".weight"
            yield prefix + name + suffix, shape, turns[layer % len(turns)]

    layers = text["num_hidden_layers"]
    yield from named("", _outside_layers(text), upload.types, 0)
    for layer, kind in enumerate(text.get("layer_types", ["full_attention"] * layers)):
        ngrams = _ngram_layer(text) if layer + 1 in text.get("ple_layer_ids", ()) else {}
        yield from named(f"blk.{layer}.", _layer(text, kind) | ngrams, upload.types, layer)
    if upload.head_types is not None:
        yield from named(f"blk.{layers}.", _draft_head(text), {**upload.types, **upload.head_types}, 0)


def _outside_layers(text: Config) -> Shapes:
    shapes: Shapes = dict.fromkeys(("token_embd", "output"), (text["vocab_size"], text["hidden_size"]))
    if "hc_count" not in text:
        return shapes | {"output_norm": (text["hidden_size"],)}
    multiple = text["make_ngram_vocab_size_divisible_by"]
    table = math.ceil(sum(_NGRAM_HEAD_ROWS) / multiple) * multiple, text["ple_embed_dim"] // len(_NGRAM_HEAD_ROWS)
    return shapes | _hyper_connection(text, "output_hc") | {"per_layer_token_embd": table}


def _draft_head(text: Config) -> Shapes:
    hidden, streams = text["hidden_size"], text.get("hc_count")
    return {
        **_layer(text, "full_attention"),
        "nextn.enorm": (hidden,),
        "nextn.hnorm": (hidden * (streams or 1),),
        "nextn.eh_proj": (hidden, 2 * hidden),
        **(_hyper_connection(text, "nextn.hc_head") if streams else {"nextn.shared_head_norm": (hidden,)}),
    }


def _layer(text: Config, kind: str) -> Shapes:
    hidden, experts, intermediate = text["hidden_size"], text["num_experts"], text["moe_intermediate_size"]
    shapes = _attention(text) if kind == "full_attention" else _linear_attention(text)
    shapes |= {
        "ffn_gate_inp": (experts, hidden),
        "ffn_gate_exps": (experts, intermediate, hidden),
        "ffn_up_exps": (experts, intermediate, hidden),
        "ffn_down_exps": (experts, hidden, intermediate),
    }
    if shared := text.get("shared_expert_intermediate_size"):
        shapes |= {
            "ffn_gate_inp_shexp": (hidden,),
            "ffn_gate_shexp": (shared, hidden),
            "ffn_up_shexp": (shared, hidden),
            "ffn_down_shexp": (hidden, shared),
        }
    if streams := text.get("hc_count"):
        for connection in ("hc_attn", "hc_ffn"):
            shapes |= _hyper_connection(text, connection) | {f"{connection}_inject": (streams, streams * hidden)}
        return shapes
    return shapes | dict.fromkeys(("attn_norm", "post_attention_norm" if shared else "ffn_norm"), (hidden,))


def _attention(text: Config) -> Shapes:
    hidden, head = text["hidden_size"], text["head_dim"]
    queries, keys = text["num_attention_heads"] * head, text["num_key_value_heads"] * head
    shapes: Shapes = {
        "attn_q": (queries * (2 if "layer_types" in text else 1), hidden),  # The hybrids' have a gate.
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
    }
    if size := text.get("indexer_head_dim"):
        shapes |= {
            "indexer.q_proj": (text["indexer_n_heads"] * size, hidden),
            "indexer.k_proj": (size, hidden),
            "indexer.q_norm": (size,),
            "indexer.k_norm": (size,),
        }
    return shapes


def _linear_attention(text: Config) -> Shapes:
    hidden, heads, head = text["hidden_size"], text["linear_num_value_heads"], text["linear_value_head_dim"]
    channels = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + heads * head
    return {
        "attn_qkv": (channels, hidden),
        "attn_gate": (heads * head, hidden),
        "ssm_conv1d": (channels, text["linear_conv_kernel_dim"]),
        "ssm_alpha": (heads, hidden),
        "ssm_beta": (heads, hidden),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm": (head,),
        "ssm_out": (hidden, heads * head),
    }


def _hyper_connection(text: Config, name: str) -> Shapes:
    width, rank = text["hc_count"] * text["hidden_size"], text["hc_lowrank"]
    return {f"{name}_norm": (width,), f"{name}_down": (rank, width), f"{name}_up": (width, rank)}


def _ngram_layer(text: Config) -> Shapes:
    width = text["hc_count"] * text["hidden_size"]
    return {
        "ple_key": (width, text["ple_embed_dim"]),
        "ple_value": (text["hidden_size"], text["ple_embed_dim"]),
        "ple_conv1d": (width, text["ple_conv_kernel_size"]),
        **dict.fromkeys(("ple_norm_key", "ple_norm_query", "ple_norm_conv"), (width,)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=ALL)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.file.exists():
        parser.error(f"{options.file} exists")
    write(options.file, options.name)
