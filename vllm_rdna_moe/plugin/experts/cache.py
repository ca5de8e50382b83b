"""Experts in host memory: which model gets the cache, what it cannot work with, and when its pools are made.

A draft's experts stay on the card, beside the cache. They are one layer that runs several times a step, and a pool
saves nothing on fewer than three.
"""

import contextlib
import logging
import socket
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from vllm.config import CompilationMode
from vllm.distributed import get_world_group

from ...cards import GIB
from ...families.moe.cache import ExpertCache, Pool
from ...families.moe.cache_sizes import PREFILL_TOKENS, Sizes, divide
from ...settings import EXPERT_CACHE, snapshot
from .. import host_memory, patching
from ..load_weights import role_of
from ..patching import Patch
from .method import layers_taken, must_lock

_log = logging.getLogger("vllm.rdna_moe")
_caches: weakref.WeakSet[ExpertCache] = weakref.WeakSet()
_is_building = False


def pools() -> list[Pool]:
    """Return the pools of this worker."""
    return [pool for cache in _caches for pool in cache.pools]


def is_building() -> bool:
    """Tell whether vLLM is now building the model whose experts will lie in host memory."""
    return _is_building


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"rdna_moe: {EXPERT_CACHE}={snapshot().expert_cache} cannot work, since {reason}")


def sizes_of(model: Any) -> Sizes | None:
    """Return the cache that a model will have on this card, from when it is built. Raises if the size is too small."""
    size, methods = snapshot().expert_cache, _cached_methods(model)
    return divide(size, (method.cached_layer for method in methods)) if size and methods else None


def fill(model: Any, device: torch.device) -> None:
    """Make the pools of a model whose layers have moved to the host. vLLM is still loading, so it counts them."""
    if (sizes := sizes_of(model)) is None:
        return
    methods = _cached_methods(model)
    with _room_for(sizes, beside="the rest of the model"):
        cache = ExpertCache(sizes, [(method.cached_layer, method.host) for method in methods], device)
    _caches.add(cache)
    for method, experts in zip(methods, cache.layers, strict=True):
        method.cached = experts
    _log.info(
        "rdna_moe: %.2f GiB of experts lie in host memory, and %.2f GiB of the card cache %.0f%% of them",
        sizes.host_bytes / GIB,
        sizes.card_bytes / GIB,
        100 * sizes.share,
    )


@contextlib.contextmanager
def _room_for(sizes: Sizes, *, beside: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        refuse(f"the card has no room for its {sizes.card_bytes / GIB:.1f} GiB beside {beside}")


def _load(stock: Callable[..., Any], loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    """Lend the pools' memory to a draft while it loads. By its sizes, Flash-Next's takes 12 GiB then, and keeps 3."""
    if not role_of(vllm_config, model_config).is_draft:
        return stock(loader, vllm_config, model_config, prefix)
    lenders = list(_caches)
    for cache in lenders:
        cache.release()
    torch.cuda.empty_cache()  # Else torch would put what the draft keeps in the middle of a pool's block.
    model = stock(loader, vllm_config, model_config, prefix)
    for cache in lenders:
        with _room_for(cache.sizes, beside="the rest of the model and its draft"):
            cache.fill()
    return model


def _cached_methods(model: Any) -> list[Any]:
    return [layer.quant_method for layer in layers_taken(model) if layer.quant_method.in_host_memory]


def _build(stock: Callable[..., Any], loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    global _is_building
    if role_of(vllm_config, model_config).is_draft:
        return stock(loader, vllm_config, model_config, prefix)
    patching.install([_NO_RELOADING])  # Only now, as importing a worker would slow every other process.
    _is_building = True
    try:
        model = stock(loader, vllm_config, model_config, prefix)
    finally:
        _is_building = False
    _check_host_memory(sizes_of(model))
    return model


def _check_host_memory(sizes: Sizes | None) -> None:
    """Stop before a weight is read. The workers of a computer share its memory, so all ask before any takes some."""
    own = sizes.host_bytes if sizes else 0
    in_transit = max((pool.layer.experts * pool.layer.expert_bytes for pool in sizes.pools), default=0) if sizes else 0
    world, here = get_world_group(), socket.gethostname()
    available = host_memory.available_bytes()
    needs: list[Any] = [(here, own + in_transit)] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(needs, needs[0], group=world.cpu_group)
    needed = sum(size for computer, size in needs if computer == here)
    if needed > available:
        refuse(
            f"the experts need {needed / GIB:.1f} GiB of host memory, and {available / GIB:.1f} GiB are available. "
            "Close other programs, or raise the limit of a container (--memory) or of a systemd service (MemoryMax=)"
        )
    if must_lock() and (shortage := host_memory.lock_shortage(own)):
        refuse(shortage)


def _check_config(stock: Callable[..., Any], arguments: Any, *rest: Any, **keywords: Any) -> Any:
    config = stock(arguments, *rest, **keywords)
    if reason := obstacle(config):
        refuse(reason)
    return config


def obstacle(config: Any) -> str | None:
    """Say what in vLLM's config would keep the cache from working, if anything."""
    parallel, offload = config.parallel_config, config.offload_config
    is_traced = bool(snapshot().emulate) and config.compilation_config.mode != CompilationMode.NONE
    obstacles = {
        "the model has no experts": not config.model_config.is_moe,
        "--enable-eplb moves experts between cards": parallel.enable_eplb,
        "--enable-elastic-ep moves experts between cards": parallel.enable_elastic_ep,
        "--enable-dbo and --ubatch-size run two batches at once, which evict each other": parallel.use_ubatching,
        "--cpu-offload-gb is vLLM's own offloading": offload.uva.cpu_offload_gb,
        "--offload-group-size is vLLM's own offloading": offload.prefetch.offload_group_size,
        "--enable-sleep-mode discards what the card holds": config.model_config.enable_sleep_mode,
        "--weight-transfer-config replaces weights on the card": config.weight_transfer_config,
        "on the emulator --compilation-config would trace into the cache": is_traced,
    }
    return next((reason for reason, is_present in obstacles.items() if is_present), None)


def _with_larger_chunks(stock: Callable[..., Any], world_size: int) -> Any:
    tokens, requests = stock(world_size)
    return {usage: max(tokens.get(usage, 0), PREFILL_TOKENS) for usage in (*tokens, None)}, requests


def _refuse_reloading(*_: Any, **__: Any) -> None:
    raise RuntimeError(f"rdna_moe: weights cannot be reloaded with {EXPERT_CACHE} set. Start the server again")


_NO_RELOADING = Patch(
    target="vllm.v1.worker.gpu_worker:Worker.reload_weights",
    why="It is refused before it changes the model. vLLM reloads parameters, and cached experts are none.",
    until="vLLM lets a method reload its own weights.",
    parameters="self, ...",
    wrapper=_refuse_reloading,
)
PATCHES = (
    Patch(
        target="vllm.model_executor.model_loader:BaseModelLoader.create_model",
        why="The experts of any model but a draft load into host memory, which is checked before a weight is read.",
        until="A layer can ask whether it is a draft's.",
        parameters="self, vllm_config, model_config, prefix",
        wrapper=_build,
    ),
    Patch(
        target="vllm.model_executor.model_loader:BaseModelLoader.load_model",
        why="A draft loads after the cache has filled the card, and for a moment takes several times what it keeps. "
        "So the cache makes way for it.",
        until="vLLM tells a plugin when a worker has loaded all of its models.",
        parameters="self, vllm_config, model_config, prefix",
        wrapper=_load,
    ),
    Patch(
        target="vllm.engine.arg_utils:EngineArgs.create_engine_config",
        why="Options that cannot work with the expert cache are refused before a worker starts.",
        until="A general plugin can check the config.",
        parameters="self, ...",
        wrapper=_check_config,
    ),
    Patch(
        target="vllm.engine.arg_utils:EngineArgs.get_batch_defaults",
        why="Each chunk of a prompt copies every absent expert, so by default the chunks are large.",
        until="A general plugin can change a default.",
        parameters="world_size",
        wrapper=_with_larger_chunks,
    ),
)
WORKER_PATCHES = (_NO_RELOADING,)
