"""A stand-in for the Hugging Face hub on loopback, which notes every byte of a file that it sends."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache = Path(cache)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # By repository and by a branch's name or a commit: the commit, and its files.
        self.tokens = {}  # Of the private repositories.
        self.requests = []
        self.sent = []  # A file's name, a start and an end.
        self.takes_ranges = True
        self.lists_sizes = True
        self.is_down = False
        self.storage = None  # Another of these, to which it redirects for files, as the real one does to its CDN.
        self.authorisations = set()

    @property
    def environment(self):
        """For another process."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "HF_TOKEN_PATH": str(self.cache / "no-token"),
        }

    @property
    def bytes_sent(self):
        return sum(end - start for _, start, end in self.sent)

    def publish(self, repository, files, branch="main", token=None):
        """Make a commit of `files`, whose values are bytes or paths, and return it."""
        files = {name: data if isinstance(data, bytes) else Path(data).read_bytes() for name, data in files.items()}
        commit = hashlib.sha1(f"{self.url} {len(self.revisions)}".encode()).hexdigest()
        self.revisions[repository, branch] = self.revisions[repository, commit] = commit, files
        self.tokens[repository] = token
        return commit


@contextmanager
def serving(cache):
    with Hub(cache) as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def running(cache):
    """Yield a hub, which this process's huggingface_hub asks in place of the real one, with `cache` as its cache."""
    from huggingface_hub import constants, hf_api

    with serving(cache) as hub:
        redirected = mock.patch.multiple(
            constants,
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(cache),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        )
        with redirected, mock.patch.object(hf_api.api, "endpoint", hub.url):
            yield hub


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(f"{self.command} {path}")
        hub.authorisations.add(self.headers["Authorization"])
        if hub.is_down:
            return None  # The connection closes with no answer.
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        found = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repository, revision, name = found.groups() if found else (None, None, None)
        token = hub.tokens.get(repository)
        if repository not in hub.tokens or (token and self.headers["Authorization"] != f"Bearer {token}"):
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if (repository, revision or "main") not in hub.revisions:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository, revision or "main"]
        if listing:
            siblings = [
                {"rfilename": name, "size": len(data) if hub.lists_sizes else None} for name, data in files.items()
            ]
            return self._answer(200, {}, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode())
        if name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._send_file(name, files[name], commit)

    do_HEAD = do_GET

    def _send_file(self, name, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if storage := self.server.storage:
            linked = {"X-Repo-Commit": commit, "X-Linked-ETag": headers["ETag"], "X-Linked-Size": len(data)}
            return self._answer(302, linked | {"Location": f"{storage.url}{self.path}?Signature=madeUp"})
        status, start, end = 200, 0, len(data)
        if self.server.takes_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            status, start, end = 206, int(asked[1]), min(int(asked[2] or end) + 1, end)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        if self.command == "GET":
            self.server.sent.append((name, start, end))
        return self._answer(status, headers, data[start:end])

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may stop once it has what it needs.
                self.wfile.write(body)
