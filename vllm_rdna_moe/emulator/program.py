"""A compiled module, ready to be launched."""

from collections.abc import Sequence

from .counts import Counts
from .errors import EmulatorError
from .metadata import read_kernels, read_target
from .options import Options, Region


class Program:
    """The kernels in the assembly text that clang emits for gfx10.3, gfx11 or gfx12."""

    def __init__(self, assembly: str) -> None:
        self.target = read_target(assembly)
        self.kernels = read_kernels(assembly)

    def launch(
        self,
        name: str,
        grid: tuple[int, int, int],
        threads: int,
        kernarg: bytes,
        regions: Sequence[Region],
        dynamic_lds: int = 0,
        options: Options = Options(),  # noqa: B008  (frozen)
    ) -> Counts:
        """Run `grid` workgroups of `threads` lanes each to the end, and return what they executed."""
        raise EmulatorError("the emulator's core is not built yet")
