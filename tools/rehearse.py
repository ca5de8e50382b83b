"""Rehearse recipes on mocked V620s, through real vLLM's ROCm branch.

    python -m tools.rehearse [RECIPE...]

builds a few layers of the model, warms up and serves a few requests. Every kernel that this launches, Triton's or ours,
is compiled for gfx1030, and none is run. It fails on any error, on a compiler abort, on a kernel that needs over 64 KiB
of LDS, and on a call into a library that has no code for the card.

    python -m tools.rehearse --execute [RECIPE...]

serves a tiny random model of the same architecture, on as many cards as the recipe takes, with every kernel executed on
the emulator. It also fails on an access out of bounds, and on logprobs that differ from transformers'.

    python -m tools.rehearse --count RECIPE

counts the launches and bytes of one decode step of the full model, and ends with a line of JSON.

With `--fit rx6800` or `--fit 2xv620`, each takes the launch that `rdna-moe serve` fits to those cards on a host of
128 GB, with its expert cache, and not the recipe as it is written.

A recipe for a GGUF file takes a header of its upload's sizes and types, or to execute, a tiny file that llama.cpp has
quantised. Each of those tiny files can be executed by itself too, as gemma4.gguf.

All three leave out torch.compile and graph capture.
"""

import argparse
import dataclasses
import functools
import json
import logging
import multiprocessing
import os
import re
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

from tools.rehearsal import card, compile_only, count, execute, fitted, models, run, tiny_gguf, uploads
from vllm_rdna_moe.plugin import decisions

_COMPILING = re.compile(r"compiling Triton kernel (\w+)")
Rehearsal = Callable[[Path, run.Server], run.Findings]


def _keep_note(folder: Path, record: logging.LogRecord) -> bool:
    """Keep what the plugin says besides its decisions, which have records, and its progress in compiling."""
    if record.module not in ("decisions", "triton_repairs"):
        with (folder / "notes").open("a") as notes:
            print(record.getMessage().removeprefix("rdna_moe: "), file=notes)
    return True


def _in_child(folder: Path, rehearsal: Rehearsal, server: run.Server) -> None:
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ[decisions.FOLDER] = str(folder / "decisions")
    logging.getLogger("vllm.rdna_moe").addFilter(functools.partial(_keep_note, folder))
    try:
        found = rehearsal(folder / "model", server)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    (folder / "findings.json").write_text(json.dumps(dataclasses.asdict(found)))


def in_a_process(folder: Path, rehearsal: Rehearsal, server: run.Server) -> run.Findings:
    """Rehearse in a process of its own, since a compiler abort ends that, and print the outcome."""
    (folder / "decisions").mkdir(parents=True)
    (folder / "notes").touch()
    print(f"{server.name}, {server.arm}: rehearsing; the log is {folder / 'log'}", flush=True)
    child = multiprocessing.get_context("fork").Process(target=_in_child, args=(folder, rehearsal, server))
    child.start()
    child.join()
    log = (folder / "log").read_text(errors="replace")
    if (folder / "findings.json").exists():
        found = run.Findings(**json.loads((folder / "findings.json").read_text()))
    elif abort := re.search(r"LLVM ERROR: .*", log):
        found = run.Findings([], [f"the compiler aborted on {_COMPILING.findall(log)[-1]}: {abort[0]}"])
    elif error := re.search(r"EmulatorError: (.*)", log):
        found = run.Findings([], [f"the emulator stopped {error[1]}"])
    else:
        ending = "\n    ".join(line[:300] for line in log.splitlines()[-6:])
        found = run.Findings([], [f"it ended with status {child.exitcode}, after:\n    {ending}"])

    outcomes = decisions.read(folder / "decisions")
    found.faults.extend(each.summary for each in outcomes if each.reason)  # A family has declined whole.
    said = (folder / "notes").read_text().splitlines()
    said += [re.sub(r"[,;] self-check passed", "", line) for line in decisions.lines(outcomes)]  # None was run.
    lines = [*dict.fromkeys(said), *found.lines, *(f"FAULT: {fault}" for fault in dict.fromkeys(found.faults))]
    print(*(f"  {line}" for line in lines), sep="\n")
    print(f"{server.name}, {server.arm}: {'FAILED' if found.faults else 'passed'}", flush=True)
    return found


def _is_gguf(name: str) -> bool:
    return name in uploads.ALL or name in tiny_gguf.ARCHITECTURES


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"default all of {', '.join(models.ALL)}")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--execute", action="store_true", help="run the kernels, and compare with transformers")
    kind.add_argument("--count", action="store_true", help="count one decode step of the full model")
    kind.add_argument("--brief", action="store_true", help="compile for one greedy request only")
    parser.add_argument("--context", type=int, help=f"the tokens before the counted step; default {count.CONTEXT}")
    parser.add_argument(
        "--arm",
        choices=run.ARMS,
        help="with our kernels, or with the repairs alone; default both to compile, and otherwise ours",
    )
    parser.add_argument("--fit", type=card.listed, metavar="CARDS", help=f"of {', '.join(card.KINDS)}, as 2xv620")
    parser.add_argument("--source-build", action="store_true", help="mock a vLLM built for gfx1030, not its wheel")
    parser.add_argument("--without", action="append", default=[], help="leave out a repair, such as mend_bf16_multiply")
    parser.add_argument("--flags", default="", help="more arguments for vLLM, as --flags='--kv-cache-dtype fp8'")
    options = parser.parse_args()
    names = {**models.ALL, **(tiny_gguf.ARCHITECTURES if options.execute else uploads.ALL)}
    for name in options.recipes:
        if name not in names:
            parser.error(f"{name} is not one of {', '.join(names)}")
        if options.fit and name.endswith(".gguf"):
            parser.error(f"--fit needs a model's full size, and {name} is only a tiny file")
        if options.arm == "stock" and _is_gguf(name):
            parser.error(f"{name} is a GGUF file, which only our kernels run")
    if options.count and len(options.recipes) != 1:
        parser.error("--count takes one recipe")
    if options.context is not None and not (options.count and options.context > 0):
        parser.error("--context goes with --count, and is at least 1")
    if options.source_build and (options.execute or options.count):
        parser.error("vLLM's own C++ cannot be executed here, so --source-build only compiles")
    return options


def main() -> int:
    options = _options()
    rehearsal: Rehearsal
    if options.execute:
        rehearsal, arms = execute.rehearse, ["ours"]
    elif options.count:
        rehearsal, arms = functools.partial(count.rehearse, context=options.context or count.CONTEXT), ["ours"]
    else:
        rehearsal, arms = functools.partial(compile_only.rehearse, brief=options.brief), list(run.ARMS)
    if options.fit:  # vLLM's own kernels may not be able to serve it.
        rehearsal = functools.partial(fitted.rehearse, rehearsal=rehearsal, cards=options.fit, is_full=options.count)
        arms = ["ours"]

    scratch = Path(tempfile.mkdtemp(prefix="rehearsal-"))
    logging.disable(logging.ERROR)  # vLLM complains of each library that the mocked machine lacks.
    run.prepare(scratch, options.source_build)
    logging.disable(logging.NOTSET)
    if unknown := set(options.without) - set(repairs := run.repair_names()):
        sys.exit(f"--without takes one of {', '.join(repairs)}, and not {', '.join(sorted(unknown))}")
    found = [
        in_a_process(
            scratch / name / arm, rehearsal, run.Server(name, arm, shlex.split(options.flags), options.without)
        )
        for name in dict.fromkeys(options.recipes or models.ALL)
        for arm in ([options.arm] if options.arm else arms)
        if arm == "ours" or not _is_gguf(name)
    ]
    passed = [each for each in found if not each.faults]
    print(f"{len(passed)} of {len(found)} rehearsals passed")
    if options.count and passed:
        print(passed[0].last_line)
    return 0 if passed == found else 1


if __name__ == "__main__":
    sys.exit(main())
