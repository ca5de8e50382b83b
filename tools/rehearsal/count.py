"""The rehearsal that counts: the launches and bytes of one decode step of the full model.

The weights are zero pages, but for the routers'. The prompt is only pretended: its steps run vLLM's bookkeeping and
skip the model. The counted step is executed whole, so the emulator sees which experts and how much cache are read.
"""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from vllm_rdna_moe.core import estimate
from vllm_rdna_moe.emulator import Options
from vllm_rdna_moe.measure.server import profile_results
from vllm_rdna_moe.serve.console import table

from . import engine, kernels, models, run, tensors, torch_ops
from .kernels import Launch

CONTEXT = 1024
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "mv")
_KERNELS_SHOWN = 8  # Of each part.

_collectives: collections.Counter[str] = collections.Counter()
"""Of this process's rank."""


def rehearse(scratch: Path, server: run.Server, context: int = CONTEXT) -> run.Findings:
    model = server.write_without_weights(scratch, _with_16_bit_routers(server.real_config))
    config = server.configure(model, ["--load-format", "dummy", "--enforce-eager"])
    kernels.install(scratch, Options())
    _skip_large_once_loading()
    tensors.install()
    parallel = config.parallel_config
    core = engine.start(config, every_rank=parallel.pipeline_parallel_size > 1, warm_up=False)
    try:
        tokens, of_ranks = _one_step(core, context)
    finally:
        core.model_executor.shutdown()

    stages = of_ranks[:: parallel.tensor_parallel_size]
    launches = [launch for of_stage, _, _ in stages for launch in of_stage]
    collectives = sum((of_stage for _, of_stage, _ in stages), collections.Counter[str]())
    heading = (
        f"One decode step of one request: {tokens} token{'s' * (tokens > 1)} after {context:,}, "
        f"in {str(config.model_config.dtype).removeprefix('torch.')}, "
        f"on {len(stages)} of {parallel.world_size} cards."
    )
    lines = [
        heading,
        "Counted on the emulator, uncompiled: torch.compile would fuse some of torch's ops, each counted as a launch.",
        f"Estimated, not timed: {estimate.RULE_WITH_COLLECTIVES}.",
        *_by_part(launches, collectives).splitlines(),
    ]
    moved = sum(launch.bytes_moved for launch in launches)
    totals = {
        "launches": len(launches),
        "collectives": collectives.total(),
        "bytes": moved,
        "estimated_ms": round(estimate.microseconds(len(launches), moved, collectives.total()) / 1e3, 3),
    }
    if drafting := [launch for launch in launches if launch.is_drafting]:
        totals["drafting_bytes"] = drafted = sum(launch.bytes_moved for launch in drafting)
        lines.append(f"Drafting takes {len(drafting)} of the launches, and {drafted / moved:.1%} of the bytes.")
    faults = [*server.faults(config), *(fault for _, _, of_rank in of_ranks for fault in of_rank)]
    return run.Findings(lines, faults, last_line=json.dumps(totals))


def _with_16_bit_routers(config: models.Config) -> models.Config:
    """A GPTQ checkpoint says that only by the tensors in its files, and there are no files here."""
    quantisation = config["quantization_config"]
    if quantisation["quant_method"] != "gptq":
        return config
    return config | {"quantization_config": quantisation | {"dynamic": {r"-:.*\.gate$": {}}}}


def _skip_large_once_loading() -> None:
    """Before that the ranks check their collectives, which takes true values."""
    from vllm.v1.worker.gpu_worker import Worker

    load_model = Worker.load_model

    def load_by_shapes(worker: Any, *args: Any, **kwargs: Any) -> None:
        tensors.skips_large = True
        load_model(worker, *args, **kwargs)

    tensors.skips_large = False
    Worker.load_model = load_by_shapes  # type: ignore[method-assign, assignment]


def _one_step(core: Any, context: int) -> tuple[int, list[Any]]:
    """Count the second decode step, since the first finishes what the prompt began. Return its tokens too."""
    steps = engine.record_steps(core)

    def schedule_up_to(decodes: int) -> None:
        while sum(step["request"].first >= context for step in steps) < decodes:
            if not core.scheduler.has_requests():
                raise ValueError(f"the server has no room to decode after {context} tokens")
            engine.step(core)

    core.collective_rpc(_begin_serving)
    engine.add_request(core, "request", [1] * context, temperature=0, max_tokens=64)
    schedule_up_to(1)
    core.collective_rpc(_begin_counting)
    schedule_up_to(2)
    return steps[-1]["request"].tokens, core.collective_rpc(_end_counting)


def _begin_serving(worker: Any) -> None:
    """Execute the kernels that keep track of requests, and not the model's."""
    from vllm.forward_context import is_forward_context_available

    kernels.executes = lambda: not is_forward_context_available()


def _begin_counting(worker: Any) -> None:
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

    tensors.skips_large = False
    _route_at_random(worker.vllm_config.compilation_config.static_forward_context.values())
    all_reduce = CudaCommunicator.all_reduce

    def as_on_rccl(communicator: Any, tensor: torch.Tensor) -> torch.Tensor:
        _collectives["all_reduce"] += 1
        with _unobserved():  # Only where it has no RCCL does vLLM copy the tensor first.
            return all_reduce(communicator, tensor)

    CudaCommunicator.all_reduce = as_on_rccl  # type: ignore[method-assign, assignment]
    if speculator := worker.model_runner.speculator:
        speculator.propose = functools.partial(_drafting, speculator.propose)
    kernels.launches.clear()
    tensors.observers.append(_count_torch_op)
    kernels.executes = lambda: True


def _drafting(propose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first, drafts = len(kernels.launches), propose(*args, **kwargs)
    kernels.launches[first:] = [dataclasses.replace(launch, is_drafting=True) for launch in kernels.launches[first:]]
    return drafts


def _end_counting(worker: Any) -> tuple[list[Launch], collections.Counter[str], list[str]]:
    tensors.observers.clear()
    return kernels.launches, _collectives, [*kernels.errors, *run.calls_without_code()]


def _count_torch_op(op: Any, args: Any, kwargs: Any, result: Any) -> None:
    name = op.overloadpacket.__name__.strip("_")
    if op.namespace == "c10d":
        _collectives[name] += name != "recv"  # The other stage has counted its send.
    elif (moved := torch_ops.bytes_moved(op, args, kwargs, result)) is not None:
        kernels.launches.append(Launch(f"torch {'matmul' if name in _MATRIX_PRODUCTS else name}", moved))


@contextmanager
def _unobserved() -> Iterator[None]:
    observers, tensors.observers = tensors.observers, []
    try:
        yield
    finally:
        tensors.observers = observers


def _route_at_random(layers: Iterable[Any]) -> None:
    """With blank weights, every token would take the first experts, which all lie on the first card."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    generator = torch.Generator().manual_seed(0)

    def randomise(*given: torch.Tensor) -> None:
        with _unobserved(), torch.inference_mode():
            for tensor in given:
                tensor.copy_(torch.randn(tensor.shape, generator=generator) / tensor.shape[-1] ** 0.25)

    for layer in layers:
        if isinstance(layer, MoERunner):
            randomise(*([layer.gate.weight] if layer.gate is not None else []))
            layer.register_forward_pre_hook(
                lambda _, args, kwargs: randomise(*filter(torch.is_floating_point, tensors.leaves((args, kwargs)))),
                with_kwargs=True,
            )


def _by_part(launches: list[Launch], collectives: collections.Counter[str]) -> str:
    def row(title: str, these: list[Launch], calls: int = 0) -> list[str]:
        moved = sum(launch.bytes_moved for launch in these)
        milliseconds = estimate.microseconds(len(these), moved, calls) / 1e3
        return [title, f"{len(these):,}", f"{calls:,}", f"{moved / 1e6:,.1f}", f"{milliseconds:.2f}"]

    def cost(these: list[Launch]) -> float:
        return estimate.microseconds(len(these), sum(launch.bytes_moved for launch in these))

    by_part: dict[str, dict[str, list[Launch]]] = {part: {} for part in profile_results.PARTS}
    for launch in launches:
        by_part[profile_results.part_of(launch.name, launch.source)].setdefault(launch.name, []).append(launch)
    rows = []
    for part, by_name in by_part.items():
        calls = +collectives if part == "between cards" else collections.Counter()
        if by_name or calls:
            names = sorted(by_name, key=lambda name: -cost(by_name[name]))
            rows.append(row(part, [launch for name in names for launch in by_name[name]], calls.total()))
            rows += [row(f"  {name}", [], count) for name, count in calls.items()]
            rows += [row(f"  {name}", by_name[name]) for name in names[:_KERNELS_SHOWN]]
            if others := names[_KERNELS_SHOWN:]:
                rows.append(row(f"  {len(others)} more", [launch for name in others for launch in by_name[name]]))
    rows.append(row("the step", launches, collectives.total()))
    return table(["part", "launches", "collectives", "MB", "estimated ms"], rows)
