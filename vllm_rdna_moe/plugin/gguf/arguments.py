"""The way in. Once `EngineArgs` holds a file's folder in place of its name, vLLM sees an ordinary checkpoint.

Workers get their config from there. The API server keeps its own copy of the name, so that is the one it serves.
"""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, NoReturn

import torch

from ...gguf_names import Draft, is_gguf, on_the_hub
from ...settings import ENABLED, snapshot
from ..decisions import log_once
from ..patching import Patch, Repair

_OTHER_PLUGIN = "vllm-gguf-plugin"
_ITS_WORD = "gguf"  # For its load format, quantiser and config format. Users who come from it pass them too.


def refuse(name: str, reason: str) -> NoReturn:
    from ...checkpoints.gguf import GgufError

    raise GgufError(f"rdna_moe: {name} cannot be served, since {reason}")


def _with_a_folder(stock: Callable[..., Any], arguments: Any, *rest: Any, **keywords: Any) -> Any:
    # The other plugin moves the name to `model_weights`, if its wrapper is outside ours.
    name = next((each for each in (arguments.model_weights, arguments.model) if each and _is_for_us(each)), None)
    has_other = "vllm_gguf_plugin" in sys.modules
    if name is None:
        draft = Draft.asked_by(_speculation(arguments), arguments.model)
        if draft and draft.name and _is_on() and not has_other:
            refuse(arguments.model, f"its draft {draft.name} is a GGUF file, which can draft only for a GGUF model")
        return stock(arguments, *rest, **keywords)
    _spare_refusals_a_traceback()
    if _is_on():
        head = _swap(arguments, str(name))
        line = f"{name} is loaded by vllm-rdna-moe{f', and not by {_OTHER_PLUGIN}' if has_other else ''}"
        line += f". Its draft head is {head}" if head else ""
    elif has_other:
        line = f"{name} is left to {_OTHER_PLUGIN}, as {_why_off()}"
    else:
        refuse(name, f"a GGUF file runs only on our kernels, and {_why_off()}")
    config = stock(arguments, *rest, **keywords)
    log_once(line, topic=line)  # Only now has vLLM set its logging up.
    return config


@functools.cache
def _spare_refusals_a_traceback() -> None:
    """`vllm serve` catches nothing, so the one line that matters would end a screen of its own calls."""
    from ...checkpoints.gguf import GgufError

    usual = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, GgufError):
            print(error, file=sys.stderr)
        else:
            usual(kind, error, traceback)

    sys.excepthook = show


def _is_on() -> bool:
    return snapshot().is_on(has_radeon=bool(torch.version.hip))


def _is_for_us(name: str) -> bool:
    """One of vLLM's own models keeps a GGUF file beside its config.json. With the plugin off, such a name is vLLM's."""
    if _is_on() or not is_gguf(name):
        return is_gguf(name)
    hub = on_the_hub(name)
    return bool(hub.tag or hub.file) if hub else not Path(name, "config.json").exists()


def _why_off() -> str:
    if snapshot().enabled is False:
        return f"{ENABLED}=0 turns the plugin off"
    return f"without a Radeon the plugin is off unless {ENABLED}=1"


def _speculation(arguments: Any) -> dict[str, Any]:
    """Return the fields of --speculative-config, with those that are given as flags of their own."""
    twins = {"method": arguments.spec_method, "model": arguments.spec_model}
    fields = {key.replace("-", "_"): value for key, value in (arguments.speculative_config or {}).items()}
    return {key: value for key, value in twins.items() if value} | fields


def _swap(arguments: Any, name: str) -> str | None:
    """Return the file of the model's draft head, if that is another."""
    from ...checkpoints import gguf
    from ...checkpoints.files import names_draft_head
    from .. import families

    if reason := snapshot().gguf_obstacle() or families.why_no_gguf():
        refuse(name, f"a GGUF file runs only on our kernels, and {reason}")
    for option in ("load_format", "config_format"):
        if getattr(arguments, option).lower() == _ITS_WORD:
            setattr(arguments, option, "auto")
    if arguments.quantization in (_ITS_WORD, gguf.METHOD):
        arguments.quantization = None
    if reason := _obstacle(arguments, name):
        refuse(name, reason)

    def folder_for(file: str, revision: str | None, draft: Draft | None = None) -> str:
        return str(gguf.folder_for(file, revision, arguments.download_dir, token=arguments.hf_token, draft=draft))

    drafts = _speculation(arguments)
    draft = Draft.asked_by(drafts, name)
    folder = folder_for(name, arguments.revision, draft)
    config = SimpleNamespace(**json.loads(Path(folder, "config.json").read_bytes()))
    if (draft or drafts.get("method") == "mtp") and not names_draft_head(config):
        named = "--spec-model FILE.gguf names one"
        refuse(name, f"drafts by the method mtp need a draft head, and none is in the file or lies with it. {named}")
    if drafts.get("model") == name or (draft and draft.name):
        arguments.speculative_config = {"method": "mtp"} | drafts | {"model": folder}
        arguments.spec_method = arguments.spec_model = None
    if is_gguf(tokenizer := str(arguments.tokenizer or name)):
        of_tokenizer = folder if tokenizer == name else folder_for(tokenizer, arguments.tokenizer_revision)
        arguments.tokenizer = str(gguf.tokenizer_for(Path(of_tokenizer)))
    arguments.served_model_name = arguments.served_model_name or [name]
    arguments.model = arguments.model_weights = folder  # The second tells vLLM's Rust frontend to read the first.
    arguments.revision = None  # It is the file's, and a tokenizer from elsewhere would inherit it.
    head: str | None = config.quantization_config.get("draft", {}).get("name")
    return head


def _obstacle(arguments: Any, name: str) -> str | None:
    """Say which option cannot work with a GGUF file, if any."""
    drafts = _speculation(arguments)
    draft, method = Draft.asked_by(drafts, name), str(drafts.get("method") or "mtp")
    as_it_is = "its weights run as the file has them"
    obstacles = {
        f"--load-format {arguments.load_format} cannot read it. Leave that out": (
            arguments.load_format.lower() not in ("auto", "dummy")
        ),
        f"{as_it_is}, and not by --quantization {arguments.quantization}": arguments.quantization,
        f"{as_it_is}, and not by --quantization-config": arguments.quantization_config,
        f"{as_it_is}, and not by draft_lm_head_quantization": drafts.get("draft_lm_head_quantization"),
        "its config comes from the file, and not from --hf-config-path. --hf-overrides can change it": (
            arguments.hf_config_path
        ),
        f"it runs on vLLM's own model code, and not on --model-impl {arguments.model_impl}": (
            arguments.model_impl not in ("auto", "vllm")
        ),
        "--enable-lora needs vLLM's own kernels, which cannot read it": arguments.enable_lora,
        "--enable-eplb needs layers that are all stored alike": arguments.enable_eplb,
        "--enable-elastic-ep reloads weights, which cannot be done from a GGUF file": arguments.enable_elastic_ep,
        "--weight-transfer-config replaces weights, which are packed": arguments.weight_transfer_config,
        f"a draft in a GGUF file must be its head, for the method mtp and not {method}": (
            draft and not method.endswith("mtp")
        ),
    }
    return next((reason for reason, is_present in obstacles.items() if is_present), None)


def _leave_the_name(stock: Callable[..., Any], model: Any, *rest: Any, **keywords: Any) -> Any:
    return model if _is_for_us(model) else stock(model, *rest, **keywords)


_ARGUMENTS = "vllm.engine.arg_utils"
_UNTIL = "vLLM lets a plugin resolve a model's name."
_PATCHES = (
    Patch(
        target=f"{_ARGUMENTS}:EngineArgs.create_engine_config",
        why="A GGUF file's name gives way to its folder, before vLLM looks there for a speculator. vLLM has registries "
        "for a config parser, a tokenizer and a loader, but `auto` never picks a plugin's.",
        until=_UNTIL,
        parameters="self, ...",
        wrapper=_with_a_folder,
    ),
    Patch(
        target=f"{_ARGUMENTS}:EngineArgs.create_model_config",
        why="The same for the commands that start no engine, and call only this.",
        until=_UNTIL,
        parameters="self",
        wrapper=_with_a_folder,
    ),
    Patch(
        target=f"{_ARGUMENTS}:get_model_path",
        why="Offline, vLLM would look for a repository of the file's whole name, as soon as it has loaded its plugins.",
        until=_UNTIL,
        parameters="model, ...",
        wrapper=_leave_the_name,
    ),
)
REPAIR = Repair(name="gguf_names", patches=_PATCHES, if_skipped="GGUF files cannot be served.")
