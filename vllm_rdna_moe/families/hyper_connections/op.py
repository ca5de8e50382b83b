"""`hyper_connection`: everything between one block's output and the next block's input."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ... import settings
from ...core.checks import FLOATS, HALVES, TYPE_NAMES, check_in_place, check_tensor
from ...core.execute import NAMESPACE, Bindings, execute, with_aligned_rows
from ...core.packing import pack_blocks
from ...runtime import device_for
from ...weights import limits
from ...weights.blocks import Blocks
from ...weights.formats import INT8_GROUP
from ...weights.quantising import to_int8
from ...weights.shapes import Matrix
from ..linear.op import pack_linear
from .plan import STREAMS, HyperShape, plan_hyper_connection


class HyperWeights(NamedTuple):
    norm_weight: Tensor
    """[4 * hidden]. The norm multiplies by one more than this."""
    down: Tensor
    """From `pack_down`."""
    up: Tensor
    """From `pack_up`."""
    rank: int
    injector: Tensor | None = None
    """[4, 4 * hidden], in the streams' dtype or fp32: the injection's rows, unless `down` holds them."""
    down_blocks: str | None = None
    """The GGUF type of `down`, if it has one. The next is that of `up`."""
    up_blocks: str | None = None


def pack_down(shape: HyperShape, weight: Tensor | Blocks) -> Tensor:
    """Pack [outputs, 4 * hidden], whose outputs are the rank and then, if `down` is to hold one, the injection."""
    if isinstance(weight, Blocks):
        return _in_blocks("down", weight, shape.down)
    missing = shape.down.columns - len(weight)
    return _stored(shape, torch.nn.functional.pad(weight, (0, 0, 0, missing)) if missing else weight)


def pack_up(shape: HyperShape, weight: Tensor | Blocks) -> Tensor:
    """Pack [4 * hidden, rank], so that a value's four gates are neighbours.

    In 16 bits the result is [hidden, 4 * rank], so that loading a checkpoint's tensor into it is an error.
    """

    def interleaved(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (STREAMS, shape.hidden)).transpose(0, 1).contiguous()

    if isinstance(weight, Blocks):
        return _in_blocks("up", dataclasses.replace(weight, data=interleaved(weight.data).flatten(0, 1)), shape.up)
    return _stored(shape, interleaved(weight).flatten(0, 1)) if shape.int8 else interleaved(weight).flatten(1)


def _in_blocks(name: str, weight: Blocks, matrix: Matrix) -> Tensor:
    return pack_blocks(name, [dataclasses.replace(weight, data=weight.data[None])], matrix)[0]


def _stored(shape: HyperShape, weight: Tensor) -> Tensor:
    return pack_linear(*to_int8(weight), INT8_GROUP, format="int8").data if shape.int8 else weight


def hyper_connection(
    streams: Tensor,
    weights: HyperWeights,
    block_output: Tensor | None = None,
    injection: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
    batch_invariant: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the combined streams, the next block's input, and that block's injection in fp32.

    csrc/rocm/hyper_connections/streams.h has the formulas. CPU tensors run on the emulator.

    Args:
        streams: fp16 or bf16 [tokens, 4 * hidden].
        weights: the norm's and the two matrices.
        block_output: [tokens, hidden], to be added to each stream. Without it the streams stay as they are.
        injection: [tokens, 4], which says how much of it each stream gets.
        epsilon: of the norm.
        batch_invariant: give a token the same bits in any batch. By default, as VLLM_BATCH_INVARIANT says.
    """
    combined, block_input, next_injection = _hyper_connection(
        streams,
        block_output,
        injection,
        weights.norm_weight,
        weights.down,
        weights.up,
        weights.rank,
        weights.injector,
        weights.down_blocks,
        weights.up_blocks,
        epsilon,
        batch_invariant,
    )
    return streams if block_output is None else combined, block_input, next_injection


def empty_outputs(streams: Tensor, combines: bool) -> tuple[Tensor, Tensor, Tensor]:
    """An op may not return its input, so streams that stay as they are come back with no rows."""
    tokens, width = streams.shape
    return (
        streams.new_empty(tokens if combines else 0, width),
        streams.new_empty(tokens, width // STREAMS),
        streams.new_empty(tokens, STREAMS, dtype=torch.float32),
    )


def bind(
    streams: Tensor,
    block_output: Tensor | None,
    injection: Tensor | None,
    weights: HyperWeights,
    epsilon: float,
    outputs: tuple[Tensor, Tensor, Tensor],
) -> Bindings:
    """Return what a plan refers to by name. streams.h says why the streams stand in for what is absent."""
    streams = with_aligned_rows(streams)
    added = streams if block_output is None else with_aligned_rows(block_output)
    combined, block_input, next_injection = outputs
    return {
        "streams": streams,
        "streams_stride": streams.stride(0),
        "block_output": added,
        "block_stride": added.stride(0),
        "injection": streams if injection is None else injection.float().contiguous(),
        "norm_weight": weights.norm_weight,
        "down": weights.down,
        "up": weights.up,
        "injector": weights.injector,
        "epsilon": float(epsilon),
        "combined": None if block_output is None else combined,
        "block_input": block_input,
        "next_injection": next_injection,
    }


def _checked_shape(
    streams: Tensor, block_output: Tensor | None, injection: Tensor | None, weights: HyperWeights
) -> HyperShape:
    device, dtype = weights.down.device, streams.dtype
    check_tensor("streams", streams, HALVES, ["tokens", weights.norm_weight.numel()], device)
    if weights.injector is not None:
        check_tensor("injector", weights.injector, [dtype, torch.float32], [STREAMS, streams.shape[1]], device)
        check_in_place("injector", weights.injector)
    matrices = ((weights.down, weights.down_blocks), (weights.up, weights.up_blocks))
    shape = HyperShape(
        hidden=streams.shape[1] // STREAMS,
        rank=weights.rank,
        dtype=TYPE_NAMES[dtype],
        int8=any(data.dtype == torch.uint8 and not blocks for data, blocks in matrices),
        down_blocks=weights.down_blocks,
        up_blocks=weights.up_blocks,
        injector=None if weights.injector is None else TYPE_NAMES[weights.injector.dtype],
    )
    check_tensor("norm_weight", weights.norm_weight, [dtype], [shape.width], device)
    for name, matrix, in_16_bits in (
        ("down", shape.down, [shape.down.columns, shape.width]),
        ("up", shape.up, [shape.hidden, STREAMS * shape.rank]),
    ):
        stored_as, sizes = (torch.uint8, [matrix.nbytes]) if matrix.is_packed else (dtype, in_16_bits)
        check_tensor(name, getattr(weights, name), [stored_as], sizes, device)
    for name in ("norm_weight", "down", "up"):
        check_in_place(name, getattr(weights, name))

    limits.check_range("the number of tokens", len(streams), 0, limits.MAX_TOKENS)
    if block_output is not None and injection is not None:
        check_tensor("block_output", block_output, [dtype], [len(streams), shape.hidden], device)
        check_tensor("injection", injection, FLOATS, [len(streams), STREAMS], device)
    elif block_output is not None or injection is not None:
        raise ValueError("block_output and injection go together")
    return shape


@torch.library.custom_op(f"{NAMESPACE}::hyper_connection", mutates_args=())
def _hyper_connection(
    streams: Tensor,
    block_output: Tensor | None,
    injection: Tensor | None,
    norm_weight: Tensor,
    down: Tensor,
    up: Tensor,
    rank: int,
    injector: Tensor | None,
    down_blocks: str | None,
    up_blocks: str | None,
    epsilon: float,
    batch_invariant: bool | None,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = HyperWeights(norm_weight, down, up, rank, injector, down_blocks, up_blocks)
    shape = _checked_shape(streams, block_output, injection, weights)
    if not 0 < epsilon <= 1:
        raise ValueError(f"epsilon must be in (0, 1], not {epsilon}")
    outputs = empty_outputs(streams, combines=block_output is not None)
    if len(streams):
        invariant = settings.snapshot().batch_invariant if batch_invariant is None else batch_invariant
        plan = plan_hyper_connection(shape, len(streams), device_for(streams.device).target, invariant)
        execute(plan, streams.device, bind(streams, block_output, injection, weights, epsilon, outputs))
    return outputs


@_hyper_connection.register_fake
def _(streams: Tensor, block_output: Tensor | None, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return empty_outputs(streams, combines=block_output is not None)
