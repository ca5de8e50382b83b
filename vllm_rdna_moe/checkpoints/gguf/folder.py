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
from ...gguf_names import Draft, on_the_hub
from ...toolchain import cache
from . import tokenizer
from .architectures import Model, describe
from .draft_head import has_draft_head, with_draft_head
from .header import GgufError, Header, Part, StoredTensor
from .origin import Name, OnBytes, Origin, Token

METHOD = "rdna_gguf"
"""The `quant_method` of such a folder's config.json."""
_CONFIG, _HEADER = "config.json", "header.json"


def folder_for(
    name: Name,
    revision: str | None = None,
    download_dir: str | None = None,
    token: Token = None,
    draft: Draft | None = None,
) -> Path:
    """Return the folder for a model on disk or on the hub, or raise `GgufError`. It downloads no weights.

    If a `draft` head is taken from another file, `quantization_config` says which under `draft`.
    """
    model = Origin.find(name, revision=revision, download_dir=download_dir, token=token)
    folder = _folder(model, token)
    if draft is None:
        return folder
    if draft.name is None:
        head = _draft_head_beside(model, token)
    else:
        on_hub = on_the_hub(draft.name)
        head = Origin.find(
            draft.name,
            revision=draft.revision or (revision if on_hub and on_hub.repository == model.repository else None),
            download_dir=download_dir,
            token=token,
            is_draft=True,
        )
    return _with_draft_head(folder, model, head, token) if head else folder


def tokenizer_for(folder: Path) -> Path:
    """Return the folder from which transformers loads such a folder's tokenizer as it stands.

    Beside Qwen3.5's config.json, transformers insists on a class of its own, which normalises text. Beside none, vLLM
    logs errors. So this one names a model of which transformers has no such opinion.
    """

    def build() -> dict[str, bytes]:
        return {_CONFIG: json.dumps({"model_type": "gpt2"}).encode()} | _text_files(folder)

    return cache.fetch("gguf-tokenizer", [folder.name], (_CONFIG, *tokenizer.FILES), build)


def open_model(quantization_config: Mapping[str, Any], with_weights: bool = False, token: Token = None) -> Model:
    """Return the model of such a folder. One on the hub can be read only `with_weights`, which downloads them."""
    model, *head = (_header(origin, token, with_weights) for origin in _origins(quantization_config))
    return describe(with_draft_head(model, *head) if head else model)


def missing_bytes(quantization_config: Mapping[str, Any], token: Token = None) -> int:
    """Return how much `download` would fetch."""
    return sum(origin.missing_bytes(token) for origin in _origins(quantization_config))


def download(quantization_config: Mapping[str, Any], token: Token = None, on_bytes: OnBytes | None = None) -> None:
    """Fetch whatever weights of such a folder are on the hub."""
    for origin in _origins(quantization_config):
        origin.download(token, on_bytes)


def _origins(quantization_config: Mapping[str, Any]) -> list[Origin]:
    return [Origin.from_json(each) for each in (quantization_config, quantization_config.get("draft")) if each]


def _folder(origin: Origin, token: Token) -> Path:
    def build() -> dict[str, bytes]:
        header = origin.read_header(token)
        config = describe(header).config
        files = tokenizer.text_files(header, vocab_size=config["vocab_size"])
        files[_CONFIG] = config | {"quantization_config": {"quant_method": METHOD, **origin.to_json()}}
        _stored_header(origin, lambda: header)
        return {name: json.dumps(contents).encode() for name, contents in files.items()}

    return cache.fetch("gguf", _key(origin), (_CONFIG, *tokenizer.FILES), build)


def _with_draft_head(plain: Path, model: Origin, head: Origin, token: Token) -> Path:
    def build() -> dict[str, bytes]:
        stored = {"quant_method": METHOD, **model.to_json(), "draft": head.to_json()}
        config = open_model(stored, token=token).config | {"quantization_config": stored}
        return {_CONFIG: json.dumps(config).encode()} | _text_files(plain)

    return cache.fetch("gguf", [*_key(model), *_key(head)], (_CONFIG, *tokenizer.FILES), build)


def _text_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in tokenizer.FILES}


def _draft_head_beside(model: Origin, token: Token) -> Origin | None:
    """Return the best that fits, unless the model has its own. If there are some and none fits, refuse the best."""
    header, refusals = _header(model, token), []
    for head in [] if has_draft_head(header) else model.draft_heads(token):
        try:
            with_draft_head(header, _header(head, token))
        except GgufError as refusal:
            refusals.append(refusal)
        else:
            return head
    if refusals:
        raise refusals[0]
    return None


def _header(origin: Origin, token: Token, with_weights: bool = False) -> Header:
    stored = json.loads(_stored_header(origin, lambda: origin.read_header(token)).read_bytes())
    parts = origin.download(token) if with_weights else origin.parts
    tensors = {
        name: StoredTensor(**tensor | {"shape": tuple(tensor["shape"]), "part": parts[tensor["part"]]})
        for name, tensor in stored["tensors"].items()
    }
    return Header(origin.name, metadata=stored["metadata"], tensors=tensors)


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
