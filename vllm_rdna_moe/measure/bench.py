"""Time the whole routed layer, arm beside arm, on the GPU that is present."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import import_module, metadata
from statistics import fmean

import torch

from .. import __version__
from ..runtime import device_for
from . import ceilings, rotation, timing, workload
from .arms import ARMS
from .contenders import Contenders, Forward
from .layer import Layer
from .results import Cell, Results


@dataclass(frozen=True)
class Request:
    layers: Sequence[Layer]
    sizes: Sequence[int]
    routings: Sequence[str]
    arms: Sequence[str]


def start(request: Request, where: torch.device) -> Results:
    """Load all of our kernels and measure the card's ceilings. Returns results with no cells yet."""
    device = device_for(where)
    kernels = list(ceilings.KERNELS.values())
    for name in request.arms:
        if ARMS[name].ours and (device.target.has_matrix_unit or not ARMS[name].matrix):
            for layer in request.layers:
                kernels += workload.kernels(layer, ARMS[name], request.sizes, device.target)
    with ThreadPoolExecutor(1) as background:
        loaded = background.submit(device.load, kernels)
        if not all(ARMS[name].ours for name in request.arms):
            with contextlib.suppress(Exception):  # Only to overlap vLLM's slow import: each peer reports a failure.
                import_module("..plugin.peers", __package__)
        loaded.result()
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return Results(device.description, started, _software(), ceilings.measure(where), list(request.layers))


def _software() -> dict[str, str]:
    versions = {"vllm-rdna-moe": __version__, "torch": str(torch.__version__)}
    for name in ("triton", "vllm"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def cells(request: Request, where: torch.device) -> Iterator[list[Cell]]:
    """Yield every arm's cell for one model, routing and batch size at a time."""
    for layer in request.layers:
        yield from _cells_of_layer(layer, request, where)


def _cells_of_layer(layer: Layer, request: Request, where: torch.device) -> Iterator[list[Cell]]:
    contenders = Contenders(layer, rotation.copies(layer), where)
    forwards: dict[str, list[Forward]] = {}
    absent: dict[str, str] = {}
    for arm in request.arms:
        try:
            if ARMS[arm].matrix and not device_for(where).target.has_matrix_unit:
                absent[arm] = "this card has no matrix instructions"
            else:
                forwards[arm] = contenders.forwards(arm)
        except Exception as error:
            absent[arm] = _reason(error)
    if "triton" in forwards:
        _compile_side_by_side(forwards["triton"][0], layer, request.sizes, where)

    for routing in request.routings:
        for tokens in request.sizes:
            calls = rotation.calls(layer, tokens, routing, where)
            blank = Cell(
                model=layer.model,
                routing=routing,
                tokens=tokens,
                arm="",
                calls=len(calls),
                weight_bytes=fmean(call.touched for call in calls) * layer.expert_bytes,
                operations=fmean(call.pairs for call in calls) * 2 * layer.expert_weights,
            )
            found = _compare(contenders, forwards, workload.activations(layer, tokens, where), calls, blank)
            found |= {arm: replace(blank, arm=arm, problem=problem) for arm, problem in absent.items()}
            torch.cuda.empty_cache()  # The memory of the graphs that were just dropped.
            yield [found[arm] for arm in request.arms]


def _compile_side_by_side(forward: Forward, layer: Layer, sizes: Sequence[int], where: torch.device) -> None:
    """Triton compiles anew for most batch sizes, which takes longer than timing them all."""

    def call(tokens: int) -> None:
        routing = (tensor.to(where) for tensor in workload.routing(layer, tokens, "uniform", seed=0))
        with contextlib.suppress(Exception):  # It will fail again, in its cell.
            forward(workload.activations(layer, tokens, where), *routing)

    call(sizes[0])  # Alone, while Triton sets itself up.
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, sizes[1:]))


def _compare(
    contenders: Contenders, forwards: dict[str, list[Forward]], x: torch.Tensor, calls: list[rotation.Call], blank: Cell
) -> dict[str, Cell]:
    """Capture a round of calls for each arm, check what the graph itself computes, and time those that are right."""
    last = calls[-1]
    rows = workload.rows_to_check(contenders.layer, last.topk_ids)
    expected = contenders.expected(x[rows], last.topk_weights[rows], last.topk_ids[rows])

    def one(copies: list[Forward], call: rotation.Call) -> torch.Tensor:
        return copies[call.copy](x, call.topk_weights, call.topk_ids)

    def whole_round(copies: list[Forward]) -> torch.Tensor:
        for call in calls[:-1]:
            one(copies, call)
        return one(copies, last)

    found, graphs = {}, {}
    for arm, copies in forwards.items():
        try:
            scratch = timing.scratch_bytes(functools.partial(one, copies, calls[0]))
            graph = timing.Graph(functools.partial(whole_round, copies))
            graph.replay()
            row_error = workload.check(ARMS[arm], graph.output[rows], expected)
        except Exception as error:
            found[arm] = replace(blank, arm=arm, problem=_reason(error))
        else:
            found[arm], graphs[arm] = replace(blank, arm=arm, row_error=row_error, scratch_bytes=scratch), graph
    for arm, samples in zip(graphs, timing.replay_times(list(graphs.values())), strict=True):
        found[arm] = replace(found[arm], samples_us=[round(sample / len(calls), 3) for sample in samples])
    return found


def _reason(error: Exception) -> str:
    """Say in one line why an arm has no time."""
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
