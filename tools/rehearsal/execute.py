"""The rehearsal that executes: a tiny model answers on the emulator, and transformers says what it should have."""

import collections
import contextlib
import dataclasses
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from vllm_rdna_moe.emulator import Options

from . import engine, kernels, run, tensors, tiny, tiny_gguf

TOLERANCE = 0.02
"""Of a logprob. In bf16 it is what transformers itself strays in bf16, if that is more."""
LLAMA_CPP_TOLERANCE = 0.15
"""llama.cpp rounds activations to 8 bits."""

_CHUNK = 96
_LOGPROBS = 20
_SMALL_SERVER = (
    *("--max-num-batched-tokens", str(_CHUNK)),
    *("--gpu-memory-utilization", "0.1"),  # Still a cache of over 2 GiB, where Triton addresses a tensor differently.
)
_CONTEXT, _GGUF_CONTEXT = 1024, 2048  # The hybrids' tiny files have so few KV heads that a block has over 512 tokens.
_CASES = ("chunked prefill", "a prefix hit", "a mixed batch", "decode")


@dataclasses.dataclass
class Answer:
    prompt: list[int]
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    """For each token, those of the likeliest in its place."""


@dataclasses.dataclass(frozen=True)
class Served:
    dtype: torch.dtype
    ranks: int
    answers: dict[str, Answer]
    steps: list[dict[str, engine.Share]]
    launches: list[kernels.Launch]
    faults: list[str]
    of_text: list[dict[int, float]]
    """If a text was given, the logprobs of the likeliest after each of its tokens but the last."""


def rehearse(scratch: Path, server: run.Server) -> run.Findings:
    path, text, in_llama_cpp = scratch, [], None
    if architecture := tiny_gguf.ARCHITECTURES.get(server.name):
        file = tiny_gguf.at_least(architecture, server.layers * server.stages, scratch)
        path, model, text, in_llama_cpp = file.path, file.model, file.text, file.in_llama_cpp
    else:
        model = tiny.write(scratch, server.real_config, server.stages, server.layers)
    # Serving gives its process a card for good, and transformers should not see that.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        served = pool.submit(_serve, scratch, server, path, text).result()

    errors, stray = _compare(model, served)
    tolerance = max(TOLERANCE, stray)
    ours = collections.Counter(launch.name for launch in served.launches if launch.source)
    triton = collections.Counter(launch.name for launch in served.launches if not launch.source)
    lines = [
        f"our kernels: {', '.join(sorted(ours)) or 'none'}",
        f"Triton's kernels: {', '.join(sorted(triton))}",
        f"{len(served.launches):,} launches executed in {len(served.steps)} steps on {served.ranks} of the cards",
        f"logprobs in {str(served.dtype).removeprefix('torch.')} differ from transformers' in fp32 by at most:",
        *(f"  {error:.4f} after {case}" for case, error in errors.items()),
        *([f"  {stray:.4f} in transformers itself, in bfloat16"] if stray else []),
    ]
    faults = [
        *served.faults,
        *(["no kernel of ours ran"] if server.arm == "ours" and not ours else []),
        *(f"no token came from {case}" for case in _CASES if case not in errors),
        *(
            f"logprobs after {case} are wrong by {error:.4f}, where {tolerance:.4f} is allowed"
            for case, error in errors.items()
            if not error <= tolerance  # Which holds for NaN.
        ),
    ]
    if in_llama_cpp is not None:
        wanted = in_llama_cpp[: len(text) - 1]
        error = float(torch.cat([_errors(*pair) for pair in zip(served.of_text, wanted, strict=True)]).max())
        lines.append(f"they differ from llama.cpp's by at most {error:.4f}, over a text of {len(text)} tokens")
        if not error <= LLAMA_CPP_TOLERANCE:
            faults.append(f"logprobs differ from llama.cpp's by {error:.4f}, where {LLAMA_CPP_TOLERANCE} is allowed")
    return run.Findings(lines, faults)


@contextlib.contextmanager
def executing(scratch: Path, server: run.Server, model: Path | None = None) -> Iterator[Any]:
    """Yield the engine of `model`, or of that in `scratch`. Every launch is executed. This process keeps its card."""
    context = _GGUF_CONTEXT if server.name in tiny_gguf.ARCHITECTURES else _CONTEXT
    config = server.configure(model or scratch, [*_SMALL_SERVER, "--max-model-len", str(context)])
    kernels.install(scratch, Options(count_memory=False, cpu_threads=1))
    tensors.skips_large = False
    tensors.install()
    core = engine.start(config, every_rank=True, warm_up=False)
    try:
        core.collective_rpc(_begin)
        yield core
    finally:
        core.model_executor.shutdown()


def _serve(scratch: Path, server: run.Server, model: Path, text: list[int]) -> Served:
    with executing(scratch, server, model) as core:
        config, steps = core.vllm_config, engine.record_steps(core)
        answers = _ask(core)
        steps, of_text = list(steps), _score(core, text) if text else []
        of_ranks = core.collective_rpc(launched)
    faults = [fault for _, of_rank in of_ranks for fault in of_rank]
    if config.speculative_config:
        faults += _draft_faults(answers["first"], steps)
    return Served(
        dtype=config.model_config.dtype,
        ranks=config.parallel_config.world_size,
        answers=answers,
        steps=steps,
        launches=[launch for of_rank, _ in of_ranks for launch in of_rank],
        faults=[*server.faults(config), *faults],
        of_text=of_text,
    )


def _begin(worker: Any) -> None:
    kernels.executes = lambda: True


def launched(worker: Any) -> tuple[list[kernels.Launch], list[str]]:
    """Return a worker's launches, and its faults."""
    return kernels.launches, [*kernels.errors, *run.calls_without_code()]


def _ask(core: Any) -> dict[str, Answer]:
    """Send a prompt of several chunks. While it decodes, send one that begins alike, and a short one."""
    config, generator = core.vllm_config, torch.Generator().manual_seed(1)
    drafts = bool(config.speculative_config)

    def text(length: int) -> list[int]:
        return torch.randint(2, tiny.VOCABULARY, (length,), generator=generator).tolist()

    answers: dict[str, Answer] = {}

    def send(name: str, prompt: list[int], **sampling: Any) -> None:
        answers[name] = Answer(prompt)
        engine.add_request(core, name, prompt, logprobs=_LOGPROBS, **sampling)

    def step() -> None:
        for output in engine.step(core):
            answer = answers[output.request_id]
            answer.tokens += output.new_token_ids
            answer.logprobs += _by_token(output.new_logprobs)

    # Only whole blocks are found in the cache, and with drafts the last of them is computed again.
    cached = config.cache_config.block_size * (2 if drafts else 1)
    # Sparse attention then has to drop half of the positions.
    dropping = 2 * getattr(config.model_config.hf_text_config, "indexer_budget", 0)
    shared = text(max(_CHUNK, cached, dropping) + 5)
    # This bias, which logprobs do not show, has about half of the drafts accepted.
    half_accepted = {"temperature": 1, "seed": 0, "logit_bias": {tiny.DRAFTED_TOKEN: 6.0}, "max_tokens": 12}
    send("first", shared + text(18), **(half_accepted if drafts else {"temperature": 0, "max_tokens": 6}))
    while not answers["first"].tokens:
        step()
    send("alike", shared + text(9), temperature=0, max_tokens=3)
    # A pipeline decodes a request only in one of so many steps, so each of them gets a prompt.
    for index in range(config.parallel_config.pipeline_parallel_size):
        send(f"short {index}", text(7), temperature=0, max_tokens=2)
        step()
    while core.scheduler.has_requests():
        step()
    return answers


def _score(core: Any, text: list[int]) -> list[dict[int, float]]:
    engine.add_request(core, "text", text, temperature=0, max_tokens=1, prompt_logprobs=_LOGPROBS)
    outputs = []
    while core.scheduler.has_requests():
        outputs += engine.step(core)
    (output,) = outputs
    return _by_token(output.new_prompt_logprobs_tensors)


def _by_token(found: Any) -> list[dict[int, float]]:
    rows = zip(found.logprob_token_ids.tolist(), found.logprobs.tolist(), strict=True)
    return [dict(zip(ids, values, strict=True)) for ids, values in rows]


def _errors(found: dict[int, float], right: torch.Tensor) -> torch.Tensor:
    return (torch.tensor(list(found.values())) - right[list(found)]).abs()


def _draft_faults(answer: Answer, steps: list[dict[str, engine.Share]]) -> list[str]:
    verified = sum(1 for step in steps if "first" in step and step["first"].drafts)
    decoded = len(answer.tokens) - 1
    return [
        *(["no draft was accepted"] if not 0 < verified < decoded else []),
        *(["no draft was rejected"] if set(answer.tokens[1:]) == {tiny.DRAFTED_TOKEN} else []),
    ]


def _compare(model: Any, served: Served) -> tuple[dict[str, float], float]:
    """Return the worst error of each case, and for bf16 the worst of transformers in bf16 on the same logprobs."""
    errors, strays = collections.defaultdict(list), [torch.zeros(1)]
    for name, answer in served.answers.items():
        tokens, last = answer.prompt + answer.tokens[:-1], len(answer.prompt) - 1
        exact = tiny.logprobs(model, tokens)[last:]
        rounded = tiny.logprobs(model, tokens, torch.bfloat16)[last:] if served.dtype == torch.bfloat16 else exact
        for index, (found, right, strayed) in enumerate(zip(answer.logprobs, exact, rounded, strict=True)):
            ids = list(found)
            strays.append((strayed[ids] - right[ids]).abs())
            for case in ["decode"] if index else _prefill_cases(name, served):
                errors[case].append(_errors(found, right))
    worst = {case: float(torch.cat(errors[case]).max()) for case in _CASES if case in errors}
    return worst, float(torch.cat(strays).max())


def _prefill_cases(name: str, served: Served) -> list[str]:
    """Say how a prompt was really scheduled."""

    def decodes(request: str, share: engine.Share) -> bool:
        return share.first >= len(served.answers[request].prompt)

    steps = [step for step in served.steps if name in step and not decodes(name, step[name])]
    happened = {
        "chunked prefill": len(steps) > 1,
        "a prefix hit": steps[0][name].first > 0,
        "a mixed batch": any(decodes(*other) for step in steps for other in step.items()),
    }
    return [case for case, did in happened.items() if did] or ["decode"]
