"""Imports and includes point down the floors that docs/internals/architecture.md lists."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import vllm_rdna_moe
from vllm_rdna_moe import settings

PACKAGE = Path(vllm_rdna_moe.__file__).parent
# From the top. The package's own __init__ and __main__ are the public API and the command, above them all.
FLOORS = [
    *("cli", "measure", "doctor", "serve", "plugin", "families", "core", "checkpoints"),
    *("runtime", "emulator", "toolchain", "reference", "weights", "settings", "cards", "gguf_names"),
]


def floor(module):
    return max((name for name in FLOORS if f"{module}.".startswith(f"{name}.")), key=len, default=None)


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.parent != PACKAGE or not path.stem.startswith("__"):
            yield ".".join(path.relative_to(PACKAGE).with_suffix("").parts), path


def imports():
    """Yield each module of the package with everything that it imports, at the top of a file or further in."""
    for module, path in modules():
        package = f"{PACKAGE.name}.{module}".rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def test_every_folder_has_a_floor():
    assert {module.partition(".")[0] for module, _ in modules()} == set(FLOORS)


def test_imports_point_down():
    ours = [(module, name.partition(".")[2]) for module, name in imports() if name.startswith(f"{PACKAGE.name}.")]
    edges = [(module, name) for module, name in ours if floor(name)]
    assert {("cli", "measure"), ("families", "core"), ("runtime", "emulator")} <= {tuple(map(floor, e)) for e in edges}
    assert [(module, name) for module, name in edges if FLOORS.index(floor(module)) > FLOORS.index(floor(name))] == []


def test_nothing_below_the_plugin_imports_vllm():
    importers = {floor(module) for module, name in imports() if name.partition(".")[0] == "vllm"}
    assert max(importers, key=FLOORS.index) == "plugin"


def test_plans_need_no_torch():
    graph = {module: set() for module, _ in modules()}
    for module, name in imports():
        inside = name.removeprefix(f"{PACKAGE.name}.")
        candidates = (inside, f"{inside}.__init__", inside.rpartition(".")[0], f"{inside.rpartition('.')[0]}.__init__")
        graph[module].add(next((each for each in candidates if each in graph), name.partition(".")[0]))
    reached, waiting = set(), [module for module in graph if module.endswith((".plan", ".tiles"))]
    while waiting:
        reached.add(module := waiting.pop())
        waiting += graph.get(module, set()) - reached
    assert "weights.shapes" in reached and "torch" not in reached


KERNELS = PACKAGE.parent / "csrc" / "rocm"
# From the top. Every other folder is a family's: it stands above these, and includes no other family's.
SHARED_FLOORS = ["core", "weights", "hardware"]


def kernel_floor(folder):
    return 1 + SHARED_FLOORS.index(folder) if folder in SHARED_FLOORS else 0


def test_includes_point_down():
    families = {family.folder for family in settings.KERNEL_FAMILIES.values()}
    assert {path.name for path in KERNELS.iterdir()} - families == {"probes", *SHARED_FLOORS}
    includes = [
        (path.parent.name, included)
        for path in KERNELS.glob("*/*")
        for included in re.findall(r'#include "(\w+)/', path.read_text())
    ]
    assert ("moe", "core") in includes
    assert [(of, to) for of, to in includes if of != to and kernel_floor(of) >= kernel_floor(to)] == []


def test_only_the_hardware_floor_has_builtins_and_macros():
    special = re.compile(r"__builtin_amdgcn|\basm\b|^\s*#\s*(if|define)", re.MULTILINE)
    assert {path.parent.name for path in KERNELS.glob("*/*") if special.search(path.read_text())} == {"hardware"}
