"""The folder that stands for a GGUF model: all that a checkpoint has but its weights, in our disposable cache.

A second entry of the cache holds the header without its vocabulary, so that a worker parses nothing and asks the hub
for nothing. Both are keyed by the files' places, sizes and times, or by their commit, and by the code that makes them.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import __version__
from ...toolchain import cache
from . import tokenizer
from .architectures import Model, describe
from .header import Header, Part, StoredTensor
from .origin import Name, OnBytes, Origin, Token

METHOD = "rdna_gguf"
"""The `quant_method` of such a folder's config.json."""
_HEADER = "header.json"


def folder_for(name: Name, revision: str | None = None, download_dir: str | None = None, token: Token = None) -> Path:
    """Return the folder for a model on disk or on the hub, or raise `GgufError`. It downloads no weights."""
    return _folder(Origin.find(name, revision=revision, download_dir=download_dir, token=token), token)


def open_model(quantization_config: Mapping[str, Any], with_weights: bool = False, token: Token = None) -> Model:
    """Return the model of such a folder. One on the hub can be read only `with_weights`, which downloads them."""
    origin = Origin.from_json(quantization_config)
    stored = json.loads(_stored_header(origin, lambda: origin.read_header(token)).read_bytes())
    parts = origin.download(token) if with_weights else origin.parts
    tensors = {
        name: StoredTensor(**tensor | {"shape": tuple(tensor["shape"]), "part": parts[tensor["part"]]})
        for name, tensor in stored["tensors"].items()
    }
    return describe(Header(origin.name, metadata=stored["metadata"], tensors=tensors))


def missing_bytes(name: Name, revision: str | None = None, download_dir: str | None = None, token: Token = None) -> int:
    """Return how much `download` would fetch."""
    return Origin.find(name, revision=revision, download_dir=download_dir, token=token).missing_bytes(token)


def download(
    name: Name,
    revision: str | None = None,
    download_dir: str | None = None,
    token: Token = None,
    on_bytes: OnBytes | None = None,
) -> None:
    """Fetch the weights of a model on the hub, unless its header is refused."""
    origin = Origin.find(name, revision=revision, download_dir=download_dir, token=token)
    _folder(origin, token)
    origin.download(token, on_bytes)


def _folder(origin: Origin, token: Token) -> Path:
    def build() -> dict[str, bytes]:
        header = origin.read_header(token)
        config = describe(header).config
        files = tokenizer.text_files(header, vocab_size=config["vocab_size"])
        files["config.json"] = config | {"quantization_config": {"quant_method": METHOD, **origin.to_json()}}
        _stored_header(origin, lambda: header)
        return {name: json.dumps(contents).encode() for name, contents in files.items()}

    return cache.fetch("gguf", _key(origin), ("config.json", *tokenizer.FILES), build)


def _stored_header(origin: Origin, read: Callable[[], Header]) -> Path:
    def build() -> dict[str, bytes]:
        return {_HEADER: _to_json(read(), origin.parts).encode()}

    return cache.fetch("gguf-header", _key(replace(origin, name="", download_dir=None)), [_HEADER], build) / _HEADER


def _to_json(header: Header, parts: Sequence[Part]) -> str:
    tensors = {name: vars(tensor) | {"part": parts.index(tensor.part)} for name, tensor in header.tensors.items()}
    return json.dumps({"metadata": header.metadata, "tensors": tensors})


def _key(origin: Origin) -> list[str]:
    return [json.dumps(origin.to_json()), __version__, _source_digest()]


@functools.cache
def _source_digest() -> str:
    """A checkout changes without a new version."""
    return cache.digest(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
