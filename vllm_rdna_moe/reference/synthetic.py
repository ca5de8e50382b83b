"""Seeded random layers and routing, for the self-check, the benchmarks and the tests."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ..weights.activation import Activation
from ..weights.blocks import Blocks
from ..weights.formats import BLOCK_ROWS, FORMATS, Format, block_format
from ..weights.parts import Part
from ..weights.shapes import ceil_div, round_up
from .blocks import random_blocks
from .matrices import Matrix
from .moe import Stacks, Weights

_UNQUANTISED = {"fp16": torch.float16, "bf16": torch.bfloat16}


def weights(
    experts: int,
    hidden: int,
    intermediate: int,
    group_size: int = 128,
    *,
    zeros: bool = False,
    bias: bool = False,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    w2_group_size: int | None = None,
    format: str = "int4",
    dtype: torch.dtype = torch.float16,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Weights:
    """Return a layer whose matrices keep a row's magnitude about the same. A format's own group size comes first."""
    generator = torch.Generator(device).manual_seed(seed)

    def stack(halves: int, rows: int, depth: int, group: int) -> tuple[Matrix | Tensor, Tensor | None]:
        drawn: Matrix | Tensor
        if format in FORMATS:
            sizes = (experts, halves, rows, depth)
            drawn = _draw(sizes, FORMATS[format], generator, group=group, zeros=zeros, dtype=dtype)
        else:
            drawn = _normal((experts, halves * rows, depth), format, generator)
        biases = torch.empty(experts, halves * rows, dtype=torch.float32, device=device)
        return drawn, biases.normal_(0, 0.5, generator=generator).to(dtype) if bias else None

    w13, w13_bias = stack(1 if activation.endswith("_no_mul") else 2, intermediate, hidden, group_size)
    w2, w2_bias = stack(1, hidden, intermediate, w2_group_size or group_size)
    of_any_format: dict[str, Any] = {
        "w13_bias": w13_bias,
        "w2_bias": w2_bias,
        "activation": activation,
        "limit": limit,
        "alpha": alpha,
        "beta": beta,
        "format": format,
    }
    if isinstance(w13, Tensor) or isinstance(w2, Tensor):
        assert isinstance(w13, Tensor) and isinstance(w2, Tensor)
        return Weights(w13=w13, w13_scales=None, w2=w2, w2_scales=None, group_size=-1, **of_any_format)
    return Weights(
        **of_any_format,
        w13=w13.codes,
        w13_scales=w13.scales,
        w2=w2.codes,
        w2_scales=w2.scales,
        group_size=w13.group_size,
        w13_zeros=w13.zeros,
        w2_zeros=w2.zeros,
        w2_group_size=w2_group_size and w2.group_size,
        w13_global_scale=w13.global_scale,
        w2_global_scale=None if w2.global_scale is None else w2.global_scale[:, 0],
    )


def matrix(
    outputs: int,
    inputs: int,
    *,
    format: str = "int4",
    group: int = 128,
    zeros: bool = False,
    dtype: torch.dtype = torch.float16,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Matrix | Tensor:
    """Return a dense layer's weights: a tensor for fp16 and bf16. `dtype` is that of an integer format's scales."""
    generator = torch.Generator(device).manual_seed(seed)
    if format in FORMATS:
        drawn = _draw((1, 1, outputs, inputs), FORMATS[format], generator, group=group, zeros=zeros, dtype=dtype)[0]
        return dataclasses.replace(drawn, global_scale=None if drawn.global_scale is None else drawn.global_scale[0])
    return _normal((outputs, inputs), format, generator)


def blocks(format: str, shape: tuple[int, ...], *, device: torch.device | str = "cpu", seed: int = 0) -> Blocks:
    """Return whole rows of one of GGUF's types, for weights [..., rows, inputs]."""
    return Blocks(format, random_blocks(format, shape, torch.Generator(device).manual_seed(seed)))


def part(of: Part, *stacked: int, device: torch.device | str = "cpu", seed: int = 0) -> Blocks | Tensor:
    """Return one matrix of a GGUF file, or a stack of so many."""
    if of.format in _UNQUANTISED:
        return _normal((*stacked, of.rows, of.depth), of.format, torch.Generator(device).manual_seed(seed))
    width = round_up(max(kept.stop for kept in of.inputs), block_format(of.format).block)
    whole = blocks(of.format, (*stacked, of.rows, width), device=device, seed=seed)
    return dataclasses.replace(whole, inputs=of.inputs)


def stacks(
    experts: int,
    gate: Part,
    up: Part,
    down: Part,
    activation: Activation,
    biases: tuple[bool, bool] = (False, False),
    *,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Stacks:
    """Return a GGUF file's layer of experts. `biases` is for gate and up, then for down."""
    generator = torch.Generator(device).manual_seed(4 * seed)

    def bias(of: Part, wanted: bool) -> Tensor | None:
        drawn = torch.empty(experts, of.rows, dtype=torch.float32, device=device)
        return drawn.normal_(0, 0.5, generator=generator) if wanted else None

    return Stacks(
        gate=part(gate, experts, device=device, seed=4 * seed + 1),
        up=part(up, experts, device=device, seed=4 * seed + 2),
        down=part(down, experts, device=device, seed=4 * seed + 3),
        activation=activation,
        gate_bias=bias(gate, biases[0]),
        up_bias=bias(up, biases[0]),
        down_bias=bias(down, biases[1]),
    )


def _normal(shape: tuple[int, ...], format: str, generator: torch.Generator) -> Tensor:
    plain = torch.empty(shape, dtype=_UNQUANTISED[format], device=generator.device)
    return plain.normal_(0, shape[-1] ** -0.5, generator=generator)


def _draw(
    shape: tuple[int, int, int, int],
    format: Format,
    generator: torch.Generator,
    *,
    group: int,
    zeros: bool,
    dtype: torch.dtype,
) -> Matrix:
    """Return a stack of matrices, each of which is one or two halves of so many rows and so much depth."""
    count, halves, rows, depth = shape
    group = format.group or group
    groups = 1 if group == -1 else ceil_div(depth, group)
    typical = 1 / (format.code_deviation * math.sqrt(depth))

    def empty(*sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(count, *sizes, dtype=dtype, device=generator.device)

    # Eight bytes a draw: a byte at a time takes seconds on a CPU.
    words = empty(halves * rows, depth * format.bits // 64, dtype=torch.int64)
    codes = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
    block = BLOCK_ROWS if format.has_block_scales and groups > 1 else 1
    scales = empty(halves, ceil_div(rows, block), groups).uniform_(typical / 2, typical * 1.5, generator=generator)
    scales = scales.repeat_interleave(block, dim=2)[:, :, :rows].flatten(1, 2)
    points = global_scale = None
    if format.scale == "e8m0":
        scales = (scales.log2().round() + 127).to(torch.uint8)
    elif format.scale == "e4m3":
        scales = (scales * (250 / typical)).to(torch.float8_e4m3fn)
    elif format.scale == "fp16":
        scales = scales.to(dtype)
    if format.has_global_scale:
        global_scale = empty(halves).uniform_(typical / 300, typical / 200, generator=generator)
    if format.bits == 8 and not format.is_integer:  # Two of its codes are NaN.
        codes = codes.masked_fill_(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
    if zeros and format.is_integer:  # Binomial, around the middle, as a quantiser's are.
        flips = empty(halves * rows, groups, 15, dtype=torch.uint8).random_(2, generator=generator)
        points = flips.sum(-1, dtype=torch.uint8) + (2 ** (format.bits - 1) - 8)
    return Matrix(codes, scales, group_size=group, zeros=points, format=format.name, global_scale=global_scale)


def activations(
    tokens: int, hidden: int, dtype: torch.dtype = torch.float16, *, device: torch.device | str = "cpu", seed: int = 0
) -> Tensor:
    """Return normal values, the same on every device."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(tokens, hidden, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)


def routing(
    tokens: int,
    top_k: int,
    global_experts: int,
    local_experts: int | None = None,
    *,
    skewed: bool = False,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return fp32 `topk_weights` and int32 `topk_ids`. At least one id is below `local_experts`.

    Uniform routing makes every expert as likely as the next. Skewed routing gives the n-th most popular 1/n of the
    first one's weight.
    """
    generator = torch.Generator("cpu").manual_seed(seed)
    ranks = torch.randperm(global_experts, generator=generator, device="cpu")
    popularity = (1.0 + ranks.double()) ** -float(skewed)
    ids = torch.multinomial(popularity.expand(max(tokens, 1), -1), top_k, generator=generator)
    if local_experts is not None and ids.min() >= local_experts:
        ids[0, 0] = 0
    logits = torch.randn(ids.shape, generator=generator, dtype=torch.float32, device="cpu")
    return logits.softmax(dim=1)[:tokens].to(device), ids[:tokens].to(device, torch.int32)


def expert_map(local_experts: int, global_experts: int, *, device: torch.device | str = "cpu") -> Tensor | None:
    """Return the map of a rank that holds the first `local_experts`, or None if it holds them all."""
    if local_experts == global_experts:
        return None
    ids = torch.arange(global_experts, dtype=torch.int32, device=device)
    return torch.where(ids < local_experts, ids, -1)


def sorted_into_blocks(topk_ids: Tensor, block: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return what vLLM's moe_align_block_size fills in: the pairs by expert, each block's expert, and how many entries.

    Each expert's run is padded to whole blocks with the number of pairs. Ids outside `experts` are left out.
    """
    ids = topk_ids.flatten()
    runs = [(ids == expert).nonzero()[:, 0] for expert in range(experts)]
    padded = [torch.nn.functional.pad(run, (0, -len(run) % block), value=len(ids)) for run in runs]
    owners = torch.repeat_interleave(torch.tensor([len(run) // block for run in padded]))
    return torch.cat(padded).int(), owners.int(), torch.tensor([len(owners) * block], dtype=torch.int32)
