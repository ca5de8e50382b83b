"""The servers that are measured: fitted for each arm, and for `profile` and `quality` with `probe.Probe` inside."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...plugin import decisions
from ...serve import fitting, gguf_files
from ...serve import server as servers
from ...serve.console import working
from ...serve.recipe import MODEL, Launch, Recipe
from ...serve.server import Server
from .. import store
from .ab.results import Arm

_PROBED = {"SERVE_WORKER_EXTENSION_CLS": "vllm_rdna_moe.measure.server.probe.Probe", "VLLM_SERVER_DEV_MODE": "1"}
CONTEXT = 32768
"""What a measured server is fitted to, unless it needs more. The longest that fits would move from run to run."""


def fit_arms(
    subject: Recipe | str, arguments: Sequence[str], arms: Sequence[Arm], *, context: int, idle: bool = False
) -> tuple[Recipe, dict[str, Recipe]]:
    """Return the fitted recipe, and each arm's by its name. An arm with another model is fitted anew."""
    fit = functools.partial(fitting.fit_here, subject, arguments, context=context, idle=idle, needs_card=True)
    common = fit()
    return common, {arm.name: fit(forced=arm.variables) if MODEL in arm.variables else common for arm in arms}


def launch(recipe: Recipe, arguments: Sequence[str], forced: Mapping[str, str] | None = None) -> Launch:
    return recipe.launch(os.environ, arguments, {**(forced or {}), **_PROBED})


@contextlib.contextmanager
def started(launch: Launch, log: Path, doing: str, seconds: float | None = None) -> Iterator[Server]:
    gguf_files.download(launch)
    log = store.free_name(log)
    log.parent.mkdir(parents=True, exist_ok=True)
    with servers.start(launch, log) as server:
        with working(f"{doing} (its log is {log})") as show:
            server.wait_until_ready(seconds, show)
        yield server


def post(server: Server, path: str, **body: Any) -> Any:
    with server.request(path, body) as response:
        return response.json()


def ask(server: Server, method: str, *arguments: object) -> Any:
    """Call a method of the probe in every worker, and return the first one's answer."""
    answers = post(server, "/collective_rpc", method=f"rdna_moe_{method}", args=list(map(str, arguments)))
    return answers["results"][0]


def complete(server: Server, prompts: list[list[int]], tokens: int, **more: Any) -> list[dict[str, Any]]:
    body = {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return post(server, "/v1/completions", **body, **more)["choices"]


def kernels(server: Server) -> list[str]:
    """Say which of our kernels the server runs, and why any layers were left to vLLM."""
    return decisions.lines(server.outcomes())
