"""A pytest plugin: a whole run fails unless it launched every kernel and every format as gfx1030 code.

Both lists are read from the source, so a new kernel or format is due as soon as it exists. Only launches that ran to
their end in pytest's own processes count, and those in a forked server do not.
"""

import re

import pytest

from vllm_rdna_moe.core.plan import block_format_of
from vllm_rdna_moe.runtime.emulated import Emulated
from vllm_rdna_moe.toolchain import bundled
from vllm_rdna_moe.weights import formats

_STRUCT_OR_BODY = re.compile(r"^struct (\w+)|^    (?:static )?DEVICE void run\(\)", re.MULTILINE)


def kernel_structs(source):
    """Name the structs that have a `run()` without arguments, which is what makes one a kernel."""
    for found in _STRUCT_OR_BODY.finditer(source):
        if found[1]:
            struct = found[1]
        else:
            yield struct


def due():
    kernels = {
        f"{struct} in {header.relative_to(bundled.KERNELS)}"
        for header in bundled.KERNELS.rglob("*.h")
        for struct in kernel_structs(header.read_text())
    }
    weights = {f"{name} weights" for name in (*formats.FORMATS, *formats.UNQUANTISED)}
    return kernels | weights | {f"{name} blocks" for name in formats.BLOCK_FORMATS}


def covered_by(kernel):
    """Return what a launch of this kernel counts for, in the words of `due`."""
    struct = kernel.type.partition("<")[0].rpartition("::")[2]
    quantised = [name for name in formats.FORMATS if f"weights/{name}.h" in kernel.headers]
    unquantised = [name.lower() for name in re.findall(r"\bUnquantised<(\w+)>", kernel.type)]
    blocks = [f"{name} blocks" for name, row in formats.BLOCK_FORMATS.items() if block_format_of(row) in kernel.type]
    return {f"{struct} in {kernel.source}", *(f"{name} weights" for name in (*quantised, *unquantised)), *blocks}


def is_whole_run(config):
    options = config.option
    narrowing = (options.keyword, options.deselect, options.ignore, options.ignore_glob, options.collectonly)
    return (
        config.args_source is config.ArgsSource.TESTPATHS
        and options.markexpr in ("", "not slow")
        and not any(narrowing)
        and not config.getoption("lf", False)
    )


class Launched:
    def __init__(self):
        self._kernels, self._covered, self._missing = set(), set(), []

    def pytest_sessionstart(self):
        launch = Emulated.launch

        def noted(device, kernel, *arguments, **options):
            launch(device, kernel, *arguments, **options)
            if device.description.endswith("gfx1030"):
                self._kernels.add(kernel)

        Emulated.launch = noted

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self._covered.update(getattr(node, "workeroutput", {}).get("launched", ()))

    def pytest_sessionfinish(self, session):
        self._covered.update(*map(covered_by, self._kernels))
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["launched"] = sorted(self._covered)
            return
        ran_to_the_end = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if is_whole_run(session.config) and ran_to_the_end and not session.shouldfail:
            self._missing = sorted(due() - self._covered)
        if self._missing:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for each in self._missing:
            terminalreporter.line(f"FAILED: no test launched {each}", red=True, bold=True)
