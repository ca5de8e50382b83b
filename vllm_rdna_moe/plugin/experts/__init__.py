"""The experts' hook. Each layer is offered to our method as vLLM builds it, and then loads into our parameters."""

import inspect
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
import vllm
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts

from ... import cards
from ...checkpoints import CHANNEL, Declined, Unquantised
from ...checkpoints.files import ExpertTensor
from ...settings import ENABLED, INT8_ACTIVATIONS, KERNELS, snapshot
from ..checkpoint import checkpoint_of, is_gguf, vllm_format, vllm_kernel
from ..decisions import Decision, log_left
from ..families import Hook, Weights, is_draft, weight_bytes
from ..patching import Patch
from . import cache
from .loader import QuantisedLoader, UnquantisedLoader
from .method import RdnaMoEMethod, UnquantizedRdnaMoEMethod, activation_of, layers_taken, shard_of

_FAMILY = "experts"
# Granite keeps its stacks beside the layer of experts, and not in it.
_OF_EXPERTS = re.compile(
    r"(?:(?:language_)?model\.)*(?P<block>layers\.\d+\.\w+)\.(?:experts\.|(?=(?:in|out)put_linear\.))(?P<rest>.+)"
)

_log = logging.getLogger("vllm.rdna_moe")


def _offer(stock: Callable[..., Any], layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    if is_gguf(quant_config):
        return quant_config.get_quant_method(layer, prefix)
    try:
        shard = shard_of(layer, prefix, quant_config, moe_config)
        is_quantised = shard.scheme.w13.is_quantised
        kind = RdnaMoEMethod if is_quantised else UnquantizedRdnaMoEMethod
        loader = (QuantisedLoader if is_quantised else UnquantisedLoader)(layer, shard)
        method = kind(layer, loader, activation_of(moe_config), in_host_memory=cache.is_building())
        if not is_quantised and _prefers_the_matrix_unit(prefix):
            layer.rdna_moe_cached_layer = method.cached_layer  # Fitting may yet choose the expert cache.
            raise Unquantised(
                "its weights are in 16 bits, and at prefill vLLM's kernel uses this card's matrix unit, which ours "
                f"does not. Ours runs with {ENABLED}=1, if {KERNELS} names {_FAMILY}, and under the expert cache"
            )
        return method
    except Unquantised as error:
        declined: Declined = error
        quant_config = None  # vLLM's quantisers miss exclusions such as `mtp.*`. Without one, it keeps 16 bits.
    except Declined as error:
        declined = error
        if quant_config is not None:
            checkpoint_of(quant_config).check_leaving(prefix, declined)
    except (ImportError, AttributeError, TypeError) as error:
        declined = Declined(f"vLLM {vllm.__version__} has moved what the plugin reads ({error})")
    if cache.is_building():
        cache.refuse(f"our kernels cannot take {prefix}: {declined}")
    if snapshot().enabled and declined.four_bit:
        raise RuntimeError(f"rdna_moe: {ENABLED}=1 requires our kernels, but {prefix} cannot be taken: {declined}")
    layer.rdna_moe_declined = str(declined)
    left = Decision(family=_FAMILY, layer=prefix, kind="experts", reason=str(declined))
    log_left(left, logging.WARNING if declined.four_bit else logging.INFO)  # Now, as vLLM may have no kernel either.
    return stock(layer, prefix, quant_config, moe_config)


def _prefers_the_matrix_unit(prefix: str) -> bool:
    """Tell whether a layer of 16-bit experts is better left to Triton. A draft's are not, since they mostly decode."""
    asked = snapshot()
    if not torch.version.hip or asked.emulate or asked.enabled or asked.kernels or asked.expert_cache:
        return False
    card = cards.radeon(torch.cuda.get_device_properties(torch.cuda.current_device()).gcnArchName)
    return card.has_matrix_unit and not _is_of_a_draft_head(prefix)


def _is_of_a_draft_head(prefix: str) -> bool:
    """vLLM names a draft head's layers `mtp`, or numbers them on from the model's own."""
    speculative = get_current_vllm_config().speculative_config
    if speculative is None or speculative.method != "mtp":
        return False
    own_layers = speculative.target_model_config.hf_text_config.num_hidden_layers
    number = re.search(r"layers\.(\d+)", prefix)
    return "mtp" in prefix.split(".") or (number is not None and int(number[1]) >= own_layers)


def _require_a_complete_method() -> None:
    if inspect.isabstract(RdnaMoEMethod):
        raise TypeError(f"a MoE method now needs {', '.join(sorted(RdnaMoEMethod.__abstractmethods__))}")


def _load_stacks_ourselves(stock: Callable[..., Iterator[str]], layer: Any, weights: Weights) -> Iterator[str]:
    if not _has_our_loader(layer):
        yield from stock(layer, weights)
        return
    filled = []

    def single_experts() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if _is_stack(name):
                transposed = layer.is_fused_checkpoint_transposed
                filled.append(layer.quant_method.loader.load_named(layer, name, tensor, transposed=transposed))
            else:
                yield name, tensor

    yield from stock(layer, single_experts())
    yield from filled


def load_experts(model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Load the experts' tensors that the model would not hand to their layer, and yield the rest.

    gpt-oss slices them all for vLLM's kernels, Llama 4 does so with stacks, and Granite knows no scales for its own.
    """
    layers = {}
    for layer in filter(_has_our_loader, layers_taken(model)):
        if found := _OF_EXPERTS.fullmatch(f"{layer.layer_name}.0"):
            layers[found["block"]] = layer
    is_llama4 = any(type(module).__name__ == "Llama4MoE" for module in model.modules())
    for name, tensor in weights:
        found = _OF_EXPERTS.fullmatch(name)
        if found and (layer := layers.get(found["block"])) is not None:
            rest = found["rest"]
            is_transposed = type(layer).__name__ == "GptOssRoutedExperts" or (is_llama4 and _is_stack(rest))
            if is_transposed or ".experts." not in name:
                layer.quant_method.loader.load_named(layer, rest, tensor, transposed=is_transposed)
                continue
        yield name, tensor


def _has_our_loader(layer: Any) -> bool:
    return isinstance(layer.quant_method, RdnaMoEMethod) and type(layer.quant_method.loader) is QuantisedLoader


def _round_a_drafts_experts(model: Any, model_config: Any) -> None:
    """A draft only proposes, so this changes no answer. It halves their memory, and what each draft reads of them."""
    for layer in layers_taken(model) if is_draft(model) else ():
        if isinstance(layer.quant_method, UnquantizedRdnaMoEMethod):
            layer.quant_method.round_at_load("int8")


def _is_stack(name: str) -> bool:
    tensor = ExpertTensor.parse(name)
    return tensor is not None and tensor.expert is None


def _describe(model: Any, model_config: Any) -> Iterator[Decision]:
    for layer in model.modules():
        if not isinstance(layer, RoutedExperts):
            continue
        method = layer.quant_method
        ours = method if isinstance(method, RdnaMoEMethod) else None
        details = _details(ours) if ours else {}
        if cached_layer := ours.cached_layer if ours else getattr(layer, "rdna_moe_cached_layer", None):
            details["cached_layer"] = asdict(cached_layer)
        yield Decision(
            family=_FAMILY,
            layer=layer.layer_name,
            kind="experts",
            format=ours.loader.stored if ours else vllm_format(layer),
            ours=ours is not None,
            kernel="" if ours else vllm_kernel(layer),
            reason=getattr(layer, "rdna_moe_declined", None),
            weight_bytes=weight_bytes(layer),
            details=details,
        )


def _details(method: RdnaMoEMethod) -> dict[str, Any]:
    shard, mode = method.shard, method.mode
    weights = "/".join(dict.fromkeys(method.loader.formats)).upper()
    if weights == "INT4":
        weights = "W4A16" if mode.int8 == "never" else "W4A8"
    return {
        "experts": shard.experts,
        "top_k": shard.top_k,
        "hidden": shard.hidden,
        "intermediate": shard.intermediate,
        "weights": weights,
        "groups": method.loader.groups,
        "epilogue": "fp32" if mode.fp32_accum else "CAS",
        "batch_invariant": mode.batch_invariant,
    }


def _summarise(taken: Sequence[Decision], place: str) -> str:
    layers = "1 layer" if len(taken) == 1 else f"{len(taken)} layers"
    weights = "/".join(sorted({name for each in taken for name in each.details["weights"].split("/")}))
    sizes = sorted({group for each in taken for group in each.details["groups"]})
    groups = "/".join("channel" if size == CHANNEL else str(size) for size in sizes)
    stored = f"{weights} group {groups}" if groups else weights
    mode = taken[0].details  # The settings decide it, for every layer alike.
    invariant = ", batch invariant" if mode["batch_invariant"] else ""
    return f"{layers} on {place}: {stored}, {mode['epilogue']} epilogue{invariant}, self-check passed"


def _finish(model: Any, device: torch.device) -> None:
    """Each layer's method has checked its kernels."""
    cache.fill(model, device)
    _note_activations(model)


def _note_activations(model: Any) -> None:
    """Say where activations stay in 16 bits against what was asked."""
    loaders = [layer.quant_method.loader for layer in layers_taken(model)]
    schemes = [each.shard.scheme.w13 for each in loaders if isinstance(each, QuantisedLoader)]
    if ignored := {each.activations for each in schemes if each.activations and not each.int8_activations}:
        kinds = " and ".join(sorted(ignored))
        _log.info("rdna_moe: the checkpoint quantises activations to %s; they stay in 16 bits", kinds)
    if snapshot().int8_activations and any(each.formats != ["int4"] for each in loaders):
        _log.info("rdna_moe: %s is for int4 experts; the others keep 16-bit activations", INT8_ACTIVATIONS)


_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
HOOK = Hook(
    patches=(
        Patch(
            target=f"{_FUSED_MOE}:RoutedExperts._get_quant_method",
            why="Each layer is offered to our kernels first. vLLM's list of int4 MoE kernels is closed, and "
            "register_oot misses a model's own subclass of the layer.",
            until="That list opens to plugins.",
            parameters="self, prefix, quant_config, moe_config",
            source="a4e39b3f0331966b",
            wrapper=_offer,
        ),
        Patch(
            target=f"{_FUSED_MOE}:FusedMoEMethodBase.apply",
            why="Our method implements it, and all else that a MoE method must.",
            until="vLLM keeps that interface stable.",
            parameters="self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input",
            action=_require_a_complete_method,
        ),
        Patch(
            target=f"{_FUSED_MOE}:RoutedExperts.weight_loader",
            why="Our parameters have a loader of ours, which models call with this one's arguments. vLLM's cannot "
            "split a scale group between cards.",
            until="vLLM hands a method its tensors as the checkpoint has them.",
            parameters="self, param, loaded_weight, weight_name, shard_id, expert_id, return_success",
        ),
        Patch(
            target=f"{_FUSED_MOE}:RoutedExperts.load_weights",
            why="We load stacks of experts in its place. It knows few names of a stack's scales, and only those with "
            "three axes.",
            until="vLLM loads a quantised stack whatever its tensors are called.",
            parameters="self, weights",
            source="3549515a95559c54",
            wrapper=_load_stacks_ourselves,
        ),
    ),
    take_weights=load_experts,
    adopt=_round_a_drafts_experts,
    describe=_describe,
    check=_finish,
    summarise=_summarise,
)
