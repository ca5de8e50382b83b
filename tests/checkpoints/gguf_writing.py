"""Writes GGUF files, sound and unsound, with the `gguf` package."""

import gguf
import numpy as np
import torch

from vllm_rdna_moe.checkpoints.gguf.origin import Origin

_TYPES = {"fp32": "F32", "fp16": "F16"}


def read_header(path):
    """Return the header of a model on disk, with its vocabulary."""
    return Origin.find(path, revision=None, download_dir=None, token=None).read_header(token=None)


def write(path, metadata=None, tensors=None, **options):
    """A tensor is an array, or its type and its bytes. Return the path of the file, or of its first part."""
    metadata = {"general.architecture": "qwen3moe", **(metadata or {})}
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            kind = gguf.GGUFValueType.UINT64 if _is_long(value) else gguf.GGUFValueType.get_type(value)
            of_items = gguf.GGUFValueType.UINT64 if isinstance(value, list) and any(map(_is_long, value)) else None
            writer.add_key_value(key, value, kind, sub_type=of_items)
    for name, tensor in ({"weight": np.ones(8, np.float32)} if tensors is None else tensors).items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _is_long(value):
    return type(value) is int and value >= 2**31


def copy(source, path, changes=None, keep=lambda name: True, **options):
    """Write a model again, with some keys changed, or removed by None, and with the tensors that `keep` takes."""
    header = read_header(source)
    tensors = {
        name: (_TYPES.get(tensor.format, tensor.format.upper()), tensor.read().view(torch.uint8).numpy())
        for name, tensor in header.tensors.items()
        if keep(name)
    }
    return write(path, header.metadata | header.vocabulary | (changes or {}), tensors, **options)


def without_draft_head(source, path):
    """Write a model of two layers and a draft head as an upload that keeps its head in another file."""
    metadata = read_header(source).metadata
    prefix = metadata["general.architecture"]
    changes = {f"{prefix}.block_count": 2, f"{prefix}.nextn_predict_layers": None}
    if ratios := metadata.get(f"{prefix}.attention.compress_ratios"):
        changes[f"{prefix}.attention.compress_ratios"] = ratios[:2]
    return copy(source, path, changes, keep=lambda name: not name.startswith("blk.2."))


def draft_head(source, path, changes=None, is_shared=True):
    """Write that other file, as Unsloth does. Unless it `is_shared`, it copies the model's embedding and head."""
    prefix = read_header(source).metadata["general.architecture"]
    changes = {f"{prefix}.nextn_shared_target_tensors": is_shared or None} | (changes or {})
    kept = ("blk.2.",) if is_shared else ("blk.2.", "token_embd.", "output.", "output_norm.")
    return copy(source, path, changes, keep=lambda name: name.startswith(kept))
