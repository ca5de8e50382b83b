"""The doctor's checks, in order."""

import contextlib
import importlib.util
import os
from collections.abc import Collection, Iterator, Mapping, Sequence

from .. import cards as targets
from .. import settings
from ..plugin.rdna2 import radeon
from ..serve import machine, names, redaction
from ..serve.console import UserError
from ..serve.machine import ProbeError, TorchBuild, isolated
from ..serve.recipe import Recipe
from . import checks, hardware, model, setup
from .finding import Finding

_SEND = "send us the file that `rdna-moe report` writes"


def diagnose(
    name: str | None, versions: Mapping[str, str | None], run_kernels: bool = True, arguments: Sequence[str] = ()
) -> Iterator[Finding]:
    """Check this machine, and then the recipe or model of that name under these flags of vLLM's."""
    redaction.arguments(arguments)
    try:
        subject = names.identify(name) if name else None
    except UserError as error:
        yield Finding("problem", "model", str(error))
        return
    from_recipe = subject.values if isinstance(subject, Recipe) else {}
    environment = {**from_recipe, **os.environ}
    try:
        asked = settings.read(environment)
    except settings.SettingError:  # Reported below; the other checks go on without the user's own settings.
        environment |= {name: from_recipe.get(name, "") for name in settings.VARIABLES} | {
            settings.BATCH_INVARIANT: "0"
        }
        asked = settings.read({settings.EMULATE: environment[settings.EMULATE]})

    yield from setup.packages(versions)
    yield from setup.plugins(environment)
    yield from setup.variables(os.environ, from_recipe)
    if versions["torch"] is None:
        return
    if subject and versions["vllm"] and (header := model.of_header(subject, arguments, environment)):
        yield header
        if header.status == "problem":
            return
    try:
        torch = isolated(machine.torch_build, variables=environment)
    except ProbeError as error:
        yield Finding("problem", "torch", f"cannot list the cards: {error}", "reinstall torch for your ROCm release")
        return
    yield from _hardware(torch, versions, environment, asked)
    if run_kernels:
        yield from _self_checks(torch, environment, asked)
    if subject and versions["vllm"]:
        yield from model.diagnose(subject, arguments, torch.cards, environment)


def _hardware(
    torch: TorchBuild, versions: Mapping[str, str | None], environment: Mapping[str, str], asked: settings.Settings
) -> Iterator[Finding]:
    other = f"CUDA {torch.cuda}" if torch.cuda else "the CPU"
    yield Finding("ok", "rocm", f"HIP {torch.hip}" if torch.hip else f"none: torch is built for {other}")
    yield from hardware.cards(torch, radeon.driver_cards(), asked)
    if asked.emulate or not hardware.radeons(torch, asked):
        return
    yield from hardware.faults(environment)
    yield from setup.c_compiler(environment)
    for index, in_use in hardware.in_use(torch, asked):
        yield from hardware.board(index, in_use.address)
    yield from hardware.peers([card for _, card in hardware.in_use(torch, asked)])
    if importlib.util.find_spec("amdsmi"):  # One that is missing is among the faults.
        try:
            yield from hardware.amdsmi(isolated(machine.amdsmi_cards), torch)
        except ProbeError:
            yield from hardware.amdsmi(0, torch)
    for card in hardware.radeons(torch, asked):
        yield hardware.built_for("torch", torch.architectures, card)
        if versions["vllm"]:
            yield hardware.vllm_built_for(card)


def _self_checks(torch: TorchBuild, environment: Mapping[str, str], asked: settings.Settings) -> Iterator[Finding]:
    cards = [] if asked.emulate else hardware.in_use(torch, asked)
    for index, card in cards:
        try:
            isolated(checks.torch_kernels, f"cuda:{index}", variables=environment)
        except ProbeError as error:
            fix = (
                f"install torch[device-{card.architecture}] from the index that torch came from (docs/using/install.md)"
            )
            yield Finding("problem", "torch", f"its own kernels fail on card {index}: {error}", fix)
            continue
        kind = targets.RADEONS[card.architecture].family if card.architecture in targets.RADEONS else "nvidia"
        yield from _families(f"cuda:{index}", asked.kernels_on(kind), environment, asked)
        with contextlib.suppress(ProbeError):  # Then the families have failed too, and say why.
            yield Finding("ok", "card", f"{index}: {isolated(checks.target, f'cuda:{index}', variables=environment)}")
        yield _triton(index, environment)
        yield _graph(index, environment)
    if not cards:
        yield from _families("cpu", settings.KERNEL_FAMILIES, environment, asked)


def _families(
    device: str, in_use: Collection[str], environment: Mapping[str, str], asked: settings.Settings
) -> Iterator[Finding]:
    for family in settings.KERNEL_FAMILIES:
        try:
            yield Finding("ok", "self-check", isolated(checks.family, family, device, asked, variables=environment))
        except ProbeError as error:
            text = f"{family} failed on {device}: {error}"
            if family in in_use:
                others = (
                    ",".join(name for name in settings.KERNEL_FAMILIES if name in in_use and name != family) or "none"
                )
                fix = f"{_SEND}; meanwhile {settings.KERNELS}={others} leaves this family to vLLM"
                yield Finding("problem", "self-check", text, fix)
            else:
                yield Finding("warning", "self-check", f"{text}; a server would not use this family here", _SEND)


def _triton(index: int, environment: Mapping[str, str]) -> Finding:
    try:
        isolated(checks.triton_bf16, f"cuda:{index}", variables=environment)
    except ProbeError as error:
        fix = "mend any problem with triton or its compiler above; if there is none, send us `rdna-moe doctor --json`"
        return Finding("problem", "triton", f"a bf16 multiply fails on card {index}: {error}", fix)
    return Finding("ok", "triton", f"a bf16 multiply is right on card {index}")


def _graph(index: int, environment: Mapping[str, str]) -> Finding:
    try:
        isolated(checks.graph, f"cuda:{index}", variables=environment)
    except ProbeError as error:
        fix = "send us `rdna-moe doctor --json`; meanwhile --enforce-eager serves without graphs, and more slowly"
        return Finding("problem", "graph", f"recording and replaying fails on card {index}: {error}", fix)
    return Finding("ok", "graph", f"a recorded step replays rightly on card {index}")
