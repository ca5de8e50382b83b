"""Fits a recipe, or a model that has none, to the cards: how many it takes, how they share it, and its context.

Fitting only fills in what is not set. A recipe's own lines, the environment and the command line win over it.
"""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from .. import settings
from ..cards import GIB
from ..families.moe.cache_sizes import PREFILL_TOKENS
from ..gguf_names import is_gguf
from . import demo_model, flags, gguf_files, layouts, logs, machine, names, parsers, recipe
from .console import UserError, note, working
from .dry_run import BuildRefusal, Refusal, gib
from .layouts import Layout
from .machine import USUAL_SHARE, Card, Hardware, hardware
from .recipe import Launch, Recipe

# For a model that has no recipe. The bundled recipes give the reason for each.
_REQUESTS = 8
_GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": recipe.capture_sizes(_REQUESTS)}
_ANYWHERE = {"SERVE_HOST": "127.0.0.1", "SERVE_MAX_NUM_SEQS": str(_REQUESTS), "SERVE_LANGUAGE_MODEL_ONLY": "true"}
_ON_CARDS = {"SERVE_MAX_NUM_BATCHED_TOKENS": "2048", "SERVE_COMPILATION_CONFIG": json.dumps(_GRAPHS)}
_ON_RADEONS = {"GPU_MAX_HW_QUEUES": "4", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
_EMULATED = {
    "SERVE_MAX_NUM_BATCHED_TOKENS": "128",
    "SERVE_ENFORCE_EAGER": "true",
    "SERVE_KV_CACHE_MEMORY_BYTES": str(GIB),
}
# What owners of four V620s on PCIe report needing: RCCL's plain protocol, since its low-latency ones can deadlock,
# and scratch memory that stays with its queue. NCCL_P2P_LEVEL depends on the board.
_ON_SEVERAL_RADEONS = {**_ON_RADEONS, "NCCL_PROTO": "Simple", "HSA_NO_SCRATCH_RECLAIM": "1"}


def fit_here(
    subject: Recipe | str,
    arguments: Sequence[str],
    *,
    context: int | None = None,
    idle: bool = False,
    needs_card: bool = False,
    forced: Mapping[str, str] | None = None,
) -> Recipe:
    """Return the recipe that serves what `names.identify` gave, and print the reasons. Refuse what cannot start.

    `context` takes the place of the longest context that fits. With `idle`, plan for cards that nothing else uses.
    On a machine with no card, a recipe stays as it is written, or with `needs_card` is refused. `forced` are values
    that the caller will put over the recipe's, such as another model.
    """
    written = as_recipe(subject)
    launch = written.launch(os.environ, arguments, forced)
    gguf_files.check_kernels(launch)
    flags.check(flags.parse(launch.arguments), lambda flag: written.place_of(flag, os.environ, arguments))
    environment = {**os.environ, **launch.variables}
    is_emulated = bool(settings.read(environment).emulate)
    cards = machine.cards_for(launch.variables, required=needs_card or isinstance(subject, str))
    if idle:
        cards = tuple(dataclasses.replace(card, free_bytes=None) for card in cards)

    is_fitted = isinstance(subject, str) or (
        cards and not demo_model.is_missing(launch.model) and not layouts.spans_machines(launch)
    )
    if is_fitted or needs_card:
        names.check_model(launch.model)
        if is_gguf(launch.model):  # A refusal need not wait for vLLM.
            note(f"rdna-moe: {launch.model} is {gguf_files.examine(launch)}")

    if not is_fitted:
        chosen = written.with_defaults(
            _ON_SEVERAL_RADEONS if layouts.cards_taken(launch) > 1 and not is_emulated else {}
        )
        reasons = [] if cards or is_emulated else ["there is no card here, so the recipe is not fitted to one"]
    else:
        place = place_for(subject, arguments, cards, environment)
        name = names.short_name(launch.model) if forced else written.name
        with working(f"Fitting {name} to {place}, without its weights"):
            variables = {**(forced or {}), **launch.variables, **place.variables}
            chosen, reasons = machine.isolated(fit, subject, arguments, place, context, variables=variables)
    for text in (*reasons, *chosen.notes(os.environ)):
        note(f"rdna-moe: {text}")
    return chosen


def as_recipe(subject: Recipe | str, place: Hardware | None = None) -> Recipe:
    """Return a recipe as it is, or begin one for a model."""
    if isinstance(subject, Recipe):
        return subject
    name = names.short_name(subject)
    values = {recipe.MODEL: subject, "SERVE_SERVED_MODEL_NAME": name, **_ANYWHERE}
    if place:
        values |= (_ON_CARDS if place.is_card else _EMULATED) | (_ON_RADEONS if place.is_radeon else {})
    return Recipe(name, values, is_ours=True)


def place_for(
    subject: Recipe | str, arguments: Sequence[str], cards: Sequence[Card], environment: Mapping[str, str]
) -> Hardware:
    """Choose the cards, unless the user's flags name some, or take more than there are of one kind."""
    place = hardware(cards, environment)
    launch = layouts.without_layout(as_recipe(subject)).launch(environment, arguments)
    if place.is_card and (listed := launch.option("--device-ids")):
        by_number = {str(number): card for number, card in enumerate(cards)}
        named = [by_number[each] for each in re.split(r"[\s,]+", listed) if each in by_number]
        return Hardware(tuple(named or cards), {})
    discrete = [card for card in cards if not card.built_in]
    return Hardware(tuple(discrete), {}) if place.count < layouts.cards_taken(launch) <= len(discrete) else place


def fit(
    subject: Recipe | str, arguments: Sequence[str], place: Hardware, context: int | None = None
) -> tuple[Recipe, list[str]]:
    """Return the fitted recipe and the reasons for it. This loads vLLM."""
    written = as_recipe(subject, place)
    try:
        layout = layouts.best_layout(written, arguments, place, context)
    except Refusal as refusal:
        # A constructor may fail only for want of real tensors. If not, the server says the same before it downloads.
        # A GGUF file's layers are built from its header, and we download it before there is a server.
        model = written.launch(os.environ, arguments).model
        if isinstance(refusal, BuildRefusal) and not written.is_ours and not is_gguf(model):
            return written, [f"the recipe runs as written, since its model cannot be built without weights: {refusal}"]
        if (reason := str(refusal).removeprefix(logs.OURS)).startswith(model) and is_gguf(model):
            raise Refusal(reason) from None
        raise Refusal(f"{written.name} cannot be served: {refusal}") from None
    return settle(layout, subject, arguments, place, context)


def settle(
    layout: Layout, subject: Recipe | str, arguments: Sequence[str], place: Hardware, context: int | None = None
) -> tuple[Recipe, list[str]]:
    """Complete the recipe of the layout that was chosen for `subject`, or refuse it."""
    from . import speculation  # Its estimate imports the emulator.

    layout, on_drafts = speculation.choose(layout, arguments, context)
    if short := layouts.card_shortage(layout) or layouts.host_shortage(layout.launch.model, layout.run, layout):
        raise UserError(short + ". No weights were downloaded" * (not os.path.exists(layout.launch.model)))
    chosen = layout.recipe.with_defaults(_settings(layout, place, context))
    if isinstance(subject, str):
        chosen = chosen.with_values(_for_architecture(layout))
    return chosen, [*_reasons(layout, chosen.launch(os.environ, arguments), place), *on_drafts]


def _settings(layout: Layout, place: Hardware, context: int | None) -> dict[str, str]:
    """Return what fitting adds to any recipe."""
    fit, values = layout.fit, dict(place.variables)
    length = min(fit.longest, context or fit.longest)
    if not layout.launch.option("--max-model-len") and (length < fit.asked or layout.recipe.is_ours):
        values["SERVE_MAX_MODEL_LEN"] = str(length)
    if place.is_card and layout.share < USUAL_SHARE:
        values["SERVE_GPU_MEMORY_UTILIZATION"] = f"{layout.share:g}"
    if place.is_radeon and layout.run.cards > 1:
        values |= _ON_SEVERAL_RADEONS
        if level := machine.peer_level(layout.place.cards):
            values["NCCL_P2P_LEVEL"] = level
    return values


def _for_architecture(layout: Layout) -> dict[str, str]:
    """Return what a bundled recipe would say of a model's parsers and its vision tower."""
    from .arguments import chat_template

    config = layout.run.config
    found = parsers.choose(config.model_config.hf_config.model_type, layout.recipe.name, chat_template(config))
    return {
        "SERVE_LANGUAGE_MODEL_ONLY": "true" if config.model_config.is_multimodal_model else "",
        "SERVE_ENABLE_AUTO_TOOL_CHOICE": "true" if found.tools else "",
        "SERVE_TOOL_CALL_PARSER": found.tools or "",
        "SERVE_REASONING_PARSER": found.reasoning or "",
    }


def _reasons(layout: Layout, launch: Launch, place: Hardware) -> Iterator[str]:
    run, fit, model = layout.run, layout.fit, layout.run.model
    yield f"on {layout.place} ({layouts.size_of(layout.place)}), {fit}"
    if not layout.fits:
        advice = layouts.advice(layout)
        yield f"only about {fit.longest:,} tokens of that context fit, so vLLM may refuse to start. {advice}"
    elif launch.option("--max-model-len") == str(fit.longest) and fit.longest < fit.asked:
        yield f"the context is {fit.longest:,} tokens; --max-model-len auto lets vLLM measure what fits"
    if run.expert_caches:
        yield from _expert_cache_reasons(layout)
    if reason := layouts.why_table_stays_in_files(run):
        yield f"its n-gram table ({gib(run.table_bytes)}) stays in its files, since {reason}"
    if (kept := layouts.host_bytes(run)) > run.host_expert_bytes:
        yield f"it keeps {gib(kept)} in host memory"
    if run.cards < place.count:
        yield f"that takes {run.cards} of your {place.count} cards; --tensor-parallel-size chooses otherwise"
    if not model.taken:
        yield f"our kernels will not run its experts: {model.left[0].reason if model.left else 'it has none'}"
    if run.config.model_config.is_multimodal_model and launch.option("--language-model-only") == "true":
        yield "it will take text alone; --no-language-model-only adds images"
    if is_gguf(launch.model) and launch.option("--language-model-only") == "false":
        yield "it will take text alone, as every GGUF file does here: images need the original checkpoint"
    if layout.recipe.is_ours and not launch.option("--tool-call-parser"):
        yield "we know no parser for its tool calls: an agent needs --enable-auto-tool-choice and one"


def _expert_cache_reasons(layout: Layout) -> Iterator[str]:
    described = layouts.describe_expert_cache(layout.run)
    if layout.resident:
        yield f"{described}. {layouts.why_cached(layout.resident)}"
        yield f"--max-model-len and {settings.EXPERT_CACHE} divide the card otherwise"
    else:
        yield described
    chunk = layout.run.config.scheduler_config.max_num_batched_tokens
    if layout.place.is_card:
        advised = f"; --max-num-batched-tokens {PREFILL_TOKENS} reads long ones faster" * (chunk < PREFILL_TOKENS)
        yield f"prompts are read in chunks of {chunk:,} tokens, each of which copies the other experts once{advised}"
