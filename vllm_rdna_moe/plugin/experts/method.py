"""Our kernels as one of vLLM's MoE methods, and which layers it can take."""

from abc import ABCMeta
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts, UnquantizedFusedMoEMethod

from ...checkpoints import Declined, LayerScheme, Scheme, Unquantised
from ...core import self_check
from ...core.checks import TYPE_NAMES
from ...families.moe.cache import CachedExperts, HostExperts
from ...families.moe.cache_sizes import CachedLayer
from ...families.moe.cases import ExpertsCase
from ...families.moe.op import Experts, run_experts
from ...families.moe.packing import ROUNDED_GROUPS
from ...families.moe.problem import Mode
from ...settings import ENABLED, snapshot
from ...weights import limits
from ...weights.activation import Activation, activation
from ...weights.shapes import LayerShape
from .. import host_memory
from ..checkpoint import check_loading, checkpoint_of
from ..families import check_device, declining
from .loader import Loader, Shard, Share, UnquantisedLoader

# Other subclasses of the layer read the weights, or load them, in ways of their own.
_LAYER_CLASSES = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")
# Without a kernel of vLLM's modular kind, its runner exchanges tokens in this way only.
_ALL_TO_ALL_BACKENDS = ("allgather_reducescatter", "naive")
_TERMS = "expert_terms"


class RdnaMoEMethod(FusedMoEMethodBase):
    """Loads, packs, checks and runs one layer. vLLM keeps the routing, the shared experts and the all-reduce."""

    host: HostExperts
    cached: CachedExperts
    """A layer `in_host_memory` has the first once it is packed, and this once the whole model is."""

    def __init__(self, layer: Any, loader: Loader, activation: Activation, *, in_host_memory: bool = False) -> None:
        super().__init__(layer.moe_config)
        self.loader, self.shard, self.in_host_memory = loader, loader.shard, in_host_memory
        self.requires_device_loading = not in_host_memory  # Else vLLM would pin a copy of what we leave in the layer.
        self.mode = Mode.resolve(weight_on_input=layer.apply_router_weight_on_input)
        if loader.int8_activations:
            self.mode = replace(self.mode, int8="prefill")
        self._activation = activation
        self._dummy = get_current_vllm_config().load_config.load_format == "dummy"
        # Packed, the tensors keep the names that the codes had, since CPU offloading goes by name.
        self._names = {"w13": self.loader.name("w13", "codes"), "w2": self.loader.name("w2", "codes"), "terms": _TERMS}

    @property
    def supports_eplb(self) -> bool:
        return True  # It moves rows of the layer's parameters, and each holds a row for each expert.

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    @property
    def shape(self) -> LayerShape:
        """Of the packed experts. It is known before any weight is."""
        return self.loader.shape(self._activation)

    @property
    def cached_layer(self) -> CachedLayer:
        """What the expert cache would hold of the layer."""
        return CachedLayer.of(self.shape, experts=self.shard.experts, top_k=self.shard.top_k)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None  # It configures vLLM's own kernels.

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        """The sizes that vLLM passes are the shard's."""
        # Dummy weights are drawn on the card as each layer is packed, since the CPU would take minutes.
        waits_on = torch.device("meta" if self._dummy else "cpu") if self.in_host_memory else None
        self.loader.create(layer, waits_on)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Swap the loaded tensors for packed ones, so that only one layer is ever held twice."""
        experts = self.loader.pack(layer, self._activation, dummy=self._dummy)
        if self.in_host_memory:
            self.host = HostExperts.of(experts, experts.w13.device)
            if must_lock():
                host_memory.lock(self.host.memory.data_ptr(), self.host.memory.nbytes)
        for part, rows in experts.tensors.items():
            on_card = rows.new_empty(0) if self.in_host_memory else rows
            layer.register_parameter(self._names[part], torch.nn.Parameter(on_card, requires_grad=False))
        self._layout = experts.to("meta")  # vLLM may move or replace the parameters, so hold on to no memory.

        global_experts = None if layer.expert_map is None else len(layer.expert_map)
        case = ExpertsCase.of(
            experts, self.moe.in_dtype, self.shard.top_k, self.mode, global_experts, cached=self.in_host_memory
        )
        self_check.check(case, experts.w13.device)

    def experts(self, layer: Any) -> Experts:
        """Return the layer's packed experts: in the cache, or wherever vLLM now keeps them."""
        if self.in_host_memory:
            return self.cached
        return replace(self._layout, **{part: getattr(layer, self._names[part]) for part in self._layout.tensors})

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """Run the routed experts. The shared ones are passed for kernels that overlap them; vLLM has run them."""
        return run_experts(x, self.experts(layer), topk_weights, topk_ids, layer.expert_map, self.mode)


class UnquantizedRdnaMoEMethod(RdnaMoEMethod):
    """For 16-bit experts, which stay where vLLM loads them. vLLM and the audit go by its name's first word."""

    loader: UnquantisedLoader
    bytes_per_weight: float | None = None
    """What loading will round the weights to, until it has."""

    def round_at_load(self, format: Literal["int8", "int4"]) -> None:
        """Have the experts rounded as they are packed. That changes what they compute, so it is for a draft's."""
        self.loader.rounded_to = format
        self.bytes_per_weight = self.shape.down.bits / 8 + 2 / ROUNDED_GROUPS[format]

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        self.bytes_per_weight = None


# vLLM's Transformers backend converts a checkpoint's tensors only for a method that passes for this one.
ABCMeta.register(UnquantizedFusedMoEMethod, UnquantizedRdnaMoEMethod)


def layers_taken(model: Any) -> list[Any]:
    layers = (module for module in model.modules() if isinstance(module, RoutedExperts))
    return [layer for layer in layers if isinstance(layer.quant_method, RdnaMoEMethod)]


def must_lock() -> bool:
    """Tell whether pinned memory has to be locked too. NVIDIA's driver does that itself."""
    return bool(torch.version.hip) and not snapshot().emulate


def share_of(moe: Any) -> Share:
    """`moe` is a layer's `FusedMoEConfig`."""
    return Share(
        experts=moe.num_local_experts,
        top_k=moe.experts_per_token,
        hidden=moe.hidden_dim,
        whole_intermediate=moe.intermediate_size_per_partition * moe.tp_size,
        ranks=moe.tp_size,
        rank=moe.tp_rank,
    )


def shard_of(layer: Any, name: str, quant_config: Any, moe: Any) -> Shard:
    """Return this rank's share of the layer, or raise `Declined`."""
    projections = [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name][: 1 + moe.is_act_and_mul]
    if _is_quantised_anew(layer, name, quant_config):
        raise Declined("vLLM was asked to quantise it anew", four_bit=False)
    share = share_of(moe)
    try:
        scheme = checkpoint_of(quant_config).experts(
            name,
            projections=[*projections, layer.ckpt_down_proj_name],
            count=moe.num_logical_experts,
            hidden=moe.hidden_dim,
            intermediate=share.whole_intermediate,
        )
    except Unquantised:
        if layer.params_dtype not in (torch.float16, torch.bfloat16):
            raise Unquantised(f"its weights are {layer.params_dtype}, not float16 or bfloat16") from None
        plain = Scheme.unquantised(TYPE_NAMES[layer.params_dtype])
        scheme = LayerScheme(plain, plain)
    shard = Shard.of(share, scheme)
    try:
        check_layer(layer, moe)
        shard.check()
        activation_of(moe)
    except Declined as declined:
        if not scheme.w13.is_quantised:
            raise Unquantised(str(declined)) from declined
        declined.four_bit = scheme.w13.encoding.bits == 4
        raise
    return shard


def _is_quantised_anew(layer: Any, name: str, quant_config: Any) -> bool:
    """Tell whether vLLM will quantise the layer as it loads it, whatever the checkpoint holds."""
    online = getattr(quant_config, "online_quantization_config", None)
    return online is not None and online.resolve_quant_method_cls(type(layer), name) is not None


def activation_of(moe: Any) -> Activation:
    """Return the layer's activation with the parameters that vLLM's own kernels give it, or raise `Declined`."""
    name, linear_beta = moe.activation.value, moe.activation_situ_linear_beta
    swiglu = (moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta)
    parameters = {
        "silu": swiglu[:1],
        "swiglustep": swiglu[:1],
        "swigluoai": swiglu,
        "swigluoai_uninterleave": swiglu,
        "situ": (None, moe.activation_situ_beta, linear_beta if (linear_beta or 0) > 0 else None),
    }
    with declining():
        return activation(name, *parameters.get(name, ()))


def check_layer(layer: Any, moe: Any) -> None:
    """Raise `Declined` unless our kernels can run a layer here, whatever its format."""
    check_device()
    kind = type(layer).__name__
    if kind not in _LAYER_CLASSES:
        raise Declined(f"it is a {kind}, which handles its weights itself")
    if moe.in_dtype not in (torch.float16, torch.bfloat16):
        raise Declined(f"the model runs in {moe.in_dtype}, not in float16 or bfloat16")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise Declined("its shared experts are fused into it (VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS)")
    if moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition:
        raise Declined("the model pads its intermediate size")
    _check_engine(moe)


def _check_engine(moe: Any) -> None:
    parallel = moe.moe_parallel_config
    if moe.is_lora_enabled:
        raise Declined("LoRA is enabled, and vLLM applies an expert's adapter inside its own kernel")
    if moe.moe_backend != "auto" and not snapshot().enabled:
        raise Declined(f"--moe-backend {moe.moe_backend} was asked for ({ENABLED}=1 overrides it)")
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _ALL_TO_ALL_BACKENDS:
        raise Declined(f"--all2all-backend {parallel.all2all_backend} needs a kernel of vLLM's")
    check_loading()
    tokens = moe.max_num_tokens * parallel.dp_size
    if tokens > limits.MAX_TOKENS:
        raise Declined(f"a step can have {tokens} tokens (--max-num-batched-tokens); the limit is {limits.MAX_TOKENS}")
