"""The files of one model: how they are found on disk, and joined."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...gguf_names import draft_heads_among, is_named_for, is_part, models_among, parts_of
from .header import GgufError, Header, Part, StoredTensor

_NOT_MODELS = {
    "mmproj": "it is a model's part for images (mmproj)",
    "clip": "it is a model's part for images (mmproj)",
    "adapter": "it is a LoRA adapter",
    "imatrix": "it is an importance matrix",
}


def missing(part: str, count: int) -> GgufError:
    return GgufError.at(part, f"this part of a split file is missing. All {count} parts must lie in one folder")


def on_disk(path: Path) -> list[Part]:
    """Return the parts of the model that `path` names: any of its files, or a folder that holds no other model."""
    try:
        if path.is_dir():
            models = models_among(each.name for each in path.iterdir())
            if len(models) != 1:
                choices = ", ".join(models) or "none is a model's own"
                raise GgufError.at(str(path), f"name one of the GGUF files in this folder: {choices}")
            path /= models[0]
        if not path.is_file():
            raise GgufError.at(str(path), "there is no such file")
        # Hugging Face's cache links each part's name to a blob, so a link is followed only as far as a part's name.
        target = path
        while target.is_symlink() and not is_part(target.name):
            target = target.parent / target.readlink()
        names = parts_of(str((target if is_part(target.name) else path).absolute()))
        if absent := [name for name in names if not os.path.isfile(name)]:
            raise missing(absent[0], len(names))
        for name in names:  # aria2 gives a file its full size at once, so the weights would read as zeros.
            if os.path.exists(f"{name}.aria2"):
                raise GgufError.at(name, "its download is not finished, as the .aria2 file beside it shows. Finish it")
        return [Part.on_disk(name) for name in names]
    except OSError as error:
        raise GgufError.at(str(path), f"it cannot be read ({error.strerror})") from None


def draft_heads_beside(model: str) -> list[list[Part]]:
    """Look as a repository lays them out: in the model's folder or the one above, or in an MTP folder of either."""
    found = []
    for folder in Path(model).parents[:2]:
        with suppress(OSError):
            paths = [*folder.iterdir(), *folder.glob("[Mm][Tt][Pp]/*")]
            for name in draft_heads_among([str(path.relative_to(folder)) for path in paths], model):
                if is_named_for(name, model):
                    with suppress(GgufError):  # A broken link, or a part alone.
                        found.append(on_disk(folder / name))
    return found


def joined(name: str, parts: Sequence[Part], fetch: Callable[[Part, int, int], bytes]) -> Header:
    """Return one header for all the parts of a model. The first holds the metadata, and may hold no tensors."""
    from .parser import parse  # Importing `gguf` is slow, and a header is parsed only once.

    headers = [parse(part, partial(fetch, part)) for part in parts]
    first = headers[0]
    for key in ("general.type", "general.architecture"):
        if what := _NOT_MODELS.get(str(first.metadata.get(key))):
            raise GgufError.at(first.name, f"{what}, and not a model. Name the model's own file")
    total = first.metadata.get("split.tensors.count")
    tensors: dict[str, StoredTensor] = {}
    for number, header in enumerate(headers):
        _check_place(header, number=number, count=len(parts))
        if header.metadata.get("split.tensors.count") != total or tensors.keys() & header.tensors.keys():
            raise GgufError.at(header.name, f"it is a part of another model than {first.name}")
        tensors |= header.tensors
    if len(parts) > 1 and len(tensors) != total:
        what = f"its parts hold {len(tensors)} tensors, and should hold {total}. One is a part of another model"
        raise GgufError.at(first.name, what)
    if not tensors:
        raise GgufError.at(first.name, "it holds no tensors. Name the model's own file")
    metadata = {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
    return replace(first, name=name, metadata=metadata, tensors=tensors)


def _check_place(header: Header, number: int, count: int) -> None:
    """A file that llama-gguf-split has merged counts 0 parts."""
    its_number, its_count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
    if type(its_number) is not int or type(its_count) is not int:
        raise GgufError.at(header.name, "its header is damaged: its part's number is no integer. Download it again")
    if (its_number, its_count) != (number, count):
        what = f"its header calls it part {its_number + 1} of {its_count}, and its name part {number + 1} of {count}"
        ending = f"-{its_number + 1:05}-of-{its_count:05}.gguf"
        raise GgufError.at(header.name, f"{what}. Each part must be the model's own, and be named as NAME{ending}")
