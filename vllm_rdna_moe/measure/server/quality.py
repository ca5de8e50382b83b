"""Has one server after another read the same text, and compares their predictions."""

import codecs
import hashlib
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import settings
from ...gguf_names import is_gguf
from ...serve import fitting, flags, names, redaction
from ...serve.console import UserError, note, progress
from ...serve.processes import interrupt_on_termination
from ...serve.recipe import Launch
from ...serve.server import Server, ServerError, confirm_kernels
from .. import store
from . import probing
from .ab import design
from .ab import results as ab
from .quality_results import FORMAT, Arm, Quality, render

if TYPE_CHECKING:
    import torch

_MOST_BYTES_A_TOKEN = 64  # Only so much of a file is read.
_PIECE = 2000  # Characters. vLLM refuses to tokenise a text that it can tell is longer than its context.
_RECORD = "record.json"
_SIZES = {False: (8192, 512), True: (128, 128)}  # Tokens and context: on a card, and on the emulator.
_AGREEMENT = 0.05  # Between a logprob from the kept logits and vLLM's own. Another row would be whole units off.


@dataclass(frozen=True)
class Text:
    source: str
    contents: str
    tokens: int
    """The most to take from its start."""
    window: int

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.contents.encode()).hexdigest()

    def windows(self, tokenise: Callable[[str, bool], list[int]]) -> list[list[int]]:
        """`tokenise` is told whether to add special tokens. Each window opens with any that the model opens with."""
        plain, marked = tokenise("a", False), tokenise("a", True)
        opening, tokens = marked[: marked.index(plain[0])], list[int]()
        rest = self.contents
        while rest and len(tokens) < self.tokens:
            end = len(rest) if len(rest) <= _PIECE else rest.rfind("\n", 0, _PIECE) + 1 or _PIECE
            tokens += tokenise(rest[:end], False)
            rest = rest[end:]
        tokens, size = tokens[: self.tokens], self.window - len(opening)
        found = [opening + tokens[start : start + size] for start in range(0, len(tokens), size)]
        if not (found := [window for window in found if len(window) > 1]):
            raise UserError(f"{self.source} is too short: it must have at least two tokens")
        return found


def read_text(path: Path | None, tokens: int, window: int) -> Text:
    """Without a file, take the Python language reference that comes with every Python: English prose and some code."""
    if path is None:
        from pydoc_data.topics import topics

        contents = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
        return Text(f"the Python {platform.python_version()} language reference", contents, tokens, window)
    with path.expanduser().open("rb") as file:
        data = file.read(tokens * _MOST_BYTES_A_TOKEN)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        contents = codecs.getincrementaldecoder(encoding)().decode(data)  # The limit may have split a character.
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in contents or not contents.strip():
        raise UserError(f"{path} {'is not a text file' if contents.strip() else 'is empty'}")
    return Text(path.name, contents.replace("\r\n", "\n"), tokens, window)


@dataclass(frozen=True)
class Scored:
    """An arm's logits, in a file for each window."""

    folder: Path
    device: str
    kernels: list[str]
    windows: list[list[int]]
    spelt: str = ""
    """A hash of the text that its tokenizer makes of the windows."""

    def logits(self, window: int) -> "torch.Tensor":
        import torch  # Not sooner: `--show` and a mistake in the options should not wait for it.

        return torch.load(self.folder / f"{window}.pt", mmap=True, weights_only=True)


@dataclass(frozen=True)
class Request:
    arms: Sequence[ab.Arm]
    """The first is the baseline. With none, those that suit the model are compared."""
    text: Path | None
    tokens: int | None
    window: int | None
    keep: Path | None
    """A folder for the logits, if they are to outlast the run."""
    start_timeout: float | None

    def __post_init__(self) -> None:
        if any(arm.url for arm in self.arms):
            raise UserError("quality reads every logit, which a running server does not give: name settings or a model")


def run(name: str, arguments: Sequence[str], request: Request, path: Path) -> None:
    """Score each arm, saving after each, and print the table."""
    subject, arguments = names.identify(name), [flags.NO_DRAFTS, *arguments]  # A text is only read.
    recipe = fitting.as_recipe(subject)
    arms = request.arms or _default_arms(recipe.launch(os.environ, arguments).model)
    written = {arm.name: probing.launch(recipe, arguments, arm.variables) for arm in arms}
    arms = design.runnable(arms, written)
    tokens, window = _SIZES[settings.read({**os.environ, **written[arms[0].name].variables}).emulate is not None]
    text = read_text(request.text, request.tokens or tokens, request.window or window)
    for launch in written.values():
        names.check_model(launch.model)
    recipe, by_arm = probing.fit_arms(subject, arguments, arms, context=max(probing.CONTEXT, text.window + 1))
    launches = {arm.name: probing.launch(by_arm[arm.name], arguments, arm.variables) for arm in arms}
    interrupt_on_termination()
    found = None
    try:
        with tempfile.TemporaryDirectory(prefix="rdna-moe-logits-") as scratch:
            logits = request.keep or Path(scratch)
            shown = redaction.address(recipe.name)
            for found in _arm_by_arm(shown, launches, text, request=request, logits=logits, logs=path):
                FORMAT.save(found, path)
    finally:  # After Ctrl-C too.
        if found:
            present(found)
            note(f"Results: {path}")
    if found and (failed := [arm.name for arm in found.arms if arm.problem]):
        raise UserError(f"{', '.join(failed)} could not be measured: the reasons are above")


def _default_arms(model: str) -> list[ab.Arm]:
    """A GGUF file has its own types throughout, so only the epilogue is left to choose."""
    return design.compared(["fp32", "cas", *([] if is_gguf(model) else ["w4a8", f"{settings.DENSE}=int8"])])


def present(found: Quality) -> None:
    """Releases up to 0.2 saved an arm's name as it was typed."""
    arms = [replace(arm, name=ab.shown_name(arm.name)) for arm in found.arms]
    print(redaction.text(render(replace(found, arms=arms))), flush=True)


def _arm_by_arm(
    name: str, launches: Mapping[str, Launch], text: Text, *, request: Request, logits: Path, logs: Path
) -> Iterator[Quality]:
    """Yield the results after each arm. The baseline's failure ends the run; another's is recorded."""
    started = store.now()
    baseline = found = None
    for index, (arm, launch) in enumerate(launches.items()):
        folder = logits / _key(launch, text)
        try:
            scored = _kept(folder, baseline) or _score(
                arm,
                launch,
                text,
                baseline=baseline,
                folder=folder,
                log=logs.with_suffix(f".{index + 1}.log"),
                start_timeout=request.start_timeout,
            )
            folder = scored.folder
            result = _compare(arm, launch, baseline or scored, scored)
        except (ServerError, ValueError) as error:
            if baseline is None:
                raise UserError(f"the baseline, {arm}, could not be measured: {error}") from None
            result = Arm(arm, redaction.address(launch.model), problem=str(error))
        if baseline is None or found is None:
            baseline, size = scored, sum(len(window) - 1 for window in scored.windows)
            found = Quality(
                recipe=name,
                started=started,
                software=store.software(),
                text=text.source,
                text_sha256=text.sha256,
                windows=len(scored.windows),
                scored_tokens=size,
            )
        elif not request.keep and folder != baseline.folder:
            shutil.rmtree(folder, ignore_errors=True)
        found.arms.append(result)
        found.complete = len(found.arms) == len(launches)
        yield found


def _compare(name: str, launch: Launch, baseline: Scored, arm: Scored) -> Arm:
    from . import divergence

    figures = divergence.compare((tokens, baseline.logits(i), arm.logits(i)) for i, tokens in enumerate(arm.windows))
    return Arm(
        name=name,
        model=redaction.address(launch.model),
        device=arm.device,
        kernels=arm.kernels,
        figures=figures,
    )


def _key(launch: Launch, text: Text) -> str:
    """Name all that an arm's logits depend on, but for the contents of a model on the hub."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")} | {**launch.variables}
    arguments = launch.without("--gpu-memory-utilization").arguments
    in_file = flags.words(flags.from_config_file(flags.parse(arguments)))
    described = [  # The name is printed, so it must not let its reader try passwords against it.
        redaction.address(launch.model, fingerprints=True),
        redaction.arguments([*in_file, *arguments], fingerprints=True),
        redaction.variables(variables, fingerprints=True),
        [text.sha256, text.tokens, text.window],
        store.software(),
        store.model_files(launch.model),
    ]
    return store.digest(described)


def _on_tokens_of(baseline: Scored, folder: Path) -> Path:
    """Name the folder of an arm that read the baseline's tokens, and not those of its own tokenizer."""
    return folder.with_name(f"{folder.name}-{store.digest([baseline.windows, baseline.spelt])}")


def _kept(folder: Path, baseline: Scored | None) -> Scored | None:
    for each in (folder, _on_tokens_of(baseline, folder)) if baseline else (folder,):
        if (each / _RECORD).exists():
            scored = Scored(each, **json.loads((each / _RECORD).read_bytes()))
            if baseline is None or scored.windows == baseline.windows:
                return scored
    return None


def _score(
    name: str,
    launch: Launch,
    text: Text,
    *,
    baseline: Scored | None,
    folder: Path,
    log: Path,
    start_timeout: float | None,
) -> Scored:
    """A GGUF file's tokenizer may have its checkpoint's tokens, and still split a text in another way."""
    with probing.started(launch, log, f"Starting {name}", start_timeout) as server:
        _confirm(server)
        limits = probing.ask(server, "describe")
        if text.window >= limits["context"]:
            raise UserError(f"--context {text.window} must be under the server's --max-model-len, {limits['context']}")
        windows = text.windows(lambda piece, whole: _tokens(server, piece, whole))
        if baseline and windows != baseline.windows:
            if _spelt(server, baseline.windows) != baseline.spelt:
                raise ValueError("its tokenizer has other tokens than the baseline's")
            note(f"{name} splits the text differently from the baseline, and is given the baseline's tokens.")
            windows, folder = baseline.windows, _on_tokens_of(baseline, folder)
        folder.mkdir(parents=True, exist_ok=True)
        needed, free = 2 * limits["vocabulary"] * sum(map(len, windows)), shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"an arm's logits take {needed / 1e9:.1f} GB, and {folder.parent} has {free / 1e9:.1f} GB free: "
                "pass fewer --tokens, or --keep a folder on another disk"
            )
        scored = Scored(folder, limits["device"], probing.kernels(server), windows, _spelt(server, windows))
        with progress() as bar:
            task = bar.add_task("Reading the text", total=len(windows))
            for index in range(len(windows)):
                _read(server, scored, index)
                bar.advance(task)
    record = {key: value for key, value in vars(scored).items() if key != "folder"}
    store.write(folder / _RECORD, json.dumps(record).encode(), ours=lambda _: True)  # The folder's name is our hash.
    return scored


def _confirm(server: Server) -> None:
    """A setting that took no effect would pass for one that does no harm."""
    kernels = confirm_kernels(server)
    if settings.read(server.environment).dense_int8 and "(from " not in kernels:  # As in `int8 group 128 (from fp16)`.
        raise ServerError(f"int8 dense layers were asked for, but the server made none (see {server.log})")


def _tokens(server: Server, text: str, with_special: bool) -> list[int]:
    return probing.post(server, "/tokenize", prompt=text, add_special_tokens=with_special)["tokens"]


def _spelt(server: Server, windows: list[list[int]]) -> str:
    return store.digest([probing.post(server, "/detokenize", tokens=window)["prompt"] for window in windows])


def _read(server: Server, scored: Scored, index: int) -> None:
    tokens = scored.windows[index]
    probing.ask(server, "keep_logits")
    (answer,) = probing.complete(server, [tokens], 1, prompt_logprobs=0)
    probing.ask(server, "save_logits", (scored.folder / f"{index}.pt").resolve())
    logits = scored.logits(index)
    if len(logits) != len(tokens) or not _agrees(logits, tokens, answer["prompt_logprobs"]):
        raise ServerError("the logits that were kept are not those of this vLLM's prompt logprobs")


def _agrees(logits: "torch.Tensor", tokens: list[int], reported: list[Any]) -> bool:
    for position in {1, len(tokens) // 2, len(tokens) - 1}:
        ours = float(logits[position - 1].float().log_softmax(-1)[tokens[position]])
        if abs(ours - reported[position][str(tokens[position])]["logprob"]) > _AGREEMENT:
            return False
    return True
