"""Run llama.cpp's programs, on one thread of the CPU."""

import contextlib
import ctypes
import json
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import gguf
import numpy as np
import requests
import typer

Folder = Annotated[Path | None, typer.Option("--llama-cpp", help="The folder of llama.cpp's programs. Default: PATH.")]
_ON_CPU = ("--threads", "1", "--device", "none")
_START_SECONDS = 300


class LlamaCpp:
    def __init__(self, folder: Path | None) -> None:
        if (found := shutil.which("llama-quantize", path=folder)) is None:
            raise typer.BadParameter(f"llama-quantize is not in {folder or 'PATH'}", param_hint="--llama-cpp")
        self.folder = Path(found).resolve().parent

    def run(self, program: str, *arguments: object, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        command = [str(self.folder / f"llama-{program}"), *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
        return done

    def version(self) -> str:
        return self.run("perplexity", "--version").stderr.partition("version: ")[2].splitlines()[0]

    def importance(self, model: Path, text: Path, context: int) -> Path:
        """Return the importance matrix of `model` on `text`, made beside it."""
        output = model.with_suffix(".imatrix.gguf")
        shutil.copy(text, model.with_suffix(".txt"))  # The names of both end up in the quantised file.
        options = ("-f", model.with_suffix(".txt").name, "-o", output.name, "-c", context, "-b", context, "--no-ppl")
        self.run("imatrix", "-m", model.name, *options, *_ON_CPU, cwd=model.parent)
        return output

    def quantise(
        self, source: Path, target: Path, mix: str, types: Mapping[str, str] = {}, importance: Path | None = None
    ) -> None:
        """`mix` is a name such as Q4_K_M. `types` overrides it for the tensors whose names a pattern is found in."""
        options = ["--imatrix", importance.name] if importance else []
        for pattern, name in types.items():
            whole = {"^token_embd": "--token-embedding-type", "^output": "--output-tensor-type"}.get(pattern)
            options += [whole, name] if whole else ["--tensor-type", f"{pattern}={name}"]
        unfinished = target.resolve().with_suffix(".partial")
        self.run("quantize", *options, source.resolve(), unfinished, mix, 1, cwd=(importance or source).parent)
        unfinished.replace(target)

    def quantise_rows(self, values: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
        """Return the bytes that llama-quantize would store, for an architecture that it does not know."""
        libraries = [*self.folder.glob("libggml-base.*"), *self.folder.glob("../lib/libggml-base.*")]
        function = ctypes.CDLL(str(libraries[0])).ggml_quantize_chunk
        function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
        values, width = np.ascontiguousarray(values, np.float32), values.shape[-1]
        blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        importance = np.ones(width, np.float32)
        function(kind, values.ctypes.data, blocks.ctypes.data, 0, values.size // width, width, importance.ctypes.data)
        return blocks

    def logits(self, model: Path, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens of `text`, and the logits of what follows each."""
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "results.gguf")
            self.run("results", "-m", model, "-p", text, "-o", output, "-c", 512, "--flash-attn", "off", *_ON_CPU)
            found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
        return found["tokens"], found["logits"].reshape(len(found["tokens"]), -1)

    def token_ids(self, model: Path, text: str) -> list[int]:
        """Special tokens in the text count as such, and the file says whether a first token is added."""
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(text.encode())
            return json.loads(self.run("tokenize", "-m", model, "-f", file.name, "--ids", "--no-escape").stdout)

    def perplexity(self, model: Path, text: Path, context: int, windows: int) -> float:
        options = ("-f", text, "-c", context, "-b", context, "--chunks", windows, "--no-escape", "--no-warmup")
        done = self.run("perplexity", "-m", model, *options, *_ON_CPU)
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])

    @contextlib.contextmanager
    def prompts(self, model: Path) -> Iterator[Callable[[dict[str, Any]], str]]:
        """Yield a function that gives the prompt which llama-server makes of a chat request."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = ("--host", "127.0.0.1", "--port", str(port), "-c", "512", "--jinja", "--no-warmup", *_ON_CPU)
        command = [str(self.folder / "llama-server"), "-m", str(model), *options]
        with tempfile.TemporaryFile() as log, requests.Session() as session:
            session.trust_env = False

            def render(request: dict[str, Any]) -> str:
                reply = session.post(f"http://127.0.0.1:{port}/apply-template", json=request)
                if not reply.ok:
                    raise RuntimeError(f"llama-server refused a chat: {reply.text}")
                return reply.json()["prompt"]

            def ready() -> bool:
                with contextlib.suppress(requests.ConnectionError):
                    return session.get(f"http://127.0.0.1:{port}/health").ok
                return False

            with subprocess.Popen(command, stdout=log, stderr=log) as server:
                try:
                    deadline = time.monotonic() + _START_SECONDS
                    while not ready():
                        if server.poll() is not None or time.monotonic() > deadline:
                            log.seek(0)
                            raise RuntimeError(f"llama-server did not start:\n{log.read()[-3000:].decode()}")
                        time.sleep(0.2)
                    yield render
                finally:
                    server.terminate()
