"""Starting `vllm serve`, and talking to it or to any other OpenAI-compatible server."""

import contextlib
import errno
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import requests

from .. import settings
from ..gguf_names import is_gguf
from ..plugin import decisions
from ..plugin.decisions import Decision, Outcome
from ..plugin.rdna2 import radeon
from . import demo_model, fitting, gguf_files, logs, names, redaction
from .console import UserError, note
from .processes import child, interrupt_on_termination
from .recipe import Launch

_HOST = "127.0.0.1"
_PORT = "8000"  # vLLM's default.
_POLL_SECONDS = 0.1
_LOG_SECONDS = 1
_CONNECT_SECONDS = 10
# A first start downloads and compiles, and a first request may compile too. vLLM would allow 600 s and 300 s.
_PATIENCE = {"VLLM_ENGINE_READY_TIMEOUT_S": "86400", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "3600"}
# These would keep our own client from reaching a private server.
_ACCESS = ("--host", "--port", "--uds", "--api-key", "--ssl-keyfile", "--ssl-certfile")


class ServerError(UserError):
    """The server did not start, died or refused a request."""


def vllm_program() -> str:
    """Find `vllm` beside this command first, where the plugin is installed even if the environment is not activated."""
    beside = (os.path.dirname(os.path.realpath(sys.argv[0])), sysconfig.get_path("scripts"))
    program = shutil.which("vllm", path=os.pathsep.join([*beside, *os.get_exec_path()]))
    if program is None:
        raise UserError("there is no `vllm` command: install vllm-rdna-moe into the environment that has vLLM")
    return program


def serve_command(launch: Launch) -> list[str]:
    """Return the command line, having made the demo's model if that is the one asked for."""
    return [vllm_program(), "serve", demo_model.provide(launch.model), *launch.arguments]


def fitted_launch(name: str, arguments: Sequence[str], starts: bool) -> Launch:
    """Work out what `rdna-moe serve` runs. If it `starts`, first refuse what would stop it, quickest check first."""
    subject = names.identify(name)
    if starts:
        written = fitting.as_recipe(subject).launch(os.environ, arguments)
        names.check_model(written.model)
        _check_address(written)
    return fitting.fit_here(subject, arguments, needs_card=starts).launch(os.environ, arguments)


def _check_address(launch: Launch) -> None:
    port = launch.option("--port") or _PORT
    if not port.isdecimal() or int(port) > 65535:
        raise UserError("--port takes a number up to 65535")
    if not launch.option("--uds") and launch.option("--headless") != "true":
        free_port(int(port), launch.option("--host") or "")


def as_shell(launch: Launch) -> str:
    """Spell a launch as shell commands, with only the values that may be shown."""
    exports = [f"export {name}={shlex.quote(value)}" for name, value in redaction.variables(launch.variables).items()]
    model = redaction.address(demo_model.locate(launch.model))
    return "\n".join([*exports, shlex.join(["vllm", "serve", model, *redaction.arguments(launch.arguments)])])


def become(launch: Launch) -> NoReturn:
    """Replace this process with the server."""
    interrupt_on_termination()  # A download that is cut off then leaves no part of a file behind.
    gguf_files.download(launch)
    command = serve_command(launch)
    downloads = "" if is_gguf(launch.model) else "downloads the model and "
    note(f"rdna-moe: starting vLLM. A first start {downloads}compiles kernels, which takes many minutes.")
    redaction.filter_output()  # vLLM prints its arguments.
    os.execve(command[0], command, {**_PATIENCE, **radeon.runtime_defaults(), **os.environ, **launch.variables})


@dataclass(frozen=True)
class Endpoint:
    """A server that answers at `url`/v1."""

    url: str
    environment: Mapping[str, str]
    """For its clients, which send any OPENAI_API_KEY."""

    def check_alive(self) -> None:
        """Raise ServerError if the server is known to be gone, which only a request tells of one that is not ours."""

    def models(self) -> list[dict[str, Any]]:
        """List what is served. Each has an `id`, and vLLM adds `root` and `max_model_len`."""
        with self.request("/v1/models") as response:
            listed = response.json()
        if not isinstance(listed, dict) or not listed.get("data"):
            raise ServerError(f"{self.url}/v1/models lists no model")
        return listed["data"]

    def model(self) -> dict[str, Any]:
        return self.models()[0]

    @contextlib.contextmanager
    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Iterator[requests.Response]:
        """GET, or POST `body`. A failure, also while the answer streams, is a ServerError."""
        try:
            with self._send(path, body, timeout=None) as response:
                if not response.ok:
                    advice = "; put its key in OPENAI_API_KEY" if response.status_code == 401 else ""
                    said = redaction.text(response.text)[:300]  # Cut first, half a key could survive.
                    raise ServerError(f"{self.url} answered {path} with {said}{advice}")
                yield response
        except requests.JSONDecodeError:
            raise ServerError(f"{self.url} answered {path} with something that is not JSON") from None
        except requests.RequestException:
            raise ServerError(self._silence()) from None

    def _silence(self) -> str:
        return f"no server answers at {self.url}"

    def _send(self, path: str, body: Mapping[str, Any] | None, timeout: float | None) -> requests.Response:
        key = self.environment.get("OPENAI_API_KEY")
        return requests.request(
            "GET" if body is None else "POST",
            self.url + path,
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            stream=True,
            timeout=(_CONNECT_SECONDS, timeout),
            proxies={"no_proxy": self.environment["no_proxy"]},
        )


@dataclass(frozen=True)
class Server(Endpoint):
    """A `vllm serve` that we started."""

    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def outcomes(self) -> list[Outcome]:
        """Return what came of each kernel family in each worker, once the server is ready."""
        return decisions.read(self.environment[decisions.FOLDER])

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise ServerError(f"the server exited with status {self.process.returncode}: {logs.failure_in(self.log)}")
        if logs.fatal(self.output()):
            raise ServerError(logs.failure_in(self.log))

    def wait_until_ready(self, seconds: float | None = None, show: Callable[[str], None] = lambda _: None) -> None:
        """Wait for as long as the server lives, or for `seconds`, and keep `show` told of what it is doing."""
        began = shown = time.monotonic()
        while seconds is None or time.monotonic() - began < seconds:
            self.check_alive()
            with contextlib.suppress(requests.RequestException):
                if self._send("/health", None, timeout=5).ok:
                    return
            if time.monotonic() - shown > _LOG_SECONDS:
                quiet = (time.time() - self.log.stat().st_mtime) // 60
                show(logs.stage(self.output()) + (f"; nothing new in {self.log} for {quiet:.0f} min" * (quiet >= 5)))
                shown = time.monotonic()
            time.sleep(_POLL_SECONDS)
        doing = logs.stage(self.output())
        raise ServerError(f"the server was not ready after {seconds:g} s, and was still {doing} (see {self.log})")

    def _silence(self) -> str:
        return f"the server stopped answering: {logs.failure_in(self.log)}"


def _direct(environment: Mapping[str, str]) -> dict[str, str]:
    """Keep a proxy out of the way of loopback, and usage statistics at home."""
    bypassed = environment.get("no_proxy") or environment.get("NO_PROXY", "")
    return {**environment, "VLLM_NO_USAGE_STATS": "1", "no_proxy": f"{_HOST},localhost,{bypassed}"}


def running(url: str) -> Endpoint:
    """Name a server that somebody else started."""
    return Endpoint(url, _direct(os.environ))


def free_port(port: int = 0, host: str = _HOST) -> int:
    """Return this port, or any for 0. Were it taken, we would mistake its holder for our server."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As vLLM does.
            probe.bind((host, port))
            return probe.getsockname()[1]
    except OSError as error:
        advice = "stop the program that holds it, or choose another --port"
        if error.errno != errno.EADDRINUSE:
            advice = "check --host and --port"
        raise UserError(f"cannot listen on port {port}: {str(error.strerror).lower()}; {advice}") from None


@contextlib.contextmanager
def start(launch: Launch, log: Path, port: int = 0) -> Iterator[Server]:
    """Start a server on a loopback port, without waiting for it, and stop it on leaving."""
    command = serve_command(launch.without(*_ACCESS))
    loopback = {"VLLM_HOST_IP": _HOST, "GLOO_SOCKET_IFNAME": "lo"}
    environment = _direct({**_PATIENCE, **radeon.runtime_defaults(), **loopback, **os.environ, **launch.variables})
    environment.pop("VLLM_API_KEY", None)
    if environment.get("VLLM_LOGGING_LEVEL", "").upper() != "DEBUG":
        environment["VLLM_LOGGING_LEVEL"] = "INFO"  # The stages of a start are read from vLLM's own lines.
    port = free_port(port)
    with tempfile.TemporaryDirectory(prefix="rdna-moe-") as records:
        environment[decisions.FOLDER] = records
        with child([*command, "--host", _HOST, "--port", str(port)], environment, log) as process:
            yield Server(f"http://{_HOST}:{port}", environment, process, log)


def confirm_kernels(server: Server) -> str:
    """Describe a ready server's kernels, a line for each family, or raise ServerError if they are not as asked."""
    try:
        return describe_kernels(server.outcomes(), settings.read(server.environment))
    except ServerError as error:
        raise ServerError(f"{error} (see {server.log})") from None


def describe_kernels(outcomes: Sequence[Outcome], asked: settings.Settings) -> str:
    allowed = asked.kernels_on("rdna2")  # No card has more by default.
    by_family = {name: [each for each in outcomes if each.family == name] for name in settings.KERNEL_FAMILIES}
    lines = {name: _family_line(name, own) for name, own in by_family.items() if own}
    taken = {each.family for each in outcomes if each.taken}
    for family in taken - allowed:
        raise ServerError(f"vLLM's own {family} kernels were asked for, but the server reports {lines[family]}")
    if not allowed:
        return "vLLM's own: the model loaded, and the plugin took no layer"
    if not taken or (asked.enabled and "experts" in allowed - taken):
        reasons = (_first_reason(own) for own in by_family.values())
        cause = next(filter(None, reasons), "it gives no reason; run `rdna-moe doctor`")
        raise ServerError(f"the server runs no {'expert ' * bool(taken)}layer on our kernels: {cause}")
    for family in (asked.kernels or frozenset()) - lines.keys():
        raise ServerError(f"our {family} kernels were asked for, but the server never mentions them")
    for outcome in by_family["experts"]:
        _confirm_experts(outcome.taken, asked, lines["experts"])
    return "\n".join(lines.values())


def _family_line(family: str, outcomes: Sequence[Outcome]) -> str:
    if summaries := [each.summary for each in outcomes if each.taken]:
        return "; ".join(dict.fromkeys(summaries))
    if reason := _first_reason(outcomes):
        return f"{family} on vLLM's own: {reason}"
    return f"{family}: the model has no layer for our kernels"


def _first_reason(outcomes: Sequence[Outcome]) -> str | None:
    reasons = [each.reason for each in outcomes] + [layer.reason for each in outcomes for layer in each.left]
    return next(filter(None, reasons), None)


def _confirm_experts(layers: Sequence[Decision], asked: settings.Settings, described: str) -> None:
    epilogue = "fp32" if asked.fp32_accum else "CAS"
    if any(layer.details["epilogue"] != epilogue for layer in layers):
        raise ServerError(f"the {epilogue} epilogue was asked for, but the server reports {described}")
    # The converse is no fault: a W4A8 checkpoint turns int8 activations on by itself.
    if asked.int8_activations and layers and all(layer.details["weights"] != "W4A8" for layer in layers):
        raise ServerError(f"W4A8 was asked for, but the server reports {described}")
