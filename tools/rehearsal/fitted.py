"""Rehearses the launch that `rdna-moe serve` fits to some cards, with its expert cache and its n-gram table's place."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_rdna_moe import settings
from vllm_rdna_moe.families.moe.cache_sizes import STAGING_BUFFERS
from vllm_rdna_moe.plugin import host_memory
from vllm_rdna_moe.serve import fitting, layouts, machine, recipe
from vllm_rdna_moe.serve.machine import Card
from vllm_rdna_moe.serve.recipe import Recipe

from . import models, run

_SMALL_HOST_BYTES = 8 << 30  # On which no n-gram table is pinned, however small.
_LEAST_SHARE = 0.25  # Of a tiny model's three layers of 16 experts, it holds the ten that a token takes.
_MOST_SHARE = 0.7  # More would need over seven layers for an expert to miss.


@dataclasses.dataclass(frozen=True)
class _Fitted:
    recipe: Recipe
    reasons: list[str]
    cached_share: float | None
    is_table_in_files: bool


def rehearse(
    scratch: Path,
    server: run.Server,
    rehearsal: Callable[[Path, run.Server], run.Findings],
    cards: Sequence[Card],
    is_full: bool,
) -> run.Findings:
    """Fit the full model. Unless the rehearsed one `is_full` too, its cache gets about the same share, not size."""
    model = server.write_without_weights(scratch.with_name(server.name), server.real_config)
    subject: Recipe | str = str(model)
    if server.name in models.OF_RECIPE:
        subject = run.offline_recipe(server.name).with_values({recipe.MODEL: str(model)})
    variables = fitting.as_recipe(subject).launch({}).variables
    fitted = machine.isolated(_fit, subject, server.flags, cards, variables=variables)

    server = dataclasses.replace(server, fitted=fitted.recipe)
    if fitted.cached_share and not is_full:
        share = min(max(fitted.cached_share, _LEAST_SHARE), _MOST_SHARE)
        cache = {settings.EXPERT_CACHE: f"{100 * share:.1f}%"}
        layers = math.floor(STAGING_BUFFERS / (1 - share)) + 1  # With fewer, the pool would hold every expert.
        server = dataclasses.replace(server, fitted=fitted.recipe.with_values(cache), layers=layers)
    if fitted.is_table_in_files and not is_full:
        host_memory.available_bytes = lambda: _SMALL_HOST_BYTES
    found = rehearsal(scratch, server)
    return dataclasses.replace(found, lines=[*(f"serve: {reason}" for reason in fitted.reasons), *found.lines])


def _fit(subject: Recipe | str, arguments: Sequence[str], cards: Sequence[Card]) -> _Fitted:
    place = fitting.place_for(subject, arguments, cards, os.environ)
    layout = layouts.best_layout(fitting.as_recipe(subject, place), arguments, place)
    chosen, reasons = fitting.settle(layout, subject, arguments, place)
    return _Fitted(
        recipe=chosen,
        reasons=reasons,
        cached_share=layout.run.cached_share if layout.run.expert_caches else None,
        is_table_in_files=bool(layouts.why_table_stays_in_files(layout.run)),
    )
