"""Loads a model from its GGUF file, which stays mapped and is never held in memory.

Layers that have claimed tensors pack them as vLLM finishes loading. The rest go through the model's own `load_weights`,
and so under the audit, as any checkpoint's do.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.utils.torch_utils import set_default_torch_dtype

from ...checkpoints import CheckpointError
from ...checkpoints.gguf import METHOD, GgufError, open_model
from ...checkpoints.gguf.architectures import Source
from .. import audit, hyper_connections, patching
from ..checkpoint import is_gguf
from ..decisions import log_once
from ..patching import Patch
from . import dense, quant_config
from .file import Claim

_PACKING = "packing the weights as they are read from the file, and compiling and checking our kernels"


def _load(stock: Callable[..., None], loader: Any, model: Any, model_config: Any) -> None:
    claims: list[Claim] = [each.rdna_moe_claim for each in model.modules() if hasattr(each, "rdna_moe_claim")]
    if model_config.quantization != METHOD:
        if claims:
            raise GgufError.at(model_config.model, "this draft builds its layers as those of its target's GGUF file")
        return stock(loader, model, model_config)
    stored = model_config.model_arch_config.quantization_config
    tensors = open_model(stored, with_weights=True, token=model_config.hf_token).tensors
    for claim in claims:
        claim.open(tensors)
    claimed = audit.on_any_rank({name for claim in claims for name in claim.sources}, model.load_weights.role)
    rest = ((name, source) for name, source in tensors.items() if name not in claimed)
    try:
        model.load_weights((name, _plain(name, source, model_config.dtype)) for name, source in rest)
    except CheckpointError as error:  # Its usual advice is to try vLLM's own loader, which cannot read the file.
        raise GgufError.at(stored["name"], error.fault) if error.fault else error from None
    log_once(_PACKING, topic=_PACKING)


def _plain(name: str, source: Source, dtype: torch.dtype) -> Tensor:
    """Return a tensor for the model. Many are another stage's or a draft's, so most are read only if wanted.

    llama.cpp widens every small tensor to fp32, and vLLM would warn of each as it narrowed it again. So those pass for
    the model's dtype too, and arrive in fp32 for the parameters that keep it.
    """
    if source.is_quantised or source.format == "fp32":
        return audit.deferred(source.shape, dtype, functools.partial(_values, name, source))
    values = source.read()
    assert isinstance(values, Tensor)
    return values


def _values(name: str, source: Source) -> Tensor:
    if source.is_quantised:
        line = f"{name} is unpacked from {source.format} to 16 bits, since the model reads its weights itself"
        log_once(line, topic=audit.unnumbered(name))
    return source.values()


def _build(stock: Callable[..., Any], loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    if model_config.quantization == METHOD:
        patching.install([_NO_RELOADING])  # Only now, as importing a worker would slow every other process.
    elif is_gguf(vllm_config.quant_config):
        vllm_config = copy.copy(vllm_config)
        vllm_config.quant_config = None
    model = stock(loader, vllm_config, model_config, prefix)
    if model_config.quantization == METHOD:
        claim_the_rest(model, model_config, vllm_config.quant_config)
    return model


def claim_the_rest(model: Any, model_config: Any, config: Any) -> None:
    """Give our methods to the layers that a model has built without asking the file's `config`, before it loads."""
    hyper_connections.take_from_file(model, model_config)
    for name, layer in list(model.named_modules()):
        if type(layer) is not torch.nn.Linear:  # GLM's draft has one.
            continue
        with layer.weight.device, set_default_torch_dtype(layer.weight.dtype):
            if dense.is_plain(config.file.dense(name)):
                continue
            packed = ReplicatedLinear(
                input_size=layer.in_features,
                output_size=layer.out_features,
                bias=layer.bias is not None,
                quant_config=config,
                prefix=name,
                return_bias=False,
            )
        model.set_submodule(name, packed)


def _refuse_reloading(stock: Callable[..., None], worker: Any, *arguments: Any, **keywords: Any) -> None:
    if worker.model_config.quantization == METHOD:
        raise RuntimeError("rdna_moe: the weights of a GGUF file cannot be reloaded. Start the server again")
    stock(worker, *arguments, **keywords)


_LOADER = "vllm.model_executor.model_loader"
_NO_RELOADING = Patch(
    target="vllm.v1.worker.gpu_worker:Worker.reload_weights",
    why="It is refused for a GGUF file before it changes the model. vLLM would feed tensors to layers that take none.",
    until="vLLM lets a method reload its own weights.",
    parameters="self, ...",
    wrapper=_refuse_reloading,
)
PATCHES = (
    *quant_config.PATCHES,
    Patch(
        target=f"{_LOADER}:DefaultModelLoader.load_weights",
        why="A GGUF file's weights come from the file, and not from its folder. A load format of our own would also "
        "be that of a draft from another checkpoint.",
        until="vLLM chooses a loader for each model.",
        parameters="self, model, model_config",
        wrapper=_load,
    ),
    Patch(
        target=f"{_LOADER}:BaseModelLoader.create_model",
        why="A draft from another checkpoint is built under its target's config, and must not take its layers from "
        "the target's GGUF file.",
        until="vLLM builds a draft under its own config.",
        parameters="self, vllm_config, model_config, prefix",
        wrapper=_build,
    ),
)
WORKER_PATCHES = (_NO_RELOADING,)
