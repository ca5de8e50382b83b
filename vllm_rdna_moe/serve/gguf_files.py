"""A GGUF model before any server has it: whether it can run, and its download. Reading one needs torch, but no vLLM."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import settings
from ..gguf_names import Draft, is_gguf, on_the_hub
from . import flags, logs, machine
from .console import UserError, note, progress
from .recipe import Launch

_MEGABYTE = 10**6
_tokenizers: dict[str, str] = {}  # Of the models that were examined.


@dataclass(frozen=True)
class File:
    """A model whose header we understand."""

    folder: str
    """With its config."""
    tokenizer_folder: str
    model_type: str
    parts: int
    draft_head: str | None
    """The file of its draft head, if drafts are asked for and that is another. It counts in the sizes."""
    size_bytes: int
    missing_bytes: int
    """Still to be downloaded."""

    def __str__(self) -> str:
        files = f"{self.parts} GGUF files" if self.parts > 1 else "a GGUF file"
        missing = f", of which {_size(self.missing_bytes)} are not downloaded yet" * bool(self.missing_bytes)
        head = f" with the draft head {self.draft_head}" if self.draft_head else ""
        return f"a {self.model_type} model in {files} of {_size(self.size_bytes)}{head}{missing}"


def check_kernels(launch: Launch) -> None:
    if is_gguf(launch.model) and (reason := settings.read({**os.environ, **launch.variables}).gguf_obstacle()):
        raise UserError(f"{launch.model} cannot be served, since a GGUF file runs only on our kernels, and {reason}")


def examine(launch: Launch) -> File:
    """Do as `read` does, in a process of its own."""
    found = machine.isolated(read, launch, variables=launch.variables)
    _tokenizers[launch.model] = found.tokenizer_folder
    return found


def tokenizer_folder(launch: Launch) -> str:
    return _tokenizers.get(launch.model) or examine(launch).tokenizer_folder


def read(launch: Launch) -> File:
    """Judge a model by its header, wherever it is, or raise UserError. It fetches no weights."""
    from ..checkpoints import gguf

    with _for_the_user(launch):
        folder = _folder(launch, draft=None)
    if draft := _draft_of(launch):
        with _for_the_user(launch, advice=f" {flags.NO_DRAFTS} serves the model without a draft head."):
            folder = _folder(launch, draft)
    config = _config(folder)
    stored = config["quantization_config"]
    with _for_the_user(launch):
        missing = gguf.missing_bytes(stored, _token(launch))
    head = stored.get("draft", {})
    return File(
        folder=str(folder),
        tokenizer_folder=str(gguf.tokenizer_for(folder)),
        model_type=config["model_type"],
        parts=len(stored["parts"]),
        draft_head=_as_given(head["name"], launch) if head else None,
        size_bytes=sum(part["size"] for part in (*stored["parts"], *head.get("parts", ()))),
        missing_bytes=missing,
    )


def draft_head_beside(launch: Launch) -> str | None:
    """Return the file that drafts would take their head from. Raise UserError if there are only unusable ones."""
    with _for_the_user(launch):
        name: str | None = _config(_folder(launch, Draft()))["quantization_config"].get("draft", {}).get("name")
    return name and _as_given(name, launch)


def download(launch: Launch) -> None:
    """Fetch a GGUF model's weights, so that its server's time to start need not allow for that. Any other is vLLM's."""
    if not is_gguf(launch.model) or launch.option("--load-format") == "dummy":
        return
    draft = _draft_of(launch)
    if on_the_hub(launch.model) or (draft and draft.name and on_the_hub(draft.name)):
        machine.isolated(_download, launch, variables=launch.variables)


def _download(launch: Launch) -> None:
    from ..checkpoints import gguf

    file = read(launch)
    if not file.missing_bytes:
        return
    head = f" with the draft head {file.draft_head}" if file.draft_head else ""
    note(f"Downloading {launch.model}{head} ({_size(file.missing_bytes)}) ...")
    with _for_the_user(launch), progress() as bar:
        task = bar.add_task("downloading, in MB", total=file.missing_bytes / _MEGABYTE)
        stored = _config(Path(file.folder))["quantization_config"]
        gguf.download(stored, _token(launch), on_bytes=lambda count: bar.advance(task, count / _MEGABYTE))


def _draft_of(launch: Launch) -> Draft | None:
    return Draft.asked_by(launch.speculation, launch.model)


def _folder(launch: Launch, draft: Draft | None) -> Path:
    from ..checkpoints import gguf

    return gguf.folder_for(
        launch.model,
        revision=launch.option("--revision"),
        download_dir=launch.option("--download-dir"),
        token=_token(launch),
        draft=draft,
    )


def _config(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_bytes())


def _token(launch: Launch) -> str | None:
    token = launch.option("--hf-token")
    return None if token in ("true", "false") else token  # Alone, the flag means the stored one.


@contextmanager
def _for_the_user(launch: Launch, advice: str = "") -> Iterator[None]:
    from ..checkpoints.gguf import GgufError

    try:
        yield
    except GgufError as error:
        where, colon, what = str(error).removeprefix(logs.OURS).partition(": ")
        raise UserError(_as_given(where, launch) + colon + what + advice) from None


def _as_given(name: str, launch: Launch) -> str:
    """Reports get shared, so the files of a model that was named by a relative path are named so too."""
    is_relative = not os.path.isabs(launch.model) and not on_the_hub(launch.model)
    return os.path.relpath(name) if is_relative and os.path.isabs(name) else name


def _size(count: int) -> str:
    """In the hub's units."""
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / _MEGABYTE:.1f} MB"
