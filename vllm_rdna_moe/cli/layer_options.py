"""The options that `bench` and `cost` share, read as people type them."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import typer

from .. import families
from ..core.family import GGUF_TYPES, Workload
from ..weights import limits
from ..weights.formats import FORMATS, UNQUANTISED
from ..weights.shapes import PRESETS

_MATRICES, _ATTENTION = (
    "Matrices (--op experts, block, linear, hyper_connections)",
    "Attention (--op attention, linear_attention, sparse_attention)",
)
_FORMATS, _DTYPES = (*UNQUANTISED, *FORMATS, *GGUF_TYPES), ("float16", "bfloat16")
_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "float16": "fp16", "bfloat16": "bf16"}


def _option(panel: str, help: str, default: str | bool, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, show_default=default, rich_help_panel=panel, **more)


Words = list[str] | None
Op = Annotated[str, typer.Option("--op", help=f"One of {', '.join(families.by_op())}.")]
Command = TypeVar("Command", bound=Callable[..., None])
_WORKLOAD_OPTIONS: dict[str, Any] = {
    "dtype": Annotated[str | None, typer.Option(help="Of activations: float16 or bfloat16.", show_default="float16")],
    "model": Annotated[Words, _option(_MATRICES, f"For experts and block, any of {', '.join(PRESETS)}.", False)],
    "shape": Annotated[
        Words,
        _option(
            _MATRICES,
            "For linear, outputs and inputs. For hyper_connections, the hidden size and the rank. May be repeated.",
            False,
            metavar="N,K",
        ),
    ],
    "format": Annotated[Words, _option(_MATRICES, f"Any of {', '.join(_FORMATS)}.", "int4")],
    "group": Annotated[int | None, _option(_MATRICES, "Weights that share a scale; -1 for one scale a row.", "128")],
    "zero_points": Annotated[
        bool | None, _option(_MATRICES, "Weights with zero points, not symmetric.", False, "--zero-points")
    ],
    "tp": Annotated[int | None, _option(_MATRICES, "One rank's shard at this tensor-parallel size.", "1")],
    "heads": Annotated[int | None, _option(_ATTENTION, "Query heads, or linear attention's value heads.", "32", min=1)],
    "kv_heads": Annotated[int | None, _option(_ATTENTION, "Key and value heads.", "4", min=1)],
    "head_size": Annotated[int | None, _option(_ATTENTION, "Values in a head.", "128", min=1)],
    "context": Annotated[Words, _option(_ATTENTION, "Positions in each request's cache.", "16384")],
    "requests": Annotated[int | None, _option(_ATTENTION, "Requests, each with --tokens query tokens.", "1", min=1)],
    "kv_cache_dtype": Annotated[str | None, _option(_ATTENTION, "auto or fp8.", "auto")],
    "window": Annotated[int | None, _option(_ATTENTION, "The most positions that a token sees.", "all", min=1)],
    "key_heads": Annotated[int | None, _option(_ATTENTION, "Linear attention's key heads.", "16", min=1)],
    "drafts": Annotated[int | None, _option(_ATTENTION, "Drafts that linear attention keeps states for.", "0", min=0)],
}
"""A workload takes those that its `of` has as parameters."""


def with_workload_options(command: Command) -> Command:
    """Show typer the options that describe a workload in place of the command's `**given`, which receives them."""
    *own, _ = inspect.signature(command).parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _WORKLOAD_OPTIONS.items()
    ]
    command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return command


def name(option: str, given: str, known: Collection[str]) -> str:
    word = given.strip().lower()
    word = word if word in known else _ALIASES.get(word, word)
    if word not in known:
        raise typer.BadParameter(f"{given!r} is not one of {', '.join(known)}", param_hint=option)
    return word


def names(option: str, given: Iterable[str], known: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name(option, word, known) for word in words(option, given)))


def numbers(option: str, given: Iterable[str], most: int) -> list[int]:
    found = words(option, given)
    for word in found:
        if not word.isdecimal() or len(word) > 12 or not 1 <= int(word) <= most:
            raise typer.BadParameter(f"{word!r} is not a number from 1 to {most}", param_hint=option)
    return sorted(set(map(int, found)))


def token_counts(given: Iterable[str]) -> list[int]:
    return numbers("--tokens", given, limits.MAX_TOKENS)


def choices(**given: Any) -> dict[str, Sequence[Any]]:
    """Return the values of each option that was given."""
    return {
        option: _READERS[option](value) if option in _READERS else [value]
        for option, value in given.items()
        if value is not None and value is not False
    }


def workloads(op: str, chosen: Mapping[str, Sequence[Any]]) -> list[Workload]:
    try:
        return families.workloads(op, chosen)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def routings(given: Words, op: str, known: Sequence[str]) -> list[str]:
    """Return those that were given, or else all."""
    if given and not known:
        raise typer.BadParameter(f"--routing does not apply to --op {op}")
    return names("--routing", given, known) if given else list(known) or [""]


def _shape(given: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*(\d{1,12})\s*[,xX]\s*(\d{1,12})\s*", given)):
        raise typer.BadParameter(f"{given!r} is not outputs and inputs, such as 5120,2048", param_hint="--shape")
    return int(found[1]), int(found[2])


def words(option: str, given: Iterable[str]) -> list[str]:
    """A list may be given with commas, by repeating its option, or both."""
    found = " ".join(given).replace(",", " ").split()
    if not found:
        raise typer.BadParameter("the list is empty", param_hint=option)
    return found


_READERS: dict[str, Callable[[Any], Sequence[Any]]] = {
    "model": lambda given: names("--model", given, PRESETS),
    "format": lambda given: names("--format", given, _FORMATS),
    "shape": lambda given: [_shape(each) for each in given],
    "dtype": lambda given: [name("--dtype", given, _DTYPES)],
    "context": lambda given: numbers("--context", given, 2**20),
    "kv_cache_dtype": lambda given: [name("--kv-cache-dtype", given, ("auto", "fp8"))],
}
