"""The environment, read once at import. Nothing else in the package reads these variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from .targets import EMULATED

FP32_ACCUM = "VLLM_RDNA2_MOE_FP32_ACCUM"
INT8_ACTIVATIONS = "VLLM_RDNA2_W4A8_SDOT4"
ENABLED = "VLLM_RDNA_MOE"
EMULATE = "VLLM_RDNA_MOE_EMULATE"
VARIABLES = (FP32_ACCUM, INT8_ACTIVATIONS, ENABLED, EMULATE)
BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"  # vLLM's own variable, which we honour.

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class SettingError(ValueError):
    """A variable holds a value that means nothing, or contradicts another."""


@dataclass(frozen=True)
class Settings:
    """What the variables ask for."""

    fp32_accum: bool
    """The fp32-scratch epilogue, else CAS-64."""
    int8_activations: bool
    """int8 activations wherever they are faster."""
    enabled: bool | None
    """True: required. False: stock vLLM. None: on a supported Radeon."""
    emulate: str | None
    """The target that vLLM's experts are emulated as, if any."""
    batch_invariant: bool
    """A token's output has the same bits in any batch."""


def _word(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name, "").strip().lower()


def _switch(environment: Mapping[str, str], name: str) -> bool | None:
    word = _word(environment, name)
    if word and word not in _SWITCH:
        raise SettingError(f"{name}={environment[name]!r} is not understood: use 1, true, on, 0, false or off")
    return _SWITCH.get(word)


def _emulated_target(environment: Mapping[str, str]) -> str | None:
    word = _word(environment, EMULATE)
    if not word or _SWITCH.get(word) is False:
        return None
    if word not in EMULATED:
        raise SettingError(f"{EMULATE}={environment[EMULATE]!r} is not understood: use one of {', '.join(EMULATED)}")
    return word


def read(environment: Mapping[str, str]) -> Settings:
    """Interpret an environment. Case and surrounding spaces do not matter, and empty means unset."""
    settings = Settings(
        fp32_accum=_switch(environment, FP32_ACCUM) is not False,
        int8_activations=bool(_switch(environment, INT8_ACTIVATIONS)),
        enabled=_switch(environment, ENABLED),
        emulate=_emulated_target(environment),
        # vLLM reads it as an integer, and reports any other value itself.
        batch_invariant=_word(environment, BATCH_INVARIANT).lstrip("0").isdigit(),
    )
    if settings.batch_invariant and not settings.fp32_accum and settings.enabled is not False:
        raise SettingError(
            f"{FP32_ACCUM}=0 selects the CAS epilogue, whose last bits depend on arrival order, "
            f"but {BATCH_INVARIANT}=1 asks for repeatable bits: unset one of them"
        )
    return settings


SNAPSHOT = read(os.environ)
