"""The quantisation config of a GGUF file. No layer that is quantised is left to vLLM, which has no kernel for one."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ...checkpoints import Declined
from ...checkpoints.files import Files
from ...checkpoints.gguf import METHOD, open_model
from ...checkpoints.gguf.architectures import Model
from ..checkpoint import is_gguf, model_class, speller
from ..linear import is_gate
from ..patching import Patch
from . import dense, experts
from .arguments import refuse
from .file import File


class GgufConfig(QuantizationConfig):
    """It holds no more than config.json does, since vLLM copies it and sends it to the workers."""

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__()
        self.stored = stored

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GgufConfig":
        return cls(config)

    def get_name(self) -> Any:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # Each layer asks whether our kernels run on the card.

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @property
    def file(self) -> File:
        model, files = _opened(json.dumps(self.stored), model_class(self))
        return File(self.stored["name"], model, files, self.packed_modules_mapping)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        try:
            return self._method_for(layer, prefix)
        except Declined as declined:
            what = prefix or f"its {type(layer).__name__}"
            refuse(self.stored["name"], f"a GGUF file runs only on our kernels, which cannot take {what}: {declined}")

    def _method_for(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return experts.method_for(layer, self.file, prefix)
        if isinstance(layer, VocabParallelEmbedding):
            sources = self.file.vocabulary(prefix, is_head=isinstance(layer, ParallelLMHead))
            return dense.GgufVocabularyMethod(layer, self.file, sources)
        if isinstance(layer, LinearBase):
            sources = self.file.dense(prefix)
            return (
                UnquantizedLinearMethod()
                if dense.is_plain(sources)
                else dense.GgufLinearMethod(layer, self.file, sources)
            )
        return None


@functools.lru_cache(maxsize=2)  # A model and its draft.
def _opened(stored: str, kind: type | None) -> tuple[Model, Files]:
    model = open_model(json.loads(stored))
    return model, Files({name: source.format for name, source in model.tensors.items()}, spell=speller(kind))


def _with_the_files_config(stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    config = get_current_vllm_config_or_none()
    if config is None or not is_gguf(config.quant_config):
        return stock(*arguments, **keywords)
    call = inspect.signature(stock).bind(*arguments, **keywords)
    layer, given, prefix = (call.arguments.get(name) for name in ("self", "quant_config", "prefix"))
    # A model may read the weights of any other layer that it builds without a quantiser.
    if given is None and (isinstance(layer, VocabParallelEmbedding) or is_gate(prefix or "", layer)):
        call.arguments["quant_config"] = config.quant_config
    return stock(*call.args, **call.kwargs)


PATCHES = (
    Patch(
        target="vllm.model_executor.layers.quantization:register_quantization_config",
        why="The folder's config.json names our method.",
        until="vLLM reads GGUF files, and asks a plugin for their kernels.",
        parameters="quantization",
        action=lambda: register_quantization_config(METHOD)(GgufConfig),
    ),
    Patch(
        target="vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.__init__",
        why="A GGUF file quantises its embedding and its head, and many models ask no quantiser about theirs.",
        until="Every model does.",
        parameters="self, num_embeddings, embedding_dim, params_dtype, org_num_embeddings, padding_size, quant_config, "
        "...",
        wrapper=_with_the_files_config,
    ),
    Patch(
        target="vllm.model_executor.layers.linear:LinearBase.__init__",
        why="The same holds for a router's gate, in a few files.",
        until="Every model asks the quantiser about its gates.",
        parameters="self, input_size, output_size, bias, skip_bias_add, params_dtype, quant_config, prefix, ...",
        wrapper=_with_the_files_config,
    ),
)
