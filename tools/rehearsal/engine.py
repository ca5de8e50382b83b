"""Starts vLLM's engine on the mocked cards, and serves a few requests."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch


def configure(model: Path, arguments: Sequence[str]) -> Any:
    """Take a command line through vLLM's parser and its checks."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    command, parser = ServeSubcommand(), FlexibleArgumentParser()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    no_tokenizer = [] if model.is_file() or (model / "tokenizer.json").exists() else ["--skip-tokenizer-init"]
    parsed = parser.parse_args(["serve", str(model), *arguments, *no_tokenizer])
    command.validate(parsed)
    parsed.model = parsed.model_tag
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config()


def start(config: Any, every_rank: bool = False, warm_up: bool = True) -> Any:
    """Build the model, on the first rank or on every one, and go through vLLM's profiling."""
    from vllm.config import CompilationMode, CUDAGraphMode
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.worker import gpu_worker

    # Inductor and graphs need a real card. The ops that vLLM has chosen for use under them stay chosen.
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    worker: Any = gpu_worker.Worker
    worker.shutdown = lambda self: None  # It would load CUDA's driver. The process ends anyway.
    if not warm_up:
        worker.compile_or_warm_up_model = lambda self: gpu_worker.CompilationTimes(0, 0)
    if every_rank:
        _fork_peers()
    else:
        _pretend_peers()
    return EngineCore(config, Executor.get_class(config) if every_rank else UniProcExecutor, False)  # No statistics.


def _fork_peers() -> None:
    """Have vLLM's workers inherit the mocked card, and talk through Gloo in place of RCCL."""
    from vllm.v1.worker.gpu_worker import Worker

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    distributed: Any = torch.distributed
    first, another = distributed.init_process_group, distributed.new_group
    distributed.init_process_group = lambda backend, **given: first("gloo", **given)
    distributed.new_group = lambda ranks, **_: another(ranks, backend="gloo")
    distributed.is_backend_available = lambda backend: True
    worker: Any = Worker
    stock = worker.__init__
    worker.__init__ = lambda self, **given: stock(self, **given | {"local_rank": 0})  # Each sees its card as the first.


def _pretend_peers() -> None:
    """Give vLLM process groups whose collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    distributed: Any = torch.distributed
    first, another = distributed.init_process_group, distributed.new_group
    distributed.init_process_group = lambda world_size, rank, **_: first(
        "fake", store=FakeStore(), world_size=world_size, rank=rank
    )
    distributed.new_group = lambda ranks, **_: another(ranks, backend="fake")
    distributed.is_backend_available = lambda backend: True
    MessageQueue.create_from_process_group = mock.Mock()  # type: ignore[method-assign]


@dataclasses.dataclass(frozen=True)
class Prompt:
    tokens: int
    sampling: dict[str, Any]


# What a chat or an agent asks for, alone and in company: greedy, the usual cut-offs, penalties, and logprobs.
_GREEDY: dict[str, Any] = {"temperature": 0}
_CHAT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
_PENALISED = {"top_p": 0.95, "min_p": 0.05, "presence_penalty": 1.5, "repetition_penalty": 1.05, "seed": 1}
BATCHES = (
    [Prompt(37, _GREEDY)],
    [Prompt(700, _CHAT)],
    [Prompt(4500, _CHAT), Prompt(5, _PENALISED), Prompt(130, {**_GREEDY, "logprobs": 5})],
    [Prompt(4500, _CHAT), *[Prompt(20, _CHAT)] * 7],
)


def add_request(engine: Any, name: str, prompt: Sequence[int], **sampling: Any) -> None:
    from vllm import SamplingParams
    from vllm.v1.request import Request

    if len(prompt) >= (context := engine.vllm_config.model_config.max_model_len):  # Only vLLM's front end checks it.
        raise ValueError(f"a prompt of {len(prompt):,} tokens does not fit a context of {context:,}")
    parameters = SamplingParams(ignore_eos=True, **sampling)
    request = Request(name, list(prompt), parameters, None, block_hasher=engine.request_block_hasher)
    if request.use_structured_output:
        engine.structured_output_manager.grammar_init(request)
    engine.add_request(request)


def step(engine: Any) -> list[Any]:
    """Take one turn of the engine's loop, and return its outputs. They may be those of an earlier turn's step."""
    outputs, executed = engine.step_fn()
    engine.post_step(executed)
    return [output for of_client in (outputs or {}).values() for output in of_client.outputs]


@dataclasses.dataclass(frozen=True)
class Share:
    """One request's part in a step."""

    first: int
    """The position of its first token."""
    tokens: int
    drafts: int


def record_steps(engine: Any) -> list[dict[str, Share]]:
    """Return a list that gets each step as it is scheduled, with its requests by name."""
    steps, schedule = [], engine.scheduler.schedule

    def recording(*args: Any, **kwargs: Any) -> Any:
        scheduled = schedule(*args, **kwargs)
        cached, drafts = scheduled.scheduled_cached_reqs, scheduled.scheduled_spec_decode_tokens
        first = {request.req_id: request.num_computed_tokens for request in scheduled.scheduled_new_reqs}
        first.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        if counts := scheduled.num_scheduled_tokens:
            steps.append({name: Share(first[name], count, len(drafts.get(name, ()))) for name, count in counts.items()})
        return scheduled

    engine.scheduler.schedule = recording
    return steps


def serve(engine: Any, batches: Sequence[Sequence[Prompt]]) -> None:
    """Take each batch through its prefill and a few decode steps, on a card that runs no kernel."""
    scheduler = engine.scheduler
    scheduler.update_from_output = functools.partial(_with_a_token_each, scheduler, scheduler.update_from_output)
    for batch, prompts in enumerate(batches):
        for index, prompt in enumerate(prompts):
            length = min(prompt.tokens, engine.vllm_config.model_config.max_model_len - 16)
            tokens = [index + 1] * length  # The first prompts of all batches share a prefix.
            add_request(engine, f"{batch}.{index}", tokens, max_tokens=3 + index % 2, **prompt.sampling)
        while scheduler.has_requests():
            engine.post_step(engine.step()[1])


def _with_a_token_each(scheduler: Any, update: Any, scheduled: Any, output: Any) -> Any:
    """The sampler's kernels have not run, so give each request whose prompt is done the token that they owe it."""
    for index, name in enumerate(output.req_ids):
        request = scheduler.requests[name]
        output.sampled_token_ids[index] = [1] if request.num_computed_tokens >= request.num_tokens else []
    output.logprobs = None
    return update(scheduled, output)
