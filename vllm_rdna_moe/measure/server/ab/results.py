"""What a comparison measured, and the file that holds it. Every later release must open format 1."""

import operator
import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from ....serve import redaction
from ....serve.console import UserError, note
from ... import store

FILE = "results.json"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Arm(Record):
    name: str
    variables: dict[str, str]
    url: str | None = Field(default=None, exclude_if=operator.not_)
    """Of a server that is running already, in place of one that we start."""
    model: str | None = Field(default=None, exclude_if=operator.not_)
    """Which of that server's models to ask."""

    def without_secrets(self) -> "Arm":
        return Arm(
            name=shown_name(self.name),
            variables=redaction.variables(self.variables, fingerprints=True),
            url=self.url and shown_name(self.url),
            model=self.model,
        )


def shown_name(arm: str) -> str:
    """Spell an arm as it may be shown. Arms that differ only in a hidden value keep different names."""
    words = []
    for word in arm.split():
        name, equals, value = word.partition("=")
        if re.match(r"\w+://", word):
            word = redaction.server_address(word, fingerprints=True)
        elif equals:
            word = f"{name}={redaction.variables({name: value}, fingerprints=True)[name]}"
        words.append(word)
    return " ".join(words)


class Load(Record):
    """Requests of one size, a fixed number of them in flight."""

    input_tokens: int
    output_tokens: int
    concurrency: int
    requests: int
    prefix_tokens: int = Field(default=0, exclude_if=operator.not_)
    """What every prompt of a cell begins with, ahead of its own `input_tokens`."""

    @property
    def context(self) -> int:
        return self.prefix_tokens + self.input_tokens + self.output_tokens

    @property
    def workload(self) -> str:
        prefix = f"{self.prefix_tokens}+" if self.prefix_tokens else ""
        return f"{prefix}{self.input_tokens}/{self.output_tokens}"

    def __str__(self) -> str:
        return f"{self.workload} at concurrency {self.concurrency}"


class Setup(Record):
    """All that must be the same for two runs' cells to belong together."""

    recipe: str
    command: list[str]
    config_file: list[str] = Field(default=[], exclude_if=operator.not_)
    """The flags in the files that the command and the arms name as `--config`."""
    model_files: list[str] = Field(default=[], exclude_if=operator.not_)
    """What `store.model_files` makes of each local model that an arm serves."""
    variables: dict[str, str]
    cards: list[str]
    emulated: str | None
    """The emulator's target, if the experts ran on a CPU."""
    versions: dict[str, str]
    arms: list[Arm] = Field(min_length=1)
    """The first is the baseline."""
    loads: list[Load] = Field(min_length=1)
    keep_servers: bool

    def without_secrets(self) -> "Setup":
        """Put fingerprints in place of hidden values, so that a later run can still tell whether one has changed."""
        program, arguments = self.command[:3], self.command[3:]  # The third word is the model.
        command = [redaction.address(word, fingerprints=True) for word in program]
        command += redaction.arguments(arguments, fingerprints=True)
        shown = {
            "recipe": redaction.address(self.recipe),
            "command": command,
            "config_file": redaction.arguments(self.config_file, fingerprints=True),
            "variables": redaction.variables(self.variables, fingerprints=True),
            "arms": [arm.without_secrets() for arm in self.arms],
        }
        return self.model_copy(update=shown)


class Metrics(Record):
    decode_tokens_per_s: PositiveFloat
    """Tokens after each request's first, over the time that they took: what one user sees."""
    output_tokens_per_s: PositiveFloat
    """All output tokens over the whole time, prefill included."""
    first_token_ms: PositiveFloat
    median_gap_ms: PositiveFloat
    worst_gap_ms: PositiveFloat
    step_ms: PositiveFloat | None = None
    """With speculation, decode_tokens_per_s = 1000 * tokens_per_step / step_ms."""
    tokens_per_step: PositiveFloat | None = None
    acceptance_percent: float | None = None


class Cell(Record):
    """One run of `vllm bench serve`."""

    arm: str
    repeat: int
    load: Load
    finished: str
    metrics: Metrics


class Visit(Record):
    """What an arm's server showed of itself in one repeat."""

    arm: str
    repeat: int
    kernels: str
    """From the server's log."""
    greedy: list[list[list[int]]]
    """Token ids, by pass and prompt."""


class Failure(Record):
    arm: str
    repeat: int
    message: str


class Results(BaseModel):
    setup: Setup
    repeats: PositiveInt
    first_seed: int = Field(default=0, exclude_if=operator.not_)
    """Not 0 beside a running server, which may still hold an earlier run's prompts in its cache."""
    visits: list[Visit] = []
    cells: list[Cell] = []
    failures: list[Failure] = []
    """Of the latest run alone, since the next one tries again."""

    @model_validator(mode="after")
    def _refers_to_its_setup(self) -> Self:
        names = [arm.name for arm in self.setup.arms]
        for index, cell in enumerate(self.cells):
            if cell.arm not in names or cell.load not in self.setup.loads:
                raise ValueError(f"cells.{index} has an arm or a load that setup lacks")
        if len({len(outputs) for visit in self.visits for outputs in visit.greedy}) > 1:
            raise ValueError("visits differ in the number of prompts in greedy")
        return self

    def missing(self, arm: Arm, repeat: int) -> list[Load]:
        done = [cell.load for cell in self.cells if (cell.arm, cell.repeat) == (arm.name, repeat)]
        return [load for load in self.setup.loads if load not in done]

    @property
    def planned_cells(self) -> int:
        return self.repeats * len(self.setup.arms) * len(self.setup.loads)

    def without_secrets(self) -> "Results":
        setup = self.setup.without_secrets()  # First, so that `redaction.text` knows its values.
        shown = {
            "setup": setup,
            "cells": [cell.model_copy(update={"arm": shown_name(cell.arm)}) for cell in self.cells],
            "visits": [visit.model_copy(update={"arm": shown_name(visit.arm)}) for visit in self.visits],
            "failures": [
                Failure(arm=shown_name(each.arm), repeat=each.repeat, message=redaction.text(each.message))
                for each in self.failures
            ],
        }
        return self.model_copy(update=shown)

    def save(self, folder: Path) -> None:
        FORMAT.save(self, folder / FILE)


FORMAT = store.Format("ab", 1, Results, name_field="kind", indent=None)


def open_folder(folder: Path) -> Results:
    """Open a folder's results. Releases up to 0.2 saved settings that are now hidden, and these come back hidden."""
    path = folder / FILE
    try:
        found = FORMAT.load(path)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"there is no {path}: name the folder that `rdna-moe ab` wrote") from None
    if (shown := found.without_secrets()) != found:
        note(f"{path} and the files that were saved with it hold settings that may be secret: share only a new report.")
    return shown
