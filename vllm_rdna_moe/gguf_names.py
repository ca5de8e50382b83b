"""How users name a GGUF model, and how its files are named. Every command asks this first, so it imports no torch."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SUFFIX = ".gguf"
_SPLIT = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
_ON_THE_HUB = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[^:]*)|/(?P<file>.+\.gguf)|(?<=[-_.]gguf))", re.IGNORECASE
)
# What lies beside a model: its part for images, the statistics that it was quantised by, and models for drafting.
_COMPANION = re.compile(r"(mmproj|imatrix)[^/]*$|(^|/)(mtp|draft|eagle3|dflash|dspark)[-_./]", re.IGNORECASE)
_DRAFT_HEAD = re.compile(r"(^|/)mtp[-_./]", re.IGNORECASE)
_OF_ANY_DRAFT_HEAD = {"mtp", "nextn", "draft", "head", "only", "shared"}  # Words of a name that name no model.
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?F16|F32|MXFP4|NVFP4)\w*$", re.IGNORECASE)
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class HubName:
    """`ORG/REPO:TAG`, `ORG/REPO/FILE.gguf`, or `ORG/REPO-GGUF` with neither."""

    repository: str
    tag: str | None
    file: str | None


@dataclass(frozen=True)
class Draft:
    """Asks for a model with a draft head (MTP)."""

    name: str | None = None
    """Of the head's file. None: the model's own head, or else one that lies beside the model, if there is any."""
    revision: str | None = None

    @classmethod
    def asked_by(cls, speculation: Mapping[str, Any], model: str) -> "Draft | None":
        """Read the fields of vLLM's --speculative-config. Its older names for the method end in mtp."""
        name = speculation.get("model")
        if isinstance(name, str) and name != model and is_gguf(name):
            return cls(name, revision=speculation.get("revision"))
        return cls() if str(speculation.get("method")).endswith("mtp") and name in (None, model) else None


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Tell whether a model's name means GGUF, without the network. A file that is missing or damaged may still."""
    path = Path(os.path.expanduser(name))
    try:
        if path.is_dir():
            names = os.listdir(path)
            return any(map(has_suffix, names)) and not any(each.endswith(_OTHER_WEIGHTS) for each in names)
        if path.is_file() and not has_suffix(path.name):  # Ollama's files have no suffix.
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    except OSError:
        pass  # Whoever opens it next says why it cannot be read.
    return has_suffix(path.name) or on_the_hub(name) is not None


def on_the_hub(name: str | os.PathLike[str]) -> HubName | None:
    """Return what a name asks of the Hugging Face hub, or None if it is a path, or no name of GGUF's."""
    found = _ON_THE_HUB.fullmatch(os.fspath(name))
    if not found or os.path.lexists(name) or (found["file"] and os.path.isdir(found["repository"])):
        return None
    if found["tag"] is None and found["file"] is None and has_suffix(found["repository"]):
        return None  # FOLDER/FILE.gguf, which is missing.
    return HubName(**found.groupdict())


def has_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIX)


def is_part(name: str) -> bool:
    """Tell whether a file is named as llama-gguf-split names the parts of a model."""
    split = _SPLIT.fullmatch(name)
    return split is not None and 1 <= int(split["number"]) <= int(split["count"])


def parts_of(name: str) -> list[str]:
    """Return the names of all the files of the model that this one belongs to, in order."""
    split = _SPLIT.fullmatch(name)
    if not split or not is_part(name):
        return [name]
    numbers = range(1, int(split["count"]) + 1)
    return [f"{split['stem']}-{number:05}-of-{split['count']}{split['suffix']}" for number in numbers]


def stem(name: str) -> str:
    """Return a file's name without its part's number and its suffix."""
    return split["stem"] if (split := _SPLIT.fullmatch(name)) else name[: -len(_SUFFIX)]


def tag_of(name: str) -> str | None:
    """Return the type that ends a file's name, such as UD-Q4_K_XL."""
    return found[0] if (found := _TAG.search(stem(name))) else None


def models_among(names: Iterable[str]) -> list[str]:
    """Return the first part of each model among the files of a folder or a repository."""
    return [name for name in _first_parts(names) if not _COMPANION.search(name)]


def draft_heads_among(names: Iterable[str], model: str = "") -> list[str]:
    """Return the same of each draft head. As in llama.cpp, those whose bits are nearest to the model's come first.

    By Unsloth's figures for Flash-Next, 66% of drafts are accepted with a head in BF16 or Q8_0, 64% in Q4_K_M and 54%
    in Q2_K. So we aim at 4 to 8 bits. A `shared` head is the same without the copies that we would not read.
    """
    aim = min(max(_bits(model, default=4), 4), 8)
    heads = filter(_DRAFT_HEAD.search, _first_parts(names))
    return sorted(heads, key=lambda name: (abs(_bits(name, default=16) - aim), "shared" not in name.lower()))


def _bits(name: str, default: int) -> int:
    return int(found[0]) if (found := re.search(r"\d+", tag_of(name) or "")) else default


def is_named_for(draft_head: str, model: str) -> bool:
    """Tell whether a model's path has every word of a head's name. No header tells Qwen3.5's head from Qwen3.6's."""
    words = re.split(r"[-_ ]|\.(?!\d)", _TAG.sub("", stem(os.path.basename(draft_head))).lower())
    return all(word in model.lower() for word in words if word not in _OF_ANY_DRAFT_HEAD)


def _first_parts(names: Iterable[str]) -> list[str]:
    visible = (name for name in names if has_suffix(name) and not os.path.basename(name).startswith("."))
    return sorted({parts_of(name)[0] for name in visible})
