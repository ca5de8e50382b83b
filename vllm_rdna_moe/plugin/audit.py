"""Audits a load: no tensor of the checkpoint may go unused, and no weight of the model unfilled.

Each of vLLM's models loads in its own way, and many pass over a tensor that they have no place for. So we ask the
tensors, not the models: each is handed over as a `Watched`, which reports the first time that its values are wanted.

vLLM looks for unfilled weights only if the checkpoint is not quantised, and even then not in projections, embeddings or
experts, which keep whatever their memory held. Our own loaders count what they are given. In every other parameter we
put a mark where each stored tensor should begin, and look for the marks afterwards.
"""

import gc
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.distributed import get_ep_group, get_pp_group, get_tp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.models.utils import StageMissingLayer

from ..checkpoints import CheckpointError
from ..checkpoints.files import names_draft_head
from ..core.checks import FLOATS
from .checkpoint import quantises
from .families import Weights

# Tensors that loading did not use.

CALIBRATION = r"(?:^|[._])(?:input|output|q|k|v|kv|prob)_(?:global_)?(?:scale|zero_point)$"
"""The names of the scales with which activations and the KV cache are rounded."""
TOWER = r"(?:^|[._])(?:visual|vision|vit|image|video|audio|speech|projector|resampler|aligner)[._]"
HEAD_OR_EMBEDDING = r"(?:^|\.)(?:lm_head|head|unembed|embed|embed_tokens|embeddings|word_embeddings)\."

# The only tensors that may go unused in a part of the model that runs, each with its reason.
_HARMLESS = {
    CALIBRATION: "they say how to round values that are then not rounded, or rounded and read back with one scale",
    r"[._]weight_shape$": "it repeats the shape",
    r"\.g_idx$|\.experts\.\d+\.\w+\.qzeros$": "loading has checked that they say only what the config does",
    r"_quantizer\._(?:amax|scale|double_scale)$": "they are what calibration saw, from which the scales were made",
    r"\.(?:inv_freq|cos_cached|sin_cached|position_ids)$": "vLLM computes them from the config",
    r"\.(?:hashstats_|token_lookup)": "they are the n-gram table's working state, which vLLM builds anew",
    r"cls\.predictions\.decoder\.bias$": "it repeats the head's own bias",
    r"\.(?:_extra_state|num_batches_tracked)$": "only training reads them",
    r"\.self_attn\.indexer\.": "the layer reuses the choice of an earlier layer's indexer",
}
_HARMLESS_IN_A_DRAFT = {
    HEAD_OR_EMBEDDING: "it uses its target's",
    r"(?:^|\.)t2d$": "it is the inverse of d2t, which is used",
    r"(?:^|\.)mask_hidden$": "only parallel drafting reads it",
}
_DRAFT_HEAD = r"(?:^|\.)(?:mtp|nextn)[._]"
_WEIGHTS = ("weight", "qweight", "weight_packed")
_LAYER = re.compile(r"(.*?\.(\d+))\.")
# What a loader asks of a tensor before it decides whether to take it. `__get__` is any property, such as the shape.
_QUESTIONS = {"__get__", "__len__", "dim", "size", "numel", "stride", "element_size", "is_floating_point"}


class Watched(Tensor):
    """A tensor that calls `on_use` when its values are first wanted, and is a plain tensor from then on."""

    stored_name: str
    on_use: Callable[[], None]
    excused: set[str]

    @staticmethod
    def of(name: str, tensor: Tensor, on_use: Callable[[], None], excused: set[str]) -> "Watched":
        watched = tensor.as_subclass(Watched)
        vars(watched).update(vars(tensor), stored_name=name, on_use=on_use, excused=excused)
        return watched

    def use(self) -> None:
        self.__class__ = Tensor  # type: ignore[assignment]
        vars(self).pop("on_use")()
        if values := vars(self).pop("deferred_values", None):
            self.data = values()

    def excuse(self) -> None:
        """Note that the model has said that it has no use for the tensor."""
        self.excused.add(self.stored_name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # type: ignore[attr-defined]
            is_question = getattr(func, "__name__", "") in _QUESTIONS
            if is_question and not isinstance(answer := func(*args, **kwargs or {}), Tensor):
                return answer
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, Watched):
                    each.use()
            return func(*args, **kwargs or {})


def deferred(shape: tuple[int, ...], dtype: torch.dtype, values: Callable[[], Tensor]) -> Tensor:
    """Return a tensor that takes no memory, and gets its `values` only if the model wants them while it is watched."""
    tensor = torch.tensor(torch.nan, dtype=dtype, device="cpu").expand(shape)
    vars(tensor)["deferred_values"] = values
    return tensor


def excuse_what_is_dropped_by_name(stock: Callable[..., Weights], mapper: Any, weights: Weights) -> Weights:
    """Wraps `WeightsMapper.apply`, where a model's author names the tensors that inference has no use for."""

    def noted() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if isinstance(tensor, Watched) and mapper.map_name(name) is None:
                tensor.excuse()
            yield name, tensor

    return stock(mapper, noted())


def excuse_what_is_switched_off(
    stock: Callable[..., Iterable[str]], loader: Any, prefix: str, module: Any, weights: Weights
) -> Iterable[str]:
    """Wraps `AutoWeightsLoader._load_module`, which alone knows a tensor's place once the model has renamed it.

    A `StageMissingLayer` stands for a part that is switched off, as a vision tower is by --language-model-only.
    """
    for _, tensor in weights if isinstance(module, StageMissingLayer) else ():
        if isinstance(tensor, Watched):
            tensor.excuse()
    return stock(loader, prefix, module, weights)


@dataclass(frozen=True)
class Role:
    """What a model is to its server, which decides what it may leave in the files."""

    text_config: Any
    is_draft: bool = False
    shares_files: bool = False
    """Whether it is a draft that lies in its target's checkpoint."""
    has_experts: bool = False
    """If so, data-parallel ranks load together, and may share out the experts or an n-gram table."""


class Ledger:
    """Which tensors one rank has seen, and which it has used."""

    def __init__(self) -> None:
        self._seen: dict[str, weakref.ref[Tensor]] = {}
        self._used: set[str] = set()
        self._excused: set[str] = set()
        self._taken: set[str] = set()

    def receive(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Note the files' tensors. One that is then never watched was taken by a loader of ours, and so is used."""
        for name, tensor in weights:
            self._taken.add(name)
            yield name, tensor

    def watch(self, name: str, tensor: Tensor) -> Tensor:
        """Return the tensor to hand to the model."""
        self._taken.discard(name)
        is_zero_bias = name.endswith("bias") and not tensor.any()  # GPTQ writers give every projection one.
        is_foreign = type(tensor) is not Tensor  # Another library's class of tensor has to stay as it is.
        if is_zero_bias or is_foreign or not tensor.numel():
            return tensor
        watched = Watched.of(name, tensor, partial(self._used.add, name), self._excused)
        self._seen[name] = weakref.ref(watched)
        return watched

    def require_all_used(self, role: Role) -> None:
        """Raise `CheckpointError` for a tensor that no rank has used. All ranks must call this together."""
        self._count_what_is_kept()
        used, excused = on_any_rank(self._used | self._taken, role), on_any_rank(self._excused, role)
        running = {_part(name) for name in used}
        # A model may drop whole modules by name, but no tensor of a projection or a norm that runs.
        with_weights = {module for module, _, leaf in (name.rpartition(".") for name in used) if leaf in _WEIGHTS}
        excused = {name for name in excused if with_weights.isdisjoint(_modules_around(name))}
        harmless = re.compile("|".join(_HARMLESS | (_HARMLESS_IN_A_DRAFT if role.is_draft else {})))
        unused = [
            name
            for name in self._seen
            if name not in used
            and name not in excused
            and not harmless.search(name)
            and (_part(name) in running or not _may_be_switched_off(name, role))
        ]
        if unused:
            others = f", or {len(unused) - 1} more" if len(unused) > 1 else ""
            raise CheckpointError.at(unused[0], f"nothing would use this tensor{others}")

    def _count_what_is_kept(self) -> None:
        """A model may hold on to a tensor, and read it once loading is over."""
        gc.collect()
        for reference in self._seen.values():
            if isinstance(tensor := reference(), Watched):
                tensor.use()


def on_any_rank(names: set[str], role: Role) -> set[str]:
    """Return the union of the ranks' sets. A draft lies on the last pipeline stage alone."""
    groups = [get_ep_group() if role.has_experts else get_tp_group()]
    for group in groups if role.is_draft else [*groups, get_pp_group()]:
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, names, group=group.cpu_group)
            names = set().union(*gathered)
    return names


def _modules_around(name: str) -> Iterator[str]:
    return (name[: dot.start()] for dot in re.finditer(r"\.", name))


def _part(name: str) -> str:
    """Return the layer that a tensor belongs to, or its module if it is in no layer."""
    layer = _LAYER.match(name)
    return layer[1] if layer else name.rpartition(".")[0] or name


def _may_be_switched_off(name: str, role: Role) -> bool:
    """Tell whether a model may leave out the whole of the part that holds a tensor."""
    config = role.text_config
    if role.shares_files or re.search(f"{TOWER}|{_DRAFT_HEAD}", name):
        return True
    if layer := _LAYER.match(name):  # A draft head may be numbered on from the last layer.
        has_draft_head = names_draft_head(config)
        return has_draft_head and int(layer[2]) >= config.num_hidden_layers
    return "lm_head" in name.split(".") and getattr(config, "tie_word_embeddings", False)


# Weights that loading did not fill.

_MARK = (0xA5, 0xFF) * 8  # Any number of these pairs is a NaN in fp16, bf16 and fp32.
# vLLM's quantisation methods have other parameters too, which they fill themselves or can do without.
_STORED = re.compile(
    r"(?:w13_|w2_)?(?:q?weight|weight_packed|scales|weight_scale(?:_inv)?|bias|e_score_correction_bias)"
)


@dataclass(frozen=True)
class _Marked:
    name: str
    parameter: Tensor
    places: Tensor
    """The marked bytes: a row for each stored tensor that the parameter holds."""
    before: Tensor
    address: int


class Marks:
    """The marks in one model, from just before its weights are loaded."""

    def __init__(self, model: Any, *, is_draft: bool) -> None:
        self._model = model
        self._marked = [_mark(*each) for each in _required(model, is_draft)]

    def require_all_filled(self, loaded: Collection[str] | None) -> None:
        """Raise `CheckpointError` for a weight that is absent. `loaded` holds the names that the model vouches for."""
        for marked in self._marked:
            left = _take_out(marked)
            if left == len(marked.places) and marked.name not in (loaded or ()):
                raise CheckpointError.at(marked.name, "the checkpoint lacks this tensor")
            if 0 < left < len(marked.places):
                raise CheckpointError.at(marked.name, "the checkpoint lacks one of the tensors that vLLM joins into it")
        # Most buffers are computed. Those that other layers have loaded are not.
        buffers = [name for name, _ in self._model.named_buffers() if not re.search(CALIBRATION, name)]
        stored = {unnumbered(name) for name in buffers if name in (loaded or ())}
        for name in buffers:
            if unnumbered(name) in stored and name not in (loaded or ()):
                raise CheckpointError.at(name, "the checkpoint lacks this tensor")


def unnumbered(name: str) -> str:
    """Return what a name has in common with its like in every other layer."""
    return re.sub(r"\.\d+\.", ".", name)


def _required(model: Any, is_draft: bool) -> Iterator[tuple[str, Tensor, list[int]]]:
    """Yield each parameter that must come from the files, with the elements at which stored tensors begin in it."""
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        method = getattr(module, "quant_method", None)
        is_optional = (
            hasattr(parameter, "rdna_moe_role")
            or re.search(CALIBRATION, name)
            or (quantises(method) and not _STORED.fullmatch(leaf))
            or getattr(method, "uses_meta_device", False)  # It is quantised as it loads.
            or (is_draft and re.search(f"{HEAD_OR_EMBEDDING}|draft_id_to_target_id|mask_", name))
        )
        can_be_marked = parameter.is_contiguous() and not parameter.is_meta and type(parameter.data) is Tensor
        if can_be_marked and not is_optional:
            starts = _starts(name, module, parameter)
            if starts[-1] * parameter.itemsize + _width(parameter) <= parameter.nbytes:
                yield name, parameter, starts


def _starts(name: str, module: Any, parameter: Tensor) -> list[int]:
    if parameter.dtype not in FLOATS or "scale" in name or not parameter.numel() or re.search(TOWER, name):
        return [0]
    if isinstance(module, RoutedExperts) and not module.expert_map_manager.num_fused_shared_experts:
        halves = 2 if name.endswith("w13_weight") and module.moe_config.is_act_and_mul else 1
        return list(range(0, parameter.numel(), parameter[0].numel() // halves))
    if isinstance(module, QKVParallelLinear | MergedColumnParallelLinear):
        rows = module.output_partition_sizes[: -1 if getattr(module, "padding_size", 0) else None]
        return [row * parameter[0].numel() for row in accumulate(rows[:-1], initial=0)]
    return [0]


def _width(parameter: Tensor) -> int:
    """Count the bytes of a mark. Any one byte or word of codes may be a real weight's."""
    return parameter.itemsize if parameter.dtype in FLOATS else len(_MARK)


def _bytes(parameter: Tensor) -> Tensor:
    return parameter.data.view(-1).view(torch.uint8)


def _mark_for(parameter: Tensor) -> Tensor:
    return torch.tensor(_MARK[: _width(parameter)], dtype=torch.uint8, device=parameter.device)


def _mark(name: str, parameter: Tensor, starts: list[int]) -> _Marked:
    first = torch.tensor(starts, device=parameter.device) * parameter.itemsize
    places = first[:, None] + torch.arange(_width(parameter), device=parameter.device)
    marked = _Marked(name, parameter, places, _bytes(parameter)[places], parameter.data_ptr())
    _bytes(parameter)[places] = _mark_for(parameter)
    return marked


def _take_out(marked: _Marked) -> int:
    """Restore what lay under the marks that are left, and count them."""
    if marked.parameter.data_ptr() != marked.address:  # The loader gave it other memory.
        return 0
    data = _bytes(marked.parameter)
    is_left = (data[marked.places] == _mark_for(marked.parameter)).all(1)
    data[marked.places[is_left]] = marked.before[is_left]
    return int(is_left.sum())
