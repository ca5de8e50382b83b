"""A recipe or a model, checked by the code that would fit and load it."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from .. import cards as targets
from .. import settings
from ..gguf_names import is_gguf
from ..serve import demo_model, fitting, flags, gguf_files, layouts, machine, names, recipe, speculation
from ..serve.console import UserError, working
from ..serve.dry_run import DryRun, Refusal, configure, dry_run, gib
from ..serve.layouts import Layout
from ..serve.machine import Card, Hardware
from ..serve.recipe import Launch, Recipe
from . import hardware
from .finding import Finding

_EMULATORS_LIMIT = re.compile(r"\bCPU\b|emulated|_EMULATE")
_SUSPECTS = 3  # Flags to try without, in search of the one that a refusal is about. Each try builds the model.


def of_header(subject: Recipe | str, arguments: Sequence[str], environment: Mapping[str, str]) -> Finding | None:
    """Judge a GGUF model by its header, which need not wait for the cards or for vLLM."""
    try:
        return machine.isolated(_of_header, subject, arguments, variables=_variables(environment))
    except UserError as error:
        return Finding("problem", "model", str(error))


def _of_header(subject: Recipe | str, arguments: Sequence[str]) -> Finding | None:
    written = fitting.as_recipe(subject)
    try:
        launch = written.launch(os.environ, arguments)
    except (UserError, settings.SettingError):  # The later checks report it.
        return None
    if not is_gguf(launch.model):
        return None
    try:
        names.check_model(launch.model)
        gguf_files.check_kernels(launch)
        return Finding("ok", "model", f"{launch.model} is {gguf_files.read(launch)}")
    except UserError as error:
        return Finding("problem", "model", _at(written.place_of("--model", os.environ, arguments), str(error)))


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    """A recipe's flags must not look as if the environment had set them."""
    return {
        name: value
        for name, value in environment.items()
        if name in os.environ or not name.startswith(recipe.FLAG_PREFIX)
    }


def diagnose(
    subject: Recipe | str, arguments: Sequence[str], cards: Sequence[Card], environment: Mapping[str, str]
) -> Iterator[Finding]:
    """Check it in a process of its own, which loads vLLM."""
    variables, place = _variables(environment), None
    try:
        if cards or settings.read(variables).emulate:
            place = fitting.place_for(subject, arguments, cards, variables)
            variables |= place.variables
        else:  # Nothing else lets vLLM build a model here.
            kernels = variables.get(settings.KERNELS) or "all"  # Unasked, the emulator leaves 16-bit layers alone.
            variables |= {settings.EMULATE: targets.EMULATED[0], settings.KERNELS: kernels}
            yield Finding("ok", "model", f"with no card here, it is checked on the {targets.EMULATED[0]} emulator")
        with working("Building the model in vLLM, without its weights"):
            found = machine.isolated(findings, subject, place, arguments, variables=variables)
    except UserError as error:
        found = [Finding("problem", "model", str(error))]
    yield from found


def findings(subject: Recipe | str, place: Hardware | None, arguments: Sequence[str] = ()) -> list[Finding]:
    """Check it for these cards, or with None for no card at all."""
    if isinstance(subject, str) and os.path.isfile(subject) and not is_gguf(subject):  # A config under another name.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").symlink_to(Path(subject).absolute())
            return findings(folder, place, arguments)
    try:
        if isinstance(subject, str):
            subject = fitting.as_recipe(subject, place or machine.hardware([], os.environ))
        return list(_of_recipe(subject, place, arguments))
    except UserError as error:
        return [Finding("problem", "model", str(error))]


def _of_recipe(written: Recipe, place: Hardware | None, arguments: Sequence[str]) -> Iterator[Finding]:
    def line(flag: str | None) -> str | None:
        return written.place_of(flag, os.environ, arguments) if flag else None

    launch = written.launch(os.environ, arguments)

    # The parser stops at its first complaint, so take each flag that it complains of out, and ask again.
    removed: list[str] = []
    while complaint := _refusal(launch, _parse):
        flag = _culprit(launch, complaint, _parse)
        if flag and "unrecognized" in complaint:
            fix = f"did you mean {recipe.variable_name(meant)}?" if (meant := flags.intended(flag)) else None
            yield Finding("problem", "recipe", _at(line(flag), f"vLLM has no {flag}"), fix)
        elif not any(name in complaint for name in removed):  # Else it only misses what we took out.
            yield Finding("problem", "recipe", _at(line(flag), complaint))
        if flag is None:
            return
        launch = launch.without(flag)
        removed.append(flag)
    if written.places and not removed:
        yield Finding("ok", "recipe", "vLLM's parser takes every flag")

    layout, on_drafts = None, list[str]()
    try:
        if demo_model.is_missing(launch.model):
            raise UserError("the demo's model is not made yet: run `rdna-moe demo`")
        names.check_model(launch.model)
        if place and not removed:
            layout, on_drafts = speculation.choose(layouts.best_layout(written, arguments, place), arguments, None)
        run = layout.run if layout else dry_run(launch)
    except UserError as error:
        if place is None and _EMULATORS_LIMIT.search(str(error)):
            yield Finding("warning", "model", f"only a machine with a card can check the rest: {error}")
            return
        flag = _culprit(launch, str(error), dry_run) if isinstance(error, Refusal) else None
        yield Finding("problem", "recipe" if line(flag) else "model", _at(line(flag or "--model"), str(error)))
        return

    def blame(reason: str) -> str | None:
        def still_left(changed: Launch) -> None:
            if any(kind.reason == reason for kind in dry_run(changed).model.kinds):
                raise Refusal(reason)

        return line(_culprit(layout.launch if layout else launch, reason, still_left)) if written.places else None

    yield from _layers(run, blame)
    yield from (Finding("ok", "drafts", text) for text in on_drafts)
    if layout:
        yield from _memory(layout, line("--max-model-len"))
    else:
        yield _size(run)
    yield from _host(launch.model, run, layout)


def _host(model: str, run: DryRun, layout: Layout | None) -> Iterator[Finding]:
    if run.expert_caches:
        why = f". {layouts.why_cached(layout.resident)}" if layout and layout.resident else ""
        yield Finding("ok", "expert cache", layouts.describe_expert_cache(run) + why)
        yield hardware.copies(run, layout.place.cards if layout else ())
    if reason := layouts.why_table_stays_in_files(run):
        yield Finding("ok", "memory", f"its n-gram table ({gib(run.table_bytes)}) stays in its files, since {reason}")
    if short := layouts.host_shortage(model, run, layout):
        yield Finding("problem", "memory", short)
    elif kept := layouts.host_bytes(run):
        beside = f"beside about {gib(run.host_working_bytes)} for the server itself"
        yield Finding("ok", "memory", f"the host's memory holds the {gib(kept)} that it keeps there, {beside}")
        if layout and layout.place.is_radeon and (run.expert_caches or kept > run.host_bytes):
            yield from hardware.compaction()


def _memory(layout: Layout, context_line: str | None) -> Iterator[Finding]:
    fit = layout.fit
    if short := layouts.card_shortage(layout):
        yield Finding("problem", "memory", short)
    elif layout.fits:
        shorter = f" with {fit.longest:,} tokens of context" * (fit.longest < fit.asked)
        yield Finding("ok", "memory", f"it fits {layout.place}{shorter}: {fit}")
    else:
        text = _at(context_line, f"about {fit.longest:,} tokens of context fit: {fit}")
        yield Finding("warning", "memory", text, f"vLLM may refuse to start. {layouts.advice(layout)}")


def _parse(launch: Launch) -> None:
    configure(launch, flags_alone=True)


def _layers(run: DryRun, blame: Callable[[str], str | None]) -> Iterator[Finding]:
    """Say what format each kind of layer has, and whose kernel will run it."""
    model = run.model
    if not model.taken and not model.left:
        yield Finding("warning", "model", "it has no experts, which are what our kernels speed up most")
    order = [kind.name for kind in model.kinds]
    for kind in sorted(model.kinds, key=lambda kind: (order.index(kind.name), -kind.weight_bytes)):
        layers = f"{kind.layers} {kind.name.removesuffix('s')} layer{'s' * (kind.layers != 1)}"
        layers += f" ({gib(kind.weight_bytes)})" * bool(kind.weight_bytes)
        text = f"{layers} in {kind.format}: " + ("our kernels" if kind.ours else f"vLLM's {kind.kernel}")
        if kind.ours or not kind.reason:
            yield Finding("ok", "model", text)
        elif kind.name == "experts" and model.leaves_by_choice:
            yield Finding("ok", "model", f"{text}, since {kind.reason}")
        elif kind.name == "experts":
            text = _at(blame(kind.reason), f"{text}, since {kind.reason}")
            yield Finding("warning" if model.taken else "problem", "model", text)
        else:
            yield Finding("warning", "model", f"{text}, since {kind.reason}")


def _size(run: DryRun) -> Finding:
    model, context = run.model, run.config.model_config.max_model_len
    each = f" on each of {run.cards} cards" * (run.cards > 1)
    sizes = f"{gib(run.weight_bytes)}, and {context:,} tokens of context {gib(model.kv_bytes_per_request)}"
    return Finding("ok", "memory", f"the weights take {sizes}{each}; that is not compared with a card")


def _at(place: str | None, text: str) -> str:
    return f"{place}: {text}" if place else text


def _refusal(launch: Launch, check: Callable[[Launch], object]) -> str | None:
    try:
        check(launch)
    except Refusal as refusal:
        return str(refusal)
    return None


def _culprit(launch: Launch, complaint: str, check: Callable[[Launch], object]) -> str | None:
    """Find the flag without which this complaint goes away, among those that share most words with it."""
    said = set(_words(complaint))

    def likeness(name: str) -> tuple[bool, float]:
        words = [word for word in _words(name) if word not in ("enable", "size", "max", "model", "config")] or [name]
        return name in complaint, sum(word in said for word in words) / len(words)

    given: Sequence[str] = list(dict.fromkeys(flag.name for flag in flags.parse(launch.arguments)))
    suspects = sorted((name for name in given if any(likeness(name))), key=likeness, reverse=True)[:_SUSPECTS]
    return next((name for name in suspects if _refusal(launch.without(name), check) != complaint), None)


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())
