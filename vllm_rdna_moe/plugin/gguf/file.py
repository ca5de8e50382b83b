"""A GGUF file as the layers see it. They are built from its header, and get its bytes only as the model loads."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...checkpoints.files import Files, Module
from ...checkpoints.gguf import GgufError
from ...checkpoints.gguf.architectures import Model, Source
from ...checkpoints.gguf.header import PLAIN
from ...core.checks import TYPE_NAMES
from ...reference.blocks import random_blocks
from ...weights.blocks import Blocks
from ...weights.formats import BLOCK_FORMATS
from ...weights.parts import Part
from ...weights.shapes import ceil_div, round_up
from ..checkpoint import FUSED, is_gguf

_DUMMY_ROWS = 256  # That are drawn, and then repeated.
_DRAFT_LAYER = re.compile(r"(?<=^mtp\.layers\.)\d+")


class File:
    """Finds tensors by vLLM's names for the layers."""

    def __init__(self, name: str, model: Model, files: Files, fused: Mapping[str, list[str]]) -> None:
        """`files` holds the model's tensors by module, and `fused` names the parts of vLLM's fused layers."""
        self.name, self.tensors, self._files, self._fused = name, model.tensors, files, fused
        self._layers = model.config["num_hidden_layers"]

    def dense(self, prefix: str) -> dict[str, Source]:
        """Return the weights that vLLM puts side by side in a dense layer, in that order. It may find none."""
        leaf = prefix.rpartition(".")[2]
        prefix = prefix.replace("block_sparse_moe.gate", "block_sparse_moe.router.layer")  # Granite's.
        modules = self._files.parts(self._renumbered(prefix), self._fused.get(leaf) or FUSED.get(leaf, ()))
        return {name: source for each in modules for name, source in self._of(each) if name.endswith(".weight")}

    def vocabulary(self, prefix: str, *, is_head: bool) -> dict[str, Source]:
        """Return an embedding or a head. Many models give these no name, and a draft's are its target's."""
        names = ("lm_head", "model.embed_tokens") if is_head else (prefix or "model.embed_tokens", "model.embed_tokens")
        return next(filter(None, map(self.dense, names)), {})

    def experts(self, prefix: str) -> dict[str, Source]:
        """Return the stacks of a layer of experts, and their biases."""
        return dict(self._of(self._files.experts(self._renumbered(prefix))))

    def require_shape(self, layer: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        """The header agrees with itself, but --hf-overrides can change what vLLM builds."""
        if found != expected:
            raise GgufError.at(self.name, f"it has weights of {list(found)} for {layer}, which needs {list(expected)}")

    def _of(self, module: Module) -> Iterator[tuple[str, Source]]:
        for rest in module.tensors:
            yield f"{module.name}.{rest}", self.tensors[f"{module.name}.{rest}"]

    def _renumbered(self, prefix: str) -> str:
        """Flash-Next numbers its draft's layers on from the model's own, and its checkpoint does not."""
        return _DRAFT_LAYER.sub(lambda number: str(int(number[0]) % self._layers), prefix)


def file_of(quant_config: Any) -> File | None:
    """Return the file that one of vLLM's quantisation configs was read for, if it is a GGUF file's."""
    return quant_config.file if is_gguf(quant_config) else None


@dataclass
class Claim:
    """Tensors that a layer reads itself, and that the model never sees. The layer holds it as `rdna_moe_claim`."""

    sources: dict[str, Source]
    is_dummy: bool = True
    """Until the loader has given it sources that can be read, which under --load-format dummy it never does."""

    def open(self, tensors: Mapping[str, Source]) -> None:
        self.sources, self.is_dummy = {name: tensors[name] for name in self.sources}, False

    def read(self, name: str) -> Blocks | Tensor:
        return self.weights(self.sources[name])

    def weights(self, source: Source) -> Blocks | Tensor:
        """Read one of the sources or a part of one, or draw random weights like it."""
        return _random(source) if self.is_dummy else source.read()


def _random(source: Source) -> Blocks | Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    *leading, inputs = source.shape
    count = torch.Size(leading).numel()

    def repeated(rows: Tensor) -> Tensor:
        return rows.repeat(ceil_div(count, len(rows)), 1)[:count].view(*leading, -1)

    if not source.is_quantised:
        values = torch.randn(_DUMMY_ROWS, inputs, generator=generator, dtype=torch.float32, device="cpu") / inputs**0.5
        return repeated(values.to(PLAIN[source.format]))
    stored = round_up(max(run.stop for run in source.runs), BLOCK_FORMATS[source.format].block)
    return Blocks(
        source.format, repeated(random_blocks(source.format, (_DUMMY_ROWS, stored), generator)), source.inputs
    )


def part_of(source: Source) -> Part:
    """Describe a matrix, or one expert of a stack, to the packers."""
    return Part(source.format, source.shape[-2], source.runs)


def in_16_bits(source: Source, dtype: torch.dtype) -> Source:
    """Have an fp32 matrix come in the model's dtype, as it would from any checkpoint. Others keep their type."""
    if source.format != "fp32":
        return source
    return replace(source, format=TYPE_NAMES[dtype], read=lambda: source.values().to(dtype))


def type_names(parts: list[Source]) -> str:
    return ", ".join(dict.fromkeys(part.format for part in parts))


def placeholder(shape: tuple[int, ...], device: torch.device | None = None) -> torch.nn.Parameter:
    """Return a parameter of the packed weights' size, so that offloading and the fit count them before they are read.

    A tensor that the model sends to it is not taken, and the audit then finds that unused.
    """
    parameter: Any = torch.nn.Parameter(torch.empty(shape, dtype=torch.uint8, device=device), requires_grad=False)
    parameter.rdna_moe_role = "packed"
    parameter.weight_loader = lambda *_, **__: None
    return parameter  # type: ignore[no-any-return]


def vacate(layer: Any, name: str) -> None:
    """Free a placeholder's memory for the packed weights, though vLLM or a tied head may still hold the parameter."""
    parameter = getattr(layer, name)
    parameter.data = parameter.new_empty(0)
    delattr(layer, name)
