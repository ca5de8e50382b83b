"""A hyper-connection, on random weights of its shape."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import reference
from ...cards import Target
from ...core.checks import TORCH_TYPES
from ...core.execute import execute
from ...core.family import Case, Result
from ...core.plan import Plan
from ...reference import hyper_connections as answers
from ...reference.blocks import dequantize_blocks, random_blocks
from ...reference.errors import before_rounding
from ...settings import Settings
from ...weights.blocks import Blocks
from ...weights.formats import INT8_GROUP
from ...weights.quantising import to_int8
from ...weights.shapes import Matrix
from .op import HyperWeights, bind, empty_outputs, pack_down, pack_up
from .plan import STREAMS, HyperShape, Variant, plan_variant, variants

_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class HyperCase:
    shape: HyperShape
    batch_invariant: bool = False

    def variants(self, target: Target) -> dict[Variant, Plan]:
        found = variants(self.shape, target, self.batch_invariant)
        return {variant: plan_variant(self.shape, _tokens(variant), variant) for variant in found}

    def run(self, variants: Mapping[Variant, Plan], device: torch.device) -> Iterator[Result]:
        # On the CPU: vLLM's batch-invariant mode replaces a GPU's matrix products by ones that have no fp64.
        with torch.device("cpu"):
            connection, weights = random_weights(self.shape, device)
            inputs = answers.random_inputs(max(map(_tokens, variants)), self.shape.hidden, weights.norm_weight.dtype)
            expected = answers.hyper_connection(inputs, connection, _EPSILON)
        for variant, plan in variants.items():
            tokens = _tokens(variant)
            streams, block_output, injection = (each[:tokens].to(device) for each in inputs if each is not None)
            outputs = empty_outputs(streams, combines=True)
            for output in outputs:
                output.fill_(torch.nan)
            execute(plan, device, bind(streams, block_output, injection, weights, _EPSILON, outputs))
            for part, found, wanted in zip(("streams", "output", "injection"), outputs, expected, strict=True):
                # A token's few sums for the injection can all but cancel, so all tokens' are judged together.
                rows = 1 if part == "injection" else tokens
                yield Result(
                    what=f"the {part} of a hyper-connection ({self.shape}) in {variant}",
                    found=before_rounding(found, wanted[:tokens]).reshape(rows, -1),
                    expected=wanted[:tokens].reshape(rows, -1),
                    allowed=answers.TOLERANCE,
                )


def _tokens(variant: Variant) -> int:
    """Return enough to fill a tile and start another."""
    return max(variant.down.rows, variant.up.rows) + 1


def random_weights(shape: HyperShape, device: torch.device) -> tuple[answers.Connection, HyperWeights]:
    """Return seeded weights for the reference, on the CPU, and the same for the kernels."""
    connection = answers.random_connection(shape.hidden, shape.rank, TORCH_TYPES[shape.dtype])
    apart = STREAMS if shape.injector else 0
    down, injector = connection.down.split([len(connection.down) - apart, apart])
    down_values, down_stored = _in_format(down, shape.down, device)
    up_values, up_stored = _in_format(connection.up, shape.up, device)
    if shape.injector == "fp32":  # With digits that 16 bits lack.
        injector = injector.float() / 1.1
    weights = HyperWeights(
        norm_weight=connection.norm_weight.to(device),
        down=pack_down(shape, down_stored),
        up=pack_up(shape, up_stored),
        rank=shape.rank,
        injector=injector.to(device, copy=True) if apart else None,
        down_blocks=shape.down_blocks,
        up_blocks=shape.up_blocks,
    )
    return dataclasses.replace(connection, down=torch.cat([down_values, injector]), up=up_values), weights


def _in_format(weight: Tensor, matrix: Matrix, device: torch.device) -> tuple[Tensor, Tensor | Blocks]:
    """Return the values that the kernels should find, and what to pack. Blocks are drawn, not made from `weight`."""
    if matrix.in_blocks:
        data = random_blocks(matrix.format, tuple(weight.shape), torch.Generator("cpu").manual_seed(0))
        return dequantize_blocks(matrix.format, data), Blocks(matrix.format, data.to(device))
    moved = weight.to(device)
    return _through_int8(moved) if matrix.is_packed else weight, moved


def _through_int8(weight: Tensor) -> Tensor:
    codes, scales = to_int8(weight)
    return reference.dequantize(codes.cpu(), scales.cpu(), None, INT8_GROUP, "int8")


def samples(asked: Settings) -> dict[str, dict[str, Case]]:
    cases: dict[str, Case] = {
        "int8" if int8 else "bf16": HyperCase(
            shape=HyperShape(hidden=256, rank=32, dtype="bf16", int8=int8), batch_invariant=asked.batch_invariant
        )
        for int8 in (asked.dense_int8, not asked.dense_int8)
    }
    return {"hyper_connections": cases}
