"""One comparison from its plan to its folder of results, which a later run takes up again."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .... import settings
from ....serve import fitting, flags, gguf_files, names, redaction
from ....serve import server as servers
from ....serve.console import UserError, note, progress
from ....serve.processes import interrupt_on_termination
from ....serve.recipe import MODEL, Launch
from ....serve.server import Endpoint, Server, ServerError, confirm_kernels
from ... import store
from .. import probing
from . import client, design
from .results import FILE, FORMAT, Arm, Cell, Failure, Load, Results, Setup, Visit, open_folder


@dataclass(frozen=True)
class Plan:
    setup: Setup
    launches: Mapping[str, Launch]
    """By the arm's name."""
    due: Sequence[Arm]
    """The arms to run now, with the values that `setup` hides."""
    port: int
    """Where servers listen. Kept ones take it and those after it. With 0, any that are free will do."""


def plan(
    name: str,
    arguments: Sequence[str],
    *,
    arm_texts: Sequence[str],
    only: Sequence[str],
    loads: list[Load],
    keep_servers: bool,
    port: int,
) -> Plan:
    """Work out a comparison, refusing what cannot work before anything starts."""
    subject = names.identify(name)
    recipe = fitting.as_recipe(subject)
    written = recipe.launch(os.environ, arguments)
    is_emulated = bool(settings.read({**os.environ, **written.variables}).emulate)
    arms = design.arms(arm_texts, emulated=is_emulated)
    chosen = design.listed(only)
    if strangers := [arm.name for arm in chosen if arm not in arms]:
        raise UserError(f"--only {strangers[0]}: the arms are {', '.join(arm.name for arm in arms)}")
    launches = {arm.name: recipe.launch(os.environ, arguments, arm.variables) for arm in arms}
    arms = design.runnable(arms, launches)
    if is_emulated:
        design.check_emulated(arms)
    _check(arms, chosen, launches, loads)  # Fitting takes a while, which a mistake should not wait for.
    for offset in range((len(arms) if keep_servers else 1) if port else 0):
        servers.free_port(port + offset)
    servers.vllm_program()

    if not all(arm.url for arm in arms):
        context = max(probing.CONTEXT, *(load.context for load in loads))
        idle = all(arm.url for arm in chosen or arms)  # That server holds the card now, and leaves before ours start.
        has_other_model = any(MODEL in arm.variables for arm in arms)  # Its files may hold no draft head.
        fitted_to = [flags.NO_DRAFTS, *arguments] if has_other_model else arguments
        recipe, by_arm = probing.fit_arms(subject, fitted_to, arms, context=context, idle=idle)
        launches = {arm.name: by_arm[arm.name].launch(os.environ, arguments, arm.variables) for arm in arms}
        arms = design.runnable(arms, launches)  # Fitting may have chosen the expert cache.
        _check(arms, chosen, launches, loads)
    recorded = recipe.launch(os.environ, arguments).without("--port", "--api-key")
    if not written.option(design.MEMORY_SHARE):
        recorded = recorded.without(design.MEMORY_SHARE)
    as_fitted = [
        design.with_own_fit(arm, launches[arm.name], common=recipe.launch(os.environ, arguments, arm.variables))
        for arm in arms
    ]
    setup = design.setup(recipe.name, recorded, chosen=as_fitted, planned=loads, keep_servers=keep_servers)
    return Plan(setup=setup, launches=launches, due=[arm for arm in arms if arm in chosen or not chosen], port=port)


def _check(arms: list[Arm], only: list[Arm], launches: Mapping[str, Launch], loads: list[Load]) -> None:
    if only and not any(arm in only for arm in arms):
        raise UserError("--only names no arm that can run")
    for arm in arms:
        design.check_experts(arm, {**os.environ, **launches[arm.name].variables})
        if not arm.url and (length := launches[arm.name].option("--max-model-len") or "").isdecimal():
            design.check_context(loads, int(length))


@contextlib.contextmanager
def _opened(folder: Path, setup: Setup, repeats: int) -> Iterator[Results]:
    """Claim a folder, and yield its results so far."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".rdna-moe-ab.lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another run is writing to {folder}") from None
    with lock:
        results = _resumed(folder, setup, repeats)
        results.save(folder)
        yield results


def run(planned: Plan, folder: Path, repeats: int, start_timeout: float | None) -> bool:
    """Run the cells that are due and publish the results, however that ends. Tell whether all were measured."""
    interrupt_on_termination()
    with _opened(folder, planned.setup, repeats) as results:
        try:
            Runner(results, planned, folder, start_timeout).run(planned.due)
        finally:
            publish(results, folder)
    return not any(results.missing(arm, repeat) for arm in planned.due for repeat in range(results.repeats))


def publish(results: Results, folder: Path) -> None:
    """Write the report and the plot, and print the summary."""
    # Their libraries take seconds to import, which a mistake should not wait for.
    from ... import plot
    from . import report

    picture = plot.save(report.draw(results), folder / report.PLOT).name if results.cells else ""
    path = store.free_name(folder / report.FILE, store.is_our_markdown)
    store.write_markdown(path, report.markdown(results, picture))
    if results.cells:
        print(report.provenance(results.setup), report.summary(results), sep="\n\n", end="\n\n")
    print(f"{len(results.cells)} of {results.planned_cells} cells. Report: {path}")
    if len(results.cells) < results.planned_cells:
        note("Run the same `rdna-moe ab` command again to resume.")


def _resumed(folder: Path, setup: Setup, repeats: int) -> Results:
    store.check_replaceable(folder / FILE, FORMAT.wrote)
    saved = open_folder(folder) if (folder / FILE).exists() else None
    if saved is None or not saved.cells:
        first_seed = secrets.randbelow(1 << 30) if any(arm.url for arm in setup.arms) else 0
        return Results(setup=setup, repeats=repeats, first_seed=first_seed)
    then, now = _comparable(saved.setup), _comparable(setup)
    if changed := [f"{field} ({_change(then[field], value)})" for field, value in now.items() if then[field] != value]:
        keyed = f". Hidden values are compared by the key in {redaction.key_file()}"
        raise UserError(
            f"{folder} holds a run that differs in its {'; '.join(changed)}, so their cells do not belong together: "
            f"choose another --out. `rdna-moe ab-report {folder}` still reports it"
            + (keyed if redaction.HIDDEN in "".join(changed) else "")
        )
    saved.repeats = max(repeats, *(cell.repeat + 1 for cell in saved.cells))
    note(f"Resuming {folder}: {len(saved.cells)} of {saved.planned_cells} cells are done.")
    return saved


def _comparable(setup: Setup) -> dict[str, list[str]]:
    """Spell each field as a list of words."""

    def spell(value: Any) -> list[str]:
        if isinstance(value, Arm):
            return [f"{value.name} [{' '.join(spell(value.variables))}]"]
        if isinstance(value, Load):
            return [f"{value.requests} requests of {value}"]
        if isinstance(value, dict):
            return [f"{key}={each}" for key, each in sorted(value.items())]
        return [word for each in value for word in spell(each)] if isinstance(value, list) else [str(value)]

    return {field: spell(value) for field, value in setup}


def _change(then: list[str], now: list[str]) -> str:
    gone, come = [word for word in then if word not in now], [word for word in now if word not in then]
    if not gone and not come:
        gone, come = then, now
    return f"was {' '.join(gone) or 'without it'}, now {' '.join(come) or 'without it'}"


def order(arms: list[Arm], repeat: int) -> list[Arm]:
    """Go forwards and backwards in turn, so that a card that warms up or drifts favours no arm."""
    return arms[::-1] if repeat % 2 else arms


class Runner:
    """Runs the cells that a comparison still lacks, saving after each."""

    def __init__(self, results: Results, planned: Plan, folder: Path, start_timeout: float | None) -> None:
        self._port = planned.port
        self._results = results
        self._launches = planned.launches
        self._folder = folder
        self._start_timeout = start_timeout
        self._kept: dict[str, Server] = {}
        self._broken: set[str] = set()
        self._bar = progress()
        self._task = self._bar.add_task("", total=results.planned_cells, completed=len(results.cells))

    def run(self, arms: Sequence[Arm]) -> None:
        """Visit each of these arms once a repeat. A failure is recorded, and costs only the rest of that visit."""
        results = self._results
        results.failures.clear()
        visits = [
            (arm, repeat)
            for repeat in range(results.repeats)
            for arm in order(list(arms), repeat)
            if results.missing(arm, repeat)
        ]
        (self._folder / "logs").mkdir(exist_ok=True)
        started = (self._launches[arm.name] for arm, _ in visits if not arm.url)
        for launch in {each.model: each for each in started}.values():
            gguf_files.download(launch)
        with self._bar, contextlib.ExitStack() as stack:
            if results.setup.keep_servers:
                self._start_all(visits, stack)
            for arm, repeat in visits:
                if arm.name not in self._broken:
                    with self._recording_failure(arm, repeat), self._server(arm, repeat) as server:
                        self._visit(server, arm, repeat)

    def _start_all(self, visits: list[tuple[Arm, int]], stack: contextlib.ExitStack) -> None:
        """Start every arm's server, and wait for all: one that is still compiling would disturb the timings."""
        first_visits = {arm.name: (arm, repeat) for arm, repeat in reversed(visits) if not arm.url}.values()
        for arm, repeat in first_visits:
            self._kept[arm.name] = stack.enter_context(self._start(arm, repeat))
        for arm, repeat in first_visits:
            with self._recording_failure(arm, repeat):
                self._await(self._kept[arm.name], arm, repeat)

    @contextlib.contextmanager
    def _server(self, arm: Arm, repeat: int) -> Iterator[Endpoint]:
        if arm.url:
            self._await(elsewhere := servers.running(arm.url), arm, repeat)
            yield elsewhere
        elif arm.name in self._kept:
            yield self._kept[arm.name]
        else:
            with self._start(arm, repeat) as server:
                self._await(server, arm, repeat)
                yield server

    def _start(self, arm: Arm, repeat: int) -> contextlib.AbstractContextManager[Server]:
        port = self._port + (self._index(arm) if self._port and self._results.setup.keep_servers else 0)
        return servers.start(self._launches[arm.name], self._path(arm, repeat, "server.log"), port)

    def _await(self, server: Endpoint, arm: Arm, repeat: int) -> None:
        try:
            if isinstance(server, Server):
                self._show(arm, repeat, "starting the server")
                server.wait_until_ready(self._start_timeout, lambda doing: self._show(arm, repeat, doing))
                confirm_kernels(server)
            model = client.served_model(server, arm)
        except ServerError:
            self._broken.add(arm.name)  # It would fail the same way in every repeat.
            raise
        if context := model.get("max_model_len"):
            design.check_context(self._results.setup.loads, context)

    def _visit(self, server: Endpoint, arm: Arm, repeat: int) -> None:
        results = self._results
        if isinstance(server, Server):
            self._show(arm, repeat, "greedy outputs")
            greedy = client.greedy(server, max(results.setup.loads, key=lambda load: load.input_tokens))
            kernels = confirm_kernels(server)
        else:  # Only vLLM returns token ids.
            model = redaction.text(client.served_model(server, arm)["id"])
            greedy, kernels = [], f"unknown: a running server with the model {model}"
        results.visits.append(Visit(arm=arm.name, repeat=repeat, kernels=kernels, greedy=greedy))
        for load in results.missing(arm, repeat):
            self._show(arm, repeat, str(load))
            # Arms share a repeat's prompts. No two cells of an arm do: the prefix cache would answer, and luck in
            # speculation would repeat and pass for a real difference.
            seed = results.first_seed + repeat * len(results.setup.loads) + results.setup.loads.index(load)
            raw = self._path(arm, repeat, f"{load.workload.replace('/', '-')}-c{load.concurrency}.json")
            metrics = client.bench(server, arm, launch=self._launches[arm.name], load=load, seed=seed, raw=raw)
            results.cells.append(Cell(arm=arm.name, repeat=repeat, load=load, finished=store.now(), metrics=metrics))
            results.save(self._folder)
            self._bar.advance(self._task)
            note(
                f"[{len(results.cells)}/{results.planned_cells}] {arm.name}, repeat {repeat + 1}, {load}: "
                f"{metrics.decode_tokens_per_s:.1f} decode tok/s"
                + (f", {metrics.tokens_per_step:.2f} tokens a step" if metrics.tokens_per_step else "")
            )

    @contextlib.contextmanager
    def _recording_failure(self, arm: Arm, repeat: int) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            note(f"{arm.name}, repeat {repeat + 1}, failed: {error}")
            self._results.failures.append(Failure(arm=arm.name, repeat=repeat, message=str(error)))
            self._results.save(self._folder)

    def _show(self, arm: Arm, repeat: int, doing: str) -> None:
        self._bar.update(self._task, description=f"{arm.name}, repeat {repeat + 1}: {doing}")

    def _index(self, arm: Arm) -> int:
        return [each.name for each in self._results.setup.arms].index(arm.name)

    def _path(self, arm: Arm, repeat: int, ending: str) -> Path:
        label = re.sub(r"\W+", "_", arm.name)[:40]
        return store.free_name(self._folder / "logs" / f"repeat{repeat + 1}-arm{self._index(arm) + 1}-{label}-{ending}")
