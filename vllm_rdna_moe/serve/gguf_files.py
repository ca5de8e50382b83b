"""A GGUF model before any server has it: whether it can run, and its download. Reading one needs torch, but no vLLM."""

import json
import os
from dataclasses import dataclass
from typing import Any

from .. import settings
from ..gguf_names import is_gguf, on_the_hub
from . import logs, machine
from .console import UserError, note, progress
from .recipe import Launch

_MEGABYTE = 10**6
_folders: dict[str, str] = {}  # Of the models that were examined.


@dataclass(frozen=True)
class File:
    """A model whose header we understand."""

    folder: str
    """With its config and its tokenizer."""
    model_type: str
    parts: int
    size_bytes: int
    missing_bytes: int
    """Still to be downloaded."""

    def __str__(self) -> str:
        files = f"{self.parts} GGUF files" if self.parts > 1 else "a GGUF file"
        missing = f", of which {_size(self.missing_bytes)} are not downloaded yet" * bool(self.missing_bytes)
        return f"a {self.model_type} model in {files} of {_size(self.size_bytes)}{missing}"


def check_kernels(launch: Launch) -> None:
    if is_gguf(launch.model) and (reason := settings.read({**os.environ, **launch.variables}).gguf_obstacle()):
        raise UserError(f"{launch.model} cannot be served, since a GGUF file runs only on our kernels, and {reason}")


def examine(launch: Launch) -> File:
    """Do as `read` does, in a process of its own."""
    found = machine.isolated(read, launch, variables=launch.variables)
    _folders[launch.model] = found.folder
    return found


def tokenizer_folder(launch: Launch) -> str:
    return _folders.get(launch.model) or examine(launch).folder


def read(launch: Launch) -> File:
    """Judge a model by its header, wherever it is, or raise UserError. It fetches no weights."""
    from ..checkpoints import gguf

    try:
        folder = gguf.folder_for(launch.model, **_source(launch))
        missing = gguf.missing_bytes(launch.model, **_source(launch))
    except gguf.GgufError as error:
        raise UserError(str(error).removeprefix(logs.OURS)) from None
    config = json.loads((folder / "config.json").read_bytes())
    sizes = [part["size"] for part in config["quantization_config"]["parts"]]
    return File(
        folder=str(folder),
        model_type=config["model_type"],
        parts=len(sizes),
        size_bytes=sum(sizes),
        missing_bytes=missing,
    )


def download(launch: Launch) -> None:
    """Fetch a GGUF model's weights, so that its server's time to start need not allow for that. Any other is vLLM's."""
    if on_the_hub(launch.model) and launch.option("--load-format") != "dummy":
        machine.isolated(_download, launch, variables=launch.variables)


def _download(launch: Launch) -> None:
    from ..checkpoints import gguf

    if not (missing := read(launch).missing_bytes):
        return
    note(f"Downloading {launch.model} ({_size(missing)}) ...")
    try:
        with progress() as bar:
            task = bar.add_task("downloading, in MB", total=missing / _MEGABYTE)
            gguf.download(launch.model, on_bytes=lambda count: bar.advance(task, count / _MEGABYTE), **_source(launch))
    except gguf.GgufError as error:
        raise UserError(str(error).removeprefix(logs.OURS)) from None


def _source(launch: Launch) -> dict[str, Any]:
    token = launch.option("--hf-token")
    return {
        "revision": launch.option("--revision"),
        "download_dir": launch.option("--download-dir"),
        "token": None if token in ("true", "false") else token,  # Alone, the flag means the stored one.
    }


def _size(count: int) -> str:
    """In the hub's units."""
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / _MEGABYTE:.1f} MB"
