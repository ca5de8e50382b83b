"""A wave32 interpreter for RDNA2, RDNA3 and RDNA4 assembly. It counts; it does not time."""

from .counts import Counts, Line, Traffic
from .errors import EmulatorError
from .metadata import Argument, KernelInfo
from .options import Options, Region
from .program import Program

__all__ = ["Argument", "Counts", "EmulatorError", "KernelInfo", "Line", "Options", "Program", "Region", "Traffic"]
