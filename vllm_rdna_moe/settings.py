"""The environment, captured at import. Nothing else in the package reads these variables."""

import difflib
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from .cards import EMULATED, Generation

FP32_ACCUM = "VLLM_RDNA2_MOE_FP32_ACCUM"
INT8_ACTIVATIONS = "VLLM_RDNA2_W4A8_SDOT4"
ENABLED = "VLLM_RDNA_MOE"
EMULATE = "VLLM_RDNA_MOE_EMULATE"
KERNELS = "VLLM_RDNA_MOE_KERNELS"
DENSE = "VLLM_RDNA_MOE_DENSE"
EXPERT_CACHE = "VLLM_RDNA_MOE_EXPERT_CACHE"
VARIABLES = (FP32_ACCUM, INT8_ACTIVATIONS, ENABLED, EMULATE, KERNELS, DENSE, EXPERT_CACHE)
BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"  # vLLM's own variable, which we honour.


@dataclass(frozen=True)
class KernelFamily:
    """Where a family's parts are, and when it runs. core/family.py says what its folder holds."""

    folder: str
    """Under families/."""
    op: str
    """Its name for `--op` of `bench` and `cost`."""
    default_on: tuple[Generation, ...] = ("rdna2",)
    """Elsewhere stock vLLM has a good kernel of its own."""
    part: str = "the rest"
    """Where `profile` counts the kernels of csrc/rocm/<folder>, unless an earlier family has that folder."""


# The one list of families, by their names in VLLM_RDNA_MOE_KERNELS. Each one's hook is `plugin.<name>`.
KERNEL_FAMILIES = {
    "experts": KernelFamily(folder="moe", op="experts", part="experts", default_on=get_args(Generation)),
    "router": KernelFamily(folder="moe", op="block", part="routing", default_on=("rdna2", "rdna3", "rdna4")),
    # Before `linear`, which would else take its projections.
    "hyper_connections": KernelFamily(folder="hyper_connections", op="hyper_connections", part="dense layers"),
    "linear": KernelFamily(folder="linear", op="linear", part="dense layers"),
    "attention": KernelFamily(folder="attention", op="attention", part="attention"),
    "linear_attention": KernelFamily(folder="linear_attention", op="linear_attention", part="linear attention"),
    "sparse_attention": KernelFamily(folder="sparse_attention", op="sparse_attention", part="attention"),
}
GGUF_FAMILIES = ("experts", "linear")
"""Those without which a GGUF file cannot run."""
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class SettingError(ValueError):
    """A variable holds a value that means nothing, or contradicts another."""


@dataclass(frozen=True)
class CacheSize:
    """The size of the expert cache on each card. As text, it is a value of the variable."""

    amount: float
    unit: Literal["GiB", "%"]
    """GiB cover all that the cache takes of the card. A share of the experts does not count the staging buffers."""

    def __str__(self) -> str:
        return f"{self.amount:.9f}".rstrip("0").rstrip(".") + ("%" if self.unit == "%" else "")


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
    kernels: frozenset[str] | None = None
    """Those of KERNEL_FAMILIES that were asked for. None: the card's default."""
    dense_int8: bool = False
    """A checkpoint's 16-bit dense layers are quantised as they load."""
    expert_cache: CacheSize | None = None
    """The experts lie in host memory, and each card caches this much of them."""

    def is_on(self, *, has_radeon: bool) -> bool:
        """Tell whether the plugin does anything in vLLM."""
        return bool(self.emulate or has_radeon) if self.enabled is None else self.enabled

    def kernels_on(self, generation: Generation) -> frozenset[str]:
        """Return the kernel families that vLLM gets from us on a card of this generation."""
        if self.enabled is False:
            return frozenset()
        if self.kernels is not None:
            return self.kernels
        return frozenset(
            name for name, family in KERNEL_FAMILIES.items() if self.emulate or generation in family.default_on
        )

    def gguf_obstacle(self) -> str | None:
        """Say which variable keeps a GGUF file from our kernels. No card's defaults do, as it has no others."""
        if self.enabled is False:
            return f"{ENABLED}=0 turns the plugin off"
        lacking = [name for name in GGUF_FAMILIES if self.kernels is not None and name not in self.kernels]
        return f"{KERNELS} leaves out {' and '.join(lacking)}" if lacking else None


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


def _kernels(environment: Mapping[str, str]) -> frozenset[str] | None:
    names = _word(environment, KERNELS).replace(",", " ").split()
    if names in (["all"], ["none"]):
        return frozenset(KERNEL_FAMILIES if names == ["all"] else ())
    for name in names:
        if name not in KERNEL_FAMILIES:
            meant = difflib.get_close_matches(
                name, (*KERNEL_FAMILIES, *(("all", "none") if len(names) == 1 else ())), 1
            )
            raise SettingError(
                f"{KERNELS}={environment[KERNELS]!r} is not understood: {f'did you mean {meant[0]}? ' if meant else ''}"
                f"It takes all, none, or a comma list of {', '.join(KERNEL_FAMILIES)}"
            )
    return frozenset(names) or None


def _dense_int8(environment: Mapping[str, str]) -> bool:
    word = _word(environment, DENSE)
    if word not in ("", "int8") and _SWITCH.get(word) is not False:
        raise SettingError(f"{DENSE}={environment[DENSE]!r} is not understood: use int8 or off")
    return word == "int8"


def _expert_cache(environment: Mapping[str, str]) -> CacheSize | None:
    word = _word(environment, EXPERT_CACHE)
    if not word or _SWITCH.get(word) is False:
        return None
    if found := re.fullmatch(r"(\d{1,6}(?:\.\d*)?|\.\d+) *(%|gib|)", word):
        size = CacheSize(float(found[1]), "%" if found[2] == "%" else "GiB")
        if size.amount > 0 and (size.unit == "GiB" or size.amount <= 100):
            return size
    raise SettingError(
        f"{EXPERT_CACHE}={environment[EXPERT_CACHE]!r} is not understood: use a size in GiB, such as 12, a share of "
        "the experts up to 100%, such as 40%, or off"
    )


def read(environment: Mapping[str, str]) -> Settings:
    """Interpret an environment. Case and surrounding spaces do not matter, and empty means unset."""
    settings = Settings(
        fp32_accum=_switch(environment, FP32_ACCUM) is not False,
        int8_activations=bool(_switch(environment, INT8_ACTIVATIONS)),
        enabled=_switch(environment, ENABLED),
        emulate=_emulated_target(environment),
        # vLLM reads it as an integer, and reports any other value itself.
        batch_invariant=_word(environment, BATCH_INVARIANT).lstrip("0").isdigit(),
        kernels=_kernels(environment),
        dense_int8=_dense_int8(environment),
        expert_cache=_expert_cache(environment),
    )
    if settings.batch_invariant and not settings.fp32_accum and settings.enabled is not False:
        raise SettingError(
            f"{FP32_ACCUM}=0 selects the CAS epilogue, whose last bits depend on arrival order, "
            f"but {BATCH_INVARIANT}=1 asks for repeatable bits: unset one of them"
        )
    return settings


_AT_IMPORT = dict(os.environ)


@functools.cache
def snapshot() -> Settings:
    """Return what the environment asked for when the package was imported. A bad value raises here, on first use."""
    return read(_AT_IMPORT)


def recapture() -> None:
    """Capture the environment again, in a forked process that was given variables of its own."""
    _AT_IMPORT.clear()
    _AT_IMPORT.update(os.environ)
    snapshot.cache_clear()
