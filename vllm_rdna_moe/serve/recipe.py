"""Recipes: .env files that hold the environment and the arguments of one `vllm serve`.

    RECIPE_VERSION=1              the format; 1 if absent
    SERVE_MODEL=org/model         the model
    SERVE_MAX_MODEL_LEN=32768     --max-model-len 32768
    SERVE_ENFORCE_EAGER=true      --enforce-eager; false is --no-enforce-eager, and empty leaves the flag out
    ANYTHING_ELSE=value           an environment variable

No shell sees a value. It is never split, and only a leading `~/` is expanded.
"""

import dataclasses
import difflib
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotenv.parser import Binding, parse_stream

from .. import settings
from ..toolchain import bundled
from . import flags, redaction
from .console import UserError
from .flags import Flag

FORMAT = 1
VERSION = "RECIPE_VERSION"
FLAG_PREFIX = "SERVE_"
MODEL = "SERVE_MODEL"
_MAX_BYTES = 1 << 20
_GRAPHS, _SIZES, _LARGEST = "--compilation-config", "cudagraph_capture_sizes", "max_cudagraph_capture_size"
_SPECULATION, _DRAFTS = "--speculative-config", "num_speculative_tokens"
# Each of these flags says the same as a field of a JSON flag, and vLLM refuses to be told both.
_TWINS = {
    "--attention-backend": ("--attention-config", "backend"),
    "--cudagraph-capture-sizes": (_GRAPHS, _SIZES),
    "--max-cudagraph-capture-size": (_GRAPHS, _LARGEST),
    "--spec-method": (_SPECULATION, "method"),
    "--spec-model": (_SPECULATION, "model"),
    "--spec-tokens": (_SPECULATION, _DRAFTS),
}


@dataclass(frozen=True)
class Launch:
    """One `vllm serve MODEL ARGUMENTS`."""

    model: str
    arguments: tuple[str, ...]
    variables: Mapping[str, str]
    """What goes on top of the caller's environment."""

    def option(self, flag: str) -> str | None:
        """Return the value that `flag` ends up with, if it is given. A switch's is `true` or `false`."""
        given = flags.parse(self.arguments)
        return flags.value_of([*flags.from_config_file(given), *given], flag)

    @property
    def speculation(self) -> dict[str, Any]:
        """The fields of --speculative-config, with those that are given as flags of their own."""
        given = flags.parse(self.arguments)
        twins = {key: self.option(name) for name, (holder, key) in _TWINS.items() if holder == _SPECULATION}
        fields = _fields([*flags.from_config_file(given), *given], _SPECULATION)
        return {key: value for key, value in twins.items() if value} | fields

    def without(self, *names: str) -> "Launch":
        kept = [flag for flag in flags.parse(self.arguments) if flag.name not in names]
        return dataclasses.replace(self, arguments=flags.words(kept))


@dataclass(frozen=True)
class Recipe:
    name: str
    values: Mapping[str, str]
    places: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Where each value is written, such as `mine.env, line 7`."""
    is_ours: bool = False
    """Bundled, or written for a model that has none."""

    def with_values(self, values: Mapping[str, str]) -> "Recipe":
        return dataclasses.replace(self, values={**self.values, **values})

    def with_defaults(self, values: Mapping[str, str]) -> "Recipe":
        """Add what the recipe does not set itself, under any spelling. An empty value counts as set."""
        spoken = {_flag_name(name) for name in self.values if name.startswith(FLAG_PREFIX)}
        return self.with_values(
            {
                name: value
                for name, value in values.items()
                if name not in self.values and not (name.startswith(FLAG_PREFIX) and _flag_name(name) in spoken)
            }
        )

    def launch(
        self, environment: Mapping[str, str], arguments: Sequence[str] = (), forced: Mapping[str, str] | None = None
    ) -> Launch:
        """Combine the file, the caller's `environment`, `arguments` for vLLM and `forced` values. Later ones win."""
        forced = forced or {}
        values = {**self.values, **self._taken_from(environment), **forced}
        redaction.variables(values)  # These note what no later message may quote.
        redaction.arguments(arguments)
        variables = {name: _expanded(value) for name, value in values.items() if not name.startswith(FLAG_PREFIX)}
        settings.read({**environment, **variables})

        typed = flags.parse(arguments)
        redaction.arguments(flags.words(flags.from_config_file([*_flags(values), *typed])))
        model = (flags.value_of(flags.from_config_file(typed), "--model") or values[MODEL]).strip()
        if not model or flags.value_of(typed, "--model"):
            raise UserError(f"name the model with {MODEL}, in the recipe or in the environment")
        insisted = {flag.name: flag for flag in _flags(forced)}
        contested = insisted.keys() & {flag.name for flag in (*typed, *flags.from_config_file(typed))}
        typed = [flag for flag in typed if flag.name not in contested] + [insisted[name] for name in sorted(contested)]
        combined = combine(_flags(self.values), _flags(values), typed)
        return Launch(os.path.expanduser(model), flags.words(combined), variables)

    def _taken_from(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in environment.items() if name in self.values or _is_flag(name)}

    def place_of(self, flag: str, environment: Mapping[str, str], arguments: Sequence[str]) -> str | None:
        """Say where a flag of this recipe's launch was set, unless that is on the command line."""
        typed = flags.parse(arguments)
        if any(each.name == flag for each in (*typed, *flags.from_config_file(typed))):
            return None
        for name in self._taken_from(environment):
            if name.startswith(FLAG_PREFIX) and _flag_name(name) == flag:
                return f"{name} in your environment"
        names = [name for name in self.places if name.startswith(FLAG_PREFIX) and _flag_name(name) == flag]
        return self.places[names[-1]] if names else None

    def notes(self, environment: Mapping[str, str]) -> Iterator[str]:
        """Tell of each variable that changes the recipe, or that seems meant to and does not."""
        taken = self._taken_from(environment)
        for name, value in environment.items():
            if name in taken:
                if value != self.values.get(name):
                    yield f"{name} comes from your environment, not from the recipe"
            elif meant := intended_name(name, (MODEL,)):
                yield f"{name} in your environment has no effect; did you mean {meant}?"
            elif name.startswith(FLAG_PREFIX):
                yield f"{name} in your environment has no effect: {_unknown(name)}"


def _spelling(variable: str) -> str:
    return "--" + variable.removeprefix(FLAG_PREFIX).lower().replace("_", "-")


def _flag_name(variable: str) -> str:
    return flags.make(_spelling(variable), "").name


def variable_name(flag: str) -> str:
    return FLAG_PREFIX + flag.removeprefix("--").upper().replace("-", "_")


def _is_flag(variable: str) -> bool:
    """Tell whether a variable names a flag of vLLM's in full."""
    if not variable.startswith(FLAG_PREFIX):
        return False
    spelling, usual = _spelling(variable), _flag_name(variable)
    abbreviated = usual != spelling and usual.startswith(spelling)
    return usual in flags.table().nargs and not abbreviated


def _unknown(variable: str) -> str:
    meant = flags.intended(_spelling(variable))
    return f"vLLM has no {_spelling(variable)}" + (f"; did you mean {variable_name(meant)}?" if meant else "")


def _flags(values: Mapping[str, str]) -> list[flags.Flag]:
    found = []
    for name, value in values.items():
        if name.startswith(FLAG_PREFIX) and name != MODEL:
            try:
                found.append(flags.make(_spelling(name), _expanded(value)))
            except ValueError as error:  # A recipe's own lines were checked as it was read.
                raise UserError(f"{name} in your environment: {error}") from None
    return found


def _expanded(value: str) -> str:
    return os.path.expanduser(value) if value.startswith("~/") else value


def bundled_names() -> list[str]:
    return sorted(path.stem for path in bundled.RECIPES.glob("*.env"))


def load(name_or_path: str) -> Recipe:
    """Read the recipe in a file, or else the bundled one of that name."""
    path = Path(name_or_path).expanduser()
    return _read(path) if path.exists() and not path.is_dir() else load_bundled(name_or_path)


def load_bundled(name: str) -> Recipe:
    return _read(bundled_path(name), is_ours=True)


def is_bundled(name: str) -> bool:
    return name.lower().removesuffix(".env") in bundled_names()


def bundled_path(name: str) -> Path:
    if not is_bundled(name):
        raise UserError(f"{name} is neither a file nor one of the recipes {', '.join(bundled_names())}")
    return bundled.RECIPES / f"{name.lower().removesuffix('.env')}.env"


def description(name: str) -> str:
    """Return the sentence with which a bundled recipe opens."""
    return bundled_path(name).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def copy(name: str, to: Path) -> Path:
    """Copy a bundled recipe to a new file, or into a folder."""
    source = bundled_path(name)
    path = to / source.name if to.is_dir() else to
    try:
        with path.open("xb") as file:
            file.write(source.read_bytes())
    except FileExistsError:
        raise UserError(f"{path} exists already: name another file") from None
    return path


def _read(path: Path, is_ours: bool = False) -> Recipe:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise UserError(f"{path} is over 1 MiB, so it is not a recipe")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None

    values: dict[str, str] = {}
    places: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(text, newline=None)):
        if binding.key is not None or binding.error:
            place = f"{path}, line {_line_number(binding)}"
            try:
                name, value = _assignment(binding)
                redaction.variables({name: value})  # So that no message quotes a secret.
                if not is_ours:  # Listing the bundled ones needs no vLLM.
                    check_assignment(name, value)
            except ValueError as error:
                raise UserError(f"{place}: {error}") from None
            values[name], places[name] = value, place
    if MODEL not in values:
        raise UserError(f"{path} names no model: add a line {MODEL}=...")
    values.pop(VERSION, None)
    return Recipe(path.stem, values, places, is_ours)


def _line_number(binding: Binding) -> int:
    """dotenv counts a statement from the blank lines before it."""
    text = binding.original.string
    return binding.original.line + text.removesuffix(text.lstrip()).count("\n")


def _assignment(binding: Binding) -> tuple[str, str]:
    if binding.key is None or binding.value is None:
        raise ValueError("expected NAME=value with any quotes closed")
    if "\n" in binding.value and re.search(r"^\s*[A-Z_0-9]+=", binding.value, re.MULTILINE):
        raise ValueError(f"the quote that opens the value of {binding.key} is not closed")
    if binding.key == VERSION and binding.value.strip() != str(FORMAT):
        raise ValueError(f"this release reads recipe format {FORMAT}, not {binding.value!r}: upgrade vllm-rdna-moe")
    return binding.key, binding.value


def check_assignment(name: str, value: str) -> None:
    """Raise ValueError for a variable that would not do what its writer meant."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("what stands before the = is not a variable's name")
    if meant := intended_name(name, (MODEL, VERSION)):
        raise ValueError(f"{name} is not known; did you mean {meant}?")
    if name != name.upper() and not name.endswith("_proxy"):
        raise ValueError(f"names are case-sensitive; did you mean {name.upper()}?")
    if "\0" in value:
        raise ValueError(f"the value of {name} holds a NUL character")
    if name.startswith(FLAG_PREFIX):
        flags.make(_spelling(name), value)
    settings.read({name: value})


def intended_name(name: str, also: Sequence[str] = ()) -> str | None:
    """Return the variable of ours that `name` seems to be a misspelling of."""
    known = [*settings.VARIABLES, *also]
    if name in known or name.startswith(f"{MODEL}_"):  # --model-impl and the like.
        return None
    return next(iter(difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.87)), None)


def combine(written: Sequence[Flag], current: Sequence[Flag], typed: Sequence[Flag]) -> list[Flag]:
    """Return one command's flags, from a recipe's as `written`, as the environment left them, and those `typed`.

    The user's value wins, and whatever of the recipe depends on it follows.
    """
    in_file = flags.from_config_file([*(flag for flag in current if flag not in written), *typed])
    theirs = [*in_file, *typed]
    replaced = {flag.name for flag in theirs if not flag.key}
    replaced |= {name for name, (holder, key) in _TWINS.items() if key in _fields(theirs, holder)}
    kept = [flag for flag in current if flag.name not in replaced]
    if any(flag.name == _SPECULATION and not flag.words and flag not in written for flag in (*current, *typed)):
        twins = [name for name, (holder, _) in _TWINS.items() if holder == _SPECULATION]
        kept = [flag for flag in kept if flag.name not in twins or flag not in written]  # It is turned off.

    # vLLM lets `-cc.field=value` replace the whole of `--compilation-config`, so fold it in here.
    holders = {flag.name for flag in kept if flag.fields}
    everything = [*kept, *theirs]
    kept = [_followed(flag, written, everything) if flag.name in holders else flag for flag in kept]
    # vLLM also drops a `false` that it reads from the file.
    negations = [flag for flag in in_file if flag.value == "false" and len(flag.words) == 1]
    return [*kept, *negations, *(flag for flag in typed if flag.name not in holders)]


def capture_sizes(requests: int, tokens_each: int = 1) -> list[int]:
    """Return the sizes of the graphs that cover every decode step of up to this many requests."""
    counts = {count for count in (1, 2, 4, *range(8, requests, 8), requests) if count <= requests}
    return [count * tokens_each for count in sorted(counts)]


def _followed(flag: Flag, written: Sequence[Flag], everything: Sequence[Flag]) -> Flag:
    """Bring one of the recipe's JSON flags into line with the user's flags."""
    fields = _fields(everything, flag.name)
    theirs = [each for each in everything if each not in written]
    for name, (holder, key) in _TWINS.items():
        if holder == flag.name and flags.value_of(theirs, name):
            fields.pop(key, None)
    if flag.name == _GRAPHS and fields.get(_SIZES) and _SIZES not in _fields(theirs, _GRAPHS):
        (requests, width), before = _step(everything), _step(written)
        if _LARGEST in _fields(theirs, _GRAPHS) or flags.value_of(theirs, "--max-cudagraph-capture-size"):
            del fields[_SIZES]
        elif (requests, width) != before:
            fields[_SIZES] = capture_sizes(requests or max(fields[_SIZES]) // before[1], width)
    return flag if fields == flag.fields else flags.make(flag.name, json.dumps(fields))


def _step(given: Sequence[Flag]) -> tuple[int, int]:
    """Return the most requests in a decode step, or 0 if it is not said, and the tokens of each."""
    requests = flags.value_of(given, "--max-num-seqs") or ""
    drafts = flags.value_of(given, "--spec-tokens") or str(_fields(given, _SPECULATION).get(_DRAFTS))
    return int(requests) if requests.isdecimal() else 0, 1 + (int(drafts) if drafts.isdecimal() else 0)


def _fields(given: Sequence[Flag], name: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for flag in given:
        if flag.name == name:
            fields = _merged(fields, flag.fields, extend=flag.key[-1].endswith("+")) if flag.key else flag.fields
    return fields


def _merged(old: Any, new: Any, extend: bool) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value, extend) for key, value in new.items()}
    return old + new if extend and isinstance(old, list) else new
