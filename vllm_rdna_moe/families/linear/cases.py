"""A dense layer or an embedding, on a sample of its own weights' rows: a random lm_head would not fit beside it."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from ... import reference, settings
from ...cards import Target
from ...core.checks import TORCH_TYPES, TYPE_NAMES
from ...core.execute import execute
from ...core.family import Case, Result
from ...core.plan import Plan
from ...core.tiles import PREPARE_WAVES, WORKGROUP_COLUMNS, Grouped
from ...reference import synthetic
from ...weights import block_layout, layout
from ...weights.formats import FORMATS, Dtype
from ...weights.parts import Part, shape_of_parts
from ...weights.shapes import STRIP, DenseShape, Panel, ceil_div, dense_shape, round_up
from .op import Dense, bind, embed, pack_dense
from .plan import Variant, linear_variants, plan_embed, plan_linear_variant
from .tiles import LinearCall, Slabs

_STRIPS = 17  # Spread evenly from the first to the last.
_EMULATED_COLUMNS = 256  # The emulator computes only the first of them: a whole lm_head would take it minutes.
_SMALL_WEIGHTS = 2e-4  # A quarter of such fp16 weights are subnormal.
Tile = Slabs | Grouped


@dataclass(frozen=True)
class LinearCase:
    shape: DenseShape
    call: LinearCall
    """Of any number of rows."""
    weights: Dense | None = field(default=None, compare=False)
    """The layer's own. None: random ones."""

    @staticmethod
    def of(dense: Dense, dtype: torch.dtype, *, fp32_output: bool = False, few_columns: bool = False) -> "LinearCase":
        call = LinearCall(
            rows=1,
            dtype=TYPE_NAMES[dtype],
            fp32_output=fp32_output,
            batch_invariant=settings.snapshot().batch_invariant,
            few_columns=few_columns,
        )
        return LinearCase(dense.shape, call, dense)

    def variants(self, target: Target) -> dict[Variant, Plan]:
        return {
            variant: plan_linear_variant(self.shape, dataclasses.replace(self.call, rows=_rows(variant)), variant)
            for variant in linear_variants(self.shape, self.call, target)
        }

    def run(self, variants: Mapping[Variant, Plan], device: torch.device) -> Iterator[Result]:
        shape, dtype = self.shape, TORCH_TYPES[self.call.dtype]
        dense = self.weights or pack_dense(random_matrix(shape), device)
        is_cut_short = device.type == "cpu" and len(shape.panels) == 1
        computed = min(shape.outputs, _EMULATED_COLUMNS) if is_cut_short else shape.outputs
        samples = [_sample(dense, panel, min(computed, panel.outputs)) for panel in shape.panels]
        # Inputs that bring the outputs near 1, whatever the weights' size, keep them clear of fp16's two ends.
        size = max(weights.square().sum(1).mean() for _, weights in samples)
        x = synthetic.activations(max(map(_rows, variants)), shape.inputs, dtype)
        x *= size.rsqrt().clamp(2**-10, 2**10).item()
        expected = [reference.linear(x, weights) for _, weights in samples]

        for variant, plan in variants.items():
            rows, tiles = _rows(variant), " and ".join(map(str, variant))
            what = f"a dense layer of {shape.outputs} x {shape.inputs} in {tiles}"
            if is_cut_short:
                each = _columns(variant[0], shape)
                plan = _first_columns(plan, ceil_div(computed, each), of=each)
            y = self._launch(plan, x[:rows], dense.data)
            for (columns, _), sums in zip(samples, expected, strict=True):
                yield self._result(what, y[:, columns], sums[:rows])
            if not shape.is_packed:
                yield from self._on_awkward_weights(what, variant[0], plan, device)

    def _on_awkward_weights(self, what: str, tile: Tile, plan: Plan, device: torch.device) -> Iterator[Result]:
        """Another layer of this shape may have such weights. One workgroup's columns show how they fare."""
        shape, is_gemm = self.shape, isinstance(tile, Grouped)
        columns, stored = min(shape.outputs, _columns(tile, shape)), TORCH_TYPES[cast(Dtype, shape.matrix.format)]
        needed = min(shape.outputs, WORKGROUP_COLUMNS) if is_gemm else columns
        small = (synthetic.activations(needed, shape.inputs, torch.float32, seed=1) * _SMALL_WEIGHTS).to(stored)
        x = synthetic.activations(_rows((tile,)), shape.inputs, TORCH_TYPES[self.call.dtype]) * 16
        x[:, 0] = 0  # So the small weights decide the result, whatever stands before them.
        awkward = {"subnormal weights": small} if stored == torch.float16 else {}
        if isinstance(tile, Grouped) and tile.scales_weights:
            awkward["weights of a huge range"] = wide = small.clone()
            wide[:, 0] = torch.finfo(stored).max ** 0.5
        for name, weights in awkward.items():
            y = self._launch(_first_columns(plan, 1, of=columns), x, weights.to(device))
            yield self._result(f"{what}, on {name},", y[:, :columns], reference.linear(x, weights[:columns]))

    def _launch(self, plan: Plan, x: Tensor, data: Tensor) -> Tensor:
        dtype = TORCH_TYPES[self.call.output_dtype]
        y = torch.full((len(x), self.shape.outputs), torch.nan, dtype=dtype, device=data.device)
        execute(plan, data.device, bind(x.to(data.device), data, None, y))
        return y.cpu()

    def _result(self, what: str, y: Tensor, expected: Tensor) -> Result:
        # A few sums can each all but cancel, and are then judged together.
        width = y.shape[1] if y.shape[1] >= STRIP else y.numel()
        return Result(
            what=what,
            found=y.reshape(-1, width),
            expected=expected.reshape(-1, width),
            allowed=reference.tolerance(TORCH_TYPES[self.call.dtype]),
        )


@dataclass(frozen=True)
class EmbedCase:
    shape: DenseShape
    dtype: Dtype
    weights: Dense | None = field(default=None, compare=False)
    """The layer's own. None: random ones."""

    @staticmethod
    def of(dense: Dense, dtype: torch.dtype) -> "EmbedCase":
        return EmbedCase(dense.shape, TYPE_NAMES[dtype], dense)

    def variants(self, target: Target) -> dict[Dtype, Plan]:
        return {self.dtype: plan_embed(self.shape, 1, self.dtype)}

    def run(self, variants: Mapping[Dtype, Plan], device: torch.device) -> Iterator[Result]:
        shape, dtype = self.shape, TORCH_TYPES[self.dtype]
        dense = self.weights or pack_dense(random_matrix(shape), device)
        rows, weights = _sample(dense, shape.panels[0], shape.outputs)
        ids = torch.cat([rows, rows.new_tensor([-1, shape.outputs])])
        expected = torch.nn.functional.pad(weights, (0, 0, 0, 2))
        yield Result(
            what=f"an embedding of {shape.outputs} x {shape.inputs} in {shape.formats}",
            found=embed(ids.to(device), dense, dtype),
            expected=expected.to(dtype).double(),  # An unused token's row can be so small that it rounds badly.
            allowed=reference.tolerance(dtype),
        )


def random_matrix(shape: DenseShape) -> reference.DenseWeights:
    """Return seeded weights of this shape, on the CPU."""
    of = shape.panels[0].matrix
    if len(shape.panels) == 1 and not of.in_blocks:
        return synthetic.matrix(shape.outputs, shape.inputs, format=of.format, group=of.group, zeros=of.has_zeros)
    parts = (Part.like(panel.matrix, panel.outputs, shape.inputs) for panel in shape.panels)
    return [synthetic.part(part, seed=seed) for seed, part in enumerate(parts)]


def _rows(variant: Variant) -> int:
    """Return enough to fill a tile and start another."""
    return max(4, *((tile.gemv.rows if isinstance(tile, Slabs) else tile.rows) + 1 for tile in variant))


def _columns(tile: Tile, shape: DenseShape) -> int:
    """Of a workgroup."""
    return tile.gemv.columns(shape.matrix) if isinstance(tile, Slabs) else tile.columns


def _sample(dense: Dense, panel: Panel, outputs: int) -> tuple[Tensor, Tensor]:
    """Return the numbers of some of a panel's first `outputs` rows, and those rows as fp64 on the CPU."""
    data, inputs = dense.data.view(torch.uint8).flatten()[panel.at : panel.end], dense.shape.inputs
    strips = torch.linspace(0, ceil_div(outputs, STRIP) - 1, _STRIPS, dtype=torch.float64, device="cpu").long().unique()
    rows = (strips[:, None] * STRIP + torch.arange(STRIP, device="cpu")).flatten()
    rows = rows[rows < outputs]
    if not panel.matrix.is_packed:
        stored = data.view(TORCH_TYPES[cast(Dtype, panel.matrix.format)]).view(-1, inputs)
        return panel.first_output + rows, stored[rows.to(data.device)].cpu().double()
    packed, matrix = layout.some_strips(data, panel.matrix, strips.to(data.device))
    if matrix.in_blocks:
        weights, _ = block_layout.unpack(packed.cpu()[None], matrix)
    else:
        codes, scales, zeros, *_ = layout.unpack(packed.cpu()[None], matrix)
        codes = codes.view(torch.float8_e4m3fn) if matrix.format == "fp8" else codes
        weights = reference.dequantize(codes, scales, zeros, matrix.group, matrix.format)
    return panel.first_output + rows, weights[0, : len(rows), :inputs].double()


def _first_columns(plan: Plan, blocks: int, of: int) -> Plan:
    """Cut a plan short, to its first `blocks` blocks `of` so many columns."""
    *before, last = plan.launches
    for index, encode in enumerate(before):  # The GEMM looks at the scales of a whole WORKGROUP_COLUMNS.
        rows, columns = (cast(int, encode.arguments[name]) for name in ("rows", "columns"))
        columns = min(columns, round_up(blocks * of, WORKGROUP_COLUMNS))
        before[index] = dataclasses.replace(
            encode,
            grid=(ceil_div(rows + columns, PREPARE_WAVES),),
            arguments={**encode.arguments, "columns": columns},
        )
    last = dataclasses.replace(last, grid=(last.grid[0], blocks, *last.grid[2:]))
    return dataclasses.replace(plan, launches=(*before, last))


def samples(asked: settings.Settings) -> dict[str, dict[str, Case]]:
    def case(format: str, inputs: int = 512, zeros: bool = False, dtype: Dtype = "fp16") -> Case:
        group = (FORMATS[format].group or 128) if format in FORMATS else -1
        shape = dense_shape(outputs=256, inputs=inputs, format=format, group=group, zeros=zeros)
        return LinearCase(shape, LinearCall(rows=1, dtype=dtype, batch_invariant=asked.batch_invariant))

    def from_gguf(*formats: str) -> DenseShape:
        return shape_of_parts([Part.whole(format, rows=128, inputs=512) for format in formats])

    call = LinearCall(rows=1, batch_invariant=asked.batch_invariant)
    return {
        "linear": {
            "fp16": case("fp16"),
            "bf16": case("bf16", dtype="bf16"),
            "int4 with zero points, 4,096 inputs": case("int4", inputs=4096, zeros=True),
            **{format: case(format) for format in FORMATS if format != "int4"},
            "GGUF's Q8_0": LinearCase(from_gguf("q8_0"), call),
            "GGUF's Q3_K, Q5_K and F16 side by side": LinearCase(from_gguf("q3_k", "q5_k", "fp16"), call),
            "an embedding in GGUF's Q4_K": EmbedCase(from_gguf("q4_k"), "fp16"),
        }
    }
