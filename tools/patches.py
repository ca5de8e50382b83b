"""Check every patch of the plugin against the installed vLLM, Triton and torch. Run this when a release arrives.

    python -m tools.patches [--all]

It mocks a V620, so it needs no card. For each patch that no longer fits, it prints what has changed, why the patch
exists, when it can be deleted, and the target's parameters and hash as they are now. It then ends with status 1.
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.rehearsal import run
from vllm_rdna_moe.plugin import patching
from vllm_rdna_moe.plugin.patching import Mismatch, Patch, Repair


def mock_card(scratch: Path) -> None:
    logging.disable(logging.ERROR)  # vLLM complains of each library that the mocked machine lacks.
    run.prepare(scratch, built_for_gfx1030=False)
    logging.disable(logging.NOTSET)


def all_repairs() -> list[Repair]:
    """List the repairs of every platform: start-up's, and those that our platform and our worker make themselves."""
    from vllm_rdna_moe.plugin import startup
    from vllm_rdna_moe.plugin.emulated import worker
    from vllm_rdna_moe.plugin.gguf import arguments
    from vllm_rdna_moe.plugin.rdna2 import platform

    rdna2 = [*platform.REPAIRS, *startup.repairs_for("rdna2")]
    emulated = [*startup.repairs_for("emulated"), *worker.REPAIRS, worker.STAY_EAGER]
    return list(dict.fromkeys([*rdna2, *emulated, arguments.REPAIR]))


def all_patches() -> dict[Patch, list[str]]:
    """Map each patch to the repairs and kernel families that need it."""
    from vllm_rdna_moe.plugin import families, ngram

    groups = [(repair.name, repair.patches) for repair in all_repairs()]
    groups += [(ngram.REPAIR.name, ngram.MODEL_PATCHES), *families.patches().items()]
    needed_by: dict[Patch, list[str]] = {}
    for name, patches in groups:
        for patch in patches:
            needed_by.setdefault(patch, []).append(name)
    return needed_by


def _misfit(patch: Patch) -> str | None:
    try:
        patch.check()
    except Mismatch as mismatch:
        return str(mismatch)
    return None


def _details(patch: Patch) -> Iterator[str]:
    yield f"why: {patch.why}"
    yield f"until: {patch.until}"
    try:
        target = patch.find()
    except Mismatch:
        return
    if patch.parameters is not None and callable(target):
        yield f'parameters now: "{patching.parameters_of(target)}", expected "{patch.parameters}"'
    if patch.source is not None:
        yield f'source now: "{patching.source_hash(target)}", expected "{patch.source}"'


def report(explain_all: bool) -> int:
    """Print each patch's state, and return how many no longer fit."""
    patches, misfits = all_patches(), 0
    for patch, needed_by in patches.items():
        misfit = _misfit(patch)
        print(f"{'MOVED' if misfit else 'fits ':5}  {patch.target}  ({', '.join(needed_by)})")
        if misfit:
            misfits += 1
            print(f"         {misfit}")
        if misfit or explain_all:
            print(*(f"         {line}" for line in _details(patch)), sep="\n")
    print(f"{len(patches) - misfits} of {len(patches)} patches fit")
    return misfits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true", help="explain the patches that fit too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="patches-") as scratch:
        mock_card(Path(scratch))
        return 1 if report(explain_all=options.all) else 0


if __name__ == "__main__":
    sys.exit(main())
