"""A header as the tables read it. It checks what they take, and notes it, so that what is left can be refused."""

import math
import re
import reprlib
from dataclasses import dataclass
from itertools import accumulate, dropwhile, pairwise
from typing import Any

from torch import Tensor

from ....weights.blocks import Blocks
from ....weights.shapes import round_up
from ..header import PLAIN, GgufError, Header
from .source import FLOATS, Source

_LARGEST_COUNT = 2**31 - 1
# The only tensors that may go unused, each with its reason.
_HARMLESS_TENSORS = {
    r"^(?:v|a|mm)\.": "they are a vision or audio tower, which does not run",
    r"\.nextn\.(?:embed_tokens|shared_head_head)\.": "a draft uses its target's",
    r"\.input_scale$": "they say how to round activations that are then not rounded",
}
_TOWER_KEY = re.compile(r"(?:vision|audio|mm)\.")
# Outside the architecture's prefix, uploaders note what they like. Only this is known to change what weights mean.
_ROTATION_KEY = re.compile(r"(?:^|\.)hadamard\.")


class File:
    """Keys are named without the architecture's prefix."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self.architecture = header.metadata.get("general.architecture")
        prefix = f"{self.architecture}."
        self._keys = {key.removeprefix(prefix): each for key, each in header.metadata.items() if key.startswith(prefix)}
        self._known_keys: set[str] = set()
        self._used_tensors: set[str] = set()

    def refusal(self, what: str) -> GgufError:
        return GgufError.at(self._header.name, what)

    # Keys.

    def value(self, key: str, default: Any = None) -> Any:
        """Return a key's value, whatever its type. The file must have it, unless there is a default."""
        self._known_keys.add(key)
        if key not in self._keys and default is None:
            raise self.refusal(f"it lacks the key {self.architecture}.{key}")
        return self._keys.get(key, default)

    def wrong(self, key: str, expected: object) -> GgufError:
        found = reprlib.repr(self._keys[key]) if key in self._keys else "absent"
        return self.refusal(f"{self.architecture}.{key} is {found}, but we can serve it only with {expected}")

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_COUNT) -> int:
        value = of_every_layer(self.value(key, default))
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"one whole number from {least} to {most}")
        return value

    def counts(self, key: str, length: int | None = None) -> list[int]:
        """Return an array of whole numbers or flags. If it must have a `length`, one value stands for them all."""
        value = self.value(key)
        values = [value] * length if length and isinstance(value, int) else value
        if not isinstance(values, list) or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.wrong(key, "a list of whole numbers")
        if length is not None and len(values) != length:
            raise self.wrong(key, f"a list of {length} whole numbers")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        value = self.value(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.wrong(key, "a positive number")
        return float(value)

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a key that is there with any other value."""
        if of_every_layer(self.value(key, allowed[0])) not in allowed:
            raise self.wrong(key, " or ".join(map(str, allowed)))

    def has_key(self, key: str) -> bool:
        return key in self._keys

    def token(self, name: str) -> int | None:
        return self._header.metadata.get(f"tokenizer.ggml.{name}_token_id")

    # Tensors.

    def has(self, name: str) -> bool:
        return name in self._header.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has(name):
            raise self.refusal(f"it lacks the tensor {name}")
        return tuple(self._header.tensors[name].shape)

    def tensor(self, name: str, *shape: int) -> Source:
        """Return a tensor that must have this shape. llama-quantize drops leading axes of length 1."""
        if _squeezed(found := self.shape(name)) != _squeezed(shape):
            raise self.refusal(f"{name} has the shape {list(found)}, but the keys call for {list(shape)}")
        stored = self._header.tensors[name]
        self._used_tensors.add(name)

        def read() -> Blocks | Tensor:
            return stored.read() if stored.format in FLOATS else Blocks(stored.format, stored.read())

        if stored.format in PLAIN and stored.format not in FLOATS:
            raise self.refusal(f"{name} has the type {stored.format}, which is no type of weights")
        source = Source(name, stored.format, found, read)
        source = source if found == shape else source.reshaped(*shape)
        return source.computed(lambda values: values) if source.is_quantised and len(shape) == 1 else source

    def layer(self, index: int) -> "Layer":
        return Layer(self, index)

    def has_layer(self, index: int) -> bool:
        return any(name.startswith(f"blk.{index}.") for name in self._header.tensors)

    def require_all_keys_known(self) -> None:
        """As in a quantiser's config, a key that is zero, false or empty passes."""
        for key in self._header.metadata:
            if _ROTATION_KEY.search(key):
                raise self.refusal(f"its weights are rotated ({key}), for a fork of llama.cpp that rotates inputs too")
        for key, value in self._keys.items():
            if key not in self._known_keys and of_every_layer(value) and not _TOWER_KEY.match(key):
                setting = f"{self.architecture}.{key} = {reprlib.repr(value)}"
                raise self.refusal(f"we do not know the key {setting}, and it may change what the weights mean")

    def require_all_tensors_used(self) -> None:
        harmless = re.compile("|".join(_HARMLESS_TENSORS))
        unused = [name for name in self._header.tensors if name not in self._used_tensors and not harmless.search(name)]
        if unused:
            others = f", or {len(unused) - 1} more" if len(unused) > 1 else ""
            raise self.refusal(f"nothing would use the tensor {unused[0]}{others}")


@dataclass(frozen=True)
class Layer:
    """The tensors that llama.cpp names `blk.N.`."""

    file: File
    index: int

    def has(self, name: str) -> bool:
        return self.file.has(f"blk.{self.index}.{name}")

    def fused_or_apart(self, fused: str, rows: dict[str, int], *columns: int) -> list[Source]:
        """Return the tensors that `rows` names. A file may hold them one under another, as `fused`.

        Newer converters pad Flash-Next's with rows of zeros, up to a multiple of 64 or 128.
        """
        if not self.has(fused):
            return [self(name, count, *columns) for name, count in rows.items()]
        total, stored = sum(rows.values()), self.file.shape(f"blk.{self.index}.{fused}")[0]
        whole = self(fused, stored if stored in (round_up(total, 64), round_up(total, 128)) else total, *columns)
        return [whole.rows(start, end - start) for start, end in pairwise(accumulate(rows.values(), initial=0))]

    def __call__(self, name: str, *shape: int) -> Source:
        return self.file.tensor(f"blk.{self.index}.{name}", *shape)


def of_every_layer(value: Any) -> Any:
    """Some writers give a setting once for each layer."""
    is_repeated = isinstance(value, list) and value and all(each == value[0] for each in value)
    return value[0] if is_repeated else value


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dropwhile(lambda length: length == 1, shape))
