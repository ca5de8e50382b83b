"""The checkpoint that vLLM is building a layer for, and the patches that keep vLLM from misreading its settings."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.transformers_utils import config as hub_config
from vllm.transformers_utils.utils import parse_safetensors_file_metadata

from ..checkpoints import Checkpoint, CheckpointError, Declined, Scheme, Unquantised, check_keys
from ..checkpoints.gguf import METHOD
from ..core.checks import TYPE_NAMES
from .families import Weights
from .patching import Patch

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# These hold weights as vLLM's kernels laid them out, not as the checkpoint did.
_PROCESSED_LOAD_FORMATS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache", "modelexpress")
_INDEX = "model.safetensors.index.json"


def _checked_quant_config(stock: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    """Refuse unknown keys, which vLLM passes over, and remember which model the result is for.

    Its layers cannot tell that later. A language model inside a multimodal one is built under its `text_config`, which
    may have no `quantization_config`, and a draft under its target's config.
    """
    if stored := model_config.model_arch_config.quantization_config:
        check_keys(_method(model_config.quantization, stored), stored)
    quant_config = stock(model_config, load_config)
    quant_config.rdna_moe_origin = _Origin(model_config)
    return quant_config


def _headers_of_indexed_shards(stock: Callable[[Path], dict[str, Any]], folder: Path) -> dict[str, Any]:
    """vLLM loads the shards that the index names, but reads the header of every file to learn what is quantised."""
    if not (folder / _INDEX).is_file():
        return stock(folder)
    index, headers = _index_in(folder), {}
    for shard in sorted(set(index.values())):
        if shard.is_file():  # It may not be downloaded yet.
            for name, header in parse_safetensors_file_metadata(shard).items():
                if name not in headers or index.get(name) == shard:
                    headers[name] = header
    return headers


def _index_in(folder: Path) -> dict[str, Path]:
    """Return the shard in which a folder's index puts each tensor, or nothing if it has none."""
    if not (folder / _INDEX).is_file():
        return {}
    names = json.loads((folder / _INDEX).read_bytes())["weight_map"]
    shards = {shard: folder / shard for shard in set(names.values())}
    return {name: shards[shard] for name, shard in names.items()}


def _one_copy_of_each(stock: Callable[..., Weights], files: list[str], *arguments: Any, **keywords: Any) -> Weights:
    """Wraps each reader of shards. Uploads that reuse another's shards hold stale copies, and the last would win."""
    true_shards, seen = _true_shards([Path(file) for file in files if Path(file).is_file()]), set()
    for name, tensor in stock(files, *arguments, **keywords):
        if name not in true_shards:
            yield name, tensor
        elif name not in seen:
            seen.add(name)
            yield name, _stored_in(true_shards[name], name)


def _true_shards(shards: list[Path]) -> dict[str, Path]:
    """Choose the shard of each tensor that several hold: the index's, or any if the copies are the same."""
    holders = defaultdict(list)
    for shard in sorted(shards):
        with safe_open(shard, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118
                holders[name].append(shard)
    repeated = {name: each for name, each in holders.items() if len(each) > 1}
    if not repeated:
        return {}
    folder = Path(os.path.commonpath([shard.parent for shard in shards]))
    index = _index_in(folder) or _index_in(folder.parent)  # Some uploads keep their shards in a folder of their own.
    for name, (first, *others) in repeated.items():
        if index.get(name) not in (first, *others):
            for other in others:
                if not _are_the_same(_stored_in(first, name), _stored_in(other, name)):
                    what = f"{first.name} and {other.name} hold different copies of it, and no index chooses one"
                    raise CheckpointError.at(name, what)
            index[name] = first
    return {name: index[name] for name in repeated}


def _stored_in(shard: Path, name: str) -> Tensor:
    with safe_open(shard, framework="pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _are_the_same(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return is_alike and torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))


class _Origin:
    """The model that one of vLLM's quantisation configs was read for. The config's copies share it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        """vLLM's `ModelConfig`, or None outside a model."""
        self.checkpoint: Checkpoint | None = None
        """Read when a layer first asks, since only the workers need the files' headers."""

    def __deepcopy__(self, memo: object) -> "_Origin":
        return self


def linear_scheme(quant_config: Any, name: str, inputs: int | None = None) -> Scheme:
    """Return how the dense layer that vLLM calls `name` is stored, or raise `Declined`. `inputs` is over all ranks."""
    checkpoint, leaf = checkpoint_of(quant_config), name.rpartition(".")[2]
    parts = quant_config.packed_modules_mapping.get(leaf) or FUSED.get(leaf, ())
    if not checkpoint.has_files and _uses_keys_as_values(_origin(quant_config).model):
        parts = [part for part in parts if part != "v_proj"]  # A list of modules cannot name one that is absent.
    return checkpoint.linear(name, parts, inputs)


def is_gguf(quant_config: Any) -> bool:
    """Tell whether a quantisation config is ours for a GGUF file, which chooses each layer's method itself."""
    return quant_config is not None and quant_config.get_name() == METHOD


def checkpoint_of(quant_config: Any) -> Checkpoint:
    """Return the checkpoint that one of vLLM's quantisation configs came from, or raise `Unquantised`."""
    if quant_config is None:
        raise Unquantised
    if not hasattr(quant_config, "rdna_moe_checkpoint"):
        origin = _origin(quant_config)
        origin.checkpoint = origin.checkpoint or _read(quant_config, origin.model)
        quant_config.rdna_moe_checkpoint = origin.checkpoint
    checkpoint: Checkpoint = quant_config.rdna_moe_checkpoint
    return checkpoint


def _origin(quant_config: Any) -> _Origin:
    if hasattr(quant_config, "rdna_moe_origin"):
        origin: _Origin = quant_config.rdna_moe_origin
        return origin
    config = get_current_vllm_config_or_none()  # A model has made this one itself, for some of its layers.
    whole = config and getattr(config.quant_config, "rdna_moe_origin", None)
    return _Origin(whole.model if whole else config and config.model_config)


def dense_name(layer: Any, prefix: str) -> str:
    return prefix or ("lm_head" if isinstance(layer, ParallelLMHead) else "")


def dense_scheme(quant_config: Any, layer: Any, name: str) -> Scheme:
    """Return how a projection or a head is stored. Raise `Unquantised`, or `Declined` if vLLM must decide on it."""
    online = online_config(quant_config)
    if online is not None and online.resolve_quant_method_cls(type(layer), name):
        raise Declined("vLLM was asked to quantise it anew")
    if getattr(quant_config, "transform_config", None):
        raise Declined("the checkpoint rotates weights or activations (transform_config)")
    model = get_current_vllm_config().model_config
    if isinstance(layer, ParallelLMHead) and model and getattr(model.hf_text_config, "tie_word_embeddings", False):
        raise Unquantised  # It shares the embedding's weights, which are held in 16 bits.
    return linear_scheme(quant_config, name, layer.input_size)


def online_config(quant_config: Any) -> Any:
    """Return what says which layers vLLM is to quantise as it loads them, or None."""
    online = quant_config if quant_config.get_name() == "online" else quant_config.online_quantization_config
    if online is not None:
        online.packed_modules_mapping = quant_config.packed_modules_mapping
    return online


def method_for_16_bits(layer: Any) -> Any:
    """Return what a quantiser would for a layer that it leaves alone."""
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def quantises(method: Any) -> bool:
    return method is not None and not type(method).__name__.startswith("Unquantized")


def vllm_format(layer: Any) -> str:
    """Say how a layer that stays with vLLM is stored."""
    if not quantises(layer.quant_method):
        dtype = next(layer.parameters()).dtype
        return TYPE_NAMES.get(dtype) or str(dtype)
    if scheme := getattr(layer.quant_method, "scheme", None):
        return str(scheme)
    quant_config = getattr(layer, "quant_config", None)
    if isinstance(layer, LinearBase):
        with contextlib.suppress(Declined):
            return str(linear_scheme(quant_config, layer.prefix, layer.input_size))
    return str(quant_config.get_name()) if quant_config else "quantised"


def vllm_kernel(layer: Any) -> str:
    """Name what runs a layer that stays with vLLM."""
    return type(getattr(layer, "scheme", None) or layer.quant_method).__name__


def check_loading() -> None:
    """Raise `Declined` if vLLM loads weights in a way that needs them in its own kernels' layout."""
    load_format = get_current_vllm_config().load_config.load_format
    if load_format in _PROCESSED_LOAD_FORMATS:
        raise Declined(f"--load-format {load_format} holds weights in the layout of vLLM's kernels")
    if direct_reload_enabled():  # vLLM would keep the checkpoint's tensors to load into, and we free them.
        raise Declined("vLLM would reload its weights in place (VLLM_RELOAD_MODE=layerwise works)")


def _uses_keys_as_values(model: Any) -> bool:
    return bool(model and getattr(model.hf_text_config, "attention_k_eq_v", False))


def _read(quant_config: Any, model: Any) -> Checkpoint:
    stored = _stored(quant_config, model)
    method = _method(quant_config.get_name(), stored)
    if model is None:
        return Checkpoint(method, stored, dtypes={})
    headers = hub_config.get_safetensors_params_metadata(model.model, revision=model.revision)
    tensors = {name: header for name, header in headers.items() if "dtype" in header}
    return Checkpoint(
        method,
        stored,
        dtypes={name: header["dtype"] for name, header in tensors.items()},
        spell=speller(model_class(quant_config)),
        shapes={name: header["shape"] for name, header in tensors.items()},
    )


def _method(name: str, stored: Mapping[str, Any]) -> str:
    """Return vLLM's name for the quantiser. `moe_wna16` names a kernel, for either of two."""
    return str(stored["quant_method"]).lower() if name == "moe_wna16" else name


def _stored(quant_config: Any, model: Any) -> Any:
    """Return the `quantization_config` as the files have it. Where it has a file of its own, vLLM's class keeps it."""
    kept = (getattr(quant_config, name, None) for name in ("full_config", "config", "quant_config"))
    stored: Any = (model and model.model_arch_config.quantization_config) or next(filter(None, kept), {})
    if layers := getattr(quant_config, "quantized_layers", None):
        return {"quantized_layers": layers} | stored
    return stored


def model_class(quant_config: Any) -> type | None:
    """Return vLLM's class of the model that a quantisation config was read for, if it was read for one."""
    from vllm.model_executor.model_loader.utils import get_model_cls

    model = _origin(quant_config).model
    return None if model is None else get_model_cls(model)


def speller(model: type | None) -> Callable[[str], str]:
    """Return what undoes the renaming that a model's class declares."""
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    return str if mapper is None else _Unmapper(mapper.orig_to_new_prefix, mapper.orig_to_new_substr)


class _Unmapper:
    """Turns vLLM's name for a module back into the files', by the model's own table of renamings."""

    def __init__(self, prefixes: Mapping[str, str | None], parts: Mapping[str, str | None]) -> None:
        self._prefixes = sorted(((new, old) for old, new in prefixes.items() if new), key=lambda pair: -len(pair[0]))
        self._parts = [(new, old) for old, new in parts.items() if new and new[0] == new[-1] == "."]

    def __call__(self, name: str) -> str:
        name += "."
        name = next((old + name.removeprefix(new) for new, old in self._prefixes if name.startswith(new)), name)
        for new, old in self._parts:
            name = name.replace(new, old, 1)
        return name.removesuffix(".")


def _reader_of_shards(name: str) -> Patch:
    return Patch(
        target=f"vllm.model_executor.model_loader.{name}_weights_iterator",
        why="Of a tensor that several shards hold, only the index's copy is loaded. vLLM loads each over the last.",
        until="vLLM follows the index tensor by tensor.",
        parameters="hf_weights_files, use_tqdm_on_load, ...",
        wrapper=_one_copy_of_each,
    )


PATCHES = (
    _reader_of_shards("default_loader:safetensors"),
    _reader_of_shards("default_loader:multi_thread_safetensors"),
    _reader_of_shards("default_loader:fastsafetensors"),
    _reader_of_shards("default_loader:instanttensor"),
    _reader_of_shards("runai_streamer_loader:runai_safetensors"),
    Patch(
        target="vllm.model_executor.model_loader.weight_utils:get_quant_config",
        why="It stops on a quantisation key that we do not know, and its result remembers its model. vLLM passes over "
        "unknown keys, and builds a wrapped language model under a config without the quantisation.",
        until="vLLM refuses unknown keys, and lets a layer ask for its checkpoint's config.",
        parameters="model_config, load_config",
        wrapper=_checked_quant_config,
    ),
    Patch(
        target="vllm.transformers_utils.config:_read_safetensors_metadata_in_dir",
        why="Only the shards that the index names have their headers read. vLLM takes a stray shard's tensors for the "
        "model's.",
        until="vLLM follows the index there.",
        parameters="local_dir",
        source="8c328aca9ae4b333",
        wrapper=_headers_of_indexed_shards,
    ),
)
