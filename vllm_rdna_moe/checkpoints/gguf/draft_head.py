"""A draft head (MTP) in a file of its own. It is joined to its model's header, as if the model's file held it.

Such a file has the model's keys and one more layer. Many also copy the model's embedding and head, so that llama.cpp
can load them alone. In vLLM a draft uses its target's, so those copies are not read.
"""

import re
import reprlib
from dataclasses import replace

from .architectures import describe
from .architectures.file import File, of_every_layer
from .header import Header

_COPY = re.compile(r"(?:token_embd|output|output_norm|output_hc_(?:norm|down|up))\.weight")
# They count the file's layers, have an item for each, are about the model's n-grams, or say how far the uploader
# stretched the context, in which a draft follows its target.
_MAY_DIFFER = re.compile(
    r"block_count|nextn_(?:predict_layers|shared_target_tensors)|attention\.(?:compress_ratios|recurrent_layers)"
    r"|ple\..*|embedding_length_per_layer_input|context_length|rope\.scaling\..*"
)


def has_draft_head(model: Header) -> bool:
    return File(model).has_layer(describe(model).config["num_hidden_layers"])


def with_draft_head(model: Header, draft: Header) -> Header:
    """Return the header of both, in which the head takes the place of any that the model has."""
    layers = describe(model).config["num_hidden_layers"]
    architecture = model.metadata["general.architecture"]
    trunk = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(f"blk.{layers}.")}
    head = {name: tensor for name, tensor in draft.tensors.items() if not _COPY.fullmatch(name)}
    file = File(draft)
    if file.architecture != architecture:
        only = f"{model.name} can take only a head of its own, {architecture}"
        raise file.refusal(f"its architecture is {file.architecture!r:.60}, and {only}")
    if head.keys() & trunk.keys() or not any(".nextn." in name for name in head):
        raise file.refusal("it is not a draft head (MTP) alone, and no other draft is served from a GGUF file")
    _require_same_model(model, draft, layers)

    counts = {f"{architecture}.block_count": layers + 1, f"{architecture}.nextn_predict_layers": 1}
    joined = replace(model, metadata=model.metadata | counts, tensors=trunk | head)
    # The model has passed alone, so any fault is the draft's. Keys that only the draft has are judged, and not kept.
    own = {key: value for key, value in draft.metadata.items() if not _may_differ(key, architecture)}
    describe(replace(joined, name=draft.name, metadata=own | joined.metadata))
    return joined


def _may_differ(key: str, architecture: str) -> bool:
    return _MAY_DIFFER.fullmatch(key.removeprefix(f"{architecture}.")) is not None


def _require_same_model(model: Header, draft: Header, layers: int) -> None:
    file, architecture = File(draft), model.metadata["general.architecture"]
    follows = file.count("block_count") - file.count("nextn_predict_layers", most=1)
    pairs: dict[str, tuple[object, object]] = {"the number of layers": (follows, layers)}
    for key, value in draft.metadata.items():
        if key.startswith(f"{architecture}.") and key in model.metadata and not _may_differ(key, architecture):
            pairs[key] = of_every_layer(value), of_every_layer(model.metadata[key])
    for name in filter(_COPY.fullmatch, draft.tensors):
        if name in model.tensors:
            pairs[f"the shape of {name}"] = draft.tensors[name].shape, model.tensors[name].shape
    for what, (its, expected) in pairs.items():
        if its != expected:
            difference = f"{what} is {reprlib.repr(its)}, and not {reprlib.repr(expected)}"
            raise file.refusal(f"it is the draft head of another model than {model.name}: {difference}")
