"""The packed form of a matrix of GGUF's blocks, which serves every kernel, and its inverse.

A run is 32 k of one column. Whatever the type, it is one string of bits, with those of these parts that the type has:

    signs | codes | each group's sub-scale and minimum | the scale, if the block is one run

csrc/rocm/weights/block_formats.h draws each part. A lane takes the runs of two neighbouring columns: the even one's
whole words, the odd one's, and then the bytes that are left of both. These are cut into planes by the width of the load
that fetches them, so that a wave's loads are wide and leave no gaps. For Q5_K, whose runs have 22 bytes:

    plane   16 bytes, twice                 8 bytes      4 bytes
    words   e0 e1 e2 e3 | e4 o0 o1 o2       o3 o4        the sub-scale and minimum of each

Each plane lies as [strip of 16 columns, run, load, pair of columns]. The scales of longer blocks follow, as [strip,
block, column], and then the biases. Where `Blocks.inputs` cut a block, each piece of it has a copy of the scale.

The kernels divide by scales, so where one is zero, it is replaced by 1 and its codes by those of zero. A codebook has
no zero, and its kernels look for such scales themselves. Packing changes no weight, with one exception: a block of
MXFP4 becomes zeros if its scale is under 2^-48 and also over 2^88 below its row's largest, which no fp32 sum can hold.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .blocks import Blocks, Fields, fields_of, floats_of, parity, values_of
from .formats import BLOCK_FORMATS, E2M1_ORDER, RUN, BlockFormat
from .layout import NEGLIGIBLE_SCALE
from .shapes import DEPTH_MULTIPLE, STRIP, Matrix, ceil_div, round_up

_PAIRS = STRIP // 2
# Sums are fp32, in units of one block's scale after another, and reach 2^34 such units.
_MXFP4_LARGEST, _MXFP4_SPAN = 90, 88


def check_fits(name: str, blocks: Blocks, format: BlockFormat, matrix: Matrix) -> None:
    """Raise ValueError unless these blocks can be the even or the odd columns of `matrix`."""
    cuts = [edge % matrix.group for kept in blocks.kept for edge in (kept.start, kept.stop)]
    if (
        blocks.format != format.name
        or blocks.data.dim() != 3
        or blocks.shape[1] > matrix.columns // 2
        or round_up(blocks.shape[2], DEPTH_MULTIPLE) != matrix.depth
        or (format.block_bytes and any(cuts))
    ):
        raise ValueError(f"{name}, in {blocks.format} with {blocks.shape[-1]:,} inputs, does not fit {matrix}")


def pack(halves: Sequence[Blocks], matrix: Matrix, packed: Tensor, strips: slice) -> None:
    """Write some strips of uint8 [matrices, matrix.nbytes], from the blocks of their even and their odd columns."""
    *planes, scale_plane, _ = (piece[:, strips] for piece in _pieces(packed, matrix))
    rows = scale_plane.shape[1] * _PAIRS
    runs, scales = zip(*(_runs_and_scales(half, matrix, rows, packed.device) for half in halves), strict=True)
    words, tails = zip(*(each.tensor_split([each.shape[-1] // 4 * 4], dim=-1) for each in runs), strict=True)
    both = torch.cat([*words, *tails], dim=-1)
    both = pad(both, (0, sum(matrix.planes) - both.shape[-1]))
    for plane, part in zip(planes, both.split(list(matrix.planes), dim=-1), strict=True):
        if plane.numel():
            _by_column(plane, part.shape[-1])[...] = part.unflatten(3, (-1, min(16, part.shape[-1]))).unflatten(
                1, (-1, _PAIRS)
            )
    for odd, own in enumerate(scales):
        if own.numel():
            _scales_by_column(scale_plane, matrix)[..., odd, : own.shape[-1]] = own.unflatten(1, (-1, _PAIRS))


def unpack(packed: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Invert `pack`. Return the fp32 weights [matrices, columns, depth] and biases [matrices, columns], padded."""
    *planes, scale_plane, biases = _pieces(packed, matrix)
    parts = [_by_column(plane, width) for plane, width in zip(planes, matrix.planes, strict=True) if width]
    both = torch.cat([part.flatten(4).flatten(1, 2) for part in parts], dim=-1)
    formats = matrix.block_formats
    sizes = [format.run_bytes // 4 * 4 for format in formats] + [format.run_bytes % 4 for format in formats]
    pieces = both[..., : sum(sizes)].split(sizes, dim=-1)

    halves = []
    for odd, format in enumerate(formats):
        fields = _read_runs(torch.cat([pieces[odd], pieces[2 + odd]], dim=-1).flatten(0, 2).T.contiguous(), format)
        if format.block_bytes:
            scales = _scales_by_column(scale_plane, matrix)[..., odd, : format.block_bytes]
            fields["scale"] = scales.repeat_interleave(matrix.group // RUN, dim=3).flatten(0, 3).T
        halves.append(values_of(fields, format).reshape(len(packed), -1, matrix.depth))
    bias = biases.flatten(1).contiguous().view(torch.float32) if matrix.has_bias else None
    return torch.stack(halves, dim=2).flatten(1, 2), bias


def _pieces(packed: Tensor, matrix: Matrix) -> list[Tensor]:
    """Return views [matrices, strips, bytes] of the planes, the scales and the biases."""
    strips = matrix.columns // STRIP
    return [packed[:, a:b].unflatten(1, (strips, (b - a) // strips)) for a, b in itertools.pairwise(matrix.edges)]


def _by_column(plane: Tensor, width: int) -> Tensor:
    """View a plane as [matrices, strips, pairs, runs, loads, bytes]."""
    return plane.unflatten(2, (-1, ceil_div(width, 16), _PAIRS, min(16, width))).movedim(4, 2)


def _scales_by_column(plane: Tensor, matrix: Matrix) -> Tensor:
    """View the scales as [matrices, strips, pairs, blocks, even and odd, bytes]."""
    return plane.unflatten(2, (matrix.groups, _PAIRS, 2, -1)).transpose(2, 3)


def _runs_and_scales(blocks: Blocks, matrix: Matrix, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return [matrices, rows, runs, bytes], and [matrices, rows, groups, bytes] of the scales that lie apart."""
    format = BLOCK_FORMATS[blocks.format]
    # Only the blocks that hold kept inputs are read. One more, of zeros, gives the padding.
    needed = sorted({k // format.block for kept in blocks.kept for k in kept[::RUN]})
    data = blocks.data[..., needed[0] * format.nbytes : (needed[-1] + 1) * format.nbytes].to(device)
    is_padded, per_block = blocks.shape[-1] < matrix.depth, format.block // RUN
    data = pad(data, (0, format.nbytes * is_padded, 0, rows - data.shape[1]))
    count = data.shape[-1] // format.nbytes
    chosen = [k // RUN - needed[0] * per_block for kept in blocks.kept for k in kept[::RUN]]
    chosen += [count * per_block - 1] * is_padded

    fields = fields_of(data, format)
    fields = _with_usable_exponents(fields, count) if format.kind == "e2m1" else _with_usable_scales(fields, format)
    runs = _write_runs(fields, format).flatten(0, 1).T.contiguous().view(len(data), rows, -1, format.run_bytes)
    scales = fields["scale"][: format.block_bytes].T.unflatten(0, (len(data), rows, count))
    if chosen == list(range(count * per_block)) and (matrix.group == format.block or not format.block_bytes):
        return runs, scales
    index = torch.tensor(chosen, device=device)
    return runs[:, :, index], scales[:, :, index[:: matrix.group // RUN] // per_block]


def _with_usable_scales(fields: Fields, format: BlockFormat) -> Fields:
    """Refuse scales that are not finite, and replace those of integer codes that are zero."""
    floats = floats_of(fields)
    if not floats.isfinite().all():
        raise ValueError(f"a {format.name} block's scale is a NaN or an infinity, so the file is damaged")
    if format.kind != "integer":
        return fields
    fields, dead = dict(fields), floats[:1] == 0
    low, high, *minimum = fields["scale"].split(1)
    fields["scale"] = torch.cat([low, high.masked_fill(dead, 0x3C), *minimum])
    if format.sub_bits and not format.folds:
        no_sub = fields["subs"] == -format.sub_base
        fields["subs"], dead = fields["subs"] + no_sub, dead | no_sub
    if dead.any():
        groups = fields["codes"].unflatten(0, (len(dead), -1))
        fields["codes"] = groups.masked_fill(dead[:, None], format.zero).flatten(0, 1)
    return fields


def _with_usable_exponents(fields: Fields, row_blocks: int) -> Fields:
    """Refuse exponents that fp32 sums cannot follow, and give a block that counts as zeros its row's largest."""
    exponents, live = fields["scale"].view(-1, row_blocks), (fields["codes"] & 7).amax(0).view(-1, row_blocks) != 0
    largest = (exponents * live).amax(1, keepdim=True)
    live &= (exponents >= 127 + int(math.log2(NEGLIGIBLE_SCALE))) | (largest - exponents <= _MXFP4_SPAN)
    exponents = exponents.where(live, largest)
    if largest.max() > 127 + _MXFP4_LARGEST:
        raise ValueError(
            f"an mxfp4 block's scale is 2^{int(largest.max()) - 127}, and the kernels take up to 2^{_MXFP4_LARGEST}"
        )
    if (span := int((largest - exponents).max())) > _MXFP4_SPAN:
        raise ValueError(f"the mxfp4 scales of one row lie 2^{span} apart, and the kernels take up to 2^{_MXFP4_SPAN}")
    return fields | {"scale": exponents.view(1, -1), "codes": fields["codes"] * live.view(1, -1)}


class _Piece(NamedTuple):
    """Some bits of an item of a field, and where they lie in one byte of a run."""

    field: str
    item: int
    first_bit: int
    bits: int
    byte: int
    shift: int


def _write_runs(fields: Fields, format: BlockFormat) -> Tensor:
    """Return [runs of a block, bytes of a run, blocks]."""
    count, codes = format.block // RUN, fields["codes"]
    by_run = {name: each.unflatten(0, (count, -1)) for name, each in fields.items() if name != "scale" or count == 1}
    if format.sign_bits == 7:
        hidden = torch.stack([by_run["subs"][:, 0] >> octet & 1 for octet in range(4)], dim=1)
        by_run["signs"] = by_run["signs"] ^ hidden
    runs = codes.new_zeros(count, format.run_bytes, codes.shape[1])
    pieces = _pieces_of_run(format)
    for piece, following in zip(pieces, (*pieces[1:], None), strict=True):
        bits = by_run[piece.field][:, piece.item]
        if piece.first_bit:
            bits = bits >> piece.first_bit
        if following and following[:2] == piece[:2] and piece.shift + piece.bits < 8:
            bits = bits & (1 << piece.bits) - 1
        runs[:, piece.byte].add_(bits, alpha=1 << piece.shift)
    return runs


def _read_runs(runs: Tensor, format: BlockFormat) -> Fields:
    """Invert `_write_runs` for [bytes of a run, runs], as if each run were a block."""
    items: dict[str, dict[int, Tensor]] = {}
    for piece in _pieces_of_run(format):
        bits = (runs[piece.byte] >> piece.shift & (1 << piece.bits) - 1) << piece.first_bit
        own = items.setdefault(piece.field, {})
        own[piece.item] = own.get(piece.item, 0) | bits
    if format.sign_bits == 7:
        hidden = {octet: parity(signs) for octet, signs in items["signs"].items()}
        items["signs"] = {octet: signs ^ hidden[octet] for octet, signs in items["signs"].items()}
        items.setdefault("subs", {})[0] = hidden[0] | hidden[1] << 1 | hidden[2] << 2 | hidden[3] << 3
    return {name: torch.stack([own[item] for item in sorted(own)]) for name, own in items.items()}


@functools.cache
def _pieces_of_run(format: BlockFormat) -> tuple[_Piece, ...]:
    pieces: list[_Piece] = []
    for field, item, places in _places(format):
        for bit, place in enumerate(places):
            if bit and place == places[bit - 1] + 1 and place % 8:
                pieces[-1] = pieces[-1]._replace(bits=pieces[-1].bits + 1)
            else:
                pieces.append(_Piece(field, item, first_bit=bit, bits=1, byte=place // 8, shift=place % 8))
    return tuple(pieces)


def _places(format: BlockFormat) -> Iterator[tuple[str, int, Sequence[int]]]:
    """Yield each item of a run's fields, with the place of each of its bits."""
    free = itertools.count(RUN if format.sign_bits else 0)

    def take(bits: int) -> list[int]:
        return list(itertools.islice(free, bits))

    for octet in range(4 if format.sign_bits else 0):
        yield "signs", octet, [k % 2 * 16 + k // 2 * 4 + octet for k in range(8)]
    for item in range(RUN // format.width):
        in_order = take(format.bits)
        if format.kind == "integer":
            yield "codes", item, [_integer_place(format.bits, item, bit) for bit in range(format.bits)]
        elif format.kind == "e2m1":
            yield "codes", item, [item // 8 * 32 + E2M1_ORDER.index(item % 8) * 4 + bit for bit in range(4)]
        else:
            yield "codes", item, in_order[:8]
            yield "high", item, in_order[8:]
    groups = RUN // format.group if format.sub_bits else 0
    for item in range(format.sign_bits == 7, groups):
        yield "subs", item, take(format.sub_bits)
        yield "mins", item, take(format.sub_bits * format.has_minimum)
    for item in range(format.scale_bytes - format.block_bytes):
        yield "scale", item, take(8)


def _integer_place(bits: int, k: int, bit: int) -> int:
    (pair, half), (each, spare) = divmod(k, 2), divmod(16, bits)
    if pair < bits * each:
        word, place = pair // each, spare + pair % each * bits + bit
    else:
        word, place = divmod((pair - bits * each) * bits + bit, spare)
    return word * 32 + half * 16 + place
