"""How the kernel families enter vLLM. Each has a module `plugin.<name>`, whose `HOOK` says all that it does there."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import vllm
from torch import Tensor
from vllm.platforms import current_platform

from .. import cards, settings
from ..checkpoints import Declined
from ..checkpoints.gguf import METHOD
from ..core import self_check
from ..runtime import device_for
from ..settings import snapshot
from . import decisions, patching
from .decisions import Decision, Outcome
from .patching import Mismatch, Patch

Weights = Iterable[tuple[str, Tensor]]

# The modules whose `PATCHES` guard against wrong answers, each with what is lost without them. Every family needs them.
_GUARDS = {
    "checkpoint": "a checkpoint's quantisation settings are not checked",
    "load_weights": "nothing checks that a checkpoint's tensors are all used, and that none is missing",
}
_MOVED = (Mismatch, ImportError, AttributeError)
"""What an installation raises if vLLM is not as it was."""

_log = logging.getLogger("vllm.rdna_moe")


@dataclass(frozen=True, kw_only=True)
class Hook:
    """One family's way into vLLM. Its functions take a model that vLLM has built, and then vLLM's `ModelConfig`."""

    patches: Sequence[Patch] = ()
    """They are made at start-up, all or none."""
    model_patches: Sequence[Patch] = ()
    """Those of one model's own code. `adopt` makes them when it meets that model, or leaves its layers to vLLM."""
    take_weights: Callable[[Any, Weights], Weights] = lambda model, weights: weights
    """Loads the tensors that the model would not hand to our layers, and passes on the rest."""
    adopt: Callable[[Any, Any], None] = lambda model, model_config: None
    """Takes layers once their weights are in. It launches nothing, so a model on the meta device will do."""
    describe: Callable[[Any, Any], Iterable[Decision]]
    """Gives a record for each layer of the family's sort, and changes nothing. A dry run asks even if it is off."""
    check: Callable[[Any, torch.device], None] = lambda model, device: None
    """Compiles and checks the kernels, unless the layers' methods have done so as vLLM finished loading."""
    summarise: Callable[[Sequence[Decision], str], str] = decisions.count_formats
    """Words the log's line, from the layers that were taken and the name of the card."""


_on: dict[str, Hook] = {}
_no_gguf: str | None = "the plugin has not started"


def is_on(family: str) -> bool:
    return family in _on


def install(wanted: Collection[str]) -> None:
    """Install the guards, and each wanted family whole or not at all."""
    no_guard = None
    for module in _GUARDS if wanted else ("checkpoint",):
        try:
            patching.install(_module(module).PATCHES)
        except _MOVED as error:
            no_guard = _reason(error)
            _log.warning("rdna_moe: %s, since %s. vLLM may answer wrongly", _GUARDS[module], no_guard)
    for family in (name for name in settings.KERNEL_FAMILIES if name in wanted):
        if reason := no_guard or _install(family):
            _decline(family, reason)
    _log.info("rdna_moe: kernel families: %s", ", ".join(_on) or "none")
    if snapshot().expert_cache:
        _install_expert_cache()
    global _no_gguf
    _no_gguf = _install_gguf(wanted)


def why_no_gguf() -> str | None:
    """Say why a GGUF file cannot run in this process, if it cannot."""
    return _no_gguf


def _install_gguf(wanted: Collection[str]) -> str | None:
    """Return the reason, if that cannot be done. Where `linear` is off by default, it still serves such a file."""
    for family in settings.GGUF_FAMILIES:
        if not is_on(family) and (family in wanted or family == "experts"):
            return f"those of the family {family} are off"
    try:
        for patch in () if is_on("linear") else _module("linear").HOOK.patches:
            patch.check()
        patching.install(_module("gguf.loading").PATCHES)
    except _MOVED as error:
        return _reason(error)
    return None


def _install_expert_cache() -> None:
    """The model may not fit the card without it, so there is nothing to fall back on."""
    reason = "our kernels for experts are off" if not is_on("experts") else None
    try:
        if reason is None:
            patching.install(_module("experts.cache").PATCHES)
    except _MOVED as error:
        reason = _reason(error)
    if reason:
        raise RuntimeError(f"rdna_moe: {settings.EXPERT_CACHE} cannot work, since {reason}")


def _install(family: str) -> str | None:
    """Return the reason, if the family cannot be installed."""
    try:
        hook = _module(family).HOOK
        patching.install(hook.patches)
    except _MOVED as error:
        return _reason(error)
    _on[family] = hook
    return None


def _decline(family: str, reason: str) -> None:
    if snapshot().enabled:
        raise RuntimeError(
            f"rdna_moe: {settings.ENABLED}=1 requires our {family} kernels, but {reason}. "
            f"To serve without them, name the other families in {settings.KERNELS}"
        )
    summary = f"{family}: every layer stays on vLLM's kernel, since {reason}"
    decisions.publish([Outcome(family=family, summary=summary, reason=reason)])


def _module(name: str) -> Any:
    return import_module(f".{name}", __package__)


def _reason(error: Exception) -> str:
    if isinstance(error, ImportError) and (error.name or "").startswith("vllm_rdna_moe"):
        raise error  # A fault of ours must not be blamed on vLLM.
    return f"vLLM {vllm.__version__} has moved what the plugin hooks into ({error})"


def patches() -> dict[str, Sequence[Patch]]:
    """List the patches of each guard, of the expert cache, of GGUF files and of each family."""
    groups = {name: (*_module(name).PATCHES, *getattr(_module(name), "MODEL_PATCHES", ())) for name in _GUARDS}
    hooks = {name: _module(name).HOOK for name in settings.KERNEL_FAMILIES}
    for name, module in (("expert_cache", _module("experts.cache")), ("gguf", _module("gguf.loading"))):
        groups[name] = (*module.PATCHES, *module.WORKER_PATCHES)
    return {**groups, **{name: (*hook.patches, *hook.model_patches) for name, hook in hooks.items()}}


def take_weights(model: Any, weights: Weights) -> Weights:
    for hook in _on.values():
        weights = hook.take_weights(model, weights)
    return weights


def _serving(model_config: Any) -> dict[str, Hook]:
    """Return the families that run layers of a model. A GGUF file's dense layers have no kernel but ours."""
    if model_config.quantization != METHOD:
        return dict(_on)
    unasked = ("hyper_connections",) if snapshot().kernels is None else ()  # Nor have those, if they are quantised.
    serving = (*_on, *settings.GGUF_FAMILIES, *unasked)
    return {name: _module(name).HOOK for name in settings.KERNEL_FAMILIES if name in serving}


def adopt(model: Any, model_config: Any) -> None:
    for hook in _serving(model_config).values():
        hook.adopt(model, model_config)


def describe(model: Any, model_config: Any, *, even_if_off: bool = False) -> list[Decision]:
    """Return each layer's record. Where two families describe one layer, it is the first's that is on."""
    hooks = _serving(model_config)
    for family in settings.KERNEL_FAMILIES if even_if_off else ():
        with contextlib.suppress(*_MOVED):  # It has declined, and the log has said so.
            hooks.setdefault(family, _module(family).HOOK)
    found: dict[tuple[str, str], Decision] = {}
    for hook in hooks.values():
        for decision in hook.describe(model, model_config):
            found.setdefault((decision.kind, decision.layer), decision)
    return list(found.values())


def finish(model: Any, described: Sequence[Decision], device: torch.device) -> None:
    """Check the kernels of a model that is loaded, and only then say that they run."""
    serving = dict.fromkeys([*_on, *(each.family for each in described if each.ours)])
    for family in serving:
        (_on.get(family) or _module(family).HOOK).check(model, device)
    decisions.publish([_outcome(family, described, device) for family in serving])


def _outcome(family: str, described: Sequence[Decision], device: torch.device) -> Outcome:
    own = tuple(each for each in described if each.family == family)
    summary = f"{family}: no layer runs on our kernels"
    if taken := [each for each in own if each.ours]:
        place = device_for(device).target.name + (" (emulated)" if snapshot().emulate else "")
        summary = _module(family).HOOK.summarise(taken, place)
    if left := sum(each.reason is not None for each in own):
        summary += f"; {left} left to vLLM"
    return Outcome(family=family, summary=summary, decisions=own)


# What the hooks share.


@dataclass(frozen=True, kw_only=True)
class LoadedLayers:
    """A sort of layer that vLLM builds as its own, and that a family takes once the weights are in.

    Once decided, a layer has its case, or the reason against one, as `rdna_moe`. The methods are a `Hook`'s.
    """

    family: str
    kind: str
    matches: Callable[[Any], bool]
    take: Callable[[Any, Any], Any]
    """Given a layer and the `ModelConfig`, it returns the case, or raises `Declined` or `Mismatch` and changes nothing.

    The case's `shape` words the layer's format.
    """
    stock_kernel: Callable[[Any], str]
    """vLLM's name for what runs a layer that is left."""

    def adopt(self, model: Any, model_config: Any) -> None:
        for _, layer, decided in self._of(model):
            if decided is None:
                try:
                    layer.rdna_moe = self.take(layer, model_config)
                except (Declined, Mismatch) as reason:
                    layer.rdna_moe = str(reason)

    def describe(self, model: Any, model_config: Any) -> Iterator[Decision]:
        for name, layer, decided in self._of(model):
            record = functools.partial(Decision, family=self.family, layer=name, kind=self.kind)
            if isinstance(decided, str | None):
                yield record(kernel=self.stock_kernel(layer), reason=decided)
            else:
                yield record(format=str(decided.shape), ours=True)

    def check(self, model: Any, device: torch.device) -> None:
        for layer in self.taken(model):
            self_check.check(layer.rdna_moe, device)

    def taken(self, model: Any) -> list[Any]:
        return [layer for _, layer, decided in self._of(model) if not isinstance(decided, str | None)]

    def _of(self, model: Any) -> Iterator[tuple[str, Any, Any]]:
        for name, layer in model.named_modules():
            if self.matches(layer):
                yield name, layer, getattr(layer, "rdna_moe", None)


@contextlib.contextmanager
def declining() -> Iterator[None]:
    """A ValueError inside says what the kernels do not take, and becomes the reason to leave a layer to vLLM."""
    try:
        yield
    except ValueError as error:
        raise Declined(str(error)) from error


def check_device() -> None:
    """Raise `Declined` unless our kernels can run on this worker's device."""
    if snapshot().emulate and current_platform.is_cpu():
        return
    if not current_platform.is_cuda_alike():
        raise Declined(f"vLLM runs on {current_platform.device_type or 'no device'}, not on a Radeon")
    if torch.version.hip:
        with declining():
            cards.radeon(torch.cuda.get_device_properties(torch.cuda.current_device()).gcnArchName)


def is_draft(model: Any) -> bool:
    """Tell whether a model is the draft head (MTP) in another's checkpoint. It only proposes, so it may be rounded."""
    return getattr(model, "rdna_moe_is_draft", False)


def weight_bytes(part: Any) -> int:
    """Count what a layer or a whole model will hold once it is loaded."""
    held = {tensor: tensor.nbytes for tensor in (*part.parameters(), *part.buffers())}
    for module in part.modules():  # Some of our methods quantise a layer as loading ends.
        if each := getattr(getattr(module, "quant_method", None), "bytes_per_weight", None):
            for name, weights in module.named_parameters(recurse=False):
                if name in ("weight", "w13_weight", "w2_weight"):
                    held[weights] = int(weights.numel() * each)
    return sum(held.values())
