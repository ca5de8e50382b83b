"""The pinned clang and lld, from the `ziglang` wheel."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path


class CompileError(RuntimeError):
    """A compiler failed or is missing."""


def identity() -> str:
    """Name the compiler, for cache keys."""
    return f"ziglang {version('ziglang')}"


def zig(*arguments: str | Path, cwd: Path) -> None:
    """Run `zig ARGUMENTS` in the scratch folder `cwd`, which also takes zig's own caches."""
    command = [sys.executable, "-m", "ziglang", *map(str, arguments)]
    caches = {"ZIG_GLOBAL_CACHE_DIR": str(cwd / "zig"), "ZIG_LOCAL_CACHE_DIR": str(cwd / "zig")}
    result = subprocess.run(command, cwd=cwd, env=os.environ | caches, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(f"zig {arguments[0]} failed:\n{result.stderr}")
