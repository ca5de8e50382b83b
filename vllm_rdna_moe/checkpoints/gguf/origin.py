"""Where a model's files are, on disk or on the hub. It is written into config.json, so that any process finds them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...gguf_names import on_the_hub
from .header import Header, Part, printable
from .parts import draft_heads_beside, joined, on_disk

if TYPE_CHECKING:
    from .remote import Snapshot

Name = str | os.PathLike[str]
OnBytes = Callable[[int], None]
"""Is told of each piece of a download, in place of the hub's progress bars."""
Token = str | bool | None
"""As huggingface_hub takes it. None: the one that the user has logged in with, if any. It is never stored."""


@dataclass(frozen=True)
class Origin:
    name: str
    """As the user gave it. A draft head that we chose has its file's."""
    parts: tuple[Part, ...]
    repository: str | None = None
    commit: str | None = None
    download_dir: str | None = None

    @classmethod
    def find(
        cls, name: Name, revision: str | None, download_dir: str | None, token: Token, is_draft: bool = False
    ) -> "Origin":
        if (on_hub := on_the_hub(name)) is None:
            return cls(os.fspath(name), tuple(on_disk(Path(os.path.expanduser(name)))))
        from . import remote  # Importing huggingface_hub is slow.

        download_dir = download_dir or remote.llama_cpps_cache(on_hub.repository)
        download_dir = os.path.abspath(os.path.expanduser(download_dir)) if download_dir else None
        commit, parts = remote.find(
            on_hub, revision=revision, download_dir=download_dir, token=token, is_draft=is_draft
        )
        origin = cls(
            os.fspath(name), tuple(parts), repository=on_hub.repository, commit=commit, download_dir=download_dir
        )
        return origin._of_draft(parts) if is_draft else origin

    def draft_heads(self, token: Token) -> list["Origin"]:
        """Return the files in the same repository, or nearby on disk, that are named as draft heads, the best first."""
        snapshot, model = self._snapshot(token), self.parts[0].path
        found = snapshot.draft_heads(model) if snapshot else draft_heads_beside(model)
        return [self._of_draft(parts) for parts in found]

    def _of_draft(self, parts: list[Part]) -> "Origin":
        return replace(self, name=printable(os.path.join(self.repository or "", parts[0].path)), parts=tuple(parts))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Origin":
        return cls(
            name=stored["name"],
            parts=tuple(Part(**part) for part in stored["parts"]),
            repository=stored["repository"],
            commit=stored["commit"],
            download_dir=stored["download_dir"],
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def read_header(self, token: Token) -> Header:
        snapshot = self._snapshot(token)
        return joined(self.name, self.parts, snapshot.fetch if snapshot else Part.fetch)

    def missing_bytes(self, token: Token) -> int:
        return snapshot.missing_bytes(self.parts) if (snapshot := self._snapshot(token)) else 0

    def download(self, token: Token, on_bytes: OnBytes | None = None) -> tuple[Part, ...]:
        """Return the parts as they are on disk."""
        return snapshot.download(self.parts, on_bytes) if (snapshot := self._snapshot(token)) else self.parts

    def _snapshot(self, token: Token) -> "Snapshot | None":
        if self.repository is None or self.commit is None:
            return None
        from .remote import Snapshot

        return Snapshot(self.repository, commit=self.commit, download_dir=self.download_dir, token=token)
