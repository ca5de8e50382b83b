import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import forking
from vllm_rdna_moe.serve import flags

ROOT = Path(__file__).parents[2]

# The real command, but for the cards, vLLM's flags and the dry run, which would cost imports of torch and vLLM. With a
# fake card, the host has 16 GiB free and may lock them.
LAUNCHER = """
import json, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test run in the background inherits SIG_IGN.
from vllm_rdna_moe.serve import console, fitting, flags, layouts, machine
with open(os.path.join(os.path.dirname(__file__), "flags.json")) as file:
    table = flags.Table(**json.load(file))
flags.table = lambda: table
if "FAKE_CARD" in os.environ:
    from tests.serve.stand_in import model_of
    sizes = {"org/large": 40}
    usual = float(os.environ.get("FAKE_WEIGHT_GIB", 2))
    layouts.dry_run = lambda launch: model_of(sizes.get(launch.model, usual), context=4096)(launch)
    fitting._for_architecture = lambda layout: {}
    layouts.host_memory.available_bytes, layouts.host_memory.can_lock = lambda: 16 << 30, lambda size: True
    console._QUIET_SECONDS = 0.5
    def torch_build():
        cards = (machine.Card(os.environ["FAKE_CARD"], "gfx1030", 32 << 30),) if os.environ["FAKE_CARD"] else ()
        return machine.TorchBuild("7.2", None, ("gfx1030",), cards * int(os.environ.get("FAKE_CARDS", 1)))
    machine.torch_build = torch_build
from vllm_rdna_moe.cli.main import run
run()
"""


class Shell:
    """Runs `rdna-moe` in an empty folder, beside a fake `vllm`."""

    def __init__(self, folder):
        self.folder = folder
        self.journal = folder / "journal"
        self.journal.touch()
        (folder / "bin").mkdir()
        for name, source in {"rdna-moe": LAUNCHER, "vllm": (ROOT / "tests/cli/fake_vllm.py").read_text()}.items():
            (folder / "bin" / name).write_text(f'#!/bin/sh\n"exec" "{sys.executable}" "$0" "$@"\n{source}')
            (folder / "bin" / name).chmod(0o755)
        (folder / "bin/flags.json").write_text(json.dumps(dataclasses.asdict(flags.table())))
        (folder / "tiny.env").write_text("SERVE_MODEL=org/tiny\n")

    def start(self, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        variables = inherited | {"FAKE_JOURNAL": str(self.journal), "PYTHONPATH": str(ROOT)} | variables
        command = [self.folder / "bin/rdna-moe", *arguments]
        return forking.COMMANDS.start(forking.run_script, *command, variables=variables, cwd=self.folder)

    def run(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=600)
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def started(self, role=None):
        """The processes of the fake `vllm`: server, worker or bench."""
        lines = self.journal.read_text().split("\n")[:-1]  # The last may be half written.
        return [entry for entry in map(json.loads, lines) if role in (None, entry["role"])]

    def survivors(self):
        def alive(pid):
            try:
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        return [entry["role"] for entry in self.started() if alive(entry["pid"])]


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)
