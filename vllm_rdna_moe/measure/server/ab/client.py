"""Questions put to a running server: timings through `vllm bench serve`, and greedy outputs."""

import contextlib
import json
import random
import statistics
import subprocess
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....gguf_names import is_gguf
from ....serve import demo_model, gguf_files, redaction
from ....serve.logs import failure_in
from ....serve.processes import child
from ....serve.recipe import Launch
from ....serve.server import Endpoint, Server, ServerError, vllm_program
from ... import store
from .results import Arm, Load, Metrics

_GREEDY_TOKENS = 64
_GREEDY_PASSES = 2
_ANY_TOKENS = range(32, 256)  # Ids that every vocabulary has.
# The last prompt is long, to pass through the prefill kernels.
_GREEDY_PROMPTS = (
    "The three longest rivers of Europe are",
    "def merge_sorted(left, right):\n",
    "A ferry leaves the harbour at six, calls at two islands, and is back before the market closes. " * 24
    + "In short,",
)


def greedy(server: Server, load: Load) -> list[list[list[int]]]:
    """Complete fixed prompts one at a time, within the sizes of `load`. Return token ids by pass and prompt."""
    return [[_complete(server, prompt, load) for prompt in _GREEDY_PROMPTS] for _ in range(_GREEDY_PASSES)]


def served_model(server: Endpoint, arm: Arm) -> dict[str, Any]:
    """Find the model that an arm means, among those that its server lists."""
    listed = server.models()
    matching = [model for model in listed if arm.model in (None, model["id"])]
    if not matching or (arm.url and len(matching) > 1):
        names = ", ".join(model["id"] for model in listed)
        raise ServerError(f"{server.url} serves {names}: choose one with --arm '{server.url} model=NAME'")
    return matching[0]


def _warm_up(server: Endpoint, model: str, load: Load) -> None:
    """Let the server compile what this load needs, with prompts that no timed request shares."""
    if not isinstance(server, Server):  # It may take nothing but text, and may load its model only when first asked.
        with server.request("/v1/completions", {"model": model, "prompt": _GREEDY_PROMPTS[-1], "max_tokens": 8}) as got:
            got.json()
        return
    generator = random.Random(0)
    _complete(server, [generator.choices(_ANY_TOKENS, k=load.input_tokens) for _ in range(load.concurrency)], load)


def _complete(server: Server, prompt: str | list[list[int]], load: Load) -> list[int]:
    body = {
        "prompt": prompt,
        "temperature": 0,
        "ignore_eos": True,
        "max_tokens": min(_GREEDY_TOKENS, load.output_tokens),
        "truncate_prompt_tokens": load.input_tokens,
        "return_token_ids": True,
        "cache_salt": uuid.uuid4().hex,  # It keeps the prefix cache from answering.
    }
    with server.request("/v1/completions", body) as response:
        return response.json()["choices"][0]["token_ids"]


def bench(server: Endpoint, arm: Arm, launch: Launch, load: Load, seed: int, raw: Path) -> Metrics:
    """Run one cell, leaving vLLM's own result in `raw` and its output beside that."""
    model = served_model(server, arm)
    _warm_up(server, model["id"], load)
    options = {
        "--base-url": server.url,
        "--model": model["id"],
        "--dataset-name": "random",
        "--random-prefix-len": load.prefix_tokens,
        "--random-input-len": load.input_tokens,
        "--random-output-len": load.output_tokens,
        "--num-prompts": load.requests,
        "--max-concurrency": load.concurrency,
        "--temperature": 0,
        "--seed": seed,
        "--result-filename": raw.name,
    }
    command = [vllm_program(), "bench", "serve", "--ignore-eos", "--disable-tqdm", "--save-result", "--save-detailed"]
    command += [f"{flag}={value}" for flag, value in options.items()]
    if launch.option("--trust-remote-code") == "true":
        command.append("--trust-remote-code")
    log = store.free_name(raw.with_suffix(".log"))
    with tempfile.TemporaryDirectory() as scratch:  # The result quotes the tokenizer's address, and any error in full.
        tokenizer = _tokenizer(launch, root=None if arm.url else model["root"], scratch=Path(scratch))
        with child(
            [*command, f"--tokenizer={tokenizer}", f"--result-dir={scratch}"], server.environment, log
        ) as client:
            while client.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    client.wait(0.5)
                server.check_alive()
        if client.returncode or not Path(scratch, raw.name).exists():
            raise ServerError(f"vllm bench serve failed: {failure_in(log)}")
        result = redaction.document(json.loads(Path(scratch, raw.name).read_bytes()))
    raw.write_text(json.dumps(result))
    return metrics(result, load, exact=not arm.url)


def _tokenizer(launch: Launch, root: str | None, scratch: Path) -> str:
    """`root` is where a server of ours says that its model is."""
    name = launch.option("--tokenizer")
    if not is_gguf(name or launch.model):
        return name or root or demo_model.provide(launch.model)
    link = scratch / "tokenizer"  # The folder is in the user's home, which the result and the log would name.
    link.symlink_to(gguf_files.tokenizer_folder(replace(launch, model=name or launch.model)))
    return str(link)


def metrics(result: Mapping[str, Any], load: Load, exact: bool = True) -> Metrics:
    """Reduce the detailed result of `vllm bench serve`. It reports failed requests as zeros, so check them first.

    Only vLLM is `exact`. Another server may stop at the end of an answer, or leave its tokens to be counted from text.
    """
    lengths = result["output_lens"]
    if not exact:
        lengths = [min(max(n, len(gaps)), load.output_tokens) for n, gaps in zip(lengths, result["itls"], strict=True)]
    whole = sum(length == load.output_tokens if exact else length > 0 for length in lengths)
    if min(whole, result["completed"]) < load.requests:
        cause = next(filter(None, map(str.strip, result["errors"])), "they ended early").splitlines()[-1]
        raise ServerError(f"only {min(whole, result['completed'])} of {load.requests} requests finished: {cause}")
    gaps = [gap for request in result["itls"] for gap in request]
    if not gaps:
        raise ServerError("each answer came in one piece, so decode cannot be timed: ask for more output tokens")
    decoded = sum(lengths) - load.requests
    speculation = {}
    if "spec_decode_accepted_tokens" in result:
        # A step yields one token and the drafts that it accepted. The last step's surplus is counted but never sent.
        steps = max(decoded - result["spec_decode_accepted_tokens"], len(gaps))
        speculation = {
            "step_ms": 1000 * sum(gaps) / steps,
            "tokens_per_step": decoded / steps,
            "acceptance_percent": result["spec_decode_acceptance_rate"],
        }
    return Metrics(
        decode_tokens_per_s=decoded / sum(gaps),
        output_tokens_per_s=result["output_throughput"],
        first_token_ms=1000 * statistics.median(result["ttfts"][load.concurrency if load.prefix_tokens else 0 :]),
        median_gap_ms=1000 * statistics.median(gaps),
        worst_gap_ms=1000 * max(gaps),
        **speculation,
    )
