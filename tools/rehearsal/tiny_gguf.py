"""The tiny GGUF files of tests/gguf_files, which llama.cpp has quantised, each with what it should answer."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from tests import gguf_files
from tests.gguf_files import dequantised
from tests.gguf_files.models import MODELS
from vllm_rdna_moe.weights.shapes import ceil_div

ARCHITECTURES = {
    "qwen3.6-35b-gguf": "qwen35moe",
    "flash-next-gguf": "qwen4exp",
    **{f"{architecture}.gguf": architecture for architecture in gguf_files.NAMES},
}
"""Of the file that each name executes. A name that is no recipe's runs on one card, with vLLM's defaults."""

_STORED_LAYER = re.compile(r"blk\.(\d+)\.(.*)")
_LAYER = re.compile(r"(?<=^model\.layers\.)\d+")


@dataclasses.dataclass(frozen=True)
class TinyFile:
    path: Path
    model: Any
    """In transformers: dequantised by the gguf package, in fp32."""
    text: list[int] = dataclasses.field(default_factory=list)
    in_llama_cpp: torch.Tensor | None = None
    """The logprobs of what follows each token of the text, if llama.cpp has run this file."""


def at_least(architecture: str, layers: int, folder: Path) -> TinyFile:
    """Return the stored file, or if that is too shallow, one in `folder` that repeats its layers."""
    folder.mkdir(parents=True, exist_ok=True)
    path, model = gguf_files.path(architecture), dequantised.model_and_state(architecture)[0]
    depth = model.config.num_hidden_layers
    if layers > max(depth, 2):
        times = ceil_div(layers, depth)
        return TinyFile(_repeat_file(architecture, depth, times, folder), _repeat_model(architecture, model, times))
    if architecture == gguf_files.UNKNOWN_TO_LLAMA_CPP:
        return TinyFile(path, model)
    text, logprobs = gguf_files.logprobs(architecture)
    return TinyFile(path, model, text, torch.from_numpy(logprobs))


def _repeat_file(architecture: str, depth: int, times: int, folder: Path) -> Path:
    """Each time its experts move on by one, so that taking another layer's shows. The n-gram table comes once."""
    writer = gguf.GGUFWriter(folder / f"{architecture}.gguf", architecture)
    for key, field in gguf.GGUFReader(gguf_files.path(architecture)).fields.items():
        value = field.contents()
        if key.endswith(".block_count"):
            value += depth * (times - 1)
        elif key.endswith(".compress_ratios"):
            value = value[:depth] * times + value[depth:]
        if not key.startswith(("GGUF.", "split.", "general.architecture")):
            writer.add_key_value(key, value, field.types[0], sub_type=field.types[-1])

    for name, tensor in dequantised.stored(architecture).items():
        copies = {name: tensor.data}
        if (found := _STORED_LAYER.fullmatch(name)) and not found[2].startswith("ple_"):
            layer, is_experts = int(found[1]), "_exps" in name
            turns = range(times) if layer < depth else [times - 1]  # The draft head comes last.
            copies = {
                f"blk.{layer + turn * depth}.{found[2]}": np.roll(tensor.data, turn * is_experts, axis=0)
                for turn in turns
            }
        for copy, data in copies.items():
            writer.add_tensor(copy, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / f"{architecture}.gguf"


def _repeat_model(architecture: str, model: Any, times: int) -> Any:
    described, state, depth = MODELS[architecture], model.state_dict(), model.config.num_hidden_layers
    longer = {"num_hidden_layers": depth * times}
    if kinds := described.config.get("layer_types"):
        longer["layer_types"] = kinds * times
    repeated = dataclasses.replace(described, config=described.config | longer).in_transformers()
    for name, tensor in repeated.state_dict().items():
        turn, layer = divmod(int(found[0]) if (found := _LAYER.search(name)) else 0, depth)
        stored = state[_LAYER.sub(str(layer), name)]
        tensor.copy_(stored.roll(turn, dims=0) if ".experts." in name else stored)
    return repeated
