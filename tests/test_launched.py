"""The check that a whole run launched every kernel and format can fail, and adds up what xdist's workers saw."""

import os
import subprocess
import sys

import pytest

from tests import launched
from tests.forking import ROOT
from vllm_rdna_moe.core.plan import layout_of
from vllm_rdna_moe.toolchain.kernel import Kernel
from vllm_rdna_moe.weights.formats import BLOCK_FORMATS
from vllm_rdna_moe.weights.shapes import block_matrix

CONFTEST = """
from tests import launched

def pytest_configure(config):
    launched.due = lambda: {"First in a.h", "Second in a.h", "Never in a.h"}
    launched.Emulated.launch = lambda *_: None
    config.pluginmanager.register(launched.Launched())
"""
TESTS = """
from vllm_rdna_moe.runtime import emulated
from vllm_rdna_moe.toolchain.kernel import Kernel

def test_each_worker_launches_another(worker_id):
    struct = {"gw0": "First", "gw1": "Second"}[worker_id]
    emulated.current().launch(Kernel("a.h", "a", 32, struct), (1,), {})
"""


def test_what_is_due_comes_from_the_source():
    due = launched.due()
    assert {"GateUpDecode in moe/gate_up_decode.h", "LaunchCeiling in probes/ceilings.h"} <= due
    assert {"int4 weights", "bf16 weights", "q4_k blocks"} <= due
    bodies = sum(header.read_text().count(" run() ") for header in (ROOT / "csrc/rocm").rglob("*.h"))
    assert sum(" in " in each for each in due) == bodies


@pytest.mark.parametrize(
    ("type", "headers", "weights"),
    [("Tiled<Mxfp4>, Bf16", ("weights/mxfp4.h",), "mxfp4"), ("RowMajor<Unquantised<Bf16>>, Fp16", (), "bf16")],
)
def test_a_launch_counts_for_its_struct_and_its_weights_alone(type, headers, weights):
    kernel = Kernel("a.h", "a", 32, f"family::Outer<other::Inner<{type}>>", headers=headers)
    assert launched.covered_by(kernel) == {"Outer in a.h", f"{weights} weights"}


def test_a_launch_counts_for_its_own_type_of_gguf_alone():
    for name in BLOCK_FORMATS:
        kernel = Kernel("a.h", "a", 32, f"Outer<{layout_of(block_matrix(16, 256, name))}>")
        assert launched.covered_by(kernel) == {"Outer in a.h", f"{name} blocks"}


def test_a_run_whose_tests_pass_fails_for_a_kernel_that_no_worker_launched(tmp_path):
    (tmp_path / "suite").mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\ntestpaths = suite\n")
    (tmp_path / "suite/conftest.py").write_text(CONFTEST)
    (tmp_path / "suite/test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--numprocesses", "2", "--dist", "each"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "2 passed" in done.stdout and done.returncode == 1, done.stdout + done.stderr
    assert [line for line in done.stdout.splitlines() if "FAILED" in line] == ["FAILED: no test launched Never in a.h"]
