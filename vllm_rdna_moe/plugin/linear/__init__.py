"""The dense layers' hook. Quantised layers are taken as vLLM builds them, and 16-bit ones once they are loaded."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ...checkpoints import Declined, Unquantised
from ...settings import KERNELS, snapshot
from .. import checkpoint, patching
from ..decisions import Decision, log_left, log_once
from ..families import Hook, is_draft, is_on, weight_bytes
from ..patching import Mismatch, Patch
from . import draft_head, unquantised
from .method import DenseMethod, Use
from .quantised import QuantisedMethod

FAMILY = "linear"
_GATES = ("gate", "router", "shared_expert_gate")
# Models call these and nothing more. They read the weights of some other layers themselves.
_MAY_BE_INT8 = {
    "attention": ("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj", "q_a_proj", "q_b_proj", "fused_qkv_a_proj"),
    "linear attention": ("in_proj", "in_proj_qkvz", "in_proj_qkv", "in_proj_z", "out_proj"),
    "MLP": ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "w13", "w2"),
    "head": ("lm_head",),
    "a draft's input": ("fc", "fc_embedding", "fc_hidden", "eh_proj"),
}


def _offer(stock: Callable[..., Any], quant_config: Any, layer: Any, prefix: str) -> Any:
    if not isinstance(layer, LinearBase | ParallelLMHead) or checkpoint.is_gguf(quant_config):
        return stock(quant_config, layer, prefix=prefix)
    name = checkpoint.dense_name(layer, prefix)
    try:
        if unquantised.takes_int4_head(quant_config, layer, name):
            return checkpoint.method_for_16_bits(layer)
        return QuantisedMethod(layer, checkpoint.dense_scheme(quant_config, layer, name))
    except Unquantised:
        return stock(quant_config, layer, prefix=prefix)
    except Declined as declined:
        vars(layer)["rdna_moe_declined"] = reason = str(declined)
    method = stock(quant_config, layer, prefix=prefix)
    if checkpoint.quantises(method):  # Say so now, as vLLM may have no kernel either.
        log_left(Decision(family=FAMILY, layer=name, kind="dense", reason=reason), logging.WARNING)
    else:  # It is offered again when it is loaded.
        del vars(layer)["rdna_moe_declined"]
    return method


def dense_layers(model: Any, model_config: Any) -> Iterator[tuple[str, Any]]:
    """Yield the projections and the head. A model with tied weights may use its embedding as the head."""
    has_head = any(isinstance(module, ParallelLMHead) for module in model.modules())
    is_tied = not has_head and getattr(model_config.hf_text_config, "tie_word_embeddings", False)
    for name, module in model.named_modules():
        is_head = is_tied and type(module) is VocabParallelEmbedding and name.endswith("embed_tokens")
        if is_head or isinstance(module, LinearBase | ParallelLMHead):
            yield name, module


def is_gate(name: str, layer: Any) -> bool:
    return isinstance(layer, GateLinear) or (type(layer) is ReplicatedLinear and name.rpartition(".")[2] in _GATES)


def output_dtype(gate: Any) -> torch.dtype:
    dtype: torch.dtype = getattr(gate, "out_dtype", None) or gate.params_dtype
    return dtype


def _adopt(model: Any, model_config: Any) -> None:
    layers = dict(dense_layers(model, model_config))
    if is_draft(model):
        draft_head.INT4_COPY.make()
    for name, layer in layers.items():
        adopt_layer(name, layer, model, model_config, is_of_block=False)
    heads = [layer.quant_method for layer in layers.values() if isinstance(layer, VocabParallelEmbedding)]
    if heads and all(isinstance(head, DenseMethod) and head.use.fp32_output for head in heads):
        for module in model.modules():
            if isinstance(module, LogitsProcessor):
                module.head_dtype = None  # type: ignore[assignment]  # Now it calls the head's method.


def adopt_layer(name: str, layer: Any, model: Any, model_config: Any, *, is_of_block: bool) -> None:
    """Give a loaded layer our method, or note why not. Twice is as once."""
    use = _use(name, layer, model_config)
    is_gpt_oss_gate = use.is_gate and type(model.get_submodule(name.rpartition(".")[0])).__module__ == _GPT_OSS
    if isinstance(layer.quant_method, DenseMethod):
        layer.quant_method.use = use
        if is_gpt_oss_gate:  # Its weights are in our layout by now, so a mismatch must stop the start.
            patching.install(GPT_OSS_GATE)
        return
    if not is_of_block and not is_on(FAMILY):  # The family serves only the layers that a GGUF file has quantised.
        return
    if type(layer.quant_method) not in unquantised.STOCK_METHODS or hasattr(layer, "rdna_moe_declined"):
        return
    if layer.weight.ndim != 2:  # It is a convolution.
        return
    try:
        if is_gpt_oss_gate:
            patching.install(GPT_OSS_GATE)
        unquantised.check_values(layer)
        smaller = _smaller(name, layer, use, model, model_config)
        layer.quant_method = smaller or _in_16_bits(layer, use, is_of_block)
    except (Declined, Mismatch) as declined:
        layer.rdna_moe_declined = str(declined)


def _use(name: str, layer: Any, model_config: Any) -> Use:
    if isinstance(layer, VocabParallelEmbedding):
        return Use(layer.params_dtype, fp32_output=model_config.head_dtype == torch.float32)
    if is_gate(name, layer):
        dtype = model_config.dtype if layer.params_dtype == torch.float32 else layer.params_dtype
        return Use(dtype, fp32_output=output_dtype(layer) == torch.float32, is_gate=True)
    return Use(layer.params_dtype)


def _in_16_bits(layer: Any, use: Use, is_of_block: bool) -> DenseMethod:
    if snapshot().emulate and snapshot().kernels is None and not is_of_block:
        raise Declined(f"16-bit layers are slow on the emulator, and run there only if {KERNELS} names {FAMILY}")
    return unquantised.method_for(layer, use)


def _smaller(name: str, layer: Any, use: Use, model: Any, model_config: Any) -> DenseMethod | None:
    """Return the method that quantises a layer, if it is a draft's or the user has asked, and it can be done."""
    if hasattr(layer, "rdna_moe_quantiser"):
        return unquantised.Int4HeadMethod(layer, use)
    # A draft's head is about to give way to its target's.
    is_wanted = isinstance(layer, LinearBase) if is_draft(model) else snapshot().dense_int8
    if not is_wanted or not is_on(FAMILY) or use.is_gate:
        return None
    is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
    leaf = name.rpartition(".")[2]
    try:
        if isinstance(layer, VocabParallelEmbedding) and (is_tied or model_config.word_embeddings_untied_by_checkpoint):
            raise Declined("it shares its weights with the embedding")
        if name.startswith(tuple(f"{tower}." for tower in getattr(model, "_tower_model_names", ()))):
            raise Declined("it is no part of the language model")
        if not any(leaf in names for names in _MAY_BE_INT8.values()):
            raise Declined(f"a model may read the weights of {leaf} itself")
        return unquantised.Int8Method(layer, use)
    except Declined as declined:
        log_once(f"{name} stays in 16 bits: {declined}", topic=str(declined))
        return None


def _describe(model: Any, model_config: Any) -> Iterator[Decision]:
    layers = dict(dense_layers(model, model_config))
    yield from (describe_layer(name, layer) for name, layer in layers.items())
    of_heads = {weights for layer in layers.values() for weights in layer.parameters()}
    for name, layer in model.named_modules():
        is_packed = isinstance(layer, VocabParallelEmbedding) and isinstance(layer.quant_method, DenseMethod)
        if is_packed and name not in layers:
            own_bytes = 0 if layer.weight in of_heads else weight_bytes(layer)
            yield replace(describe_layer(name, layer), kind="embedding", weight_bytes=own_bytes)


def describe_layer(name: str, layer: Any) -> Decision:
    method = layer.quant_method
    ours = isinstance(method, DenseMethod)
    kind = "dense" if isinstance(layer, LinearBase) else "lm_head"
    return Decision(
        family=FAMILY,
        layer=name,
        kind="router" if is_gate(name, layer) else kind,
        format=method.stored if ours else checkpoint.vllm_format(layer),
        ours=ours,
        kernel="" if ours else checkpoint.vllm_kernel(layer),
        reason=getattr(layer, "rdna_moe_declined", None),
        weight_bytes=weight_bytes(layer),
        details={"int8_at_load": isinstance(method, unquantised.Int8Method)},
    )


def _call_the_gate(stock: Callable[..., Tensor], mlp: Any, x: Tensor, weight: Tensor, bias: Any = None) -> Any:
    return mlp.router(x) if isinstance(mlp.router.quant_method, DenseMethod) else stock(mlp, x, weight, bias)


_LAYERS = "vllm.model_executor.layers"
_GPT_OSS = "vllm.model_executor.models.gpt_oss"


def _overridden(target: str, parameters: str, source: str) -> Patch:
    return Patch(
        target=f"{_LAYERS}.{target}",
        why="Our method for a 16-bit layer overrides it. Such kernels have no registry, and register_oot would miss a "
        "model's own subclass of the layer.",
        until="A plugin can register a kernel for 16-bit layers.",
        parameters=parameters,
        source=source,
    )


def _resolver(module: str) -> Patch:
    return Patch(
        target=f"{_LAYERS}.{module}:resolve_quant_method",
        why="Each quantised layer is offered to our kernels first. vLLM's registry of them misses AWQ on ROCm, and its "
        "loaders cannot split a group between cards.",
        until="One registry serves every format, and hands over tensors as the checkpoint has them.",
        parameters="quant_config, layer, prefix",
        source="9ba0a6f9a7172034",
        wrapper=_offer,
    )


UNQUANTISED_PATCHES = (
    _overridden("linear:UnquantizedLinearMethod.apply", parameters="self, layer, x, bias", source="f3498929dc9f03ee"),
    _overridden(
        "linear:UnquantizedLinearMethod.process_weights_after_loading",
        parameters="self, layer",
        source="c2f44ee188836298",
    ),
    Patch(
        target=f"{_LAYERS}.fused_moe:GateLinear.forward",
        why="We turn off the flags by which it goes round the layer's method, as vLLM does for a quantised gate.",
        until="Its fast paths are the method's.",
        parameters="self, x",
        source="bf9e66913f6c5cd3",
    ),
)
GPT_OSS_GATE = (
    Patch(
        target=f"{_GPT_OSS}:MLPBlock.forward",
        why="On ROCm it multiplies by its gate's weight itself, with the function that the next patch wraps.",
        until="gpt-oss calls its gate on ROCm too.",
        parameters="self, x",
        source="a53ea8c033171ccb",
    ),
    Patch(
        target=f"{_GPT_OSS}:rocm_unquantized_gemm",
        why="It calls the gate, if that is ours.",
        until="gpt-oss calls its gate on ROCm too.",
        parameters="layer, x, weight, bias",
        wrapper=_call_the_gate,
    ),
)
_HEAD = "vocab_parallel_embedding:UnquantizedEmbeddingMethod"
HOOK = Hook(
    patches=(
        _resolver("linear"),
        _resolver("vocab_parallel_embedding"),
        *UNQUANTISED_PATCHES,
        _overridden(f"{_HEAD}.apply", parameters="self, layer, x, bias", source="415ccb9b8e85c0da"),
        _overridden(f"{_HEAD}.process_weights_after_loading", parameters="self, layer", source="476fc5f3a4f5fa97"),
        Patch(
            target=f"{_LAYERS}.logits_processor:LogitsProcessor._apply_head",
            why="For fp32 logits it multiplies by the head's weight itself. We clear its head_dtype, so that it calls "
            "our method, which gives fp32.",
            until="It asks the method for fp32 logits.",
            parameters="self, lm_head, hidden_states, embedding_bias",
            source="04a6921fccae0a45",
        ),
    ),
    model_patches=(*GPT_OSS_GATE, *draft_head.INT4_COPY.patches),
    adopt=_adopt,
    describe=_describe,
)
