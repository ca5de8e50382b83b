"""Write the files in data/ again. The stored ones are from llama.cpp's build 9222, as conda-forge packages it.

    python -m tests.gguf_files.make [NAME]... [--llama-cpp FOLDER]

A NAME is an architecture, or "vocabularies". Git keeps every version of a file, so make only those that must change.
"""

import json
import math
import re
import tempfile
from pathlib import Path
from typing import Annotated

import gguf
import numpy as np
import torch
import typer

from tools.llama_cpp import convert, programs, tensors
from tools.llama_cpp.programs import LlamaCpp

from . import FOLDER, NAMES, UNKNOWN_TO_LLAMA_CPP, path, vocabulary_path
from .models import MODELS, VOCABULARY, Model, random_state
from .vocabularies import CHATS, TEXTS, VOCABULARIES

_LARGER_VOCABULARY = 720
_SCORED = "The router picks 2 of 4 experts, and then Zürich's quick fox jumps over the lazy dog again."
_SCORED_TOKENS = 56  # Past the sliding windows.


def make_model(llama: LlamaCpp, name: str, scratch: Path) -> None:
    model = MODELS[name]
    tokenizer = VOCABULARIES[model.pre].write(scratch / "tokenizer", VOCABULARY)
    described = (f"Tiny {name}", model.full_config(), random_state(model.in_transformers()), tokenizer, model.pre)
    target = FOLDER / f"{name}.gguf"
    if name == UNKNOWN_TO_LLAMA_CPP:
        writer = convert.describe(target, *described)
        _add_quantised(llama, writer, model, tensors.converted(described[2], described[1]))
        convert.finish(writer, gguf.LlamaFileType[f"MOSTLY_{model.mix}"])
        return

    source, text = scratch / f"{name}.gguf", scratch / "texts.txt"
    convert.convert(source, *described)
    text.write_text(" ".join(TEXTS[:11]))
    importance = llama.importance(source, text, context=64) if model.importance else None
    llama.quantise(source, target, model.mix, model.types, importance)
    if model.parts > 1:
        each = math.ceil(len(gguf.GGUFReader(target).tensors) / model.parts)
        llama.run("gguf-split", "--split", "--split-max-tensors", each, target, FOLDER / name)
        target.unlink()

    tokens, logits = (each[:_SCORED_TOKENS] for each in llama.logits(path(name), _SCORED))
    np.savez_compressed(
        FOLDER / f"{name}.npz", tokens=tokens, logprobs=torch.tensor(logits).log_softmax(-1).half().numpy()
    )
    with llama.prompts(path(name)) as render:
        _save_answers(llama, name, path(name), model.pre, prompts=[(chat, render(chat)) for chat in CHATS])


def make_vocabulary(llama: LlamaCpp, pre: str, scratch: Path) -> None:
    vocabulary, target = VOCABULARIES[pre], vocabulary_path(pre)
    writer = gguf.GGUFWriter(target, vocabulary.architecture)
    convert.add_vocabulary(writer, vocabulary.write(scratch / "tokenizer", _LARGER_VOCABULARY), pre, _LARGER_VOCABULARY)
    convert.finish(writer, gguf.LlamaFileType.ALL_F32)
    _save_answers(llama, target.stem, target, pre)


def _add_quantised(llama: LlamaCpp, writer: gguf.GGUFWriter, model: Model, stored: dict[str, torch.Tensor]) -> None:
    for name, tensor in stored.items():
        values = tensor.squeeze(0).contiguous().numpy()  # As llama-quantize stores a single row.
        chosen = next(kind for pattern, kind in model.types.items() if re.search(pattern, name))
        kind = gguf.GGMLQuantizationType[chosen.upper()]
        writer.add_tensor(name, llama.quantise_rows(values, kind), raw_dtype=kind)


def _save_answers(llama: LlamaCpp, name: str, file: Path, pre: str, **more: list) -> None:
    answers = {"token_ids": [(text, llama.token_ids(file, text)) for text in VOCABULARIES[pre].texts()]} | more
    lists = (f'"{key}": [\n' + ",\n".join(map(json.dumps, cases)) + "\n]" for key, cases in answers.items())
    (FOLDER / f"{name}.json").write_text("{" + ",\n".join(lists) + "}\n")


def main(names: Annotated[list[str] | None, typer.Argument()] = None, llama_cpp: programs.Folder = None) -> None:
    known = [*NAMES, "vocabularies"]
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    llama = LlamaCpp(llama_cpp)
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or known:
            print(f"Writing {name}", flush=True)
            if name in MODELS:
                make_model(llama, name, Path(scratch))
            else:
                for pre in VOCABULARIES:
                    make_vocabulary(llama, pre, Path(scratch))


if __name__ == "__main__":
    typer.run(main)
