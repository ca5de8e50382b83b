"""Find a module of vLLM's model among the tensors of a checkpoint's files, which often name it otherwise."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

_EXPERTS = ".experts."
# Granite keeps its stacks of experts in the block itself. Its `shared_mlp.input_linear` is a dense layer.
_GRANITE_STACK = re.compile(r"(?P<block>.*moe)\.(?P<rest>(?:input|output)_linear\..+)")
# vLLM adds, drops and swaps these before a layer's number. Any other part, such as `mtp`, tells towers apart.
_WRAPPERS = {"model", "language_model", "text_model", "backbone", "transformer", "layers"}
_EXPERT_TENSOR = re.compile(
    r"(?:experts\.)?(?:(?P<before>\d+)\.)?"
    r"(?P<projection>(?:gate_up|gate|up|down)(?:_proj)?|w13|w[123]|input_linear|output_linear)"
    r"(?:s?\.(?P<after>\d+))?(?:(?P<joint>[._])(?P<suffix>.+))?"
)
_MATRICES = {"gate": "w1", "up": "w3", "down": "w2", "gate_up": "w13", "input_linear": "w13", "output_linear": "w2"}
# Where a suffix is joined to a stacked projection's name, it leaves out the word `weight`.
_JOINED = {"blocks": "weight", "scales": "weight_scale"} | {
    short: f"weight_{short}" for short in ("packed", "scale", "scale_2", "scale_inv", "zero_point", "shape")
}


@dataclass(frozen=True)
class Module:
    """One projection, as the files name it."""

    name: str
    tensors: Mapping[str, str] = field(default_factory=dict)
    """The safetensors type of each of its tensors, by the last part of its name. Empty where that is not known."""
    layer: str | None = None
    """For an expert's projection, the name of the layer of experts."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The shape of each of its tensors, where that is known."""
    inputs: int | None = None
    """Over all ranks, where that is known."""

    @property
    def names(self) -> tuple[str, ...]:
        """The names that a config may call it by, the most exact first."""
        return (self.name, self.layer) if self.layer else (self.name,)

    @property
    def is_head(self) -> bool:
        return self.name.endswith("lm_head")

    @property
    def is_embedding(self) -> bool:
        leaf = self.name.rpartition(".")[2]
        return leaf == "wte" or ("embed" in leaf and "proj" not in leaf)


@dataclass(frozen=True)
class ExpertTensor:
    """What a tensor's name says, after its layer's."""

    expert: int | None
    """None where the tensor stacks them all."""
    matrix: str
    """w1 for the gate, w3 for up, w13 for both, and w2 for down."""
    projection: str
    """The name up to the suffix."""
    suffix: str

    @staticmethod
    def parse(name: str) -> "ExpertTensor | None":
        if not (found := _EXPERT_TENSOR.fullmatch(name)):
            return None
        number, suffix = found["before"] or found["after"], found["suffix"] or "weight"
        projection = found["projection"].removesuffix("_proj")
        return ExpertTensor(
            int(number) if number else None,
            _MATRICES.get(projection, projection),
            name[: found.start("joint")] if found["joint"] else name,
            _JOINED.get(suffix, suffix) if found["joint"] == "_" else suffix,
        )


def names_draft_head(text_config: object) -> bool:
    """Tell whether a model's config says that it has a draft head (MTP). The files may still lack it."""
    return any(value for key, value in vars(text_config).items() if re.search("nextn|mtp", key))


def split_name(tensor: str) -> tuple[str, str]:
    """Return the name of a tensor's module, or of its layer of experts, and the rest of its name."""
    if _EXPERTS in tensor:
        block, _, rest = tensor.partition(_EXPERTS)
        return f"{block}.experts", rest
    if stack := _GRANITE_STACK.fullmatch(tensor):
        return f"{stack['block']}.experts", stack["rest"]
    module, _, rest = tensor.rpartition(".")
    return module, rest


class Files:
    """The tensors of a checkpoint, by module. A layer of experts is one module."""

    def __init__(
        self,
        dtypes: Mapping[str, str],
        shapes: Mapping[str, Sequence[int]] | None = None,
        spell: Callable[[str], str] = str,
    ) -> None:
        """`spell` undoes the renaming that a model declares to vLLM."""
        self._spell = spell
        self._modules: dict[str, dict[str, str]] = defaultdict(dict)
        self._shapes: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
        self._true_names: dict[str, str] = {}  # Only Granite's differ from the name that finds them.
        for name, dtype in dtypes.items():
            module, rest = split_name(name)
            self._modules[module][rest] = dtype
            self._true_names[module] = name.removesuffix(f".{rest}")
            if shapes:
                self._shapes[module][rest] = shapes[name]
        self._by_place: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for module in self._modules:
            self._by_place[_place(module)].append(module)

    def __bool__(self) -> bool:
        return bool(self._modules)

    def parts(self, name: str, parts: Sequence[str]) -> list[Module]:
        """Return what the files hold of a layer. A part may be absent: Gemma 4 uses some layers' keys as values."""
        whole, parent = self._module(name), name.rpartition(".")[0]
        if whole.tensors or not parts:
            return [whole]
        modules = [self._module(f"{parent}.{part}") for part in parts]
        return [module for module in modules if module.tensors] or modules

    def experts(self, name: str) -> Module:
        return self._module(name if name.endswith(".experts") else f"{name}.experts")

    def _module(self, name: str) -> Module:
        """Return the module that vLLM calls so. It has no tensors if the files lack it."""
        spelt = self._spell(name)
        return self.find(spelt) or self.find(name) or Module(spelt)

    def find(self, name: str) -> Module | None:
        """Return the module of that name, or else the likest in its place, of those that differ in a single part."""
        if name not in self._modules:
            parts = _parts(name)
            near = {other: _parts(other) for other in self._by_place.get(_place(name), ())}
            likeness = {other: _likeness(parts, its) for other, its in near.items() if len({*parts} ^ {*its}) <= 2}
            nearest = [other for other, each in likeness.items() if each == max(likeness.values())]
            if len(nearest) != 1:
                return None
            (name,) = nearest
        return Module(self._true_names[name], self._modules[name], shapes=self._shapes[name])


def _parts(name: str) -> list[str]:
    return [part for part in name.split(".") if part not in _WRAPPERS]


def _likeness(parts: list[str], others: list[str]) -> float:
    return SequenceMatcher(None, ".".join(parts), ".".join(others)).ratio()


def _place(name: str) -> tuple[str, ...]:
    """Return what renaming leaves alone: a module's tower, its numbers, and the last part of its name."""
    *parents, leaf = name.split(".")
    first = next((index for index, part in enumerate(parents) if part.isdecimal()), len(parents))
    tower = [part for part in parents[:first] if part not in _WRAPPERS]
    return (*tower, *filter(str.isdecimal, parents), leaf)
