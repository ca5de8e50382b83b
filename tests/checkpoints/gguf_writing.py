"""Writes GGUF files, sound and unsound, with the `gguf` package."""

import gguf
import numpy as np
import torch

from vllm_rdna_moe.checkpoints.gguf.parts import read_header

_TYPES = {"fp32": "F32", "fp16": "F16"}


def write(path, metadata=None, tensors=None, **options):
    """A tensor is an array, or its type and its bytes. Return the path of the file, or of its first part."""
    metadata = {"general.architecture": "qwen3moe", **(metadata or {})}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            kind = gguf.GGUFValueType.UINT64 if type(value) is int and value >= 2**31 else None
            writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for name, tensor in ({"weight": np.ones(8, np.float32)} if tensors is None else tensors).items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def copy(source, path, changes=None, **options):
    """Write a model again, with some keys changed, or removed by None."""
    header = read_header(source)
    tensors = {
        name: (_TYPES.get(tensor.format, tensor.format.upper()), tensor.read().view(torch.uint8).numpy())
        for name, tensor in header.tensors.items()
    }
    return write(path, header.metadata | header.vocabulary | (changes or {}), tensors, **options)
