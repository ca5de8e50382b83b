"""Imports point down: cli, then plugin and measure, then ops, then runtime and plan, then the ground floor."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import vllm_rdna_moe

PACKAGE = Path(vllm_rdna_moe.__file__).parent
FLOORS = {"cli": 5, "measure": 4, "plugin": 3, "ops": 2, "runtime": 1, "plan": 1}  # All else is on the ground, 0.


def imports():
    """Yield each part of the package with every module that it imports, at the top of a file or further in."""
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):  # That one is the public API.
        inside = path.relative_to(PACKAGE)
        part, package = Path(inside.parts[0]).stem, ".".join((PACKAGE.name, *inside.parts[:-1]))
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((part, f"{module}.{alias.name}") for alias in node.names)


def test_imports_point_down():
    edges = {(part, module.split(".")[1]) for part, module in imports() if module.startswith(f"{PACKAGE.name}.")}
    assert {("cli", "measure"), ("plugin", "ops"), ("ops", "plan"), ("runtime", "emulator")} <= edges
    for importer, imported in edges:
        ground = importer not in FLOORS and imported not in FLOORS
        assert ground or importer == imported or FLOORS.get(importer, 0) > FLOORS.get(imported, 0), (importer, imported)


def test_only_the_plugin_imports_vllm():
    assert {part for part, module in imports() if module.partition(".")[0] == "vllm"} == {"plugin"}
