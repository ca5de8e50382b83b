"""One variant of a kernel, as a plan names it, and the translation unit that instantiates it.

In csrc/rocm a kernel is a struct. Its data members are its arguments, `run()` is its body, THREADS is the size of its
workgroup, and RESIDENT is how many workgroups NVIDIA's register allocator should fit on a processor, or 0.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """The struct `type` of the header `source`, as the `extern "C"` function `name`."""

    source: str
    """A file in csrc/rocm, or an absolute path."""
    name: str
    threads: int
    type: str
    parameters: tuple[str, ...] = ()
    """Every data member, in any order. `outer.inner` is a member of a member."""
    headers: tuple[str, ...] = ()
    """Those of the types that `type` names, where `source` does not include them.

    One that is made at run time, such as a codebook, is given as its text, which has several lines.
    """

    def translation_unit(self) -> str:
        """Return C++ that compiles only if `parameters` are the struct's members, no more and no fewer."""
        members: dict[str, dict[str, None]] = {}
        for path in self.parameters:
            outer, _, inner = path.partition(".")
            members.setdefault("kernel", {})[outer] = None
            if inner:
                members.setdefault(f"kernel.{outer}", {})[inner] = None
        flat = {path: path.replace(".", "_") for path in self.parameters}
        signature = ",".join(f"\n    Parameter<decltype(Kernel::{path})> {name}" for path, name in flat.items())
        headers = "hardware/builtins.h", self.source, *self.headers
        lines = [
            *(header if "\n" in header else f'#include "{header}"' for header in headers),
            f"using Kernel = {self.type};",
            f"static_assert(Kernel::THREADS == {self.threads});",
            f"KERNEL(Kernel::THREADS, Kernel::RESIDENT) {self.name}({signature}) {{",
            "    Kernel kernel;",
            *(f"    {{ [[maybe_unused]] auto& [{', '.join(names)}] = {of}; }}" for of, names in members.items()),
            *(f"    kernel.{path} = {name};" for path, name in flat.items()),
            "    kernel.run();",
            "}\n",
        ]
        return "\n".join(lines)


def template(name: str, *arguments: str | int | float) -> str:
    """Spell `name<arguments>`."""
    return f"{name}<{', '.join(map(literal, arguments))}>"


def fields(name: str, /, **values: str | int | float) -> str:
    """Spell `name{.field = value}`. The compiler requires every field, in the order of its declaration."""
    return f"{name}{{{', '.join(f'.{field} = {literal(value)}' for field, value in values.items())}}}"


def literal(value: str | int | float) -> str:
    """Spell a value in C++. A float is single precision, so that it drags no double arithmetic in."""
    if not isinstance(value, float):
        return str(value).lower() if isinstance(value, bool) else str(value)
    if math.isinf(value):
        return f"{'-' if value < 0 else ''}__builtin_huge_valf()"
    return f"{float(value)!r}f"
