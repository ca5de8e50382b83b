"""What happens when a vLLM process loads the plugin."""

import contextlib
import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch
import vllm
import vllm.envs

from .. import __version__, cards, settings
from ..settings import snapshot
from . import TESTED, cache_metrics, collectives, is_tested, is_too_old, ngram, patching, rdna2
from .gguf import arguments as gguf_arguments
from .patching import Mismatch, Patch, Repair
from .rdna2 import faults, radeon, triton_repairs

_log = logging.getLogger("vllm.rdna_moe")  # vLLM prints no logger outside its own name.


def register() -> None:
    """Make the repairs and install the kernel families that apply here, unless the plugin is off.

    The card is not queried here: this also runs in processes that must not initialise a GPU before they fork.
    """
    asked = snapshot()
    is_on = asked.is_on(has_radeon=bool(torch.version.hip))
    if not is_on and asked.expert_cache:
        cause = f"{settings.ENABLED}=0 turns it off" if asked.enabled is False else "there is no Radeon"
        raise RuntimeError(f"rdna_moe: {settings.EXPERT_CACHE} needs the plugin, but {cause}. Unset it")
    if not is_on:
        if any(name in os.environ for name in settings.VARIABLES):
            _DECLARE_VARIABLES.make()
        if asked.kernels and asked.enabled is None:
            _log.warning("rdna_moe: without a Radeon, %s needs %s=1", settings.KERNELS, settings.ENABLED)
        if "vllm.engine.arg_utils" in sys.modules:  # Then all that it does is to say why a GGUF file cannot be served.
            with contextlib.suppress(Mismatch):
                patching.install(gguf_arguments.REPAIR.patches)
        return
    import_module("..families.moe.op", __package__)  # First, so that a fault of ours is not blamed on vLLM.
    if is_too_old(vllm.__version__):
        raise RuntimeError(
            f"rdna_moe: vLLM {vllm.__version__} is too old: install vLLM {TESTED[0]}, or set "
            f"{settings.ENABLED}=0 to serve without the plugin"
        )
    if not is_tested(vllm.__version__):
        tested = ", ".join(TESTED)
        _log.warning("rdna_moe: vLLM %s is untested (tested: %s); trying it", vllm.__version__, tested)
    if torch.version.hip and not asked.emulate:
        for fault in faults.faults(os.environ):
            _log.log(logging.ERROR if fault.status == "problem" else logging.WARNING, "rdna_moe: %s", fault)
    generation = _card_generation()
    for repair in repairs_for("emulated" if asked.emulate else generation):
        repair.make()
    from . import families  # Only now, as the repairs must precede what it imports of vLLM.

    families.install(asked.kernels_on(generation))
    gguf_arguments.REPAIR.make()


def repairs_for(platform: str) -> Iterator[Repair]:
    """Yield start-up's repairs in order, for `emulated` or for a generation of cards.

    Each module is imported only when the repairs before it are made, since vLLM reads some settings on import.
    """
    yield from (_HOLD_EARLY_LINES, _DECLARE_VARIABLES, *collectives.REPAIRS)
    if platform == "emulated":
        from . import emulated

        yield from emulated.REPAIRS
    if platform == "rdna2":
        yield from (*rdna2.REPAIRS, *triton_repairs.REPAIRS)
        from .rdna2 import stand_ins

        if stand_ins.are_needed():
            yield from stand_ins.REPAIRS
        try:
            from .attention import LATENT_PREFILL_IN_TORCH
        except ImportError as error:
            _log.warning("rdna_moe: a model with latent attention may not start, since its repair fails (%s)", error)
        else:
            yield LATENT_PREFILL_IN_TORCH
    if platform.startswith("rdna"):
        yield from (ngram.EXACT_SIZES, ngram.REPAIR)
    yield cache_metrics.REPAIR


def _card_generation() -> cards.Generation:
    """Tell the generations apart as far as their repairs and their default kernels differ."""
    from vllm.platforms import current_platform

    if emulated := snapshot().emulate:
        return cards.radeon(emulated).family
    if not torch.version.hip:
        return "nvidia"
    kind = type(current_platform)
    return "rdna2" if f"{kind.__module__}.{kind.__name__}" == radeon.PLATFORM else "rdna3"


class _EarlyLines(logging.Filter):
    """Keeps what we have to tell until vLLM has set its logging up. Warnings reach stderr without that."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[logging.LogRecord] = []

    def hold(self) -> None:
        if not _log.hasHandlers():
            _log.setLevel(logging.INFO)
            _log.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            self._held.append(record)
        return record.levelno >= logging.WARNING

    def release_after(self, configure: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        configure(*args, **kwargs)
        if self in _log.filters:
            _log.removeFilter(self)
            _log.setLevel(logging.NOTSET)
            for record in self._held:
                _log.log(record.levelno, record.getMessage())
            self._held.clear()


def _declare_variables() -> None:
    """Make vLLM know our variables, and key torch.compile's cache by what they mean and by our version."""

    def all_settings() -> str:
        values = dataclasses.asdict(snapshot())
        return repr({name: sorted(value) if isinstance(value, frozenset) else value for name, value in values.items()})

    vllm.envs.environment_variables.update(
        {name: functools.partial(os.environ.get, name) for name in settings.VARIABLES},
        VLLM_RDNA_MOE_SETTINGS=all_settings,
        VLLM_RDNA_MOE_VERSION=lambda: __version__,
    )


_early_lines = _EarlyLines()
_HOLD_EARLY_LINES = Repair(
    name="hold_early_lines",
    if_skipped="The plugin's first log lines may be lost, though not its warnings.",
    patches=[
        Patch(
            target="vllm.logger:_configure_vllm_root_logger",
            parameters="...",
            wrapper=_early_lines.release_after,
            action=_early_lines.hold,
            why="vllm serve loads plugins before it sets its logging up, so our first lines would be lost.",
            until="vLLM sets its logging up first.",
        )
    ],
)
_DECLARE_VARIABLES = Repair(
    name="declare_variables",
    if_skipped="vLLM may call the plugin's variables unknown and keep them from Ray workers, and torch.compile may "
    "reuse code that it compiled under other settings. Set VLLM_DISABLE_COMPILE_CACHE=1.",
    patches=[
        Patch(
            target="vllm.envs:environment_variables",
            action=_declare_variables,
            why="vLLM calls any other VLLM_ variable misspelt, keeps it from Ray workers, and leaves it out of the "
            "key of torch.compile's cache, which also ignores the bodies of ops.",
            until="vLLM lets a plugin declare variables.",
        )
    ],
)
