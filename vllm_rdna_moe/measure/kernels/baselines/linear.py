"""vLLM's own quantised dense kernels, set up for `rdna-moe bench --op linear` as its loaders would set them up.

Each returns a function of x and of some tensors, and those tensors, so that the benchmark can copy them. Each
imports vLLM only once it is used, since torch's GEMM needs none.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....core.family import Unavailable
from ....families.linear.workload import Copies
from ....weights.blocks import Blocks
from . import NO_GGUF, Contender, Matrix

Prepared = tuple[Callable[..., Tensor], Sequence[Tensor | None]]


def _words(values: Tensor, bits: int) -> Tensor:
    """Pack each row of uint8 values into int32, from the low end."""
    return (values[:, 0::2] | values[:, 1::2] << 4 if bits == 4 else values).contiguous().view(torch.int32)


def triton(matrix: Matrix, dtype: torch.dtype) -> Prepared:
    from vllm.model_executor.kernels.linear.mixed_precision.triton_w4a16 import triton_w4a16_gemm

    matrix.require_whole_groups()
    group, bits, codes = matrix.group, matrix.bits, matrix.codes[0]
    codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1) if bits == 4 else codes
    zeros = None if matrix.zeros is None else _words(matrix.zeros[0].T, bits)
    middle = 2 ** (bits - 1) if zeros is None else 0
    held = _words(codes.T, bits), matrix.scales[0].T.contiguous(), zeros
    return lambda x, codes, scales, zeros: triton_w4a16_gemm(x, codes, scales, zeros, group, middle, bits), held


def exllama(matrix: Matrix, dtype: torch.dtype) -> Prepared:
    from vllm import _custom_ops as ops

    if matrix.zeros is not None or dtype != torch.float16:
        raise Unavailable("it takes symmetric weights and float16 only")
    matrix.require_whole_groups()
    bits, words, scales = matrix.bits, matrix.words()[0], matrix.scales[0].T.contiguous()
    ops.gptq_shuffle(words, bits)
    zeros = _words(torch.full_like(scales, 2 ** (bits - 1) - 1, dtype=torch.uint8), bits)  # It adds 1 to each.
    return lambda x, *held: ops.gptq_gemm(x, held[0], held[1], held[2], True, False, bits), (words, zeros, scales)


def machete(matrix: Matrix, dtype: torch.dtype) -> Prepared:
    from vllm import _custom_ops as ops

    from . import marlin as for_marlin

    if torch.version.hip or torch.cuda.get_device_capability(matrix.codes.device) != (9, 0):
        raise Unavailable("Machete runs on NVIDIA's Hopper only")
    matrix.require_whole_groups()
    kind, group, scales = for_marlin.type_of(matrix), matrix.group, matrix.scales[0].T.contiguous()
    codes = ops.machete_prepack_B(matrix.codes[0].view(torch.int32).T, dtype, kind, dtype)
    zeros = None if matrix.zeros is None else (-scales * matrix.zeros[0].T).contiguous()

    def forward(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        return ops.machete_mm(x, codes, kind, b_group_scales=scales, b_group_zeros=zeros, b_group_size=group)

    return forward, (codes, scales, zeros)


def marlin(matrix: Matrix, dtype: torch.dtype) -> Prepared:
    from vllm import _custom_ops as ops

    from . import marlin as for_marlin

    codes, scales, zeros, global_scale = for_marlin.repack(matrix, dtype)
    kind, n, k, locks = for_marlin.type_of(matrix), matrix.n, matrix.k, for_marlin.locks(codes.device)

    def forward(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        weights = (codes, None, scales, global_scale, zeros)
        return ops.marlin_gemm(x, None, *weights, locks, kind, len(x), n, k, use_fp32_reduce=True)

    return forward, (codes[0], scales[0], None if zeros is None else zeros[0])


PEERS: dict[str, Callable[[Matrix, torch.dtype], Prepared]] = {
    "triton": triton,
    "exllama": exllama,
    "machete": machete,
    "marlin": marlin,
}


def contender(name: str, copies: Copies, sizes: Sequence[int]) -> Contender:
    forward, held = _prepared(name, copies)
    clones = [[None if each is None else each.clone() for each in held] for _ in range(copies.count)]
    return lambda call: lambda: forward(call.x, *clones[call.copy])


def _prepared(name: str, copies: Copies) -> Prepared:
    weights = copies.weights
    if isinstance(weights, Blocks):
        raise Unavailable(NO_GGUF)
    if isinstance(weights, Tensor):
        if weights.dtype != copies.dtype:
            raise Unavailable("it takes weights and activations of one type only")
        return torch.nn.functional.linear, [weights]
    stack_of_one = Matrix(
        codes=weights.codes[None],
        scales=weights.scales[None],
        zeros=None if weights.zeros is None else weights.zeros[None],
        group=copies.layer.inputs if weights.group_size == -1 else weights.group_size,
        format=weights.format,
        global_scale=None if weights.global_scale is None else weights.global_scale[None],
    )
    return PEERS[name](stack_of_one, copies.dtype)
