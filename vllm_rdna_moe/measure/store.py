"""The files that commands save: one store for their JSON, and the rule that no file of anybody else's is replaced.

A file counts as ours only if its contents say so. A file that the user names is refused if it is not ours. A file whose
name we choose, such as a plot or a log, takes the next name that is free.
"""

import contextlib
import hashlib
import itertools
import json
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from ..gguf_names import parts_of
from ..serve import machine
from ..serve.console import UserError

Contents = TypeVar("Contents")
Document = dict[str, Any]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_LARGEST_BYTES = 64 << 20  # Far more than any file of ours. A larger one is not read to find out whose it is.
_WEIGHTS = (".gguf", ".safetensors", ".bin")


def software() -> dict[str, str]:
    installed = machine.versions()
    return {name: version for name in ("vllm-rdna-moe", "torch", "triton", "vllm") if (version := installed[name])}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def model_files(model: str) -> str:
    """Return a hash of the names, sizes and times of a local model's files, or "" for a model on the hub.

    Quantising again often writes over the same file. A result that is saved beside it is no part of it.
    """
    if os.path.isdir(model):
        files = [
            path for path in Path(model).iterdir() if path.suffix.lower() in _WEIGHTS or path.name == "config.json"
        ]
    else:
        files = [Path(part) for part in parts_of(model)]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files) if path.is_file()]
    return digest(stamps) if stamps else ""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Format(Generic[Contents]):
    """One command's JSON: named, versioned and checked field by field. Every later release must open every version."""

    command: str
    version: int
    contents: type[Contents]
    name_field: str = "format"
    indent: int | None = 1
    migrate: Callable[[Path, Document], Document] = lambda _, document: document
    """Brings a document of any earlier version up to date."""
    annotate: Callable[[Contents, Document], None] = lambda *_: None
    """Adds figures for other readers, which `load` ignores."""

    @property
    def name(self) -> str:
        return f"rdna-moe {self.command}"

    def document(self, contents: Contents) -> Document:
        document = TypeAdapter(self.contents).dump_python(contents)
        self.annotate(contents, document)
        return {self.name_field: self.name, "version": self.version, **document}

    def text(self, contents: Contents) -> str:
        return json.dumps(self.document(contents), indent=self.indent, allow_nan=False)

    def save(self, contents: Contents, path: Path) -> None:
        write(path, f"{self.text(contents)}\n".encode(), self.wrote)

    def wrote(self, data: bytes) -> bool:
        with contextlib.suppress(ValueError):
            return self._names_us(json.loads(data))
        return False

    def load(self, path: Path) -> Contents:
        """Raises UserError, naming the cause, for a file that this release cannot read."""
        try:
            found = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not JSON: {error}") from None
        if not self._names_us(found):
            raise UserError(f"{path} was not written by {self.name}")
        if found.get("version") not in range(1, self.version + 1):
            raise UserError(
                f"{path} has format version {found.get('version')}, but this release reads up to {self.version}: "
                "upgrade vllm-rdna-moe"
            )
        return validated(path, self.contents, self.migrate(path, found))

    def _names_us(self, found: object) -> bool:
        return isinstance(found, dict) and found.get(self.name_field) == self.name


def validated(path: Path, kind: type[Contents], document: Document) -> Contents:
    """Raises UserError, naming the first field that is damaged."""
    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        raise UserError(f"{path} is damaged{f' at {field}' if field else ''}: {first['msg']}") from None


def free_name(path: Path, ours: Callable[[bytes], bool] = lambda _: False) -> Path:
    """Return the first of `run.log`, `run-2.log` and so on that can be written without loss."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if _replaceable(each, ours))


def check_replaceable(path: Path, ours: Callable[[bytes], bool]) -> None:
    if not _replaceable(path, ours):
        raise FileExistsError(f"{path} exists, and is not as this command wrote it: name another file, or remove it")


def _replaceable(path: Path, ours: Callable[[bytes], bool]) -> bool:
    if not os.path.lexists(path):
        return True
    if not path.is_file() or path.stat().st_size > _LARGEST_BYTES or not os.access(path, os.R_OK | os.W_OK):
        return False
    data = path.read_bytes()
    return not data or ours(data)


def write(path: Path, data: bytes, ours: Callable[[bytes], bool]) -> None:
    """Write a file in one step, so that it is whole whenever a run is cut off."""
    check_replaceable(path, ours)
    path = path.resolve()  # A link stays a link.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".rdna-moe-{secrets.token_hex(8)}.part")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_markdown(path: Path, text: str) -> None:
    """End the file with its checksum. Once a user has added notes to it, it is theirs."""
    data = f"{text.rstrip()}\n\n".encode(errors="backslashreplace")
    write(path, data + _seal(data), is_our_markdown)


def is_our_markdown(data: bytes) -> bool:
    return data.endswith(_seal(data[: -len(_seal(b""))]))


def _seal(data: bytes) -> bytes:
    return f"<!-- Written by rdna-moe: {hashlib.sha256(data).hexdigest()[:16]} -->\n".encode()
