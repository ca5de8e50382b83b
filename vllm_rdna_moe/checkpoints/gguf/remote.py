"""A GGUF model on the Hugging Face hub: which files a name means, their headers by range, and their download."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm
from rich.filesize import decimal

from ...gguf_names import HubName, draft_heads_among, has_suffix, models_among, parts_of, tag_of
from .header import GgufError, Part
from .origin import OnBytes, Token
from .parts import missing

_log = logging.getLogger("vllm.rdna_moe")

_DEFAULT_TAG = "Q4_K_M"  # llama.cpp's.
_FAILURES = (OSError, errors.HTTPError, errors.HFValidationError, RuntimeError)  # The last is Xet's.

_Sizes = dict[str, int]
"""Of a repository's files, by their paths."""
_Chosen = TypeVar("_Chosen")


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit."""

    repository: str
    commit: str
    download_dir: str | None
    token: Token = field(repr=False)

    def fetch(self, part: Part, start: int, end: int) -> bytes:
        """Return some bytes of a file: from the hub's cache if it is there, or else without the rest of it."""
        with _explained(self.repository):
            cached = hub.try_to_load_from_cache(self.repository, part.path, self.download_dir, revision=self.commit)
            if isinstance(cached, str):
                return _as_listed(part, cached).fetch(start, end)
            url = hub.hf_hub_url(self.repository, part.path, revision=self.commit)
            headers = build_hf_headers(token=self.token) | {"Range": f"bytes={start}-{end - 1}"}
            headers["Accept-Encoding"] = "identity"
            with http_stream_backoff(
                "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as response:
                hf_raise_for_status(response)
                skip = start if response.status_code == 200 else 0  # A mirror may send all of it, from its start.
                data = bytearray()
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= skip + end - start:
                        return bytes(data[skip : skip + end - start])
        raise GgufError.at(part.path, f"the hub sent less of it than the {part.size:,} bytes that it lists")

    def draft_heads(self, model: str) -> list[list[Part]]:
        """Return the parts of each, the best first. One that has been downloaded beats any that has not."""
        _, sizes = _look_up(self.repository, self.commit, self.download_dir, self.token, choose=lambda sizes: sizes)
        whole = [path for path in draft_heads_among(sizes, model) if sizes.keys() >= set(parts_of(path))]
        heads = [_parts(self.repository, path, sizes) for path in whole]
        return sorted(heads, key=lambda parts: self.missing_bytes(parts) > 0)

    def missing_bytes(self, parts: Sequence[Part]) -> int:
        with _explained(self.repository):
            return sum(part.size for part in parts if self._download(part, dry_run=True).will_download)

    def download(self, parts: Sequence[Part], on_bytes: OnBytes | None) -> tuple[Part, ...]:
        """Return the files on disk. Of several processes that ask at once, one fetches them."""
        folder = _folder_in_cache(self.repository, self.download_dir)
        with _explained(self.repository), ExitStack() as stack:
            if self.missing_bytes(parts):  # A cache that has them all may be read-only.
                stack.enter_context(FileLock(folder.parent / ".locks" / folder.name / "rdna-moe.lock"))
                self._require_room(self.missing_bytes(parts), folder.parent)
            bar = _bar_that_calls(on_bytes) if on_bytes else None
            return tuple(_as_listed(part, self._download(part, tqdm_class=bar)) for part in parts)

    def _require_room(self, needed: int, folder: Path) -> None:
        """The hub would only warn, and delete all that it has of a file when the disk is full."""
        if needed > (free := shutil.disk_usage(folder).free):
            what = f"its download takes {decimal(needed)} more, and {folder} has {decimal(free)} free"
            raise GgufError.at(self.repository, f"{what}. --download-dir or HF_HOME names another disk")
        if needed:
            _log.info("rdna_moe: downloading %s of %s to %s", decimal(needed), self.repository, folder)

    def _download(self, part: Part, **options: Any) -> Any:
        return hub.hf_hub_download(
            self.repository,
            part.path,
            revision=self.commit,
            cache_dir=self.download_dir,
            token=self.token,
            **options,
        )


def _bar_that_calls(on_bytes: OnBytes) -> type:
    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: int = 1) -> None:
            on_bytes(n)

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without these two, Xet would make a second bar for the network, and every byte would count twice."""

        set_transfer_postfix_str = update_transfer

    return Bar


def _folder_in_cache(repository: str, download_dir: str | None) -> Path:
    return Path(download_dir or constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repository, repo_type="model")


def llama_cpps_cache(repository: str) -> str | None:
    """llama.cpp downloads to the hub's cache, or to one laid out like it. Return that if it has the repository."""
    moved = os.environ.get("LLAMA_CACHE")
    return moved if moved and os.path.isdir(_folder_in_cache(repository, moved)) else None


def find(
    name: HubName, revision: str | None, download_dir: str | None, token: Token, is_draft: bool
) -> tuple[str, list[Part]]:
    """Return the commit and the files that a name means."""
    choose = partial(_choose_draft if is_draft else _choose, name)
    return _look_up(name.repository, revision, download_dir, token, choose)


def _look_up(
    repository: str, revision: str | None, download_dir: str | None, token: Token, choose: Callable[[_Sizes], _Chosen]
) -> tuple[str, _Chosen]:
    """Return the commit, and a choice among its files. What the hub does not give may be in its cache."""
    with _explained(repository):
        try:
            commit, sizes = _listing(repository, revision, token)
            # This notes the revision's commit in the cache, for a later start without the network.
            hub.resolve_revision(repository, revision=revision, cache_dir=download_dir, token=token)
            return commit, choose(sizes)
        except (*_FAILURES, GgufError) as error:
            if not (found := _look_up_in_cache(repository, revision, download_dir, choose)):
                raise
            if not _is_unreachable(error):  # Uploaders withdraw files, and whole repositories.
                _log.warning("rdna_moe: the hub does not offer this model of %s, so its download is used", repository)
            return found


def _listing(repository: str, revision: str | None, token: Token) -> tuple[str, _Sizes]:
    info = hub.model_info(
        repository,
        revision=revision,
        files_metadata=True,
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        token=token,
    )

    def unlisted_size(path: str) -> int:  # Some mirrors list names alone.
        return hub.get_hf_file_metadata(hub.hf_hub_url(repository, path, revision=info.sha), token=token).size or 0

    files = [file for file in info.siblings or () if has_suffix(file.rfilename)]
    return str(info.sha), {file.rfilename: file.size or unlisted_size(file.rfilename) for file in files}


def _look_up_in_cache(
    repository: str, revision: str | None, download_dir: str | None, choose: Callable[[_Sizes], _Chosen]
) -> tuple[str, _Chosen] | None:
    """Without a revision, any commit will do that has the files: the newest may have changed only the README."""
    folder = _folder_in_cache(repository, download_dir)
    reference = folder / "refs" / (revision or constants.DEFAULT_REVISION)
    commit = reference.read_text().strip() if reference.is_file() else revision
    newest_first = sorted(folder.glob("snapshots/*"), key=lambda each: (each.name != commit, -each.stat().st_mtime))
    for snapshot in newest_first:
        if revision is None or snapshot.name == commit:
            files = {
                str(each.relative_to(snapshot)): each.stat().st_size for each in snapshot.rglob("*") if each.is_file()
            }
            with suppress(GgufError):
                return snapshot.name, choose(files)
    return None


def _choose_draft(name: HubName, sizes: _Sizes) -> list[Part]:
    """A repository of nothing but draft heads may name them as models."""
    heads = draft_heads_among(sizes)
    if name.file or not heads:
        return _choose(name, sizes)
    if not (found := _tagged(heads, name.tag) if name.tag else heads):
        what = f"it has no draft head for {name.tag}"
        raise GgufError.at(name.repository, f"{what}. {_choices(name.repository, found, heads)}")
    return _parts(name.repository, found[0], sizes)


def _choose(name: HubName, sizes: _Sizes) -> list[Part]:
    models = models_among(sizes)
    tag = None if (name.tag or "latest").lower() == "latest" else name.tag
    if name.file:
        found = [name.file] if name.file in sizes else []
    else:
        found = models if tag is None and len(models) == 1 else _tagged(models, tag or _DEFAULT_TAG)
    if len(found) != 1:
        wanted = name.file or tag or f"{_DEFAULT_TAG}, which is the default"
        what = f"it has {'several models' if found else 'no model'} for {wanted}"
        choices = _choices(name.repository, found, models) if models else "It holds no GGUF model at all"
        raise GgufError.at(name.repository, f"{what}. {choices}")
    return _parts(name.repository, found[0], sizes)


def _parts(repository: str, path: str, sizes: _Sizes) -> list[Part]:
    paths = parts_of(path)
    if absent := [path for path in paths if path not in sizes]:
        raise missing(f"{repository}/{absent[0]}", len(paths))
    return [Part(path, size=sizes[path], modified=None) for path in paths]


def _tagged(models: list[str], tag: str) -> list[str]:
    """Q4_K_XL finds UD-Q4_K_XL, unless a file has that very tag. Q4_K does not find Q4_K_M, nor F16 BF16."""
    within = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    exact = [path for path in models if (tag_of(path) or "").lower() == tag.lower()]
    return exact or [path for path in models if within.search(path)]


def _choices(repository: str, found: list[str], models: list[str]) -> str:
    """Name each model by its tag, or by its file where the tag would find another too."""
    tags = {path: tag_of(path) for path in found or models}
    names = [f":{tag}" if tag and _tagged(models, tag) == [path] else f"/{path}" for path, tag in tags.items()]
    return f"Write {repository} with one of these endings: {', '.join(names)}"


def _as_listed(part: Part, path: str) -> Part:
    if (found := Part.on_disk(path)).size != part.size:
        what = f"it has {found.size:,} bytes, and the hub lists {part.size:,}"
        raise GgufError.at(os.path.realpath(path), f"{what}. Delete it, and start again")
    return found


def _is_unreachable(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code >= 500 or error.response.status_code == 429
    return isinstance(error, (errors.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError))


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    """The hub's own messages run to many lines, and may hold signed addresses."""
    try:
        yield
    except _FAILURES as error:
        if isinstance(error, errors.GatedRepoError):
            what = "it is gated. Accept its terms on its page, and then set HF_TOKEN or run `hf auth login`"
        elif isinstance(error, errors.RepositoryNotFoundError):
            what = "there is no such folder here, and no such repository on the hub. If it is private, set HF_TOKEN"
        elif isinstance(error, errors.RevisionNotFoundError):
            what = "it has no such revision"
        elif isinstance(error, errors.HFValidationError):
            what = "that is no name of a repository"
        elif _is_unreachable(error):
            why = "HF_HUB_OFFLINE is set" if constants.is_offline_mode() else "the hub cannot be reached"
            what = f"the model's files have not all been downloaded, and {why}"
        elif isinstance(error, errors.HfHubHTTPError):
            what = f"the hub answered with status {error.response.status_code}"
        else:
            what = f"its download failed ({getattr(error, 'strerror', None) or type(error).__name__})"
        raise GgufError.at(repository, what) from None
