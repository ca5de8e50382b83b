"""Reads and writes the flags of `vllm serve`, in each spelling that the installed vLLM takes."""

import difflib
import functools
import importlib.metadata
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .. import __version__, cards, settings
from ..toolchain import cache
from . import machine
from .console import UserError, working
from .redaction import is_flag

NO_DRAFTS = "--no-drafts"
"""The one flag that is ours. It stands for an empty --speculative-config, which vLLM is never given."""
_FILE = "flags.json"
_ON, _OFF = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
_JSON_STRING = r'"(?:\\.|[^"\\])*"'
_PARSER_PLUGINS = {"--tool-call-parser": "--tool-parser-plugin", "--reasoning-parser": "--reasoning-parser-plugin"}
_NAMING = ("-m", "--model", "-hf", "-hfr", "--hf-repo")  # llama-server's ways to name the model, which work here too.
# Its other flags, and what to do here in their place.
_LLAMA_CPP = {
    "-hff --hf-file": "name the model as ORG/REPO/FILE.gguf",
    "-mu --model-url": "download the file, or name one on Hugging Face as ORG/REPO:Q4_K_M",
    "--offline": "set HF_HUB_OFFLINE=1",
    "-c --ctx-size": "use --max-model-len N",
    "-np --parallel": "use --max-num-seqs N",
    "-b --batch-size -ub": "use --max-num-batched-tokens N",
    "-ngl --gpu-layers --n-gpu-layers": "leave it out, since every layer is on the cards",
    "-fa --flash-attn": "leave it out, since attention always works that way",
    "--jinja": "leave it out, since the model's chat template is always used",
    "--chat-template-file": "use --chat-template FILE",
    "-ctk -ctv --cache-type-k --cache-type-v": "use --kv-cache-dtype fp8",
    "-sm --split-mode -ts --tensor-split": "use --tensor-parallel-size N or --pipeline-parallel-size N",
    "-mg --main-gpu -dev --device": "set HIP_VISIBLE_DEVICES",
    "-a --alias": "use --served-model-name NAME",
    "-s": "use --seed N",
    "-mm --mmproj -mmu --mmproj-url": (
        "leave it out, since a GGUF file serves text alone; images need the original checkpoint, with "
        "--no-language-model-only"
    ),
    "-md --model-draft --spec-draft-model -hfd": (
        "leave it out if the draft head is an mtp-*.gguf that lies with the model, or use --spec-model FILE "
        "--spec-tokens 2"
    ),
    "--spec-type --spec-draft-n-max --draft-max": (
        "leave it out, since the model's own draft head is used where it pays; --speculative-config chooses otherwise"
    ),
    "--chat-template-kwargs -rea --reasoning": (
        """use --default-chat-template-kwargs, as in '{"enable_thinking": false}'"""
    ),
    "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor": (
        "leave it out, since the experts go to host memory when they must; VLLM_RDNA_MOE_EXPERT_CACHE sets how many of "
        "them the card holds"
    ),
    "--temp --temperature --top-k --top-p --min-p --repeat-penalty --presence-penalty": (
        """set it in each request, or as in --override-generation-config '{"temperature": 0.7}'"""
    ),
    "-t --threads -tb --threads-batch --mlock --no-mmap -cb --cont-batching --cache-reuse --metrics --no-mmproj "
    "-fit --fit -kvu --kv-unified -cram --cache-ram --ctx-checkpoints --reasoning-format --no-warmup": "leave it out",
}


@dataclass(frozen=True)
class Table:
    """The flags of the installed vLLM. Importing its parser takes many seconds, so `table` caches them on disk."""

    names: Mapping[str, str]
    """The usual name of the flag that each spelling stands for."""
    negations: Sequence[str]
    """The spellings that turn a switch off."""
    nargs: Mapping[str, int | str]
    """How many values each flag takes, as argparse says it: 0, 1, `?`, `*` or `+`."""
    parsers: Mapping[str, Sequence[str]]
    """What --tool-call-parser and --reasoning-parser may name."""

    def is_switch(self, name: str) -> bool:
        return self.nargs.get(name) == 0


@functools.cache
def table() -> Table:
    vllm = machine.version("vllm")
    if vllm is None:
        raise ModuleNotFoundError("No module named 'vllm'", name="vllm")
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")  # They may add parsers.
    key = [vllm, __version__, *sorted(plugin.value for plugin in plugins)]
    folder = cache.fetch("vllm-flags", key, [_FILE], _build)
    return Table(**json.loads((folder / _FILE).read_bytes()))


def _build() -> cache.Files:
    # The flags are the same on every platform, and the emulator's needs no working card.
    variables = dict.fromkeys(settings.VARIABLES, "") | {settings.EMULATE: cards.EMULATED[0]}
    with working("Asking vLLM for its flags, once for each of its versions"):
        return {_FILE: machine.isolated(_ask_vllm, variables=variables | {settings.BATCH_INVARIANT: "0"})}


def _ask_vllm() -> bytes:
    import logging

    logging.disable(logging.WARNING)  # vLLM warns of every optional library that it lacks.
    from .arguments import describe_flags

    return json.dumps(describe_flags()).encode()


@dataclass(frozen=True)
class Flag:
    """One flag with its values."""

    name: str
    """Its usual spelling: `--tensor-parallel-size` for `-tp`, and `--enforce-eager` for `--no-enforce-eager`."""
    value: str
    """`true` or `false` for a switch, and the first of several values."""
    words: tuple[str, ...]
    """As it stands in a command."""
    key: tuple[str, ...] = ()
    """The place in a JSON value that it sets, as `-cc.cudagraph_mode` does."""

    @property
    def spelling(self) -> str:
        """Its name as it was typed."""
        return re.split("[=.]", self.words[0])[0]

    @property
    def fields(self) -> dict[str, Any]:
        """What it holds as a JSON object, which is nothing if it is not one."""
        value = _json_or_text(self.value)
        for key in reversed(self.key):
            value = {key[:-1]: self.value.split(",")} if key.endswith("+") else {key: value}
        return value if isinstance(value, dict) else {}


def make(name: str, value: str) -> Flag:
    """Spell a setting as a flag, which has no words if the value is empty. Raise ValueError if vLLM cannot read it."""
    word = value.strip().lower()
    usual, on = _usual(name)
    known = table()
    is_switch = known.is_switch(usual)
    if not word:
        return Flag(usual, "", ())
    if is_switch and word not in _ON + _OFF:
        raise ValueError(f"{name} is a switch: use true or false, not {value!r}")
    if is_switch or (word in ("true", "false") and usual == "--hf-token"):  # Alone, that means the stored token.
        if on == (word in _ON):
            return Flag(usual, "true", (usual,))
        negation = usual.replace("--", "--no-", 1)
        return Flag(usual, "false", (negation,) if negation in known.negations else ())
    value = _tidy(name, value)
    return Flag(usual, value, (name, value))


def parse(arguments: Sequence[str]) -> list[Flag]:
    """Group a command line's words into flags."""
    return [_flag(*group) for group in _groups(arguments)]


def _groups(arguments: Sequence[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in arguments:
        if not groups or is_flag(word):
            groups.append([])
        groups[-1].append(word)
    return groups


def _flag(first: str, *rest: str) -> Flag:
    if (first, *rest) == (NO_DRAFTS,):
        return make("--speculative-config", "")
    spelling, *attached = first.split("=", 1)
    name, *key = spelling.split(".")
    usual, on = _usual(name)
    typed = [*attached, *rest]
    try:
        values = [_tidy(spelling, value) for value in typed]
    except ValueError as error:
        raise UserError(str(error)) from None
    # vLLM reads the file of `--config FILE`, and ignores `--config=FILE`.
    words = (first, *rest) if values == typed and usual != "--config" else (spelling, *values)
    return Flag(usual, values[0] if values else str(on).lower(), words, tuple(key))


def _usual(spelling: str) -> tuple[str, bool]:
    """Return a flag's usual name, and whether this spelling turns it on."""
    name, known = spelling.replace("_", "-"), table()
    if name in known.names:
        return known.names[name], name not in known.negations
    if name.startswith("--no-"):
        usual, on = _usual(name.replace("--no-", "--", 1))
        return usual, not on
    for prefix, opposite in (("--disable-", "--enable-"), ("--enable-", "--disable-")):
        if name.startswith(prefix) and known.is_switch(usual := name.replace(prefix, opposite, 1)):
            return usual, False
    longer = [each for each in known.names if each.startswith(name)]  # vLLM takes any unique beginning.
    return _usual(longer[0]) if len(longer) == 1 and name.startswith("--") else (name, True)


def intended(name: str, also: Iterable[str] = ()) -> str | None:
    """Return the flag, of vLLM's or among `also`, that an unknown one seems to be a misspelling of."""
    return next(iter(difflib.get_close_matches(name, [*table().names, NO_DRAFTS, *also], n=1, cutoff=0.8)), None)


def check_spelling(flag: Flag, also: Iterable[str] = ()) -> None:
    """Refuse a flag that vLLM does not have, and give the one that was meant, which may be among `also`."""
    spelling, known = flag.spelling.replace("_", "-"), table()
    if spelling in known.names or spelling.startswith("-O"):  # -O3 is --optimization-level 3.
        return
    _refuse_llama_cpp([spelling])
    if not spelling.startswith("--") or sum(name.startswith(spelling) for name in known.names) != 1:
        meant = intended(spelling, also)
        raise UserError(f"vLLM has no {spelling}" + (f"; did you mean {meant}?" if meant else ""))


def _refuse_llama_cpp(spellings: Sequence[str]) -> None:
    """Answer for all of llama-server's flags at once, since its users bring whole command lines."""
    advice = {each: instead for theirs, instead in _LLAMA_CPP.items() for each in theirs.split()}
    by_advice: dict[str, list[str]] = {}
    for spelling in spellings:
        if spelling in advice:
            by_advice.setdefault(advice[spelling], []).append(spelling)
    sentences: list[str] = []
    for instead, theirs in by_advice.items():
        listed, being = ", ".join(theirs), "are flags of llama.cpp's" if theirs[1:] else "is a flag of llama.cpp's"
        sentences.append(f"For {listed}: {instead}" if sentences else f"{listed} {being}: {instead}")
    if sentences:
        raise UserError(". ".join([*sentences, "See docs/using/llama-cpp.md"]))


def check(given: Sequence[Flag], place_of: Callable[[str], str | None] = lambda name: None) -> None:
    """Refuse at once a flag or a parser that vLLM does not have, and say where it was written."""
    everything = [*from_config_file(given), *given]
    for flag in everything:
        try:
            if flag.words:
                check_spelling(flag)
            if flag.name in _PARSER_PLUGINS and not value_of(everything, _PARSER_PLUGINS[flag.name]):
                _check_parser(flag)
        except UserError as error:
            place = place_of(flag.name)
            raise UserError(f"{place}: {error}" if place else str(error)) from None


def _check_parser(flag: Flag) -> None:
    known = table().parsers[flag.name]
    if flag.value and flag.value not in known:
        close = difflib.get_close_matches(flag.value.lower(), known, n=3)
        hint = f"did you mean {' or '.join(close)}?" if close else f"it has {', '.join(sorted(known))}"
        raise UserError(f"{flag.name} has no {flag.value}; {hint}")


def split_name(arguments: Sequence[str], also: Iterable[str] = ()) -> tuple[list[str], list[str]]:
    """Part a command line into the model's name, if it has one, and vLLM's flags, wherever among them it stands."""
    names: list[str] = []
    groups: list[list[str]] = []
    open_ended: list[list[str]] = []  # Flags that take any number of values, of which the last may be the name.
    _refuse_llama_cpp([word.partition("=")[0].replace("_", "-") for word in arguments if is_flag(word)])
    for group in _groups(arguments):
        taken = 0
        spelling, *attached = group[0].split("=", 1)
        if group[0] == NO_DRAFTS:
            taken = 1
            groups.append(group[:taken])
        elif spelling in _NAMING:
            taken = 1
            names += attached
        elif is_flag(group[0]):
            flag = _flag(group[0])
            check_spelling(flag, also)
            nargs = 1 if flag.key or flag.spelling == "-O" else table().nargs.get(flag.name, 0)
            values = nargs if isinstance(nargs, int) else 1 if nargs == "?" else len(group)
            taken = 1 if "=" in group[0] else 1 + values
            groups.append(group[:taken])
            if isinstance(nargs, str) and len(groups[-1]) > 1 + (nargs == "+"):
                open_ended.append(groups[-1])
        names += group[taken:]
        if len(names) > 1:
            after = f" after {re.split('[=.]', group[0])[0]}" if taken else ""
            advice = "name one model or recipe, and quote a value with spaces"
            if spelling in _NAMING:
                advice = "name one model or recipe. SERVE_MODEL=NAME before the command gives a recipe another model"
            raise UserError(f"there is a word too many{after}: {advice}")
    if not names and open_ended:
        names.append(open_ended[-1].pop())
    return names, [word for group in groups for word in group]


def _tidy(name: str, value: str) -> str:
    """Mend or refuse what a web page or a word processor does to a value."""
    if re.match("\\s*[\u2018\u201c]", value):
        raise ValueError(f"the value of {name} is in curly quotes: use straight ones")
    if not re.match(r"\s*\{", value) or "template" in name.removesuffix("-kwargs").rpartition("-")[2]:
        return value
    value = re.sub(rf"({_JSON_STRING})|[^\S\n\t]|[\u200b\ufeff]", lambda match: match[1] or " ", value)
    numbers = re.sub(rf"({_JSON_STRING})|(?<=\d)[kmgtKMGT]\b", lambda match: match[1] or "", value)  # vLLM takes 80g.
    try:
        json.loads(numbers)
    except json.JSONDecodeError as error:
        found = numbers[error.pos : error.pos + 1]
        place = f"at {unicodedata.name(found, repr(found)).lower()}" if found else "at its end"
        raise ValueError(f"the value of {name} is not JSON: {error.msg.lower()}, {place}") from None
    return value


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value


def from_config_file(given: Iterable[Flag]) -> list[Flag]:
    """Read the YAML file that a `--config` among these names."""
    path = value_of(given, "--config")
    if path is None:
        return []
    try:
        stored = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise UserError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:  # Its text quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"cannot read --config {path}: {f'line {mark.line + 1}' if mark else 'it'} is not YAML"
        ) from None
    if not isinstance(stored, dict):
        raise UserError(f"--config {path} must hold lines such as `max-num-seqs: 32`")
    found = []
    for key, value in stored.items():
        if isinstance(value, bool):
            found.append(make(f"--{key}", str(value)))
        else:
            values = value if isinstance(value, list) else [value]
            found += parse([f"--{key}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values)])[:1]
    return found


def value_of(given: Iterable[Flag], name: str) -> str | None:
    """Return the value that a flag has last."""
    values = [flag.value for flag in given if flag.name == name and flag.value and not flag.key]
    return values[-1] if values else None


def words(given: Iterable[Flag]) -> tuple[str, ...]:
    return tuple(word for flag in given for word in flag.words)
