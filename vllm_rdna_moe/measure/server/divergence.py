"""Compares two models' predictions of the same text, in fp64."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .quality_results import Figures

_ROWS_AT_ONCE = 32
_PADDING_SHARE = 1e-3  # The most probability, on average, that tokens beyond the smaller vocabulary may have.


def compare(windows: Iterable[tuple[Sequence[int], Tensor, Tensor]]) -> Figures:
    """Each window is its tokens, the baseline's logits and the arm's. Row i of the logits predicts token i + 1.

    Raises ValueError if the logits cannot be compared.
    """
    pieces = []
    for tokens, baseline, arm in windows:
        if baseline.shape != arm.shape:
            baseline, arm = _without_padding(tokens, baseline, arm)
        columns = (torch.tensor(tokens[1:]), baseline[: len(tokens) - 1], arm[: len(tokens) - 1])
        pieces += [_by_token(*rows) for rows in zip(*(each.split(_ROWS_AT_ONCE) for each in columns), strict=True)]
    by_token = torch.cat(pieces, dim=1)
    if broken := int((~by_token.isfinite()).any(dim=0).sum()):
        raise ValueError(f"its logits are NaN or infinite at {broken:,} of {by_token.shape[1]:,} tokens")
    kl, same, surprise, more_surprise = by_token
    ratio = float(more_surprise.mean().exp())
    return Figures(
        kl=float(kl.mean()),
        kl_error=_error(kl),
        kl_99=float(kl.quantile(0.99)),
        top1=float(same.mean()),
        top1_error=_error(same),
        perplexity=float(surprise.mean().exp()),
        perplexity_change=ratio - 1,
        perplexity_change_error=ratio * _error(more_surprise),
    )


def _without_padding(tokens: Sequence[int], baseline: Tensor, arm: Tensor) -> tuple[Tensor, Tensor]:
    """Two files of one model may pad its vocabulary to different sizes, with tokens that are never predicted."""
    shared = min(baseline.shape[1], arm.shape[1])
    larger = baseline if baseline.shape[1] > shared else arm
    beyond = sum(float(rows.double().softmax(-1)[:, shared:].sum()) for rows in larger.split(_ROWS_AT_ONCE))
    if max(tokens) >= shared or beyond > _PADDING_SHARE * len(larger):
        raise ValueError(
            f"its vocabulary has {arm.shape[1]:,} tokens, and the baseline's {baseline.shape[1]:,}, and the further "
            "ones are more than padding"
        )
    return baseline[:, :shared], arm[:, :shared]


def _by_token(following: Tensor, baseline: Tensor, arm: Tensor) -> Tensor:
    p, q = baseline.double().log_softmax(-1), arm.double().log_softmax(-1)
    kl = torch.where(p == -math.inf, 0, p.exp() * (p - q)).sum(-1).clamp(min=0)
    expected, got = (-each.gather(1, following[:, None])[:, 0] for each in (p, q))
    return torch.stack([kl, (p.argmax(-1) == q.argmax(-1)).double(), got, got - expected])


def _error(values: Tensor) -> float:
    return float(values.std() / math.sqrt(len(values))) if len(values) > 1 else 0.0
