"""The lm_head of a draft (MTP): an int4 copy of its target's, which a draft reads in a quarter of the time.

Alone, int4 often picks the wrong one of two close tokens. So the vocabulary is dealt out into a few columns, and the
best token of each is scored again with the target's own row. tools/draft_head.py measures what each way loses.
"""

import copy
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from ...checkpoints import Declined
from ...core import self_check
from ...families.linear.cases import EmbedCase
from ...families.linear.op import Dense, embed, pack_linear
from ...weights.formats import UNQUANTISED
from ...weights.quantising import to_int4
from ...weights.shapes import STRIP, dense_shape
from ..families import is_draft
from ..patching import Patch, Repair
from .method import DenseMethod
from .unquantised import Int8Method

GROUP = 128
CANDIDATES = 64
"""A draft misses the best token only if that shares its column with a close rival."""
_FORMAT = "rdna_moe_int4"  # Beside vLLM's fp8 and nvfp4.
_ROWS_AT_ONCE = 2**13
_COPIES = "vllm.model_executor.layers.quantization.online.lm_head"

_log = logging.getLogger("vllm.rdna_moe")


class DraftHeadMethod(DenseMethod, LinearMethodBase):
    """Runs the copy. It holds the target's head itself, so that the draft's modules do not."""

    stored = f"int4 group {GROUP}"

    def __init__(self, source: Any) -> None:
        self._source, self.use = source, source.quant_method.use

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("the copy is never loaded")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = rescore(super().apply(layer, x), x, self._source.quant_method.dense(self._source))
        return logits if bias is None else logits + bias


def rounded(head: Dense) -> Dense:
    """Return the int4 copy of a head that is in 16 bits or in 8."""
    count, at_once = head.shape.outputs // _columns(head), _ROWS_AT_ONCE // _columns(head)
    pieces = (
        _rows(head, functools.partial(torch.narrow, dim=0, start=start, length=min(at_once, count - start)))
        for start in range(0, count, at_once)
    )
    codes, scales = zip(*(to_int4(rows.flatten(0, 1), GROUP) for rows in pieces), strict=True)
    return pack_linear(torch.cat(codes), torch.cat(scales), GROUP)


def rescore(logits: Tensor, x: Tensor, head: Dense) -> Tensor:
    """Give the best of each column of the copy's logits its value by `head`, in place."""
    table = logits.view(-1, head.shape.outputs // _columns(head), _columns(head))
    best = table.argmax(1)

    def take_best(tensor: Tensor) -> Tensor:
        index = best.view(-1, *tensor.shape[1:3], *[1] * (tensor.ndim - 3))
        return tensor.gather(0, index.expand(-1, *tensor.shape[1:]))

    exact = (_rows(head, take_best) * x.reshape(len(table), 1, -1)).sum(2)
    table.scatter_(1, best[:, None], exact[:, None].to(logits.dtype))
    return logits


def _columns(head: Dense) -> int:
    return math.gcd(head.shape.outputs, CANDIDATES)


def _rows(head: Dense, take: Callable[[Tensor], Tensor]) -> Tensor:
    """Return weights [n, columns, inputs]. `take` picks n along the first axis of a view [all, strips, 16, ...]."""
    data, matrix, strips = head.data, head.shape.matrix, _columns(head) // STRIP
    if matrix.in_blocks:
        rows = torch.arange(head.shape.outputs, device=data.device).view(-1, strips, STRIP)
        return embed(take(rows).flatten(1), head, torch.float32)
    if not matrix.is_packed:
        return take(data.unflatten(0, (-1, strips, STRIP))).flatten(1, 2)
    # weights/layout.py draws these three parts.
    codes = data[: matrix.scales_at].view(-1, strips, matrix.depth // 8, STRIP, 8).transpose(2, 3)
    scales = data[matrix.scales_at : matrix.factors_at].view(torch.float16).view(-1, strips, matrix.groups, STRIP)
    factors = data[matrix.factors_at : matrix.biases_at].view(torch.float32).view(-1, strips, STRIP, 1)
    values = torch.sub(take(codes), 128.0).reshape(-1, strips * STRIP, matrix.groups, matrix.group)
    steps = take(scales.transpose(2, 3)) * take(factors)
    return (values * steps.reshape(*values.shape[:3], 1)).flatten(2)


def check(head: Any) -> None:
    """Raise `Declined` unless a draft gets a copy of this head, which need not be loaded."""
    method = getattr(head, "quant_method", None)
    if not isinstance(method, DenseMethod):
        raise Declined("that is not on our kernels")
    # A copy of Q6_K, the usual head of a GGUF file, would take memory to save a draft only a third of the head's bytes.
    if method.stored not in (*UNQUANTISED, "q8_0") and not isinstance(method, Int8Method):
        raise Declined(f"that is in {method.stored} already")
    if head.num_embeddings_per_partition % STRIP or head.embedding_dim % GROUP:
        raise Declined(f"its rows are not a multiple of {STRIP}, or its inputs not of {GROUP}")


def copy_bytes(head: Any) -> int:
    """Return what the copy of a head takes of one card."""
    return dense_shape(head.num_embeddings_per_partition, head.embedding_dim, "int4", GROUP).matrix.nbytes


def _share(stock: Callable[..., Any], draft_model: Any, target_lm_head: Any, quantization: Any, **keywords: Any) -> Any:
    shared = stock(draft_model, target_lm_head, quantization, **keywords)
    if shared is None or quantization is not None or not is_draft(draft_model):
        return shared
    try:
        check(shared)
    except Declined as declined:
        _log.info("rdna_moe: drafts read the model's own lm_head, since %s", declined)
        return shared
    head = draft_model.lm_head = _COPY.find()(shared, _FORMAT)
    for module in draft_model.modules():
        if isinstance(module, LogitsProcessor):
            module.head_dtype = None  # type: ignore[assignment]  # It would multiply by the packed bytes itself.
    _log.info("rdna_moe: drafts read a copy of lm_head in %s; self-check passed", DraftHeadMethod.stored)
    return head


def _quantise_copy(stock: Callable[..., Any], lm_head: Any, quantization: str) -> Any:
    if quantization != _FORMAT:
        return stock(lm_head, quantization)
    own = lm_head.quant_method.dense(lm_head)
    if own.shape.matrix.in_blocks:
        self_check.check(EmbedCase.of(own, torch.float32), own.data.device)
    dense, head = rounded(own), copy.copy(lm_head)
    method, weight = DraftHeadMethod(lm_head), torch.nn.Parameter(dense.data, requires_grad=False)
    vars(head).update(quant_method=method, _parameters={"weight": weight, "bias": None}, _modules={}, _buffers={})
    method.hold(head, dense)
    return head


_UNTIL = "A plugin can add a format to draft_lm_head_quantization, and make it the default."
_COPY = Patch(
    target=f"{_COPIES}:quantized_lm_head_copy",
    why="We make the copy through it, so that vLLM makes it anew when it reloads the weights.",
    until=_UNTIL,
    parameters="lm_head, quantization",
)
INT4_COPY = Repair(
    name="draft_head",
    if_skipped="Each draft reads the model's whole lm_head, which is slower.",
    patches=(
        Patch(
            target="vllm.v1.worker.gpu.spec_decode.eagle.utils:share_target_lm_head",
            why="A draft that would share its target's head gets our copy of it. vLLM's own copies are in fp8 and "
            "nvfp4, on kernels that a Radeon lacks.",
            until=_UNTIL,
            parameters="draft_model, target_lm_head, quantization, can_share",
            wrapper=_share,
        ),
        _COPY,
        Patch(
            target=f"{_COPIES}:_quantize_copy",
            why="It knows our format.",
            until=_UNTIL,
            parameters="lm_head, quantization",
            wrapper=_quantise_copy,
        ),
    ),
)
