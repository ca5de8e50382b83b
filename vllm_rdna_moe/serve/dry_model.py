"""A model as a server's cards would hold and run it, built by vLLM without weights, memory or other processes.

Whose kernel runs each layer is told by the families' own records, so this keeps no opinion of its own.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import AttentionSpec

from ..checkpoints import Declined
from ..families.moe.cache_sizes import CachedLayer
from ..plugin import families, ngram
from ..plugin.checkpoint import is_gguf
from ..plugin.decisions import Decision, next_model
from ..settings import snapshot


@dataclass(frozen=True)
class Kind:
    """Layers whose records are alike but for their names and sizes."""

    name: str
    format: str
    kernel: str
    ours: bool
    reason: str | None
    layers: int
    weight_bytes: int
    """What these layers hold on one rank of tensor or expert parallelism."""


@dataclass(frozen=True)
class Stage:
    """One card of a pipeline stage, as it would be under the expert cache."""

    cached_layers: tuple[CachedLayer, ...]
    other_bytes: int
    """The weights that stay on the card. A draft's experts are among them."""


@dataclass(frozen=True)
class DryModel:
    """What the first rank of each pipeline stage would hold and run."""

    refusal: str | None = None
    """Why the model would not load. Then only the layers that were left by then are known besides."""
    decisions: tuple[Decision, ...] = ()
    weight_bytes: int = 0
    """On the fullest card, as are the next two."""
    kv_bytes_per_token: int = 0
    """For the layers that attend to every token."""
    kv_bytes_per_request: int = 0
    """For one request of the longest length, with sliding windows and recurrent state."""
    table_bytes: int = 0
    """The n-gram tables that one rank of tensor parallelism pins in host memory, over all the stages."""
    is_table_ours: bool = False
    """Whether the plugin places them, and so may leave them in their files."""
    draft_head_bytes: int = 0
    """What a draft (MTP) reads of its lm_head on one card. Its layers are the last of `decisions`."""
    stages: tuple[Stage, ...] = ()
    no_cache: str | None = None
    """Why the expert cache cannot serve the model."""

    @property
    def taken(self) -> tuple[Decision, ...]:
        """The expert layers that would run on our kernels."""
        return tuple(each for each in self.decisions if each.kind == "experts" and each.ours)

    @property
    def left(self) -> tuple[Decision, ...]:
        """The other expert layers, each with a reason."""
        others = (each for each in self.decisions if each.kind == "experts" and not each.ours)
        return tuple(replace(each, reason=each.reason or "our kernels for experts are off") for each in others)

    @property
    def leaves_by_choice(self) -> bool:
        """Whether our kernels could run all the expert layers that are left, but vLLM's suit the card better."""
        return all(map(_can_be_cached, self.left))

    def under_expert_cache(self) -> "DryModel":
        """Return the model with the layers taken that are left by choice."""
        taken = (
            replace(each, ours=True, kernel="", reason=None) if _can_be_cached(each) else each
            for each in self.decisions
        )
        return replace(self, decisions=tuple(taken))

    @property
    def kinds(self) -> tuple[Kind, ...]:
        sizes = defaultdict(list)
        for each in self.decisions:
            sizes[each.kind, each.format, each.kernel, each.ours, each.reason].append(each.weight_bytes)
        return tuple(Kind(*alike, layers=len(held), weight_bytes=sum(held)) for alike, held in sizes.items())


def build(config: VllmConfig) -> DryModel:
    """Build the model as its workers would. Faults in the values of tensors show only at load."""
    decisions: list[Decision] = []
    sizes, stages, of_target, table_bytes = [], [], [], 0
    next_model()
    try:
        for stage in range(config.parallel_config.pipeline_parallel_size):
            with on_meta_device(config, stage) as models:
                described = [families.describe(model, config.model_config, even_if_off=True) for model in models]
                on_host = sum(tensor.nbytes for tensor in _on_host(models))
                on_card = families.weight_bytes(models) - on_host
                draft_head_bytes = getattr(models[-1], "rdna_moe_head_bytes", 0)
                sizes.append((on_card, *_cache_bytes(models, config)))
            decisions += itertools.chain(*described)
            experts = [each for each in described[0] if each.kind == "experts"]
            stages.append(_stage(experts, on_card))
            of_target += experts
            table_bytes += on_host
    except Exception as error:  # A model's constructor can raise anything, and a server would stop with it.
        return DryModel(refusal=str(error).strip() or repr(error), decisions=tuple(next_model()))
    weight_bytes, kv_bytes_per_token, kv_bytes_per_request = map(max, zip(*sizes, strict=True))
    return DryModel(
        decisions=tuple(decisions),
        weight_bytes=weight_bytes,
        kv_bytes_per_token=kv_bytes_per_token,
        kv_bytes_per_request=kv_bytes_per_request,
        table_bytes=table_bytes,
        is_table_ours=ngram.has_table(config.model_config) and bool(torch.version.hip or snapshot().emulate),
        draft_head_bytes=draft_head_bytes,
        stages=tuple(stages),
        no_cache=_why_no_cache(config, of_target, stages),
    )


def _can_be_cached(layer: Decision) -> bool:
    return "cached_layer" in layer.details


def _stage(experts: Sequence[Decision], weight_bytes: int) -> Stage:
    cached = [each for each in experts if _can_be_cached(each)]
    return Stage(
        cached_layers=tuple(CachedLayer(**each.details["cached_layer"]) for each in cached),
        other_bytes=weight_bytes - sum(each.weight_bytes for each in cached),
    )


def _why_no_cache(config: VllmConfig, experts: Sequence[Decision], stages: Sequence[Stage]) -> str | None:
    if left := next((each for each in experts if not _can_be_cached(each)), None):
        return f"our kernels do not run its experts ({left.reason or 'they are off'})"
    if not all(stage.cached_layers for stage in stages):
        return "a pipeline stage has no experts" if experts else "it has no experts"
    from ..plugin.experts import cache  # Only now, as a family that has declined may not import.

    return cache.obstacle(config)


def _on_host(model: Any) -> set[Any]:
    """Return the parameters that stay in host memory, as an n-gram table can."""
    modules = (module for module in model.modules() if "Host" in type(module).__name__)
    return {tensor for module in modules for tensor in module.parameters()}


def _cache_bytes(model: Any, config: VllmConfig) -> tuple[int, int]:
    per_token = per_request = 0
    for layer in model.modules():
        if not isinstance(layer, AttentionLayerBase) or getattr(layer, "kv_sharing_target_layer_name", None):
            continue
        if needs := layer.get_kv_cache_config(config):
            per_request += needs.max_memory_usage_bytes(config)
            per_token += _growth(needs, config) if isinstance(needs.spec, AttentionSpec) else 0
    return per_token, per_request


def _growth(needs: Any, config: VllmConfig) -> int:
    """Return what one more token adds to a layer's cache. For a window or a ring buffer that is full, it is nothing."""
    more, before = 64 * needs.spec.block_size, needs.max_memory_usage_bytes(config)  # Whole blocks on every rank.
    with mock.patch.object(config.model_config, "max_model_len", config.model_config.max_model_len + more):
        return (needs.max_memory_usage_bytes(config) - before) // more


@dataclass
class _Group:
    """What a model's constructor asks of a group of processes."""

    world_size: int
    rank_in_group: int = 0
    device_communicator = None
    rank = local_rank = 0
    unique_name = "dry_run"

    @property
    def device_group(self) -> SimpleNamespace:
        return SimpleNamespace(size=lambda: self.world_size, rank=lambda: self.rank_in_group)

    cpu_group = device_group

    @property
    def is_first_rank(self) -> bool:
        return self.rank_in_group == 0

    @property
    def is_last_rank(self) -> bool:
        return self.rank_in_group == self.world_size - 1


@contextlib.contextmanager
def on_meta_device(config: VllmConfig, stage: int) -> Iterator[Any]:
    """Yield the model on the meta device, with its draft, as the first rank of a pipeline stage holds them."""
    parallel = config.parallel_config
    tensor, data, context = (
        getattr(parallel, f"{kind}_parallel_size") for kind in ("tensor", "data", "prefill_context")
    )
    groups = {
        "_WORLD": _Group(parallel.world_size_across_dp),
        "_TP": _Group(tensor),
        "_ETP": _Group(tensor),
        "_PP": _Group(parallel.pipeline_parallel_size, stage),
        "_DP": _Group(data),
        "_PCP": _Group(context),
        "_DCP": _Group(parallel.decode_context_parallel_size),
        "_EP": _Group(tensor * data * context),
        "_EPLB": _Group(tensor * data * context),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(parallel_state), groups))
        stack.enter_context(mock.patch.dict(config.compilation_config.static_forward_context, clear=True))
        meta = torch.device("meta")  # Linear attention, among others, names the card itself.
        stack.enter_context(mock.patch.object(current_platform, "current_device", lambda: meta, create=True))
        if snapshot().emulate:  # vLLM refuses experts without a gate on any CPU, and allows them on a Radeon.
            stack.enter_context(mock.patch.object(moe_config, "current_platform"))
        stack.enter_context(set_current_vllm_config(config))
        if is_gguf(config.quant_config):  # vLLM's own n-gram table would be of 16 bits.
            ngram.use_our_table(config, config.model_config)
        with set_default_torch_dtype(config.model_config.dtype), meta:  # type: ignore[arg-type]
            models = [initialize_model(config)]
            if groups["_PP"].is_last_rank:
                models += _draft(config)
        for model in models:
            if is_gguf(config.quant_config):
                from ..plugin.gguf import loading  # Only now, as it needs families that may have declined.

                loading.claim_the_rest(model, config.model_config, config.quant_config)
            families.adopt(model, config.model_config)
        if families.is_draft(models[-1]):
            _give_a_head(target=models[0], draft=models[-1], model_config=config.model_config)
        yield torch.nn.ModuleList(models)


def _draft(config: VllmConfig) -> list[Any]:
    """Return a model's own draft layers (MTP), if they are asked for, without what they share with it."""
    speculative = config.speculative_config
    if speculative is None or speculative.method != "mtp":
        return []
    draft = initialize_model(config, model_config=speculative.draft_model_config)
    vars(draft)["rdna_moe_is_draft"] = speculative.draft_model_config.model == config.model_config.model
    has_embedding = config.parallel_config.pipeline_parallel_size > 1  # The last stage has none of the target's.
    for parent in list(draft.modules()):
        for name in ("lm_head", "head") if has_embedding else ("embed_tokens", "lm_head", "head"):
            if isinstance(getattr(parent, name, None), torch.nn.Module):
                delattr(parent, name)
    return [draft]


def _give_a_head(target: Any, draft: Any, model_config: Any) -> None:
    """Note what the draft reads of a head, and give it the memory of its own copy if it gets one."""
    from ..plugin.linear import dense_layers, draft_head

    for head in (layer for _, layer in dense_layers(target, model_config) if isinstance(layer, VocabParallelEmbedding)):
        draft.rdna_moe_head_bytes = families.weight_bytes(head)
        with contextlib.suppress(Declined):
            draft_head.check(head)
            draft.rdna_moe_head_bytes = size = draft_head.copy_bytes(head)
            draft.register_buffer("head_copy", torch.empty(size, dtype=torch.uint8, device="meta"))
