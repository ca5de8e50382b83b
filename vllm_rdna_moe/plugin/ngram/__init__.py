"""Flash-Next's n-gram table is pinned and locked where the host can hold it, and otherwise stays in its files.

vLLM's `--engram-config '{"disk_offload": true}'` leaves it there in any case.
"""

import logging
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .. import patching
from ..patching import Mismatch, Patch, Repair

_MODEL = "vllm.models.qwen4_exp"
_UNTIL = "vLLM's AMD model code can leave the table in its files."
_ALLOCATOR_VARIABLES = ("PYTORCH_HIP_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_PINNED_ROUNDING = "pinned_max_round_threshold_mb"

_log = logging.getLogger("vllm.rdna_moe")


def has_table(model_config: Any) -> bool:
    """Its draft has none."""
    architectures = ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration")
    is_flash_next = model_config is not None and model_config.architecture in architectures
    return is_flash_next and bool(model_config.hf_text_config.ple_layer_ids)


def _pin_exact_sizes() -> None:
    """Add to the allocator's settings, in the variable that torch will read."""
    name = next((name for name in _ALLOCATOR_VARIABLES if os.environ.get(name)), _ALLOCATOR_VARIABLES[-1])
    given = os.environ.get(name, "")
    if _PINNED_ROUNDING not in given:
        os.environ[name] = f"{given},{_PINNED_ROUNDING}:1024".lstrip(",")


def _allow_disk_offload(stock: Callable[..., None], engram_config: Any, model_config: Any) -> None:
    if not (engram_config.disk_offload and has_table(model_config)):
        return stock(engram_config, model_config)
    if engram_config.peer_group_size:
        raise ValueError("disk_offload cannot be combined with peer_group_size")
    engram_config.disk_offload, engram_config.cpu_offload = False, True  # Else the AMD code puts it on the card.
    try:
        return stock(engram_config, model_config)
    finally:
        engram_config.disk_offload = True


def use_our_table(vllm_config: Any, model_config: Any) -> bool:
    """Have the model that is about to be built take our table, if it can. A GGUF file's has no other."""
    from ..checkpoint import is_gguf

    if not has_table(model_config):
        return False
    engram_config, is_needed = vllm_config.engram_config, is_gguf(vllm_config.quant_config)
    if not engram_config.cpu_offload:
        if is_needed:
            raise ValueError("rdna_moe: a GGUF file's n-gram table stays off the cards. Leave cpu_offload at true")
        return False
    try:
        patching.install(MODEL_PATCHES)
        import_module(".table", __name__)
    except (Mismatch, ImportError) as error:
        reason = f"the n-gram table can neither stay in its files nor be locked, since {error}"
        if engram_config.disk_offload or is_needed:
            raise RuntimeError(f"rdna_moe: {reason}") from error
        _log.warning("rdna_moe: %s. vLLM pins all of it", reason)
        return False
    return True


def _create_model(stock: Callable[..., Any], loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    is_ours = use_our_table(vllm_config, model_config)
    model = stock(loader, vllm_config, model_config, prefix)
    if is_ours:
        from .table import place

        place(model, vllm_config)
    return model


def _our_table(stock: type, *arguments: Any, **keywords: Any) -> Any:
    from vllm.config import get_current_vllm_config

    from ..gguf.file import file_of
    from .gguf_table import from_file
    from .table import HostTable

    file = file_of(get_current_vllm_config().quant_config)
    return from_file(file, *arguments, **keywords) if file else HostTable(*arguments, **keywords)


def _method_of_table(stock: Callable[..., Any], quant_config: Any, *arguments: Any) -> Any:
    from ..checkpoint import is_gguf

    return stock(None if is_gguf(quant_config) else quant_config, *arguments)


def _gather_rows(stock: Callable[..., dict[str, Any]], state: Any, input_batch: Any, req_states: Any) -> dict[str, Any]:
    from .table import gather_rows

    inputs = stock(state, input_batch, req_states)
    gather_rows(state, input_batch, inputs)
    return inputs


def _used(target: str, parameters: str, source: str | None = None) -> Patch:
    why = "Our table overrides it or calls it."
    return Patch(target=f"{_MODEL}.{target}", parameters=parameters, source=source, why=why, until=_UNTIL)


_PINNED = "common.ngram_embedding:Qwen4ExpPLEPinnedHostEmbedding"
MODEL_PATCHES = (
    Patch(
        target=f"{_MODEL}.amd.ple_layer:Qwen4ExpPLEPinnedHostEmbedding",
        parameters="num_embeddings, embedding_dim, ...",
        wrapper=_our_table,
        why="vLLM pins the table's 95 GiB as it builds the model, whatever the host has, and does not lock them.",
        until=_UNTIL,
    ),
    Patch(
        target=f"{_MODEL}.amd.model_state:Qwen4ExpModelState.prepare_inputs",
        parameters="self, input_batch, req_states",
        wrapper=_gather_rows,
        why="The host cannot read the files from inside a graph, so a step's rows are gathered before it.",
        until=_UNTIL,
    ),
    Patch(
        target=f"{_MODEL}.common.ngram_embedding:Qwen4ExpPLEEmbeddingMethod.from_quant_config",
        parameters="quant_config, prefix, embedding_dtype",
        wrapper=_method_of_table,
        why="vLLM would warn that a GGUF file's table is left unquantised, though ours keeps the file's type.",
        until=_UNTIL,
    ),
    _used(f"{_PINNED}._lookup", "self, input_ids, output"),
    _used(f"{_PINNED}.allocate_embedding_weight", "self, num_embeddings, embedding_dim, dtype"),
    _used(f"{_PINNED}.weight_loader", "self, param, loaded_weight, checkpoint_start"),
    _used(f"{_PINNED}.bind_file_shards", "self"),
    _used(f"{_PINNED}.sync_lookup", "self, ngram_ids"),
    _used(
        "amd.ple_layer:qwen4_exp_amd_ple_ngram_ids",
        "input_ids, query_start_loc, ngram_context, ...",
        "827de602f130e8b9",
    ),
)
"""They are made when a Flash-Next is built, so that no other model's start imports its code."""

REPAIR = Repair(
    name="place_ngram_table",
    if_skipped="Flash-Next's n-gram table is pinned whole, which takes 95 GiB of host memory, and is not locked.",
    patches=[
        Patch(
            target="vllm.config.engram:EngramConfig.verify_model_config",
            parameters="self, model_config",
            wrapper=_allow_disk_offload,
            why="vLLM refuses disk_offload on anything but CUDA.",
            until=_UNTIL,
        ),
        Patch(
            target="vllm.model_executor.model_loader:BaseModelLoader.create_model",
            parameters="self, vllm_config, model_config, prefix",
            wrapper=_create_model,
            why="The table's place is chosen once the model is built, when the size of its experts is known.",
            until=_UNTIL,
        ),
    ],
)
EXACT_SIZES = Repair(
    name="pin_exact_sizes",
    if_skipped="A large table in pinned host memory may take up to twice its size.",
    patches=[
        Patch(
            target="torch:Tensor.pin_memory",
            action=_pin_exact_sizes,
            why="torch rounds pinned memory up to a power of two, so Flash-Next's n-gram table would take 128 GiB "
            "of host memory in place of 95.",
            until="vLLM pins such tables at their own size.",
        )
    ],
)
