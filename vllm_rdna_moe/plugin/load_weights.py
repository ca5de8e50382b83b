"""Stands between a checkpoint's files and the model, whichever of vLLM's loaders reads them.

It mends the tensors that the model would drop or misread, has the whole load audited, and then hands the model to the
kernel families.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files

from ..checkpoints import CheckpointError, Declined, Scheme, Unquantised, embedding
from ..settings import DENSE, KERNELS, snapshot
from . import audit, checkpoint, families, rewritten
from .audit import Ledger, Marks, Role
from .checkpoint import checkpoint_of
from .decisions import log_left
from .families import Weights
from .patching import Patch

_EMBEDDINGS = ("embed_tokens", "embeddings", "tok_embeddings")  # Models give these other names.
_OF_A_QUANTISED_WEIGHT = re.compile(r"weight_\w+|qweight|qzeros|scales")
_OF_THE_CACHE = re.compile(r"\.[qkv]_(?:scale|zero_point)$")

_log = logging.getLogger("vllm.rdna_moe")


def _follow_the_files(stock: Callable[..., Any], quant_config: Any, layer: Any, prefix: str) -> Any:
    """Keep a layer in 16 bits if its tensors will arrive so, and refuse one that vLLM's kernel would misread."""
    if checkpoint.is_gguf(quant_config):
        return stock(quant_config, layer, prefix=prefix)
    if type(layer) is VocabParallelEmbedding and _arrives_in_16_bits(quant_config, prefix):
        return None
    is_dense = isinstance(layer, LinearBase | ParallelLMHead)
    try:
        if is_dense:
            checkpoint.dense_scheme(quant_config, layer, checkpoint.dense_name(layer, prefix))
    except Unquantised:
        return checkpoint.method_for_16_bits(layer)
    except Declined:
        pass  # vLLM decides.
    method = stock(quant_config, layer, prefix=prefix)
    if (is_dense or isinstance(layer, RoutedExperts)) and checkpoint.quantises(method):
        reason = getattr(layer, "rdna_moe_declined", "those for such layers are off")
        checkpoint_of(quant_config).check_leaving(prefix, reason)
    return method


def _arrives_in_16_bits(quant_config: Any, embedding_name: str) -> bool:
    """Tell whether the files hold an embedding in 16 bits, or in a format that `CheckedLoad` unpacks."""
    try:
        checkpoint_of(quant_config).linear(embedding_name)
    except Declined as declined:
        return isinstance(declined, Unquantised)
    return True


def _finish(stock: Callable[..., None], model: Any, model_config: Any, target_device: torch.device) -> None:
    if isinstance(load := vars(model).get("load_weights"), CheckedLoad):
        load.is_audited = False  # Later loads may bring a few tensors only.
    families.adopt(model, model_config)
    described = families.describe(model, model_config)
    for decision in described:
        if decision.reason:
            log_left(decision)
    stock(model, model_config, target_device)  # Here each of our methods packs its layer and checks its kernels.
    families.finish(model, described, target_device)
    if snapshot().dense_int8 and not any(each.details.get("int8_at_load") for each in described):
        advice = f"It is for 16-bit dense layers, and needs our kernels for them ({KERNELS})"
        _log.warning("rdna_moe: %s=int8 has changed no layer of this model. %s", DENSE, advice)


def _check_its_loads(
    stock: Callable[..., Any], loader: Any, vllm_config: Any, model_config: Any, prefix: str = ""
) -> Any:
    """Loaders list files in their own ways, but all call `load_weights`."""
    model = stock(loader, vllm_config, model_config, prefix)
    layers = (module for module in model.modules() if isinstance(module, LinearBase))
    quant_config = next(filter(None, (layer.quant_config for layer in layers)), vllm_config.quant_config)
    rewritten.mend_llama4(model)
    role = role_of(vllm_config, model_config)
    model.rdna_moe_is_draft = role.shares_files
    model.load_weights = CheckedLoad(model, role, quant_config, model_config.dtype)
    return model


def _let_the_index_decide(stock: Callable[..., list[str]], loader: Any, *arguments: Any) -> list[str]:
    files = stock(loader, *arguments)
    folder = os.path.commonpath([Path(file).parent for file in files])
    return filter_duplicate_safetensors_files(files, folder, SAFE_WEIGHTS_INDEX_NAME)


def _pass_over_cache_scales(stock: Callable[..., bool], loader: Any, name: str) -> bool:
    return stock(loader, name) or bool(_OF_THE_CACHE.search(name))


def _give_all_heads_one_cache_scale(
    stock: Callable[..., None], config: Any, /, *arguments: Any, **keywords: Any
) -> None:
    """Loading hands over the largest. The cache is a float, so that costs only its very smallest values."""
    stock(config, *arguments, **keywords)
    if (config.kv_cache_scheme or {}).get("strategy") == "attn_head":
        config.kv_cache_scheme = config.kv_cache_scheme | {"strategy": "tensor"}


class CheckedLoad:
    """A model's `load_weights`."""

    def __init__(self, model: Any, role: Role, quant_config: Any, dtype: torch.dtype) -> None:
        self._model, self._stock = model, model.load_weights
        self.role, self._quant_config, self._dtype = role, quant_config, dtype
        self._current: str | None = None
        self.is_audited = True

    def __call__(self, weights: Weights, *arguments: Any, **keywords: Any) -> Any:
        ledger = Ledger()
        checked = self._checked(ledger.receive(weights))
        mended = families.take_weights(self._model, self._with_plain_embeddings(checked))
        if not self.is_audited:
            return self._stock(mended, *arguments, **keywords)
        marks = Marks(self._model, is_draft=self.role.is_draft)
        watched = self._watched(mended, ledger)
        try:
            loaded = self._stock(watched, *arguments, **keywords)
        except (AssertionError, AttributeError, KeyError, ValueError) as error:
            if isinstance(error, CheckpointError) or self._current is None:
                raise
            what = f"vLLM cannot load this tensor ({type(error).__name__}: {error!s:.200})"
            raise CheckpointError.at(self._current, what) from error
        loaded = loaded if loaded is None else set(loaded)
        sum(1 for _ in watched)  # A model may stop reading early.
        ledger.require_all_used(self.role)
        marks.require_all_filled(loaded)
        rewritten.require_alike(self._model, self._stock)
        return loaded

    def _watched(self, weights: Weights, ledger: Ledger) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self._current = name
            yield name, ledger.watch(name, tensor)
            self._current = None

    def _checked(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        has_cache_scales = getattr(self._quant_config, "kv_cache_scheme", None) is not None
        for name, tensor in weights:
            if self._quant_config is not None and _has_values(tensor):
                checkpoint_of(self._quant_config).check_tensor(name, tensor)
            is_by_head = has_cache_scales and _OF_THE_CACHE.search(name) and tensor.numel() > 1
            yield name, tensor.float().amax().reshape(1) if is_by_head else tensor

    def _with_plain_embeddings(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Hold back the tensors of quantised embeddings, and end with their tables in 16 bits.

        Few models ask the quantiser about their embedding. The others would take its codes for weights.
        """
        names = {name.rpartition(".")[2] for name, module in self._model.named_modules() if _is_plain_embedding(module)}
        names |= set(_EMBEDDINGS if names else ())
        held: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in weights:
            module, _, suffix = name.rpartition(".")
            if module.rpartition(".")[2] in names and _is_quantised(suffix, tensor):
                held[module][suffix] = tensor.to("cpu", copy=True)  # A loader may reuse its buffer.
            else:
                yield name, tensor
        for module, stored in held.items():
            yield f"{module}.weight", embedding.unpack(module, stored, self._scheme, self._dtype)

    def _scheme(self, module: str) -> Scheme:
        return checkpoint_of(self._quant_config).linear(module)


def role_of(vllm_config: Any, model_config: Any) -> Role:
    speculative = vllm_config.speculative_config
    target = speculative.target_model_config if speculative else model_config
    is_draft = (model_config.model, model_config.architectures) != (target.model, target.architectures)
    return Role(
        text_config=model_config.hf_text_config,
        is_draft=is_draft,
        shares_files=is_draft and model_config.model == target.model,
        has_experts=model_config.is_moe and target.is_moe,
    )


def _is_plain_embedding(module: Any) -> bool:
    is_embedding = isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead)
    return is_embedding and isinstance(module.quant_method, UnquantizedEmbeddingMethod)


def _is_quantised(suffix: str, tensor: Tensor) -> bool:
    if suffix == "weight":
        return tensor.itemsize == 1 or not tensor.is_floating_point()
    return bool(_OF_A_QUANTISED_WEIGHT.fullmatch(suffix))


def _has_values(tensor: Tensor) -> bool:
    """When it plans a reload, vLLM loads stand-ins."""
    return type(tensor) is Tensor and not tensor.is_meta


_LOADER = "vllm.model_executor.model_loader"
_UNTIL_AUDITED = "vLLM accounts for every tensor of a quantised checkpoint."


def _resolver(module: str) -> Patch:
    return Patch(
        target=f"vllm.model_executor.layers.{module}:resolve_quant_method",
        why="Layers that the files keep in 16 bits stay so, and one that vLLM would misread is refused. vLLM's "
        "quantisers miss exclusions such as `mtp.*`, and overlook Quark's order of packing.",
        until="They honour both.",
        parameters="quant_config, layer, prefix",
        wrapper=_follow_the_files,
    )


PATCHES = (
    Patch(
        target=f"{_LOADER}:BaseModelLoader.create_model",
        why="Each model's load_weights becomes a CheckedLoad. It checks g_idx and zero points, unpacks quantised "
        "embeddings, and stops on a tensor that is unused, missing or half rewritten. vLLM's models drop tensors that "
        "they have no place for, leave absent ones uninitialised, and reorder rows only in tensors of certain names.",
        until=_UNTIL_AUDITED,
        parameters="self, vllm_config, model_config, prefix",
        wrapper=_check_its_loads,
    ),
    Patch(
        target="vllm.model_executor.models.utils:WeightsMapper.apply",
        why="The audit learns which tensors a model's author has dropped by name.",
        until=_UNTIL_AUDITED,
        parameters="self, weights",
        wrapper=audit.excuse_what_is_dropped_by_name,
    ),
    Patch(
        target="vllm.model_executor.models.utils:AutoWeightsLoader._load_module",
        why="The audit learns which tensors belong to a part of the model that is switched off.",
        until=_UNTIL_AUDITED,
        parameters="self, base_prefix, module, weights",
        wrapper=audit.excuse_what_is_switched_off,
    ),
    Patch(
        target="vllm.model_executor.models.utils:AutoWeightsLoader._can_ignore_unexpected",
        why="Scales of the KV cache that a model has no place for go unused. vLLM allows that only where the module "
        "that loads them keeps the quantiser's config, which GLM's does not.",
        until="It allows that in every model.",
        parameters="self, qualname",
        wrapper=_pass_over_cache_scales,
    ),
    Patch(
        target=f"{_LOADER}:RunaiModelStreamerLoader._prepare_weights",
        why="runai_streamer also reads the files that the index does not name.",
        until="It follows the index.",
        parameters="self, model_name_or_path, revision",
        wrapper=_let_the_index_decide,
    ),
    Patch(
        target="vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors:"
        "CompressedTensorsConfig.__init__",
        why="All heads get one KV scale, since no attention on a Radeon takes one for each.",
        until="TRITON_ATTN and our kernels take them.",
        parameters="self, ...",
        wrapper=_give_all_heads_one_cache_scale,
    ),
    _resolver("linear"),
    _resolver("vocab_parallel_embedding"),
    _resolver("fused_moe.routed_experts"),
    Patch(
        target=f"{_LOADER}.base_loader:process_weights_after_loading",
        why="The families adopt their layers, check their kernels and report. vLLM tells no plugin when a model is "
        "loaded.",
        until="It does.",
        parameters="model, model_config, target_device",
        wrapper=_finish,
    ),
)
MODEL_PATCHES = rewritten.LLAMA4.patches
