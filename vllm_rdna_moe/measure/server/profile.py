"""Puts loads on a server while its workers record their kernels."""

import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ... import settings
from ...serve import fitting, machine, names, redaction
from ...serve.console import UserError, note, working
from ...serve.processes import interrupt_on_termination
from ...serve.server import Server, ServerError
from .. import store
from . import probing
from .ab.design import TOKENS, token_count
from .profile_results import FORMAT, Profile, Scene, scene_of


class _Steps(NamedTuple):
    """How many steps are let pass, then timed, and then profiled."""

    skipped: int
    timed: int
    profiled: int


_DECODE_ON_A_CARD = _Steps(skipped=8, timed=48, profiled=10)
_DECODE_EMULATED = _Steps(skipped=0, timed=0, profiled=2)
_PREFILL = _Steps(skipped=0, timed=0, profiled=10**9)  # As many as the prompt takes.
_PROFILED = {"ROCPROFILER_REGISTER_ENABLED": "1"}  # An RDNA2 server turns it off, and torch then records no kernel.


@dataclass(frozen=True)
class Load:
    decoding: int
    """Requests that decode together, or 0 for one prefill."""
    context: int
    """The tokens of each prompt."""

    def __str__(self) -> str:
        return f"--decode {self.decoding}x{self.context}" if self.decoding else f"--prefill {self.context}"


DEFAULTS = {
    False: (Load(1, 128), Load(8, 128), Load(1, 16384), Load(0, 2048), Load(0, 16384)),
    True: (Load(1, 4), Load(0, 24)),
}


def loads(decodes: Sequence[str], prefills: Sequence[str]) -> list[Load]:
    """Read loads such as `8x128` and `16k`."""
    found = []
    for text in decodes:
        match = re.fullmatch(rf"\s*(\d{{1,9}})\s*x{TOKENS}", text.lower())
        if not match or not int(match[1]) or not token_count(match[2]):
            raise UserError(f"--decode {text!r}: give the requests and the tokens of each, such as 8x128 or 1x16k")
        found.append(Load(decoding=int(match[1]), context=token_count(match[2])))
    for text in prefills:
        match = re.fullmatch(TOKENS, text.lower())
        if not match or not token_count(match[1]):
            raise UserError(f"--prefill {text!r}: give the tokens of the prompt, such as 512 or 16k")
        found.append(Load(decoding=0, context=token_count(match[1])))
    return list(dict.fromkeys(found))


def run(name: str, arguments: Sequence[str], asked: Sequence[Load], path: Path, start_timeout: float | None) -> None:
    """Start a server and profile it, saving after each load."""
    context = max([probing.CONTEXT, *(2 * load.context for load in asked)])  # With room for the answers.
    recipe = fitting.fit_here(names.identify(name), arguments, context=context, needs_card=True)
    launch = probing.launch(recipe, arguments, _PROFILED)
    interrupt_on_termination()
    found = None
    try:
        with probing.started(launch, path.with_suffix(".log"), "Starting the server", start_timeout) as server:
            found = begin(server, recipe.name, launch.model)
            for scene in scenes(server, asked):
                found.scenes.append(scene)
                FORMAT.save(found, path)
        if not found.emulated:
            with working("Timing the card's memory"):
                found.read_gb_per_s = machine.isolated(peak_gb_per_s, variables=launch.variables)
        found.complete = True
        FORMAT.save(found, path)
    finally:  # After Ctrl-C or a server's crash too.
        if found and found.scenes:
            present(found, path)


def present(found: Profile, path: Path) -> None:
    """Print the tables, and plot beside the file."""
    from .. import plot
    from . import profile_report  # Matplotlib is slow to import.

    print(redaction.text(profile_report.render(found)), flush=True)
    note(f"Results: {path}")
    if found.scenes and not found.emulated:
        found = replace(found, recipe=redaction.address(found.recipe))
        note(f"Plot: {plot.save(profile_report.draw(found), path.with_suffix('.png'))}")


def begin(server: Server, name: str, model: str) -> Profile:
    """Describe a server that is ready, as a profile with no scenes yet."""
    limits = probing.ask(server, "describe")
    return Profile(
        recipe=redaction.address(name),
        model=redaction.address(model),
        device=limits["device"],
        cards=limits["cards"],
        emulated=_is_emulated(server),
        started=store.now(),
        software=store.software(),
        kernels=probing.kernels(server),
    )


def scenes(server: Server, asked: Sequence[Load]) -> Iterator[Scene]:
    """Profile each load, or else the default ones that the server can take."""
    limits, emulated = probing.ask(server, "describe"), _is_emulated(server)
    possible = []
    for load in asked or DEFAULTS[emulated]:
        if problem := _misfit(load, limits, emulated):
            if asked:
                raise UserError(f"{load}: {problem}")
            note(f"Leaving out {load}: {problem}")
        else:
            possible.append(load)
    if not possible:
        raise UserError("no default load fits this server: name smaller ones with --decode and --prefill")
    for load in possible:
        with working(f"Profiling {load}"):
            found = _scene(server, load, limits, emulated)
        yield found


def peak_gb_per_s() -> float:
    """Time the first card's memory. It takes 1 GiB, so no server should be running."""
    import torch

    from ..kernels import ceilings

    return round(ceilings.measure(torch.device("cuda", 0)).read_gb_per_s, 1)


def _is_emulated(server: Server) -> bool:
    return settings.read(server.environment).emulate is not None


def _steps(load: Load, emulated: bool) -> _Steps:
    if not load.decoding:
        return _PREFILL
    return _DECODE_EMULATED if emulated else _DECODE_ON_A_CARD


def _output_tokens(load: Load, limits: Mapping[str, Any], emulated: bool) -> int:
    """The first request must still be decoding when the last has been read in and every step has been taken."""
    if not load.decoding:
        return 1
    others = load.decoding - 1
    reading_in = 2 * others + math.ceil(others * load.context / max(1, limits["chunk"] - load.decoding))
    return (sum(_steps(load, emulated)) + reading_in + 2) * (1 + limits["drafts"])


def _misfit(load: Load, limits: Mapping[str, Any], emulated: bool) -> str | None:
    if load.decoding > limits["requests"]:
        return f"the server takes {limits['requests']} requests at once (--max-num-seqs)"
    if (needed := load.context + _output_tokens(load, limits, emulated)) > limits["context"]:
        return f"with its output it needs {needed} tokens, and the server allows {limits['context']} (--max-model-len)"
    return None


def _scene(server: Server, load: Load, limits: Mapping[str, Any], emulated: bool) -> Scene:
    generator, ordinary = random.Random(str(load)), range(limits["vocabulary"] // 64, limits["vocabulary"] // 2)

    def run() -> None:
        prompts = [generator.choices(ordinary, k=load.context) for _ in range(load.decoding or 1)]
        probing.complete(server, prompts, _output_tokens(load, limits, emulated))

    if not load.decoding and not emulated:
        run()  # A first prompt of this length may compile kernels.
    steps = _steps(load, emulated)
    probing.ask(server, "watch", load.decoding, *steps)
    run()
    watched = probing.ask(server, "watched")
    if watched["steps"] < (steps.profiled if load.decoding else 1):
        raise ServerError(f"{load}: the requests did not run together on one card; its KV cache may be too small")
    if not watched["spans"] and not emulated:
        raise ServerError("torch's profiler saw no kernel on this card; try again with --enforce-eager")
    return scene_of(load.decoding, load.context, **watched)
