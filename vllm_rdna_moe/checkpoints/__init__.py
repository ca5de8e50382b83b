"""How a checkpoint stores each module, told from its config and the names and types of its tensors.

The files decide whether a module is quantised, and the config says how. Both are read under the files' own names,
and not through vLLM's quantisation classes, which drop settings and match patterns against vLLM's names.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import Any

from torch import Tensor

from ..weights import limits
from . import auto_round, awq, compressed_tensors, fp8, gptq, modelopt, mxfp4, quant_config, quark
from .files import ExpertTensor, Files, Module, split_name
from .quant_config import CheckpointError, Declined, Unquantised
from .scheme import CHANNEL, Gptq, LayerScheme, Scheme, require_plain_order

__all__ = ["CHANNEL", "Checkpoint", "CheckpointError", "Declined", "LayerScheme", "Scheme", "Unquantised", "check_keys"]


# By vLLM's name for the method.
_READERS: dict[str, ModuleType] = {
    "compressed-tensors": compressed_tensors,
    "inc": auto_round,
    "quark": quark,
    "fp8": fp8,
    **dict.fromkeys(("gptq", "auto_gptq", "gptq_marlin"), gptq),
    **dict.fromkeys(("awq", "auto_awq", "awq_marlin"), awq),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), mxfp4),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), modelopt),
}
_UNQUANTISED = ("F16", "BF16", "F32")
# Attention loads these, though they lie beside a projection's weights.
_OF_THE_CACHE = {f"{of}_{what}" for of in ("q", "k", "v", "kv", "output") for what in ("scale", "zero_point")}
_ZERO_POINTS = ("qzeros", "weight_zero_point")


def check_keys(method: str, config: dict[str, Any]) -> None:
    """Raise `CheckpointError` if a `quantization_config` sets a key that we do not know.

    A method in neither table is one that vLLM refuses on a Radeon, or is another plugin's to check.
    """
    if known := (_READERS[method].KEYS if method in _READERS else quant_config.LEFT_TO_VLLM.get(method)):
        quant_config.require_known(config, known)


class Checkpoint:
    """Says how the modules of one model are stored."""

    def __init__(
        self,
        method: str,
        config: dict[str, Any],
        dtypes: Mapping[str, str],
        spell: Callable[[str], str] = str,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """Take vLLM's name for the method, `quantization_config`, and each tensor's type as safetensors names it.

        `dtypes` is empty where there are no files. `spell` undoes the renaming that a model declares to vLLM.
        """
        check_keys(method, config)
        self._method = method
        self._config = config
        self._files = Files(dtypes, shapes, spell)
        self._zero_checks: dict[tuple[str, str | None], Callable[[Tensor], None] | None] = {}

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    def __deepcopy__(self, memo: object) -> "Checkpoint":
        return self  # vLLM copies the config that holds it for each layer.

    def linear(self, name: str, parts: Sequence[str] = (), inputs: int | None = None) -> Scheme:
        """Return the scheme of a dense layer, into which vLLM may have fused `parts`, or raise `Declined`."""
        modules = [replace(module, inputs=inputs) for module in self._files.parts(name, parts)]
        first, *others = self._schemes(modules)
        if self._files and not any(module.tensors for module in modules):
            raise Declined("the files hold no tensors under its name")
        if any(other != first for other in others):
            raise Declined("its projections are quantised in different ways")
        for module in modules:
            _audit(first, {f"{module.name}.{part}": part for part in module.tensors if part not in _OF_THE_CACHE})
        return first

    def experts(
        self,
        name: str,
        projections: Sequence[str],
        count: int,
        hidden: int | None = None,
        intermediate: int | None = None,
    ) -> LayerScheme:
        """Return the scheme of a layer of `count` experts, whose `projections` end with down, or raise `Declined`."""
        layer = self._find_experts(name)
        found = _first_expert(layer)
        if is_parsed := "w2" in found and len(found) > 1:
            modules = [replace(module, inputs=hidden) for matrix, module in found.items() if matrix != "w2"]
            modules.append(replace(found["w2"], inputs=intermediate))
        else:  # There are no files, or the model's own loader gives its tensors the usual names.
            modules = [Module(f"{layer.name}.0.{projection}", layer=layer.name) for projection in projections]
        first, *others, down = self._schemes(modules)
        if any(other != first for other in others) or replace(down, group=first.group) != first:
            raise Declined("its projections are quantised in different ways")
        if is_parsed:
            _audit(first, _expert_suffixes(layer, count))
        return LayerScheme(first, down)

    def check_tensor(self, name: str, stored: Tensor) -> None:
        """Raise `CheckpointError` if a tensor of the files contradicts the config, whoever's kernel will use it.

        vLLM's kernels, like ours, take the config's word that the groups are in order and the weights symmetric.
        """
        try:
            if name.endswith(".g_idx"):
                require_plain_order(stored)
            elif name.endswith(_ZERO_POINTS) and (check := self._check_of_zeros(name)):
                check(stored)
        except CheckpointError as error:
            raise CheckpointError.at(name, f"it {error}") from None

    def check_leaving(self, name: str, reason: object) -> None:
        """Raise `CheckpointError` if vLLM would misread a quantised layer that we leave to it for `reason`."""
        if _READERS.get(self._method) is awq and (overlooked := awq.misread(self._config)):
            harm = f"vLLM's kernel would answer wrongly, as it overlooks {overlooked}"
            raise CheckpointError(f"rdna_moe: {name} cannot run on our kernels, as {reason}; and {harm}.")

    def _check_of_zeros(self, tensor: str) -> Callable[[Tensor], None] | None:
        """Return the check of zero points that the config calls symmetric. The first expert's holds for them all."""
        name, rest = split_name(tensor)
        of_expert = ExpertTensor.parse(rest) if name.endswith(".experts") else None
        matrix = of_expert.matrix if of_expert else None
        if (name, matrix) not in self._zero_checks:
            module = self._files.find(name) or Module(name)
            module = _first_expert(module).get(matrix, module) if matrix else module
            try:
                (scheme,) = self._schemes([module])
                self._zero_checks[name, matrix] = None if scheme.has_zeros else scheme.check_zeros
            except Declined:
                self._zero_checks[name, matrix] = self._check_of_declined_zeros(module)
        return self._zero_checks[name, matrix]

    def _check_of_declined_zeros(self, module: Module) -> Callable[[Tensor], None] | None:
        """In GPTQ's packing, vLLM loads zero points and ignores them. In any other, the audit finds them unused."""
        reader = _READERS.get(self._method)
        settings = reader.settings_of(self._config, module) if reader in (gptq, auto_round) else {}
        is_symmetric = settings.get("sym", True) and settings.get("bits", 16) <= 8
        return Gptq(settings["bits"]).require_symmetric if is_symmetric else None

    def _find_experts(self, name: str) -> Module:
        layer = self._files.experts(name)
        if not layer.tensors and self._mentions_mixtrals_block:  # vLLM calls it `mlp` without declaring so.
            return Module(layer.name.replace(".mlp.experts", ".block_sparse_moe.experts"))
        return layer

    @cached_property
    def _mentions_mixtrals_block(self) -> bool:
        return "block_sparse_moe" in str(self._config)

    def _schemes(self, modules: Sequence[Module]) -> list[Scheme]:
        reader = _READERS.get(self._method)
        if reader is None:
            four_bit = "fp4" in self._method or "w4" in self._method
            raise Declined(f"its quantisation method is {self._method}", four_bit=four_bit)
        try:
            unquantised = {
                _is_unquantised(each) if each.tensors else reader.excludes(self._config, each) for each in modules
            }
            if len(unquantised) > 1:
                raise Declined("only some of its projections are quantised")
            if unquantised == {True}:
                raise Unquantised
            schemes = [reader.scheme(self._config, module) for module in modules]
        except KeyError as error:
            raise Declined(f"its quantization_config lacks {error}") from None
        for scheme in schemes:
            if scheme.facts.has_block_scales and scheme.group != CHANNEL and scheme.block_rows % limits.MULTIPLE:
                reason = f"it is {scheme}, and the kernels take fp8 in blocks of a multiple of {limits.MULTIPLE} rows"
                raise Declined(reason, four_bit=False)
        return schemes


def _first_expert(layer: Module) -> dict[str, Module]:
    """Return the projections of a layer's first expert, or its stacks of them all, by matrix."""
    names: dict[str, str] = {}
    dtypes: dict[str, dict[str, str]] = defaultdict(dict)
    shapes: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
    for rest, dtype in sorted(layer.tensors.items()):
        tensor = ExpertTensor.parse(rest)
        if tensor is None or tensor.expert:
            continue
        names[tensor.matrix] = f"{layer.name}.{tensor.projection}"
        dtypes[tensor.matrix][tensor.suffix] = dtype
        if layer.shapes:
            shapes[tensor.matrix][tensor.suffix] = layer.shapes[rest]
    return {matrix: Module(name, dtypes[matrix], layer.name, shapes[matrix]) for matrix, name in names.items()}


def _expert_suffixes(layer: Module, count: int) -> dict[str, str | None]:
    """Return the suffix of each of a layer's tensors, or None for one that is no part of its `count` experts."""
    suffixes = {}
    for rest in layer.tensors:
        if rest != "e_score_correction_bias":  # The router's, though some models keep it here.
            tensor = ExpertTensor.parse(rest)
            suffixes[f"{layer.name}.{rest}"] = tensor.suffix if tensor and (tensor.expert or 0) < count else None
    return suffixes


def _is_unquantised(module: Module) -> bool:
    has_more = any(part.startswith(("weight_", "qweight")) for part in module.tensors)
    return module.tensors.get("weight") in _UNQUANTISED and not has_more


def _audit(scheme: Scheme, suffixes: Mapping[str, str | None]) -> None:
    """Refuse a tensor that nothing would use. `suffixes` holds the last part of each name, or None if it is no part."""
    known = {*scheme.suffixes.values(), "bias"}
    unused = [name for name, suffix in suffixes.items() if suffix not in known]
    if not unused:
        return
    if not {scheme.suffixes["codes"], scheme.suffixes["scales"]} <= set(suffixes.values()):
        raise Declined(f"its tensors, such as {unused[0]}, are not named as {scheme.format} weights are")
    raise CheckpointError.at(unused[0], f"nothing would use this tensor, as the config says only {scheme}")
